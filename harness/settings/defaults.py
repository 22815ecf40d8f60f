"""The settings that follow from others."""

import math
from dataclasses import replace
from typing import Any

from harness.checkpoints.folders import SavedModel
from harness.checkpoints.models import find_model
from harness.errors import UserError, choose, indivisible, warn
from harness.settings import MODEL_KEYS, Config
from harness.settings.cli import keys_of

DEFAULT_STEPS, DEFAULT_PASSES = 500, 3  # with no length given; a pretrained model stops at whichever comes first
MOMENTA = {"beta1": 0.9, "beta2": 0.95, "muon_momentum": 0.95}  # the usual ones, which release 0.1.0 gave every run
TUNING = ("dropout", "softcap", "lora_rank", "lora_alpha", "quantize")  # what may differ from a pretrained model's own


def context_length(cfg: Config, base: SavedModel | None = None) -> int:
    if cfg.block_size or not cfg.pretrained:
        return cfg.block_size or 128
    return min(1024, (base or find_model(cfg.init_from)).settings["block_size"])


def window_for(block_size: int | None, model: dict[str, Any]) -> int:
    """The context to use with a model of these settings: unless one is given, all that it has."""
    if (block_size or 0) > (longest := model["block_size"]):
        if model["positions"] == "learned":
            raise UserError(f"the model has only {longest} positions.\nLower --block_size to that, or leave it out.")
        warn(f"block_size={block_size} is beyond the {longest} positions that the model was trained on")
    return block_size or longest


def model_settings(cfg: Config, presets: dict[str, dict[str, Any]], base: SavedModel | None = None) -> dict[str, Any]:
    """ModelConfig's arguments: a preset's, or `base`'s if the run starts from one, and then those that were given."""
    if taken := MODEL_KEYS.keys() - {*keys_of("Model"), "vocab_size"}:
        raise UserError(f"ModelConfig's field {min(taken)} has the name of another setting.\nRename it in model.py.")
    values = {key: getattr(cfg, key) for key in MODEL_KEYS if key != "vocab_size"}  # that is the tokenizer's to say
    given = {key: value for key, value in values.items() if value is not None}
    given |= {"window": cfg.hrr_local_window} if cfg.hrr_local_window else {}
    if (cfg.lora_rank and base is None) or (cfg.quantize and not cfg.lora_rank):
        raise UserError("LoRA needs a model to adapt, and quantize needs LoRA.\nPass --init_from and --lora_rank.")
    if cfg.quantize and cfg.fsdp:
        raise UserError("four-bit weights cannot be sharded.\nPass --fsdp=False: each process then holds them all.")
    if base is None:
        heads = {} if cfg.as_released else {"n_head": 0}
        return {"vocab_size": 0, "block_size": cfg.context} | heads | choose("arch", cfg.arch, presets) | given
    saved = base.model_settings()
    context = max(window_for(given.pop("block_size", None), saved), saved["block_size"])
    settings = given | saved | {key: given[key] for key in TUNING if key in given}
    ignored = [f"{key}={value}" for key, value in given.items() if value != settings[key]]
    ignored += [f"arch={cfg.arch}"] * (cfg.arch != Config.arch)
    ignored += [f"tokenizer={cfg.tokenizer}"] * bool(cfg.tokenizer and not cfg.dataset)  # it may describe those bins
    if ignored:
        warn(f"the shape and the tokenizer are those of {cfg.init_from}; ignoring {', '.join(ignored)}")
    return settings | {"block_size": context}


def with_defaults(cfg: Config, model: dict[str, Any], base: SavedModel | None = None) -> Config:
    """Fill in all that follows from the model's settings."""
    shape: Any = model | {"block_size": context_length(cfg, base), "vocab_size": cfg.vocab_size}
    return with_rates(replace(cfg, **shape), model["n_embd"])


def padded(vocab_size: int) -> int:
    """A round number if it is large, since GPUs multiply those faster."""
    return vocab_size if vocab_size < 8192 else 64 * math.ceil(vocab_size / 64)


def unit_scale(cfg: Config) -> bool:
    """Whether weights start at unit scale (see `init_weights` in model.py), with the rates that suit that."""
    return cfg.optimizer == "muon" and not cfg.pretrained


