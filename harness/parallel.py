"""What is applied to a model from outside: sharding, replicating, activation checkpointing and compiling.

None of it renames a weight, so a checkpoint written under any of them loads under any other.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from harness.errors import note, warn
from harness.processes import World

WORTH_COMPILING = 5e13  # FLOPs: a laptop's CPU takes ten minutes over these, and half a minute to compile
SMALL = 5e7  # FLOPs a token. On a CPU a larger model is mostly matrix products, and is slower compiled


def shard(model: Any, world: World, dtype: torch.dtype) -> None:
    """FSDP2, on a model that has no storage yet. A block's weights are whole only while that block runs."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(world.device.type, (world.size,))
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)


def exchanging(model: nn.Module, exchange: bool) -> AbstractContextManager[Any]:
    """Whether DDP exchanges gradients in this pass. FSDP2 always does: holding them back would unshard them."""
    return model.no_sync() if isinstance(model, DistributedDataParallel) and not exchange else nullcontext()


def should_compile(wanted: bool | None, device: torch.device, flops: float, flops_per_token: float = 0) -> bool:
    """Unless told, compile where it pays. Where it cannot work, say so once and do without."""
    pays = device.type == "cuda" or (device.type == "cpu" and flops > WORTH_COMPILING and flops_per_token < SMALL)
    if not (pays if wanted is None else wanted):
        return False
    note("compiling (--compile=False skips this)")
    try:  # a missing C++ compiler, a missing Triton or too old a GPU shows only at the first call
        torch.compile(lambda x: x + 1)(torch.ones(8, device=device))
    except Exception as error:
        cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
        warn(f"torch.compile does not work here ({cause}); running uncompiled")
        return False
    return True


def recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: checkpoint(forward, *args, use_reentrant=False)


def speed_up(model: Any, activation_checkpointing: bool, compiled: bool) -> None:
    """Compile block by block: equal blocks share one graph, so depth adds no compile time, and FSDP2 stays outside."""
    if compiled:
        torch._dynamo.config.optimize_ddp = False  # it splits graphs to overlap the exchange, as blocks do already
    for module, name in [*((block, "forward") for block in model.blocks), (model, "loss")]:
        if activation_checkpointing and module is not model:
            setattr(module, name, recomputed(getattr(module, name)))
        if compiled:
            setattr(module, name, torch.compile(getattr(module, name), dynamic=False))


def replicate(model: nn.Module) -> nn.Module:
    """DDP. Every rank has loaded the same weights already."""
    return DistributedDataParallel(model, init_sync=False, gradient_as_bucket_view=True)


def warm_up(model: nn.Module, shape: tuple[int, int], device: torch.device, autocast: Any) -> None:
    """Make one forward and backward pass, and discard it.

    Compiling happens here, outside the timed steps. And DDP reorders its buckets after its first pass, which
    changes the order of its sums: with that pass spent, a resumed run adds as an unbroken one does.
    """
    inputs, targets = (torch.zeros(shape, dtype=torch.long, device=device) for _ in range(2))
    with autocast:
        loss = model(inputs, targets)
    loss.backward()
    model.zero_grad()


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """No dropout, no gradients, and no recompiling for the shapes that scoring and sampling bring."""
    model.eval()
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        model.train()
