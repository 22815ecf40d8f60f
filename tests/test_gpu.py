"""What only a real device can show. `python -m tools.bench --check` runs this on a GPU, and in CI on a CPU."""

import os
import re
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
from corpora import save
from helpers import (
    LOOPBACK,
    assert_same_run,
    config_of,
    events,
    finish,
    flags,
    losses,
    random_model,
    start,
    write_corpus,
)
from hf_models import write_model
from torch.utils._python_dispatch import TorchDispatchMode

from data import Row, make_batch
from harness import devices, parallel
from harness.checkpoints.folders import checkpoints
from harness.distributed import World
from harness.fused_loss import FusedLoss
from model import PRESETS, Cache, loss_terms
from optim import MuonAdamW, build_optimizer, clip_gradients
from train import train

pytestmark = pytest.mark.gpu
DEVICE = os.environ.get("NANOMILL_DEVICE", "cuda")
LENGTH = 48  # `random_model`'s context


@pytest.fixture
def device(monkeypatch):
    for key, value in (LOOPBACK | {"NCCL_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(key, value)
    torch.compiler.reset()
    yield devices.pick_device(DEVICE)  # a missing GPU is an error, so the check cannot pass by skipping
    torch.set_float32_matmul_precision("highest")


def random_ids():
    return torch.randint(50, (2, LENGTH), generator=torch.Generator().manual_seed(0))


def packed_batch(chat_lengths):
    """Returns random rows, each packed with chats of these lengths."""
    rows = []
    for ids, lengths in zip(random_ids().numpy(), chat_lengths, strict=True):
        starts = np.concatenate([np.arange(length) == 0 for length in lengths])
        rows.append(Row(ids, ids, starts))
    return make_batch(rows, has_chats=True)


def fastest_autocast(device):
    return devices.autocast(device, devices.pick_dtype(None, device))


class Recording(TorchDispatchMode):
    """Notes the name of every operator that runs."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), keywords=None):
        self.names.add(operator.name())
        return operator(*args, **keywords or {})


@pytest.mark.parametrize("arch", PRESETS)
@pytest.mark.parametrize("n_kv_head", [4, 2])
def test_attention_takes_a_fused_kernel(device, arch, n_kv_head):
    if device.type == "mps":
        pytest.skip("MPS has no fused kernel for training")
    model = random_model(arch, n_embd=256, n_kv_head=n_kv_head).to(device)
    ids = random_ids().to(device)
    with fastest_autocast(device), Recording() as recording:
        model(ids, ids)

    fused = "flash|varlen|cudnn"  # cuDNN's is flash too
    if devices.pick_dtype(None, device) != torch.bfloat16:
        fused += "|efficient"
    used = [name for name in recording.names if re.search("scaled_dot|varlen|safe_softmax", name)]
    assert used
    for name in used:
        assert re.search(fused, name), used


CHAT_LENGTHS = [[3, 38, 7], [47, 1]]


@pytest.mark.parametrize(("window", "packed"), [(6, False), (0, True), (6, True)])
def test_windows_and_packed_documents_get_the_values_of_the_plain_form(device, monkeypatch, window, packed):
    model = random_model(window=window, n_kv_head=2).to(device)
    batch = packed_batch(CHAT_LENGTHS).to(device)

    def logits_and_gradient():
        with fastest_autocast(device):
            logits = model(batch.inputs, documents=batch.documents if packed else None)
        [gradient] = torch.autograd.grad(logits.square().mean(), model.blocks[0].mixer.qkv.weight)
        return logits, gradient

    with_flash = logits_and_gradient()
    monkeypatch.setattr("model.can_use_flash", lambda q: False)
    with_masks = logits_and_gradient()
    for fast, plain in zip(with_flash, with_masks, strict=True):
        assert (fast - plain).norm() < 0.05 * plain.norm()


def assert_learns_alike(run, reference):
    assert len(losses(run)) == 8
    assert losses(run) == pytest.approx(losses(reference), abs=0.05)


@pytest.mark.parametrize(
    "way", [{"micro_batch_size": 1}, {"recomputed_blocks": 1}, {"offload_optimizer": True}], ids=str
)
@pytest.mark.parametrize("compiled", [False, True])
def test_each_way_of_fitting_learns_as_the_plain_run_does(tiny, device, way, compiled):
    if compiled and device.type == "cpu":
        pytest.skip("slow")
    train(tiny(device=DEVICE, max_iters=8, compile=False, out_dir="plain"))
    train(tiny(device=DEVICE, max_iters=8, compile=compiled, **way))
    assert_learns_alike("run", "plain")


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_lora_learns_as_it_does_on_a_cpu(tiny, workspace, device, quantize):
    if quantize:
        pytest.importorskip("bitsandbytes")
    write_model(workspace / "base", "qwen3")
    settings = {"init_from": "base", "lora_rank": 4, "quantize": quantize, "learning_rate": 3e-3, "compile": False}
    settings |= dict.fromkeys(["tokenizer", "n_layer", "n_head", "n_embd"])  # unset: the base model has its own
    on_device = train(tiny(device=DEVICE, **settings))
    on_cpu = train(tiny(out_dir="plain", **settings))
    assert on_device["val_loss"] < events("run", "eval")[0]["val_loss"] - 0.5
    assert on_device["val_loss"] == pytest.approx(on_cpu["val_loss"], abs=0.15)


@pytest.mark.parametrize("way", [{}, {"recomputed_blocks": 1}], ids=str)
def test_fp8_learns_as_the_plain_run_does(tiny, workspace, device, way):
    if not devices.has_fp8(device):
        pytest.skip("this device has no fp8")
    write_corpus(workspace / "corpus.txt", sentences=3000)
    settings = {"device": DEVICE, "max_iters": 100, "eval_iters": 50, "eval_interval": 0}
    plain = train(tiny(**settings, compile=False, out_dir="plain"))
    ours = train(tiny(**settings, fp8=True, **way))
    assert ours["val_loss"] == pytest.approx(plain["val_loss"], abs=0.02)


def test_packed_chats_are_compiled_once_and_learned_alike(tiny, workspace, device):
    source = save(workspace / "chats.jsonl", [{"question": "Why? " * (1 + i % 9), "answer": "So."} for i in range(90)])
    settings = {"device": DEVICE, "source": source, "block_size": 128, "n_layer": 1, "max_iters": 8}
    train(tiny(**settings, compile=False, out_dir="eager"))
    with torch._dynamo.config.patch(error_on_recompile=True):
        train(tiny(**settings, compile=True))
    assert_learns_alike("run", "eager")


def test_muon_orthogonalises_a_matrix_of_qwens_size(device):
    shape = (12288, 2048) if device.type == "cuda" else (384, 64)
    weight = torch.zeros(shape, device=device, requires_grad=True)
    weight.grad = torch.randn_like(weight)
    lr = (shape[1] / shape[0]) ** 0.5  # this undoes the scale that Muon gives a tall matrix
    MuonAdamW([{"params": [weight], "lr": lr, "momentum": 0.95, "steps": 5, "band": 0, "weight_decay": 0}]).step()
    singular_values = torch.linalg.svdvals(weight.detach().cpu())
    assert singular_values.min() > 0.6
    assert singular_values.max() < 1.3


@pytest.mark.parametrize("keep_gathered", [False, True])
def test_a_sharded_model_gives_the_gradients_of_a_plain_one(device, keep_gathered):
    """FSDP2 in a group of one, which a single GPU can run."""
    if device.type == "mps":
        pytest.skip("MPS has no process groups")
    plain = random_model().to(device)
    sharded = random_model().to(device)
    ids = random_ids().to(device)
    with socket.create_server(("127.0.0.1", 0)) as probe:  # finds a free port
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"

    torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", address, rank=0, world_size=1)
    try:
        parallel.shard(sharded, World(device), keep_gathered)
        for is_last in (False, True):
            plain(ids, ids)["loss"].backward()
            with parallel.gradient_sync(sharded, is_last, keep_gathered):
                sharded(ids, ids)["loss"].backward()
        grads = [p.grad.full_tensor() for p in sharded.parameters()]
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(grads, [p.grad for p in plain.parameters()], atol=1e-2, rtol=1e-2)


class RefusingToWait(TorchDispatchMode):
    """Fails at any operator whose result, or its shape, torch marks as depending on a tensor's values."""

    def __torch_dispatch__(self, operator, types, args=(), keywords=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        if operator is torch.ops.aten.index.Tensor:  # it is always marked, but waits only for a mask
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        assert not waits, f"{operator} waits for the device"
        return operator(*args, **keywords or {})


@pytest.mark.parametrize("arch", PRESETS)
def test_the_passes_and_clipping_never_wait_for_the_device(device, arch):
    model = random_model(arch, softcap=10.0).to(device)
    model.head_loss = FusedLoss(loss_terms)  # as in train.py
    optimizer = build_optimizer(model, config_of())
    ids = random_ids().to(device)

    def passes_and_clipping():
        with fastest_autocast(device):
            terms = model(ids, ids)
        terms["loss"].backward()
        return clip_gradients(optimizer, 1.0, scale=1 / ids.sum())

    passes_and_clipping()  # the first may wait
    with RefusingToWait():
        grad_norm = passes_and_clipping()
        with pytest.raises(AssertionError, match="waits for the device"):
            grad_norm.item()
        with pytest.raises(AssertionError, match="waits for the device"):
            ids[ids > 0]

    if device.type == "cuda":  # CUDA's own check also sees copies, and the optimizer
        torch.cuda.set_sync_debug_mode("error")
        try:
            passes_and_clipping()
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("arch", PRESETS)
def test_decoding_on_the_device_equals_the_parallel_pass_on_a_cpu(device, arch):
    model = random_model(arch, n_kv_head=2)
    ids = random_ids()
    with devices.inference(model, torch.device("cpu"), torch.float32):
        expected = model(ids)

    model.to(device)
    cache = Cache(capacity=LENGTH)
    pieces = ids.to(device).split([9, 1, 1, 37], dim=1)
    with devices.inference(model, device, torch.float32):
        decoded = [model(piece, cache=cache) for piece in pieces]
    torch.testing.assert_close(torch.cat(decoded, dim=1).cpu(), expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_learns_as_fp32_does(tiny, device, dtype):
    full = train(tiny(device=DEVICE, compile=False, max_iters=40, dtype="float32", out_dir="full"))
    half = train(tiny(device=DEVICE, compile=False, max_iters=40, dtype=dtype))
    assert events("run", "eval")[0]["val_loss"] > 2
    assert half["val_loss"] == pytest.approx(full["val_loss"], abs=0.1)


@pytest.mark.parametrize("arch", PRESETS)
def test_compiled_training_follows_uncompiled(tiny, device, arch, capsys):
    window = 6 if "window" in PRESETS[arch] else 0
    settings = {"device": DEVICE, "arch": arch, "n_layer": 1, "max_iters": 8, "window": window}
    train(tiny(**settings, compile=False, out_dir="eager"))
    train(tiny(**settings, compile=True))
    assert "running uncompiled" not in capsys.readouterr().err
    assert_learns_alike("run", "eager")


def test_a_deterministic_run_resumes_on_the_same_bits(workspace, device):
    settings = {"device": DEVICE, "deterministic": True, "dropout": 0.1, "n_kv_head": 1, "save_interval": 10}
    finish(start(*flags(**settings, out_dir="unbroken")))
    shutil.copytree("unbroken", "run")
    shutil.rmtree(checkpoints(Path("run"))[-1])
    shutil.rmtree("run/final")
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
    assert_learns_alike("run", "one")
