"""Says which of Hugging Face's tensors make up each of model.py's, for both import and export.

model.py fuses layers that they keep apart: our `qkv` is their q_proj, k_proj and v_proj, stacked by rows.
"""

from harness.families.qwen3_5 import Options
from model import ModelConfig

Shape = tuple[int, ...]
Layout = dict[str, dict[str, Shape]]  # for each of our names, their names and shapes in the order of our rows

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"  # a sharded model has this instead, which names each tensor's file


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
    """Returns the tensors of a Llama, whose names all the later families share."""
    C = config.n_embd
    tensors: Layout = {
        "embed": {"model.embed_tokens.weight": (config.vocab_size, C)},
        "norm.weight": {"model.norm.weight": (C,)},
    }
    biased = []
    if config.bias:
        biased = ["mixer.qkv", "mixer.out", "mlp.up", "mlp.out"]
    elif config.qkv_bias:
        biased = ["mixer.qkv"]
    for i, layer in enumerate(config.layers()):
        tensors |= block_layout(norms_and_mlp(layer), f"blocks.{i}", f"model.layers.{i}", biased)
        if layer.mixer == "delta":
            tensors |= delta_layout(layer, f"blocks.{i}.mixer", f"model.layers.{i}.linear_attn")
        else:
            tensors |= block_layout(attention_layers(layer), f"blocks.{i}", f"model.layers.{i}", biased)
    return tensors


def norms_and_mlp(config: ModelConfig) -> Layout:
    C = config.n_embd
    layers: Layout = {
        "mixer_norm": {"input_layernorm": (C,)},
        "mlp_norm": {"post_attention_layernorm": (C,)},
        "mlp.up": {
            "mlp.gate_proj": (config.n_hidden, C),
            "mlp.up_proj": (config.n_hidden, C),
        },
        "mlp.out": {"mlp.down_proj": (C, config.n_hidden)},
    }
    if config.mlp == "gemma":  # its post_attention_layernorm acts on attention's output, not the MLP's input
        layers["mixer.post_norm"] = {"post_attention_layernorm": (C,)}
        layers["mlp_norm"] = {"pre_feedforward_layernorm": (C,)}
        layers["mlp.post_norm"] = {"post_feedforward_layernorm": (C,)}
    return layers


def attention_layers(config: ModelConfig) -> Layout:
    C = config.n_embd
    q_rows = config.n_head * config.head_dim
    gate_rows = q_rows if config.mixer == "gated_attention" else 0
    kv_rows = config.n_kv_head * config.head_dim
    layers: Layout = {
        "mixer.qkv": {
            "self_attn.q_proj": (q_rows + gate_rows, C),
            "self_attn.k_proj": (kv_rows, C),
            "self_attn.v_proj": (kv_rows, C),
        },
        "mixer.out": {"self_attn.o_proj": (C, q_rows)},
    }
    if config.qk_norm:
        layers["mixer.q_norm"] = {"self_attn.q_norm": (config.head_dim,)}
        layers["mixer.k_norm"] = {"self_attn.k_norm": (config.head_dim,)}
    return layers


def delta_layout(config: ModelConfig, ours: str, theirs: str) -> Layout:
    """Returns the tensors of one of Qwen3.5's delta rules."""
    C = config.n_embd
    options = Options.of(config)
    heads = options.linear_num_value_heads
    channels = options.qkv_channels
    return {
        f"{ours}.up.weight": {
            f"{theirs}.in_proj_qkv.weight": (channels, C),
            f"{theirs}.in_proj_z.weight": (options.value_channels, C),
        },
        f"{ours}.gates.weight": {f"{theirs}.in_proj_b.weight": (heads, C), f"{theirs}.in_proj_a.weight": (heads, C)},
        f"{ours}.taps": {f"{theirs}.conv1d.weight": (channels, 1, options.linear_conv_kernel_dim)},
        f"{ours}.step_bias": {f"{theirs}.dt_bias": (heads,)},
        f"{ours}.log_rate": {f"{theirs}.A_log": (heads,)},
        f"{ours}.gain": {f"{theirs}.norm.weight": (options.linear_value_head_dim,)},
        f"{ours}.out.weight": {f"{theirs}.out_proj.weight": (C, options.value_channels)},
    }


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
