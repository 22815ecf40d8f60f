"""Writing one of our models as a folder that transformers 4 and 5 both load."""

import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.checkpoints.folders import SavedModel
from harness.checkpoints.models import merged
from harness.checkpoints.tensors import Rows, in_files, stored_tensors, write_safetensors
from harness.errors import UserError, note, warn
from harness.files import new_folder, write_json
from harness.hf.architectures import ARCHITECTURES, INDEX, LLAMA3_ROPE, WEIGHTS, Shape, is_transposed, layout
from harness.hf.importing import ImportedModel
from harness.tokenizer import Tokenizer

SHARD_BYTES = 2**30  # a shard passes through memory whole
MARK = "exported_by"  # the key of config.json by which an export is known
# Adapters are merged, absent gains become ones, and learned positions use no theta.
HARMLESS = ("dropout", "softcap", "lora_rank", "lora_alpha", "quantize", "norm_gain", "rope_theta")
SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def misfits(model_type: str, settings: dict[str, Any]) -> list[str]:
    """The settings that this architecture cannot express. One that it has never heard of must be off."""
    architecture = ARCHITECTURES[model_type]
    fixed, free = architecture.fixed, {*architecture.keys, *HARMLESS}
    if model_type == "gpt2":
        fixed = fixed | {"n_kv_head": settings["n_head"], "head_dim": settings["n_embd"] / settings["n_head"]}
        free.add("bias")  # zeros stand in for absent ones
    if model_type == "llama" and settings["n_embd"] % settings["n_head"]:  # transformers 5 insists, whatever head_dim
        free.remove("n_head")
    if set(settings.get("rope_scaling") or LLAMA3_ROPE) != set(LLAMA3_ROPE):
        free.discard("rope_scaling")
    return [f"{k}={v}" for k, v in settings.items() if k not in free and (v != fixed[k] if k in fixed else v)]


def nearest_type(settings: dict[str, Any]) -> str:
    def distance(model_type: str) -> tuple[bool, int]:  # QK-norm is the default's: never name it as the obstacle
        return settings["qk_norm"] != ARCHITECTURES[model_type].fixed["qk_norm"], len(misfits(model_type, settings))

    return min(ARCHITECTURES, key=distance)


def obstacles(settings: dict[str, Any]) -> list[str]:
    """What keeps a model with these ModelConfig fields from being exported, as `key=value`. Empty if nothing does."""
    return misfits(nearest_type(settings), settings)


def their_tensors(saved: SavedModel, dtype: torch.dtype | None) -> tuple[str, dict[str, "Part"], torch.dtype]:
    """The model_type to export as, its tensors with adapters merged, and `dtype` or else the weights' own."""
    if found := obstacles(saved.settings):
        cure = "Train without that to export; nanomill's own commands take the model as it is."
        raise UserError(f"an export cannot express {', '.join(found)}.\n{cure}")
    if cap := saved.settings.get("softcap"):
        warn(f"the format has no softcap: the export's logits are not capped at {cap:g}, so it will score differently")
    model_type, weights = nearest_type(saved.settings), dict(merged(saved).weights())
    dtype = dtype or functools.reduce(torch.promote_types, (rows[:1].dtype for rows in weights.values()))
    return model_type, split_weights(weights, model_type, saved.settings), dtype


def export_model(saved: SavedModel, to: Path, dtype: torch.dtype | None = None) -> None:
    """Write the folder `to`, in place of whatever is there. Without `dtype`, the weights keep their precision."""
    (model_type, parts, dtype), tokenizer = their_tensors(saved, dtype), saved.tokenizer()
    if not tokenizer.sentencepiece and "▁" in "".join(map(tokenizer.spelling, tokenizer.encode("a a"))):
        note(f"{tokenizer.name} came without a tokenizer.model, which llama.cpp's converter wants for SentencePiece")
    config = model_config(model_type, saved.settings, dtype) | special_ids(tokenizer)
    with new_folder(to) as draft:
        write_weights(parts, draft, dtype)
        tokenizer.save_for_transformers(draft)
        write_json(draft / "config.json", config)
        write_json(draft / "generation_config.json", generation_config(tokenizer, saved.settings["vocab_size"]))


def export_adapter(saved: SavedModel, to: Path, dtype: torch.dtype | None = None) -> None:
    """As peft saves one: a pair of matrices for each of its unfused layers, where those that we fuse share an A."""
    if not isinstance(saved.base, ImportedModel):
        raise UserError(f"{saved.folder} is no adapter for a Hugging Face model.\nLeave out --adapter.")
    if "embed" in dict(stored_tensors(saved.folder, "model")):
        raise UserError("an adapter alone cannot carry the tokens of extend_vocab.\nLeave out --adapter.")
    weights, kind, tensors = dict(saved.weights()), saved.base.model_type, dict[str, Tensor]()
    for name, shapes in layout(kind, saved.settings).items():
        if (a := weights.get(name.replace(".weight", ".adapter.a.weight"))) and name.endswith(".weight"):
            b = weights[name.replace(".weight", ".adapter.b.weight")][:].split([rows for rows, _ in shapes.values()])
            for theirs, rows in zip(shapes, b, strict=True):
                layer = f"base_model.model.{theirs.removesuffix('.weight')}"
                tensors |= {f"{layer}.lora_A.weight": a[:].to(dtype), f"{layer}.lora_B.weight": rows.to(dtype).clone()}
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "fan_in_fan_out": kind == "gpt2"}
    config |= {"r": saved.settings["lora_rank"], "lora_alpha": saved.settings["lora_alpha"]}
    config |= {"base_model_name_or_path": saved.base.name}
    config |= {"target_modules": sorted({name.split(".")[-3] for name in tensors})}
    with new_folder(to) as draft:
        write_safetensors(tensors, draft / "adapter_model.safetensors", {"format": "pt"})
        saved.tokenizer().save_for_transformers(draft)
        write_json(draft / "adapter_config.json", config)


