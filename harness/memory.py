"""How much memory a run needs on each device, estimated from the shapes of the model's layers."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from harness.distributed import World
from harness.kernels import logit_rows
from harness.settings import Config
from harness.settings.defaults import micro_batches

GB = 1e9
RUNTIME = {"cpu": 0.45 * GB, "cuda": 1.0 * GB, "mps": 0.45 * GB}  # Python and torch; a GPU's context and kernels


def count(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def matrices(module: nn.Module) -> list[Tensor]:
    return [layer.weight for layer in module.modules() if isinstance(layer, nn.Linear)]


def optimizer_bytes(cfg: Config, model: nn.Module) -> int:
    """AdamW keeps two fp32 values for each weight that learns, and Muon one."""
    muon = count(p for p in matrices(model) if p.requires_grad) * (cfg.optimizer == "muon")
    return 8 * count(p for p in model.parameters() if p.requires_grad) - 4 * muon


def kept_bytes(block: nn.Module, config: dict[str, Any], length: int, device: str, dtype: torch.dtype) -> float:
    """What a block keeps of one token for the backward pass: mostly what enters and leaves its linear layers."""
    heads = (config["n_head"] + config["n_kv_head"]) * config["head_dim"]
    values = sum(sum(weight.shape) for weight in matrices(block)) + heads * (1 + config["qk_norm"])
    values += 4 * config["n_head"] * config["head_dim"] * (0 < config["window"] < length)  # copies of keys and values
    if device == "mps" or (device == "cpu" and config["dropout"]):  # attention is quadratic there
        values += 3 * config["n_head"] * min(length, 2 * config["window"] or length)
    wide = config["n_embd"] * (2 * config["norm_gain"] + 11 * (config["mixer"] != "attention"))  # in fp32
    return dtype.itemsize * values + 4 * (wide + 4 * config["n_hidden"] * (config["mlp"] == "phi4"))


def estimate(cfg: Config, world: World, model: nn.Module) -> dict[str, float]:
    """Bytes on each device. Gradients grow as activations go, so `total` can be less than the parts' sum."""
    config, device, size = vars(model.config), world.device.type, world.dtype.itemsize
    blocks, (rows, batches) = list(model.get_submodule("blocks").children()), micro_batches(cfg, world.size)
    shards, tokens = world.size if cfg.fsdp else 1, rows * cfg.context
    weights, optimizer = 4 * count(model.parameters()) / shards, optimizer_bytes(cfg, model) / shards
    kept = [tokens * kept_bytes(block, config, cfg.context, device, world.dtype) for block in blocks]
    held = 4 * tokens * config["n_embd"] * len(kept) + max(kept) if cfg.activation_checkpointing else sum(kept)
    casts = weights / 2 * (size < 4 and shards == 1 and not cfg.activation_checkpointing)
    activations = held + casts + max(kept)  # the last: gradients on their way through a block
    table, largest = config["vocab_size"] * config["n_embd"], max(count(block.parameters()) for block in blocks)
    head = 4 * table + 8 * min(tokens, logit_rows(device, config["vocab_size"])) * config["vocab_size"]
    exchange = (2 * largest * (size + 4) + table * size if shards > 1 else weights) * (world.size > 1)  # FSDP2's; DDP's
    other = RUNTIME[device] + head + exchange
    passes = weights + activations if batches > world.size else max(weights, activations)
    split = {"weights": weights, "gradients": weights, "optimizer": optimizer, "activations": activations}
    return split | {"other": other, "total": weights + optimizer + passes + other}


def remedy(cfg: Config, world: World, model: nn.Module, room: float) -> str:
    """Changes that keep a step's tokens as they are, added one by one until the run fits."""
    rows = cfg.rows_per_step
    changes: list[dict[str, Any]] = [
        {"batch_size": size, "gradient_accumulation_steps": rows // size}
        for size in range(cfg.batch_size - 1, 0, -1)
        if rows % (size * world.size) == 0
    ]
    changes += [{"activation_checkpointing": True}]
    changes += [{"fsdp": True, "processes": n} for n in range(max(2, world.size), 65) if rows % n == 0]
    for made in accumulate(changes, dict.__or__):
        n = made.get("processes", world.size)
        if (total := estimate(replace(cfg, **made), replace(world, size=n), model)["total"]) <= room:
            flags = " ".join(f"--{k}={v}" for k, v in made.items() if k != "processes" and v != getattr(cfg, k))
            return f"It would need {total / GB:.1f} GB with {flags}{f' on {n} devices' * (n > world.size)}."
    return "Lower --block_size, or choose a smaller model."