def with_rates(cfg: Config, width: int) -> Config:
    """Fill in the rates and the schedule. `learning_rate` is the one dial, and wider models want it lower."""
    if cfg.pretrained:
        rate = 3e-4 if cfg.lora_rank else 1e-4 if cfg.optimizer == "muon" and not cfg.as_released else 3e-5
        warmup, embedding, head, vector = 0.1, 1, 1, 1
    elif unit_scale(cfg):  # embeddings start fifty times larger than GPT-2's, and must move that much faster
        rate, warmup, embedding, head, vector = 3e-3 * math.sqrt(128 / max(128, width)), 0.0, 50, 5, 15
    else:
        rate, warmup, embedding, head, vector = 3e-3 * 128 / max(128, width), 0.05, 1, 1, 1
    tuned = {"beta1": 0.8, "beta2": 0.99, "muon_momentum": 0.9, "warmup_fraction": 0.04}  # see docs/training.md
    tuned |= {"muon_rows": 64} if width <= 512 else {}  # wider models were not tried
    rate = rate if cfg.learning_rate is None else cfg.learning_rate
    schedule = cfg.schedule or ("cosine" if cfg.lr_decay_iters else "trapezoid")
    derived = {
        "learning_rate": rate,
        "muon_lr": 10 * rate,
        "embedding_lr": embedding * rate,
        "head_lr": head * rate,
        "vector_lr": vector * rate,
        "muon_weight_decay": cfg.weight_decay,
        "muon_rows": 0,
        "schedule": schedule,
        "warmup_fraction": warmup,
        "min_lr_fraction": 0.1 if schedule == "cosine" else 0.0,
    }
    derived |= tuned if unit_scale(cfg) and not cfg.as_released else MOMENTA
    cfg = replace(cfg, **{key: value for key, value in derived.items() if getattr(cfg, key) is None})  # type: ignore[arg-type]
    if cfg.min_lr is not None and rate:
        cfg.min_lr_fraction = min(1.0, cfg.min_lr / rate)
    if cfg.pretrained and not cfg.lora_rank and rate > 1e-3:
        warn(f"learning_rate={rate} is likely to ruin pretrained weights; 3e-5 to 2e-4 is usual")
    return cfg


def micro_batches(cfg: Config, processes: int) -> tuple[int, int]:
    """The rows in a micro-batch, and the micro-batches in a step over all the processes."""
    count = cfg.gradient_accumulation_steps or 1
    shared = not cfg.gradient_accumulation_steps and cfg.batch_size % processes == 0  # they split the one batch
    if count % processes and not shared:
        problem = f"gradient_accumulation_steps={count} is over all {processes} processes, and must divide evenly"
        raise UserError(f"{problem}.\nTry --gradient_accumulation_steps={math.ceil(count / processes) * processes}.")
    rows = cfg.batch_size // processes if shared else cfg.batch_size
    if rows % (size := cfg.micro_batch_size or rows):
        raise indivisible("micro_batch_size", size, "a process's batch_size", rows)
    return size, cfg.rows_per_step // size


def planned_steps(cfg: Config, rows_per_step: int, block_size: int, epoch_rows: int | None) -> int:
    """The shortest of the lengths that were asked for."""
    lengths = [] if cfg.max_iters is None else [cfg.max_iters]
    if cfg.total_tokens:
        lengths.append(math.ceil(cfg.total_tokens / (rows_per_step * block_size)))
    steps = min(lengths, default=DEFAULT_STEPS)
    passes = cfg.max_epochs or DEFAULT_PASSES * (cfg.pretrained and not lengths and not cfg.as_released)
    return min(steps, max(1, int(passes * epoch_rows / rows_per_step))) if passes and epoch_rows else steps


def last_step(cfg: Config, epoch_rows: int | None, step: int, tokens: int) -> int:
    """Where a run that has come this far ends. A budget of tokens stays the same budget if the batch has changed."""
    steps = planned_steps(cfg, cfg.rows_per_step, cfg.context, epoch_rows)
    by_tokens = steps != cfg.max_iters and (cfg.total_tokens or cfg.max_epochs)
    return steps + step - tokens // cfg.tokens_per_step if by_tokens else steps
