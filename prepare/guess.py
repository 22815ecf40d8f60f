"""Says, for a plan, what a local corpus would give. It reads no more than a sample, and writes nothing."""

from dataclasses import dataclass, replace

import numpy as np

from data import START
from harness.settings import DataSettings
from harness.tokenizer import Tokenizer
from harness.tokenizer.vocabularies import DEFAULT, TRAINED, kind_of, make_tokenizer
from prepare.bins.encode import Encoder, batch_chars
from prepare.bins.lengths import MEASURED
from prepare.bins.pieces import batches
from prepare.bins.preview import Plan, at_most, make_plans
from prepare.bins.sampling import train_tokenizer
from prepare.recipe import has_source, source_is_gone, source_names
from prepare.sources import COLUMNAR, COMPRESSED, is_remote
from prepare.sources.choose import split_files

# Rough figures.
COMPRESSION = 3
CHARS_PER_SUBWORD = 3.5


@dataclass
class PackedSample:
    rows: int  # for training
    chats_in_a_row: float
    is_all: bool  # whether it is the whole of a single source


def is_at_hand(cfg: DataSettings) -> bool:
    if any(is_remote(name) for name in source_names(cfg) + cfg.val_source):
        return False
    return has_source(cfg) and not source_is_gone(cfg)


def guess_chars(cfg: DataSettings) -> int:
    files, _val, _left_out = split_files(source_names(cfg), cfg)
    chars = 0
    for file in files:
        size = file.size or 0
        is_compressed = file.suffix in COLUMNAR or COMPRESSED.search(file.name)
        chars += COMPRESSION * size if is_compressed else size
    return at_most(chars, cfg.max_chars)


def guess_rows(cfg: DataSettings) -> int:
    """Returns the training rows, going by the size of the files."""
    chars = guess_chars(cfg)
    tokens = chars if cfg.tokenizer in ("byte", "char") else int(chars / CHARS_PER_SUBWORD)
    tokens = at_most(tokens, cfg.max_tokens)
    return max(1, int(tokens * (1 - cfg.val_fraction) / cfg.block_size))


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
