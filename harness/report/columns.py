"""Lines up a table for a terminal, in any script."""

import unicodedata

GAP = "  "


def aligned(rows: list[list[str]], names: int, gap: str = GAP) -> list[str]:
    """Returns a table's lines. The first `names` columns are aligned on the left, and the rest on the right."""
    widths = [max(map(width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        texts = []
        for index, text in enumerate(row):
            padding = " " * (widths[index] - width(text))
            texts.append(text + padding if index < names else padding + text)
        lines.append(gap.join(texts))
    return lines


def width(text: str) -> int:
    """Returns the columns that a text takes on a terminal."""
    return sum(char_width(char) for char in text)


def char_width(char: str) -> int:
    if unicodedata.category(char) == "Mn":  # such as a Thai vowel, which sits on its letter
        return 0
    is_wide = unicodedata.east_asian_width(char) in ("W", "F")  # such as a Chinese character
    return 2 if is_wide else 1
