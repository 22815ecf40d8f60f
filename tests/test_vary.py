"""The sweep over any settings, and the table and pictures that it shares with tools.plot."""

import json
import random
import re
import sys
from pathlib import Path
from statistics import mean, stdev

import pytest
from helpers import TINY, assert_same_run, events, finish, kill, start, wait_until, write_corpus
from matplotlib.figure import Figure
from test_hacking import RECIPES, edited_copy, idea, run_in

from harness.errors import RunError, UserError
from harness.report.logger import Report
from harness.report.plots import plot_runs
from harness.runs import code
from tools import plot, sweep
from tools.comparison.variants import Variant, seed_noise, verdict
from train import train

SHORT = {"max_iters": 6, "n_layer": 1}


@pytest.fixture(autouse=True)
def figures(workspace, monkeypatch):
    """The pictures that were drawn. They are not rendered, which takes longer than these runs do."""
    drawn = []
    monkeypatch.setattr(Report, "plot", lambda self: None)
    monkeypatch.setattr(Figure, "savefig", lambda figure, *args, **keywords: drawn.append(figure))
    return drawn


def words_of(*varied, **changes):
    keys = {word.partition("=")[0] for word in varied}
    settings = {key: value for key, value in (TINY | SHORT | changes).items() if key not in keys and value is not None}
    return [*(f"--vary={word}" for word in varied), *(f"--{key}={value}" for key, value in settings.items())]


def run(*varied, **changes):
    sweep.main(words_of(*varied, **changes))
    return json.loads(Path("run/results.json").read_text())["runs"] if "out_dir" not in changes else None


def run_plot(monkeypatch, capsys, *words):
    capsys.readouterr()
    monkeypatch.setattr(sys, "argv", ["plot", *words])
    plot.main()
    return capsys.readouterr().out


def without_times(table):
    return re.sub(r" +[\d.]+ s$", "", table, flags=re.MULTILINE)


def test_each_run_is_train_pys_and_the_table_has_the_mean_and_spread_of_its_seeds(capsys, monkeypatch):
    runs = run("learning_rate=1e-4,1e-2", "mlp=swiglu,gelu", seeds=2)
    table = capsys.readouterr().out
    assert len({str(entry["settings"]) for entry in runs}) == 8
    alone = train(TINY | SHORT | runs[-1]["settings"], out_dir="alone")
    assert_same_run(runs[-1]["out_dir"], "alone")
    assert runs[-1]["val_loss"] == alone["val_loss"]

    headings, *lines = table.splitlines()
    assert headings.split()[:3] == ["mlp", "learning_rate", "seeds"]
    means = {}
    for line in lines[:4]:
        mlp, rate = line.split()[:2]
        wanted = {"mlp": mlp, "learning_rate": float(rate)}
        losses = [entry["val_loss"] for entry in runs if wanted.items() <= entry["settings"].items()]
        assert f"{mean(losses):.4f} ± {stdev(losses):.4f}" in line
        means[f"mlp={mlp}, learning_rate={rate}"] = mean(losses)
    assert f"Best: {min(means, key=means.get)}." in table
    assert Path("run/heatmap.png").exists() and not Path("run/curve.png").exists()
    assert run_plot(monkeypatch, capsys, "run").startswith(table)


def test_a_finished_run_is_not_repeated_when_values_and_seeds_are_added(monkeypatch):
    first = run("dropout=0,0.1")
    assert Path("run/curve.png").exists()
    more = run("dropout=0,0.1,0.2", seeds=2)
    assert len(more) == 6 and all(entry in more for entry in first)
    monkeypatch.delattr("train.train_step")
    assert run("dropout=0,0.1,0.2", seeds=2) == more


def test_settings_of_the_machine_get_runs_of_their_own():
    assert len({entry["val_loss"] for entry in run("dtype=float32,bfloat16")}) == 2


