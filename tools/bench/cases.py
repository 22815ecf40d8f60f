"""The cases that time equal work, and what all cases share. A case runs nanomill and a peer in turns."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

import harness
from data import Bin, layout
from harness import devices, memory
from harness.checkpoints.models import find_model
from harness.distributed import World
from harness.errors import RunError, warn
from harness.hf import export
from harness.memory import GB
from harness.report.plan import guess_vocabulary
from harness.settings import Config, defaults
from harness.settings.cli import BUNDLED, parse_args
from model import Transformer
from optim import schedule
from prepare import open_corpus
from tools.bench import workers
from tools.bench.workers import Job, Result, take_turns
from train import blank_model, filled_in

Row = dict[str, Any]
PROMPT = "The miller looked at the river, and"
TOY = "--n_layer=1 --n_embd=32 --n_head=2 --n_kv_head=2 --block_size=64 --batch_size=2 --gradient_accumulation_steps=1"
ADAMW = "--optimizer=adamw --learning_rate=1e-4 --batch_size=1 --tie_embeddings"
SMOLLM = f"{ADAMW} --arch=llama --n_layer=30 --n_embd=576 --n_hidden=1536 --n_head=9 --n_kv_head=3 --block_size=1024"
SMOLLM += " --tokenizer=bpe49152"
QWEN = f"{ADAMW} --arch=qwen3 --tokenizer=bpe151936"
SOFTCAP = f"{QWEN} --n_layer=4 --n_embd=256 --n_hidden=768 --n_head=4 --n_kv_head=2 --block_size=2048 --softcap=30"
QWEN += " --n_layer=28 --n_embd=2048 --n_hidden=6144 --n_head=16 --n_kv_head=8 --block_size=8192"
QWEN += " --gradient_accumulation_steps=4 --activation_checkpointing --optimizer=muon"
GSM8K, SMALL_MODEL = "hf://datasets/openai/gsm8k/main/train-00000-of-00001.parquet", "HuggingFaceTB/SmolLM2-135M"
LORA = "--lora_rank=16 --block_size=256 --batch_size=2 --max_iters=24 --eval_interval=0 --eval_iters=6 --log_interval=1"


@dataclass
class Bench:
    """What the cases share."""

    device: torch.device
    dtype: torch.dtype
    peak_flops: float
    peak_bytes_per_s: float
    scratch: Path
    nanogpt: Path | None
    source: str | None
    model: str
    compiled: bool  # whether to measure both sides compiled as well
    toy: bool
    chats: str = GSM8K
    base: str = SMALL_MODEL
    nanochat: Path | None = None
    corpora: list[str] | None = None

    def run(self, jobs: dict[str, Job]) -> dict[str, Result]:
        """A GPU has no room for two, and no neighbours to slow it, so there they go one after the other."""
        groups = [jobs] if self.device.type == "cpu" else [{name: job} for name, job in jobs.items()]
        return {name: result for group in groups for name, result in take_turns(group).items()}

    def flags(self, name: str, *flags: str) -> list[str]:
        """Those of a whole run in the scratch folder."""
        folders = [f"--out_dir={self.scratch / name}", f"--data_dir={self.scratch / 'data'}"]
        toy = [*TOY.split(), "--max_iters=4", "--eval_iters=1"] if self.toy else []
        return [*flags, *folders, f"--device={self.device}", *toy]


def ours(function: Callable[..., Result], **arguments: Any) -> Job:
    return Job(workers.__file__, function.__name__, arguments)


def peer(function: Callable[..., Result], **arguments: Any) -> Job:
    """A peer gets the user's environment, without the defaults that importing nanomill adds."""
    env = {key: value for key, value in os.environ.items() if key not in harness.ADDED_TO_ENVIRONMENT}
    return Job(workers.__file__, function.__name__, arguments, env)


