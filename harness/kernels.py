"""Faster forms of model.py's operations. tests/test_kernels.py holds each to its plain form.

Uncompiled on a CPU, every small operation is a pass over memory and keeps a tensor for the backward pass. The custom
backwards here make fewer passes, and keep less. The compiler does better from the plain form, and is given that.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.errors import note

Terms = dict[str, Tensor]

# MKL shares a single row's product among the cores on Intel's processors alone, and there it is the faster.
INTEL = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
FEW_ROWS = range(2 if INTEL else 1, 9)
SLAB = 64  # rows of a weight that stay in the cache while each of a few inputs meets them
HAS_FLASH = torch.backends.cuda.is_flash_attention_available()
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def faster(kernel: Callable[..., Tensor]) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Decorates a plain function, so that `kernel` runs in its place unless the two have come to differ."""

    def decorate(plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @wraps(plain)
        def choose(*args: Any, **options: Any) -> Tensor:
            return (plain if torch.compiler.is_compiling() or not agree(plain, kernel) else kernel)(*args, **options)

        return choose

    return decorate


@cache
def agree(plain: Callable[..., Any], kernel: Callable[..., Any]) -> bool:
    """Whether the two give the same values and gradients, on inputs from tiny to huge."""

    def outcome(function: Callable[..., Any]) -> list[Any]:
        x = torch.arange(256.0).double().cos().view(16, 16) * torch.logspace(-3, 4, 16)[:, None]
        angles, targets = x.flip(0)[:, :8], torch.arange(-1, 15)
        rope = torch.stack([angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], dim=1)])
        examples: dict[Any, list[tuple[Any, ...]]] = {
            rms_norm: [(None, 0.1), (x[8], 0.1)],
            rotate: [(rope,)],
            swiglu: [()],
            cross_entropy_terms: [(targets, 0.0), (targets, 5.0)],
        }
        values = [function(x.requires_grad_(), *others) for others in examples[kernel]]
        totals: Any = [sum(value.values()) if isinstance(value, dict) else value.square().sum() for value in values]
        return [values, torch.autograd.grad(totals, x)]

    def compare() -> None:
        with torch.random.fork_rng(devices=[]):
            torch.testing.assert_close(outcome(plain), outcome(kernel), rtol=1e-9, atol=1e-9)

    with ThreadPoolExecutor(1) as thread:  # a new thread has none of the caller's autocast, no_grad or checkpointing
        edited = plain.__code__.co_argcount != kernel.__code__.co_argcount or thread.submit(compare).exception()
    if edited:
        note(f"{plain.__name__} in model.py has been edited, so it runs as written, without its kernel")
    return not edited


def eager_cpu(x: Tensor) -> bool:
    return x.is_cpu and x.dtype.itemsize >= 4 and not torch.compiler.is_compiling()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Decoding multiplies by a few rows, and waits for memory. `bmm` reads each weight once, and with every core."""
    if eager_cpu(x) and not torch.is_grad_enabled() and x.shape[:-1].numel() in FEW_ROWS and weight.numel() >= 2**17:
        rows, even = x.reshape(-1, x.size(-1)), len(weight) // SLAB * SLAB
        slabs = weight[:even].view(-1, SLAB, x.size(-1))
        y = torch.bmm(rows.expand(len(slabs), -1, -1), slabs.mT).transpose(0, 1).reshape(*x.shape[:-1], even)
        if even < len(weight):
            y = torch.cat([y, F.linear(x, weight[even:])], dim=-1)
        return y if bias is None else y.add_(bias)
    return F.linear(x, weight, bias)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if eager_cpu(x):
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
    if eager_cpu(x):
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
    if eager_cpu(x) and x.requires_grad:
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
    if eager_cpu(logits) and len(logits) > (rows := max(torch.get_num_threads(), 2**18 // logits.size(1))):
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


def cross_entropy_terms(logits: Tensor, targets: Tensor, softcap: float) -> Terms:
    """`cross_entropy_` in the form of model.py's `loss_terms`, for `agree` to compare with that."""
    grad = logits.detach().clone()
    return {"loss": KnownGradients.apply(cross_entropy_(grad, targets[:, None], softcap, True), [grad], logits)}


def to_gradient_(plain: Callable[..., Terms] | None, logits: Tensor, targets: Tensor, cap: float, learn: bool) -> Terms:
    """A chunk's terms: `plain`'s, or without it the kernel's. With `learn`, the logits become the total's gradient."""

    def total(wide: Tensor) -> Any:
        assert plain
        terms = plain(wide, targets, cap)
        return sum(terms.values()), terms

    wide = logits.float()
    if plain:
        wide, terms = torch.func.grad(total, has_aux=True)(wide) if learn else total(wide)
    else:
        terms = {"loss": cross_entropy_(wide, targets[:, None], cap, learn)}
    if learn and wide is not logits:
        logits.copy_(wide)
    return terms


class KnownGradients(torch.autograd.Function):
    """Joins a scalar to the tensors that it came from, given its gradients by them."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(grad * factor for grad in ctx.saved_tensors)


class FusedLoss:
    """The head and the loss together, a chunk of rows at a time.

    The loss is a scalar, so its gradients are known up to a factor as soon as a chunk's logits are. They are
    taken there and then: the (N, V) logits are never all held, and never computed twice.
    """

    def __init__(self, loss_terms: Callable[..., Terms] | None, rows: int = 0) -> None:
        self.loss_terms, self.rows, self.to_gradient_ = loss_terms, rows, to_gradient_

    def compile(self) -> None:
        """One chunk's work alone: given the whole loop, the compiler would hold several chunks at once."""
        self.to_gradient_ = torch.compile(to_gradient_, dynamic=False)

    def __call__(self, x: Tensor, head: Tensor, targets: Tensor, softcap: float) -> tuple[Tensor, Terms]:
        """The total, and its terms without gradients. x is (N, C), head (V, C) and targets (N,)."""
        kind, plain, learn = x.device.type, self.loss_terms, torch.is_grad_enabled()
        if plain and not torch.compiler.is_compiling() and agree(plain, cross_entropy_terms):
            plain = None
        x = x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x
        inputs = [x, head][: 1 + head.requires_grad] if learn else []
        grads = [torch.empty_like(tensor, dtype=torch.float32) for tensor in inputs]
        rows = self.rows or logit_rows(kind, len(head))
        terms: Terms = {}
        with torch.no_grad():
            w = head.type_as(x)
            buffer = x.new_empty(min(rows, len(x)), len(w))  # reused: fresh pages cost as much as the arithmetic
            for start in range(0, len(x), rows):
                chunk = x[start : start + rows]
                logits = torch.mm(chunk, w.T, out=buffer[: len(chunk)])
                new = self.to_gradient_(plain, logits, targets[start : start + rows], softcap, learn)
                terms = {name: terms[name] + term for name, term in new.items()} if start else new
                if learn:
                    grads[0][start : start + rows] = logits @ w
                if len(grads) > 1:
                    add_product_(grads[1], logits.T, chunk, beta=1 if start else 0)
        return KnownGradients.apply(sum(terms.values()), grads, *inputs), terms


def add_product_(total: Tensor, a: Tensor, b: Tensor, beta: int) -> None:
    """total = beta total + a @ b, summed in fp32: over a chunk's rows, fp16 can overflow."""
    if a.is_cuda and a.dtype != total.dtype:
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=beta, out=total)
    else:
        total.addmm_(a.float(), b.float(), beta=beta)


def takes_flash(q: Tensor, mask: Tensor | None) -> bool:
    """A GPU that has bf16 is new enough, but not every build of torch has the kernel."""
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
