"""metrics.jsonl: strict JSON, one row an event, flushed at once."""

import json
import math
from pathlib import Path
from typing import Any

from harness.files import write_file

REVIEW_EVENTS = ("eval", "text", "sample")


def strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def line(row: dict[str, Any]) -> bytes:
    return json.dumps(strict(row), ensure_ascii=False, allow_nan=False).encode(errors="replace") + b"\n"


def append_row(path: Path, row: dict[str, Any]) -> None:
    with path.open("ab") as file:
        file.write(line(row))


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The rows, without any that a kill or a full disk tore."""
    rows = []
    for text in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            row = json.loads(text)
        except ValueError:
            continue
        if isinstance(row, dict) and "event" in row and "step" in row:
            rows.append(row)
    return rows


def rewind(path: Path, step: int, position: int, reviewed: bool) -> None:
    """Drop the rows of work that is about to be done again, so that the curves show each step once."""

    def stands(row: dict[str, Any]) -> bool:
        if row["event"] == "skip":
            return row["position"] < position
        if row["event"] in REVIEW_EVENTS and row["step"] == step:
            return reviewed
        return row["step"] <= step or row["event"] not in ("step", *REVIEW_EVENTS)

    if path.is_file():
        write_file(path, b"".join(line(row) for row in read_rows(path) if stands(row)))
