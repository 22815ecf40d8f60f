"""Runs' curves as a picture."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.files import write_file

AXES = {"step": ("step", "step"), "tokens": ("tokens", "tokens"), "time": ("train_s", "training time (s)")}
USUAL = "event step tokens train_s loss lr grad_norm tokens_per_s step_time_s mfu peak_memory_gb"  # in a step's row


def plot_runs(runs: Mapping[str, list[dict[str, Any]]], to: Path, x: str = "step", y: str = "loss") -> None:
    """Overlay runs' metrics rows. `loss` draws training faint and validation bold; scored texts get a panel.

    So does each metric that the user has added to the loop.
    """
    from matplotlib.figure import Figure  # not pyplot, which would look for a screen

    key, label = AXES[x]
    texts = sorted({(run, row["name"]) for run, rows in runs.items() for row in rows if row["event"] == "text"})
    logged = {key for rows in runs.values() for row in rows if row["event"] == "step" for key in row}
    titles = [y, *(sorted(logged - set(USUAL.split())) if y == "loss" else []), *["perplexity"] * bool(texts)]
    figure = Figure(figsize=(4 + 3.5 * len(titles), 4.5), layout="constrained")
    panels = figure.subplots(1, len(titles), squeeze=False)[0]

    def draw(panel: Any, rows: list[dict[str, Any]], column: str, **style: Any) -> None:
        points = [(row[key], row[column]) for row in rows if row.get(column) is not None and key in row]
        if points:
            panel.plot(*zip(*points, strict=True), **style)

    for number, (run, rows) in enumerate(runs.items()):
        colour, prefix = f"C{number}", f"{run}: " if len(runs) > 1 else ""
        if y == "loss":
            steps = [row for row in rows if row["event"] == "step"]
            draw(panels[0], steps, "loss", color=colour, alpha=0.35, linewidth=1, label=f"{prefix}training")
            draw(panels[0], rows, "val_loss", color=colour, marker="o", markersize=4, label=f"{prefix}validation")
        for panel, title in list(zip(panels, titles, strict=True))[y == "loss" : -1 if texts else None]:
            draw(panel, rows, title, color=colour, marker=".", label=run)
    for run, name in texts:
        rows = [row for row in runs[run] if row["event"] == "text" and row["name"] == name]
        draw(
            panels[-1], rows, "perplexity", marker="o", markersize=4, label=f"{run}: {name}" if len(runs) > 1 else name
        )
    for panel, title in zip(panels, titles, strict=True):
        panel.set(xlabel=label, ylabel="loss (nats a token)" if title == "loss" else title)
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
        if panel.lines:
            for text in panel.legend(frameon=False, fontsize="small").get_texts():
                text.set_parse_math(False)
    if len(runs) == 1:
        figure.suptitle(next(iter(runs)), fontsize="medium", parse_math=False)
    picture = io.BytesIO()
    figure.savefig(picture, format=to.suffix[1:] or "png", dpi=110)
    write_file(to, picture.getvalue())
