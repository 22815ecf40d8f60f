"""Reading a Hugging Face model, from the hub or a folder, as one of ours. Each file is fetched when it is needed."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.checkpoints.folders import SavedModel
from harness.errors import UserError
from harness.files import read_json
from harness.hf import hub
from harness.hf.architectures import ARCHITECTURES, INDEX, LLAMA3_ROPE, WEIGHTS, Shape, is_transposed, layout
from harness.tokenizer import HUB_FILES, Tokenizer, load_tokenizer

if TYPE_CHECKING:
    from harness.checkpoints.tensors import Rows, StoredTensor

ONLY = {"quantization_config": (None,), "partial_rotary_factor": (1.0, None), "is_causal": (True,)}  # in any model
# Our settings where an architecture has no say.
OFF = dict.fromkeys(["window", "token_shift", "bigram_rows", "value_embeddings", "soliton_n_modes", "rg_period"], 0)
UNSAID: dict[str, Any] = OFF | {"bias": False, "norm_gain": True, "rope_theta": 10_000.0, "rope_scaling": None}
BUFFERS = re.compile(r"\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)$")  # constants that old releases saved


@dataclass
class ImportedModel(SavedModel):
    name: str
    model_type: str

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(files_of(self.name, HUB_FILES))

    def weights(self) -> Iterator[tuple[str, "Rows"]]:
        from harness.checkpoints.tensors import StoredTensor  # not at the top: preparing data needs no torch

        tensors, stored = layout(self.model_type, self.settings), self.stored_tensors()
        cure = "The weights are incomplete, or are not those of its config.json."

        def take(name: str, shape: Shape) -> StoredTensor:
            shape = shape[::-1] if is_transposed(name) else shape
            if (tensor := stored.pop(short(name), None)) is None or tensor.shape != shape:
                raise UserError(f"{self.name} has no tensor {name} of shape {shape}.\n{cure}")
            return tensor

        if self.settings["tie_embeddings"] and (head := stored.pop("lm_head.weight", None)):
            embed = stored.setdefault(short(*tensors["embed"]), head)
            if not all(head[rows].equal(embed[rows]) for rows in (slice(256), slice(-256, None))):
                problem = f"{self.name} is said to be tied, but its lm_head.weight differs from its embedding"
                raise UserError(f"{problem}.\nSet tie_word_embeddings to false in its config.json.")
        ours: dict[str, Rows] = {}
        for name, parts in tensors.items():
            found = [take(*part) for part in parts.items()]
            pieces = [piece for tensor in found for piece in tensor.pieces]
            ours[name] = StoredTensor(pieces, found[0].row_shape, transposed=any(map(is_transposed, parts)))
        if extra := [name for name in stored if not BUFFERS.search(name)]:
            raise UserError(f"{self.name} has tensors that a {self.model_type} lacks: {', '.join(extra[:3])}.\n{cure}")
        return iter(ours.items())

    def stored_tensors(self) -> dict[str, "StoredTensor"]:
        """Those of the one file, or else those that the index names. No other weights are downloaded or read."""
        from harness.checkpoints.tensors import index_tensors

        folder = files_of(self.name, ["config.json", WEIGHTS, INDEX])
        if (folder / WEIGHTS).exists():
            return {short(name): tensor for name, tensor in index_tensors([folder / WEIGHTS]).items()}
        if not (folder / INDEX).exists():
            refuse_adapter(self.name)
            cure = "Pickles such as pytorch_model.bin are never read; if you trust one, save_pretrained converts it."
            raise UserError(f"found no {WEIGHTS} for {self.name}.\n{cure}")
        places = read_json(folder / INDEX).get("weight_map", {})
        folder = files_of(self.name, [INDEX, *set(places.values())])
        shards = {file: index_tensors([folder / file]) for file in set(places.values())}
        return {short(name): shards[file][name] for name, file in places.items() if name in shards[file]}


def short(name: str) -> str:
    """A model that was saved without its head, as GPT-2 was, has no prefix on its names."""
    return name.removeprefix("model.").removeprefix("transformer.")


def files_of(name: str, patterns: Sequence[str]) -> Path:
    folder = Path(name).expanduser()
    return folder if folder.exists() else hub.fetch(name, patterns)


def refuse_adapter(name: str) -> None:
    if (path := files_of(name, ["*config.json"]) / "adapter_config.json").is_file():
        base = read_json(path).get("base_model_name_or_path") or "another model"
        cure = "Merge it with peft's merge_and_unload(), save it with its tokenizer, and name that folder."
        raise UserError(f"{name} is a PEFT adapter for {base}, not a whole model.\n{cure}")


def import_model(name: str) -> ImportedModel:
    """The model with this hub id or in this folder. Only its config.json is read."""
    folder = files_of(name, ["config.json"])
    if not (folder / "config.json").is_file():
        refuse_adapter(name)
        raise UserError(f"{name} holds no model: it has no config.json.\nName a run, checkpoint or model folder.")
    config = read_json(folder / "config.json")
    return ImportedModel(folder, read_settings(name, config), name, config["model_type"])


def unsupported(name: str, key: str, value: Any, supported: str) -> UserError:
    return UserError(f"{name} has {key}={json.dumps(value)[:200]}, which nanomill cannot run.\nIt takes {supported}.")


def read_settings(name: str, config: dict[str, Any]) -> dict[str, Any]:
    """ModelConfig's fields, from a config.json."""
    if (model_type := str(config.get("model_type"))) not in ARCHITECTURES:
        raise unsupported(name, "model_type", model_type, ", ".join(ARCHITECTURES))
    architecture = ARCHITECTURES[model_type]
    config = dict(architecture.keys.values()) | config
    if "rope_theta" in architecture.keys:
        config |= read_rope(name, config)
    if "window" in architecture.keys:
        config["sliding_window"] = read_window(name, config)
    for key, values in (ONLY | architecture.only).items():
        if config.get(key, values[0]) not in values:
            raise unsupported(name, key, config[key], f"only {' or '.join(map(json.dumps, values))} there")
    if model_type == "llama" and config["attention_bias"] != config.get("mlp_bias", False):
        raise unsupported(name, "attention_bias", config["attention_bias"], "that only with mlp_bias the same")

    settings = UNSAID | architecture.fixed
    for ours, (theirs, _) in architecture.keys.items():
        settings[ours] = config[theirs]
        follows = settings[ours] is None and ours in ("n_kv_head", "head_dim", "n_hidden")
        if not (ours in ("bias", "window", "tie_embeddings", "rope_scaling") or follows or is_positive(settings[ours])):
            raise unsupported(name, theirs, settings[ours], "a positive number there")
    return settings | {
        "n_kv_head": settings.get("n_kv_head") or settings["n_head"],
        "head_dim": settings.get("head_dim") or settings["n_embd"] // settings["n_head"],
        "n_hidden": settings["n_hidden"] or 4 * settings["n_embd"],
    }


