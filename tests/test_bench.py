"""The benchmark at toy sizes: its arithmetic and its failures, never a speed."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch
from corpora import save
from helpers import finish, flags, start, write_corpus
from hf_models import write_model

import train
from harness.errors import RunError, UserError
from harness.settings.cli import parse_args
from tools import bench
from tools.bench import cases, races
from tools.bench.workers import Job, JobFailed, Turns, our_run, take_turns

LORA = ["--base=base", "--chats=chats.jsonl"]
WORKER = """
import sys
from tools.bench.workers import serve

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
def worker(workspace, monkeypatch):
    Path("worker.py").write_text(WORKER)
    monkeypatch.setenv("PYTHONPATH", str(workspace))
    return lambda **arguments: Job("worker", "count", arguments)


def test_workers_work_strictly_in_turns(worker):
    results = take_turns({"a": worker(name="a", steps=4), "b": worker(name="b", steps=2)})
    assert Path("order.txt").read_text() == "abababaa"
    assert [len(result["seconds"]) for result in results.values()] == [4, 2]


def test_a_worker_that_fails_is_named_with_its_last_words(worker):
    with pytest.raises(JobFailed, match=r"(?s)b ended with status 1.*out of flour"):
        take_turns({"a": worker(name="a", steps=9), "b": worker(name="b", steps=1, fail=True)})


@pytest.mark.parametrize(("word", "cause"), [("smolm", "unknown case"), ("--nanogpt=.", "not a checkout")])
def test_a_mistake_is_refused_before_anything_runs(workspace, monkeypatch, word, cause):
    monkeypatch.setattr(sys, "argv", ["bench", word])
    with pytest.raises(UserError, match=cause):
        bench.main()
    assert not Path("out").exists()


def measure(monkeypatch, case, answer):
    """A case's rows, had its workers answered so."""
    monkeypatch.setattr(cases, "take_turns", lambda jobs: {name: answer(name) for name in jobs})
    folders = {"scratch": Path.cwd(), "nanogpt": Path("peer"), "source": "corpus.txt", "model": "base"}
    setup = cases.Bench(torch.device("cpu"), torch.float32, 1e9, 1e9, **folders, compiled=False, toy=True)
    return list(bench.CASES[case][1](setup))


def test_a_racer_gets_a_ratio_only_if_it_reaches_nanogpts_loss(workspace, monkeypatch):
    def answer(name):
        known = {"nanoGPT 0": (1.9, 60), "nanomill, any shape 0": (1.8, 2), "tuned GPT-2 with AdamW 0": (1.9, 20)}
        loss, seconds = known.get(name, (2, 1))
        return {"val_loss": loss, "train_s": seconds, "process_s": 99, "tokens": 1000}

    assert [row.get("speed_ratio") for row in measure(monkeypatch, "race", answer)] == [None, 30, None, 3, None]


def test_nanochat_races_at_its_best_rates_and_only_runs_that_match_it_get_a_ratio(workspace, monkeypatch):
    def answer(job):
        if job.function == "nanochat":
            return {"val_loss": {1: 3.0, 2: 1.8, 3: 2.5}[job.arguments["scale"]], "train_s": 60}
        cfg = parse_args(job.arguments["args"])
        return {"val_loss": 5 - cfg.max_iters / (100 if cfg.arch == "fast" else 200), "train_s": cfg.max_iters / 10}

    monkeypatch.setattr(cases, "take_turns", lambda jobs: {name: answer(job) for name, job in jobs.items()})
    setup = cases.Bench(torch.device("cpu"), torch.float32, 1e9, 1e9, workspace, None, None, "", False, toy=False)
    setup.nanochat, setup.corpora = Path("peer"), ["corpus.txt"]
    write_corpus(workspace / "corpus.txt", sentences=3000)
    assert {row["name"]: row.get("speed_ratio") for row in races.subwords(setup)} == {
        "corpus: nanochat, 2 times its rates, 500 steps": None,
        "corpus: --arch=gpt, 500 steps": None,
        "corpus: --arch=fast, 300 steps": None,
        "corpus: --arch=fast, 325 steps": 60 / 32.5,
        "corpus: --arch=fast, 350 steps": 60 / 35,
        "corpus: --arch=fast, 400 steps": 60 / 40,
    }


