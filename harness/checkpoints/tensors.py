"""Stores named tensors in safetensors files, which any number of processes can write and any other number can read.

FSDP2 shards a tensor by rows. Each process writes the rows that it holds, and a file's header says where they belong.
torch's distributed checkpoint is not used, because its default index is a pickle.
"""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from harness.errors import UserError

FILE_BYTES = 2**30  # a file passes through host memory whole, so this bounds what saving from a GPU needs
READ_VALUES = 2**24  # values read at a time, which bounds what loading needs beyond the tensors themselves


def is_sharded(tensor: Tensor) -> bool:
    """Returns whether a tensor is a DTensor. It avoids importing that class, which alone takes a second."""
    return hasattr(tensor, "to_local")


def local_part(tensor: Tensor) -> Tensor:
    """Returns the rows of a tensor that this process holds: all of them, unless it is sharded."""
    if not is_sharded(tensor):
        return tensor
    return tensor.to_local()  # type: ignore[attr-defined]


def local_rows(tensor: Tensor) -> tuple[Tensor, int]:
    """Returns the rows of a tensor that this process holds, and the index of the first."""
    if not is_sharded(tensor):
        return tensor, 0
    mesh = tensor.device_mesh  # type: ignore[attr-defined]
    rows_per_rank = math.ceil(len(tensor) / mesh.size())
    first_row = min(len(tensor), mesh.get_local_rank() * rows_per_rank)  # the last ranks may hold none
    return local_part(tensor), first_row


def full_tensor(tensor: Tensor) -> Tensor:
    """Returns a tensor with all its rows. For a sharded one, every process must make the call."""
    if not is_sharded(tensor):
        return tensor
    return tensor.full_tensor()  # type: ignore[attr-defined]


