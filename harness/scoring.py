"""Scores a model on a text, chats, continuations or multiple choices. The caller sets eval mode and autocast."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from harness.distributed import World
from harness.errors import UserError, progress_bar
from harness.settings import Config
from harness.tokenizer import Tokenizer
from harness.tokenizer.rows import MaskedRow, chat_rows
from harness.tokenizer.template import Messages
from model import IGNORE, Transformer

Device = torch.device | str
Item = TypeVar("Item")
Excerpt = str | Sequence[Messages]  # one of a run's eval_texts: a text, or chats

BATCH_TOKENS = 2**14  # long sequences go fewer to a batch, so that a model's whole context is a safe default


def perplexity(loss: float) -> float:
    """Returns the perplexity for a loss in nats."""
    return math.exp(min(loss, 700.0))  # a little more would overflow, and JSON has no infinity


def batches(items: Sequence[Item], size: int, length: int, progress: bool) -> Iterator[Sequence[Item]]:
    """Yields up to `size` items at a time, or fewer if that many of `length` tokens would pass BATCH_TOKENS."""
    most_that_fit = BATCH_TOKENS // length
    size = max(1, min(size, most_that_fit))
    with progress_bar("scoring", len(items), "seq", progress) as bar:
        for start in range(0, len(items), size):
            batch = items[start : start + size]
            yield batch
            bar.update(len(batch))


def inputs_and_targets(sequences: Sequence[Sequence[int]], device: Device) -> tuple[Tensor, Tensor]:
    """Returns a batch's inputs and next-token targets. Padding is on the right, where a causal model cannot see it."""
    rows = [torch.tensor(sequence, dtype=torch.long) for sequence in sequences]
    ids = pad_sequence(rows, batch_first=True, padding_value=IGNORE).to(device)  # (B, T + 1)
    inputs = ids[:, :-1].clamp(min=0)  # (B, T); padding becomes an id that the embedding has
    targets = ids[:, 1:].contiguous()  # (B, T)
    return inputs, targets


@torch.no_grad()
def score_text(
    model: Transformer,
    tokenizer: Tokenizer,
    text: str,
    block_size: int,
    device: Device,
    batch_size: int = 1,
    check: Callable[[], object] = lambda: None,
    progress: bool = False,
) -> dict[str, float]:
    """Returns the model's loss, perplexity and bits per byte on a text, and the number of tokens that it predicted.

    Every token but the first is predicted once, in consecutive windows that each start with no context. `check` is
    called before each batch, and may raise to stop the scoring.
    """
    ids = tokenizer.encode_prompt(text)
    if len(ids) < 2:
        raise UserError("the text has fewer than two tokens, so there is nothing to predict.\nScore a longer one.")
    n_targets = len(ids) - 1
    window_starts = range(0, n_targets, block_size)
    window_length = min(block_size, n_targets)

    total_nats = 0.0
    for starts in batches(window_starts, batch_size, window_length, progress):
        check()
        windows = [ids[start : start + block_size + 1] for start in starts]
        inputs, targets = inputs_and_targets(windows, device)
        total_nats += model(inputs, targets)["loss"].item()

    loss = total_nats / n_targets
    total_bits = total_nats / math.log(2)
    first_token = tokenizer.piece(ids[0])  # it is not predicted, so its bytes do not count
    n_bytes = len(text.encode(errors="replace")) - len(first_token)
    return {
        "loss": loss,
        "perplexity": perplexity(loss),
        "bpb": total_bits / max(n_bytes, 1),
        "tokens": n_targets,
    }


