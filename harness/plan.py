"""What a run will need, worked out from a model that has no storage: steps, FLOPs, disk, and memory per device."""

import math
import re
import shutil
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness import kernels
from harness.errors import note, warn
from harness.hf.export import obstacles
from harness.settings import Config
from harness.settings.defaults import micro_batches, planned_steps

GB = 1e9
RUNTIME = {"cpu": 0.45 * GB, "cuda": 1.0 * GB, "mps": 0.45 * GB}  # Python and torch; a GPU's context and kernels
KNOWN_SIZES = {"byte": 260, "char": 128, "gpt2": 50_257, "cl100k_base": 100_277, "o200k_base": 200_019}


def guess_vocabulary(cfg: Config) -> int:
    """A tokenizer's size without building it: from its name where that tells, else from the `vocab_size` hint."""
    name = cfg.tokenizer or "bpe2048"
    trained = re.fullmatch(r"(?:bpe|unigram|wordpiece)(\d+)", name)
    size = int(trained[1]) if trained else KNOWN_SIZES.get(name)
    if size := (cfg.vocab_size or size if name == "char" else size or cfg.vocab_size):
        return size
    warn(f"the size of the tokenizer {name} is not known without loading it; assuming 50,257 (--vocab_size sets it)")
    return 50_257


