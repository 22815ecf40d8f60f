"""Writing one of our models as a GGUF file, which llama.cpp and Ollama run."""

import errno
import math
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from harness.checkpoints.folders import SavedModel
from harness.errors import UserError, note, warn
from harness.files import drafting, sync
from harness.hf.export import MARK, Part, their_tensors
from harness.tokenizer.gguf_vocabulary import add_vocabulary

TYPES = {torch.float32: Type.F32, torch.float16: Type.F16, torch.bfloat16: Type.BF16}


def is_export(path: Path) -> bool:
    """Ours begin with these keys. In a copy made by llama-quantize, the file's type has moved to the end."""
    with path.open("rb") as file:
        start = file.read(160)
    return all(word.encode() in start for word in ("GGUF", gguf.Keys.General.FILE_TYPE, MARK, "nanomill"))


def export_gguf(saved: SavedModel, to: Path, dtype: torch.dtype | None = None, eight_bits: bool = False) -> None:
    """Write the file `to`, in place of whatever is there, with one tensor in memory at a time."""
    model_type, parts, dtype = their_tensors(saved, dtype)
    arch, settings, tokenizer = model_type.replace("mistral", "llama"), saved.settings, saved.tokenizer()
    writer, matrices = gguf.GGUFWriter(None, arch), Type.Q8_0 if eight_bits else TYPES[dtype]
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if matrices == Type.F32 else f"MOSTLY_{matrices.name}"])
    writer.add_string(f"general.{MARK}", "nanomill")
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_name(to.stem)
    add_settings(writer, settings)
    add_vocabulary(writer, tokenizer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[arch.upper()], settings["n_layer"])
    parts = {str(names.get_name(name, (".weight", ".bias"))): part for name, part in parts.items()}
    for name in parts.keys() & {"token_embd.weight", "output.weight"}:  # llama.cpp would sample the padding
        parts[name] = parts[name]._replace(shape=(tokenizer.vocab_size, settings["n_embd"]))
    if settings.get("rope_scaling"):
        parts["rope_freqs.weight"] = Part(divisors := rope_divisors(settings), 0, divisors.shape)
    types = {name: Type.F32 if len(part.shape) == 1 or "position" in name else matrices for name, part in parts.items()}
    if ragged := [name for name, part in parts.items() if types[name] == Type.Q8_0 and part.shape[1] % 32]:
        note(f"{len(ragged)} matrices stay {TYPES[dtype].name}: Q8_0 needs rows whose length is a multiple of 32")
        types |= dict.fromkeys(ragged, TYPES[dtype])
    for name, part in parts.items():
        size = math.prod(gguf.quant_shape_to_byte_shape(part.shape, types[name]))
        writer.add_tensor_info(name, part.shape, np.dtype(np.float32), size, types[name])

    with drafting(to) as draft, closing(writer):
        writer.write_header_to_file(file := draft / to.name)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, part in parts.items():
            tensor = part.read(name, torch.float16 if types[name] == Type.F16 else torch.float32)
            if arch == "llama" and (".attn_q." in name or ".attn_k." in name):  # its RoPE pairs channels 2i and 2i + 1
                tensor = tensor.unflatten(0, (-1, 2, settings["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
            try:
                writer.write_tensor_data(gguf.quantize(tensor.contiguous().numpy(), types[name]))
            except OSError as error:  # numpy reports a short write without its cause
                raise OSError(error.errno or errno.ENOSPC, str(error), str(to)) from None
        writer.close()
        sync(file)
        file.replace(to)
    sync(to.parent)


def add_settings(writer: gguf.GGUFWriter, settings: dict[str, Any]) -> None:
    lacking = ["rope_scaling"] if writer.arch != "llama" and settings.get("rope_scaling") else []
    if writer.arch == "qwen2" and settings["head_dim"] * settings["n_head"] != settings["n_embd"]:
        lacking.append(f"head_dim={settings['head_dim']}")
    if lacking:
        raise UserError(f"llama.cpp cannot run a {writer.arch} with {', '.join(lacking)}.\nExport to a folder.")
    if 0 < (window := settings["window"]) < settings["block_size"]:
        warn(f"llama.cpp ignores window={window}: beyond that many tokens, it will give other results")
    writer.add_context_length(settings["block_size"])
    writer.add_block_count(settings["n_layer"])
    writer.add_embedding_length(settings["n_embd"])
    writer.add_feed_forward_length(settings["n_hidden"])
    writer.add_head_count(settings["n_head"])
    writer.add_head_count_kv(settings["n_kv_head"])
    writer.add_key_length(settings["head_dim"])
    writer.add_value_length(settings["head_dim"])
    if writer.arch == "gpt2":
        writer.add_layer_norm_eps(settings["norm_eps"])
    else:
        writer.add_layer_norm_rms_eps(settings["norm_eps"])
        writer.add_rope_freq_base(settings["rope_theta"])


def rope_divisors(settings: dict[str, Any]) -> torch.Tensor:
    """Llama 3's scaling, as what each of RoPE's frequencies is divided by."""
    scaling, size = settings["rope_scaling"], settings["head_dim"]
    speed = settings["rope_theta"] ** -(torch.arange(0, size, 2) / size)
    turns = speed * scaling["original_max_position_embeddings"] / (2 * math.pi)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return 1 / (kept + (1 - kept) / scaling["factor"])
