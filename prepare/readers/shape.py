"""Surveys the fields of some rows of a file, whatever they mean."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from prepare.readers.fields import UNWANTED, Fields
from prepare.readers.ledger import SENTENCE, Ledger, is_text
from prepare.readers.records import as_record
from prepare.readers.turns import ROLES, SPEAKER
from prepare.readers.values import FieldPath, from_cell, is_keyed, leaves, snake

MOST_FIELDS = 250


def is_below(path: FieldPath, other: FieldPath) -> bool:
    """Returns whether a path is the other, or goes on from it."""
    return path[: len(other)] == other


@dataclass
class Shape:
    """The fields of some rows."""

    values: dict[FieldPath, list[Any]] = field(default_factory=lambda: defaultdict(list))
    text_chars: Counter[FieldPath] = field(default_factory=Counter)
    lists: list[FieldPath] = field(default_factory=list)  # that hold objects, the largest first
    text_lists: list[FieldPath] = field(default_factory=list)  # that hold texts, or pairs of texts

    def chars(self, path: FieldPath) -> int:
        """Returns how much text is at or below a path."""
        return sum(chars for other, chars in self.text_chars.items() if is_below(other, path))

    def holder_of(self, path: FieldPath) -> FieldPath:
        """Returns the innermost list of objects that a path lies in, or () if there is none."""
        holders = [other for other in self.lists if other != path and is_below(path, other)]
        return max(holders, key=len, default=())

    def columns(self, holder: FieldPath) -> list[FieldPath]:
        """Returns the fields of the objects in one list."""
        return [path for path in self.values if path and self.holder_of(path) == holder]

    def texts(self, paths: list[FieldPath]) -> list[FieldPath]:
        """Returns those of the fields that hold text, and not labels or rejected answers."""
        paths = [path for path in paths if self.text_chars[path] and not UNWANTED.search(snake(path[-1]))]
        return [path for path in paths if not self.is_class(path)]

    def is_class(self, path: FieldPath) -> bool:
        """Returns whether a field is categorical: it repeats a few short values."""
        values = [str(value) for value in self.values[path]]
        are_short = all(len(value) < 25 and not SENTENCE.search(value) for value in values)
        return are_short and 2 * len(set(values)) <= len(values)

    def roles_in(self, turns: FieldPath) -> set[str]:
        """Returns the known roles that the objects in a list have."""
        below = [path for path in self.values if is_below(path, turns) and self.is_class(path)]
        below += [path for path in self.values if path[:-1] == turns and snake(path[-1]) in SPEAKER]
        return {snake(str(value)) for path in below for value in self.values[path]} & ROLES.keys()


def shape_of(rows: list[Any]) -> Shape:
    rows = [as_record(row, Fields(), beside={}).value for row in rows]  # a bare list's fields have names too
    shape = Shape()
    ledger = Ledger()
    for row in rows:
        for path, value in leaves(row):
            if path in shape.values or len(shape.values) < MOST_FIELDS:
                shape.values[path].append(value)
                if is_text(value) and not ledger.is_label(path, value, is_chat=False):
                    shape.text_chars[path] += len(value)
    holds_objects: dict[FieldPath, bool] = {}
    for row in rows:
        holds_objects.update(lists_in(row, ()))
    largest = sorted(list(holds_objects)[:MOST_FIELDS], key=shape.chars, reverse=True)
    shape.lists = [path for path in largest if path and holds_objects[path]]
    shape.text_lists = [path for path in largest if path and not holds_objects[path]]
    return shape


def lists_in(value: Any, path: FieldPath) -> Iterator[tuple[FieldPath, bool]]:
    """Yields the path of each list and object of ids, and whether it holds objects."""
    value = from_cell(value)
    if isinstance(value, list) or is_keyed(value):
        items = list(value.values()) if isinstance(value, dict) else value
        if items:
            yield path, isinstance(items[0], dict)
        for item in items:
            yield from lists_in(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from lists_in(item, (*path, key))


def shortened(value: Any) -> Any:
    """Returns a value with no more than a sample of each long list, and of each object with many keys."""
    if isinstance(value, list):
        return [shortened(item) for item in value[:30]]
    if isinstance(value, dict):
        return {key: shortened(value[key]) for key in list(value)[:100]}
    return value


def sample_of(rows: list[Any]) -> list[Any]:
    return [shortened(row) for row in rows if isinstance(row, dict | list)]
