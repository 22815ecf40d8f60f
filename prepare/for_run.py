"""Opens the corpus of a run, new or resumed, and says what its settings need to know of it."""

import math
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from data import Corpus, FixedRows
from harness.errors import UserError, warn
from harness.fitting import longest_block_that_fits
from harness.hf.exportable import check_exportable
from harness.runs.record import CorpusFacts
from harness.runs.run import Run
from harness.scoring import count_tokens
from harness.settings.checks import check_context
from harness.settings.defaults import embedding_rows, longest_block_size, sampling_defaults
from harness.settings.keys import DATA
from harness.tokenizer import Tokenizer
from prepare import check_source, guess, open_corpus, vocabulary
from prepare.bins.lengths import wanted_block_size
from prepare.excerpts import read_excerpts


def open_run_corpus(run: Run) -> closing[Corpus]:
    """Returns the run's corpus, for a `with` block. Rank 0 prepares the bins if need be, then the others open them."""
    cfg = run.draft
    world = run.world
    if not run.checkpoint:
        check_source(cfg)
    texts = world.on_main(partial(read_excerpts, cfg))  # first, since preparing may take hours

    bookmarks = None
    fingerprint = None
    if run.checkpoint:
        bookmarks = run.checkpoint.state.bookmarks
        if run.edits.keys().isdisjoint(DATA):
            fingerprint = run.checkpoint.state.record.corpus.fingerprint
    tokenizer = tokenizer_of(run)
    open_it = partial(open_corpus, cfg, tokenizer, bookmarks, world.rank == 0, fingerprint, longest_block(run))
    try:
        corpus = world.main_first(open_it)
    except UserError as error:
        if not run.checkpoint:
            raise
        raise UserError(f"cannot resume {run.checkpoint.folder} without its bins: {error}\n{run.way_on()}") from None
    corpus.texts = texts
    starts_plain = corpus.tokenizer.only_plain_text or not cfg.pretrained
    corpus.tokenizer.only_plain_text = starts_plain and not any(corpus.packed_parts())
    try:
        check_corpus(run, corpus)
    except BaseException:
        corpus.close()
        raise
    return closing(corpus)


def longest_block(run: Run) -> int:
    """Returns the longest block_size that chats may choose: what the model and the memory allow. 0 if it is settled."""
    if run.checkpoint or "block_size" in run.command.given:
        return 0
    cfg = guess.with_guessed_vocabulary(run.draft)
    return longest_block_that_fits(cfg, run.world, longest_block_size(run.facts.base_model))


def tokenizer_of(run: Run) -> Tokenizer | None:
    """Returns the tokenizer that the run must use, or None if its settings are to make one."""
    if run.checkpoint:
        if "tokenizer" in run.edits and not run.draft.pretrained:
            return None
        return run.checkpoint.model.tokenizer()  # training one again need not give the same
    if not run.base:
        return None
    tokenizer = run.world.main_first(run.base.tokenizer)  # rank 0 downloads it, and the others find it in the cache
    if run.draft.extend_vocab:
        return run.world.on_main(partial(vocabulary.extended, run.draft, tokenizer))
    return tokenizer


def check_corpus(run: Run, corpus: Corpus) -> None:
    check_length(corpus)
    if run.facts.base_model and corpus.block_size != run.draft.block_size:  # named bins bring their own
        check_context(corpus.block_size, run.facts.base_model)
    run.check_same_corpus(corpus.fingerprint, corpus.tokenizer.fingerprint)
    if run.draft.export_interval:
        check_exportable(run.draft.model, corpus.tokenizer)
    for text in [*run.draft.prompts, *corpus.texts.values()]:
        count_tokens(corpus.tokenizer, text, corpus.block_size)  # refuses unencodable text now, not hours later
    if run.base and not run.checkpoint and not run.draft.extend_vocab:
        run.world.on_main(partial(vocabulary.advise, corpus))


