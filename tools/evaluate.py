"""Score a model, and print the result as one JSON object.

    python -m tools.evaluate MODEL --source=FILE

MODEL is a run, checkpoint, model folder or hub id; without it, the newest run under out/. The file decides the test:

    a text                             loss, perplexity, bpb, tokens
    rows of context and continuation   accuracy, perplexity, count
    rows of query, choices and gold    accuracy, accuracy_norm, count

Here an unset --block_size is the model's whole context.
"""

import json
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from harness.checkpoints.models import chosen_model
from harness.devices import autocast
from harness.errors import RunError, UserError, run_command
from harness.scoring import Answer, encode_answer, score_choices, score_continuations, score_text
from harness.settings import Config
from harness.settings.cli import parse_args
from harness.settings.defaults import window_for
from harness.tokenizer import Tokenizer
from prepare.excerpts import read_excerpt
from prepare.readers.documents import read_records, read_text
from sample import LanguageModel

PAIR = ("context", "continuation")


def text_in(row: dict[str, Any], key: str) -> str:
    if not isinstance(text := row.get(key), str):
        raise UserError(f"{key} is missing or is not text; the row has {', '.join(row) or 'nothing'}.\nFix the row.")
    return text


def read_question(row: dict[str, Any], encode: Callable[[str, str], Answer]) -> tuple[list[Answer], int]:
    choices, gold = row.get("choices"), row.get("gold")
    if not isinstance(choices, list) or not choices or not all(isinstance(choice, str) for choice in choices):
        raise UserError("choices is missing or is not a list of texts.\nFix the row.")
    if str(gold) not in map(str, range(len(choices))):
        raise UserError(f"gold is {json.dumps(gold, default=str)}.\nIt must be from 0 to {len(choices) - 1}.")
    return [encode(text_in(row, "query"), choice) for choice in choices], int(str(gold))


def read_test(cfg: Config, source: str, tokenizer: Tokenizer, block_size: int) -> Callable[..., dict[str, Any]]:
    """What scores a model on this source. The first row's fields say which test it is."""
    rows = partial(read_records, source, encoding=cfg.encoding, cache_dir=cfg.downloads)
    first = {} if cfg.text_field else next((row for _, row in rows()), {})
    if not first.keys() & {"continuation", "choices"}:
        whole = partial(read_text, encoding=cfg.encoding, cache_dir=cfg.downloads, text_field=cfg.text_field)
        as_in_a_run = cfg.eval_text_start or cfg.eval_text_chars
        text = read_excerpt(source, cfg) if as_in_a_run else whole(source, limit=cfg.max_chars)
        return partial(score_text, tokenizer=tokenizer, text=text, block_size=block_size)
    encode, items, asks = partial(encode_answer, tokenizer, block_size=block_size), list[Any](), "choices" in first
    for where, row in rows():
        try:
            items.append(read_question(row, encode) if asks else encode(*(text_in(row, key) for key in PAIR)))
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
    return partial(score_choices, questions=items) if asks else partial(score_continuations, answers=items)


def evaluate(cfg: Config) -> dict[str, Any]:
    sources = [cfg.source] if isinstance(cfg.source, str) else list(cfg.source or [])
    if len(sources) != 1:
        raise UserError("evaluate scores one source at a time.\nPass --source=FILE; a folder or a glob counts as one.")
    saved = chosen_model(cfg)
    score = read_test(cfg, sources[0], saved.tokenizer(), window_for(cfg.block_size, saved.settings))
    saved.settings |= {} if cfg.softcap is None else {"softcap": cfg.softcap}
    loaded = LanguageModel(cfg, saved)  # only now, so that a bad file is refused quickly
    with autocast(loaded.device, loaded.dtype):
        scores = score(loaded.model, device=loaded.device, batch_size=cfg.batch_size, progress=True)
    if not all(map(math.isfinite, scores.values())):
        raise RunError("the model's logits are not finite.\nTry --dtype=float32, or an earlier checkpoint.")
    return scores


def main(argv: Sequence[str] | None = None) -> None:
    common = "source block_size batch_size max_chars text_field encoding eval_text_start eval_text_chars softcap"
    sections = [*common.split(), "quantize", "device", "dtype", "init_from", "out_dir"]
    print(json.dumps(evaluate(parse_args(argv, __doc__, sections, takes_model=True))))


if __name__ == "__main__":
    run_command(main)
