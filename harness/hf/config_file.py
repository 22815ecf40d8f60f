"""Reads a Hugging Face config.json as the fields of ModelConfig, and refuses by name whatever model.py cannot run."""

import json

from harness.errors import UserError
from harness.files import Json
from harness.hf.architectures import ARCHITECTURES, LLAMA3_ROPE

ACCEPTED_IN_ANY_MODEL: dict[str, list[object]] = {
    "quantization_config": [None],
    "partial_rotary_factor": [1.0, None],
    "is_causal": [True],
}

# Our settings where an architecture has no say. An edit to ModelConfig's defaults must not change an imported model.
BASE_SETTINGS: Json = {
    "window": 0,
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


def read_settings(name: str, config: Json) -> Json:
    """Returns ModelConfig's fields for the model that has this config.json. `name` is only for messages."""
    model_type = str(config.get("model_type"))
    if model_type not in ARCHITECTURES:
        raise unsupported(name, "model_type", model_type, ", ".join(ARCHITECTURES))
    architecture = ARCHITECTURES[model_type]

    defaults = {key.name: key.default for key in architecture.keys.values()}
    config = defaults | config
    if "rope_theta" in architecture.keys:
        config |= read_rope(name, config)
    if "window" in architecture.keys:
        config["sliding_window"] = read_window(name, config)
    check_supported(name, config)

    settings = BASE_SETTINGS | architecture.fixed
    for setting, key in architecture.keys.items():
        value = config[key.name]
        if not is_valid(setting, value):
            raise unsupported(name, key.name, value, "a positive number there")
        settings[setting] = value

    if not settings.get("n_kv_head"):
        settings["n_kv_head"] = settings["n_head"]
    if not settings.get("head_dim"):
        settings["head_dim"] = settings["n_embd"] // settings["n_head"]
    if not settings["n_hidden"]:
        settings["n_hidden"] = 4 * settings["n_embd"]
    return settings


def unsupported(name: str, key: str, value: object, supported: str) -> UserError:
    shown = json.dumps(value)[:200]
    return UserError(f"{name} has {key}={shown}, which nanomill cannot run.\nIt takes {supported}.")


def check_supported(name: str, config: Json) -> None:
    """Refuses a key that asks for a behaviour which model.py lacks."""
    model_type = config["model_type"]
    accepted = ACCEPTED_IN_ANY_MODEL | ARCHITECTURES[model_type].accepted
    for key, values in accepted.items():
        if key in config and config[key] not in values:
            choices = " or ".join(json.dumps(value) for value in values)
            raise unsupported(name, key, config[key], f"only {choices} there")
    if model_type == "llama" and config["attention_bias"] != config.get("mlp_bias", False):
        raise unsupported(name, "attention_bias", config["attention_bias"], "that only with mlp_bias the same")


def is_valid(setting: str, value: object) -> bool:
    """Returns whether one of our settings can take this value. Most must be positive numbers."""
    if setting in ("bias", "window", "tie_embeddings", "rope_scaling"):
        return True
    if value is None:
        return setting in ("n_kv_head", "head_dim", "n_hidden")  # these follow from the other sizes
    return is_positive(value)


def is_positive(value: object) -> bool:
    return isinstance(value, int | float) and value > 0


def read_rope(name: str, config: Json) -> Json:
    """Returns the keys of rotary positions, as transformers 4 names them.

    Version 4 writes `rope_theta` and `rope_scaling`. Version 5 writes both into `rope_parameters`.
    """
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(key) or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise unsupported(name, key, given, "one set of RoPE settings for all layers")
    rope_type = given.get("rope_type", given.get("type", "default"))
    if rope_type not in ("default", "llama3"):
        raise unsupported(name, "rope_type", rope_type, "default or llama3")

    rope = config | given
    rope.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    scaling = None
    if rope_type == "llama3":
        scaling = {parameter: rope.get(parameter) for parameter in LLAMA3_ROPE}
        if not all(is_positive(value) for value in scaling.values()):
            raise unsupported(name, key, given, f"llama3 with {', '.join(LLAMA3_ROPE)}")
    return {
        "rope_scaling": scaling,
        "rope_theta": rope.get("rope_theta"),
        "partial_rotary_factor": rope.get("partial_rotary_factor"),
    }


def read_window(name: str, config: Json) -> int:
    """Returns the sliding window that all layers share, or 0 if none has one."""
    supported = "a sliding window in all layers or in none"
    if config["model_type"].startswith("qwen"):  # its window is off by default
        config = {"use_sliding_window": False, "max_window_layers": 28} | config
    window = config["sliding_window"] or 0
    if not config.get("use_sliding_window", True):
        window = 0

    layer_types = set(config.get("layer_types") or [])
    if layer_types == {"sliding_attention"}:
        return window
    if layer_types == {"full_attention"}:
        return 0
    if layer_types:
        raise unsupported(name, "layer_types", sorted(layer_types), supported)

    full_layers = config.get("max_window_layers", 0)  # despite its name, the window starts after this many layers
    if window and 0 < full_layers < config["num_hidden_layers"]:
        raise unsupported(name, "max_window_layers", full_layers, supported)
    return 0 if full_layers else window
