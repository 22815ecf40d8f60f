"""model.py's `head_loss`, computed a chunk of rows at a time, so that the (N, V) logits are never all in memory.

The loss is a scalar, so its gradients are known, up to a factor, as soon as a chunk's logits are. They are taken there
and then, which also means that no logits are computed twice. The backward pass only multiplies them by that factor.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Terms = dict[str, Tensor]
LossTerms = Callable[[Tensor, Tensor, float], Terms]  # model.py's `loss_terms`

GPU_LOGITS = 2**27  # enough to keep a GPU busy
CPU_LOGITS = 2**20  # few enough to stay in a CPU's cache through all the passes of the loss
THREADS = torch.get_num_threads()


def chunk_rows(device_type: str, vocab_size: int) -> int:
    """Returns how many rows of logits to hold at once."""
    logits = GPU_LOGITS if device_type == "cuda" else CPU_LOGITS
    return max(256, logits // vocab_size)  # with fewer rows, the products would be slow


def terms_and_gradient_(loss_terms: LossTerms, logits: Tensor, targets: Tensor, softcap: float, learn: bool) -> Terms:
    """Returns the terms for these logits. With `learn`, it overwrites them with the gradient of the terms' total."""
    if not learn:
        return loss_terms(logits.float(), targets, softcap)
    terms, backward = torch.func.vjp(lambda wide: loss_terms(wide, targets, softcap), logits.float())[:2]
    [gradient] = backward({name: torch.ones_like(term) for name, term in terms.items()})
    logits.copy_(gradient)
    return terms


@dataclass
class Gradients:
    """Those of the terms' total, in fp32. Each is None if it is not needed."""

    x: Tensor | None = None
    head: Tensor | None = None


class FusedLoss:
    """Takes the place of a Transformer's `head_loss`, with the same arguments and the same results."""

    def __init__(self, loss_terms: LossTerms, compile: bool = False, rows: int = 0) -> None:
        self.loss_terms = loss_terms
        self.rows = rows  # in a chunk (0: by the device)
        self.terms_and_gradient_ = terms_and_gradient_
        if compile:  # one chunk's work alone: given the whole loop, the compiler would hold several chunks at once
            self.terms_and_gradient_ = torch.compile(terms_and_gradient_, dynamic=False)

    def __call__(self, x: Tensor, head: Tensor, targets: Tensor, softcap: float) -> Terms:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        if not torch.is_grad_enabled():
            return self.over_chunks(x, head, targets, softcap, Gradients())

        gradients = Gradients(x=torch.empty_like(x, dtype=torch.float32))
        if head.requires_grad:
            gradients.head = torch.empty_like(head, dtype=torch.float32)
        terms = self.over_chunks(x, head, targets, softcap, gradients)
        attached = KnownGradients.apply(x, head, gradients, *terms.values())
        return dict(zip(terms, attached, strict=True))

    @torch.no_grad()
    def over_chunks(self, x: Tensor, head: Tensor, targets: Tensor, softcap: float, gradients: Gradients) -> Terms:
        """Returns the terms, and fills in the gradients."""
        head = head.type_as(x)
        vocab_size = len(head)
        rows = self.rows or chunk_rows(x.device.type, vocab_size)
        # A CPU takes the loss of even fewer rows at a time, though of one at least for each thread.
        piece_rows = max(THREADS, CPU_LOGITS // vocab_size) if x.is_cpu else rows
        buffer = x.new_empty(min(rows, len(x)), vocab_size)  # reused: fresh pages cost as much as the arithmetic
        learn = gradients.x is not None

        totals: Terms = {}
        for start in range(0, len(x), rows):
            chunk = x[start : start + rows]
            chunk_targets = targets[start : start + rows]
            logits = torch.mm(chunk, head.T, out=buffer[: len(chunk)])
            for piece, piece_targets in zip(logits.split(piece_rows), chunk_targets.split(piece_rows), strict=True):
                terms = self.terms_and_gradient_(self.loss_terms, piece, piece_targets, softcap, learn)
                for name, term in terms.items():
                    totals[name] = totals[name] + term if name in totals else term

            grad_logits = logits  # when learning, they have been overwritten
            if gradients.x is not None:
                gradients.x[start : start + rows] = grad_logits @ head
            if gradients.head is not None:
                add_product_(gradients.head, grad_logits.T, chunk, beta=1 if start else 0)
        return totals


def add_product_(total: Tensor, a: Tensor, b: Tensor, beta: int) -> None:
    """Sets total = beta total + a @ b. It sums in fp32, since fp16 can overflow over a chunk's rows."""
    if a.is_cuda and a.dtype != total.dtype:
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=beta, out=total)
    else:
        total.addmm_(a.float(), b.float(), beta=beta)


class KnownGradients(torch.autograd.Function):
    """Joins the terms to the tensors that they came from, given the gradients of their total."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, head: Tensor, gradients: Gradients, *terms: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(gradients.x, gradients.head)
        return tuple(term.clone() for term in terms)

    @staticmethod
    def backward(ctx: Any, *factors: Tensor) -> tuple[Tensor | None, ...]:
        for other in factors[1:]:
            same = other.isclose(factors[0], atol=0, equal_nan=True)
            torch._assert_async(same, "give the loss's terms their weights in loss_terms, and not afterwards")
        grad_x, grad_head = ctx.saved_tensors
        grad_x.mul_(factors[0])
        if grad_head is not None:
            grad_head.mul_(factors[0])
        none_for_the_rest = [None] * (1 + len(factors))
        return grad_x, grad_head, *none_for_the_rest
