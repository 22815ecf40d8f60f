"""How much memory and speed a device has, and how much of the memory has been used."""

import os
import re
import sys
import timeit
from fnmatch import fnmatchcase
from pathlib import Path

import psutil
import torch

from harness.cgroups import memory_limits

CUDA_CONTEXT = 0.5e9  # the bytes that CUDA itself takes of a GPU, once it has loaded its kernels

# Dense half-precision TFLOP/s, with sums in fp32. A pattern must match the end of the GPU's name, because what follows
# it may mean a slower device: "RTX 4090 Laptop GPU", or the slice "A100-SXM4-40GB MIG 1g.5gb".
PEAK_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "GH200 *GB": 989,
    "H200": 989,
    "H200 NVL": 835,
    "H100": 989,
    "H100 80GB HBM3": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "L40S": 362,
    "L4": 121,
    "A100-*GB": 312,
    "A100 80GB PCIe": 312,
    "A10": 125,
    "A10G": 70,
    "RTX 5090": 209.5,
    "RTX 4090": 165,
    "RTX 3090": 71,
    "V100-SXM2-*GB": 125,
    "V100-PCIE-*GB": 112,
    "T4": 65,
}

# A plan for a GPU, on a machine that has none, is for an H100.
PLANNED_GPU_BYTES = 85e9
PLANNED_GPU_FLOPS = PEAK_TFLOPS["H100"] * 1e12

# Round figures, for choosing a model's size. If one is off by a factor of three, the width changes by only a fifth.
CORE_FLOPS = 4e10
APPLE_GPU_FLOPS = 1e12
UNLISTED_GPU_FLOPS = 5e13
USUAL_MFU = 0.35


def processes_on_host() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def host_bytes() -> float:
    """Returns this process's share of the machine's memory, or of its job's if that is less."""
    allowed = [limit.allowed for limit in memory_limits()]
    return min([psutil.virtual_memory().total, *allowed]) / processes_on_host()


def spare_host_bytes() -> float:
    """Returns this process's share of the host memory that nothing holds now, and that its job may still take."""
    unused = [limit.allowed - limit.used for limit in memory_limits()]
    return min([psutil.virtual_memory().available, *unused]) / processes_on_host()


def free_host_bytes() -> float:
    """Returns the host memory that other programs leave to this process, with what it holds already."""
    return psutil.Process().memory_info().rss + spare_host_bytes()


def memory_bytes(device: torch.device) -> float:
    """Returns the most that this process could hold on a device.

    A host can swap other programs out. A GPU cannot, so there it is what they leave, such as beside a screen.
    """
    if device.type != "cuda":
        return host_bytes()
    if not torch.cuda.device_count():
        return PLANNED_GPU_BYTES - CUDA_CONTEXT
    free, total = torch.cuda.mem_get_info(device)
    return min(free + torch.cuda.memory_reserved(device), total - CUDA_CONTEXT)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"cpu ({torch.get_num_threads()} threads)"
    return device.type


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """Returns the most FLOP/s that a device can give: a GPU's from its maker, a CPU's from a quick measurement."""
    if device.type == "cpu":
        # Half precision may be emulated, and slower than the products that every run still does in fp32.
        return max(measure_cpu_flops(each) for each in {dtype, torch.float32})
    if dtype != torch.float32:
        for pattern, tflops in PEAK_TFLOPS.items():
            if fnmatchcase(device_name(device), f"* {pattern}"):
                return tflops * 1e12
    return None


def measure_cpu_flops(dtype: torch.dtype) -> float:
    """Returns the FLOP/s of the fastest of some matrix products. The first are slow, and others may be interrupted."""
    size = 384
    x = torch.ones(size, size, dtype=dtype)
    seconds: list[float] = []
    while len(seconds) < 40 and sum(seconds[1:]) < 0.1:  # the first may spend longer than that on setting up
        seconds.append(timeit.timeit(lambda: x @ x, number=1))
    return 2 * size**3 / min(seconds)


def usual_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Returns about the FLOP/s that training gets from a device. Nothing is timed, so it is the same at every start."""
    if device.type == "cpu":
        return CORE_FLOPS * torch.get_num_threads()
    if device.type != "cuda":
        return APPLE_GPU_FLOPS
    if not torch.cuda.device_count():
        return USUAL_MFU * PLANNED_GPU_FLOPS
    return USUAL_MFU * (peak_flops(device, dtype) or UNLISTED_GPU_FLOPS)


def peak_memory_gb(device: torch.device) -> float:
    """Returns the most that this process has held: tensors on a GPU, and resident memory on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    if device.type == "mps":
        return torch.mps.driver_allocated_memory() / 1e9
    return peak_resident_bytes() / 1e9


def peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # there, getrusage would count the peak of the process that started this one
        match = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        if match:
            return 1024 * int(match[1])
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
