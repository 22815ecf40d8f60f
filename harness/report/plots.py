"""Draws the curves of one or more runs, and saves any figure atomically."""

import io
import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from harness.files import Json, write_file

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Log = list[Json]  # the rows of a metrics.jsonl
Runs = Mapping[str, list[Log]]  # under each label, a log for each seed

MOST_WITH_TRAINING_LOSS = 3  # of more runs, only the validation loss is drawn
MOST_MARKED = 60  # points of a curve


@dataclass
class XAxis:
    key: str  # in a row of metrics.jsonl
    label: str


@dataclass
class Curve:
    xs: list[float] = field(default_factory=list)
    ys: list[float] = field(default_factory=list)


AXES = {
    "step": XAxis("step", "step"),
    "tokens": XAxis("tokens", "tokens"),
    "time": XAxis("train_s", "training time (s)"),
}
LOSS_CURVES = {"loss": "training", "val_loss": "validation"}

# Any other key in a `step` row is a metric that the user has added.
BUILT_IN_KEYS = {
    "event",
    "step",
    "tokens",
    "train_s",
    "loss",
    "lr",
    "grad_norm",
    "tokens_per_s",
    "step_time_s",
    "mfu",
    "peak_memory_gb",
}


@contextmanager
def picture(to: Path, width: float, height: float, style: Mapping[str, object] | None = None) -> Iterator["Figure"]:
    """Yields a figure to draw on, and then saves it. Its size is in inches, and `style` holds matplotlib's rcParams."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure  # not pyplot, which would look for a screen

    params: Any = {
        "text.parse_math": False,  # a user's names are text, even with dollar signs in them
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    if style:
        params.update(style)
    file_format = to.suffix.removeprefix(".") or "png"
    content = io.BytesIO()
    with rc_context(params), warnings.catch_warnings(action="ignore"):  # it warns of glyphs that no installed font has
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        figure.savefig(content, format=file_format, dpi=110)
    write_file(to, content.getvalue())


def plot_runs(runs: Runs, to: Path, x: str = "step", y: str = "loss") -> None:
    """Saves a picture that overlays the runs' curves of the metric `y`, against one of AXES."""
    x_axis = AXES[x]
    metrics = panel_metrics(runs, y)
    width = 4 + 3.5 * len(metrics)
    per_line = max(1, int(12 * width) // (6 + max(map(len, runs))))  # of the legend, at about 12 characters an inch
    legend_height = 0.2 * math.ceil(len(runs) / per_line) if len(runs) > 1 else 0
    with picture(to, width, height=4.5 + legend_height) as figure:
        panels = figure.subplots(1, len(metrics), squeeze=False)[0]
        for panel, metric in zip(panels, metrics, strict=True):
            draw_panel(panel, runs, x_axis, metric)
        if len(runs) == 1:
            figure.suptitle(next(iter(runs)), fontsize="medium")
            return
        samples = [panels[0].plot([], [], **line_style(number))[0] for number in range(len(runs))]
        figure.legend(samples, list(runs), loc="outside lower center", ncols=per_line, frameon=False, fontsize="small")


def panel_metrics(runs: Runs, y: str) -> list[str]:
    """Returns the metrics that get a panel: `y`, the user's own if `y` is the loss, and texts' perplexity."""
    step_keys: set[str] = set()
    has_texts = False
    for rows in itertools.chain(*runs.values()):
        for row in rows:
            if row["event"] == "step":
                step_keys.update(row)
            elif row["event"] == "text":
                has_texts = True

    metrics = [y]
    if y == "loss":
        metrics += sorted(step_keys - BUILT_IN_KEYS)
    if has_texts:
        metrics.append("perplexity")
    return metrics


def line_style(number: int) -> dict[str, Any]:
    """Ten colours come first as solid lines, and then again with dashes."""
    return {"color": f"C{number}", "linestyle": ("-", "--", ":", "-.")[number // 10 % 4]}


def draw_panel(panel: "Axes", runs: Runs, x_axis: XAxis, metric: str) -> None:
    """Draws every run's curves of one metric. Several seeds make one line, in a band from their least to their most."""
    is_single = len(runs) == 1
    drawn = []
    for number, logs in enumerate(runs.values()):
        seeds = [collect_curves(rows, x_axis.key, metric) for rows in logs]
        names = sorted({name for curves in seeds for name in curves})
        if len(runs) > MOST_WITH_TRAINING_LOSS and "validation" in names:
            names = ["validation"]
        for i, name in enumerate(names):
            xs, ys = on_common_xs([curves[name] for curves in seeds if name in curves])
            style = line_style(i if is_single and metric == "perplexity" else number)  # a colour for each scored text
            if name == "training":
                style |= {"alpha": 0.35, "linewidth": 1}
            elif len(xs) <= MOST_MARKED:
                style["marker"] = ".x+s^v"[i % 6] if metric == "perplexity" else "."
            panel.plot(xs, ys.mean(axis=0), label=name if number == 0 else None, **style)
            if len(ys) > 1:
                panel.fill_between(xs, ys.min(axis=0), ys.max(axis=0), color=style["color"], alpha=0.15, linewidth=0)
            drawn.append(ys.mean(axis=0))

    if not is_single and drawn and metric in ("loss", "val_loss", "val_bpb"):
        zoom_in(panel, drawn)
    panel.set_xlabel(x_axis.label)
    panel.set_ylabel("loss (nats a token)" if metric == "loss" else metric)
    panel.grid(alpha=0.25)
    if panel.get_legend_handles_labels()[0]:
        panel.legend(frameon=False, fontsize="small")


def on_common_xs(curves: list[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the xs of the curve that ends first, and every curve's ys there, as (curves, xs)."""
    xs = min(curves, key=lambda curve: curve.xs[-1]).xs
    return np.array(xs), np.array([np.interp(xs, curve.xs, curve.ys) for curve in curves])


def zoom_in(panel: "Axes", losses: list[np.ndarray]) -> None:
    """Leaves out the first fall of the loss, and any blow-up: beside those, all runs would look alike."""
    lowest = min(ys.min() for ys in losses)
    usual = float(np.median([ys[math.ceil((len(ys) - 1) / 4) :].max() for ys in losses]))
    ends = [ys[-1] for ys in losses if ys[-1] < 2 * usual]
    highest = max([usual, *ends])
    if highest > lowest:
        margin = 0.1 * (highest - lowest)
        panel.set_ylim(lowest - margin, highest + margin)


def collect_curves(rows: list[Json], x_key: str, metric: str) -> dict[str, Curve]:
    """Returns one run's curves of a metric, by name. The loss has two, and each scored text has its own."""
    curves: dict[str, Curve] = defaultdict(Curve)
    for row in rows:
        if row["event"] == "skip" or x_key not in row:
            continue
        curve_names = LOSS_CURVES if metric == "loss" else {metric: row.get("name", metric)}
        for y_key, name in curve_names.items():
            if row.get(y_key) is not None:
                curves[name].xs.append(row[x_key])
                curves[name].ys.append(row[y_key])
    return curves
