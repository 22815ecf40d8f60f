"""From a source (a file, folder, glob, URL or hf:// path) to its files, in the same order on every machine."""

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

from harness.errors import RunError, UserError
from harness.settings import STDLIB
from prepare.sources import RECORD_SUFFIXES, File, is_remote
from prepare.sources.download import Downloader, Unreachable, hub

EXPECTED = """A source holds text files, or records such as these, one a line in a .jsonl file:
  {"text": "..."}
  {"question": "...", "answer": "..."}                      (a chat; "system" and "thinking" are optional)
  {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}"""
PAPERWORK = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog)([._-].*)?|sources\.md|\w*(sums|checksums?)(\.txt)?"
    r"|.*\.(md5|sha\d+)|(dataset_infos?|dataset_dict|state|meta|metadata|manifest)\.(json|ya?ml)|cache-\w+\.arrow"
)
NOT_STDLIB = re.compile(  # other people's code, test suites, and generated tables
    r"(site|dist)-packages|tests?|idlelib|encodings|pydoc_data|config-.*"
    r"|(_sysconfigdata.*|sitecustomize|entities|stringprep|this)\.py"
)
SPLIT = "(?:(?P<train>train|training)|(?P<val>val|valid|validation|dev|eval)|(?P<test>test|testing))"
SPLIT_WORD, SPLIT_NAME = re.compile(rf"(?<![a-z]){SPLIT}(?:set)?(?![a-z])"), re.compile(rf"{SPLIT}(?:[./]|[-_]?\d)")
WILDCARD = re.compile(r"[*?[]")
LISTING = 330.0  # seconds that listing a hub path may take; the hub counts requests in five-minute windows


def list_files(source: str | list[str], skip: Callable[[File], bool] = lambda file: False) -> list[File]:
    """The files of one source or several. One that comes up twice is listed once."""
    files: dict[str, File] = {}
    for name in [source] if isinstance(source, str) else source:
        for file in mark_splits(mark_paperwork([file for file in expand(name) if not skip(file)])):
            if file.named or file.key not in files:
                files[file.key] = file
    if not files:
        raise UserError("the source has no files but nanomill's own.\nPass --source=FILE.")
    return list(files.values())


def expand(source: str) -> list[File]:
    if source == STDLIB:
        return stdlib_files()
    if source.lower().startswith("hf://"):
        return hub_files("hf" + source[2:].rstrip("/"))
    if is_remote(source):
        return [File(source, None, source, url=source)]
    if not source.strip() or re.match(r"\w{2,}://", source):
        raise UserError(f"cannot read the source {source!r}.\nGive a file, folder, glob, http(s) URL or hf:// path.")
    return local_files(source)


def mark_paperwork(files: list[File]) -> list[File]:
    """A README among books or source code is text like the rest. Beside record files it only describes them."""
    papers = {file for file in files if not file.named and PAPERWORK.fullmatch(file.basename)}
    for state in [file for file in papers if file.basename == "state.json" and not file.url]:
        # Hugging Face's save_to_disk lists its rows' files there. Others beside them are stale.
        folder, listed = Path(state.name).parent, Path(state.name).read_text("utf-8", "replace")
        beside = [file for file in files if file.suffix == ".arrow" and Path(file.name).parent == folder]
        papers |= {file for file in beside if "_data_files" in listed and f'"{Path(file.name).name}"' not in listed}
    if any(file.suffix in RECORD_SUFFIXES for file in files if file not in papers):
        return [replace(file, paperwork=file in papers) for file in files]
    return files


def mark_splits(files: list[File]) -> list[File]:
    """Know train.jsonl, test-00001.parquet or validation/0.arrow. Alone, blood_test.csv is no split."""
    data = [f for f in files if not f.paperwork and f.suffix in (*RECORD_SUFFIXES, ".txt", ".raw", ".tokens")]
    if 2 * len(data) <= sum(not file.paperwork for file in files):  # source code has its tests too
        return files
    shared = len(os.path.commonprefix([Path(file.name).parent.parts for file in data]))
    paths = {file: "/".join(Path(file.name).parts[shared:]).lower() for file in data}
    splits = {file: str(match.lastgroup) for file, path in paths.items() if (match := SPLIT_WORD.search(path))}
    if "train" not in splits.values() and not any(map(SPLIT_NAME.match, paths.values())):
        return files
    if all(splits.get(file, "train") != "train" for file in data):  # there is nothing else to train on
        return files
    return [replace(file, split=splits[file]) if file in splits else file for file in files]


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in ("__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini")


