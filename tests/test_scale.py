"""What is left unset follows from the budget, the device and the corpus."""

import json
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from corpora import prose, save
from helpers import assert_same_run, events
from test_resume import stop_at

from harness.settings.scale import SCALES, SMALLEST
from prepare.__main__ import main as prepare
from train import train

pytestmark = pytest.mark.usefixtures("workspace")
ENDLESS = "hf://datasets/some/corpus/*.parquet"  # a plan does not look at it
SIZES = ("n_layer", "n_embd", "block_size", "batch_size")


def plan(**settings):
    return train({"source": ENDLESS, "device": "cuda", "dry_run": True} | settings)


def sizes(**settings):
    sized = plan(**settings)["sized"]
    return [sized[key] for key in SIZES] + [int(sized["tokenizer"].removeprefix("bpe"))]


def sparse_file(megabytes):
    with Path("large.txt").open("w") as file:
        file.write(prose(9_000_000))  # all that a plan reads
        file.truncate(megabytes * 10**6)
    return "large.txt"


def test_nanochats_budget_gives_nanochats_sizes():
    assert sizes(total_tokens=1.4e9) == [12, 768, 2048, 256, 32768]
    assert sizes(n_layer=12, n_embd=768) == [12, 768, 2048, 256, 32768]
    deserved = plan(n_layer=12, n_embd=768)
    assert 10 < deserved["tokens"] / (deserved["params"] - 32768 * 768) < 14


@pytest.mark.parametrize(("key", "budgets"), [("total_tokens", [1e6, 2e7, 3e8, 5e9]), ("max_minutes", [1, 10, 1000])])
def test_every_size_grows_with_the_budget(key, budgets):
    for small, large in pairwise(sizes(**{key: budget}) for budget in budgets):
        assert all(a <= b for a, b in zip(small, large, strict=True)) and small[1] < large[1]


def test_a_faster_machine_gets_a_larger_model_in_the_same_time():
    machines = [{"device": "cpu"}, {}, {"processes": 8}]
    laptop, gpu, node = (plan(max_minutes=30, **machine)["params"] for machine in machines)
    assert laptop < gpu < node


def test_a_gpu_gets_larger_steps_unless_that_leaves_too_few():
    assert plan()["tokens_per_step"] >= 16 * plan(device="cpu")["tokens_per_step"]
    assert plan()["params"] == plan(device="cpu")["params"]
    assert plan(total_tokens=4e6)["steps"] >= 500
    assert plan(source="corpus.txt", total_tokens=1e8)["tokens_per_step"] == plan()["tokens_per_step"]
    assert plan(total_tokens=1e8, gradient_accumulation_steps=64)["steps"] == plan(total_tokens=1e8)["steps"]
    assert (
        plan(source="corpus.txt")["sized"]["batch_size"]
        == plan(source="corpus.txt", device="cpu")["sized"]["batch_size"]
    )


def test_on_a_cpu_a_shape_alone_is_still_a_quick_trial():
    assert plan(device="cpu", n_layer=12, n_embd=768)["tokens"] == plan(device="cpu")["tokens"]


def test_the_corpus_and_the_memory_limit_the_model(capsys):
    roomy = plan(total_tokens=1e10)
    assert "size of the corpus" not in capsys.readouterr().err
    assert plan(total_tokens=1e10, source=sparse_file(100))["params"] < roomy["params"] / 10
    assert "size of the corpus" in capsys.readouterr().err
    tight = plan(total_tokens=1e10, memory_gb=2)
    assert tight["params"] < roomy["params"] and tight["memory_gb"] < 2


def test_what_is_given_stays_and_a_small_model_gets_no_large_vocabulary():
    given = {"block_size": 96, "batch_size": 5, "tokenizer": "byte", "learning_rate": 0.5}
    assert given.items() <= plan(total_tokens=1e9, **given)["sized"].items()
    assert sizes(total_tokens=1e9, n_layer=2) == [2, *sizes()[1:]]


def test_the_fast_preset_stays_shallow_as_it_grows():
    assert sizes(total_tokens=1e8, arch="fast")[:2] == [sizes(total_tokens=1e8)[0] // 2, sizes(total_tokens=1e8)[1]]


def test_the_printed_flags_give_the_same_plan(capsys):
    chosen = plan(total_tokens=3e8)
    assert " ".join(f"--{key}={value}" for key, value in chosen["sized"].items()) in capsys.readouterr().err
    assert plan(**chosen["sized"]) == chosen


@pytest.fixture
def tiny_scales(monkeypatch):
    """Settings whose budget affords a second scale, which is small enough to train."""
    second = replace(
        SCALES[1], n_layer=1, n_embd=64, block_size=32, tokenizer="bpe300", tokens_per_step=512, tokens=5000
    )
    monkeypatch.setattr("prepare.budgeting.SCALES", [SMALLEST, second])
    return {"source": save(Path("text.txt"), prose(30_000)), "total_tokens": 6000, "device": "cpu", "log_interval": 1}


def test_a_run_has_the_scale_of_its_plan_and_keeps_it_when_it_resumes(tiny_scales, monkeypatch):
    planned = train(tiny_scales, dry_run=True)["sized"]
    train(tiny_scales, out_dir="unbroken")
    settings = events("unbroken", "start")[0]["settings"]
    assert planned["tokenizer"] == "bpe300" and all(settings[key] == planned[key] for key in (*SIZES, "tokenizer"))

    stop_at(5, tiny_scales | {"out_dir": "run"}, monkeypatch)
    monkeypatch.setattr("prepare.budgeting.SCALES", [SMALLEST])
    train(tiny_scales, out_dir="run")
    assert_same_run("run", "unbroken")


def test_prepare_writes_the_bins_that_the_run_will_want(tiny_scales):
    prepare([f"--{key}={value}" for key, value in tiny_scales.items()])
    train(tiny_scales)
    [meta] = Path("data").glob("*/meta.json")
    assert json.loads(meta.read_text())["recipe"]["tokenizer"] == "bpe300"


def test_named_bins_that_are_new_get_the_scales_tokenizer_and_old_ones_serve_as_they_are(tiny_scales):
    prepare(["--source=text.txt", "--dataset=old"])
    for dataset, tokenizer in {"new": "bpe300", "old": "bpe2048"}.items():
        train(tiny_scales, dataset=dataset, out_dir=dataset)
        assert events(dataset, "start")[0]["settings"]["tokenizer"] == tokenizer


def test_a_source_that_is_gone_is_sized_by_its_bins(tiny_scales):
    small = tiny_scales | {"source": save(Path("small.txt"), prose(2000)), "dataset": "mine"}
    first = train(small, out_dir="first")
    Path("small.txt").unlink()
    assert train(small, out_dir="second")["params"] == first["params"]


def test_named_bins_keep_their_tokenizer_and_size_the_model(tiny_scales):
    prepare(["--source=text.txt", "--dataset=mine", "--tokenizer=byte"])
    train(tiny_scales, source=None, dataset="mine", out_dir="run")
    settings = events("run", "start")[0]["settings"]
    assert settings["n_embd"] == 64 and settings["tokenizer"] is None
