"""An imported tokenizer, fitted to the corpus: new tokens if they are asked for, and advice if they would help."""

from collections.abc import Sequence
from dataclasses import replace

from data import Corpus
from harness.errors import note
from harness.settings import Config
from harness.tokenizer import Tokenizer
from harness.tokenizer.extending import can_extend, extend
from prepare.bins.preview import make_plans, training_sample

TRIED = 2048  # new tokens, for advice


def count(tokenizer: Tokenizer, texts: Sequence[str]) -> int:
    return sum(map(len, tokenizer.encode_arrays(texts)))


def extended(cfg: Config, tokenizer: Tokenizer) -> Tokenizer:
    texts = training_sample(cfg, make_plans(cfg), cfg.extend_vocab)
    new, chars = extend(tokenizer, texts, cfg.extend_vocab), sum(map(len, texts))
    costs = f"{count(tokenizer, texts) / chars:.3f} tokens a character before, {count(new, texts) / chars:.3f} after"
    note(f"learned {new.vocab_size - tokenizer.vocab_size:,} new tokens: {costs}")
    return replace(new)  # without its caches, which would not survive being sent to other processes


def advise(corpus: Corpus) -> None:
    """Try new tokens on some of the training rows, and measure them on others."""
    rows, tokenizer = corpus.fixed_rows("train"), corpus.tokenizer
    texts = list(map(tokenizer.decode, rows.batch(range(min(rows.count, 2**17 // corpus.block_size)))[0].tolist()))
    if texts[4:] and sum(map(len, texts)) < 2.5 * count(tokenizer, texts) and can_extend(tokenizer):  # English has 4
        held, rest = texts[: len(texts) // 4], texts[len(texts) // 4 :]
        if (gain := count(tokenizer, held) / max(1, count(extend(tokenizer, rest, TRIED), held))) > 1.5:
            note(f"with --extend_vocab={TRIED}, this corpus would take about {gain:.1f} times fewer tokens")
