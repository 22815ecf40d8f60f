"""One open file: its compression and format, told by its first bytes and then by its name."""

import io
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any

from harness.encoding import Unusable, decode
from harness.errors import RunError, UserError, note
from prepare.readers import formats
from prepare.readers.text import Window
from prepare.sources import COLUMNAR, COMPRESSED, RECORD_SUFFIXES, TABLES, File

CHUNK = 2**16
COMPRESSORS = {  # by the module that reads them
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "lzma": rb"\xfd7zXZ\0",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # a frame, or the skippable one that pzstd starts with
}
NOT_TEXT = {  # these start as text does
    b"%PDF-": "a PDF",
    b"{\\rtf": "an RTF document",
    b"PK\x03\x04": "a zip archive or an Office file",
    b"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the real file)",
}


class Contents(ExitStack):
    """`format` is text, json, csv, parquet or arrow. Text is read from `window`, and the others from `rows`."""

    position = 0  # about how many stored bytes are behind us; it does not depend on how they arrived

    def __init__(
        self, file: File, stream: Any, encoding: str | None, tell: Callable[[str], None], spool_dir: Path | None
    ) -> None:
        super().__init__()
        self.file, self.spool_dir = file, spool_dir
        self.stream = stream if hasattr(stream, "peek") else io.BufferedReader(stream)
        start = self.stream.peek(16)
        self.compressor = next((name for name, magic in COMPRESSORS.items() if re.match(magic, start)), "")
        self.columns: dict[str, str] = {}  # of a Parquet or Arrow file, with their types: those left unread too
        chunks = self.decompress()
        head = next(chunks, b"")
        self.chunks = chain([head], chunks)
        if re.match(rb"PAR1[\0-\x1f]|ARROW1\0\0|\xff{4}...\0", head, re.DOTALL):
            self.format = "parquet" if head.startswith(b"PAR1") else "arrow"
            return
        if self.position < 6 and COMPRESSED.search(file.name.lower()):
            raise UserError(f"{file.name} is truncated: it has {self.position} bytes.\nFetch or write it again.")
        if kind := next((kind for magic, kind in NOT_TEXT.items() if head.startswith(magic)), None):
            raise Unusable(f"{file.name} is not text but {kind}.\nUnpack or convert it to text, JSONL, CSV or Parquet.")

        self.window = Window(decode(self.chunks, file.name, encoding, tell))
        text = self.window.peek(formats.HEAD)
        as_page = file.suffix in ("", ".htm", ".html") or not (file.url or file.suffix in RECORD_SUFFIXES)
        if not as_page and re.match(r"\s*<(!doctype html|html)", text, re.IGNORECASE):
            raise Unusable(f"{file.name} is a web page, not the file itself.\nUse the site's raw or download link.")
        if file.suffix in COLUMNAR:
            raise UserError(f"{file.name} is empty, damaged or not Parquet or Arrow.\nFetch or write it again.")
        records = file.suffix in RECORD_SUFFIXES or (not file.suffix[1:].isalpha() and formats.is_json_lines(text))
        self.format = "csv" if file.suffix in TABLES else "json" if records else "text"

    def decompress(self) -> Iterator[bytes]:
        """The file's bytes in chunks, through all of its frames."""
        stream = self.stream
        if self.compressor == "zstd":
            import pyarrow as pa  # unlike the zstandard package, it notices a truncated frame

            stream = pa.CompressedInputStream(pa.PythonFile(stream, "r"), "zstd")
        elif self.compressor:
            stream = import_module(self.compressor).open(stream)
        try:
            while chunk := stream.read(CHUNK):
                self.position = self.stream.tell()
                yield chunk
        except (UserError, RunError, MemoryError):
            raise
        except Exception as error:  # each module has its own
            if "too much memory" in str(error):
                cure = "Unpack it with `zstd -d --long=31`, or compress it again without --long."
                raise UserError(f"{self.file.name} was compressed with a window above 128 MB.\n{cure}") from None
            raise UserError(f"{self.file.name} is truncated or damaged ({error}).\nFetch or write it again.") from None

    def where(self, number: int) -> str:
        return f"{self.file.name} {'row' if self.columns else 'line'} {number}"

    def rows(self, wanted: formats.Wanted, skip: int = 0) -> Iterator[formats.Row]:
        """The records. Parquet and Arrow pass over the first `skip`; the other formats cannot."""
        if self.format == "csv":
            return formats.csv_rows(self.window, self.file.name, wanted)
        if self.format == "json":
            return formats.json_rows(self.window, self.file.name, named_lines=self.file.suffix != ".json")
        stream: Any = self.stream
        if spooled := self.compressor or not stream.seekable():  # Parquet's index is at its end
            note(f"{self.file.name} cannot be read in parts, so it is first copied whole to the disk")
            if self.spool_dir:
                self.spool_dir.mkdir(parents=True, exist_ok=True)
            stream = self.enter_context(tempfile.TemporaryFile(dir=self.spool_dir))  # noqa: SIM115
            stream.writelines(self.chunks)
        stored, length = self.position, stream.seek(0, io.SEEK_END)

        def on_progress(share: float) -> None:
            self.position = round(share * (stored if spooled else length))

        def choose(columns: dict[str, str]) -> list[str]:
            self.columns = columns
            return wanted(columns)

        read = formats.arrow_rows if self.format == "arrow" else formats.parquet_rows
        return read(stream, self.file.name, choose, skip, on_progress)
