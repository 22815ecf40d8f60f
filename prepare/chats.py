"""Reads the chats of a source as training does, for scoring."""

from harness.errors import note
from prepare.bins.pieces import read_pieces
from prepare.readers.documents import Reader
from prepare.readers.turns import Message


def read_chats(reader: Reader, max_chars: int | None) -> list[list[Message]]:
    """Returns the chats that start within max_chars, each whole. A source of plain text has none."""
    chats = []
    texts = 0
    for piece in read_pieces(reader):
        if max_chars and piece.place.chars >= max_chars:
            break
        if piece.messages:
            chats.append(piece.messages)
        else:
            texts += piece.first
    if chats and texts:
        note(f"scoring the answers of {len(chats):,} chats, and not the {texts:,} plain texts beside them")
    return chats
