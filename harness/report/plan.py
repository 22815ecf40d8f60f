"""What a run will need, said before any weight takes up room: steps, FLOPs, disk and memory."""

import math
import re
import shutil
from typing import Any

from torch import nn

from harness import memory
from harness.distributed import World
from harness.errors import UserError, note, warn
from harness.hf.export import obstacles
from harness.memory import FITTED, GB
from harness.settings import Config
from harness.settings.defaults import DEFAULT_PASSES, planned_steps

CURES = {"checkpoints": "Lower --keep_last", "exports": "Raise --export_interval"}
KNOWN_SIZES = {"byte": 260, "char": 128, "gpt2": 50_257, "cl100k_base": 100_277, "o200k_base": 200_019}


def guess_vocabulary(cfg: Config, imported: int = 0) -> int:
    """A tokenizer's size without building it: from its name where that tells, else from the `vocab_size` hint."""
    if imported:
        return imported + cfg.extend_vocab
    name = cfg.tokenizer or "bpe2048"
    trained = re.fullmatch(r"(?:bpe|unigram|wordpiece)(\d+)", name)
    size = int(trained[1]) if trained else KNOWN_SIZES.get(name)
    if size := (cfg.vocab_size or size if name == "char" else size or cfg.vocab_size):
        return size
    warn(f"the size of the tokenizer {name} is not known without loading it; assuming 50,257 (--vocab_size sets it)")
    return 50_257


def plan_run(cfg: Config, world: World, model: nn.Module, flops_per_token: int, epoch_rows: int = 0) -> dict[str, Any]:
    """Print the plan, and return it. Without `epoch_rows`, the corpus is taken to be read once."""
    steps, params = planned_steps(cfg, cfg.rows_per_step, cfg.context, epoch_rows), memory.count(model.parameters())
    tokens, needs = steps * cfg.tokens_per_step, memory.estimate(cfg, world, model)
    corpus = epoch_rows * cfg.context if epoch_rows else cfg.max_tokens or tokens
    interval = 1 if cfg.save_minutes else cfg.eval_interval if cfg.save_interval is None else cfg.save_interval
    saved = 4 * (memory.learning(cfg, model) if cfg.lora_rank else params)
    saves = math.ceil(steps / interval) if interval else 1
    kept = min(saves, cfg.keep_last + 1) if cfg.keep_last else saves  # the oldest goes once the newest is whole
    width = 2 if vars(model.config)["vocab_size"] <= 2**16 else 4
    disk = {
        "bins": width * (min(corpus, 8 * cfg.shard_tokens) if cfg.stream else corpus),  # a stream keeps few
        "checkpoints": kept * (saved + memory.optimizer_bytes(cfg, model)),
        "best_and_final": 2 * saved,
        "exports": (steps // cfg.export_interval + 1) * 4 * params if cfg.export_interval else 0,
    }
    plan = {
        "params": params,
        "tokens_per_step": cfg.tokens_per_step,
        "steps": steps,
        "tokens": tokens,
        "passes": round(tokens / corpus, 2) if epoch_rows else None,
        "flops": float(tokens * flops_per_token),
        "flops_per_token": flops_per_token,
        "processes": world.size,
        "device": world.device.type,
        "dtype": str(world.dtype).removeprefix("torch."),
        "memory_gb": needs.pop("total") // 1e6 / 1e3,
        "memory_split_gb": {key: round(size / GB, 3) for key, size in needs.items()},
        "fitted": {key: getattr(cfg, key) for key in FITTED},
        "disk_gb": {key: round(size / GB, 3) for key, size in disk.items()},
    }
    print_plan(plan, cfg, world, model, memory.room_for(cfg, world))
    return plan


def print_plan(plan: dict[str, Any], cfg: Config, world: World, model: nn.Module, room: float | None) -> None:
    def sizes(parts: dict[str, float]) -> str:
        return ", ".join(f"{key.replace('_', ' ')} {size:,.2f}" for key, size in parts.items())

    disk, passes, folder = sum(plan["disk_gb"].values()), plan["passes"], cfg.folder
    machine = f"{plan['dtype']} on {plan['processes']} x {plan['device']}"
    note(f"{folder}: {plan['params']:,} parameters, {cfg.optimizer}, {machine}")
    note(f"  {plan['steps']:,} steps of {plan['tokens_per_step']:,} tokens, {plan['flops']:.2g} FLOPs")
    if cfg.max_minutes and cfg.dry_run:
        note("  that leaves out max_minutes, which only a real run can turn into steps and a shape")
    note(f"  memory {plan['memory_gb']:,.2f} GB a device at its peak ({sizes(plan['memory_split_gb'])})")
    note("  fitted with " + " ".join(f"--{key}={getattr(cfg, key)}" for key in FITTED[: 4 if cfg.fsdp else 3]))
    note(f"  disk {disk:,.2f} GB ({sizes(plan['disk_gb'])})")
    if reasons := obstacles(vars(model.config)):
        note(f"  not exportable to Hugging Face: {'; '.join(reasons)}")
    else:
        note("  exportable to Hugging Face" + ", but without its softcap" * bool(cfg.softcap))
    if plan["steps"] < planned_steps(cfg, cfg.rows_per_step, cfg.context, None):
        cure = " A smaller --batch_size would give it more steps." * (plan["steps"] < 20 and cfg.rows_per_step > 1)
        limit = f"max_epochs={cfg.max_epochs:g}" if cfg.max_epochs else f"the default of {DEFAULT_PASSES} passes"
        note(f"  {limit} has shortened the run, and its schedule.{cure}")
    if passes and passes > 4:
        warn(f"{passes:,} passes over the data, which it may learn by heart. --max_epochs=4 would end it sooner.")
    free = shutil.disk_usage(next(path for path in (folder, *folder.resolve().parents) if path.exists())).free / GB
    if disk - plan["disk_gb"]["bins"] > free:
        most = max(CURES, key=plan["disk_gb"].get)
        warn(f"the disk has only {free:,.1f} GB free, and {most} take the most. {CURES[most]}, or change --out_dir.")
    if room and plan["memory_gb"] > room / GB and not cfg.eval_only:
        problem = f"this will not fit in {room / GB:.1f} usable GB.\n{memory.remedy(cfg, world, model, room)}"
        if not cfg.dry_run:
            raise UserError(problem)
        warn(problem.replace("\n", " "))
