"""Finds the tokens of a chat template that a model never met, as a base model may not have met its end of turn.

Training pushes the rows of all unseen tokens the same way, so they end up alike. The model can then only spread its
guess over them all, and no adapter changes that: answers never stop unless those rows learn.
"""

import torch

from harness.checkpoints.folders import SavedModel
from harness.tokenizer.rows import template_ids

# Rows count as alike when they are closer than this share of a typical row's distance from the mean.
NEAR = 0.08  # it lies between SmolLM2's 0.03 as a base model and 0.16 as a chat model
ROWS_AT_A_TIME = 8192


def untrained_rows(saved: SavedModel) -> list[int]:
    """Returns the template's ids whose row of the head is nearly another token's, or the mean of all, or zero."""
    weights = saved.weights()
    head = weights.get("head", weights["embed"])
    vocab_size = head.shape[0]
    ids = [id for id in template_ids(saved.tokenizer()) if id < vocab_size]
    if not ids:
        return []

    rows = torch.cat([head[id : id + 1] for id in ids]).float()
    pieces = []
    for start in range(0, vocab_size, ROWS_AT_A_TIME):
        pieces.append(torch.cdist(rows, head[start : start + ROWS_AT_A_TIME].float()))
    distances = torch.cat(pieces, dim=1)  # (ids, V)
    distances[range(len(ids)), ids] = torch.inf  # each from itself

    common = head[:ROWS_AT_A_TIME].float()  # a vocabulary starts with its frequent tokens
    mean = common.mean(dim=0)
    spread = (common - mean).norm(dim=1).median()
    blanks = torch.stack([mean, torch.zeros_like(mean)])  # as rows that were just added are
    nearest = torch.cat([distances, torch.cdist(rows, blanks)], dim=1).amin(dim=1)
    return [id for id, distance in zip(ids, nearest, strict=True) if distance < NEAR * spread]
