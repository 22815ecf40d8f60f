"""Describes each architecture's config.json in the terms of model.py's ModelConfig, for both import and export."""

from dataclasses import dataclass

from harness.files import Json


@dataclass(frozen=True)
class Key:
    """Names a key of config.json, with the default that transformers assumes if it is absent."""

    name: str
    default: object  # a size of None follows from the other keys


@dataclass(frozen=True)
class Architecture:
    """An architecture is one `model_type` of transformers."""

    class_name: str
    keys: dict[str, Key]  # our settings that its config.json holds, each with its key there
    fixed: Json  # our settings for which it has only one value
    accepted: dict[str, list[object]]  # its keys that we support at only some values; export writes the first


LLAMA_KEYS = {
    "vocab_size": Key("vocab_size", 32_000),
    "block_size": Key("max_position_embeddings", 2048),
    "n_layer": Key("num_hidden_layers", 32),
    "n_head": Key("num_attention_heads", 32),
    "n_embd": Key("hidden_size", 4096),
    "n_kv_head": Key("num_key_value_heads", None),
    "head_dim": Key("head_dim", None),
    "n_hidden": Key("intermediate_size", 11_008),
    "norm_eps": Key("rms_norm_eps", 1e-6),
    "tie_embeddings": Key("tie_word_embeddings", False),
    "rope_theta": Key("rope_theta", 10_000.0),
    "rope_scaling": Key("rope_scaling", None),
}
MISTRAL_KEYS = LLAMA_KEYS | {
    "block_size": Key("max_position_embeddings", 131_072),
    "n_kv_head": Key("num_key_value_heads", 8),
    "n_hidden": Key("intermediate_size", 14_336),
}
QWEN_KEYS = MISTRAL_KEYS | {
    "vocab_size": Key("vocab_size", 151_936),
    "block_size": Key("max_position_embeddings", 32_768),
    "n_kv_head": Key("num_key_value_heads", 32),
    "n_hidden": Key("intermediate_size", 22_016),
}
SMOLLM3_KEYS = LLAMA_KEYS | {
    "vocab_size": Key("vocab_size", 128_256),
    "block_size": Key("max_position_embeddings", 32_768),
    "n_layer": Key("num_hidden_layers", 36),
    "n_head": Key("num_attention_heads", 16),
    "n_embd": Key("hidden_size", 2048),
    "n_kv_head": Key("num_key_value_heads", 4),
    "tie_embeddings": Key("tie_word_embeddings", True),
    "rope_theta": Key("rope_theta", 2e6),
}
GEMMA3_KEYS = {
    "vocab_size": Key("vocab_size", 262_208),
    "block_size": Key("max_position_embeddings", 131_072),
    "n_layer": Key("num_hidden_layers", 26),
    "n_head": Key("num_attention_heads", 8),
    "n_embd": Key("hidden_size", 2304),
    "n_kv_head": Key("num_key_value_heads", 4),
    "head_dim": Key("head_dim", 256),
    "n_hidden": Key("intermediate_size", 9216),
    "norm_eps": Key("rms_norm_eps", 1e-6),
    "tie_embeddings": Key("tie_word_embeddings", True),
}
QWEN3_5_KEYS = GEMMA3_KEYS | {
    "vocab_size": Key("vocab_size", 248_320),
    "block_size": Key("max_position_embeddings", 32_768),
    "n_layer": Key("num_hidden_layers", 32),
    "n_head": Key("num_attention_heads", 16),
    "n_embd": Key("hidden_size", 4096),
    "n_hidden": Key("intermediate_size", 12_288),
    "tie_embeddings": Key("tie_word_embeddings", False),
    "rope_theta": Key("rope_theta", 10_000.0),
}
GPT2_KEYS = {
    "vocab_size": Key("vocab_size", 50_257),
    "block_size": Key("n_positions", 1024),
    "n_layer": Key("n_layer", 12),
    "n_head": Key("n_head", 12),
    "n_embd": Key("n_embd", 768),
    "n_hidden": Key("n_inner", None),
    "norm_eps": Key("layer_norm_epsilon", 1e-5),
    "tie_embeddings": Key("tie_word_embeddings", True),
}

PLAIN_ATTENTION: Json = {"mixer": "attention", "qk_norm": False, "qkv_bias": False}
LLAMA_FIXED = PLAIN_ATTENTION | {"positions": "rope", "norm": "rms", "mlp": "swiglu"}
CENTRED_NORMS: Json = {"positions": "rope", "norm": "rms_centred", "qk_norm": True, "qkv_bias": False}
SILU: dict[str, list[object]] = {"hidden_act": ["silu", "swish"]}

# By model_type. Export takes the first that can express the model.
ARCHITECTURES = {
    "llama": Architecture(
        class_name="LlamaForCausalLM",
        keys=LLAMA_KEYS | {"bias": Key("attention_bias", False)},
        fixed=LLAMA_FIXED,
        accepted=SILU,
    ),
    "mistral": Architecture(
        class_name="MistralForCausalLM",
        keys=MISTRAL_KEYS,
        fixed=LLAMA_FIXED,
        accepted=SILU,
    ),
    "qwen2": Architecture(
        class_name="Qwen2ForCausalLM",
        keys=QWEN_KEYS,
        fixed=LLAMA_FIXED | {"qkv_bias": True},
        accepted=SILU,
    ),
    "qwen3": Architecture(
        class_name="Qwen3ForCausalLM",
        keys=QWEN_KEYS | {"head_dim": Key("head_dim", 128)},
        fixed=LLAMA_FIXED | {"qk_norm": True},
        accepted=SILU | {"attention_bias": [False]},
    ),
    "gpt2": Architecture(
        class_name="GPT2LMHeadModel",
        keys=GPT2_KEYS,
        fixed=PLAIN_ATTENTION | {"positions": "learned", "norm": "layer", "mlp": "gelu", "bias": True},
        accepted={
            # All three are GELU's tanh approximation, and differ only in rounding. Exact GELU is refused.
            "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
            "scale_attn_weights": [True],
            "scale_attn_by_inverse_layer_idx": [False],
            "add_cross_attention": [False],
        },
    ),
    "smollm3": Architecture(
        class_name="SmolLM3ForCausalLM",
        keys=SMOLLM3_KEYS,
        fixed=LLAMA_FIXED,
        accepted=SILU | {"attention_bias": [False], "mlp_bias": [False]},
    ),
    "gemma3_text": Architecture(
        class_name="Gemma3ForCausalLM",
        keys=GEMMA3_KEYS,
        fixed=CENTRED_NORMS | {"mixer": "gemma", "mlp": "gemma", "scale_embeddings": True},
        accepted={
            "hidden_activation": ["gelu_pytorch_tanh", "gelu_new"],
            "attention_bias": [False],
            "attn_logit_softcapping": [None],
            "final_logit_softcapping": [None],
            "use_bidirectional_attention": [False, None],
        },
    ),
    "qwen3_5_text": Architecture(
        class_name="Qwen3_5ForCausalLM",
        keys=QWEN3_5_KEYS,
        fixed=CENTRED_NORMS | {"mlp": "swiglu"},
        accepted=SILU | {"attention_bias": [False]},
    ),
}

TEXT_TYPES = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text"}  # models that see images too, and their text parts
