"""Files and folders that appear whole or not at all, even if the machine loses power."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.errors import UserError


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_file(path: Path, content: bytes) -> None:
    draft = draft_of(path)
    try:
        draft.write_bytes(content)
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


def write_json(path: Path, value: Any) -> None:
    write_file(path, json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")


def read_json(path: Path, newest_format: int | None = None) -> dict[str, Any]:
    """Read a JSON object. With `newest_format`, refuse one that a later release wrote."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}.\nRestore the file, or make its folder again.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} does not hold a JSON object.\nRestore the file, or make its folder again.")
    if newest_format is not None and value.get("format") not in range(1, newest_format + 1):
        raise UserError(
            f"{path} has format {value.get('format')}, and this nanomill reads up to format {newest_format}.\n"
            "Upgrade nanomill."
        )
    return value


def draft_of(path: Path) -> Path:
    """Where a file or folder is written before it takes its name."""
    return path.with_name(f".{path.name}.draft")


def publish(folder: Path) -> None:
    """Put the finished draft of `folder` in its place. After a kill in the middle, `recover` finds the old one."""
    draft, old = draft_of(folder), folder.with_name(f".{folder.name}.old")
    for path in [*draft.rglob("*"), draft]:
        sync(path)
    if folder.exists():
        shutil.rmtree(old, ignore_errors=True)
        folder.rename(old)
    draft.rename(folder)
    sync(folder.parent)
    if old.exists():
        remove(old)


def remove(folder: Path) -> None:
    """Delete a folder so that a kill cannot leave half of it under its name."""
    doomed = draft_of(folder)
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))


def recover(parent: Path, names: str) -> None:
    """Clear what a killed writer left of the folders in `parent` that match the glob `names`. Hold their lock."""
    for old in parent.glob(f".{names}.old"):
        folder = old.with_name(old.name[1 : -len(".old")])
        if folder.exists():
            remove(old)
        else:
            old.rename(folder)
    for draft in [*parent.glob(f".{names}.draft"), *parent.glob(f"..{names}.old.draft")]:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty draft, which replaces `folder` if the block ends well. One writer at a time."""
    draft = draft_of(folder)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        publish(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
