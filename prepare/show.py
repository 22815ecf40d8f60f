"""Prints the documents in a corpus's bins, for `python -m prepare --show`."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

from data import LOSS, PADDING, START, Bin, Corpus
from harness.tokenizer import Tokenizer
from prepare.bins.split import SPLITS

CHUNK = 2**16  # tokens read at once
LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # that json.dumps does not escape


@dataclass
class StoredDocument:
    ids: list[int] = field(default_factory=list)
    loss: list[bool] = field(default_factory=list)  # whether each id carries loss


def show_documents(corpus: Corpus, count: int) -> None:
    """Prints the first `count` documents of each split, or all if it is negative, one JSON object a line."""
    for split in SPLITS:
        bins: list[Bin] = []
        for part in corpus.parts:
            bins += part.train if split == "train" else part.val
        documents = chain.from_iterable(read_documents(bin, corpus.tokenizer) for bin in bins)
        for document in islice(documents, None if count < 0 else count):
            print(as_json(split, document, corpus.tokenizer))


def tokens_with_flags(bin: Bin) -> Iterator[tuple[int, int]]:
    """Yields each id with its byte of the mask. All of running text carries loss."""
    for start in range(0, bin.tokens, CHUNK):
        count = min(CHUNK, bin.tokens - start)
        ids = bin.read(start, count).tolist()
        mask = bin.read_mask(start, count).tolist() if bin.packed else [LOSS] * count
        yield from zip(ids, mask, strict=True)


def read_documents(bin: Bin, tokenizer: Tokenizer) -> Iterator[StoredDocument]:
    """Yields a bin's documents. Chats are cut apart by their mask, and running text at its end tokens."""
    document = StoredDocument()
    for id, flags in tokens_with_flags(bin):
        if bin.packed:
            starts_another = bool(flags & START)
        else:
            starts_another = len(document.ids) > 1 and document.ids[-1] == tokenizer.eos_id
        if starts_another and document.ids:
            yield document
            document = StoredDocument()
        if not flags & PADDING:
            document.ids.append(id)
            document.loss.append(bool(flags & LOSS))
    if document.ids:
        yield document


def as_json(split: str, document: StoredDocument, tokenizer: Tokenizer) -> str:
    """Returns the document as one line. Its texts leave out its own start and end tokens."""
    ids = document.ids
    start = 1 if ids[0] == tokenizer.bos_id else 0
    end = len(ids) - 1 if ids[-1] == tokenizer.eos_id else len(ids)
    trained = [ids[i] for i in range(start, end) if document.loss[i]]
    row = {
        "split": split,
        "ids": ids,
        "text": decode_with_special_tokens(ids[start:end], tokenizer),
        "trained": decode_with_special_tokens(trained, tokenizer),
    }
    return json.dumps(row, ensure_ascii=False).translate(LINE_BREAKS)


def decode_with_special_tokens(ids: Sequence[int], tokenizer: Tokenizer) -> str:
    decoder = tokenizer.decoder()
    texts = []
    for id in ids:
        is_text = bool(tokenizer.piece(id))
        texts.append(decoder.step(id) if is_text else tokenizer.id_to_token(id))
    return "".join(texts) + decoder.flush()