@torch.no_grad()
def score_rows(
    model: Transformer,
    tokenizer: Tokenizer,
    rows: Sequence[MaskedRow],
    device: Device,
    batch_size: int = 1,
    check: Callable[[], object] = lambda: None,
    progress: bool = False,
) -> dict[str, float]:
    """Returns the same figures as `score_text`, for just the targets of these rows."""
    rows = sorted(rows, key=lambda row: len(row[0]), reverse=True)  # batches then need little padding
    token_bytes = torch.as_tensor(tokenizer.token_bytes())
    total_nats = 0.0
    n_targets = 0
    n_bytes = 0
    for batch in batches(rows, batch_size, len(rows[0][0]), progress):
        check()
        inputs, targets = inputs_and_targets([ids.tolist() for ids, _ in batch], "cpu")
        is_target = pad_sequence([torch.tensor(mask[1:], dtype=torch.bool) for _, mask in batch], batch_first=True)
        n_targets += int(is_target.sum())
        n_bytes += int(token_bytes[targets[is_target]].sum())
        total_nats += model(inputs.to(device), targets.where(is_target, IGNORE).to(device))["loss"].item()

    loss = total_nats / n_targets
    bpb = total_nats / math.log(2) / max(n_bytes, 1)
    return {"loss": loss, "perplexity": perplexity(loss), "bpb": bpb, "tokens": n_targets}


def encode_chats(tokenizer: Tokenizer, chats: Sequence[Messages], block_size: int) -> list[MaskedRow]:
    """Returns chats as training sees them: in the model's template, with the answers as the only targets."""
    rows = []
    for messages in chats:
        rows += chat_rows(tokenizer, messages, block_size)
    if not rows:
        raise UserError("these chats have no answer, so there is nothing to score.\nGive the assistant's turns too.")
    return rows


def train_rows_to_score(cfg: Config, val_rows: int) -> int:
    """Returns how many training rows an evaluation scores: no more than the validation rows, or a batch if larger."""
    most = cfg.eval_rows or 20 * cfg.batch_size
    return min(most, max(val_rows, cfg.batch_size)) if val_rows else most


def score_excerpt(
    model: Transformer, tokenizer: Tokenizer, excerpt: Excerpt, cfg: Config, world: World
) -> dict[str, float]:
    """Scores all of a text, or the answers of some chats."""
    check = world.signals.check
    with world.inference(model):
        if isinstance(excerpt, str):
            return score_text(model, tokenizer, excerpt, cfg.block_size, world.device, cfg.micro_batch_size, check)
        rows = encode_chats(tokenizer, excerpt, cfg.block_size)
        return score_rows(model, tokenizer, rows, world.device, cfg.micro_batch_size, check)


def count_tokens(tokenizer: Tokenizer, excerpt: Excerpt, block_size: int) -> int:
    """Returns how many tokens scoring an excerpt reads. It refuses one that the tokenizer cannot write."""
    if isinstance(excerpt, str):
        return len(tokenizer.encode(excerpt, strict=True))
    return sum(len(ids) for ids, _ in encode_chats(tokenizer, excerpt, block_size))


def score_eval_text(
    model: Transformer, tokenizer: Tokenizer, excerpt: Excerpt, cfg: Config, world: World
) -> dict[str, float]:
    """Returns what a run reports of one of its eval_texts. An export has no softcap, so that is scored both ways."""
    scores = score_excerpt(model, tokenizer, excerpt, cfg, world)
    reported = {"perplexity": scores["perplexity"], "bpb": scores["bpb"]}
    capped = model.config
    if capped.softcap:
        model.config = replace(capped, softcap=0.0)
        try:
            reported["exported_perplexity"] = score_excerpt(model, tokenizer, excerpt, cfg, world)["perplexity"]
        finally:
            model.config = capped
    return reported


@dataclass
class Answer:
    """A context and its continuation, encoded together. They are scored as lm-evaluation-harness scores them."""

    ids: list[int]
    length: int  # how many of the ids, at their end, are the continuation's
    characters: int  # the continuation's length as text


@dataclass
class AnswerScore:
    """The model's score for one answer's continuation."""

    log_probability: float
    greedy: bool  # each of its tokens was the likeliest one


Question = tuple[list[Answer], int]  # its choices, and the index of the right one


