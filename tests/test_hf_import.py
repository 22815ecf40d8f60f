import fnmatch
import json
import shutil
from dataclasses import fields

import peft
import pytest
import torch
import transformers
from hf_models import LLAMA3, TEMPLATE, TEXT, VARIANTS, add_tokens, assert_same_logits, edit_config, theirs, write_model
from safetensors.torch import load_file, save_file
from server import Server

from harness.errors import UserError
from harness.hf import hub
from harness.hf.architectures import ARCHITECTURES
from harness.hf.config_file import read_settings
from harness.hf.importing import import_model
from model import ModelConfig
from sample import load_model


def edit_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("variant", VARIANTS)
def test_import_gives_the_logits_of_transformers(tmp_path, variant):
    assert_same_logits(write_model(tmp_path, variant), tmp_path)


def test_sharded_tied_qwen3_with_the_full_vocabulary(tmp_path):
    write_model(tmp_path, "qwen3", torch.bfloat16, "20KB", vocab_size=151_936, tie_word_embeddings=True)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_logits(tmp_path, tmp_path, length=40)


@pytest.mark.parametrize("key", ["rope_type", "type"])
def test_both_spellings_of_rope_mean_the_same(tmp_path, key):
    new = write_model(tmp_path / "new", "llama3")
    old = write_model(tmp_path / "old", "llama3")
    edit_config(old, ["rope_parameters"], rope_theta=500.0, rope_scaling={key: "llama3"} | LLAMA3)
    assert_same_logits(old, new)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_absent_keys_have_the_defaults_of_transformers(model_type):
    spelled_out = transformers.AutoConfig.for_model(model_type).to_dict()
    assert read_settings("m", {"model_type": model_type}) == read_settings("m", spelled_out)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_an_import_states_its_whole_architecture(model_type):
    stated = read_settings("m", {"model_type": model_type})
    assert {field.name for field in fields(ModelConfig)} - stated.keys() == {"dropout", "softcap"}  # a run's choices


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "qwen3_moe"}, "qwen3_moe"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "yarn"),
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, "linear"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "low_freq_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"attention_bias": True}, "attention_bias"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"model_type": "gemma3", "text_config": {"rope_scaling": {"rope_type": "yarn"}}}, "yarn"),
        ({"model_type": "gemma3", "quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"model_type": "qwen3_5_moe"}, "qwen3_5_moe"),
        ({"model_type": "qwen3_5_text", "partial_rotary_factor": 0.75}, "partial_rotary_factor"),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0]}, "no_rope_layers"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"model_type": "llama", "mlp_bias": True}, "mlp_bias"),
        ({"model_type": "gpt2", "activation_function": "gelu"}, "activation_function"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(tmp_path, config, named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3"} | config))
    with pytest.raises(UserError, match=named):
        import_model(str(tmp_path))


def test_gpt2_as_first_published_has_no_prefix_and_stores_its_masks(tmp_path):
    old = write_model(tmp_path / "old", "gpt2")
    new = write_model(tmp_path / "new", "gpt2")
    masks = {"h.0.attn.bias": torch.ones(1, 1, 8, 8), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    edit_weights(old, lambda tensors: {k.removeprefix("transformer."): v for k, v in tensors.items()} | masks)
    assert_same_logits(old, new)


def test_a_tied_model_may_store_its_head_unless_it_differs(tmp_path):
    write_model(tmp_path, "qwen2")
    edit_weights(tmp_path, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    assert_same_logits(tmp_path, tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors | {"lm_head.weight": tensors["lm_head.weight"] + 1})
    with pytest.raises(UserError, match="tie_word_embeddings"):
        import_model(str(tmp_path)).weights()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors | {"score.weight": torch.ones(2, 32)}, "score.weight"),
        (lambda tensors: tensors | {"model.norm.weight": torch.ones(3)}, "model.norm.weight of shape"),
        (lambda tensors: {k: v for k, v in tensors.items() if "1.mlp.up" not in k}, "layers.1.mlp.up_proj"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_named(tmp_path, change, named):
    edit_weights(write_model(tmp_path, "llama"), change)
    with pytest.raises(UserError, match=named):
        import_model(str(tmp_path)).weights()


def test_an_adapter_is_named_with_its_base_model_and_a_cure(tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "owner/base"}))
    with pytest.raises(UserError, match="PEFT adapter for owner/base.*\n.*merge_and_unload"):
        import_model(str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))  # some trainers copy the base's
    with pytest.raises(UserError, match="PEFT adapter"):
        import_model(str(tmp_path)).weights()


def test_an_adapter_beside_whole_weights_is_named_and_not_applied(tmp_path, capsys):
    plain = write_model(tmp_path / "plain", "llama")
    both = write_model(tmp_path / "both", "llama")
    peft.get_peft_model(theirs(both), peft.LoraConfig(r=2, init_lora_weights=False)).save_pretrained(both)
    assert_same_logits(both, plain)
    assert capsys.readouterr().err.count("PEFT adapter (adapter_config.json), which is not applied") == 1


@pytest.mark.parametrize("config", [{"eos_token": "<new>"}, {"chat_template": "{{ messages }}<new>"}], ids=str)
def test_a_token_that_is_needed_and_has_no_row_is_named(tmp_path, config):
    add_tokens(write_model(tmp_path, "llama", vocab_size=300), ["<new>"], special=True, **config)
    with pytest.raises(UserError, match="needs the token <new>.*300 rows"):
        import_model(str(tmp_path)).tokenizer()


def test_what_is_no_model_is_named(tmp_path):
    (tmp_path / "model.gguf").touch()
    for path in (tmp_path, tmp_path / "model.gguf"):
        with pytest.raises(UserError, match="holds no model"):
            import_model(str(path))


def test_pickled_weights_and_lost_shards_are_named(tmp_path):
    write_model(tmp_path, "llama", shard_size="50KB")
    next(tmp_path.glob("model-00002-*")).unlink()
    with pytest.raises(UserError, match="model-00002"):
        import_model(str(tmp_path)).weights()
    (tmp_path / "model.safetensors.index.json").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="pytorch_model.bin"):
        import_model(str(tmp_path)).weights()


