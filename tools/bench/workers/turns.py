"""A worker's side of taking turns.

It ends a turn by sending None, and waits for a line before it begins the next. The last thing it sends is its result.
"""

import io
import os
import pickle
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

TURNS = 20  # in a whole training run, however long
SHORTEST_S = 0.7  # of such a turn: waking costs tens of milliseconds, which would tell against a short run


class Turns:
    """A worker's link to the benchmark, and its clock."""

    def __init__(self, from_benchmark: BinaryIO, to_benchmark: BinaryIO) -> None:
        self.from_benchmark = from_benchmark
        self.to_benchmark = to_benchmark
        self.waited_s = 0.0
        self.turn_began = 0.0  # by `clock`
        self.turns_taken = 0

    def clock(self) -> float:
        """Returns seconds on a clock that stands still while the others work."""
        return time.perf_counter() - self.waited_s

    def send(self, message: object) -> None:
        pickle.dump(message, self.to_benchmark)
        self.to_benchmark.flush()

    def end_turn(self) -> None:
        """Lets the others work, and returns when this worker's next turn begins."""
        began = time.perf_counter()
        self.send(None)
        if not self.from_benchmark.readline():  # the benchmark is gone
            os._exit(1)
        self.waited_s += time.perf_counter() - began
        self.turn_began = self.clock()
        self.turns_taken += 1

    def keep_pace(self, done: float) -> None:
        """Spreads a run evenly over all the turns, given the fraction of it that is done."""
        if self.clock() - self.turn_began <= SHORTEST_S:
            return
        while self.turns_taken <= done * TURNS:
            self.end_turn()

    def time(self, work: Callable[[], object], count: int) -> list[float]:
        """Returns the seconds that each of `count` calls takes. Each has a turn of its own."""
        seconds = []
        for _ in range(count):
            self.end_turn()
            began = self.clock()
            work()
            seconds.append(self.clock() - began)
        return seconds


@dataclass
class Line:
    text: str
    seconds: float  # since the line before


class TimedOutput(io.StringIO):
    """Takes the place of a trainer's output, so that the trainer is timed, and takes turns, without being changed.

    `step_pattern` matches a line that reports one of the `steps`, and its group is that step's number.
    """

    def __init__(self, turns: Turns, step_pattern: str, steps: int, turn_each_step: bool = False) -> None:
        super().__init__()
        self.turns = turns
        self.step_pattern = step_pattern
        self.steps = steps
        self.turn_each_step = turn_each_step
        self.lines: list[Line] = []
        self.last_line_at = turns.clock()

    def write(self, text: str) -> int:
        is_from_thread = text.startswith("saved")  # nanomill saves in the background, and says so at any moment
        if text.strip() and not is_from_thread:
            now = self.turns.clock()
            self.lines.append(Line(text, now - self.last_line_at))
            self.last_line_at = now

        step = re.match(self.step_pattern, text)
        if step and self.turn_each_step:
            self.turns.end_turn()
        elif step:
            self.turns.keep_pace(int(step[1]) / self.steps)
        return os.write(2, text.encode(errors="replace"))
