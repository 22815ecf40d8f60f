"""Overlay runs' curves in one picture: python -m tools.plot out/a out/b --x=time"""

import argparse
from pathlib import Path

from harness.errors import UserError, choose, run_command
from harness.report.metrics import read_rows
from harness.report.plots import AXES, plot_runs


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.plot", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, or its metrics.jsonl")
    parser.add_argument("--x", choices=list(AXES), default="step", help="time counts training steps alone")
    parser.add_argument("--y", default="loss", help="any logged metric (loss); val_bpb compares unlike tokenizers")
    parser.add_argument("--to", type=Path, default=Path("out/plot.png"), help="a .png, .svg or .pdf (out/plot.png)")
    args = parser.parse_intermixed_args()
    if args.to.suffix not in (".png", ".svg", ".pdf"):
        raise UserError(f"cannot tell what kind of picture {args.to} is.\nEnd --to with .png, .svg or .pdf.")
    logs = [path if path.is_file() else path / "metrics.jsonl" for path in args.runs]
    names = [log.resolve().parent.name for log in logs]
    runs = {}
    for log, name in zip(logs, names, strict=True):
        if not (rows := read_rows(log)):
            raise UserError(f"there are no metrics in {log}.\nName the folder of a run that has started.")
        runs[name if names.count(name) == 1 else str(log.parent)] = rows
    logged = {key for rows in runs.values() for row in rows for key in row if isinstance(row[key], int | float)}
    choose("metric", args.y, dict.fromkeys(sorted(logged | {"loss"})))
    args.to.parent.mkdir(parents=True, exist_ok=True)
    plot_runs(runs, args.to, args.x, args.y)
    print(args.to)


if __name__ == "__main__":
    run_command(main)
