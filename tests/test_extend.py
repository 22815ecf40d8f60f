"""New tokens for an imported vocabulary, and what a run reports as gained and lost."""

import json
import random
import shutil
from pathlib import Path

import pytest
from helpers import assert_same_run, events, finish, flags, losses, start, tensors
from hf_models import TEXT, assert_same_logits, write_model
from test_resume import stop_at
from transformers import AutoTokenizer

from harness.checkpoints.models import find_model
from harness.errors import UserError
from harness.settings import DataSettings
from harness.tokenizer.extending import extend
from harness.tokenizer.vocabularies import make_tokenizer
from prepare.excerpts import read_excerpts
from sample import load
from train import train

WORDS = ["น้ำ", "โรงสี", "ข้าว", "หมุน", "ที่", "แม่น้ำ", "กังหัน", "เป็น"]
THAI = " ".join("".join(random.Random(i).choices(WORDS, k=4)) for i in range(400))
GROW = {"init_from": "base", "tokenizer": None, "n_layer": None, "n_head": None, "n_embd": None, "source": "thai.txt"}
GROW |= {"extend_vocab": 40, "max_iters": 10, "eval_interval": 5}


@pytest.fixture
def grow(tiny, workspace):
    write_model(workspace / "base", "qwen3")
    Path("thai.txt").write_text(THAI, encoding="utf-8")
    return lambda **changes: tiny(**GROW | changes)


def test_line_ends_and_punctuation_get_no_new_tokens():
    old = make_tokenizer("byte")
    new = extend(old, [f"{THAI}.\n\n" * 3 + "\n\n...\n" * 500], 100)
    assert len(new.encode(THAI)) < len(old.encode(THAI)) / 2
    assert new.encode("So...\n\nIt is.\n") == old.encode("So...\n\nIt is.\n")


@pytest.mark.parametrize("name", ["base", "bpe300", "byte"])
def test_old_ids_keep_their_meaning_and_no_text_is_lost_or_longer(grow, name):
    old = make_tokenizer(name, [TEXT] * 3)
    new = extend(old, [THAI], 40)
    chance = random.Random(0)
    assert new.vocab_size == old.vocab_size + 40 and old.vocabulary.items() <= new.vocabulary.items()
    assert len(new.encode(THAI)) < len(old.encode(THAI)) / 3
    for _ in range(50):
        text = "".join(chance.choices([*WORDS, *TEXT.split(), " ", "\n", "<|im_end|>", "<eos>", "\u0301"], k=12))
        assert new.decode(new.encode(text)) == text and not set(new.encode(text)) & set(new.stop_ids)
        english = text.encode("ascii", "ignore").decode()
        assert len(new.encode(english)) <= len(old.encode(english))


@pytest.mark.parametrize("name", ["char", "unigram300"])
def test_a_tokenizer_of_another_kind_is_refused_by_name(name):
    with pytest.raises(UserError, match=f"the {name} tokenizer is not a byte-level BPE"):
        extend(make_tokenizer(name, [TEXT]), [THAI], 10)


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2}, {"stream": True, "shard_tokens": 500}], ids=str)
def test_new_rows_learn_and_the_run_resumes_and_exports(grow, monkeypatch, capsys, changes):
    train(grow(out_dir="start", max_iters=0, **changes))
    assert "learned 40 new tokens" in capsys.readouterr().err
    train(grow(out_dir="whole", export_interval=10, **changes))
    stop_at(7, grow(**changes), monkeypatch)
    shutil.rmtree("data")
    train(grow(**changes))
    assert_same_run("run", "whole")

    before, after = (tensors(f"{run}/final")["model/embed"] for run in ("start", "whole"))
    assert before[:300].equal(find_model("base").weights()["embed"][:300]) and len(before) == 340
    assert (before != after)[300:].any(dim=1).sum() > 10
    assert_same_logits("whole", "whole/export/final")
    text = f"{THAI[:300]} {TEXT}"
    assert AutoTokenizer.from_pretrained("whole/export/final").encode(text) == load("whole").tokenizer.encode(text)
    with pytest.raises(UserError, match="extend_vocab 40 → 0"):
        train(grow(**changes | {"extend_vocab": 0, "max_iters": 11}))


