"""The benchmark's processes. They work in turns, so that a slow minute on the machine slows them all alike.

A worker writes an empty line to end each turn, and waits for one before the next. Its last line is its result.
This file is run as a script, and each worker imports its own library, so nothing of nanomill's helps a peer.
"""

import importlib
import io
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

Result = dict[str, Any]
ROOT = Path(__file__).resolve().parents[2]
TURNS = 20  # in a whole training run, however long
SHORTEST_S = 0.7  # of such a turn: waking costs tens of milliseconds, which would tell against a short run
SETTLE_S = 0.03  # idle threads spin for a while, and must not do so in another's turn
# The CPU recipe in nanoGPT's README, but for its length.
NANOGPT_RECIPE = "config/train_shakespeare_char.py --device=cpu --compile=False --eval_iters=20 --log_interval=1"
NANOGPT_RECIPE += " --block_size=64 --batch_size=12 --n_layer=4 --n_head=4 --n_embd=128 --dropout=0.0"


@dataclass
class Job:
    module: str  # the name or the path of one that calls `serve`
    function: str
    arguments: dict[str, Any]
    env: dict[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)


class JobFailed(Exception):
    """A worker's name, and the end of what it printed."""


def take_turns(jobs: dict[str, Job]) -> dict[str, Result]:
    """Every job's result, with `process_s`: its time from start to exit, less its waits for the others."""
    results, spent = {}, dict.fromkeys(jobs, 0.0)
    started: dict[str, tuple[Any, IO[str]]] = {}
    with ExitStack() as stack:
        while waiting := [name for name in jobs if name not in results]:
            for name in waiting:
                began = time.perf_counter()
                if name in started:
                    print(file=started[name][0].stdin, flush=True)
                else:
                    started[name] = start(jobs[name], stack)
                process, log = started[name]
                if (line := process.stdout.readline()) != "\n":
                    if process.wait() or not line:
                        log.seek(0)
                        last = log.read().strip().splitlines()[-4:]
                        raise JobFailed("\n".join([f"{name} ended with status {process.returncode}:", *last]))
                    results[name] = json.loads(line)
                spent[name] += time.perf_counter() - began
                time.sleep(SETTLE_S)
    return {name: results[name] | {"process_s": spent[name]} for name in jobs}


def start(job: Job, stack: ExitStack) -> tuple[Any, IO[str]]:
    log = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace"))  # noqa: SIM115
    script = [job.module] if job.module.endswith(".py") else ["-m", job.module]
    command = [sys.executable, "-P", *script, job.function, json.dumps(job.arguments)]
    env = job.env | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), job.env.get("PYTHONPATH")]))}
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=env, text=True)
    stack.enter_context(process)
    stack.callback(process.kill)
    return process, log


class Turns:
    """The worker's side. Whatever else it prints goes to standard error."""

    def __init__(self) -> None:
        self.channel = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self.waited, self.woke, self.rests = 0.0, 0.0, 0

    def clock(self) -> float:
        """Seconds, standing still while the others work."""
        return time.perf_counter() - self.waited

    def rest(self) -> None:
        began = time.perf_counter()
        print(file=self.channel, flush=True)
        if not sys.stdin.readline():  # the benchmark is gone
            os._exit(1)
        self.waited += time.perf_counter() - began
        self.woke, self.rests = self.clock(), self.rests + 1

    def keep_pace(self, done: float) -> None:
        """Spread a run over all the turns, given the fraction of it that is done."""
        if self.clock() - self.woke > SHORTEST_S:
            while self.rests <= done * TURNS:
                self.rest()

    def time(self, work: Callable[[], object], count: int) -> list[float]:
        """The seconds of `count` calls, a turn each, after one that pays for compiling and for fresh memory."""
        self.returned = work()
        seconds = []
        for _ in range(count):
            self.rest()
            began = self.clock()
            work()
            seconds.append(self.clock() - began)
        return seconds


class Listener(io.StringIO):
    """Stands for a trainer's output. It times each line since the one before, and rests after those of steps."""

    def __init__(self, turns: Turns, step: str, steps: int, every_step: bool = False) -> None:
        super().__init__()
        self.turns, self.step, self.steps, self.every_step = turns, step, steps, every_step
        self.lines: list[tuple[str, float]] = []
        self.last = turns.clock()

    def write(self, text: str) -> int:
        if text.strip() and not text.startswith("saved"):  # that comes from a thread, at any moment
            self.lines.append((text, self.turns.clock() - self.last))
            self.last = self.turns.clock()
        if (step := re.match(self.step, text)) and self.every_step:
            self.turns.rest()
        elif step:
            self.turns.keep_pace(int(step[1]) / self.steps)
        return os.write(2, text.encode(errors="replace"))


