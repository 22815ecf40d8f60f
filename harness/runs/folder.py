"""Looks after a run's folder. nanomill replaces or deletes only what it wrote there."""

import re
from pathlib import Path

from harness.checkpoints.folders import EXPORTING, checkpoints, saved_result, step_name, step_of
from harness.errors import UserError, warn
from harness.files import own_files, read_json, read_json_or_empty, recover, remove_own
from harness.report.metrics import is_our_log
from harness.runs.code import is_our_copy, remove_code
from harness.runs.record import RECORD

# The model folders that a run writes. Checkpoints, and what they need, come last, so that a kill in the middle of
# `clear` leaves a run that resumes.
MODEL_FOLDERS = (
    "best",
    "final",
    "export/best",
    "export/final",
    "export/step_*",
    EXPORTING,
    "checkpoints/step_*",
    "base_*",
)
OUR_NAMES = re.compile(r"best|final|step_\d+(\.damaged_*)?|base_[0-9a-f]{8}")  # not a copy that the user has named


def tidy(run: Path) -> None:
    """Finishes or undoes what a kill cut short."""
    for pattern in MODEL_FOLDERS:
        path = run / pattern
        recover(path.parent, path.name)


def model_folders(run: Path) -> list[Path]:
    folders = []
    for pattern in MODEL_FOLDERS:
        folders += sorted(run.glob(pattern))
    return folders


def check_ownership(run: Path) -> None:
    """Refuses a folder in which the run would have to replace somebody else's files."""
    log = run / "metrics.jsonl"
    has_run = (log.exists() and is_our_log(log)) or bool(checkpoints(run))
    is_ours = {
        "metrics.jsonl": is_our_log(log),
        "result.json": bool(saved_result(run)),
        "loss.png": has_run,
        RECORD: read_json_or_empty(run / RECORD).keys() >= {"given", "settings", "code"},
    }
    others = [run / name for name, ours in is_ours.items() if not ours and (run / name).is_file()]
    code = run / "code"
    if code.is_file() or (any(code.glob("*")) and not is_our_copy(code)):
        others.append(code)
    for folder in model_folders(run):
        if own_files(folder) or not OUR_NAMES.fullmatch(folder.name):
            continue
        if folder in (run / "best", run / "final") and not has_run:
            others.append(folder)
        others += folder.glob("config.json")
    if others:
        raise UserError(f"nanomill did not write {others[0]}.\nMove it, or choose another --out_dir.")


def clear(run: Path) -> None:
    """Removes what nanomill wrote, and nothing else."""
    check_ownership(run)
    for name in ("result.json", "loss.png", "metrics.jsonl"):
        (run / name).unlink(missing_ok=True)
    for folder in model_folders(run):
        if OUR_NAMES.fullmatch(folder.name):
            remove_own(folder)
    for folder in list(run.glob("code*")):
        if re.fullmatch(r"code(_until_step_\d+_*)?", folder.name):
            remove_code(folder)
    (run / RECORD).unlink(missing_ok=True)


def set_aside(folder: Path, name: str) -> Path:
    """Renames a folder, adding underscores to the name until it is free."""
    while folder.with_name(name).exists():
        name += "_"
    return folder.rename(folder.with_name(name))


def set_aside_best(run: Path, reason: str) -> None:
    """Renames best/ when its score can no longer be compared, so that the next evaluation does not replace it."""
    config = run / "best/config.json"
    step = read_json(config)["step"] if config.is_file() else 0
    if step:
        kept = set_aside(run / "best", f"best_at_{step_name(step)}")
        warn(f"{reason}; its best model so far is now {kept}")


def set_aside_damaged(run: Path, resumed_step: int) -> None:
    """Renames the checkpoints after the one being resumed. They are damaged, and must not push good ones out."""
    for folder in checkpoints(run):
        if step_of(folder) > resumed_step:
            set_aside(folder, f"{folder.name}.damaged")


def set_aside_code(run: Path, step: int) -> None:
    """Keeps the source that made a run up to this step, when it goes on with edited code."""
    if is_our_copy(run / "code"):
        set_aside(run / "code", f"code_until_{step_name(step)}")
