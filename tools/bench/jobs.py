"""Runs jobs in processes of their own, in turns, so that a slow minute on the machine slows them all alike.

workers/turns.py is the other end of the exchange, and describes it.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import harness
from harness.errors import RunError
from harness.settings import ROOT
from tools.bench.workers.turns import Turns

Work = TypeVar("Work")
Result = TypeVar("Result")

SETTLE_S = 0.03  # idle threads spin for a while, and must not do so in another's turn


@dataclass
class Job(Generic[Result]):
    """A call for a worker process to make. It is pickled, so the worker imports only what that call needs."""

    call: Callable[[Turns], Result]
    environment: dict[str, str]


def our_job(function: Callable[[Work, Turns], Result], work: Work) -> Job[Result]:
    return Job(partial(function, work), dict(os.environ))


def peer_job(function: Callable[[Work, Turns], Result], work: Work) -> Job[Result]:
    """A peer gets the user's environment, without the defaults that importing nanomill adds."""
    environment = {key: value for key, value in os.environ.items() if key not in harness.ADDED_TO_ENVIRONMENT}
    return Job(partial(function, work), environment)


@dataclass
class Finished(Generic[Result]):
    result: Result
    process_s: float  # from start to exit, less the waits for the others


class JobFailed(RunError):
    """A worker ended without a result. The message has its name, and the last lines that it printed."""


@dataclass
class Worker(Generic[Result]):
    """A job's process, which is in its first turn as soon as it has started."""

    name: str
    process: subprocess.Popen[bytes]
    log: Path

    def begin_turn(self) -> None:
        assert self.process.stdin
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()

    def wait_for_turn_to_end(self) -> Result | None:
        """Returns the job's result if that was its last turn, and otherwise None."""
        assert self.process.stdout
        try:
            result = pickle.load(self.process.stdout)
        except EOFError:
            raise self.failure() from None
        if result is not None and self.process.wait() != 0:
            raise self.failure()
        return result

    def failure(self) -> JobFailed:
        status = self.process.wait()
        printed = self.log.read_text(encoding="utf-8", errors="replace")
        last_lines = printed.strip().splitlines()[-4:]
        return JobFailed("\n".join([f"{self.name} ended with status {status}:", *last_lines]))


@contextmanager
def start_worker(name: str, job: Job[Result]) -> Iterator[Worker[Result]]:
    """Starts a job's process, and kills it at the end of the block if it is still there."""
    python_path = str(ROOT)
    if job.environment.get("PYTHONPATH"):
        python_path += os.pathsep + job.environment["PYTHONPATH"]
    environment = job.environment | {"PYTHONPATH": python_path}

    with tempfile.TemporaryDirectory() as folder:
        call = Path(folder, "call.pickle")
        call.write_bytes(pickle.dumps(job.call))
        log = Path(folder, "log.txt")
        command = [sys.executable, "-P", "-m", "tools.bench.workers", str(call)]  # -P: not the current folder's modules
        pipe = subprocess.PIPE
        with (
            log.open("wb") as log_file,
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log_file, env=environment) as process,
        ):
            try:
                yield Worker(name, process, log)
            finally:
                process.kill()


def take_turns(jobs: Mapping[str, Job[Result]]) -> dict[str, Finished[Result]]:
    """Gives each job a turn, round after round, until all have finished. Only one of them works at a time."""
    workers: dict[str, Worker[Result]] = {}
    results: dict[str, Result] = {}
    seconds = dict.fromkeys(jobs, 0.0)
    with ExitStack() as running:
        while len(results) < len(jobs):
            for name, job in jobs.items():
                if name in results:
                    continue
                began = time.perf_counter()
                if name in workers:
                    workers[name].begin_turn()
                else:
                    workers[name] = running.enter_context(start_worker(name, job))
                result = workers[name].wait_for_turn_to_end()
                seconds[name] += time.perf_counter() - began
                if result is not None:
                    results[name] = result
                time.sleep(SETTLE_S)
    return {name: Finished(results[name], seconds[name]) for name in jobs}
