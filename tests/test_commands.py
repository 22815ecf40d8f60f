"""What the commands around a run share: a bare path, a useful --help, and the plot of any metric."""

import json
import re
import sys
from pathlib import Path

import pytest

from harness.errors import UserError
from tools import evaluate, export, plot, sweep
from train import train


def test_export_and_evaluate_take_a_bare_path(tiny, capsys):
    train(tiny(arch="llama", max_iters=2))
    export.main(["run", "--to=exported"])
    capsys.readouterr()
    for model in ("run", "exported"):
        evaluate.main([model, "--source=corpus.txt", "--device=cpu"])
    ours, exported = map(json.loads, capsys.readouterr().out.splitlines())
    assert exported == pytest.approx(ours, rel=1e-5)


@pytest.mark.parametrize(("command", "first"), [(evaluate, "source"), (export, "to"), (sweep, "seeds")])
def test_help_opens_with_the_settings_that_most_people_need(capsys, command, first):
    with pytest.raises(SystemExit):
        command.main(["--help"])
    listed = re.findall(r"^  --(\w+)", capsys.readouterr().out, re.MULTILINE)
    assert listed[0] == first and len(listed) <= 14


def test_plot_takes_any_logged_metric_and_refuses_others(workspace, monkeypatch):
    rows = [{"event": "step", "step": step, "loss": 2.0, "z_loss": 1 / step} for step in (1, 2, 3)]
    Path("metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    monkeypatch.setattr(sys, "argv", ["plot", ".", "--y=z_loss", "--to=z.svg"])
    plot.main()
    assert "z_loss" in Path("z.svg").read_text("utf-8")
    monkeypatch.setattr(sys, "argv", ["plot", ".", "--y=zloss"])
    with pytest.raises(UserError, match="Did you mean z_loss"):
        plot.main()
