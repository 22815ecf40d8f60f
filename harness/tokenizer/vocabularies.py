"""From a tokenizer's name to the tokenizer: trained on a sample, built from tiktoken's ranks, or read from files."""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import chain
from multiprocessing import TimeoutError
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, pre_tokenizers, trainers

from harness.errors import UserError, suggest
from harness.files import read_json
from harness.hf import hub
from harness.settings import TOKENIZERS
from harness.tokenizer import BYTE_OF, HUB_FILES, SEAM, Tokenizer, fix_surrogates, load_tokenizer

DEFAULT = "bpe2048"
SPECIAL = ["<pad>", "<unk>", "<bos>", "<eos>"]  # ids 0 to 3 of every tokenizer made here
TRAINED = ("char", "word", "bpe", "unigram", "wordpiece")
SIZES = range(len(SPECIAL) + 256, 2**20 + 1)  # of a subword vocabulary, which holds every byte
MOST_WORDS = 2**15
TIKTOKEN = ("gpt2", "r50k_base", "p50k_base", "p50k_edit", "cl100k_base", "o200k_base")
TIKTOKEN_TIMEOUT = 30  # seconds
GPT2_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# BLOOM's split, which llama.cpp knows. It cuts at white space and sentence punctuation, never at a combining mark.
BLOOM_PATTERN = r" ?[^(\s|.,!?…。，、।۔،)]+"
WORDS = r"[\p{L}\p{M}\p{N}]+|\s+|[^\s\p{L}\p{M}\p{N}]"


def kind_of(name: str | None) -> str:
    """One of TRAINED, or byte, tiktoken, file or hub."""
    name = name or DEFAULT
    if name in ("char", "byte", "word"):
        return name
    if match := re.fullmatch(r"(bpe|unigram|wordpiece)(\d{1,20})", name):
        if int(match[2]) not in SIZES:
            cure = f"It must be from {SIZES[0]} (every byte, and special tokens) to {SIZES[-1]:,}, as in bpe2048."
            raise UserError(f"tokenizer={name} has a size out of range.\n{cure}")
        return match[1]
    if name in TIKTOKEN:
        return "tiktoken"
    if Path(name).expanduser().exists():
        return "file"
    if name.endswith(".json") or name.startswith(("/", ".", "~")):
        raise UserError(f"there is no tokenizer at {name}.\nGive the path of a tokenizer.json, or of its folder.")
    if hub.is_repo_id(name):
        return "hub"
    size = re.sub(r"\D", "", name) or "2048"
    names = ["char", "byte", "word", *TIKTOKEN, *(kind + size for kind in ("bpe", "unigram", "wordpiece"))]
    raise UserError(f"unknown tokenizer {name}.\n" + f"{suggest(name.lower(), names)} Give {TOKENIZERS}.".lstrip())


def make_tokenizer(name: str | None, texts: Iterable[str] = (), as_released: bool = False) -> Tokenizer:
    """The tokenizer of this name. Only the TRAINED kinds read `texts`."""
    name, kind = name or DEFAULT, kind_of(name)
    if kind in ("file", "hub"):
        return load_tokenizer(hub.fetch(name, HUB_FILES) if kind == "hub" else Path(name).expanduser())
    if kind == "tiktoken":
        return from_tiktoken(name)
    texts = map(fix_surrogates, texts)
    if kind == "char":
        backend = listed([*SPECIAL, *sorted(set(chain.from_iterable(texts)))], unk_token="<unk>")
    elif kind == "byte":
        backend = byte_level(listed([*SPECIAL, *sorted(BYTE_OF, key=BYTE_OF.__getitem__)]))
    elif kind == "word":
        backend = tokenizers.Tokenizer(models.WordLevel(unk_token="<unk>"))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split(Regex(WORDS), "isolated"), decoders.Fuse()
        trainer = trainers.WordLevelTrainer(vocab_size=MOST_WORDS, special_tokens=SPECIAL, show_progress=False)
        backend.train_from_iterator(texts, trainer)
    else:
        backend = train_subwords(kind, int(name.removeprefix(kind)), texts, as_released)
    backend.add_special_tokens(SPECIAL)
    return Tokenizer(name, backend.to_str(), pad_id=0, unk_id=1, bos_id=2, eos_id=3, stop_ids=[3])


def listed(tokens: list[str], **options: Any) -> tokenizers.Tokenizer:
    """A token a character: BPE with nothing to merge."""
    backend = tokenizers.Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, [], **options))
    backend.decoder = decoders.Fuse()
    return backend


