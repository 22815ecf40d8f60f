"""Adds tokens to a byte-level BPE by learning more merges. The old ones come first, and every id keeps its meaning."""

import json
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import tokenizers
from tokenizers import models, trainers

from harness.errors import UserError
from harness.tokenizer.core import Tokenizer
from harness.tokenizer.spec import BYTE_OF, is_byte_level_bpe, merges_of
from harness.tokenizer.splits import known_split, splitter

# The library's trainer can start only from characters. So each old token is given to it as one: chr(FIRST_SYMBOL + id).
FIRST_SYMBOL = 0x10000

# The splits on the left cut Thai or Hindi at every combining mark, so no token could hold a word. Each is replaced by
# the nearest split that keeps marks with their letters, and that llama.cpp knows. Llama 3's has none, and stays.
# The new split may cut the old languages differently too, as at line ends and quotation marks.
KEEPING_MARKS = {"qwen2": "qwen35", "smollm": "viking", "gpt-2": "bloom"}


def can_extend(tokenizer: Tokenizer) -> bool:
    return is_byte_level_bpe(json.loads(tokenizer.spec)) and not tokenizer.adds_space


def extend(tokenizer: Tokenizer, texts: Sequence[str], count: int) -> Tokenizer:
    """Returns the tokenizer with `count` more tokens, or with fewer if the texts do not repeat that many."""
    if not can_extend(tokenizer):
        problem = f"the {tokenizer.name} tokenizer is not a byte-level BPE, the only kind that extend_vocab can add to"
        raise UserError(f"{problem}.\nLeave out --extend_vocab. SentencePiece's kind, as Gemma's, can write any text.")
    spec = json.loads(tokenizer.spec)
    merges = merges_of(spec["model"])
    split = None
    if not merges:  # the `byte` tokenizer, which had no need to split text
        split = "bloom"
    elif has_many_marks(texts):
        split = KEEPING_MARKS.get(known_split(tokenizer) or "")
    if split:
        spec["pre_tokenizer"] = json.loads(splitter(split).to_str())["pre_tokenizer"]
    backend = tokenizers.Tokenizer.from_str(json.dumps(spec))

    vocabulary = dict(tokenizer.vocabulary)
    next_id = tokenizer.vocab_size
    for left_symbols, right_symbols in learn_more_merges(backend, texts, 2 * count):  # not every merge adds a token
        if next_id >= tokenizer.vocab_size + count:
            break
        left = from_symbols(left_symbols, tokenizer)
        right = from_symbols(right_symbols, tokenizer)
        token = left + right
        if token in tokenizer.controls:  # text must never turn into one
            continue
        merges.append((left, right))
        if token not in vocabulary:
            vocabulary[token] = next_id
            next_id += 1

    spec["model"]["vocab"] = dict(sorted(vocabulary.items(), key=lambda item: item[1]))
    spec["model"]["merges"] = merges
    return replace(tokenizer, spec=json.dumps(spec, ensure_ascii=False), tiktoken_pattern=None)


def has_many_marks(texts: Sequence[str]) -> bool:
    """Returns whether more than one character in a thousand is a combining mark."""
    counts = Counter("".join(texts))
    marks = sum(n for character, n in counts.items() if unicodedata.category(character).startswith("M"))
    return marks > counts.total() / 1000


def learn_more_merges(backend: tokenizers.Tokenizer, texts: Sequence[str], count: int) -> list[tuple[str, str]]:
    """Returns up to `count` merges of the tokens that the texts get today, best first, and written in symbols."""
    words = count_words(backend, texts)
    symbols_of = {word: to_symbols(word, backend) for word in words}
    alphabet = set("".join(symbols_of.values()))
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + count,
        min_frequency=2,
        max_token_length=48,
        show_progress=False,
    )
    learner = tokenizers.Tokenizer(models.BPE())
    learner.train_from_iterator((symbols_of[word] for word in words.elements()), trainer)
    return merges_of(json.loads(learner.to_str())["model"])


def count_words(backend: tokenizers.Tokenizer, texts: Sequence[str]) -> Counter[str]:
    """Counts the words that the pre-tokenizer cuts the texts into, and keeps those that are worth learning from."""
    words: Counter[str] = Counter()
    for text in texts:
        if backend.normalizer:
            text = backend.normalizer.normalize_str(text)
        words.update(word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text))
    return Counter({word: count for word, count in words.items() if belongs_to_a_language(word)})


def belongs_to_a_language(word: str) -> bool:
    """Returns False for ASCII's spaces, digits and punctuation. A new token for those would upset the old languages."""
    spelled = bytes(BYTE_OF[character] for character in word)
    return not spelled.isascii() or any(chr(byte).isalpha() for byte in spelled)


def to_symbols(word: str, backend: tokenizers.Tokenizer) -> str:
    return "".join(chr(FIRST_SYMBOL + token.id) for token in backend.model.tokenize(word))


def from_symbols(symbols: str, tokenizer: Tokenizer) -> str:
    return "".join(tokenizer.id_to_token(ord(symbol) - FIRST_SYMBOL) for symbol in symbols)
