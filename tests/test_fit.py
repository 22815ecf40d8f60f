"""Each way of saving memory or time, against the plain run."""

import errno
import itertools
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from corpora import chats, save
from helpers import assert_same_run, events, finish, flags, losses, random_model, saved_steps, start, tensors
from test_resume import stop_at

import data
from harness import fitting, memory
from harness.checkpoints import saving
from harness.errors import UserError
from harness.report.logger import Report
from train import train

WAYS = [{"micro_batch_size": 1}, {"recomputed_blocks": 1}, {"offload_optimizer": True}]
WAYS += [{"offload_optimizer": True, "optimizer": "adamw"}]


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_a_way_of_fitting_learns_what_the_plain_run_does(tiny, way):
    train(tiny(out_dir="plain", max_iters=6, optimizer=way.get("optimizer", "muon")))
    train(tiny(max_iters=6, **way))
    last = "checkpoints/step_000006"
    slack = 2e-4 if "micro_batch_size" in way else 0  # which sums in another order
    torch.testing.assert_close(tensors(f"run/{last}"), tensors(f"plain/{last}"), atol=slack, rtol=slack)


def test_less_memory_takes_the_cheapest_means_first_and_then_says_what_would_fit(tiny, monkeypatch):
    monkeypatch.setitem(memory.RUNTIME, "cpu", 0)
    settings = {"n_layer": 4, "block_size": 512, "n_embd": 64, "tokenizer": "byte", "dry_run": True}
    room = train(tiny(**settings))["memory_gb"] + 0.001
    ways = []
    while True:
        plan = train(tiny(memory_gb=room, **settings))
        if plan["memory_gb"] > room:
            break
        ways.append((plan["fitted"]["micro_batch_size"], plan["fitted"]["recomputed_blocks"]))
        assert plan["tokens_per_step"] == 4 * 512
        room -= 0.001
    assert list(dict.fromkeys(ways))[:4] == [(4, 0), (2, 0), (1, 0), (1, 1)]
    with pytest.raises(UserError, match="will not fit.*\n.*--block_size=256"):
        train(tiny(memory_gb=room, **settings | {"dry_run": False}))
    assert not Path("run/metrics.jsonl").exists()


def test_the_choice_is_stored_and_a_larger_machine_resumes_with_it(tiny, monkeypatch):
    settings = {"dropout": 0.1, "block_size": 128, "n_embd": 64, "max_iters": 6}
    train(tiny(out_dir="whole", micro_batch_size=2, **settings))
    needed = train(tiny(dry_run=True, micro_batch_size=2, **settings))["memory_gb"] * 1e9
    with monkeypatch.context() as patch:
        patch.setattr(fitting, "memory_bytes", lambda device: needed + 1e6)
        stop_at(3, tiny(gradient_accumulation_steps=None, **settings), patch, passes=2)
    train(tiny(**settings))
    assert [row["settings"]["micro_batch_size"] for row in events("run", "start")] == [2, 2]
    assert_same_run("run", "whole")


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_processes_that_accumulate_in_bf16_learn_as_one_pass_does(tiny, compiled):
    settings = {"dtype": "bfloat16", "batch_size": 8, "max_iters": 6, "optimizer": "adamw", "n_layer": 2}
    train(tiny(out_dir="plain", **settings))
    finish(start(*flags(**settings, micro_batch_size=1, compile=compiled), ranks=2))
    norms = [[row["grad_norm"] for row in events(run, "step")] for run in ("run", "plain")]
    assert len(norms[0]) == 6 and norms[0] == pytest.approx(norms[1], rel=0.02)


def documents_of(lengths):
    """Where the chats lie in rows that hold chats of these lengths."""
    rows = []
    for row_lengths in lengths:
        starts = np.concatenate([np.arange(length) == 0 for length in row_lengths])
        tokens = np.zeros(len(starts))
        rows.append(data.Row(tokens, tokens, starts))
    return data.find_documents(rows)


