"""How a command speaks and fails: notes and warnings on standard error, and the exit statuses."""

import difflib
import errno
import io
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TextIO

from tqdm import tqdm

BAD_PATH = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST)


class UserError(Exception):
    """A mistake in the user's input. The message names the cause, then the cure. Exit status 2."""


class RunError(Exception):
    """Work that failed although the input was right: an outage, a diverged run. Exit status 1."""


class Stopped(BaseException):
    """The signal with this number asked for a stop. Exit status 128 + the signal. No `except Exception` may hide it."""


def suggest(word: str, choices: Iterable[str]) -> str:
    nearest = {"lr": ["learning_rate"]}.get(word) or difflib.get_close_matches(word, list(choices), n=1)
    return f"Did you mean {nearest[0]}?" if nearest else ""


def choose(key: str, name: str, table: dict[str, Any]) -> Any:
    if name not in table:
        raise UserError(f"unknown {key} {name}.\n" + f"{suggest(name, table)} Choose from {', '.join(table)}.".strip())
    return table[name]


def indivisible(key: str, value: int, whole_key: str, whole: int) -> UserError:
    nearest = min((n for n in range(1, whole + 1) if whole % n == 0), key=lambda n: abs(n - value))
    return UserError(f"{key}={value} does not divide {whole_key}={whole}.\nTry --{key}={nearest}.")


def raise_stopped(signum: int, frame: object) -> None:
    raise Stopped(signum)


def is_main() -> bool:
    """Whether this process is the one that speaks: the only one, or torchrun's rank 0."""
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """With control codes spelled out as JSON spells them: a model or a corpus must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda code: f"\\u{ord(code[0]):04x}", text)


def say(text: str, stream: TextIO) -> None:
    """Print a line, clear of any progress bar. A closed terminal or pipe, or a full disk, must not end a run."""
    try:
        tqdm.write(printable(text), file=stream)
        stream.flush()
    except OSError:  # what is left in the buffer would fail again at exit, and change the status
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def note(message: str) -> None:
    """Print a line of progress, once among many processes."""
    if is_main():
        say(message, sys.stderr)


def warn(message: str) -> None:
    note(f"warning: {message}")


def progress_bar(desc: str, total: float | None, unit: str, shown: bool = True) -> "tqdm[Any]":
    """On a terminal a bar. In a log, a line every half minute."""
    in_a_log: Any = {"delay": 30, "mininterval": 30, "maxinterval": 60, "bar_format": "{l_bar} {r_bar}\n"}
    pace = {} if sys.stderr.isatty() else in_a_log
    return tqdm(desc=desc, total=total, unit=unit, unit_scale=True, leave=False, disable=not shown, **pace)


def explain(error: BaseException) -> tuple[str, int] | None:
    """The message and exit status for a failure that is not a bug. Bugs keep their tracebacks."""
    if isinstance(error, UserError | RunError):
        return f"error: {error}", 2 if isinstance(error, UserError) else 1
    if isinstance(error, Stopped | KeyboardInterrupt):
        signum = signal.Signals(error.args[0] if isinstance(error, Stopped) else signal.SIGINT)
        return f"stopped by {signum.name}", 128 + signum
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"error: the disk is full ({error}).\nFree some space, then run the same command again.", 1
    if isinstance(error, OSError) and error.errno in BAD_PATH:
        return f"error: cannot use {error.filename}: {error.strerror}.\nCheck the path and its permissions.", 2
    if isinstance(error, RuntimeError) and "no kernel image" in str(error):
        return "error: this build of torch has no code for this GPU.\nInstall one that has (cu126, for old GPUs).", 2
    out_of_memory = any(sign in str(error) for sign in ("out of memory", "can't allocate memory"))
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and out_of_memory):
        cure = "Give --memory_gb less than the plan above: the run then fits itself to that, or says what would."
        return f"error: out of memory.\n{cure} In scoring, lower --block_size.", 1
    return None


def run_command(main: Callable[[], object]) -> NoReturn:
    """Run a command line's `main`, and exit with the status that its outcome calls for."""
    for stream in (sys.stdout, sys.stderr):  # Thai and emoji must survive a console in a legacy code page
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    signal.signal(signal.SIGTERM, raise_stopped)
    try:
        main()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (Exception, KeyboardInterrupt, Stopped) as error:
        for signum in (signal.SIGTERM, signal.SIGINT):  # one more must not change the exit status
            signal.signal(signum, signal.SIG_IGN)
        if (outcome := explain(error)) is None:
            raise
        say(outcome[0], sys.stderr)
        sys.exit(outcome[1])
    sys.exit(0)
