"""Stops, faults and changes of mind, each against a run that was never interrupted."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from helpers import assert_same_run, events, losses, saved_steps, snapshot, tensors, write_corpus

import data
import model
from harness import files
from harness.checkpoints import migrate
from harness.checkpoints import tensors as tensor_files
from harness.checkpoints.models import find_model
from harness.errors import RunError, Stopped, UserError, explain
from train import train


def after_calls(monkeypatch, owner, name, calls, action):
    """Do `action` just before a function's call of that number."""
    original, seen = getattr(owner, name), []

    def counted(*args, **options):
        seen.append(1)
        if len(seen) == calls:
            action()
        return original(*args, **options)

    monkeypatch.setattr(owner, name, counted)


def terminate():
    signal.raise_signal(signal.SIGTERM)


def stop_at(step, cfg, monkeypatch, passes=1):
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        after_calls(
            patch, data.Corpus, "batch", step * (cfg.get("gradient_accumulation_steps") or passes) + 1, terminate
        )
        train(cfg)
    assert saved_steps(cfg["out_dir"])[-1] == step


def poison(monkeypatch, positions):
    """Make the loss of the batches that start at these rows NaN."""
    batch, forward, state = data.Corpus.batch, model.Transformer.forward, {}

    def noted_batch(self, start, size):
        state["bad"] = start in positions
        return batch(self, start, size)

    def spoilt_loss(self, *args, **options):
        output = forward(self, *args, **options)
        return {"loss": output["loss"] * torch.nan} if self.training and state["bad"] else output

    monkeypatch.setattr(data.Corpus, "batch", noted_batch)
    monkeypatch.setattr(model.Transformer, "forward", spoilt_loss)


@pytest.mark.parametrize(
    "changes",
    [
        *({"arch": arch} for arch in model.PRESETS),
        {"optimizer": "adamw", "token_shift": 2, "bigram_rows": 31, "activation_checkpointing": True},
        {"dtype": "float16", "learning_rate": 0.05},
        {"stream": True, "shard_tokens": 200},
    ],
    ids=str,
)
def test_resume_matches_uninterrupted_run(tiny, monkeypatch, changes):
    changes = changes | {"dropout": 0.1, "gradient_accumulation_steps": 2, "max_chars": 1500}  # two epochs
    train(tiny(out_dir="whole", **changes))
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        after_calls(patch, torch.Tensor, "backward", 15, terminate)  # between the two halves of a step
        train(tiny(**changes))
    assert 0 < saved_steps("run")[-1] < 10
    shutil.rmtree("data")  # as on a new machine
    train(tiny(**changes))
    assert_same_run("run", "whole")
    scalers = [
        json.loads(Path(run, "checkpoints/step_000020/state.json").read_text())["scaler"] for run in ("run", "whole")
    ]
    assert scalers[0] == scalers[1]


@pytest.mark.parametrize(
    "work", [(data.FixedRows, "batch", 6), (model.Cache, "__init__", 2)], ids=["evaluating", "sampling"]
)
def test_an_evaluation_cut_short_is_done_again(tiny, monkeypatch, work):
    changes = {"prompts": ["the"], "sample_interval": 10, "max_new_tokens": 5}
    train(tiny(out_dir="whole", **changes))
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        after_calls(patch, *work, terminate)
        train(tiny(**changes))
    assert saved_steps("run") == [10] and len(events("run", "sample")) == 1
    train(tiny(**changes))
    assert_same_run("run", "whole")


def test_a_second_signal_does_not_cut_the_save_short(tiny, monkeypatch):
    after_calls(monkeypatch, tensor_files, "write_safetensors", 3, terminate)  # best/, then the checkpoint's two
    stop_at(7, tiny(), monkeypatch)
    assert files.is_whole(Path("run/checkpoints/step_000007"))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 2 // 3] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("optimizer-*", flip_a_bit),
        ("model-*", lambda path: os.truncate(path, 100)),
        ("state.json", flip_a_bit),
        ("tokenizer.json", Path.unlink),
        ("sha256.json", flip_a_bit),
    ],
)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(tiny, monkeypatch, capsys, name, damage):
    train(tiny(out_dir="whole"))
    stop_at(13, tiny(), monkeypatch)
    damage(next(Path("run/checkpoints/step_000013").glob(name)))
    assert find_model("run").folder.name == "step_000010"
    capsys.readouterr()
    train(tiny())
    assert "step_000013 is damaged" in capsys.readouterr().err
    assert [row["step"] for row in events("run", "resume")] == [10]
    assert_same_run("run", "whole")


