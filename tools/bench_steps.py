"""The bare training step by which nanomill and transformers are both timed. It imports neither."""

import sys
from collections.abc import Callable

import psutil
import torch
from torch import Tensor, nn

from tools.bench_turns import Result, Turns


def time_steps(
    turns: Turns,
    model: nn.Module,
    mean_loss: Callable[[Tensor], Tensor],
    optimizer: torch.optim.Optimizer,
    shape: list[int],
    vocab_size: int,
    dtype: str,
    steps: int,
) -> Result:
    """Steps on random tokens of `shape`: micro-batches, rows, and the context's length."""
    device, half = next(model.parameters()).device, dtype != "float32"

    def step() -> None:
        for ids in torch.randint(vocab_size, shape, device=device):
            with torch.autocast(device.type, getattr(torch, dtype) if half else None, enabled=half):
                loss = mean_loss(ids)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if device.type != "cpu":
            torch.accelerator.synchronize()
        if not loss.isfinite():  # arithmetic on NaN runs at another speed
            raise FloatingPointError("the loss is not finite")

    seconds = turns.time(step, steps)
    return {
        "seconds": seconds,
        "memory_gb": peak_bytes(device) / 1e9,
        "params": sum(map(torch.numel, model.parameters())),
    }


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # getrusage would count the peak of the process that started this one
        with open("/proc/self/status") as status:  # noqa: PTH123
            return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
