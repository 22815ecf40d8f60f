"""Times greedy generation, in the same way for both sides."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from tools.bench.workers.measurements import TimedSamples
from tools.bench.workers.turns import Turns


@dataclass
class GenerationWork:
    model_name: str
    tokenizer_size: int  # a model may have more rows than this, as padding
    prompt: list[int]
    batch_size: int  # samples that are drawn together
    new_tokens: int
    repeats: int
    device: torch.device
    dtype: torch.dtype

    @property
    def is_exact(self) -> bool:
        """Whether both sides must draw the same tokens. In half precision, rounding soon parts them."""
        return self.dtype == torch.float32


def time_samples(turns: Turns, model: nn.Module, draw: Callable[[], list[list[int]]], count: int) -> TimedSamples:
    """Times `count` batches of samples, after one that pays for fresh memory."""
    samples = draw()
    seconds = turns.time(draw, count)
    params = sum(p.numel() for p in model.parameters())
    return TimedSamples(seconds, samples, params)
