"""An edit never gets the old answer, and nanomill never touches what is the user's."""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TINY, assert_same_run, events, flags, losses, saved_steps, snapshot, tensors
from test_resume import flip_a_bit, stop_at

import sample
import train as train_module
from harness import errors
from harness.checkpoints.models import find_model
from harness.errors import UserError
from harness.files import lock_folder
from harness.report import metrics
from harness.runs import code
from train import train

pytestmark = pytest.mark.usefixtures("workspace")


def config(**changes):
    settings = TINY | {"out_dir": None, "max_iters": 4} | changes
    Path("mine.py").write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()))
    return "mine.py"


def edit_code(monkeypatch):
    read = code.read_source
    monkeypatch.setattr(code, "read_source", lambda name: read(name) + b"\nEDITED = 1\n" * (name == "model.py"))


def put(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    return lambda: all(Path(name).read_text() == "mine" for name in names)


@pytest.mark.parametrize(
    "edit", [{"learning_rate": 0.01}, {"n_layer": 1}, {"max_iters": 3}, {"batch_size": 2}], ids=str
)
def test_an_edited_config_trains_in_a_new_folder_and_each_version_keeps_its_result(capsys, edit):
    first, before = train(config()), snapshot("out/mine")
    second = train(config(**edit))
    assert second["out_dir"] == "out/mine-2" and second["val_loss"] != first["val_loss"]
    assert f"finished: {next(iter(edit))} " in capsys.readouterr().err
    assert train(config(**edit)) == second and train(config()) == first and snapshot("out/mine") == before


def test_what_does_not_affect_learning_is_no_edit():
    first = train(config())
    same = {"log_interval": 2, "n_kv_head": 2, "batch_size": 2, "gradient_accumulation_steps": 2, "data_dir": "other"}
    assert train(config(**same)) == first


def test_a_config_made_in_code_is_held_to_the_same_rule(tiny):
    folders = [train(tiny(out_dir=None, max_iters=2, seed=seed))["out_dir"] for seed in (1, 2, 1)]
    assert folders == ["out/default", "out/default-2", "out/default"]


def test_with_out_dir_set_an_edit_is_refused_by_name(tiny, monkeypatch):
    train(tiny(max_iters=2))
    before = snapshot("run")
    with pytest.raises(UserError, match="weight_decay 0.0 → 0.1"):
        train(tiny(max_iters=2, weight_decay=0.1))
    edit_code(monkeypatch)
    with pytest.raises(UserError, match="the code of model.py"):
        train(tiny(max_iters=2))
    assert snapshot("run") == before


def test_a_run_that_is_unfinished_or_made_longer_goes_on_with_a_warning(tiny, monkeypatch, capsys):
    stop_at(2, tiny(out_dir="out/mine", max_iters=4), monkeypatch)
    edit_code(monkeypatch)
    assert train(config(weight_decay=0.1))["out_dir"] == "out/mine"
    assert "weight_decay 0.0 → 0.1, the code of model.py" in capsys.readouterr().err
    assert train(config(weight_decay=0.2, max_iters=6))["out_dir"] == "out/mine"
    assert [row["step"] for row in events("out/mine", "resume")] == [2, 4]


def test_overwrite_and_rotation_spare_another_trainers_checkpoints(tiny):
    intact = put("run/checkpoints/step_1000/model.pt", "run/checkpoints/step_000002/notes.txt")
    train(tiny(max_iters=6, save_interval=2, keep_last=1))
    train(tiny(max_iters=4, overwrite=True))
    assert intact() and saved_steps("run") == [4]


@pytest.mark.parametrize(
    "name",
    [
        "metrics.jsonl",
        "result.json",
        "loss.png",
        "record.json",
        "code/mine.py",
        "export/final/config.json",
        "final/a.txt",
    ],
)
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_folder_with_the_users_files_of_our_names_is_refused(tiny, name, overwrite):
    intact = put(name)
    with pytest.raises(UserError, match=f"did not write {name.partition('/')[0]}"):
        train(tiny(out_dir=".", overwrite=overwrite))
    assert intact()


def test_files_added_to_a_runs_folders_survive_extending_and_overwriting(tiny):
    before = put("run/export/final/thesis.txt")
    train(tiny(max_iters=2, export_interval=2))
    after = put("run/final/README.md", "run/export/final/model.gguf", "run/best/notes/a.txt", "run/code/mine.py")
    train(tiny(max_iters=4, export_interval=2))
    assert before() and after() and json.loads(Path("run/final/config.json").read_text())["step"] == 4
    train(tiny(max_iters=1, overwrite=True))
    assert before() and after() and not Path("run/export/final/config.json").exists()


def test_a_loss_that_blows_up_keeps_the_checkpoint_from_before(tiny, monkeypatch, capsys):
    settings = {"max_iters": 30, "save_interval": 2, "keep_last": 2, "schedule": "constant"}
    assert not train(tiny(out_dir="calm", **settings))["diverged"] and "diverged" not in capsys.readouterr().err
    monkeypatch.setattr(train_module, "schedule", lambda cfg, step: 1000 if step >= 11 else 1)
    assert train(tiny(**settings))["diverged"] and saved_steps("run") == [10, 28, 30]
    assert "run/checkpoints/step_000010 and run/best" in capsys.readouterr().err


def test_a_damaged_final_is_named_and_rebuilt(tiny, capsys):
    result, whole = train(tiny()), tensors("run/final")
    flip_a_bit(next(Path("run/final").glob("model-*")))
    with pytest.raises(UserError, match="run/final is damaged"):
        find_model("run/final")
    assert find_model("run").folder.name == "step_000020" and "run/final is damaged" in capsys.readouterr().err
    assert train(tiny())["val_loss"] == result["val_loss"]
    torch.testing.assert_close(tensors(find_model("run/final").folder), whole, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["config.json", "tokenizer_info.json", "model-000-000.safetensors"])
def test_a_run_resumes_without_a_file_of_best(tiny, monkeypatch, capsys, name):
    train(tiny(out_dir="whole"))
    stop_at(13, tiny(), monkeypatch)
    Path("run/best", name).unlink()
    train(tiny())
    assert f"run/best is damaged: {name}" in capsys.readouterr().err
    assert_same_run("run", "whole")


def test_a_run_outlives_the_reader_of_its_output():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, ROOT / "train.py", *flags()], **pipes) as process:
        process.stdout.readline()
        process.stdout.close()
    assert process.returncode == 0 and len(losses("run")) == 20


