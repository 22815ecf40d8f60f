import json
from dataclasses import asdict, replace
from pathlib import Path

import peft
import pytest
import torch
import transformers
from hf_models import (
    TEMPLATE,
    TEXT,
    VARIANTS,
    add_tokens,
    assert_same_logits,
    scramble,
    theirs,
    write_model,
    write_tokenizer,
)
from safetensors.torch import load_file
from test_extend import GROW, THAI
from test_lora import LORA
from test_tokenizer import sentencepiece_style

from harness.checkpoints.migrate import FORMAT
from harness.checkpoints.models import find_model
from harness.checkpoints.tensors import save_tensors
from harness.errors import UserError
from harness.files import read_json, write_json
from harness.hf import export as hf_export
from harness.hf.conversion import obstacles
from harness.hf.export import export_model
from harness.tokenizer.vocabularies import make_tokenizer
from model import PRESETS, ModelConfig, Transformer
from sample import load_model
from tools.export import main
from train import train

SMALL = {"vocab_size": 320, "block_size": 512, "n_layer": 2, "n_embd": 32}


def save(folder, model, tokenizer):
    tokenizer.save(folder)
    save_tensors(model.state_dict(), folder, "model")
    write_json(folder / "config.json", {"format": FORMAT, "step": 0, "model": asdict(model.config), "lora": None})
    return folder


def from_scratch(folder, arch="gpt", tokenizer="byte", **changes):
    model = scramble(Transformer(ModelConfig(**PRESETS[arch] | SMALL | changes)))
    return save(folder, model, make_tokenizer(tokenizer, [TEXT] * 5))


def export(source, to, *flags):
    main([f"--init_from={source}", f"--to={to}", *flags])
    return to


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


@pytest.mark.parametrize("variant", VARIANTS)
def test_import_then_export_gives_back_the_same_model(tmp_path, variant):
    source = write_model(tmp_path / "source", variant, torch.bfloat16)
    out = export(source, tmp_path / "out")
    torch.testing.assert_close(tensors_in(out), tensors_in(source), atol=0, rtol=0)
    assert find_model(str(out)).settings == find_model(str(source)).settings
    assert_same_logits(source, out)
    assert not {"rope_parameters", "dtype"} & read_json(out / "config.json").keys()  # version 4 would ignore them


def test_a_large_model_is_written_in_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(hf_export, "SHARD_BYTES", 30_000)
    source = write_model(tmp_path / "source", "qwen3", shard_size="20KB", vocab_size=151_936, tie_word_embeddings=True)
    out = export(source, tmp_path / "out")
    assert len(list(out.glob("*.safetensors"))) > 2
    torch.testing.assert_close(tensors_in(out), tensors_in(source), atol=0, rtol=0)
    assert_same_logits(source, out, length=20)


@pytest.mark.parametrize("arch", PRESETS)
def test_every_preset_exports_with_the_same_logits_or_names_what_cannot(tmp_path, arch):
    ours = from_scratch(tmp_path / "ours", arch)
    obstacle = {"phimind": "mixer=", "fast": "value_embeddings="}.get(arch)
    if not obstacle:
        assert_same_logits(ours, export(ours, tmp_path / "out"))
    else:
        with pytest.raises(UserError, match=obstacle):
            export(ours, tmp_path / "out")


@pytest.mark.parametrize(
    ("arch", "changes", "model_type"),
    [
        ("gpt", {}, "qwen3"),
        ("gpt", {"window": 5, "n_kv_head": 2, "tie_embeddings": True, "dropout": 0.1}, "qwen3"),
        ("llama", {"window": 5}, "mistral"),
        ("llama", {"n_head": 3, "head_dim": 8}, "mistral"),
        ("llama", {"bias": True, "rope_theta": 50.0}, "llama"),
        ("gpt2", {"bias": False}, "gpt2"),
    ],
)
def test_settings_choose_the_architecture(tmp_path, arch, changes, model_type):
    out = export(from_scratch(tmp_path / "ours", arch, **changes), tmp_path / "out")
    assert read_json(out / "config.json")["model_type"] == model_type
    assert_same_logits(tmp_path / "ours", out)


