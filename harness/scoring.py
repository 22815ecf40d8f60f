"""Scoring a model on a text, on continuations and on multiple choices. The caller sets eval mode and autocast."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from harness.errors import UserError, progress_bar
from harness.tokenizer import Tokenizer

Model = Callable[..., Tensor]
Device = torch.device | str
Question = tuple[list["Answer"], int]  # its choices, and which is right
Item = TypeVar("Item")
BATCH_TOKENS = 2**14  # long sequences go fewer to a batch, so that a model's whole context is a safe default


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700.0))  # a little more would overflow, and JSON has no infinity


def batches(items: Sequence[Item], size: int, length: int, progress: bool) -> Iterator[Sequence[Item]]:
    """Up to `size` items of `length` tokens at a time."""
    size = max(1, min(size, BATCH_TOKENS // length))
    with progress_bar("scoring", len(items), "seq", progress) as bar:
        for start in range(0, len(items), size):
            yield (batch := items[start : start + size])
            bar.update(len(batch))


def shifted(sequences: Sequence[Sequence[int]], device: Device) -> tuple[Tensor, Tensor]:
    """Inputs and next-token targets, (B, T). Padding goes on the right, where a causal model cannot see it."""
    ids = pad_sequence([torch.tensor(ids, dtype=torch.long) for ids in sequences], True, -1).to(device)
    return ids[:, :-1].clamp(min=0), ids[:, 1:].contiguous()


@torch.no_grad()
def score_text(
    model: Model,
    tokenizer: Tokenizer,
    text: str,
    block_size: int,
    device: Device,
    batch_size: int = 1,
    check: Callable[[], object] = lambda: None,
    progress: bool = False,
) -> dict[str, Any]:
    """Every token but the first is predicted once, in consecutive windows. `check` is called before each batch."""
    ids = tokenizer.encode_prompt(text)
    if len(ids) < 2:
        raise UserError("the text has fewer than two tokens, so there is nothing to predict.\nScore a longer one.")
    total, tokens = 0.0, len(ids) - 1
    for starts in batches(range(0, tokens, block_size), batch_size, min(block_size, tokens), progress):
        check()
        total += model(*shifted([ids[start : start + block_size + 1] for start in starts], device)).item()
    loss, size = total / tokens, len(text.encode(errors="replace")) - len(tokenizer.piece(ids[0]))
    return {"loss": loss, "perplexity": perplexity(loss), "bpb": total / math.log(2) / max(size, 1), "tokens": tokens}


@dataclass
class Answer:
    """A continuation after its context."""

    ids: list[int]
    length: int  # how many of the ids, at their end, are the continuation's
    characters: int
    log_probability: float = math.nan  # `score_answers` fills in these two
    greedy: bool = False  # each of its tokens was the likeliest one


def encode_answer(tokenizer: Tokenizer, context: str, continuation: str, block_size: int) -> Answer:
    """The two are joined by a space unless one is there, and encoded together, as the model met them in training."""
    if not continuation:
        raise UserError("an answer is empty.\nFix the row.")
    space = " " if context[-1:].strip() and continuation[:1].strip() else ""
    ids = tokenizer.encode_prompt(context + space + continuation)
    length = len(ids) - len(os.path.commonprefix([ids, tokenizer.encode_prompt(context.rstrip())]))
    if length == len(ids):  # no context: the first token is predicted from the start of a document
        ids = tokenizer.encode_prompt("") + ids
    if not 0 < length <= block_size:
        raise UserError(f"an answer has {length} tokens, not 1 to {block_size}.\nFix the row, or raise --block_size.")
    return Answer(ids[-block_size - 1 :], length, len(continuation))


@torch.no_grad()
def score_answers(model: Model, answers: Sequence[Answer], device: Device, batch_size: int, progress: bool) -> None:
    """Longest first: batches then need little padding, and a lack of memory shows at once."""
    answers = sorted(answers, key=lambda answer: len(answer.ids), reverse=True)
    for batch in batches(answers, batch_size, len(answers[0].ids) - 1, progress):
        inputs, targets = shifted([answer.ids for answer in batch], device)
        for row, answer in zip(targets, batch, strict=True):
            row[: len(answer.ids) - 1 - answer.length] = -1
        keep, lengths = targets >= 0, [answer.length for answer in batch]
        logits = model(inputs, keep=keep)  # (the answers' tokens, V)
        losses = torch.nn.functional.cross_entropy(logits, targets[keep], reduction="none").cpu()
        hits = (logits.argmax(dim=-1) == targets[keep]).cpu()
        for answer, its_losses, its_hits in zip(batch, losses.split(lengths), hits.split(lengths), strict=True):
            answer.log_probability, answer.greedy = -its_losses.sum().item(), bool(its_hits.all())


def score_continuations(
    model: Model, answers: Sequence[Answer], device: Device, batch_size: int = 1, progress: bool = False
) -> dict[str, Any]:
    """How often greedy decoding writes the continuation, and the perplexity of a whole continuation."""
    score_answers(model, answers, device, batch_size, progress)
    loss, count = -sum(answer.log_probability for answer in answers), len(answers)
    return {"accuracy": sum(a.greedy for a in answers) / count, "perplexity": perplexity(loss / count), "count": count}


def score_choices(
    model: Model, questions: Sequence[Question], device: Device, batch_size: int = 1, progress: bool = False
) -> dict[str, Any]:
    """How often the gold one of each question's choices is the likeliest: in all, and for each character."""
    answers, count = [answer for choices, _ in questions for answer in choices], len(questions)
    score_answers(model, answers, device, batch_size, progress)
    if any(math.isnan(answer.log_probability) for answer in answers):  # `max` would pick each first choice
        return {"accuracy": math.nan, "accuracy_norm": math.nan, "count": count}
    plain = sum(max(choices, key=lambda a: a.log_probability) is choices[gold] for choices, gold in questions)
    normed = sum(max(c, key=lambda a: a.log_probability / a.characters) is c[gold] for c, gold in questions)
    return {"accuracy": plain / count, "accuracy_norm": normed / count, "count": count}
