"""The weights that LoRA freezes, held in fewer bits."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.checkpoints.folders import SavedModel
from harness.checkpoints.models import lasting_record
from harness.distributed import World
from harness.errors import UserError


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


def shrink(model: Any, saved: SavedModel, world: World, run: Path) -> None:
    """Before a model with adapters is filled: its frozen matrices need no more precision than their products have."""
    base = saved.base if saved.settings.get("lora_rank") and saved.base else saved
    model.base = world.on_main(lambda: lasting_record(base, run))  # saved in place of them
    for p in map(model.get_parameter, model.blanks()):
        if not p.requires_grad:
            p.data = torch.empty_like(p, dtype=world.dtype)
            p.data[0, 0] = torch.nan  # still blank
    if model.config.quantize:
        quantize(model, saved, world.device, world.dtype)


def quantize(model: nn.Module, saved: SavedModel, device: torch.device | str, dtype: torch.dtype) -> None:
    """Swap the linear layers for four-bit ones. Only one matrix at a time is ever held in more."""
    weights = dict(saved.weights())
    for name in [name for name, layer in model.named_modules() if hasattr(layer, "adapter")]:
        model.set_submodule(name, FourBit(model.get_submodule(name), weights[f"{name}.weight"][:].to(device, dtype)))
