"""A run stands for its best model, and its scores are of the models that the user means."""

import json
import math
from pathlib import Path

import pytest
import torch
from corpora import chats, prose, save
from helpers import events, finish, flags, start, tensors
from hf_models import assert_same_logits, theirs, write_model
from transformers import AutoTokenizer

from harness.checkpoints.models import find_model
from harness.errors import UserError
from sample import load
from tools import evaluate, export
from train import train

OVERFIT = {"source": "short.txt", "val_fraction": 0.3, "max_iters": 60, "learning_rate": 0.01}


def test_every_command_takes_the_best_model_of_a_run_that_overfits(tiny, capsys):
    Path("short.txt").write_text(prose(300), encoding="utf-8")
    result = train(tiny(**OVERFIT, export_interval=60))
    assert result["model"] == "best" and result["best_val_loss"] < result["val_loss"] - 0.1
    assert "so best/ is chosen" in capsys.readouterr().err

    text = prose(300)[-90:]
    assert load("run").score(text) == load("run/best").score(text) != load("run/final").score(text)
    export.main(["run", "--to=folder"])
    assert load("folder").score(text) == pytest.approx(load("run/best").score(text), rel=1e-4)
    train(tiny(**OVERFIT | {"init_from": "run", "out_dir": "next", "max_iters": 0}))
    assert events("next", "eval")[0]["val_loss"] == result["best_val_loss"]

    last = {name: t for name, t in tensors("run/checkpoints/step_000060").items() if name.startswith("model/")}
    torch.testing.assert_close(tensors("run/final"), last, rtol=0, atol=0)
    assert load("run/export/final").score(text) == pytest.approx(load("run/final").score(text), rel=1e-4)


def test_a_run_that_is_best_at_its_end_stands_for_that(tiny):
    assert train(tiny())["model"] == "final"
    assert find_model("run").folder.name == "final"


@pytest.mark.parametrize("change", [{"batch_size": 1}, {"eval_iters": 1}], ids=str)
def test_losses_on_other_rows_are_never_compared(tiny, change):
    train(tiny(max_iters=10))
    result = train(tiny(max_iters=11, learning_rate=0, **change))
    assert result["model"] == "final"
    if "batch_size" in change:
        assert result["val_loss"] == pytest.approx(events("run", "eval")[1]["val_loss"])
    else:
        assert result["val_loss_before"] is None and Path("run/best_at_step_000010").is_dir()


def test_a_run_that_ends_diverged_fails_and_its_ruined_model_is_not_taken(tiny):
    ruinous = {"optimizer": "adamw", "learning_rate": 30, "grad_clip": 0}
    for _ in range(2):  # asked again, it gives the same status
        assert "ended diverged" in finish(start(*flags(**ruinous)), status=1)
    assert json.loads(Path("run/result.json").read_text())["model"] == "best"
    assert find_model("run").folder.name == "best"
    train(tiny(**ruinous, val_fraction=0, out_dir="unvalidated"))
    with pytest.raises(UserError, match="had diverged"):
        load("unvalidated")


@pytest.mark.parametrize("val_fraction", [0, 0.1])
def test_the_warning_of_divergence_names_best_only_if_it_exists(tiny, capsys, val_fraction):
    train(tiny(optimizer="adamw", learning_rate=30, grad_clip=0, val_fraction=val_fraction))
    warning = next(line for line in capsys.readouterr().err.splitlines() if "the run has diverged" in line)
    assert (str(Path("run/best")) in warning) == Path("run/best").is_dir() == (val_fraction > 0)


def test_chats_are_scored_as_in_training_and_in_transformers(workspace, capsys):
    write_model(Path("base"), "llama")
    rows = chats(6)
    source = save(Path("chats.jsonl"), rows)
    evaluate.main(["base", f"--source={source}"])
    scores = json.loads(capsys.readouterr().out)
    save(Path("train.jsonl"), chats(6, seed=1))
    trained = train(init_from="base", source="train.jsonl", val_source=source, eval_only=True, eval_iters=0)
    assert [scores["loss"], scores["bpb"]] == pytest.approx([trained["val_loss"], trained["val_bpb"]], rel=1e-5)

    messages = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat on the mat"}]
    tokenizer = AutoTokenizer.from_pretrained("base")
    prompt = tokenizer.encode("<|im_start|>user\nthe cat<|im_end|>\n<|im_start|>assistant\n")
    answer = tokenizer.encode("sat on the mat<|im_end|>")
    labels = torch.tensor([[-100] * len(prompt) + answer])
    expected = theirs("base")(torch.tensor([prompt + answer]), labels=labels).loss.item()
    assert load("base").score(messages)["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("changes", [{"extend_vocab": 40}, {"lora_rank": 2, "quantize": "nf4"}], ids=str)
def test_before_is_the_model_that_was_given(workspace, changes):
    write_model(Path("base"), "llama")
    Path("text.txt").write_text(text := "the miller grinds the stone.\nthe river feeds the wheel.\n")
    result = train(
        init_from="base", source="corpus.txt", eval_texts=["text.txt"], max_iters=2, block_size=64, **changes
    )
    given = load("base").score(text, block_size=64)["bpb"]
    step_0 = events(result["out_dir"], "text")[0]["bpb"]
    assert result["texts"]["text.txt"]["before"]["bpb"] == pytest.approx(given, rel=1e-5)
    assert not math.isclose(step_0, given, rel_tol=1e-3)
    assert result["val_loss_before"] != events(result["out_dir"], "eval")[0]["val_loss"]


def test_a_four_bit_run_exports_as_what_it_was(workspace):
    write_model(Path("base"), "llama")
    train(init_from="base", source="corpus.txt", lora_rank=2, quantize="nf4", max_iters=3, block_size=32, out_dir="run")
    export.main(["run/final", "--to=folder"])
    assert_same_logits("run/final", "folder")
