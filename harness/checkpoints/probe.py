"""Tells whether today's code still computes what the code that trained a model did.

It goes by behaviour, not by text. A probe is the logits of a narrow copy of the model, with made-up weights, on made-up
tokens. That is quick at any size, and alike on every machine, whatever the run's device and precision were. Every model
folder stores one, so it must stay possible to work out the stored logits again: change nothing in `probe_logits`.

A probe misses an edit that acts only beyond LONGEST positions, or at a width above the narrow copy's.
"""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from harness.errors import UserError
from harness.files import Json, read_json_or_empty
from harness.lora import add_adapters
from harness.settings.schema import pick
from model import ModelConfig, Transformer

LONGEST = 1024  # tokens in a probe
TOLERANCE = 2e-3  # for logits of about 4. Summing in another order moves them by a hundredth of this


@dataclass
class Probe:
    model: ModelConfig  # the narrow copy's
    lora_rank: int
    lora_alpha: float
    tensors: list[str]  # those that were filled, with * for a block's number. Any added later keep their own values
    logits: list[float]

    def build(self) -> Transformer:
        model = Transformer(self.model, init=False)
        if self.lora_rank:
            add_adapters(model, self.lora_rank, self.lora_alpha)
        return model.eval()

    def todays_logits(self) -> list[float]:
        """Returns an empty list if the narrow copy does not run, as after an edit that assumes the model's width."""
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                return probe_logits(self.build(), self.tensors)
        except Exception:  # model.py is the user's, and may fail in any way
            return []

    def still_holds(self) -> bool:
        today = self.todays_logits()
        return len(today) == len(self.logits) and np.allclose(today, self.logits, rtol=0, atol=TOLERANCE)


def narrow_copy(config: ModelConfig) -> ModelConfig:
    """Returns a shape with the same layers and parts, but no wider than the default model, and of bounded length."""
    config = replace(config, vocab_size=min(config.vocab_size, 2048), bigram_rows=min(config.bigram_rows, 1021))
    if config.n_embd > 128:
        kv_heads = 4 if config.n_kv_head == config.n_head else 2
        config = replace(config, n_embd=128, n_head=4, n_kv_head=kv_heads, head_dim=32, n_hidden=384)
        if any(layer.mixer == "delta" for layer in config.layers()):  # its heads then follow the others
            config = replace(config, mixer_options=None)
    if config.block_size > LONGEST:
        config = replace(config, block_size=LONGEST, window=min(config.window, LONGEST // 2))
        if config.layer_pattern:
            config = replace(config, layer_pattern=[with_short_window(changes) for changes in config.layer_pattern])
    return config


def with_short_window(changes: Json) -> Json:
    return changes | {"window": min(changes["window"], LONGEST // 2)} if "window" in changes else changes


def any_block(name: str) -> str:
    """Returns a tensor's name with * in place of its block's number."""
    return re.sub(r"^blocks\.\d+", "blocks.*", name)


def made_up_values(name: str, shape: torch.Size) -> Tensor:
    """Returns values that depend only on the name and the shape. numpy promises never to change this generator."""
    generator = np.random.RandomState(zlib.crc32(name.encode()))
    noise = torch.tensor(generator.uniform(-1, 1, tuple(shape)))
    if name in ("embed", "place", "head"):
        return 0.7 * noise
    if len(shape) == 2:
        return noise * (3 / shape[1]) ** 0.5  # its outputs are as large as its inputs
    return 0.2 * noise if name.endswith("bias") else 1 + 0.5 * noise


def made_up_tokens(config: ModelConfig) -> Tensor:
    return torch.tensor(np.random.RandomState(0).randint(config.vocab_size, size=(1, config.block_size)))


def some_of(logits: Tensor) -> list[float]:
    """Returns the first four of (1, T, V) logits at positions 1, 3, 7 and so on."""
    positions = [2**power - 1 for power in range(1, logits.size(1).bit_length())]
    return [round(value, 4) for value in logits[0, positions, :4].flatten().tolist()]


@torch.no_grad()
def probe_logits(model: Transformer, tensors: Sequence[str]) -> list[float]:
    for name, tensor in model.state_dict().items():
        if any_block(name) in tensors and tensor.is_floating_point():
            tensor.copy_(made_up_values(name, tensor.shape))
    with torch.autocast("cpu", enabled=False):
        logits = model(made_up_tokens(model.config))
    return some_of(logits.nan_to_num())


def make_probe(model: Transformer, lora_rank: int, lora_alpha: float) -> Probe:
    """Returns the probe of a model that is being trained."""
    tensors = sorted({any_block(name) for name in model.state_dict()})
    probe = Probe(narrow_copy(model.config), lora_rank, lora_alpha, tensors, logits=[])
    return replace(probe, logits=probe.todays_logits())


def was_trained_by_other_code(folder: Path) -> bool:
    """Returns whether a model's probe now gives other logits. An imported model has no probe, nor has format 1."""
    stored = read_json_or_empty(folder / "config.json").get("probe")
    if not stored:
        return False
    probe = Probe(**stored | {"model": pick(ModelConfig, stored["model"])})
    return not probe.still_holds()


def check_same_code(folder: Path) -> None:
    """Refuses a model that today's code would turn into another."""
    if not was_trained_by_other_code(folder):
        return
    problem = f"{folder} was trained by code that computed something else than today's does"
    source = source_of(folder)
    if source is None:
        raise UserError(f"{problem}.\nUndo the edit, or use the copy of the source in its run's code/.")
    cure = f"The code that trained it is in {source}. Put that back, or sample with it:"
    raise UserError(f"{problem}.\n{cure} python {source / 'sample.py'} {folder}")


def source_of(folder: Path) -> Path | None:
    """Returns the copy of the source that wrote a model folder, if that still lies in its run."""
    run = folder.parent.parent if folder.parent.name == "checkpoints" else folder.parent
    step = read_json_or_empty(folder / "config.json")["step"]
    for copy in sorted(run.glob("code_until_step_*")):
        last_step = int(copy.name.removeprefix("code_until_step_").rstrip("_"))
        if step <= last_step:
            return copy
    return run / "code" if (run / "code").is_dir() else None
