"""What the readers of record files have in common. Each yields numbered rows, without loading the whole file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from prepare.readers.text import Window

MAX_RECORD = 2**26  # characters. All of {"data": [...]} counts as one, but an array at the top of a file as many
TOO_LONG = f"the record is longer than the limit of {MAX_RECORD:,} characters"
HEAD = 2**16  # characters that a file's layout is judged by

Row = tuple[int, Any]  # a line or row number, and the value there or a Broken
Wanted = Callable[[Sequence[str]], list[str]]  # given the names of a table's columns, returns those to read


@dataclass
class Broken(Exception):
    """A record cannot be read, though those after it can."""

    cause: str
    may_be_sound: bool = True  # the record may be valid, with fields that --fields could map


@dataclass
class Unclear(Exception):
    """A record can be read in more than one way, and only the user can say which."""

    cause: str
    cures: dict[str, str]  # entries for --fields, and what each does


def lines(window: Window) -> Iterator[str | Broken]:
    """Yields lines without their ends. A line that passes the limit is never held whole, and comes as a Broken."""
    parts: list[str] = []  # of the line that the last chunk left unfinished
    length = 0
    for chunk in chain(window.rest(), ["\n"]):
        first, *others = chunk.split("\n")
        length += len(first)
        if length <= MAX_RECORD:
            parts.append(first)
        if not others:
            continue
        yield "".join(parts) if length <= MAX_RECORD else Broken(TOO_LONG)
        unfinished = others.pop()
        yield from others
        parts = [unfinished]
        length = len(unfinished)
