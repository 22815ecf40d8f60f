"""Trains new vocabularies of characters, words or subwords, with the `tokenizers` library.

The subword kinds work on bytes and have no normalizer, so they take any text, and decoding gives it back exactly.
"""

import json
from collections.abc import Iterable

import tokenizers
from tokenizers import Regex, decoders, models, pre_tokenizers, trainers

from harness.tokenizer.spec import BLOOM_PATTERN, BYTE_OF, GPT2_PATTERN
from harness.tokenizer.template import OWN_HEADER_END

SPECIAL_TOKENS = ["<pad>", "<unk>", "<bos>", "<eos>"]  # ids 0 to 3 of every vocabulary made here
MAX_WORDS = 2**15
WORD_PATTERN = r"[\p{L}\p{M}\p{N}]+|\s+|[^\s\p{L}\p{M}\p{N}]"


def character_backend(tokens: list[str], unk_token: str | None = None) -> tokenizers.Tokenizer:
    """Returns a tokenizer that gives each character a token: a BPE with nothing to merge."""
    vocabulary = {token: id for id, token in enumerate(tokens)}
    options = {"unk_token": unk_token} if unk_token else {}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges=[], **options))
    backend.decoder = decoders.Fuse()
    return backend


def make_byte_level(backend: tokenizers.Tokenizer, patterns: list[str]) -> None:
    """Makes a tokenizer split text by these patterns, then work on its UTF-8 bytes. That loses nothing of the text."""
    # ByteLevel has GPT-2's pattern built in.
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=GPT2_PATTERN in patterns)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns if pattern != GPT2_PATTERN]
    if splits:
        backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    else:
        backend.pre_tokenizer = to_bytes
    backend.decoder = decoders.ByteLevel()


def byte_backend() -> tokenizers.Tokenizer:
    """Returns a tokenizer that gives each byte a token."""
    alphabet = sorted(BYTE_OF, key=lambda character: BYTE_OF[character])
    backend = character_backend(SPECIAL_TOKENS + alphabet)
    make_byte_level(backend, patterns=[])
    return backend


def train_characters(texts: Iterable[str]) -> tokenizers.Tokenizer:
    characters: set[str] = set()
    for text in texts:
        characters.update(text)
    return character_backend(SPECIAL_TOKENS + sorted(characters), unk_token="<unk>")


def train_words(texts: Iterable[str]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.WordLevel(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(WORD_PATTERN), "isolated")
    backend.decoder = decoders.Fuse()
    trainer = trainers.WordLevelTrainer(vocab_size=MAX_WORDS, special_tokens=SPECIAL_TOKENS, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    return backend


def train_bpe(size: int, texts: Iterable[str]) -> tokenizers.Tokenizer:
    """Trains a byte-level BPE that splits text as BLOOM does."""
    # Only while it trains, text is cut in two more places: at the > of a tag, since no token may span the end of a chat
    # header, and every 64 characters, since training time is quadratic in a word's length.
    backend = learn_merges(size, texts, [BLOOM_PATTERN, r"(?<=\w)>", r"[\s\S]{64}"])
    make_byte_level(backend, [BLOOM_PATTERN])
    return backend


def train_wordpiece(size: int, texts: Iterable[str]) -> tokenizers.Tokenizer:
    """Trains a WordPiece. The library learns one by BPE's merges too; what differs is the longest-first match."""
    max_letters = 12  # encoding is nearly cubic in a word's length
    backend = learn_merges(size, texts, [bounded_pattern(max_letters)])
    backend.model = models.WordPiece(
        backend.get_vocab(),
        unk_token="<unk>",
        continuing_subword_prefix="",
        max_input_chars_per_word=1 + 20 * max_letters,  # a space; then a letter and four marks, of four bytes each
    )
    return backend


def train_unigram(size: int, texts: Iterable[str]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.Unigram())
    make_byte_level(backend, [bounded_pattern(max_letters=32)])
    trainer = trainers.UnigramTrainer(
        vocab_size=size,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=list(BYTE_OF),
        unk_token="<unk>",
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)

    # The trainer's order, and the scores of bytes that it never saw, change from run to run. So round and sort them.
    entries = json.loads(backend.to_str())["model"]["vocab"]
    scores = dict(entries[len(SPECIAL_TOKENS) :])
    floor = min(scores.values()) + 0.03
    rounded = {token: round(max(score, floor), 4) for token, score in scores.items()}
    best_first = sorted(rounded, key=lambda token: (-rounded[token], token))
    vocabulary = [(token, 0.0) for token in SPECIAL_TOKENS]
    vocabulary += [(token, rounded[token]) for token in best_first]
    backend.model = models.Unigram(vocabulary, SPECIAL_TOKENS.index("<unk>"))
    return backend


def learn_merges(size: int, texts: Iterable[str], patterns: list[str]) -> tokenizers.Tokenizer:
    """Trains a byte-level BPE on the words that these patterns cut out."""
    backend = tokenizers.Tokenizer(models.BPE())
    make_byte_level(backend, patterns)
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=list(BYTE_OF),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return backend


def bounded_pattern(max_letters: int) -> str:
    """Returns a split pattern like GPT-2's, but with a limit on a word's length, to keep training time linear."""
    up_to_max = f"{{1,{max_letters}}}"
    alternatives = [
        r" ?(?:\p{L}\p{M}{0,4})" + up_to_max,  # letters, each with its combining marks (Thai, Devanagari)
        r" ?\p{N}{1,3}",  # digits
        OWN_HEADER_END,
        r" ?[^\s\p{L}\p{N}]" + up_to_max,  # punctuation
        r"\s" + up_to_max + r"(?!\S)",  # white space, but for the space that starts a word
        r"\s",
    ]
    return "|".join(alternatives)
