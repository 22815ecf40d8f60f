"""Draws the curves of one or more runs, and saves any figure atomically."""

import io
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.files import Json, write_file

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Runs = Mapping[str, list[Json]]  # the rows of each run's metrics.jsonl, by the run's name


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
    with picture(to, width, height=4.5) as figure:
        panels = figure.subplots(1, len(metrics), squeeze=False)[0]
        for panel, metric in zip(panels, metrics, strict=True):
            draw_panel(panel, runs, x_axis, metric)
        title = next(iter(runs)) if len(runs) == 1 else ""  # several runs are named in the legends instead
        figure.suptitle(title, fontsize="medium")


def panel_metrics(runs: Runs, y: str) -> list[str]:
    """Returns the metrics that get a panel: `y`, the user's own if `y` is the loss, and texts' perplexity."""
    step_keys: set[str] = set()
    has_texts = False
    for rows in runs.values():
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


def draw_panel(panel: "Axes", runs: Runs, x_axis: XAxis, metric: str) -> None:
    """Draws every run's curves of one metric."""
    for number, (run, rows) in enumerate(runs.items()):
        # A run has one colour, except that matplotlib picks a new one for each scored text.
        color = None if metric == "perplexity" else f"C{number}"
        curves = collect_curves(rows, x_axis.key, metric)
        for name in sorted(curves):
            curve = curves[name]
            label = f"{run}: {name}" if len(runs) > 1 else name
            if name == "training":
                panel.plot(curve.xs, curve.ys, label=label, color=color, alpha=0.35, linewidth=1)
            else:
                panel.plot(curve.xs, curve.ys, label=label, color=color, marker=".")
    panel.set_xlabel(x_axis.label)
    panel.set_ylabel("loss (nats a token)" if metric == "loss" else metric)
    panel.grid(alpha=0.25)
    panel.legend(frameon=False, fontsize="small")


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
