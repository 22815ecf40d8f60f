"""Tells an open file's compression and format, by its first bytes and then by its name, and picks its reader."""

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
from prepare.readers.arrow_files import Columns, arrow_rows, parquet_rows
from prepare.readers.csv_files import csv_rows
from prepare.readers.formats import HEAD, Row, Wanted
from prepare.readers.json_files import is_json_lines, json_rows
from prepare.readers.text import Window
from prepare.sources import COLUMNAR, COMPRESSED, RECORD_SUFFIXES, TABLES, File

CHUNK = 2**16  # bytes
COMPRESSORS = {  # how each one's files start, by the name of the module that reads them
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "lzma": rb"\xfd7zXZ\0",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # a frame, or the skippable one that pzstd starts with
}
COLUMNAR_FORMATS = {
    "parquet": rb"PAR1[\0-\x1f]",
    "arrow": rb"(?s)ARROW1\0\0|\xff{4}...\0",  # a file, or a stream
}
NOT_TEXT = {  # formats whose first bytes could be mistaken for text
    "a PDF": rb"%PDF-",
    "an RTF document": rb"\{\\rtf",
    "a zip archive or an Office file": rb"PK\x03\x04",
    "a Git LFS pointer (`git lfs pull` fetches the real file)": rb"version https://git-lfs",
}
WEB_PAGE = re.compile(r"\s*<(!doctype html|html)", re.IGNORECASE)


def identify(head: bytes, signatures: dict[str, bytes]) -> str | None:
    """Returns the name of the first signature that `head` starts with."""
    for name, signature in signatures.items():
        if re.match(signature, head):
            return name
    return None


def may_be_web_page(file: File) -> bool:
    """Returns whether HTML could be what the user meant, and not what a site sent in place of the file."""
    if file.suffix in ("", ".htm", ".html"):
        return True
    return not file.url and file.suffix not in RECORD_SUFFIXES


def text_format(file: File, head: str) -> str:
    """Returns "csv", "json" or "text" for a file whose text starts with `head`."""
    if WEB_PAGE.match(head) and not may_be_web_page(file):
        raise Unusable(f"{file.name} is a web page, not the file itself.\nUse the site's raw or download link.")
    if file.suffix in COLUMNAR:
        raise UserError(f"{file.name} is empty, damaged or not Parquet or Arrow.\nFetch or write it again.")
    if file.suffix in TABLES:
        return "csv"
    if file.suffix in (*RECORD_SUFFIXES, ".ipynb"):
        return "json"
    suffix_names_a_type = file.suffix[1:].isalpha()  # .txt does, and .00001 does not
    if not suffix_names_a_type and is_json_lines(head):
        return "json"
    return "text"


def decompressed(stream: Any, compressor: str | None) -> Any:
    """Returns a stream of the unpacked bytes, through all of the file's frames."""
    if compressor is None:
        return stream
    if compressor == "zstd":
        import pyarrow as pa  # unlike the zstandard package, it notices a truncated frame

        return pa.CompressedInputStream(pa.PythonFile(stream, "r"), "zstd")
    return import_module(compressor).open(stream)


