"""Draws a comparison: its variants' curves of training, and their scores over one setting or two."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.report.plots import picture, plot_runs
from tools.comparison.variants import METRICS, Comparison, shown

LONGEST_LEVEL_NAME = 13  # characters; longer names of columns are slanted, so that they do not overlap


@dataclass
class Tile:
    """One cell of a heatmap."""

    row: str
    column: str
    text: str
    excess: float  # how much worse it is than the best of its group, as a fraction; NaN if it is not ranked


def draw_training(comparison: Comparison, to: Path, x: str = "step", y: str | None = None) -> None:
    """Draws each variant's training curve. Unless `y` is given, it shows the metric that the table compares."""
    logs = {}
    for variant in comparison.variants:
        label = f"{variant.label} ({variant.problems})" if variant.problems else variant.label
        logs[label] = [run.rows for run in variant.runs]
    plot_runs(logs, to, x, y or ("val_bpb" if comparison.metric == "val_bpb" else "loss"))


def draw_curve(comparison: Comparison, key: str, to: Path) -> None:
    """Draws the score against one setting: each seed, and their mean and spread."""
    variants = comparison.variants
    values = [variant.runs[0].settings.get(key) for variant in variants]
    numbers = [float(value) for value in values if isinstance(value, int | float) and not isinstance(value, bool)]
    is_numeric = len(numbers) == len(values)
    xs = numbers if is_numeric else [float(i) for i in range(len(values))]

    with picture(to, width=7, height=4.5, style={"font.family": font_families()}) as figure:
        panel = figure.subplots()
        means = [variant.mean for variant in variants]
        spreads = [variant.spread for variant in variants]
        is_joined = is_numeric and not comparison.caveat()
        panel.errorbar(xs, means, spreads, marker="o", capsize=4, linestyle="-" if is_joined else "none")
        panel.set_title(comparison.caveat(), size="small")
        for x, variant in zip(xs, variants, strict=True):
            panel.plot([x] * len(variant.scores), list(variant.scores.values()), ".", color="grey")
        if is_numeric and min(xs) > 0 and max(xs) >= 4 * min(xs):
            panel.set_xscale("log")
            panel.minorticks_off()
        names = [f"{shown(value)}\n{variant.problems}" for value, variant in zip(values, variants, strict=True)]
        panel.set_xticks(xs, [name.strip() for name in names])
        panel.set(xlabel=key, ylabel=METRICS[comparison.metric])
        panel.grid(alpha=0.25)


def draw_two_keys(comparison: Comparison, row_key: str, column_key: str, to: Path) -> None:
    bests = {ranked[0].text: ranked[0].mean for ranked in comparison.contests()}
    tiles = []
    for variant in comparison.variants:
        run = variant.runs[0]
        excess = variant.mean / bests.get(variant.text, math.nan) - 1
        text = variant.figure().replace(" ±", "\n±")
        tiles.append(Tile(shown(run.settings.get(row_key)), shown(run.settings.get(column_key)), text, excess))
    title = f"{METRICS[comparison.metric].capitalize()} (lower is better)"
    if comparison.caveat():
        title += ", coloured within each held-out text"
    draw_heatmap(tiles, to, title, beside=row_key, below=column_key)


def font_families() -> list[str]:
    """Returns matplotlib's own font, and then those installed that have the scripts which it lacks."""
    from matplotlib import font_manager

    others = [name for name in font_manager.get_font_names() if re.search("CJK|Thai|Unicode|YaHei", name)]
    return ["DejaVu Sans", *sorted(others)]


def draw_heatmap(tiles: list[Tile], to: Path, title: str, beside: str = "", below: str = "") -> None:
    from matplotlib import colormaps, colors

    rows = list(dict.fromkeys(tile.row for tile in tiles))
    columns = list(dict.fromkeys(tile.column for tile in tiles))
    excesses = np.full((len(rows), len(columns)), np.nan)
    for tile in tiles:
        excesses[rows.index(tile.row), columns.index(tile.column)] = tile.excess
    worst = np.nanmax(excesses, initial=0.01)
    scale = colors.PowerNorm(0.5, 0, worst)  # a square root, so that one poor cell does not make the rest look alike
    palette = colormaps["viridis_r"].with_extremes(bad="0.9")  # grey where there is no ranked cell

    width = max(7, 2.4 + 0.08 * max(map(len, rows)) + 1.15 * len(columns))  # inches
    height = max(3, 1.5 + 0.7 * len(rows))
    with picture(to, width, height, {"font.family": font_families()}) as figure:
        panel = figure.subplots()
        image = panel.imshow(excesses, palette, scale, aspect="auto")
        for tile in tiles:
            text = panel.text(columns.index(tile.column), rows.index(tile.row), tile.text, ha="center", va="center")
            text.set_color("white" if tile.excess > 0.2 * worst else "black")
            text.set_fontsize(8.5 if math.isnan(tile.excess) else 10)
            text.set_fontweight("bold" if tile.excess == 0 else "normal")

        if any(len(name) > LONGEST_LEVEL_NAME for name in columns):
            panel.set_xticks(range(len(columns)), columns, rotation=20, ha="right")
        else:
            panel.set_xticks(range(len(columns)), columns)
        panel.set_yticks(range(len(rows)), rows)
        panel.set(title=title, xlabel=below, ylabel=beside)
        figure.colorbar(image, ax=panel, format=lambda excess, _: f"+{excess:.1%}", label="over the best")
