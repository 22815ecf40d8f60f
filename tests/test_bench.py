"""The benchmark at toy sizes: its arithmetic and its failures, never a speed."""

import json
import math
import sys
from pathlib import Path

import pytest
from helpers import finish, start, write_corpus
from hf_models import write_model

from harness.errors import UserError
from tools import bench
from tools.bench_turns import Job, JobFailed, take_turns

CONTENDER = """
import sys
from tools.bench_turns import serve

def count(turns, name, steps, fail=False):
    print("chatter, which must not be taken for a result")
    def work():
        with open("order.txt", "a") as file:
            file.write(name)
    seconds = turns.time(work, steps)
    if fail:
        sys.exit("out of flour")
    return {"seconds": seconds}

serve([count])
"""

# Reports as nanoGPT does, and leaves a model that knows nothing.
STAND_IN = """
import math, pickle, sys, torch

flags = dict(word[2:].split("=") for word in sys.argv[2:])
with open(flags["dataset"] + "/meta.pkl", "rb") as file:
    size = pickle.load(file)["vocab_size"]
for step in range(int(flags["max_iters"]) + 1):
    print(f"iter {step}: loss")

class Uniform(torch.nn.Module):
    def forward(self, inputs, targets):
        assert targets.max() < size
        return None, torch.tensor(math.log(size))

model = Uniform()
"""


@pytest.fixture
def contender(workspace, monkeypatch):
    Path("contender.py").write_text(CONTENDER)
    monkeypatch.setenv("PYTHONPATH", str(workspace))
    return lambda **arguments: Job("contender", "count", arguments)


def test_contenders_work_strictly_in_turns(contender):
    results = take_turns({"a": contender(name="a", steps=4), "b": contender(name="b", steps=2)})
    assert Path("order.txt").read_text() == "abababaa"
    assert [len(result["seconds"]) for result in results.values()] == [4, 2]


def test_a_contender_that_fails_is_named_with_its_last_words(contender):
    with pytest.raises(JobFailed, match=r"(?s)b ended with status 1.*out of flour"):
        take_turns({"a": contender(name="a", steps=9), "b": contender(name="b", steps=1, fail=True)})


@pytest.mark.parametrize(("word", "cause"), [("smolm", "unknown contest"), ("--nanogpt=.", "not a checkout")])
def test_a_mistake_is_refused_before_anything_runs(workspace, monkeypatch, word, cause):
    monkeypatch.setattr(sys, "argv", ["bench", word])
    with pytest.raises(UserError, match=cause):
        bench.main()
    assert not Path("out").exists()


def run_bench(*args, status=0):
    output = finish(start(*args, "--toy", "--device=cpu", script="tools/bench.py"), status)
    assert Path("out/bench/chart.png").read_bytes().startswith(b"\x89PNG")
    contests = json.loads(Path("out/bench/results.json").read_text())["contests"]
    return output, {name: contest["rows"] for name, contest in contests.items()}


@pytest.mark.slow
def test_every_contest_reports_ratios_of_what_it_measured(workspace):
    write_model(workspace / "base", "qwen3")
    write_corpus(workspace / "corpus.txt", sentences=1000)
    Path("peer/config").mkdir(parents=True)
    Path("peer/config/train_shakespeare_char.py").touch()
    Path("peer/train.py").write_text(STAND_IN)
    output, rows = run_bench("--nanogpt=peer", "--source=corpus.txt", "--model=base", "--uncompiled")
    assert "measured peak" in output

    theirs, *racers = rows["race"]
    assert theirs["loss"] == pytest.approx(math.log(len(set(Path("corpus.txt").read_text(encoding="utf-8")))))
    assert any("speed_ratio" in row for row in racers)
    for row in racers:
        assert 0 < row["train_s"] < row["process_s"]
        assert row.get("speed_ratio") == (theirs["train_s"] / row["train_s"] if row["loss"] <= theirs["loss"] else None)
    for name in ("smollm", "softcap", "generate"):
        theirs, mine = rows[name][:2]
        assert mine["speed_ratio"] == mine["tokens_per_s"] / theirs["tokens_per_s"]
        assert f"{mine['speed_ratio']:.2f}x" in output
    bare, whole = rows["overhead"]
    assert whole["overhead"] == 1 - bare["train_s"] / whole["train_s"]


@pytest.mark.slow
def test_both_sides_are_measured_compiled_too(workspace):
    _, rows = run_bench("qwen")
    assert [row["name"] for row in rows["qwen"][2:]] == ["transformers, compiled", "nanomill, compiled"]


@pytest.mark.slow
def test_a_contest_that_cannot_run_fails_the_benchmark_but_not_the_others(workspace):
    output, rows = run_bench("race", "smollm", "--source=missing.txt", "--uncompiled", status=2)
    assert "missing.txt" in output and not rows["race"] and len(rows["smollm"]) == 2
