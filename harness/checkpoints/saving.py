"""Writing model folders and checkpoints, from one process or many.

A checkpoint is a model folder, plus the optimizer's tensors, state.json and the hashes of them all.
"""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from harness import runs
from harness.checkpoints.models import SavedModel
from harness.checkpoints.tensors import save_tensors
from harness.files import draft_of, publish, sha256, write_json
from harness.processes import World
from harness.tokenizer import Tokenizer


@dataclass
class Progress:
    """Where a run stands. With the seed, `position` also fixes the next batches and every random number."""

    step: int = 0  # updates made
    position: int = 0  # rows drawn, those of skipped steps included
    tokens: int = 0  # in the updates made
    skips: int = 0  # non-finite steps in a row
    reviewed: bool = False  # whether the evaluation, samples and export due at this step are done
    scores: dict[str, float | None] = field(default_factory=dict)  # of the latest evaluation
    scored_step: int | None = None
    best_val_loss: float | None = None
    first_perplexities: dict[str, float | None] = field(default_factory=dict)  # of eval_texts
    train_s: float = 0.0
    elapsed_s: float = 0.0
    wandb_id: str | None = None


@dataclass
class Checkpoint(SavedModel):
    state: dict[str, Any]


def write_folder(
    folder: Path,
    world: World,
    tensors: Mapping[str, Mapping[str, Tensor]],
    describe: Callable[[Path], None],
    hashed: bool,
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

    write_folder(
        folder, world, {"model": model.state_dict(), "optimizer": optimizer or {}}, describe, hashed=bool(state)
    )
