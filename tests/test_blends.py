"""At its end, a fine-tune scores points between its original and its result, and may stand for one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from corpora import chats, prose, save
from helpers import assert_same_run, events, finish, start, tensors
from hf_models import write_model

from harness.checkpoints.models import find_model
from harness.checkpoints.saving import Saver
from sample import load
from tools import evaluate, merge
from train import train

# One long stride, which overshoots: the best model lies part of the way back.
OVERSHOOTS = {
    "init_from": "base", "source": "corpus.txt", "out_dir": "run", "device": "cpu", "block_size": 32, "batch_size": 4,
    "max_iters": 1, "learning_rate": 0.06, "decay_lr": False, "eval_texts": ["old.txt"],
}  # fmt: skip
LEARNS = OVERSHOOTS | {"max_iters": 30, "learning_rate": 0.003, "eval_interval": 0}


@pytest.fixture
def base(tiny):
    """A model that knows prose, and has yet to meet corpus.txt."""
    Path("prose.txt").write_text(prose(20_000), encoding="utf-8")
    Path("old.txt").write_text(prose(20_000)[-600:], encoding="utf-8")
    train(tiny(source="prose.txt", tokenizer="bpe300", out_dir="base", block_size=32, max_iters=40, arch="llama"))


def perplexity_of(name):
    return load(name).score(Path("old.txt").read_text(encoding="utf-8"), block_size=32)["perplexity"]


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2}, {"extend_vocab": 20}], ids=str)
def test_each_point_scores_as_the_merge_of_that_weight(base, changes):
    result = train(LEARNS | changes)
    assert len(result["blends"]) == len(events("run", "blend")) == 5
    for point in result["blends"]:
        merge.main(["base", "run/final", f"--weight={point['weight']}", "--to=merged", "--overwrite"])
        assert point["texts"]["old.txt"]["perplexity"] == pytest.approx(perplexity_of("merged"), rel=1e-4)
    last = {name: t for name, t in tensors("run/checkpoints/step_000030").items() if name.startswith("model/")}
    torch.testing.assert_close(tensors("run/final"), last, rtol=0, atol=0)


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2, "learning_rate": 0.1}], ids=str)
def test_the_run_stands_for_a_blend_that_validates_best_and_exports_it(base, capsys, changes):
    result = train(OVERSHOOTS | {"export_interval": 5} | changes)
    best = min(result["blends"], key=lambda point: point["val_loss"])
    assert (result["model"], result["best_blend"], result["best_val_loss"]) == (
        "best",
        best["weight"],
        best["val_loss"],
    )
    [row] = [line for line in capsys.readouterr().err.splitlines() if line.endswith("  chosen")]
    assert row.split()[0] == str(best["weight"])
    assert find_model("run").folder.name == "best"
    for name in ("run", "run/export/best"):
        assert perplexity_of(name) == pytest.approx(best["texts"]["old.txt"]["perplexity"], rel=1e-4)
    assert perplexity_of("run/export/final") == pytest.approx(result["texts"]["old.txt"]["after"]["perplexity"], 1e-4)


def test_a_blend_stays_the_best_of_a_longer_run_until_another_model_beats_it(base):
    first = train(OVERSHOOTS | {"export_interval": 5})
    blend = tensors("run/best")
    longer = train(OVERSHOOTS | {"max_iters": 2, "learning_rate": 0})
    assert (longer["best_val_loss"], longer["best_blend"]) == (first["best_val_loss"], None)
    torch.testing.assert_close(tensors("run/best"), blend, rtol=0, atol=0)

    longest = train(OVERSHOOTS | {"max_iters": 40, "learning_rate": 0.01})
    assert longest["best_val_loss"] < first["best_val_loss"]
    assert perplexity_of("run/export/best") == pytest.approx(perplexity_of("run/best"), rel=1e-4)


def test_max_forgetting_chooses_the_best_point_within_it(base):
    free = train(LEARNS)
    assert free["model"] == "final"
    before = free["texts"]["old.txt"]["before"]["perplexity"]
    rises = {point["weight"]: point["texts"]["old.txt"]["perplexity"] / before - 1 for point in free["blends"]}
    assert 0 < rises[0.25] < rises[0.5] < rises[0.75] < rises[1]

    for weight, limit in [(0, 0), (0.5, (rises[0.5] + rises[0.75]) / 2), (None, 2 * rises[1])]:
        limited = train(LEARNS | {"max_forgetting": limit, "out_dir": "limited", "overwrite": True})
        assert (limited["model"], limited["best_blend"]) == ("final" if weight is None else "best", weight)
        assert perplexity_of("limited") <= before * (1 + limit + 1e-5)
        torch.testing.assert_close(tensors("limited/final"), tensors("run/final"), rtol=0, atol=0)


def test_max_forgetting_goes_by_the_texts_that_a_longer_run_has_at_its_end(base):
    assert train(LEARNS | {"max_forgetting": 0.01})["model"] == "best"
    assert train(LEARNS | {"max_forgetting": 0.01, "max_iters": 31, "eval_texts": ["corpus.txt"]})["model"] == "final"
    assert train(LEARNS | {"max_forgetting": 0.01, "max_iters": 32, "eval_texts": ["prose.txt"]})["model"] == "best"


def test_a_run_that_is_cut_off_among_its_blends_ends_as_one_that_was_not(base, monkeypatch):
    train(OVERSHOOTS | {"out_dir": "reference"})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Saver, "finish", lambda saver: 1 / 0)
        train(OVERSHOOTS)
    train(OVERSHOOTS)
    assert_same_run("run", "reference")
    assert len(events("run", "blend")) == 5


@pytest.mark.parametrize("fate", ["deleted", "trained further"])
def test_a_run_whose_original_is_gone_still_finishes(base, tiny, capsys, fate):
    settings = OVERSHOOTS | {"max_iters": 2, "learning_rate": 0.001, "save_interval": 1}
    train(settings)
    shutil.rmtree("run/checkpoints/step_000002")
    shutil.rmtree("base")
    if fate == "trained further":
        train(tiny(source="prose.txt", tokenizer="bpe300", out_dir="base", block_size=32, max_iters=41, arch="llama"))
    assert train(settings)["blends"] == []
    assert "trying no blends with base" in capsys.readouterr().err


@pytest.mark.parametrize("changes", [{"keep_gathered": True}, {"lora_rank": 2, "learning_rate": 0.1}], ids=str)
def test_sharded_processes_find_the_blend_that_one_does(base, changes):
    settings = OVERSHOOTS | {"eval_texts": "old.txt"} | changes
    alone = train(OVERSHOOTS | changes | {"out_dir": "alone", "keep_gathered": None})
    finish(start(*(f"--{key}={value}" for key, value in settings.items()), "--fsdp", ranks=2))
    sharded = json.loads(Path("run/result.json").read_text())
    assert sharded["best_blend"] == alone["best_blend"] is not None
    for ours, expected in zip(sharded["blends"], alone["blends"], strict=True):
        assert ours["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-3)
    assert perplexity_of("run") == pytest.approx(perplexity_of("alone"), rel=1e-2)


@pytest.mark.parametrize("changes", [{}, {"extend_vocab": 20}], ids=str)
def test_chats_among_eval_texts_are_scored_on_their_answers(workspace, capsys, changes):
    write_model(Path("base"), "llama")
    save(Path("chats.jsonl"), chats(30))
    excerpt = {"eval_text_chars": 500, "eval_text_start": ["the miller", "the river"]}
    result = train(OVERSHOOTS | {"eval_texts": ["chats.jsonl", "corpus.txt"]} | excerpt | changes)

    def score(*flags):
        capsys.readouterr()
        evaluate.main(["base", "--source=chats.jsonl", "--block_size=32", *flags])
        return json.loads(capsys.readouterr().out)

    assert result["texts"]["chats.jsonl"]["before"]["bpb"] == pytest.approx(score("--max_chars=500")["bpb"], rel=1e-5)
    assert score("--eval_text_chars=500") == score("--max_chars=500") != score()
