"""Token bins, and the batches read from them.

A dataset is a folder: meta.json, the tokenizer, and flat files of token ids. Training row n is a pure function
of the seed and n, so one counter is the whole data position, whatever the batch size or number of processes.
"""

import hashlib
import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from harness.errors import UserError
from harness.tokenizer import Tokenizer

FORMAT = 1  # of meta.json and the files beside it
IGNORE = -1  # a target that carries no loss
CHECKED = 2**12  # bytes of a bin to each CRC-32 in the .crc file beside it

Row = tuple[np.ndarray, np.ndarray]  # inputs and targets, (T,) each; a batch is the same with (B, T)


def token_dtype(vocab_size: int) -> str:
    return "uint16" if vocab_size <= 2**16 else "uint32"


def checksums(data: bytes) -> bytes:
    return b"".join(zlib.crc32(data[i : i + CHECKED]).to_bytes(4, "little") for i in range(0, len(data), CHECKED))


def damaged(file: object) -> UserError:
    return UserError(f"{file} is missing or damaged.\nDelete its dataset's folder, and it will be prepared again.")


def read_checked(path: Path, offset: int, size: int) -> bytes:
    # Not a memory map: a lasting one keeps every page it touched resident, and a new one is slower than a read.
    block, skip = divmod(offset, CHECKED)
    with path.open("rb") as file:
        file.seek(block * CHECKED)
        data = file.read(math.ceil((skip + size) / CHECKED) * CHECKED)
    with suppress(FileNotFoundError), open(f"{path}.crc", "rb") as file:  # noqa: PTH123 (other trainers' bins have none)
        file.seek(4 * block)
        if len(data) < skip + size or (found := checksums(data)) != file.read(len(found)):
            raise damaged(path)
    return data[skip : skip + size]


@dataclass(frozen=True)
class Bin:
    """A flat file of tokens: running text, or chats packed whole into rows of block_size + 1."""

    path: Path
    dtype: str
    tokens: int
    packed: bool = False  # if so, a .mask file beside it has a byte a token, bit 0 for loss and bit 1 for a start
    header: int = 0  # bytes before the first token

    def rows(self, block_size: int, partial: bool = False) -> int:
        """How many rows there are. With `partial`, a short last one counts."""
        if self.packed:
            return self.tokens // (block_size + 1)
        return max(0, self.tokens - 1 + (block_size - 1 if partial else 0)) // block_size

    def read(self, start: int, count: int) -> np.ndarray:
        width, count = np.dtype(self.dtype).itemsize, min(count, self.tokens - start)
        data = read_checked(self.path, self.header + start * width, count * width)
        return np.frombuffer(data, self.dtype).astype(np.int64)

    def mask(self, index: int, block_size: int, shift: int = 0) -> np.ndarray:
        """A row's bytes of the .mask file. Running text has no bit set."""
        size, path = block_size + 1, self.path.with_suffix(".mask")
        return np.frombuffer(read_checked(path, index * size, size) if self.packed else bytes(size), np.uint8)

    def row(self, index: int, block_size: int, shift: int = 0) -> Row:
        """One row. `shift` moves the cuts in running text; what it pushes past the end wraps to the start."""
        if self.packed:
            tokens, mask = self.read(index * (block_size + 1), block_size + 1), self.mask(index, block_size)
            return tokens[:-1], np.where(mask[1:] & 1, tokens[1:], IGNORE)
        tokens = self.read(index * block_size + shift, block_size + 1)
        missing = block_size + 1 - len(tokens)
        if missing and not shift:
            return np.pad(tokens[:-1], (0, missing)), np.pad(tokens[1:], (0, missing), constant_values=IGNORE)
        if missing:
            tokens = np.concatenate([tokens, self.read(0, missing)])
        return tokens[:-1], tokens[1:]


@lru_cache(4096)
def mix(*numbers: int) -> int:
    """64 well-mixed bits from some integers, the same on every machine and version."""
    return int.from_bytes(hashlib.blake2b(",".join(map(str, numbers)).encode(), digest_size=8).digest())


def permute(index: int, count: int, key: int) -> int:
    """Where a shuffle of range(count) sends `index`, with no table: a Feistel network, rerun until in range."""
    half = (count.bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << half)
        for turn in range(4):
            left, right = right, left ^ (mix(key, turn, right) % (1 << half))
        index = left << half | right
        if index < count:
            return index


def locate(bins: Sequence[Bin], index: int, block_size: int, partial: bool = False) -> tuple[Bin, int]:
    """The bin that holds row `index` of all of them, and the row's number there."""
    for bin in bins:
        if index < bin.rows(block_size, partial):
            return bin, index
        index -= bin.rows(block_size, partial)
    raise IndexError(index)


class Feed(Protocol):
    """Shards that are written while the run trains. All but the last have the same length."""

    first: Bin  # shard 0, which stays on disk

    def rows(self, block_size: int) -> int:
        """Rows in the whole stream: exact once `ended`, and until then estimated from the first part alone."""

    @property
    def ended(self) -> bool:
        """Whether the end is known. It is known no later than the last shard is offered."""

    def request(self, shards: Sequence[int]) -> bool:
        """Ask for the shards of the next step, without waiting: is each on disk, or known to lie past the end?

        Raises the error that stopped their making, if one did.
        """

    def shard(self, index: int) -> Bin: ...

    def bookmark(self, index: int) -> Any:
        """JSON from which an empty data_dir can go on at this shard, without reading all that came before."""

    def close(self) -> None: ...


