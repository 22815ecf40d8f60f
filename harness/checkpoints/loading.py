"""Fills a model and an optimizer in place, a tensor at a time, so that a process holds only its own shards."""

from pathlib import Path

import torch
from torch import Tensor, nn

from harness.checkpoints.folders import SavedModel
from harness.checkpoints.probe import any_block
from harness.checkpoints.tensors import load_tensors, model_tensors, optimizer_tensors, stored_tensors
from harness.errors import UserError, note, warn
from harness.lora import four_bit_weights
from harness.settings import Config
from model import WEIGHT_INITS, Transformer


def load_weights(model: nn.Module, saved: SavedModel) -> list[str]:
    """Loads a saved model's tensors. Returns the names of those that it lacks, as after an edit to model.py."""
    weights = saved.weights()
    for name in four_bit_weights(model):
        del weights[name]
    lacking = load_tensors(model_tensors(model), weights.items())
    if "embed" in lacking:
        raise UserError(f"{saved.folder} has lost its weights.\nRestore the folder, or name another.")

    added = [any_block(name) for name in lacking if ".adapter." not in name]
    if added:
        note(f"not in the saved model, so starting from their own values: {', '.join(dict.fromkeys(added))}")
    return lacking


def fill_weights(model: Transformer, blanks: list[str], saved: SavedModel | None, cfg: Config) -> None:
    """Loads what `saved` has, and gives fresh values to the blank matrices that remain."""
    if saved is not None:
        lacking = load_weights(model, saved)
        blanks = [name for name in blanks if name in lacking]
    fresh = model.fresh_weights(blanks, WEIGHT_INITS[cfg.weight_init], cfg.seed)
    load_tensors(model_tensors(model), fresh)


def load_for_inference(model: Transformer, saved: SavedModel, device: torch.device | str, dtype: torch.dtype) -> None:
    """Moves a model that will not be trained to the device, in `dtype`, and loads it."""
    blanks = model.blanks()
    for p in model.parameters():  # buffers keep their precision, as they do in training
        p.data = p.data.to(device, dtype)
    model.to(device)
    lacking = load_weights(model, saved)
    for name in blanks:
        if name in lacking:
            raise UserError(f"{saved.folder} has no {name}.\nRestore the folder, or the model.py that trained it.")


def load_optimizer(optimizer: torch.optim.Optimizer, model: nn.Module, checkpoint: Path) -> None:
    """Loads the state of any torch optimizer."""
    stored = dict(stored_tensors(checkpoint, "optimizer"))
    if not optimizer.state:
        create_state(optimizer, model, {name.rpartition(".")[0] for name in stored})

    tensors = optimizer_tensors(model, optimizer)
    unused = [name for name in stored if name not in tensors]
    if unused:
        warn(f"the optimizer has changed: it has no use for {len(unused)} saved tensors, such as {unused[0]}")
    for name in unused:
        del stored[name]
    load_tensors(tensors, stored.items())

    for name, p in model.named_parameters():  # state that is a plain number was loaded into a temporary tensor
        state = optimizer.state.get(p, {})
        for key, value in state.items():
            if value is not None and not isinstance(value, Tensor):
                state[key] = type(value)(tensors[f"{name}.{key}"].item())


def create_state(optimizer: torch.optim.Optimizer, model: nn.Module, names: set[str]) -> None:
    """Makes an optimizer create its state, which most do in their first step, by a step with a rate of zero."""
    for name, p in model.named_parameters():
        if name in names and p.requires_grad:
            p.grad = torch.zeros_like(p)
    groups = optimizer.param_groups
    optimizer.param_groups = [group | {"lr": 0.0} for group in groups]
    optimizer.step()
    optimizer.param_groups = groups
    model.zero_grad()
