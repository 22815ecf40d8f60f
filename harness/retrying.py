"""Lets a run that runs out of memory go on, fitted tighter.

The start that failed leaves the tighter settings in the run's folder, and the next start takes them from there. A
single process makes that start at once. Several cannot, since the others are waiting for the one that failed.
"""

import gc
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from harness.distributed import World
from harness.errors import RunError, Stopped, is_out_of_memory, note
from harness.files import Json
from harness.fitting import FITTED, as_flags, ways_to_run
from harness.memory import MemoryEstimate
from harness.runs.command import Command
from harness.runs.record import newest_state
from harness.settings import Config
from harness.sizes import model_size

NEXT_FIT = ".next_fit.json"
FEW_LOSS_ROWS = 512


class TryAgain(RunError):
    """Memory ran out, and the run can start again in less."""


def retry_out_of_memory(start: Callable[[Command], Json], command: Command) -> Json:
    """Starts the run again each time that memory runs out, for as long as it can be fitted tighter."""
    folder = command.run.folder
    to_overwrite = newest_state(folder) if command.run.overwrite else None
    while True:
        try:
            return start(command)
        except TryAgain as error:
            note(str(error))
        gc.collect()  # only now, since the error's traceback held the model
        torch.cuda.empty_cache()
        if command.run.overwrite and newest_state(folder) != to_overwrite:  # what is there now is this run's own
            command = replace(command, given=command.given | {"overwrite": False})


@contextmanager
def refitted_if_out_of_memory(cfg: Config, world: World, given: Json) -> Iterator[None]:
    """Turns a failed allocation in the block into the error that `out_of_memory` returns."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise out_of_memory(cfg, world, given) from None


def out_of_memory(cfg: Config, world: World, given: Json) -> BaseException:
    """Leaves tighter settings for the next start, and returns the error that ends this one."""
    way = tighter_way(cfg, world, given)
    if way is None:
        return RunError(f"out of memory, and the run cannot be fitted any tighter.\n{cures(cfg, given)}")
    (cfg.folder / NEXT_FIT).write_text(json.dumps(way))
    flags = as_flags(cfg, way)
    if world.signals.received:
        return Stopped(world.signals.received)
    if world.size > 1:
        return RunError(f"out of memory on rank {world.rank}.\nRun the same command again: it will take {flags}.")
    return TryAgain(f"out of memory; going on with {flags}")


def tighter_way(cfg: Config, world: World, given: Json) -> Json | None:
    """Returns the next way to run that `given` allows. It passes over any that is estimated to need more."""
    size = model_size(cfg)
    too_much = MemoryEstimate(cfg, world, size).total()
    allowed = ways_to_run(cfg, world, given)
    way = {key: getattr(cfg, key) for key in FITTED}
    for change in savings(cfg):
        if way | change in allowed:
            way |= change
            if MemoryEstimate(replace(cfg, **way), world, size).total() <= too_much:
                return way
    return None


def savings(cfg: Config) -> Iterator[Json]:
    """Yields the changes that save memory, the cheapest first. They are large, since each costs a new start."""
    for rows in range(cfg.micro_batch_size // 2, 0, -1):
        yield {"micro_batch_size": rows}
    if min(cfg.loss_rows, cfg.block_size) > FEW_LOSS_ROWS:
        yield {"loss_rows": FEW_LOSS_ROWS}
    if cfg.keep_gathered:
        yield {"keep_gathered": False}
    layers = cfg.model.n_layer
    blocks = cfg.recomputed_blocks
    while blocks < layers:
        blocks = min(layers, blocks + math.ceil(layers / 4))
        yield {"recomputed_blocks": blocks}
    if not cfg.offload_optimizer:
        yield {"offload_optimizer": True}


def cures(cfg: Config, given: Json) -> str:
    options = ["Close other programs on the device"]
    fixed = [key for key in ("activation_checkpointing", *FITTED) if key in given]
    if fixed:
        options.append(f"leave {' and '.join(fixed)} unset")
    if cfg.pretrained and not cfg.quantize:
        options.append("start anew with " + ("--quantize=nf4" if cfg.lora_rank else "--lora_rank=16"))
    options.append("start anew with a smaller model or --block_size")
    return f"{'; or '.join(options)}."
