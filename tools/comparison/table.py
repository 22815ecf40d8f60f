"""Prints a comparison as a table that lines up in any script."""

import unicodedata
from statistics import mean

from harness.report.columns import aligned, width
from tools.comparison.variants import METRICS, Comparison, shown, verdict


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
