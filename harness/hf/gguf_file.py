"""Writes one of our models as a GGUF file, which llama.cpp and Ollama run."""

import errno
import math
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as StorageType
from torch import Tensor

from harness.checkpoints.folders import SavedModel
from harness.errors import UserError, note
from harness.files import Json, drafting, sync
from harness.hf.conversion import Part, convert
from harness.hf.export import MARK
from harness.hf.exportable import gguf_context, gguf_obstacles
from harness.hf.gguf_families import NAMES, add_family_keys, for_llama_cpp
from harness.hf.gguf_vocabulary import add_vocabulary
from harness.tokenizer.trimming import trimmed
from model import ModelConfig

FLOAT_TYPES = {torch.float32: StorageType.F32, torch.float16: StorageType.F16, torch.bfloat16: StorageType.BF16}
FILE_TYPES = {  # by the type of the matrices
    StorageType.F32: gguf.LlamaFileType.ALL_F32,
    StorageType.F16: gguf.LlamaFileType.MOSTLY_F16,
    StorageType.BF16: gguf.LlamaFileType.MOSTLY_BF16,
    StorageType.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0,
}
SAMPLING_KEYS = {  # those of generation_config.json that hold a float, and their names in GGUF
    "temperature": "general.sampling.temp",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


def is_export(path: Path) -> bool:
    """Returns whether `export_gguf` wrote this file, by the keys that it begins with.

    A copy that llama-quantize made must not be overwritten. It fails this test, since its file type is the last key.
    """
    with path.open("rb") as file:
        start = file.read(160)
    return all(word.encode() in start for word in ("GGUF", gguf.Keys.General.FILE_TYPE, MARK, "nanomill"))


def export_gguf(saved: SavedModel, to: Path, dtype: torch.dtype | None = None, eight_bits: bool = False) -> None:
    """Writes the file `to`, in place of whatever is there, with one tensor in memory at a time."""
    converted = convert(saved, dtype)
    config = saved.config()
    tokenizer = trimmed(saved.tokenizer(), config.vocab_size)
    reasons = gguf_obstacles(config, tokenizer)
    if reasons:
        raise UserError(f"this model cannot be exported to GGUF: {'; '.join(reasons)}.\nExport it to a folder.")
    context = gguf_context(config)
    if context < config.block_size:
        note(f"llama.cpp has no window, so the file's context is {context} tokens. Run it with no longer one.")
    arch = NAMES.get(converted.model_type, converted.model_type)
    float_type = FLOAT_TYPES[converted.dtype]
    matrix_type = StorageType.Q8_0 if eight_bits else float_type

    # The header: what the file is, the model's shape, the tokenizer, and the list of tensors.
    writer = gguf.GGUFWriter(None, arch)
    writer.add_file_type(FILE_TYPES[matrix_type])
    writer.add_string(f"general.{MARK}", "nanomill")
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_name(to.stem)
    add_shape(writer, config)
    add_sampling(writer, tokenizer.generation)
    add_vocabulary(writer, tokenizer)
    parts = gguf_parts(converted.parts, arch, config, tokenizer.vocab_size)
    types = storage_types(parts, matrix_type, float_type)
    for name, part in parts.items():
        n_bytes = math.prod(gguf.quant_shape_to_byte_shape(part.shape, types[name]))
        writer.add_tensor_info(name, part.shape, np.dtype(np.float32), n_bytes, types[name])

    with drafting(to) as draft:
        file = draft / to.name
        with closing(writer):
            writer.write_header_to_file(file)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, part in parts.items():
                tensor = part.read(name, torch.float16 if types[name] == StorageType.F16 else torch.float32)
                write_tensor(writer, for_llama_cpp(arch, name, tensor, config), types[name], to)
        sync(file)
        file.replace(to)
    sync(to.parent)


def add_sampling(writer: gguf.GGUFWriter, generation: Json) -> None:
    """Writes the sampling settings that the model was published with, which llama.cpp takes as its defaults."""
    if generation.get("top_k") is not None:
        writer.add_int32("general.sampling.top_k", int(generation["top_k"]))
    for key, gguf_key in SAMPLING_KEYS.items():
        if generation.get(key) is not None:
            writer.add_float32(gguf_key, generation[key])


def add_shape(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    writer.add_context_length(gguf_context(config))
    writer.add_block_count(config.n_layer)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(config.n_hidden)
    writer.add_head_count(config.n_head)
    writer.add_head_count_kv(config.n_kv_head)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    add_family_keys(writer, config)


def gguf_parts(hf_parts: dict[str, Part], arch: str, config: ModelConfig, n_tokens: int) -> dict[str, Part]:
    """Returns the tensors under llama.cpp's names. The embedding and the head keep only `n_tokens` rows."""
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH[arch.upper()], config.n_layer)
    parts = {}
    for hf_name, part in hf_parts.items():
        name = str(name_map.get_name(hf_name.replace(".dt_bias", ".dt_proj.bias"), try_suffixes=(".weight", ".bias")))
        if "conv1d" in name:  # llama.cpp has no dimension of size 1 here
            part = replace(part, shape=(part.shape[0], part.shape[2]))
        if name in ("token_embd.weight", "output.weight"):  # llama.cpp would sample the rows of padding
            part = replace(part, shape=(n_tokens, config.n_embd))
        parts[name] = part
    if config.rope_scaling and arch == "llama":
        divisors = rope_divisors(config, config.rope_scaling)
        parts["rope_freqs.weight"] = Part(divisors, first_row=0, shape=divisors.shape)
    return parts


def rope_divisors(config: ModelConfig, scaling: dict[str, float]) -> Tensor:
    """Returns what Llama 3's scaling divides each rotary frequency by. See `stretch_frequencies` in model.py."""
    exponent = torch.arange(0, config.head_dim, 2) / config.head_dim
    frequency = config.rope_theta**-exponent  # (D / 2,)
    turns = frequency * scaling["original_max_position_embeddings"] / (2 * math.pi)
    low = scaling["low_freq_factor"]
    high = scaling["high_freq_factor"]
    unchanged = ((turns - low) / (high - low)).clamp(0, 1)
    return 1 / (unchanged + (1 - unchanged) / scaling["factor"])


def storage_types(parts: dict[str, Part], matrix_type: StorageType, float_type: StorageType) -> dict[str, StorageType]:
    """Returns each tensor's type. A matrix that Q8_0 cannot hold gets `float_type`."""
    types = {}
    n_unquantized = 0
    for name, part in parts.items():
        if len(part.shape) == 1 or name == "position_embd.weight" or "conv1d" in name:
            types[name] = StorageType.F32
        elif matrix_type == StorageType.Q8_0 and part.shape[1] % 32:
            types[name] = float_type
            n_unquantized += 1
        else:
            types[name] = matrix_type
    if n_unquantized:
        note(f"{n_unquantized} matrices stay {float_type.name}: Q8_0 needs rows whose length is a multiple of 32")
    return types


def write_tensor(writer: gguf.GGUFWriter, tensor: Tensor, storage_type: StorageType, path: Path) -> None:
    """Appends a tensor's values to the file. `path` is only for messages."""
    data = gguf.quantize(tensor.contiguous().numpy(), storage_type)
    try:
        writer.write_tensor_data(data)
    except OSError as error:  # numpy reports a short write without its cause
        raise OSError(error.errno or errno.ENOSPC, str(error), str(path)) from None
