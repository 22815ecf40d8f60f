"""model.py's `head_loss`, computed a chunk of rows at a time, so that the (N, V) logits are never all in memory.

The loss is a scalar, so its gradients are known, up to a factor, as soon as a chunk's logits are. They are taken there
and then, which also means that no logits are computed twice. The backward pass only multiplies them by that factor.
It does so in place, so a loss can be backpropagated only once.

A GPU multiplies several times slower by a vocabulary of an odd size, such as GPT-2's 50,257. So there the head's copy
is padded with rows of zeros, whose logits are cut off again before `loss_terms` sees them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

Terms = dict[str, Tensor]
LossTerms = Callable[[Tensor, Tensor, float], Terms]  # model.py's `loss_terms`

GPU_LOGITS = 2**27  # enough to keep a GPU busy in scoring. For training, harness/fitting.py chooses the rows
CPU_LOGITS = 2**20  # few enough to stay in a CPU's cache through all the passes of the loss
FEWEST_ROWS = 256  # with fewer, the products would be slow
VOCABULARY_MULTIPLE = {"cuda": 64}
THREADS = torch.get_num_threads()


def chunk_rows(device_type: str, vocab_size: int) -> int:
    """Returns how many rows of logits to hold at once, unless told otherwise."""
    if device_type != "cuda":
        return max(FEWEST_ROWS, CPU_LOGITS // vocab_size)
    return FEWEST_ROWS * max(1, GPU_LOGITS // vocab_size // FEWEST_ROWS)  # a GPU works in whole tiles


def padded_copy(head: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the head in `dtype`, with as many rows of zeros after it as make its device's products fast."""
    vocab_size, width = head.shape
    padding = -vocab_size % VOCABULARY_MULTIPLE.get(head.device.type, 1)
    if not padding:
        return head.to(dtype)
    padded = head.new_empty(vocab_size + padding, width, dtype=dtype)
    padded[:vocab_size] = head
    padded[vocab_size:] = 0
    return padded


def terms_and_gradient(
    loss_terms: LossTerms, logits: Tensor, targets: Tensor, softcap: float, vocab_size: int
) -> tuple[Terms, Tensor]:
    """Returns the terms for these padded logits, and the gradient of the terms' total."""
    terms, backward = torch.func.vjp(lambda x: loss_terms(x[:, :vocab_size].float(), targets, softcap), logits)[:2]
    [gradient] = backward({name: torch.ones_like(term) for name, term in terms.items()})
    return terms, gradient


def add_terms(totals: Terms, terms: Terms) -> None:
    for name, term in terms.items():
        totals[name] = totals[name] + term if name in totals else term


def in_pieces(logits: Tensor, targets: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Splits a chunk into pieces that fit a CPU's cache, with a row at least for each thread. A GPU's stays whole."""
    rows = max(THREADS, CPU_LOGITS // logits.size(1)) if logits.is_cpu else len(logits)
    return list(zip(logits.split(rows), targets.split(rows), strict=True))


@dataclass
class Gradients:
    """The gradients of the terms' total, in fp32."""

    x: Tensor
    head: Tensor | None  # None if it is frozen


class FusedLoss:
    """Takes the place of a Transformer's `head_loss`, with the same arguments and the same results."""

    def __init__(self, loss_terms: LossTerms, compile: bool = False, rows: int = 0) -> None:
        self.loss_terms = loss_terms
        self.rows = rows  # of a chunk in training (0: by the device)
        self.terms_and_gradient = terms_and_gradient
        if compile:  # one chunk's work alone: given the whole loop, the compiler would hold several chunks at once
            self.terms_and_gradient = torch.compile(terms_and_gradient, dynamic=False)

    def __call__(self, x: Tensor, head: Tensor, targets: Tensor, softcap: float) -> Terms:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        if not torch.is_grad_enabled():
            return self.score(x, head, targets, softcap)
        terms, gradients = self.learn(x, head, targets, softcap)
        attached = KnownGradients.apply(x, head, gradients, *terms.values())
        return dict(zip(terms, attached, strict=True))

    def score(self, x: Tensor, head: Tensor, targets: Tensor, softcap: float) -> Terms:
        """Returns the terms alone."""
        vocab_size = len(head)
        head = padded_copy(head, x.dtype)
        rows = chunk_rows(x.device.type, vocab_size)
        buffer = x.new_empty(min(rows, len(x)), len(head))  # reused: fresh pages cost as much as the arithmetic
        totals: Terms = {}
        for chunk, chunk_targets in zip(x.split(rows), targets.split(rows), strict=True):
            logits = torch.mm(chunk, head.T, out=buffer[: len(chunk)])
            for piece, piece_targets in in_pieces(logits, chunk_targets):
                add_terms(totals, self.loss_terms(piece[:, :vocab_size].float(), piece_targets, softcap))
        return totals

    @torch.no_grad()
    def learn(self, x: Tensor, head: Tensor, targets: Tensor, softcap: float) -> tuple[Terms, Gradients]:
        """Returns the terms, and the gradients of their total."""
        vocab_size = len(head)
        is_frozen = not head.requires_grad
        head = padded_copy(head, x.dtype)
        grad_x = torch.empty_like(x, dtype=torch.float32)
        grad_head = None if is_frozen else torch.empty_like(head, dtype=torch.float32)
        rows = self.rows or chunk_rows(x.device.type, vocab_size)
        buffer = x.new_empty(min(rows, len(x)), len(head))
        loss_of = partial(self.terms_and_gradient, self.loss_terms, softcap=softcap, vocab_size=vocab_size)

        totals: Terms = {}
        for start in range(0, len(x), rows):
            chunk = x[start : start + rows]
            logits = torch.mm(chunk, head.T, out=buffer[: len(chunk)])
            pieces = in_pieces(logits, targets[start : start + rows])
            for piece, piece_targets in pieces:
                terms, grad_logits = loss_of(piece, piece_targets)
                add_terms(totals, terms)
                if len(pieces) > 1:  # the buffer then collects their gradients
                    piece.copy_(grad_logits)
                    grad_logits = logits
            grad_x[start : start + rows] = grad_logits @ head
            if grad_head is not None:
                add_product_(grad_head, grad_logits.T, chunk, beta=1 if start else 0)
            del grad_logits  # before the next chunk's is made
        return totals, Gradients(grad_x, None if grad_head is None else grad_head[:vocab_size])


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
