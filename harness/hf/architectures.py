"""Hugging Face's architectures in the terms of model.py. Import and export both read this one description."""

from dataclasses import dataclass
from typing import Any

Shape = tuple[int, ...]

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


@dataclass(frozen=True)
class Architecture:
    class_name: str
    keys: dict[str, tuple[str, Any]]  # our settings that its config.json holds: the key there, and its default
    fixed: dict[str, Any]  # our settings that it has only one value for
    only: dict[str, tuple[Any, ...]]  # its keys that we have only one behaviour for, and the values that mean it


# The defaults are those of transformers. None follows from the other settings.
LLAMA_KEYS: dict[str, tuple[str, Any]] = {
    "vocab_size": ("vocab_size", 32_000),
    "block_size": ("max_position_embeddings", 2048),
    "n_layer": ("num_hidden_layers", 32),
    "n_head": ("num_attention_heads", 32),
    "n_embd": ("hidden_size", 4096),
    "n_kv_head": ("num_key_value_heads", None),
    "head_dim": ("head_dim", None),
    "n_hidden": ("intermediate_size", 11_008),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "tie_embeddings": ("tie_word_embeddings", False),
    "rope_theta": ("rope_theta", 10_000.0),
    "rope_scaling": ("rope_scaling", None),
}
MISTRAL_KEYS = LLAMA_KEYS | {
    "block_size": ("max_position_embeddings", 131_072),
    "n_kv_head": ("num_key_value_heads", 8),
    "n_hidden": ("intermediate_size", 14_336),
    "window": ("sliding_window", 4096),
}
QWEN2_KEYS = MISTRAL_KEYS | {
    "vocab_size": ("vocab_size", 151_936),
    "block_size": ("max_position_embeddings", 32_768),
    "n_kv_head": ("num_key_value_heads", 32),
    "n_hidden": ("intermediate_size", 22_016),
}
QWEN3_KEYS = QWEN2_KEYS | {"head_dim": ("head_dim", 128)}
GPT2_KEYS: dict[str, tuple[str, Any]] = {
    "vocab_size": ("vocab_size", 50_257),
    "block_size": ("n_positions", 1024),
    "n_layer": ("n_layer", 12),
    "n_head": ("n_head", 12),
    "n_embd": ("n_embd", 768),
    "n_hidden": ("n_inner", None),
    "norm_eps": ("layer_norm_epsilon", 1e-5),
    "tie_embeddings": ("tie_word_embeddings", True),
}

PLAIN = {"mixer": "attention", "qk_norm": False, "qkv_bias": False}
LLAMA = PLAIN | {"positions": "rope", "norm": "rms", "mlp": "swiglu"}
GPT2 = PLAIN | {"positions": "learned", "norm": "layer", "mlp": "gelu", "bias": True}
SILU = {"hidden_act": ("silu", "swish")}
GPT2_ONLY: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}

# By model_type. Export takes the first that can express the model.
ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", LLAMA_KEYS | {"bias": ("attention_bias", False)}, LLAMA, SILU),
    "mistral": Architecture("MistralForCausalLM", MISTRAL_KEYS, LLAMA, SILU),
    "qwen2": Architecture("Qwen2ForCausalLM", QWEN2_KEYS, LLAMA | {"qkv_bias": True}, SILU),
    "qwen3": Architecture(
        "Qwen3ForCausalLM", QWEN3_KEYS, LLAMA | {"qk_norm": True}, SILU | {"attention_bias": (False,)}
    ),
    "gpt2": Architecture("GPT2LMHeadModel", GPT2_KEYS, GPT2, GPT2_ONLY),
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
