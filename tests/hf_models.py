"""Small random models written by transformers, and a tokenizer to go with them."""

import json

import tokenizers
import torch
import transformers

from harness.checkpoints.models import find_model
from sample import load_model

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
SMALL = {"vocab_size": 320, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
ROTARY = SMALL | {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 512}
LAYERED = ROTARY | {"num_hidden_layers": 4, "head_dim": 16, "pad_token_id": None}
GEMMA = LAYERED | {"sliding_window": 9, "sliding_window_pattern": 3, "query_pre_attn_scalar": 24}
GEMMA_ROPE = {
    "rope_theta": 5000.0,
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
FAMILIES = {
    "gemma3": ("gemma3_text", GEMMA | GEMMA_ROPE),
    "qwen3_5": ("qwen3_5_text", LAYERED | DELTA | {"rope_theta": 100.0}),
    "smollm3": ("smollm3", LAYERED),
}
VARIANTS = FAMILIES | {
    "qwen3_late_window": ("qwen3", ROTARY | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", ROTARY | {"head_dim": 16, "rope_theta": 1e6}),
    "qwen3_window": ("qwen3", ROTARY | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 0}),
    "qwen2": ("qwen2", ROTARY | {"tie_word_embeddings": True}),
    "llama": ("llama", ROTARY | {"rms_norm_eps": 0.01}),
    "llama_biased": ("llama", ROTARY | {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", ROTARY | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0} | LLAMA3}),
    "mistral": ("mistral", ROTARY | {"sliding_window": 7}),
    "mistral_no_window": ("mistral", ROTARY | {"sliding_window": None}),
    "gpt2": ("gpt2", SMALL | {"n_positions": 512}),
    "gpt2_untied": ("gpt2", SMALL | {"n_positions": 512, "n_inner": 40, "tie_word_embeddings": False}),
}
TEXT = "Longtemps, je me suis couché de bonne heure. ไทย 🤗 The cat sat on the mat, and the dog sat on the log.\n"
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


@torch.no_grad()
def scramble(model):
    """Weights so large, gains and biases included, that any mistake shows in the logits."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.normal_(1.0 if parameter.ndim == 1 and name.endswith("weight") else 0.0, 0.25)
        if name.endswith("A_log"):  # some of the delta rule's heads must remember for several chunks
            parameter += torch.linspace(-6, 1, len(parameter))
        if name.endswith("norm.weight") and model.config.__class__.__name__.startswith(("Gemma3", "Qwen3_5")):
            parameter -= float("linear_attn" not in name)  # their gains are 1 + w
        if "post_feedforward" in name:  # or Gemma's large embeddings would make it repeat its last token
            parameter += 3
    return model.eval()


def write_tokenizer(folder, like_qwen=False):
    backend = tokenizers.ByteLevelBPETokenizer()
    if like_qwen:
        qwen = transformers.Qwen2Tokenizer().backend_tokenizer
        backend.normalizer = qwen.normalizer
        backend.pre_tokenizer = qwen.pre_tokenizer
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    backend.train_from_iterator([TEXT], 300, min_frequency=1, special_tokens=special, show_progress=False)
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_model(folder, variant, dtype=torch.float32, shard_size="1GB", **changes):
    model_type, settings = VARIANTS[variant]
    settings = json.loads(json.dumps(settings))  # transformers writes into what it is given
    config = transformers.AutoConfig.for_model(
        model_type, **settings | {"bos_token_id": 0, "eos_token_id": 2} | changes
    )
    model = scramble(transformers.AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    write_tokenizer(folder, like_qwen=model_type == "qwen2")
    return folder


def add_tokens(folder, tokens, special=False, **config):
    """Adds tokens to a folder's tokenizer, and keys to its tokenizer_config.json. The model is left as it is."""
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens([tokenizers.AddedToken(token, special=special) for token in tokens])
    backend.save(str(folder / "tokenizer.json"))
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in drop} | changes))


def theirs(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


@torch.no_grad()
def assert_same_logits(our_name, their_name, length=300):
    model = load_model(find_model(str(our_name)))
    ids = torch.randint(model.config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    expected = theirs(their_name)(ids).logits
    assert expected.std() > 0.5
    torch.testing.assert_close(model(ids), expected, atol=1e-3, rtol=0)
