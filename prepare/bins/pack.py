"""Pieces in, tokens out: running text with its special tokens, or chats packed whole into rows."""

import re
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from data import token_dtype
from harness.errors import UserError
from harness.settings import Config
from harness.tokenizer import Tokenizer
from harness.tokenizer.chat import Rendered, any_of, chat_format
from prepare.bins.pieces import Piece
from prepare.readers.text import END_OF_TEXT

LOSS, START, PADDING = 1, 2, 4  # the bits of a .mask byte: carries loss, starts a document, fills up a row


class Encoded(NamedTuple):
    piece: Piece
    ids: np.ndarray
    loss: np.ndarray | bool = True  # for a chat, which ids carry it


class Block(NamedTuple):
    tokens: np.ndarray
    mask: np.ndarray  # a byte a token if packed, else empty


@dataclass
class Encoder:
    """Encodes one split, and counts what goes into it."""

    cfg: Config
    tokenizer: Tokenizer
    row: int  # block_size + 1 if the split is packed, else 0
    room: float = float("inf")  # tokens that it may still take
    counts: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        bos, eos = self.tokenizer.bos_id, self.tokenizer.eos_id
        self.opening = np.array([] if bos in (None, eos) else [bos], np.uint32)  # one between two texts is enough
        self.closing = np.array([] if eos is None else [eos], np.uint32)
        self.special = re.compile(any_of([*self.tokenizer.controls, END_OF_TEXT]))
        self.format = partial(chat_format, self.tokenizer, self.cfg.as_released)  # made at the first chat
        self.spelled: set[str] = set()  # special tokens that plain text spelled out, and that stayed text

    def encode(self, pieces: Sequence[Piece]) -> Block:
        return self.assemble(self.tokenize(pieces))

    def tokenize(self, pieces: Sequence[Piece]) -> list[Encoded]:
        """The slow half. Several threads may be at it."""
        if self.room <= 0:
            return []
        texts = iter(self.encode_texts([self.text_of(piece) for piece in pieces if not piece.messages]))
        rendered = [self.render(piece) for piece in pieces if piece.messages]
        chats = iter(self.format().encode(rendered, self.cfg.train_on == "all") if rendered else [])
        return [Encoded(p, *next(chats)) if p.messages else Encoded(p, self.wrap(p, next(texts))) for p in pieces]

    def encode_texts(self, texts: list[str]) -> list[np.ndarray]:
        """A special token's spelling stays text, unless `special_tokens` is set."""
        found = {i: text for i, text in enumerate(texts) if not self.spelled and self.special.search(text)}
        if not self.cfg.special_tokens:
            self.spelled.update(token for text in found.values() for token in self.special.findall(text))
            return self.tokenizer.encode_arrays(texts)
        ids = self.tokenizer.encode_arrays(["" if i in found else text for i, text in enumerate(texts)])
        own = END_OF_TEXT in self.tokenizer.controls or self.tokenizer.eos_id is None
        end = END_OF_TEXT if own else self.tokenizer.spelling(self.closing[0])
        for i, text in found.items():
            encoding = self.tokenizer.backend.encode(text.replace(END_OF_TEXT, end), add_special_tokens=False)
            ids[i] = np.array(encoding.ids, np.uint32)
        return ids

    def assemble(self, encoded: Sequence[Encoded]) -> Block:
        """The other half, which takes the batches in order: as much as there is room for, counted and joined."""
        sequences = []
        for item in encoded:
            if self.room <= 0:
                break
            item = self.admit_chat(item) if item.piece.messages else self.admit_text(item)
            if len(item.ids):
                sequences.append(item)
                self.room -= len(item.ids)
                self.counts["documents"] += item.piece.first
                self.counts["chars"] += len(item.piece.text)
                self.counts["bytes"] += len(item.piece.text.encode(errors="surrogatepass"))
        text = np.concatenate([self.closing[:0], *(item.ids for item in sequences)])
        block = self.pack(sequences) if self.row else Block(text, np.empty(0, np.uint8))
        padding = int(np.count_nonzero(block.mask & PADDING))
        self.counts["tokens"] += len(block.tokens) - padding
        self.counts["padding"] += padding
        if self.tokenizer.unk_id not in (None, self.tokenizer.eos_id, self.tokenizer.pad_id):
            self.counts["unknown"] += int(np.count_nonzero(block.tokens == self.tokenizer.unk_id))
        return Block(block.tokens.astype(token_dtype(self.tokenizer.vocab_size)), block.mask)

    def text_of(self, piece: Piece) -> str:
        """A tokenizer that starts every text with a space gives back the one at which the piece was cut."""
        return piece.text.removeprefix(" ") if not piece.first and self.tokenizer.adds_space else piece.text

    def wrap(self, piece: Piece, ids: np.ndarray) -> np.ndarray:
        first, last = piece.first, piece.last
        if self.cfg.special_tokens:  # the text may have brought its own
            first, last = first and self.tokenizer.bos_id not in ids[:1], last and self.tokenizer.eos_id not in ids[-1:]
        return np.concatenate([self.opening] * first + [ids] + [self.closing] * last)

    def render(self, piece: Piece) -> Rendered:
        format = self.format()
        try:
            return format.render(piece.messages or [])
        except UserError as error:
            if self.cfg.on_bad_record == "error":
                raise UserError(f"{piece.where}: {error} Or pass --on_bad_record=skip.") from None
            return "", []

    def admit_text(self, item: Encoded) -> Encoded:
        """The piece, or as many of its characters as fit before the end token."""
        piece = item.piece
        if len(item.ids) + len(self.closing) * (not piece.last) <= self.room:
            return item
        room, self.room = self.room - len(self.opening) * piece.first - len(self.closing), 0
        text, sizes = self.text_of(piece), range(1, len(piece.text) + 1)
        size = bisect_left(sizes, True, key=lambda size: len(self.encode_texts([text[:size]])[0]) > room)
        piece, ids = replace(piece, text=text[:size], last=True), self.encode_texts([text[:size]])[0]
        return Encoded(piece, self.wrap(piece, ids) if size or not piece.first else ids)

    def admit_chat(self, item: Encoded) -> Encoded:
        """The chat, cut to fit a row. One that is left out has no ids."""
        piece, ids, loss = item.piece, item.ids, np.asarray(item.loss)
        size, only_seen = min(len(ids), self.row or len(ids)), any("weight" in turn for turn in piece.messages or [])
        if size > self.room and self.counts["documents"]:
            size = self.room = 0
        elif not loss[1:size].any() or (not self.row and only_seen):  # all of running text is learned
            self.counts["chats_dropped" if size else "chats_refused"] += 1
            size = 0
        else:
            self.counts["chats_as_text" if not self.row else "chats_cut" if size < len(ids) else "chats_whole"] += 1
        return Encoded(piece, ids[:size], loss[:size])

    def pack(self, sequences: Sequence[Encoded]) -> Block:
        """Rows of whole chats. Plain text among them is cut to fit, and all of it carries loss."""
        items = []
        for _, ids, loss in sequences:
            flags = np.full(len(ids), loss, np.uint8)
            flags[:: self.row] = START  # and no loss: what precedes it in the row is another document
            items += [(ids[i : i + self.row], flags[i : i + self.row]) for i in range(0, len(ids) - 1, self.row)]
        rows = best_fit([len(ids) for ids, _ in items], self.row)
        pad = self.tokenizer.pad_id if self.tokenizer.pad_id is not None else self.tokenizer.eos_id or 0
        tokens, mask = np.full((len(rows), self.row), pad, np.uint32), np.full((len(rows), self.row), PADDING, np.uint8)
        for i, row in enumerate(rows):
            ids, flags = (np.concatenate(arrays) for arrays in zip(*(items[j] for j in row), strict=True))
            tokens[i, : len(ids)], mask[i, : len(ids)] = ids, flags
        return Block(tokens.ravel(), mask.ravel())


def batch_chars(row: int, shard_tokens: int = 2**21) -> int:
    """The characters to encode at once: enough for every core, and to fill so many rows that the last hardly counts."""
    return max(min(2**21, shard_tokens), 256 * row)


def best_fit(sizes: Sequence[int], width: int) -> list[list[int]]:
    """Indexes into `sizes`, in rows of at most `width`: longest first, each into the fullest row that has room."""
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # sorted: the room left, and in which row
    for i in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        if (at := bisect_left(gaps, (sizes[i], 0))) == len(gaps):
            gaps.append((width, len(rows)))
            rows.append([])
        room, row = gaps.pop(at)
        rows[row].append(i)
        insort(gaps, (room - sizes[i], row))
    return sorted(sorted(row) for row in rows)
