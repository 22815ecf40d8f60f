"""Documents as pieces of bounded size, so that nothing after this holds a whole book."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from harness.settings.cli import digest
from harness.tokenizer import PIECE, cut_text
from prepare.readers.documents import Reader


class Place(NamedTuple):
    """Where a piece starts. Reading again from here gives the same pieces."""

    cursor: Any = (0, 0)  # of the reader's item
    skip: int = 0  # characters of that item which come before
    key: str = ""  # of the document, if the piece is not its first
    offset: int = 0  # characters of the document which come before
    chars: int = 0  # characters of the corpus which come before


@dataclass(slots=True)
class Piece:
    text: str  # of a chat, all its messages' words
    messages: list[dict[str, Any]] | None
    key: str  # a hash of the document's start, which its duplicates share
    first: bool  # starts its document
    last: bool  # ends it
    place: Place
    where: str
    progress: int  # stored bytes read so far

    @property
    def size(self) -> int:
        """Its characters, and some more for being a piece: a million tiny documents take memory too."""
        return len(self.text) + 32

    def part(self, start: int, end: int) -> "Piece":
        """Some of the text. A cut ends one document and starts another."""
        first, last = self.first or start > 0, self.last or end < len(self.text)
        return replace(self, text=self.text[start:end], first=first, last=last)


def read_pieces(reader: Reader, max_chars: int | None = None, start: Place = Place()) -> Iterator[Piece]:  # noqa: B008
    """The corpus in order. Cuts depend on the text alone, not on how it was stored or where reading began."""
    _, skip, key, offset, chars = start
    pending, items = "", []  # text that awaits its cut; for each item in it, its cursor and where it starts there
    for item in reader.documents(tuple(start.cursor)):
        if item.messages:
            words = "".join(message.get("thinking", "") + message["content"] for message in item.messages)
            words += "".join(str(message.get(key, "")) for message in item.messages for key in ("tool_calls", "tools"))
            if max_chars and chars + len(words) > max_chars:
                return
            place, chars = Place(item.cursor, chars=chars), chars + len(words)
            chat_key = digest(json.dumps(item.messages, sort_keys=True, default=str), 16)
            yield Piece(words, item.messages, chat_key, True, True, place, item.where, item.progress)
            continue
        items.append((item.cursor, len(pending) - skip))
        texts, skip = [pending + item.text[skip:]], 0
        if len(texts[0]) > PIECE:
            texts = list(cut_text(texts[0]))
        pending = texts.pop() if item.more else ""
        for i, text in enumerate(texts, start=1):
            while len(items) > 1 and items[1][1] <= 0:
                del items[0]
            place = Place(items[0][0], -items[0][1], key, offset, chars)
            key, last = key or digest(text, 16), i == len(texts) and not item.more
            piece = Piece(text, None, key, offset == 0, last, place, item.where, item.progress)
            if max_chars and chars + len(text) >= max_chars:
                yield replace(piece, text=text[: max_chars - chars], last=True)
                return
            yield piece
            offset, chars = offset + len(text), chars + len(text)
            items = [] if last else [(cursor, at - len(text)) for cursor, at in items]
        if not item.more:
            key, offset = "", 0


def batches(pieces: Iterable[Piece], chars: int) -> Iterator[list[Piece]]:
    """Runs of pieces with about this many characters."""
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += piece.size
        if size >= chars:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
