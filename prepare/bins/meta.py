"""The layout of a dataset's folder, and its meta.json.

The folder holds:

    train.bin, val.bin     token ids with no header, in `token_dtype`
    train.mask, val.mask   for packed chats, a byte a token, of the bits LOSS, START and PADDING in data.py
    *.crc                  the checksums of each of those (checked.py)
    tokenizer.json         the tokenizer, with tokenizer_info.json
    meta.json              the recipe, the fingerprint, the files that we wrote, and in `parts` each source's counts
    shards/                for a stream, in place of train.bin: 000012.bin, and its mark 000012.json (shards.py)
    part_0/, part_1/...    for a mixture, each source's bins or shards
"""

import hashlib
import json
from pathlib import Path

from harness.errors import UserError
from harness.files import Json, read_json

FORMAT = 1  # of meta.json and the files beside it
UNFINISHED = ".unfinished"  # lies in a folder while its files are being replaced


def token_dtype(vocab_size: int) -> str:
    return "uint16" if vocab_size <= 2**16 else "uint32"


def part_folder(folder: Path, index: int, count: int) -> Path:
    """Returns the folder for one of `count` sources. Only a mixture has subfolders."""
    return folder / f"part_{index}" if count > 1 else folder


def has_meta(folder: Path) -> bool:
    """Returns whether the folder holds a finished dataset with a meta.json."""
    return (folder / "meta.json").exists() and not (folder / UNFINISHED).exists()


def read_meta(folder: Path) -> Json:
    """Returns the folder's meta.json, unless another program or a later release wrote it."""
    meta = read_json(folder / "meta.json")
    if "parts" not in meta and "format" not in meta:
        raise UserError(f"{folder} has a meta.json that nanomill did not write.\nChoose another --dataset.")
    return read_json(folder / "meta.json", FORMAT)


def digest(value: object, length: int = 16) -> str:
    """Returns a hash of a JSON value, as `length` hexadecimal digits."""
    text = json.dumps(value, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:length]
