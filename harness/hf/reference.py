"""Checks model.py and harness/families/ against logits that were recorded from transformers in reference.json.

An export is only weights, which transformers runs with its own code. So an edited model.py cannot be exported, unless
the edit changes no result. There is a recorded case for each architecture and each combination of SWITCHES.
`python tests/test_reference.py` records them anew.
"""

from dataclasses import replace
from pathlib import Path

import torch

from harness.checkpoints.probe import LONGEST, Probe, any_block
from harness.files import Json, read_json
from harness.hf.layout import layout
from harness.hf.rope import LLAMA3_ROPE
from harness.lora import AdaptedLinear
from model import Linear, ModelConfig

RECORDED = Path(__file__).with_suffix(".json")
# These choose between branches of model.py.
SWITCHES = ("window", "rope_scaling", "norm_gain", "tie_embeddings", "layer_pattern")
ROPE_SCALING = dict(zip(LLAMA3_ROPE, (8.0, 1.0, 4.0, 64), strict=True))

# A case of these three families has every kind of layer that the family may have. A case of any other family has
# MIXED_WINDOWS only if the model's own windows differ.
MIXED_WINDOWS: Json = {"window": 4, "layer_pattern": [{}, {"window": 0}]}
FAMILY_LAYERS: dict[str, Json] = {
    "smollm3": {"window": 0, "positions": "rope", "layer_pattern": [{}, {"positions": "none", "window": 4}]},
    "gemma3_text": {
        "window": 4,
        "rope_scaling": None,
        "mixer_options": {"query_pre_attn_scalar": 24},
        "layer_pattern": [{}, {"window": 0, "rope_theta": 1e5, "rope_scaling": {"factor": 8.0}}],
    },
    "qwen3_5_text": {"mixer": "delta", "mixer_options": None, "layer_pattern": [{}, {"mixer": "gated_attention"}]},
}


def case_layers(model_type: str, config: ModelConfig) -> Json:
    """Returns the settings that decide a case's layers."""
    if model_type in FAMILY_LAYERS:
        return FAMILY_LAYERS[model_type]
    windows = {layer.window for layer in config.layers()}
    if len(windows) > 1:
        return MIXED_WINDOWS
    return {"window": 4 if any(windows) else 0, "layer_pattern": None}


def case_name(model_type: str, config: ModelConfig) -> str:
    """Returns a name such as "qwen3 window norm_gain"."""
    case = replace(config, **case_layers(model_type, config))
    switched_on = [key for key in SWITCHES if getattr(case, key)]
    return " ".join([model_type, *switched_on])


def case_probe(model_type: str, config: ModelConfig) -> Probe:
    """Returns the probe, as yet without logits, of the recorded case that has this model's switches."""
    is_gpt2 = model_type == "gpt2"
    kv_heads = 2 if is_gpt2 else 1
    case = replace(
        config,
        vocab_size=64,
        block_size=max(2, min(config.block_size, LONGEST)),
        n_layer=12,  # enough to show a pattern among the layers
        n_embd=32,
        n_head=2,
        n_kv_head=kv_heads,
        head_dim=16,
        n_hidden=48,
        norm_eps=1e-5,
        rope_theta=10_000.0,
        rope_scaling=ROPE_SCALING if config.rope_scaling else None,
        bias=is_gpt2,
        softcap=0.0,
    )
    case = replace(case, **case_layers(model_type, config))
    tensors = sorted({any_block(name) for name in layout(model_type, case)})
    return Probe(case, lora_rank=0, lora_alpha=0, tensors=tensors, logits=[])


def code_obstacles(model_type: str, config: ModelConfig) -> list[str]:
    """Returns how today's model.py departs from the architecture, which must be able to express these settings."""
    probe = case_probe(model_type, config)
    positions = probe.model.block_size.bit_length() - 1  # attention is causal, so a short probe has the first ones
    probe.logits = read_json(RECORDED)[case_name(model_type, config)][: 4 * positions]
    extra = tensors_without_a_place(probe)
    if extra:
        return [f"a {model_type} has no place for {', '.join(extra[:3])}"]
    if not probe.still_holds():
        source = "model.py or harness/families/" if model_type in ("gemma3_text", "qwen3_5_text") else "model.py"
        return [f"{source} has been edited, and no longer computes what transformers' {model_type} does"]
    return []


def tensors_without_a_place(probe: Probe) -> list[str]:
    """Returns the tensors that today's model.py gives a case, and that its architecture lacks."""
    try:
        names = [any_block(name) for name in probe.build().state_dict()]
    except Exception:  # edited code may not build at the probe's small size. Then `still_holds` fails too
        return []
    return [name for name in dict.fromkeys(names) if name not in probe.tensors]


@torch.no_grad()
def adapters_can_be_merged(rank: int, alpha: float) -> bool:
    """Returns whether harness/lora.py's layer still is the matrix W + B A alpha / rank, as merging and peft assume."""
    with torch.random.fork_rng(devices=[]):
        layer = AdaptedLinear(Linear(8, 8, bias=False), rank, alpha).eval()
        for p in (layer.weight, layer.adapter.b.weight):
            p.normal_()
        x = torch.randn(4, 8)
    matrix = layer.weight + layer.adapter.b.weight @ layer.adapter.a.weight * alpha / rank
    return torch.allclose(layer(x), x @ matrix.T, rtol=1e-3, atol=1e-3 * max(1, alpha))
