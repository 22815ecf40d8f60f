"""Translates what config.json says of each layer into our `layer_pattern`, and back. Each family says it differently.

A reader returns a dict of ModelConfig's fields for every layer. A writer does the reverse.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass

from harness.families.gemma3 import query_scalar
from harness.families.qwen3_5 import Options
from harness.files import Json
from harness.hf.rope import Unsupported, read_rope
from model import ModelConfig

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"


def layer_types(config: Json, default: list[str], allowed: list[str]) -> list[str]:
    """Returns each layer's type. Older files have no `layer_types`, and get `default`."""
    types = config.get("layer_types") or default
    if len(types) != config["num_hidden_layers"] or not all(kind in allowed for kind in types):
        raise Unsupported("layer_types", types, f"{' or '.join(allowed)} for each layer")
    return types


def every_nth(n: int, count: int) -> list[bool]:
    """Returns `count` flags, of which the nth, the 2nth and so on are true."""
    return [(1 + i) % n == 0 for i in range(count)]


def period_of(flags: list[bool]) -> int | None:
    """Returns n if every nth of these is true, and no other."""
    if not any(flags):
        return None
    period = 1 + flags.index(True)
    return period if flags == every_nth(period, len(flags)) else None


def write_windows(layers: list[ModelConfig]) -> Json:
    """Returns the keys that say which layers have a window. The format has one size for them all."""
    windows = [layer.window for layer in layers]
    types = [SLIDING if window else FULL for window in windows]
    return {"sliding_window": max(windows) or None, "layer_types": types}


def window_of(kind: str, window: int | None) -> int:
    return window if window and kind == SLIDING else 0


# ---- Mistral: one window for all layers ----


def read_mistral(config: Json) -> list[Json]:
    types = layer_types(config, [SLIDING] * config["num_hidden_layers"], [SLIDING, FULL])
    if len(set(types)) > 1:
        raise Unsupported("layer_types", sorted(set(types)), "a sliding window in all layers or in none")
    window = config.get("sliding_window", 4096)
    return [{"window": window_of(kind, window)} for kind in types]


def write_mistral(layers: list[ModelConfig]) -> Json:
    return {"sliding_window": layers[0].window or None}


# ---- Qwen2 and Qwen3: a window in any of the layers ----


def read_qwen(config: Json) -> list[Json]:
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    full_layers = config.get("max_window_layers", 28)  # despite its name, the window starts after this many layers
    default = [FULL if i < full_layers else SLIDING for i in range(config["num_hidden_layers"])]
    types = layer_types(config, default, [SLIDING, FULL])
    return [{"window": window_of(kind, window)} for kind in types]


def write_qwen(layers: list[ModelConfig]) -> Json:
    windows = [layer.window for layer in layers]
    config = write_windows(layers) | {"use_sliding_window": any(windows)}
    config["max_window_layers"] = 0 if all(windows) else len(layers)
    if len(set(windows)) == 1:  # the other keys suffice, and every version of transformers reads them
        del config["layer_types"]
    return config


# ---- SmolLM3: a Llama, some of whose layers have no RoPE ----


def read_smollm3(config: Json) -> list[Json]:
    count = config["num_hidden_layers"]
    interval = config.get("no_rope_layer_interval", 4)
    has_rope = config.get("no_rope_layers")  # despite its name, 1 means that a layer has RoPE
    if not has_rope:
        has_rope = [not is_nth for is_nth in every_nth(interval, count)]
    if len(has_rope) < count:
        raise Unsupported("no_rope_layers", has_rope, "0 or 1 for each layer")
    window = config.get("sliding_window") if config.get("use_sliding_window") else None
    default = [FULL if rope else SLIDING for rope in has_rope[:count]]
    types = layer_types(config, default, [SLIDING, FULL])

    layers = []
    for kind, rope in zip(types, has_rope, strict=False):
        layers.append({"positions": "rope" if rope else "none", "window": window_of(kind, window)})
    return layers


def write_smollm3(layers: list[ModelConfig]) -> Json:
    return write_windows(layers) | {
        "use_sliding_window": any(layer.window for layer in layers),
        "no_rope_layers": [int(layer.positions == "rope") for layer in layers],
    }


# ---- Gemma 3: windowed and full layers, each kind with a RoPE of its own ----


def read_gemma3(config: Json) -> list[Json]:
    # transformers 5 writes `rope_parameters`. The other keys are version 4's.
    rope_by_kind = config.get("rope_parameters") or {}
    local = {"rope_theta": config.get("rope_local_base_freq", 10_000.0)}
    local |= rope_by_kind.get(SLIDING) or {}
    full = {"rope_theta": config.get("rope_theta", 1e6)}
    full |= rope_by_kind.get(FULL) or {}
    full |= config.get("rope_scaling") or {}

    options = {"mixer_options": {"query_pre_attn_scalar": config.get("query_pre_attn_scalar", 256)}}
    kinds = {
        SLIDING: options | read_rope(local, scalings=[]) | {"window": config.get("sliding_window", 4096) or 0},
        FULL: options | read_rope(full, scalings=["linear"]) | {"window": 0},
    }
    is_full = every_nth(config.get("sliding_window_pattern", 6), config["num_hidden_layers"])
    default = [FULL if flag else SLIDING for flag in is_full]
    return [kinds[kind] for kind in layer_types(config, default, [SLIDING, FULL])]