def check_length(corpus: Corpus) -> None:
    """Refuses a source whose training split is shorter than one row."""
    size = corpus.block_size
    for part in corpus.parts:
        if not any(bin.rows(size) for bin in part.train):
            tokens = max((bin.tokens for bin in part.train), default=0)
            problem = f"the training split has {tokens} tokens, and block_size={size} needs {size + 1}"
            raise UserError(f"{problem}.\nUse more text, or lower --block_size.")


def describe_corpus(run: Run, corpus: Corpus) -> CorpusFacts:
    if run.checkpoint:
        return run.checkpoint.state.record.corpus
    tokenizer = corpus.tokenizer
    chose_block_size = any(corpus.packed_parts()) and "block_size" not in run.command.given
    return CorpusFacts(
        fingerprint=corpus.fingerprint,
        tokenizer=tokenizer.fingerprint,
        vocab_size=embedding_rows(tokenizer.vocab_size, run.facts.base_model, run.draft.extend_vocab),
        epoch_rows=run.world.on_main(corpus.epoch_rows),
        block_size=corpus.block_size if chose_block_size else 0,
        chat_rows=run.world.on_main(partial(chat_rows, corpus)),
        chats_in_a_row=chats_in_a_row(corpus),
        sampling=sampling_defaults(tokenizer),
    )


def chat_rows(corpus: Corpus) -> int:
    """Returns how many rows of the mixture must be drawn for every chat to be seen once."""
    total = sum(part.weight for part in corpus.parts)
    rows = [part.rows(corpus.block_size) * total / part.weight for part in corpus.parts if part.train[0].packed]
    return math.ceil(max(rows, default=0))


def chats_in_a_row(corpus: Corpus) -> float:
    """Returns the mean number of chats in a few packed rows, or 0 if the corpus has no chats."""
    packed = [part.train[0] for part in corpus.parts if part.train[0].packed]
    rows = FixedRows(packed, corpus.block_size)
    if not rows.count:
        return 0
    batch = rows.batch(range(min(rows.count, 16)))
    assert batch.documents
    return (len(batch.documents.bounds) - 1) / len(batch.inputs)


def guess_corpus(run: Run) -> CorpusFacts:
    """Returns an estimate of `describe_corpus` for a dry run, which reads no more than a sample of a local corpus."""
    cfg = run.draft
    base_model = run.facts.base_model
    tokens = base_model["vocab_size"] + cfg.extend_vocab if base_model else guess.guess_vocabulary(cfg)
    if not tokens:
        tokens = guess.USUAL_SIZE
        warn(f"the size of {cfg.tokenizer} is not known without loading it; assuming {tokens:,} (--vocab_size sets it)")
    vocab_size = embedding_rows(tokens, base_model, cfg.extend_vocab)
    facts = CorpusFacts(fingerprint="", tokenizer="", vocab_size=vocab_size, epoch_rows=0)
    if not guess.is_at_hand(cfg):
        return facts
    with suppress(UserError):  # say, the model's tokenizer is not at hand: the size of the files must then do
        return with_sampled_chats(run, facts)
    return replace(facts, epoch_rows=guess.guess_rows(cfg))


def with_sampled_chats(run: Run, facts: CorpusFacts) -> CorpusFacts:
    """Returns the facts with their rows estimated: for chats by packing a sample, and for text by the files' size."""
    cfg = run.draft
    plans = guess.sample_plans(cfg)
    if not any(plan.row for plan in plans):
        return replace(facts, epoch_rows=guess.guess_rows(cfg))

    tokenizer = run.base.tokenizer() if run.base else guess.sample_tokenizer(cfg, plans)
    longest = longest_block(run)
    if longest:
        cfg = replace(cfg, block_size=min(wanted_block_size(cfg, plans, tokenizer), longest))
        facts = replace(facts, block_size=cfg.block_size)
    sample = guess.pack_sample(cfg, plans, tokenizer)
    rows = sample.rows if sample.is_all else guess.guess_rows(cfg)
    return replace(facts, epoch_rows=rows, chat_rows=rows, chats_in_a_row=sample.chats_in_a_row)
