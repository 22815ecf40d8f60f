"""Scores the unchanged init_from model, for a run that adds tokens to it or quantizes it before step 0."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from data import Corpus, Row
from harness.checkpoints.new_tokens import old_pieces
from harness.distributed import World
from harness.errors import note
from harness.fitting import memory_problem
from harness.report.history import OriginalScores
from harness.runs.run import Run
from harness.scoring import score_excerpt, score_rows
from harness.settings import Config
from harness.tokenizer import Tokenizer
from harness.tokenizer.rows import MaskedRow
from model import IGNORE, Transformer


def original_config(run: Run, cfg: Config) -> Config | None:
    """Returns the settings that build the model as it was given, or None if the scores of step 0 serve."""
    if run.checkpoint or not run.base or cfg.eval_only:
        return None
    shape = replace(cfg.model, vocab_size=run.base.settings["vocab_size"])
    original = replace(cfg, model=shape, extend_vocab=0, compile=False)
    whole = replace(original, quantize=None, micro_batch_size=1, recomputed_blocks=shape.n_layer)
    if cfg.quantize and not memory_problem(whole, run.world):
        return whole
    if cfg.quantize:
        note(f"{cfg.init_from} does not fit here as it was given, so the scores from before are in four bits too")
    return original if cfg.extend_vocab else None


def score_original(model: Transformer, old: Tokenizer, corpus: Corpus, cfg: Config, world: World) -> OriginalScores:
    """Scores the original model on the same text as an evaluation does, but in the tokens of its `old` tokenizer."""
    pieces = [[id] for id in range(old.vocab_size)] + old_pieces(old, corpus.tokenizer)
    val = corpus.fixed_rows("val")
    count = min(val.count, cfg.eval_rows or val.count)
    rows: list[MaskedRow] = []
    for n in range(count):
        for ids, loss in documents_in(val.row(n)):
            old_ids = np.concatenate([pieces[id] for id in ids])
            old_loss = np.repeat(loss, [len(pieces[id]) for id in ids])
            rows += in_windows(old_ids, old_loss, model.config.block_size)

    scores = OriginalScores()
    if rows:
        with world.inference(model):
            scores.val_bpb = score_rows(model, old, rows, world.device, check=world.signals.check)["bpb"]
    for name, excerpt in corpus.texts.items():
        scores.text_bpb[name] = score_excerpt(model, old, excerpt, cfg, world)["bpb"]
    return scores


def documents_in(row: Row) -> Iterator[MaskedRow]:
    """Yields each chat of a row, or else all of it."""
    ids = np.append(row.inputs, max(row.targets[-1], 0))
    loss = np.append(False, row.targets != IGNORE)
    starts = []
    if row.starts is not None:
        starts = [start for start in np.flatnonzero(row.starts) if start > 0]
    yield from zip(np.split(ids, starts), np.split(loss, starts), strict=True)


def in_windows(ids: np.ndarray, loss: np.ndarray, context: int) -> list[MaskedRow]:
    """Returns the tokens in stretches that fit the model's context, without those that have no target."""
    windows = []
    for start in range(0, len(ids) - 1, context):
        end = start + context + 1
        if loss[start + 1 : end].any():
            windows.append((ids[start:end], loss[start:end]))
    return windows
