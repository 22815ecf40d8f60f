"""Applies torch.compile and activation checkpointing to a model's blocks, and knows when compiling pays."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from harness.errors import warn
from harness.settings import Config
from model import Context, Transformer

Forward = Callable[[Tensor, Context], Tensor]  # a block's

WORTH_COMPILING = {"cpu": 5e13, "cuda": 1e15}  # a run's FLOPs: several minutes of work; compiling takes one
LARGEST_ON_CPU = 5e7  # FLOPs a token. On a CPU a larger model is mostly matrix products, and is slower compiled


def compiling_pays(device: torch.device, flops_per_token: float, tokens: float) -> bool:
    if device.type != "cuda" and flops_per_token >= LARGEST_ON_CPU:
        return False
    return flops_per_token * tokens > WORTH_COMPILING.get(device.type, math.inf)


def compiler_works(device: torch.device) -> bool:
    """Compiles a tiny function, since a missing C++ compiler or Triton, or an old GPU, shows only at a call."""
    try:
        torch.compile(lambda x: x + 1)(torch.ones(8, device=device))
    except Exception as error:
        cause = str(getattr(error, "inner_exception", error))
        first_line = cause.strip().partition("\n")[0]
        warn(f"torch.compile does not work here ({first_line}); running uncompiled")
        return False
    return True


def recomputed(forward: Forward) -> Forward:
    """Activation checkpointing: the block keeps only its input, and runs again in the backward pass."""
    return lambda x, context: checkpoint(forward, x, context, use_reentrant=False)


def compiled(forward: Forward) -> Forward:
    """Compiles for one shape of input, but for any number of chats in it, and any length of the longest."""
    from torch.fx.experimental.sym_node import DynamicInt

    graph = torch.compile(forward, dynamic=False)

    def run(x: Tensor, context: Context) -> Tensor:
        if context.documents is not None:
            torch._dynamo.maybe_mark_dynamic(context.documents.bounds, 0)
            documents = replace(context.documents, longest=DynamicInt(context.documents.longest))
            context = replace(context, documents=documents)
        return graph(x, context)

    return run


def compile_blocks(model: Transformer, cfg: Config) -> None:
    """Compiles and recomputes as `cfg` says. Only `forward` is replaced, so no weight is renamed."""
    if cfg.compile:
        torch.compiler.reset()  # a function is compiled for eight shapes at most, and earlier runs count too
        torch._dynamo.config.optimize_ddp = False  # a graph for each block already lets DDP overlap its all-reduce

    # Inside a compiled graph, the outputs of four-bit and fp8 products are kept in spite of checkpointing.
    checkpoint_outside = cfg.quantize or cfg.fp8
    for i, block in enumerate(model.blocks):
        recompute = i < cfg.recomputed_blocks
        if recompute and not checkpoint_outside:
            block.forward = recomputed(block.forward)
        if cfg.compile:  # block by block: equal blocks share one graph, so depth adds no compile time
            block.forward = compiled(block.forward)
        if recompute and checkpoint_outside:
            block.forward = recomputed(block.forward)
