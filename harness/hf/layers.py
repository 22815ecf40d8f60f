"""Translates what config.json says of each layer into our `layer_pattern`, and back. Each family says it differently.

A reader returns a dict of ModelConfig's fields for every layer. Its writer returns the keys that it would read so.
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


def layer_types(config: Json, usual: list[str], allowed: list[str]) -> list[str]:
    """Returns `layer_types`, or else the usual ones, which older files leave unsaid."""
    types = config.get("layer_types") or usual
    if len(types) != config["num_hidden_layers"] or not all(kind in allowed for kind in types):
        raise Unsupported("layer_types", types, f"{' or '.join(allowed)} for each layer")
    return types


def every(period: int, kind: str, others: str, config: Json) -> list[str]:
    """Returns the layers' types, where every so many has one kind."""
    return [others if (1 + i) % period else kind for i in range(config["num_hidden_layers"])]


def period_of(flags: list[bool]) -> int | None:
    """Returns n if every nth of these is true, and no other."""
    if not any(flags):
        return None
    period = 1 + flags.index(True)
    is_regular = flags == [(1 + i) % period == 0 for i in range(len(flags))]
    return period if is_regular else None


def written_windows(layers: list[ModelConfig]) -> Json:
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
    usual = [FULL if i < full_layers else SLIDING for i in range(config["num_hidden_layers"])]
    return [{"window": window_of(kind, window)} for kind in layer_types(config, usual, [SLIDING, FULL])]


def write_qwen(layers: list[ModelConfig]) -> Json:
    windows = [layer.window for layer in layers]
    config = written_windows(layers) | {"use_sliding_window": any(windows)}
    config["max_window_layers"] = 0 if all(windows) else len(layers)
    if len(set(windows)) == 1:  # the other keys say it all, and to every version of transformers
        del config["layer_types"]
    return config


# ---- SmolLM3: a Llama, some of whose layers have no RoPE ----


def read_smollm3(config: Json) -> list[Json]:
    count = config["num_hidden_layers"]
    interval = config.get("no_rope_layer_interval", 4)
    has_rope = config.get("no_rope_layers") or [(1 + i) % interval for i in range(count)]  # despite its name
    if len(has_rope) < count:
        raise Unsupported("no_rope_layers", has_rope, "0 or 1 for each layer")
    window = config.get("sliding_window") if config.get("use_sliding_window") else None
    usual = [FULL if rope else SLIDING for rope in has_rope[:count]]

    layers = []
    for kind, rope in zip(layer_types(config, usual, [SLIDING, FULL]), has_rope, strict=False):
        layers.append({"positions": "rope" if rope else "none", "window": window_of(kind, window)})
    return layers


def write_smollm3(layers: list[ModelConfig]) -> Json:
    return written_windows(layers) | {
        "use_sliding_window": any(layer.window for layer in layers),
        "no_rope_layers": [int(layer.positions == "rope") for layer in layers],
    }


# ---- Gemma 3: windowed and full layers, each kind with a RoPE of its own ----


def read_gemma3(config: Json) -> list[Json]:
    by_kind = config.get("rope_parameters") or {}  # as transformers 5 writes them. The other keys are version 4's
    local = {"rope_theta": config.get("rope_local_base_freq", 10_000.0)} | (by_kind.get(SLIDING) or {})
    full = (
        {"rope_theta": config.get("rope_theta", 1e6)} | (by_kind.get(FULL) or {}) | (config.get("rope_scaling") or {})
    )
    options = {"mixer_options": {"query_pre_attn_scalar": config.get("query_pre_attn_scalar", 256)}}
    kinds = {
        SLIDING: options | read_rope(local, scalings=[]) | {"window": config.get("sliding_window", 4096) or 0},
        FULL: options | read_rope(full, scalings=["linear"]) | {"window": 0},
    }
    usual = every(config.get("sliding_window_pattern", 6), FULL, SLIDING, config)
    return [kinds[kind] for kind in layer_types(config, usual, [SLIDING, FULL])]


def write_gemma3(layers: list[ModelConfig]) -> Json:
    config = written_windows(layers) | {"query_pre_attn_scalar": query_scalar(layers[0])}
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
    usual = every(config.get("full_attention_interval", 4), FULL, LINEAR, config)
    types = layer_types(config, usual, [LINEAR, FULL])
    return [{"mixer": QWEN3_5_MIXERS[kind], "mixer_options": options} for kind in types]


def write_qwen3_5(layers: list[ModelConfig]) -> Json:
    types = [LINEAR if layer.mixer == "delta" else FULL for layer in layers]
    return asdict(Options.of(layers[0])) | {"layer_types": types}


# ---- Any family ----


@dataclass(frozen=True)
class Dialect:
    read: Callable[[Json], list[Json]]
    write: Callable[[list[ModelConfig]], Json]


DIALECTS = {  # by model_type. In the others, all layers are alike and have no window
    "mistral": Dialect(read_mistral, write_mistral),
    "qwen2": Dialect(read_qwen, write_qwen),
    "qwen3": Dialect(read_qwen, write_qwen),
    "smollm3": Dialect(read_smollm3, write_smollm3),
    "gemma3_text": Dialect(read_gemma3, write_gemma3),
    "qwen3_5_text": Dialect(read_qwen3_5, write_qwen3_5),
}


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
    """Returns, as `key=value`, what of the model's layers would not come back from that family's config.json."""
    ours = config.layers()
    if model_type == "qwen3_5_text" and all(layer.mixer == "delta" for layer in ours):
        return ["mixer=delta in every layer"]  # transformers cannot run that
    theirs: list[Json] = [{}] * len(ours)
    if model_type in DIALECTS:
        sizes = {"num_hidden_layers": config.n_layer}
        try:
            theirs = DIALECTS[model_type].read(write_layers(model_type, config) | sizes)
        except Unsupported as error:
            return [f"{error.key}={error.value}"]

    patterned: set[str] = set()
    for changes in config.layer_pattern or []:
        patterned.update(changes)
    lost = set()
    for layer, read_back in zip(ours, theirs, strict=True):
        for key in (patterned | read_back.keys()) - {"mixer_options"}:  # those come back with their defaults filled in
            if getattr(layer, key) != read_back.get(key, getattr(config, key)):
                lost.add("layer_pattern" if key in patterned else key)
    return [f"{key}={getattr(config, key)}" for key in sorted(lost)]
