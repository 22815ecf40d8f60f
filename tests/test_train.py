"""Whole runs in this process."""

import json
import math
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import events, losses, saved_steps, snapshot, tensors

import data
from harness import errors
from harness.checkpoints.models import find_model
from harness.errors import UserError
from harness.report.plots import plot_runs
from model import IGNORE, PRESETS, WEIGHT_INITS
from sample import load_model
from tools import plot
from train import train


def grad_norms(run):
    return [row["grad_norm"] for row in events(run, "step")]


@pytest.mark.parametrize("arch", PRESETS)
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_every_preset_learns(tiny, arch, optimizer):
    result = train(tiny(arch=arch, optimizer=optimizer, max_iters=40, eval_interval=0))
    assert result["val_loss"] < 0.7 * events("run", "eval")[0]["val_loss"]


@pytest.mark.parametrize("weight_init", WEIGHT_INITS)
@pytest.mark.parametrize("tied", [False, True])
def test_a_new_model_starts_by_guessing_evenly(tiny, weight_init, tied):
    result = train(tiny(weight_init=weight_init, tie_embeddings=tied, max_iters=0))
    assert result["val_loss"] == pytest.approx(math.log(find_model("run").config().vocab_size), rel=0.03)


@pytest.mark.parametrize(("optimizer", "default"), [("muon", "tuned"), ("adamw", "small")])
def test_the_starting_weights_suit_the_optimizer_unless_weight_init_is_given(tiny, optimizer, default):
    def embedding(weight_init):
        train(tiny(out_dir=f"from_{weight_init}", optimizer=optimizer, weight_init=weight_init, max_iters=0))
        return tensors(f"from_{weight_init}/final")["model/embed"]

    unasked = embedding(None)
    assert [name for name in WEIGHT_INITS if embedding(name).equal(unasked)] == [default]


def test_the_starting_weights_follow_from_the_seed(tiny):
    for name, seed in [("first", 1), ("again", 1), ("other", 2)]:
        train(tiny(out_dir=name, seed=seed, max_iters=0))
    first = tensors("first/final")
    torch.testing.assert_close(tensors("again/final"), first, atol=0, rtol=0)
    assert not tensors("other/final")["model/embed"].equal(first["model/embed"])


def test_a_run_leaves_what_the_manual_says(tiny, capsys):
    result = train(tiny(max_iters=19, log_interval=5, prompts=["the "], max_new_tokens=5))
    assert result == json.loads(Path("run/result.json").read_text())
    assert (result["steps"], result["tokens"]) == (19, 19 * 4 * 16) and 0 < result["train_s"] < result["elapsed_s"]
    assert result["params"] == sum(tensor.numel() for tensor in tensors("run/final").values())
    assert saved_steps("run") == [10, 19] and tensors("run/best")
    assert Path("run/loss.png").read_bytes().startswith(b"\x89PNG")
    [start] = events("run", "start")
    assert start["settings"]["n_embd"] == 32 and start["versions"]["torch"] == torch.__version__
    assert [row["step"] for row in events("run", "eval")] == [0, 10, 19]
    assert [row["step"] for row in events("run", "sample")] == [0, 19]
    assert [row["step"] for row in events("run", "step")] == [5, 10, 15, 19]
    for row in events("run", "step"):
        assert row["tokens_per_s"] * row["step_time_s"] == pytest.approx(4 * 16)
        assert min(row[key] for key in ("loss", "lr", "grad_norm", "mfu", "peak_memory_gb")) > 0
    printed = capsys.readouterr()
    assert "step 15/19: loss" in printed.err and "\r" not in printed.err and not printed.out


def test_validation_scores_equal_a_plain_pass_over_the_split(tiny):
    result = train(tiny(eval_iters=0))
    [path] = Path("data").glob("*/val.bin")
    ids = torch.from_numpy(np.fromfile(path, np.uint16).astype(np.int64))
    saved = find_model("run")
    model = load_model(saved)
    pairs = zip(ids[:-1].split(16), ids[1:].split(16), strict=True)
    nats = sum(F.cross_entropy(model(x[None])[0], y, reduction="sum").item() for x, y in pairs)
    assert result["val_loss"] == pytest.approx(nats / (len(ids) - 1), rel=1e-5)
    size = len(saved.tokenizer().decode(ids[1:].tolist()).encode())
    assert result["val_bpb"] == pytest.approx(nats / np.log(2) / size, rel=1e-5)
    before = snapshot("run")
    assert train(tiny(eval_iters=0, eval_only=True))["val_loss"] == result["val_loss"]
    assert snapshot("run") == before


