"""How a command speaks and fails: notes and warnings on standard error, and the exit statuses."""

import errno
import io
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from tqdm import tqdm


class UserError(Exception):
    """A mistake in the user's input. The message names the cause, then the cure. Exit status 2."""


class RunError(Exception):
    """Work that failed although the input was right: an outage, a diverged run. Exit status 1."""


class Stopped(BaseException):
    """The signal with this number asked for a stop. Exit status 128 + the signal. No `except Exception` may hide it."""


def raise_stopped(signum: int, frame: object) -> None:
    raise Stopped(signum)


def is_main() -> bool:
    """Whether this process is the one that speaks: the only one, or torchrun's rank 0."""
    return os.environ.get("RANK", "0") == "0"


def note(message: str) -> None:
    """Print a line of progress: once among many processes, and clear of any progress bar."""
    if is_main():
        try:
            tqdm.write(message, file=sys.stderr)
        except OSError:  # a closed terminal or a full disk under the log must not end a run
            return


def warn(message: str) -> None:
    note(f"warning: {message}")


def explain(error: BaseException) -> tuple[str, int] | None:
    """The message and exit status for a failure that is not a bug. Bugs keep their tracebacks."""
    if isinstance(error, UserError):
        return f"error: {error}", 2
    if isinstance(error, RunError):
        return f"error: {error}", 1
    if isinstance(error, Stopped):
        return f"stopped by {signal.Signals(error.args[0]).name}", 128 + error.args[0]
    if isinstance(error, KeyboardInterrupt):
        return "stopped by SIGINT", 128 + signal.SIGINT
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"error: the disk is full ({error}).\nFree some space, then run the same command again.", 1
    if isinstance(error, PermissionError | NotADirectoryError | IsADirectoryError | FileExistsError):
        return f"error: cannot use {error.filename}: {error.strerror}.\nCheck the path and its permissions.", 2
    if isinstance(error, RuntimeError) and "no kernel image" in str(error):
        return "error: this build of torch has no code for this GPU.\nInstall one that has (cu126, for old cards).", 2
    out_of_memory = any(sign in str(error) for sign in ("out of memory", "can't allocate memory"))
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and out_of_memory):
        return (
            "error: out of memory.\nLower --batch_size (raise --gradient_accumulation_steps to match) or --block_size, "
            "switch on --activation_checkpointing, or shard over several GPUs with --fsdp."
        ), 1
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
        print(outcome[0], file=sys.stderr)
        sys.exit(outcome[1])
    sys.exit(0)
