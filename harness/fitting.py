"""Fits a run to its machine: whether to compile, and the fastest way of running that the memory allows.

None of these choices changes the rows in a step, or what is learned from them. With dropout, though, another
micro-batch size draws other masks.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from harness.compiling import compiler_works, compiling_pays
from harness.devices import dtype_name
from harness.distributed import World
from harness.errors import UserError, indivisible, note
from harness.files import Json
from harness.hardware import CUDA_CONTEXT, free_host_bytes, memory_bytes
from harness.memory import GB, MemoryEstimate
from harness.settings import Config
from harness.sizes import ModelSize, model_size

FITTED = ("micro_batch_size", "loss_rows", "recomputed_blocks", "offload_optimizer", "keep_gathered")
FRAGMENTATION = 0.05  # the share of a GPU's memory that is lost between tensors
LOSS_ROWS = (16384, 8192, 4096, 2048, 1024, 512, 256)
MOST_LOGITS = 2**30  # in a chunk of the loss. More would be no faster


def fit(cfg: Config, world: World, given: Json, stored: Json) -> Config:
    """Returns the settings with the machine's filled in. Those in `given` are kept as they are.

    A resumed run keeps its `stored` choices while they still fit, so that it stays exact to the last bit.
    """
    cfg = replace(cfg, device=str(world.device), dtype=dtype_name(world.dtype))  # type: ignore[arg-type]
    if cfg.dry_run:
        cfg = with_a_batch_for_each_process(cfg, world)
    size = model_size(cfg)

    pays = compiling_pays(world.device, size.flops_per_token, cfg.max_iters * cfg.tokens_per_step)
    compile = (stored | given).get("compile", pays or cfg.fp8)  # uncompiled, eight bits are slower than sixteen
    if compile and not cfg.dry_run and not cfg.eval_only:
        compile = compiler_works(world.device)
    cfg = replace(cfg, compile=compile)

    ways = ways_to_run(cfg, world, given)
    best = first_that_fits(cfg, world, size, ways, usable_bytes(cfg, world))
    earlier = {key: stored.get(key, getattr(best, key)) for key in FITTED}
    if earlier in ways and MemoryEstimate(replace(cfg, **earlier), world, size).total() <= most_bytes(cfg, world):
        return replace(cfg, **earlier)
    return best


def longest_block_that_fits(cfg: Config, world: World, longest: int) -> int:
    """Halves a block_size until a pass of one row fits, but not below 128."""
    room = most_bytes(cfg, world)
    if world.device.type == "cuda":
        room *= 1 - FRAGMENTATION
    uses_host_memory = world.device.type != "cuda" and not cfg.memory_gb
    while longest > 128:
        fraction = 0.5 if uses_host_memory and longest > 1024 else 1  # long rows are not worth all of a laptop's memory
        if could_fit(cfg, world, {"block_size": longest}, fraction * room):
            break
        longest = max(128, longest // 2)
    return longest


def with_a_batch_for_each_process(cfg: Config, world: World) -> Config:
    """For a plan: raises gradient_accumulation_steps if the processes could not share a step evenly."""
    if cfg.gradient_accumulation_steps == 1 and cfg.batch_size % world.size == 0:
        return cfg
    batches = round_up(cfg.gradient_accumulation_steps, world.size)
    if batches != cfg.gradient_accumulation_steps:
        note(f"planning with --gradient_accumulation_steps={batches}, for each process to have a share")
    return replace(cfg, gradient_accumulation_steps=batches)


def round_up(number: int, multiple: int) -> int:
    return multiple * math.ceil(number / multiple)


def largest_microbatch(cfg: Config, processes: int) -> int:
    """Returns the most rows that a pass can have. The processes take whole batches in turn, or split a single one."""
    batches = cfg.gradient_accumulation_steps
    if batches % processes == 0:
        return cfg.batch_size
    if batches == 1 and cfg.batch_size % processes == 0:
        return cfg.batch_size // processes
    problem = f"gradient_accumulation_steps={batches} is over all {processes} processes, and must divide evenly"
    raise UserError(f"{problem}.\nTry --gradient_accumulation_steps={round_up(batches, processes)}.")


def ways_to_run(cfg: Config, world: World, given: Json) -> list[Json]:
    """Returns every combination of the FITTED settings that `given` allows, the fastest first."""
    rows = largest_microbatch(cfg, world.size)
    layers = cfg.model.n_layer
    options: Json = {  # the costliest means comes first, since `product` varies the last one fastest
        "offload_optimizer": [False, True] if world.device.type == "cuda" else [False],
        "recomputed_blocks": range(layers + 1),
        "keep_gathered": [True, False],
        "micro_batch_size": [size for size in range(rows, 0, -1) if rows % size == 0],
        "loss_rows": loss_rows_to_try(cfg, world),
    }
    if "activation_checkpointing" in given:
        options["recomputed_blocks"] = [layers if given["activation_checkpointing"] else 0]
    for key in FITTED:
        if key in given:
            options[key] = [given[key]]
    if not cfg.fsdp or world.size == 1:
        options["keep_gathered"] = [False]
    if rows % given.get("micro_batch_size", rows):
        raise indivisible("micro_batch_size", given["micro_batch_size"], "a process's batch_size", rows)
    return [dict(zip(options, values, strict=True)) for values in product(*options.values())]


def loss_rows_to_try(cfg: Config, world: World) -> list[int]:
    """Returns chunk sizes for the loss, largest first, as each chunk reads the whole head. 0 means the default."""
    if world.device.type != "cuda":
        return [0]
    return [rows for rows in LOSS_ROWS if rows * cfg.model.vocab_size <= MOST_LOGITS] or [min(LOSS_ROWS)]


def first_that_fits(cfg: Config, world: World, size: ModelSize, ways: list[Json], room: float) -> Config:
    """Returns the settings for the first way that fits in `room` bytes, or else for the last, which is the smallest."""
    for way in ways:
        tried = replace(cfg, **way)
        if MemoryEstimate(tried, world, size).total() <= room:
            break
    return tried


def on_smallest_device(world: World, size: float) -> float:
    """All processes must make the same choices, so this returns the least `size` that any of them has."""
    return -world.max(-int(size))[0] if world.hosts else size


def most_bytes(cfg: Config, world: World) -> float:
    """Returns the memory that a run could hold on each device, at the very most."""
    if cfg.memory_gb:
        return cfg.memory_gb * GB - (CUDA_CONTEXT if world.device.type == "cuda" else 0)
    return on_smallest_device(world, memory_bytes(world.device))


def usable_bytes(cfg: Config, world: World) -> float:
    """Returns the memory that a run should plan to use on each device."""
    most = most_bytes(cfg, world)
    if world.device.type == "cuda":
        return most * (1 - FRAGMENTATION)
    if cfg.memory_gb:
        return most
    return min(most, on_smallest_device(world, free_host_bytes()))


def memory_problem(cfg: Config, world: World) -> str | None:
    """Returns, for a run that does not fit, a message that names the flags with which it would."""
    room = most_bytes(cfg, world)
    if MemoryEstimate(cfg, world, model_size(cfg)).total() <= room:
        return None
    problem = f"this will not fit in {room / GB:.1f} usable GB."
    if world.device.type == "cuda" and not cfg.memory_gb:
        problem = f"this will not fit in the {room / GB:.1f} GB that CUDA and other programs leave free."
    if could_fit(cfg, world, {}, room):
        return f"{problem}\nLeave these unset, and it will: activation_checkpointing, {', '.join(FITTED)}."

    cures = []
    for series in smaller_runs(cfg, world):
        for changes in series:
            if could_fit(cfg, world, changes, room):
                cures.append(as_flags(cfg, changes))
                break
    cure = f"It would with {'; or '.join(cures)}" if cures else "Choose a smaller model"
    return f"{problem}\n{cure}. To try all the same, give a larger --memory_gb."


def smaller_runs(cfg: Config, world: World) -> Iterator[list[Json]]:
    """Yields the kinds of change that save memory, each as a series from the mildest on."""
    if cfg.pretrained:
        lora: Json = {"lora_rank": cfg.lora_rank or 16}
        yield [lora, lora | {"quantize": "nf4", "fsdp": False}]

    shorter: list[Json] = []
    length = cfg.block_size // 2
    while length >= 64:
        shorter.append({"block_size": length})
        length //= 2
    yield shorter

    if not cfg.quantize:
        yield [{"fsdp": True, "processes": count} for count in (2, 4, 8, 16, 32, 64) if count >= world.size]


def could_fit(cfg: Config, world: World, changes: Json, room: float) -> bool:
    """Returns whether a run with these changes would fit, if it were free to choose how."""
    world = replace(world, size=changes.get("processes", world.size))
    single_rows = round_up(cfg.rows_per_step, world.size)
    cfg = replace(cfg, batch_size=1, gradient_accumulation_steps=single_rows, **changes)
    size = model_size(cfg)
    smallest = first_that_fits(cfg, world, size, ways_to_run(cfg, world, given={}), room)
    return MemoryEstimate(smallest, world, size).total() <= room


def as_flags(cfg: Config, changes: Json) -> str:
    words = []
    for key, value in changes.items():
        if key == "processes":
            words.append(f"on {value} devices")
        elif value != getattr(cfg, key):
            words.append(f"--{key}={value}")
    return " ".join(words)
