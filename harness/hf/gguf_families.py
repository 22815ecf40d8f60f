"""Describes how each family differs in llama.cpp from transformers: in its name, its keys and its tensors."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from harness.families.gemma3 import query_scalar
from harness.families.qwen3_5 import Options
from harness.hf.layers import every_nth, period_of
from model import ModelConfig

if TYPE_CHECKING:
    import gguf

NAMES = {"mistral": "llama", "gemma3_text": "gemma3", "qwen3_5_text": "qwen35"}  # the others keep their model_type


def full_period(config: ModelConfig) -> int | None:
    """Returns n if every nth layer, and no other, attends to all positions. GGUF can store no other order."""
    return period_of([layer.mixer != "delta" and not layer.window for layer in config.layers()])


def family_obstacles(model_type: str, config: ModelConfig) -> list[str]:
    """Returns what the model has that llama.cpp's form of its family lacks."""
    lacking = []
    if config.rope_scaling and model_type not in ("llama", "mistral", "gemma3_text"):
        lacking.append("rope_scaling")
    if model_type == "qwen2" and config.head_dim * config.n_head != config.n_embd:
        lacking.append(f"head_dim={config.head_dim}")
    if model_type in ("gemma3_text", "qwen3_5_text") and not full_period(config):
        lacking.append("full layers at uneven intervals, or none")
    if model_type == "smollm3":
        lacks_rope = [layer.positions != "rope" for layer in config.layers()]
        if lacks_rope != every_nth(4, config.n_layer):
            lacking.append("RoPE in other layers than three of every four")
    if model_type == "qwen3_5_text":
        options = Options.of(config)
        if options.linear_key_head_dim != options.linear_value_head_dim:
            lacking.append("keys and values of different sizes in its delta rule")
    return [f"llama.cpp has no {model_type} with {what}" for what in lacking]


# ---- The header ----


def add_family_keys(writer: "gguf.GGUFWriter", config: ModelConfig) -> None:
    """Writes the keys that differ between families. The model must have passed `family_obstacles`."""
    if writer.arch == "gpt2":
        writer.add_layer_norm_eps(config.norm_eps)
        return
    writer.add_layer_norm_rms_eps(config.norm_eps)
    if writer.arch == "gemma3":
        add_gemma3_keys(writer, config)
        return
    writer.add_rope_freq_base(config.rope_theta)
    if writer.arch == "qwen35":
        add_qwen3_5_keys(writer, config)


def add_gemma3_keys(writer: "gguf.GGUFWriter", config: ModelConfig) -> None:
    windowed = [layer for layer in config.layers() if layer.window]
    full = next(layer for layer in config.layers() if not layer.window)
    if windowed:
        writer.add_sliding_window(windowed[0].window)
        writer.add_uint32("gemma3.attention.sliding_window_pattern", full_period(config) or 0)
        writer.add_rope_freq_base_swa(windowed[0].rope_theta)
    writer.add_rope_freq_base(full.rope_theta)
    if full.rope_scaling:
        writer.add_string("gemma3.rope.scaling.type", "linear")
        writer.add_rope_scaling_factor(full.rope_scaling["factor"])


def add_qwen3_5_keys(writer: "gguf.GGUFWriter", config: ModelConfig) -> None:
    """Writes the delta rule's sizes, which llama.cpp keeps under the keys of a state-space model."""
    options = Options.of(config)
    writer.add_full_attention_interval(full_period(config) or 0)
    writer.add_ssm_conv_kernel(options.linear_conv_kernel_dim)
    writer.add_ssm_state_size(options.linear_key_head_dim)
    writer.add_ssm_group_count(options.linear_num_key_heads)
    writer.add_ssm_time_step_rank(options.linear_num_value_heads)
    writer.add_ssm_inner_size(options.value_channels)
    turned = int(config.head_dim * options.partial_rotary_factor)
    writer.add_rope_dimension_count(turned)
    writer.add_rope_dimension_sections([turned // 2, 0, 0, 0])  # the other three are for the positions in an image


# ---- The tensors ----


def for_llama_cpp(arch: str, name: str, tensor: Tensor, config: ModelConfig) -> Tensor:
    """Returns one of transformers' tensors as llama.cpp needs it. `name` is llama.cpp's."""
    kind = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    if arch in ("llama", "smollm3") and kind in ("attn_q", "attn_k"):
        return interleave_halves(tensor, config.head_dim)
    if config.norm == "rms_centred" and kind.endswith("norm") and kind != "ssm_norm":
        tensor = tensor + 1  # we store w for a gain of 1 + w, and llama.cpp stores the gain
    if arch == "gemma3" and kind == "attn_q_norm":
        # llama.cpp reads no query_pre_attn_scalar. It assumes the size of a head, or width / heads in the 27B, which
        # it knows by its 62 layers. The queries' gain makes up the difference.
        assumed = config.n_embd // config.n_head if config.n_layer == 62 else config.head_dim
        return tensor * math.sqrt(assumed / query_scalar(config))
    if arch == "qwen35":
        return for_delta_rule(kind, tensor, Options.of(config))
    return tensor


def interleave_halves(tensor: Tensor, head_dim: int) -> Tensor:
    """Reorders the rows of q or k for llama.cpp's Llama, which rotates channels (2i, 2i + 1) and not (i, i + D/2)."""
    halves = tensor.unflatten(0, (-1, 2, head_dim // 2))  # (H, 2, D/2, ...)
    return halves.transpose(1, 2).flatten(0, 2)


def for_delta_rule(kind: str, tensor: Tensor, options: Options) -> Tensor:
    """Returns a tensor of a Qwen3.5 with its value heads in llama.cpp's order, and its decay rates as -exp(A_log)."""

    def reordered(rows: Tensor) -> Tensor:
        """transformers orders the value heads by their key heads as 0 0 1 1, and llama.cpp as 0 1 0 1."""
        sharing = options.linear_num_value_heads // options.linear_num_key_heads
        return rows.unflatten(0, (options.linear_num_key_heads, sharing, -1)).transpose(0, 1).flatten(0, 2)

    if kind in ("attn_qkv", "ssm_conv1d"):
        queries_and_keys, values = tensor.split([2 * options.key_channels, options.value_channels])
        return torch.cat([queries_and_keys, reordered(values)])
    if kind in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt"):
        return reordered(tensor)
    if kind == "ssm_a":
        return -reordered(tensor).exp()
    if kind == "ssm_out":
        return reordered(tensor.T).T
    return tensor