def time_steps(
    turns: Turns,
    model: nn.Module,
    mean_loss: Callable[[Tensor], Tensor],
    optimizer: torch.optim.Optimizer,
    shape: list[int],
    vocab_size: int,
    dtype: str,
    steps: int,
) -> Result:
    """Bare training steps on random tokens of `shape`: micro-batches, rows, and the context's length."""
    device, half = next(model.parameters()).device, dtype != "float32"

    def step() -> None:
        for ids in torch.randint(vocab_size, shape, device=device):
            with torch.autocast(device.type, getattr(torch, dtype) if half else None, enabled=half):
                loss = mean_loss(ids)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if not loss.isfinite():  # arithmetic on NaN runs at another speed. Asking also waits for a GPU
            raise FloatingPointError("the loss is not finite")

    seconds, params = turns.time(step, steps), sum(map(torch.numel, model.parameters()))
    return {"seconds": seconds, "memory_gb": memory_gb(device), "params": params}


def memory_gb(device: Any) -> float:
    from harness.devices import peak_memory_gb  # only at the end, so that a peer has run without our defaults

    return peak_memory_gb(torch.device(device))


def our_steps(turns: Turns, settings: dict[str, Any], compiled: bool, device: str, **work: Any) -> Result:
    """The model and the optimizer, set up by train.py."""
    from harness.devices import should_compile
    from harness.distributed import start_processes
    from harness.settings import Config
    from train import stand_in

    settings |= {"device": device, "dtype": work["dtype"]}
    with start_processes(given := Config(**settings)) as world:
        if compiled and not should_compile(True, world.device, 0):  # it has said why
            sys.exit(1)
        _, model, _, optimizer = stand_in(given, world, work["vocab_size"], None, compile=compiled)
        return time_steps(turns, model, lambda ids: model(ids, ids.roll(-1, dims=1)) / ids.numel(), optimizer, **work)


def their_steps(
    turns: Turns, config: dict[str, Any], softcap: float, recompute: bool, compiled: bool, device: str, **work: Any
) -> Result:
    """transformers with SDPA and fused AdamW."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.set_float32_matmul_precision("highest" if device == "cpu" else "high")
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), attn_implementation="sdpa").train()
    if recompute:
        model.gradient_checkpointing_enable()

    def head_loss(hidden: Tensor, ids: Tensor) -> Tensor:
        logits = model.lm_head(hidden)
        logits = softcap * torch.tanh(logits.float() / softcap) if softcap else logits
        return model.loss_function(logits, ids, model.config.vocab_size)

    if compiled:  # by layers: traced whole, it builds a dense mask, and loses the flash kernel
        for layer in model.model.layers:
            layer.compile()
    finish = torch.compile(head_loss) if compiled else head_loss
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    return time_steps(turns, model, lambda ids: finish(model.model(ids, use_cache=False)[0], ids), optimizer, **work)


def their_lora(turns: Turns, name: str, rows: str, rates: list[float], device: str) -> Result:
    """peft on all linear layers, with AdamW. `rows` has each step's batch, and then those to validate on."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0, fused=True)
    batches, began = torch.from_numpy(np.load(rows)).to(device), turns.clock()

    def loss_sum(inputs: Tensor, targets: Tensor, positions: Tensor) -> Tensor:  # the positions keep chats apart
        logits = model(inputs, position_ids=positions, use_cache=False).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1, reduction="sum")

    for batch, rate in zip(batches, rates, strict=False):
        optimizer.param_groups[0]["lr"] = rate
        (loss_sum(*batch) / (batch[1] >= 0).sum()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
        turns.rest()
    result, held_out = {"train_s": turns.clock() - began, "memory_gb": memory_gb(device)}, batches[len(rates) :]
    with torch.no_grad():
        return result | {"val_loss": float(sum(loss_sum(*batch) for batch in held_out) / (held_out[:, 1] >= 0).sum())}


def our_generation(turns: Turns, name: str, prompts: list[list[int]], tokens: int, device: str, repeats: int) -> Result:
    from harness.checkpoints.models import find_model
    from harness.settings import Config
    from sample import generate, load_model

    model, cfg = load_model(find_model(name), device), Config(temperature=0, max_new_tokens=tokens)

    def sample() -> list[Any]:
        columns = generate(model, prompts[0], cfg, torch.Generator(device), model.config.vocab_size, len(prompts))
        return list(zip(*columns, strict=True))

    return {"seconds": turns.time(sample, repeats), "tokens": turns.returned, "params": model.count_parameters()}


def their_generation(turns: Turns, name: str, prompts: list[Any], tokens: int, device: str, repeats: int) -> Result:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="sdpa").to(device)
    model.generation_config.eos_token_id = None
    ids = torch.tensor(prompts, device=device)

    def sample() -> list[Any]:
        whole = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False)
        return whole[:, ids.size(1) :].tolist()

    return {"seconds": turns.time(sample, repeats), "tokens": turns.returned}