def test_ratios_are_of_median_steps_and_only_between_equal_models(workspace, monkeypatch):
    results = {
        "transformers": {"seconds": [4, 90, 3], "memory_gb": 0.8, "params": 5000},
        "nanomill": {"seconds": [0.1, 2, 3], "memory_gb": 0.2, "params": 5000},
    }
    theirs, mine = measure(monkeypatch, "smollm", results.get)
    assert (theirs["tokens_per_s"], mine["speed_ratio"], mine["memory_ratio"]) == (2 * 64 / 4, 2, 0.25)
    results["nanomill"]["params"] = 4000
    with pytest.raises(RunError, match="the two models differ"):
        measure(monkeypatch, "smollm", results.get)


class Clock(Turns):
    """One that moves only when a test says so."""

    def __init__(self):
        self.now = self.woke = self.rests = 0

    def clock(self):
        return self.now

    def rest(self):
        self.rests += 1


def test_the_time_of_our_loop_leaves_out_its_first_step_and_its_evaluations(workspace, monkeypatch):
    def costing(function, seconds):
        def call(*args, **keywords):
            clock.now += seconds
            return function(*args, **keywords)

        return call

    clock = Clock()
    monkeypatch.setattr(train, "estimate_loss", costing(train.estimate_loss, 100))
    monkeypatch.setattr(train, "clip_gradients", costing(train.clip_gradients, 1))
    assert our_run(clock, flags(max_iters=7, eval_interval=3), every_step=True)["loop_s"] == 6
    assert clock.rests == 7


def run_bench(*args, status=0):
    output = finish(start(*args, "--toy", "--device=cpu", script="tools/bench/__main__.py"), status)
    assert Path("out/bench/chart.png").read_bytes().startswith(b"\x89PNG")
    measured = json.loads(Path("out/bench/results.json").read_text())["contests"]
    return output, {name: case["rows"] for name, case in measured.items()}


@pytest.mark.slow
def test_every_case_runs_beside_its_peer(workspace):
    write_model(workspace / "base", "qwen3")
    write_corpus(workspace / "corpus.txt", sentences=1000)
    save(workspace / "chats.jsonl", [{"question": f"The cat {i}?", "answer": "The dog sat."} for i in range(200)])
    Path("peer/config").mkdir(parents=True)
    Path("peer/config/train_shakespeare_char.py").touch()
    Path("peer/train.py").write_text(STAND_IN)
    output, rows = run_bench("--nanogpt=peer", "--source=corpus.txt", "--model=base", *LORA, "--uncompiled")
    assert "measured peak" in output

    theirs, *racers = rows["race"]
    assert theirs["loss"] == pytest.approx(math.log(len(set(Path("corpus.txt").read_text(encoding="utf-8")))))
    assert any("speed_ratio" in row for row in racers)
    assert all(0 < row["train_s"] < row["process_s"] for row in racers)
    assert all(f"{rows[name][1]['speed_ratio']:.2f}x" in output for name in ("smollm", "softcap", "generate"))
    assert rows["lora"][1]["loss"] == pytest.approx(rows["lora"][0]["loss"], abs=0.03)
    assert f"{rows['overhead'][1]['overhead']:.1%}" in output


@pytest.mark.slow
def test_both_sides_are_measured_compiled_too(workspace):
    _, rows = run_bench("qwen")
    assert [row["name"] for row in rows["qwen"][2:]] == ["transformers, compiled", "nanomill, compiled"]


@pytest.mark.slow
def test_a_case_that_cannot_run_fails_the_benchmark_but_not_the_others(workspace):
    output, rows = run_bench("race", "smollm", "--source=missing.txt", "--uncompiled", status=2)
    assert "missing.txt" in output and not rows["race"] and len(rows["smollm"]) == 2
