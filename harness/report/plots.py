"""Pictures: a figure that lands whole on the disk, and runs' curves in one."""

import io
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.files import write_file

AXES = {"step": ("step", "step"), "tokens": ("tokens", "tokens"), "time": ("train_s", "training time (s)")}
LOSSES = {"loss": "training", "val_loss": "validation"}
USUAL = "event step tokens train_s loss lr grad_norm tokens_per_s step_time_s mfu peak_memory_gb"  # in a step's row


@contextmanager
def picture(to: Path, width: float, height: float, style: Any = None) -> Iterator[Any]:
    """A figure to draw on, which is then saved. Users' names are text, never mathematics."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure  # not pyplot, which would look for a screen

    usual: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    with rc_context(usual | (style or {})), warnings.catch_warnings(action="ignore"):  # of glyphs that no font here has
        yield (figure := Figure(figsize=(width, height), layout="constrained"))
        figure.savefig(content := io.BytesIO(), format=to.suffix[1:] or "png", dpi=110)
    write_file(to, content.getvalue())


def plot_runs(runs: Mapping[str, list[dict[str, Any]]], to: Path, x: str = "step", y: str = "loss") -> None:
    """Overlay runs' metrics rows. Beside `loss`, each metric that the user has added gets a panel, as texts do."""
    (key, label), logged = AXES[x], {key for rows in runs.values() for r in rows if r["event"] == "step" for key in r}
    scored = any(row["event"] == "text" for rows in runs.values() for row in rows)
    titles = [y, *(sorted(logged - set(USUAL.split())) if y == "loss" else []), *["perplexity"] * scored]
    with picture(to, 4 + 3.5 * len(titles), 4.5) as figure:
        for panel, title in zip(figure.subplots(1, len(titles), squeeze=False)[0], titles, strict=True):
            for number, (run, rows) in enumerate(runs.items()):
                curves = defaultdict(list)
                for row in rows:
                    for column, name in LOSSES.items() if title == "loss" else [(title, row.get("name", title))]:
                        if row.get(column) is not None and key in row and row["event"] != "skip":
                            curves[name].append((row[key], row[column]))
                for name, points in sorted(curves.items()):
                    style: Any = {"alpha": 0.35, "linewidth": 1} if name == "training" else {"marker": "."}
                    style |= {} if title == "perplexity" else {"color": f"C{number}"}
                    panel.plot(*zip(*points, strict=True), label=f"{run}: " * (len(runs) > 1) + name, **style)
            panel.set(xlabel=label, ylabel="loss (nats a token)" if title == "loss" else title)
            panel.grid(alpha=0.25)
            panel.legend(frameon=False, fontsize="small")
        figure.suptitle(next(iter(runs)) if len(runs) == 1 else "", fontsize="medium")
