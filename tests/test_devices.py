"""Choices that depend on the GPU, with the GPU described by a stand-in."""

import pytest
import torch

from harness import devices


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


@pytest.mark.parametrize(
    ("name", "tflops"), [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("Tesla M10", None)]
)
def test_a_gpus_peak_is_found_by_its_name(monkeypatch, name, tflops):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert devices.peak_flops(torch.device("cuda"), torch.bfloat16) == (tflops and tflops * 1e12)


def test_a_cpu_compiles_by_default_only_in_a_long_run(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function: function)
    cpu = torch.device("cpu")
    assert [devices.should_compile(None, cpu, flops) for flops in (1e13, 1e15)] == [False, True]
    assert not devices.should_compile(None, cpu, 1e15, flops_per_token=1e9)
    assert [devices.should_compile(True, cpu, 1), devices.should_compile(False, cpu, 1e15)] == [True, False]
