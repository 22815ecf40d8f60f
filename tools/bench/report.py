"""Shows the results: two lines on the machine, a table for each case, and a chart."""

from dataclasses import dataclass
from pathlib import Path

from harness.report.plots import picture
from tools.bench.results import Contest, Hardware, Results, Row


@dataclass
class Column:
    key: str  # a field of Row
    heading: str
    format: str

    def cell(self, row: Row) -> str:
        value = getattr(row, self.key)
        return "" if value is None else self.format.format(value)


COLUMNS = [
    Column("loss", "loss", "{:.3f}"),
    Column("train_s", "training", "{:.2f} s"),
    Column("process_s", "process", "{:.1f} s"),
    Column("tokens_per_s", "tokens/s", "{:,.1f}"),
    Column("share_of_peak", "of peak", "{:.0%}"),
    Column("memory_gb", "memory", "{:.2f} GB"),
    Column("planned_gb", "planned", "{:.2f} GB"),
    Column("speed_ratio", "speed", "{:.2f}x"),
    Column("memory_ratio", "memory", "{:.2f}x"),
    Column("overhead", "overhead", "{:.1%}"),
]


def describe(hardware: Hardware) -> str:
    facts = [hardware.device, hardware.processor, hardware.dtype]
    for library in ("torch", "transformers"):
        if library in hardware.versions:
            facts.append(f"{library} {hardware.versions[library]}")

    arithmetic = f"{hardware.measured_flops / 1e9:,.0f} GFLOP/s"
    if hardware.peak_flops != hardware.measured_flops:
        arithmetic += f" (published: {hardware.peak_flops / 1e9:,.0f})"
    memory = f"{hardware.peak_bytes_per_s / 1e9:,.0f} GB/s from memory"
    return f"{', '.join(facts)}\nmeasured peak: {arithmetic}, {memory}"


def table(contest: Contest) -> str:
    """Returns a case's title and its rows, with only the columns that they fill."""
    names = ["", *(row.name for row in contest.rows)]  # the first line holds the headings
    name_width = max(len(name) for name in names)
    lines = [f"  {name:<{name_width}}" for name in names]

    for column in COLUMNS:
        cells = [column.cell(row) for row in contest.rows]
        if not any(cells):
            continue
        cells.insert(0, column.heading)
        width = max(len(cell) for cell in cells)
        lines = [f"{line}  {cell:>{width}}" for line, cell in zip(lines, cells, strict=True)]

    lines = [line.rstrip() for line in lines if line.strip()]
    if contest.error:
        lines.append("  failed")
    return "\n".join([contest.title, *lines])


def bar_label(row: Row) -> str:
    label = f"{row.speed_ratio:.2f}x"
    if row.memory_ratio is not None:
        label += f", in {row.memory_ratio:.2f} of the memory"
    return label


def chart(results: Results, to: Path) -> None:
    """Saves a picture with a bar for each row that has a ratio. A bar starts at 1, which is the peer's speed."""
    lines: list[str | Row] = []  # from the top: each case's title, and then its rows
    for contest in results.contests.values():
        rows = [row for row in contest.rows if row.speed_ratio]
        if rows:
            lines += [contest.title, *rows]
    title = f"{results.hardware.device}, {results.hardware.processor}"
    if results.toy:
        title += ", at toy sizes"

    with picture(to, width=8, height=1 + 0.19 * len(lines), style={"font.size": 9}) as figure:
        panel = figure.subplots()
        panel.set_yticks(range(len(lines)), [line.name if isinstance(line, Row) else line for line in lines])
        for y, (line, tick) in enumerate(zip(lines, panel.get_yticklabels(), strict=True)):
            if isinstance(line, Row) and line.speed_ratio:
                panel.barh(y, line.speed_ratio - 1, left=1, color="C0" if line.speed_ratio >= 1 else "C3")
                panel.annotate(f" {bar_label(line)}", (max(1, line.speed_ratio), y), va="center")
            else:
                tick.set_fontweight("bold")
        panel.axvline(1, color="grey", linewidth=0.8)
        panel.set(xscale="log", xlim=(0.5, 200), ylim=(len(lines), -1), xlabel="speed, as a multiple of the peer's")
        panel.tick_params(axis="y", length=0)
        panel.xaxis.set_major_formatter("{x:g}")
        figure.suptitle(title)
