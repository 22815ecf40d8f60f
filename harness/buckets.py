"""Hands an optimizer its weights a few at a time, as plain tensors, however they are sharded or offloaded."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from harness.checkpoints.tensors import is_sharded, local_part

Group = dict[str, Any]  # one of a torch optimizer's param_groups
MatrixFunction = Callable[[Tensor], Tensor]  # (N, rows, columns) in and out

BUCKET_VALUES = 2**24  # the most that one process works on at once, unless a single weight is larger


@dataclass
class Bucket:
    """Some weights of one shape. Under FSDP2, each tensor holds only this process's rows."""

    shape: torch.Size  # of a whole weight
    sharded: bool
    weights: list[Tensor]
    grads: list[Tensor]
    state: dict[str, list[Tensor]]  # the optimizer's, on the weights' device

    def on_whole_matrices(self, function: MatrixFunction, matrices: Tensor) -> Tensor:
        """Returns `function(matrices)`, as if their rows were all here. The processes share out the matrices."""
        if matrices.ndim == 4:  # each weight is a stack of matrices
            return self.on_stacks(function, matrices)
        if process_count() == 1:
            return function(matrices)
        if self.sharded:
            return on_sharded(function, matrices, whole_rows=self.shape[0])
        return on_replicated(function, matrices)

    def on_stacks(self, function: MatrixFunction, stacks: Tensor) -> Tensor:
        """The same for (N, stacked, rows, columns). FSDP2 cuts a stack between matrices, and may leave none here."""
        matrices = stacks.flatten(0, 1)
        if not self.sharded:
            matrices = self.on_whole_matrices(function, matrices)
        elif len(matrices):
            matrices = function(matrices)
        return matrices.reshape(stacks.shape)


def process_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def buckets(group: Group, state: Mapping[Tensor, dict[str, Tensor]], offload: bool) -> Iterator[Bucket]:
    """Yields a group's weights that have gradients. Offloaded state is on the device only for its bucket."""
    sharers = process_count() if "momentum" in group else 1  # the processes share out Muon's work, but not AdamW's
    for params in of_one_shape(group["params"], sharers):
        first = params[0]
        homes = {}  # the optimizer's own tensors, which are in host memory if offloaded
        on_device = {}
        for key in state[first]:
            homes[key] = [local_part(state[p][key]) for p in params]
            on_device[key] = [home.to(first.device, copy=offload) for home in homes[key]]
        weights = [local_part(p) for p in params]
        grads = [local_part(p.grad) for p in params if p.grad is not None]

        yield Bucket(first.shape, is_sharded(first), weights, grads, on_device)

        if offload:
            move_home(on_device, homes)


def move_home(on_device: dict[str, list[Tensor]], homes: dict[str, list[Tensor]]) -> None:
    """Copies state back to host memory, and frees it on the device before the next bucket's arrives."""
    for key in homes:
        for home, tensor in zip(homes[key], on_device.pop(key), strict=True):
            home.copy_(tensor)


def of_one_shape(params: list[Tensor], sharers: int) -> Iterator[list[Tensor]]:
    """Yields the weights that have gradients, in lists of one shape that give each sharer about BUCKET_VALUES."""
    by_shape = defaultdict(list)
    for p in params:
        if p.grad is not None:
            by_shape[p.shape].append(p)
    for shape, same in by_shape.items():
        size = sharers * max(1, BUCKET_VALUES // shape.numel())
        for start in range(0, len(same), size):
            yield same[start : start + size]


def on_replicated(function: MatrixFunction, matrices: Tensor) -> Tensor:
    """Under DDP every process has every matrix. Each computes its share, and then all gather the results."""
    processes = process_count()
    count = len(matrices)
    padded = F.pad(matrices, (0, 0, 0, 0, 0, -count % processes))  # matrices of zeros even out the shares
    shares = padded.unflatten(0, (processes, -1))
    mine = function(shares[dist.get_rank()]).contiguous()
    gathered = mine.new_empty(padded.shape)
    dist.all_gather_into_tensor(gathered, mine)
    return gathered[:count]


def on_sharded(function: MatrixFunction, matrices: Tensor, whole_rows: int) -> Tensor:
    """Under FSDP2 every process has some rows of every matrix. Each matrix is computed whole, by one owner."""
    processes = process_count()
    count, my_rows, _ = matrices.shape
    rows = math.ceil(whole_rows / processes)  # the last processes may hold fewer, and pad with zeros
    padded = F.pad(matrices, (0, 0, 0, rows - my_rows, 0, -count % processes))

    by_owner = padded.unflatten(0, (processes, -1))  # (owner, n, rows, columns)
    by_holder = exchange(by_owner)  # (holder, n, rows, columns): every row of my own n matrices
    whole = by_holder.transpose(0, 1).flatten(1, 2)  # (n, all rows, columns)
    done = function(whole)
    by_holder = done.unflatten(1, (processes, rows)).transpose(0, 1)
    by_owner = exchange(by_holder.contiguous())
    return by_owner.flatten(0, 1)[:count, :my_rows]


def exchange(parts: Tensor) -> Tensor:
    """Sends `parts[i]` to process i, and returns what each process sent here."""
    received = torch.empty_like(parts)
    dist.all_to_all_single(received, parts)
    return received
