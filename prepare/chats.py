"""Reads the chats of a source as training does, for scoring."""

from harness.errors import note
from harness.settings import DataSettings
from prepare.bins.pieces import read_pieces
from prepare.bins.preview import make_reader
from prepare.readers.turns import Message
from prepare.sources.find import list_files


def read_chats(source: str, cfg: DataSettings) -> list[list[Message]]:
    """Returns the chats within max_chars. A source of plain text has none."""
    chats = []
    texts = 0
    for piece in read_pieces(make_reader(list_files(source), cfg), cfg.max_chars):
        if piece.messages:
            chats.append(piece.messages)
        else:
            texts += piece.first
    if chats and texts:
        note(f"scoring the answers of {len(chats):,} chats, and not the {texts:,} plain texts beside them")
    return chats
