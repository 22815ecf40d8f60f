"""Finds things inside the JSON values that records are made of, by name or by dotted path."""

import ast
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from harness.files import Json
from prepare.readers.formats import Broken
from prepare.readers.json_files import parse_line

FieldPath = tuple[str, ...]  # the keys that lead to a value; a list or an object of ids on the way adds none

PUNCTUATION = re.compile(r"[\s!-/:-@\[-`{-~]+")
CELL = re.compile(r"\s*[\[{]")  # the start of a list or object that is stored as a string
MOST_NAMED = 8  # an object of more lists or objects than this has ids for keys, not names


@lru_cache(maxsize=4096)
def snake(key: str) -> str:
    """Returns a key such as "System Prompt" or "systemPrompt" as system_prompt, which no shell needs quoted."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", key)
    return PUNCTUATION.sub("_", words).strip("_").lower() or "_"


def by_name(record: Json) -> Json:
    """Returns the fields that hold something, under their names in snake case."""
    return {snake(key): value for key, value in record.items() if not is_blank(value)}


def first_of(fields: Json, names: list[str]) -> Any:
    """Returns the first of these fields that is there, or None."""
    for name in names:
        if name in fields:
            return fields[name]
    return None


def find_key(name: str, keys: Iterable[str]) -> str | None:
    """Returns the key that a user means by `name`, whatever its letter case and punctuation."""
    if name in keys:
        return name
    wanted = snake(name).replace("_", "")
    for key in keys:
        if snake(key).replace("_", "") == wanted:
            return key
    return None


def is_blank(value: Any) -> bool:
    return value is None or value != value or value in ("", [])  # pandas writes a missing cell as NaN


def is_objects(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(isinstance(item, dict) for item in value)


def from_cell(value: Any) -> Any:
    """Returns the list or object that a table's cell holds, or else the value as it is."""
    if not isinstance(value, str) or not CELL.match(value):
        return value
    parsed = parse_line(value.strip())
    if not isinstance(parsed, Broken):
        return parsed
    is_python = value.startswith(("[{'", "['", "{'")) and not re.search(r"'\s+'", value)  # numpy's has no commas
    if is_python and len(value) < 2**20:  # as pandas writes a list into a CSV file
        with suppress(ValueError, TypeError, SyntaxError, RecursionError):
            return json_types(ast.literal_eval(value))
    return value


def json_types(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [json_types(item) for item in value]
    return value


def is_keyed(value: Any) -> bool:
    """Returns whether a value is an object that serves as a list: its keys are ids, and not the names of fields."""
    if not isinstance(value, dict) or not value:
        return False
    items = value.values()
    for item in items:
        if type(item) not in (dict, list):
            return False
    numbered = sum(1 for key in value if re.search(r"\d", key))
    if len(value) > MOST_NAMED or 2 * numbered > len(value):
        return True
    shapes = {tuple(item) if isinstance(item, dict) else None for item in items}
    return len(value) >= 3 and len(shapes) == 1 and None not in shapes


def follow(value: Any, steps: Sequence[str]) -> Iterator[Any]:
    """Yields the values at a path. A list on the way gives one for each element, unless a number picks one."""
    if not steps or value is None:
        yield value
        return
    value = from_cell(value)
    step = steps[0]
    if isinstance(value, dict):
        key = find_key(step, value)
        if key is not None:
            yield from follow(value[key], steps[1:])
        elif is_keyed(value):
            for item in value.values():
                yield from follow(item, steps)
    elif step.isdecimal():
        elements = value if isinstance(value, list) else [value]
        for element in elements[int(step) : int(step) + 1]:
            yield from follow(element, steps[1:])
    elif isinstance(value, list):
        for element in value:
            yield from follow(element, steps)


def values_at(record: Json, path: str) -> list[Any]:
    """Returns the values at a key or a dotted path. A key may itself have dots."""
    key = path if path in record else find_key(path, record)
    if key is not None:
        return [record[key]]
    return list(follow(record, path.split(".")))


def leaves(value: Any, known: Container[str] = (), path: FieldPath = ()) -> list[tuple[FieldPath, Any]]:
    """Returns every string and number inside a value, with its path. The `known` strings are passed over."""
    found = []
    if isinstance(value, dict) and is_keyed(value):
        for key, item in value.items():
            found += leaves(key, known, (*path, "key")) + leaves(item, known, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            if type(item) is not str or CELL.match(item):
                found += leaves(item, known, (*path, key))
            elif item not in known:
                found.append(((*path, key), item))
    elif type(value) in (list, tuple):
        for item in value:
            found += leaves(item, known, path)
    elif type(value) is not str or value not in known:
        inner = from_cell(value)
        return [(path, value)] if inner is value else leaves(inner, known, path)
    return found


def dotted(path: FieldPath) -> str:
    """Returns a path as --fields takes it."""
    return ".".join(snake(key) for key in path) or "."