def test_a_killed_sweep_ends_with_the_same_table(capsys):
    settings = {"max_iters": 60, "seeds": 2}
    run("learning_rate=1e-3,1e-2", out_dir="unbroken", **settings)
    words = words_of("learning_rate=1e-3,1e-2", **settings)
    process = start(*words, script="tools/sweep/__main__.py")
    wait_until(lambda: len(events("run/learning_rate=0.01-seed=1337", "step")) > 25, process)
    kill(process)
    expected = capsys.readouterr().out
    sweep.main(words)
    assert without_times(capsys.readouterr().out) == without_times(expected)


def test_a_run_that_fails_is_recorded_and_ends_no_other(capsys):
    with pytest.raises(UserError, match="no new result for n_head=3-seed=1337"):
        run("n_head=3,2,4")
    failed, *rest = json.loads(Path("run/results.json").read_text())["runs"]
    assert "does not divide" in failed["error"] and all(entry["steps"] == 6 for entry in rest)
    assert "Best: n_head=" in capsys.readouterr().out


def test_unlike_tokenizers_compare_in_bits_per_byte_of_the_same_text(capsys):
    runs = run("tokenizer=char,bpe280", eval_iters=1, batch_size=1, val_fraction=0.3)
    table = capsys.readouterr().out
    assert "bits per byte" in table and "different samples" not in table
    for entry in runs:
        whole = train(
            TINY | SHORT | entry["settings"],
            eval_iters=0,
            batch_size=1,
            val_fraction=0.3,
            overwrite=True,
            out_dir="whole",
        )
        assert f"{whole['val_bpb']:.4f}" in table and whole["val_bpb"] != pytest.approx(entry["val_bpb"], abs=1e-3)


def test_plot_gives_no_verdict_on_different_samples_or_texts(tiny, monkeypatch, capsys):
    write_corpus(Path("other.txt"), seed=1)
    for name, changes in {"a": {}, "b": {"batch_size": 2}, "c": {"source": "other.txt"}}.items():
        train(tiny(out_dir=name, **SHORT, **changes))
    assert "on different samples" in run_plot(monkeypatch, capsys, "a", "b")
    assert "Best" not in run_plot(monkeypatch, capsys, "a", "c")
    write_corpus(Path("corpus.txt"), seed=2)
    train(tiny(out_dir="edited", learning_rate=0.01, **SHORT))
    assert "Best" not in run_plot(monkeypatch, capsys, "a", "edited")


def test_a_lossy_tokenizer_and_a_blown_up_run_are_marked_and_not_ranked(capsys):
    run("tokenizer=word,char,byte")
    table = capsys.readouterr().out
    assert "lossy" in table and "word" not in table.splitlines()[-1]
    with pytest.raises(RunError):
        run("learning_rate=0.01,1e30", weight_decay=0.1, max_skips=2, out_dir="rates")
    assert "1 failed" in capsys.readouterr().out


def test_a_config_may_give_the_seeds_and_a_runs_warnings_are_shown(capsys):
    Path("mine.py").write_text('seeds = 2\nout_dir = "its_own"')
    sweep.main(["mine.py", *words_of("dropout=0,0.1", out_dir=None, max_iters=None, max_minutes=1e-6)])
    assert capsys.readouterr().err.count("training for one step") == 4
    assert not Path("its_own").exists()


