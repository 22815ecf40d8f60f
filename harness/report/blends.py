"""The table of a run's blends: its original, its result, and the points that it has scored between them."""

from harness.report.history import Point
from harness.scoring import perplexity


def blend_table(points: list[Point], chosen: float | None) -> str:
    """Returns a row for each point, with its perplexities and how far they are from the first point's."""
    original = points[0]
    names = list(points[-1].texts)
    validates = points[-1].val_loss is not None
    rows = [["weight", *(["validation"] if validates else []), *names, ""]]
    for point in points:
        cells = [f"{point.weight:g}"]
        if validates:
            cells.append(with_change(val_perplexity(point), val_perplexity(original)))
        cells += [with_change(point.text_perplexity(name), original.text_perplexity(name)) for name in names]
        cells.append("the run stands for this" if point.weight == chosen else "")
        rows.append(cells)

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["perplexity, from the original (weight 0) to the trained model (weight 1):"]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  " + "   ".join(cells).rstrip())
    return "\n".join(lines)


def val_perplexity(point: Point) -> float | None:
    return None if point.val_loss is None else perplexity(point.val_loss)


def with_change(value: float | None, before: float | None) -> str:
    if value is None:
        return "-"
    if before is None or value == before:
        return f"{value:.2f}"
    return f"{value:.2f} ({value / before - 1:+.1%})"
