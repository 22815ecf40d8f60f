"""Counts a model's parameters and FLOPs, on a blank copy of it that takes next to no memory."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from harness.families.qwen3_5 import CHUNK, Options
from harness.lora import add_adapters
from harness.settings import Config
from model import Transformer


@dataclass
class ModelSize:
    """Counts of values. A "hidden matrix" is the weight of a linear layer, apart from LoRA's adapters."""

    params: int
    trained: int  # the parameters that learn
    trained_matrices: int  # those of them that Muon would take
    hidden_matrices: int
    block_params: int  # in the largest block
    inputs_and_outputs: list[int]  # of each block's hidden matrices, for one token
    flops_per_token: int


def count(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def matrices(module: nn.Module, with_adapters: bool) -> list[Tensor]:
    found: list[Tensor] = []
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Linear) and (with_adapters or ".adapter." not in name):
            found.append(layer.weight)
    return found


def flops_per_token(model: Transformer, length: int) -> int:
    """Returns the FLOPs of a forward and a backward pass over rows of this length, counted as in PaLM's appendix B."""
    multiplied = [model.embed]  # it has the head's size
    multiplied += [p for name, p in model.blocks.named_parameters() if not name.endswith(".values")]
    flops = 0
    for p in multiplied:
        products = 3 if p.requires_grad else 2  # a frozen weight needs no gradient of its own
        flops += 2 * products * p.numel()
    for layer in model.config.layers():
        if layer.mixer == "delta":  # three products with its state, and about five within a chunk
            options = Options.of(layer)
            flops += 6 * options.value_channels * (3 * options.linear_key_head_dim + 5 * CHUNK)
        else:
            flops += 12 * layer.n_head * layer.head_dim * min(length, layer.window or length)
    return flops


def inputs_and_outputs(block: nn.Module) -> int:
    return sum(sum(weight.shape) for weight in matrices(block, with_adapters=False))


def model_size(cfg: Config) -> ModelSize:
    with torch.device("meta" if cfg.dry_run else "cpu"):  # a plan may be for a model beyond even the address space
        model = Transformer(cfg.model, init=False)
        if cfg.lora_rank:
            add_adapters(model, cfg.lora_rank, cfg.lora_alpha, cfg.trains_embeddings)
    trained = [p for p in model.parameters() if p.requires_grad]
    trained_matrices = [p for p in matrices(model, with_adapters=True) if p.requires_grad]
    return ModelSize(
        params=count(model.parameters()),
        trained=count(trained),
        trained_matrices=count(trained_matrices),
        hidden_matrices=count(matrices(model, with_adapters=False)),
        block_params=max(count(block.parameters()) for block in model.blocks),
        inputs_and_outputs=[inputs_and_outputs(block) for block in model.blocks],
        flops_per_token=flops_per_token(model, cfg.block_size),
    )
