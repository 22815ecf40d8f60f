"""Choosing a device, a precision and whether to compile, and knowing what the device can do."""

import math
import os
import random
import re
import sys
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from harness.errors import UserError, note, warn

WORTH_COMPILING = {"cpu": 5e13, "cuda": 1e15}  # FLOPs: some minutes' work for a small model, where compiling takes one
CGROUP = Path("/sys/fs/cgroup/memory.max")  # a container's limit
SMALL = 5e7  # FLOPs a token. On a CPU a larger model is mostly matrix products, and is slower compiled

# Dense half-precision TFLOP/s. The first name that is part of the GPU's wins.
PEAK_TFLOPS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312,
    "RTX 4090": 165, "V100": 125, "RTX 3090": 71, "Tesla T4": 65,
}  # fmt: skip


def pick_device(name: str | None) -> torch.device:
    """The device of that name, or the best there is. Under torchrun, "cuda" is this process's own GPU."""
    many = int(os.environ.get("WORLD_SIZE", 1)) > 1
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0  # too old a driver still counts them
    counts = {"cuda": gpus, "mps": int(torch.backends.mps.is_available() and not many), "cpu": 1}
    present = [kind for kind, count in counts.items() if count]
    kind, _, number = (name or present[0]).partition(":")
    if kind not in counts or (number and not number.isdigit()):
        raise UserError(f"unknown device {name}.\nUse cpu, cuda, cuda:N or mps.")
    index = int(number or (os.environ.get("LOCAL_RANK", "0") if kind == "cuda" else 0))
    if index >= counts[kind]:
        cure = "Start no more processes than there are GPUs" if many and counts[kind] else f"Pass --device={present[0]}"
        problem = f"device {kind}:{index} is missing: torch {torch.__version__} finds {counts[kind]} {kind} devices"
        raise UserError(f"{problem}.\n{cure}, or install a build of torch for your GPU.")
    if kind != "cuda":
        return torch.device(kind)
    torch.cuda.set_device(index)
    return torch.device(kind, index)


def planned_device(name: str | None) -> torch.device:
    """The same for a plan, where a machine with no GPU may stand in for one that has."""
    return torch.device("cuda") if name == "cuda" and not torch.cuda.device_count() else pick_device(name)


def memory_bytes(device: torch.device) -> float | None:
    """What each process has to itself: a GPU's memory, or its share of the machine's. None if it is not here."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory if torch.cuda.device_count() else None
    limit = CGROUP.read_text().strip() if CGROUP.exists() else ""
    total = min(psutil.virtual_memory().total, int(limit) if limit.isdigit() else math.inf)
    return total / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def spare_host_bytes() -> float:
    """What this process could still take of its share of the host's memory."""
    share = (memory_bytes(torch.device("cpu")) or 0) - psutil.Process().memory_info().rss
    return min(share, psutil.virtual_memory().available)


def has_fast_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def pick_dtype(name: str | None, device: torch.device) -> torch.dtype:
    """The precision of matrix products. Weights that are being trained stay in fp32."""
    if device.type != "cuda":
        return getattr(torch, name or "float32")
    if name in ("float32", "float16") or not torch.cuda.device_count() or has_fast_bf16(device):
        return getattr(torch, name or "bfloat16")
    tensor_cores = torch.cuda.get_device_capability(device) >= (7, 0)
    warn(f"this GPU has no bf16; using {'fp16 with loss scaling' if tensor_cores else 'fp32'}")
    return torch.float16 if tensor_cores else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    half = dtype != torch.float32
    return torch.autocast(device.type, dtype if half else None, enabled=half)


def loss_scaler(device: torch.device, dtype: torch.dtype, saved: dict[str, Any]) -> torch.amp.GradScaler:
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    if saved:
        scaler.load_state_dict(saved)
    return scaler


def configure(device: torch.device, deterministic: bool) -> None:
    """Switch on TF32, and repeatable kernels if wanted. On a CPU those cost nothing, and compiled code needs them."""
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(deterministic or device.type == "cpu")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def seed_everything(seed: int) -> None:
    """Only the generators in use: `torch.manual_seed` records a stack trace for each kind of GPU that is not."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    elif torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def to_device(array: Any, device: torch.device) -> torch.Tensor:
    """A numpy array as a tensor there. From pinned memory, the copy does not make the host wait for the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu ({torch.get_num_threads()} threads)" if device.type == "cpu" else device.type


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """The most FLOP/s that the device can give: a GPU's from its maker, a CPU's from a quick measurement."""
    if device.type == "cpu":
        x = torch.ones(384, 384, dtype=dtype)  # the fastest of several, since other work may interrupt some
        return 2 * 384**3 / min(timeit.repeat(lambda: x @ x, number=1, repeat=40 if dtype == torch.float32 else 2))
    known = [tflops * 1e12 for name, tflops in PEAK_TFLOPS.items() if name in device_name(device)]
    return known[0] if known and dtype != torch.float32 else None


def peak_memory_gb(device: torch.device) -> float:
    """The most that this process has held: tensors on a GPU, resident memory on a CPU."""
    if device.type != "cpu":
        return (torch.cuda.max_memory_allocated if device.type == "cuda" else torch.mps.driver_allocated_memory)() / 1e9
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e9
    if sys.platform == "linux" and (peak := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())):
        return 1024 * int(peak[1]) / 1e9  # getrusage would count the peak of the process that started this one
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def should_compile(
    wanted: bool | None, device: torch.device, flops: float, flops_per_token: float = 0, trial: bool = True
) -> bool:
    """Unless told, compile where it pays. Where a trial shows that it cannot work, say so once and do without."""
    pays = flops > WORTH_COMPILING.get(device.type, math.inf) and (device.type == "cuda" or flops_per_token < SMALL)
    if not (wanted := pays if wanted is None else wanted) or not trial:
        return wanted
    note("compiling (--compile=False skips this)")
    try:  # a missing C++ compiler, a missing Triton or too old a GPU shows only at the first call
        torch.compile(lambda x: x + 1)(torch.ones(8, device=device))
    except Exception as error:
        cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
        warn(f"torch.compile does not work here ({cause}); running uncompiled")
        return False
    torch.compiler.reset()  # it gives up on a function after eight shapes, which earlier runs here may have used up
    torch._dynamo.config.optimize_ddp = False  # it splits graphs to overlap the exchange, as blocks do already
    return True


def recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: checkpoint(forward, *args, use_reentrant=False)


def keep_casts(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Have the linear layers reuse one copy of their weights in `dtype`, where autocast would make one in each pass.

    Their gradients are summed out of DDP's sight. So call this with None before a step's last pass, to hand them over.
    """
    layers: Any = [module for module in model.modules() if hasattr(module, "cast")]
    for layer in layers:
        if dtype and not layer.cast and layer.weight.requires_grad:
            layer.cast = layer.weight.detach().to(dtype), torch.zeros_like(layer.weight)
        elif layer.cast and not dtype:
            (_, total), layer.cast = layer.cast, ()
            layer.weight.grad = total if layer.weight.grad is None else layer.weight.grad.add_(total)


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """No dropout, no gradients, and no recompiling for the shapes that scoring and sampling bring."""
    model.eval()
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        model.train()