def write_gemma3(layers: list[ModelConfig]) -> Json:
    config = write_windows(layers) | {"query_pre_attn_scalar": query_scalar(layers[0])}
    config["sliding_window"] = config["sliding_window"] or layers[0].block_size  # transformers needs one, used or not
    period = period_of([not layer.window for layer in layers])
    if period:  # the first versions that had Gemma 3 read no layer_types
        config["sliding_window_pattern"] = period
    for layer in layers:
        if layer.window:
            config["rope_local_base_freq"] = layer.rope_theta
        else:
            config["rope_theta"] = layer.rope_theta
            config["rope_scaling"] = {"rope_type": "linear", **layer.rope_scaling} if layer.rope_scaling else None
    return config


# ---- Qwen3.5: the delta rule, and gated attention ----

QWEN3_5_OPTIONS = asdict(Options(16, 32, 128, 128))  # what transformers assumes
QWEN3_5_MIXERS = {LINEAR: "delta", FULL: "gated_attention"}


def read_qwen3_5(config: Json) -> list[Json]:
    given = QWEN3_5_OPTIONS | config | (config.get("rope_parameters") or {})
    options = {key: given[key] for key in QWEN3_5_OPTIONS}
    is_full = every_nth(config.get("full_attention_interval", 4), config["num_hidden_layers"])
    default = [FULL if flag else LINEAR for flag in is_full]
    types = layer_types(config, default, [LINEAR, FULL])
    return [{"mixer": QWEN3_5_MIXERS[kind], "mixer_options": options} for kind in types]


def write_qwen3_5(layers: list[ModelConfig]) -> Json:
    types = [LINEAR if layer.mixer == "delta" else FULL for layer in layers]
    return asdict(Options.of(layers[0])) | {"layer_types": types}


# ---- Any family ----


@dataclass(frozen=True)
class Dialect:
    """A dialect is the way in which one family's config.json describes its layers."""

    settings: tuple[str, ...]  # the fields of ModelConfig that `read` returns for each layer
    read: Callable[[Json], list[Json]]
    write: Callable[[list[ModelConfig]], Json]


DIALECTS = {  # by model_type. In the others, all layers are alike and have no window
    "mistral": Dialect(("window",), read_mistral, write_mistral),
    "qwen2": Dialect(("window",), read_qwen, write_qwen),
    "qwen3": Dialect(("window",), read_qwen, write_qwen),
    "smollm3": Dialect(("window", "positions"), read_smollm3, write_smollm3),
    "gemma3_text": Dialect(("window", "rope_theta", "rope_scaling", "mixer_options"), read_gemma3, write_gemma3),
    "qwen3_5_text": Dialect(("mixer", "mixer_options"), read_qwen3_5, write_qwen3_5),
}


def layer_settings(model_type: str) -> tuple[str, ...]:
    """Returns the fields of ModelConfig that this file translates for a family. architectures.py has the others."""
    return DIALECTS[model_type].settings if model_type in DIALECTS else ()


def read_layers(model_type: str, config: Json) -> Json:
    """Returns the first layer's settings, and the shortest `layer_pattern` that gives the others."""
    if model_type not in DIALECTS:
        return {}
    layers = DIALECTS[model_type].read(config)
    first = layers[0]
    period = 1
    while layers[period:] != layers[:-period]:  # until each layer is like the one `period` before it
        period += 1
    pattern = []
    for layer in layers[:period]:
        pattern.append({key: value for key, value in layer.items() if value != first[key]})
    return first | {"layer_pattern": pattern if period > 1 else None}


def write_layers(model_type: str, config: ModelConfig) -> Json:
    if model_type not in DIALECTS:
        return {}
    return DIALECTS[model_type].write(config.layers())


def layer_obstacles(model_type: str, config: ModelConfig) -> list[str]:
    """Returns, as `key=value`, the layers' settings that change if they are written to config.json and read back."""
    layers = config.layers()
    if model_type == "qwen3_5_text" and all(layer.mixer == "delta" for layer in layers):
        return ["mixer=delta in every layer"]  # transformers cannot run that
    read_back: list[Json] = [{}] * len(layers)
    if model_type in DIALECTS:
        written = write_layers(model_type, config) | {"num_hidden_layers": config.n_layer}
        try:
            read_back = DIALECTS[model_type].read(written)
        except Unsupported as error:
            return [f"{error.key}={error.value}"]

    in_pattern: set[str] = set()
    for changes in config.layer_pattern or []:
        in_pattern.update(changes)
    keys = in_pattern.union(layer_settings(model_type))
    keys.discard("mixer_options")  # they come back with their defaults filled in

    lost = set()
    for layer, theirs in zip(layers, read_back, strict=True):
        for key in keys:
            their_value = theirs.get(key, getattr(config, key))  # unless it is set by layer, the whole model's
            if their_value != getattr(layer, key):
                lost.add("layer_pattern" if key in in_pattern else key)
    return [f"{key}={getattr(config, key)}" for key in sorted(lost)]
