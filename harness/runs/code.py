"""Keeps a copy of the source that made a run, in RUN/code/, and tells whether that source has been edited since.

The copy is for people. nanomill compares it with today's source, and never runs it.
"""

import ast
import hashlib
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from harness.files import MANIFEST, read_json_or_empty, write_json
from harness.settings import ROOT

ROOT_FILES = ("train.py", "model.py", "optim.py", "data.py", "sample.py")
PACKAGES = ("harness", "prepare")
IGNORED_FOLDERS = ("tests", "tools", "config")  # the record has a config's values; the others do not train

# Each file is read only once, since Python goes on running what it imported even if the file is edited later.
FIRST_SEEN: dict[str, bytes | None] = {}


def snapshot_source(train_file: str) -> None:
    """Reads the source as it is now. The file that is being run counts as train.py, though it may be an edited copy."""
    FIRST_SEEN.setdefault("train.py", Path(train_file).read_bytes())
    source_files()


def read_source(name: str) -> bytes | None:
    """Returns a file of the checkout as this process first saw it, or None if there is no such file."""
    if name not in FIRST_SEEN:
        path = ROOT / name
        FIRST_SEEN[name] = path.read_bytes() if path.is_file() else None
    return FIRST_SEEN[name]


def source_files() -> dict[str, bytes]:
    """Returns the source that a run uses, by its path in the checkout: nanomill's own, and the user's modules."""
    names = {*ROOT_FILES, "harness/hf/reference.json"}
    for package in PACKAGES:
        names.update(path.relative_to(ROOT).as_posix() for path in (ROOT / package).rglob("*.py"))
    unread = [*ROOT_FILES, *(loaded_modules() - names)]
    while unread:  # an import inside a function may not have happened yet
        name = unread.pop()
        names.add(name)
        unread += imported_files(name) - names

    sources = {name: read_source(name) for name in sorted(names)}
    return {name: source for name, source in sources.items() if source is not None}


def is_in_checkout(file: str) -> bool:
    """Returns whether a file is source that a run may use. A virtual environment may lie in the checkout too."""
    inside = file.removeprefix(f"{ROOT}{os.sep}")
    if inside == file or not file.endswith(".py") or "site-packages" in inside:
        return False
    return inside.split(os.sep)[0] not in IGNORED_FOLDERS  # noqa: PTH206 (a Path for each of torch's modules is slow)


def loaded_modules() -> set[str]:
    """Returns the files of the checkout that this process has imported. A script that only calls `train` is not one."""
    names = set()
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and module is not sys.modules["__main__"] and is_in_checkout(file):
            names.add(Path(file).relative_to(ROOT).as_posix())
    return names


@cache
def imported_files(name: str) -> set[str]:
    """Returns the files of the checkout that a file's import statements name."""
    try:
        tree = ast.parse(read_source(name) or b"")
    except SyntaxError:  # Python will say so, if the run ever imports it
        return set()
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            modules += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]

    names = set()
    for module in modules:
        stem = module.replace(".", "/")
        for candidate in (f"{stem}.py", f"{stem}/__init__.py"):
            if (ROOT / candidate).is_file() and is_in_checkout(str(ROOT / candidate)):
                names.add(candidate)
    return names


def hash_of(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()


def meaning(source: bytes) -> str:
    """Returns a source file's syntax tree as text, without its comments, docstrings and layout."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.dump(tree)


def read_copy(path: Path, expected_hash: str) -> bytes | None:
    """Returns a file of a run's code/, unless it is missing or has been changed."""
    if not path.is_file():
        return None
    source = path.read_bytes()
    return source if hash_of(source) == expected_hash else None


def edited_files(run: Path, hashes: dict[str, str]) -> list[str]:
    """Returns the files of a run's record that have changed since, in more than comments, docstrings and layout.

    Without the run's copy of a file, any change counts. A new file is noticed through the file that imports it.
    """
    if any(ROOT.parent.glob("nanomill-*.dist-info")):  # installed, so a difference is an upgrade and not an edit
        return []
    edited = []
    for name, expected_hash in hashes.items():
        now = read_source(name)
        if now is not None and hash_of(now) == expected_hash:
            continue
        then = read_copy(run / "code" / name, expected_hash)
        if now is None or then is None or differ_in_meaning(now, then):
            edited.append(name)
    return edited


def differ_in_meaning(one: bytes, other: bytes) -> bool:
    try:
        return meaning(one) != meaning(other)
    except SyntaxError:  # a file that this command never imports may be in the middle of an edit
        return True


def save_code(folder: Path) -> dict[str, str]:
    """Writes today's source to a folder, in place of an earlier copy. Returns the hash of each file."""
    sources = source_files()
    hashes = {name: hash_of(source) for name, source in sources.items()}
    remove_code(folder)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / MANIFEST, hashes)  # first, so that the files are known as ours even after a kill
    for name, source in sources.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source)
    return hashes


def is_our_copy(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def remove_code(folder: Path) -> None:
    """Deletes the files that `save_code` wrote. If the user has added others, the folder stays, with its manifest."""
    if not is_our_copy(folder):
        return
    listed = read_json_or_empty(folder / MANIFEST)
    for path in sorted(folder.rglob("*"), reverse=True):  # a folder comes after its files
        if path.is_dir():
            with suppress(OSError):  # it is not empty
                path.rmdir()
        elif path.relative_to(folder).as_posix() in listed:
            path.unlink()
    if list(folder.iterdir()) == [folder / MANIFEST]:
        (folder / MANIFEST).unlink()
        folder.rmdir()
