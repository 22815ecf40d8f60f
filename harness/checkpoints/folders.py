"""The layout of a run's folder, and of the model folders and checkpoints in it. Reading them needs no torch."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from harness.errors import UserError, note
from harness.files import MANIFEST, is_whole, own_files, read_json, sha256
from harness.settings import MODEL_KEYS
from harness.tokenizer import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    import torch
    from torch import nn

    from harness.checkpoints.tensors import Rows

FORMAT = 1  # of model folders and checkpoints
EXPORTING = ".exporting"  # the model folder that an export in mid-run is made from


class Tokens(Protocol):
    """What saving and resuming need of data.py's Corpus."""

    tokenizer: Tokenizer
    fingerprint: str

    def check_length(self) -> None: ...

    def bookmarks(self, n: int) -> list[Any]: ...


@dataclass
class SavedModel:
    """One of our model folders."""

    folder: Path
    settings: dict[str, Any]  # the fields of model.py's ModelConfig
    base: "SavedModel | None" = field(default=None, kw_only=True)  # of an adapter: what has the other tensors
    grown: dict[str, Any] = field(default_factory=dict, kw_only=True)  # tensors to load in place of its own

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder)

    def weights(self) -> Iterator[tuple[str, "Rows"]]:
        """The tensors under model.py's names, read only when sliced."""
        from harness.checkpoints.tensors import stored_tensors

        return iter(dict([*(self.base.weights() if self.base else ()), *stored_tensors(self.folder, "model")]).items())

    def model_settings(self) -> dict[str, Any]:
        """`settings`, less those that model.py no longer has. That loses nothing only if they were off."""
        if gone := [f"{key}={value}" for key, value in self.settings.items() if value and key not in MODEL_KEYS]:
            raise UserError(f"{self.folder} has {', '.join(gone)}, which ModelConfig lacks.\nRestore its model.py.")
        return {key: value for key, value in self.settings.items() if key in MODEL_KEYS}

    def grow(self, tokenizer: Tokenizer) -> None:
        """Rows for the tokens that `tokenizer` adds: each is read as its last piece is, and predicted as its first."""
        import torch

        if self.settings.get("bigram_rows"):
            raise UserError(f"{self.folder} has bigram_rows, which new ids would scramble.\nLeave out --extend_vocab.")
        old, weights = self.tokenizer(), dict(self.weights())
        tokens = map(tokenizer.spelling, range(old.vocab_size, tokenizer.vocab_size))
        pieces = [[piece.id for piece in old.backend.model.tokenize(token)] for token in tokens]
        for name in weights.keys() & {"embed", "head"}:
            rows, used = weights[name][:].float(), slice(1) if name == "head" else slice(-1, None)
            new = [rows[ids[used] if "head" in weights else ids].mean(dim=0)[None] for ids in pieces]  # if tied, all
            self.grown[name] = torch.cat([rows[: old.vocab_size], *new, rows[tokenizer.vocab_size :]])

    def load_into(self, model: "nn.Module") -> list[str]:
        """Fill a model's tensors. Returns the names of those that model.py has gained since, which are left alone."""
        from harness.checkpoints.tensors import load_tensors, model_tensors

        weights = (dict(self.weights()) | self.grown).items()
        held = {f"{name}.weight" for name, layer in model.named_modules() if hasattr(layer, "packed")}  # in four bits
        new = load_tensors(model_tensors(model), (item for item in weights if item[0] not in held), partial=True)
        if "embed" in new:
            raise UserError(f"{self.folder} has lost its weights.\nRestore the folder, or name another.")
        if names := ", ".join({re.sub(r"^blocks\.\d+", "blocks.*", n): 0 for n in new if ".adapter." not in n}):
            note(f"not in the saved model, so starting from their own values: {names}")
        return new

    def fill(self, model: "nn.Module", needed: list[str], device: "torch.device | str", dtype: "torch.dtype") -> None:
        """Move a model that will not be trained, and load it. The `needed` tensors have no values of their own."""
        for p in model.parameters():  # buffers keep their precision, as they do in training
            p.data = p.data.to(device, dtype)
        if lacking := sorted(set(self.load_into(model.to(device))) & set(needed)):
            raise UserError(f"{self.folder} has no {lacking[0]}.\nRestore the folder, or the model.py that trained it.")


@dataclass
class Checkpoint(SavedModel):
    """A model folder, plus the optimizer's tensors and state.json."""

    state: dict[str, Any]

    def progress(self) -> dict[str, Any]:
        """The fields of train.py's TrainState: the reverse of what `saving.save_checkpoint` does."""
        fields = self.state["progress"] | {key: self.state[key] for key in ("scaler", "epoch_rows")} | {"saved": True}
        return {"evaluated" if key == "reviewed" else key: value for key, value in fields.items()}


def step_name(step: int) -> str:
    return f"step_{step:06d}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step_"))


def checkpoints(run: Path) -> list[Path]:
    """Ours, oldest first."""
    folders = [path for path in run.glob("checkpoints/step_*") if re.fullmatch(r"step_\d+", path.name)]
    return sorted(filter(own_files, folders), key=step_of)


def newest_checkpoint(folders: Iterable[Path]) -> Path | None:
    return next((folder for folder in reversed(list(folders)) if is_whole(folder)), None)


def saved_state(run: Path) -> dict[str, Any]:
    """The newest state.json that is whole, without hashing the weights beside it. Empty if there is none."""
    for folder in reversed(checkpoints(run)):
        with suppress(OSError, UserError):
            if read_json(folder / MANIFEST).get("state.json") == sha256(folder / "state.json"):
                return read_json(folder / "state.json", FORMAT)
    return {}


def saved_result(run: Path) -> dict[str, Any]:
    """What result.json holds, if nanomill wrote one."""
    with suppress(UserError):
        if (result := read_json(run / "result.json")).keys() >= {"steps", "val_bpb", "train_s"}:
            return result
    return {}
