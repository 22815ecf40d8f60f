"""LoRA's frozen half: the base model that an adapter's folder names, held in fewer bits, and merged with it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.checkpoints.folders import SavedModel
from harness.errors import UserError
from harness.files import sha256
from harness.hf.importing import ImportedModel
from harness.settings.cli import digest


class Merged(SavedModel):
    """`base`, a model with adapters, as a plain one. They are added to each matrix as it is read."""

    def weights(self) -> Iterator[tuple[str, Any]]:
        assert self.base
        tensors, settings = dict[str, Any](self.base.weights()), self.base.settings
        for layer in [name.removesuffix(".adapter.a.weight") for name in tensors if ".adapter.a." in name]:
            a, b = (tensors.pop(f"{layer}.adapter.{half}.weight")[:] for half in "ab")
            added = (*tensors[f"{layer}.weight"].added, (b * settings["lora_alpha"] / settings["lora_rank"], a))
            tensors[f"{layer}.weight"] = replace(tensors[f"{layer}.weight"], added=added)
        return iter(tensors.items())


def merged(saved: SavedModel) -> SavedModel:
    plain = saved.settings | {"lora_rank": 0, "quantize": None}
    return Merged(saved.folder, plain, base=saved) if saved.settings.get("lora_rank") else saved


def base_record(base: SavedModel) -> dict[str, str]:
    """Where a model is, and a fingerprint of its files."""
    tensors: Any = dict(base.base.weights() if base.base else base.weights())
    hashes = sorted(map(sha256, {path for tensor in tensors.values() for path, _, _ in tensor.pieces}))
    name = base.name if isinstance(base, ImportedModel) and not Path(base.name).expanduser().exists() else ""
    return {"name": name or str(base.folder.resolve()), "fingerprint": digest("".join(hashes), 32)}


class FourBit(nn.Module):
    """Stands in for one of model.py's linear layers, with its weight in bitsandbytes' NF4."""

    def __init__(self, layer: Any, weight: Tensor) -> None:
        super().__init__()
        try:
            import bitsandbytes
        except ImportError:
            raise UserError('quantize needs bitsandbytes.\nRun: pip install -e ".[quantize]"') from None
        self.packed, self.scales = bitsandbytes.functional.quantize_4bit(weight, quant_type="nf4")
        self.product, self.dtype = bitsandbytes.matmul_4bit, weight.dtype
        self.bias, self.adapter = layer.bias, layer.adapter

    def forward(self, x: Tensor) -> Tensor:
        x, bias = x.to(self.dtype), None if self.bias is None else self.bias.to(self.dtype)
        y = self.product(x, self.packed, self.scales, bias=bias)
        return y + self.adapter(x) if self.adapter else y


def shrink_frozen(model: Any, saved: SavedModel, device: torch.device, dtype: torch.dtype) -> None:
    """Before a model with adapters is filled: its frozen matrices need no more precision than their products have."""
    model.base = base_record(saved.base if saved.settings.get("lora_rank") and saved.base else saved)
    for p in map(model.get_parameter, model.blanks()):
        if not p.requires_grad:
            p.data = torch.empty_like(p, dtype=dtype)
            p.data[0, 0] = torch.nan  # still blank
    if model.config.quantize:
        quantize(model, saved, device, dtype)


def quantize(model: nn.Module, saved: SavedModel, device: torch.device | str, dtype: torch.dtype) -> None:
    """Swap the linear layers for four-bit ones. Only one matrix at a time is ever held in more."""
    weights = dict(saved.weights())
    for name in [name for name, layer in model.named_modules() if hasattr(layer, "adapter")]:
        model.set_submodule(name, FourBit(model.get_submodule(name), weights[f"{name}.weight"][:].to(device, dtype)))