@pytest.mark.parametrize(
    ("arch", "key", "value"),
    [
        ("gpt", "token_shift", 2),
        ("gpt", "bigram_rows", 31),
        ("gpt", "bias", True),
        ("gpt", "mixer", "a_new_mixer"),
        ("llama", "mlp", "a_new_mlp"),
        ("llama", "a_new_setting", 3),
        ("llama", "rope_scaling", {"a_new_rule": 3}),
        ("gpt2", "window", 8),
        ("gpt2", "n_kv_head", 2),
        ("gpt2", "head_dim", 16),
    ],
)
def test_what_the_format_cannot_express_is_named(arch, key, value):
    settings = asdict(ModelConfig(**PRESETS[arch] | SMALL))
    assert obstacles(settings) == []
    assert obstacles(settings | {key: value}) == [f"{key}={value}"]


def test_a_refused_export_writes_nothing(tmp_path):
    ours = from_scratch(tmp_path / "ours", token_shift=1)
    with pytest.raises(UserError, match="token_shift=1"):
        export(ours, tmp_path / "out")
    saved = find_model(str(ours))
    with pytest.raises(UserError, match="no place for .*shift"):  # as if a user's own module had no setting
        export_model(replace(saved, settings=saved.settings | {"token_shift": 0}), tmp_path / "out")
    assert list(tmp_path.iterdir()) == [ours]


def test_a_softcap_is_dropped_with_a_warning(tmp_path, capsys):
    out = export(from_scratch(tmp_path / "capped", softcap=2.0), tmp_path / "out")
    assert "warning: the format has no softcap" in capsys.readouterr().err
    assert_same_logits(from_scratch(tmp_path / "plain"), out)


@pytest.mark.parametrize("name", ["byte", "char", "bpe290"])
def test_transformers_gives_the_same_ids_and_never_generates_padding(tmp_path, name):
    ours = from_scratch(tmp_path / "ours", tokenizer=name, vocab_size=2000)
    out = export(ours, tmp_path / "out")
    tokenizer = find_model(str(ours)).tokenizer()
    inputs = transformers.AutoTokenizer.from_pretrained(out)(TEXT, return_tensors="pt")
    assert inputs.input_ids[0].tolist() == tokenizer.encode_prompt(TEXT)
    model = theirs(out)
    assert model.generation_config.eos_token_id == (tokenizer.stop_ids or None)
    assert model.generate(**inputs, max_new_tokens=20).max() < tokenizer.vocab_size


def test_an_imported_model_keeps_its_ids_template_and_sampling_through_one_of_our_folders(tmp_path):
    ids = {"bos_token_id": 1, "eos_token_id": [2, 5], "pad_token_id": 7}
    source = write_model(tmp_path / "source", "qwen3", **ids)
    write_json(source / "generation_config.json", ids | {"do_sample": True, "temperature": 0.6})
    saved = find_model(str(source))
    out = export(save(tmp_path / "ours", load_model(saved), saved.tokenizer()), tmp_path / "out")
    model = theirs(out)
    assert {key: getattr(model.config, key) for key in ids} == ids
    assert {2, 5} <= set(model.generation_config.eos_token_id)
    generation = model.generation_config
    assert (generation.bos_token_id, generation.pad_token_id, generation.temperature) == (1, 7, 0.6)
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE


def test_a_tokenizers_length_and_padding_side_are_kept_through_one_of_our_folders(tmp_path):
    source = add_tokens(write_model(tmp_path / "source", "llama"), [], model_max_length=77, padding_side="left")
    saved = find_model(str(source))
    out = export(save(tmp_path / "ours", load_model(saved), saved.tokenizer()), tmp_path / "out")
    oracle = transformers.AutoTokenizer.from_pretrained(out)
    assert len(oracle(TEXT * 9, truncation=True).input_ids) == 77 and oracle.padding_side == "left"


@pytest.mark.parametrize(
    ("text", "model_type"), [(THAI, "llama"), ("le blé du moulin à vent " * 200, "qwen2")], ids=["Thai", "French"]
)
def test_a_qwen2_with_new_tokens_gets_the_same_ones_in_transformers(tiny, text, model_type):
    write_model(Path("base"), "qwen2")
    Path("new.txt").write_text(text, encoding="utf-8")
    train(tiny(**GROW | {"source": "new.txt", "max_iters": 1}))
    out = export("run", Path("out"))
    mixed = text[:300] + TEXT
    assert transformers.AutoTokenizer.from_pretrained(out).encode(mixed) == find_model("run").tokenizer().encode(mixed)
    assert_same_logits("run", out)
    assert_same_logits(out, out)
    assert read_json(out / "config.json")["model_type"] == model_type


