"""Telling the user how a run goes: the progress bar, metrics.jsonl, loss.png and dashboards. None can end it."""

import math
import platform
import subprocess
import sys
import textwrap
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from harness.checkpoints.folders import Checkpoint
from harness.checkpoints.tensors import full_tensor
from harness.devices import peak_flops, peak_memory_gb
from harness.distributed import World
from harness.errors import note, warn
from harness.report import metrics
from harness.report.plots import plot_runs
from harness.settings import ROOT, Config

PLOT_EVERY_S = 60
SCORES, LABELS = ("perplexity", "bpb"), {"bpb": "bits per byte", "exported_perplexity": "uncapped, as exported,"}


def provenance() -> dict[str, Any]:
    """The code and the libraries that a run used."""
    commit, describe = None, ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    if (ROOT / ".git").exists():  # installed, we may be inside somebody else's repository
        with suppress(OSError, subprocess.TimeoutExpired):
            commit = subprocess.run(describe, cwd=ROOT, capture_output=True, text=True, timeout=10).stdout.strip()
    versions = {name: version(name) for name in ("torch", "numpy", "tokenizers", "safetensors")}
    return {"git_commit": commit or None, "versions": {"python": platform.python_version(), **versions}}


def scalars(row: dict[str, Any]) -> dict[str, float]:
    """What a dashboard draws of a row of metrics.jsonl."""
    prefix = f"{row['name']}/" if row["event"] == "text" else ""
    keys = row.keys() - {"step", "tokens", "train_s"} if row["event"] in ("step", "eval", "text") else ()
    return {prefix + key: row[key] for key in keys if isinstance(row[key], int | float)}


