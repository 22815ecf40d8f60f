"""Names the corpora and the tokenizers of a grid, for its folders and its table."""

import glob
import os
import re
from urllib.parse import unquote, urlsplit

from harness.errors import UserError, choose
from harness.files import short_hash
from prepare.sources import is_remote
from tools.sweep.loop import PICTURES, RESULTS

UNSAFE = r'\x00-\x20/\\<>:"|*?,'  # in a folder's name, or in a list on the command line
LONGEST_NAME = 60
NAME_AND_ENTRY = re.compile(rf"([^{UNSAFE}.=]{{1,{LONGEST_NAME}}})=(.+)")
SUFFIXES = re.compile(r"(\.[A-Za-z]+)?(\.(gz|zst|bz2|xz))?$")


def named(entries: list[str]) -> dict[str, str]:
    """Returns each entry under a unique name, which it may give as NAME=ENTRY. A name that is taken gains a hash."""
    names: dict[str, str] = {}
    taken = {RESULTS, *PICTURES}  # in lower case, since some file systems ignore case
    for entry in dict.fromkeys(entries):
        is_path = bool(glob.glob(entry))  # noqa: PTH207 (a path such as lang=fr/*.txt gives no name)
        match = NAME_AND_ENTRY.fullmatch(entry)
        if match and not is_path:
            name, entry = match.groups()
        else:
            name = name_of(entry)
        if name.lower() in taken:
            name = f"{name}-{short_hash(entry, 6)}"
        taken.add(name.lower())
        names[name] = entry
    return names


def name_of(entry: str) -> str:
    """Returns the name of an entry's file or folder, without suffixes or anything that a file system might refuse."""
    path = unquote(urlsplit(entry).path) if is_remote(entry) else os.path.abspath(entry)  # noqa: PTH100 (keeps links)
    before_wildcards = re.split(r"[*?]", path)[0]
    for part in reversed(re.split(r"[/\\]", before_wildcards)):
        stem = SUFFIXES.sub("", part)
        safe = re.sub(f"[{UNSAFE}]+", "_", stem)
        name = safe.strip("._")[:LONGEST_NAME]
        if name not in ("", "tokenizer"):
            return name
    return "corpus"


def chosen_names(names: dict[str, str], only: list[str], kind: str) -> list[str]:
    """Returns the names that --only_corpus or --only_scheme picks, by name or by entry."""
    if not names:
        raise UserError(f"the grid has no {kind}.\nGive at least one each of --corpora and --schemes.")
    if not only:
        return list(names)
    for word in sorted(only):
        if word not in names.values():
            choose(f"--only_{kind}", word, names)  # refuses a name that the grid lacks
    return [name for name, entry in names.items() if name in only or entry in only]
