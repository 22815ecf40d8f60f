"""Operations whose plain form is slow on some device. tests/test_kernels.py holds each to that plain form.

Uncompiled on a CPU, every small operation is a pass over memory and keeps a tensor for the backward pass. The gradients
written out here make fewer passes, and keep less. The compiler does better from the plain form, and is given that.
"""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

# MKL shares a single row's product among the cores on Intel's processors alone, and there it is the faster.
INTEL = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
FEW_ROWS = range(2 if INTEL else 1, 9)
SLAB = 64  # rows of a weight that stay in the cache while each of a few inputs meets them
HAS_FLASH = torch.backends.cuda.is_flash_attention_available()
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def by_hand(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Decoding multiplies by a few rows, and waits for memory. `bmm` reads each weight once, and with every core."""
    if by_hand(x) and not torch.is_grad_enabled() and x.shape[:-1].numel() in FEW_ROWS and weight.numel() >= 2**17:
        rows, even = x.reshape(-1, x.size(-1)), len(weight) // SLAB * SLAB
        slabs = weight[:even].view(-1, SLAB, x.size(-1))
        y = torch.bmm(rows.expand(len(slabs), -1, -1), slabs.mT).transpose(0, 1).reshape(*x.shape[:-1], even)
        if even < len(weight):
            y = torch.cat([y, F.linear(x, weight[even:])], dim=-1)
        return y if bias is None else y.add_(bias)
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if by_hand(x):
        return RMSNorm.apply(x, eps) if weight is None else RMSNorm.apply(x, eps) * weight
    return F.rms_norm(x, x.shape[-1:], weight, eps)


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.size(-1)).add_(eps).rsqrt_()
        ctx.save_for_backward(y := x * scale, scale)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        y, scale = ctx.saved_tensors
        along = (result := grad * y).sum(dim=-1, keepdim=True)
        return torch.addcmul(grad, y, along, value=-1 / y.size(-1), out=result).mul_(scale), None


def swiglu(x: Tensor) -> Tensor:
    """x holds the gates, then the values."""
    if by_hand(x):
        return SwiGLU.apply(x)
    gate, value = x.chunk(2, dim=-1)
    return F.silu(gate) * value


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        gate, value = x.chunk(2, dim=-1)
        return F.silu(gate).mul_(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        result = torch.empty_like(x)
        (gate, value), (to_gate, to_value) = x.chunk(2, dim=-1), result.chunk(2, dim=-1)
        torch.ops.aten.silu_backward(torch.mul(grad, value, out=to_gate), gate, grad_input=to_gate)
        torch.ops.aten.silu(gate, out=to_value).mul_(grad)
        return result


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Turn each pair of channels (i, i + D/2) of x, (B, T, H, D), by its position's angle: see `model.rotation`."""
    if by_hand(x) and x.requires_grad:
        return Rotate.apply(x, rope)
    return torch.addcmul(x * rope[0], x.roll(x.size(-1) // 2, dims=-1), rope[1]).type_as(x)


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rope: Tensor) -> Tensor:
        ctx.save_for_backward(rope)
        return x.roll(x.size(-1) // 2, dims=-1).mul_(rope[1]).addcmul_(x, rope[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (rope,) = ctx.saved_tensors  # turn it back
        return grad.roll(grad.size(-1) // 2, dims=-1).mul_(-rope[1]).addcmul_(grad, rope[0]), None


def logit_rows(device_type: str, vocab_size: int) -> int:
    """How many rows of logits to hold at once: just enough to keep the device busy."""
    return max(256, (2**27 if device_type == "cuda" else 2**20) // vocab_size)


def cross_entropy_(logits: Tensor, targets: Tensor, softcap: float, learn: bool) -> Tensor:
    """The summed loss of (N, V) logits and (N, 1) targets. With `learn`, the logits become their own gradient."""
    if by_hand(logits) and len(logits) > (rows := max(torch.get_num_threads(), 2**18 // logits.size(1))):
        pieces = zip(logits.split(rows), targets.split(rows), strict=True)  # each stays in the cache for every pass
        return torch.stack([cross_entropy_(*piece, softcap, learn) for piece in pieces]).sum()
    counted, targets = targets >= 0, targets.clamp(min=0)
    unit = logits.div_(softcap).tanh_() if softcap else logits
    top = unit.amax(dim=1, keepdim=True)
    shifted = torch.add(-softcap * top, unit, alpha=softcap) if softcap else logits.sub_(top)
    picked = shifted.gather(1, targets)
    total = shifted.exp_().sum(dim=1, keepdim=True)
    if learn:  # softmax - one-hot
        if torch.compiler.is_compiling():  # a scatter would split the fused kernel in three
            shifted.sub_(total * (torch.arange(logits.size(1), device=logits.device) == targets))
        else:
            shifted.scatter_add_(1, targets, -total)
        shifted.mul_(counted / total)
        if softcap:
            torch.ops.aten.tanh_backward(shifted, unit, grad_input=logits)
    return ((total.log() - picked) * counted).sum()


def takes_flash(q: Tensor, mask: Tensor | None) -> bool:
    """A card that has bf16 is new enough, but not every build of torch has the kernel."""
    return q.is_cpu or (q.is_cuda and HAS_FLASH and q.dtype == torch.bfloat16 and mask is None and q.size(-1) <= 256)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool) -> Tensor:
    """(B, H, T, D) in and out, where k and v may have fewer heads."""
    groups = q.size(1) // k.size(1)
    if groups > 1 and q.size(2) > 1 and not takes_flash(q, mask):  # the only other that groups heads is quadratic
        k, v = k.repeat_interleave(groups, dim=1), v.repeat_interleave(groups, dim=1)
    if q.is_mps:  # some releases misread permuted tensors there (pytorch issue 181133)
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    # cuDNN plans anew for every shape, and decoding brings a new one with every token.
    with sdpa_kernel(WITHOUT_CUDNN) if q.is_cuda and not torch.is_grad_enabled() else nullcontext():
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, enable_gqa=k.size(1) < q.size(1))