@dataclass
class Part:
    """One source of a mixture. Most corpora have just one."""

    train: Sequence[Bin]  # shuffled together, anew each epoch; with a feed, only its first shard
    val: Sequence[Bin]
    weight: float = 1.0
    feed: Feed | None = None

    def rows(self, block_size: int) -> int:
        return self.feed.rows(block_size) if self.feed else sum(bin.rows(block_size) for bin in self.train)

    def place(self, n: int, block_size: int) -> tuple[int, int, int]:
        """The epoch, the shard and the place in it of row n. Without a feed, everything is one shard."""
        epoch, n = (0, n) if self.feed and not self.feed.ended else divmod(n, self.rows(block_size))
        return (epoch, *divmod(n, self.feed.first.rows(block_size))) if self.feed else (epoch, 0, n)

    def row(self, n: int, block_size: int, seed: int, read: Callable[..., Any] = Bin.row) -> Any:
        epoch, shard, n = self.place(n, block_size)
        bins, key = [self.feed.shard(shard)] if self.feed else self.train, mix(seed, epoch, shard)
        bin, index = locate(bins, permute(n, sum(bin.rows(block_size) for bin in bins), key), block_size)
        return read(bin, index, block_size, shift=key % block_size if epoch else 0)


@dataclass
class Corpus:
    """Everything the loop reads."""

    parts: Sequence[Part]
    tokenizer: Tokenizer
    fingerprint: str  # of the tokens, wherever they are kept
    block_size: int
    seed: int
    apart: bool = False  # whether attention is to keep its packed chats apart

    def __post_init__(self) -> None:
        # Each part's share of the rows that the parts before it leave.
        weights = [Fraction(part.weight) for part in self.parts]
        self.shares = [weight / sum(weights[i:]) for i, weight in enumerate(weights)]

    def check_length(self) -> None:
        for part in self.parts:
            if not any(bin.rows(self.block_size) for bin in part.train):
                tokens, size = max((bin.tokens for bin in part.train), default=0), self.block_size
                problem = f"the training split has {tokens} tokens, and block_size={size} needs {size + 1}"
                raise UserError(f"{problem}.\nUse more text, or lower --block_size.")

    def epoch_rows(self) -> int:
        """How many rows are drawn before some part comes round again."""
        total = sum(part.weight for part in self.parts)
        return min(math.floor(part.rows(self.block_size) * (total / part.weight)) for part in self.parts)

    def drawn(self, n: int) -> list[int]:
        """How many of the first n rows each part gave. Parts take turns, so any stretch has the right mixture."""
        counts = []
        for share in self.shares:
            counts.append(math.floor(n * share))
            n -= counts[-1]
        return counts

    def row(self, n: int, read: Callable[..., Any] = Bin.row) -> Any:
        before, after = self.drawn(n), self.drawn(n + 1)
        turn = next(i for i in range(len(self.parts)) if after[i] > before[i])
        return self.parts[turn].row(before[turn], self.block_size, mix(self.seed, turn), read)

    def batch(self, start: int, size: int) -> Row:
        return stack(self.row(n) for n in range(start, start + size))

    def layout(self, start: int, size: int) -> list[np.ndarray]:
        return layout([self.row(n, Bin.mask) for n in range(start, start + size) if self.apart])

    def ready(self, start: int, size: int) -> bool:
        """Whether these rows can be read now. Only a stream ever says no."""
        for part, first, last in zip(self.parts, self.drawn(start), self.drawn(start + size), strict=True):
            if part.feed:
                ended = part.feed.ended
                shards = dict.fromkeys(part.place(n, self.block_size)[1] for n in range(first, last))
                if shards and not part.feed.request(list(shards)):
                    return False
                if part.feed.ended != ended:  # some of the rows may belong to the next epoch after all
                    return self.ready(start, size)
        return True

    def bookmarks(self, n: int) -> list[Any]:
        """What each stream needs in order to go on from row n on another machine."""
        pairs = zip(self.parts, self.drawn(n), strict=True)
        return [part.feed and part.feed.bookmark(part.place(at, self.block_size)[1]) for part, at in pairs]

    def fixed_rows(self, split: str) -> "FixedRows":
        return FixedRows([bin for part in self.parts for bin in getattr(part, split)], self.block_size)

    def close(self) -> None:
        for part in self.parts:
            if part.feed:
                part.feed.close()


class FixedRows:
    """A split with every token a target once, in an order that no seed changes: any prefix is a fair sample."""

    def __init__(self, bins: Sequence[Bin], block_size: int) -> None:
        self.bins, self.block_size = bins, block_size
        self.count = sum(bin.rows(block_size, partial=True) for bin in bins)

    def batch(self, indexes: Sequence[int]) -> Row:
        """These rows; for none, one row without targets, so that every process can take a turn."""
        blank = np.full(self.block_size, 0), np.full(self.block_size, IGNORE)
        return stack(self.read(indexes, Bin.row) or [blank])

    def read(self, indexes: Sequence[int], read: Callable[..., Any]) -> list[Any]:
        places = (locate(self.bins, permute(n, self.count, 0), self.block_size, partial=True) for n in indexes)
        return [read(bin, index, self.block_size) for bin, index in places]


def layout(masks: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each token's position in its document, (B, T), and the documents' bounds in the rows laid end to end."""
    if not masks:
        return []
    starts = np.stack([np.r_[True, mask[1:-1] & 2 > 0] for mask in masks])
    firsts = np.flatnonzero(starts)
    length = 4 ** math.ceil(math.log(max(64, len(firsts) + 1), 4))  # padded, since each new length is compiled anew
    bounds = np.pad(firsts, (0, length + 1 - len(firsts)), constant_values=starts.size).astype(np.int32)
    return [(np.arange(starts.size) - firsts[starts.cumsum() - 1]).reshape(starts.shape), bounds]


def stack(rows: Iterable[Row]) -> Row:
    inputs, targets = zip(*rows, strict=True)
    return np.stack(inputs), np.stack(targets)
