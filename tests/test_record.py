"""A run is known by its record: its name, its settings, its base model and its source."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, assert_same_run, events, finish, flags, losses, snapshot, start, tensors, write_corpus
from hf_models import write_model
from test_edits import config
from test_hacking import edited_copy, run_in
from test_resume import after_calls, flip_a_bit, stop_at

from data import Corpus
from harness.checkpoints.models import find_model
from harness.errors import UserError
from harness.hf import hub
from harness.settings import defaults
from harness.settings.keys import TRAINING
from sample import load
from train import train

pytestmark = pytest.mark.usefixtures("workspace")

TUNE = {"tokenizer": None, "n_layer": None, "n_head": None, "n_embd": None, "max_iters": 4}
LORA = TUNE | {"init_from": "base", "lora_rank": 2}


def score(model, **settings):
    return load(model, **settings).score("the wheel turns the stone")["loss"]


# Settings.


def test_a_default_that_changes_cannot_touch_a_stored_run(tiny, monkeypatch):
    settings = tiny(max_iters=None, n_head=None)
    monkeypatch.setattr(defaults, "DEFAULT_STEPS", 12)
    train(settings, out_dir="whole")
    stop_at(5, settings, monkeypatch)

    def other_rates(values, width, usual=defaults.fill_rates):
        defaults.fill(values, learning_rate=0.1, beta1=0.5, warmup_fraction=0.5)
        usual(values, width)

    monkeypatch.setattr(defaults, "fill_rates", other_rates)
    monkeypatch.setattr(defaults, "DEFAULT_STEPS", 7)
    for key, value in {"seed": 1, "grad_clip": 0.01, "val_fraction": 0.3, "eval_interval": 3}.items():
        monkeypatch.setattr(TRAINING[key], "default", value)
    train(settings)
    assert_same_run("run", "whole")
    assert train(settings, out_dir="new")["steps"] == 7


@pytest.mark.parametrize(
    "edit",
    [
        {"learning_rate": 0.01},
        {"weight_decay": 0.1},
        {"max_iters": 30},
        {"max_iters": None, "total_tokens": 640},
        {"schedule": "cosine"},
        {"lr_decay_iters": 15},
        {"warmup_fraction": 0.3},
        {"decay_fraction": 0.2},
        {"min_lr": 1e-3},
        {"eval_interval": 3},
        {"save_minutes": 9},
        {"activation_checkpointing": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("added", [True, False], ids=["added", "removed"])
def test_after_an_edit_a_stopped_run_has_the_settings_that_a_new_one_would(tiny, monkeypatch, edit, added):
    before, after = (tiny(), tiny(**edit)) if added else (tiny(**edit), tiny())
    stop_at(2, before, monkeypatch)
    train(after)
    train(after, out_dir="new")
    resumed, new = (json.loads(Path(run, "record.json").read_text())["settings"] for run in ("run", "new"))
    assert resumed | {"out_dir": "new"} == new


def test_a_key_that_is_removed_is_an_edit(tiny):
    train(tiny(out_dir="base", max_iters=2))
    train(tiny(**TUNE, init_from="base", softcap=2.0))
    with pytest.raises(UserError, match="softcap 2.0 → 0.0"):
        train(tiny(**TUNE, init_from="base"))


def test_a_run_that_was_cut_down_to_its_step_is_finished_for_good(tiny, monkeypatch):
    stop_at(10, tiny(), monkeypatch)
    result = train(tiny(max_iters=10))
    assert train(tiny(max_iters=10)) == result and [row["step"] for row in events("run", "eval")] == [0, 10]


def test_another_batch_does_not_make_a_finished_run_longer(tiny):
    settings = tiny(max_iters=None, total_tokens=1280)
    train(settings)
    with pytest.raises(UserError, match="batch_size 4 → 6"):
        train(settings, batch_size=6)


def test_a_lengthening_that_failed_does_not_let_an_edit_have_the_old_answer(tiny, monkeypatch):
    first = train(tiny(max_iters=4))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        after_calls(patch, Corpus, "batch", 1, lambda: 1 / 0)
        train(tiny(max_iters=8))
    with pytest.raises(UserError, match="has finished.*learning_rate"):
        train(tiny(max_iters=4, learning_rate=1e-4))
    assert train(tiny(max_iters=4))["val_loss"] == first["val_loss"]


# Names.


def test_a_run_is_found_after_it_was_renamed_with_its_config():
    first = train(config())
    Path("mine.py").rename("base.py")
    Path("out/mine").rename("out/base")
    assert train("base.py") == first | {"out_dir": "out/base"}


def test_a_name_that_ends_in_a_number_is_not_taken_for_an_edit_of_another_run():
    for name, seed in [("part", 1), ("part-2", 2)]:
        write_corpus(Path(name), seed=seed)
    first = train(config(), source="part-2")
    before = snapshot(first["out_dir"])
    second = train(config(), source="part", overwrite=True)
    assert second["out_dir"] == "out/mine-source=part" and snapshot(first["out_dir"]) == before


def test_configs_named_exp_and_exp_2_never_share_a_folder():
    def run(name, seed, **settings):
        return train(Path(config(seed=seed)).replace(name), **settings)["out_dir"]

    assert run("exp-2.py", 1) == "out/exp-2"
    before = snapshot("out/exp-2")
    assert run("exp.py", 2, overwrite=True) == "out/exp"
    assert run("exp.py", 3) == "out/exp-3"
    assert run("exp-3.py", 4, overwrite=True) == "out/exp-3-2"
    assert [run("exp.py", 3), run("exp-3.py", 4), run("exp-2.py", 1)] == ["out/exp-3", "out/exp-3-2", "out/exp-2"]
    assert snapshot("out/exp-2") == before


# The base model.


@pytest.mark.parametrize("stopped", [True, False], ids=["stopped", "lengthened"])
@pytest.mark.parametrize("other", ["second", "scratch"])
def test_another_init_from_is_refused_by_name(tiny, monkeypatch, stopped, other):
    train(tiny(out_dir="first", max_iters=2))
    train(tiny(out_dir="second", max_iters=3))
    settings = tiny(**TUNE, init_from="first")
    stop_at(2, settings, monkeypatch) if stopped else train(settings)
    before = snapshot("run")
    with pytest.raises(UserError, match=f"init_from first → {other}"):
        train(settings, init_from=other, max_iters=6)
    assert snapshot("run") == before


def test_a_base_is_known_by_its_contents(tiny, capsys):
    train(tiny(out_dir="base", max_iters=2))
    shutil.copytree("base/final", "copy")
    settings = tiny(**TUNE, init_from="base", out_dir=None)
    first = train(settings)
    assert train(settings | {"init_from": "copy"}) == first

    train(tiny(out_dir="base", max_iters=6))
    second = train(settings)
    assert second["out_dir"] == "out/default-2" and second["val_loss"] != first["val_loss"]
    assert "the weights of init_from=base" in capsys.readouterr().err
    with pytest.raises(UserError, match="the weights of init_from=base"):
        train(settings, out_dir=first["out_dir"])

    shutil.rmtree("base")  # it has served
    assert train(settings) == second


def test_an_adapter_survives_the_renaming_of_its_project(tiny, workspace, monkeypatch):
    write_model(workspace / "base", "qwen3")
    train(tiny(**LORA, out_dir="whole"))
    project = workspace / "project"
    shutil.copytree("base", project / "base")
    shutil.copy("corpus.txt", project)
    monkeypatch.chdir(project)
    stop_at(2, tiny(**LORA), monkeypatch)
    before = score("run")

    monkeypatch.chdir(project.rename(workspace / "renamed"))
    assert score("run") == before
    train(out_dir="run", init_from="resume", device="cpu")
    assert_same_run("run", workspace / "whole")


def test_any_copy_of_a_base_serves_and_no_other_model_does(tiny, workspace, monkeypatch):
    write_model(workspace / "base", "qwen3")
    write_model(workspace / "other", "qwen3", dtype=torch.bfloat16)
    train(tiny(**LORA, out_dir="whole"))
    stop_at(2, tiny(**LORA), monkeypatch)
    before = score("run")
    Path("base").rename("moved")

    with pytest.raises(UserError, match="any copy of the model with --init_from"):
        load("run", init_from="other")
    assert score("run", init_from="moved") == before
    finish(start("run", "--init_from=moved", "--max_new_tokens=2", script="sample.py"))
    train(tiny(**LORA), init_from="moved")
    assert_same_run("run", "whole")
    assert score("run") == score("whole", init_from="moved")


def test_an_adapter_keeps_to_the_revision_that_its_base_had_on_the_hub(tiny, workspace, monkeypatch):
    newest = "first"
    monkeypatch.setattr(hub, "fetch", lambda name, patterns, revision=None: workspace / "hub" / (revision or newest))
    write_model(workspace / "hub/first", "qwen3")
    write_model(workspace / "hub/second", "qwen3", dtype=torch.bfloat16)
    train(tiny(**LORA | {"init_from": "someone/model"}))
    before = score("run")
    newest = "second"
    assert score("run") == before


def test_overwrite_replaces_a_damaged_copy_of_the_base_and_drops_old_ones(tiny):
    train(tiny(out_dir="base", max_iters=2))
    train(tiny(**LORA))
    [copy] = Path("run").glob("base_*")
    flip_a_bit(next(copy.glob("model-*")))
    train(tiny(**LORA, overwrite=True))
    torch.testing.assert_close(tensors(copy), tensors("base/final"), atol=0, rtol=0)

    train(tiny(out_dir="base", max_iters=4))
    train(tiny(**LORA, overwrite=True))
    [new_copy] = Path("run").glob("base_*")
    assert new_copy != copy


def test_resuming_mends_a_damaged_copy_from_the_original(tiny, monkeypatch):
    train(tiny(out_dir="base", max_iters=2))
    stop_at(2, tiny(**LORA), monkeypatch)
    flip_a_bit(next(Path("run").glob("base_*/model-*")))
    train(tiny(**LORA))
    before = score("run")
    shutil.rmtree("base")
    assert score("run") == before


def test_an_adapter_of_an_adapter_outlives_both_runs_before_it(tiny):
    train(tiny(out_dir="base", max_iters=2))
    train(tiny(**LORA, out_dir="middle"))
    train(tiny(**LORA | {"init_from": "middle"}))
    before = score("run")
    shutil.rmtree("base")
    shutil.rmtree("middle")
    assert score("run") == before


def test_export_final_is_the_final_model_after_a_run_is_made_longer(tiny):
    train(tiny(max_iters=4, export_interval=2))
    train(tiny(max_iters=8))
    assert score("run/export/final") == pytest.approx(score("run/final"), abs=1e-5)
    assert score("run/export/step_000004") != pytest.approx(score("run/final"), abs=1e-3)
    assert find_model("run").folder.name == "final"


# The source.


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")


def test_any_source_file_that_a_run_uses_counts_and_the_run_holds_it():
    fork = edited_copy()
    (fork / "mine.py").write_text("import torch\n\nactivation = torch.tanh\n")
    (fork / "notes.py").write_text("unused = 1\n")
    lazily = "from mine import activation\n\n        return self.out(activation(gate) * value)"
    edit(fork / "model.py", "return self.out(F.silu(gate) * value)", lazily)
    Path("tiny.py").write_text(Path(config(max_iters=3)).read_text())

    def run():
        return finish(start("tiny.py", script=fork / "train.py", env={"PYTHONPATH": str(fork)}))

    run()
    edit(fork / "notes.py", "1", "2")
    edit(fork / "mine.py", "tanh\n", "tanh  # a comment\n")
    edit(fork / "optim.py", "Keller Jordan's", "well known")
    assert "already finished" in run()

    edit(fork / "mine.py", "tanh", "relu")
    assert "the code of mine.py" in run()
    assert losses("out/tiny-2") != losses("out/tiny")

    edit(fork / "mine.py", "relu", "tanh")
    edit(fork / "harness/settings/defaults.py", "muon_lr=10 * rate", "muon_lr=5 * rate")
    assert "the code of harness/settings/defaults.py" in run()
    assert losses("out/tiny-3") != losses("out/tiny")

    shutil.rmtree(fork)  # the second experiment is recovered from its own run
    kept = Path("out/tiny-2/code").resolve()
    finish(start("tiny.py", "--out_dir=again", script=kept / "train.py", env={"PYTHONPATH": str(kept)}))
    assert_same_run("again", "out/tiny-2")


def test_an_edited_copy_of_train_py_is_an_edit():
    fork = edited_copy()
    run_in(fork, "train.py", max_iters=2, out_dir=None)
    shutil.copy(fork / "train.py", fork / "train2.py")
    edit(fork / "train2.py", "= schedule(", "= 0.1 * schedule(")
    assert "the code of train.py" in run_in(fork, "train2.py", max_iters=2, out_dir=None)


def test_an_edit_made_while_a_run_starts_is_not_taken_for_its_source():
    fork = edited_copy()
    meddle = "open(train.__file__.replace('train.py', 'model.py'), 'a').write('EDITED = 1')"
    (fork / "driver.py").write_text(f"import train\n{meddle}\ntrain.main()\n")
    run_in(fork, "driver.py", max_iters=1)
    assert Path("run/code/model.py").read_bytes() == (ROOT / "model.py").read_bytes()


def test_a_run_that_goes_on_after_an_edit_keeps_both_versions_until_it_is_overwritten():
    fork = edited_copy()
    run_in(fork, "train.py", max_iters=2)
    edit(fork / "model.py", "F.silu(gate) * value", "F.relu(gate) * value")
    assert "the code of model.py" in run_in(fork, "train.py", max_iters=4)
    assert Path("run/code_until_step_000002/model.py").read_bytes() == (ROOT / "model.py").read_bytes()
    assert Path("run/code/model.py").read_bytes() == (fork / "model.py").read_bytes()
    finish(start(*flags(max_iters=1, overwrite=True)))
    assert [path.name for path in Path("run").glob("code*")] == ["code"]
    assert Path("run/code/model.py").read_bytes() == (ROOT / "model.py").read_bytes()
