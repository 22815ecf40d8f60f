"""Makes the blocks' linear layers multiply in eight bits, from outside. The weights and the head stay as they were.

A layer has three products: its output, and the gradients of its input and of its weight. Each operand is scaled so
that its largest value is its format's largest (Micikevicius et al., 2022). No scale outlives its pass, so there is
nothing more to save or to shard.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.lora import AdaptedLinear, linear_layers
from model import Linear, Transformer

PRECISE = torch.float8_e4m3fn  # for inputs and weights
WIDE = torch.float8_e5m2  # for gradients, which need range more than digits
MULTIPLE = 16  # of each size in a product


def to_fp8(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns a matrix in eight bits, and the scale that multiplies it back to its values."""
    limit = torch.finfo(dtype).max
    largest = x.abs().amax(dim=1).amax()  # by rows first, which the compiler can do in the kernel that makes x
    scale = largest.float().clamp(min=1e-12) / limit
    return (x.float() / scale).clamp(-limit, limit).to(dtype), scale


def product(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a @ b in `dtype`. The kernel wants `a` stored by rows, and `b` by columns."""
    return torch._scaled_mm(a.contiguous(), b.T.contiguous().T, a_scale, b_scale, out_dtype=dtype)


class Fp8Product(torch.autograd.Function):
    """x @ weight.T, for x of shape (N, inputs)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        x8, x_scale = to_fp8(x, PRECISE)
        weight8, weight_scale = to_fp8(weight, PRECISE)
        ctx.save_for_backward(x8, x_scale, weight8, weight_scale)
        ctx.weight_dtype = weight.dtype
        return product(x8, x_scale, weight8.T, weight_scale, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        x8, x_scale, weight8, weight_scale = ctx.saved_tensors
        grad8, grad_scale = to_fp8(grad, WIDE)
        grad_x = product(grad8, grad_scale, weight8, weight_scale, grad.dtype)
        if not ctx.needs_input_grad[1]:  # frozen, under LoRA
            return grad_x, None
        return grad_x, product(grad8.T, grad_scale, x8, x_scale, ctx.weight_dtype)


class Fp8Linear(nn.Module):
    """Takes a linear layer's place, with its tensors under their names, and its adapter if it had one."""

    def __init__(self, layer: Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype  # of its output
        self.weight = layer.weight
        self.bias = layer.bias
        self.adapter = layer.adapter if isinstance(layer, AdaptedLinear) else None

    def forward(self, x: Tensor) -> Tensor:
        # Scores and samples take the plain product, so they are those of the model that is saved.
        y = self.in_eight_bits(x) if self.training else F.linear(x, self.weight, self.bias)
        return y if self.adapter is None else y + self.adapter(x)

    def in_eight_bits(self, x: Tensor) -> Tensor:
        rows = x.to(self.dtype).flatten(0, -2)
        count = len(rows)
        if count % MULTIPLE:
            rows = F.pad(rows, (0, 0, 0, -count % MULTIPLE))
        y = Fp8Product.apply(rows, self.weight)[:count].unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias.to(self.dtype)


def convert_blocks(model: Transformer, dtype: torch.dtype) -> None:
    """Replaces each linear layer of the blocks whose shape the kernel takes. A gate's few outputs are left alone."""
    for name, layer in linear_layers(model.blocks).items():
        if layer.in_features % MULTIPLE == 0 and layer.out_features % MULTIPLE == 0:
            model.blocks.set_submodule(name, Fp8Linear(layer, dtype))
