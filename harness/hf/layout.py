"""Says which of Hugging Face's tensors make up each of model.py's, for both import and export.

model.py fuses layers that they keep apart: our `qkv` is their q_proj, k_proj and v_proj, stacked by rows.
"""

from model import ModelConfig

Shape = tuple[int, ...]
Layout = dict[str, dict[str, Shape]]  # for each of our names, their names and shapes in the order of our rows

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"  # in its place, this says which shard holds each tensor


def layout(model_type: str, config: ModelConfig) -> Layout:
    """Returns all of a model's tensors. Every matrix's shape is (outputs, inputs), however it is stored."""
    tensors = gpt2_layout(config) if model_type == "gpt2" else llama_layout(config)
    if not config.tie_embeddings:
        tensors["head"] = {"lm_head.weight": (config.vocab_size, config.n_embd)}
    return tensors


def is_transposed(name: str) -> bool:
    """Returns whether a tensor of theirs is stored as (inputs, outputs), as the matrices of GPT-2's layers are."""
    return name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight"))


def gpt2_layout(config: ModelConfig) -> Layout:
    C = config.n_embd
    tensors: Layout = {
        "embed": {"transformer.wte.weight": (config.vocab_size, C)},
        "place": {"transformer.wpe.weight": (config.block_size, C)},
        "norm.weight": {"transformer.ln_f.weight": (C,)},
        "norm.bias": {"transformer.ln_f.bias": (C,)},
    }
    layers: Layout = {
        "mixer_norm": {"ln_1": (C,)},
        "mixer.qkv": {"attn.c_attn": (3 * C, C)},
        "mixer.out": {"attn.c_proj": (C, C)},
        "mlp_norm": {"ln_2": (C,)},
        "mlp.up": {"mlp.c_fc": (config.n_hidden, C)},
        "mlp.out": {"mlp.c_proj": (C, config.n_hidden)},
    }
    for i in range(config.n_layer):
        tensors |= block_layout(layers, f"blocks.{i}", f"transformer.h.{i}", biased=list(layers))
    return tensors


def llama_layout(config: ModelConfig) -> Layout:
    """Returns the tensors of a Llama, whose names Mistral and Qwen share."""
    C = config.n_embd
    q_rows = config.n_head * config.head_dim
    kv_rows = config.n_kv_head * config.head_dim
    tensors: Layout = {
        "embed": {"model.embed_tokens.weight": (config.vocab_size, C)},
        "norm.weight": {"model.norm.weight": (C,)},
    }
    layers: Layout = {
        "mixer_norm": {"input_layernorm": (C,)},
        "mixer.qkv": {
            "self_attn.q_proj": (q_rows, C),
            "self_attn.k_proj": (kv_rows, C),
            "self_attn.v_proj": (kv_rows, C),
        },
        "mixer.out": {"self_attn.o_proj": (C, q_rows)},
        "mlp_norm": {"post_attention_layernorm": (C,)},
        "mlp.up": {
            "mlp.gate_proj": (config.n_hidden, C),
            "mlp.up_proj": (config.n_hidden, C),
        },
        "mlp.out": {"mlp.down_proj": (C, config.n_hidden)},
    }
    if config.qk_norm:
        layers["mixer.q_norm"] = {"self_attn.q_norm": (config.head_dim,)}
        layers["mixer.k_norm"] = {"self_attn.k_norm": (config.head_dim,)}

    biased = []
    if config.bias:
        biased = ["mixer.qkv", "mixer.out", "mlp.up", "mlp.out"]
    elif config.qkv_bias:
        biased = ["mixer.qkv"]
    for i in range(config.n_layer):
        tensors |= block_layout(layers, f"blocks.{i}", f"model.layers.{i}", biased)
    return tensors


def block_layout(layers: Layout, our_block: str, their_block: str, biased: list[str]) -> Layout:
    """Returns one block's tensors: the weight of each layer, and the bias of each that is in `biased`."""
    tensors = {}
    for our_layer, their_layers in layers.items():
        weights = {}
        biases = {}
        for their_layer, shape in their_layers.items():
            weights[f"{their_block}.{their_layer}.weight"] = shape
            biases[f"{their_block}.{their_layer}.bias"] = shape[:1]
        tensors[f"{our_block}.{our_layer}.weight"] = weights
        if our_layer in biased:
            tensors[f"{our_block}.{our_layer}.bias"] = biases
    return tensors
