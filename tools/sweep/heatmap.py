"""Draws the sweep's results as a heatmap of bits per character.

Languages differ far more than tokenizers do, so a cell's colour is its excess over the best of its row.
"""

import re
from pathlib import Path

import numpy as np

from harness.report.plots import picture
from tools.sweep.ranking import Result, footnotes

LONGEST_LEVEL_NAME = 13  # characters; longer names of schemes are slanted, so that they do not overlap


def excess_of(result: Result, results: list[Result]) -> float:
    """Returns the fraction by which a cell has more bits than the best of its corpus, or NaN if it is not ranked."""
    if result.rank is None:
        return np.nan
    if result.rank == 1:
        return 0.0
    best = min(other.bits_per_char for other in results if other.corpus == result.corpus and other.rank)
    return result.bits_per_char / best - 1


def label_of(result: Result, excess: float) -> str:
    bits = f"{result.bits_per_char:.2f}"
    if result.mark == "lossy":
        return f"({bits})\nlossy, {result.lost_chars / result.val_chars:.1%} lost"
    if result.mark:
        return f"({bits})\n{result.mark}"
    if result.rank == 1:
        return f"{bits}\nbest"
    return f"{bits}\n+{excess:.1%}"


def font_families() -> list[str]:
    """Returns matplotlib's own font, and then those installed that have the scripts which it lacks."""
    from matplotlib import font_manager

    others = [name for name in font_manager.get_font_names() if re.search("CJK|Thai|Unicode|YaHei", name)]
    return ["DejaVu Sans", *sorted(others)]


def draw_heatmap(results: list[Result], to: Path) -> None:
    from matplotlib import colormaps, colors

    corpora = list(dict.fromkeys(result.corpus for result in results))
    schemes = list(dict.fromkeys(result.scheme for result in results))
    excesses = np.full((len(corpora), len(schemes)), np.nan)
    for result in results:
        excesses[corpora.index(result.corpus), schemes.index(result.scheme)] = excess_of(result, results)
    worst = np.nanmax(excesses, initial=0.01)
    scale = colors.PowerNorm(0.5, 0, worst)  # a square root, so that one poor cell does not make the rest look alike
    palette = colormaps["viridis_r"].with_extremes(bad="0.9")  # grey where there is no ranked cell

    longest_corpus = max(len(name) for name in corpora)
    width = max(7, 2.4 + 0.08 * longest_corpus + 1.15 * len(schemes))  # inches
    height = max(3, 1.5 + 0.7 * len(corpora))
    with picture(to, width, height, {"font.family": font_families()}) as figure:
        panel = figure.subplots()
        image = panel.imshow(excesses, palette, scale, aspect="auto")
        for result in results:
            x = schemes.index(result.scheme)
            y = corpora.index(result.corpus)
            is_dark = excesses[y, x] > 0.2 * worst
            text = panel.text(x, y, label_of(result, excesses[y, x]), ha="center", va="center")
            text.set_color("white" if is_dark else "black")
            text.set_fontsize(10 if result.rank else 8.5)
            text.set_fontweight("bold" if result.rank == 1 else "normal")

        if any(len(name) > LONGEST_LEVEL_NAME for name in schemes):
            panel.set_xticks(range(len(schemes)), schemes, rotation=20, ha="right")
        else:
            panel.set_xticks(range(len(schemes)), schemes)
        panel.set_yticks(range(len(corpora)), corpora)
        panel.set_title("Bits per held-out character (lower is better)")
        panel.set_xlabel("\n".join(footnotes(results)), size="small", color="dimgrey", labelpad=8)
        figure.colorbar(image, ax=panel, format=lambda excess, _: f"+{excess:.1%}", label="over the row's best")
