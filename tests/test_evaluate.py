import json
import math
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from helpers import ROOT
from hf_models import TEXT, theirs, write_model
from safetensors.torch import load_file, save_file
from test_hf_export import export

from harness.errors import RunError, UserError
from harness.hf.importing import import_model
from harness.scoring import encode_answer, score_text
from sample import load, load_model
from tools.evaluate import main
from train import train


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), "gpt2", vocab_size=300)


@pytest.fixture(scope="module")
def oracle(folder):
    return theirs(folder).requires_grad_(False), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def evaluate(folder, tmp_path, capsys):
    def run(content, *flags):
        path = tmp_path / ("text.txt" if isinstance(content, str) else "rows.jsonl")
        path.write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)), "utf-8")
        main([f"--init_from={folder}", f"--source={path}", "--device=cpu", *flags])
        return json.loads(capsys.readouterr().out)

    return run


def log_probability(oracle, context, continuation):
    model, tokenizer = oracle
    ids = torch.tensor([tokenizer(f"{context} {continuation}").input_ids])
    labels = ids.clone()
    start = len(tokenizer(context).input_ids)
    labels[:, :start] = -100
    return -model(ids, labels=labels).loss.item() * (ids.size(1) - start)


def test_a_text_that_fits_has_the_loss_of_transformers(evaluate, oracle, folder):
    model, tokenizer = oracle
    ids = torch.tensor([tokenizer(TEXT).input_ids])
    loss = model(ids, labels=ids).loss.item()
    tokens = ids.size(1) - 1
    size = len(TEXT.encode()) - len(tokenizer.decode(ids[0, :1]).encode())
    expected = {"loss": loss, "perplexity": math.exp(loss), "bpb": loss * tokens / math.log(2) / size, "tokens": tokens}
    assert evaluate(TEXT) == pytest.approx(expected, rel=1e-4)
    assert evaluate(TEXT) == load(folder, device="cpu").score(TEXT)
    assert evaluate([{"id": 1, "text": TEXT}]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("block_size", "batch_size"), [(1, 50), (16, 1), (16, 3), (512, 2)])
def test_a_long_text_is_scored_once_in_consecutive_windows(evaluate, oracle, block_size, batch_size):
    model, tokenizer = oracle
    text = TEXT * (12 if block_size == 512 else 2)
    ids = torch.tensor(tokenizer(text).input_ids)
    loss_sum = 0.0
    assert len(ids) > block_size + 1
    for inputs, targets in zip(ids[:-1].split(block_size), ids[1:].split(block_size), strict=True):
        loss_sum += torch.nn.functional.cross_entropy(model(inputs[None]).logits[0], targets, reduction="sum").item()
    scores = evaluate(text, f"--block_size={block_size}", f"--batch_size={batch_size}")
    assert scores["tokens"] == len(ids) - 1
    assert scores["loss"] == pytest.approx(loss_sum / (len(ids) - 1), rel=1e-5)


def test_flags_choose_the_excerpt(evaluate):
    assert evaluate(TEXT, "--eval_text_start=The cat", "--eval_text_chars=11") == evaluate("The cat sat")
    assert evaluate(TEXT, "--max_chars=13") == evaluate("Longtemps, je")


