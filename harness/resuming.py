"""Taking up a run's folder: its lock, its newest whole checkpoint, and which settings may change on the way."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from harness import runs
from harness.checkpoints.saving import Checkpoint
from harness.errors import RunError, UserError, warn
from harness.files import read_json
from harness.processes import World
from harness.settings import Config
from harness.settings.cli import FIELDS
from harness.tokenizer import INFO

START_AGAIN = "Choose another --out_dir, or pass --overwrite to start again there."


@contextmanager
def lock_run(folder: Path, world: World) -> Iterator[None]:
    """Hold a run's folder. The system frees the lock of a process that dies, however it dies."""
    lock, made = FileLock(folder / ".lock"), not folder.exists()

    def acquire() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise UserError(
                f"another run is using {folder}.\nWait for it, stop it, or choose another --out_dir."
            ) from None
        runs.tidy(folder)

    world.on_main(acquire)
    try:
        yield
    finally:
        if (
            lock.is_locked and made and {path.name for path in folder.iterdir()} <= {".lock"}
        ):  # a mistake leaves no trace
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()


def find_checkpoint(folder: Path, cfg: Config) -> Checkpoint | None:
    """The newest whole checkpoint, or None for a run that may start from the beginning."""
    for name in ("best", "final"):
        if (folder / name).exists() and not (folder / name / INFO).is_file():
            raise UserError(f"nanomill did not write {folder / name}.\nMove it, or choose another --out_dir.")
    origin = Path(cfg.init_from).expanduser().resolve()
    if cfg.overwrite and cfg.pretrained and origin.exists() and origin.is_relative_to(folder.resolve()):
        raise UserError(f"--overwrite would delete {cfg.init_from}, its own start.\nChoose another --out_dir.")
    saved = [] if cfg.overwrite else runs.checkpoints(folder)
    if path := runs.newest_checkpoint(saved):
        settings = read_json(path / "config.json", runs.FORMAT)["model"]
        return Checkpoint(path, settings, read_json(path / "state.json", runs.FORMAT))
    if saved:
        raise RunError(f"every checkpoint in {folder} is damaged.\nRestore one from a backup. {START_AGAIN}")
    if cfg.init_from == "resume":
        cure = "Drop --overwrite." if cfg.overwrite else "Check --out_dir, or leave out --init_from=resume to start."
        raise UserError(f"there is no checkpoint to resume in {folder}.\n{cure}")
    if cfg.eval_only and not cfg.pretrained:
        raise UserError(f"there is no checkpoint to evaluate in {folder}.\nCheck --out_dir, or pass --init_from=MODEL.")
    if not cfg.overwrite and ((folder / "final").exists() or (folder / "config.json").exists()):
        raise UserError(f"{folder} holds a finished model but no checkpoint to go on from.\n{START_AGAIN}")
    return None


def changes(old: Mapping[str, Any], new: Mapping[str, Any], *sections: str) -> dict[str, str]:
    """Each key whose value differs, as "key old → new". With `sections`, only the settings in those."""
    keys = [key for key in new if not sections or FIELDS[key].metadata["section"] in sections]
    return {key: f"{key} {old[key]} → {new[key]}" for key in keys if key in old and old[key] != new[key]}


def refuse(checkpoint: Checkpoint, what: str) -> UserError:
    return UserError(f"cannot resume {checkpoint.folder} with {what}.\nRestore the setting. {START_AGAIN}")


def check_same_model(checkpoint: Checkpoint, cfg: Config, model: dict[str, Any]) -> None:
    """Refuse what the saved tensors and data position cannot serve."""
    old = checkpoint.settings | checkpoint.state["settings"]
    differences = changes(old, model | asdict(cfg))
    fixed = [*(["optimizer"] if cfg.pretrained else ["optimizer", "arch", "hrr_local_window"]), *model]
    if named := [
        differences[key] for key in fixed if key in differences and key not in ("dropout", "softcap", "vocab_size")
    ]:
        raise refuse(checkpoint, ", ".join(named))


def check_same_data(checkpoint: Checkpoint, cfg: Config, tokenizer: str, corpus: str) -> None:
    """Tokens are recognised by their fingerprints, wherever they are kept."""
    if (tokenizer, corpus) != (checkpoint.state["tokenizer"], checkpoint.state["corpus"]):
        named = ", ".join(changes(checkpoint.state["settings"], asdict(cfg), "Data").values())
        raise refuse(checkpoint, f"another corpus or tokenizer ({named or 'the text of its source has changed'})")


def warn_of_changes(checkpoint: Checkpoint, cfg: Config) -> None:
    old, new = checkpoint.state["settings"], asdict(cfg)
    changed = changes(old, new, "Length", "Batch", "Optimizer") | changes(
        old, {key: new[key] for key in ("seed", "dropout", "softcap")}
    )
    if changed:
        warn(f"resuming with changed settings: {', '.join(changed.values())}")


def set_aside_best(folder: Path) -> None:
    """A run that died before its first checkpoint starts again, but what it had reached is kept."""
    best = folder / "best"
    if best.is_dir() and (step := read_json(best / "config.json")["step"]):
        kept = best.with_name(f"best_at_{runs.step_name(step)}")
        warn(f"{folder} has no checkpoint, so the run starts again; its best model so far is now {kept}")
        shutil.rmtree(kept, ignore_errors=True)
        best.rename(kept)


def set_aside_newer(checkpoint: Checkpoint) -> None:
    """Checkpoints after the one being resumed are damaged. Renamed, they no longer push good ones out."""
    for folder in runs.checkpoints(checkpoint.folder.parent.parent):
        if runs.step_of(folder) > runs.step_of(checkpoint.folder):
            damaged = folder.with_suffix(".damaged")
            shutil.rmtree(damaged, ignore_errors=True)
            folder.rename(damaged)