def test_accumulation_equals_one_big_batch_however_uneven_the_targets(tiny, monkeypatch):
    whole_row = data.Corpus.row

    def uneven_row(self, n):
        row = whole_row(self, n)
        if n % 4 < 2:
            row.targets = np.where(np.arange(16) == 0, row.targets, IGNORE)
        return row

    monkeypatch.setattr(data.Corpus, "row", uneven_row)
    train(tiny(out_dir="big", max_iters=5, batch_size=8))
    train(tiny(out_dir="cut", max_iters=5, batch_size=2, gradient_accumulation_steps=4))
    assert losses("cut") == pytest.approx(losses("big"), rel=1e-4)
    assert grad_norms("cut") == pytest.approx(grad_norms("big"), rel=1e-3)
    torch.testing.assert_close(tensors("cut/final"), tensors("big/final"), atol=2e-3, rtol=0)


def test_evaluating_sampling_and_logging_do_not_disturb_training(tiny):
    train(tiny(out_dir="quiet", dropout=0.2, eval_interval=0, log_interval=50))
    train(tiny(out_dir="busy", dropout=0.2, eval_interval=3, prompts=["the"], sample_interval=2, max_new_tokens=4))
    torch.testing.assert_close(tensors("busy/final"), tensors("quiet/final"), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_follows_fp32_over_fp32_weights(tiny, dtype):
    full = train(tiny(out_dir="full"))
    half = train(tiny(dtype=dtype))
    assert half["val_loss"] == pytest.approx(full["val_loss"], rel=0.05) and half["val_loss"] != full["val_loss"]
    assert {tensor.dtype for tensor in tensors("run/final").values()} == {torch.float32}


def test_budgets_of_tokens_and_epochs_set_the_length(tiny):
    assert train(tiny(out_dir="a", max_iters=None, total_tokens=640))["steps"] == 10
    result = train(tiny(out_dir="b", max_iters=1000, max_epochs=0.25))
    [meta] = Path("data").glob("*/meta.json")
    assert 0 <= json.loads(meta.read_text())["train_tokens"] / 4 - result["tokens"] < 64 + 16
    assert events("b", "step")[-1]["lr"] < 0.1 * max(row["lr"] for row in events("b", "step"))


def test_one_of_our_runs_can_be_trained_further_as_another(tiny):
    first = train(tiny(out_dir="first"))
    second = train(tiny(init_from="first", tokenizer=None, n_layer=None, max_iters=5))
    assert events("run", "eval")[0]["val_loss"] == first["val_loss"] and second["steps"] == 5


def test_texts_are_scored_from_their_start_capped_and_as_exported(tiny, capsys):
    Path("book.txt").write_text("the sack. the river\nturns the wheel. the café lifts the stone.", encoding="utf-8")
    train(tiny(eval_texts=["book.txt"], eval_text_start="river turns", eval_text_chars=15, softcap=2.0))
    saved = find_model("run")
    model = load_model(saved)
    ids = torch.tensor([saved.tokenizer().encode("river\nturns the")])
    rows = events("run", "text")
    assert [(row["step"], row["name"]) for row in rows] == [(0, "book.txt"), (10, "book.txt"), (20, "book.txt")]
    for key, softcap in [("perplexity", 2.0), ("exported_perplexity", 0.0)]:
        model.config.softcap = softcap
        assert rows[-1][key] == pytest.approx(F.cross_entropy(model(ids)[0, :-1], ids[0, 1:]).exp().item(), rel=1e-4)
    assert "since the start" in capsys.readouterr().err


def test_exports_come_during_the_run_and_at_its_end(tiny):
    train(tiny(export_interval=8))
    assert sorted(path.name for path in Path("run/export").iterdir()) == ["final", "step_000008", "step_000016"]
    ids = torch.arange(4, 16)[None]
    torch.testing.assert_close(load_model(find_model("run/export/final"))(ids), load_model(find_model("run"))(ids))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"source": "missing.txt"}, "missing.txt"),
        ({"block_size": 100_000}, "needs 100001"),
        ({"n_head": 5}, "does not divide n_embd=32.\nTry --n_head=4"),
        ({"n_head": 4, "n_kv_head": 3}, "n_kv_head=3 does not divide"),
        ({"n_embd": 6}, "even head size"),
        ({"arch": "lama"}, "Did you mean llama"),
        ({"batch_size": 0}, "at least 1"),
        ({"device": "cuda:99"}, "missing"),
        ({"prompts": ["Ω"]}, "Ω"),
        ({"init_from": "resume"}, "no checkpoint to resume"),
        ({"eval_only": True}, "no checkpoint to evaluate"),
        ({"processes": 2}, "torchrun"),
        ({"init_from": "./nowhere"}, "no folder"),
        ({"token_shift": 1, "export_interval": 5}, "token_shift"),
        ({"eval_texts": ["gone.txt"]}, "--eval_texts=FILE"),
        ({"eval_texts": ["corpus.txt"], "eval_text_start": "Longtemps"}, "does not contain"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_run_behind(tiny, changes, message):
    with pytest.raises(UserError, match=message):
        train(tiny(**changes))
    assert not Path("run").exists()


def test_a_log_that_cannot_be_written_costs_one_warning(tiny, capsys):
    Path("run/metrics.jsonl").mkdir(parents=True)
    assert train(tiny())["steps"] == 20
    assert capsys.readouterr().err.count("metrics.jsonl failed") == 1


def test_a_missing_wandb_costs_one_warning(tiny, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert train(tiny(wandb_log=True))["steps"] == 20
    assert capsys.readouterr().err.count("wandb failed") == 1


def test_wandb_continues_the_same_run_and_may_go_down(tiny, capsys, monkeypatch):
    ids = []
    logged = []

    def log(values):
        if values["step"] > 22:
            raise ConnectionError("down")
        if "loss" in values:
            logged.append(values["step"])

    def init(id, resume, **options):
        ids.append((id, resume))
        return types.SimpleNamespace(log=log, define_metric=lambda *a, **k: None, finish=lambda exit_code: None)

    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=init))
    train(tiny(wandb_log=True))
    assert train(tiny(wandb_log=True, max_iters=30))["steps"] == 30
    assert ids == [ids[0]] * 2 and logged == list(range(1, 23))
    assert capsys.readouterr().err.count("wandb failed") == 1