def outline(args: list[str], vocab_size: int | None) -> tuple[Config, Transformer]:
    """A command line's settings, filled in, and its model without storage."""
    cfg, config = filled_in(parse_args(args), None)
    with torch.device("meta"):
        return cfg, blank_model(cfg, config, vocab_size or guess_vocabulary(cfg))


def step_work(bench: Bench, args: list[str], steps: int) -> tuple[Config, Transformer, dict[str, Any]]:
    """Their `outline`, and the arguments of `time_steps`."""
    cfg, model = outline(args, 256 if bench.toy else None)
    rows, count = defaults.micro_batches(cfg, 1)
    work = {"shape": [count, rows, cfg.context], "vocab_size": model.config.vocab_size, "steps": steps}
    return cfg, model, work | {"device": str(bench.device), "dtype": str(bench.dtype).removeprefix("torch.")}


def training(bench: Bench, flags: str) -> Iterator[Row]:
    """Tokens a second and peak memory, for a model of random weights beside transformers' of the same shape."""
    args = [str(BUNDLED / word) if word.endswith(".py") else word for word in flags.split()] + TOY.split() * bench.toy
    cfg, model, work = step_work(bench, args, 2 if bench.toy else 5)
    settings, cuda = asdict(model.config), bench.device.type == "cuda"
    config = export.model_config(export.nearest_type(settings), settings, torch.float32)
    world = World(bench.device, dtype=bench.dtype)
    cfg = memory.fit(replace(cfg, compile=cuda, micro_batch_size=cfg.batch_size), world, model, {})
    planned = memory.estimate(cfg, world, model)["total"]
    needed = planned + 12 * np.prod(work["shape"][1:]) * model.config.vocab_size  # the peer holds its logits thrice
    if needed > (devices.memory_bytes(bench.device) or needed):
        warn(f"skipped: this case needs about {needed / GB:.0f} GB, which is more than {bench.device} has")
        return
    planned_gb = planned / GB
    pairs = [(cuda, False), *[(True, True)] * bench.compiled]
    for compile_ours, compile_theirs in pairs:
        names = ["transformers" + ", compiled" * compile_theirs, "nanomill" + ", compiled" * compile_ours]
        like_ours = {"config": config, "softcap": model.softcap, "recompute": bool(cfg.recomputed_blocks)}
        jobs = (
            peer(workers.their_steps, compiled=compile_theirs, **like_ours, **work),
            ours(workers.our_steps, settings=asdict(cfg), compiled=compile_ours, **work),
        )
        results = bench.run(dict(zip(names, jobs, strict=True)))
        sizes = [result["params"] for result in results.values()]
        if not 0 <= sizes[0] - sizes[1] <= 4 * model.config.n_embd * (model.config.n_layer + 1):  # ours may lack gains
            raise RunError(f"the two models differ: they have {sizes[0]:,} and {sizes[1]:,} parameters")
        theirs, mine = speed_rows(results, cfg.tokens_per_step, model.flops_per_token(cfg.context) / bench.peak_flops)
        yield theirs
        yield mine | {"planned_gb": planned_gb, "memory_ratio": mine["memory_gb"] / theirs["memory_gb"]}
        if mine["memory_gb"] > 1.2 * planned_gb > 1.2 and not compile_theirs:
            raise RunError(f"the plan is too low: {planned_gb:.1f} GB, where {mine['memory_gb']:.1f} GB were used")


def speed_rows(results: dict[str, Result], tokens: int, least_s_per_token: float) -> list[Row]:
    """The peer's row, then ours with its ratio."""
    rows = []
    for name, result in results.items():
        speed = tokens / median(result["seconds"])
        kept = {key: result[key] for key in result.keys() & {"seconds", "memory_gb"}}
        rows.append({"name": name, "tokens_per_s": speed, "share_of_peak": speed * least_s_per_token} | kept)
    return [rows[0], rows[1] | {"speed_ratio": rows[1]["tokens_per_s"] / rows[0]["tokens_per_s"]}]


