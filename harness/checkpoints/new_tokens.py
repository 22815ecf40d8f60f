"""Gives a saved model rows for the tokens that extend_vocab has added to its tokenizer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from harness.checkpoints.folders import SavedModel
from harness.checkpoints.tensors import Rows
from harness.errors import UserError
from harness.tokenizer import Tokenizer


@dataclass
class ExtendedModel(SavedModel):
    """`original`, with a larger embedding and head."""

    original: SavedModel
    tables: dict[str, Tensor]

    def weights(self) -> dict[str, Rows]:
        return self.original.weights() | self.tables


def with_new_tokens(saved: SavedModel, tokenizer: Tokenizer) -> ExtendedModel:
    """Returns the model with rows for the new tokens, made from the old tokens that spell each of them.

    A token takes its last piece's row of the embedding and its first piece's row of the head, which learns sooner than
    their mean does. A tied embedding must serve as both, and takes the mean of all the pieces.
    """
    if saved.settings.get("bigram_rows"):
        raise UserError(f"{saved.folder} has bigram_rows, which new ids would scramble.\nLeave out --extend_vocab.")
    old = saved.tokenizer()
    pieces = old_pieces(old, tokenizer)
    weights = saved.weights()
    if "head" in weights:
        sources = {"embed": [ids[-1:] for ids in pieces], "head": [ids[:1] for ids in pieces]}
    else:
        sources = {"embed": pieces}
    tables = {name: with_mean_rows(weights[name][:].float(), old.vocab_size, ids) for name, ids in sources.items()}
    return ExtendedModel(saved.folder, saved.settings, saved, tables)


def old_pieces(old: Tokenizer, extended: Tokenizer) -> list[list[int]]:
    """Returns, for each new token, the old ones that spell it."""
    pieces = []
    for id in range(old.vocab_size, extended.vocab_size):
        old_tokens = old.backend.model.tokenize(extended.id_to_token(id))
        pieces.append([token.id for token in old_tokens])
    return pieces


def with_mean_rows(table: Tensor, start: int, sources: list[list[int]]) -> Tensor:
    """Returns the table with new rows from `start` on, each the mean of some old ones. They replace any padding."""
    new = [table[ids].mean(dim=0, keepdim=True) for ids in sources]
    return torch.cat([table[:start], *new, table[start + len(new) :]])