def by_name(path: Path | PurePosixPath) -> list[str]:
    return [unicodedata.normalize("NFC", part) for part in path.parts]  # macOS may store names decomposed


def nearest(name: str, choices: Sequence[str]) -> str | None:
    lowered = {choice.lower(): choice for choice in sorted(choices)}
    return next((lowered[match] for match in difflib.get_close_matches(name.lower(), lowered, n=1, cutoff=0.7)), None)


def local_file(path: Path, named: bool = False) -> File:
    status = path.stat()
    return File(str(path), status.st_size, f"{status.st_size}:{status.st_mtime_ns}", named=named)


def walk(path: Path, seen: set[Path], ignore: re.Pattern[str] | None = None) -> Iterator[Path]:
    """The files at or under `path`. Links are followed, to each folder once."""
    if path.is_file():
        yield path
    elif path.is_dir() and path.resolve() not in seen:
        seen.add(path.resolve())
        for child in sorted(path.iterdir(), key=by_name):
            if not is_hidden(child.name) and not (ignore and ignore.fullmatch(child.name)):
                yield from walk(child, seen, ignore)


def local_files(source: str) -> list[File]:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises on an unknown ~name)
    if path.is_file():
        return [local_file(path, named=True)]
    if path.is_dir():
        roots = [path]
    elif path.exists():
        raise UserError(f"{source} is a pipe or device, and a corpus is read more than once.\nSave it to a file.")
    elif WILDCARD.search(source):
        matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207 (the pattern may be absolute)
        roots = [match for match in matches if not any(map(is_hidden, set(match.parts) - set(path.parts)))]
    else:
        missing = next(part for part in [*reversed(path.parents), path] if not part.exists())
        siblings = [child.name for child in missing.parent.iterdir()] if missing.parent.is_dir() else []
        near = nearest(missing.name, siblings)
        meant = near and missing.with_name(near) / path.relative_to(missing)
        cure = f"Did you mean {meant}?" if meant and meant.exists() else "Check the path."
        raise UserError(f"no file or folder {source}.\n{cure}\n{EXPECTED}")
    seen: set[Path] = set()
    files = [local_file(found) for root in sorted(roots, key=by_name) for found in walk(root, seen)]
    if not files:
        raise UserError(f"no files in {source}.\nCheck the path. Hidden files and folders are passed over.\n{EXPECTED}")
    return files


def stdlib_files() -> list[File]:
    root = Path(sysconfig.get_paths()["stdlib"])
    paths = [path for path in walk(root, set(), NOT_STDLIB) if path.suffix == ".py"]
    files = [local_file(path) for path in paths if path.stat().st_size > 2]  # not the empty __init__.py files
    if not files:
        raise UserError(f"this Python has no source files in {root}.\nPass --source=FILE.")
    return files


def hub_files(source: str) -> list[File]:
    if not re.match(r"hf://((dataset|space|model)s/)?+[\w.-]+/[\w.-]+", source):
        raise UserError(f"{source} names no repository.\nWrite it as hf://datasets/OWNER/NAME/PATH.")
    source, system = source.replace("hf://models/", "hf://"), hub()

    def listing() -> list[File]:
        path = system.resolve_path(source).unresolve()
        found = system.glob(path, detail=True)
        for name in [name for name, entry in found.items() if entry["type"] == "directory"]:
            found |= system.find(name, detail=True)
        names = [str(name) for name in sorted(map(PurePosixPath, found), key=by_name)]
        files = [
            File(f"hf://{name}", found[name]["size"], found[name]["blob_id"], f"hf://{name}", named=name == path)
            for name in names
            if found[name]["type"] == "file" and (name == path or not any(map(is_hidden, name.split("/"))))
        ]
        if not files:
            near = not WILDCARD.search(path) and nearest(path, system.glob(f"{path.rpartition('/')[0]}/*"))
            raise UserError(f"no files in {source}.\n" + (f"Did you mean hf://{near}?" if near else "Check the path."))
        return files

    with ThreadPool(1) as pool:  # the library's listing has no timeout, and this thread dies with the process
        job = pool.apply_async(Downloader(None, LISTING).retry, (source, listing))
        job.wait(LISTING)
    if not job.ready():
        raise RunError(f"the hub did not list {source} in {LISTING:.0f} s.\nTry again later, or name a narrower path.")
    try:
        return job.get()
    except Unreachable:
        if WILDCARD.search(source) or not PurePosixPath(source).suffix:
            raise
        return [File(source, None, source, source)]  # an earlier run may have kept a copy
