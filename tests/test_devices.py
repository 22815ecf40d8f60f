"""Choices that depend on the device, with any GPU described by a mock."""

import pytest
import torch
from helpers import config_of

from harness import devices, hardware
from harness.distributed import World
from harness.fitting import fit


@pytest.mark.parametrize(
    ("capability", "asked", "chosen", "warnings"),
    [
        ((9, 0), None, torch.bfloat16, 0),
        ((7, 0), None, torch.float16, 1),
        ((7, 5), "bfloat16", torch.float16, 1),
        ((5, 0), None, torch.float32, 1),  # a Tesla M10
        ((5, 0), "float32", torch.float32, 0),
    ],
)
def test_a_gpu_without_bf16_gets_a_precision_that_works(monkeypatch, capsys, capability, asked, chosen, warnings):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation or capability >= (8, 0)
    )
    assert devices.pick_dtype(asked, torch.device("cuda")) == chosen
    assert capsys.readouterr().err.count("warning") == warnings


def test_a_gpus_peak_is_found_by_its_whole_name(monkeypatch):
    def peak(name):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
        return hardware.peak_flops(torch.device("cuda"), torch.bfloat16)

    assert 1e14 < peak("NVIDIA H100 PCIe") < peak("NVIDIA H100 80GB HBM3") < 1e15
    assert peak("Tesla M10") is None


@pytest.mark.parametrize(("bf16_speedup", "expected"), [(4, 4), (1 / 30, 1)], ids=["native", "emulated"])
def test_a_cpus_peak_is_that_of_its_fastest_product_once_warm(monkeypatch, bf16_speedup, expected):
    def peak(dtype):
        done = []

        def timeit(timer, number):
            done.append(timer.work().dtype)
            warm = 1e-3 / bf16_speedup if done[-1] == torch.bfloat16 else 1e-3
            return warm * (2 if done.count(done[-1]) <= 3 else 1)

        monkeypatch.setattr("timeit.Timer.__init__", lambda timer, work, *_: setattr(timer, "work", work))
        monkeypatch.setattr("timeit.Timer.timeit", timeit)
        return hardware.peak_flops(torch.device("cpu"), dtype)

    assert peak(torch.bfloat16) == pytest.approx(expected * peak(torch.float32))


@pytest.mark.parametrize(
    ("given", "compiles"),
    [
        ({"max_iters": 100}, False),
        ({"max_iters": 100_000}, True),
        ({"max_iters": 100_000, "n_layer": 12, "n_embd": 768}, False),
        ({"max_iters": 100, "compile": True}, True),
        ({"max_iters": 100_000, "compile": False}, False),
    ],
    ids=str,
)
def test_a_cpu_compiles_unasked_only_in_a_long_run_of_a_small_model(given, compiles):
    cfg = fit(config_of(given, dry_run=True), World(torch.device("cpu")), given, stored={})
    assert cfg.compile == compiles
