"""From a source (a file, folder, glob, URL or hf:// path) to its files, in the same order on every machine."""

import difflib
import fnmatch
import glob
import os
import re
import sysconfig
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from harness.errors import UserError
from harness.settings import STDLIB

EXPECTED = """A source holds text files, or records such as these, one a line in a .jsonl file:
  {"text": "..."}
  {"question": "...", "answer": "..."}                      (a chat; "system" and "thinking" are optional)
  {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}"""
COMPRESSED = re.compile(r"(\.(gz|gzip|zst|zstd|bz2|xz))+$")
RECORD_SUFFIXES = {".json", ".jsonl", ".ndjson", ".jsonlines", ".csv", ".tsv", ".tab", ".parquet", ".pq"}
PAPERWORK = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog)([._-].*)?|sources\.md|\w*(sums|checksums?)(\.txt)?"
    r"|.*\.(md5|sha\d+)|(dataset_infos?|dataset_dict|state|meta|metadata|manifest)\.(json|ya?ml)"
)
NOT_STDLIB = re.compile(  # other people's code, test suites, and generated tables
    r"(site|dist)-packages|tests?|idlelib|encodings|pydoc_data|config-.*"
    r"|(_sysconfigdata.*|sitecustomize|entities|stringprep|this)\.py"
)
HUB_PATH = re.compile(r"hf://(?:(dataset|space|model)s/)?([\w.-]+/[\w.-]+)(?:@(refs/\w+/\w+|[^/]+))?(?:/(.*))?")
WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class File:
    name: str  # a path or URL, as messages show it
    size: int | None  # bytes as stored; None for a URL, which listing does not visit
    stamp: str  # changes when the file does, as far as that shows without reading it
    url: str | None = None  # where a remote file is fetched
    named: bool = True  # the user named this very file, so it is never left out
    paperwork: bool = False  # a README, licence or index that came with record files

    @property
    def basename(self) -> str:
        """In lower case, without a compressor's suffix."""
        path = unquote(urlsplit(self.url).path) if self.url else self.name
        return COMPRESSED.sub("", Path(path).name.lower())

    @property
    def suffix(self) -> str:
        return Path(self.basename).suffix


def is_remote(source: str) -> bool:
    return source.lower().startswith(("http://", "https://", "hf://"))


def list_files(source: str | list[str]) -> list[File]:
    """The files of one source or several. One that comes up twice is listed once."""
    files: dict[str, File] = {}
    for name in [source] if isinstance(source, str) else source:
        for file in mark_paperwork(files_of(name)):
            key = file.url or os.path.realpath(file.name)
            if key not in files or file.named:
                files[key] = file
    if not files:
        raise UserError("the list of sources is empty.\nPass --source=FILE.")
    return list(files.values())


def files_of(source: str) -> list[File]:
    if source == STDLIB:
        return stdlib_files()
    if source.lower().startswith("hf://"):
        return hub_files(source)
    if is_remote(source):
        return [File(source, None, source, url=source)]
    if not source.strip() or re.match(r"\w{2,}://", source):
        raise UserError(f"cannot read the source {source!r}.\nGive a file, folder, glob, http(s) URL or hf:// path.")
    return local_files(source)


def mark_paperwork(files: list[File]) -> list[File]:
    """A README among books or source code is text like the rest. Beside record files it only describes them."""
    papers = {file for file in files if not file.named and PAPERWORK.fullmatch(file.basename)}
    if any(file.suffix in RECORD_SUFFIXES for file in files if file not in papers):
        return [replace(file, paperwork=file in papers) for file in files]
    return files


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
        roots = sorted(
            (match for match in matches if not any(map(is_hidden, set(match.parts) - set(path.parts)))), key=by_name
        )
    else:
        missing = next(part for part in [*reversed(path.parents), path] if not part.exists())
        siblings = [child.name for child in missing.parent.iterdir()] if missing.parent.is_dir() else []
        near = nearest(missing.name, siblings)
        meant = near and missing.with_name(near) / path.relative_to(missing)
        cure = f"Did you mean {meant}?" if meant and meant.exists() else "Check the path."
        raise UserError(f"no file or folder {source}.\n{cure}\n{EXPECTED}")
    seen: set[Path] = set()
    files = [local_file(found) for root in roots for found in walk(root, seen)]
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
    from huggingface_hub import hf_hub_url

    from prepare.download import Unreachable, hub_endpoint, hub_tree

    if not (match := HUB_PATH.fullmatch("hf" + source[2:])):
        raise UserError(f"{source} names no repository.\nWrite it as hf://datasets/OWNER/NAME/PATH.")
    kind, repo, revision = match[1] or "model", match[2], match[3] and unquote(match[3])
    wanted = PurePosixPath(match[4] or "")
    prefix = (match[0][: match.start(4)] if match[4] else match[0]).rstrip("/")

    def hub_file(path: PurePosixPath, size: int | None = None, stamp: str = "") -> File:
        url = hf_hub_url(repo, str(path), repo_type=kind, revision=revision, endpoint=hub_endpoint())
        return File(f"{prefix}/{path}", size, stamp or url, url, named=path == wanted)

    # Only the folder that can hold matches is listed: some repositories have a million files.
    folder = next(path for path in [wanted, *wanted.parents] if not WILDCARD.search(str(path)))
    if folder == wanted and wanted.name:  # a file or a folder: its parent knows which
        try:
            siblings = hub_tree(source, kind, repo, revision, wanted.parent, recursive=False)
        except Unreachable:
            if not wanted.suffix:
                raise
            return [hub_file(wanted)]  # an earlier run may have kept a copy
        if wanted not in siblings:
            near = nearest(wanted.name, [path.name for path in siblings])
            cure = f"Did you mean {prefix}/{wanted.with_name(near)}?" if near else "Check the path."
            raise UserError(f"no file or folder {source}.\n{cure}")
        if entry := siblings[wanted]:
            return [hub_file(wanted, *entry)]
    tree = hub_tree(source, kind, repo, revision, folder, recursive=True)
    files = [
        hub_file(path, *entry)
        for path in sorted(tree, key=by_name)
        if (entry := tree[path]) and matches(path.parts, wanted.parts) and not any(map(is_hidden, path.parts))
    ]
    if not files:
        raise UserError(f"no files in {source}.\nCheck the path against the repository's list of files.")
    return files


def matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether a glob matches this path, or a folder above it."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(matches(parts[skip:], pattern[1:]) for skip in range(len(parts) + 1))
    return bool(parts) and fnmatch.fnmatchcase(parts[0], pattern[0]) and matches(parts[1:], pattern[1:])