def model_config(model_type: str, settings: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """In the spelling of transformers 4, which version 5 reads too. Version 4 would ignore version 5's in silence."""
    architecture = ARCHITECTURES[model_type]
    config = {"architectures": [architecture.class_name], "model_type": model_type, MARK: "nanomill"}
    config |= {theirs: settings[ours] for ours, (theirs, _) in architecture.keys.items()}
    config |= {key: values[0] for key, values in architecture.only.items()}
    extra: dict[str, Any] = {"torch_dtype": str(dtype).removeprefix("torch.")}
    if settings.get("rope_scaling"):
        extra["rope_scaling"] = {"rope_type": "llama3"} | settings["rope_scaling"]
    if "window" in architecture.keys:
        extra["sliding_window"] = settings["window"] or None
    if model_type.startswith("qwen"):
        windowed = settings["window"] > 0
        extra |= {"use_sliding_window": windowed, "max_window_layers": 0 if windowed else settings["n_layer"]}
    if model_type == "llama":
        extra["mlp_bias"] = settings["bias"]
    if model_type == "gpt2":
        extra["n_ctx"] = settings["block_size"]  # the name that llama.cpp's converter reads
    return config | extra


def special_ids(tokenizer: Tokenizer) -> dict[str, Any]:
    """An imported model's own, or else the tokenizer's. A null is written out, or transformers would assume an id."""
    names = tokenizer.template_tokens()
    ids = {f"{key}_token_id": tokenizer.vocabulary.get(names.get(f"{key}_token", "")) for key in ("bos", "eos")}
    return ids | tokenizer.model_ids


def generation_config(tokenizer: Tokenizer, vocab_size: int) -> dict[str, Any]:
    pads = [tokenizer.generation.get("pad_token_id"), tokenizer.pad_id, *tokenizer.stop_ids]
    config = {
        "bos_token_id": tokenizer.generation.get("bos_token_id", special_ids(tokenizer)["bos_token_id"]),
        "eos_token_id": tokenizer.stop_ids or None,
        "pad_token_id": next((id for id in pads if id is not None), None),
        "suppress_tokens": list(range(tokenizer.vocab_size, vocab_size)) or None,  # padding, which has no text
    }
    config |= {key: tokenizer.generation.get(key) for key in SAMPLING}
    return {key: value for key, value in config.items() if value is not None}


class Part(NamedTuple):
    """One of their tensors: some rows of one of ours."""

    source: Rows
    first: int
    shape: Shape

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        tensor = self.source[self.first : self.first + self.shape[0]].to(dtype)
        if dtype == torch.float16 and tensor.isinf().any():
            raise UserError(f"{name} has values too large for float16.\nExport with --dtype=bfloat16.")
        return tensor.T if is_transposed(name) else tensor


def split_weights(weights: dict[str, Rows], model_type: str, settings: dict[str, Any]) -> dict[str, Part]:
    tensors, parts = layout(model_type, settings), {}
    if extra := [name for name in weights if name not in tensors]:
        raise UserError(f"a {model_type} has no place for {', '.join(extra[:3])}.\nOnly model.py can run this model.")
    for name, shapes in tensors.items():
        sizes = list(shapes.values())
        shape, source, first = (sum(size[0] for size in sizes), *sizes[0][1:]), weights.get(name), 0
        if source is None and name.endswith("norm.weight") and not settings["norm_gain"]:
            source = torch.ones(shape)
        if source is None and name.endswith("bias") and not settings["bias"] and model_type == "gpt2":
            source = torch.zeros(shape)
        if source is None or tuple(source.shape) != shape:
            raise UserError(f"the saved model has no {name} of shape {shape}.\nRestore its folder, or name another.")
        for their_name, size in shapes.items():
            parts[their_name] = Part(source, first, size)
            first += size[0]
    return parts


def write_weights(parts: dict[str, Part], folder: Path, dtype: torch.dtype) -> None:
    """One file, or shards and their index."""
    sizes, places = {name: math.prod(part.shape) * dtype.itemsize for name, part in parts.items()}, dict[str, str]()
    for number, names in enumerate(groups := in_files(sizes, SHARD_BYTES), start=1):
        file = f"model-{number:05d}-of-{len(groups):05d}.safetensors" if groups[1:] else WEIGHTS
        write_safetensors({name: parts[name].read(name, dtype) for name in names}, folder / file, {"format": "pt"})
        places |= dict.fromkeys(names, file)
    if groups[1:]:
        write_json(folder / INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places})
