"""Turns records that are given from Python, as in train(source=[...]), into a source like any other.

They are written to a temporary file of JSON Lines. The setting becomes a name made from its hash, so the same records
are the same source in any process, whatever held them.
"""

import hashlib
import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, time
from decimal import Decimal
from functools import cache
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any
from uuid import UUID

from harness.errors import UserError

RECORDS_NAME = re.compile(r"records-[0-9a-f]{16}")
MOST_BYTES = 2**33
JUDGED = 100  # items that tell names of files from texts
FILE_NAME = re.compile(r"\w+://\S+|.*\.[a-z]\w{0,8}|\S*[/*]\S*", re.ASCII | re.IGNORECASE)


@cache
def records_folder() -> tempfile.TemporaryDirectory[str]:
    """Returns this process's folder for records. It is deleted at exit."""
    return tempfile.TemporaryDirectory(prefix="nanomill-")


def records_path(name: str) -> Path:
    return Path(records_folder().name) / f"{name}.jsonl"


def as_source(value: object, setting: str) -> object:
    """Returns the name of the records that `value` holds, or else the names or the mixture that it is."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return value
    if hasattr(value, "itertuples"):  # iterating over a data frame gives its columns' names
        raise UserError(f'{setting} is a data frame.\nPass its rows: frame.to_dict("records").')
    items = iter(sorted(value, key=str) if isinstance(value, set | frozenset) else value)
    first = list(islice(items, JUDGED))
    if are_names(first):
        return first + list(items)
    return save_records(chain(first, items), setting)


def are_names(items: list[object]) -> bool:
    """Returns whether the items name sources. They need not exist: a misspelled name is to be an error."""
    if not all(isinstance(item, str | PathLike) for item in items):
        return False
    texts = [str(item) for item in items]
    are_few_words = len(texts) <= 8 and all(re.fullmatch(r"[\w-]+( [\w-]+){0,2}", text, re.ASCII) for text in texts)
    return are_few_words or 2 * sum(map(is_name, texts)) >= len(texts)


def is_name(text: str) -> bool:
    if not text or "\n" in text or "\0" in text:
        return False
    if len(text.encode(errors="replace")) < 256 and Path(text).exists():
        return True
    return len(text) < 4096 and FILE_NAME.fullmatch(text) is not None


def save_records(items: Iterator[object], setting: str) -> str:
    digest = hashlib.sha256()
    with tempfile.NamedTemporaryFile(dir=records_folder().name, delete=False) as file:
        for number, item in enumerate(items, start=1):
            try:
                record = as_object(item)
                line = json.dumps(record, default=as_json).encode() + b"\n"
                fields = sorted(record.items(), key=lambda field: str(field[0]))  # their order says nothing
                digest.update(json.dumps(fields, default=as_json).encode())
            except (TypeError, ValueError, RecursionError) as error:
                raise UserError(
                    f"record {number} of {setting}: {error}.\nGive texts, dicts or chats, without that value."
                ) from None
            file.write(line)
            if file.tell() > MOST_BYTES:
                cure = "Save them as files, or give their hf:// path with --stream."
                raise UserError(f"the records of {setting} pass the limit of {MOST_BYTES // 2**30} GB.\n{cure}")
    name = f"records-{digest.hexdigest()[:16]}"
    Path(file.name).replace(records_path(name))
    return name


def as_object(item: object) -> Mapping[Any, object]:
    if isinstance(item, str) or item is None:
        return {"text": item}
    if isinstance(item, list | tuple) and all(isinstance(turn, Mapping) for turn in item):
        return {"messages": item}
    if isinstance(item, list | tuple):  # such as a question and its answer
        return dict(enumerate(item))
    if not isinstance(item, Mapping):
        raise TypeError(f"it is a {type(item).__name__}")
    return item


def as_json(value: object) -> object:
    """Returns what JSON can hold of a value that it has no type for."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, UUID | Decimal | PathLike):
        return str(value)
    if hasattr(value, "tolist"):  # numpy's and torch's
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}, which is not text")
