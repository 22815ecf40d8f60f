"""The cases that time training steps: beside transformers, beside full attention, and beside the bare model."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from importlib.util import find_spec
from statistics import median

import torch

from harness.devices import has_fp8
from harness.distributed import World
from harness.errors import RunError, warn
from harness.families.qwen3_5 import Options
from harness.files import Json
from harness.fitting import fit
from harness.hardware import memory_bytes
from harness.hf import export
from harness.hf.conversion import nearest_type
from harness.memory import FP32, GB, MemoryEstimate
from harness.settings import Config
from harness.settings.cli import BUNDLED, read_config
from harness.settings.defaults import Facts, resolve
from harness.sizes import model_size
from model import ModelConfig
from prepare.guess import USUAL_SIZE, guess_vocabulary
from tools.bench.cases.bench import Bench, config_for
from tools.bench.jobs import Job, our_job, peer_job
from tools.bench.results import Row
from tools.bench.workers import huggingface, ours
from tools.bench.workers.measurements import TimedRun, TimedSteps
from tools.bench.workers.steps import PlainStep

# Here a tokenizer's name only gives the size of the vocabulary.
COMMON: Json = {"optimizer": "adamw", "learning_rate": 1e-4, "batch_size": 1, "tie_embeddings": True}
SMOLLM = COMMON | {
    "arch": "llama",
    "tokenizer": "bpe49152",
    "n_layer": 30,
    "n_embd": 576,
    "n_hidden": 1536,
    "n_head": 9,
    "n_kv_head": 3,
    "block_size": 1024,
}
SOFTCAP = COMMON | {
    "arch": "qwen3",
    "tokenizer": "bpe151936",
    "n_layer": 4,
    "n_embd": 256,
    "n_hidden": 768,
    "n_head": 4,
    "n_kv_head": 2,
    "block_size": 2048,
    "softcap": 30,
}
QWEN = COMMON | {
    "arch": "qwen3",
    "tokenizer": "bpe151936",
    "n_layer": 28,
    "n_embd": 2048,
    "n_hidden": 6144,
    "n_head": 16,
    "n_kv_head": 8,
    "block_size": 8192,
    "gradient_accumulation_steps": 4,
    "activation_checkpointing": True,
    "optimizer": "muon",
}
# One round of the layers of Gemma 3 1B and of Qwen3.5-2B, with a small vocabulary, so that the layers decide.
NEWER = COMMON | {"arch": "qwen3", "tokenizer": "bpe8192", "norm": "rms_centred", "head_dim": 256, "block_size": 1024}
GEMMA = NEWER | {
    "n_layer": 6,
    "n_embd": 1152,
    "n_hidden": 6912,
    "n_head": 4,
    "n_kv_head": 1,
    "mixer": "gemma",
    "mlp": "gemma",
    "scale_embeddings": True,
    "layer_pattern": [{"window": 512}] * 5 + [{}],
}
DELTA = NEWER | {
    "n_layer": 4,
    "n_embd": 2048,
    "n_hidden": 6144,
    "n_head": 8,
    "n_kv_head": 2,
    "mixer_options": asdict(Options(16, 16, 128, 128)),
    "layer_pattern": [{"mixer": "gated_attention"}] + [{"mixer": "delta"}] * 3,
}
WINDOWS: dict[str, Json] = {  # each has the default 4 layers of width 128
    "full attention": {"arch": "jirack", "window": 0},
    "JiRack": {"arch": "jirack", "window": 128},
    "Φ-Mind": {"arch": "phimind", "window": 128},
}
# With 16 rows a pass, since the peer could not hold the logits of more.
FINEWEB = read_config(str(BUNDLED / "fineweb.py")) | {"batch_size": 16, "gradient_accumulation_steps": 8}


def training(recipe: Json, bench: Bench, also: str | None = None) -> Iterator[Row]:
    """Yields tokens a second and peak memory, for a model of random weights and for transformers' of the same shape.

    On a GPU there is `also` a row with that setting of ours switched on. Every ratio is to the transformers row above.
    """
    on_gpu = bench.device.type == "cuda"
    given = bench.given("steps", recipe, {"compile": on_gpu})
    cfg = fitted_config(bench, given)

    logits = cfg.micro_batch_size * cfg.block_size * cfg.model.vocab_size
    needed = planned_gb(bench, cfg) * GB + 3 * FP32 * logits  # the peer holds its logits three times
    if needed > memory_bytes(bench.device):
        warn(f"skipped: this case needs about {needed / GB:.0f} GB, which is more than {bench.device} has")
        return

    theirs, mine = compare_steps(bench, cfg, compile_theirs=False)
    yield theirs
    yield mine
    check_plan(planned_gb(bench, cfg), mine)

    if on_gpu and also and (also != "fp8" or has_fp8(bench.device)):
        name = f"nanomill, --{also}"
        changed = fitted_config(bench, given | {also: True})
        yield beside(theirs, timed_rows(bench, cfg, {name: our_steps(bench, changed)})[0])
    if on_gpu and find_spec("liger_kernel") and not cfg.model.softcap:
        job = peer_job(huggingface.train_steps, replace(their_work(bench, cfg), liger=True))
        yield beside(theirs, timed_rows(bench, cfg, {"transformers with Liger": job})[0])
    if not bench.options.uncompiled:
        yield from compare_steps(bench, replace(cfg, compile=True), compile_theirs=True)


def planned_gb(bench: Bench, cfg: Config) -> float:
    return MemoryEstimate(cfg, World(bench.device, bench.dtype), model_size(cfg)).total() / GB


def fitted_config(bench: Bench, given: Json) -> Config:
    """Returns the settings that a run would have on this machine, but with a whole batch in each pass."""
    tokenizer_size = 256 if bench.options.toy else guess_vocabulary(resolve(given, Facts()))
    cfg = config_for(given, tokenizer_size or USUAL_SIZE)
    as_plan = replace(cfg, dry_run=True)  # a plan does not try the compiler out, which would warm its cache
    fixed = given | {"micro_batch_size": cfg.batch_size}
    fitted = fit(as_plan, World(bench.device, bench.dtype), fixed, stored={})
    return replace(fitted, dry_run=False)


def plain_step(bench: Bench, cfg: Config) -> PlainStep:
    """Returns a plain step on as many tokens as train.py's, in the same microbatches, and clipped alike."""
    return PlainStep(
        microbatches=cfg.rows_per_step // cfg.micro_batch_size,
        rows=cfg.micro_batch_size,
        block_size=cfg.block_size,
        vocab_size=cfg.model.vocab_size,
        grad_clip=cfg.grad_clip,
        device=bench.device,
        dtype=bench.dtype,
    )


