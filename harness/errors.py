"""Prints a command's notes and warnings on standard error, and turns its failures into messages and exit statuses."""

import difflib
import errno
import io
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, NoReturn, TextIO, TypeVar

from tqdm import tqdm

Value = TypeVar("Value")

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
BAD_PATH = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST)
CONTROL_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


class UserError(Exception):
    """The user's input has a mistake. The message names the cause, then the cure. The exit status is 2."""


class RunError(Exception):
    """The work failed although the input was right, as in an outage or a diverged run. The exit status is 1."""


class Stopped(BaseException):
    """A signal asked for a stop. The argument is the signal's number, and the exit status is 128 plus that number.

    It is a BaseException so that no `except Exception` can hide it.
    """


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a question that names the choice nearest to a mistyped word, or "" if none is near."""
    if word == "lr":  # the usual abbreviation, which is too short to match
        return "Did you mean learning_rate?"
    matches = difflib.get_close_matches(word, list(choices), n=1)
    if not matches:
        return ""
    return f"Did you mean {matches[0]}?"


def choose(key: str, name: str, table: Mapping[str, Value]) -> Value:
    """Returns `table[name]`, or raises a UserError that lists the names that the setting `key` can take."""
    if name not in table:
        cure = f"{suggest(name, table)} Choose from {', '.join(table)}."
        raise UserError(f"unknown {key} {name}.\n{cure.strip()}")
    return table[name]


def indivisible(key: str, value: int, whole_key: str, whole: int) -> UserError:
    """Returns the error for a setting that must divide another and does not. It suggests the nearest divisor."""
    divisors = [n for n in range(1, whole + 1) if whole % n == 0]
    nearest = min(divisors, key=lambda n: abs(n - value))
    return UserError(f"{key}={value} does not divide {whole_key}={whole}.\nTry --{key}={nearest}.")


def is_main() -> bool:
    """Returns whether this is the process that prints: the only one, or torchrun's rank 0."""
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Returns the text with control codes escaped as in JSON, so that no model or corpus can steer the terminal."""
    return CONTROL_CODE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def discard_output(stream: TextIO) -> None:
    """Sends a broken stream to the null device. Otherwise it would fail again at exit, and change the status."""
    null_device = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null_device, stream.fileno())


def say(text: str, stream: TextIO) -> None:
    """Prints a line, clear of any progress bar. A closed terminal or pipe, or a full disk, does not end the run."""
    try:
        tqdm.write(printable(text), file=stream)
        stream.flush()
    except OSError:
        discard_output(stream)


def note(message: str) -> None:
    """Prints a line of progress on standard error, from the main process only."""
    if is_main():
        say(message, sys.stderr)


def warn(message: str) -> None:
    """Prints a warning on standard error, from the main process only."""
    note(f"warning: {message}")


def progress_bar(desc: str, total: float | None, unit: str, shown: bool = True) -> tqdm:
    """Returns a progress bar. In a log, as opposed to a terminal, it prints a line every half minute."""
    if sys.stderr.isatty():
        return tqdm(desc=desc, total=total, unit=unit, unit_scale=True, leave=False, disable=not shown)
    return tqdm(
        desc=desc,
        total=total,
        unit=unit,
        unit_scale=True,
        leave=False,
        disable=not shown,
        delay=30,
        mininterval=30,
        maxinterval=60,
        bar_format="{l_bar} {r_bar}\n",
    )


class Failure(NamedTuple):
    """A failed command prints this message and exits with this status."""

    message: str
    status: int


def explain(error: BaseException) -> Failure | None:
    """Returns the message and exit status for an error. For a bug, which should keep its traceback, it returns None."""
    if isinstance(error, UserError):
        return Failure(f"error: {error}", 2)
    if isinstance(error, RunError):
        return Failure(f"error: {error}", 1)
    if isinstance(error, Stopped):
        return stopped_by(error.args[0])
    if isinstance(error, KeyboardInterrupt):
        return stopped_by(signal.SIGINT)
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        cure = "Free some space, then run the same command again."
        return Failure(f"error: the disk is full ({error}).\n{cure}", 1)
    if isinstance(error, OSError) and error.errno in BAD_PATH:
        cure = "Check the path and its permissions."
        return Failure(f"error: cannot use {error.filename}: {error.strerror}.\n{cure}", 2)
    if isinstance(error, RuntimeError) and "no kernel image" in str(error):
        cure = "Install one that has (cu126, for old GPUs)."
        return Failure(f"error: this build of torch has no code for this GPU.\n{cure}", 2)
    if is_out_of_memory(error):
        cure = "Give --memory_gb less than the plan above: the run then fits itself to that, or says what would."
        return Failure(f"error: out of memory.\n{cure} In scoring, lower --block_size.", 1)
    return None


def stopped_by(signum: int) -> Failure:
    name = signal.Signals(signum).name
    return Failure(f"stopped by {name}", 128 + signum)


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether Python, or torch on a GPU or a CPU, failed to allocate memory."""
    if isinstance(error, RuntimeError):
        message = str(error)
        return "out of memory" in message or "can't allocate memory" in message
    return isinstance(error, MemoryError)


def raise_stopped(signum: int, frame: object) -> None:
    raise Stopped(signum)


def run_command(main: Callable[[], object]) -> NoReturn:
    """Runs a command's `main`, and exits with the status that its outcome calls for."""
    for stream in (sys.stdout, sys.stderr):  # Thai and emoji must survive a console whose code page lacks them
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    signal.signal(signal.SIGTERM, raise_stopped)
    try:
        main()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough, as with `| head`
        discard_output(sys.stdout)
        sys.exit(1)
    except (Exception, KeyboardInterrupt, Stopped) as error:
        for signum in (signal.SIGTERM, signal.SIGINT):  # a second signal must not change the exit status
            signal.signal(signum, signal.SIG_IGN)
        failure = explain(error)
        if failure is None:
            raise
        say(failure.message, sys.stderr)
        sys.exit(failure.status)
    sys.exit(0)
