"""Estimates a corpus's size and vocabulary before it is prepared, reading no more than a sample of it."""

import math
import re
from dataclasses import dataclass, replace

import numpy as np

from data import START
from harness.errors import UserError
from harness.files import read_json_or_empty
from harness.settings import Config, DataSettings
from harness.tokenizer import Tokenizer
from harness.tokenizer.vocabularies import DEFAULT, TRAINED, kind_of, make_tokenizer
from prepare.bins.encode import Encoder, batch_chars
from prepare.bins.lengths import MEASURED
from prepare.bins.pieces import batches
from prepare.bins.preview import Plan, at_most, make_plans
from prepare.bins.sampling import train_tokenizer
from prepare.dataset import data_folder, visible_folders
from prepare.recipe import has_source, source_is_gone, source_names
from prepare.sources import COLUMNAR, COMPRESSED, File, is_remote
from prepare.sources.choose import split_files
from prepare.sources.download import Downloader

# Rough figures.
COMPRESSION = 3
CHARS_PER_SUBWORD = 3.5
UNKNOWN_SIZE = 10**9  # bytes, of a large file whose server does not say

KNOWN_SIZES = {"byte": 260, "gpt2": 50_257, "cl100k_base": 100_277, "o200k_base": 200_019}  # of tokenizers
USUAL_SIZE = KNOWN_SIZES["gpt2"]


@dataclass
class PackedSample:
    rows: int  # for training
    chats_in_a_row: float
    is_all: bool  # whether it is the whole of a single source


def has_remote_source(cfg: DataSettings) -> bool:
    return any(is_remote(name) for name in source_names(cfg) + cfg.val_source)


def is_at_hand(cfg: DataSettings) -> bool:
    """Returns whether the whole source can be read without the network."""
    return not has_remote_source(cfg) and has_source(cfg) and not source_is_gone(cfg)


def file_size(file: File, downloader: Downloader) -> int:
    """Returns the stored bytes. A URL is visited for them, and a small file is then kept for later."""
    if file.size is not None:
        return file.size
    stream, size = downloader.open(file)
    stream.close()
    return UNKNOWN_SIZE if size is None else size


def guess_chars(cfg: DataSettings) -> int:
    files, _val, _left_out = split_files(source_names(cfg), cfg)
    downloader = Downloader(cfg.downloads, cfg.outage_timeout)
    chars = 0
    for file in files:
        size = file_size(file, downloader)
        is_compressed = file.suffix in COLUMNAR or COMPRESSED.search(file.name)
        chars += COMPRESSION * size if is_compressed else size
    return at_most(chars, cfg.max_chars)


def guess_rows(cfg: DataSettings) -> int:
    """Returns the training rows, going by the size of the files."""
    chars = guess_chars(cfg)
    tokens = chars if cfg.tokenizer in ("byte", "char") else int(chars / CHARS_PER_SUBWORD)
    tokens = at_most(tokens, cfg.max_tokens)
    return max(1, int(tokens * (1 - cfg.val_fraction) / cfg.block_size))


def guess_tokens(cfg: DataSettings) -> float:
    """Returns the training tokens of any corpus. A remote one counts as endless in a dry run or a stream."""
    if not has_source(cfg):
        folder = data_folder(cfg) / str(cfg.dataset)
        return sum(path.stat().st_size for path in folder.rglob("*.bin")) / 2  # bytes a token, usually
    if has_remote_source(cfg) and (cfg.dry_run or cfg.stream):
        return cfg.max_tokens or math.inf
    try:
        return guess_rows(cfg) * cfg.block_size
    except UserError:  # the source is gone or out of reach, but it may have been prepared
        for folder in visible_folders(cfg):
            meta = read_json_or_empty(folder / "meta.json")
            if "parts" in meta and meta.get("source") == cfg.source:
                return sum(part["train"]["chars"] for part in meta["parts"]) / CHARS_PER_SUBWORD
        if cfg.dry_run:
            return math.inf
        raise


def sample_plans(cfg: DataSettings) -> list[Plan]:
    """Returns the plans for the start of the corpus."""
    return make_plans(replace(cfg, max_chars=at_most(MEASURED, cfg.max_chars), stream=False))


def sample_tokenizer(cfg: DataSettings, plans: list[Plan]) -> Tokenizer:
    name = cfg.tokenizer or DEFAULT
    return train_tokenizer(cfg, plans) if kind_of(name) in TRAINED else make_tokenizer(name)


def pack_sample(cfg: DataSettings, plans: list[Plan], tokenizer: Tokenizer) -> PackedSample:
    """Packs the chats that these plans read, as preparing would."""
    row = cfg.block_size + 1
    rows = 0
    chats = 0
    for plan in plans:
        encoder = Encoder(cfg, tokenizer, row, room=plan.token_limits(cfg.val_fraction)["train"])
        for batch in batches(plan.side("train"), batch_chars(row)):
            block = encoder.encode(batch)
            rows += len(block) // row
            chats += int(np.count_nonzero(block.mask & START))
    is_all = len(plans) == 1 and guess_chars(cfg) <= MEASURED
    return PackedSample(rows, chats / max(1, rows), is_all)


def guess_vocabulary(cfg: Config) -> int | None:
    """Returns a tokenizer's size from its name where that tells, and otherwise from --vocab_size."""
    name = cfg.tokenizer or DEFAULT
    trained = re.fullmatch(r"(?:bpe|unigram|wordpiece)(\d+)", name)
    if trained:
        return int(trained[1])
    if name in KNOWN_SIZES:
        return KNOWN_SIZES[name]
    if cfg.vocab_size:
        return cfg.vocab_size
    return 128 if name == "char" else None


def with_guessed_vocabulary(cfg: Config) -> Config:
    """Returns settings whose model can be measured, although its tokenizer has yet to be made."""
    vocab_size = cfg.model.vocab_size or guess_vocabulary(cfg) or USUAL_SIZE
    return replace(cfg, model=replace(cfg.model, vocab_size=vocab_size))
