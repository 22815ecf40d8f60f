"""Train one small GPT for each corpus and tokenizer, and compare them in bits per character.

python -m tools.sweep                                            the grid in config/sweep.py
python -m tools.sweep --quick --only_corpus=python               a trial of one row of it
python -m tools.sweep --corpora=a.txt,b/ --schemes=char,bpe512   your own; train.py's settings apply too
"""

import shutil
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

from harness.errors import Failure, RunError, UserError, explain, note
from harness.files import lock_folder
from tools.sweep.cell import Cell
from tools.sweep.grid import HEATMAP, RESULTS, Grid, make_grid
from tools.sweep.results import check_ownership, gather_results, write_results
from tools.sweep.settings import read_settings
from tools.sweep.table import format_table
from tools.sweep.texts import held_out, write_excerpt

Failures = dict[str, int]  # the exit status of each corpus or cell that failed, by its name


@contextmanager
def surviving(name: str, failures: Failures) -> Iterator[None]:
    """Reports a failure of the block, keeps its exit status, and goes on. A signal is no Exception, and gets out."""
    try:
        yield
    except Exception as error:
        failure = explain(error) or Failure(traceback.format_exc().rstrip(), 1)
        failures[name] = failure.status
        note(f"{name}: {failure.message}")


def check_conflicts(cells: list[Cell]) -> None:
    """Refuses to take work that was done with other settings for this grid's."""
    for cell in cells:
        try:
            conflicts = cell.conflicts()
        except (UserError, OSError):  # say, a missing corpus: that fails in its turn, and the rest go on
            continue
        if conflicts:
            cure = "Restore that, choose another --out_dir, or pass --force to train the chosen cells again."
            raise UserError(f"{cell.folder} was trained otherwise ({', '.join(conflicts)}).\n{cure}")


def run_cell(grid: Grid, cell: Cell, texts: list[str]) -> None:
    """Trains a cell, scores it on the held-out texts, and brings results.json and the heatmap up to date."""
    number = grid.chosen.index(cell) + 1
    note(f"[{number}/{len(grid.chosen)}] {cell}: training; see {cell.log}")
    try:
        scores = cell.run(texts)
    finally:  # after a failure or a signal too: --force may have removed a result
        write_results(grid.folder, gather_results(grid))
    caveat = ", but lossy" if scores.lossy else ""
    note(f"  {scores.bits_per_char:.3f} bits per character{caveat}")


def run_row(grid: Grid, row: list[Cell], failures: Failures) -> None:
    """Runs those of one corpus's cells that have work left."""
    due = []
    for cell in row:
        with surviving(str(cell), failures):
            if cell.settings.force or not cell.is_finished():
                due.append(cell)
    if not due:
        return

    first = due[0]
    with surviving(first.corpus, failures):  # once for the row, so that a dead server is not waited for again
        write_excerpt(first.cfg)
        texts = held_out(first.run_config())
        for cell in due:
            with surviving(str(cell), failures):
                run_cell(grid, cell, texts)


def main(argv: Sequence[str] | None = None) -> None:
    settings = read_settings(argv, about=__doc__)
    grid = make_grid(settings)
    failures: Failures = {}
    with lock_folder(grid.folder):
        check_ownership(grid.folder)
        if not settings.force:
            check_conflicts(grid.chosen)
        for _corpus, row in groupby(grid.chosen, key=lambda cell: cell.corpus):
            run_row(grid, list(row), failures)
        results = gather_results(grid)
        write_results(grid.folder, results)

    if results:
        columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
        print(format_table(results, columns), flush=True)
        note(f"{RESULTS} and {HEATMAP} are in {grid.folder}")
    if failures:
        only_mistakes = set(failures.values()) == {2}
        error = UserError if only_mistakes else RunError
        raise error(f"no new result for {', '.join(failures)}.\nFix the causes above, and run the sweep again.")
