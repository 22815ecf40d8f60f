"""Prints the sweep's results as a table that lines up in any script."""

import unicodedata

from tools.sweep.ranking import Result, footnotes

HEADINGS = ["corpus", "scheme", "vocab", "tokens/char", "val loss", "bits/char", "bpb", "best step", "rank"]
NAME_COLUMNS = 2  # these are aligned on the left, and the figures after them on the right
GAP = "  "
NARROWEST_SAMPLE = 20


def row_of(result: Result) -> list[str]:
    return [
        result.corpus,
        result.scheme,
        f"{result.vocab_size:,}",
        f"{result.tokens_per_char:.3f}",
        f"{result.val_loss:.3f}",
        f"{result.bits_per_char:.3f}",
        f"{result.bpb:.3f}",
        f"{result.best_step}/{result.steps}",
        result.mark or str(result.rank),
    ]


def format_table(results: list[Result], columns: int | None = None) -> str:
    """Returns the table. Samples go last, where they push no column out of line, and are cut to fit in `columns`."""
    rows = [HEADINGS]
    samples = ["sample"]
    for result in results:
        rows.append(row_of(result))
        samples.append(on_one_line(result.sample))

    widths = [max(map(width, column)) for column in zip(*rows, strict=True)]
    if columns:
        used = sum(widths) + len(GAP) * len(widths)
        room = max(NARROWEST_SAMPLE, columns - used)
        samples = [cut(sample, room) for sample in samples]

    lines = []
    for row, sample in zip(rows, samples, strict=True):
        lines.append(GAP.join([*aligned(row, widths), sample]))
    return "\n".join([*lines, "", *footnotes(results)]).rstrip()


def aligned(row: list[str], widths: list[int]) -> list[str]:
    """Returns a row's texts, each padded to its column's width."""
    texts = []
    for index, text in enumerate(row):
        padding = " " * (widths[index] - width(text))
        texts.append(text + padding if index < NAME_COLUMNS else padding + text)
    return texts


def width(text: str) -> int:
    """Returns the columns that a text takes on a terminal."""
    return sum(char_width(char) for char in text)


def char_width(char: str) -> int:
    if unicodedata.category(char) == "Mn":  # such as a Thai vowel, which sits on its letter
        return 0
    is_wide = unicodedata.east_asian_width(char) in ("W", "F")  # such as a Chinese character
    return 2 if is_wide else 1


def on_one_line(text: str) -> str:
    """Returns the text with its line ends and control codes written as Python's escapes."""
    chars = []
    for char in text:
        is_space = unicodedata.category(char) == "Zs"
        if char.isprintable() or is_space:
            chars.append(char)
        else:
            chars.append(char.encode("unicode_escape").decode())
    return "".join(chars)


def cut(text: str, room: int) -> str:
    """Returns the text, or as much of it as fits in `room` columns with an ellipsis."""
    if width(text) <= room:
        return text
    end = 0
    while width(text[: end + 1]) < room:
        end += 1
    return text[:end] + "…"
