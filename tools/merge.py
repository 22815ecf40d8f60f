"""Merge models of one shape, and write the result as a Hugging Face folder, or as NAME.gguf.

    python -m tools.merge A B --to=FOLDER --weight=W      (1 - W) A + W B. Unset, W is 0.5
    python -m tools.merge A B --minus=C --to=FOLDER       A + W (B - C). Unset, W is 1

The first brings a fine-tuned model part of the way back to its original. The second gives an adapted base model, A, the
manners of a chat model, B, that was made from the base model C.

Each is a run, checkpoint, model folder or hub id. The rows of tokens that only one of them has stay as it learned them.
"""

import harness  # noqa: F401 (it sets the threads' defaults, so it comes before torch)

# isort: split
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Annotated

import torch

from harness.checkpoints.adapters import merged
from harness.checkpoints.blending import Term, weighted_sum
from harness.checkpoints.folders import SavedModel
from harness.checkpoints.models import find_model
from harness.checkpoints.tensors import Rows
from harness.errors import UserError, note, run_command
from harness.hf.conversion import check_runs_elsewhere
from harness.hf.target import ExportSettings, check_target, write
from harness.settings.cli import parse_command
from harness.settings.schema import Paths, pick, settings_of
from harness.tokenizer import Tokenizer


@dataclass(kw_only=True)
class MergeSettings(ExportSettings):
    weight: Annotated[float | None, "W, the share of B; unset, 0.5, or 1 with --minus"] = None
    minus: Annotated[str | None, "the model C, which is taken away from B", Paths] = None


@dataclass
class Input:
    name: str  # as the user gave it
    factor: float
    saved: SavedModel
    tokenizer: Tokenizer


@dataclass
class Merge(SavedModel):
    """The result. Its tensors are worked out one at a time, as they are written."""

    tensors: dict[str, Rows]
    own_tokenizer: Tokenizer

    def weights(self) -> dict[str, Rows]:
        return self.tensors

    def tokenizer(self) -> Tokenizer:
        return self.own_tokenizer


def factors(cfg: MergeSettings) -> list[float]:
    """Returns what A, B and any C are multiplied by."""
    if cfg.minus:
        weight = 1.0 if cfg.weight is None else cfg.weight
        return [1.0, weight, -weight]
    weight = 0.5 if cfg.weight is None else cfg.weight
    if not 0 <= weight <= 1:
        raise UserError(f"weight={weight:g} is no share of a mean.\nPass one from 0, which is all A, to 1.")
    return [1 - weight, weight]


def open_input(name: str, factor: float) -> Input:
    saved = find_model(name)
    check_runs_elsewhere(saved)
    return Input(name, factor, merged(saved), saved.tokenizer())


def check_alike(first: Input, other: Input) -> None:
    """Refuses models whose weights mean different things. One may have more tokens than the other."""
    cure = "Only models that come from the same one can be merged."
    ours = asdict(first.saved.config())
    theirs = asdict(other.saved.config())
    may_differ = {"vocab_size", "dropout", "softcap"}
    if ours["positions"] != "learned":
        may_differ.add("block_size")
    for key in ours:
        if key not in may_differ and ours[key] != theirs[key]:
            raise UserError(f"{first.name} has {key}={ours[key]}, and {other.name} has {theirs[key]}.\n{cure}")

    for id in range(min(first.tokenizer.vocab_size, other.tokenizer.vocab_size)):
        tokens = [model.tokenizer.id_to_token(id) for model in (first, other)]
        if tokens[0] != tokens[1]:
            problem = f"token {id} is {tokens[0]!r} in {first.name}, and {tokens[1]!r} in {other.name}"
            raise UserError(f"the models have different tokenizers: {problem}.\n{cure}")


def merged_tokenizer(tokens: Input, chat: Input) -> Tokenizer:
    """Returns one model's vocabulary, with another's chat template, stop tokens and sampling settings."""
    template = "chat template" if chat.tokenizer.chat_template else "settings (it has no chat template)"
    note(f"keeping the tokenizer of {tokens.name}, and the {template} of {chat.name}")
    vocabulary = tokens.tokenizer
    return replace(
        chat.tokenizer,
        name=vocabulary.name,
        spec=vocabulary.spec,
        tiktoken_pattern=vocabulary.tiktoken_pattern,
        sentencepiece=vocabulary.sentencepiece,
    )


def tokenizer_sources(a: Input, b: Input, prefer_b: bool) -> tuple[Input, Input]:
    """Returns the model whose vocabulary is kept, which is the larger, and the one whose chat template is."""
    chat, other = (b, a) if prefer_b else (a, b)
    if other.tokenizer.chat_template and not chat.tokenizer.chat_template:
        chat, other = other, chat
    if other.tokenizer.vocab_size > chat.tokenizer.vocab_size:
        return other, chat
    return chat, chat


def merge(names: list[str], cfg: MergeSettings) -> Merge:
    inputs = [open_input(name, factor) for name, factor in zip(names, factors(cfg), strict=True)]
    first, chat = tokenizer_sources(inputs[0], inputs[1], prefer_b=bool(cfg.minus))  # with --minus, B is the chat model
    others = [model for model in inputs if model is not first]
    for other in others:
        check_alike(first, other)

    terms = [Term(model.factor, model.saved.weights(), model.tokenizer.vocab_size) for model in [first, *others]]
    tensors = weighted_sum(terms, getattr(torch, cfg.dtype) if cfg.dtype else None)
    softcap = max(model.saved.config().softcap for model in inputs)  # so that the export warns of losing it
    settings = first.saved.settings | {"softcap": softcap}
    return Merge(first.saved.folder, settings, tensors, merged_tokenizer(first, chat))


def main(argv: Sequence[str] | None = None) -> None:
    shown = ["to", "weight", "minus", "dtype", "bits", "overwrite"]
    table = {key: setting for key, setting in settings_of(MergeSettings).items() if key in shown}
    arguments = parse_command(argv, __doc__, table, shown)
    cfg = pick(MergeSettings, arguments.flags)
    if len(arguments.words) != 2:
        raise UserError(f"merge takes two models, not {len(arguments.words)}.\nName A and B, and any C with --minus.")
    check_target(cfg)  # first, since the models may have to be downloaded
    names = [*arguments.words, cfg.minus] if cfg.minus else arguments.words
    write(merge(names, cfg), cfg)
    formula = " + ".join(f"{factor:g} x {name}" for name, factor in zip(names, factors(cfg), strict=True))
    note(f"wrote {formula.replace('+ -', '- ')} to {cfg.to}")


if __name__ == "__main__":
    run_command(main)
