"""Bins that other trainers wrote, read as they are: nanoGPT's pair of files, and llm.c's shards."""

import hashlib
import io
import pickle
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from data import Bin, Part
from harness.errors import UserError
from harness.tokenizer import Tokenizer
from harness.tokenizer.vocabularies import TRAINED, from_characters, kind_of, make_tokenizer
from prepare.bins.checked import SMALL, CheckedBin
from prepare.bins.meta import UNFINISHED, has_meta

LLMC = {20240520: "uint16", 20240801: "uint32"}  # by the magic number that starts a shard
HEADER = 256 * 4  # bytes: the magic number, a version, the count of tokens, and zeros
SAMPLES = 64  # large bins are checked and recognised by about this many stretches of them
SAMPLE_TOKENS = 2**16  # in each stretch


def find_bins(folder: Path, split: str) -> list[Path]:
    """Returns the files of one split. llm.c names them like fineweb_train_000001.bin."""
    visible = sorted(folder.glob("[!.]*.bin"))
    return [path for path in visible if split in path.stem.split("_")]


def is_foreign(folder: Path) -> bool:
    """Returns whether the folder holds another trainer's bins."""
    if has_meta(folder) or (folder / UNFINISHED).exists():
        return False
    return bool(find_bins(folder, "train") or find_bins(folder, "val"))


def open_bin(path: Path, is_alone: bool) -> Bin:
    """Returns the file as a shard of llm.c's if it has that header, and otherwise as nanoGPT's."""
    size = path.stat().st_size
    bin = CheckedBin(path, "uint16", size // 2, stays_mapped=is_alone and size <= SMALL)
    if size >= HEADER:
        magic, _version, tokens = np.fromfile(path, "<i4", 3).tolist()
        if magic in LLMC:
            bin = replace(bin, dtype=LLMC[magic], tokens=tokens, header=HEADER)
    expected_size = bin.header + bin.tokens * np.dtype(bin.dtype).itemsize
    if bin.tokens < 2 or size != expected_size:
        raise UserError(f"{path} is cut short or damaged ({size:,} bytes).\nCopy it, or prepare it, again.")
    return bin


def open_split(folder: Path, split: str) -> list[Bin]:
    paths = find_bins(folder, split)
    if not paths:
        raise UserError(f"{folder} has no {split}.bin or *_{split}_*.bin.\nCopy the bins of both splits there.")
    return [open_bin(path, is_alone=len(paths) == 1) for path in paths]


class PlainUnpickler(pickle.Unpickler):
    """Builds dicts, lists, strings and numbers. Running code takes a class or a function, and it finds none."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and nanomill runs no pickled code")


def read_characters(path: Path) -> list[str]:
    """Returns the characters in nanoGPT's meta.pkl, in the order of their ids."""
    try:
        itos = PlainUnpickler(io.BytesIO(path.read_bytes())).load()["itos"]
        characters = [itos[id] for id in range(len(itos))]
        distinct = {text for text in characters if isinstance(text, str) and len(text) == 1}
        if not characters or len(distinct) < len(characters):
            raise ValueError("itos does not hold one character for each id")
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(f"{path} is not nanoGPT's list of characters: {error}.\nIt must be a dict with itos.") from None
    return characters


def is_gpt2(tokenizer: Tokenizer) -> bool:
    vocabulary = tokenizer.vocabulary
    return vocabulary.get("<|endoftext|>") == 50256 and vocabulary.get("Ġthe") == 262


def find_tokenizer(folder: Path, dtype: str, name: str | None, given: Tokenizer | None) -> Tokenizer:
    """Returns the bins' tokenizer. Only meta.pkl records one; otherwise 16 bits mean GPT-2's, unless one is named."""
    if (folder / "meta.pkl").exists():
        return from_characters(read_characters(folder / "meta.pkl"))
    if name and kind_of(name) not in (*TRAINED, "byte"):
        if given and given.name == name:
            return given
        return make_tokenizer(name)
    if dtype == "uint16":
        if given and is_gpt2(given):  # the checkpoint's copy needs no download
            return given
        return make_tokenizer("gpt2")
    if given and given.vocab_size > 2**16:
        return given
    raise UserError(
        f"{folder} holds 32-bit tokens, and does not say whose.\n"
        "Name their tokenizer with --tokenizer (for llm.c's, that of Llama 3), or its model with --init_from."
    )


def check_and_fingerprint(part: Part, tokenizer: Tokenizer) -> str:
    """Returns a hash of stretches from all over the bins, whose ids must all be in the vocabulary."""
    hasher = hashlib.sha256()
    samples_per_bin = max(2, SAMPLES // len(part.train))
    for bin in [*part.train, *part.val]:
        hasher.update(f"{bin.tokens},".encode())
        stride = max(SAMPLE_TOKENS, bin.tokens // samples_per_bin)
        for start in range(0, bin.tokens, stride):
            tokens = bin.read(start, SAMPLE_TOKENS)
            hasher.update(tokens.tobytes())
            if tokens.max() >= tokenizer.vocab_size:
                raise UserError(
                    f"{bin.path} holds the id {tokens.max()}, which {tokenizer.name} lacks.\n"
                    "Name the tokenizer that wrote it with --tokenizer, or restore its meta.pkl."
                )
    return hasher.hexdigest()[:16]
