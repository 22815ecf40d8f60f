"""Tables whose rows are not yet records: those that are stored by column, and those with a turn in each row."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from harness.errors import UserError
from harness.files import Json
from prepare.readers.formats import Row
from prepare.readers.turns import SURE_SPEAKER
from prepare.readers.values import by_name, first_of, is_keyed, is_objects, values_at


def takes_turns(rows: Sequence[Any]) -> bool:
    """Returns whether rows name two speakers, who mostly alternate."""
    if len(rows) < 4 or not is_objects(rows):
        return False
    speakers = [str(first_of(by_name(row), SURE_SPEAKER)) for row in rows]
    changes = sum(1 for before, after in pairwise(speakers) if before != after)
    return len(set(speakers)) == 2 and changes > 0.7 * len(rows)


def as_rows(table: Json) -> list[Json]:
    """Returns the rows of a table that is stored by column, as pandas and datasets can, or else no rows."""
    if not table:
        return []
    columns = list(table.values())
    # {"columns": ["a", "b"], "data": [[1, 2], ...]}
    if table.keys() - {"index"} == {"columns", "data"} and all(isinstance(column, list) for column in columns):
        names = [str(name) for name in table["columns"]]
        if all(isinstance(row, list) and len(row) == len(names) for row in table["data"]):
            return [dict(zip(names, row, strict=True)) for row in table["data"]]
        return []
    # {"a": {"0": 1, ...}, "b": {"0": 2, ...}}
    if all(isinstance(column, dict) and column and all(map(str.isdecimal, column)) for column in columns):
        if is_keyed(columns[0]) or any(column.keys() != columns[0].keys() for column in columns):
            return []
        return [{name: table[name][index] for name in table} for index in columns[0]]
    # {"a": [1, ...], "b": [2, ...]}
    are_columns = all(isinstance(column, list) and len(column) == len(columns[0]) > 1 for column in columns)
    if len(columns) > 1 and are_columns and not any(isinstance(column[0], dict) for column in columns):
        return [dict(zip(table, row, strict=True)) for row in zip(*columns, strict=True)]
    return []


def grouped(rows: Iterator[Row], path: str, name: str) -> Iterator[Row]:
    """Yields one row of messages for each run of rows that have the same value at `path`."""
    seen = set()
    chat: list[Any] = []  # the current chat's value at the path
    turns: list[Json] = []
    first_number = 0
    for number, row in rows:
        own_chat = values_at(row, path) if isinstance(row, dict) else []
        if not own_chat:  # the row is broken, or is not a turn
            yield number, row
            continue
        if own_chat != chat:
            if turns:
                yield first_number, {"messages": turns}
            if str(own_chat) in seen:
                raise UserError(f"{name}: the turns with the {path} {own_chat[0]} are apart.\nSort the file by {path}.")
            seen.add(str(own_chat))
            chat = own_chat
            turns = []
            first_number = number
        turns.append(row)
    if turns:
        yield first_number, {"messages": turns}
