"""The text that the cells of one corpus share: the excerpt that they train on, and the part that is held out."""

import json
import math
from pathlib import Path

from harness.errors import UserError, note, warn
from harness.files import Json, write_file
from harness.settings import DataSettings
from prepare.bins.pieces import read_pieces
from prepare.bins.preview import SCANNED, make_plans, make_reader
from prepare.readers.documents import Reader
from prepare.sources.choose import split_files
from tools.sweep.record import RECORD

STRETCHES = 100  # in an excerpt


def excerpt_path(cfg: DataSettings) -> Path:
    """Returns the file that lies beside a corpus's cells. It is empty if they read the corpus itself."""
    return cfg.folder.with_name(".excerpt.jsonl")


def write_excerpt(cfg: DataSettings) -> None:
    """Writes even stretches of all the corpus's documents, where max_chars alone would keep only the first ones."""
    path = excerpt_path(cfg)
    if not path.exists() and any(path.parent.glob(f"*/{RECORD}")):  # a row's cells must all be scored on one text
        warn(f"the cells in {path.parent} go on as they began: max_chars keeps only the start of their corpus")
        return
    train_files, _val_files, _left_out = split_files([str(cfg.source)], cfg)
    reader = make_reader(train_files, cfg)
    total = 0
    is_one_text = True
    for piece in read_pieces(reader, SCANNED):
        total = piece.place.chars + len(piece.text)
        is_one_text = piece.place.chars == piece.place.offset

    content = b""
    if cfg.max_chars and cfg.max_chars < total and not is_one_text:
        length = cfg.max_chars // STRETCHES
        note(f"{cfg.source}: taking {STRETCHES} stretches of {length:,} characters from all over {total:,}")
        content = take_stretches(reader, length, period=math.ceil(total / STRETCHES))

    if not path.exists() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, content)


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


def excerpt_settings(cfg: DataSettings) -> Json:
    """Returns the settings that point a run at the excerpt, if there is one. The corpus's validation files stay."""
    path = excerpt_path(cfg)
    if not path.exists() or not path.stat().st_size:
        return {}
    _train_files, val_files, _left_out = split_files([str(cfg.source)], cfg)
    return {
        "source": str(path),
        "val_source": [file.name for file in val_files],
        "fields": cfg.fields if val_files else [],
    }


def held_out(cfg: DataSettings) -> list[str]:
    """Returns the validation split as text, which is the same whatever the tokenizer."""
    [plan] = make_plans(cfg)
    if plan.row:
        cure = "Use plain text, or pick one field with --text_field."
        raise UserError(f"{cfg.source} holds chats, which each tokenizer would cut at another place.\n{cure}")
    return [piece.text for piece in plan.side("val")]
