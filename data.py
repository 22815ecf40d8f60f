"""Token bins, and the batches that are read from them.

A bin is a flat file of token ids, written by prepare/. A row is one training sequence of block_size tokens. Which row
comes n-th is a pure function of the seed and n. So one counter is the whole data position, whatever the batch size or
the number of processes, and a resumed run needs no shuffled list or loader's state.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from harness.devices import to_device
from harness.files import Json
from harness.scoring import Excerpt
from harness.tokenizer import Tokenizer
from model import IGNORE, Documents

# Chats are packed whole into rows of block_size + 1 tokens. A .mask file beside the bin has these bits a token.
LOSS = 1  # it is part of an answer, so predicting it carries loss
START = 2  # it starts a chat
PADDING = 4  # it only fills up a row


@dataclass
class Row:
    """One sequence. Each array has block_size entries."""

    inputs: np.ndarray
    targets: np.ndarray  # the next token, or IGNORE
    starts: np.ndarray | None = None  # true where a chat starts; None in running text


@dataclass
class Batch:
    inputs: Tensor  # (B, T)
    targets: Tensor  # (B, T)
    documents: Documents | None  # None unless the corpus has chats

    def to(self, device: torch.device) -> "Batch":
        documents = self.documents
        if documents is not None:
            positions = to_device(documents.positions, device)
            documents = Documents(positions, to_device(documents.bounds, device), documents.longest)
        return Batch(to_device(self.inputs, device), to_device(self.targets, device), documents)


@dataclass(frozen=True)
class Bin:
    """A flat file of tokens: running text, or packed chats.

    prepare/bins/checked.py extends it, to notice damage and to keep a large file's pages from piling up in memory.
    """

    path: Path
    dtype: str  # uint16 or uint32
    tokens: int
    packed: bool = False
    header: int = 0  # bytes before the first token, in some other trainers' bins

    @cached_property
    def token_map(self) -> np.ndarray:
        if not self.tokens:  # an empty file cannot be mapped
            return np.zeros(0, self.dtype)
        return np.memmap(str(self.path), self.dtype, mode="r", offset=self.header, shape=self.tokens)

    @cached_property
    def mask_map(self) -> np.ndarray:
        return np.memmap(str(self.path.with_suffix(".mask")), np.uint8, mode="r")

    def read(self, start: int, count: int) -> np.ndarray:
        """Returns `count` tokens from `start` on, or fewer at the end of the file."""
        return np.array(self.token_map[start : start + count], dtype=np.int64)

    def read_mask(self, start: int, count: int) -> np.ndarray:
        return np.array(self.mask_map[start : start + count])

    def rows(self, block_size: int, partial: bool = False) -> int:
        """Returns how many rows there are. With `partial`, a short last one counts."""
        if self.packed:
            return self.tokens // (block_size + 1)
        targets = max(0, self.tokens - 1)
        return math.ceil(targets / block_size) if partial else targets // block_size

    def row(self, index: int, block_size: int, shift: int = 0) -> Row:
        """Returns one row. In running text, `shift` moves the cuts between rows by that many tokens."""
        if self.packed:
            return self.chat_row(index, block_size)
        tokens = self.read(index * block_size + shift, block_size + 1)
        missing = block_size + 1 - len(tokens)
        if not missing:
            return Row(inputs=tokens[:-1], targets=tokens[1:])
        if shift:  # pushed past the end of the file, the last row goes on at its start
            tokens = np.concatenate([tokens, self.read(0, missing)])
            return Row(inputs=tokens[:-1], targets=tokens[1:])
        inputs = np.pad(tokens[:-1], (0, missing))  # a short last row, which only evaluation asks for
        targets = np.pad(tokens[1:], (0, missing), constant_values=IGNORE)
        return Row(inputs, targets)

    def chat_row(self, index: int, block_size: int) -> Row:
        length = block_size + 1
        tokens = self.read(index * length, length)
        mask = self.read_mask(index * length, length)
        targets = np.where(mask[1:] & LOSS, tokens[1:], IGNORE)
        return Row(tokens[:-1], targets, starts=(mask[:-1] & START) > 0)


def count_rows(bins: Sequence[Bin], block_size: int, partial: bool = False) -> int:
    return sum(bin.rows(block_size, partial) for bin in bins)


def locate(bins: Sequence[Bin], index: int, block_size: int, partial: bool = False) -> tuple[Bin, int]:
    """Returns the bin that holds row `index` of all of them, and the row's number in that bin."""
    for bin in bins:
        rows = bin.rows(block_size, partial)
        if index < rows:
            return bin, index
        index -= rows
    raise IndexError(index)


