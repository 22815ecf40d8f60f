"""New tokens for a byte-level BPE, learned by training it onward. Its merges come first, so no text gets longer."""

import json
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tokenizers
from tokenizers import models, trainers

from harness.errors import UserError
from harness.tokenizer import Tokenizer
from harness.tokenizer.vocabularies import GPT2_PATTERN

LETTERS = 0x10000  # from here, each old id is spelled as one character for the trainer


def keeping_marks(splitter: dict[str, Any]) -> dict[str, Any]:
    """A pre-tokenizer that leaves combining marks with their letters. GPT-2's cuts Thai and Hindi at each."""
    steps: list[Any] = []
    for step in splitter.get("pretokenizers", [splitter]):
        if step["type"] == "ByteLevel" and step.get("use_regex", True):
            split = {"type": "Split", "pattern": {"Regex": GPT2_PATTERN}, "behavior": "Isolated", "invert": False}
            steps += [split, step | {"use_regex": False}]
        else:
            steps.append(step)
    for step in steps:
        if (regex := step.get("pattern", {}).get("Regex")) and r"\p{M}" not in regex:
            step["pattern"]["Regex"] = regex.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
    return {"type": "Sequence", "pretokenizers": steps}


def can_extend(tokenizer: Tokenizer) -> bool:
    spec = json.loads(tokenizer.spec)
    return spec["model"].get("type") == "BPE" and "ByteLevel" in str(spec["pre_tokenizer"]) and not tokenizer.adds_space


def extend(tokenizer: Tokenizer, texts: Sequence[str], count: int) -> Tokenizer:
    """With up to `count` more tokens: fewer, if the texts do not repeat that many."""
    if not can_extend(tokenizer):
        raise UserError(f"the {tokenizer.name} tokenizer is not a byte-level BPE.\nLeave out --extend_vocab.")
    spec, vocab = json.loads(tokenizer.spec), dict(tokenizer.vocabulary)
    letters = Counter("".join(texts))
    if sum(n for letter, n in letters.items() if unicodedata.category(letter)[0] == "M") > letters.total() / 1000:
        spec["pre_tokenizer"] = keeping_marks(spec["pre_tokenizer"])  # only if needed: llama.cpp may lack the result
    old = tokenizers.Tokenizer.from_str(json.dumps(spec))
    normal = map(old.normalizer.normalize_str, texts) if old.normalizer else texts
    words = Counter(word for text in normal for word, _ in old.pre_tokenizer.pre_tokenize_str(text))
    spelled = {word: "".join(chr(LETTERS + token.id) for token in old.model.tokenize(word)) for word in words}
    learner, size = tokenizers.Tokenizer(models.BPE()), len(set("".join(spelled.values()))) + 2 * count
    trainer = trainers.BpeTrainer(vocab_size=size, min_frequency=2, max_token_length=48, show_progress=False)
    learner.train_from_iterator(map(spelled.get, words.elements()), trainer)

    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in spec["model"]["merges"]]
    unused = list(range(tokenizer.vocab_size, tokenizer.vocab_size + count))[::-1]
    for pair in json.loads(learner.to_str())["model"]["merges"]:
        left, right = ("".join(tokenizer.spelling(ord(letter) - LETTERS) for letter in half) for half in pair)
        if not unused:
            break
        if left + right in tokenizer.controls:  # text must never turn into one
            continue
        merges.append([left, right])
        vocab[left + right] = vocab[left + right] if left + right in vocab else unused.pop()
    spec["model"] |= {"vocab": dict(sorted(vocab.items(), key=lambda item: item[1])), "merges": merges}
    return replace(tokenizer, spec=json.dumps(spec, ensure_ascii=False), tiktoken_pattern=None)
