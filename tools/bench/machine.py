"""Names the machine, and measures the limits against which "of peak" is given."""

import platform
import re
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch
from torch import Tensor

from harness.devices import dtype_name
from harness.hardware import device_name, peak_flops
from harness.report.logger import git_commit, versions
from tools.bench.results import Hardware

MEASURE_S = 3  # long enough to meet a quiet moment on a shared machine


def measure_hardware(device: torch.device, dtype: torch.dtype) -> Hardware:
    libraries = versions()
    with suppress(PackageNotFoundError):
        libraries["transformers"] = version("transformers")
    measured = measure_flops(device, dtype)
    published = peak_flops(device, dtype) if device.type == "cuda" else None
    return Hardware(
        git_commit=git_commit(),
        versions=libraries,
        device=device_name(device),
        processor=f"{processor_name()} ({torch.backends.cpu.get_cpu_capability()})",
        system=platform.platform(terse=True),
        dtype=dtype_name(dtype),
        measured_flops=measured,
        peak_flops=published or measured,
        peak_bytes_per_s=measure_bandwidth(device),
    )


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        match = re.search(r"model name\s*: (.*)", cpuinfo.read_text())
        if match:
            return match[1]
    return platform.processor() or platform.machine()


def measure_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Returns the FLOP/s of a large matrix product."""
    size = 8192 if device.type == "cuda" else 1024
    square = torch.rand(size, size, dtype=dtype, device=device)
    product = torch.empty_like(square)
    seconds = shortest_time(lambda: torch.mm(square, square, out=product))
    return 2 * size**3 / seconds


def measure_bandwidth(device: torch.device) -> float:
    """Returns the bytes a second at which a tensor that is too large for any cache is read."""
    values = torch.ones(2**27, device=device)
    return values.nbytes / shortest_time(values.sum)


def shortest_time(work: Callable[[], Tensor]) -> float:
    times: list[float] = []
    while sum(times) < MEASURE_S:
        began = time.perf_counter()
        work().flatten()[0].item()  # reading a value waits for a GPU
        times.append(time.perf_counter() - began)
    return min(times)
