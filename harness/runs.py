"""The layout of a run folder: what nanomill writes there, and which checkpoints can be trusted."""

import json
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.errors import warn
from harness.files import draft_of, recover, remove, sha256

FORMAT = 1  # of model folders and checkpoints
MANIFEST = "sha256.json"  # a checkpoint's files and their hashes
EXPORTING = ".exporting"  # the model folder that an export in mid-run is made from


def step_name(step: int) -> str:
    return f"step_{step:06d}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step_"))


def checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    folders = [path for path in run.glob("checkpoints/step_*") if re.fullmatch(r"step_\d+", path.name)]
    return sorted(folders, key=step_of)


def is_whole(checkpoint: Path) -> bool:
    """Whether every file is as it was written. If not, say which is not."""
    name = MANIFEST
    try:
        hashes = json.loads((checkpoint / name).read_bytes())
        if "state.json" in hashes:
            for name, digest in hashes.items():
                if sha256(checkpoint / name) != digest:
                    break
            else:
                return True
    except (FileNotFoundError, ValueError, TypeError, AttributeError):
        pass
    warn(f"the checkpoint {checkpoint} is damaged: {name} is missing or has changed")
    return False


def newest_checkpoint(folders: Iterable[Path]) -> Path | None:
    return next((folder for folder in reversed(list(folders)) if is_whole(folder)), None)


def saved_settings(run: Path) -> dict[str, Any]:
    """The settings that a run was last started with, or none if it has no checkpoint."""
    for folder in reversed(checkpoints(run)):
        with suppress(OSError, ValueError, LookupError, TypeError):
            if json.loads((folder / MANIFEST).read_bytes())["state.json"] == sha256(folder / "state.json"):
                return json.loads((folder / "state.json").read_bytes())["given"]
    return {}


def tidy(run: Path) -> None:
    """Finish or undo what a kill cut short."""
    for parent, names in [
        ("", "best"),
        ("", "final"),
        ("checkpoints", "step_*"),
        ("export", "step_*"),
        ("export", "final"),
    ]:
        recover(run / parent, names)
    for folder in (run / EXPORTING, draft_of(run / EXPORTING)):
        shutil.rmtree(folder, ignore_errors=True)


def clear(run: Path) -> None:
    """Remove what nanomill wrote, and nothing else. Checkpoints go last, so a kill leaves a run that resumes."""
    for name in ("result.json", "loss.png", "metrics.jsonl"):
        (run / name).unlink(missing_ok=True)
    for folder in [run / "best", run / "final", run / "export" / "final", *run.glob("export/step_*")]:
        if (folder / "config.json").is_file() and re.fullmatch(r"best|final|step_\d+", folder.name):
            remove(folder)
    for folder in run.glob("checkpoints/step_*.damaged"):
        shutil.rmtree(folder)
    for folder in checkpoints(run):
        remove(folder)


def rotate(folder: Path, keep_last: int) -> None:
    for old in checkpoints(folder)[:-keep_last] if keep_last else []:
        with suppress(OSError):  # say, a reader holds it open on Windows: the next save tries again
            remove(old)
