"""The sweep's results as a ranking, a table and a heatmap."""

import re
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np

from harness.report.plots import picture

Result = dict[str, Any]  # an entry of results.json
FIGURES = {
    "vocab": "{vocab_size:,}",
    "tokens/char": "{tokens_per_char:.3f}",
    "val loss": "{val_loss:.3f}",
    "bits/char": "{bits_per_char:.3f}",
    "bpb": "{bpb:.3f}",
    "best step": "{best_step}/{steps}",
}
UNRANKED = {
    "stale": "stale: trained with other settings or code, or on another text, so not ranked",
    "lossy": "lossy: pays nothing for the held-out text that it loses, so not ranked",
}


def mark(result: Result) -> str:
    """Why a result is not ranked, if it is not."""
    return next((reason for reason in UNRANKED if result[reason]), "")


def ranked(results: list[Result]) -> list[Result]:
    """Grouped by corpus, each with its `rank` there: 1 for the fewest bits, None for a marked one."""
    grouped = []
    for corpus in dict.fromkeys(result["corpus"] for result in results):
        row = [result for result in results if result["corpus"] == corpus]
        scores = sorted(result["bits_per_char"] for result in row if not mark(result))
        grouped += [r | {"rank": None if mark(r) else 1 + scores.index(r["bits_per_char"])} for r in row]
    return grouped


def footnotes(results: list[Result]) -> list[str]:
    notes = [text for reason, text in UNRANKED.items() if reason in map(mark, results)]
    return notes + ["--quick: a trial, too short to rank tokenizers for long runs"] * any(r["quick"] for r in results)


def width(text: str) -> int:
    """Columns on a terminal: two for a Chinese character, none for a Thai vowel that sits on its letter."""
    return sum(0 if unicodedata.category(c) == "Mn" else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def one_line(text: str, room: int | None) -> str:
    """With line ends and control codes spelled out, and cut to this many columns."""
    text = "".join(c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in text)
    if room is None or width(text) <= room:
        return text
    return next(text[:end] for end in range(len(text)) if width(text[: end + 1]) >= room) + "…"


def format_table(results: list[Result], columns: int | None = None) -> str:
    """Samples go last, where no script can push a column out of line, and are cut to fit a width of `columns`."""
    rows = [["corpus", "scheme", *FIGURES, "rank"]]
    for result in results:
        figures = [form.format(**result) for form in FIGURES.values()]
        rows.append([result["corpus"], result["scheme"], *figures, str(result["rank"] or mark(result))])
    widths = [max(map(width, column)) for column in zip(*rows, strict=True)]
    room, lines = columns and max(20, columns - sum(widths) - 2 * len(widths)), []
    for row, sample in zip(rows, ["sample", *(result["sample"] for result in results)], strict=True):
        gaps = [" " * (size - width(text)) for text, size in zip(row, widths, strict=True)]
        padded = [text + gap if i < 2 else gap + text for i, (text, gap) in enumerate(zip(row, gaps, strict=True))]
        lines.append("  ".join([*padded, one_line(sample, room)]))
    return "\n".join([*lines, "", *footnotes(results)]).rstrip()


def draw_heatmap(results: list[Result], to: Path) -> None:
    """Bits per character. Languages differ far more than tokenizers do, so colour is the excess over the row's best."""
    from matplotlib import colormaps, colors, font_manager

    corpora, schemes = (list(dict.fromkeys(result[key] for result in results)) for key in ("corpus", "scheme"))
    best = {result["corpus"]: result["bits_per_char"] for result in results if result["rank"] == 1}
    worst = max([0.01, *(r["bits_per_char"] / best[r["corpus"]] - 1 for r in results if (r["rank"] or 0) > 1)])
    shade = colors.PowerNorm(0.5, 0, worst)  # a square root, so that one poor cell does not make the rest look alike
    fonts = sorted(name for name in font_manager.get_font_names() if re.search("CJK|Thai|Unicode|YaHei", name))
    size = max(7, 2.4 + 0.08 * max(map(len, corpora)) + 1.15 * len(schemes)), max(3, 1.5 + 0.7 * len(corpora))
    with picture(to, *size, {"font.family": ["DejaVu Sans", *fonts]}) as figure:
        panel, excess = figure.subplots(), np.full((len(corpora), len(schemes)), np.nan)
        for result in results:
            x, y, bits = schemes.index(result["scheme"]), corpora.index(result["corpus"]), result["bits_per_char"]
            if rank := result["rank"]:
                excess[y, x] = bits / best[result["corpus"]] - 1 if rank > 1 else 0
                label = f"{bits:.2f}\n" + (f"+{excess[y, x]:.1%}" if rank > 1 else "best")
            else:
                lost = f", {result['lost_chars'] / result['val_chars']:.1%} lost"
                label = f"({bits:.2f})\n{mark(result)}" + lost * (mark(result) == "lossy")
            style = {"weight": "bold" if rank == 1 else "normal", "size": 10 if rank else 8.5}
            panel.text(x, y, label, style, color="w" if excess[y, x] > 0.2 * worst else "k", ha="center", va="center")
        cells = panel.imshow(excess, colormaps["viridis_r"].with_extremes(bad="0.9"), shade, aspect="auto")
        slant: dict[str, Any] = {"rotation": 20, "ha": "right"} if max(map(len, schemes)) > 13 else {}
        panel.set_xticks(range(len(schemes)), schemes, **slant)
        panel.set_yticks(range(len(corpora)), corpora)
        panel.set_title("Bits per held-out character (lower is better)")
        panel.set_xlabel("\n".join(footnotes(results)), size="small", color="dimgrey", labelpad=8)
        figure.colorbar(cells, ax=panel, format=lambda x, _: f"+{x:.1%}", label="over the row's best")