def finetuning(bench: Bench) -> Iterator[Row]:
    """LoRA on chats beside peft, on the same batches at the same rates."""
    words = [f"--init_from={bench.base}", f"--source={bench.chats}", *LORA.split(), "--optimizer=adamw"]
    args = {name: bench.flags(name, *words, "--dtype=float32") for name in ("nanomill", "nanomill, four bits")}
    cfg = defaults.with_rates(parse_args(args["nanomill"]), 0)
    steps, size = cfg.max_iters or 0, cfg.batch_size
    with closing(open_corpus(cfg, find_model(bench.base).tokenizer())) as corpus:
        rows = [[*corpus.batch(i * size, size), corpus.layout(i * size, size)[0]] for i in range(steps)]
        val, parts = corpus.fixed_rows("val"), np.arange(cfg.eval_iters * size).reshape(-1, size).tolist()
        rows += [[*val.batch(part), layout(val.read(part, Bin.mask))[0]] for part in parts]
    np.save(path := bench.scratch / "rows.npy", rows)
    rates = [(cfg.learning_rate or 0) * schedule(cfg, step, steps) for step in range(steps)]
    args["nanomill, four bits"] += ["--quantize=nf4"]
    jobs = {"peft": peer(workers.their_lora, name=bench.base, rows=str(path), rates=rates, device=str(bench.device))}
    results = bench.run(jobs | {name: ours(workers.our_run, args=args[name], every_step=True) for name in args})
    for name, result in results.items():
        row = {"name": name, "loss": result["val_loss"], "train_s": result["train_s"], "memory_gb": result["memory_gb"]}
        ratios = {"speed_ratio": results["peft"]["train_s"] / result["train_s"]}
        yield row | (ratios | {"memory_ratio": row["memory_gb"] / results["peft"]["memory_gb"]} if name in args else {})


def generation(bench: Bench) -> Iterator[Row]:
    """Greedy decoding in fp32, which reads every weight for each token: the peak is that of memory."""
    prompt, tokens = find_model(bench.model).tokenizer().encode_prompt(PROMPT), 8 if bench.toy else 200
    work = {"name": bench.model, "tokens": tokens, "device": str(bench.device)}
    for count, repeats in [(1, 4), (4, 2)]:
        names = [f"{name}, {count} samples" if count > 1 else name for name in ("transformers", "nanomill")]
        work |= {"prompts": [prompt] * count, "repeats": repeats}
        jobs = peer(workers.their_generation, **work), ours(workers.our_generation, **work)
        results = bench.run(dict(zip(names, jobs, strict=True)))
        theirs, mine = results.values()
        if mine["tokens"] != theirs["tokens"]:
            raise RunError(f"nanomill sampled {mine['tokens']}, and transformers {theirs['tokens']}")
        yield from speed_rows(results, count * tokens, 4 * mine["params"] / bench.peak_bytes_per_s / count)


def overhead(bench: Bench) -> Iterator[Row]:
    """`python train.py` as it comes, a step at a time beside its bare model and optimizer. Evaluating is left out."""
    steps = 2 if bench.toy else 3 * Config().eval_interval
    args = [*bench.flags("defaults", "--max_chars=2000000", "--compile=False"), f"--max_iters={steps + 1}"]
    cfg, model, work = step_work(bench, args, steps)
    jobs = {
        "bare": ours(workers.our_steps, settings=asdict(cfg), compiled=False, **work),
        "whole": ours(workers.our_run, args=[*args, "--log_interval=1", "--eval_iters=1"], every_step=True),
    }
    results = bench.run(jobs)
    bare, whole = sum(results["bare"]["seconds"]), results["whole"]["loop_s"]  # neither's first step
    least = steps * cfg.tokens_per_step * model.flops_per_token(cfg.context) / bench.peak_flops
    yield {"name": "the bare model and optimizer", "train_s": bare, "share_of_peak": least / bare}
    yield {"name": "train.py", "train_s": whole, "share_of_peak": least / whole, "overhead": 1 - bare / whole}
