"""How much memory a run needs on each device, from the shapes of the model's layers, and how to make it fit."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from harness.devices import memory_bytes
from harness.distributed import World
from harness.errors import note
from harness.kernels import CACHED, logit_rows
from harness.settings import Config
from harness.settings.defaults import micro_batches

GB = 1e9
RUNTIME = {"cpu": 0.45 * GB, "cuda": 0.03 * GB, "mps": 0.45 * GB}  # Python and torch; on a GPU only tensors count
FITTED = ("micro_batch_size", "recomputed_blocks", "offload_optimizer", "keep_gathered")
CONTEXT, FRAGMENTS = 0.5 * GB, 0.05  # what a GPU cannot give to tensors: CUDA's own, and a share lost between them


def count(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def matrices(module: nn.Module) -> list[Tensor]:
    return [m.weight for name, m in module.named_modules() if isinstance(m, nn.Linear) and ".adapter." not in name]


def learning(cfg: Config, model: nn.Module) -> int:
    """How many values learn. With LoRA, also for a model that has no adapters yet."""
    if cfg.lora_rank:
        tables = count(model.parameters(recurse=False)) * bool(cfg.extend_vocab)
        return cfg.lora_rank * sum(sum(weight.shape) for weight in matrices(model)) + tables
    return count(p for p in model.parameters() if p.requires_grad)


def optimizer_bytes(cfg: Config, model: nn.Module) -> int:
    """AdamW keeps two fp32 values for each weight that learns, and Muon one."""
    unfrozen = count(p for p in matrices(model) if p.requires_grad)
    hidden = learning(replace(cfg, extend_vocab=0), model) if cfg.lora_rank else unfrozen
    return 8 * learning(cfg, model) - 4 * hidden * (cfg.optimizer == "muon")


def stream_bytes(device: str, dtype: torch.dtype) -> int:
    return 2 if (device, dtype) == ("cuda", torch.bfloat16) else 4


def kept_bytes(block: nn.Module, config: dict[str, Any], length: int, device: str, dtype: torch.dtype) -> float:
    """What a block keeps of one token for the backward pass: mostly what enters and leaves its linear layers."""
    heads, plain = (config["n_head"] + config["n_kv_head"]) * config["head_dim"], not config.get("compile")
    values = sum(sum(weight.shape) for weight in matrices(block)) - 2 * config["n_embd"] + heads * config["qk_norm"]
    values += plain * (heads + config["n_hidden"])  # the compiler would work these out again
    flash = stream_bytes(device, dtype) == 2 and not config["dropout"]
    copies = 4 if 0 < config["window"] < length else 2 * (device != "cpu" and config["n_kv_head"] < config["n_head"])
    values += copies * config["n_head"] * config["head_dim"] * (not flash)  # of keys and values
    if device == "mps" or (device == "cpu" and config["dropout"]):  # attention is quadratic there
        values += 3 * config["n_head"] * min(length, 2 * config["window"] or length)
    values += config["n_embd"] * 2 * stream_bytes(device, dtype) // dtype.itemsize  # what enters the norms
    wide = config["n_embd"] * (2 * (device != "cuda") * config["norm_gain"] + 11 * (config["mixer"] != "attention"))
    wide += 4 * config["n_hidden"] * (config["mlp"] == "phi4")
    return dtype.itemsize * values + 4 * wide * (1 if plain else 1 / 6)  # those are in fp32, and few survive compiling


def estimate(cfg: Config, world: World, model: nn.Module) -> dict[str, float]:
    """Bytes on each device. The parts peak at different times, so `total` is less than their sum."""
    config: dict[str, Any] = vars(model.config) | {"compile": cfg.compile}
    device, size = world.device.type, world.dtype.itemsize
    blocks, (rows, batches) = list(model.get_submodule("blocks").children()), micro_batches(cfg, world.size)
    shards, tokens, hidden = world.size if cfg.fsdp else 1, rows * cfg.context, count(matrices(model))
    params, largest = count(model.parameters()), count(blocks[-1].parameters())
    table, table_learns = config["n_embd"] * config["vocab_size"], cfg.extend_vocab > 0 or not cfg.lora_rank
    gradients, state = 4 * learning(cfg, model) / shards, optimizer_bytes(cfg, model) / shards
    frozen = size * params - (size - 9 / 16) * hidden * bool(cfg.quantize)  # four bits, and a scale to 64 of them
    weights = frozen / shards + gradients if cfg.lora_rank else 4 * params / shards
    optimizer, recomputed = 0 if cfg.offload_optimizer else state, min(len(blocks), cfg.recomputed_blocks or 0)

    kept = tokens * kept_bytes(blocks[-1], config, cfg.context, device, world.dtype)
    casts = size * largest * (size < 4 and shards == 1 and not cfg.lora_rank)
    stream = stream_bytes(device, world.dtype) * tokens * config["n_embd"]
    activations = (len(blocks) - recomputed) * (kept + casts) + (recomputed + 3) * stream
    logits = min(tokens, logit_rows(device, config["vocab_size"])) * config["vocab_size"]
    wide = 12 * min(logits, CACHED) if device == "cpu" else 0 if cfg.compile else 15 * logits  # the loss, in fp32
    head = (4 + size * (size < 4)) * table * table_learns  # its gradient, and its cast
    fresh = 4 * largest * (not cfg.lora_rank)  # a block's gradients, before they are added up
    backward = (kept + casts) * (1.5 if recomputed == len(blocks) else 0.5) + fresh + head * 2 / 3
    gathered = params * (size + 4 * (batches > shards)) if cfg.keep_gathered else 2 * largest * size + table * size
    exchange = gathered + 8 * largest if shards > 1 else gradients * (world.size > 1)  # FSDP2's; DDP's
    passes = gradients * (batches > world.size) + activations + max(head + size * logits + wide, backward)
    ending = gradients + max(8 * table * table_learns, fresh * min(8, world.size + 1))  # and the step
    evaluating = size * (table * table_learns + logits) + (0 if device == "cpu" else 8 * logits) + kept
    other, peak = RUNTIME[device] + exchange, max(passes, ending, evaluating)
    split = {"weights": weights, "gradients": gradients, "optimizer": optimizer, "activations": activations}
    return split | {"other": other + max(head, backward), "total": weights + optimizer + peak + other}


def casts_once(cfg: Config, world: World) -> bool:
    """Whether half-precision weights are kept for a whole step. A pass that recomputes nothing keeps them anyway."""
    elsewhere = cfg.lora_rank or cfg.fsdp or world.dtype == torch.float32  # they are already cast, or need not be
    return not elsewhere and not cfg.recomputed_blocks and micro_batches(cfg, world.size)[1] > 2 * world.size


def room_for(cfg: Config, world: World) -> float:
    """The bytes that a run may plan to use on each device."""
    total = cfg.memory_gb * GB if cfg.memory_gb else memory_bytes(world.device) or float("inf")
    total = -world.max(-int(total))[0] if world.hosts else total  # all processes must make the same choices
    return (total - CONTEXT) * (1 - FRAGMENTS) if world.device.type == "cuda" else total


def fit(cfg: Config, world: World, model: nn.Module, stored: dict[str, Any], room: float = 0) -> Config:
    """Choose what was left open: as `stored` if that serves, else the fastest way that fits, else the smallest."""
    count, split = cfg.gradient_accumulation_steps or 1, cfg.gradient_accumulation_steps or cfg.batch_size
    if cfg.dry_run and split % world.size:
        cfg = replace(cfg, gradient_accumulation_steps=count + -count % world.size)
        note(f"planning with --gradient_accumulation_steps={cfg.gradient_accumulation_steps}, for each to have a share")
    room = room or room_for(cfg, world)
    rows, layers = micro_batches(cfg, world.size)[0], len(list(model.get_submodule("blocks").children()))
    ladder: dict[str, Any] = {  # the dearest means first, since `product` changes the last one soonest
        "offload_optimizer": [False, True] if world.device.type == "cuda" else [False],
        "recomputed_blocks": {None: range(layers + 1), True: [layers], False: [0]}[cfg.activation_checkpointing],
        "keep_gathered": [True, False],
        "micro_batch_size": [size for size in range(rows, 0, -1) if rows % size == 0],
    }
    cfg = replace(cfg, keep_gathered=cfg.fsdp and world.size > 1 and cfg.keep_gathered)
    ladder |= {key: [getattr(cfg, key)] for key in ladder if getattr(cfg, key) is not None}
    ways = [dict(zip(ladder, way, strict=True)) for way in product(*ladder.values())]
    before = {key: stored.get(key) for key in ladder} if stored.get("memory_gb") == cfg.memory_gb else {}
    for way in [before] * (before in ways) + ways:
        if estimate(chosen := replace(cfg, **way), world, model)["total"] <= room:
            break
    return chosen


def remedy(cfg: Config, world: World, model: nn.Module, room: float) -> str:
    """For a run that does not fit: each kind of flags with which it would."""
    free: Any = dict.fromkeys(["activation_checkpointing", *FITTED])
    cfg, cures = replace(cfg, **free), []
    ladders: list[Any] = [
        [{}],
        [{"lora_rank": cfg.lora_rank or 16}, {"quantize": "nf4", "fsdp": False}] * cfg.pretrained,
        [{"block_size": cfg.context >> halvings} for halvings in range(1, cfg.context.bit_length() - 6)],
        [{"fsdp": True, "processes": n} for n in (2, 4, 8, 16, 32, 64) if n >= world.size and not cfg.quantize],
    ]
    for ladder in ladders:
        flags: dict[str, Any] = {}
        for more in ladder:
            flags |= more
            larger = replace(world, size=flags.get("processes", world.size))
            passes = cfg.rows_per_step + -cfg.rows_per_step % larger.size
            tried = replace(cfg, gradient_accumulation_steps=passes, batch_size=1, **flags)
            if estimate(fit(tried, larger, model, {}, room), larger, model)["total"] <= room:
                cures.append(" ".join(f"--{k}={v}" for k, v in flags.items() if v != getattr(cfg, k)))
                break
    if "" in cures:
        return f"Leave these unset, and it will: {', '.join(free)}."
    cure = f"It would with {'; or '.join(cures)}" if cures else "Choose a smaller model"
    return re.sub(r"--processes=(\d+)", r"on \1 devices", f"{cure}. To try all the same, give a larger --memory_gb.")