def test_an_edit_gets_a_new_folder_and_plot_shows_its_diff(monkeypatch, capsys):
    read_source = code.read_source
    run("dropout=0,0.1", out_dir=None)
    [first] = Path("out").iterdir()
    edited = read_source("model.py") + b"PART = 1\n"
    monkeypatch.setattr(code, "read_source", lambda name: edited if name == "model.py" else read_source(name))
    with pytest.raises(UserError, match="trained otherwise .the code of model.py"):
        run("dropout=0,0.1", out_dir=first)
    run("dropout=0,0.1", out_dir=None)

    said = run_plot(monkeypatch, capsys, str(first), f"{first}-2")
    assert said.split()[:2] == ["dropout", "code"] and "\n+PART = 1" in said


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--vary", "n_layr=1,2"], "Did you mean n_layer"),
        (["--vary", "n_layer"], "cannot vary"),
        (["--vary", "mlp=,"], "cannot vary"),
        (["--vary", "n_layer=1,two"], "must be a whole number"),
        (["--vary", "n_layer=1,2", "--n_layer=3"], "given twice"),
        (["--vary", "seed=1,2", "--seeds=2"], "given twice"),
        (["--vary", "n_layer=1,2", "--corpora=a.txt"], "corpora"),
        (["--vary", "n_layer=1,2", "--dry_run"], "only trains"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(workspace, words, message):
    with pytest.raises(UserError, match=message):
        sweep.main(words)
    assert list(workspace.iterdir()) == [workspace / "corpus.txt"]


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_equal_variants_are_told_apart_about_once_in_twenty_times(seeds):
    rng = random.Random(0)
    claims = 0
    for _ in range(1500):
        one, other = (Variant({}, scores={seed: rng.gauss(3, 0.01) for seed in range(seeds)}) for _ in range(2))
        claims += abs(one.mean - other.mean) > seed_noise(one, other)
    assert 0.035 < claims / 1500 < 0.065


def test_the_verdict_weighs_the_lead_against_the_noise():
    def said(*scores):
        return verdict(
            [Variant({"x": i}, scores=dict(enumerate(values))) for i, values in enumerate(scores)], is_fair=True
        )

    assert "larger than the seeds' noise" in said([3.0, 3.01], [3.2, 3.21])
    assert "within the seeds' noise" in said([3.0, 3.1], [3.05, 3.15])
    assert "larger than" in said([3.0, 3.1, 3.2], [3.01, 3.111, 3.209])  # a small gain at every seed
    assert "exactly the same" in said([3.0], [3.0])
    assert "One seed" in said([3.0], [3.2])


def test_twelve_runs_have_twelve_styles_and_a_legend_clear_of_the_curves(figures):
    def log(offset):
        return [{"event": "eval", "step": step, "val_loss": offset + 9 / (1 + step)} for step in range(20)]

    plot_runs({f"learning_rate={i}, mlp=swiglu": [log(i / 10), log(i / 10 + 0.02)] for i in range(12)}, Path("x.png"))
    [figure] = figures
    figure.draw_without_rendering()
    [panel], [legend] = figure.axes, figure.legends
    assert len({(line.get_color(), line.get_linestyle()) for line in legend.get_lines()}) == 12
    assert len(panel.collections) == 12  # the bands
    assert not legend.get_window_extent().overlaps(panel.get_window_extent())
    assert figure.bbox.containsx(legend.get_window_extent().x0)


def test_the_manuals_idea_and_a_new_field_can_be_swept():
    fork = edited_copy(idea(), RECIPES["A setting of the model"])
    words = words_of("mlp=swiglu,relu2", "embed_scale=0,2")
    finish(start(*words, script=fork / "tools/sweep/__main__.py", env={"PYTHONPATH": str(fork)}))
    assert len({entry["val_loss"] for entry in json.loads(Path("run/results.json").read_text())["runs"]}) == 4


EXPERTS = """# model.py
         self.mlp = MLPS[config.mlp](config)
+        self.experts = nn.Parameter(0.02 * torch.randn(1 + 2 * (number == 1), 24, config.n_embd))
+        self.convolution = nn.Conv1d(config.n_embd, config.n_embd, 1)
# model.py
-        return x + self.drop(self.mlp(h))
+        mixed = torch.einsum("btc,ehc,ehd->btd", h, self.experts, self.experts)
+        return x + self.drop(self.mlp(h)) + mixed + self.convolution(h.mT).mT
"""


@pytest.mark.parametrize("fsdp", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_run_says_where_new_parts_go_and_processes_train_stacks_alike(fsdp):
    fork = edited_copy(EXPERTS)
    said = run_in(fork, "train.py", out_dir="one", max_iters=8)
    assert re.search(r"hidden: Muon at 0.03, .*blocks.\*.experts", said)
    assert re.search(r"vector: AdamW at 0.045, .*blocks.\*.convolution.weight", said)
    run_in(fork, "train.py", ranks=2, fsdp=fsdp, max_iters=8)
    assert events("run", "eval")[-1]["val_loss"] == pytest.approx(events("one", "eval")[-1]["val_loss"], abs=2e-3)
