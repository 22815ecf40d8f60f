"""LoRA and four-bit weights, against peft, transformers and runs that were never interrupted."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from corpora import chats, save
from helpers import assert_same_run, events, finish, flags, losses, start, tensors
from hf_models import assert_same_logits, theirs, write_model
from test_resume import stop_at

from harness.checkpoints.models import find_model
from harness.errors import UserError
from sample import load, load_model
from tools import export, merge
from train import train

LORA = {"init_from": "base", "tokenizer": None, "n_layer": None, "n_head": None, "n_embd": None, "lora_rank": 4}
LORA |= {"learning_rate": 3e-3, "max_iters": 10, "eval_interval": 5}
IDS = torch.arange(40)[None]


@pytest.fixture
def lora(tiny, workspace):
    write_model(workspace / "base", "qwen3")
    return lambda **changes: tiny(**LORA | changes)


@pytest.mark.parametrize("variant", ["qwen3", "llama_biased", "gpt2"])
@torch.no_grad()
def test_the_merged_export_and_pefts_adapter_give_our_logits(tiny, workspace, variant):
    write_model(workspace / "base", variant)
    with torch.enable_grad():
        train(tiny(**LORA))
    export.main(["run", "--to=merged"])
    for _ in range(2):
        export.main(["run", "--to=adapter", "--adapter=True", "--overwrite"])
    assert_same_logits("run", "merged")
    ours = load_model(find_model("run"))(IDS)
    assert (ours - theirs("base")(IDS).logits).abs().max() > 0.1
    adapted = peft.PeftModel.from_pretrained(theirs("base"), "adapter")
    torch.testing.assert_close(ours, adapted(IDS).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("changes", [{}, {"optimizer": "muon", "dropout": 0.1}, {"quantize": "nf4"}], ids=str)
def test_only_the_adapter_is_saved_and_it_resumes_exactly(lora, monkeypatch, changes):
    result = train(lora(out_dir="whole", **changes))
    stop_at(7, lora(**changes), monkeypatch)
    train(lora(**changes))
    assert_same_run("run", "whole")
    saved = tensors("run/checkpoints/step_000010")
    assert all(".adapter." in name for name in saved) and len(tensors("run/final")) == 2 * 4 * 2
    assert result["val_loss"] < events("run", "eval")[0]["val_loss"] - 0.1
    assert train(lora(eval_only=True, **changes))["val_loss"] == result["val_loss"]


def test_four_bits_start_near_the_model_and_load_as_they_trained(lora):
    Path("text.txt").write_text(text := "the wheel turns the stone.")
    train(lora(out_dir="plain", max_iters=0))
    train(lora(quantize="nf4", eval_texts=["text.txt"]))
    plain, coarse = (events(run, "eval")[0]["val_loss"] for run in ("plain", "run"))
    assert 0 < abs(plain - coarse) < 0.3
    assert load("run").score(text, block_size=16)["perplexity"] == pytest.approx(
        events("run", "text")[-1]["perplexity"]
    )


def test_a_base_that_is_gone_or_has_changed_is_named(lora, workspace):
    train(lora(max_iters=1))
    shutil.move("base", "moved")
    with pytest.raises(UserError, match="is an adapter for .*base: there is no folder"):
        load("run")
    write_model(workspace / "base", "qwen3", dtype=torch.bfloat16)
    with pytest.raises(UserError, match="weights have changed"):
        train(lora(max_iters=2))


def test_both_cures_for_a_moved_base_work(lora):
    train(lora(max_iters=1))
    expected = load("run").score("the wheel turns")
    shutil.move("base", "moved")
    with pytest.raises(UserError, match="Restore that model there. Only to resume, sample, evaluate or export"):
        merge.main(["moved", "run", "--to=merged"])
    assert load("run", init_from="moved").score("the wheel turns") == expected
    export.main(["run", "--init_from=moved", "--to=exported"])

    shutil.copytree("moved", "base")
    merge.main(["moved", "run", "--weight=1", "--to=merged"])
    assert load("merged").score("the wheel turns") == pytest.approx(expected, rel=1e-4)


def test_an_adapter_outlives_a_base_run_that_moves_on(tiny):
    train(tiny(out_dir="own", max_iters=4))
    train(tiny(**LORA | {"init_from": "own"}))
    before = load("run").score("the wheel turns")
    train(tiny(out_dir="own", max_iters=8))
    shutil.move("run", "moved")
    assert load("moved").score("the wheel turns") == before


@pytest.mark.parametrize("rank", [None, 2])
def test_a_run_from_an_adapter_starts_from_the_merged_model(lora, rank):
    first = train(lora(out_dir="first"))
    train(lora(init_from="first", lora_rank=rank, max_iters=2, learning_rate=1e-4, export_interval=2))
    assert events("run", "eval")[0]["val_loss"] == pytest.approx(first["val_loss"], abs=1e-4)
    assert ("model/embed" in tensors("run/final")) == (rank is None)
    assert_same_logits("run", "run/export/final")


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"init_from": "scratch"}, "--init_from"), ({"lora_rank": None, "quantize": "nf4"}, "--lora_rank")],
)
def test_lora_without_what_it_needs_is_refused(lora, changes, message):
    with pytest.raises(UserError, match=message):
        train(lora(**changes))


@pytest.mark.parametrize("fsdp", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_two_processes_adapt_as_one_does(lora, fsdp):
    train(lora(out_dir="one"))
    finish(start(*flags(**LORA, fsdp=fsdp), ranks=2))
    assert len(losses("run")) == 10 and losses("run") == pytest.approx(losses("one"), abs=1e-3)


def test_with_no_length_given_chats_are_read_a_few_times_and_prompts_are_asked(lora, workspace, monkeypatch):
    asked = []
    monkeypatch.setattr("sample.Sampler.complete", lambda self, ids: asked.append(ids) or ["Yes."])
    settings = {"source": save(workspace / "chats.jsonl", chats(30)), "block_size": 256, "batch_size": 1}
    result = train(lora(max_iters=None, prompts=["Why?"], system="Be brief.", **settings))
    [part] = json.loads(next(Path("data").glob("*/meta.json")).read_text())["parts"]
    assert result["steps"] == 3 * (part["train"]["tokens"] + part["train"]["padding"]) // 257
    text = "".join(map(find_model("base").tokenizer().id_to_token, asked[0]))
    assert text.startswith("<|im_start|>system") and "Why?<|im_end|>" in text
    assert train(lora(max_iters=None, prompts=["Why?"], system="Be brief.", **settings)) == result
