"""Lists the files of a source (a file, folder, glob, URL or hf:// path), in the same order on every machine."""

import difflib
import glob
import os
import re
import sysconfig
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from pathlib import Path, PurePosixPath
from typing import Any

from harness.errors import RunError, UserError
from harness.settings import STDLIB
from harness.settings.records import RECORDS_NAME, records_path
from prepare.sources import File, is_remote
from prepare.sources.download import Downloader, Unreachable, hub
from prepare.sources.marks import mark_paperwork, mark_splits

EXPECTED = """A source holds text files, or records such as these, one a line in a .jsonl file:
  {"text": "..."}
  {"question": "...", "answer": "..."}                      (a chat; "system" and "thinking" are optional)
  {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}"""
NOT_STDLIB = re.compile(  # other people's code, test suites, and generated tables
    r"(site|dist)-packages|tests?|idlelib|encodings|pydoc_data|config-.*"
    r"|(_sysconfigdata.*|sitecustomize|entities|stringprep|this)\.py"
)
WILDCARD = re.compile(r"[*?[]")
HUB_REPOSITORY = re.compile(r"hf://((dataset|space|model)s/)?+[\w.-]+/[\w.-]+")
LISTING_TIMEOUT = 330.0  # seconds that listing a hub path may take; the hub counts requests in five-minute windows


def list_files(source: str | list[str], skip: Callable[[File], bool] = lambda file: False) -> list[File]:
    """Returns the files of one source or several. A file that comes up twice is listed once."""
    names = [source] if isinstance(source, str) else source
    files: dict[str, File] = {}
    for name in names:
        found = [file for file in expand(name) if not skip(file)]
        for file in mark_splits(mark_paperwork(found)):
            if file.named or file.key not in files:
                files[file.key] = file
    if not files:
        raise UserError("the source has no files but nanomill's own.\nPass --source=FILE.")
    return list(files.values())


def expand(source: str) -> list[File]:
    """Returns the files that one name stands for."""
    if source == STDLIB:
        return stdlib_files()
    if RECORDS_NAME.fullmatch(source):
        return [records_file(source)]
    if source.lower().startswith("hf://"):
        return hub_files("hf" + source[2:].rstrip("/"))  # with its scheme in lower case
    if is_remote(source):
        return [unvisited_file(source)]
    if not source.strip() or re.match(r"\w{2,}://", source):
        raise UserError(f"cannot read the source {source!r}.\nGive a file, folder, glob, http(s) URL or hf:// path.")
    return local_files(source)


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in ("__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini")


def sort_key(path: Path | PurePosixPath) -> list[str]:
    return [unicodedata.normalize("NFC", part) for part in path.parts]  # macOS may store names decomposed


def nearest(name: str, choices: Sequence[str]) -> str | None:
    """Returns the choice that `name` is most likely a misspelling of, if any is close."""
    by_lower_case = {choice.lower(): choice for choice in sorted(choices)}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.7)
    return by_lower_case[matches[0]] if matches else None


# Local files


def expand_home(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown ~name)


def local_file(path: Path, named: bool = False) -> File:
    status = path.stat()
    stamp = f"{status.st_size}:{status.st_mtime_ns}"
    return File(str(path), status.st_size, stamp, named=named)


def walk(path: Path, seen: set[Path], ignore: re.Pattern[str] | None = None) -> Iterator[Path]:
    """Yields the files at or under `path`. It follows links, but enters no folder that is already in `seen`."""
    if path.is_file():
        yield path
        return
    if not path.is_dir() or path.resolve() in seen:
        return
    seen.add(path.resolve())
    for child in sorted(path.iterdir(), key=sort_key):
        is_ignored = ignore and ignore.fullmatch(child.name)
        if not is_ignored and not is_hidden(child.name):
            yield from walk(child, seen, ignore)


def glob_matches(pattern: Path) -> list[Path]:
    """Returns the paths that match, in order. A hidden name counts only where the pattern spells it out."""
    matches = []
    for name in glob.glob(str(pattern), recursive=True):  # noqa: PTH207 (the pattern may be absolute)
        path = Path(name)
        wildcard_parts = set(path.parts) - set(pattern.parts)
        if not any(is_hidden(part) for part in wildcard_parts):
            matches.append(path)
    return sorted(matches, key=sort_key)


