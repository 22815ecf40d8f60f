"""nanomill's side of each case. It calls train.py and sample.py as they are."""

import itertools
import re
import sys
import tempfile
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from data import Bin, Corpus, Part
from harness import devices
from harness.checkpoints.models import find_model
from harness.compiling import compiler_works
from harness.distributed import start_processes
from harness.files import Json
from harness.settings import Config, SamplingSettings
from harness.tokenizer.vocabularies import make_tokenizer
from optim import build_optimizer
from sample import Sampler, load_model
from tools.bench.workers.measurements import TimedRun, TimedSamples, TimedSteps, memory_gb
from tools.bench.workers.samples import GenerationWork, time_samples
from tools.bench.workers.steps import PlainStep, time_steps
from tools.bench.workers.turns import Line, TimedOutput, Turns
from train import build_learner, build_model, is_finite, train, train_step

STEP_LINE = r"step (\d+)/"  # how the lines that harness/report/logger.py prints begin
EVALUATION_LINE = r"step \d+:"


@dataclass
class StepsWork:
    cfg: Config
    steps: int


def train_steps(work: StepsWork, turns: Turns) -> TimedSteps:
    """Times train.py's `train_step`, on random weights and tokens."""
    cfg = work.cfg
    with start_processes(cfg) as world, tempfile.TemporaryDirectory() as folder:
        if cfg.compile and not compiler_works(world.device):  # it has said why
            sys.exit(1)
        rows = (work.steps + 1) * cfg.rows_per_step
        corpus = random_corpus(Path(folder, "train.bin"), rows, cfg)
        model = build_model(cfg, start=None, world=world)
        learner = build_learner(cfg, model, corpus, world)
        positions = itertools.count(step=cfg.rows_per_step)

        def step() -> None:
            metrics = train_step(learner, corpus, next(positions))
            if not is_finite(metrics):  # such a step leaves the optimizer out, and would seem fast
                raise FloatingPointError("the loss is not finite")

        return time_steps(turns, model, step, work.steps)


def random_corpus(path: Path, rows: int, cfg: Config) -> Corpus:
    """Writes a bin with so many rows of random tokens, and returns a corpus over it."""
    generator = np.random.default_rng(cfg.seed)
    tokens = generator.integers(cfg.model.vocab_size, size=rows * cfg.block_size + 1, dtype=np.uint32)
    tokens.tofile(path)
    part = Part(train=[Bin(path, "uint32", len(tokens))], val=[])
    tokenizer = make_tokenizer("byte")  # any will do, since a step never decodes
    return Corpus([part], tokenizer, fingerprint="random", block_size=cfg.block_size, seed=cfg.seed)


@dataclass
class BareWork:
    cfg: Config
    step: PlainStep
    steps: int


def bare_steps(work: BareWork, turns: Turns) -> TimedSteps:
    """Times train.py's model and optimizer with nothing of its loop around them, in a plain step."""
    with start_processes(work.cfg) as world:
        model = build_model(work.cfg, start=None, world=world)
        optimizer = build_optimizer(model, work.cfg)

        def mean_loss(ids: Tensor) -> Tensor:
            targets = ids.roll(-1, dims=1)
            return model(ids, targets)["loss"] / ids.numel()

        return time_steps(turns, model, lambda: work.step.take(model, mean_loss, optimizer), work.steps)


@dataclass
class RunWork:
    given: Json  # the run's settings, with `device` among them
    turn_each_step: bool = False  # that needs log_interval=1
    counts_compiling: bool = True  # the set-up of a run that compiles then counts as training


def whole_run(work: RunWork, turns: Turns) -> TimedRun:
    """Times `train`."""
    output = TimedOutput(turns, STEP_LINE, work.given.get("max_iters", sys.maxsize), work.turn_each_step)
    with redirect_stderr(output):
        result = train(work.given)

    train_s = result["train_s"]
    if work.counts_compiling and any(line.text.startswith("compiling") for line in output.lines):
        train_s += setup_seconds(output.lines)
    memory = memory_gb(torch.device(work.given["device"]))
    return TimedRun(train_s, result["val_loss"], result["tokens"], memory, loop_seconds(output.lines))


def numbers_of(pattern: str, lines: list[Line]) -> list[int]:
    """Returns the indices of the lines that begin with a pattern."""
    return [i for i, line in enumerate(lines) if re.match(pattern, line.text)]


def setup_seconds(lines: list[Line]) -> float:
    """Returns the time up to the end of the evaluation at step 0."""
    first_evaluation = numbers_of(EVALUATION_LINE, lines)[0]
    return sum(line.seconds for line in lines[: first_evaluation + 1])


def loop_seconds(lines: list[Line]) -> float:
    """Returns the time from the first logged step to the last, less that of the evaluations between them."""
    steps = numbers_of(STEP_LINE, lines)
    in_loop = lines[steps[0] + 1 : steps[-1] + 1]
    # The quickest evaluation stands for all. A slower one's line may hold other work too, which counts.
    evaluation_s = min(lines[i].seconds for i in numbers_of(EVALUATION_LINE, lines))
    evaluations = len(numbers_of(EVALUATION_LINE, in_loop))
    return sum(line.seconds for line in in_loop) - evaluations * evaluation_s


def generate(work: GenerationWork, turns: Turns) -> TimedSamples:
    """Times sample.py's greedy decoding."""
    saved = find_model(work.model_name)
    model = load_model(saved, work.device, work.dtype)
    greedy = SamplingSettings(temperature=0, max_new_tokens=work.new_tokens)
    sampler = Sampler(model, saved.tokenizer(), greedy, torch.Generator(work.device))

    def draw() -> list[list[int]]:
        by_position = sampler.generate(work.prompt, work.batch_size)
        return [list(sample) for sample in zip(*by_position, strict=True)]

    with devices.inference(model, work.device, work.dtype):
        return time_samples(turns, model, draw, work.repeats)