def our_run(turns: Turns, args: list[str], every_step: bool = False) -> Result:
    """`train`, unchanged. If it compiles, its set-up counts. `loop_s` is from first step to last, less evaluations."""
    from harness.settings.cli import parse_args
    from train import train

    cfg = parse_args(args)
    with redirect_stderr(output := Listener(turns, r"step (\d+)/", cfg.max_iters or 1, every_step)):
        result = train(cfg)
    lines, seconds = zip(*output.lines, strict=True)
    steps, evaluations = ([i for i, line in enumerate(lines) if re.match(rf"step \d+{end}", line)] for end in "/:")
    evaluation_s = min(seconds[i] for i in evaluations)  # the others may have drawn the plot too, which counts
    loop_s = sum(seconds[i] - evaluation_s * (i in evaluations) for i in range(steps[0] + 1, steps[-1] + 1))
    compiled = any(line.startswith("compiling") for line in lines)
    result["train_s"] += compiled * sum(seconds[: evaluations[0] + 1])
    return result | {"loop_s": loop_s, "memory_gb": memory_gb(cfg.device)}


def nanogpt(turns: Turns, checkout: str, dataset: str, length: int) -> Result:
    """The checkout's own train.py, unchanged. Evaluations are left out, and in its favour so is a step that saved."""
    os.chdir(checkout)
    sys.path.insert(0, checkout)
    sys.dont_write_bytecode = True
    sys.argv = ["train.py", *NANOGPT_RECIPE.split(), f"--max_iters={length}", f"--lr_decay_iters={length}"]
    sys.argv += [f"--dataset={dataset}", f"--out_dir={dataset}"]
    with redirect_stdout(output := Listener(turns, r"iter (\d+)", length)):
        model = runpy.run_path("train.py", run_name="__main__")["model"].eval()
    pairs = pairwise([("", 0.0), *output.lines])
    train_s = sum(s for (before, _), (line, s) in pairs if line.startswith("iter") and not before.startswith("saving"))
    if not train_s:
        raise RuntimeError(f"{checkout}/train.py did not report its steps as nanoGPT does")
    ids = torch.from_numpy(np.fromfile(Path(dataset, "val.bin"), np.uint16).astype(np.int64))
    with torch.no_grad():
        windows = zip(ids[:-1].split(64), ids[1:].split(64), strict=True)
        loss_sum = sum(model(inputs[None], targets[None])[1].item() * len(targets) for inputs, targets in windows)
    return {"train_s": train_s, "val_loss": loss_sum / (len(ids) - 1), "tokens": length * 12 * 64}


def nanochat(
    turns: Turns, checkout: str, rows: str, vocab_size: int, batch_size: int, scale: int, seed: int, compiled: bool
) -> Result:
    """The checkout's model and optimizer, on its base_train.py's schedule. The first step compiles, and is left out."""
    sys.path.insert(0, checkout)
    sys.dont_write_bytecode = True
    gpt = importlib.import_module("nanochat.gpt")
    torch.compiler.set_stance("default" if compiled else "force_eager")
    torch.manual_seed(seed)
    train, val = (torch.from_numpy(np.load(rows)[split]).long().split(batch_size, dim=1) for split in ("train", "val"))
    shape = {"n_layer": 4, "n_head": 2, "n_kv_head": 2, "n_embd": 128, "window_pattern": "L"}
    model = gpt.GPT(gpt.GPTConfig(sequence_len=train[0].size(2), vocab_size=vocab_size, **shape))
    model.init_weights()
    optimizer = model.setup_optimizer(unembedding_lr=0.008 * scale, embedding_lr=0.3 * scale, matrix_lr=0.02 * scale)
    forward, steps, times = torch.compile(model, dynamic=False), len(train), []
    for step, batch in enumerate(train):
        share = float(np.interp(step / steps, [-1 / steps, 0.078, 0.35, 1], [0, 1, 1, 0.05]))
        momentum = float(np.interp(step, [0, 400], [0.85, 0.97]) if step < 400 else 0.9 + 0.07 * (share - 0.05) / 0.95)
        for group in optimizer.param_groups:
            group.update(lr=group["initial_lr"] * share, momentum=momentum)
        forward(*batch.contiguous()).backward()
        optimizer.step()
        model.zero_grad()
        times.append(turns.clock())
        turns.keep_pace(step / steps)
    with torch.no_grad():
        loss_sum = sum(model(*batch.contiguous(), loss_reduction="sum").item() for batch in val)
    return {"train_s": times[-1] - times[0], "val_loss": loss_sum / sum(int((batch[1] >= 0).sum()) for batch in val)}


def serve(functions: Iterable[Callable[..., Result]]) -> None:
    turns, function = Turns(), {function.__name__: function for function in functions}[sys.argv[1]]
    print(json.dumps(function(turns, **json.loads(sys.argv[2]))), file=turns.channel, flush=True)


if __name__ == "__main__":
    serve([our_steps, their_steps, their_lora, our_generation, their_generation, our_run, nanogpt, nanochat])
