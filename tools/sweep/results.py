"""Gathers every finished cell of a sweep's folder into results.json and the heatmap."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from harness.errors import UserError
from harness.files import write_file
from tools.sweep.grid import HEATMAP, RESULTS, Grid
from tools.sweep.heatmap import draw_heatmap
from tools.sweep.ranking import Result, ranked
from tools.sweep.record import RECORD, edited_inputs, edited_run, read_record


def cell_folders(folder: Path) -> list[Path]:
    """Returns the folders of the cells that have begun, whichever command began them."""
    return sorted(path.parent for path in folder.glob(f"*/*/{RECORD}"))


def check_ownership(folder: Path) -> None:
    """Refuses a folder in which the sweep would have to replace somebody else's files."""
    results = folder / RESULTS
    if cell_folders(folder):
        return
    if results.is_file() and results.read_bytes() == as_json([]):  # of a sweep in which no cell began
        return
    for path in (results, folder / HEATMAP):
        if path.exists():
            raise UserError(f"{path} belongs to no cell of a sweep.\nMove it, or choose another --out_dir.")


def gather_results(grid: Grid) -> list[Result]:
    """Returns the ranked results of every finished cell in the folder, this grid's first."""
    text_hashes = {}
    for cell in grid.cells:
        with suppress(UserError, OSError):  # a corpus that cannot be read is reported when it is trained on
            text_hashes[cell.corpus] = cell.text_hash

    folders = [cell.folder for cell in grid.cells]
    folders += [folder for folder in cell_folders(grid.folder) if folder not in folders]
    results = []
    for folder in folders:
        try:
            record = read_record(folder)
        except UserError:  # damage is reported when the cell is chosen
            continue
        if not record or not record.result:
            continue
        corpus = record.result.corpus
        if corpus not in text_hashes:  # it is not at hand, so its first cell stands for it
            text_hashes[corpus] = record.settings["text"]
        inputs = grid.cells[0].reading | {"text": text_hashes[corpus]}
        edits = edited_run(folder, grid.settings.training) + edited_inputs(record, inputs)
        results.append(Result(**asdict(record.result), stale=bool(edits)))
    return ranked(results)


def as_json(results: list[Result]) -> bytes:
    text = json.dumps([asdict(result) for result in results], indent=2, ensure_ascii=False)
    return text.encode(errors="backslashreplace") + b"\n"


def write_results(folder: Path, results: list[Result]) -> None:
    """Replaces results.json and the heatmap, unless they are up to date."""
    path = folder / RESULTS
    heatmap = folder / HEATMAP
    content = as_json(results)
    is_current = path.exists() and path.read_bytes() == content
    if not is_current:
        heatmap.unlink(missing_ok=True)  # first, so that a kill cannot leave an old picture beside new results
        write_file(path, content)
    if results and not heatmap.exists():
        draw_heatmap(results, heatmap)
