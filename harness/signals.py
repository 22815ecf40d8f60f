"""Holds a stop signal back until the run can act on it and lose nothing, on every process at once."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from harness.errors import RunError, Stopped, UserError

STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP")  # Windows has only the first two


class Signals:
    """Notes the stop signals that this process gets, and shares them with the other processes."""

    def __init__(self, max_over_processes: Callable[..., list[int]]) -> None:
        self.max_over_processes = max_over_processes
        self.received = 0  # the number of the first signal
        self.halted = False  # whether `check` has raised, which it does on every process or on none

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Within this block a signal is only noted. `check` acts on it, and so does the end of the block."""
        with ExitStack() as restore:
            for signum in handled_signals():
                previous = signal.signal(signum, self.note)
                restore.callback(signal.signal, signum, previous)
            yield
            self.check()  # a signal that came too late to stop this run still stops its caller

    def note(self, signum: int, frame: object) -> None:
        self.received = self.received or signum

    def check(self) -> None:
        """Raises Stopped on every process if any of them has had a signal."""
        self.wait_until(lambda: True)

    def wait_until(self, ready: Callable[[], bool]) -> None:
        """Waits until every process is `ready`. All raise together if one has had a signal, or cannot get ready."""
        while True:
            waiting = False
            error = None
            try:
                waiting = not ready()
            except (UserError, RunError, OSError) as failure:
                error = failure

            signum, any_failed, any_waiting = self.max_over_processes(self.received, error is not None, waiting)
            self.received = self.received or signum
            self.halted = bool(signum or any_failed)
            if signum:
                raise Stopped(signum)
            if any_failed:
                raise error or RunError("another process could not get its data")
            if not any_waiting:
                return
            time.sleep(0.02)


def handled_signals() -> list[int]:
    if threading.current_thread() is not threading.main_thread():  # only that one may set handlers
        return []
    signums = [getattr(signal, name) for name in STOP_SIGNALS if hasattr(signal, name)]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        signums.remove(signal.SIGHUP)
    return signums
