"""One open file: its compression and format, told by its first bytes and then by its name."""

import gzip
import io
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from harness.encoding import Unusable, decode
from harness.errors import UserError, note
from prepare import formats
from prepare.sources import COMPRESSED, RECORD_SUFFIXES, File
from prepare.text import Window

CHUNK = 2**16
COMPRESSORS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # a frame, or the skippable one that pzstd starts with
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\0",
}
NOT_TEXT = {  # these start as text does
    b"%PDF-": "a PDF",
    b"{\\rtf": "an RTF document",
    b"PK\x03\x04": "a zip archive or an Office file",
    b"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the real file)",
}


class Counted(io.RawIOBase):
    """A stream whose first bytes can be seen ahead, and which counts what is read. Reads are never short."""

    def __init__(self, stream: BinaryIO) -> None:
        self.stream, self.ahead, self.count = stream, stream.read(16), 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        data, self.ahead = self.ahead[:size], self.ahead[size:]
        data += self.stream.read(size - len(data))
        self.count += len(data)
        return data


def unpacked(stream: Any, name: str) -> Iterator[bytes]:
    """A file's bytes in chunks, decompressed if need be, through all of its frames."""
    kind = next((kind for kind, magic in COMPRESSORS.items() if re.match(magic, stream.ahead)), None)
    damage: tuple[type[Exception], ...] = (EOFError, OSError, zlib.error) if kind else ()
    if kind == "gzip":
        stream = gzip.open(stream)  # noqa: SIM115
    elif kind == "zstd":
        import pyarrow as pa  # unlike the zstandard package, it notices a truncated frame

        stream = pa.CompressedInputStream(pa.PythonFile(stream, "r"), "zstd")
    elif kind == "bzip2":
        import bz2

        stream = bz2.open(stream)  # noqa: SIM115
    elif kind == "xz":
        import lzma

        stream, damage = lzma.open(stream), (*damage, lzma.LZMAError)  # noqa: SIM115
    try:
        while chunk := stream.read(CHUNK):
            yield chunk
    except damage as error:
        raise UserError(f"{name} is a truncated or damaged {kind} file ({error}).\nFetch or write it again.") from None


class Contents(ExitStack):
    """`format` is text, json, csv or parquet. Text is read from `window`, and the others from `rows`."""

    def __init__(
        self, file: File, stream: BinaryIO, encoding: str | None, tell: Callable[[str], None], spool_dir: Path | None
    ) -> None:
        super().__init__()
        self.file, self.stream, self.spool_dir = file, stream, spool_dir
        self.counted = Counted(stream)
        self.stored_as_parquet = self.counted.ahead.startswith(b"PAR1")
        self.parquet_position: int | None = None
        self.columns: Sequence[str] = ()  # of a Parquet file, those left unread too
        chunks = unpacked(self.counted, file.name)
        head = next(chunks, b"")
        self.chunks = chain([head], chunks)
        if re.match(rb"PAR1[\0-\x1f]", head):
            self.format = "parquet"
            return
        if self.counted.count < 6 and COMPRESSED.search(file.name.lower()):
            raise UserError(f"{file.name} is truncated: it has {self.counted.count} bytes.\nFetch or write it again.")
        if kind := next((kind for magic, kind in NOT_TEXT.items() if head.startswith(magic)), None):
            raise Unusable(f"{file.name} is not text but {kind}.\nUnpack or convert it to text, JSONL, CSV or Parquet.")

        self.window = Window(decode(self.chunks, file.name, encoding, tell))
        text = self.window.peek(formats.HEAD)
        as_page = file.suffix in ("", ".htm", ".html") or not (file.url or file.suffix in RECORD_SUFFIXES)
        if not as_page and re.match(r"\s*<(!doctype html|html)", text, re.IGNORECASE):
            raise Unusable(f"{file.name} is a web page, not the file itself.\nUse the site's raw or download link.")
        if file.suffix in (".parquet", ".pq"):
            raise UserError(f"{file.name} is empty, damaged or not a Parquet file.\nFetch or write it again.")
        if file.suffix in (".csv", ".tsv", ".tab"):
            self.format = "csv"
        elif file.suffix in RECORD_SUFFIXES or (not file.suffix[1:].isalpha() and formats.is_json_lines(text)):
            self.format = "json"
        else:
            self.format = "text"

    @property
    def position(self) -> int:
        """About how many stored bytes are behind us. It does not depend on how they arrived."""
        return self.counted.count if self.parquet_position is None else self.parquet_position

    def where(self, number: int) -> str:
        return f"{self.file.name} {'row' if self.format == 'parquet' else 'line'} {number}"

    def rows(self, wanted: formats.Wanted, skip: int = 0) -> Iterator[formats.Row]:
        """The records. Parquet alone can pass over `skip` of them unread."""
        if self.format == "csv":
            return formats.csv_rows(self.window, self.file.name, wanted)
        if self.format == "json":
            return formats.json_rows(self.window, self.file.name, named_lines=self.file.suffix != ".json")
        stream: Any = self.stream
        if self.stored_as_parquet and stream.seekable():
            size = stream.seek(0, io.SEEK_END)
        else:  # Parquet's index is at its end
            note(f"{self.file.name} cannot be read in parts, so it is first copied whole to the disk")
            if self.spool_dir:
                self.spool_dir.mkdir(parents=True, exist_ok=True)
            stream = self.enter_context(tempfile.TemporaryFile(dir=self.spool_dir))  # noqa: SIM115
            stream.writelines(self.chunks)
            size = self.counted.count

        def on_progress(share: float) -> None:
            self.parquet_position = round(share * size)

        def choose(columns: Sequence[str]) -> list[str]:
            self.columns = columns
            return wanted(columns)

        return formats.parquet_rows(stream, self.file.name, choose, skip, on_progress)
