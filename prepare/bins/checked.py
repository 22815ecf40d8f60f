"""Notices a damaged bin before its tokens are learned, and keeps memory flat however large the bin is.

Beside each bin and mask lies a .crc file, with a little-endian CRC-32 for each of its blocks.
"""

import math
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from data import Bin
from harness.errors import UserError
from harness.files import sha256, write_file

BLOCK_BYTES = 2**12  # that one checksum covers
CRC_BYTES = 4
SMALL = 2**26  # a file of up to this many bytes is hashed in a moment, and may stay in memory


@dataclass(frozen=True)
class CheckedBin(Bin):
    """A bin that compares the blocks it is about to read with their checksums.

    A memory map keeps every page that it has touched, so it is dropped after each read, unless the file is small.
    """

    stays_mapped: bool = False

    def read(self, start: int, count: int) -> np.ndarray:
        width = np.dtype(self.dtype).itemsize
        check_blocks(self.path, self.header + self.tokens * width, self.header + start * width, count * width)
        tokens = super().read(start, count)
        if not self.stays_mapped:
            vars(self).pop("token_map", None)  # the next read maps the file anew
        return tokens

    def read_mask(self, start: int, count: int) -> np.ndarray:
        check_blocks(self.path.with_suffix(".mask"), self.tokens, start, count)
        mask = super().read_mask(start, count)
        if not self.stays_mapped:
            vars(self).pop("mask_map", None)
        return mask


def damaged(path: Path) -> UserError:
    return UserError(f"{path} is missing or damaged.\nDelete its dataset's folder, and it will be prepared again.")


def checksums(data: bytes) -> bytes:
    """Returns the CRC-32 of each block of the data, as a .crc file holds them."""
    crcs = [zlib.crc32(data[start : start + BLOCK_BYTES]) for start in range(0, len(data), BLOCK_BYTES)]
    return b"".join(crc.to_bytes(CRC_BYTES, "little") for crc in crcs)


def write_checksums(path: Path) -> None:
    with path.open("rb") as file:
        chunks = iter(partial(file.read, 256 * BLOCK_BYTES), b"")
        write_file(Path(f"{path}.crc"), map(checksums, chunks))


def read_bytes(path: str | Path, offset: int, count: int) -> bytes:
    """Returns part of a file. This runs twice for every row, so it does without a buffer or a Path."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        file.seek(offset)
        return file.read(count)


def check_blocks(path: Path, size: int, offset: int, count: int) -> None:
    """Raises unless the file has its `size`, and the blocks that hold `count` bytes from `offset` are intact."""
    first = offset // BLOCK_BYTES
    blocks = math.ceil(min(offset + count, size) / BLOCK_BYTES) - first
    check_size(path, size)
    try:
        expected = read_bytes(f"{path}.crc", first * CRC_BYTES, blocks * CRC_BYTES)
    except FileNotFoundError:  # such a bin was hashed whole when it was opened, or is another trainer's
        return
    if checksums(read_bytes(path, first * BLOCK_BYTES, blocks * BLOCK_BYTES)) != expected:
        raise damaged(path)


def check_size(path: Path, size: int) -> None:
    try:
        found = path.stat().st_size
    except FileNotFoundError:
        raise damaged(path) from None
    if found != size:
        raise damaged(path)


def check_file(path: Path, size: int, expected_hash: str | None) -> None:
    """Checks a file that is being opened. A small one is hashed whole.

    A large one is left to be checked as it is read. If it has no checksums, it is hashed once and gets them.
    """
    check_size(path, size)
    is_large = size > SMALL
    if not expected_hash or (is_large and Path(f"{path}.crc").exists()):
        return
    if sha256(path) != expected_hash:
        raise damaged(path)
    if is_large:
        with suppress(OSError):  # the folder may be read-only
            write_checksums(path)
