"""Blends are weighted means of a run's init_from and its trained model. A run scores a few of them at its end.

Such a blend forgets less than the trained model, and often validates better too (Wortsman et al., 2022).
"""

from dataclasses import dataclass
from pathlib import Path

import torch

from harness.checkpoints.adapters import merged
from harness.checkpoints.blending import Term, weighted_sum
from harness.checkpoints.folders import SavedModel
from harness.checkpoints.models import find_model
from harness.checkpoints.tensors import Rows, load_tensors, model_tensors, stored_tensors
from harness.errors import UserError, note
from harness.runs.run import Run
from harness.tokenizer import load_tokenizer
from model import Transformer

BLEND_WEIGHTS = (0.0, 0.25, 0.5, 0.75)  # the trained model's share


@dataclass
class Line:
    """The blends between two models. Both stay on disk, so the device never holds a second model."""

    original: dict[str, Rows]
    trained: dict[str, Rows]  # with LoRA, only what has learned
    original_tokens: int  # the size of its vocabulary
    trained_tokens: int

    def load(self, model: Transformer, weight: float) -> None:
        """Sets the model to (1 - weight) * original + weight * trained."""
        trained = Term(weight, self.trained, self.trained_tokens)
        original = Term(1 - weight, self.original, self.original_tokens)
        weights = weighted_sum([trained, original])
        load_tensors(model_tensors(model), weights.items())


def load_folder(model: Transformer, folder: Path) -> None:
    """Sets the model to one that this run has saved."""
    load_tensors(model_tensors(model), stored_tensors(folder, "model"))


def line_from_original(run: Run, checkpoint: Path, fingerprint: str | None) -> Line | None:
    """Returns the line from init_from to the run's checkpoint, or None if that model is no longer to be had."""
    original = run.world.on_main(lambda: find_original(run, fingerprint))
    if original is None:
        return None
    start = run.world.main_first(original.weights)  # another node may have to download them
    trained = dict(stored_tensors(checkpoint, "model"))
    for name, tensor in trained.items():
        if ".adapter.b." in name:  # an adapter adds b a to its layer, so scaling b alone moves along the line
            start[name] = torch.zeros(tensor.shape)
    return Line(start, trained, original.tokenizer().vocab_size, load_tokenizer(checkpoint).vocab_size)


def find_original(run: Run, fingerprint: str | None) -> SavedModel | None:
    """Returns the model that the run started from, or None if it has since been moved, deleted or trained further."""
    name = run.draft.init_from
    try:
        original = run.base or merged(find_model(name))
        if original.fingerprint() == fingerprint:
            return original
        problem = "it is not known to be the model that the run started from"
    except UserError as error:
        problem = str(error).splitlines()[0]
    note(f"trying no blends with {name}: {problem}")
    return None