def make_batch(rows: Sequence[Row], has_chats: bool) -> Batch:
    inputs = np.stack([row.inputs for row in rows])
    targets = np.stack([row.targets for row in rows])
    documents = find_documents(rows) if has_chats else None
    return Batch(torch.from_numpy(inputs), torch.from_numpy(targets), documents)


def find_documents(rows: Sequence[Row]) -> Documents:
    """Returns where the chats lie in these rows. A row of running text counts as one document."""
    is_start = np.zeros((len(rows), len(rows[0].inputs)), dtype=bool)  # (B, T)
    for i, row in enumerate(rows):
        if row.starts is not None:
            is_start[i] = row.starts
    is_start[:, 0] = True

    starts = np.flatnonzero(is_start)  # in the rows laid end to end
    document = is_start.cumsum() - 1  # which one each token is in
    positions = np.arange(is_start.size) - starts[document]
    bounds = np.append(starts, is_start.size).astype(np.int32)
    longest = int(positions.max()) + 1
    return Documents(torch.from_numpy(positions.reshape(is_start.shape)), torch.from_numpy(bounds), longest)


@lru_cache(4096)
def mix(*numbers: int) -> int:
    """Hashes some integers to 64 bits, the same on every machine and in every version of Python."""
    text = ",".join(str(number) for number in numbers)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def permute(index: int, count: int, key: int) -> int:
    """Returns where a shuffle of range(count) sends `index`, without a table. Each key gives another shuffle.

    A Feistel network shuffles all the numbers of so many bits. It is applied again until the result is below `count`.
    """
    half_bits = (count.bit_length() + 1) // 2
    half = 2**half_bits
    while True:
        left, right = divmod(index, half)
        for turn in range(4):
            scrambled = left ^ (mix(key, turn, right) % half)
            left = right
            right = scrambled
        index = left * half + right
        if index < count:
            return index


class Feed(Protocol):
    """A streamed source (prepare/bins/stream.py). Its bins, called shards, are written while the run trains.

    All but the last have the same length.
    """

    first: Bin  # shard 0, which stays on disk

    @property
    def ended(self) -> bool:
        """Whether the end of the source is known. It is, at the latest, when the last shard is there."""

    def rows(self, block_size: int) -> int:
        """Returns the rows in the whole stream: an estimate until it has `ended`."""

    def request(self, shards: Sequence[int]) -> bool:
        """Asks for these shards without waiting. Returns whether each is on disk, or is known to lie past the end.

        If an error has stopped their making, it raises that.
        """

    def shard(self, index: int) -> Bin: ...

    def bookmark(self, index: int) -> Json | None:
        """Returns the place in the source from which this shard can be made, without reading all that came before."""

    def close(self) -> None: ...


@dataclass
class Place:
    """Where in a source its n-th row is drawn. A source that is not streamed counts as a single shard."""

    epoch: int
    shard: int
    index: int  # within the shard, before shuffling


@dataclass
class Part:
    """One source of a mixture. Most corpora have just one."""

    train: Sequence[Bin]  # of a stream, only its first shard
    val: Sequence[Bin]
    weight: float = 1.0
    feed: Feed | None = None

    def rows(self, block_size: int) -> int:
        if self.feed:
            return self.feed.rows(block_size)
        return count_rows(self.train, block_size)

    def place(self, n: int, block_size: int) -> Place:
        if not self.feed:
            epoch, index = divmod(n, self.rows(block_size))
            return Place(epoch, shard=0, index=index)
        epoch = 0  # until the stream's length is known
        if self.feed.ended:
            epoch, n = divmod(n, self.rows(block_size))
        shard, index = divmod(n, self.feed.first.rows(block_size))
        return Place(epoch, shard, index)

    def row(self, n: int, block_size: int, seed: int) -> Row:
        """Returns the n-th row drawn from this source. Each epoch shuffles anew, and cuts the text elsewhere."""
        place = self.place(n, block_size)
        bins = [self.feed.shard(place.shard)] if self.feed else self.train
        key = mix(seed, place.epoch, place.shard)
        shuffled = permute(place.index, count_rows(bins, block_size), key)
        bin, index = locate(bins, shuffled, block_size)
        shift = key % block_size if place.epoch else 0
        return bin.row(index, block_size, shift)