def encode_answer(tokenizer: Tokenizer, context: str, continuation: str, block_size: int) -> Answer:
    """Encodes a context and its continuation as one text, which is how the model met such texts in training.

    They are joined by a space unless one is there. A context that does not fit in `block_size` loses its start.
    """
    if not continuation:
        raise UserError("an answer is empty.\nFix the row.")
    if context and not context[-1].isspace() and not continuation[0].isspace():
        text = f"{context} {continuation}"
    else:
        text = context + continuation
    ids = tokenizer.encode_prompt(text)

    # A token that spans the join belongs to the continuation.
    context_ids = tokenizer.encode_prompt(context.rstrip())
    context_length = len(os.path.commonprefix([ids, context_ids]))
    length = len(ids) - context_length
    if context_length == 0:  # the first token is then predicted from the start of a document
        ids = tokenizer.encode_prompt("") + ids
    if not 0 < length <= block_size:
        raise UserError(f"an answer has {length} tokens, not 1 to {block_size}.\nFix the row, or raise --block_size.")
    return Answer(ids[-(block_size + 1) :], length, len(continuation))


@torch.no_grad()
def score_batch(model: Transformer, answers: Sequence[Answer], device: Device) -> list[AnswerScore]:
    """Returns the score of each answer, from one forward pass."""
    inputs, targets = inputs_and_targets([answer.ids for answer in answers], device)
    for row, answer in enumerate(answers):
        context_targets = len(answer.ids) - 1 - answer.length
        targets[row, :context_targets] = IGNORE
    keep = targets != IGNORE  # (B, T), true at the N tokens of the continuations
    expected = targets[keep]  # (N,)
    logits = model(inputs, keep=keep)  # (N, V)
    losses = F.cross_entropy(logits, expected, reduction="none").cpu()
    hits = (logits.argmax(dim=-1) == expected).cpu()

    lengths = [answer.length for answer in answers]
    scores = []
    for answer_losses, answer_hits in zip(losses.split(lengths), hits.split(lengths), strict=True):
        log_probability = -answer_losses.sum().item()
        scores.append(AnswerScore(log_probability, greedy=bool(answer_hits.all())))
    return scores


def score_answers(
    model: Transformer, answers: Sequence[Answer], device: Device, batch_size: int, progress: bool
) -> list[AnswerScore]:
    """Returns the score of each answer, in the order given."""
    # The longest go first: batches then need little padding, and a lack of memory shows at once.
    lengths = [len(answer.ids) - 1 for answer in answers]
    order = sorted(range(len(answers)), key=lambda index: lengths[index], reverse=True)
    scores: dict[int, AnswerScore] = {}
    for indices in batches(order, batch_size, max(lengths), progress):
        batch = [answers[index] for index in indices]
        batch_scores = score_batch(model, batch, device)
        scores.update(zip(indices, batch_scores, strict=True))
    return [scores[index] for index in range(len(answers))]


def score_continuations(
    model: Transformer, answers: Sequence[Answer], device: Device, batch_size: int = 1, progress: bool = False
) -> dict[str, float]:
    """Returns how often greedy decoding writes the continuation, and the perplexity of a whole continuation."""
    scores = score_answers(model, answers, device, batch_size, progress)
    count = len(scores)
    correct = sum(score.greedy for score in scores)
    total_nats = -sum(score.log_probability for score in scores)
    return {
        "accuracy": correct / count,
        "perplexity": perplexity(total_nats / count),
        "count": count,
    }


def score_choices(
    model: Transformer, questions: Sequence[Question], device: Device, batch_size: int = 1, progress: bool = False
) -> dict[str, float]:
    """Returns how often the right choice is the likeliest. `accuracy_norm` compares log probabilities per character."""
    answers = []
    for choices, _ in questions:
        answers.extend(choices)
    scores = score_answers(model, answers, device, batch_size, progress)
    log_probabilities = [score.log_probability for score in scores]
    count = len(questions)
    if any(math.isnan(value) for value in log_probabilities):  # `argmax` would pick each first choice
        return {"accuracy": math.nan, "accuracy_norm": math.nan, "count": count}

    correct = 0
    correct_norm = 0
    start = 0
    for choices, gold in questions:
        totals = log_probabilities[start : start + len(choices)]
        per_character = [total / choice.characters for total, choice in zip(totals, choices, strict=True)]
        if argmax(totals) == gold:
            correct += 1
        if argmax(per_character) == gold:
            correct_norm += 1
        start += len(choices)
    return {"accuracy": correct / count, "accuracy_norm": correct_norm / count, "count": count}


def argmax(values: list[float]) -> int:
    """Returns the index of the largest value, or of the first such in a tie."""
    return values.index(max(values))
