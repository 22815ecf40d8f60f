"""Writes one of our models as a folder that transformers 4 and 5 both load."""

import math
from dataclasses import replace
from pathlib import Path

import torch

from harness.checkpoints.folders import SavedModel
from harness.checkpoints.tensors import in_files, write_safetensors
from harness.errors import UserError, note
from harness.files import Json, new_folder, write_json
from harness.hf.architectures import ARCHITECTURES
from harness.hf.conversion import Converted, Part, convert
from harness.hf.exportable import folder_obstacles, must_be_llama
from harness.hf.layers import write_layers
from harness.hf.layout import INDEX, WEIGHTS, is_transposed
from harness.settings.schema import pick
from harness.tokenizer import Tokenizer
from model import ModelConfig

SHARD_BYTES = 2**30  # a shard passes through memory whole
MARK = "exported_by"  # the key of config.json by which an export is known
SAMPLING_KEYS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def export_model(saved: SavedModel, to: Path, dtype: torch.dtype | None = None) -> None:
    """Writes the folder `to`, in place of any earlier export. Without `dtype`, the weights keep their precision."""
    converted = convert(saved, dtype)
    tokenizer = saved.tokenizer()
    reasons = folder_obstacles(saved.config(), tokenizer)
    if reasons:
        raise UserError(f"this model cannot be exported to a folder: {'; '.join(reasons)}.\nTry --to=NAME.gguf.")

    settings = saved.settings
    if must_be_llama(saved.config(), tokenizer):
        note("writing this Qwen2 as the Llama that computes the same: transformers 5 would give a Qwen2 other tokens")
        converted = as_llama(converted)
        settings = settings | {"bias": True}
    if is_sentencepiece_style(tokenizer) and not tokenizer.sentencepiece:
        note(f"{tokenizer.name} came without a tokenizer.model, which llama.cpp's converter wants for SentencePiece")
    config = model_config(converted.model_type, settings, converted.dtype) | special_ids(tokenizer)
    with new_folder(to) as draft:
        write_weights(converted, draft)
        tokenizer.save_for_transformers(draft)
        write_json(draft / "config.json", config)
        write_json(draft / "generation_config.json", generation_config(tokenizer, saved.settings["vocab_size"]))


def as_llama(qwen2: Converted) -> Converted:
    """Returns a Qwen2 as a Llama with biases. Only q, k and v had any, so the others are zeros."""
    parts = dict(qwen2.parts)
    for name, part in qwen2.parts.items():
        if name.endswith("_proj.weight"):
            zeros = torch.zeros(part.shape[0])
            parts.setdefault(name.removesuffix("weight") + "bias", Part(zeros, first_row=0, shape=zeros.shape))
    return replace(qwen2, model_type="llama", parts=parts)


def is_sentencepiece_style(tokenizer: Tokenizer) -> bool:
    """Returns whether a tokenizer writes a space as SentencePiece does."""
    return any("▁" in tokenizer.id_to_token(id) for id in tokenizer.encode("a a"))


def write_weights(model: Converted, folder: Path) -> None:
    """Writes one file, or else shards and their index."""
    sizes = {name: math.prod(part.shape) * model.dtype_of(name).itemsize for name, part in model.parts.items()}
    shards = in_files(sizes, SHARD_BYTES)
    if len(shards) == 1:
        write_shard(model, shards[0], folder / WEIGHTS)
        return

    file_of = {}
    for number, names in enumerate(shards, start=1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_shard(model, names, folder / file)
        for name in names:
            file_of[name] = file
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": file_of}
    write_json(folder / INDEX, index)


def write_shard(model: Converted, names: list[str], path: Path) -> None:
    tensors = {}
    for name in names:
        tensor = model.parts[name].read(name, model.dtype_of(name))
        tensors[name] = tensor.T if is_transposed(name) else tensor
    write_safetensors(tensors, path, {"format": "pt"})


def model_config(model_type: str, settings: Json, dtype: torch.dtype) -> Json:
    """Returns config.json, apart from the special tokens' ids.

    It has the keys of transformers 4, which version 5 reads too. Version 4 would silently ignore version 5's.
    """
    architecture = ARCHITECTURES[model_type]
    config: Json = {"architectures": [architecture.class_name], "model_type": model_type, MARK: "nanomill"}
    for setting, key in architecture.keys.items():
        config[key.name] = settings[setting]
    for name, values in architecture.accepted.items():
        config[name] = values[0]
    config["torch_dtype"] = str(dtype).removeprefix("torch.")

    if config.get("rope_scaling"):
        config["rope_scaling"] = {"rope_type": "llama3"} | settings["rope_scaling"]
    config |= write_layers(model_type, pick(ModelConfig, settings))
    if model_type == "llama":
        config["mlp_bias"] = settings["bias"]
    if model_type == "gpt2":
        config["n_ctx"] = settings["block_size"]  # the name that llama.cpp's converter reads
    return config


def special_ids(tokenizer: Tokenizer) -> Json:
    """Returns config.json's special ids: an imported model's own, or else the tokenizer's.

    One that is missing is written as null, or transformers would assume an id.
    """
    tokens = tokenizer.template_tokens()
    ids: Json = {
        "bos_token_id": tokenizer.vocabulary.get(tokens.get("bos_token", "")),
        "eos_token_id": tokenizer.vocabulary.get(tokens.get("eos_token", "")),
        "pad_token_id": None,
    }
    return ids | tokenizer.model_ids


def generation_config(tokenizer: Tokenizer, vocab_size: int) -> Json:
    """Returns generation_config.json. An imported model keeps its publisher's ids and sampling settings."""
    published = tokenizer.generation
    bos_id = special_ids(tokenizer)["bos_token_id"]
    padding_rows = list(range(tokenizer.vocab_size, vocab_size))  # they stand for no text
    config = {
        "bos_token_id": published.get("bos_token_id", bos_id),
        "eos_token_id": tokenizer.stop_ids or None,
        "pad_token_id": pad_id(tokenizer),
        "suppress_tokens": padding_rows or None,
    }
    for key in SAMPLING_KEYS:
        config[key] = published.get(key)
    return {key: value for key, value in config.items() if value is not None}


def pad_id(tokenizer: Tokenizer) -> int | None:
    """Returns the id with which transformers pads a batch: the publisher's, the tokenizer's, or a stop token."""
    for id in [tokenizer.generation.get("pad_token_id"), tokenizer.pad_id, *tokenizer.stop_ids]:
        if id is not None:
            return id
    return None
