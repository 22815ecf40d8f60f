"""Score a model, and print the result as one JSON object.

    python -m tools.evaluate MODEL --source=FILE

MODEL is a run, checkpoint, model folder or hub id; without it, the newest run under out/. The file decides the test:

    a text                             loss, perplexity, bpb, tokens
    rows of context and continuation   accuracy, perplexity, count
    rows of query, choices and gold    accuracy, accuracy_norm, count

Here an unset --block_size is the model's whole context.
"""

import harness  # noqa: F401

# isort: split
import json
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from harness.checkpoints.models import chosen_model
from harness.devices import autocast, pick_device, pick_dtype
from harness.errors import RunError, UserError, run_command, warn
from harness.scoring import Answer, encode_answer, score_choices, score_continuations, score_text
from harness.settings import Config
from harness.settings.cli import parse_args
from harness.tokenizer import Tokenizer
from prepare.excerpts import read_excerpt
from prepare.readers.documents import read_records, read_text
from sample import load_model

Encode = Callable[[str, str], Answer]


def text_in(row: dict[str, Any], key: str) -> str:
    if not isinstance(text := row.get(key), str):
        raise UserError(f"{key} is missing or is not text; the row has {', '.join(row) or 'nothing'}.\nFix the row.")
    return text


def read_continuation(row: dict[str, Any], encode: Encode) -> Answer:
    return encode(text_in(row, "context"), text_in(row, "continuation"))


def read_question(row: dict[str, Any], encode: Encode) -> tuple[list[Answer], int]:
    choices, gold = row.get("choices"), row.get("gold")
    if not isinstance(choices, list) or not choices or not all(isinstance(choice, str) for choice in choices):
        raise UserError("choices is missing or is not a list of texts.\nFix the row.")
    if str(gold) not in map(str, range(len(choices))):
        raise UserError(f"gold is {json.dumps(gold, default=str)}.\nIt must be from 0 to {len(choices) - 1}.")
    return [encode(text_in(row, "query"), choice) for choice in choices], int(str(gold))


def read_passage(cfg: Config, source: str, cache: Path) -> str:
    if cfg.eval_text_start or cfg.eval_text_chars:  # exactly what a run with these settings scores
        return read_excerpt(source, cfg)
    return read_text(source, encoding=cfg.encoding, cache_dir=cache, text_field=cfg.text_field, limit=cfg.max_chars)


def read_test(cfg: Config, source: str, tokenizer: Tokenizer, block_size: int) -> Callable[..., dict[str, Any]]:
    """What scores a model on this source. The first row's fields say which test it is."""
    cache = Path(cfg.data_dir).expanduser() / "downloads"
    rows = partial(read_records, source, encoding=cfg.encoding, cache_dir=cache)
    first = {} if cfg.text_field else next((row for _, row in rows()), {})
    if not first.keys() & {"continuation", "choices"}:
        return partial(score_text, tokenizer=tokenizer, text=read_passage(cfg, source, cache), block_size=block_size)
    encode, items = partial(encode_answer, tokenizer, block_size=block_size), list[Any]()
    for where, row in rows():
        try:
            items.append(read_question(row, encode) if "choices" in first else read_continuation(row, encode))
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
    return (
        partial(score_choices, questions=items) if "choices" in first else partial(score_continuations, answers=items)
    )


def window_for(cfg: Config, settings: dict[str, Any]) -> int:
    longest = settings["block_size"]
    if cfg.block_size and cfg.block_size > longest:
        if settings["positions"] == "learned":
            raise UserError(f"the model has only {longest} positions.\nLower --block_size to that, or leave it out.")
        warn(f"--block_size={cfg.block_size} is beyond the model's context of {longest}")
    return cfg.block_size or longest


def evaluate(cfg: Config) -> dict[str, Any]:
    sources = [cfg.source] if isinstance(cfg.source, str) else list(cfg.source or [])
    if len(sources) != 1:
        raise UserError("evaluate scores one source at a time.\nPass --source=FILE; a folder or a glob counts as one.")
    device = pick_device(cfg.device)
    dtype, saved = pick_dtype(cfg.dtype, device), chosen_model(cfg)
    score = read_test(cfg, sources[0], saved.tokenizer(), window_for(cfg, saved.settings))
    if cfg.softcap is not None:
        saved.settings["softcap"] = cfg.softcap
    model = load_model(saved, device, dtype)
    with autocast(device, dtype):
        scores = score(model, device=device, batch_size=cfg.batch_size, progress=True)
    if not all(map(math.isfinite, scores.values())):
        raise RunError("the model's logits are not finite.\nTry --dtype=float32, or an earlier checkpoint.")
    return scores


def main(argv: Sequence[str] | None = None) -> None:
    common = "source block_size batch_size max_chars text_field encoding eval_text_start eval_text_chars softcap"
    sections = [*common.split(), "device", "dtype", "init_from", "out_dir"]
    print(json.dumps(evaluate(parse_args(argv, __doc__, sections, takes_model=True))))


if __name__ == "__main__":
    run_command(main)