def plain_varlen(q, k, v, bounds, key_bounds, longest, longest_key, window_size, enable_gqa=True):
    """What torch documents for varlen_attn, a document at a time."""
    assert bounds.dtype == torch.int32 and bounds.equal(key_bounds) and bounds.diff().max() == longest == longest_key
    left, right = window_size
    outputs = []
    for first, end in itertools.pairwise(bounds.tolist()):
        lag = torch.arange(end - first)[:, None] - torch.arange(end - first)
        mask = (lag >= -right) & ((lag <= left) | (left < 0))
        heads = [x[first:end].transpose(0, 1) for x in (q, k, v)]
        outputs.append(F.scaled_dot_product_attention(*heads, mask, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("arch", ["gpt", "gpt2", "jirack"])
@pytest.mark.parametrize("flash", [False, True])
def test_a_packed_chat_gets_the_logits_that_it_has_alone(monkeypatch, arch, flash):
    model = random_model(arch, n_kv_head=2)
    ids = torch.randint(50, (2, 40))
    lengths = [[3, 30, 7], [39, 1]]
    alone = []
    for row, row_lengths in zip(ids, lengths, strict=True):
        alone.append(torch.cat([model(chat[None])[0] for chat in row.split(row_lengths)]))
    whole = model(ids)
    if flash:
        monkeypatch.setattr("model.can_use_flash", lambda q: True)
        monkeypatch.setattr("model.varlen_attn", plain_varlen)
    packed = model(ids, documents=documents_of(lengths))
    torch.testing.assert_close(packed, torch.stack(alone), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model(ids), whole, atol=1e-4, rtol=1e-4)


def test_the_loss_on_chats_does_not_depend_on_how_they_are_packed(tiny, workspace):
    source = save(workspace / "chats.jsonl", chats(40))
    shared = {"source": source, "tokenizer": "byte", "val_fraction": 0.3, "eval_iters": 0}
    train(tiny(block_size=600, **shared))

    def score(block_size):
        settings = {"init_from": "run", "out_dir": f"scored{block_size}", "eval_only": True, "block_size": block_size}
        return train(tiny(**shared | settings))["val_loss"]

    assert score(300) == pytest.approx(score(600), abs=1e-5)


def test_training_goes_on_while_a_checkpoint_is_written_and_it_holds_its_own_step(tiny, monkeypatch):
    moved_on = threading.Event()
    write_folder = saving.write_folder

    def slow(*args):
        assert threading.current_thread() is threading.main_thread() or moved_on.wait(60)
        return write_folder(*args)

    def watch(report, loss):
        if report.progress.step == 13:
            moved_on.set()

    train(tiny(out_dir="whole"))
    monkeypatch.setattr(saving, "write_folder", slow)
    monkeypatch.setattr(Report, "watch_loss", watch)
    train(tiny())
    first = "checkpoints/step_000010"
    torch.testing.assert_close(tensors(f"run/{first}"), tensors(f"whole/{first}"), atol=0, rtol=0)
    assert [row["step"] for row in events("run", "save")] == [10, 20]


def test_a_write_that_fails_in_the_background_ends_the_run_soon(tiny, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(saving, "rotate", full)
    with pytest.raises(OSError, match="No space"):
        train(tiny(max_iters=2000, save_interval=1000, eval_interval=0, save_minutes=1e-3))
    assert len(losses("run")) < 1000


@pytest.mark.parametrize(("minutes", "steps"), [(1e-9, [1, 2, 3, 4]), (99, [4])])
def test_save_minutes_takes_the_place_of_saving_at_evaluations(tiny, minutes, steps):
    train(tiny(save_minutes=minutes, max_iters=4, eval_interval=2, keep_last=0))
    assert saved_steps("run") == steps


@pytest.mark.parametrize(
    ("changes", "steps"),
    [({}, [2, 4, 6]), ({"learning_rate": 0.0}, [6]), ({"save_interval": 3}, [3, 6]), ({"save_minutes": 99}, [6])],
    ids=str,
)
def test_saving_only_the_best_gives_way_to_save_interval_and_save_minutes(tiny, changes, steps):
    train(tiny(always_save_checkpoint=False, max_iters=6, eval_interval=2, keep_last=0, **changes))
    assert saved_steps("run") == steps
