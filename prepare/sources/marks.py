"""Tells from their names which of a folder's files are paperwork, and which belong to a train, val or test split."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from prepare.sources import RECORD_SUFFIXES, File

PAPERWORK = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog)([._-].*)?|sources\.md|\w*(sums|checksums?)(\.txt)?"
    r"|.*\.(md5|sha\d+)|(dataset_infos?|dataset_dict|state|meta|metadata|manifest)\.(json|ya?ml)|cache-\w+\.arrow"
)
DATA_SUFFIXES = (*RECORD_SUFFIXES, ".txt", ".raw", ".tokens")
SPLIT = "(?:(?P<train>train|training)|(?P<val>val|valid|validation|dev|eval)|(?P<test>test|testing))"
SPLIT_WORD = re.compile(rf"(?<![a-z]){SPLIT}(?:set)?(?![a-z])")  # anywhere in a path, as in wiki.test.raw
SHARD = re.compile(r"\d+-of-\d+")  # as the hub numbers the files of a split
TITLE = re.compile(r" |(?<![a-z])(the|an?|of)[-_]")  # a space or a small word, as in the-acid-test.csv
NUMBERING = re.compile(r"\d+-of-\d+(-[0-9a-f]+)?|\d+")
SUFFIXES = re.compile(r"\.\w+(\.(gz|gzip|zst|zstd|bz2|xz))*$")


def stale_arrow_files(state: File, files: list[File]) -> list[File]:
    """Returns the Arrow files beside a state.json of Hugging Face's save_to_disk that it does not list."""
    listing = Path(state.name).read_text("utf-8", "replace")
    if "_data_files" not in listing:
        return []
    folder = Path(state.name).parent
    stale = []
    for file in files:
        path = Path(file.name)
        is_beside = file.suffix == ".arrow" and path.parent == folder
        if is_beside and f'"{path.name}"' not in listing:
            stale.append(file)
    return stale


def mark_paperwork(files: list[File]) -> list[File]:
    """Marks the READMEs, licences and indexes that describe record files.

    Among books or source code, a README is text like the rest, and is not marked.
    """
    paperwork = set()
    for file in files:
        if file.named or not PAPERWORK.fullmatch(file.basename):
            continue
        paperwork.add(file)
        if file.basename == "state.json" and not file.url:
            paperwork.update(stale_arrow_files(file, files))

    others = [file for file in files if file not in paperwork]
    if not any(file.suffix in RECORD_SUFFIXES for file in others):
        return files
    return [replace(file, paperwork=file in paperwork) for file in files]


def relative_paths(files: list[File]) -> dict[File, str]:
    """Returns each file's path, in lower case, below the deepest folder that holds them all."""
    folders = [Path(file.name).parent.parts for file in files]
    depth = len(os.path.commonprefix(folders))
    return {file: "/".join(Path(file.name).parts[depth:]).lower() for file in files}


def pattern_of(name: str) -> str:
    """Returns what the names of one data set's splits have in common: wiki.*.raw for wiki.test.raw."""
    return SPLIT_WORD.sub("*", NUMBERING.sub("", name))


def shared_patterns(paths: Iterable[str]) -> set[str]:
    """Returns the patterns of the names that occur with the words of several splits."""
    splits = defaultdict(set)
    for path in paths:
        for name in path.split("/"):
            word = SPLIT_WORD.search(name)
            if word and not name.startswith(("the-", "the ", "the_")):
                splits[pattern_of(name)].add(word.lastgroup)
    return {pattern for pattern, found in splits.items() if len(found) > 1}


def sure_split(path: str, patterns: set[str]) -> str | None:
    """Returns the split that a file's path clearly names, if any.

    That takes a folder or file whose name is the split's word alone (test.csv, train2.txt, test_data.txt), or a shard
    of the hub (test_sft-00000-of-00001.parquet), or fits one of the shared `patterns` (wiki.test.raw).
    """
    for name in path.split("/"):
        word = SPLIT_WORD.search(name)
        if not word:
            continue
        other_words = set(re.findall(r"[^\W_]+", SUFFIXES.sub("", pattern_of(name))))
        if other_words <= {"data", "set", "split"} or SHARD.search(name) or pattern_of(name) in patterns:
            return word.lastgroup
    return None


def likely_split(file: File) -> str | None:
    """Returns the split in the name of a file of records, such as alpaca_test.jsonl, unless that reads as a title."""
    word = SPLIT_WORD.search(file.basename)
    if word and file.suffix in RECORD_SUFFIXES and not TITLE.search(file.basename):
        return word.lastgroup
    return None


def data_paths(files: list[File]) -> dict[File, str]:
    """Returns the relative paths of the files that may be splits. Among source code none are, not even tests/."""
    corpus = [file for file in files if not file.paperwork]
    data = [file for file in corpus if file.suffix in DATA_SUFFIXES]
    return relative_paths(data) if 2 * len(data) > len(corpus) else {}


def mark_splits(files: list[File]) -> list[File]:
    """Gives files such as train.jsonl, test-00001.parquet or validation/0.arrow the split that they name."""
    paths = data_paths(files)
    patterns = shared_patterns(paths.values())
    splits = {file: sure_split(path, patterns) for file, path in paths.items()}

    # A name like blood_test.csv counts only beside a file that surely is a split, or one like dolly_train.jsonl.
    has_train = any(likely_split(file) == "train" and "_" in file.basename for file in paths)
    if any(splits.values()) or has_train:
        splits = {file: split or likely_split(file) for file, split in splits.items()}
    if all(split in ("val", "test") for split in splits.values()):  # there is nothing else to train on
        return files
    return [replace(file, split=splits.get(file) or "train") for file in files]
