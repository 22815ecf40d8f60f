"""Turns max_minutes into a number of steps, by timing a trial model.

Every process takes part, and all of them choose alike.
"""

import gc
import io
import math
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import dataclass, replace

import torch

from harness.compiling import compiling_pays
from harness.errors import UserError, note, warn
from harness.files import Json
from harness.fitting import memory_problem
from harness.runs.blends import BLEND_WEIGHTS
from harness.runs.record import CorpusFacts
from harness.runs.run import Run
from harness.scoring import train_rows_to_score
from harness.settings import Config
from harness.settings.defaults import SCRATCH_PASSES, default_eval_interval, is_given_a_shape
from harness.sizes import model_size
from model import Transformer

SAVED_A_SECOND = 5e7  # trained weights, each in best/ and, with its moments, in a checkpoint
END_S = 2  # to draw the plot and exit
COMPILE_ABOVE_S = 240  # the training time that repays compiling


def stops_before_overfitting(cfg: Config, given: Json) -> bool:
    """Returns whether a new run ends after SCRATCH_PASSES over its corpus, even if max_minutes has time left.

    It does if it trains from scratch, and the user has chosen neither the model's shape nor the number of passes.
    """
    return bool(cfg.max_minutes) and not (cfg.pretrained or cfg.max_epochs or is_given_a_shape(given))


@dataclass
class Trial:
    """A model that train.py has built only to be timed."""

    model: Transformer
    step: Callable[[Config], object]  # train.py's `train_step`, with the batch of these settings
    val_rows: int  # in the corpus
    train_rows: int
    text_tokens: int  # in all of eval_texts


