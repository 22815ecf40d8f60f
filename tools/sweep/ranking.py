"""Ranks the cells of each corpus, and says why some are left out."""

from dataclasses import dataclass, replace

from tools.sweep.record import Scores

UNRANKED = {
    "stale": "stale: trained with other settings or code, or on another text, so not ranked",
    "lossy": "lossy: pays nothing for the held-out text that it loses, so not ranked",
}


@dataclass
class Result(Scores):
    """An entry of results.json: a cell's scores, and how it stands among the others."""

    stale: bool
    rank: int | None = None  # 1 for the fewest bits in its corpus; None if it has a mark

    @property
    def mark(self) -> str:
        """Why it is not ranked, as a key of UNRANKED, or "" if it is."""
        if self.stale:
            return "stale"
        return "lossy" if self.lossy else ""


def ranked(results: list[Result]) -> list[Result]:
    """Returns the results grouped by corpus, each with its rank there."""
    rows: dict[str, list[Result]] = {}
    for result in results:
        rows.setdefault(result.corpus, []).append(result)

    grouped = []
    for row in rows.values():
        bits = sorted(result.bits_per_char for result in row if not result.mark)
        for result in row:
            rank = None if result.mark else 1 + bits.index(result.bits_per_char)
            grouped.append(replace(result, rank=rank))
    return grouped


def footnotes(results: list[Result]) -> list[str]:
    """Returns the lines that go under the table and the heatmap."""
    marks = {result.mark for result in results}
    notes = [text for mark, text in UNRANKED.items() if mark in marks]
    if any(result.quick for result in results):
        notes.append("--quick: a trial, too short to rank tokenizers for long runs")
    return notes