@pytest.mark.parametrize("variant", ["qwen2", "gpt2"])
def test_any_rows_can_be_read_alone(tmp_path, variant):
    for rows in import_model(str(write_model(tmp_path, variant))).weights().values():
        third = rows.shape[0] // 3
        assert torch.equal(torch.cat([rows[:third], rows[third:-3], rows[-3:]]), rows[:])


def test_only_what_is_needed_is_downloaded(tmp_path, monkeypatch):
    remote = write_model(tmp_path / "remote", "llama", shard_size="50KB")
    cache = tmp_path / "cache"
    needed = {path.name for path in remote.iterdir()}
    for name in ("consolidated.safetensors", "pytorch_model.bin", "model.onnx"):
        (remote / name).touch()
    cache.mkdir()

    def fetch(repo_id, patterns, revision):
        for path in remote.iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in patterns):
                shutil.copy(path, cache)
        return cache

    monkeypatch.setattr(hub, "fetch", fetch)
    saved = import_model("owner/model")
    assert [path.name for path in cache.iterdir()] == ["config.json"]
    saved.tokenizer()
    assert not list(cache.glob("*.safetensors"))
    load_model(saved)
    assert {path.name for path in cache.iterdir()} == needed


@pytest.fixture
def loopback_hub(tmp_path, monkeypatch):
    """A hub on loopback, with an empty cache."""
    with Server() as server:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url())
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server


def publish(repo, commit, variant, shard_size):
    """Put a model in the hub's cache, as the newest commit of its repository."""
    snapshot = write_model(repo / "snapshots" / commit, variant, shard_size=shard_size)
    (repo / "refs").mkdir(exist_ok=True)
    (repo / "refs/main").write_text(commit)
    return snapshot


@pytest.mark.parametrize("shard_size", ["1GB", "50KB"], ids=["one file", "shards"])
def test_all_files_come_from_the_revision_of_the_config(loopback_hub, tmp_path, shard_size):
    repo = tmp_path / "cache/models--owner--model"
    first = publish(repo, "a" * 40, "llama", shard_size)
    saved = import_model("owner/model")
    assert saved.revision == first.name

    second = publish(repo, "b" * 40, "gpt2", shard_size)
    (second / "tokenizer_config.json").write_text(json.dumps({"chat_template": "changed"}))
    assert import_model("owner/model").revision == second.name

    expected = import_model(str(first))
    assert expected.revision is None
    loopback_hub.log.clear()
    for model in (saved, import_model("owner/model", first.name)):
        assert model.tokenizer().chat_template == TEMPLATE
        torch.testing.assert_close(load_model(model).state_dict(), load_model(expected).state_dict(), atol=0, rtol=0)
    assert {request.path for request in loopback_hub.log} == {f"/api/models/owner/model/revision/{first.name}"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
@torch.no_grad()
def test_published_models_give_the_ids_and_logits_of_transformers(name):
    saved = import_model(name)
    ids = saved.tokenizer().encode_prompt(TEXT * 4)
    assert ids == transformers.AutoTokenizer.from_pretrained(name)(TEXT * 4).input_ids
    inputs = torch.tensor([ids])
    # GPT-2's logits reach 300 in size, and transformers' spelled-out GELU rounds differently from torch's fused one.
    torch.testing.assert_close(load_model(saved)(inputs), theirs(name)(inputs).logits, atol=1e-3, rtol=1e-5)
