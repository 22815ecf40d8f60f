"""What a worker sends back. Both sides of a case send the same kind."""

from dataclasses import dataclass

import torch


@dataclass
class TimedSteps:
    seconds: list[float]  # of each step
    memory_gb: float
    params: int


@dataclass
class TimedSamples:
    seconds: list[float]  # of each batch of samples
    samples: list[list[int]]  # the tokens that follow the prompt
    params: int


@dataclass
class TimedRun:
    """A whole training run. The last two figures are None for a peer of whom no case asks them."""

    train_s: float
    val_loss: float
    tokens: int  # trained on
    memory_gb: float | None = None
    loop_s: float | None = None  # from the end of the first step to the end of the last, less evaluations


def memory_gb(device: torch.device) -> float:
    """Returns the most memory that this process has held. A peer calls it only once its timed work is done."""
    from harness.hardware import peak_memory_gb  # this import sets nanomill's defaults

    return peak_memory_gb(device)
