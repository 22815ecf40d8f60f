"""Says what a run will need, before any weight takes up room: steps, FLOPs, memory and disk."""

import math
import shutil

from harness.checkpoints.adapters import copied_models
from harness.errors import UserError, note, warn
from harness.files import Json
from harness.fitting import FITTED, memory_problem
from harness.hf.exportable import export_notes
from harness.memory import FP32, GB, MemoryEstimate, optimizer_bytes
from harness.runs.record import CorpusFacts
from harness.runs.run import Run
from harness.settings import Config
from harness.sizes import ModelSize, model_size
from harness.tokenizer import Tokenizer
from harness.tokenizer.vocabularies import DEFAULT

SIZED = ("block_size", "batch_size", "max_iters", "eval_interval")  # a run chooses these unless given
DISK_CURES = {"checkpoints": "Lower --keep_last", "exports": "Raise --export_interval"}


def show_plan(run: Run, cfg: Config, corpus: CorpusFacts, tokenizer: Tokenizer | None = None) -> Json:
    """Prints the plan and returns it. A run that would not fit in memory is refused here."""
    plan = make_plan(run, cfg, corpus.epoch_rows)
    print_plan(plan, cfg)
    note_choices(plan, run, cfg)
    for line in export_notes(cfg.model, tokenizer):
        note(f"  {line}")
    check_disk(plan["disk_gb"], cfg)

    problem = None if cfg.eval_only else memory_problem(cfg, run.world)
    if problem and not cfg.dry_run:
        raise UserError(problem)
    if problem:
        warn(problem.replace("\n", " "))
    if cfg.compile and not cfg.dry_run and not cfg.eval_only:
        note("compiling (--compile=False skips this)")
    return plan


def make_plan(run: Run, cfg: Config, epoch_rows: int) -> Json:
    """Returns what --dry_run prints. Where `epoch_rows` is not known, the corpus is taken to be read once.

    Users' scripts read these keys, so none may be renamed or removed.
    """
    size = model_size(cfg)
    memory = MemoryEstimate(cfg, run.world, size)
    tokens = cfg.max_iters * cfg.tokens_per_step
    corpus_tokens = (epoch_rows * cfg.block_size) or cfg.max_tokens or tokens
    return {
        "params": size.params,
        "tokens_per_step": cfg.tokens_per_step,
        "steps": cfg.max_iters,
        "sized": sized_settings(cfg),
        "tokens": tokens,
        "passes": round(tokens / corpus_tokens, 2) if epoch_rows else None,
        "flops": float(tokens * size.flops_per_token),
        "flops_per_token": size.flops_per_token,
        "processes": run.world.size,
        "device": run.world.device.type,
        "dtype": cfg.dtype,
        "memory_gb": memory.total() // 1e6 / 1e3,  # the peak on each device, rounded down to a megabyte
        "memory_split_gb": in_gb(memory.parts()),  # they do not all peak at once
        "fitted": {key: getattr(cfg, key) for key in FITTED},
        "disk_gb": in_gb(disk_bytes(cfg, size, corpus_tokens) | {"base_copy": copied_base_bytes(run, cfg)}),
    }


def sized_settings(cfg: Config) -> Json:
    sized = {key: getattr(cfg, key) for key in SIZED}
    if cfg.pretrained:
        return sized
    model: Json = {"n_layer": cfg.model.n_layer, "n_embd": cfg.model.n_embd}
    if cfg.tokenizer or not cfg.dataset:
        model["tokenizer"] = cfg.tokenizer or DEFAULT
    return model | sized | {"eval_iters": cfg.eval_iters, "learning_rate": cfg.learning_rate}


def in_gb(sizes: dict[str, float]) -> dict[str, float]:
    return {key: round(size / GB, 3) for key, size in sizes.items()}


