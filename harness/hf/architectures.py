"""Hugging Face's architectures in the terms of model.py. Import and export both read this one description."""

from dataclasses import dataclass
from typing import Any

Shape = tuple[int, ...]

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


@dataclass(frozen=True)
class Architecture:
    class_name: str
    keys: dict[str, str]  # our settings that its config.json holds, and their names there
    fixed: dict[str, Any]  # our settings that it has only one value for
    only: dict[str, tuple[Any, ...]]  # its keys that we have only one behaviour for, and the values that mean it
    defaults: dict[str, Any]  # what transformers assumes for a key that is absent; None follows from the others


LLAMA_KEYS = {
    "vocab_size": "vocab_size",
    "block_size": "max_position_embeddings",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
    "n_kv_head": "num_key_value_heads",
    "head_dim": "head_dim",
    "n_hidden": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
    "rope_theta": "rope_theta",
    "rope_scaling": "rope_scaling",
}
WINDOW_KEYS = LLAMA_KEYS | {"window": "sliding_window"}
GPT2_KEYS = {
    "vocab_size": "vocab_size",
    "block_size": "n_positions",
    "n_layer": "n_layer",
    "n_head": "n_head",
    "n_embd": "n_embd",
    "n_hidden": "n_inner",
    "norm_eps": "layer_norm_epsilon",
    "tie_embeddings": "tie_word_embeddings",
}

PLAIN = {"mixer": "attention", "qk_norm": False, "qkv_bias": False}
LLAMA = PLAIN | {"positions": "rope", "norm": "rms", "mlp": "swiglu"}
SILU = {"hidden_act": ("silu", "swish")}

LLAMA_DEFAULTS: dict[str, Any] = {
    "vocab_size": 32_000,
    "max_position_embeddings": 2048,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "rope_theta": 10_000.0,
}
MISTRAL_DEFAULTS = LLAMA_DEFAULTS | {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "intermediate_size": 14_336,
    "sliding_window": 4096,
}
QWEN_DEFAULTS = LLAMA_DEFAULTS | {
    "vocab_size": 151_936,
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "intermediate_size": 22_016,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,  # the first layer that has the window
}

# By model_type. Export takes the first that can express the model.
ARCHITECTURES = {
    "llama": Architecture(
        "LlamaForCausalLM",
        LLAMA_KEYS | {"bias": "attention_bias"},
        LLAMA,
        SILU,
        LLAMA_DEFAULTS | {"attention_bias": False, "mlp_bias": False},
    ),
    "mistral": Architecture("MistralForCausalLM", WINDOW_KEYS, LLAMA, SILU, MISTRAL_DEFAULTS),
    "qwen2": Architecture("Qwen2ForCausalLM", WINDOW_KEYS, LLAMA | {"qkv_bias": True}, SILU, QWEN_DEFAULTS),
    "qwen3": Architecture(
        "Qwen3ForCausalLM",
        WINDOW_KEYS,
        LLAMA | {"qk_norm": True},
        SILU | {"attention_bias": (False,)},
        QWEN_DEFAULTS | {"head_dim": 128},
    ),
    "gpt2": Architecture(
        "GPT2LMHeadModel",
        GPT2_KEYS,
        PLAIN | {"positions": "learned", "norm": "layer", "mlp": "gelu", "bias": True},
        {
            "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
            "add_cross_attention": (False,),
        },
        {
            "vocab_size": 50_257,
            "n_positions": 1024,
            "n_layer": 12,
            "n_head": 12,
            "n_embd": 768,
            "layer_norm_epsilon": 1e-5,
            "tie_word_embeddings": True,
        },
    ),
}


def layout(model_type: str, settings: dict[str, Any]) -> dict[str, dict[str, Shape]]:
    """For each of our tensors, the names and shapes of those of theirs that make it up, stacked by rows."""
    V, C, F, D = (settings[key] for key in ("vocab_size", "n_embd", "n_hidden", "head_dim"))
    Q, KV = settings["n_head"] * D, settings["n_kv_head"] * D
    tensors: dict[str, dict[str, Shape]]
    block: dict[str, dict[str, Shape]]
    if model_type == "gpt2":
        tensors = {
            "embed": {"transformer.wte.weight": (V, C)},
            "place": {"transformer.wpe.weight": (settings["block_size"], C)},
            "norm.weight": {"transformer.ln_f.weight": (C,)},
            "norm.bias": {"transformer.ln_f.bias": (C,)},
        }
        block = {
            "mixer_norm": {"ln_1": (C,)},
            "mixer.qkv": {"attn.c_attn": (3 * C, C)},
            "mixer.out": {"attn.c_proj": (C, C)},
            "mlp_norm": {"ln_2": (C,)},
            "mlp.up": {"mlp.c_fc": (F, C)},
            "mlp.out": {"mlp.c_proj": (C, F)},
        }
        layers, biased = "transformer.h", list(block)
    else:
        tensors = {"embed": {"model.embed_tokens.weight": (V, C)}, "norm.weight": {"model.norm.weight": (C,)}}
        block = {
            "mixer_norm": {"input_layernorm": (C,)},
            "mixer.qkv": {"self_attn.q_proj": (Q, C), "self_attn.k_proj": (KV, C), "self_attn.v_proj": (KV, C)},
            "mixer.out": {"self_attn.o_proj": (C, Q)},
            "mlp_norm": {"post_attention_layernorm": (C,)},
            "mlp.up": {"mlp.gate_proj": (F, C), "mlp.up_proj": (F, C)},
            "mlp.out": {"mlp.down_proj": (C, F)},
        }
        if settings["qk_norm"]:
            block |= {"mixer.q_norm": {"self_attn.q_norm": (D,)}, "mixer.k_norm": {"self_attn.k_norm": (D,)}}
        layers, biased = "model.layers", ["mixer.qkv"] if settings["qkv_bias"] else []
        if settings["bias"]:
            biased = [name for name in block if not name.endswith("norm")]
    for i in range(settings["n_layer"]):
        for name, parts in block.items():
            tensors[f"blocks.{i}.{name}.weight"] = {f"{layers}.{i}.{n}.weight": shape for n, shape in parts.items()}
            if name in biased:
                tensors[f"blocks.{i}.{name}.bias"] = {f"{layers}.{i}.{n}.bias": shape[:1] for n, shape in parts.items()}
    return tensors if settings["tie_embeddings"] else tensors | {"head": {"lm_head.weight": (V, C)}}


def is_transposed(name: str) -> bool:
    """GPT-2 stores its layers' matrices as (inputs, outputs). `layout` gives every shape our way round."""
    return name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight"))
