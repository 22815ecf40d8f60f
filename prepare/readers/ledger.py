"""Accounts for a file's text.

Whatever reads a row takes each string through a `Taken`. The `Ledger` then goes over the whole row, and counts the text
that was not taken. It knows nothing of shapes, so a reader that overlooks a field cannot hide that.

These do not count as unread: numbers, ids, addresses and dates (`is_text`), short labels (`Ledger.is_label`), copies of
what was read, and what a reader set aside because the data says so, such as rejected answers (`Taken.leave`).
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from harness.tokenizer import fix_surrogates
from prepare.readers.formats import MAX_RECORD, TOO_LONG, Broken
from prepare.readers.values import FieldPath, by_name, dotted, is_blank, leaves, snake

REAL_SHARE = 0.1  # of a file's text; if more than this is unread, preparing stops
MOST_PATHS = 200  # fields that are tracked; in some files, every record has keys of its own
SMALL_ROW = 16  # strings in a row, up to which we look for one inside the others. That takes quadratic time
MOST_REMEMBERED = 10_000  # short values, to tell which of them repeat

LETTER = re.compile(r"[^\W\d_]")
ADDRESS = r"\w+://\S+"  # https://..., s3://...
CODE = r"(?=[A-Za-z<]*+([\d_/@.:#-].|\d$))[\w.:/\\@#%&?=+~<>-]++"  # one ASCII word with more than letters: CC-MAIN-2013
IDENTIFIER = re.compile(f"{ADDRESS}|{CODE}", re.ASCII)
DATE = re.compile(r"(\w{3,9},? ){0,2}\d{1,2},? (\w{3,9},? )?\d{4}[\w :+,-]{0,20}")  # Sat, 18 May 2013 05:48 GMT
SENTENCE = re.compile(r"\n|[.?!。？！]\s*$")
# The names of fields that hold a file's structure.
LINKS = "id|uuid|hash|key|node|parent|children|type|role|from|sender|speaker|recipient|channel"
LABELS = (  # the names of metadata, such as a record's author or category
    "name|author|user|source|dataset|split|category|categories|subject|topic|tags?|labels?|lang|language|script|model"
    "|licen[cs]es?|date|time|at|url|path|status|version|country"
)
LABEL_NAME = re.compile(rf"(.+_)?({LINKS}|{LABELS})")


@dataclass(slots=True)
class Taken:
    """What has become of the strings in one row."""

    read: set[str] = field(default_factory=set)  # learned or seen
    set_aside: set[str] = field(default_factory=set)  # left out because the data says so
    remarks: list[str] = field(default_factory=list)  # for the user

    def text(self, value: Any) -> str:
        """Marks a value as read, and returns it as text."""
        if isinstance(value, str):
            if len(value) > MAX_RECORD:
                raise Broken(TOO_LONG)
            self.read.add(value)
            return fix_surrogates(value).replace("\0", "")
        if is_blank(value):
            return ""
        if isinstance(value, bytes):
            try:
                return self.text(value.decode())
            except UnicodeDecodeError:
                raise Broken("a binary column holds something other than UTF-8 text") from None
        if isinstance(value, list):
            return join_lines([self.text(item) for item in value if item is not None])
        if isinstance(value, dict):
            if not {"text", "value"} & {snake(key) for key in value}:
                raise Broken(f"expected text, found an object with the fields {', '.join(list(value)[:20])}")
            fields = by_name(value)
            return self.text(fields.get("text", fields.get("value")))
        return json.dumps(value) if isinstance(value, bool) else str(value)

    def whole(self, value: Any) -> Any:
        """Marks every string inside a value as read, and returns the value."""
        self.read.update(strings_in(value))
        return value

    def json(self, value: Any) -> str:
        """Marks a list or an object as read, and returns it as JSON."""
        return fix_surrogates(json.dumps(self.whole(value), ensure_ascii=False, default=str))

    def leave(self, value: Any, what: str | None = None) -> None:
        """Sets a value aside. `what` tells the user what it is, unless that is counted elsewhere."""
        strings = strings_in(value)
        self.set_aside.update(strings)
        if what and strings:
            self.remarks.append(f"left out {what}")


def strings_in(value: Any) -> list[str]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, str)]


def join_lines(lines: list[str]) -> str:
    """Joins lines, which may or may not have their ends."""
    ended = [line if line.endswith("\n") else line + "\n" for line in lines[:-1]]
    return "".join(ended + lines[-1:])


def is_text(value: Any) -> bool:
    """Returns False for numbers, ids, addresses and dates."""
    if type(value) is not str or IDENTIFIER.fullmatch(value):
        return False
    return LETTER.search(value) is not None and not DATE.fullmatch(value)


@lru_cache
def is_link(key: str) -> bool:
    return re.fullmatch(rf"(.+_)?({LINKS})", snake(key)) is not None


class Ledger:
    """Counts the characters of one file that were read, and by field those that were not."""

    def __init__(self, unused: Sequence[str] = ()) -> None:
        self.unused = tuple(f"{dotted(tuple(path.split('.')))}." for path in unused)  # fields to do without
        self.read = 0
        self.unread = 0
        self.by_path: Counter[FieldPath] = Counter()
        self.to_mention: dict[FieldPath, None] = {}  # an ordered set of those fields, labels and unused ones
        self.short_values: set[tuple[FieldPath, str]] = set()

    @property
    def unread_share(self) -> float:
        return self.unread / max(1, self.read + self.unread)

    def enter(self, row: Any, taken: Taken, is_chat: bool) -> list[FieldPath]:
        """Counts one row, once all of its records have been read. Returns the paths of its unread text."""
        self.read += sum(map(len, taken.read))
        left = [(path, value) for path, value in leaves(row, taken.read) if is_text(value)]
        is_small = len(left) + len(taken.read) <= SMALL_ROW
        unread = []
        for path, value in left:
            if value in taken.set_aside:
                continue
            if self.is_label(path, value, is_chat):
                if path not in self.to_mention and not is_link(path[-1]):
                    self.mention(path)
            elif self.unused and f"{dotted(path)}.".startswith(self.unused):
                self.mention(path)
            elif not is_small or not any(value in text for text in taken.read):  # a title is often in its text
                self.unread += len(value)
                self.mention(path)
                if path in self.to_mention:
                    self.by_path[path] += len(value)
                    unread.append(path)
        return unread

    def mention(self, path: FieldPath) -> None:
        if len(self.to_mention) < MOST_PATHS:
            self.to_mention[path] = None

    def is_label(self, path: FieldPath, value: str, is_chat: bool) -> bool:
        """Returns whether a short value is metadata: its field's name says so, or the field has had it before.

        It remembers values of one or two words, in order to recognise them the next time.
        """
        if (path, value) in self.short_values:
            return True
        if not path or len(value) > 100 or SENTENCE.search(value):
            return False
        words = value.count(" ") + 1
        if words <= 2 and len(value) <= 32 and len(self.short_values) < MOST_REMEMBERED:
            self.short_values.add((path, value))
        name = snake(path[-1])
        if is_chat and name in ("title", "name"):
            return True
        return words <= 4 and len(value) <= 50 and LABEL_NAME.fullmatch(name) is not None
