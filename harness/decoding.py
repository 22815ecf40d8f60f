"""Faster matrix products for decoding on a CPU.

Decoding multiplies each weight by only a few rows, so it waits for memory. `F.linear` then reads the weight once for
each row, or with a single core. Cut into slabs for `bmm`, the weight is read once, by all the cores.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Only on Intel's processors does MKL use all the cores for a single row, so there one row needs no slabs.
ON_INTEL = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
FEW_ROWS = range(2 if ON_INTEL else 1, 9)
SLAB = 64  # rows of a weight; few enough to stay in the cache while every input row is multiplied by them
SMALLEST = 2**17  # values in the smallest weight that is worth cutting into slabs


def linear_in_slabs(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns F.linear(x, weight, bias)."""
    width = x.size(-1)
    rows = x.reshape(-1, width)
    if len(rows) not in FEW_ROWS or torch.is_grad_enabled() or x.dtype != weight.dtype:
        return F.linear(x, weight, bias)

    even = len(weight) // SLAB * SLAB
    slabs = weight[:even].view(-1, SLAB, width)
    products = torch.bmm(rows.expand(len(slabs), -1, -1), slabs.mT)  # (slabs, rows, SLAB)
    y = products.transpose(0, 1).reshape(*x.shape[:-1], even)
    if even < len(weight):
        y = torch.cat([y, F.linear(x, weight[even:])], dim=-1)
    return y if bias is None else y.add_(bias)


class SlabWeight(nn.Parameter):
    """A parameter for which torch calls `linear_in_slabs` in place of F.linear. In all else it is an ordinary one."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs:
            func = linear_in_slabs
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def speed_up_decoding(model: nn.Module) -> None:
    """Marks the large fp32 matrices of a model on a CPU, which must not be trained afterwards."""
    for p in model.parameters():
        if p.is_cpu and p.dtype == torch.float32 and p.ndim == 2 and p.numel() >= SMALLEST and len(p) >= SLAB:
            p.__class__ = SlabWeight
