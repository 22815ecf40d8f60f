"""Writes files and folders so that they appear whole or not at all, even if the machine loses power.

Each is written under a hidden name, as a draft, and then renamed. A folder that nanomill writes lists its files in a
manifest. Whatever else lies there is the user's, and is never deleted.
"""

import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from harness.errors import UserError, warn

Json = dict[str, Any]

MANIFEST = "sha256.json"  # maps each file's name to its hash
REQUIRED_FILES = ("config.json", "tokenizer.json", "tokenizer_info.json", "model-000-000.safetensors")

# Older model folders and exports have no manifest. In those, nanomill's files are known by their names.
OWN_FILE_NAMES = re.compile(
    r"((generation_|tokenizer_)?config|tokenizer(_info)?|state|sha256|model\.safetensors\.index)\.json"
    r"|(model|optimizer)(-\d+(-of)?-\d+)?\.safetensors"
)


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names, to the disk."""
    on_windows = os.name == "nt"
    if on_windows and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if on_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some file systems have no fsync
            raise
    finally:
        os.close(descriptor)


def sha256(path: Path) -> str:
    """Returns the hash of a file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def short_hash(text: str, length: int) -> str:
    """Returns a hash of a text, as `length` hexadecimal digits."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:length]


def draft_of(path: Path) -> Path:
    """Returns the hidden path where a file or folder is written before it takes its name."""
    return path.with_name(f".{path.name}.draft")


def write_file(path: Path, content: bytes | Iterator[bytes]) -> None:
    """Writes a file atomically. The content may come in chunks, so that it need not fit in memory."""
    draft = draft_of(path)
    try:
        with draft.open("wb") as file:
            if isinstance(content, Iterator):
                file.writelines(content)
            else:
                file.write(content)
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


def write_json(path: Path, value: object) -> None:
    """Writes a value atomically as strict JSON, which has no NaN or infinity."""
    text = json.dumps(value, indent=2, allow_nan=False)
    write_file(path, text.encode() + b"\n")


def read_json(path: Path, newest_format: int | None = None) -> Json:
    """Returns the JSON object in a file. With `newest_format`, it refuses one that a later release wrote."""
    try:
        value = json.loads(path.read_bytes())
        if not isinstance(value, dict):
            raise ValueError("it does not hold a JSON object")
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}.\nRestore the file, or make its folder again.") from None
    if newest_format is not None:
        found = value.get("format")
        if found not in range(1, newest_format + 1):
            raise UserError(f"{path} has format {found}, and this reads up to {newest_format}.\nUpgrade nanomill.")
    return value


def read_json_or_empty(path: Path) -> Json:
    """Returns the JSON object in a file, or an empty one if the file is missing or unreadable."""
    try:
        return read_json(path)
    except UserError:
        return {}


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields an empty draft, which replaces `folder` unless the block raises. Only one process may write at a time."""
    with drafting(folder) as draft:
        yield draft
        seal(folder, {})


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yields an empty draft of `folder`, and deletes it afterwards, so that it holds no space on a full disk."""
    draft = draft_of(folder)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def seal(folder: Path, hashes: dict[str, str]) -> None:
    """Gives the draft of `folder` its manifest and the user's files from the old folder, and then publishes it.

    `hashes` holds the hashes that the caller already knows, by file name. The others are computed here.
    """
    draft = draft_of(folder)
    manifest = {}
    for path in sorted(draft.iterdir()):
        manifest[path.name] = hashes.get(path.name) or sha256(path)
    write_json(draft / MANIFEST, manifest)
    copy_user_files(folder, draft)
    publish(folder)


def copy_user_files(folder: Path, draft: Path) -> None:
    """Copies into `draft` everything in `folder` that nanomill did not write."""
    ours = own_files(folder)
    for path in folder.glob("*"):
        if path.name in ours:
            continue
        copy = draft / path.name
        if copy.exists():
            raise UserError(f"nanomill did not write {path}, and will not replace it.\nMove it away.")
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, copy, symlinks=True)
        else:
            shutil.copy2(path, copy, follow_symlinks=False)


def publish(folder: Path) -> None:
    """Puts the finished draft of `folder` in its place. After a kill in the middle, `recover` finds the old folder."""
    draft = draft_of(folder)
    for path in [*draft.rglob("*"), draft]:
        if not path.is_symlink():
            sync(path)

    old = folder.with_name(f".{folder.name}.old")
    if folder.exists():
        shutil.rmtree(old, ignore_errors=True)
        folder.rename(old)
    draft.rename(folder)
    sync(folder.parent)
    if old.exists():
        remove(old)


def remove(folder: Path) -> None:
    """Deletes a folder. It is renamed first, so that a kill cannot leave half of it under its name."""
    hidden = draft_of(folder)
    shutil.rmtree(hidden, ignore_errors=True)
    folder.rename(hidden)
    shutil.rmtree(hidden)


def recover(parent: Path, names: str) -> None:
    """Clears up what a killed writer left of the folders in `parent` that match the glob `names`.

    The caller must hold their lock.
    """
    for old in list(parent.glob(f".{names}.old")):
        folder = parent / old.stem.removeprefix(".")
        if folder.exists():
            shutil.rmtree(old, ignore_errors=True)
        else:  # the kill came between the two renames in `publish`
            old.rename(folder)

    drafts = list(parent.glob(f".{names}.draft"))
    half_deleted = list(parent.glob(f"..{names}.old.draft"))  # the kill came as `publish` removed the old folder
    for path in drafts + half_deleted:
        shutil.rmtree(path, ignore_errors=True)


def own_files(folder: Path) -> set[str]:
    """Returns the names of the files in a model folder that nanomill wrote."""
    present = {path.name for path in folder.glob("*")}
    manifest = read_json_or_empty(folder / MANIFEST)
    if "config.json" in manifest or "adapter_config.json" in manifest:
        return present & {*manifest, MANIFEST}
    if looks_like_ours(folder, present):
        return {name for name in present if OWN_FILE_NAMES.fullmatch(name)}
    return set()


def looks_like_ours(folder: Path, present: set[str]) -> bool:
    """Returns whether nanomill wrote a folder that has no manifest. `present` holds the names of its files."""
    if "tokenizer_info.json" in present and "model-000-000.safetensors" in present:
        return True
    config = read_json_or_empty(folder / "config.json")
    if config.get("exported_by") == "nanomill":
        return True
    return config.keys() == {"format", "step", "model"}


def remove_own(folder: Path) -> None:
    """Deletes the files in a folder that nanomill wrote, and the folder too if it held nothing else."""
    ours = own_files(folder)
    if not ours:
        return
    if ours == {path.name for path in folder.iterdir()}:
        remove(folder)
        return
    last = ours & {MANIFEST, "config.json"}  # after a kill, these still show which files are ours
    for name in ours - last:
        (folder / name).unlink()
    for name in last:
        (folder / name).unlink()


def is_whole(checkpoint: Path) -> bool:
    """Returns whether every file of a checkpoint or model folder is as it was written, and warns of one that is not."""
    name = first_damaged_file(checkpoint)
    if name is None:
        return True
    warn(f"{checkpoint} is damaged: {name} is missing or has changed")
    return False


def first_damaged_file(folder: Path) -> str | None:
    """Returns the name of the first file that is missing or does not match the manifest, or None if there is none."""
    is_checkpoint = folder.parent.name == "checkpoints"
    if not is_checkpoint and not (folder / MANIFEST).exists():  # an older model folder, with no hashes to compare
        for name in REQUIRED_FILES:
            if not (folder / name).is_file():
                return name
        return None

    try:
        manifest = read_json(folder / MANIFEST)
    except UserError:
        return MANIFEST
    hashes = dict.fromkeys(REQUIRED_FILES) | manifest  # a required file that is not listed matches no hash
    for name, expected in hashes.items():
        path = folder / name
        if not path.is_file() or sha256(path) != expected:
            return name
    return None


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Locks a folder against other processes, and creates it if need be.

    The operating system frees the lock of a process that dies, unless the file system has no such locks.
    """
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock_file = folder / ".lock"
    try:
        lock = FileLock(lock_file).acquire(timeout=0)
    except Timeout:
        cure = f"Wait for it, stop it, or choose another --out_dir. If it has died, delete {lock_file}."
        raise UserError(f"another run is using {folder}.\n{cure}") from None
    with lock:
        try:
            yield
        finally:
            if is_new and set(folder.iterdir()) <= {lock_file}:  # a mistaken command leaves no empty folder
                shutil.rmtree(folder, ignore_errors=True)
