"""What released versions stored still opens, and its runs go on as they would have.

Each folder of tests/fixtures holds runs that were stopped at step 4, their bins, and the losses that the same code
reached without a stop. They are never regenerated.
"""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, events, losses, snapshot

from harness.errors import UserError
from harness.settings import defaults
from sample import load
from train import train

COMMON = {"block_size": 16, "batch_size": 2, "eval_interval": 4, "eval_iters": 1, "log_interval": 1, "keep_last": 1}
COMMON |= {"compile": False, "device": "cpu", "max_iters": 8}
SHAPE = {"n_layer": 1, "n_head": 1, "n_embd": 8, "n_hidden": 8}
STREAM = {"source": "long.jsonl.xz", "tokenizer": "byte", "stream": True, "shard_tokens": 100, "val_fraction": 0.005}
BUDGET = {"source": "corpus.txt", "tokenizer": "char", "max_iters": None, "max_minutes": 5, "max_epochs": 0.19}
COMMANDS = {  # that made the runs in format_1_f687d67
    "lora": {"init_from": "base", "source": "french.txt", "lora_rank": 2},
    "lora_on_a_run": {"init_from": "first", "source": "french.txt", "lora_rank": 2},  # `first` has since been deleted
    "new_tokens": {"init_from": "base", "source": "french.txt", "extend_vocab": 10},
    "stream": SHAPE | STREAM,
    "budget": SHAPE | BUDGET,
}
HEADS = {"source": "corpus.txt", "tokenizer": "char", "n_layer": 1, "n_embd": 64, "n_hidden": 8}


def unpack(fixture, workspace):
    shutil.copytree(ROOT / "tests/fixtures" / fixture, workspace, dirs_exist_ok=True)


def assert_went_on(run, expected, slack=1e-4):
    assert [row["step"] for row in events(run, "resume")] == [4]
    assert losses(run) == pytest.approx(expected, abs=slack)


def stored(name):
    return json.loads(Path(name).read_text())


@pytest.mark.parametrize("name", COMMANDS)
def test_the_same_command_finishes_a_released_run(workspace, capsys, name):
    unpack("format_1_f687d67", workspace)
    result = train(COMMON | COMMANDS[name], out_dir=name)
    assert_went_on(name, stored("losses.json")[name])
    assert "after changes" not in capsys.readouterr().err
    assert train(COMMON | COMMANDS[name], out_dir=name) == result
    assert load(name).score("the wheel turns")["loss"] > 0


def test_a_released_adapter_opens_with_any_copy_of_its_base(workspace):
    unpack("format_1_f687d67", workspace)
    Path("base").rename("elsewhere")
    assert load("lora", init_from="elsewhere").score("the wheel turns")["loss"] > 0
    train(COMMON | COMMANDS["lora"], out_dir="lora", init_from="elsewhere")
    assert_went_on("lora", stored("losses.json")["lora"])


@pytest.mark.parametrize("by_resume", [False, True])
def test_a_run_keeps_the_defaults_of_its_own_release(workspace, capsys, by_resume):
    """Release 0.1.0 gave this width four heads, and other betas, momentum and warm-up."""
    unpack("format_1_heads", workspace)
    train({"init_from": "resume", "device": "cpu"} if by_resume else COMMON | HEADS, out_dir="heads")
    assert_went_on("heads", stored("losses.json")["heads"])
    assert "after changes" not in capsys.readouterr().err


def test_a_released_run_is_found_by_its_folder_and_an_edit_is_still_refused(workspace, monkeypatch):
    unpack("format_1_heads", workspace)
    Path("out").mkdir()
    Path("heads").rename("out/default")
    with pytest.raises(UserError, match="n_head 4 → 2"):
        train(COMMON | HEADS | {"n_head": 2})
    monkeypatch.setattr(defaults, "DEFAULT_STEPS", 1)
    assert train(COMMON | HEADS)["out_dir"] == "out/default"
    assert_went_on("out/default", stored("losses.json")["heads"])


def test_a_numbered_run_without_a_name_is_made_longer_but_never_deleted(workspace):
    unpack("format_1_heads", workspace)
    shutil.copytree("heads", "out/default")
    shutil.copytree("heads", "out/default-2")
    before = snapshot("out")
    assert train(COMMON | HEADS | {"learning_rate": 1e-4}, overwrite=True)["out_dir"] == "out/default-3"
    shutil.rmtree("out/default-3")
    assert snapshot("out") == before
    assert train(COMMON | HEADS | {"max_iters": 9})["out_dir"] == "out/default-2"


def test_the_first_releases_plain_run_resumes(workspace):
    unpack("format_1", workspace)
    train(out_dir="run", init_from="resume", device="cpu")
    assert_went_on("run", stored("losses.json"))


@pytest.mark.parametrize(("name", "slack"), [("sharded", 1e-4), ("chat", 1e-2)])  # its packed chats saw each other
@pytest.mark.parametrize("with_source", [True, False])
def test_the_first_releases_runs_go_on_from_their_own_bins(workspace, name, slack, with_source):
    unpack("format_1_more", workspace)
    if not with_source:
        Path("chats.jsonl").unlink()
        Path("corpus.txt").unlink()
    train(out_dir=name, init_from="resume", device="cpu")
    assert_went_on(name, stored(f"{name}.json"), slack)


READ_ANEW = {"titles_run": "titles", "rows_run": "rows.jsonl"}  # words in titles were splits; a field was left unread
READERS = COMMON | SHAPE | {"tokenizer": "char", "schedule": "constant", "warmup_iters": 0}


@pytest.mark.parametrize("name", READ_ANEW)
def test_a_released_run_finds_its_bins_though_its_source_now_reads_differently(workspace, name):
    unpack("format_1_readers", workspace)
    train(READERS, source=READ_ANEW[name], out_dir=name)
    assert_went_on(name, stored("losses.json")[name])


@pytest.mark.parametrize("name, cause", [("titles_run", "read differently"), ("rows_run", "in body")])
def test_without_those_bins_it_is_refused_with_the_way_on(workspace, name, cause):
    unpack("format_1_readers", workspace)
    shutil.rmtree("data")
    with pytest.raises(UserError, match=f"(?s){cause}.*--init_from={name}/checkpoints/step_000004"):
        train(READERS, source=READ_ANEW[name], out_dir=name)
    anew = train(COMMON, source="titles/the-long-road.txt", init_from="titles_run/checkpoints/step_000004", max_iters=1)
    assert anew["steps"] == 1


def test_the_flag_that_reads_a_file_as_before_lets_its_run_go_on(workspace):
    unpack("format_1_readers", workspace)
    shutil.rmtree("data")
    train(READERS, source="rows.jsonl", fields="unused=body", out_dir="rows_run")
    assert_went_on("rows_run", stored("losses.json")["rows_run"])
