"""Times training steps on random tokens, and holds the plain step that train.py's is compared with."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tools.bench.workers.measurements import TimedSteps, memory_gb
from tools.bench.workers.turns import Turns


@dataclass
class PlainStep:
    """A training step as any tutorial has it, on random tokens."""

    microbatches: int
    rows: int  # in each
    block_size: int
    vocab_size: int
    grad_clip: float  # 0: no clipping
    device: torch.device
    dtype: torch.dtype

    def take(self, model: nn.Module, mean_loss: Callable[[Tensor], Tensor], optimizer: torch.optim.Optimizer) -> None:
        """Makes one update. `mean_loss` gives the model's loss on (rows, block_size) tokens."""
        for _ in range(self.microbatches):
            ids = torch.randint(self.vocab_size, (self.rows, self.block_size), device=self.device)
            with autocast(self.device, self.dtype):
                loss = mean_loss(ids) / self.microbatches
            loss.backward()
        if self.grad_clip:
            nn.utils.clip_grad_norm_(model.parameters(), self.grad_clip)
        optimizer.step()
        optimizer.zero_grad()
        if not loss.isfinite():  # arithmetic on NaN runs at another speed
            raise FloatingPointError("the loss is not finite")


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """As in harness/devices.py, which a peer must not import."""
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype)


def time_steps(turns: Turns, model: nn.Module, step: Callable[[], None], count: int) -> TimedSteps:
    """Times `count` steps, after one that pays for compiling and for fresh memory."""
    device = next(model.parameters()).device

    def step_and_wait() -> None:
        step()
        if device.type != "cpu":  # or the GPU would make the optimizer's update while the clock stands still
            torch.accelerator.synchronize()

    step_and_wait()
    seconds = turns.time(step_and_wait, count)
    params = sum(p.numel() for p in model.parameters())
    return TimedSteps(seconds, memory_gb(device), params)
