"""The text that the cells of one corpus share: the excerpt that they train on, and the part that is held out."""

import json
import math
from pathlib import Path

from harness.errors import UserError, note
from harness.files import Json, write_file
from harness.settings import DataSettings
from harness.settings.defaults import Facts, resolve
from prepare.bins.pieces import read_pieces
from prepare.bins.preview import SCANNED, make_plans, make_reader
from prepare.readers.documents import Reader
from prepare.sources.choose import split_files

STRETCHES = 100  # in an excerpt


def corpus_settings(given: Json, source: str, folder: Path) -> Json:
    """Returns the settings that point a run at a corpus.

    With many documents, max_chars alone would keep only the first few. So the run is given an excerpt instead: evenly
    spaced stretches of them all, which are written to `folder`. A single text keeps its start.
    """
    cfg = resolve(given | {"source": source}, Facts())
    held_out(cfg)  # refuses chats
    train_files, val_files, _left_out = split_files([source], cfg)
    reader = make_reader(train_files, cfg)
    total = 0
    is_one_text = True
    for piece in read_pieces(reader, SCANNED):
        total = piece.place.chars + len(piece.text)
        is_one_text = piece.place.chars == piece.place.offset
    if not cfg.max_chars or cfg.max_chars >= total or is_one_text:
        return {"source": source}

    length = cfg.max_chars // STRETCHES
    note(f"{source}: taking {STRETCHES} stretches of {length:,} characters from all over {total:,}")
    content = take_stretches(reader, length, period=math.ceil(total / STRETCHES))
    path = folder / ".excerpt.jsonl"
    if not path.exists() or path.read_bytes() != content:
        folder.mkdir(parents=True, exist_ok=True)
        write_file(path, content)
    val_source = [file.name for file in val_files]
    return {"source": str(path), "val_source": val_source, "fields": cfg.fields if val_files else []}


def take_stretches(reader: Reader, length: int, period: int) -> bytes:
    """Returns `length` characters out of every `period`, as JSON lines. A stretch is cut where a piece ends."""
    lines = []
    for piece in read_pieces(reader, SCANNED):
        first_start = -(piece.place.chars % period)  # of a stretch that may have begun in an earlier piece
        for start in range(first_start, len(piece.text), period):
            end = start + length
            if end <= 0:
                continue
            document = piece.messages or piece.text[max(0, start) : end]  # a chat stays one, for `held_out` to refuse
            if document:
                lines.append(json.dumps(document) + "\n")
    return "".join(lines).encode()


def held_out(cfg: DataSettings) -> list[str]:
    """Returns the validation split as text, which is the same whatever the tokenizer."""
    [plan] = make_plans(cfg)
    if plan.row:
        cure = "Use plain text, or pick one field with --text_field."
        raise UserError(f"{cfg.source} holds chats, which each tokenizer would cut at another place.\n{cure}")
    return [piece.text for piece in plan.side("val")]