def test_running_out_of_memory_says_what_to_lower():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**55)
    for error in (caught.value, torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")):
        failure = errors.explain(error)
        assert failure.status == 1
        assert "--memory_gb" in failure.message and "--batch_size" not in failure.message


def test_plot_overlays_runs_on_each_axis(tiny, monkeypatch):
    train(tiny(out_dir="a", max_iters=4))
    train(tiny(out_dir="b", max_iters=4, batch_size=2))
    pictures = set()
    for axis in ("step", "tokens", "time"):
        monkeypatch.setattr(sys, "argv", ["plot", "a", "b", f"--x={axis}", "--to=both.svg"])
        plot.main()
        picture = Path("both.svg").read_text()
        pictures.add(picture)
        assert "batch_size=2" in picture and "validation" in picture and axis in picture
    assert len(pictures) == 3


def test_the_loop_steps_on_clipped_gradients(tiny, monkeypatch):
    monkeypatch.setattr("train.build_optimizer", lambda model, cfg: torch.optim.SGD(model.parameters(), lr=1.0))
    for steps in (0, 1):
        train(tiny(out_dir=f"after{steps}", max_iters=steps, grad_clip=0.01))
    before = tensors("after0/final")
    after = tensors("after1/final")
    moved = torch.cat([(after[name] - before[name]).flatten() for name in before]).norm()
    assert moved.item() == pytest.approx(0.01, rel=1e-3) and grad_norms("after1")[0] > 0.1


@pytest.mark.parametrize("flag", [{"qk_norm": False}, {"norm": "layer"}, {"positions": "learned"}], ids=str)
def test_a_field_of_the_model_is_a_setting(tiny, flag):
    assert train(tiny(**flag, max_iters=5))["val_loss"] != train(tiny(out_dir="plain", max_iters=5))["val_loss"]
    assert flag.items() <= find_model("run").settings.items()


def test_a_metric_of_the_users_gets_a_panel_in_the_plot(workspace):
    log = [{"event": "step", "step": n, "loss": 1, "z_loss": n} for n in range(3)]
    plot_runs({"run": [log]}, Path("plot.svg"))
    assert "z_loss" in Path("plot.svg").read_text()
