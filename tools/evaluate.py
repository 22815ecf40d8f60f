"""Score a model, and print the result as one JSON object.

    python -m tools.evaluate MODEL --source=FILE

MODEL is a run, checkpoint, model folder or hub id; without it, the newest run under out/. The file decides the test:

    a text                             loss, perplexity, bpb, tokens
    chats                              the same, of their answers
    rows of context and continuation   accuracy, perplexity, count
    rows of query, choices and gold    accuracy, accuracy_norm, count

Here an unset --block_size is the model's whole context.
"""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from harness.checkpoints.models import chosen_model
from harness.errors import RunError, UserError, run_command
from harness.files import Json
from harness.scoring import (
    Answer,
    Excerpt,
    Question,
    encode_answer,
    encode_chats,
    score_choices,
    score_continuations,
    score_rows,
    score_text,
)
from harness.settings import DataSettings
from harness.settings.checks import check_context
from harness.settings.cli import parse_command, read_given_and_model
from harness.settings.keys import TRAINING
from harness.settings.schema import pick
from harness.tokenizer import Tokenizer
from prepare.bins.preview import make_reader
from prepare.chats import read_chats
from prepare.excerpts import read_excerpt
from prepare.readers.documents import read_records, read_text
from prepare.sources.find import list_files
from sample import LanguageModel, LoadSettings

Item = TypeVar("Item")
Scorer = Callable[..., dict[str, float]]  # a function of harness/scoring.py, with what it scores already filled in


def evaluate(given: Json) -> dict[str, float]:
    """Returns the scores of the model that these settings name, on their source."""
    source = only_source(given)
    cfg = pick(LoadSettings, given)
    saved = chosen_model(cfg)
    block_size = cfg.block_size or saved.settings["block_size"]
    check_context(block_size, saved.settings)
    data_cfg = pick(DataSettings, given | {"block_size": block_size})
    score = read_test(source, data_cfg, saved.tokenizer())

    loaded = LanguageModel(given, saved)  # only now, so that a bad file is refused quickly
    with loaded.inference():
        scores = score(loaded.model, device=loaded.device, batch_size=cfg.batch_size, progress=True)
    if not all(math.isfinite(value) for value in scores.values()):
        raise RunError("the model's logits are not finite.\nTry --dtype=float32, or an earlier checkpoint.")
    return scores


def only_source(given: Json) -> str:
    source = given.get("source", [])
    sources = [source] if isinstance(source, str) else list(source)
    if len(sources) != 1:
        raise UserError("evaluate scores one source at a time.\nPass --source=FILE; a folder or a glob counts as one.")
    return sources[0]


def read_test(source: str, cfg: DataSettings, tokenizer: Tokenizer) -> Scorer:
    """Reads a source, and returns the function that scores a model on it. The first row's fields choose the test."""
    fields = [] if cfg.text_field or cfg.fields else first_fields(source, cfg)
    if "choices" in fields:
        questions = encode_rows(source, cfg, tokenizer, encode_question)
        return partial(score_choices, questions=questions)
    if "continuation" in fields:
        answers = encode_rows(source, cfg, tokenizer, encode_continuation)
        return partial(score_continuations, answers=answers)
    excerpt = excerpt_to_score(source, cfg)
    if isinstance(excerpt, str):
        return partial(score_text, tokenizer=tokenizer, text=excerpt, block_size=cfg.block_size)
    return partial(score_rows, tokenizer=tokenizer, rows=encode_chats(tokenizer, excerpt, cfg.block_size))


def excerpt_to_score(source: str, cfg: DataSettings) -> Excerpt:
    reader = make_reader(list_files(source), cfg)
    chats = read_chats(reader, cfg.max_chars or cfg.eval_text_chars)
    if chats:
        return chats
    if cfg.eval_text_start or cfg.eval_text_chars:  # the excerpt that a run with these settings scores
        return read_excerpt(source, cfg)
    return read_text(reader, cfg.max_chars)


def read_rows(source: str, cfg: DataSettings) -> Iterator[tuple[str, Json]]:
    """Yields each row's file and line, and the row."""
    return read_records(source, encoding=cfg.encoding, cache_dir=cfg.downloads)


def first_fields(source: str, cfg: DataSettings) -> list[str]:
    """Returns the names of the first row's fields. Plain text has none."""
    for _, row in read_rows(source, cfg):
        return list(row)
    return []


def encode_rows(
    source: str, cfg: DataSettings, tokenizer: Tokenizer, encode_row: Callable[[Json, Tokenizer, int], Item]
) -> list[Item]:
    """Returns every row, encoded. An error names the file and line of the bad row."""
    items = []
    for where, row in read_rows(source, cfg):
        try:
            items.append(encode_row(row, tokenizer, cfg.block_size))
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
    return items


def encode_continuation(row: Json, tokenizer: Tokenizer, block_size: int) -> Answer:
    context = text_in(row, "context")
    continuation = text_in(row, "continuation")
    return encode_answer(tokenizer, context, continuation, block_size)


def encode_question(row: Json, tokenizer: Tokenizer, block_size: int) -> Question:
    choices = row.get("choices")
    if not isinstance(choices, list) or not choices or not all(isinstance(choice, str) for choice in choices):
        raise UserError("choices is missing or is not a list of texts.\nFix the row.")
    gold = row.get("gold")
    indices = [str(index) for index in range(len(choices))]  # as text, since a file may give either 0 or "0"
    if str(gold) not in indices:
        raise UserError(f"gold is {json.dumps(gold, default=str)}.\nIt must be from 0 to {len(choices) - 1}.")
    query = text_in(row, "query")
    answers = [encode_answer(tokenizer, query, choice, block_size) for choice in choices]
    return answers, indices.index(str(gold))


def text_in(row: Json, key: str) -> str:
    text = row.get(key)
    if not isinstance(text, str):
        fields = ", ".join(row) or "nothing"
        raise UserError(f"{key} is missing or is not text; the row has {fields}.\nFix the row.")
    return text


def main(argv: Sequence[str] | None = None) -> None:
    shown = "source block_size batch_size max_chars text_field encoding eval_text_start eval_text_chars softcap"
    shown += " quantize device dtype init_from out_dir"
    arguments = parse_command(argv, __doc__, TRAINING, shown.split())
    scores = evaluate(read_given_and_model(arguments, TRAINING))
    print(json.dumps(scores))


if __name__ == "__main__":
    run_command(main)
