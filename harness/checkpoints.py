"""Saving a run and taking it up again.

A checkpoint is a model folder, plus the optimizer's tensors, state.json and the hashes of them all.
"""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from harness import runs
from harness.cli import FIELDS
from harness.errors import RunError, UserError, warn
from harness.files import draft_of, publish, read_json, remove, sha256, write_json
from harness.models import SavedModel
from harness.processes import World
from harness.settings import Config
from harness.tensors import save_tensors
from harness.tokenizer import Tokenizer

START_AGAIN = "Choose another --out_dir, or pass --overwrite to start again there."


@dataclass
class Progress:
    """Where a run stands. With the seed, `position` also fixes the next batches and every random number."""

    step: int = 0  # updates made
    position: int = 0  # rows drawn, those of skipped steps included
    tokens: int = 0  # in the updates made
    skips: int = 0  # non-finite steps in a row
    reviewed: bool = False  # whether the evaluation, samples and export due at this step are done
    scores: dict[str, float | None] = field(default_factory=dict)  # of the latest evaluation
    best_val_loss: float | None = None
    first_perplexities: dict[str, float] = field(default_factory=dict)  # of eval_texts
    train_s: float = 0.0
    elapsed_s: float = 0.0
    wandb_id: str | None = None


@dataclass
class Checkpoint(SavedModel):
    state: dict[str, Any]

    def saved_settings(self) -> Config:
        return Config(**{key: value for key, value in self.state["settings"].items() if key in FIELDS})


@contextmanager
def lock_run(folder: Path, world: World) -> Iterator[None]:
    """Hold a run's folder. The system frees the lock of a process that dies, however it dies."""
    lock, made = FileLock(folder / ".lock"), not folder.exists()

    def acquire() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise UserError(f"another run is using {folder}.\nWait for it, stop it, or choose another --out_dir.") from None
        runs.tidy(folder)

    world.on_main(acquire)
    try:
        yield
    finally:
        if lock.is_locked and made and {path.name for path in folder.iterdir()} <= {".lock"}:  # a mistake leaves no trace
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()


def find_checkpoint(folder: Path, cfg: Config) -> Checkpoint | None:
    """The newest whole checkpoint, or None for a run that may start from the beginning."""
    saved = [] if cfg.overwrite else runs.checkpoints(folder)
    if path := runs.newest_checkpoint(saved):
        settings = read_json(path / "config.json", runs.FORMAT)["model"]
        return Checkpoint(path, settings, read_json(path / "state.json", runs.FORMAT))
    if saved:
        raise RunError(f"every checkpoint in {folder} is damaged.\nRestore one from a backup. {START_AGAIN}")
    if cfg.init_from == "resume":
        cure = "Drop --overwrite." if cfg.overwrite else "Check --out_dir, or leave out --init_from=resume to start."
        raise UserError(f"there is no checkpoint to resume in {folder}.\n{cure}")
    if not cfg.overwrite and ((folder / "final").exists() or (folder / "config.json").exists()):
        raise UserError(f"{folder} holds a finished model but no checkpoint to go on from.\n{START_AGAIN}")
    return None


def resumed_settings(cfg: Config, checkpoint: Checkpoint) -> Config:
    """A checkpoint beats `init_from`. With --init_from=resume, settings left at their defaults are the run's own."""
    saved, defaults = checkpoint.saved_settings(), Config()
    inherited = {"init_from": saved.init_from}
    if cfg.init_from == "resume":
        for key, setting in FIELDS.items():
            if setting.metadata["section"] != "Machine" and getattr(cfg, key) == getattr(defaults, key):
                inherited[key] = getattr(saved, key)
        for key in ("overwrite", "total_tokens" if cfg.max_iters is not None else "eval_only"):
            inherited.pop(key, None)
    return replace(cfg, **inherited)  # type: ignore[arg-type]


def changes(old: Mapping[str, Any], new: Mapping[str, Any], *sections: str) -> dict[str, str]:
    """Each key whose value differs, as "key old → new". With `sections`, only the settings in those."""
    keys = [key for key in new if not sections or FIELDS[key].metadata["section"] in sections]
    return {key: f"{key} {old[key]} → {new[key]}" for key in keys if key in old and old[key] != new[key]}


def refuse(checkpoint: Checkpoint, what: str) -> UserError:
    return UserError(f"cannot resume {checkpoint.folder} with {what}.\nRestore the setting. {START_AGAIN}")