def saved_by(block: Any, config: Any, block_size: int, dtype: torch.dtype) -> float:
    """The bytes that a block keeps of one row for the backward pass, found by tracing it without storage.

    Tracing knows any mixer, and which attention kernel runs. It sees the CPU's kernels, uncompiled.
    """
    kept = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        kept[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor.detach()

    with FakeTensorMode(), torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        weights = {name: torch.empty(p.shape, requires_grad=True) for name, p in block.named_parameters()}
        x = torch.empty(1, block_size, config.n_embd, requires_grad=True)
        rope = torch.empty(2, block_size, 1, config.head_dim) if config.positions == "rope" else None
        try:
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
                torch.func.functional_call(block, weights, (x, rope, None))
        except Exception as error:  # someone's own mixer may read its tensors' values, and still train well
            warn(f"the plan leaves out some activations: a block cannot be traced ({type(error).__name__})")
    matrices = sum(p.numel() for p in block.parameters() if p.ndim == 2) * dtype.itemsize  # not kept for each row
    return max(0, sum(storage.nbytes() for storage in kept.values()) - matrices)


@dataclass
class Planner:
    model: Any  # on the meta device
    device: str  # its type
    dtype: torch.dtype
    block_size: int

    def __post_init__(self) -> None:
        self.params = self.model.count_parameters()
        kinds = {str(block): block for block in self.model.blocks}
        self.model.train(self.device != "cuda")  # with dropout, a CPU's attention is quadratic and a GPU's is not
        with (
            sdpa_kernel(SDPBackend.MATH) if self.device == "mps" else nullcontext(),  # training there is quadratic
            nullcontext() if self.device == "cpu" else patch.object(kernels, "by_hand", lambda x: False),
        ):
            sizes = self.model.config, self.block_size, self.dtype
            saved = {kind: saved_by(block, *sizes) for kind, block in kinds.items()}
        self.model.train()
        self.saved = [saved[str(block)] for block in self.model.blocks]
        self.matrices = [p for name, p in self.model.blocks.named_parameters() if p.ndim == 2 and ".weight" in name]

    def optimizer_bytes(self, cfg: Config) -> int:
        """AdamW keeps two fp32 values a weight, and Muon one."""
        return 8 * self.params - 4 * sum(p.numel() for p in self.matrices) * (cfg.optimizer == "muon")

    def memory(self, cfg: Config, processes: int) -> dict[str, float]:
        """Bytes on each device. `total` is the highest of three moments, so it can be less than the parts' sum."""
        config, half = self.model.config, self.dtype != torch.float32
        rows, count = micro_batches(cfg, processes)
        shards, tokens = processes if cfg.fsdp else 1, rows * self.block_size
        weights, optimizer = 4 * self.params / shards, self.optimizer_bytes(cfg) / shards
        table, block = self.model.embed.numel(), max(sum(p.numel() for p in b.parameters()) for b in self.model.blocks)

        stream, one_block = 4 * tokens * config.n_embd, rows * max(self.saved)
        held = stream * len(self.saved) + one_block if cfg.activation_checkpointing else rows * sum(self.saved)
        casts = 2 * (block if cfg.activation_checkpointing or shards > 1 else self.params) * half
        activations = held + casts + 4 * stream + one_block  # the last: gradients on their way through a block

        chunk = min(tokens, kernels.logit_rows(self.device, config.vocab_size))
        logits = chunk * config.vocab_size * (4 + 4 * half + 4 * bool(config.softcap and self.device != "cpu"))
        tables = table * (2 - config.tie_embeddings)
        gathered = (
            (tables + 2 * block) * (self.dtype.itemsize + 4) * (shards > 1)
        )  # FSDP2's whole weights and gradients
        sizes = [p.numel() for p in self.matrices]  # Muon holds five copies of its largest batch of matrices
        muon = (
            5 * 4 * max(max(size, min(2**24, size * sizes.count(size))) for size in sizes) * (cfg.optimizer == "muon")
        )
        earlier = weights * (count > processes) + weights * (processes > shards)  # accumulated; DDP's buckets
        waiting = activations - one_block * (1 + cfg.activation_checkpointing)  # while the head works
        peak = max(
            earlier + 4 * table + max(activations, waiting + max(logits, 4 * table)),  # as the backward pass starts
            weights + 4 * table * (count > processes) + max(one_block, 4 * table * config.tie_embeddings),  # as it ends
            weights + muon,  # in the optimizer's step
        )
        total = RUNTIME[self.device] + weights + optimizer + gathered + peak
        split = {"weights": weights, "gradients": weights, "optimizer": optimizer, "activations": activations}
        return split | {"other": max(RUNTIME[self.device], total - sum(split.values())), "total": total}

    def plan(self, cfg: Config, processes: int, steps: int, epoch_rows: int | None) -> dict[str, Any]:
        """Without `epoch_rows`, the corpus is taken to be read once. A stream keeps only a few shards of it."""
        tokens_per_step = math.prod(micro_batches(cfg, processes)) * self.block_size
        tokens, memory = steps * tokens_per_step, self.memory(cfg, processes)
        corpus = epoch_rows * self.block_size if epoch_rows else cfg.max_tokens or tokens
        interval = cfg.eval_interval if cfg.save_interval is None else cfg.save_interval
        saves = math.ceil(steps / interval) if interval else 1
        kept = min(saves, cfg.keep_last + 1) if cfg.keep_last else saves  # the oldest goes once the newest is whole
        width = 2 if self.model.config.vocab_size <= 2**16 else 4
        disk = {
            "bins": width * (min(corpus, 8 * cfg.shard_tokens) if cfg.stream else corpus),
            "checkpoints": kept * (4 * self.params + self.optimizer_bytes(cfg)),
            "best_and_final": 2 * 4 * self.params,
            "exports": (steps // cfg.export_interval + 1) * 4 * self.params if cfg.export_interval else 0,
        }
        return {
            "params": self.params,
            "tokens_per_step": tokens_per_step,
            "steps": steps,
            "tokens": tokens,
            "passes": round(tokens / corpus, 2) if epoch_rows else None,
            "flops": float(tokens * self.model.flops_per_token(self.block_size)),
            "processes": processes,
            "device": self.device,
            "dtype": str(self.dtype).removeprefix("torch."),
            "memory_gb": round(memory.pop("total") / GB, 3),
            "memory_split_gb": {key: round(size / GB, 3) for key, size in memory.items()},
            "disk_gb": {key: round(size / GB, 3) for key, size in disk.items()},
        }

    def remedy(self, cfg: Config, processes: int, room: float) -> str:
        """Changes that keep a step's tokens as they are, added one by one until the run fits."""
        rows, count = micro_batches(cfg, processes)
        changes: list[dict[str, Any]] = [
            {"batch_size": size, "gradient_accumulation_steps": count * rows // size}
            for size in range(rows - 1, 0, -1)
            if rows % size == 0
        ]
        changes += [{"activation_checkpointing": True}] + [{"fsdp": True}] * (processes > 1)
        changes += [{"fsdp": True, "processes": n} for n in (2, 4, 8, 16, 32, 64) if n > processes]
        made: dict[str, Any] = {}
        for change in changes:
            made |= {key: value for key, value in change.items() if value != getattr(cfg, key)}
            n = made.get("processes", processes)
            if rows * count % n:
                made["gradient_accumulation_steps"] = n
            if (total := self.memory(replace(cfg, **made), n)["total"]) <= room:
                flags = " ".join(f"--{key}={value}" for key, value in made.items() if key != "processes")
                return f"It would need {total / GB:.1f} GB with {flags}{f' on {n} devices' * (n > processes)}."
        return "Lower --block_size, or choose a smaller model."

    def announce(self, plan: dict[str, Any], cfg: Config, room: float | None, folder: Path) -> None:
        """Print a plan and, if it does not fit, what would."""

        def sizes(parts: dict[str, float]) -> str:
            return ", ".join(f"{key.replace('_', ' ')} {size:,.2f}" for key, size in parts.items())

        disk, passes, reasons = sum(plan["disk_gb"].values()), plan["passes"], obstacles(asdict(self.model.config))
        machine = f"{plan['dtype']} on {plan['processes']} x {self.device}"
        note(f"{folder}: {self.params:,} parameters, {cfg.optimizer}, {machine}")
        note(f"  {plan['steps']:,} steps of {plan['tokens_per_step']:,} tokens, {plan['flops']:.2g} FLOPs")
        note(f"  memory {plan['memory_gb']:,.2f} GB a device at its peak ({sizes(plan['memory_split_gb'])})")
        note(f"  disk {disk:,.2f} GB ({sizes(plan['disk_gb'])})")
        if reasons:
            note(f"  not exportable to Hugging Face: {'; '.join(reasons)}")
        else:
            note("  exportable to Hugging Face" + ", but without its softcap" * bool(cfg.softcap))
        if plan["steps"] < planned_steps(cfg, plan["tokens_per_step"] // self.block_size, self.block_size, None):
            note(f"  max_epochs={cfg.max_epochs:g} has shortened the run, and its schedule")
        if passes and passes > 4:
            warn(f"{passes:,} passes over the data, which it may learn by heart. --max_epochs=4 would end it sooner.")
        if room and plan["memory_gb"] > room / GB:
            warn(f"this will not fit in the {room / GB:.1f} GB here. {self.remedy(cfg, plan['processes'], room)}")
        free = shutil.disk_usage(next(path for path in (folder, *folder.resolve().parents) if path.exists())).free / GB
        if disk - plan["disk_gb"]["bins"] > free:
            warn(f"the disk has only {free:,.1f} GB free. Lower --keep_last, or choose another --out_dir.")
