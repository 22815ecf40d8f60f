"""Finding a saved model by any of its names: a hub id, or a Hugging Face, model, checkpoint or run folder."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.errors import UserError, note
from harness.files import read_json
from harness.runs import FORMAT, checkpoints, is_whole, newest_checkpoint, step_of
from harness.settings import Config
from harness.tokenizer import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    from harness.checkpoints.tensors import Rows


@dataclass
class SavedModel:
    """One of our model folders. A checkpoint is one too, with more files in it."""

    folder: Path
    settings: dict[str, Any]  # the fields of model.py's ModelConfig

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder)

    def weights(self) -> Iterator[tuple[str, "Rows"]]:
        """The tensors under model.py's names, read only when sliced."""
        from harness.checkpoints.tensors import stored_tensors  # not at the top: preparing data needs no torch

        return stored_tensors(self.folder, "model")


def find_model(name: str) -> SavedModel:
    folder = Path(name).expanduser()
    if (folder / "checkpoints").is_dir() or (folder / "metrics.jsonl").exists() or (folder / "final").is_dir():
        folder = latest_in_run(folder)
    elif folder.parent.name == "checkpoints" and folder.is_dir() and not is_whole(folder):
        raise UserError(f"the checkpoint {folder} is damaged.\nName an earlier one, or the run's folder.")
    if (folder / "config.json").is_file():
        if "model_type" not in read_json(folder / "config.json"):
            config = read_json(folder / "config.json", FORMAT)
            return SavedModel(folder, config["model"])
    elif folder.exists():
        raise UserError(f"{name} holds no model: it has no config.json.\nName a run, checkpoint or model folder.")
    elif not re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", name) or ("/" in name and folder.parent.is_dir()):
        raise UserError(f"there is no folder {name}.\nName a run, checkpoint or model folder, or a hub id.")
    from harness.hf.importing import import_model

    return import_model(name)


def latest_in_run(run: Path) -> Path:
    """A run's final/, unless there is a newer good checkpoint."""
    final = run / "final"
    finished = read_json(final / "config.json", FORMAT)["step"] if final.is_dir() else -1
    newer = [folder for folder in checkpoints(run) if step_of(folder) > finished]
    for folder in (newest_checkpoint(newer), final, run / "best"):
        if folder and folder.is_dir():
            return folder
    raise UserError(f"the run in {run} has saved no model yet.\nWait for its first checkpoint, or train it again.")


def chosen_model(cfg: Config) -> SavedModel:
    """The model that a command is pointed at: by init_from, by out_dir, or else the newest run under out/."""
    run = Path(cfg.out_dir or "").expanduser()
    if cfg.pretrained and not (cfg.out_dir and ((run / "final").is_dir() or checkpoints(run))):
        return find_model(cfg.init_from)
    if cfg.out_dir:  # it beats init_from, which a run's config may set
        if not run.is_dir():
            raise UserError(f"there is no run folder {run}.\nCheck --out_dir, or leave it out for the newest run.")
        return find_model(cfg.out_dir)
    saves = [path for pattern in ("final", "best", "checkpoints") for path in Path("out").glob(f"*/{pattern}")]
    saves = [path for path in saves if any(path.glob("[!.]*"))]
    if not saves:
        raise UserError(
            "there is no trained run under out/.\nTrain one first, or pass --out_dir=RUN or --init_from=MODEL."
        )
    run = max(saves, key=lambda path: path.stat().st_mtime_ns).parent
    note(f"using the newest run, {run}")
    return find_model(str(run))
