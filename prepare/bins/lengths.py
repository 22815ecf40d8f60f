"""Measures a corpus's chats, which choose block_size where that is not given."""

import math

import numpy as np

from harness.settings import DataSettings
from harness.tokenizer import Tokenizer
from prepare.bins.encode import Encoder, batch_chars
from prepare.bins.pieces import batches
from prepare.bins.preview import Plan, with_val_plans
from prepare.bins.sampling import sample

MEASURED = 2**23  # characters of each source. Of a larger one, they are a sample
FEWEST_ROWS = 16  # in a pass, or a few passes would be too few steps
AMPLE_ROWS = 64  # rows grow past the longest chat only while a pass keeps this many
MULTIPLE = 64  # GPUs multiply round numbers faster


def wanted_block_size(cfg: DataSettings, plans: list[Plan], tokenizer: Tokenizer) -> int:
    """Returns the block_size that holds the longest chat, with two exceptions.

    It is lowered so that a few very long chats do not turn a small corpus into a handful of rows; they continue in
    further rows. And for a large corpus it is at least cfg.block_size, the default for text, since short chats pack
    into that with little padding.
    """
    encoder = Encoder(cfg, tokenizer, row=0)
    lengths = []  # of the chats, in tokens
    total = 0  # with any plain text
    for plan in with_val_plans(plans):
        for batch in batches(sample(plan.pieces(), MEASURED), batch_chars(row=0)):
            for item in encoder.tokenize(batch):
                total += len(item.ids)
                if item.piece.messages:
                    lengths.append(len(item.ids))
    if not lengths:
        return cfg.block_size

    most_chats = int(np.quantile(lengths, 0.9, method="higher"))
    size = min(max(lengths), max(most_chats, total // FEWEST_ROWS))
    size = max(size, min(cfg.block_size, total // AMPLE_ROWS), 1)
    return MULTIPLE * math.ceil(size / MULTIPLE)
