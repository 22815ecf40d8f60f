"""A LoRA run's model folders, which hold only what learns, and name the base model that has the rest."""

import os
import shutil
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from torch import Tensor

from harness.checkpoints.folders import SavedModel
from harness.checkpoints.tensors import Rows, StoredTensor
from harness.files import MANIFEST, Json, new_folder, own_files
from harness.hf.importing import ImportedModel
from harness.lora import rounded_to_four_bits


@dataclass
class BaseReference:
    """What an adapter's base model is, and where it was. Any copy with this fingerprint serves."""

    name: str  # a hub id, or an absolute path
    fingerprint: str
    revision: str | None = None  # on the hub
    relative_path: str | None = None  # from the adapter's folder, which survives moving the two together


@dataclass
class Lora:
    rank: int
    alpha: float
    quantize: str | None
    base: BaseReference

    @classmethod
    def from_json(cls, stored: Json) -> "Lora":
        return cls(stored["rank"], stored["alpha"], stored["quantize"], BaseReference(**stored["base"]))

    def to_json(self, folder: Path) -> Json:
        """Returns the `lora` entry for the config.json of a model folder."""
        stored = asdict(self)
        base = Path(self.base.name)
        folder = folder.resolve()
        if base.is_absolute() and base.anchor == folder.anchor:  # Windows has no path from one drive to another
            stored["base"]["relative_path"] = Path(os.path.relpath(base, folder)).as_posix()
        return stored


@dataclass
class AdaptedModel(SavedModel):
    """A model folder with adapters. Its weights are its base's, and the adapters' beside them."""

    lora: Lora
    base: SavedModel

    def weights(self) -> dict[str, Rows]:
        return self.base.weights() | super().weights()


@dataclass
class MergedModel(SavedModel):
    """An adapted model as a plain one. Each adapter is added to its matrix as that is read.

    If the run held the matrix in four bits, it is first rounded to them: the adapter was trained beside those values.
    """

    adapted: AdaptedModel

    def weights(self) -> dict[str, Rows]:
        weights = self.adapted.weights()
        lora = self.adapted.lora
        layers = [name.removesuffix(".adapter.a.weight") for name in weights if ".adapter.a." in name]
        for layer in layers:
            a = weights.pop(f"{layer}.adapter.a.weight")[:]
            b = weights.pop(f"{layer}.adapter.b.weight")[:] * lora.alpha / lora.rank
            matrix = weights[f"{layer}.weight"]
            assert isinstance(matrix, StoredTensor)
            changes = matrix.changes
            if lora.quantize:
                changes += (rounded_to_four_bits,)
            changes += (partial(plus_product, b, a),)
            weights[f"{layer}.weight"] = replace(matrix, changes=changes)
        return weights

    def fingerprint(self) -> str:
        return self.adapted.fingerprint()


def plus_product(b: Tensor, a: Tensor, matrix: Tensor) -> Tensor:
    return matrix + b @ a


def merged(saved: SavedModel) -> SavedModel:
    """Returns a model without adapters that computes what this one does."""
    if isinstance(saved, AdaptedModel):
        return MergedModel(saved.folder, saved.settings, saved)
    return saved


def reference_to(base: SavedModel, fingerprint: str) -> BaseReference:
    if isinstance(base, ImportedModel) and base.revision:
        return BaseReference(base.name, fingerprint, base.revision)
    return BaseReference(str(base.folder.resolve()), fingerprint)


def copy_name(fingerprint: str) -> str:
    """Returns the name of a base model's copy, in the folder of a run that adapts it."""
    return f"base_{fingerprint[:8]}"


def copied_models(base: SavedModel) -> list[SavedModel]:
    """Returns the models that `keep_a_copy` copies."""
    below = copied_models(base.adapted.base) if isinstance(base, MergedModel) else []
    return [*below, base] if own_files(base.folder) else below


def keep_a_copy(base: SavedModel, fingerprint: str, run: Path) -> None:
    """Copies a base model into the run if nanomill wrote it, since its own run may replace it or rotate it away."""
    if isinstance(base, MergedModel):  # itself an adapter, so its base is needed too
        keep_a_copy(base.adapted.base, base.adapted.lora.base.fingerprint, run)
    copy = run / copy_name(fingerprint)
    names = own_files(base.folder) - {MANIFEST}
    if not names or base.folder.resolve() == copy.resolve():
        return
    with new_folder(copy) as draft:  # an earlier copy must be damaged, or it would have been the base
        for name in names:
            shutil.copy(base.folder / name, draft)