def disk_bytes(cfg: Config, size: ModelSize, corpus_tokens: int) -> dict[str, float]:
    if cfg.stream:  # it keeps only a few shards
        corpus_tokens = min(corpus_tokens, 8 * cfg.shard_tokens)
    token_bytes = 2 if cfg.model.vocab_size <= 2**16 else 4
    model_bytes = FP32 * (size.trained if cfg.lora_rank else size.params)

    if cfg.save_minutes or cfg.saves_only_the_best:  # there is no telling how often it will save
        checkpoints = cfg.max_iters
    elif cfg.save_interval:
        checkpoints = math.ceil(cfg.max_iters / cfg.save_interval)
    else:
        checkpoints = 1
    if cfg.keep_last:
        checkpoints = min(checkpoints, cfg.keep_last + 1)  # the oldest goes only once the newest is whole

    exports = 0
    if cfg.export_interval:
        at_end = 2 if cfg.pretrained else 1  # a fine-tune's best/ is often a blend, which is exported too
        exports = cfg.max_iters // cfg.export_interval + at_end

    return {
        "bins": token_bytes * corpus_tokens,
        "checkpoints": checkpoints * (model_bytes + optimizer_bytes(cfg, size)),
        "best_and_final": 2 * model_bytes,
        "exports": exports * FP32 * size.params,
    }


def copied_base_bytes(run: Run, cfg: Config) -> int:
    """A LoRA run keeps a copy of a base model that nanomill wrote."""
    if not cfg.lora_rank or not run.base:
        return 0
    return sum(path.stat().st_size for model in copied_models(run.base) for path in model.folder.iterdir())


def listed(sizes: dict[str, float]) -> str:
    return ", ".join(f"{key.replace('_', ' ')} {size:,.2f}" for key, size in sizes.items())


def print_plan(plan: Json, cfg: Config) -> None:
    precision = f"{plan['dtype']} and fp8" if cfg.fp8 else plan["dtype"]
    machine = f"{precision} on {plan['processes']} x {plan['device']}"
    note(f"{cfg.folder}: {plan['params']:,} parameters, {cfg.optimizer}, {machine}")
    note(f"  {plan['steps']:,} steps of {plan['tokens_per_step']:,} tokens, {plan['flops']:.2g} FLOPs")
    if cfg.max_minutes and cfg.dry_run:
        note("  the steps are a guess: a real run times itself, to fit max_minutes")
    note(f"  memory {plan['memory_gb']:,.2f} GB a device at its peak ({listed(plan['memory_split_gb'])})")
    applies = {"keep_gathered": cfg.fsdp, "loss_rows": cfg.loss_rows}
    fitted = [f"--{key}={value}" for key, value in plan["fitted"].items() if applies.get(key, True)]
    note(f"  fitted with {' '.join(fitted)}")
    note(f"  disk {sum(plan['disk_gb'].values()):,.2f} GB ({listed(plan['disk_gb'])})")


def note_choices(plan: Json, run: Run, cfg: Config) -> None:
    """Prints what the run has chosen for itself, as the flags that would say it."""
    given = run.command.given
    flags = [f"--{key}={value}" for key, value in plan["sized"].items() if given.get(key) != value]
    if flags:
        note(f"  sized with {' '.join(flags)}")
    if plan["passes"]:
        limit = f", within max_epochs={cfg.max_epochs:g}" if cfg.max_epochs else ""
        note(f"  passes over the data: {plan['passes']:,g}{limit}")
    if cfg.lora_rows and "lora_rows" not in given:
        rows = ",".join(str(id) for id in cfg.lora_rows)
        note(f"  the model never met some of its chat template's tokens, so their rows learn: --lora_rows=[{rows}]")


def check_disk(disk_gb: dict[str, float], cfg: Config) -> None:
    folder = cfg.folder.resolve()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(nearest).free / GB
    if sum(disk_gb.values()) - disk_gb["bins"] > free:
        most = max(DISK_CURES, key=lambda key: disk_gb[key])
        cure = f"{DISK_CURES[most]}, or change --out_dir."
        warn(f"the disk has only {free:,.1f} GB free, and {most} take the most. {cure}")
