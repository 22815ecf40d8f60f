"""Named tensors on disk, as safetensors files that any number of processes write and any other number read.

FSDP2 splits a tensor by rows. Each process writes the rows it holds, and a file's header says where they belong.
"""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from harness.errors import UserError

FILE_BYTES = 2**30  # a file passes through host memory whole, so this bounds what saving from a GPU needs
READ_VALUES = 2**24  # and this, what loading needs beyond the tensors themselves


def local_rows(tensor: Tensor) -> tuple[Tensor, int]:
    """The rows of a tensor that this process holds, and the number of the first."""
    if not hasattr(tensor, "to_local"):  # not a DTensor, whose import alone takes a second
        return tensor, 0
    mesh = tensor.device_mesh  # type: ignore[attr-defined]
    return tensor.to_local(), min(len(tensor), mesh.get_local_rank() * math.ceil(len(tensor) / mesh.size()))


def full_tensor(tensor: Tensor) -> Tensor:
    """A tensor with all its rows. For a sharded one, every process must ask."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def with_rows(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Views that can be stored: a scalar as one row, a tied tensor once, and an empty one not at all."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in tensors:
        first_names.setdefault(id(tensor), (name, tensor))
    return {name: t.detach() if t.ndim else t.detach()[None] for name, t in first_names.values() if t.numel()}


def model_tensors(model: nn.Module, frozen: bool = True) -> dict[str, Tensor]:
    """Its buffers and parameters: with `frozen`, even those that do not learn."""
    tensors = model.state_dict(keep_vars=True).items()
    return with_rows((name, t) for name, t in tensors if frozen or t.requires_grad or not isinstance(t, nn.Parameter))


def optimizer_tensors(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Any optimizer's state, under its parameters' names. A plain number becomes a tensor."""
    return with_rows(
        (f"{name}.{key}", value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64))
        for name, p in model.state_dict(keep_vars=True).items()  # which also has FSDP2 put back its shards
        for key, value in optimizer.state.get(p, {}).items()
        if value is not None
    )


def in_files(sizes: Mapping[str, int], file_bytes: int) -> list[list[str]]:
    """The names in order, in groups of about `file_bytes`."""
    numbers = dict(zip(sizes, (end // file_bytes for end in accumulate(sizes.values())), strict=True))
    return [[name for name in sizes if numbers[name] == number] for number in sorted(set(numbers.values()))]


def own_share(tensors: Mapping[str, Tensor], rank: int) -> dict[str, Tensor]:
    """Those that this process saves: the sharded ones and, on rank 0, all the others."""
    return {name: tensor for name, tensor in tensors.items() if rank == 0 or hasattr(tensor, "to_local")}


def save_tensors(tensors: Mapping[str, Tensor], folder: Path, stem: str, rank: int = 0) -> list[Path]:
    mine = {name: local_rows(tensor) for name, tensor in own_share(tensors, rank).items()}
    groups = in_files({name: rows.nbytes for name, (rows, _) in mine.items() if len(rows)}, FILE_BYTES)
    paths = [folder / f"{stem}-{rank:03d}-{number:03d}.safetensors" for number in range(len(groups))]
    for path, names in zip(paths, groups, strict=True):
        first_rows = json.dumps({name: mine[name][1] for name in names})
        write_safetensors({name: mine[name][0] for name in names}, path, {"first_rows": first_rows})
    return paths


def write_safetensors(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """`save_file`, with a full disk raised as the OSError that it is, and the permissions of an ordinary file."""
    try:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, path, metadata)
    except SafetensorError as error:
        if code := re.search(r"os error (\d+)|Os \{ code: (\d+)", str(error)):
            raise OSError(number := int(code[1] or code[2]), os.strerror(number), str(path)) from None
        raise
    path.chmod(path.parent.stat().st_mode & 0o666)


@dataclass
class StoredTensor:
    """A tensor that lies in pieces of rows, in one file or several. Slicing reads just the rows asked for."""

    pieces: list[tuple[Path, str, int]]  # the file, the name there, and how many rows; in order
    row_shape: tuple[int, ...]
    transposed: bool = False  # the files hold its columns as their rows
    added: tuple[tuple[Tensor, Tensor], ...] = ()  # pairs of thin matrices, whose products are added to it

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(count for _, _, count in self.pieces), *self.row_shape)[:: -1 if self.transposed else 1]

    def __getitem__(self, rows: slice) -> Tensor:
        if self.added:
            return replace(self, added=())[rows] + sum(b[rows] @ a for b, a in self.added)
        if self.transposed:
            return StoredTensor(self.pieces, self.row_shape)[:].T[rows]
        start, stop, _ = rows.indices(self.shape[0])
        parts = []
        for path, name, count in self.pieces:
            if start < count and stop > 0:
                with safe_open(path, "pt") as file:  # opened for each read, so that mapped pages do not pile up
                    parts.append(file.get_slice(name)[max(start, 0) : min(stop, count)])
            start, stop = start - count, stop - count
        return torch.cat(parts)


Rows = Tensor | StoredTensor  # either gives a slice of its rows when asked


def index_tensors(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    """What these files hold, from their headers alone. Scalars are passed over."""
    found = []
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                first_rows = json.loads((file.metadata() or {}).get("first_rows", "{}"))
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    if shape := file.get_slice(name).get_shape():
                        found.append((name, first_rows.get(name, 0), path, shape))
        except (SafetensorError, OSError) as error:
            raise UserError(f"cannot read {path}: {error}.\nRestore the file, or download it again.") from None
    tensors: dict[str, StoredTensor] = {}
    for name, _, path, shape in sorted(found):
        tensors.setdefault(name, StoredTensor([], tuple(shape[1:]))).pieces.append((path, name, shape[0]))
    return tensors


def stored_tensors(folder: Path, stem: str) -> Iterator[tuple[str, Rows]]:
    yield from index_tensors(folder.glob(f"{stem}-*.safetensors")).items()


@torch.no_grad()
def load_tensors(
    targets: Mapping[str, Tensor], sources: Iterable[tuple[str, Rows]], partial: bool = False
) -> list[str]:
    """Fill targets, sharded or not, in place. Shapes must match. With `partial`, some may be left: it names those."""
    missing, cure = dict(targets), "The folder is incomplete, or was written for another model or another model.py."
    for name, source in sources:
        target = missing.pop(name, None)
        if target is None or tuple(source.shape) != target.shape:
            expected = "no such tensor" if target is None else tuple(target.shape)
            raise UserError(f"the saved {name} has shape {tuple(source.shape)}; the model has {expected}.\n{cure}")
        rows, first = local_rows(target)
        step = max(1, READ_VALUES // math.prod(target.shape[1:]))
        for start in range(0, len(rows), step):
            stop = min(start + step, len(rows))
            rows[start:stop] = source[first + start : first + stop]
    if missing and not partial:
        raise UserError(f"the saved tensors lack {', '.join(list(missing)[:3])}.\n{cure}")
    return list(missing)