def byte_level(backend: tokenizers.Tokenizer, *patterns: str) -> tokenizers.Tokenizer:
    """Make a model work on the UTF-8 bytes of what these patterns cut out. With no normaliser, that loses nothing."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=GPT2_PATTERN in patterns)  # it has that one
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns if pattern != GPT2_PATTERN]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes]) if splits else to_bytes
    backend.decoder = decoders.ByteLevel()
    return backend


def train_subwords(kind: str, size: int, texts: Iterable[str], as_released: bool = False) -> tokenizers.Tokenizer:
    # GPT-2's split, but marks stay with their letters (Thai, Devanagari), and a word's length is bounded:
    # training is quadratic in it, and WordPiece's encoding nearly cubic.
    n = 12 if kind == "wordpiece" else 32
    words = rf" ?(?:\p{{L}}\p{{M}}{{0,4}}){{1,{n}}}| ?\p{{N}}{{1,3}}"
    pattern = rf"{words}|{SEAM}| ?[^\s\p{{L}}\p{{N}}]{{1,{n}}}|\s{{1,{n}}}(?!\S)|\s"
    # BPE takes BLOOM's, cut further in training: by length, and at a tag's >, which no token may span.
    patterns = [BLOOM_PATTERN, r"(?<=\w)>", r"[\s\S]{64}"] if kind == "bpe" and not as_released else [pattern]
    options: dict[str, Any] = {"vocab_size": size, "special_tokens": SPECIAL, "initial_alphabet": list(BYTE_OF)}
    unigram = kind == "unigram"
    backend = byte_level(tokenizers.Tokenizer(models.Unigram() if unigram else models.BPE()), *patterns)
    trainer = partial(trainers.UnigramTrainer, unk_token="<unk>") if unigram else trainers.BpeTrainer
    backend.train_from_iterator(texts, trainer(**options, show_progress=False))
    if unigram:  # the trainer's order, and the scores of bytes that it never saw, change from run to run
        scores = dict(json.loads(backend.to_str())["model"]["vocab"][len(SPECIAL) :])
        floor = min(scores.values()) + 0.03
        ranked = sorted((-round(max(score, floor), 4), token) for token, score in scores.items())
        backend.model = models.Unigram([(token, 0.0) for token in SPECIAL] + [(t, -cost) for cost, t in ranked], 1)
    if kind == "wordpiece":  # the library learns these by BPE's merges too; what differs is the longest-first match
        options = {"unk_token": "<unk>", "continuing_subword_prefix": "", "max_input_chars_per_word": 1 + 20 * n}
        backend.model = models.WordPiece(backend.get_vocab(), **options)
    return byte_level(backend, patterns[0])


def from_characters(characters: list[str]) -> Tokenizer:
    """nanoGPT's character tokenizer: these ids, and no special tokens."""
    return Tokenizer("char", listed(characters).to_str())


def from_tiktoken(name: str) -> Tokenizer:
    import tiktoken

    if name in ("gpt2", "r50k_base"):  # the hub has the same vocabulary, and is blocked less often than tiktoken's host
        with suppress(UserError):
            model = read_json(hub.fetch("gpt2", HUB_FILES) / "tokenizer.json")["model"]
            merges = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"]]
            return from_merges(name, model["vocab"], merges, ["<|endoftext|>"], GPT2_PATTERN)
    with ThreadPool(1) as pool, suppress(OSError, ValueError, TimeoutError):  # tiktoken sets no timeout of its own
        return from_encoding(name, pool.apply_async(tiktoken.get_encoding, [name]).get(TIKTOKEN_TIMEOUT))
    cure = "Check the network and HF_HUB_OFFLINE, point TIKTOKEN_CACHE_DIR at a copy, or use a tokenizer.json."
    raise UserError(f"tiktoken cannot download {name}.\n{cure}")


def from_encoding(name: str, encoding: Any) -> Tokenizer:
    """A tiktoken encoding as merges: each token joins the two parts that the tokens before it leave of it."""
    ranks, letters = encoding._mergeable_ranks, {byte: letter for letter, byte in BYTE_OF.items()}

    def spell(token: bytes) -> str:
        return token.decode("latin-1").translate(letters)

    merges = []
    for token in sorted(ranks, key=ranks.get):
        parts = [bytes([byte]) for byte in token]
        while len(parts) > 2:
            rank, i = min((ranks.get(parts[i] + parts[i + 1], math.inf), i) for i in range(len(parts) - 1))
            if rank == math.inf:
                break
            parts[i : i + 2] = [parts[i] + parts[i + 1]]
        if len(parts) == 2:
            merges.append((spell(parts[0]), spell(parts[1])))
    vocabulary = {spell(token): rank for token, rank in ranks.items()} | encoding._special_tokens
    pattern = GPT2_PATTERN if name.startswith(("gpt2", "r50k", "p50k")) else encoding._pat_str
    return from_merges(name, vocabulary, merges, list(encoding._special_tokens), pattern)


def from_merges(name: str, vocab: dict[str, int], merges: list[Any], special: list[str], pattern: str) -> Tokenizer:
    # To the tokenizers library, {1,3}+ repeats the group and $ ends any line.
    split = pattern.replace("{1,3}+", "{1,3}").replace("++$", r"++\z")
    backend = byte_level(tokenizers.Tokenizer(models.BPE(vocab, merges)), split)
    backend.add_special_tokens(special)
    end = vocab["<|endoftext|>"]
    return Tokenizer(name, backend.to_str(), bos_id=end, eos_id=end, stop_ids=[end], tiktoken_pattern=pattern)