def is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and value > 0


def read_rope(name: str, config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 writes `rope_theta` and `rope_scaling`; version 5 writes both into `rope_parameters`."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(given := config.get(key) or {}, dict) or any(isinstance(part, dict) for part in given.values()):
        raise unsupported(name, key, given, "one set of RoPE settings for all layers")
    rope = {"original_max_position_embeddings": config["max_position_embeddings"]} | config | given
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise unsupported(name, "rope_type", kind, "default or llama3")
    scaling = {part: rope.get(part) for part in LLAMA3_ROPE} if kind == "llama3" else None
    if scaling and not all(map(is_positive, scaling.values())):
        raise unsupported(name, key, given, f"llama3 with {', '.join(LLAMA3_ROPE)}")
    return {"rope_scaling": scaling} | {part: rope.get(part) for part in ("rope_theta", "partial_rotary_factor")}


def read_window(name: str, config: dict[str, Any]) -> int:
    """The one window of all layers, or 0."""
    if config["model_type"].startswith("qwen"):  # off by default; when on, it starts at the layer of this number
        config = {"use_sliding_window": False, "max_window_layers": 28} | config
    window = (config["sliding_window"] or 0) if config.get("use_sliding_window", True) else 0
    if kinds := config.get("layer_types"):
        if set(kinds) not in ({"full_attention"}, {"sliding_attention"}):
            raise unsupported(name, "layer_types", sorted(set(kinds)), "a sliding window in all layers or in none")
        return window if "sliding_attention" in kinds else 0
    first = config.get("max_window_layers", 0)
    if window and 0 < first < config["num_hidden_layers"]:
        raise unsupported(name, "max_window_layers", first, "a sliding window in all layers or in none")
    return 0 if first else window
