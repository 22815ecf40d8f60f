"""nanomill's side of the benchmark."""

import harness  # noqa: F401 (sets thread defaults, so it comes before torch)

# isort: split
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import train
from harness import devices, parallel
from harness.checkpoints.models import find_model
from harness.checkpoints.tensors import load_tensors
from harness.errors import run_command
from harness.run import Run
from harness.settings import Config
from harness.settings.cli import parse_args
from harness.settings.defaults import unit_scale, with_rates
from model import empty_model, load_model, model_config
from optim import build_optimizer
from sample import generate
from tools.bench_steps import time_steps
from tools.bench_turns import Result, Turns, serve


def steps(turns: Turns, args: list[str], compiled: bool, device: str, **work: Any) -> Result:
    """The bare model and optimizer."""
    cfg, place = parse_args(args), devices.pick_device(device)
    devices.configure(place, deterministic=False)
    model = empty_model(model_config(cfg), work["vocab_size"]).to_empty(device=place)
    load_tensors(model.state_dict(), model.initial_weights(cfg.seed, unit_scale(cfg)))
    optimizer = build_optimizer(model, with_rates(cfg, model.config.n_embd))
    parallel.speed_up(model, cfg.activation_checkpointing, compiled)

    def mean_loss(ids: Tensor) -> Tensor:
        return model(ids, ids.roll(-1, dims=1)) / ids.numel()

    return time_steps(turns, model, mean_loss, optimizer, **work)


def generation(
    turns: Turns, name: str, prompt: list[int], tokens: int, count: int, device: str, repeats: int
) -> Result:
    model, cfg = load_model(find_model(name), device), Config(temperature=0, max_new_tokens=tokens)
    drawn: list[Any] = []

    def draw() -> None:
        columns = generate(model, prompt, cfg, torch.Generator(device), model.config.vocab_size, count)
        drawn[:] = zip(*columns, strict=True)

    return {"seconds": turns.time(draw, repeats), "tokens": drawn, "params": model.count_parameters()}


def whole_run(turns: Turns, args: list[str], every_step: bool = False) -> Result:
    """`train` itself, resting before its reviews. `seconds` are from each step to the next, less evaluations."""
    review, evaluate, warm_up = train.review, train.evaluate, parallel.warm_up
    marks, aside = [], {"evaluate": 0.0, "warm_up": 0.0}

    def resting(run: Run, *others: Any) -> None:
        marks.append(turns.clock() - aside["evaluate"])
        if every_step:
            turns.rest()
        else:
            turns.keep_pace(run.progress.step / run.last_step)
        review(run, *others)

    def timed(function: Any) -> Any:
        def call(*args: Any) -> Any:
            began, result = turns.clock(), function(*args)
            aside[function.__name__] += turns.clock() - began
            return result

        return call

    with (
        patch.multiple(train, review=resting, evaluate=timed(evaluate)),
        patch.object(parallel, "warm_up", timed(warm_up)),
    ):
        result = train.train(parse_args(args))
    return result | {"compile_s": aside["warm_up"], "seconds": [b - a for a, b in pairwise(marks)]}


if __name__ == "__main__":
    run_command(lambda: serve([steps, generation, whole_run]))
