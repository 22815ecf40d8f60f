"""--fp8. A CPU computes the same eight-bit products as a GPU, only slowly, so here it is let in."""

import pytest
import torch
from helpers import assert_same_run, finish, flags, losses, random_model, start, write_corpus
from hf_models import write_model
from test_processes import with_fault
from test_resume import stop_at

from harness import fp8
from harness.errors import UserError
from train import train

FP8 = {"fp8": True, "compile": False}


@pytest.fixture
def allowed(monkeypatch):
    monkeypatch.setattr("harness.runs.run.has_fp8", lambda device: True)


def relative_error(ours, expected):
    return ((ours - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("size", [1e-6, 1.0, 1e4])
def test_the_three_products_are_the_plain_ones_but_for_rounding(size):
    torch.manual_seed(0)
    x = (size * torch.randn(48, 32)).requires_grad_()
    weight = torch.randn(64, 32, requires_grad=True)
    grad = size * torch.randn(48, 64)
    ours, plain = fp8.Fp8Product.apply(x, weight), x @ weight.T
    assert 0.01 < relative_error(ours, plain) < 0.05
    for mine, expected in zip(*(torch.autograd.grad(y, [x, weight], grad) for y in (ours, plain)), strict=True):
        assert 0.01 < relative_error(mine, expected) < 0.08


def test_zeros_stay_zeros():
    x = torch.zeros(16, 16, requires_grad=True)
    y = fp8.Fp8Product.apply(x, torch.zeros(16, 16))
    y.backward(torch.zeros(16, 16))
    assert not y.any() and not x.grad.any()


@pytest.mark.parametrize("arch", ["gpt", "gpt2", "phimind"])
def test_a_converted_model_keeps_its_names_and_is_scored_in_full_precision(arch):
    plain, converted = random_model(arch), random_model(arch)
    fp8.convert_blocks(converted, torch.float32)
    assert list(converted.state_dict()) == list(plain.state_dict())
    ids = torch.arange(21).view(3, 7)  # 16 does not divide them
    assert 0 < relative_error(converted(ids), plain(ids)) < 0.3
    torch.testing.assert_close(converted.eval()(ids), plain.eval()(ids), atol=0, rtol=0)


def test_a_run_ends_near_the_plain_ones_loss(tiny, workspace, allowed):
    write_corpus(workspace / "corpus.txt", sentences=3000)
    plain = train(tiny(max_iters=100, eval_iters=50, eval_interval=0, out_dir="plain"))
    ours = train(tiny(max_iters=100, eval_iters=50, eval_interval=0, **FP8))
    assert losses("run") != losses("plain")
    assert ours["val_loss"] == pytest.approx(plain["val_loss"], abs=0.02)


def test_lora_learns_as_it_does_without(tiny, workspace, allowed):
    write_model(workspace / "base", "qwen3")
    lora = {"init_from": "base", "lora_rank": 4} | dict.fromkeys(["tokenizer", "n_layer", "n_head", "n_embd"])
    plain = train(tiny(out_dir="plain", learning_rate=3e-3, **lora))
    ours = train(tiny(learning_rate=3e-3, **lora, **FP8))
    assert losses("run") != losses("plain")
    assert ours["val_loss"] == pytest.approx(plain["val_loss"], abs=0.1)
    assert ours["val_loss"] < ours["val_loss_before"] - 0.5


def test_resuming_and_recomputing_change_no_bit(tiny, allowed, monkeypatch):
    train(tiny(out_dir="unbroken", **FP8))
    stop_at(7, tiny(recomputed_blocks=2, **FP8), monkeypatch)
    train(tiny(recomputed_blocks=2, **FP8))
    assert_same_run("run", "unbroken")


@pytest.mark.slow
def test_a_sharded_run_learns_as_a_single_process_does(tiny, allowed):
    settings = FP8 | {"gradient_accumulation_steps": 2, "max_iters": 8}
    train(tiny(out_dir="one", **settings))
    script = with_fault("import harness.runs.run\nharness.runs.run.has_fp8 = lambda device: True")
    finish(start(*flags(fsdp=True, **settings), ranks=2, script=script))
    assert losses("run") == pytest.approx(losses("one"), abs=0.01)


def test_a_block_compiles_as_one_graph():
    model = random_model()
    fp8.convert_blocks(model, torch.float32)
    ids = torch.arange(32).view(2, 16)
    eager = torch.autograd.grad(model(ids, ids)["loss"], model.embed)
    for block in model.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(torch.autograd.grad(model(ids, ids)["loss"], model.embed), eager, atol=0.05, rtol=0.05)


def test_it_is_refused_by_name_before_anything_is_prepared(tiny, workspace):
    with pytest.raises(UserError, match="cpu .* has no fp8"):
        train(tiny(fp8=True))
    assert not (workspace / "data").exists()
    assert train(tiny(fp8=True, device="cuda", dry_run=True))["steps"] == 20
