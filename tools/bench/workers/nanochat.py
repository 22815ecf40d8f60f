"""Trains the model and the optimizer of a checkout of nanochat, on the schedule of its base_train.py."""

import importlib
import itertools
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tools.bench.workers.measurements import TimedRun
from tools.bench.workers.turns import Turns

RATES = {"unembedding_lr": 0.008, "embedding_lr": 0.3, "matrix_lr": 0.02}

WARMUP_END = 0.078  # as shares of the run
DECAY_START = 0.35
FINAL_LR_SCALE = 0.05
MOMENTUM_WARMUP_STEPS = 400


@dataclass
class Batch:
    inputs: Tensor  # (B, T)
    targets: Tensor  # (B, T), with -1 where there is no loss

    def on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        return self.inputs.to(device, non_blocking=True), self.targets.to(device, non_blocking=True)


@dataclass
class Work:
    checkout: Path
    train: list[Batch]  # one for each step
    val: list[Batch]
    n_layer: int
    n_embd: int
    vocab_size: int
    rate_multiple: int  # of RATES
    seed: int
    compile: bool
    device: torch.device
    seconds: float | None = None  # if given, it trains for this long, going round `train` as often as that takes


def lr_scale(done: float) -> float:
    """Returns the multiple of the peak rates when this share of the run is done: a trapezoid."""
    return float(np.interp(done, [0, WARMUP_END, DECAY_START, 1], [0.025, 1, 1, FINAL_LR_SCALE]))


def momentum(step: int, done: float) -> float:
    """Returns Muon's momentum at a step. It rises at first, and then falls with the rates."""
    if step < MOMENTUM_WARMUP_STEPS:
        return float(np.interp(step, [0, MOMENTUM_WARMUP_STEPS], [0.85, 0.97]))
    return float(np.interp(lr_scale(done), [FINAL_LR_SCALE, 1], [0.9, 0.97]))


def run(work: Work, turns: Turns) -> TimedRun:
    """Times every step but the first, which compiles, and scores the model."""
    sys.path.insert(0, str(work.checkout))
    sys.dont_write_bytecode = True
    gpt = importlib.import_module("nanochat.gpt")
    torch.compiler.set_stance("default" if work.compile else "force_eager")
    torch.manual_seed(work.seed)

    heads = max(2, work.n_embd // 128)
    shape = {"n_layer": work.n_layer, "n_embd": work.n_embd, "n_head": heads, "n_kv_head": heads, "window_pattern": "L"}
    with work.device:
        model = gpt.GPT(gpt.GPTConfig(sequence_len=work.train[0].inputs.size(1), vocab_size=work.vocab_size, **shape))
    model.init_weights()
    rates = {name: rate * work.rate_multiple for name, rate in RATES.items()}
    optimizer = model.setup_optimizer(**rates)
    compiled_model = torch.compile(model, dynamic=False)

    done = 0.0
    step_ends = []
    for step, batch in enumerate(itertools.cycle(work.train)):
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * lr_scale(done)
            group["momentum"] = momentum(step, done)
        loss = compiled_model(*batch.on(work.device))
        loss.backward()
        optimizer.step()
        model.zero_grad()
        loss.item()  # waits for a GPU, as its own loop does
        step_ends.append(turns.clock())
        done = (step_ends[-1] - step_ends[0]) / work.seconds if work.seconds else (step + 1) / len(work.train)
        if done >= 1:
            break
        turns.keep_pace(done)

    total_loss = 0.0
    total_targets = 0
    with torch.no_grad():
        for batch in work.val:
            total_loss += model(*batch.on(work.device), loss_reduction="sum").item()
            total_targets += int((batch.targets >= 0).sum())
    tokens = len(step_ends) * work.train[0].inputs.numel()
    return TimedRun(step_ends[-1] - step_ends[0], total_loss / total_targets, tokens)
