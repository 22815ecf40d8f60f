import json
import re
from pathlib import Path

import pytest
import torch
from helpers import config_of, train_from_args

from harness.distributed import World
from harness.memory import MemoryEstimate
from harness.sizes import model_size
from model import Context, Transformer, rope_table
from train import train

CARDS = ["--memory_gb=80", "--memory_gb=24", "--memory_gb=8 --lora_rank=16"]


def dry_run(*args):
    return train_from_args(*args, "--dry_run")


def test_the_plan_is_that_of_the_real_run(tiny, capsys):
    changes = {
        "tokenizer": "byte",
        "gradient_accumulation_steps": 2,
        "n_embd": 128,
        "keep_last": 0,
        "export_interval": 20,
    }
    planned = train(tiny(dry_run=True, **changes))
    assert list(Path().iterdir()) == [Path("corpus.txt")]
    said = capsys.readouterr().err
    result = train(tiny(**changes))
    assert [planned[key] for key in ("params", "steps", "tokens")] == [
        result[key] for key in ("params", "steps", "tokens")
    ]
    assert "\n".join(said.splitlines()[:4]) in capsys.readouterr().err
    for key, folder in [("checkpoints", "checkpoints"), ("exports", "export")]:
        written = sum(path.stat().st_size for path in Path("run", folder).rglob("*.safetensors"))
        assert planned["disk_gb"][key] == pytest.approx(written / 1e9, abs=6e-4)


@pytest.mark.parametrize(("arch", "window"), [("gpt", 0), ("jirack", 6), ("phimind", 6)])
def test_estimated_activations_are_near_what_a_real_pass_keeps(arch, window):
    cfg = config_of(arch=arch, window=window, n_layer=2, n_head=4, n_embd=32, block_size=48)
    block = Transformer(cfg.model).blocks[0]
    rope = rope_table(cfg.model, torch.arange(48))

    def kept_bytes(rows):
        x = torch.ones(rows, 48, 32, requires_grad=True)
        context = Context(torch.zeros(rows, 48, dtype=torch.long), rope)
        with torch.profiler.profile(profile_memory=True) as profile:
            output = block(x, context)
        del output  # until here, it has kept alive what the backward pass would need
        return sum(event.self_cpu_memory_usage for event in profile.events())

    estimate = MemoryEstimate(cfg, World(torch.device("cpu")), model_size(cfg))
    assert 48 * estimate.kept_per_token[0] == pytest.approx(kept_bytes(rows=2) - kept_bytes(rows=1), rel=0.2)


def test_7b_is_planned_with_no_corpus_for_any_number_of_processes(workspace):
    eight, two = (dry_run("config/jirack_7b.py", "--device=cuda", f"--processes={n}") for n in (8, 2))
    assert eight["steps"] * eight["tokens_per_step"] / eight["params"] == pytest.approx(20, rel=0.01)
    assert eight["memory_split_gb"]["optimizer"] == pytest.approx(eight["params"] / 1e9, abs=1e-3)
    assert two["memory_split_gb"]["weights"] == pytest.approx(4 * eight["memory_split_gb"]["weights"], abs=1e-2)
    assert dry_run("config/jirack_7b.py", "--n_embd=64", "--n_head=2")["params"] < 5e6


@pytest.mark.parametrize("size", ["tiny", "small", "base"])
def test_phimind_is_planned_to_fit_a_24_gb_gpu(workspace, size):
    assert dry_run(f"config/phimind_{size}.py", "--device=cuda", "--memory_gb=24")["memory_gb"] < 23


def test_the_french_config_needs_only_the_models_config_json(workspace, capsys):
    shape = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16}
    shape |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936, "tie_word_embeddings": True}
    Path("qwen").mkdir()
    Path("qwen/config.json").write_text(json.dumps({"model_type": "qwen3", "max_position_embeddings": 40_960, **shape}))
    command = ["config/french_qwen.py", "--init_from=qwen", "--device=cuda"]
    large, small, least = (dry_run(*command, *flags.split()) for flags in CARDS)
    assert (large["params"], large["tokens_per_step"]) == (1_720_574_976, 64 * 8192)
    assert large["fitted"]["recomputed_blocks"] == 0 and small["fitted"]["offload_optimizer"]
    assert 40 < large["memory_gb"] < 48 and 20 < small["memory_gb"] < 24 and 6 < least["memory_gb"] < 8
    capsys.readouterr()
    dry_run(*command, "--memory_gb=8")
    assert "It would with --lora_rank=16; or" in capsys.readouterr().err


@pytest.mark.parametrize("room", [10, 6])
def test_a_run_that_will_not_fit_is_told_what_would(workspace, capsys, room):
    args = ["config/jirack_1b.py", "--device=cuda", "--batch_size=8", f"--memory_gb={room}"]
    before = dry_run(*args)
    count = re.search(r"will not fit.* on (\d+) devices", capsys.readouterr().err)[1]
    after = dry_run(*args, f"--processes={count}")
    assert after["memory_gb"] <= room < before["memory_gb"] and after["tokens_per_step"] == before["tokens_per_step"]


def test_more_processes_than_micro_batches_are_planned_for(workspace, capsys):
    assert dry_run("config/jirack_7b.py", "--device=cuda", "--processes=16")["tokens_per_step"] == 16 * 4096
    assert "--gradient_accumulation_steps=16" in capsys.readouterr().err


def test_a_plan_uses_the_size_of_a_local_corpus(tiny):
    settings = {"max_iters": 1000, "max_epochs": 1}
    assert train(tiny(dry_run=True, **settings))["steps"] == pytest.approx(train(tiny(**settings))["steps"], rel=0.05)


def test_many_passes_over_the_data_are_warned_of(tiny, capsys):
    train(tiny(max_chars=200))
    assert "passes over the data" in capsys.readouterr().err
