"""Compare runs in a table and a picture: python -m tools.plot out/a out/b --x=time"""

import argparse
import sys
from pathlib import Path

from harness.errors import UserError, choose, run_command, say
from harness.report.plots import AXES
from tools.comparison.code import code_diff
from tools.comparison.pictures import draw_training
from tools.comparison.runs import LoggedRun, read_run
from tools.comparison.table import comparison_table
from tools.comparison.variants import compare


def run_paths(path: Path) -> list[Path]:
    """Returns the runs that a path stands for: itself, or all those of a sweep."""
    if path.is_file() or (path / "metrics.jsonl").exists():
        return [path]
    logs = list(path.glob("*/metrics.jsonl"))
    logs += path.glob("*/*/metrics.jsonl")  # a grid of corpora and tokenizers is one folder deeper
    return sorted(logs) or [path]


def logged_metrics(runs: list[LoggedRun]) -> list[str]:
    """Returns the names that --y can take: `loss`, and every key that holds a number in some row."""
    names = {"loss"}
    for run in runs:
        for row in run.rows:
            names.update(key for key, value in row.items() if isinstance(value, int | float))
    return sorted(names)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.plot", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run, its metrics.jsonl, or a sweep")
    parser.add_argument("--x", choices=list(AXES), default="step", help="time counts training steps alone")
    parser.add_argument("--y", help="any logged metric (loss, or val_bpb where tokenizers differ)")
    parser.add_argument("--to", type=Path, default=Path("out/plot.png"), help="a .png, .svg or .pdf (out/plot.png)")
    args = parser.parse_intermixed_args()
    if args.to.suffix not in (".png", ".svg", ".pdf"):
        raise UserError(f"cannot tell what kind of picture {args.to} is.\nEnd --to with .png, .svg or .pdf.")

    runs = []
    for word in args.runs:
        runs += [read_run(path) for path in run_paths(word)]
    if args.y:
        choose("metric", args.y, dict.fromkeys(logged_metrics(runs)))  # refuses a metric that no run has logged
    comparison = compare(runs)
    args.to.parent.mkdir(parents=True, exist_ok=True)
    draw_training(comparison, args.to, args.x, args.y)
    say(f"{comparison_table(comparison)}\n{code_diff(comparison.code_versions)}".rstrip(), sys.stdout)
    print(args.to)


if __name__ == "__main__":
    run_command(main)
