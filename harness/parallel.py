"""Spreads a model over the processes, by DDP or FSDP2, and keeps its buffers alike on all of them."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from harness.distributed import World
from model import Documents, Transformer


def shard(model: Transformer, world: World, keep_gathered: bool) -> None:
    """Applies FSDP2. A block's weights are then whole only while it runs or, with `keep_gathered`, for a step."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(world.device.type, (world.size,))
    policy = MixedPrecisionPolicy(param_dtype=world.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for p in model.parameters():
        p.data = torch.atleast_1d(p.data)  # FSDP2 cuts by rows, and refuses a scalar
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=False if keep_gathered else None)


def gradient_sync(model: nn.Module, sync: bool, keep_gathered: bool) -> AbstractContextManager[object]:
    """Sets whether the processes exchange gradients in this pass. FSDP2 can put that off only with `keep_gathered`."""
    if keep_gathered:
        model.set_reshard_after_backward(sync)  # type: ignore[operator]
        model.set_requires_gradient_sync(sync)  # type: ignore[operator]
    if isinstance(model, DistributedDataParallel) and not sync:
        return model.no_sync()
    return nullcontext()


class BufferGuard:
    """A context manager for a step's passes, in which a model may change its buffers, such as running means.

    If the passes raise, the buffers are put back. Otherwise every process takes rank 0's.
    """

    def __init__(self, model: nn.Module, world: World) -> None:
        self.model = model
        self.world = world
        self.before = {name: buffer.clone() for name, buffer in model.named_buffers()}

    def __enter__(self) -> "BufferGuard":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.undo()
            return
        for buffer in self.model.buffers():
            self.world.broadcast(buffer.detach())

    def undo(self) -> None:
        for name, buffer in self.before.items():
            owner, _, key = name.rpartition(".")
            setattr(self.model.get_submodule(owner), key, buffer)


def warm_up(model: nn.Module, inputs: Tensor, targets: Tensor, documents: Documents | None, world: World) -> None:
    """Makes one forward and backward pass over a microbatch of the run's own, and discards it.

    Compiling happens here, outside the timed steps. And DDP reorders its buckets after its first pass, which changes
    the order of its sums: with that pass spent, a resumed run adds up as an unbroken one does.
    """
    buffers = BufferGuard(model, world)
    with world.autocast():
        terms = model(inputs, targets, documents)
    torch.stack(list(terms.values())).sum().backward()
    buffers.undo()
    model.zero_grad()
