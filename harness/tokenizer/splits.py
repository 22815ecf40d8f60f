"""The ways in which llama.cpp can split text into words before it merges them. A GGUF file can only name one."""

import tokenizers
from tokenizers import models

from harness.tokenizer.core import Tokenizer
from harness.tokenizer.spec import BLOOM_PATTERN, GPT2_PATTERN, with_marks_as_letters
from harness.tokenizer.training import make_byte_level

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
QWEN2_PATTERN = CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"

SPLITS = {  # by llama.cpp's names, the patterns that it applies in turn
    "gpt-2": [GPT2_PATTERN],
    "smollm": [r"\p{N}", GPT2_PATTERN],
    "bloom": [BLOOM_PATTERN],
    "viking": [BLOOM_PATTERN, r"\p{N}"],
    "qwen2": [QWEN2_PATTERN],
    "qwen35": [with_marks_as_letters(QWEN2_PATTERN)],
    "llama-bpe": [QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")],
}
PROBE = f"It's I'LL (camelCase) a_b,  1234567 x2.5!\n\n\tif a/b:\r\n    é—“น้ำท่วม” नमस्ते। 中文，かな 🤗 {'a' * 99}  \n"


def splitter(name: str) -> tokenizers.Tokenizer:
    """Returns an empty tokenizer that has one of the SPLITS."""
    backend = tokenizers.Tokenizer(models.BPE())
    make_byte_level(backend, SPLITS[name])
    return backend


def known_split(tokenizer: Tokenizer) -> str | None:
    """Returns the name of a byte-level tokenizer's split, or None if it is not among the SPLITS.

    One split can be written in many ways, so it is recognized by how it cuts PROBE.
    """
    words = words_of_probe(tokenizer.backend)
    for name in SPLITS:
        if words_of_probe(splitter(name)) == words:
            return name
    return None


def words_of_probe(backend: tokenizers.Tokenizer) -> list[str]:
    return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(PROBE)]