def storable_views(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns detached views that all have rows: a scalar as one row, a tied tensor once, and no empty tensor."""
    views = {}
    seen = set()
    for name, tensor in tensors.items():
        if id(tensor) in seen or tensor.numel() == 0:
            continue
        seen.add(id(tensor))
        view = tensor.detach()
        if view.ndim == 0:
            view = view.unsqueeze(0)
        views[name] = view
    return views


def model_tensors(model: nn.Module, frozen: bool = True) -> dict[str, Tensor]:
    """Returns a model's buffers and parameters. With `frozen=False`, it leaves out parameters that are not trained."""
    tensors = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        if frozen or not is_frozen:
            tensors[name] = tensor
    return storable_views(tensors)


def optimizer_tensors(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Returns any optimizer's state, under its parameters' names. A plain number becomes a tensor."""
    parameters = model.state_dict(keep_vars=True)  # this call also makes FSDP2 put back its shards
    tensors = {}
    for name, parameter in parameters.items():
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if isinstance(value, Tensor):
                tensors[f"{name}.{key}"] = value
            elif value is not None:
                tensors[f"{name}.{key}"] = torch.tensor(value, dtype=torch.float64)
    return storable_views(tensors)


def in_files(sizes: Mapping[str, int], file_bytes: int) -> list[list[str]]:
    """Returns the names in order, in groups whose sizes add up to about `file_bytes`."""
    groups = defaultdict(list)
    total_bytes = 0
    for name, size in sizes.items():
        total_bytes += size
        groups[total_bytes // file_bytes].append(name)
    return list(groups.values())


def own_share(tensors: Mapping[str, Tensor], rank: int) -> dict[str, Tensor]:
    """Returns the tensors that this process saves: the sharded ones and, on rank 0, all the others."""
    if rank == 0:
        return dict(tensors)
    return {name: tensor for name, tensor in tensors.items() if is_sharded(tensor)}


def save_tensors(tensors: Mapping[str, Tensor], folder: Path, stem: str, rank: int = 0) -> list[Path]:
    """Writes this process's rows of the tensors to files named STEM-RANK-NUMBER.safetensors, and returns the paths."""
    rows_of = {}
    first_row_of = {}
    for name, tensor in own_share(tensors, rank).items():
        rows, first_row = local_rows(tensor)
        if len(rows) > 0:
            rows_of[name] = rows
            first_row_of[name] = first_row

    sizes = {name: rows.nbytes for name, rows in rows_of.items()}
    paths = []
    for number, names in enumerate(in_files(sizes, FILE_BYTES)):
        path = folder / f"{stem}-{rank:03d}-{number:03d}.safetensors"
        contents = {name: rows_of[name] for name in names}
        first_rows = {name: first_row_of[name] for name in names}
        write_safetensors(contents, path, {"first_rows": json.dumps(first_rows)})
        paths.append(path)
    return paths


def write_safetensors(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """Writes one safetensors file, with the permissions of an ordinary file. A full disk raises an OSError."""
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        save_file(on_cpu, path, metadata)
    except SafetensorError as error:
        # safetensors gives the operating system's error number only in its message, in one of two forms.
        match = re.search(r"(?:os error|Os \{ code:) (\d+)", str(error))
        if match is None:
            raise
        number = int(match[1])
        raise OSError(number, os.strerror(number), str(path)) from None
    folder_mode = path.parent.stat().st_mode
    path.chmod(folder_mode & 0o666)  # the folder's permissions, without the right to execute


class Piece(NamedTuple):
    """A piece is a run of a tensor's rows that is stored in one file."""

    path: Path
    name: str  # its name in that file
    n_rows: int


@dataclass
class StoredTensor:
    """A stored tensor lies on disk in pieces, in one file or several. Slicing it reads just the rows asked for."""

    pieces: list[Piece]  # in the order of their rows
    row_shape: tuple[int, ...]
    transposed: bool = False  # the files hold its columns as their rows, so any slice reads all of it
    changes: tuple[Callable[[Tensor], Tensor], ...] = ()  # made to all of it as it is read, such as merging an adapter

    @property
    def shape(self) -> tuple[int, ...]:
        n_rows = sum(piece.n_rows for piece in self.pieces)
        stored_shape = (n_rows, *self.row_shape)
        if self.transposed:
            return stored_shape[::-1]
        return stored_shape

    def __getitem__(self, rows: slice) -> Tensor:
        if not self.transposed and not self.changes:
            start, stop, _ = rows.indices(self.shape[0])
            return self.read(start, stop)
        whole = self.read(0, self.shape[-1]).T if self.transposed else self.read(0, self.shape[0])
        for change in self.changes:
            whole = change(whole)
        return whole[rows].clone()  # a view would keep all of it alive

    def read(self, start: int, stop: int) -> Tensor:
        """Returns the rows from `start` up to `stop`, as the files hold them."""
        parts = []
        offset = 0  # how many rows come before this piece
        for piece in self.pieces:
            if start < offset + piece.n_rows and stop > offset:
                piece_start = max(start - offset, 0)
                piece_stop = min(stop - offset, piece.n_rows)
                with safe_open(piece.path, "pt") as file:  # opened for each read, so that mapped pages do not pile up
                    parts.append(file.get_slice(piece.name)[piece_start:piece_stop])
            offset += piece.n_rows
        return torch.cat(parts)


class Rows(Protocol):
    """A tensor, or something that stands for one until it is sliced by rows, as a StoredTensor does."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> Tensor: ...


def common_dtype(tensors: Iterable[Rows]) -> torch.dtype:
    """Returns the narrowest dtype that holds all of these exactly."""
    return reduce(torch.promote_types, [rows[:1].dtype for rows in tensors])


@dataclass(order=True)
class HeaderEntry:
    """An entry describes one piece of a tensor. Entries sort by the tensor's name, and then by their rows."""

    name: str
    first_row: int
    path: Path
    shape: list[int]


def read_header(path: Path) -> list[HeaderEntry]:
    """Returns an entry for each tensor in a safetensors file, apart from scalars."""
    entries = []
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            first_rows = json.loads(metadata.get("first_rows", "{}"))  # other programs' files have none
            names = file.keys()
            for name in names:
                shape = file.get_slice(name).get_shape()
                if shape:
                    entries.append(HeaderEntry(name, first_rows.get(name, 0), path, shape))
    except (SafetensorError, OSError) as error:
        raise UserError(f"cannot read {path}: {error}.\nRestore the file, or download it again.") from None
    return entries


def index_tensors(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    """Returns the tensors in these files by name, apart from scalars. Only the headers are read."""
    entries = []
    for path in paths:
        entries.extend(read_header(path))

    tensors = {}
    for entry in sorted(entries):
        if entry.name not in tensors:
            tensors[entry.name] = StoredTensor(pieces=[], row_shape=tuple(entry.shape[1:]))
        piece = Piece(entry.path, entry.name, n_rows=entry.shape[0])
        tensors[entry.name].pieces.append(piece)
    return tensors


def stored_tensors(folder: Path, stem: str) -> Iterator[tuple[str, Rows]]:
    """Yields, with its name, each tensor that `save_tensors` wrote to a folder under this stem."""
    paths = folder.glob(f"{stem}-*.safetensors")
    yield from index_tensors(paths).items()


@torch.no_grad()
def load_tensors(targets: Mapping[str, Tensor], sources: Iterable[tuple[str, Rows]]) -> list[str]:
    """Fills each target, sharded or not, in place from the source of the same name. Their shapes must match.

    Returns the names of the targets that have no source. Those are left as they were.
    """
    cure = "The folder is incomplete, or was written for another model or another model.py."
    unfilled = dict(targets)
    for name, source in sources:
        shape = tuple(source.shape)
        if name not in unfilled:
            raise UserError(f"the saved {name} has shape {shape}; the model has no such tensor.\n{cure}")
        target = unfilled.pop(name)
        if shape != target.shape:
            raise UserError(f"the saved {name} has shape {shape}; the model has {tuple(target.shape)}.\n{cure}")
        copy_rows(target, source)
    return list(unfilled)


def copy_rows(target: Tensor, source: Rows) -> None:
    """Copies from `source` the rows of `target` that this process holds, about READ_VALUES values at a time."""
    rows, first_row = local_rows(target)
    values_per_row = math.prod(target.shape[1:])
    rows_per_read = max(1, READ_VALUES // values_per_row)
    for start in range(0, len(rows), rows_per_read):
        stop = min(start + rows_per_read, len(rows))
        rows[start:stop] = source[first_row + start : first_row + stop]