def timed_steps(bench: Bench) -> int:
    return 2 if bench.options.toy else 5


def our_steps(bench: Bench, cfg: Config) -> Job[TimedSteps]:
    return our_job(ours.train_steps, ours.StepsWork(cfg, timed_steps(bench)))


def their_work(bench: Bench, cfg: Config) -> huggingface.StepsWork:
    shape = asdict(cfg.model)
    return huggingface.StepsWork(
        config=export.model_config(nearest_type(shape), shape, torch.float32),
        softcap=cfg.model.softcap,
        recompute=cfg.recomputed_blocks > 0,
        step=plain_step(bench, cfg),
        steps=timed_steps(bench),
    )


def timed_rows(bench: Bench, cfg: Config, jobs: dict[str, Job[TimedSteps]]) -> list[Row]:
    """Runs the jobs, each of which must have the model that `cfg` describes, and returns their rows."""
    return [steps_row(bench, cfg, name, finished.result) for name, finished in bench.run(jobs).items()]


def steps_row(bench: Bench, cfg: Config, name: str, timed: TimedSteps) -> Row:
    check_same_size(timed.params, model_size(cfg).params, cfg.model)
    speed = cfg.tokens_per_step / median(timed.seconds)
    share = bench.share_of_peak(cfg, speed)
    return Row(name, seconds=timed.seconds, tokens_per_s=speed, share_of_peak=share, memory_gb=timed.memory_gb)