class Report:
    """Every process makes one, and rank 0's speaks. `progress` is train.py's TrainState, which it cannot import."""

    def __init__(self, folder: Path, world: World, progress: Any) -> None:
        self.folder, self.world, self.progress = folder, world, progress
        self.path = folder / "metrics.jsonl"
        self.failed: set[str] = set()
        self.wandb: Any = None
        self.board: Any = None
        self.bar: Any = None
        self.others = ""  # the user's own metrics, as last logged
        self.exit_code, self.earlier_s = 0, progress.elapsed_s
        self.began = self.plotted = self.saved_at = time.monotonic()
        self.writing: Future[None] | None = None  # of a checkpoint
        self.last = progress.step, progress.tokens, progress.train_s  # at the latest `step` row

    @contextmanager
    def never_fatal(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if what not in self.failed:
                warn(f"{what} failed ({type(error).__name__}: {error}); training goes on")
            self.failed.add(what)

    def begin(self, cfg: Config, flops_per_token: int, params: int, resumed: Checkpoint | None) -> None:
        world, peak = self.world, peak_flops(self.world.device, self.world.dtype)
        self.params = params
        chosen: Any = {"device": str(world.device), "dtype": str(world.dtype).removeprefix("torch.")}
        facts = {"params": params, "processes": world.size, "threads": torch.get_num_threads()}
        fastest = peak and peak * world.size / flops_per_token
        self.start(replace(cfg, **chosen), self.progress.max_steps, fastest, **facts)
        if resumed:
            self.event("resume", position=self.progress.position)
            note(f"resuming from {resumed.folder}")

    def start(self, cfg: Config, steps: int, peak_tokens_per_s: float | None, **facts: Any) -> None:
        progress, self.steps, self.peak_tokens_per_s = self.progress, steps, peak_tokens_per_s
        if self.world.rank:
            return
        with self.never_fatal(f"writing {self.path}"):
            metrics.rewind(self.path, progress.step, progress.position, progress.evaluated)
        self.event("start", settings=asdict(cfg), steps=steps, **facts, **provenance())
        if cfg.wandb_log:
            with self.never_fatal("wandb"):
                import wandb

                progress.wandb_id = progress.wandb_id or uuid.uuid4().hex[:16]
                names = {"project": cfg.wandb_project, "name": cfg.wandb_run_name or self.folder.name}
                self.wandb = wandb.init(**names, id=progress.wandb_id, resume="allow", config=asdict(cfg))
                self.wandb.define_metric("*", step_metric="step")  # its own counter drops steps that are done again
        if cfg.tensorboard:
            with self.never_fatal("tensorboard"):
                from torch.utils.tensorboard import SummaryWriter

                for old in self.folder.glob("tensorboard/events.out.tfevents.*.nanomill"):  # may hold steps to redo
                    old.unlink()
                self.board = SummaryWriter(self.folder / "tensorboard", filename_suffix=".nanomill", flush_secs=10)
                for row in metrics.read_rows(self.path):
                    self.to_board(row)
        if sys.stderr.isatty():
            layout = "{n_fmt}/{total_fmt} {bar} {desc} [{elapsed}<{remaining}]"
            self.bar = tqdm(total=steps, initial=progress.step, bar_format=layout, dynamic_ncols=True, smoothing=0.05)

    def event(self, event: str, **values: Any) -> None:
        if self.world.rank:
            return
        progress = self.progress
        row = {"event": event, "step": progress.step, **values, "tokens": progress.tokens, "train_s": progress.train_s}
        with self.never_fatal(f"writing {self.path}"):
            metrics.append_row(self.path, row)
        if self.wandb and (numbers := scalars(row)):
            with self.never_fatal("wandb"):
                self.wandb.log(numbers | {"step": progress.step})
        if self.board:
            with self.never_fatal("tensorboard"):
                self.to_board(row)
        if event == "eval" and time.monotonic() > self.plotted + PLOT_EVERY_S:
            self.plot()

    def to_board(self, row: dict[str, Any]) -> None:
        for key, value in scalars(row).items():
            self.board.add_scalar(key, value, row["step"])
        if row["event"] == "sample":
            self.board.add_text(f"samples/{row['prompt']}", textwrap.indent(row["text"], "    "), row["step"])

    def step(self, loss: float, lr: float, grad_norm: float, log: bool, **others: Any) -> None:
        """Show a step and, with `log`, record it. Speeds are means since the last record, over training time alone."""
        now = self.progress.step, self.progress.tokens, self.progress.train_s
        steps, tokens, seconds = (new - old for new, old in zip(now, self.last, strict=True))
        speed = tokens / seconds
        if log:
            self.last = now
            mfu = speed / self.peak_tokens_per_s if self.peak_tokens_per_s else None
            memory = peak_memory_gb(self.world.device)
            speeds = {"tokens_per_s": speed, "step_time_s": seconds / steps, "mfu": mfu, "peak_memory_gb": memory}
            others = {key: full_tensor(x).item() if torch.is_tensor(x) else float(x) for key, x in others.items()}
            self.event("step", loss=loss, lr=lr, grad_norm=grad_norm, **speeds, **others)
            self.others = "".join(f", {key} {value:.4g}" for key, value in others.items())
        status = f"loss {loss:.4f}{self.others}, {speed:,.0f} tokens/s"
        if self.bar is not None:
            self.bar.set_description_str(status, refresh=False)
            self.bar.update()
        elif log:
            left = tqdm.format_interval((self.steps - now[0]) * seconds / steps)
            status += f", MFU {mfu:.0%}" if mfu else ""
            note(f"step {now[0]}/{self.steps}: {status}, {memory:.1f} GB, {left} left")

    def skip(self, rows: int, loss: float, grad_norm: float) -> None:
        first = self.progress.position
        self.event("skip", position=first, rows=rows, loss=loss, grad_norm=grad_norm)
        warn(f"skipped rows {first} to {first + rows - 1}: loss {loss:.4g}, gradient norm {grad_norm:.4g}")

    def scores(self, train_loss: float, val_loss: float | None = None, val_bpb: float | None = None) -> None:
        self.event("eval", train_loss=train_loss, val_loss=val_loss, val_bpb=val_bpb)
        held_out = "" if val_loss is None else f", val loss {val_loss:.4f}, {val_bpb:.4f} bits per byte"
        note(f"step {self.progress.step}: train loss {train_loss:.4f}{held_out}")

    def text(self, name: str, perplexities: dict[str, float]) -> None:
        self.event("text", name=name, **perplexities)
        progress, figures = self.progress, []
        for key, value in reversed(perplexities.items()):
            if not progress.step:
                progress.first_perplexities[f"{name} {key}"] = metrics.strict(value)
            first = progress.first_perplexities.get(f"{name} {key}") if progress.step else None
            change = f" ({value / first - 1:+.1%} since step 0)" if first and key != "bpb" else ""
            figures.append(f"{LABELS.get(key, key)} {value:.3f}{change}")
        note(f"step {progress.step}: {name}: {', '.join(figures)}")
        limit = 1.1 * (progress.first_perplexities.get(f"{name} perplexity") or math.inf)
        if perplexities["perplexity"] > limit and not progress.health.get("forgot"):
            progress.health["forgot"] = True
            cure = "Mix in more text like it, as with --source=\"{'new/': 7, 'old/': 1}\", or lower --learning_rate."
            note(f"the model is forgetting {name}: its perplexity has risen by more than a tenth. {cure}")
        progress.text_scores[name] = metrics.strict(perplexities)

    def text_changes(self) -> dict[str, Any]:
        """Each scored text at step 0 and now: printed, and returned for result.json."""
        texts, firsts = {}, self.progress.first_perplexities
        for name, scores in self.progress.text_scores.items():
            before, after = {k: firsts.get(f"{name} {k}") for k in SCORES}, {k: scores.get(k) for k in SCORES}
            texts[name] = {"before": before, "after": after}
            moves = [f"{LABELS.get(k, k)} {before[k]:.3f} → {after[k]:.3f}" for k in SCORES if before[k] and after[k]]
            note(f"{name}: {', '.join(moves)}")
        return texts

    def sample(self, prompt: str, text: str, gap: str = "") -> None:
        self.event("sample", prompt=prompt, text=text)
        note(f"step {self.progress.step} sample:\n{prompt}{gap}{text}\n")

    def end(self, error: BaseException) -> None:
        self.exit_code = 1
        self.event("stop", reason="signal" if self.world.stop.signum else f"{type(error).__name__}: {error}")
        self.plot()

    def elapsed_s(self) -> float:
        """Over all of the run's starts."""
        return self.earlier_s + time.monotonic() - self.began

    def plot(self) -> None:
        if self.world.rank:
            return
        with self.never_fatal("drawing loss.png"):
            plot_runs({self.folder.name: metrics.read_rows(self.path, thinned=True)}, self.folder / "loss.png")
        self.plotted = time.monotonic()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
        if self.board:
            with self.never_fatal("tensorboard"):
                self.board.close()
        if self.wandb:
            with self.never_fatal("wandb"):
                self.wandb.finish(exit_code=self.exit_code)
