"""LoRA and four-bit weights, which replace a model's linear layers from outside."""

from collections.abc import Mapping, Sequence
from types import ModuleType

import torch
from torch import Tensor, nn

from harness.checkpoints.tensors import Rows, local_rows
from harness.errors import UserError
from model import Linear, Transformer


class Adapter(nn.Module):
    """LoRA (Hu et al., 2021): a product of two thin matrices that is added to a frozen layer. It starts at 0."""

    def __init__(self, layer: Linear, rank: int, alpha: float) -> None:
        super().__init__()
        self.scale = alpha / rank
        self.a = nn.Linear(layer.in_features, rank, bias=False)
        self.b = nn.Linear(rank, layer.out_features, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.b(self.scale * self.a(x))


class AdaptedLinear(Linear):
    """A linear layer with an adapter beside it. Its own tensors keep their names."""

    def __init__(self, layer: Linear, rank: int, alpha: float) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False)
        self.weight = layer.weight
        self.bias = layer.bias
        self.adapter = Adapter(layer, rank, alpha)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + self.adapter(x)


def import_bitsandbytes() -> ModuleType:
    try:
        import bitsandbytes
    except ImportError:
        raise UserError('four-bit weights need bitsandbytes.\nRun: pip install -e ".[quantize]"') from None
    return bitsandbytes


def rounded_to_four_bits(weight: Tensor) -> Tensor:
    """Returns the values that a FourBitLinear multiplies by."""
    functional = import_bitsandbytes().functional
    packed, scales = functional.quantize_4bit(weight.float().contiguous(), quant_type="nf4")
    return functional.dequantize_4bit(packed, scales).reshape(weight.shape)


class FourBitLinear(nn.Module):
    """A linear layer whose weight is held in bitsandbytes' NF4, with the adapter that it had, if any."""

    def __init__(self, layer: Linear, weight: Tensor) -> None:
        super().__init__()
        bitsandbytes = import_bitsandbytes()
        self.packed, self.scales = bitsandbytes.functional.quantize_4bit(weight, quant_type="nf4")
        self.matmul = bitsandbytes.matmul_4bit
        self.dtype = weight.dtype
        self.bias = layer.bias
        self.adapter = layer.adapter if isinstance(layer, AdaptedLinear) else None

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype)
        bias = None if self.bias is None else self.bias.to(self.dtype)
        y = self.matmul(x, self.packed, self.scales, bias=bias)
        return y if self.adapter is None else y + self.adapter(x)


def linear_layers(model: nn.Module) -> dict[str, Linear]:
    """Returns the layers that LoRA and four bits replace: each `Linear` of model.py."""
    layers = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if type(module) in (Linear, AdaptedLinear):
            layers[name] = module
        elif isinstance(module, Linear):  # replacing it would drop whatever the subclass does
            problem = f"{name} is a {type(module).__name__}, which LoRA and quantize cannot replace"
            raise UserError(f"{problem}.\nMake it a module that holds a Linear, and not a subclass of one.")
    return layers


def add_adapters(model: Transformer, rank: int, alpha: float, train_embeddings: bool = False) -> None:
    """Freezes the model, and gives each linear layer an adapter. Untrained tokens need `train_embeddings`."""
    model.requires_grad_(False)
    adapted: dict[Linear, AdaptedLinear] = {}  # a layer that is used in two places stays one layer
    for name, layer in linear_layers(model).items():
        if layer not in adapted:
            adapted[layer] = AdaptedLinear(layer, rank, alpha)
        model.set_submodule(name, adapted[layer])
    if train_embeddings:
        for table in model.parameters(recurse=False):  # the embeddings and the head
            table.requires_grad = True


def train_only_rows(model: Transformer, optimizer: torch.optim.Optimizer, ids: Sequence[int]) -> None:
    """Before each update, zeroes the gradients of the embeddings and the head, apart from those of these tokens."""

    def mask_gradients(*_: object) -> None:
        for name, table in model.named_parameters(recurse=False):
            if table.grad is None:
                continue
            grad, first_row = local_rows(table.grad)
            rows = torch.arange(first_row, first_row + len(grad), device=grad.device)
            learns = torch.zeros_like(rows, dtype=torch.bool)
            for id in ids if name in ("embed", "head") else []:
                learns |= rows == id
            grad.mul_(learns[:, None])

    tables = set(model.parameters(recurse=False))
    for group in optimizer.param_groups:
        if tables.issuperset(group["params"]):  # weight decay would shrink the other rows too
            group["weight_decay"] = 0.0
    optimizer.register_step_pre_hook(mask_gradients)


def narrow_frozen_weights(model: Transformer, dtype: torch.dtype) -> None:
    """Converts the frozen matrices to `dtype` before they are loaded. Their products have no more precision."""
    for name in model.blanks():
        p = model.get_parameter(name)
        if not p.requires_grad:
            p.data = torch.empty_like(p, dtype=dtype)
            p.data[0, 0] = torch.nan  # the mark by which `model.blanks` knows that it is not filled yet


def quantize(model: Transformer, weights: Mapping[str, Rows], device: torch.device | str, dtype: torch.dtype) -> None:
    """Replaces the linear layers by four-bit ones with these weights. It converts one matrix at a time."""
    for name, layer in linear_layers(model).items():
        weight = weights[f"{name}.weight"][:].to(device, dtype)
        model.set_submodule(name, FourBitLinear(layer, weight))


def four_bit_weights(model: nn.Module) -> set[str]:
    """Returns the names of the saved weights that `quantize` has already taken in."""
    return {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, FourBitLinear)}