def beside(peer: Row, row: Row) -> Row:
    """Returns the row with its ratios to the peer's."""
    assert row.tokens_per_s and row.memory_gb and peer.tokens_per_s and peer.memory_gb
    return replace(row, speed_ratio=row.tokens_per_s / peer.tokens_per_s, memory_ratio=row.memory_gb / peer.memory_gb)


def compare_steps(bench: Bench, cfg: Config, compile_theirs: bool) -> tuple[Row, Row]:
    """Times both sides, and returns transformers' row and then nanomill's."""
    their_name = "transformers, compiled" if compile_theirs else "transformers"
    our_name = "nanomill, compiled" if cfg.compile else "nanomill"
    their_job = peer_job(huggingface.train_steps, replace(their_work(bench, cfg), compile=compile_theirs))
    theirs, mine = timed_rows(bench, cfg, {their_name: their_job, our_name: our_steps(bench, cfg)})
    return theirs, replace(beside(theirs, mine), planned_gb=planned_gb(bench, cfg))


def check_same_size(their_params: int, our_params: int, model: ModelConfig) -> None:
    """Refuses to compare two models unless they differ at most by the norms' gains, which ours may lack."""
    most_gains = 4 * model.n_embd * (model.n_layer + 1)
    if not 0 <= their_params - our_params <= most_gains:
        raise RunError(f"the two models differ: they have {their_params:,} and {our_params:,} parameters")


def check_plan(planned_gb: float, measured: Row) -> None:
    """Fails a plan that is too low by over a fifth. One of up to 1 GB, as at toy sizes, always passes."""
    assert measured.memory_gb is not None
    if planned_gb > 1 and measured.memory_gb > 1.2 * planned_gb:
        raise RunError(f"the plan is too low: {planned_gb:.1f} GB, where {measured.memory_gb:.1f} GB were used")


def long_context(bench: Bench) -> Iterator[Row]:
    """Yields the speed of the two windowed presets beside full attention, at a short context and at a long one."""
    for block_size in (1024, 8192):
        sizes = {"tokenizer": "byte", "block_size": block_size, "batch_size": 8192 // block_size, "compile": False}
        configs = {}
        for name, model in WINDOWS.items():
            configs[f"{name}, length {block_size}"] = fitted_config(bench, bench.given("steps", model, sizes))
        finished = bench.run({name: our_steps(bench, cfg) for name, cfg in configs.items()})
        full, *windowed = [steps_row(bench, cfg, name, finished[name].result) for name, cfg in configs.items()]
        yield full
        for row in windowed:
            yield beside(full, row)


def overhead(bench: Bench) -> Iterator[Row]:
    """Yields the time of `python train.py`'s loop, less its evaluations, and that of its bare model and optimizer.

    The bare side does not call `train_step`: reading rows, clipping and the guards are part of what is measured.
    """
    steps = 2 if bench.options.toy else 300
    given = bench.given("defaults", {"max_chars": 2_000_000, "compile": False, "log_interval": 1, "eval_iters": 1})
    given["eval_interval"] = 100  # each comes with a checkpoint
    given["max_iters"] = steps + 1  # neither side's first step is timed
    cfg = fitted_config(bench, given)
    bare_step = replace(plain_step(bench, cfg), grad_clip=0)

    jobs: dict[str, Job] = {
        "bare": our_job(ours.bare_steps, ours.BareWork(cfg, bare_step, steps)),
        "whole": our_job(ours.whole_run, ours.RunWork(given, turn_each_step=True)),
    }
    finished = bench.run(jobs)
    bare: TimedSteps = finished["bare"].result
    whole: TimedRun = finished["whole"].result
    assert whole.loop_s is not None

    def row(name: str, seconds: float) -> Row:
        speed = steps * cfg.tokens_per_step / seconds
        return Row(name, train_s=seconds, share_of_peak=bench.share_of_peak(cfg, speed))

    bare_s = sum(bare.seconds)
    yield row("the bare model and optimizer", bare_s)
    yield replace(row("train.py", whole.loop_s), overhead=1 - bare_s / whole.loop_s)