def test_a_qwen2_that_transformers_would_split_differently_is_refused_before_training(tiny):
    write_tokenizer(write_model(Path("base"), "qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=0))
    with pytest.raises(UserError, match="window=9 in a qwen2"):
        export("base", "out")
    with pytest.raises(UserError, match="window=9 in a qwen2.*\n.*export_interval=0"):
        train(tiny(**LORA, export_interval=5))
    assert not Path("run/checkpoints").exists()


def test_the_adapter_of_a_copied_base_loads_from_any_folder(tiny, monkeypatch, tmp_path):
    export(write_model(Path("published"), "llama"), "base")
    train(tiny(**LORA | {"max_iters": 1}))
    export("run", "adapter", "--adapter=True")
    train(tiny(**LORA | {"init_from": "published", "max_iters": 1, "out_dir": "other"}))
    Path("published").rename("moved")
    main(["other", "--init_from=moved", "--to=other_adapter", "--adapter=True"])
    monkeypatch.chdir("data")
    for name in ("adapter", "other_adapter"):
        base = peft.PeftConfig.from_pretrained(tmp_path / name).base_model_name_or_path
        assert Path(base, "config.json").is_file()


def test_a_sentencepiece_model_is_carried_over_or_missed_aloud(tmp_path, capsys):
    export(from_scratch(tmp_path / "bytes"), tmp_path / "out0")
    assert "tokenizer.model" not in capsys.readouterr().err
    source = write_model(tmp_path / "source", "llama")
    (source / "tokenizer_config.json").unlink()
    sentencepiece_style(source)
    assert not (export(source, tmp_path / "out1") / "tokenizer.model").exists()
    assert "without a tokenizer.model" in capsys.readouterr().err

    (source / "tokenizer.model").write_bytes(bytes(range(256)))
    saved = find_model(str(source))
    out = export(save(tmp_path / "ours", load_model(saved), saved.tokenizer()), tmp_path / "out2")
    assert (out / "tokenizer.model").read_bytes() == bytes(range(256))
    assert "tokenizer.model" not in capsys.readouterr().err
    oracle = transformers.AutoTokenizer.from_pretrained(out)
    assert oracle("the hat").input_ids == saved.tokenizer().encode_prompt("the hat")
    assert (export(source, out, "--overwrite") / "tokenizer.model").exists()


def test_dtype_picks_the_precision_and_never_overflows(tmp_path):
    ours = from_scratch(tmp_path / "ours")
    exact = export(ours, tmp_path / "exact")
    half = export(ours, tmp_path / "half", "--dtype=bfloat16")
    torch.testing.assert_close(
        tensors_in(half), {k: v.bfloat16() for k, v in tensors_in(exact).items()}, atol=0, rtol=0
    )
    assert read_json(half / "config.json")["torch_dtype"] == "bfloat16"
    saved = find_model(str(ours))
    model = load_model(saved)
    model.head.data[0, 0] = 1e5
    with pytest.raises(UserError, match="lm_head.weight has values too large"):
        export(save(tmp_path / "large", model, saved.tokenizer()), half, "--dtype=float16", "--overwrite")
    assert tensors_in(half)["lm_head.weight"].dtype == torch.bfloat16


def test_only_an_untouched_earlier_export_is_ever_replaced(tmp_path):
    ours = from_scratch(tmp_path / "ours")
    out = tmp_path / "out"
    out.mkdir()
    export(ours, out)
    with pytest.raises(UserError, match="--overwrite"):
        export(ours, out)
    export(from_scratch(tmp_path / "other", "gpt2"), out, "--overwrite")
    assert json.loads((out / "config.json").read_text())["model_type"] == "gpt2"
    (out / "notes.md").write_text("mine")
    published = write_model(tmp_path / "published", "llama")
    before = sorted(tmp_path.rglob("*"))
    for target in (out, ours, published, tmp_path, out / "notes.md"):
        with pytest.raises(UserError, match="new folder"):
            export(ours, target, "--overwrite")
    assert sorted(tmp_path.rglob("*")) == before
