"""Reads a Hugging Face config.json as the fields of ModelConfig, and refuses by name whatever model.py cannot run."""

import json

from harness.errors import UserError
from harness.families.checks import wrong_option
from harness.files import Json
from harness.hf.architectures import ARCHITECTURES, TEXT_TYPES, Architecture
from harness.hf.layers import read_layers
from harness.hf.rope import Unsupported, is_positive, read_rope
from harness.settings.schema import pick
from model import ModelConfig

ACCEPTED_IN_ANY_MODEL: dict[str, list[object]] = {"quantization_config": [None], "is_causal": [True]}

# The settings that an architecture does not mention. They are spelled out, so that an edit to ModelConfig's defaults
# cannot change an imported model.
BASE_SETTINGS: Json = {
    "window": 0,
    "layer_pattern": None,
    "mixer_options": None,
    "scale_embeddings": False,
    "token_shift": 0,
    "bigram_rows": 0,
    "value_embeddings": 0,
    "soliton_n_modes": 0,
    "rg_period": 0,
    "bias": False,
    "norm_gain": True,
    "rope_theta": 10_000.0,
    "rope_scaling": None,
}


def text_config(config: Json) -> Json:
    """Returns the text model's config: `text_config` in a multimodal model, and otherwise the whole file."""
    model_type = str(config.get("model_type"))
    if model_type not in TEXT_TYPES:
        return config
    outer = {key: config[key] for key in ("tie_word_embeddings", "quantization_config") if config.get(key) is not None}
    return (config.get("text_config") or {}) | outer | {"model_type": TEXT_TYPES[model_type]}


def read_settings(name: str, config: Json) -> Json:
    """Returns ModelConfig's fields for the model that has this config.json. `name` is only for messages."""
    try:
        return settings_in(text_config(config))
    except Unsupported as error:
        problem = f"{name} has {error.key}={json.dumps(error.value)[:200]}, which nanomill cannot run"
        raise UserError(f"{problem}.\nIt takes {error.supported}.") from None


def settings_in(config: Json) -> Json:
    model_type = str(config.get("model_type"))
    if model_type not in ARCHITECTURES:
        raise Unsupported("model_type", model_type, ", ".join([*ARCHITECTURES, *TEXT_TYPES]))
    architecture = ARCHITECTURES[model_type]

    defaults = {key.name: key.default for key in architecture.keys.values()}
    config = defaults | config
    if "rope_theta" in architecture.keys:
        config |= read_shared_rope(config, architecture)
    check_supported(config, architecture)

    settings = BASE_SETTINGS | architecture.fixed
    for setting, key in architecture.keys.items():
        value = config[key.name]
        if not is_valid(setting, value):
            raise Unsupported(key.name, value, "a positive number there")
        settings[setting] = value

    if not settings.get("n_kv_head"):
        settings["n_kv_head"] = settings["n_head"]
    if not settings.get("head_dim"):
        settings["head_dim"] = settings["n_embd"] // settings["n_head"]
    if not settings["n_hidden"]:
        settings["n_hidden"] = 4 * settings["n_embd"]
    settings |= read_layers(model_type, config)
    wrong = wrong_option(pick(ModelConfig, settings))
    if wrong:
        raise Unsupported(wrong.key, wrong.value, wrong.wanted)
    return settings


def check_supported(config: Json, architecture: Architecture) -> None:
    """Refuses a key that asks for a behaviour which model.py lacks."""
    given = config | (config.get("rope_parameters") or {})
    for key, values in (ACCEPTED_IN_ANY_MODEL | architecture.accepted).items():
        if key in given and given[key] not in values:
            choices = " or ".join(json.dumps(value) for value in values)
            raise Unsupported(key, given[key], f"only {choices} there")
    if config["model_type"] != "qwen3_5_text" and given.get("partial_rotary_factor") not in (1.0, None):
        raise Unsupported("partial_rotary_factor", given["partial_rotary_factor"], "only 1 there")
    if config["model_type"] == "llama" and config["attention_bias"] != config.get("mlp_bias", False):
        raise Unsupported("attention_bias", config["attention_bias"], "that only with mlp_bias the same")


def is_valid(setting: str, value: object) -> bool:
    """Returns whether one of our settings can take this value. Most must be positive numbers."""
    if setting in ("bias", "tie_embeddings", "rope_scaling"):
        return True
    if value is None:
        return setting in ("n_kv_head", "head_dim", "n_hidden")  # these follow from the other sizes
    return is_positive(value)


def read_shared_rope(config: Json, architecture: Architecture) -> Json:
    """Returns the rotary positions of a model whose layers all have the same.

    transformers 4 writes `rope_theta` and `rope_scaling`. Version 5 writes both into `rope_parameters`.
    """
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(key) or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise Unsupported(key, given, "one set of RoPE settings for all layers")
    context = config.get("original_max_position_embeddings", config["max_position_embeddings"])
    parameters = {"rope_theta": config["rope_theta"], "original_max_position_embeddings": context} | given
    return read_rope(parameters, scalings=["llama3"] if "rope_scaling" in architecture.keys else [])
