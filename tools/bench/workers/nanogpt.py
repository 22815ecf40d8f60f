"""Runs a checkout of nanoGPT, unchanged, on the recipe for a CPU that its README gives."""

import os
import runpy
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from tools.bench.workers.measurements import TimedRun
from tools.bench.workers.turns import Line, TimedOutput, Turns

STEPS = 2000
BLOCK_SIZE = 64
BATCH_SIZE = 12
SHAPE = {"n_layer": 4, "n_head": 4, "n_embd": 128, "block_size": BLOCK_SIZE}
RECIPE = {
    "device": "cpu",
    "compile": False,
    "eval_iters": 20,
    "log_interval": 1,
    "batch_size": BATCH_SIZE,
    "dropout": 0.0,
}


@dataclass
class Work:
    checkout: Path
    dataset: Path  # a folder with train.bin, val.bin and meta.pkl
    steps: int


def run(work: Work, turns: Turns) -> TimedRun:
    """Times the checkout's train.py by the lines that it prints, and scores the model that it leaves."""
    os.chdir(work.checkout)
    sys.path.insert(0, str(work.checkout))
    sys.dont_write_bytecode = True
    length = {"max_iters": work.steps, "lr_decay_iters": work.steps}
    folders = {"dataset": work.dataset, "out_dir": work.dataset}
    sys.argv = ["train.py", "config/train_shakespeare_char.py"]
    for settings in (RECIPE, SHAPE, length, folders):
        sys.argv += [f"--{key}={value}" for key, value in settings.items()]

    output = TimedOutput(turns, r"iter (\d+)", work.steps)
    with redirect_stdout(output):
        variables = runpy.run_path("train.py", run_name="__main__")
    train_s = training_seconds(output.lines)
    if not train_s:
        raise RuntimeError(f"{work.checkout}/train.py did not report its steps as nanoGPT does")
    val_loss = score(variables["model"], work.dataset / "val.bin")
    return TimedRun(train_s, val_loss, tokens=work.steps * BATCH_SIZE * BLOCK_SIZE)


def training_seconds(lines: list[Line]) -> float:
    """Returns the time of the steps. Evaluations are left out, and in nanoGPT's favour so is a step that saved."""
    seconds = 0.0
    previous = ""
    for line in lines:
        if line.text.startswith("iter") and not previous.startswith("saving"):
            seconds += line.seconds
        previous = line.text
    return seconds


@torch.no_grad()
def score(model: nn.Module, bin: Path) -> float:
    """Returns the mean loss over a whole bin, cut into rows as nanomill's evaluation cuts it."""
    model.eval()
    ids = torch.from_numpy(np.fromfile(bin, np.uint16).astype(np.int64))
    all_inputs = ids[:-1]
    all_targets = ids[1:]
    total = 0.0
    for inputs, targets in zip(all_inputs.split(BLOCK_SIZE), all_targets.split(BLOCK_SIZE), strict=True):
        _logits, loss = model(inputs[None], targets[None])
        total += loss.item() * len(targets)
    return total / len(all_targets)