def check_same_model(checkpoint: Checkpoint, cfg: Config, config: dict[str, Any], block_size: int) -> None:
    """Refuse what the saved tensors and data position cannot serve."""
    old = checkpoint.state["settings"] | checkpoint.settings | {"block_size": checkpoint.state["block_size"]}
    asked = changes(checkpoint.state["settings"], asdict(cfg), "Model").keys() | {"optimizer"}
    new = {key: getattr(cfg, key) for key in FIELDS if key in asked and getattr(cfg, key) is not None}
    new = new | config | new | {"block_size": block_size}  # what the user changed comes first, and wins
    free = ("dropout", "softcap", "vocab_size")
    if differences := [text for key, text in changes(old, new).items() if key not in free]:
        raise refuse(checkpoint, ", ".join(differences))


def check_same_data(checkpoint: Checkpoint, cfg: Config, tokenizer: Tokenizer, fingerprint: str) -> None:
    """Refuse other tokens, wherever they are kept, and warn of the changes that are allowed."""
    old, new = checkpoint.state["settings"], asdict(cfg)
    if tokenizer.fingerprint != checkpoint.state["tokenizer"] or fingerprint != checkpoint.state["corpus"]:
        differences = ", ".join(changes(old, new, "Data").values())
        raise refuse(checkpoint, f"another corpus or tokenizer ({differences or 'the text in source has changed'})")
    allowed = changes(old, new, "Length", "Batch", "Optimizer", "Model", "Run")
    if noted := [text for key, text in allowed.items() if FIELDS[key].metadata["names_run"] or "batch" in key or "accum" in key]:
        warn(f"resuming with changed settings (None is the default): {', '.join(noted)}")


def set_aside_newer(checkpoint: Checkpoint) -> None:
    """Checkpoints after the one being resumed are damaged. Renamed, they no longer push good ones out."""
    for folder in runs.checkpoints(checkpoint.folder.parent.parent):
        if runs.step_of(folder) > runs.step_of(checkpoint.folder):
            damaged = folder.with_suffix(".damaged")
            shutil.rmtree(damaged, ignore_errors=True)
            folder.rename(damaged)


def write_folder(
    folder: Path, world: World, tensors: Mapping[str, Mapping[str, Tensor]], describe: Callable[[Path], None], hashed: bool
) -> None:
    """Every process writes its tensors into one draft, rank 0 `describe`s them, and the draft takes the name."""
    draft = draft_of(folder)

    def write() -> dict[str, str]:
        paths = [path for stem, named in tensors.items() for path in save_tensors(named, draft, stem, world.rank)]
        return {path.name: sha256(path) for path in paths if hashed}

    def finish(hashes: dict[str, str]) -> None:
        describe(draft)
        if hashed:
            hashes |= {path.name: sha256(path) for path in draft.iterdir() if path.suffix != ".safetensors"}
            write_json(draft / runs.MANIFEST, dict(sorted(hashes.items())))
        publish(folder)

    try:
        world.on_main(lambda: draft.mkdir(parents=True))
        shares = world.on_all(write)
        world.on_main(lambda: finish({name: digest for share in shares for name, digest in share.items()}))
    finally:
        if world.rank == 0:  # on a full disk, half a checkpoint must not hold on to the space
            shutil.rmtree(draft, ignore_errors=True)


def save_model(
    folder: Path,
    world: World,
    model: Any,
    tokenizer: Tokenizer,
    step: int,
    optimizer: Mapping[str, Tensor] | None = None,
    state: dict[str, Any] | None = None,
) -> None:
    """Write a model folder or, given the optimizer's tensors and the run's state, a checkpoint."""

    def describe(draft: Path) -> None:
        tokenizer.save(draft)
        write_json(draft / "config.json", {"format": runs.FORMAT, "step": step, "model": asdict(model.config)})
        if state:
            write_json(draft / "state.json", {"format": runs.FORMAT, **state})

    write_folder(folder, world, {"model": model.state_dict(), "optimizer": optimizer or {}}, describe, hashed=bool(state))


def rotate(folder: Path, keep_last: int) -> None:
    for old in runs.checkpoints(folder)[:-keep_last] if keep_last else []:
        with suppress(OSError):  # say, a reader holds it open on Windows: the next save tries again
            remove(old)
