"""metrics.jsonl: strict JSON, one row an event, flushed at once."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.errors import printable
from harness.files import write_file

EVAL_EVENTS = ("eval", "text", "sample")


def strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def line(row: dict[str, Any]) -> bytes:
    return printable(json.dumps(strict(row), ensure_ascii=False, allow_nan=False)).encode(errors="replace") + b"\n"


def append_row(path: Path, row: dict[str, Any]) -> None:
    with path.open("ab") as file:
        file.write(line(row))


def is_our_log(path: Path) -> bool:
    """Whether writing there would cost nobody anything: it is empty, or it opens as ours do."""
    opening = b'{"event": "start", "step": '
    if not path.is_file():
        return True
    with path.open("rb") as file:
        return opening.startswith(file.read(len(opening)))


def lines_and_rows(path: Path, stride: int = 1) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """All but those that a kill or a full disk tore. Of the `step` rows, one in `stride`."""
    with path.open("rb") as file:
        for number, text in enumerate(file):
            if number % stride and text.startswith(b'{"event": "step"'):
                continue
            try:
                row = json.loads(text)
            except ValueError:
                continue
            if isinstance(row, dict) and "event" in row and "step" in row:
                yield text.rstrip() + b"\n", row


def read_rows(path: Path, thinned: bool = False) -> list[dict[str, Any]]:
    """`thinned` leaves a long log about as many steps as a picture can show."""
    if not path.is_file():
        return []
    return [row for _, row in lines_and_rows(path, 1 + thinned * path.stat().st_size // 2**22)]


def rewind(path: Path, step: int, position: int, reviewed: bool) -> None:
    """Drop the rows of work that is about to be done again, so that the curves show each step once."""

    def stands(row: dict[str, Any]) -> bool:
        if row["event"] == "skip":
            return row["position"] < position
        if row["event"] in EVAL_EVENTS and row["step"] == step:
            return reviewed
        return row["step"] <= step or row["event"] not in ("step", *EVAL_EVENTS)

    if path.is_file():
        write_file(path, (text for text, row in lines_and_rows(path) if stands(row)))
