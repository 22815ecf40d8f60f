"""The processes that torchrun started, and how they share sums, results and errors."""

import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Generic, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness import devices
from harness.errors import RunError, Stopped, UserError
from harness.settings import MachineSettings
from harness.signals import Signals

Result = TypeVar("Result")
JOINS = itertools.count()


@dataclass
class Outcome(Generic[Result]):
    result: Result | None = None
    error: BaseException | None = None


@dataclass
class World:
    """This process among the others. A single process is a world too, so the loop has one path."""

    device: torch.device
    dtype: torch.dtype = torch.float32  # of matrix products
    rank: int = 0
    size: int = 1
    # Control messages go over gloo even beside NCCL, so that they never make a GPU wait. The timeout is long enough for
    # rank 0 to prepare a large corpus. Across nodes, gloo may need GLOO_SOCKET_IFNAME to pick the right interface.
    hosts: "dist.ProcessGroup | None" = None
    savers: "dist.ProcessGroup | None" = None  # another like it, for the thread that saves in the background

    def __post_init__(self) -> None:
        self.signals = Signals(self.max)

    def autocast(self) -> torch.autocast:
        return devices.autocast(self.device, self.dtype)

    def inference(self, model: nn.Module) -> AbstractContextManager[None]:
        return devices.inference(model, self.device, self.dtype)

    def sum(self, tensor: Tensor) -> Tensor:
        """Adds up a tensor over the processes, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.hosts if tensor.is_cpu else None)
        return tensor

    def sum_each(self, scalars: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Adds up each of some scalars over the processes, in one exchange."""
        values = [value.detach().float().reshape(()) for value in scalars.values()]
        totals = self.sum(torch.stack(values))
        return dict(zip(scalars, totals, strict=True))

    def max(self, *numbers: int) -> list[int]:
        """Returns the largest of each number over the processes."""
        tensor = torch.tensor(numbers)
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.hosts)
        return tensor.tolist()

    def any(self, condition: bool) -> bool:
        """Returns whether the condition holds on any process."""
        return bool(self.max(condition)[0])

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrites a tensor with rank 0's."""
        if self.size > 1:
            dist.broadcast(tensor, 0)
        return tensor

    def on_all(self, work: Callable[[], Result]) -> list[Result]:
        """Does `work` on every process, and returns all the results. If it fails anywhere, it fails everywhere."""
        if self.size == 1:
            return [work()]
        try:
            mine = Outcome(result=work())
        except (UserError, RunError, OSError, Stopped, KeyboardInterrupt) as error:
            mine = Outcome(error=error)
        outcomes = [mine] * self.size
        dist.all_gather_object(outcomes, mine, group=self.hosts)
        for outcome in outcomes:
            if outcome.error:
                raise outcome.error
        return [cast(Result, outcome.result) for outcome in outcomes]

    def on_main(self, work: Callable[[], Result]) -> Result:
        """Does `work` on rank 0 while the others wait, and gives its result, or its error, to all."""
        results = self.on_all(lambda: work() if self.rank == 0 else None)
        return cast(Result, results[0])

    def main_first(self, work: Callable[[], Result]) -> Result:
        """Does `work` on rank 0 and then on the others. Each keeps its own result, which is never sent."""
        mine = []

        def work_if(my_turn: bool) -> None:
            if my_turn:
                mine.append(work())

        self.on_all(lambda: work_if(self.rank == 0))
        self.on_all(lambda: work_if(self.rank > 0))
        return mine[0]


def planned_world(machine: MachineSettings) -> World:
    """Returns the world of a dry run. It may plan for another machine, so the devices need not be here."""
    device = devices.planned_device(machine.device)
    size = machine.processes or devices.world_size()
    return World(device, devices.pick_dtype(machine.dtype, device), size=size)


def join_processes(backend: str, gpu: torch.device | None) -> None:
    """Starts the process group. torchrun's store keeps the keys of an earlier `train()`, so later ones use a prefix."""
    number = next(JOINS)
    if number == 0:
        dist.init_process_group(backend, device_id=gpu)
        return
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"run{number}", store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=gpu)


@contextmanager
def start_processes(machine: MachineSettings) -> Iterator[World]:
    """Picks this process's device and precision and, under torchrun, joins the other processes."""
    if machine.processes:
        raise UserError(f"--processes is for --dry_run.\nTo train, use torchrun --nproc_per_node={machine.processes}.")
    if machine.expandable_segments:  # read when CUDA starts
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    device = devices.pick_device(machine.device)
    devices.configure(device, machine.deterministic)
    dtype = devices.pick_dtype(machine.dtype, device)
    if devices.world_size() == 1:
        yield World(device, dtype)
        return

    on_cuda = device.type == "cuda"
    backend = machine.backend or ("nccl" if on_cuda else "gloo")
    if not dist.is_backend_available(backend) or (backend == "nccl" and not on_cuda):
        raise UserError(f"the backend {backend} is not available on {device.type}.\nPass --backend=gloo.")
    # torch 2.13 warns of a call that it makes itself, in all_gather_object.
    warnings.filterwarnings("ignore", ".*all_gather_into_tensor. is deprecated", FutureWarning)
    join_processes(backend, device if on_cuda else None)
    world = World(device, dtype, dist.get_rank(), dist.get_world_size())
    world.hosts = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    world.savers = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    try:
        yield world
    finally:  # a gloo thread that is still freeing its last tensor when Python exits aborts the process
        dist.destroy_process_group(world.hosts)
        world.hosts = None  # only dropping the last reference waits for those threads
    dist.destroy_process_group()  # not after an error: it would wait for ranks that are still in a collective