def test_softcap_scores_the_capped_logits(evaluate, oracle):
    model, tokenizer = oracle
    ids = torch.tensor(tokenizer(TEXT).input_ids)
    loss = torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0].tanh(), ids[1:])
    assert evaluate(TEXT, "--softcap=1")["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_quantize_scores_the_model_that_sampling_would_use(evaluate, folder):
    assert evaluate(TEXT) != evaluate(TEXT, "--quantize=nf4") == load(folder, device="cpu", quantize="nf4").score(TEXT)


def test_a_continuation_counts_only_if_all_of_it_is_greedy(evaluate, oracle, monkeypatch):
    _, tokenizer = oracle
    cycle = tokenizer(" sat on the").input_ids  # a model that, after any other token, starts on these and repeats them
    logits = torch.zeros(300, 300)
    logits[:, cycle[0]] = 1
    logits[cycle, cycle[1:] + cycle[:1]] = 2
    monkeypatch.setattr("model.Transformer.forward", lambda self, ids, keep: logits[ids[keep]])
    right = ["sat", "sat on the", " sat on"]
    wrong = ["on", "sat on the mat"]
    rows = [{"context": "ไทย " * i + "🤗", "continuation": words} for i, words in enumerate(right + wrong)]
    assert evaluate(rows, "--batch_size=3")["accuracy"] == 3 / 5


def test_continuations_have_the_perplexity_of_transformers(evaluate, oracle):
    words = TEXT.split()
    pairs = [(" ".join(words[:i]), words[i]) for i in range(1, 12)]
    scores = evaluate([{"context": context, "continuation": word} for context, word in pairs], "--batch_size=4")
    assert scores["count"] == len(pairs)
    expected = -sum(log_probability(oracle, *pair) for pair in pairs) / len(pairs)
    assert math.log(scores["perplexity"]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("key", ["accuracy", "accuracy_norm"])
def test_the_chosen_answer_is_the_likeliest_to_transformers(evaluate, oracle, key):
    words = TEXT.split()
    rows = []
    for i in range(1, 14):
        query = " ".join(words[:i])
        choices = [" ".join(words[i + j : i + 2 * j + 1]) for j in range(3)]
        merits = [log_probability(oracle, query, c) / (len(c) if key == "accuracy_norm" else 1) for c in choices]
        best = merits.index(max(merits))
        rows.append({"query": query, "choices": choices, "gold": best if i > 3 else (best + 1) % 3})
    scores = evaluate(rows, "--batch_size=5")
    assert (scores[key], scores["count"]) == (10 / 13, 13)
    assert scores["accuracy"] != scores["accuracy_norm"]


def test_a_context_may_be_long_or_empty_or_end_in_a_space(folder):
    tokenizer = import_model(str(folder)).tokenizer()
    cat = tokenizer.encode(" cat")
    assert encode_answer(tokenizer, "The ", "cat", 8).ids == encode_answer(tokenizer, "The", "cat", 8).ids
    assert encode_answer(tokenizer, "", " cat", 8).ids == [tokenizer.eos_id, *cat]
    long = encode_answer(tokenizer, TEXT + "The", "cat", 8)
    assert (long.ids, long.length) == (tokenizer.encode(TEXT + "The cat")[-9:], len(cat))


@pytest.mark.parametrize(
    ("good", "bad", "named"),
    [
        ({"context": "a", "continuation": "b"}, {"context": "a"}, "continuation"),
        ({"context": "a", "continuation": "b"}, {"context": "a ", "continuation": ""}, "empty"),
        ({"context": "a", "continuation": "b"}, {"context": "a", "continuation": TEXT * 20}, "block_size"),
        ({"query": "a", "choices": ["b"], "gold": 0}, {"query": "a", "choices": ["b"], "gold": 1}, "gold is 1"),
        ({"query": "a", "choices": ["b"], "gold": "0"}, {"query": "a", "choices": "b", "gold": 0}, "choices"),
    ],
)
def test_a_bad_row_is_named_with_its_file_and_line(evaluate, good, bad, named):
    with pytest.raises(UserError, match=rf"(?s)rows\.jsonl line 2: .*{named}"):
        evaluate([good, bad])


def test_one_token_and_too_many_positions_are_refused(evaluate):
    with pytest.raises(UserError, match="fewer than two tokens"):
        evaluate("a")
    with pytest.raises(UserError, match="only 512 positions"):
        evaluate(TEXT, "--block_size=513")


@pytest.mark.parametrize("content", [TEXT, [{"query": "a", "choices": ["b", "c"], "gold": 0}]])
def test_a_diverged_model_gets_no_score(evaluate, tmp_path, content):
    path = write_model(tmp_path / "nan", "llama") / "model.safetensors"
    save_file({name: tensor * math.nan for name, tensor in load_file(path).items()}, path)
    with pytest.raises(RunError, match="not finite"):
        evaluate(content, f"--init_from={path.parent}")


def test_a_huge_loss_does_not_overflow_and_check_precedes_each_batch(folder):
    saved = import_model(str(folder))
    checks = []
    model = load_model(saved)
    model.norm.weight.data *= 1e4
    scores = score_text(model, saved.tokenizer(), TEXT, 8, "cpu", 2, check=lambda: checks.append(1))
    assert scores["loss"] > 1000
    assert math.isfinite(scores["perplexity"])
    assert len(checks) == math.ceil(scores["tokens"] / 16)


@pytest.mark.slow
def test_lm_evaluation_harness_scores_an_export_as_we_do(tiny, evaluate):
    """By the manual's own task file and command."""
    train(tiny(tokenizer="bpe300", block_size=64, max_iters=30))
    export("run", Path("my-model"))
    words = Path("corpus.txt").read_text().split()
    chance = random.Random(0)
    rows = []
    for i in range(100):
        choices = [" ".join(words[i + 4 : i + 6]), *(" ".join(chance.sample(words, size)) for size in (1, 2, 3))]
        rows.append({"query": " ".join(words[i : i + 4]), "choices": list(dict.fromkeys(choices)), "gold": 0})
    ours = evaluate(rows, "--init_from=run")
    assert 0 < ours["accuracy"] != ours["accuracy_norm"] > 0

    page = (ROOT / "docs/evaluating.md").read_text(encoding="utf-8")
    Path("mine.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", page)[1])
    command = [sys.executable, "-m", *re.search(r"(?m)^lm_eval .*", page)[0].split(), "--output_path=scores"]
    subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": "hub"}, check=True)
    [file] = Path("scores").rglob("*.json")
    scores = json.loads(file.read_text())["results"]["mine"]
    assert (scores["acc,none"], scores["acc_norm,none"]) == pytest.approx((ours["accuracy"], ours["accuracy_norm"]))
