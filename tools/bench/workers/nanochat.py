"""Trains the model and the optimizer of a checkout of nanochat, on the schedule of its base_train.py."""

import importlib
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tools.bench.workers.measurements import TimedRun
from tools.bench.workers.turns import Turns

SHAPE = {"n_layer": 4, "n_head": 2, "n_kv_head": 2, "n_embd": 128, "window_pattern": "L"}
RATES = {"unembedding_lr": 0.008, "embedding_lr": 0.3, "matrix_lr": 0.02}

WARMUP_END = 0.078  # as shares of the run
DECAY_START = 0.35
FINAL_LR_SCALE = 0.05
MOMENTUM_WARMUP_STEPS = 400


@dataclass
class Batch:
    inputs: Tensor  # (B, T)
    targets: Tensor  # (B, T), with -1 where there is no loss


@dataclass
class Work:
    checkout: Path
    train: list[Batch]  # one for each step
    val: list[Batch]
    vocab_size: int
    rate_multiple: int  # of RATES
    seed: int
    compile: bool


def lr_scale(step: int, steps: int) -> float:
    """Returns the multiple of the peak rates at a step: a trapezoid."""
    corners = [-1 / steps, WARMUP_END, DECAY_START, 1]
    return float(np.interp(step / steps, corners, [0, 1, 1, FINAL_LR_SCALE]))


def momentum(step: int, steps: int) -> float:
    """Returns Muon's momentum at a step. It rises at first, and then falls with the rates."""
    if step < MOMENTUM_WARMUP_STEPS:
        return float(np.interp(step, [0, MOMENTUM_WARMUP_STEPS], [0.85, 0.97]))
    return float(np.interp(lr_scale(step, steps), [FINAL_LR_SCALE, 1], [0.9, 0.97]))


def run(work: Work, turns: Turns) -> TimedRun:
    """Times every step but the first, which compiles, and scores the model."""
    sys.path.insert(0, str(work.checkout))
    sys.dont_write_bytecode = True
    gpt = importlib.import_module("nanochat.gpt")
    torch.compiler.set_stance("default" if work.compile else "force_eager")
    torch.manual_seed(work.seed)

    block_size = work.train[0].inputs.size(1)
    model = gpt.GPT(gpt.GPTConfig(sequence_len=block_size, vocab_size=work.vocab_size, **SHAPE))
    model.init_weights()
    rates = {name: rate * work.rate_multiple for name, rate in RATES.items()}
    optimizer = model.setup_optimizer(**rates)
    compiled_model = torch.compile(model, dynamic=False)

    steps = len(work.train)
    step_ends = []
    for step, batch in enumerate(work.train):
        scale = lr_scale(step, steps)
        beta = momentum(step, steps)
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * scale
            group["momentum"] = beta
        compiled_model(batch.inputs, batch.targets).backward()
        optimizer.step()
        model.zero_grad()
        step_ends.append(turns.clock())
        turns.keep_pace(step / steps)

    total_loss = 0.0
    total_targets = 0
    with torch.no_grad():
        for batch in work.val:
            total_loss += model(batch.inputs, batch.targets, loss_reduction="sum").item()
            total_targets += int((batch.targets >= 0).sum())
    tokens = sum(batch.inputs.numel() for batch in work.train)
    return TimedRun(step_ends[-1] - step_ends[0], total_loss / total_targets, tokens)
