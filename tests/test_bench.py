"""The benchmark at toy sizes: that it is fair, and how it fails. No test asserts a speed."""

import importlib
import io
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

import pytest
import torch
from corpora import save
from helpers import ROOT, config_of, finish, random_model, start, write_corpus
from hf_models import write_model

import harness
import train
from harness.errors import RunError, UserError
from tools.bench import command
from tools.bench.cases.steps import check_same_size
from tools.bench.cases.subwords import shortest_winner
from tools.bench.jobs import JobFailed, our_job, peer_job, take_turns
from tools.bench.results import Row
from tools.bench.workers import ours
from tools.bench.workers.steps import PlainStep
from tools.bench.workers.turns import Turns

TOY_JOBS = """
import os, sys

def write_letters(letters, turns):
    print("chatter, which must not be taken for a result")
    for letter in letters:
        with open("order.txt", "a") as file:
            file.write(letter)
        turns.end_turn()
    return len(letters)

def fail(message, turns):
    turns.end_turn()
    sys.exit(message)

def read_variable(name, turns):
    return os.environ.get(name, "unset")
"""

# It reports as nanoGPT does, and leaves a model that knows nothing.
FAKE_NANOGPT = """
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

# Its loss is lower than any real model's, and the lower the higher its rates.
FAKE_NANOCHAT = """
import torch

GPTConfig = dict