def test_with_every_checkpoint_damaged_the_run_never_starts_again(tiny, monkeypatch):
    stop_at(13, tiny(), monkeypatch)
    for path in Path("run").glob("checkpoints/*/model-*"):
        flip_a_bit(path)
    before = snapshot("run")
    for _ in range(2):
        with pytest.raises(RunError, match="every checkpoint"):
            train(tiny())
    assert snapshot("run") == before


def test_a_full_disk_is_named_and_the_last_checkpoint_survives(tiny, monkeypatch):
    def no_space():
        raise OSError(errno.ENOSPC, "No space left on device")

    train(tiny(out_dir="whole", eval_interval=0, save_interval=5, keep_last=1))
    with monkeypatch.context() as patch, pytest.raises(OSError) as caught:
        after_calls(patch, tensor_files, "write_safetensors", 5, no_space)
        train(tiny(eval_interval=0, save_interval=5, keep_last=1))
    assert "disk is full" in explain(caught.value)[0]
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step_000005"]
    train(tiny(eval_interval=0, save_interval=5, keep_last=1))
    assert_same_run("run", "whole")


@pytest.mark.parametrize("renames", [1, 2, 3])
def test_a_folder_being_replaced_is_never_lost(workspace, monkeypatch, renames):
    def write(text):
        files.draft_of(Path("best")).mkdir()
        (files.draft_of(Path("best")) / "file").write_text(text)
        files.publish(Path("best"))

    write("old")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        after_calls(patch, Path, "rename", renames, lambda: 1 / 0)
        write("new")
    files.recover(workspace, "best")
    assert Path("best/file").read_text() == ("new" if renames == 3 else "old") and not list(workspace.glob(".*"))


def test_checkpoints_rotate_and_the_last_step_is_on_disk(tiny):
    train(tiny(max_iters=19, save_interval=4))
    assert saved_steps("run") == [12, 16, 19]


def test_a_finished_run_says_so_and_changes_nothing_until_it_is_lengthened(tiny, capsys):
    changes = {"schedule": "constant", "dropout": 0.1}
    result, before = train(tiny(**changes)), snapshot("run")
    assert train(tiny(**changes)) == result and snapshot("run") == before
    assert "already finished" in capsys.readouterr().err
    train(tiny(max_iters=30, **changes))
    assert "max_iters 20 → 30" in capsys.readouterr().err
    train(tiny(out_dir="whole", max_iters=30, **changes))
    assert_same_run("run", "whole")


def test_init_from_resume_needs_only_the_folder(tiny, monkeypatch):
    train(tiny(out_dir="whole"))
    stop_at(7, tiny(), monkeypatch)
    train(out_dir="run", init_from="resume", device="cpu")
    assert_same_run("run", "whole")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_layer": 3}, "n_layer 2 → 3"),
        ({"n_layer": None}, "n_layer 2 → 4"),
        ({"arch": "llama"}, "arch gpt → llama"),
        ({"block_size": 8}, "block_size 16 → 8"),
        ({"optimizer": "adamw"}, "optimizer muon → adamw"),
        ({"tokenizer": "byte"}, "tokenizer char → byte"),
        ({"source": "other.txt"}, "source corpus.txt → other.txt"),
    ],
)
def test_resuming_with_another_model_or_corpus_is_refused_by_key(tiny, changes, message):
    write_corpus(Path("other.txt"), seed=1)
    train(tiny(max_iters=2))
    before = snapshot("run")
    with pytest.raises(UserError, match=message):
        train(tiny(**changes))
    assert snapshot("run") == before


def test_a_corpus_is_known_by_its_tokens_and_not_by_its_path(tiny, monkeypatch):
    train(tiny(out_dir="whole", tokenizer="unigram300"))
    stop_at(7, tiny(tokenizer="unigram300"), monkeypatch)
    Path("corpus.txt").rename("moved.txt")
    write_corpus(Path("corpus.txt"), seed=1)
    with pytest.raises(UserError, match="source has changed"):
        train(tiny(tokenizer="unigram300"))
    train(tiny(tokenizer="unigram300", source="moved.txt", data_dir="elsewhere"))
    assert_same_run("run", "whole")


def test_a_budget_of_tokens_survives_a_change_of_batch(tiny, monkeypatch, capsys):
    budget = {"max_iters": None, "total_tokens": 20 * 64}
    stop_at(8, tiny(**budget), monkeypatch)
    result = train(tiny(batch_size=8, **budget))
    assert (result["steps"], result["tokens"]) == (14, 20 * 64)
    assert "batch_size 4 → 8" in capsys.readouterr().err


