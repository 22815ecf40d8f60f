"""What every case works with: the machine, a scratch folder, and the settings of nanomill's side."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from data import Batch, Corpus
from harness.files import Json
from harness.settings import Config
from harness.settings.cli import BUNDLED, check_settings, read_config, stack
from harness.settings.defaults import Facts, embedding_rows, resolve
from harness.sizes import model_size
from tools.bench.jobs import Finished, Job, Result, take_turns
from tools.bench.options import Options
from tools.bench.results import Hardware

Recipe = str | Json  # the name of a bundled config, or settings

TOY = {
    "n_layer": 1,
    "n_embd": 32,
    "n_head": 2,
    "n_kv_head": 2,
    "block_size": 64,
    "batch_size": 2,
    "gradient_accumulation_steps": 1,
    "max_iters": 4,
    "eval_iters": 1,
}


class OutOfTime(Exception):
    """It is too late to start another job."""


@dataclass
class Bench:
    options: Options
    device: torch.device
    dtype: torch.dtype
    hardware: Hardware
    scratch: Path
    last_start: float = math.inf  # by time.monotonic: no job starts after it

    def run(self, jobs: Mapping[str, Job[Result]]) -> dict[str, Finished[Result]]:
        """Runs jobs in turns. A GPU has no room for two, and no neighbours to slow it, so there they go one by one."""
        if self.device.type == "cpu":
            return take_turns(jobs)
        finished: dict[str, Finished[Result]] = {}
        for name, job in jobs.items():
            if time.monotonic() > self.last_start:
                raise OutOfTime
            finished |= take_turns({name: job})
        return finished

    def given(self, run_name: str, *recipes: Recipe) -> Json:
        """Returns the settings to give a run in the scratch folder: the recipes, and then --toy's sizes on top."""
        layers = []
        for recipe in recipes:
            if isinstance(recipe, str):
                layers.append(read_config(str(BUNDLED / f"{recipe}.py")))
            else:
                layers.append(check_settings(recipe))
        if self.options.toy:
            layers.append(TOY)
        place = {
            "out_dir": str(self.scratch / run_name),
            "data_dir": str(self.scratch / "data"),
            "device": str(self.device),
        }
        return stack([*layers, place])

    def share_of_peak(self, cfg: Config, tokens_per_s: float) -> float:
        """Returns the share of the device's peak FLOP/s that training this model at this speed amounts to."""
        return tokens_per_s * model_size(cfg).flops_per_token / self.hardware.peak_flops


def config_for(given: Json, tokenizer_size: int) -> Config:
    """Returns all the settings of a run from scratch, as they would be with a tokenizer of this size."""
    vocab_size = embedding_rows(tokenizer_size, base_model=None, extend_vocab=0)
    return resolve(given, Facts(vocab_size=vocab_size))


def train_batches(corpus: Corpus, cfg: Config) -> list[Batch]:
    """Returns the rows of each of a run's steps, so that a peer can train on the same."""
    size = cfg.rows_per_step
    return [corpus.batch(step * size, size) for step in range(cfg.max_iters)]


def val_batches(corpus: Corpus, cfg: Config) -> list[Batch]:
    """Returns the rows on which a run is validated, so that a peer can be scored on the same."""
    rows = corpus.fixed_rows("val")
    size = cfg.batch_size
    numbers = range(rows.count)
    if cfg.eval_rows:  # 0 means the whole split
        numbers = numbers[: cfg.eval_rows]
    return [rows.batch(numbers[first : first + size]) for first in range(0, len(numbers), size)]
