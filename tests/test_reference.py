"""What is loaded or exported is the model that was trained. Run as a script, this records harness/hf/reference.json."""

import itertools
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import finish, flags, start
from test_hacking import edited_copy

import model
from harness import lora
from harness.checkpoints import probe
from harness.errors import UserError
from harness.hf import reference
from harness.hf.architectures import ARCHITECTURES
from harness.hf.conversion import split_weights
from harness.hf.export import model_config
from harness.hf.layers import layer_settings
from harness.hf.layout import is_transposed
from sample import load
from tools import evaluate, export
from train import train


def cases():
    found = {}
    for model_type, architecture in ARCHITECTURES.items():
        switches = [key for key in reference.SWITCHES if key in [*architecture.keys, "norm_gain"]]
        layers = [{}]
        if "window" in layer_settings(model_type):
            layers += [{"window": 1}] if model_type == "mistral" else [{"window": 1}, reference.MIXED_WINDOWS]
        for *values, changes in itertools.product(*[[0, 1]] * len(switches), layers):
            settings = architecture.fixed | dict(zip(switches, values, strict=True)) | changes
            config = model.ModelConfig(vocab_size=1, block_size=probe.LONGEST, **settings)
            found[reference.case_name(model_type, config)] = model_type, config
    return found.values()


@torch.no_grad()
def logits_in_transformers(model_type, config):
    case = reference.case_probe(model_type, config)
    config = case.model
    weights = {name: probe.made_up_values(name, p.shape).float() for name, p in case.build().state_dict().items()}
    parts = {name: part.read(name, torch.float32) for name, part in split_weights(weights, model_type, config).items()}
    settings = model_config(model_type, vars(config) | {"tie_embeddings": bool(config.tie_embeddings)}, torch.float32)
    theirs = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**settings, pad_token_id=None)
    ).eval()
    loaded = theirs.load_state_dict({name: t.T if is_transposed(name) else t for name, t in parts.items()}, False)
    assert not loaded.unexpected_keys and set(loaded.missing_keys) <= {"lm_head.weight"}
    return probe.some_of(theirs(probe.made_up_tokens(config)).logits)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_the_recorded_logits_are_transformers_and_model_py_gives_them(model_type):
    recorded = json.loads(reference.RECORDED.read_text())
    configs = [config for kind, config in cases() if kind == model_type]
    for config in configs:
        assert reference.code_obstacles(model_type, config) == []
    for config in (configs[0], configs[-1]):
        expected = logits_in_transformers(model_type, config)
        assert recorded[reference.case_name(model_type, config)] == pytest.approx(expected, abs=5e-4)


def other_activation(patch):
    def forward(self, x):
        gate, value = self.up(x).chunk(2, dim=-1)
        return self.out(F.gelu(gate) * value)

    patch.setattr(model.SwiGLU, "forward", forward)


def window_in_every_other_layer(patch):
    stock = model.Block.__init__

    def init(self, config, number):
        stock(self, config, number)
        self.mixer.window = 8 * (number % 2)

    patch.setattr(model.Block, "__init__", init)


def same_results_by_other_means(patch):
    def forward(self, x):
        gate, value = self.up(x).chunk(2, dim=-1)
        return self.out(value * gate / (1 + (-gate).exp()))

    patch.setattr(model.SwiGLU, "forward", forward)


@pytest.mark.parametrize("edit", [other_activation, window_in_every_other_layer])
def test_an_edited_model_is_neither_exported_nor_run_by_other_code(tiny, monkeypatch, capsys, edit):
    with monkeypatch.context() as patch:
        edit(patch)
        train(tiny(max_iters=4))
        assert "not exportable to Hugging Face or GGUF: model.py has been edited" in capsys.readouterr().err
        assert load("run").generate("the", max_new_tokens=5)
        for target in ("folder", "file.gguf"):
            with pytest.raises(UserError, match="model.py has been edited"):
                export.main(["run", f"--to={target}"])
        with pytest.raises(UserError, match="model.py has been edited"):
            train(tiny(out_dir="other", export_interval=10))

    for command in (
        lambda: load("run"),
        lambda: load("run/checkpoints/step_000004"),
        lambda: evaluate.main(["run", "--source=corpus.txt"]),
        lambda: export.main(["run", "--to=folder"]),
        lambda: train(tiny(max_iters=4, eval_only=True)),
    ):
        with pytest.raises(UserError, match=r"computed something else.*\n.*run.code"):
            command()
    assert not Path("folder").exists()

    capsys.readouterr()
    train(tiny(init_from="run", out_dir="next", max_iters=1))
    assert "it goes on under today's" in capsys.readouterr().err
    assert train(tiny(max_iters=6))["steps"] == 6
    assert load("run").generate("the", max_new_tokens=5)


def test_a_run_that_is_lengthened_after_an_edit_finishes_without_its_old_export(tiny, monkeypatch):
    train(tiny(max_iters=2, export_interval=2))
    other_activation(monkeypatch)
    assert train(tiny(max_iters=4))["steps"] == 4
    assert not Path("run/export/final").exists() and Path("run/export/before_the_edit").is_dir()


def test_an_edit_that_changes_no_result_refuses_nothing(tiny, monkeypatch):
    train(tiny(max_iters=4))
    before = load("run").score("the wheel turns")
    same_results_by_other_means(monkeypatch)
    assert load("run").score("the wheel turns") == pytest.approx(before)
    export.main(["run", "--to=folder"])
    assert Path("folder/model.safetensors").exists()


def test_edited_adapters_are_not_merged_as_plain_ones(tiny, monkeypatch):
    train(tiny(out_dir="base", max_iters=2))
    monkeypatch.setattr(lora.Adapter, "forward", lambda self, x: self.b(self.a(x)))
    train(tiny(init_from="base", lora_rank=4, max_iters=2))
    with pytest.raises(UserError, match="no longer plain LoRA"):
        export.main(["run", "--to=folder"])


def test_the_copy_that_a_refusal_names_samples_the_model(workspace):
    fork = edited_copy("# model.py\n-        return self.out(F.silu(gate) * value)\n+        return self.out(gate)\n")
    finish(start(*flags(max_iters=2), script=fork / "train.py", env={"PYTHONPATH": str(fork)}))
    with pytest.raises(UserError) as refusal:
        load("run")
    script, folder = str(refusal.value).split()[-2:]
    assert "the" in finish(start(folder, "--start=the", "--max_new_tokens=3", script=Path(script).resolve()))


if __name__ == "__main__":
    lines = [f'"{reference.case_name(*case)}": {logits_in_transformers(*case)}' for case in cases()]
    reference.RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
