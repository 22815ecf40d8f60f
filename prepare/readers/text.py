"""Plain text of any length as pieces of bounded size, without Project Gutenberg's wrapping."""

import re
from collections.abc import Iterator
from itertools import chain

PIECE = 2**16  # characters
MARGIN = 1000  # how far past a piece we look, so that no line that ends a book is cut in two
WRAPPING = 40_000  # Gutenberg's licence and the next book's header, together, are shorter than this

START = re.compile(
    r"^\*\*\* ?START OF TH(?:E|IS) PROJECT GUTENBERG(?:[^*]{0,300}\*\*\*|.*)(?:[ \t]*\n)*", re.MULTILINE | re.IGNORECASE
)
END = re.compile(
    r"\n(?:\*\*\* ?END OF TH(?:E|IS) PROJECT GUTENBERG"
    r"|End of (?:the |this )?Project Gutenberg(?:['’]s| e-?book| e-?text))",
    re.IGNORECASE,
)
END_OF_TEXT = "<|endoftext|>"
SEPARATOR = re.compile(rf"\n?{re.escape(END_OF_TEXT)}\n?+(?=.)", re.DOTALL)  # whole only once something follows


class Window:
    """The next characters of a text that arrives in chunks. What it shows does not depend on their sizes."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self.chunks, self.held = chunks, ""
        self.line = 1  # of the next character

    def peek(self, count: int) -> str:
        parts, size = [self.held], len(self.held)
        while size < count and (chunk := next(self.chunks, "")):
            parts.append(chunk)
            size += len(chunk)
        self.held = "".join(parts)
        return self.held[:count]

    def take(self, count: int) -> str:
        taken, self.held = self.held[:count], self.held[count:]
        self.line += taken.count("\n")
        return taken

    def rest(self) -> Iterator[str]:
        yield self.take(len(self.held))
        yield from self.chunks


def pieces(window: Window) -> Iterator[tuple[int, str]]:
    """Each piece with its first line's number. Several books in one file each lose their header and licence."""
    head = window.peek(WRAPPING)
    if "GUTENBERG" in head and (start := START.search(head)):
        end = END.search(head, 0, start.start())
        window.take(0 if end else start.end())
    while text := window.peek(PIECE + MARGIN):
        line = window.line
        end = END.search(text) if "Gutenberg" in text or "GUTENBERG" in text else None
        if end and end.start() < PIECE + MARGIN // 2:
            tail = window.peek(end.start() + WRAPPING)[end.start() :]
            start = START.search(tail)
            if start or len(tail) < WRAPPING:
                window.take(end.start() + (start.end() if start else len(tail)))
                if book := text[: end.start()].rstrip():
                    yield line, book + "\n"
                continue
        yield line, window.take(PIECE if len(text) == PIECE + MARGIN else len(text))


def separated(pieces: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str, bool]]:
    """The same pieces, cut at each END_OF_TEXT, and whether each ends its document. Blank documents are left out."""
    held, begun, tail = "", False, len(END_OF_TEXT) + 3
    for line, text in chain(pieces, [(0, f"{END_OF_TEXT}.")]):
        *ends, held = SEPARATOR.split(held + text)
        for end in ends:
            if begun or end.strip():
                yield line, end, True
            begun = False
        if held[:-tail].strip() or len(held) > PIECE:
            yield line, held[:-tail], False
            held, begun = held[-tail:], True
