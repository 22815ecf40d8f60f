"""Reads config.json and state.json of any stored format, and returns them in today's.

Nothing else knows that there was another format. To add one, raise FORMAT and chain one more function here.
tests/fixtures has stopped runs of each release, which every later version must resume.
"""

import math
from pathlib import Path

from harness.files import Json, read_json

FORMAT = 2


def read_model_config(folder: Path) -> Json:
    """Returns a model folder's config.json."""
    config = read_json(folder / "config.json", FORMAT)
    if config["format"] == 1:
        config = config_from_1(config)
    return {"diverged": False, "worse_than_best": False, "blend": None} | config


def read_run_state(checkpoint: Path) -> Json:
    """Returns a checkpoint's state.json."""
    state = read_json(checkpoint / "state.json", FORMAT)
    if state["format"] == 1:
        state = state_from_1(state, read_model_config(checkpoint))
    return state


# ---- Format 1 ----

# Format 1 stored these defaults as if the user had given them.
DEFAULTS_1: Json = {
    "init_from": "scratch", "seed": 1337, "always_save_checkpoint": True, "keep_last": 3, "max_skips": 20,
    "export_interval": 0, "fields": [], "special_tokens": False, "extend_vocab": 0, "data_dir": "data",
    "val_fraction": 0.05, "val_source": [], "on_bad_record": "error", "train_on": "assistant", "stream": False,
    "shard_tokens": 2**22, "outage_timeout": 600.0, "arch": "gpt", "dropout": 0.0, "batch_size": 16,
    "optimizer": "muon", "muon_steps": 5, "weight_decay": 0.0, "grad_clip": 1.0, "decay_lr": True,
    "decay_fraction": 0.6, "eval_interval": 100, "eval_iters": 20, "log_interval": 10, "prompts": [],
    "sample_interval": 0, "eval_texts": [], "eval_text_start": "", "eval_text_chars": 0, "tensorboard": False,
    "wandb_log": False, "wandb_project": "nanomill", "fsdp": False, "expandable_segments": False,
    "deterministic": False, "max_new_tokens": 500, "temperature": 0.8, "top_k": 200, "top_p": 1.0, "chat": False,
}  # fmt: skip
# Release 0.1.0 also stored these. Its runs have no `as_released`, or a true one if a later version resumed them.
DEFAULTS_0_1_0: Json = {"beta1": 0.9, "beta2": 0.95, "muon_momentum": 0.95, "activation_checkpointing": False}
# These were stored too, though they are not a run's settings.
NOT_THE_RUNS = (
    "as_released", "show", "start", "num_samples", "to", "bits", "adapter", "corpora", "schemes", "only_corpus",
    "only_scheme", "quick", "force",
)  # fmt: skip


def config_from_1(config: Json) -> Json:
    """Format 1 kept LoRA's settings among the model's, and its base model under a key of its own."""
    model = dict(config["model"])
    lora = {
        "rank": model.pop("lora_rank", 0),
        "alpha": model.pop("lora_alpha", None),
        "quantize": model.pop("quantize", None),
        "base": config.get("base"),
    }
    return {"format": 2, "step": config["step"], "model": model, "lora": lora if lora["rank"] else None}


def state_from_1(state: Json, config: Json) -> Json:
    progress = dict(state["progress"])
    progress["evaluated"] = progress.pop("reviewed")
    max_steps = progress.pop("max_steps", None)
    history = take_history_1(progress)
    return {
        "format": 2,
        "record": record_from_1(state, config, max_steps),
        "progress": progress,
        "history": history,
        "scaler": state["scaler"],
        "bookmarks": state["bookmarks"],
    }


def take_history_1(progress: Json) -> Json:
    """Removes from `progress` what only the report needs, and returns it."""
    first_text_scores: Json = {}
    for label, value in progress.pop("first_perplexities").items():
        name, _, key = label.rpartition(" ")
        first_text_scores.setdefault(name, {})[key] = value
    health = progress.pop("health", {})
    return {
        "scores": progress.pop("scores"),
        "scored_step": progress.pop("scored_step"),
        "first_text_scores": first_text_scores,
        "text_scores": progress.pop("text_scores", {}),
        "noted_forgetting": health.get("forgot", False),
        "mean_loss": health.get("mean"),
        "lowest_mean_loss": health.get("lowest"),
        "diverged": health.get("diverged", False),
        "good_step": health.get("good", 0),
        "elapsed_s": progress.pop("elapsed_s"),
        "wandb_id": progress.pop("wandb_id"),
    }


def record_from_1(state: Json, config: Json, max_steps: int | None) -> Json:
    is_0_1_0 = state["given"].get("as_released", True)
    defaults = DEFAULTS_1 | DEFAULTS_0_1_0 if is_0_1_0 else DEFAULTS_1
    given = {key: value for key, value in values_set_in(state["given"]).items() if value != defaults.get(key)}

    model = config["model"]
    shape = {key: value for key, value in model.items() if key not in ("vocab_size", "block_size")}
    settings = DEFAULTS_1 | {"muon_rows": 0, "lora_rank": 0} | values_set_in(state["settings"]) | shape
    settings.setdefault("gradient_accumulation_steps", 1)
    pretrained = settings["init_from"] != "scratch"
    if pretrained or settings["optimizer"] != "muon":
        settings["weight_init"] = "small"
    else:
        settings["weight_init"] = "unit" if is_0_1_0 else "tuned"
    settings["max_iters"] = last_step_0_1_0(settings, state) if max_steps is None else max_steps
    if settings.get("warmup_iters", 0) >= settings["max_iters"]:  # it was shortened each time that it was used
        settings["warmup_iters"] = settings["max_iters"] // 10

    return {
        "name": None,
        "given": given,
        "settings": settings,
        "base_model": model if pretrained else None,
        "base_fingerprint": config["lora"]["base"]["fingerprint"] if config["lora"] else None,
        "corpus": {
            "fingerprint": state["corpus"],
            "tokenizer": state["tokenizer"],
            "vocab_size": model["vocab_size"],
            "epoch_rows": state["epoch_rows"],
        },
        "code": {},  # it had hashes of four files, but no copy to compare with
    }


def last_step_0_1_0(settings: Json, state: Json) -> int:
    """That release stored only the limits, and worked out at each start where the run would end."""
    rows = settings["batch_size"] * settings["gradient_accumulation_steps"]
    tokens_per_step = rows * settings["block_size"]
    ahead = state["progress"]["step"] - state["progress"]["tokens"] // tokens_per_step  # if the batch has changed
    limits = []
    if "max_iters" in settings:
        limits.append(settings["max_iters"])
    if "total_tokens" in settings:
        limits.append(ahead + math.ceil(settings["total_tokens"] / tokens_per_step))
    if not limits:
        limits.append(500)
    if "max_epochs" in settings:
        limits.append(ahead + max(1, int(settings["max_epochs"] * state["epoch_rows"] / rows)))
    return min(limits)


def values_set_in(settings: Json) -> Json:
    """Returns the settings that had a value. None meant unset, apart from top_k's, which meant all tokens."""
    settings = settings | {"top_k": settings["top_k"] or 0}
    return {key: value for key, value in settings.items() if value is not None and key not in NOT_THE_RUNS}
