"""Files and folders that appear whole or not at all, even if the machine loses power.

A folder of ours lists its files in a manifest. Whatever else lies there is the user's, and is never deleted.
"""

import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from harness.errors import UserError, warn

MANIFEST = "sha256.json"  # each file's name, and its hash
UNLISTED = re.compile(  # what is ours in a folder that we signed otherwise: older ones have no manifest
    r"((generation_|tokenizer_)?config|tokenizer(_info)?|state|sha256|model\.safetensors\.index)\.json"
    r"|(model|optimizer)(-\d+(-of)?-\d+)?\.safetensors"
)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some file systems cannot
            raise
    finally:
        os.close(descriptor)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_file(path: Path, content: bytes | Iterator[bytes]) -> None:
    draft = draft_of(path)
    try:
        with draft.open("wb") as file:
            file.writelines(content if isinstance(content, Iterator) else [content])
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
        if not isinstance(value := json.loads(path.read_bytes()), dict):
            raise ValueError("it does not hold a JSON object")
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}.\nRestore the file, or make its folder again.") from None
    if newest_format is not None and (found := value.get("format")) not in range(1, newest_format + 1):
        raise UserError(f"{path} has format {found}, and this reads up to {newest_format}.\nUpgrade nanomill.")
    return value


def draft_of(path: Path) -> Path:
    """Where a file or folder is written before it takes its name."""
    return path.with_name(f".{path.name}.draft")


def publish(folder: Path) -> None:
    """Put the finished draft of `folder` in its place. After a kill in the middle, `recover` finds the old one."""
    draft, old = draft_of(folder), folder.with_name(f".{folder.name}.old")
    for path in [*draft.rglob("*"), draft]:
        if not path.is_symlink():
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
    for path in [*parent.glob(f".{names}.old"), *parent.glob(f".{names}.draft"), *parent.glob(f"..{names}.old.draft")]:
        if path.suffix == ".old" and not (parent / path.stem[1:]).exists():
            path.rename(parent / path.stem[1:])
        shutil.rmtree(path, ignore_errors=True)


def own_files(folder: Path) -> set[str]:
    """The names of the files there that nanomill wrote."""
    present = {path.name for path in folder.glob("*")}
    with suppress(UserError):
        if (hashes := read_json(folder / MANIFEST)).keys() & {"config.json", "adapter_config.json"}:
            return present & {*hashes, MANIFEST}
    signed = present >= {"tokenizer_info.json", "model-000-000.safetensors"}
    with suppress(UserError):
        config = read_json(folder / "config.json")
        signed |= config.get("exported_by") == "nanomill" or config.keys() == {"format", "step", "model"}
    return {name for name in present if signed and UNLISTED.fullmatch(name)}


def is_whole(checkpoint: Path) -> bool:
    """Whether every file of a checkpoint or model folder is as it was written. If not, say which is not."""
    name, unlisted = MANIFEST, not (checkpoint / MANIFEST).exists() and checkpoint.parent.name != "checkpoints"
    needed = ("config.json", "tokenizer.json", "tokenizer_info.json", "model-000-000.safetensors")
    with suppress(UserError):
        hashes = dict.fromkeys(needed) | ({} if unlisted else read_json(checkpoint / name))
        for name, digest in hashes.items():
            if not (checkpoint / name).is_file() or not (unlisted or sha256(checkpoint / name) == digest):
                break
        else:
            return True
    warn(f"{checkpoint} is damaged: {name} is missing or has changed")
    return False


def seal(folder: Path, hashes: dict[str, str]) -> None:
    """Give the draft of `folder` its manifest, and whatever the user has added to the old folder. Then publish it."""
    draft, ours = draft_of(folder), own_files(folder)
    hashes = {path.name: hashes.get(path.name) or sha256(path) for path in sorted(draft.iterdir())}
    write_json(draft / MANIFEST, hashes)
    for path in [path for path in folder.glob("*") if path.name not in ours]:
        if (draft / path.name).exists():
            raise UserError(f"nanomill did not write {path}, and will not replace it.\nMove it away.")
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, draft / path.name, symlinks=True)
        else:
            shutil.copy2(path, draft, follow_symlinks=False)
    publish(folder)


def remove_own(folder: Path) -> None:
    """Delete what nanomill wrote there, and the folder too if that was all."""
    ours = own_files(folder)
    if ours and ours == {path.name for path in folder.iterdir()}:
        remove(folder)
        return
    for name in sorted(ours, key=lambda name: name in (MANIFEST, "config.json")):  # the record goes last
        (folder / name).unlink()


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Hold a folder. The system frees the lock of a process that dies, unless the file system has no such locks."""
    path, made = folder / ".lock", not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path).acquire(timeout=0)
    except Timeout:
        cure = f"Wait for it, stop it, or choose another --out_dir. If it has died, delete {path}."
        raise UserError(f"another run is using {folder}.\n{cure}") from None
    with lock:
        try:
            yield
        finally:
            if made and set(folder.iterdir()) <= {path}:  # a mistake leaves no trace
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yield an empty draft of `folder`, and leave nothing of it: on a full disk, it must not hold on to the space."""
    shutil.rmtree(draft := draft_of(folder), ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty draft, which replaces `folder` if the block ends well. One writer at a time."""
    with drafting(folder) as draft:
        yield draft
        seal(folder, {})
