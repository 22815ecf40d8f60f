"""Contenders in processes of their own, working in turns, so that a slow minute on the machine slows them all alike.

A contender writes an empty line to end each turn, and waits for one before the next. Its last line is its result.
Peers import this file too, so it imports nothing of nanomill's.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

Result = dict[str, Any]
ROOT = Path(__file__).resolve().parent.parent
TURNS = 20  # in a whole training run, however long
SHORTEST_S = 0.7  # of such a turn: waking costs tens of milliseconds, which would tell against a short run
SETTLE_S = 0.03  # idle threads spin for a while, and must not do so in another's turn


@dataclass
class Job:
    module: str  # which calls `serve`
    function: str
    arguments: dict[str, Any]
    env: dict[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)


class JobFailed(Exception):
    """A contender's name, and the end of what it printed."""


def take_turns(jobs: dict[str, Job]) -> dict[str, Result]:
    """Every job's result, with `process_s`: its time from start to exit, less its waits for the others."""
    results, spent = {}, dict.fromkeys(jobs, 0.0)
    started: dict[str, tuple[Any, IO[str]]] = {}
    with ExitStack() as stack:
        while waiting := [name for name in jobs if name not in results]:
            for name in waiting:
                began = time.perf_counter()
                if name in started:
                    print(file=started[name][0].stdin, flush=True)
                else:
                    started[name] = start(jobs[name], stack)
                process, log = started[name]
                if (line := process.stdout.readline()) != "\n":
                    if process.wait() or not line:
                        log.seek(0)
                        last = log.read().strip().splitlines()[-4:]
                        raise JobFailed("\n".join([f"{name} ended with status {process.returncode}:", *last]))
                    results[name] = json.loads(line)
                spent[name] += time.perf_counter() - began
                time.sleep(SETTLE_S)
    return {name: results[name] | {"process_s": spent[name]} for name in jobs}


def start(job: Job, stack: ExitStack) -> tuple[Any, IO[str]]:
    log = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace"))  # noqa: SIM115
    command = [sys.executable, "-P", "-m", job.module, job.function, json.dumps(job.arguments)]
    env = job.env | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), job.env.get("PYTHONPATH")]))}
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=env, text=True)
    stack.enter_context(process)
    stack.callback(process.kill)
    return process, log


class Turns:
    """The contender's side. Whatever else it prints goes to standard error."""

    def __init__(self) -> None:
        self.channel = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self.waited, self.woke, self.rests = 0.0, 0.0, 0

    def clock(self) -> float:
        """Seconds, standing still while the others work."""
        return time.perf_counter() - self.waited

    def rest(self) -> None:
        began = time.perf_counter()
        print(file=self.channel, flush=True)
        if not sys.stdin.readline():  # the benchmark is gone
            os._exit(1)
        self.waited += time.perf_counter() - began
        self.woke, self.rests = self.clock(), self.rests + 1

    def keep_pace(self, done: float) -> None:
        """Spread a run over all the turns, given the share of it that is done."""
        if self.clock() - self.woke > SHORTEST_S:
            while self.rests <= done * TURNS:
                self.rest()

    def time(self, work: Callable[[], object], count: int) -> list[float]:
        """The seconds of `count` calls, a turn each, after one that pays for compiling and for fresh memory."""
        work()
        seconds = []
        for _ in range(count):
            self.rest()
            began = self.clock()
            work()
            seconds.append(self.clock() - began)
        return seconds


def serve(functions: Iterable[Callable[..., Result]]) -> None:
    turns, function = Turns(), {function.__name__: function for function in functions}[sys.argv[1]]
    print(json.dumps(function(turns, **json.loads(sys.argv[2]))), file=turns.channel, flush=True)
