"""A saved model, and the names of the checkpoints and the result in a run's folder."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from harness.checkpoints.tensors import Rows, StoredTensor, stored_tensors
from harness.errors import UserError
from harness.files import Json, is_whole, own_files, read_json_or_empty, sha256, short_hash
from harness.settings.schema import pick, settings_of
from harness.tokenizer import Tokenizer, load_tokenizer
from model import ModelConfig

EXPORTING = ".exporting"  # the model folder that an export in mid-run is made from


@dataclass
class SavedModel:
    """One of our model folders. Its subclasses read other kinds of model as if they were one."""

    folder: Path
    settings: Json  # the fields of model.py's ModelConfig

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder)

    def weights(self) -> dict[str, Rows]:
        """Returns the tensors under model.py's names. They are read only when they are sliced."""
        return dict(stored_tensors(self.folder, "model"))

    def config(self) -> ModelConfig:
        """Returns its shape. A field that model.py no longer has can be dropped only if it was off."""
        known = settings_of(ModelConfig)
        gone = [f"{key}={value}" for key, value in self.settings.items() if value and key not in known]
        if gone:
            raise UserError(f"{self.folder} has {', '.join(gone)}, which ModelConfig lacks.\nRestore its model.py.")
        return pick(ModelConfig, self.settings)

    def fingerprint(self) -> str:
        """Returns a hash of the files that hold its weights, by which it is known wherever it is kept."""
        paths: set[Path] = set()
        for tensor in self.weights().values():
            if isinstance(tensor, StoredTensor):
                paths.update(piece.path for piece in tensor.pieces)
        hashes = sorted(sha256(path) for path in paths)
        return short_hash("".join(hashes), 32)


def step_name(step: int) -> str:
    return f"step_{step:06d}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step_"))


def checkpoints(run: Path) -> list[Path]:
    """Returns the checkpoints that nanomill wrote in a run, the oldest first."""
    folders = [path for path in run.glob("checkpoints/step_*") if re.fullmatch(r"step_\d+", path.name)]
    return sorted(filter(own_files, folders), key=step_of)


def checkpoint_at(run: Path, step: int) -> Path | None:
    """Returns the newest checkpoint up to this step."""
    earlier = [folder for folder in checkpoints(run) if step_of(folder) <= step]
    return earlier[-1] if earlier else None


def has_whole_model(folder: Path) -> bool:
    """Returns whether nanomill has written a model there, and it is undamaged. Damage is warned of."""
    return bool(own_files(folder)) and is_whole(folder)


def newest_whole(folders: Iterable[Path]) -> Path | None:
    """Returns the last of these checkpoints that is not damaged."""
    for folder in reversed(list(folders)):
        if is_whole(folder):
            return folder
    return None


def saved_result(run: Path) -> Json:
    """Returns what result.json holds, or nothing if nanomill wrote none."""
    result = read_json_or_empty(run / "result.json")
    is_ours = result.keys() >= {"steps", "val_bpb", "train_s"}
    return result if is_ours else {}
