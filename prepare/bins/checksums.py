"""Notices a damaged bin: a small one when it is opened, and a large one block by block, as data.py reads it."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from data import checksums, damaged
from harness.errors import note
from harness.files import write_file

SMALL = 2**26  # bytes that are hashed in a moment


def chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(2**20), b"")


def write_checksums(path: Path) -> None:
    write_file(Path(f"{path}.crc"), b"".join(map(checksums, chunks(path))))


def check_hash(paths: Sequence[Path], sha256: str, upgrade: bool) -> None:
    """Large files from before there were checksums are hashed too, and with `upgrade` they then get theirs."""
    if large := sum(path.stat().st_size for path in paths) > SMALL:
        if all(Path(f"{path}.crc").exists() for path in paths):
            return
        note(f"checking {paths[0]}, which has no checksums yet")
    digest = hashlib.sha256()
    for chunk in (chunk for path in paths for chunk in chunks(path)):
        digest.update(chunk)
    if digest.hexdigest() != sha256:
        raise damaged(" or ".join(map(str, paths)))
    for path in paths if large and upgrade else []:
        with suppress(OSError):  # the folder may be read-only
            write_checksums(path)
