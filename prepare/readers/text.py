"""Cuts plain text of any length into pieces of bounded size, without Project Gutenberg's header and licence."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

PIECE = 2**16  # characters
MARGIN = 1000  # how far past a piece we look, so that no line that ends a book is cut in two
BOILERPLATE = 40_000  # Gutenberg's licence and the next book's header, together, are shorter than this

BOOK_START = re.compile(
    r"^\*\*\* ?START OF TH(?:E|IS) PROJECT GUTENBERG(?:[^*]{0,300}\*\*\*|.*)(?:[ \t]*\n)*", re.MULTILINE | re.IGNORECASE
)
BOOK_END = re.compile(
    r"\n(?:\*\*\* ?END OF TH(?:E|IS) PROJECT GUTENBERG"
    r"|End of (?:the |this )?Project Gutenberg(?:['’]s| e-?book| e-?text))",
    re.IGNORECASE,
)
END_OF_TEXT = "<|endoftext|>"
SEPARATOR = re.compile(rf"\n?{re.escape(END_OF_TEXT)}\n?+(?=.)", re.DOTALL)  # not at the end: a newline may follow


class Window:
    """The next characters of a text that arrives in chunks. What it shows does not depend on their sizes."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self.chunks = chunks
        self.buffer = ""
        self.line = 1  # of the next character

    def peek(self, count: int) -> str:
        """Returns the next `count` characters, or all that are left, without consuming them."""
        parts = [self.buffer]
        size = len(self.buffer)
        while size < count:
            chunk = next(self.chunks, "")
            if not chunk:
                break
            parts.append(chunk)
            size += len(chunk)
        self.buffer = "".join(parts)
        return self.buffer[:count]

    def take(self, count: int) -> str:
        """Consumes and returns up to `count` of the characters that `peek` has shown."""
        taken = self.buffer[:count]
        self.buffer = self.buffer[count:]
        self.line += taken.count("\n")
        return taken

    def rest(self) -> Iterator[str]:
        """Yields all that is left, in chunks."""
        yield self.take(len(self.buffer))
        yield from self.chunks


@dataclass(slots=True)
class TextPiece:
    line: int  # where it starts in its file
    text: str
    ends_document: bool = False  # END_OF_TEXT came after it


def header_length(head: str) -> int:
    """Returns the length of the Gutenberg header that a file starts with, or 0."""
    if "GUTENBERG" not in head:
        return 0
    start = BOOK_START.search(head)
    if not start or BOOK_END.search(head, 0, start.start()):  # after an end, this is the header of a second book
        return 0
    return start.end()


def find_book_end(text: str) -> int | None:
    """Returns where a book ends within the piece that `text` starts with, or None."""
    if "Gutenberg" not in text and "GUTENBERG" not in text:  # far faster than the pattern
        return None
    end = BOOK_END.search(text)
    if end and end.start() < PIECE + MARGIN // 2:
        return end.start()
    return None


def licence_length(tail: str) -> int | None:
    """Returns how much of what follows a book's end is boilerplate, or None if it is too long to be that."""
    next_book = BOOK_START.search(tail)
    if next_book:
        return next_book.end()
    if len(tail) < BOILERPLATE:  # the file ends here
        return len(tail)
    return None


def pieces(window: Window) -> Iterator[TextPiece]:
    """Yields a text in pieces. Several books in one file each lose their header and licence."""
    head = window.peek(BOILERPLATE)
    window.take(header_length(head))
    while True:
        line = window.line
        text = window.peek(PIECE + MARGIN)
        if not text:
            return

        end = find_book_end(text)
        if end is not None:
            tail = window.peek(end + BOILERPLATE)[end:]
            licence = licence_length(tail)
            if licence is not None:
                window.take(end + licence)
                last_pages = text[:end].rstrip()
                if last_pages:
                    yield TextPiece(line, last_pages + "\n")
                continue

        is_last = len(text) < PIECE + MARGIN
        length = len(text) if is_last else PIECE
        yield TextPiece(line, window.take(length))


def split_documents(pieces: Iterator[TextPiece]) -> Iterator[TextPiece]:
    """Yields the same text, cut again at each END_OF_TEXT. A newline on either side goes too, as do blank texts."""
    overlap = len(END_OF_TEXT) + 3  # characters that are held back, since a separator may span two pieces
    closing = TextPiece(0, f"{END_OF_TEXT}.")  # ends the last document; the dot is never yielded
    pending = ""
    in_document = False  # whether some of the current document has been yielded
    for piece in chain(pieces, [closing]):
        *endings, pending = SEPARATOR.split(pending + piece.text)
        for ending in endings:
            if in_document or ending.strip():
                yield TextPiece(piece.line, ending, ends_document=True)
            in_document = False

        ready = pending[:-overlap]
        if ready.strip() or len(pending) > PIECE:
            yield TextPiece(piece.line, ready)
            pending = pending[-overlap:]
            in_document = True
