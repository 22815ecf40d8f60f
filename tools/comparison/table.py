"""Prints a comparison as a table that lines up in any script."""

import unicodedata
from statistics import mean

from tools.comparison.variants import METRICS, Comparison, shown, verdict

GAP = "  "


def comparison_table(comparison: Comparison) -> str:
    """Returns a row for each variant, and then the verdict."""
    keys = list(comparison.variants[0].differences)
    rows = [[*(keys or ["run"]), "seeds", METRICS[comparison.metric], "steps", "training time"]]
    for variant in comparison.variants:
        names = [on_one_line(shown(value)) for value in variant.differences.values()] or [variant.label]
        seeds = len({run.settings.get("seed") for run in variant.runs})
        seconds = mean(run.rows[-1].get("train_s", 0) for run in variant.runs)
        steps = mean(run.rows[-1]["step"] for run in variant.runs)
        rows.append([*names, str(seeds), variant.figure(), f"{steps:,.0f}", f"{seconds:,.1f} s"])

    verdicts = [verdict(ranked, comparison.is_fair) for ranked in comparison.contests() if len(ranked) > 1]
    return "\n".join([*aligned(rows, names=max(1, len(keys))), "", *verdicts, comparison.caveat()]).rstrip()


def aligned(rows: list[list[str]], names: int) -> list[str]:
    """Returns a table's lines. So many columns of `names` are aligned on the left, and the figures on the right."""
    widths = [max(map(width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        texts = []
        for index, text in enumerate(row):
            padding = " " * (widths[index] - width(text))
            texts.append(text + padding if index < names else padding + text)
        lines.append(GAP.join(texts))
    return lines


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
