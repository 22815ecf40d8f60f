"""The one dial of a run from scratch: what suits a model of each width. prepare/budgeting.py picks the width."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Scale:
    n_embd: int
    n_layer: int
    block_size: int
    vocab_size: int
    tokenizer: str | None  # None where bins bring their own
    tokens_per_step: int
    tokens: int  # the least that a run must read for this scale to pay


def scale_of(width: int) -> Scale:
    """Draws power laws through two tuned points. docs/training.md shows some of what they give.

    One point is the default run: width 128, 1M tokens, 16 rows of 128 a step, and a vocabulary of 2,048. The other is
    nanochat's model of depth 12: width 768, 1.3B tokens, 256 rows of 2,048 a step, and a vocabulary of 32,768.

    From there on only the rows grow, as the tokens to the power 0.39. Bergsma et al. (2025) found 0.38 for the batch.
    """
    growth = 2 ** int(1.55 * math.log2(width / 128))  # 1 at width 128, and 16 at 768
    block_size = 128 * min(growth, 16)
    vocab_size = 2048 * min(growth, 16)
    return Scale(
        n_embd=width,
        n_layer=max(4, width // 64),  # nanochat's proportion
        block_size=block_size,
        vocab_size=vocab_size,
        tokenizer=f"bpe{vocab_size}",
        tokens_per_step=16 * growth * block_size,
        tokens=round(1e6 * (width / 128) ** 4),
    )


SCALES = [scale_of(width) for width in (128, 192, 256, 384, 512, 640, 768, 1024, 1280, 1536, 2048)]
SMALLEST = SCALES[0]  # that of a run with no flags


@dataclass(frozen=True)
class Sizing:
    """What a new run's budget has decided."""

    scale: Scale = SMALLEST
    tokens: int = 0  # about how many the run will read; 0 if it has no budget
