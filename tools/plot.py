"""Overlay runs' curves in one picture: python -m tools.plot out/a out/b --x=time"""

import argparse
from pathlib import Path

from harness.errors import UserError, choose, run_command
from harness.report.metrics import read_rows
from harness.report.plots import AXES, Runs, plot_runs


def read_runs(paths: list[Path]) -> Runs:
    """Returns each run's rows under its folder's name, or under the folder's path if two have the same name."""
    logs = [path if path.is_file() else path / "metrics.jsonl" for path in paths]
    names = [log.resolve().parent.name for log in logs]
    runs = {}
    for log, name in zip(logs, names, strict=True):
        rows = read_rows(log)
        if not rows:
            raise UserError(f"there are no metrics in {log}.\nName the folder of a run that has started.")
        label = name if names.count(name) == 1 else str(log.parent)
        runs[label] = rows
    return runs


def logged_metrics(runs: Runs) -> list[str]:
    """Returns the names that --y can take: `loss`, and every key that holds a number in some row."""
    names = {"loss"}
    for rows in runs.values():
        for row in rows:
            for key, value in row.items():
                if isinstance(value, int | float):
                    names.add(key)
    return sorted(names)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.plot", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, or its metrics.jsonl")
    parser.add_argument("--x", choices=list(AXES), default="step", help="time counts training steps alone")
    parser.add_argument("--y", default="loss", help="any logged metric (loss); val_bpb compares unlike tokenizers")
    parser.add_argument("--to", type=Path, default=Path("out/plot.png"), help="a .png, .svg or .pdf (out/plot.png)")
    args = parser.parse_intermixed_args()
    if args.to.suffix not in (".png", ".svg", ".pdf"):
        raise UserError(f"cannot tell what kind of picture {args.to} is.\nEnd --to with .png, .svg or .pdf.")

    runs = read_runs(args.runs)
    choose("metric", args.y, dict.fromkeys(logged_metrics(runs)))  # refuses a metric that no run has logged
    args.to.parent.mkdir(parents=True, exist_ok=True)
    plot_runs(runs, args.to, args.x, args.y)
    print(args.to)


if __name__ == "__main__":
    run_command(main)
