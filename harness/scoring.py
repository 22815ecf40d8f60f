"""Scoring a model on a text, on continuations and on multiple choices. The caller sets eval mode and autocast."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from harness.errors import UserError, note
from harness.tokenizer import Tokenizer

Model = Callable[..., Tensor]
Item = TypeVar("Item")
BATCH_TOKENS = 2**14  # long sequences go fewer to a batch, so that a model's whole context is a safe default


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700.0))  # a little more would overflow, and JSON has no infinity


def batches(items: Sequence[Item], size: int, length: int, progress: bool) -> Iterator[Sequence[Item]]:
    """Up to `size` items of `length` tokens at a time. Progress is a bar on a terminal, else a line a minute."""
    size, said = max(1, min(size, BATCH_TOKENS // length)), time.monotonic()
    with tqdm(total=len(items), desc="scoring", unit="seq", disable=not (progress and sys.stderr.isatty())) as bar:
        for start in range(0, len(items), size):
            if progress and bar.disable and (not start or time.monotonic() > said + 60):
                note(f"scoring: {start:,} of {len(items):,} sequences done")
                said = time.monotonic()
            yield (batch := items[start : start + size])
            bar.update(len(batch))


def shifted(sequences: Sequence[Sequence[int]], device: torch.device | str) -> tuple[Tensor, Tensor]:
    """Inputs and next-token targets, (B, T). Padding goes on the right, where a causal model cannot see it."""
    ids = pad_sequence([torch.tensor(ids, dtype=torch.long) for ids in sequences], True, -1).to(device)
    return ids[:, :-1].clamp(min=0), ids[:, 1:].contiguous()


@torch.no_grad()
def score_text(
    model: Model,
    tokenizer: Tokenizer,
    text: str,
    block_size: int,
    device: torch.device | str,
    batch_size: int = 1,
    check: Callable[[], object] = lambda: None,
    progress: bool = False,
) -> dict[str, Any]:
    """Every token but the first is predicted once, in consecutive windows. `check` is called before each batch."""
    ids = tokenizer.encode_prompt(text)
    if len(ids) < 2:
        raise UserError("the text has fewer than two tokens, so there is nothing to predict.\nScore a longer one.")
    nats, tokens = 0.0, len(ids) - 1
    for starts in batches(range(0, tokens, block_size), batch_size, min(block_size, tokens), progress):
        check()
        nats += model(*shifted([ids[start : start + block_size + 1] for start in starts], device)).item()
    loss, size = nats / tokens, len(text.encode(errors="replace")) - len(tokenizer.piece(ids[0]))
    return {"loss": loss, "perplexity": perplexity(loss), "bpb": nats / math.log(2) / max(size, 1), "tokens": tokens}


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
        raise UserError("an answer is empty.\nMend the row.")
    space = " " if context[-1:].strip() and continuation[:1].strip() else ""
    ids = tokenizer.encode_prompt(context + space + continuation)
    length = len(ids) - len(os.path.commonprefix([ids, tokenizer.encode_prompt(context.rstrip())]))
    if length == len(ids):  # no context: the first token is predicted from the start of a document
        ids = tokenizer.encode_prompt("") + ids
    if not 0 < length <= block_size:
        raise UserError(
            f"an answer has {length} tokens, and must have 1 to {block_size}.\nMend the row, or raise --block_size."
        )
    return Answer(ids[-block_size - 1 :], length, len(continuation))


@torch.no_grad()
def score_answers(
    model: Model, answers: Sequence[Answer], device: torch.device | str, batch_size: int, progress: bool
) -> None:
    """Longest first: batches then need little padding, and a lack of memory shows at once."""
    answers = sorted(answers, key=lambda answer: len(answer.ids), reverse=True)
    for batch in batches(answers, batch_size, len(answers[0].ids) - 1, progress):
        inputs, targets = shifted([answer.ids for answer in batch], device)
        for row, answer in zip(targets, batch, strict=True):
            row[: len(answer.ids) - 1 - answer.length] = -1
        keep, lengths = targets >= 0, [answer.length for answer in batch]
        logits = model(inputs, keep=keep)  # (the answers' tokens, V)
        nats = torch.nn.functional.cross_entropy(logits, targets[keep], reduction="none").cpu()
        hits = (logits.argmax(dim=-1) == targets[keep]).cpu()
        for answer, its_nats, its_hits in zip(batch, nats.split(lengths), hits.split(lengths), strict=True):
            answer.log_probability, answer.greedy = -its_nats.sum().item(), bool(its_hits.all())


def score_continuations(
    model: Model, answers: Sequence[Answer], device: torch.device | str, batch_size: int = 1, progress: bool = False
) -> dict[str, Any]:
    """How often greedy decoding writes the continuation, and the perplexity of a whole continuation."""
    score_answers(model, answers, device, batch_size, progress)
    return {
        "accuracy": sum(answer.greedy for answer in answers) / len(answers),
        "perplexity": perplexity(-sum(answer.log_probability for answer in answers) / len(answers)),
        "count": len(answers),
    }


def score_choices(
    model: Model,
    questions: Sequence[tuple[list[Answer], int]],
    device: torch.device | str,
    batch_size: int = 1,
    progress: bool = False,
) -> dict[str, Any]:
    """How often the gold one of each question's choices is the likeliest: in all, and for each character."""
    score_answers(model, [answer for choices, _ in questions for answer in choices], device, batch_size, progress)

    def accuracy(merit: Callable[[Answer], float]) -> float:
        if any(math.isnan(answer.log_probability) for choices, _ in questions for answer in choices):
            return math.nan  # `max` would pick the first choice, and a broken model would seem to score
        return sum(max(choices, key=merit) is choices[gold] for choices, gold in questions) / len(questions)

    return {
        "accuracy": accuracy(lambda answer: answer.log_probability),
        "accuracy_norm": accuracy(lambda answer: answer.log_probability / answer.characters),
        "count": len(questions),
    }
