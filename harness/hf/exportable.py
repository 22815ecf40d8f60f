"""Says where a model can go: to a Hugging Face folder, to a GGUF file, or nowhere. Plans and exports both ask here."""

import json
import re

from harness.errors import UserError
from harness.files import Json
from harness.hf.conversion import nearest_type, obstacles
from harness.hf.gguf_families import family_obstacles
from harness.hf.reference import code_obstacles
from harness.tokenizer import Tokenizer
from harness.tokenizer.spec import is_byte_level_bpe
from harness.tokenizer.splits import known_split
from model import ModelConfig

# llama.cpp stops at these by their names. For any others, a GGUF file has three slots.
KNOWN_STOP_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>")
STOP_SLOTS = 3


def export_notes(model: ModelConfig, tokenizer: Tokenizer | None) -> list[str]:
    """Returns a plan's line on each format. Without a tokenizer, as in a dry run, only the model is judged."""
    reasons = model_obstacles(model)
    if reasons:
        return [verdict("Hugging Face or GGUF", reasons, losses=[])]
    losses = ["without its softcap"] if model.softcap else []
    folder_line = verdict("Hugging Face", folder_obstacles(model, tokenizer), losses)

    if gguf_context(model) < model.block_size:
        losses = [*losses, f"with a context of only its window, {gguf_context(model)} tokens"]
    gguf_format = "GGUF" if tokenizer else "GGUF (tokenizer not checked)"
    return [folder_line, verdict(gguf_format, gguf_obstacles(model, tokenizer), losses)]


def model_obstacles(model: ModelConfig) -> list[str]:
    """Returns what keeps a model from every format: its settings, or else an edit of the code."""
    return obstacles(vars(model)) or code_obstacles(nearest_type(vars(model)), model)


def verdict(format: str, reasons: list[str], losses: list[str]) -> str:
    if reasons:
        return f"not exportable to {format}: {'; '.join(reasons)}"
    if losses:
        return f"exportable to {format}, but {' and '.join(losses)}"
    return f"exportable to {format}"


def check_exportable(model: ModelConfig, tokenizer: Tokenizer | None) -> None:
    """Refuses a run that is to export folders as it goes, and could not."""
    reasons = model_obstacles(model) or folder_obstacles(model, tokenizer)
    if reasons:
        raise UserError(f"this model cannot be exported: {'; '.join(reasons)}.\nPass --export_interval=0.")


# ---- A Hugging Face folder ----


def folder_obstacles(model: ModelConfig, tokenizer: Tokenizer | None) -> list[str]:
    """Returns what keeps a model from a folder, once `model_obstacles` has found nothing."""
    window = max(layer.window for layer in model.layers())
    if window and tokenizer and must_be_llama(model, tokenizer):  # and a Llama has no window
        return [f"window={window} in a qwen2 whose tokenizer does not split text as Qwen2's does"]
    return []


def must_be_llama(model: ModelConfig, tokenizer: Tokenizer) -> bool:
    """Returns whether this is a Qwen2 that would get other tokens in transformers 5.

    Version 5 imposes Qwen2's own normalizer and split on every qwen2 folder, but follows a Llama's tokenizer.json.
    """
    if nearest_type(vars(model)) != "qwen2":
        return False
    spec = json.loads(tokenizer.spec)
    is_qwen2s = is_byte_level_bpe(spec) and normalizers_of(spec) == {"NFC"} and known_split(tokenizer) == "qwen2"
    return not is_qwen2s


def normalizers_of(spec: Json) -> set[str]:
    types = re.findall(r'"type": "(\w+)"', json.dumps(spec["normalizer"]))
    return set(types) - {"Sequence"}


# ---- A GGUF file ----


def gguf_context(model: ModelConfig) -> int:
    """Returns the context in which llama.cpp computes what the model does. It ignores all windows but Gemma's."""
    if nearest_type(vars(model)) == "gemma3_text":
        return model.block_size
    windows = [layer.window for layer in model.layers() if layer.window]
    return min([model.block_size, *windows])


def gguf_obstacles(model: ModelConfig, tokenizer: Tokenizer | None) -> list[str]:
    reasons = family_obstacles(nearest_type(vars(model)), model)
    if tokenizer:
        reasons += [f"the {tokenizer.name} tokenizer {problem}" for problem in tokenizer_problems(tokenizer)]
    return reasons


def tokenizer_problems(tokenizer: Tokenizer) -> list[str]:
    """Returns the ways in which llama.cpp would give other tokens, or stop elsewhere."""
    spec = json.loads(tokenizer.spec)
    model = spec["model"]
    # Nearly all text is in NFC already, and llama.cpp's own converter drops that normalizer from every Qwen.
    normalizers = normalizers_of(spec) - {"NFC"}

    problems = []
    if is_byte_level_bpe(spec):
        if model["merges"] and not known_split(tokenizer):
            problems.append("splits text in a way that llama.cpp lacks")
    elif model["type"] == "BPE" and model.get("byte_fallback") and "▁" in tokenizer.vocabulary:
        normalizers -= {"Prepend", "Replace"}  # these only write SentencePiece's ▁, as llama.cpp does too
    else:
        return ["is no byte-level or SentencePiece BPE"]
    if normalizers:
        problems.append(f"normalizes text with {', '.join(sorted(normalizers))}, which llama.cpp cannot")

    stop_tokens = stop_tokens_of(tokenizer)
    if not stop_tokens:
        problems.append("has no stop token")
    if set(stop_tokens[STOP_SLOTS:]).difference(KNOWN_STOP_TOKENS):
        problems.append(f"has {len(stop_tokens)} stop tokens, and GGUF holds {STOP_SLOTS}")
    return problems


def stop_tokens_of(tokenizer: Tokenizer) -> list[str]:
    """Returns the stop tokens in the order in which they get GGUF's slots.

    First is the publisher's eos, which its chat template reads. Last are those that llama.cpp knows by name.
    """
    eos_token = tokenizer.template_tokens().get("eos_token")
    tokens = [tokenizer.id_to_token(id) for id in tokenizer.stop_ids]
    tokens.sort(key=lambda token: token in KNOWN_STOP_TOKENS)
    return [token for token in dict.fromkeys([eos_token, *tokens]) if token]