def test_a_read_only_folder_is_the_users_mistake():
    assert errors.explain(OSError(errno.EROFS, "Read-only file system", "run")) == (
        "error: cannot use run: Read-only file system.\nCheck the path and its permissions.",
        2,
    )


def test_a_file_system_without_flock_or_folder_fsync_works(tiny, monkeypatch):
    def no_flock(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def files_only(descriptor, fsync=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        fsync(descriptor)

    monkeypatch.setattr("fcntl.flock", no_flock)
    monkeypatch.setattr(os, "fsync", files_only)
    assert train(tiny(max_iters=2))["steps"] == 2
    with lock_folder(Path("run")), pytest.raises(UserError, match="delete run/.lock"):
        train(tiny())


def test_a_long_log_is_rewound_and_plotted_in_flat_memory():
    peaks, path = [], Path("metrics.jsonl")
    for steps in (1500, 15_000):
        path.write_bytes(b"".join(metrics.line({"event": "step", "step": n, "x": "x" * 3000}) for n in range(steps)))
        tracemalloc.start()
        metrics.rewind(path, steps - 11, 0, True)
        assert len(metrics.read_rows(path, thinned=True)) > 500
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(metrics.read_rows(path)) == steps - 10
    assert peaks[1] < 2 * peaks[0]


def test_escape_codes_in_a_sample_stay_text(tiny, monkeypatch, capsys):
    text = "\x1b[2J\x9b\x07é\n"
    monkeypatch.setattr(sample.Sampler, "complete", lambda self, ids: [text])
    train(tiny(max_iters=1, prompts=["the"]))
    assert sample.show(iter([[text, text]])) == text == events("run", "sample")[0]["text"]
    for shown in (*capsys.readouterr(), Path("run/metrics.jsonl").read_text(encoding="utf-8")):
        assert "\\u001b[2J\\u009b\\u0007é" in shown and not set(shown) & set("\x1b\x9b\x07")


def test_settings_that_an_imported_model_overrules_are_warned_of(tiny, capsys):
    train(tiny(out_dir="base", max_iters=1))
    train(tiny(init_from="base", tokenizer="byte", block_size=32, max_iters=1))
    said = capsys.readouterr().err
    assert "ignoring tokenizer=byte" in said and "block_size=32 is beyond the 16 positions" in said


def test_tensorboard_shows_each_step_once_after_steps_are_done_again(tiny, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cfg = tiny(tensorboard=True, prompts=["the"], max_new_tokens=3, sample_interval=6)
    stop_at(13, cfg, monkeypatch)
    shutil.rmtree("run/checkpoints/step_000013")
    train(cfg)
    board = EventAccumulator("run/tensorboard", purge_orphaned_data=False).Reload()
    for event, key in [("step", "loss"), ("eval", "val_loss")]:
        logged = {row["step"]: row[key] for row in events("run", event)}
        assert [point.step for point in board.Scalars(key)] == list(logged)
        assert [point.value for point in board.Scalars(key)] == pytest.approx(list(logged.values()))
    assert [point.step for point in board.Tensors("samples/the/text_summary")] == [0, 6, 12, 18, 20]


def test_wandb_hears_of_a_failure_and_of_steps_that_are_done_again(tiny, monkeypatch):
    from unittest.mock import Mock

    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    stop_at(13, tiny(wandb_log=True), monkeypatch)
    shutil.rmtree("run/checkpoints/step_000013")
    train(tiny(wandb_log=True))
    session = wandb.init.return_value
    assert [call.kwargs["exit_code"] for call in session.finish.call_args_list] == [1, 0]
    assert not any("step" in call.kwargs for call in session.log.call_args_list)  # wandb would drop one that goes back
    assert [call.args[0]["step"] for call in session.log.call_args_list if "loss" in call.args[0]] == [
        *range(1, 14),
        *range(11, 21),
    ]
