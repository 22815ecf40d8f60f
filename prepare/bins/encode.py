"""Turns pieces into tokens: running text with its special tokens, or rows of packed chats."""

import math
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.errors import UserError
from harness.settings import DataSettings
from harness.tokenizer import Tokenizer
from harness.tokenizer.chat import Rendered, chat_format
from harness.tokenizer.layout import any_of
from harness.tokenizer.rows import cut_chat
from prepare.bins.meta import token_dtype
from prepare.bins.pack import Block, cut_to_rows, pack
from prepare.bins.pieces import Piece
from prepare.readers.text import END_OF_TEXT

NO_IDS = np.empty(0, np.uint32)
NO_MASK = np.empty(0, np.uint8)


class LateChat(UserError):
    """A source that was taken for running text has a chat after all, whose question must not be learned."""


@dataclass(slots=True)
class Encoded:
    """A piece and its tokens. One that is left out has none."""

    piece: Piece
    ids: np.ndarray
    loss: np.ndarray | bool = True  # which ids carry loss; of plain text, all


def batch_chars(row: int, shard_tokens: int = 2**21) -> int:
    """Returns how many characters to encode at once: enough to keep every core busy, and to pack rows tightly."""
    return max(min(2**21, shard_tokens), 256 * row)


class Encoder:
    """Encodes one split, and counts what goes into it."""

    def __init__(self, cfg: DataSettings, tokenizer: Tokenizer, row: int, room: float = math.inf) -> None:
        self.cfg = cfg
        self.tokenizer = tokenizer
        self.row = row  # block_size + 1 if the split is packed, and otherwise 0
        self.room = room  # tokens that it may still take
        self.counts: Counter[str] = Counter()
        self.special_as_text: set[str] = set()  # special tokens that plain text wrote out, and that stayed text
        self.special_pattern = re.compile(any_of([*tokenizer.controls, END_OF_TEXT]))

        # The tokens around a text. Where they are the same, one between two texts is enough.
        self.opening = NO_IDS
        self.closing = NO_IDS
        if tokenizer.bos_id not in (None, tokenizer.eos_id):
            self.opening = np.array([tokenizer.bos_id], np.uint32)
        if tokenizer.eos_id is not None:
            self.closing = np.array([tokenizer.eos_id], np.uint32)

    def encode(self, pieces: Sequence[Piece]) -> Block:
        return self.assemble(self.tokenize(pieces))

    # The slow half, which several threads may run at once.

    def tokenize(self, pieces: Sequence[Piece]) -> list[Encoded]:
        """Returns each piece's tokens, in order."""
        if self.room <= 0:
            return []
        texts = iter(self.tokenize_texts([piece for piece in pieces if not piece.messages]))
        chats = iter(self.tokenize_chats([piece for piece in pieces if piece.messages]))
        return [next(chats if piece.messages else texts) for piece in pieces]

    def tokenize_texts(self, pieces: list[Piece]) -> list[Encoded]:
        arrays = self.text_ids([self.text_of(piece) for piece in pieces])
        return [Encoded(piece, self.wrap(piece, ids)) for piece, ids in zip(pieces, arrays, strict=True)]

    def text_of(self, piece: Piece) -> str:
        """Returns the text to encode. The space at a cut is dropped if the tokenizer will add one of its own."""
        if self.tokenizer.adds_space and not piece.first:
            return piece.text.removeprefix(" ")
        return piece.text

    def text_ids(self, texts: list[str]) -> list[np.ndarray]:
        """Returns each text's ids. A special token that it writes out stays text, unless `special_tokens` is set."""
        if self.cfg.special_tokens:
            return self.ids_with_special_tokens(texts)
        if not self.special_as_text:  # the first few are enough for a warning
            for text in texts:
                self.special_as_text.update(self.special_pattern.findall(text))
        return self.tokenizer.encode_arrays(texts)

    def ids_with_special_tokens(self, texts: list[str]) -> list[np.ndarray]:
        """Returns each text's ids, with special tokens. <|endoftext|> means the end token, whatever that is called."""
        tokenizer = self.tokenizer
        end_token = END_OF_TEXT
        if END_OF_TEXT not in tokenizer.controls and tokenizer.eos_id is not None:
            end_token = tokenizer.id_to_token(tokenizer.eos_id)
        special = {i for i, text in enumerate(texts) if self.special_pattern.search(text)}
        arrays = tokenizer.encode_arrays(["" if i in special else text for i, text in enumerate(texts)])
        for i in special:
            text = texts[i].replace(END_OF_TEXT, end_token)
            encoding = tokenizer.backend.encode(text, add_special_tokens=False)
            arrays[i] = np.array(encoding.ids, np.uint32)
        return arrays

    def wrap(self, piece: Piece, ids: np.ndarray) -> np.ndarray:
        """Returns the ids with a start token if the piece begins its document, and an end token if it ends it."""
        opening = self.opening if piece.first else NO_IDS
        closing = self.closing if piece.last else NO_IDS
        if self.cfg.special_tokens:  # the text may have brought its own
            if self.tokenizer.bos_id in ids[:1]:
                opening = NO_IDS
            if self.tokenizer.eos_id in ids[-1:]:
                closing = NO_IDS
        return np.concatenate([opening, ids, closing])

    def tokenize_chats(self, pieces: list[Piece]) -> list[Encoded]:
        if not pieces:  # not every tokenizer has a chat format
            return []
        rendered = [self.render(piece) for piece in pieces]
        accepted = [chat for chat in rendered if chat is not None]
        results = iter(chat_format(self.tokenizer).encode(accepted, self.cfg.train_on == "all"))
        encoded = []
        for piece, chat in zip(pieces, rendered, strict=True):
            if chat is None:
                encoded.append(Encoded(piece, NO_IDS, NO_MASK))
            else:
                ids, loss = next(results)
                encoded.append(Encoded(piece, ids, loss))
        return encoded

    def render(self, piece: Piece) -> Rendered | None:
        """Returns the chat as its template writes it, or None if the template refuses it and it may be skipped."""
        format = chat_format(self.tokenizer)
        try:
            return format.render(piece.messages or [])
        except UserError as error:
            if self.cfg.on_bad_record == "error":
                raise UserError(f"{piece.where}: {error} Or pass --on_bad_record=skip.") from None
            return None

    # The quick half, which must get the batches in order.

    def assemble(self, encoded: Sequence[Encoded]) -> Block:
        """Returns as much as there is room for, in one block, and counts it."""
        taken = []
        for item in encoded:
            if self.room <= 0:
                break
            parts = self.fit_chat(item) if item.piece.messages else [self.fit_text(item)]
            tokens = sum(len(part.ids) for part in parts)
            if tokens:
                taken += parts
                self.room -= tokens
                self.count_text(parts[0].piece)
        if self.row:
            block = self.pack_rows(taken)
        else:
            arrays = [item.ids for item in taken]
            block = Block(np.concatenate([NO_IDS, *arrays]), NO_MASK)
        self.count_tokens(block)
        dtype = token_dtype(self.tokenizer.vocab_size)
        return Block(block.tokens.astype(dtype), block.mask)

    def fit_text(self, item: Encoded) -> Encoded:
        """Returns the piece, or else as many of its characters as fit before the end token, which fills the split."""
        piece = item.piece
        end_to_come = 0 if piece.last else len(self.closing)
        if len(item.ids) + end_to_come <= self.room:
            return item
        room = self.room - len(self.closing)
        if piece.first:
            room -= len(self.opening)
        self.room = 0
        text = self.text_of(piece)

        def is_too_long(chars: int) -> bool:
            [ids] = self.text_ids([text[:chars]])
            return len(ids) > room

        chars = bisect_left(range(1, len(piece.text) + 1), True, key=is_too_long)
        piece = replace(piece, text=text[:chars], last=True)
        [ids] = self.text_ids([piece.text])
        if piece.first and not chars:  # an empty document gets no start and end tokens
            return Encoded(piece, ids)
        return Encoded(piece, self.wrap(piece, ids))

    def fit_chat(self, item: Encoded) -> list[Encoded]:
        """Returns the chat in parts that each fit a row, or none if it is left out."""
        if not self.row:
            cure = "Make the chats a source of their own in a mixture, or do without --stream."
            raise LateChat(f"{item.piece.where}: a chat comes after a stream has begun as plain text.\n{cure}")
        parts = [Encoded(item.piece, ids, loss) for ids, loss in cut_chat(item.ids, np.asarray(item.loss), self.row)]
        if sum(len(part.ids) for part in parts) > self.room and self.counts["documents"]:
            self.room = 0
            return []

        if not len(item.ids):
            outcome = "chats_refused"
        elif not parts:
            outcome = "chats_unanswered"
        elif len(item.ids) > self.row:
            outcome = "chats_long"
        else:
            outcome = "chats_whole"
        self.counts[outcome] += 1
        return parts

    def pack_rows(self, items: Sequence[Encoded]) -> Block:
        """Returns rows of whole chats. Plain text among them is cut to fit."""
        documents = []
        for item in items:
            documents += cut_to_rows(item.ids, item.loss, self.row)
        pad_id = self.tokenizer.pad_id
        if pad_id is None:
            pad_id = self.tokenizer.eos_id or 0
        return pack(documents, self.row, pad_id)

    def count_text(self, piece: Piece) -> None:
        self.counts["documents"] += piece.first
        self.counts["chars"] += len(piece.text)
        self.counts["bytes"] += len(piece.text.encode(errors="surrogatepass"))

    def count_tokens(self, block: Block) -> None:
        tokenizer = self.tokenizer
        padding = block.padding
        self.counts["tokens"] += len(block) - padding
        self.counts["padding"] += padding
        if tokenizer.unk_id not in (None, tokenizer.eos_id, tokenizer.pad_id):
            self.counts["unknown"] += int(np.count_nonzero(block.tokens == tokenizer.unk_id))
