"""Weighted sums of saved models. Nothing is read until it is sliced, so a sum takes next to no memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.checkpoints.tensors import READ_VALUES, Rows, common_dtype

BY_TOKEN = ("embed", "head")  # the tensors that have a row for each token


@dataclass
class Term:
    """One model in a sum."""

    factor: float
    weights: dict[str, Rows]
    n_tokens: int  # in its tokenizer. Any further rows of its embedding are padding


@dataclass
class WeightedSum:
    """A weighted sum of tensors in its first `summed_rows` rows. Any further rows are the first tensor's."""

    factors: list[float]
    tensors: list[Rows]
    summed_rows: int
    dtype: torch.dtype  # of the result. The sum itself is taken in fp32

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensors[0].shape)

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(self.shape[0])
        result = torch.empty(stop - start, *self.shape[1:], dtype=self.dtype)
        rows_per_read = max(1, READ_VALUES // math.prod(self.shape[1:]))
        for first in range(start, stop, rows_per_read):
            last = min(first + rows_per_read, stop)
            result[first - start : last - start] = self.read(first, last)
        return result

    def read(self, start: int, stop: int) -> Tensor:
        values = self.tensors[0][start:stop].to(torch.float32, copy=True)
        summed = values[: max(0, self.summed_rows - start)]
        if len(summed):
            summed *= self.factors[0]
            for factor, tensor in zip(self.factors[1:], self.tensors[1:], strict=True):
                summed.add_(tensor[start : start + len(summed)], alpha=factor)
        return values


def weighted_sum(terms: Sequence[Term], dtype: torch.dtype | None = None) -> dict[str, Rows]:
    """Returns the sum's tensors by name, in `dtype` or else in the widest of the terms' dtypes.

    The first model must have the most tokens. What only it has stays as it is: new tokens' rows, and whole tensors.
    """
    first = terms[0]
    factors = [term.factor for term in terms]
    common_tokens = min(term.n_tokens for term in terms)
    weights = dict(first.weights)
    for name in first.weights:
        tensors = [term.weights[name] for term in terms if name in term.weights]
        if len(tensors) < len(terms):
            continue
        widest = common_dtype(tensors)
        if not widest.is_floating_point:  # a counter, say
            continue
        summed_rows = min(tensor.shape[0] for tensor in tensors)
        if name in BY_TOKEN and first.n_tokens > common_tokens:
            summed_rows = common_tokens
        weights[name] = WeightedSum(factors, tensors, summed_rows, dtype or widest)
    return weights
