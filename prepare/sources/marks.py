"""Tells from their names which of a folder's files are paperwork, and which belong to a train, val or test split."""

import os
import re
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
SPLIT_NAME = re.compile(rf"{SPLIT}(?:[./]|[-_]?\d)")  # a whole name, as in test.csv, test/ or test-00001.parquet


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


def mark_splits(files: list[File]) -> list[File]:
    """Gives files such as train.jsonl, test-00001.parquet or validation/0.arrow the split that they name."""
    corpus = [file for file in files if not file.paperwork]
    data = [file for file in corpus if file.suffix in DATA_SUFFIXES]
    if 2 * len(data) <= len(corpus):  # mostly source code, whose tests are no split
        return files

    paths = relative_paths(data)
    splits = {}
    for file, path in paths.items():
        word = SPLIT_WORD.search(path)
        if word:
            splits[file] = str(word.lastgroup)

    has_split_name = any(SPLIT_NAME.match(path) for path in paths.values())
    if not has_split_name and "train" not in splits.values():  # by itself, blood_test.csv is no split
        return files
    if all(splits.get(file, "train") != "train" for file in data):  # there is nothing else to train on
        return files
    return [replace(file, split=splits[file]) if file in splits else file for file in files]