def corrected_path(path: Path) -> Path | None:
    """Returns an existing path that differs from `path` only in the spelling of its first missing part."""
    from_the_root = [*reversed(path.parents), path]
    missing = next(part for part in from_the_root if not part.exists())
    if not missing.parent.is_dir():
        return None
    siblings = [child.name for child in missing.parent.iterdir()]
    name = nearest(missing.name, siblings)
    if not name:
        return None
    corrected = missing.with_name(name) / path.relative_to(missing)
    return corrected if corrected.exists() else None


def local_files(source: str) -> list[File]:
    path = expand_home(source)
    if path.is_file():
        return [local_file(path, named=True)]
    if path.is_dir():
        roots = [path]
    elif path.exists():
        raise UserError(f"{source} is a pipe or device, and a corpus is read more than once.\nSave it to a file.")
    elif WILDCARD.search(source):
        roots = glob_matches(path)
    else:
        meant = corrected_path(path)
        cure = f"Did you mean {meant}?" if meant else "Check the path."
        raise UserError(f"no file or folder {source}.\n{cure}\n{EXPECTED}")

    files = []
    seen: set[Path] = set()
    for root in roots:
        files += [local_file(found) for found in walk(root, seen)]
    if not files:
        raise UserError(f"no files in {source}.\nCheck the path. Hidden files and folders are passed over.\n{EXPECTED}")
    return files


def records_file(name: str) -> File:
    """Returns the file of records that were given from Python."""
    path = records_path(name)
    if not path.exists():
        raise UserError(f"{name} stands for records that a program gave.\nGive them again: train(source=[...]).")
    return replace(local_file(path, named=True), stamp=name)


def stdlib_files() -> list[File]:
    """Returns the source files of Python's standard library, a corpus that needs no download."""
    root = Path(sysconfig.get_paths()["stdlib"])
    paths = [path for path in walk(root, set(), NOT_STDLIB) if path.suffix == ".py"]
    files = [local_file(path) for path in paths if path.stat().st_size > 2]  # not the empty __init__.py files
    if not files:
        raise UserError(f"this Python has no source files in {root}.\nPass --source=FILE.")
    return files


# Remote files


def unvisited_file(url: str) -> File:
    """Returns a remote file of which only the address is known."""
    return File(url, size=None, stamp=url, url=url)


def hub_files(source: str) -> list[File]:
    """Returns the files at an hf:// path, waiting out the hub's rate limit if need be."""
    if not HUB_REPOSITORY.match(source):
        raise UserError(f"{source} names no repository.\nWrite it as hf://datasets/OWNER/NAME/PATH.")
    source = source.replace("hf://models/", "hf://")
    file_system = hub()
    downloader = Downloader(cache_dir=None, patience=LISTING_TIMEOUT)

    with ThreadPool(1) as pool:  # the library's listing has no timeout, and this thread dies with the process
        job = pool.apply_async(downloader.retry, (source, lambda: list_hub_path(file_system, source)))
        job.wait(LISTING_TIMEOUT)
    if not job.ready():
        cure = "Try again later, or name a narrower path."
        raise RunError(f"the hub did not list {source} in {LISTING_TIMEOUT:.0f} s.\n{cure}")
    try:
        return job.get()
    except Unreachable:
        if WILDCARD.search(source) or not PurePosixPath(source).suffix:
            raise
        return [unvisited_file(source)]  # it names one file, of which an earlier run may have kept a copy


def list_hub_path(file_system: Any, source: str) -> list[File]:
    """Asks the hub once for the files that a path or glob matches, and for those in the folders that it matches."""
    path = file_system.resolve_path(source).unresolve()
    entries = file_system.glob(path, detail=True)
    folders = [name for name, entry in entries.items() if entry["type"] == "directory"]
    for folder in folders:
        entries.update(file_system.find(folder, detail=True))

    files = []
    for name in sorted(entries, key=lambda name: sort_key(PurePosixPath(name))):
        entry = entries[name]
        named = name == path
        hidden = not named and any(is_hidden(part) for part in name.split("/"))
        if entry["type"] == "file" and not hidden:
            url = f"hf://{name}"
            files.append(File(url, entry["size"], stamp=entry["blob_id"], url=url, named=named))
    if files:
        return files

    meant = None
    if not WILDCARD.search(path):
        parent = path.rpartition("/")[0]
        meant = nearest(path, file_system.glob(f"{parent}/*"))
    cure = f"Did you mean hf://{meant}?" if meant else "Check the path."
    raise UserError(f"no files in {source}.\n{cure}")
