"""Packs chats whole into rows of one length, with a mask that says what each token is."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from data import PADDING, START


@dataclass(slots=True)
class Block:
    """A run of tokens, as they are stored."""

    tokens: np.ndarray
    mask: np.ndarray  # a byte a token if they are packed, and otherwise empty

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def padding(self) -> int:
        return int(np.count_nonzero(self.mask & PADDING))

    def part(self, start: int, count: int) -> "Block":
        end = start + count
        return Block(self.tokens[start:end], self.mask[start:end])


def join(blocks: Sequence[Block]) -> Block:
    tokens = np.concatenate([block.tokens for block in blocks])
    mask = np.concatenate([block.mask for block in blocks])
    return Block(tokens, mask)


def cut_to_rows(ids: np.ndarray, loss: np.ndarray | bool, width: int) -> list[Block]:
    """Returns a document in parts of at most `width` tokens. A last part of one token has no target, and is dropped."""
    mask = np.full(len(ids), loss, np.uint8)
    mask[::width] = START  # and no loss: what precedes it in the row is another document
    document = Block(ids, mask)
    return [document.part(start, width) for start in range(0, len(ids) - 1, width)]


def pack(documents: Sequence[Block], width: int, pad_id: int) -> Block:
    """Returns the documents in padded rows of `width` tokens, laid end to end."""
    rows = best_fit([len(document) for document in documents], width)
    tokens = np.full((len(rows), width), pad_id, np.uint32)
    mask = np.full((len(rows), width), PADDING, np.uint8)
    for number, indexes in enumerate(rows):
        row = join([documents[index] for index in indexes])
        tokens[number, : len(row)] = row.tokens
        mask[number, : len(row)] = row.mask
    return Block(tokens.ravel(), mask.ravel())


def best_fit(sizes: Sequence[int], width: int) -> list[list[int]]:
    """Returns indexes into `sizes`, in rows of at most `width`: longest first, each into the fullest row with room."""
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # kept sorted: the room that is left, and in which row
    longest_first = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    for index in longest_first:
        size = sizes[index]
        tightest = bisect_left(gaps, (size, 0))
        if tightest == len(gaps):  # no row has room
            gaps.append((width, len(rows)))
            rows.append([])
        room, row = gaps.pop(tightest)
        rows[row].append(index)
        insort(gaps, (room - size, row))
    return sorted(sorted(row) for row in rows)
