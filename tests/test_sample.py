import io
import json
import sys
from pathlib import Path

import pytest
import torch
from helpers import TINY, random_model

import sample
from harness.errors import RunError, UserError
from harness.settings import SamplingSettings
from harness.tokenizer.vocabularies import make_tokenizer
from train import train

BYTES = make_tokenizer("byte", [])


def sampler_of(model=None, **settings):
    return sample.Sampler(model, BYTES, SamplingSettings(**settings), torch.Generator().manual_seed(0))


def generated(model, prompt, **settings):
    return [token for [token] in sampler_of(model, **settings).generate(prompt)]


def run_sample(monkeypatch, capsys, *args):
    capsys.readouterr()
    monkeypatch.setattr(sys, "argv", ["sample.py", "--device=cpu", *args])
    sample.main()
    return capsys.readouterr().out


@pytest.mark.parametrize("arch", ["gpt", "gpt2"])
def test_greedy_decoding_goes_on_past_the_context_over_the_latest_tokens(arch):
    model = random_model(arch, block_size=8)
    tokens = list(range(20))
    context = tokens[-8:]
    for _ in range(30):
        tokens.append(model(torch.tensor([context]))[0, -1].argmax().item())
        context = [*context, tokens[-1]] if len(context) < 8 else tokens[-6:]
    assert generated(model, tokens[:20], temperature=0, max_new_tokens=30) == tokens[20:]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.15, 0.5, 0.05, 0.3]),
        ({"temperature": 0.5}, [0.0225, 0.25, 0.0025, 0.09]),
        ({"temperature": 1e-45}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 0.5, 0, 0.3]),
        ({"top_p": 0.9}, [0.15, 0.5, 0, 0.3]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"min_p": 0.2}, [0.15, 0.5, 0, 0.3]),
        ({"repetition_penalty": 2}, [0.15, 0.25, 0.05, 0.3]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(settings, expected):
    logits = torch.tensor([0.15, 0.5, 0.05, 0.3]).log().expand(20_000, 4)
    tokens = sampler_of(**{"temperature": 1} | settings).pick_tokens(logits, context=torch.ones(20_000, 1).long())
    shares = tokens.bincount(minlength=4) / 20_000
    assert shares.tolist() == pytest.approx([p / sum(expected) for p in expected], abs=0.015)
    assert [share == 0 for share in shares] == [p == 0 for p in expected]


def test_padding_ids_are_never_sampled():
    model = random_model(vocab_size=4 * BYTES.vocab_size)
    tokens = generated(model, [1], temperature=100, top_k=0, max_new_tokens=100)
    assert 0.9 * BYTES.vocab_size < max(tokens) < BYTES.vocab_size


def test_logits_that_are_not_finite_are_named():
    model = random_model()
    model.head.data[3] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        generated(model, [1])


def test_samples_stream_whole_characters_and_each_stops_at_its_stop_token(monkeypatch):
    rows = [BYTES.encode(text) + [BYTES.eos_id] + BYTES.encode("x" * 30) for text in ("é ไทย 🤗", "à")]
    monkeypatch.setattr(sample.Sampler, "generate", lambda *args: map(list, zip(*rows, strict=False)))
    steps = list(sampler_of().stream([BYTES.bos_id], count=2))
    first, second = zip(*steps, strict=True)
    assert [piece for piece in first if piece] == list("é ไทย 🤗")
    assert [piece for piece in second if piece] == ["à"]


def test_the_command_finds_the_newest_run_and_reads_its_prompt(tiny, monkeypatch, capsys):
    with pytest.raises(UserError, match="no trained run"):
        run_sample(monkeypatch, capsys)
    train(tiny(out_dir="out/z_older", max_iters=1))
    train(tiny(out_dir="out/newer", max_iters=80, eval_interval=0))
    greedy = ["--temperature=0", "--max_new_tokens=4"]
    assert run_sample(monkeypatch, capsys, "--start=the mi", *greedy) == "the miller\n"
    Path("prompt.txt").write_text("the café.\r\nthe mi", encoding="utf-16", newline="")
    assert run_sample(monkeypatch, capsys, "--start=FILE:prompt.txt", *greedy) == "the café.\nthe miller\n"
    three = run_sample(monkeypatch, capsys, "--num_samples=3", "--max_new_tokens=60")
    assert len(set(three.split("\n---------------\n"))) == 3
    assert three == run_sample(
        monkeypatch, capsys, "--num_samples=3", "--max_new_tokens=60", "--init_from=out/newer/final"
    )
    tuned = ["--init_from=out/z_older", "--out_dir=out/newer"]  # as a fine-tuning config would give them
    assert three == run_sample(monkeypatch, capsys, "--num_samples=3", "--max_new_tokens=60", *tuned)
    with pytest.raises(UserError, match="Ω"):
        run_sample(monkeypatch, capsys, "--start=the Ω")


def test_a_chat_model_answers_each_turn_and_stops(tiny, monkeypatch, capsys):
    turns = [
        {"role": role, "content": text}
        for role, text in [("user", "hi"), ("assistant", "ไง"), ("user", "and"), ("assistant", "bye")]
    ]
    chats = [{"messages": [{"role": "user", "content": "hi" + "!" * (i % 7)}, *turns[1:]]} for i in range(70)]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    train(tiny(source="chats.jsonl", block_size=96, max_iters=60, eval_interval=0))
    monkeypatch.setattr(sys, "stdin", io.StringIO("hi!\n\nand\n"))
    assert run_sample(monkeypatch, capsys, "--out_dir=run", "--chat", "--temperature=0") == "ไง\nbye\n"
    assert run_sample(monkeypatch, capsys, "--out_dir=run", "--chat", "--temperature=0", "--start=hi!!") == "ไง\n"


def test_train_and_load_from_python_do_what_the_commands_do(workspace, monkeypatch, capsys):
    settings = TINY | {"out_dir": None, "max_iters": 40, "block_size": 64, "tokenizer": "byte"}
    result = train("config/shakespeare_char.py", **settings)
    folder = result["out_dir"]
    model = sample.load(folder, device="cpu")
    printed = run_sample(monkeypatch, capsys, folder, "--start=the ", "--max_new_tokens=30")
    assert printed == f"the {model.generate('the ', max_new_tokens=30)}\n"
    assert model.generate("the ", max_new_tokens=30) != model.generate("the ", max_new_tokens=30, seed=1337)
    printed = run_sample(monkeypatch, capsys, folder, "--start=hi", "--system=stone", "--max_new_tokens=30")
    turns = [{"role": "system", "content": "stone"}, {"role": "user", "content": "hi"}]
    assert printed == model.chat("hi", system="stone", max_new_tokens=30, seed=1337) + "\n"
    assert printed == model.chat(turns, max_new_tokens=30, seed=1337) + "\n"
    ids = torch.tensor([model.tokenizer.encode("the miller")])
    loss = torch.nn.functional.cross_entropy(model.model(ids)[0, :-1], ids[0, 1:])
    assert model.score("the miller")["loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: train(n_layers=2), "Did you mean n_layer"),
        (lambda: train("config/nope.py"), "no config file"),
        (lambda: train(norm="batch"), "one of rms, layer"),
        (lambda: sample.load("./nowhere"), "no folder"),
        (lambda: sampler_of().encode_chat([("user", "hi")]), "not messages"),
    ],
)
def test_a_mistake_in_python_raises(workspace, call, message):
    with pytest.raises(UserError, match=message):
        call()