class FixedRows:
    """A split's rows for evaluation. Every token is a target once, in a shuffled order that no seed changes."""

    def __init__(self, bins: Sequence[Bin], block_size: int) -> None:
        self.bins = bins
        self.block_size = block_size
        self.count = count_rows(bins, block_size, partial=True)

    def row(self, n: int) -> Row:
        shuffled = permute(n, self.count, key=0)
        bin, index = locate(self.bins, shuffled, self.block_size, partial=True)
        return bin.row(index, self.block_size)

    def batch(self, numbers: Sequence[int]) -> Batch:
        """Returns these rows. For none it returns one without targets, so that every process can take its turn."""
        rows = [self.row(n) for n in numbers]
        if not rows:
            rows = [Row(inputs=np.full(self.block_size, 0), targets=np.full(self.block_size, IGNORE))]
        return make_batch(rows, has_chats=any(bin.packed for bin in self.bins))


@dataclass
class Corpus:
    """Everything that a run reads. `prepare.open_corpus` makes one."""

    parts: Sequence[Part]
    tokenizer: Tokenizer
    fingerprint: str  # of the tokens, wherever they are kept
    block_size: int
    seed: int
    texts: dict[str, Excerpt] = field(default_factory=dict)  # eval_texts by name, whose perplexity is reported

    def __post_init__(self) -> None:
        weights = [Fraction(part.weight) for part in self.parts]
        # Each part's share of the rows that the parts before it leave.
        self.shares = [weight / sum(weights[i:]) for i, weight in enumerate(weights)]

    def batch(self, start: int, size: int) -> Batch:
        """Returns the `size` training rows from number `start` on."""
        rows = [self.row(n) for n in range(start, start + size)]
        return make_batch(rows, has_chats=any(self.packed_parts()))

    def row(self, n: int) -> Row:
        """Returns the n-th training row, from the part whose turn it is."""
        before = self.drawn(n)
        after = self.drawn(n + 1)
        turn = next(i for i in range(len(self.parts)) if after[i] > before[i])
        return self.parts[turn].row(before[turn], self.block_size, mix(self.seed, turn))

    def drawn(self, n: int) -> list[int]:
        """Returns how many of the first n rows each part gave. They take turns, so every stretch is well mixed.

        The counts add up to n, and none ever falls. So from n to n + 1, exactly one of them rises.
        """
        counts = []
        for share in self.shares:
            count = n * share.numerator // share.denominator
            counts.append(count)
            n -= count
        return counts

    def fixed_rows(self, split: str) -> FixedRows:
        """Returns the rows on which "train" or "val" is evaluated. A mixture's weights play no part in that."""
        bins: list[Bin] = []
        for part in self.parts:
            bins += part.train if split == "train" else part.val
        return FixedRows(bins, self.block_size)

    def packed_parts(self) -> list[bool]:
        """Returns, for each part, whether it holds chats."""
        return [part.train[0].packed for part in self.parts]

    def epoch_rows(self) -> int:
        """Returns how many rows are drawn before some part comes round again."""
        total = sum(part.weight for part in self.parts)
        lengths = [part.rows(self.block_size) * (total / part.weight) for part in self.parts]
        return math.floor(min(lengths))

    # The rest matters only for streams.

    def ready(self, start: int, size: int) -> bool:
        """Returns whether these rows can be read now, and asks for the shards that they need."""
        for part, first, last in zip(self.parts, self.drawn(start), self.drawn(start + size), strict=True):
            if not part.feed or first == last:
                continue
            had_ended = part.feed.ended
            shards = dict.fromkeys(part.place(n, self.block_size).shard for n in range(first, last))
            if not part.feed.request(list(shards)):
                return False
            if part.feed.ended != had_ended:  # some of the rows may belong to the next epoch after all
                return self.ready(start, size)
        return True

    def bookmarks(self, n: int) -> list[Json | None]:
        """Returns what each stream needs to go on from row n, even on a machine that has none of its shards."""
        bookmarks = []
        for part, count in zip(self.parts, self.drawn(n), strict=True):
            shard = part.place(count, self.block_size).shard
            bookmarks.append(part.feed.bookmark(shard) if part.feed else None)
        return bookmarks

    def without_streams(self) -> "Corpus":
        """Returns a corpus that never waits, since each stream is cut to its first shard."""
        return replace(self, parts=[replace(part, feed=None) for part in self.parts])

    def close(self) -> None:
        for part in self.parts:
            if part.feed:
                part.feed.close()
