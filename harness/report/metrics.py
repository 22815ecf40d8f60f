"""Reads and writes metrics.jsonl, which holds one row of strict JSON for each event. Each row is flushed at once."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.errors import printable
from harness.files import Json, write_file

EVAL_EVENTS = ("eval", "text", "sample")
THINNED_BYTES = 2**22  # about how much of a long log is parsed for a plot


def strict(value: Any) -> Any:
    """Returns a JSON value with None in place of each NaN or infinity, which JSON does not have."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def line(row: Json) -> bytes:
    """Returns a row as one line of the log, which is safe to show in a terminal."""
    text = json.dumps(strict(row), ensure_ascii=False, allow_nan=False)
    return printable(text).encode(errors="replace") + b"\n"


def append_row(path: Path, row: Json) -> None:
    with path.open("ab") as file:
        file.write(line(row))


def is_our_log(path: Path) -> bool:
    """Returns whether nanomill may write to this log: it is missing or empty, or it starts as nanomill's logs do."""
    if not path.is_file():
        return True
    expected = b'{"event": "start", "step": '
    with path.open("rb") as file:
        found = file.read(len(expected))
    return expected.startswith(found)  # a kill may have cut the first row short


def parse_row(text: bytes) -> Json | None:
    """Returns the row on a line of the log, or None if it holds none, as when a kill or a full disk cut it short."""
    try:
        row = json.loads(text)
    except ValueError:
        return None
    if isinstance(row, dict) and "event" in row and "step" in row:
        return row
    return None


def read_rows(path: Path, thinned: bool = False) -> list[Json]:
    """Returns a log's rows. With `thinned`, a long log gives only about as many `step` rows as a plot can show."""
    if not path.is_file():
        return []
    stride = 1
    if thinned:
        stride += path.stat().st_size // THINNED_BYTES

    rows = []
    with path.open("rb") as file:
        for number, text in enumerate(file):
            if number % stride != 0 and text.startswith(b'{"event": "step"'):
                continue
            row = parse_row(text)
            if row is not None:
                rows.append(row)
    return rows


def rewind(path: Path, step: int, position: int, evaluated: bool) -> None:
    """Drops the rows of work that a resumed run is about to do again, so that the curves show each step once.

    The run resumes at `step`, and at `position` in the data. `evaluated` says whether that step's evaluation was done.
    """

    def kept_lines() -> Iterator[bytes]:  # one at a time, since a log may be long
        with path.open("rb") as file:
            for text in file:
                row = parse_row(text)
                if row is not None and not will_be_repeated(row, step, position, evaluated):
                    yield text.rstrip() + b"\n"

    if path.is_file():
        write_file(path, kept_lines())


def will_be_repeated(row: Json, step: int, position: int, evaluated: bool) -> bool:
    """Returns whether a run that resumes from this point will do a row's work again."""
    event = row["event"]
    if event == "skip":
        return row["position"] >= position
    if event == "blend":  # they come after the last checkpoint
        return row["step"] >= step
    if event in EVAL_EVENTS and row["step"] == step:
        return not evaluated
    if event == "step" or event in EVAL_EVENTS:
        return row["step"] > step
    return False
