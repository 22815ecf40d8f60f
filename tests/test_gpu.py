"""What only a real device can show. `python -m tools.bench --check` runs this on a GPU, and in CI on a CPU."""

import os
import re
import shutil
import socket
from pathlib import Path

import pytest
import torch
from helpers import LOOPBACK, assert_same_run, events, finish, flags, losses, random_model, start
from hf_models import write_model
from test_fit import packed_rows
from test_model import random_ids
from torch.utils._python_dispatch import TorchDispatchMode

from harness import devices, distributed, kernels
from harness.checkpoints.folders import checkpoints
from harness.settings import Config
from harness.settings.defaults import with_rates
from model import PRESETS, Cache
from optim import MuonAdamW, build_optimizer, clip_gradients
from train import train

pytestmark = pytest.mark.gpu
DEVICE = os.environ.get("NANOMILL_DEVICE", "cuda")


@pytest.fixture
def device(monkeypatch):
    for key, value in (LOOPBACK | {"NCCL_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(key, value)
    torch.compiler.reset()
    yield devices.pick_device(DEVICE)  # a missing GPU is an error, so the check cannot pass by skipping
    torch.set_float32_matmul_precision("highest")


class Recording(TorchDispatchMode):
    names = ()

    def __torch_dispatch__(self, operator, types, args=(), keywords=None):
        self.names += (operator.name(),)
        return operator(*args, **keywords or {})


@pytest.mark.parametrize("arch", PRESETS)
@pytest.mark.parametrize("n_kv_head", [4, 2])
def test_attention_takes_a_fused_kernel(device, arch, n_kv_head):
    if device.type == "mps":
        pytest.skip("MPS has no fused kernel for training")
    model, ids = random_model(arch, n_embd=256, n_kv_head=n_kv_head).to(device), random_ids(48).to(device)
    dtype = devices.pick_dtype(None, device)
    with devices.autocast(device, dtype), Recording() as recording:
        model(ids, ids)
    used = {name for name in recording.names if re.search("scaled_dot|varlen|safe_softmax", name)}
    allowed = ["flash", "varlen", "cudnn"] + ["efficient"] * (dtype != torch.bfloat16)  # cuDNN's is flash too
    assert used and all(any(kind in name for kind in allowed) for name in used), used


@pytest.mark.parametrize(("window", "lengths"), [(6, None), (0, [[3, 38, 7], [47, 1]]), (6, [[3, 38, 7], [47, 1]])])
def test_windows_and_packed_documents_get_the_values_of_the_plain_form(device, monkeypatch, window, lengths):
    def outcome():
        with devices.autocast(device, devices.pick_dtype(None, device)):
            logits = model(ids, packed=packed)
        return logits, torch.autograd.grad(logits.square().mean(), model.blocks[0].mixer.qkv.weight)[0]

    model, ids = random_model(window=window, n_kv_head=2).to(device), torch.randint(50, (2, 48), device=device)
    packed = [x.to(device) for x in packed_rows(lengths)] if lengths else []
    fast = outcome()
    monkeypatch.setattr(kernels, "takes_flash", lambda q: False)
    for ours, plain in zip(fast, outcome(), strict=True):
        assert (ours - plain).norm() < 0.05 * plain.norm()


@pytest.mark.parametrize(
    "way", [{"micro_batch_size": 1}, {"recomputed_blocks": 1}, {"offload_optimizer": True}], ids=str
)
@pytest.mark.parametrize(
    "compiled", [False, pytest.param(True, marks=pytest.mark.skipif(DEVICE == "cpu", reason="slow"))]
)
def test_each_way_of_fitting_learns_as_the_plain_run_does(tiny, device, way, compiled):
    train(tiny(device=DEVICE, max_iters=8, compile=False, out_dir="plain"))
    train(tiny(device=DEVICE, max_iters=8, compile=compiled, **way))  # with four passes, weights are also cast once
    assert len(losses("run")) == 8 and losses("run") == pytest.approx(losses("plain"), abs=0.05)


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_lora_learns_as_it_does_on_a_cpu(tiny, workspace, device, quantize):
    pytest.importorskip("bitsandbytes" if quantize else "torch")
    write_model(workspace / "base", "qwen3")
    settings = dict.fromkeys(["tokenizer", "n_layer", "n_head", "n_embd"]) | {"init_from": "base", "lora_rank": 4}
    settings |= {"quantize": quantize, "learning_rate": 3e-3, "compile": False}
    here, plain = train(tiny(device=DEVICE, **settings)), train(tiny(out_dir="plain", **settings))
    assert events("run", "eval")[0]["val_loss"] - 0.5 > here["val_loss"] == pytest.approx(plain["val_loss"], abs=0.15)


def test_muon_orthogonalises_a_matrix_of_qwens_size(device):
    weight = torch.zeros((12288, 2048) if device.type == "cuda" else (384, 64), device=device, requires_grad=True)
    weight.grad = torch.randn_like(weight)
    MuonAdamW([{"params": [weight], "lr": 6**-0.5, "momentum": 0.95, "steps": 5, "weight_decay": 0}]).step()
    sizes = torch.linalg.svdvals(weight.detach().cpu())
    assert sizes.min() > 0.6 and sizes.max() < 1.3


@pytest.mark.parametrize("keep_gathered", [False, True])
def test_a_sharded_model_gives_the_gradients_of_a_plain_one(device, keep_gathered):
    """FSDP2 in a group of one, which a single GPU can run."""
    if device.type == "mps":
        pytest.skip("MPS has no process groups")
    plain, sharded, ids = random_model().to(device), random_model().to(device), random_ids(48).to(device)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", address, rank=0, world_size=1)
    try:
        distributed.shard(sharded, distributed.World(device), torch.float32, keep_gathered)
        for last in (False, True):
            with distributed.exchanging(sharded, last, keep_gathered):
                (plain(ids, ids) + sharded(ids, ids)).backward()
        grads = [p.grad.full_tensor() for p in sharded.parameters()]
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(grads, [p.grad for p in plain.parameters()], atol=1e-2, rtol=1e-2)


class RefusingToWait(TorchDispatchMode):
    """Fails at any operator whose result, or its shape, torch marks as depending on a tensor's values."""

    def __torch_dispatch__(self, operator, types, args=(), keywords=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        if operator is torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        assert not waits, f"{operator} waits for the device"
        return operator(*args, **keywords or {})


@pytest.mark.parametrize("arch", PRESETS)
def test_the_passes_and_clipping_never_wait_for_the_device(device, arch):
    model, ids = random_model(arch, softcap=10.0).to(device), random_ids(48).to(device)
    optimizer, dtype = build_optimizer(model, with_rates(Config(), 32)), devices.pick_dtype(None, device)

    def step():
        with devices.autocast(device, dtype):
            loss = model(ids, ids)
        loss.backward()
        return clip_gradients(optimizer, 1.0, scale=1 / ids.sum())

    step()  # the first may wait
    with RefusingToWait():
        grad_norm = step()
        for wait in (grad_norm.item, lambda: ids[ids > 0]):
            with pytest.raises(AssertionError, match="waits for the device"):
                wait()
    if device.type == "cuda":  # which also sees copies, and the optimizer
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("arch", PRESETS)
def test_decoding_on_the_device_equals_the_parallel_pass_on_a_cpu(device, arch):
    model, ids, cache = random_model(arch, n_kv_head=2), random_ids(48), Cache(48)
    with devices.inference(model):
        expected = model(ids)
        model.to(device)
        decoded = torch.cat([model(piece.to(device), cache=cache) for piece in ids.split([9, 1, 1, 37], 1)], dim=1)
    torch.testing.assert_close(decoded.cpu(), expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_learns_as_fp32_does(tiny, device, dtype):
    full = train(tiny(device=DEVICE, compile=False, max_iters=40, dtype="float32", out_dir="full"))
    half = train(tiny(device=DEVICE, compile=False, max_iters=40, dtype=dtype))
    assert events("run", "eval")[0]["val_loss"] > 2 and half["val_loss"] == pytest.approx(full["val_loss"], abs=0.1)


@pytest.mark.parametrize("arch", PRESETS)
def test_compiled_training_follows_uncompiled(tiny, device, arch, capsys):
    window = 6 if "window" in PRESETS[arch] else 0
    settings = {"device": DEVICE, "arch": arch, "n_layer": 1, "max_iters": 8, "window": window}
    train(tiny(**settings, compile=False, out_dir="eager"))
    train(tiny(**settings, compile=True))
    assert "running uncompiled" not in capsys.readouterr().err
    assert len(losses("run")) == 8 and losses("run") == pytest.approx(losses("eager"), abs=0.05)


def test_a_deterministic_run_resumes_on_the_same_bits(workspace, device):
    settings = {"device": DEVICE, "deterministic": True, "dropout": 0.1, "n_kv_head": 1, "save_interval": 10}
    finish(start(*flags(**settings, out_dir="unbroken")))
    shutil.copytree("unbroken", "run")
    for later in (checkpoints(Path("run"))[-1], "run/final"):
        shutil.rmtree(later)
    Path("run/result.json").unlink()
    assert "resuming" in finish(start(*flags(**settings)))
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize("fsdp", [False, True])
def test_two_devices_train_as_one_does(workspace, device, fsdp):
    if device.type != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    settings = {"device": device.type, "compile": False, "max_iters": 8, "gradient_accumulation_steps": 2}
    finish(start(*flags(**settings, out_dir="one")))
    finish(start(*flags(**settings, fsdp=fsdp), ranks=2))
    assert len(losses("run")) == 8 and losses("run") == pytest.approx(losses("one"), abs=0.05)
