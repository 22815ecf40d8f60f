"""Makes a tokenizer from its name: trains it on a sample, builds it from tiktoken's ranks, or reads it from files.

To add a kind, write a function in training.py that returns its `tokenizers.Tokenizer`. Give it a name in `kind_of`,
call it from `make_tokenizer`, and list it in TRAINED if it learns from the corpus. Saving, decoding, chats and export
then work as they do for the others.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing import TimeoutError
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TYPE_CHECKING

import tokenizers
from tokenizers import models

from harness.errors import UserError, suggest
from harness.files import read_json
from harness.hf import hub
from harness.settings import TOKENIZERS
from harness.tokenizer.core import Tokenizer
from harness.tokenizer.loading import HUB_FILES, load_tokenizer
from harness.tokenizer.ranks import merges_from_ranks, to_byte_level
from harness.tokenizer.spec import GPT2_PATTERN, merges_of
from harness.tokenizer.text import fix_surrogates
from harness.tokenizer.training import (
    SPECIAL_TOKENS,
    byte_backend,
    character_backend,
    make_byte_level,
    train_bpe,
    train_characters,
    train_unigram,
    train_wordpiece,
    train_words,
)

if TYPE_CHECKING:
    import tiktoken

DEFAULT = "bpe2048"
SUBWORD_TRAINERS = {"bpe": train_bpe, "unigram": train_unigram, "wordpiece": train_wordpiece}
TRAINED = ("char", "word", *SUBWORD_TRAINERS)
MIN_SUBWORDS = len(SPECIAL_TOKENS) + 256  # a subword vocabulary holds every byte
MAX_SUBWORDS = 2**20
TIKTOKEN = ("gpt2", "r50k_base", "p50k_base", "p50k_edit", "cl100k_base", "o200k_base")
TIKTOKEN_TIMEOUT = 30  # seconds


def kind_of(name: str | None) -> str:
    """Returns the kind of tokenizer that a name asks for: one of TRAINED, or byte, tiktoken, file or hub."""
    name = name or DEFAULT
    if name in ("char", "byte", "word"):
        return name
    subwords = re.fullmatch(r"(?P<kind>bpe|unigram|wordpiece)(?P<size>\d{1,20})", name)
    if subwords:
        if not MIN_SUBWORDS <= int(subwords["size"]) <= MAX_SUBWORDS:
            cure = (
                f"It must be from {MIN_SUBWORDS} (every byte, and special tokens) to {MAX_SUBWORDS:,}, as in bpe2048."
            )
            raise UserError(f"tokenizer={name} has a size out of range.\n{cure}")
        return subwords["kind"]
    if name in TIKTOKEN:
        return "tiktoken"
    if Path(name).expanduser().exists():
        return "file"
    if name.endswith(".json") or name.startswith(("/", ".", "~")):
        raise UserError(f"there is no tokenizer at {name}.\nGive the path of a tokenizer.json, or of its folder.")
    if hub.is_repo_id(name):
        return "hub"
    size = re.sub(r"\D", "", name) or "2048"
    known_names = ["char", "byte", "word", *TIKTOKEN, f"bpe{size}", f"unigram{size}", f"wordpiece{size}"]
    cure = f"{suggest(name.lower(), known_names)} Give {TOKENIZERS}.".lstrip()
    raise UserError(f"unknown tokenizer {name}.\n{cure}")


def make_tokenizer(name: str | None, texts: Iterable[str] = ()) -> Tokenizer:
    """Returns the tokenizer of this name. Only the TRAINED kinds read `texts`."""
    name = name or DEFAULT
    kind = kind_of(name)
    if kind == "file":
        return load_tokenizer(Path(name).expanduser())
    if kind == "hub":
        return load_tokenizer(hub.fetch(name, HUB_FILES))
    if kind == "tiktoken":
        return from_tiktoken(name)

    texts = map(fix_surrogates, texts)
    if kind == "byte":
        backend = byte_backend()
    elif kind == "char":
        backend = train_characters(texts)
    elif kind == "word":
        backend = train_words(texts)
    else:
        size = int(name.removeprefix(kind))
        backend = SUBWORD_TRAINERS[kind](size, texts)
    backend.add_special_tokens(SPECIAL_TOKENS)
    return Tokenizer(name, backend.to_str(), pad_id=0, unk_id=1, bos_id=2, eos_id=3, stop_ids=[3])


def from_characters(characters: list[str]) -> Tokenizer:
    """Returns nanoGPT's character tokenizer, which has these characters in this order, and no special tokens."""
    return Tokenizer("char", character_backend(characters).to_str())


def from_tiktoken(name: str) -> Tokenizer:
    """Downloads one of tiktoken's vocabularies."""
    import tiktoken

    if name in ("gpt2", "r50k_base"):  # the hub has the same vocabulary, and is blocked less often than tiktoken's host
        with suppress(UserError):
            folder = hub.fetch("gpt2", HUB_FILES)
            model = read_json(folder / "tokenizer.json")["model"]
            return from_merges(name, model["vocab"], merges_of(model), ["<|endoftext|>"], GPT2_PATTERN)
    with ThreadPool(1) as pool, suppress(OSError, ValueError, TimeoutError):  # tiktoken sets no timeout of its own
        download = pool.apply_async(tiktoken.get_encoding, [name])
        return from_encoding(name, download.get(TIKTOKEN_TIMEOUT))
    cure = "Check the network and HF_HUB_OFFLINE, point TIKTOKEN_CACHE_DIR at a copy, or use a tokenizer.json."
    raise UserError(f"tiktoken cannot download {name}.\n{cure}")


def from_encoding(name: str, encoding: "tiktoken.Encoding") -> Tokenizer:
    """Returns a tiktoken encoding as a BPE tokenizer with the same ids."""
    ranks = encoding._mergeable_ranks
    special_tokens = encoding._special_tokens
    vocabulary = {to_byte_level(token): rank for token, rank in ranks.items()}
    vocabulary.update(special_tokens)
    pattern = GPT2_PATTERN if name.startswith(("gpt2", "r50k", "p50k")) else encoding._pat_str
    return from_merges(name, vocabulary, merges_from_ranks(ranks), list(special_tokens), pattern)


def from_merges(
    name: str, vocabulary: dict[str, int], merges: list[tuple[str, str]], special_tokens: list[str], pattern: str
) -> Tokenizer:
    """Returns a byte-level BPE that tiktoken will run. `pattern` splits text, in tiktoken's dialect of regex."""
    # To the tokenizers library, {1,3}+ repeats the group and $ ends any line.
    translated = pattern.replace("{1,3}+", "{1,3}").replace("++$", r"++\z")
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
    make_byte_level(backend, [translated])
    backend.add_special_tokens(special_tokens)
    end = vocabulary["<|endoftext|>"]
    return Tokenizer(name, backend.to_str(), bos_id=end, eos_id=end, stop_ids=[end], tiktoken_pattern=pattern)