@pytest.mark.parametrize("changes", [{"dataset": "named"}, {"init_from": "scratch"}], ids=str)
def test_extending_needs_a_model_and_makes_its_own_bins(grow, changes):
    with pytest.raises(UserError, match="extend_vocab makes new bins"):
        train(grow(**changes))


@pytest.mark.slow
def test_two_sharded_processes_extend_as_one_does(grow):
    train(grow(out_dir="one"))
    finish(start(*flags(**GROW, fsdp=True, data_dir="other"), ranks=2))
    assert len(losses("run")) == 10 and losses("run") == pytest.approx(losses("one"), abs=1e-3)


def test_a_run_says_when_new_tokens_would_help(grow, capsys):
    train(grow(extend_vocab=0, max_iters=0))
    assert "with --extend_vocab=" in capsys.readouterr().err
    Path("known.txt").write_text("The cat sat on the mat, and the dog sat on the log. " * 99)
    train(grow(init_from="scratch", extend_vocab=0, source="known.txt", tokenizer="bpe300", out_dir="a"))
    train(grow(init_from="a", extend_vocab=0, source="known.txt", max_iters=0, out_dir="b"))
    assert "--extend_vocab" not in capsys.readouterr().err


def test_the_result_has_each_text_before_and_after_and_forgetting_is_said_once(tiny, grow, capsys):
    train(tiny(out_dir="english", tokenizer="byte", max_iters=40))
    Path("a.txt").write_text(THAI[:200], encoding="utf-8")
    english = "the wheel turns the stone.\n" * 5
    Path("b.txt").write_text(english)
    settings = {"init_from": "english", "extend_vocab": 0, "learning_rate": 0.01, "eval_interval": 2}
    texts = train(grow(eval_texts=["a.txt", "b.txt"], **settings))["texts"]
    said = capsys.readouterr().err
    for when, model in [("before", "english"), ("after", "run")]:
        scores = load(model).score(english)
        assert texts["b.txt"][when] == pytest.approx({key: scores[key] for key in ("perplexity", "bpb")}, rel=1e-4)
    assert texts == json.loads(Path("run/result.json").read_text())["texts"]
    assert said.count("is forgetting") == said.count("is forgetting b.txt") == 1
    assert f"a.txt: perplexity {texts['a.txt']['before']['perplexity']:.3f} → " in said
    assert events("run", "text")[-1]["bpb"] == texts["b.txt"]["after"]["bpb"]


def test_each_text_has_its_own_start(workspace):
    Path("a.txt").write_text("one two\nthree")
    Path("b.txt").write_text("one two three")
    both = DataSettings(block_size=16, eval_texts=["a.txt", "b.txt"], eval_text_start=["two three", "three"])
    assert read_excerpts(both) == {"a.txt": "two\nthree", "b.txt": "three"}
    one = DataSettings(block_size=16, eval_texts=["b.txt"], eval_text_start=["none", "two"])
    assert read_excerpts(one) == {"b.txt": "two three"}


def test_a_text_that_starts_at_another_phrase_than_its_own_says_so(workspace, capsys):
    Path("a.txt").write_text("one two three")
    Path("b.txt").write_text("one two three")
    misspelled = DataSettings(block_size=16, eval_texts=["a.txt", "b.txt"], eval_text_start=["twoo", "three"])
    assert read_excerpts(misspelled) == {"a.txt": "three", "b.txt": "three"}
    said = capsys.readouterr().err
    assert "a.txt does not contain 'twoo'" in said
    assert "b.txt" not in said

    read_excerpts(DataSettings(block_size=16, eval_texts=["a.txt"], eval_text_start=["twoo", "three"]))
    assert "scoring a.txt from 'three'" in capsys.readouterr().err
