"""Faster forms of some of model.py's operations. tests/test_kernels.py holds each to its plain form."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

Terms = dict[str, Tensor]
LossTerms = Callable[[Tensor, Tensor, float], Terms]  # of logits, targets and a softcap

# MKL shares a single row's product among the cores on Intel's processors alone, and there it is the faster.
INTEL = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
FEW_ROWS = range(2 if INTEL else 1, 9)
SLAB = 64  # rows of a weight that stay in the cache while each of a few inputs meets them
CACHED = 2**20  # logits that stay in a CPU's cache through all the passes of the loss
THREADS = torch.get_num_threads()  # each needs a row of them
HAS_FLASH = torch.backends.cuda.is_flash_attention_available()
GROUPED: Any = {"enable_gqa": True} if "enable_gqa" in (varlen_attn.__kwdefaults__ or {}) else {}  # after 2.11
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Cast(torch.autograd.Function):
    """A weight's copy in half precision, made earlier, in the weight's place. Its gradient is added to `total`."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, cast: Tensor, total: Tensor) -> Tensor:
        ctx.total = total
        return cast.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        ctx.total.add_(grad)
        return None, None, None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Decoding multiplies by a few rows, and waits for memory. `bmm` reads each weight once, and with every core."""
    decoding = x.is_cpu and x.dtype == torch.float32 and not torch.is_grad_enabled()
    if decoding and x.shape[:-1].numel() in FEW_ROWS and weight.numel() >= 2**17:
        rows, even = x.reshape(-1, x.size(-1)), len(weight) // SLAB * SLAB
        slabs = weight[:even].view(-1, SLAB, x.size(-1))
        y = torch.bmm(rows.expand(len(slabs), -1, -1), slabs.mT).transpose(0, 1).reshape(*x.shape[:-1], even)
        if even < len(weight):
            y = torch.cat([y, F.linear(x, weight[even:])], dim=-1)
        return y if bias is None else y.add_(bias)
    return F.linear(x, weight, bias)


def logit_rows(device_type: str, vocab_size: int) -> int:
    """How many rows of logits to hold at once: just enough to keep the device busy."""
    return max(256, (2**27 if device_type == "cuda" else CACHED) // vocab_size)


def to_gradient_(loss_terms: LossTerms, logits: Tensor, targets: Tensor, softcap: float, learn: bool) -> Terms:
    """The terms of these logits, which with `learn` become the gradient of the terms' total."""
    if not learn:
        return loss_terms(logits.float(), targets, softcap)
    terms, backward = torch.func.vjp(lambda wide: loss_terms(wide, targets, softcap), logits.float())[:2]
    logits.copy_(backward({name: torch.ones_like(term) for name, term in terms.items()})[0])
    return terms


class KnownGradients(torch.autograd.Function):
    """Joins a scalar to the tensors that it came from, given its gradients by them."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(grad.mul_(factor) for grad in ctx.saved_tensors)


class FusedLoss:
    """The head and the loss together, a chunk of rows at a time.

    The loss is a scalar, so its gradients are known up to a factor as soon as a chunk's logits are. They are
    taken there and then: the (N, V) logits are never all held, and never computed twice.
    """

    def __init__(self, loss_terms: LossTerms, rows: int = 0) -> None:
        self.loss_terms, self.rows, self.to_gradient_ = loss_terms, rows, to_gradient_

    def compile(self) -> None:
        """One chunk's work alone: given the whole loop, the compiler would hold several chunks at once."""
        self.to_gradient_ = torch.compile(to_gradient_, dynamic=False)

    def __call__(self, x: Tensor, head: Tensor, targets: Tensor, softcap: float) -> tuple[Tensor, Terms]:
        """The total, and its terms without gradients. x is (N, C), head (V, C) and targets (N,)."""
        kind, learn = x.device.type, torch.is_grad_enabled()
        x = x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x
        inputs = [x, head][: 1 + head.requires_grad] if learn else []
        grads = [torch.empty_like(tensor, dtype=torch.float32) for tensor in inputs]
        rows = self.rows or logit_rows(kind, len(head))
        at_once = max(THREADS, CACHED // len(head)) if x.is_cpu else rows
        terms: Terms = {}
        with torch.no_grad():
            w = head.type_as(x)
            buffer = x.new_empty(min(rows, len(x)), len(w))  # reused: fresh pages cost as much as the arithmetic
            for start in range(0, len(x), rows):
                chunk, wanted = x[start : start + rows], targets[start : start + rows]
                logits = torch.mm(chunk, w.T, out=buffer[: len(chunk)])
                for some, their_targets in zip(logits.split(at_once), wanted.split(at_once), strict=True):
                    new = self.to_gradient_(self.loss_terms, some, their_targets, softcap, learn)
                    terms = {name: terms[name] + term for name, term in new.items()} if terms else new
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


def takes_flash(q: Tensor) -> bool:
    """A GPU that has bf16 is new enough, but not every build of torch has the kernel."""
    return q.is_cuda and HAS_FLASH and q.dtype == torch.bfloat16 and q.size(-1) in range(8, 257, 8)


def flash_attention(q: Tensor, k: Tensor, v: Tensor, window: int, bounds: Tensor | None) -> Tensor:
    """(B, T, H, D) in and out. Causal, within `window` (0: none), and within the `bounds` of documents or else rows."""
    B, T = q.shape[:2]
    bounds = torch.arange(0, B * T + 1, T, dtype=torch.int32, device=q.device) if bounds is None else bounds
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    y: Any = varlen_attn(q, k, v, bounds, bounds, T, T, window_size=(window - 1, 0), **GROUPED)
    return y.unflatten(0, (B, T))


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool) -> Tensor:
    """(B, H, T, D) in and out, where k and v may have fewer heads."""
    groups, flash = q.size(1) // k.size(1), q.is_cpu or (takes_flash(q) and mask is None)
    if groups > 1 and q.size(2) > 1 and not flash:  # the only other kernel that groups heads is quadratic
        k, v = k.repeat_interleave(groups, dim=1), v.repeat_interleave(groups, dim=1)
    if q.is_mps:  # some releases misread odd strides there (pytorch issue 181133), which `contiguous` may keep
        q, k, v = (x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    # cuDNN plans anew for every shape, as decoding brings with every token. With a mask, it is said to give NaN.
    with sdpa_kernel(WITHOUT_CUDNN) if q.is_cuda and not (flash and torch.is_grad_enabled()) else nullcontext():
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, enable_gqa=k.size(1) < q.size(1))
