"""`max_minutes`, by a clock that moves only when the model works."""

import json
import time
from pathlib import Path

import pytest
from helpers import assert_same_run, config_of, events, finish, flags, snapshot, start
from test_resume import after_calls, terminate

from harness import budget
from harness.errors import Stopped, UserError
from harness.report.logger import Report
from harness.runs.record import newest_state
from harness.sizes import flops_per_token
from model import Transformer
from train import train

NO_SHAPE = {"n_layer": None, "n_head": None, "n_embd": None}


@pytest.fixture
def clock(monkeypatch):
    """A pass takes a second for each 10M FLOPs, and a third of that without gradients."""
    forward, now = Transformer.forward, [0.0]

    def timed(self, ids, *args, **keywords):
        now[0] += flops_per_token(self, ids.size(1)) * ids.numel() / 1e7 / (1 if self.training else 3)
        return forward(self, ids, *args, **keywords)

    monkeypatch.setattr(Transformer, "forward", timed)
    monkeypatch.setattr(budget, "COMPILE_ABOVE_S", 1e9)
    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: now[0])
    return now


def chosen(run="run"):
    settings = newest_state(Path(run)).record.settings
    return {key: settings[key] for key in ("n_layer", "n_embd", "compile", "max_iters")}


@pytest.mark.parametrize(
    "changes",
    [{}, {"gradient_accumulation_steps": 3}, {"prompts": ["the"], "sample_interval": 2, "max_new_tokens": 40}],
)
def test_a_run_ends_near_its_budget_with_its_schedule_complete(tiny, clock, changes):
    result = train(tiny(max_iters=None, max_minutes=2, **changes))
    assert 0.85 * 120 < clock[0] < 1.15 * 120 and result["steps"] == chosen()["max_iters"]
    rates = [row["lr"] for row in events("run", "step")]
    assert rates[-1] < max(rates) / 10


def test_a_small_corpus_ends_a_long_budget_early(tiny, clock, capsys):
    result = train(tiny(max_minutes=1e4, max_iters=None, batch_size=16, **NO_SHAPE))
    assert result["tokens"] <= 4 * len(Path("corpus.txt").read_text()) and "overfit" in capsys.readouterr().err


def test_a_budgeted_run_resumes_to_the_bits_of_a_plain_run_of_what_it_chose(tiny, clock, monkeypatch):
    cfg = tiny(max_iters=None, max_minutes=20, **NO_SHAPE)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        after_calls(patch, Report, "step", 7, terminate)
        train(cfg)
    first = chosen()
    monkeypatch.setattr(budget.Budget, "choose", None)
    assert train(cfg)["steps"] == train(cfg)["steps"] == first["max_iters"] > 7
    train(cfg, max_minutes=None, out_dir="plain", **first)
    assert_same_run("run", "plain")


def test_a_new_length_goes_on_with_the_shape_that_was_chosen(tiny, clock):
    steps = train(cfg := tiny(max_iters=None, max_minutes=20, **NO_SHAPE))["steps"]
    assert (more := train(cfg, max_minutes=20.1)["steps"]) > 1.5 * steps
    for extra in (2, 4):
        assert train(cfg, max_minutes=None, max_iters=more + extra)["steps"] == more + extra


def test_a_budget_adapts_a_model_and_yields_to_a_shorter_limit(tiny, clock, capsys):
    train(tiny(out_dir="base"))
    before = clock[0]
    train(tiny(init_from="base", lora_rank=2, max_iters=None, max_minutes=1))
    assert 0.85 * 60 < clock[0] - before < 1.15 * 60 and "--n_embd" not in capsys.readouterr().err
    assert train(tiny(out_dir="short", max_iters=5, max_minutes=1))["steps"] == 5
    assert "other limits" in capsys.readouterr().err


def test_a_budget_that_setting_up_would_pass_says_so(tiny, clock, capsys):
    assert train(tiny(max_iters=None, max_minutes=0.01))["steps"] == 1
    assert "alone will pass max_minutes" in capsys.readouterr().err


def test_a_budget_takes_the_place_of_a_configs_length():
    cfg = config_of("config/gpt2.py", max_minutes=5)
    assert cfg.max_iters == cfg.lr_decay_iters > config_of("config/gpt2.py").max_iters


def test_a_lower_budget_on_a_finished_run_is_an_edit(tiny, clock):
    settings = tiny(max_iters=None, max_minutes=2, out_dir=None)
    first = train(settings)
    before = snapshot(first["out_dir"])
    second = train(settings | {"max_minutes": 1})
    assert second["out_dir"] == "out/default-2" and second["steps"] < first["steps"]
    with pytest.raises(UserError, match="max_minutes 2.0 → 1.0"):
        train(settings, max_minutes=1, out_dir=first["out_dir"])
    for other in ({"max_epochs": 30}, {"batch_size": 8, "max_epochs": 30}):
        with pytest.raises(UserError, match="has finished"):
            train(settings | other, out_dir=first["out_dir"])
    assert snapshot(first["out_dir"]) == before


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [False, True])
def test_several_processes_agree_on_a_budget(workspace, fsdp):
    words = flags(max_iters=30, max_minutes=5, fsdp=fsdp, gradient_accumulation_steps=4, **NO_SHAPE)
    finish(start(*words, ranks=2))
    assert json.loads(Path("run/result.json").read_text())["steps"] == chosen()["max_iters"] == 30
