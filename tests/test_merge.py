"""tools.merge gives what the same arithmetic gives in transformers."""

import json
from pathlib import Path

import pytest
import torch
from hf_models import add_tokens, edit_config, theirs, write_model
from transformers import AutoTokenizer

from harness.checkpoints import blending
from harness.errors import UserError
from tools import export, merge
from train import train


def write_other(name, variant="llama", seed=1, **changes):
    """A model of the variant's shape with weights of its own."""
    folder = write_model(Path(name), variant, **changes)
    model = theirs(folder)
    generator = torch.Generator().manual_seed(seed)
    for p in model.parameters():
        p.data += 0.1 * torch.randn(p.shape, generator=generator)
    model.save_pretrained(folder)
    return folder


def weights(name):
    return theirs(name).state_dict()


@pytest.mark.parametrize("variant", ["qwen3", "qwen2", "gpt2"])
@pytest.mark.parametrize(
    ("flags", "formula"),
    [
        ([], lambda a, b, c: (a + b) / 2),
        (["--weight=0.2"], lambda a, b, c: 0.8 * a + 0.2 * b),
        (["--minus=c"], lambda a, b, c: a + b - c),
        (["--minus=c", "--weight=1.5"], lambda a, b, c: a + 1.5 * (b - c)),
    ],
)
def test_a_merge_equals_its_arithmetic(workspace, monkeypatch, variant, flags, formula):
    monkeypatch.setattr(blending, "READ_VALUES", 1000)
    a, b, c = (weights(write_other(name, variant, seed)) for seed, name in enumerate("abc"))
    merge.main(["a", "b", "--to=merged", *flags])
    torch.testing.assert_close(weights("merged"), {name: formula(a[name], b[name], c[name]) for name in a})


def test_half_precision_is_kept_unless_more_is_asked_for(workspace):
    write_model(Path("a"), "llama", torch.bfloat16)
    theirs(write_other("b")).bfloat16().save_pretrained("b")
    mean = {name: (weights("a")[name] + b) / 2 for name, b in weights("b").items()}
    merge.main(["a", "b", "--to=half"])
    merge.main(["a", "b", "--to=full", "--dtype=float32"])
    torch.testing.assert_close(weights("half"), {k: v.bfloat16().float() for k, v in mean.items()}, atol=0, rtol=0)
    torch.testing.assert_close(weights("full"), mean, atol=0, rtol=0)


@pytest.mark.parametrize("order", [["run/final", "base"], ["base", "run/final"]])
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_new_tokens_stay_as_they_were_learned(workspace, capsys, order, lora_rank):
    old = len(AutoTokenizer.from_pretrained(write_model(Path("base"), "llama")))
    settings = {"extend_vocab": 30, "lora_rank": lora_rank, "learning_rate": 0.01, "max_iters": 3, "block_size": 32}
    train(init_from="base", source="corpus.txt", out_dir="run", **settings)
    export.main(["run/final", "--to=trained"])
    merge.main([*order, "--to=merged"])
    assert "the tokenizer of run/final" in capsys.readouterr().err

    expected = weights("trained")
    for name, original in weights("base").items():
        rows = old if name in ("model.embed_tokens.weight", "lm_head.weight") else len(original)
        expected[name][:rows] = (expected[name][:rows] + original[:rows]) / 2
    torch.testing.assert_close(weights("merged"), expected)
    assert AutoTokenizer.from_pretrained("merged").vocab == AutoTokenizer.from_pretrained("trained").vocab


def test_an_adapted_base_model_gets_the_chat_models_template_and_stop_token(workspace, capsys):
    add_tokens(write_model(Path("base"), "llama", eos_token_id=0), [], chat_template=None, eos_token="<|endoftext|>")
    write_other("chat")
    train(init_from="base", source="corpus.txt", out_dir="run", extend_vocab=30, max_iters=1, block_size=32)
    merge.main(["run", "chat", "--minus=base", "--to=merged"])
    assert "the tokenizer of run, and the chat template of chat" in capsys.readouterr().err
    ours, chat = (AutoTokenizer.from_pretrained(name) for name in ("merged", "chat"))
    assert (ours.chat_template, ours.eos_token) == (chat.chat_template, chat.eos_token)
    assert len(ours) > len(chat)
    assert chat.eos_token_id in json.loads(Path("merged/generation_config.json").read_text())["eos_token_id"]


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (lambda: write_other("b", num_hidden_layers=3), [], "a has n_layer=2, and b has 3"),
        (lambda: edit_config(Path("b"), rms_norm_eps=0.1), [], "norm_eps"),
        (lambda: write_other("c", "qwen3"), ["--minus=c"], "c has"),
        (lambda: [add_tokens(Path(name), [f"<{name}>"]) for name in "ab"], [], "'<a>' in a, and '<b>' in b"),
        (lambda: None, ["--weight=50"], "weight=50"),
        (lambda: None, ["--minus=b", "--weight=nan"], "weight"),
        (lambda: None, ["b"], "two models, not 3"),
        (lambda: None, ["--to=a"], "not an earlier export"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(workspace, change, flags, cause):
    write_other("a")
    write_other("b", seed=2)
    change()
    with pytest.raises(UserError, match=cause):
        merge.main(["a", "b", "--to=merged", *flags])
    assert not Path("merged").exists()
