"""The processes that torchrun started: how they share sums, errors and signals, and a model by DDP or FSDP2."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from harness import devices
from harness.errors import RunError, Stopped, UserError
from harness.settings import Config

T = TypeVar("T")


@dataclass
class World:
    """One process is a world too, so the loop has one path."""

    device: torch.device
    rank: int = 0
    size: int = 1
    hosts: Any = None  # a gloo group: talk over it never makes a GPU wait, and it outwaits a day of preparing data
    dtype: torch.dtype = torch.float32  # of matrix products
    savers: Any = None  # another group like `hosts`, for the thread that saves in the background

    def __post_init__(self) -> None:
        self.stop = Stop(self)

    def autocast(self) -> torch.autocast:
        return devices.autocast(self.device, self.dtype)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Add up a tensor over the processes, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.hosts if tensor.is_cpu else None)
        return tensor

    def sum_each(self, scalars: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        values = [torch.as_tensor(value, device=self.device).detach().float().reshape(()) for value in scalars.values()]
        return dict(zip(scalars, self.sum(torch.stack(values)), strict=True))

    def from_main(self, tensor: torch.Tensor) -> torch.Tensor:
        """Rank 0's tensor, everywhere."""
        if self.size > 1:
            dist.broadcast(tensor, 0)
        return tensor

    def max(self, *numbers: int) -> list[int]:
        tensor = torch.tensor(numbers)
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.hosts)
        return tensor.tolist()

    def on_all(self, work: Callable[[], T]) -> list[T]:
        """Do `work` everywhere and return every result. If it fails anywhere, it fails everywhere."""
        if self.size == 1:
            return [work()]
        result, error = None, None
        try:
            result = work()
        except (UserError, RunError, OSError, Stopped, KeyboardInterrupt) as failure:
            error = failure
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, (result, error), group=self.hosts)
        for _, error in outcomes:
            if error:
                raise error
        return [result for result, _ in outcomes]

    def on_main(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 while the others wait, and give its result, or its error, to all."""
        results: list[Any] = self.on_all(work if self.rank == 0 else lambda: None)
        return results[0]

    def main_first(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 and then on the others, each keeping its own result."""
        mine: list[T] = []
        self.on_main(lambda: mine.append(work()))
        self.on_all(lambda: mine.append(work()) if self.rank else None)
        return mine[0]


@contextmanager
def start_processes(cfg: Config) -> Iterator[World]:
    if cfg.dry_run:  # it may be planning for another machine, so the device and the processes need not be here
        device, size = devices.planned_device(cfg.device), cfg.processes or int(os.environ.get("WORLD_SIZE", "1"))
        yield World(device, size=size, dtype=devices.pick_dtype(cfg.dtype, device))
        return
    if cfg.processes:
        raise UserError(f"--processes is for --dry_run.\nTo train, use torchrun --nproc_per_node={cfg.processes}.")
    if cfg.expandable_segments:  # read when CUDA starts
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    device = devices.pick_device(cfg.device)
    devices.configure(device, cfg.deterministic)
    dtype, cuda = devices.pick_dtype(cfg.dtype, device), device.type == "cuda"
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(device, dtype=dtype)
        return
    backend = cfg.backend or ("nccl" if cuda else "gloo")
    if not dist.is_backend_available(backend) or (backend == "nccl" and not cuda):
        raise UserError(f"the backend {backend} is not available on {device.type}.\nPass --backend=gloo.")
    dist.init_process_group(backend, device_id=device if cuda else None)
    world = World(device, dist.get_rank(), dist.get_world_size(), dtype=dtype)
    world.hosts, world.savers = (dist.new_group(backend="gloo", timeout=timedelta(days=7)) for _ in range(2))
    try:
        yield world
    finally:  # a gloo thread that is still freeing its last tensor when Python exits aborts the process
        dist.destroy_process_group(world.hosts)
        world.hosts = None  # only dropping the last reference waits for those threads
    dist.destroy_process_group()  # not after an error: it would wait for ranks that are still in a collective


class Stop(ExitStack):
    """While entered, a signal only sets a flag. `check` acts on it, where stopping loses nothing."""

    def __init__(self, world: World) -> None:
        super().__init__()
        self.world, self.signum = world, 0
        self.halted = False  # whether `check` has raised, which it does on every process or on none

    def __enter__(self) -> "Stop":
        if threading.current_thread() is threading.main_thread():
            for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP"):  # Windows has only the first two
                signum = getattr(signal, name, None)
                if signum and not (name == "SIGHUP" and signal.getsignal(signum) == signal.SIG_IGN):  # nohup
                    self.callback(signal.signal, signum, signal.signal(signum, self.request))  # restored on exit
        return self

    def request(self, signum: int, frame: object) -> None:
        self.signum = self.signum or signum

    def check(self, ready: Callable[[], bool] = lambda: True) -> None:
        """Wait until every process is `ready`. All raise together if one of them got a signal, or cannot get ready."""
        while True:
            waiting, error = False, None
            try:
                waiting = not ready()
            except (UserError, RunError, OSError) as failure:
                error = failure
            signum, failed, anyone_waiting = self.world.max(self.signum, error is not None, waiting)
            self.signum, self.halted = self.signum or signum, bool(signum or failed)
            if signum:
                raise Stopped(signum)
            if failed:
                raise error or RunError("another process could not get its data")
            if not anyone_waiting:
                return
            time.sleep(0.02)


def process_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def by_owners(work: Callable[[torch.Tensor], torch.Tensor], mine: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`work` on whole matrices shaped `like` this, each done by one process. (N, this process's rows, C) in and out."""
    (count, rows, _), size = mine.shape, process_count()
    if size == 1:
        return work(mine)
    sharded = hasattr(like, "to_local")
    each = math.ceil(len(like) / size) if sharded else rows  # zeros pad the rows and the count, and change nothing
    mine = F.pad(mine, (0, 0, 0, each - rows, 0, -count % size)).unflatten(0, (size, -1))  # (owner, n, each, C)
    if not sharded:
        done = work(mine[dist.get_rank()]).contiguous()
        dist.all_gather_into_tensor(everyones := done.new_empty(size * len(done), *done.shape[1:]), done)
        return everyones[:count]
    dist.all_to_all_single(received := torch.empty_like(mine), mine)  # (holder, n, each, C)
    done = work(received.transpose(0, 1).flatten(1, 2)).unflatten(1, (size, each)).transpose(0, 1).contiguous()
    dist.all_to_all_single(returned := torch.empty_like(done), done)
    return returned.flatten(0, 1)[:count, :rows]


def shard(model: nn.Module, world: World, dtype: torch.dtype, keep_gathered: bool = False) -> None:
    """FSDP2, before the weights are filled. A block's weights are whole only while it runs, unless kept for a step."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(world.device.type, (world.size,))
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for p in model.parameters():
        p.data = torch.atleast_1d(p.data)  # FSDP2 cuts by rows, and refuses a scalar
    for module in (*model.get_submodule("blocks").children(), model):
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=False if keep_gathered else None)


def exchanging(model: Any, exchange: bool, keep_gathered: bool = False) -> AbstractContextManager[Any]:
    """Whether gradients are exchanged in this pass. FSDP2 can hold them back only where it has room for them whole."""
    if keep_gathered:
        model.set_reshard_after_backward(exchange)
        model.set_requires_gradient_sync(exchange)
    return model.no_sync() if isinstance(model, DistributedDataParallel) and not exchange else nullcontext()


def replicate(model: nn.Module) -> nn.Module:
    """DDP. Every rank has loaded the same weights already, and `guarded_buffers` sees to the buffers."""
    return DistributedDataParallel(model, init_sync=False, broadcast_buffers=False, gradient_as_bucket_view=True)


def warm_up(model: nn.Module, shape: tuple[int, int], device: torch.device, autocast: torch.autocast) -> None:
    """Make one forward and backward pass, and discard it.

    Compiling happens here, outside the timed steps. And DDP reorders its buckets after its first pass, which
    changes the order of its sums: with that pass spent, a resumed run adds as an unbroken one does.
    """
    inputs, targets = (torch.zeros(shape, dtype=torch.long, device=device) for _ in range(2))
    with guarded_buffers(model, World(device)) as undo_buffers:
        with autocast:
            loss = model(inputs, targets)
        loss.backward()
    undo_buffers()
    model.zero_grad()


@contextmanager
def guarded_buffers(model: nn.Module, world: World) -> Iterator[Callable[[], None]]:
    """Around passes that may change buffers. An error undoes that, as does the function yielded. Else rank 0's win."""
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}

    def undo() -> None:
        for name, buffer in before.items():
            owner, _, key = name.rpartition(".")
            setattr(model.get_submodule(owner), key, buffer)

    try:
        yield undo
    except BaseException:
        undo()
        raise
    for buffer in model.buffers():
        world.from_main(buffer.detach())
