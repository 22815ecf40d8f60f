"""Bins that other trainers wrote, read as they are: nanoGPT's pair of files, and llm.c's shards."""

import hashlib
import io
import pickle
from pathlib import Path
from typing import NoReturn

import numpy as np

from data import Bin, Part
from harness.errors import UserError
from harness.tokenizer import Tokenizer
from harness.tokenizer.vocabularies import TRAINED, from_characters, kind_of, make_tokenizer

LLMC = {20240520: "uint16", 20240801: "uint32"}  # by the magic number that starts a shard
HEADER = 256 * 4  # bytes: the magic number, a version, the count of tokens, and zeros
SPOTS, SPOT = 64, 2**16  # a large bin is checked and recognised by this many stretches, of this many tokens


def find_bins(folder: Path) -> dict[str, list[Path]]:
    """The files of each split. llm.c names them like fineweb_train_000001.bin."""
    paths = sorted(path for path in folder.glob("*.bin") if not path.name.startswith("."))
    return {split: [path for path in paths if split in path.stem.split("_")] for split in ("train", "val")}


def open_bin(path: Path) -> Bin:
    size = path.stat().st_size
    magic, _, count = np.fromfile(path, "<i4", 3).tolist() if size >= HEADER else (0, 0, 0)
    bin = Bin(path, LLMC[magic], count, header=HEADER) if magic in LLMC else Bin(path, "uint16", size // 2)
    if bin.tokens < 2 or size != bin.header + bin.tokens * np.dtype(bin.dtype).itemsize:
        raise UserError(f"{path} is cut short or damaged ({size:,} bytes).\nCopy it, or prepare it, again.")
    return bin


class PlainUnpickler(pickle.Unpickler):
    """Builds dicts, lists, strings and numbers. Running code takes a class or a function, and it finds none."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and nanomill runs no pickled code")


def read_characters(path: Path) -> list[str]:
    try:
        itos = PlainUnpickler(io.BytesIO(path.read_bytes())).load()["itos"]
        characters = [itos[id] for id in range(len(itos))]
        if not characters or len(set(characters)) < len(characters) or any(len(c + "") != 1 for c in characters):
            raise ValueError("itos does not hold one character for each id")
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(f"{path} is not nanoGPT's list of characters: {error}.\nIt must be a dict with itos.") from None
    return characters


def own_tokenizer(folder: Path, dtype: str, name: str | None, given: Tokenizer | None) -> Tokenizer:
    """The bins' tokenizer. Only meta.pkl records one; otherwise 16 bits mean GPT-2's, unless the user names another."""
    if (folder / "meta.pkl").exists():
        return from_characters(read_characters(folder / "meta.pkl"))
    if name and kind_of(name) not in (*TRAINED, "byte"):
        return given if given and given.name == name else make_tokenizer(name)
    if dtype == "uint16":  # the checkpoint's copy of GPT-2's needs no download
        known = given and given.vocabulary.get("<|endoftext|>") == 50256 and given.vocabulary.get("Ġthe") == 262
        return given if given and known else make_tokenizer("gpt2")
    if given and given.vocab_size > 2**16:
        return given
    cure = "Name their tokenizer with --tokenizer (for llm.c's, that of Llama 3), or its model with --init_from."
    raise UserError(f"{folder} holds 32-bit tokens, and does not say whose.\n{cure}")


def open_foreign(folder: Path, name: str | None, given: Tokenizer | None) -> tuple[Part, Tokenizer, str]:
    """The bins, their tokenizer and their fingerprint."""
    bins = {split: [open_bin(path) for path in paths] for split, paths in find_bins(folder).items()}
    for split, found in bins.items():
        if not found:
            raise UserError(f"{folder} has no {split}.bin or *_{split}_*.bin.\nCopy the bins of both splits there.")
    tokenizer, digest = own_tokenizer(folder, bins["train"][0].dtype, name, given), hashlib.sha256()
    for bin in [*bins["train"], *bins["val"]]:
        digest.update(f"{bin.tokens},".encode())
        spots = max(2, SPOTS // len(bins["train"]))
        for start in range(0, bin.tokens, max(SPOT, bin.tokens // spots)):
            tokens = bin.read(start, SPOT)
            digest.update(tokens.tobytes())
            if tokens.max() >= tokenizer.vocab_size:
                cure = "Name the tokenizer that wrote it with --tokenizer, or restore its meta.pkl."
                raise UserError(f"{bin.path} holds the id {tokens.max()}, which {tokenizer.name} lacks.\n{cure}")
    return Part(bins["train"], bins["val"]), tokenizer, digest.hexdigest()[:16]