class Contents(ExitStack):
    """One open file.

    Its `format` is text, json, csv, parquet or arrow. Text is read from `window`, and the others from `rows`.
    """

    def __init__(
        self, file: File, stream: Any, encoding: str | None, tell: Callable[[str], None], temp_dir: Path | None
    ) -> None:
        super().__init__()
        self.file = file
        self.tell = tell
        self.temp_dir = temp_dir
        self.stream = stream if hasattr(stream, "peek") else io.BufferedReader(stream)
        self.position = 0  # about how many stored bytes have been read; it does not depend on how they arrived
        self.unloaded: list[str] = []  # columns of text in a Parquet or Arrow file that were not asked for

        self.compressor = identify(self.stream.peek(16), COMPRESSORS)
        chunks = self.read_chunks()
        head = next(chunks, b"")
        self.chunks = chain([head], chunks)

        columnar_format = identify(head, COLUMNAR_FORMATS)
        if columnar_format:
            self.format = columnar_format
        else:
            self.check_is_text(head)
            self.window = Window(decode(self.chunks, file.name, encoding, tell))
            self.format = text_format(file, self.window.peek(HEAD))

    def check_is_text(self, head: bytes) -> None:
        name = self.file.name
        if self.position < 6 and COMPRESSED.search(name.lower()):  # too short to show a compressor's signature
            raise UserError(f"{name} is truncated: it has {self.position} bytes.\nFetch or write it again.")
        kind = identify(head, NOT_TEXT)
        if kind:
            raise Unusable(f"{name} is not text but {kind}.\nUnpack or convert it to text, JSONL, CSV or Parquet.")

    def read_chunks(self) -> Iterator[bytes]:
        """Yields the file's unpacked bytes, and keeps `position` up to date."""
        stream = decompressed(self.stream, self.compressor)
        try:
            for chunk in iter(lambda: stream.read(CHUNK), b""):
                self.position = self.stream.tell()
                yield chunk
        except (UserError, RunError, MemoryError):
            raise
        except Exception as error:  # each compressor has its own class
            if "too much memory" in str(error):
                cure = "Unpack it with `zstd -d --long=31`, or compress it again without --long."
                raise UserError(f"{self.file.name} was compressed with a window above 128 MB.\n{cure}") from None
            raise UserError(f"{self.file.name} is truncated or damaged ({error}).\nFetch or write it again.") from None

    @property
    def is_columnar(self) -> bool:
        return self.format in COLUMNAR_FORMATS

    def where(self, number: int) -> str:
        """Returns a place in the file, as messages show it."""
        unit = "row" if self.is_columnar else "line"
        return f"{self.file.name} {unit} {number}"

    def rows(self, wanted: Wanted, skip: int = 0, only_wanted: bool = False) -> Iterator[Row]:
        """Returns the file's rows.

        Parquet and Arrow pass over the first `skip`. They load the wanted columns, and unless `only_wanted` is set, any
        other that may hold text.
        """
        if self.format == "csv":
            return csv_rows(self.window, self.file.name, wanted, self.tell)
        if self.format == "json":
            return json_rows(self.window, self.file.name, named_lines=self.file.suffix not in (".json", ".ipynb"))
        return self.columnar_rows(wanted, skip, only_wanted)

    def columnar_rows(self, wanted: Wanted, skip: int, only_wanted: bool) -> Iterator[Row]:
        if self.compressor or not self.stream.seekable():  # Parquet's index is at its end
            stream = self.copy_to_disk()
            stored_size = self.position
        else:
            stream = self.stream
            stored_size = stream.seek(0, io.SEEK_END)

        def on_progress(fraction: float) -> None:
            self.position = round(fraction * stored_size)

        def choose_columns(types: dict[str, str]) -> Columns:
            chosen = wanted(list(types))
            if not chosen:
                return Columns(list(types), counted=[])
            with_text = [name for name, kind in types.items() if "string" in kind and "binary" not in kind]
            others = [name for name in with_text if name not in chosen]  # numbers, pictures and sound are not loaded
            if only_wanted:
                self.unloaded = others
                others = []
            is_one_text = len(chosen) == 1 and types[chosen[0]].endswith("string")  # a chat may need its ids
            return Columns([name for name in types if name in chosen + others], counted=others if is_one_text else [])

        read = arrow_rows if self.format == "arrow" else parquet_rows
        return read(stream, self.file.name, choose_columns, skip, on_progress)

    def copy_to_disk(self) -> Any:
        """Returns a temporary file of the unpacked bytes, which is deleted when this one is closed."""
        note(f"{self.file.name} cannot be read in parts, so it is first copied whole to the disk")
        if self.temp_dir:
            self.temp_dir.mkdir(parents=True, exist_ok=True)
        copy = self.enter_context(tempfile.TemporaryFile(dir=self.temp_dir))  # noqa: SIM115
        copy.writelines(self.chunks)
        copy.flush()
        return copy
