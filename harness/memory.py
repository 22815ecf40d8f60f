"""How much memory a run needs on each device, estimated from the shapes of the model's layers."""

from collections.abc import Iterable
from dataclasses import replace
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
    """Bytes on each device. `total` is the highest of three moments, so it can be less than the parts' sum."""
    config, device, half = vars(model.config), world.device.type, world.dtype != torch.float32
    blocks, params = list(model.get_submodule("blocks").children()), count(model.parameters())
    rows, batches = micro_batches(cfg, world.size)
    shards, tokens = world.size if cfg.fsdp else 1, rows * cfg.context
    weights, optimizer = 4 * params / shards, optimizer_bytes(cfg, model) / shards
    table, block = config["vocab_size"] * config["n_embd"], max(count(block.parameters()) for block in blocks)

    kept = [tokens * kept_bytes(block, config, cfg.context, device, world.dtype) for block in blocks]
    stream, one_block = 4 * tokens * config["n_embd"], max(kept)
    held = stream * len(kept) + one_block if cfg.activation_checkpointing else sum(kept)
    casts = 2 * (block if cfg.activation_checkpointing or shards > 1 else params) * half
    activations = held + casts + 4 * stream + one_block  # the last: gradients on their way through a block

    logits = min(tokens, logit_rows(device, config["vocab_size"])) * config["vocab_size"] * (4 + 4 * half)
    tables = table * (2 - config["tie_embeddings"])
    gathered = (tables + 2 * block) * (world.dtype.itemsize + 4) * (shards > 1)  # FSDP2's weights and gradients
    sizes = [p.numel() for p in matrices(model)]  # Muon holds five copies of its largest batch of matrices
    muon = 5 * 4 * max(max(size, min(2**24, size * sizes.count(size))) for size in sizes) * (cfg.optimizer == "muon")
    earlier = weights * (batches > world.size) + weights * (world.size > shards)  # accumulated; DDP's buckets
    waiting = activations - one_block * (1 + cfg.activation_checkpointing)  # while the head works
    peak = max(
        earlier + 4 * table + max(activations, waiting + max(logits, 4 * table)),  # as the backward pass starts
        weights + 4 * table * (batches > world.size) + max(one_block, 4 * table * config["tie_embeddings"]),  # ends
        weights + muon,  # in the optimizer's step
    )
    total = RUNTIME[device] + weights + optimizer + gathered + peak
    split = {"weights": weights, "gradients": weights, "optimizer": optimizer, "activations": activations}
    return split | {"other": max(RUNTIME[device], total - sum(split.values())), "total": total}


def remedy(cfg: Config, world: World, model: nn.Module, room: float) -> str:
    """Changes that keep a step's tokens as they are, added one by one until the run fits."""
    rows, batches = micro_batches(cfg, world.size)
    changes: list[dict[str, Any]] = [
        {"batch_size": size, "gradient_accumulation_steps": batches * rows // size}
        for size in range(rows - 1, 0, -1)
        if rows % size == 0
    ]
    changes += [{"activation_checkpointing": True}] + [{"fsdp": True}] * (world.size > 1)
    changes += [{"fsdp": True, "processes": n} for n in (2, 4, 8, 16, 32, 64) if n > world.size]
    made: dict[str, Any] = {}
    for change in changes:
        made |= {key: value for key, value in change.items() if value != getattr(cfg, key)}
        n = made.get("processes", world.size)
        if rows * batches % n:
            made["gradient_accumulation_steps"] = n
        if (total := estimate(replace(cfg, **made), replace(world, size=n), model)["total"]) <= room:
            flags = " ".join(f"--{key}={value}" for key, value in made.items() if key != "processes")
            return f"It would need {total / GB:.1f} GB with {flags}{f' on {n} devices' * (n > world.size)}."
    return "Lower --block_size, or choose a smaller model."
