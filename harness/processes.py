"""The processes that torchrun started, and how they agree: on sums, on errors, and on when to stop."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from harness.errors import RunError, Stopped, UserError

T = TypeVar("T")


@dataclass
class World:
    """One process is a world too, so the loop has one path."""

    device: torch.device
    rank: int = 0
    size: int = 1
    hosts: Any = None  # a gloo group: talk over it never makes a GPU wait, and it outwaits a day of preparing data

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Add up a tensor over the processes, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.hosts if tensor.is_cpu else None)
        return tensor

    def from_main(self, tensor: torch.Tensor) -> torch.Tensor:
        """Rank 0's tensor, everywhere."""
        if self.size > 1:
            dist.broadcast(tensor, 0)
        return tensor

    def max(self, *numbers: int) -> list[int]:
        if self.size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers)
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


@contextmanager
def join_world(device: torch.device, backend: str | None) -> Iterator[World]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(device)
        return
    cuda = device.type == "cuda"
    backend = backend or ("nccl" if cuda else "gloo")
    if not dist.is_backend_available(backend) or (backend == "nccl" and not cuda):
        raise UserError(f"the backend {backend} is not available on {device.type}.\nPass --backend=gloo.")
    dist.init_process_group(backend, device_id=device if cuda else None)
    hosts = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    yield World(device, dist.get_rank(), dist.get_world_size(), hosts)
    dist.destroy_process_group()  # not after an error: it would wait for ranks that are still in a collective


class Stop:
    """While entered, a signal only sets a flag. `check` acts on it, where stopping loses nothing."""

    def __init__(self, world: World) -> None:
        self.world, self.signum = world, 0
        self.halted = False  # whether `check` has raised, which it does on every process or on none
        self.previous: dict[int, Any] = {}

    def __enter__(self) -> "Stop":
        if threading.current_thread() is threading.main_thread():
            for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP"):  # Windows has only the first two
                signum = getattr(signal, name, None)
                if signum and not (name == "SIGHUP" and signal.getsignal(signum) == signal.SIG_IGN):  # nohup
                    self.previous[signum] = signal.signal(signum, self.request)
        return self

    def __exit__(self, *error: object) -> None:
        for signum, handler in self.previous.items():
            signal.signal(signum, handler)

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
