"""The recipes of docs/hacking.md, applied to a copy of the source and run."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, assert_same_run, events, finish, flags, losses, start, tensors

from train import train

PAGE = (ROOT / "docs/hacking.md").read_text(encoding="utf-8")
SECTIONS = PAGE.split("\n### ")[1:]
RECIPES = {text.partition("\n")[0]: re.search(r"```diff\n(.*?)```", text, re.DOTALL)[1] for text in SECTIONS}
LAST = "checkpoints/step_000020"
# One process does it all, since importing torch takes longer than a run. It stops in the middle of the eighth step.
STOP_AND_RESUME = """
import signal, sys, torch, train
from harness.errors import Stopped
cfg, backward, calls = train.parse_train_args().flags, torch.Tensor.backward, []
train.train(cfg, out_dir="start", max_iters=0)
train.train(cfg, out_dir="whole")
def interrupted(*args):
    calls.append(1)
    if len(calls) == 15:
        signal.raise_signal(signal.SIGTERM)
    backward(*args)
torch.Tensor.backward = interrupted
try:
    train.train(cfg)
    sys.exit("it never stopped")
except Stopped:
    train.train(cfg)
"""


def idea():
    """The edit that the page follows to its verdict."""
    return re.search(r"```diff\n(.*?)```", PAGE, re.DOTALL)[1]


def edited_copy(*recipes):
    fork = Path("fork").resolve()
    for name in ("harness", "prepare", "config", "tools"):
        shutil.copytree(ROOT / name, fork / name)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, fork)
    for hunk in re.split(r"(?m)^# ", "".join(recipes))[1:]:
        name, *lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
        text = (fork / name.strip()).read_text(encoding="utf-8")
        assert text.count(old) == 1, old
        (fork / name.strip()).write_text(text.replace(old, new), encoding="utf-8")
    (fork / "driver.py").write_text(STOP_AND_RESUME)
    return fork


def run_in(fork, script, ranks=1, **changes):
    return finish(start(*flags(**changes), script=fork / script, ranks=ranks, env={"PYTHONPATH": str(fork)}))


def check_parameter(output, start, end, plain):
    assert start["model/blocks.1.gain"].tolist() == [1] != end["model/blocks.1.gain"].tolist()
    assert "optimizer/blocks.1.gain.exp_avg" in end and losses("run")[:2] == pytest.approx(plain()[:2], abs=1e-5)


def check_buffer(output, start, end, plain):
    assert start["model/usual"].eq(0.5).all() and end["model/usual"].ne(0.5).all()


def check_embedding(output, start, end, plain):
    assert start["model/parity.weight"].std() == pytest.approx(1, abs=0.3) and "optimizer/parity.weight.exp_avg" in end


def check_frozen(output, start, end, plain):
    assert start["model/embed"].equal(end["model/embed"]) and not any("optimizer/embed" in name for name in end)


def check_optimizer(output, start, end, plain):
    assert end["optimizer/head.momentum_buffer"].any() and losses("run")[-1] < 0.7 * losses("run")[0]


def check_z_loss(output, start, end, plain):
    [first, *_], uniform = events("run", "step"), events("run", "eval")[0]["val_loss"]  # the head starts at zero
    assert first["z_loss"] == pytest.approx(1e-4 * uniform**2) and ", z_loss 0.001" in output
    assert first["loss"] == pytest.approx(uniform + first["z_loss"]) and uniform == pytest.approx(plain()[0])


def check_other_loss(output, start, end, plain):
    [first, *_] = events("run", "step")
    assert first["size_loss"] == pytest.approx(5e-3, rel=0.3)  # embeddings start at unit scale, around 2
    assert first["loss"] == pytest.approx(plain()[0] + first["size_loss"])


def check_metric(output, start, end, plain):
    assert events("run", "step")[-1]["embed_norm"] == pytest.approx(end["model/embed"].norm().item(), rel=1e-5)


def check_setting(output, start, end, plain):
    assert json.loads(Path("run/final/config.json").read_text())["model"]["embed_scale"] == 2
    assert losses("run")[5] != pytest.approx(plain()[5], abs=1e-3)


def check_activation(output, start, end, plain):
    assert losses("run")[5] != pytest.approx(plain()[5], abs=1e-4)


CHECKS = [check_parameter, check_buffer, check_embedding, check_frozen, check_optimizer, check_z_loss]
CHECKS += [check_other_loss, check_metric, check_setting, check_activation]


@pytest.mark.parametrize(("title", "check"), list(zip(RECIPES, CHECKS, strict=True)), ids=list(RECIPES))
def test_a_recipe_does_what_the_manual_says_and_resumes_exactly(tiny, title, check):
    def plain():
        train(tiny(out_dir="plain", gradient_accumulation_steps=2))
        return losses("plain")

    setting = {"embed_scale": 2} if check is check_setting else {}
    output = run_in(edited_copy(RECIPES[title]), "driver.py", gradient_accumulation_steps=2, **setting)
    assert [row["step"] for row in events("run", "resume")] == [7]
    assert_same_run("run", "whole")
    check(output, tensors("start/final"), tensors(f"run/{LAST}"), plain)


def test_a_new_parameter_in_a_pretrained_model_starts_from_its_own_value(tiny):
    first = train(tiny(out_dir="base"))
    scalar = RECIPES["A parameter"].replace("torch.ones(1)", "torch.tensor(1.0)")
    output = run_in(edited_copy(scalar), "train.py", init_from="base", tokenizer=None, max_iters=3)
    assert "own values: blocks.*.gain" in output and events("run", "eval")[0]["val_loss"] == first["val_loss"]
    assert "optimizer/blocks.0.gain.exp_avg" in tensors("run/checkpoints/step_000003")


@pytest.mark.parametrize(
    ("ranks", "changes", "left_out"),
    [
        (2, {"fsdp": True}, "Another optimizer"),
        pytest.param(2, {"fsdp": True}, "A frozen weight", marks=pytest.mark.slow),
        pytest.param(2, {}, "A frozen weight", marks=pytest.mark.slow),
        pytest.param(1, {"compile": True}, "Another optimizer", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_recipes_together_shard_and_compile(workspace, ranks, changes, left_out):
    recipes = [text.replace("ones(1)", "tensor(1.0)") for title, text in RECIPES.items() if title != left_out]
    fork, shared = edited_copy(*recipes), {"gradient_accumulation_steps": 2, "decay_lr": False}
    run_in(fork, "train.py", out_dir="one", **shared)
    run_in(fork, "train.py", ranks, max_iters=10, **shared, **changes)
    run_in(fork, "train.py", ranks, **shared, **changes)
    assert losses("run") == pytest.approx(losses("one"), abs=0.03)  # the buffer sees rank 0's rows alone
    ours, theirs = tensors(f"run/{LAST}"), tensors(f"one/{LAST}")
    assert ours.keys() == theirs.keys()
    torch.testing.assert_close(ours["model/blocks.0.gain"], theirs["model/blocks.0.gain"], atol=0.03, rtol=0)
