"""The points that a run has scored between its original and its result: which is best, and the table of them all."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from harness.report.columns import aligned
from harness.report.history import Point
from harness.scoring import perplexity


@dataclass
class Blends:
    max_forgetting: float | None
    points: list[Point] = field(default_factory=list)  # by their weights, from 0 on

    def forgotten(self, texts: Mapping[str, Mapping[str, float | None]]) -> list[str]:
        """Returns the texts on which a model's perplexity is more than max_forgetting above that of weight 0.

        There are none until the blends have been scored at the run's end: before that, no model is held to the limit.
        """
        if self.max_forgetting is None or not self.points:
            return []
        names = []
        for name, scores in texts.items():
            before = self.points[0].texts[name]["perplexity"]
            after = scores["perplexity"]
            if before is not None and (after is None or after > before * (1 + self.max_forgetting)):
                names.append(name)
        return names

    def better_than(self, val_loss: float | None) -> Point | None:
        """Returns the point that validates best, if that beats this loss. One that forgets too much does not count."""
        best = None
        lowest = math.inf if val_loss is None else val_loss
        for point in self.points:
            if point.val_loss is not None and point.val_loss < lowest and not self.forgotten(point.texts):
                best = point
                lowest = point.val_loss
        return best

    def table(self, as_given: Point | None, chosen_weight: float | None) -> str:
        """Returns a row for each point, with its perplexities and how far they are from the first row's.

        With new tokens or in four bits, weight 0 is not quite the model that was given, and that one comes first.
        """
        points = {f"{point.weight:g}": point for point in self.points}
        if as_given:
            points = {"as given": as_given} | points
        first = next(iter(points.values()))
        names = list(self.points[0].texts)

        rows = [["weight", "validation", *names, ""]]
        for label, point in points.items():
            cells = [label, with_change(val_perplexity(point), val_perplexity(first))]
            cells += [with_change(text_perplexity(point, name), text_perplexity(first, name)) for name in names]
            is_chosen = point.weight == chosen_weight and point is not as_given
            rows.append([*cells, "chosen" if is_chosen else ""])

        lines = ["perplexity, from the original (weight 0) to the trained model (weight 1):"]
        lines += [f"  {line}".rstrip() for line in aligned(rows, names=len(rows[0]), gap="   ")]
        return "\n".join(lines)


def val_perplexity(point: Point) -> float | None:
    return None if point.val_loss is None else perplexity(point.val_loss)


def text_perplexity(point: Point, name: str) -> float | None:
    return point.texts.get(name, {}).get("perplexity")


def with_change(value: float | None, before: float | None) -> str:
    if value is None:
        return "-"
    if before is None or value == before:
        return f"{value:.2f}"
    return f"{value:.2f} ({value / before - 1:+.1%})"
