"""What both kinds of sweep share. A sweep keeps no state: each run's own record says if it is finished, or edited."""

import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from pathlib import Path

from harness.errors import Failure, RunError, UserError, explain, note
from harness.files import Json, lock_folder, write_file
from harness.runs.edits import find_edits, in_words
from harness.runs.record import newest_state

RESULTS = "results.json"
PICTURES = ("heatmap.png", "curve.png", "curves.png")
Failures = dict[str, Failure]  # by the name of what failed


@dataclass
class Job:
    name: str
    given: Json  # all that `train` is given

    @property
    def folder(self) -> Path:
        return Path(self.given["out_dir"])

    def edits(self) -> str:
        """Returns how the run in its folder differs from this one, in words."""
        state = newest_state(self.folder)
        return in_words(find_edits(self.folder, state, self.given)) if state else ""

    @contextmanager
    def logged(self) -> Iterator[None]:
        """Sends what the block prints to log.txt in the run's folder, and then shows its warnings."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "log.txt").open("a+", buffering=1, encoding="utf-8", errors="backslashreplace") as log:
            start = log.tell()
            with redirect_stderr(log):
                yield
            log.seek(start)
            for line in log:
                if line.startswith("warning"):
                    note(f"  {line.rstrip()}")


def check_unedited(jobs: list[Job]) -> None:
    """Refuses runs that were begun with other settings or code, since they would not compare with the rest."""
    for job in jobs:
        edits = job.edits()
        if edits:
            cure = "Restore that, choose another --out_dir, or pass --force to train again."
            raise UserError(f"{job.folder} was trained otherwise ({edits}).\n{cure}")


@contextmanager
def surviving(name: str, failures: Failures) -> Iterator[None]:
    """Records and prints a failure of the block, and goes on. A stop signal is not an Exception, so it passes."""
    try:
        yield
    except Exception as error:
        failures[name] = explain(error) or Failure(traceback.format_exc().rstrip(), 1)
        note(f"{name}: {failures[name].message}")


def raise_if_failed(failures: Failures) -> None:
    if failures:
        only_mistakes = all(failure.status == 2 for failure in failures.values())
        error = UserError if only_mistakes else RunError
        raise error(f"no new result for {'; '.join(failures)}.\nFix the causes above, and run the sweep again.")


@contextmanager
def sweep_folder(folder: Path, key: str) -> Iterator[list[Json]]:
    """Locks the folder, and yields its earlier results. `key` is one that only this kind of sweep writes."""
    with lock_folder(folder):
        yield earlier_results(folder, key)


def earlier_results(folder: Path, key: str) -> list[Json]:
    """Returns the entries of results.json, if each has `key`. Otherwise it refuses files that a sweep would replace."""
    entries = None
    with suppress(OSError, ValueError):
        stored = json.loads((folder / RESULTS).read_bytes())
        entries = stored.get("runs") if isinstance(stored, dict) else stored
    if isinstance(entries, list) and all(isinstance(entry, dict) and key in entry for entry in entries):
        return entries
    for name in (RESULTS, *PICTURES):
        if (folder / name).exists():
            raise UserError(f"{folder / name} is not of this kind of sweep.\nMove it, or choose another --out_dir.")
    return []


def write_results(folder: Path, results: Json | list[Json]) -> None:
    """Replaces results.json. The pictures are deleted first, so that a kill cannot leave old ones beside it."""
    for name in PICTURES:
        (folder / name).unlink(missing_ok=True)
    text = json.dumps(results, indent=2, ensure_ascii=False)
    write_file(folder / RESULTS, text.encode(errors="backslashreplace") + b"\n")
