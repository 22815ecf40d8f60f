"""Cuts documents into pieces of bounded size, so that nothing after this holds a whole book."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from harness.tokenizer import PIECE, cut_text
from prepare.readers.documents import Document, Reader
from prepare.readers.turns import Message


class Place(NamedTuple):
    """Where a piece starts. Reading again from here gives the same pieces. A stream stores it as a JSON list."""

    cursor: tuple[int, int] = (0, 0)  # the reader's file, and its item in that file
    skip: int = 0  # characters of that item which come before
    key: str = ""  # of the document, if the piece is not its first
    offset: int = 0  # characters of the document which come before
    chars: int = 0  # characters of the corpus which come before


BEGINNING = Place()


@dataclass(slots=True)
class Piece:
    """A whole chat, or a stretch of one text."""

    text: str  # of a chat, all its messages' words
    messages: list[Message] | None
    key: str  # a hash of the document's start, so its duplicates have the same
    first: bool  # starts its document
    last: bool  # ends it
    place: Place
    where: str  # file and line, for messages
    progress: int  # stored bytes read so far

    @property
    def size(self) -> int:
        """Its characters, and some more for being a piece: a million tiny documents take memory too."""
        return len(self.text) + 32

    def part(self, start: int, end: int) -> "Piece":
        """Returns some of the text. A cut ends one document and starts another."""
        first = self.first or start > 0
        last = self.last or end < len(self.text)
        return replace(self, text=self.text[start:end], first=first, last=last)


@dataclass(slots=True)
class Origin:
    """One of the reader's items, some of whose text has yet to go into a piece."""

    cursor: tuple[int, int]
    start: int  # where it starts in the text that is left; negative once its start has gone into a piece


class Cutter:
    """Turns the reader's items into pieces. A long text comes in several items, whose ends are not where we cut."""

    def __init__(self, start: Place) -> None:
        self.skip = start.skip
        self.key = start.key
        self.offset = start.offset
        self.chars = start.chars
        self.pending = ""  # text that awaits its cut
        self.origins: list[Origin] = []  # the items that it came from

    def chat_piece(self, item: Document, messages: list[Message]) -> Piece:
        words = words_of(messages)
        key = key_of(json.dumps(messages, sort_keys=True, default=str))
        place = Place(item.cursor, chars=self.chars)
        self.chars += len(words)
        return Piece(words, messages, key, True, True, place, item.where, item.progress)

    def text_pieces(self, item: Document) -> Iterator[Piece]:
        """Yields the pieces that this item completes."""
        self.origins.append(Origin(item.cursor, len(self.pending) - self.skip))
        text = self.pending + item.text[self.skip :]
        self.skip = 0
        self.drop_used_origins()
        texts = list(cut_text(text)) if len(text) > PIECE else [text]
        self.pending = texts.pop() if item.more else ""
        for number, text in enumerate(texts, start=1):
            last = number == len(texts) and not item.more
            place = self.place()
            self.key = self.key or key_of(text)
            yield Piece(text, None, self.key, self.offset == 0, last, place, item.where, item.progress)
            self.advance(len(text))
        if not item.more:
            self.key = ""
            self.offset = 0
            self.origins.clear()

    def place(self) -> Place:
        """Returns where the next piece starts."""
        origin = self.origins[0]
        return Place(origin.cursor, -origin.start, self.key, self.offset, self.chars)

    def advance(self, chars: int) -> None:
        """Moves past a piece of this length."""
        self.offset += chars
        self.chars += chars
        for origin in self.origins:
            origin.start -= chars
        self.drop_used_origins()

    def drop_used_origins(self) -> None:
        """Forgets the items that lie wholly before the next piece."""
        while len(self.origins) > 1 and self.origins[1].start <= 0:
            del self.origins[0]


def key_of(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def words_of(messages: list[Message]) -> str:
    """Returns all the text of a chat, without any template."""
    words = [message.get("thinking", "") + message["content"] for message in messages]
    for message in messages:
        words.append(str(message.get("tool_calls", "")))
        words.append(str(message.get("tools", "")))
    return "".join(words)


def read_pieces(reader: Reader, max_chars: int | None = None, start: Place = BEGINNING) -> Iterator[Piece]:
    """Yields the corpus in order. Cuts depend on the text alone, not on how it was stored or where reading began."""
    cutter = Cutter(start)
    for item in reader.documents(start.cursor):
        if item.messages:
            chat = cutter.chat_piece(item, item.messages)
            if max_chars and cutter.chars > max_chars:
                return
            yield chat
            continue
        for piece in cutter.text_pieces(item):
            if max_chars and piece.place.chars + len(piece.text) >= max_chars:
                room = max_chars - piece.place.chars
                yield replace(piece, text=piece.text[:room], last=True)
                return
            yield piece


def batches(pieces: Iterable[Piece], chars: int) -> Iterator[list[Piece]]:
    """Yields runs of pieces with about this many characters."""
    batch = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += piece.size
        if size >= chars:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
