"""Fits an imported tokenizer to the corpus: new tokens if they are asked for, and advice if they would help."""

from collections.abc import Sequence
from dataclasses import replace

from data import Corpus
from harness.errors import note
from harness.settings import DataSettings
from harness.tokenizer import Tokenizer
from harness.tokenizer.extending import can_extend, extend
from prepare.bins.preview import make_plans
from prepare.bins.sampling import training_sample

TRIAL_ENTRIES = 2048  # new tokens that the advice tries
TRIAL_TOKENS = 2**17  # of the training split, to try them on
GOOD_CHARS_PER_TOKEN = 2.5  # a tokenizer that reaches this needs no help; English has 4
WORTHWHILE_GAIN = 1.5


def count_tokens(tokenizer: Tokenizer, texts: Sequence[str]) -> int:
    return sum(len(ids) for ids in tokenizer.encode_arrays(texts))


def extended(cfg: DataSettings, tokenizer: Tokenizer) -> Tokenizer:
    """Returns the tokenizer with `extend_vocab` more tokens, learned from the training split."""
    texts = training_sample(cfg, make_plans(cfg), cfg.extend_vocab)
    larger = extend(tokenizer, texts, cfg.extend_vocab)
    added = larger.vocab_size - tokenizer.vocab_size
    chars = sum(len(text) for text in texts)
    before = count_tokens(tokenizer, texts) / chars
    after = count_tokens(larger, texts) / chars
    note(f"learned {added:,} new tokens: {before:.3f} tokens a character before, {after:.3f} after")
    return replace(larger)  # a copy without its caches, which would not survive being sent to other processes


def advise(corpus: Corpus) -> None:
    """Suggests --extend_vocab if tokens that are learned on some training rows make others much shorter."""
    tokenizer = corpus.tokenizer
    rows = corpus.fixed_rows("train")
    count = min(rows.count, TRIAL_TOKENS // corpus.block_size)
    inputs = rows.batch(range(count)).inputs
    texts = [tokenizer.decode(ids) for ids in inputs.tolist()]
    if len(texts) < 5:
        return
    chars = sum(len(text) for text in texts)
    if chars >= GOOD_CHARS_PER_TOKEN * count_tokens(tokenizer, texts) or not can_extend(tokenizer):
        return

    quarter = len(texts) // 4
    held_out = texts[:quarter]
    larger = extend(tokenizer, texts[quarter:], TRIAL_ENTRIES)
    gain = count_tokens(tokenizer, held_out) / max(1, count_tokens(larger, held_out))
    if gain > WORTHWHILE_GAIN:
        note(f"with --extend_vocab={TRIAL_ENTRIES}, this corpus would take about {gain:.1f} times fewer tokens")