def test_overwrite_removes_only_what_nanomill_wrote(tiny):
    train(tiny(export_interval=10))
    mine = [Path("run/notes.txt"), Path("run/checkpoints/mine.txt"), Path("run/export/keep/config.json")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    before = snapshot("run")
    with pytest.raises(UserError):
        train(tiny(overwrite=True, source="typo.txt"))
    assert snapshot("run") == before
    train(tiny(overwrite=True, n_layer=1, max_iters=3))
    assert saved_steps("run") == [3] and len(losses("run")) == 3 and not Path("run/export/final").exists()
    assert all(path.read_text() == "mine" for path in mine)


def test_flags_beat_the_settings_that_resume_inherits(tiny):
    train(tiny(max_iters=2, dropout=0.1, activation_checkpointing=True))
    resume = {"out_dir": "run", "init_from": "resume", "device": "cpu", "max_iters": 3, "dropout": 0}
    params = train(**resume)["params"]
    settings = events("run", "start")[-1]["settings"]
    assert (settings["dropout"], settings["activation_checkpointing"]) == (0, True)
    assert train(**resume, dry_run=True, vocab_size=27)["params"] == params


def test_overwrite_spares_the_model_it_starts_from_and_folders_of_the_users(tiny):
    train(tiny(max_iters=2))
    with pytest.raises(UserError, match="would delete run/final"):
        train(tiny(overwrite=True, init_from="run/final"))
    Path("other/best").mkdir(parents=True)
    with pytest.raises(UserError, match="did not write other/best"):
        train(tiny(overwrite=True, out_dir="other"))


def test_a_run_that_died_before_its_first_checkpoint_keeps_its_best_model(tiny, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        after_calls(patch, data.Corpus, "batch", 13, lambda: 1 / 0)
        train(tiny(save_interval=15))
    reached = tensors("run/best")
    train(tiny(save_interval=15))
    assert "starts again" in capsys.readouterr().err and len(losses("run")) == 20
    torch.testing.assert_close(tensors("run/best_at_step_000010"), reached, atol=0, rtol=0)


def test_an_evaluation_that_fails_costs_no_steps(tiny, monkeypatch):
    after_calls(monkeypatch, data.FixedRows, "batch", 5, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(tiny())
    assert saved_steps("run") == [10]


def test_a_finished_model_without_checkpoints_is_not_trained_over(tiny):
    train(tiny(max_iters=2))
    shutil.rmtree("run/checkpoints")
    with pytest.raises(UserError, match="--overwrite"):
        train(tiny())


def test_a_non_finite_step_is_skipped_and_leaves_no_trace_in_the_weights(tiny, monkeypatch):
    batch = data.Corpus.batch
    with monkeypatch.context() as patch:  # the oracle never meets those rows
        patch.setattr(data.Corpus, "batch", lambda self, start, size: batch(self, start + 8 * (start >= 20), size))
        train(tiny(out_dir="spared"))
    poison(monkeypatch, {20, 24})
    train(tiny())
    assert [(row["step"], row["position"], row["loss"]) for row in events("run", "skip")] == [
        (5, 20, None),
        (5, 24, None),
    ]
    last = "checkpoints/step_000020"
    torch.testing.assert_close(tensors(f"run/{last}"), tensors(f"spared/{last}"), atol=0, rtol=0)


def test_max_skips_in_a_row_end_the_run_and_keep_the_last_checkpoint(tiny, monkeypatch):
    poison(monkeypatch, {8, 12, *range(56, 1000)})
    with pytest.raises(RunError, match="3 steps in a row"):
        train(tiny(max_skips=3))
    assert len(events("run", "skip")) == 5 and saved_steps("run") == [10] and not Path("run/final").exists()


def test_weights_that_are_not_finite_are_never_saved(tiny):
    with pytest.raises(RunError):
        train(tiny(vector_lr=1e39, token_shift=1, save_interval=1, eval_interval=1))
    assert tensors("run/best")
    for folder in [Path("run/best"), *Path("run").glob("checkpoints/*")]:
        assert all(tensor.isfinite().all() for tensor in tensors(folder).values())


def test_a_later_format_is_refused_by_name(tiny):
    train(tiny(max_iters=1))
    config = Path("run/final/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format": migrate.FORMAT + 1}))
    with pytest.raises(UserError, match="Upgrade nanomill"):
        find_model("run/final")


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "NAdam", "RMSprop", "Adagrad", "Rprop", "ASGD"])
def test_a_stock_optimizer_is_scheduled_and_resumes_exactly(tiny, monkeypatch, name):
    def build(model, cfg):
        made.append(getattr(torch.optim, name)(model.parameters(), lr=0.01))
        return made[-1]

    made = []
    monkeypatch.setattr("train.build_optimizer", build)
    train(tiny(out_dir="whole", max_iters=10))
    stop_at(4, tiny(max_iters=10), monkeypatch)
    train(tiny(max_iters=10))
    assert_same_run("run", "whole")
    assert made[-1].param_groups[0]["lr"] == pytest.approx(0.01 / 6)  # the last of six steps of decay
