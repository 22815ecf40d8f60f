"""Refuses settings that cannot work together, and warns of those that will be ignored or are likely mistakes."""

from types import UnionType

from harness.errors import UserError, choose, indivisible, warn
from harness.families.checks import wrong_option
from harness.files import Json
from harness.hf.exportable import check_exportable
from harness.hf.rope import LLAMA3_ROPE
from harness.settings import Config, ModelSettings
from harness.settings.defaults import given_shape
from harness.settings.keys import SECTIONS
from model import MIXERS, MLPS, WEIGHT_INITS, ModelConfig

LAYER_KEYS: dict[str, type | UnionType] = {  # those that layer_pattern takes, and their types
    "mixer": str,
    "mlp": str,
    "window": int,
    "positions": str,
    "rope_theta": int | float,
    "rope_scaling": dict | None,
}


def check_config(cfg: Config, given: Json) -> None:
    check_field_names()
    check_shape(cfg.model)
    choose("weight_init", cfg.weight_init, WEIGHT_INITS)
    if (cfg.lora_rank and not cfg.pretrained) or (cfg.quantize and not cfg.lora_rank):
        raise UserError("LoRA needs a model to adapt, and quantize needs LoRA.\nPass --init_from and --lora_rank.")
    for key in ("lora_alpha", "lora_rows"):
        if given.get(key) and "lora_rank" not in given:
            raise UserError(f"{key} has no effect without LoRA.\nPass --lora_rank too, or leave it out.")
    if cfg.lora_rows and (min(cfg.lora_rows) < 0 or max(cfg.lora_rows) >= cfg.model.vocab_size):
        raise UserError(f"lora_rows={cfg.lora_rows} is out of range.\nThe model has {cfg.model.vocab_size} rows.")
    if cfg.quantize and cfg.fsdp:
        raise UserError("four-bit weights cannot be sharded.\nPass --fsdp=False: each process then holds them all.")
    if cfg.quantize and cfg.fp8:
        raise UserError("four-bit weights cannot be multiplied in fp8.\nLeave out --fp8 or --quantize.")
    if cfg.export_interval:
        check_exportable(cfg.model, tokenizer=None)
    validates = cfg.val_fraction or cfg.val_source
    if cfg.max_forgetting is not None and not (cfg.pretrained and cfg.eval_texts and validates):
        warn("max_forgetting has no effect without init_from, eval_texts and a validation split")
    if cfg.pretrained and not cfg.lora_rank and cfg.learning_rate > 1e-3:
        warn(f"learning_rate={cfg.learning_rate} is likely to ruin pretrained weights; 3e-5 to 2e-4 is usual")


def check_field_names() -> None:
    """Refuses a field that the user has added to ModelConfig under the name of another setting."""
    for title, section in SECTIONS.items():
        taken = section.keys() & SECTIONS["Shape"].keys()
        if taken and title != "Shape":
            raise UserError(
                f"ModelConfig's field {min(taken)} has the name of another setting.\nRename it in model.py."
            )


def check_shape(model: ModelConfig) -> None:
    for changes in model.layer_pattern or []:
        check_layer_changes(changes)
    if len(model.layer_pattern or []) > model.n_layer > 0:
        raise UserError(f"layer_pattern is longer than n_layer={model.n_layer}.\nShorten it, or add layers.")
    for layer in [model, *model.layers()]:
        check_layer(layer)
    wrong = wrong_option(model)
    if wrong:
        raise UserError(
            f"the mixer cannot have {wrong.key}={wrong.value!r}.\nIn mixer_options it takes {wrong.wanted}."
        )


def check_layer_changes(changes: Json) -> None:
    """Refuses an entry of layer_pattern with a key that a single layer cannot change, or with a wrong value."""
    for key, value in changes.items():
        if key not in LAYER_KEYS:
            raise UserError(f"layer_pattern cannot change {key}.\nIt takes {', '.join(LAYER_KEYS)}.")
        SECTIONS["Shape"][key].check(value, where="layer_pattern: ")
        if not isinstance(value, LAYER_KEYS[key]) or value == "learned":  # learned positions come before all layers
            raise UserError(f"a layer cannot have {key}={value!r}.\nCorrect that in layer_pattern.")


def check_layer(model: ModelConfig) -> None:
    for key in ("n_layer", "n_embd", "rope_theta", "norm_eps"):
        value = getattr(model, key)
        if value <= 0:
            raise UserError(f"{key}={value} is out of range.\nIt must be above 0.")
    choose("mixer", model.mixer, MIXERS)
    choose("mlp", model.mlp, MLPS)
    keys = set(model.rope_scaling or ["factor"])
    if keys != {"factor"} and not keys >= set(LLAMA3_ROPE):
        raise UserError(f"rope_scaling={model.rope_scaling} is not valid.\nGive factor, or {', '.join(LLAMA3_ROPE)}.")
    if model.n_head % model.n_kv_head:
        raise indivisible("n_kv_head", model.n_kv_head, "n_head", model.n_head)
    if model.positions == "rope" and model.head_dim % 2:
        raise UserError(f"rotary positions need an even head size, not {model.head_dim}.\nSet --head_dim.")


def check_heads(model: ModelConfig, given: Json) -> None:
    """Refuses heads that do not share out the width evenly, unless their size was given."""
    if not given.get("head_dim") and model.n_embd % model.n_head:
        raise indivisible("n_head", model.n_head, "n_embd", model.n_embd)


def check_context(block_size: int, model: Json) -> None:
    """Refuses a context longer than a saved model's if its positions are learned, and otherwise warns of it."""
    longest = model["block_size"]
    if block_size <= longest:
        return
    if model["positions"] == "learned":
        raise UserError(f"the model has only {longest} positions.\nLower --block_size to that, or leave it out.")
    warn(f"block_size={block_size} is beyond the {longest} positions that the model was trained on")


def warn_of_ignored(cfg: Config, given: Json) -> None:
    """Names the given settings that a pretrained model overrules."""
    ignored = []
    for key, value in given_shape(given).items():
        if value != getattr(cfg.model, key):
            ignored.append(f"{key}={value}")
    if cfg.arch != ModelSettings.arch:
        ignored.append(f"arch={cfg.arch}")
    if cfg.tokenizer and not cfg.dataset:  # with a dataset, it may describe those bins
        ignored.append(f"tokenizer={cfg.tokenizer}")
    if ignored:
        warn(f"the shape and the tokenizer are those of {cfg.init_from}; ignoring {', '.join(ignored)}")
