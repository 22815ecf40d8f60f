"""The files of a source, whether local or remote.

find.py lists them, marks.py tells their roles from their names, choose.py divides them between training and
validation, and download.py opens the remote ones.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMPRESSED = re.compile(r"(\.(gz|gzip|zst|zstd|bz2|xz))+$")
TABLES = (".csv", ".tsv", ".tab")
COLUMNAR = (".parquet", ".pq", ".arrow", ".feather")
RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".jsonlines", *TABLES, *COLUMNAR)


@dataclass(frozen=True)
class File:
    """One file of a source. A stream's meta.json stores these fields under these names."""

    name: str  # a path or URL, as messages show it
    size: int | None  # bytes as stored; None for a URL, which listing does not visit
    stamp: str  # changes when the file does, as far as that shows without reading it
    url: str | None = None  # where a remote file is fetched
    named: bool = True  # the user named this very file, so it is never left out
    paperwork: bool = False  # a README, licence or index that came with record files
    split: str = "train"  # or val or test, where the names in its folder say so

    @property
    def key(self) -> str:
        """Returns a name that is the same however the file was reached."""
        return self.url or os.path.realpath(self.name)

    @property
    def basename(self) -> str:
        """Returns the last part of the path, in lower case and without a compressor's suffix."""
        path = unquote(urlsplit(self.url).path) if self.url else self.name
        return COMPRESSED.sub("", Path(path).name.lower())

    @property
    def suffix(self) -> str:
        return Path(self.basename).suffix


def is_remote(source: str) -> bool:
    return source.lower().startswith(("http://", "https://", "hf://"))