@dataclass
class Budget:
    run: Run
    corpus: CorpusFacts
    make_trial: Callable[[Config], Trial]
    began: float  # when the command did, by time.perf_counter

    def choose(self) -> Json:
        """Returns the settings that spend the time that is left, and prints them as flags."""
        run = self.run
        minutes = run.draft.max_minutes
        note(f"timing the model, to fit max_minutes={minutes:g}")
        limits_passes = not run.checkpoint and stops_before_overfitting(run.draft, run.command.given)

        cfg = run.settings(self.corpus, {"compile": False})
        limit = cfg.max_iters  # by the other settings, if there are any
        pass_limit = max(1, int(SCRATCH_PASSES * self.corpus.epoch_rows / cfg.rows_per_step))
        would_overfit = limits_passes and pass_limit < limit
        if would_overfit:
            limit = pass_limit
        most_steps = limit - run.facts.step

        cfg = run.settings(self.corpus, {"compile": run.command.given.get("compile", cfg.fp8)})
        steps = self.steps_that_fit(cfg)
        if "compile" not in run.command.given and not cfg.fp8 and self.is_worth_compiling(cfg, steps, most_steps):
            cfg = run.settings(self.corpus, {"compile": True})
            steps = self.steps_that_fit(cfg)
        chosen = {"compile": cfg.compile, "max_iters": min(run.facts.step + max(1, steps), limit)}

        flags = " ".join(f"--{key}={value}" for key, value in chosen.items())
        note(f"max_minutes={minutes:g} chose {flags}")
        if steps < 1:
            warn("starting, preparing, compiling and evaluating alone will pass max_minutes; training for one step")
        elif steps > most_steps and would_overfit:
            note(f"the run will end early, because more than {SCRATCH_PASSES} passes would overfit so small a corpus")
        elif steps > most_steps:
            note("the run will end early, because of its other limits")
        return chosen

    def is_worth_compiling(self, cfg: Config, steps: int, most_steps: int) -> bool:
        training_s = self.seconds_left() * min(1, most_steps / max(1, steps))
        could_pay = compiling_pays(self.run.world.device, model_size(cfg).flops_per_token, tokens=math.inf)
        return could_pay and training_s > COMPILE_ABOVE_S

    def seconds_left(self) -> float:
        """Goes by rank 0's clock."""
        deadline = self.began + 60 * (self.run.draft.max_minutes or 0)
        return self.run.world.on_main(lambda: deadline - time.perf_counter())

    def steps_that_fit(self, cfg: Config) -> int:
        """Returns how many steps there is time for with these settings, after building, evaluating and saving."""
        problem = memory_problem(cfg, self.run.world)
        if problem:
            raise UserError(problem)
        left_before = self.seconds_left()
        with redirect_stderr(io.StringIO()):  # the real model will say it all
            trial = self.make_trial(cfg)
        building_s = left_before - self.seconds_left()
        if cfg.compile:  # what is compiled once is cached
            building_s = min(building_s, 5)

        spend = min(0.02 * left_before, 10)  # seconds, on timing
        step_s = self.step_seconds(trial, cfg, spend)
        eval_s = self.evaluation_seconds(trial, cfg, spend / 10)
        sample_s = self.sampling_seconds(trial, cfg)
        del trial
        gc.collect()  # a compiled model refers to itself, and the next one needs its memory

        at_start_and_end = 2 * (eval_s + sample_s)
        blending_s = len(BLEND_WEIGHTS) * eval_s if cfg.pretrained else 0
        training_s = self.seconds_left() - building_s - at_start_and_end - blending_s - END_S
        eval_interval = self.eval_interval(cfg, steps=int(training_s / step_s))
        if eval_interval:
            step_s += eval_s / eval_interval
        if cfg.sample_interval:
            step_s += sample_s / cfg.sample_interval
        return int(training_s / step_s)

    def eval_interval(self, cfg: Config, steps: int) -> int:
        """Returns the interval that a run of about so many steps will have."""
        if "eval_interval" in self.run.command.given | self.run.kept:
            return cfg.eval_interval
        return default_eval_interval(steps, cfg.rows_per_step, self.run.facts_with(self.corpus))

    def step_seconds(self, trial: Trial, cfg: Config, spend: float) -> float:
        """A whole step may take minutes, so this times steps of one pass and of two, and works out the rest."""
        rows_per_pass = cfg.micro_batch_size * self.run.world.size
        passes = cfg.rows_per_step // rows_per_pass
        short = replace(cfg, batch_size=rows_per_pass, gradient_accumulation_steps=1)
        with_one_s = self.mean_seconds(lambda: trial.step(short), spend)
        if passes == 1:
            return with_one_s
        with_two_s = self.mean_seconds(lambda: trial.step(replace(short, gradient_accumulation_steps=2)), spend)
        pass_s = max(with_two_s - with_one_s, with_one_s / 10)  # noise must not make a pass look free
        return with_one_s + (passes - 1) * pass_s

    def evaluation_seconds(self, trial: Trial, cfg: Config, spend: float) -> float:
        """Includes the saving that follows an evaluation."""
        world = self.run.world
        ids = torch.zeros(cfg.micro_batch_size, cfg.block_size, dtype=torch.long, device=world.device)
        with world.inference(trial.model):
            pass_s = self.mean_seconds(lambda: trial.model(ids, ids)["loss"].item(), spend)
        rows: float = min(trial.val_rows, cfg.eval_rows or sys.maxsize)
        rows += min(trial.train_rows, train_rows_to_score(cfg, trial.val_rows))
        rows += trial.text_tokens / cfg.block_size
        return pass_s * rows / (cfg.micro_batch_size * world.size) + model_size(cfg).trained / SAVED_A_SECOND

    def sampling_seconds(self, trial: Trial, cfg: Config) -> float:
        if not cfg.prompts:
            return 0
        world = self.run.world
        one_token = torch.zeros(1, 1, dtype=torch.long, device=world.device)
        with world.inference(trial.model):
            token_s = self.mean_seconds(lambda: trial.model(one_token).sum().item(), spend=0)
        return token_s * len(cfg.prompts) * cfg.max_new_tokens

    def mean_seconds(self, work: Callable[[], object], spend: float) -> float:
        """Returns the mean time of `work` over about `spend` seconds, after one call that warms up."""
        self.seconds(work)
        times = [self.seconds(work)]
        while sum(times) < spend:
            times.append(self.seconds(work))
        return sum(times) / len(times)

    def seconds(self, work: Callable[[], object]) -> float:
        """Returns the time of one call, as a mean over the processes."""
        world = self.run.world
        began = time.perf_counter()
        work()
        if world.device.type != "cpu":
            torch.accelerator.synchronize()
        return world.sum(torch.tensor(time.perf_counter() - began)).item() / world.size