class GPT(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def init_weights(self):
        pass

    def setup_optimizer(self, matrix_lr, **other_rates):
        self.loss = 1e-4 / matrix_lr
        return torch.optim.SGD([{"params": [self.weight], "initial_lr": 0.0}])

    def forward(self, inputs, targets, loss_reduction="mean"):
        count = (targets >= 0).sum() if loss_reduction == "sum" else 1
        return count * (self.loss + self.weight)
"""


@pytest.fixture
def toy_jobs(workspace, monkeypatch):
    """A module of jobs that both this process and a worker can import."""
    Path("toy_jobs.py").write_text(TOY_JOBS)
    monkeypatch.syspath_prepend(workspace)
    monkeypatch.setenv("PYTHONPATH", str(workspace))
    yield importlib.import_module("toy_jobs")
    del sys.modules["toy_jobs"]


@pytest.fixture
def turns():
    """The turns of a worker that never has to wait."""
    return Turns(io.BytesIO(b"\n" * 100), io.BytesIO())


def test_workers_work_strictly_in_turns(toy_jobs):
    jobs = {"long": our_job(toy_jobs.write_letters, "abcd"), "short": our_job(toy_jobs.write_letters, "12")}
    finished = take_turns(jobs)
    assert Path("order.txt").read_text() == "a1b2cd"
    assert finished["long"].result == 4
    assert finished["short"].result == 2


def test_a_worker_that_fails_is_named_with_its_last_words(toy_jobs):
    jobs = {"sound": our_job(toy_jobs.write_letters, "abcdefgh"), "broken": our_job(toy_jobs.fail, "out of flour")}
    with pytest.raises(JobFailed, match=r"(?s)broken ended with status 1.*out of flour"):
        take_turns(jobs)


def test_a_peer_runs_without_the_variables_that_nanomill_sets(toy_jobs, monkeypatch):
    monkeypatch.setitem(harness.ADDED_TO_ENVIRONMENT, "OUR_DEFAULT", "set")
    monkeypatch.setenv("OUR_DEFAULT", "set")
    read = toy_jobs.read_variable
    finished = take_turns({"ours": our_job(read, "OUR_DEFAULT"), "peer": peer_job(read, "OUR_DEFAULT")})
    assert finished["ours"].result == "set"
    assert finished["peer"].result == "unset"


def test_a_peer_starts_without_importing_nanomill():
    code = "import sys; from tools.bench.workers import huggingface, nanochat, nanogpt; print(*sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    imported = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split()
    assert "torch" in imported
    assert "harness" not in imported
    assert "model" not in imported  # nanoGPT has a model.py of its own


@pytest.mark.parametrize(("word", "cause"), [("smolm", "unknown case"), ("--nanogpt=.", "not a checkout")])
def test_a_mistake_is_refused_before_anything_runs(workspace, monkeypatch, word, cause):
    monkeypatch.setattr(sys, "argv", ["bench", word])
    with pytest.raises(UserError, match=cause):
        command.main()
    assert not Path("out").exists()


def test_models_are_compared_only_if_they_differ_by_no_more_than_gains():
    with_gains = random_model(norm_gain=True).count_parameters()
    without_gains = random_model(norm_gain=False)
    check_same_size(with_gains, without_gains.count_parameters(), without_gains.config)
    shallow = random_model(n_layer=1)
    with pytest.raises(RunError, match="the two models differ"):
        check_same_size(with_gains, shallow.count_parameters(), shallow.config)


def test_a_preset_is_listed_with_its_shortest_run_that_reached_the_peers_loss():
    rows = [Row("--arch=gpt, 9 steps"), Row("--arch=fast, 3 steps"), Row("--arch=fast, 4 steps")]
    assert shortest_winner(rows, "fast") is rows[2]  # none did
    rows += [Row("--arch=fast, 5 steps", speed_ratio=2.0), Row("--arch=fast, 6 steps", speed_ratio=1.5)]
    assert shortest_winner(rows, "fast") is rows[3]
    assert shortest_winner(rows, "gpt") is rows[0]


def test_an_edit_to_the_step_in_train_py_is_what_gets_timed(tiny, turns, monkeypatch):
    work = ours.StepsWork(config_of(tiny()), steps=3)
    assert len(ours.train_steps(work, turns).seconds) == 3
    monkeypatch.setattr(train, "clip_gradients", lambda *args, **keywords: torch.tensor(math.nan))
    with pytest.raises(FloatingPointError):
        ours.train_steps(work, turns)


@pytest.mark.parametrize(("grad_clip", "distance"), [(0.5, 0.5), (0, 100)])
def test_the_peers_step_clips_the_mean_gradient_of_its_microbatches(grad_clip, distance):
    model = torch.nn.Linear(1, 1, bias=False)
    before = model.weight.item()
    step = PlainStep(2, 1, 4, vocab_size=9, grad_clip=grad_clip, device=torch.device("cpu"), dtype=torch.float32)
    step.take(model, lambda ids: 100 * model.weight.sum(), torch.optim.SGD(model.parameters(), lr=1))
    assert before - model.weight.item() == pytest.approx(distance, rel=1e-4)


def test_the_time_of_our_loop_leaves_out_its_first_step_and_its_evaluations(tiny, turns, monkeypatch):
    elapsed = []  # the clock moves only in steps and evaluations

    def taking(seconds, function):
        def slowed(*args):
            elapsed.append(seconds)
            return function(*args)

        return slowed

    monkeypatch.setattr(turns, "clock", lambda: sum(elapsed))
    monkeypatch.setattr(train, "estimate_loss", taking(100, train.estimate_loss))
    monkeypatch.setattr(train, "train_step", taking(1, train.train_step))
    run = ours.whole_run(ours.RunWork(tiny(max_iters=7, eval_interval=3), turn_each_step=True), turns)
    assert run.loop_s == 6
    assert turns.turns_taken == 7


def run_bench(*args, status=0):
    """Runs the command at toy sizes. Returns what it printed, and each case's rows in results.json."""
    output = finish(start(*args, "--toy", "--device=cpu", script="tools/bench/__main__.py"), status)
    assert Path("out/bench/chart.png").read_bytes().startswith(b"\x89PNG")
    contests = json.loads(Path("out/bench/results.json").read_text())["contests"]
    return output, {name: contest["rows"] for name, contest in contests.items()}


@pytest.mark.slow
def test_a_racer_that_reaches_nanogpts_loss_gets_the_ratio_of_their_times(workspace):
    write_corpus(workspace / "corpus.txt", sentences=1000)
    Path("peer/config").mkdir(parents=True)
    Path("peer/config/train_shakespeare_char.py").touch()
    Path("peer/train.py").write_text(FAKE_NANOGPT)
    _, rows = run_bench("race", "--nanogpt=peer", "--source=corpus.txt")

    theirs, *racers = rows["race"]
    characters = set(Path("corpus.txt").read_text(encoding="utf-8"))
    assert theirs["loss"] == pytest.approx(math.log(len(characters)))
    assert any("speed_ratio" in row for row in racers)
    for row in racers:
        assert 0 < row["train_s"] < row["process_s"]
        if row["loss"] <= theirs["loss"]:
            assert row["speed_ratio"] == pytest.approx(theirs["train_s"] / row["train_s"])


@pytest.mark.slow
def test_nanochat_races_at_its_best_rates_and_a_racer_that_falls_short_gets_no_ratio(workspace):
    write_corpus(workspace / "corpus.txt", sentences=1000)
    Path("peer/nanochat").mkdir(parents=True)
    Path("peer/nanochat/gpt.py").write_text(FAKE_NANOCHAT)
    _, rows = run_bench("subwords", "--nanochat=peer", "--corpus=corpus.txt")

    theirs, default, fast = rows["subwords"]
    assert theirs["name"].startswith("corpus: nanochat, 3 times its rates")
    assert theirs["tokens"] == default["tokens"]
    for row in [default, fast]:
        assert row["loss"] > theirs["loss"]
        assert "speed_ratio" not in row


@pytest.mark.slow
def test_the_cases_of_equal_work_run_beside_their_peers(workspace):
    write_model(workspace / "base", "qwen3")
    save(workspace / "chats.jsonl", [{"question": f"The cat {i}?", "answer": "The dog sat."} for i in range(200)])
    local_copies = ["--model=base", "--base=base", "--chats=chats.jsonl"]
    output, rows = run_bench(
        "softcap", "delta", "context", "generate", "lora", "overhead", *local_copies, "--uncompiled"
    )
    assert "measured peak" in output

    for case in ("softcap", "context", "generate"):
        theirs, mine = rows[case][:2]
        assert mine["speed_ratio"] == pytest.approx(median(theirs["seconds"]) / median(mine["seconds"]))
        assert mine["speed_ratio"] == pytest.approx(mine["tokens_per_s"] / theirs["tokens_per_s"])
        assert f"{mine['speed_ratio']:.2f}x" in output

    peft, mine, _four_bits = rows["lora"]
    assert mine["loss"] == pytest.approx(peft["loss"], abs=0.08)  # the adapters start from other random values
    assert mine["memory_ratio"] == pytest.approx(mine["memory_gb"] / peft["memory_gb"])

    _bare, whole = rows["overhead"]
    assert f"{whole['overhead']:.1%}" in output


@pytest.mark.slow
def test_both_sides_are_measured_compiled_too(workspace):
    _, rows = run_bench("qwen")
    names = [row["name"] for row in rows["qwen"]]
    assert names == ["transformers", "nanomill", "transformers, compiled", "nanomill, compiled"]


@pytest.mark.slow
def test_a_case_that_cannot_run_fails_the_benchmark_but_not_the_others(workspace):
    output, rows = run_bench("race", "smollm", "--source=missing.txt", "--uncompiled", status=2)
    assert "missing.txt" in output
    assert not rows["race"]
    assert len(rows["smollm"]) == 2
