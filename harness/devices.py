"""Chooses a device and a precision, and sets torch up for them."""

import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from harness.errors import UserError, warn
from model import WITHOUT_CUDNN


def world_size() -> int:
    """Returns how many processes torchrun started, or 1 without it."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def count_devices() -> dict[str, int]:
    """Returns how many devices of each kind this process could use, the best kind first."""
    return {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,  # too old a driver still counts them
        "mps": int(torch.backends.mps.is_available() and world_size() == 1),
        "cpu": 1,
    }


def pick_device(name: str | None) -> torch.device:
    """Returns the device of that name, or the best there is. Under torchrun, "cuda" is this process's own GPU."""
    counts = count_devices()
    best = next(kind for kind, count in counts.items() if count)
    kind, _, number = (name or best).partition(":")
    if kind not in counts or (number and not number.isdigit()):
        raise UserError(f"unknown device {name}.\nUse cpu, cuda, cuda:N or mps.")
    if kind == "cuda" and not number:
        number = os.environ.get("LOCAL_RANK", "0")
    index = int(number or 0)

    if index >= counts[kind]:
        problem = f"device {kind}:{index} is missing: torch {torch.__version__} finds {counts[kind]} {kind} devices"
        cure = f"Pass --device={best}"
        if counts[kind] and world_size() > 1:
            cure = "Start no more processes than there are GPUs"
        raise UserError(f"{problem}.\n{cure}, or install a build of torch for your GPU.")
    if kind != "cuda":
        return torch.device(kind)
    torch.cuda.set_device(index)
    return torch.device(kind, index)


def planned_device(name: str | None) -> torch.device:
    """The same for a plan, which may be for a GPU that this machine does not have."""
    if name == "cuda" and not torch.cuda.device_count():
        return torch.device("cuda")
    return pick_device(name)


def has_fast_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def pick_dtype(name: str | None, device: torch.device) -> torch.dtype:
    """Returns the precision of matrix products. Weights that are being trained stay in fp32."""
    if device.type != "cuda":
        return getattr(torch, name or "float32")
    is_only_planned = not torch.cuda.device_count()
    if name in ("float32", "float16") or is_only_planned or has_fast_bf16(device):
        return getattr(torch, name or "bfloat16")
    if torch.cuda.get_device_capability(device) >= (7, 0):  # it has tensor cores
        warn("this GPU has no bf16; using fp16 with loss scaling")
        return torch.float16
    warn("this GPU has no bf16; using fp32")
    return torch.float32


def has_fp8(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    is_only_planned = not torch.cuda.device_count()
    return is_only_planned or torch.cuda.get_device_capability(device) >= (8, 9)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype)


@contextmanager
def inference(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Runs a model without dropout or gradients.

    Scoring and sampling bring many shapes, so it also avoids what prepares for each shape: the compiler and cuDNN.
    """
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad(), autocast(device, dtype), sdpa_kernel(WITHOUT_CUDNN), uncompiled():
            yield
    finally:
        model.train(was_training)


@contextmanager
def uncompiled() -> Iterator[None]:
    if "torch._dynamo" not in sys.modules:  # nothing was compiled, and importing the compiler takes seconds
        yield
        return
    with torch.compiler.set_stance("force_eager"):
        yield


def configure(device: torch.device, deterministic: bool) -> None:
    """Switches on TF32, and deterministic kernels if wanted. A CPU always gets those, since there they cost nothing."""
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(deterministic or device.type == "cpu")  # compiled code varies without them
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def seed_everything(seed: int) -> None:
    """Seeds torch, numpy and `random`. `torch.manual_seed` is slower, since it also seeds GPUs not in use."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    elif torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda":  # from pinned memory, the copy does not make the host wait for the GPU
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
