"""Tells the user how a run goes: in the terminal, metrics.jsonl, loss.png and the dashboards.

If one of those fails, that is warned of once, and training goes on.
"""

import math
import platform
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version

import torch
from torch import Tensor
from tqdm import tqdm

from harness.checkpoints.folders import checkpoint_at
from harness.checkpoints.tensors import full_tensor
from harness.distributed import World
from harness.errors import note, warn
from harness.files import Json
from harness.hardware import peak_flops, peak_memory_gb
from harness.report import metrics
from harness.report.blends import Blends
from harness.report.dashboards import TensorBoard, Wandb
from harness.report.history import History, OriginalScores, Point, Progress
from harness.report.plots import plot_runs
from harness.runs.record import Checkpoint
from harness.scoring import perplexity
from harness.settings import ROOT, Config
from harness.settings.keys import flatten
from harness.sizes import model_size

PLOT_EVERY_S = 60
LABELS = {"perplexity": "perplexity", "bpb": "bits per byte", "exported_perplexity": "uncapped, as exported,"}


def git_commit() -> str | None:
    if not (ROOT / ".git").exists():  # installed, we may be inside somebody else's repository
        return None
    describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(describe, cwd=ROOT, capture_output=True, text=True, timeout=10).stdout.strip() or None
    return None


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "numpy", "tokenizers", "safetensors")}
    return {"python": platform.python_version()} | libraries


@dataclass
class Mark:
    """How far the run had come at its latest `step` row. Speeds are means since then, over training time alone."""

    step: int
    tokens: int
    train_s: float


class Report:
    """Every process has one, for a `with` block, but only rank 0's writes. `progress` is the loop's live state."""

    def __init__(
        self,
        cfg: Config,
        world: World,
        progress: Progress,
        resumed: Checkpoint | None,
        original: OriginalScores | None = None,
    ) -> None:
        self.cfg = cfg
        self.world = world
        self.progress = progress
        self.resumed = resumed
        self.original = original or OriginalScores()
        self.history = History(**resumed.state.history) if resumed else History()
        self.blends = Blends(cfg.max_forgetting)  # those that the run has tried at its end
        self.size = model_size(cfg)
        self.peak_flops = peak_flops(world.device, world.dtype)
        self.log = cfg.folder / "metrics.jsonl"
        self.dashboards: dict[str, TensorBoard | Wandb] = {}
        self.bar: tqdm | None = None
        self.failed: set[str] = set()  # what has been warned of
        self.mark = Mark(progress.step, progress.tokens, progress.train_s)
        self.own_metrics = ""  # the user's, as they were last logged
        self.began = time.monotonic() - self.history.elapsed_s
        self.plotted = time.monotonic()

    def __enter__(self) -> "Report":
        if self.world.rank > 0:
            return self
        progress = self.progress
        with self.never_fatal(f"writing {self.log}"):
            metrics.rewind(self.log, progress.step, progress.position, progress.evaluated)
        self.event(
            "start",
            settings=flatten(self.cfg),
            steps=self.cfg.max_iters,
            params=self.size.params,
            processes=self.world.size,
            threads=torch.get_num_threads(),
            git_commit=git_commit(),
            versions=versions(),
        )
        self.open_dashboards()
        if sys.stderr.isatty():
            layout = "{n_fmt}/{total_fmt} {bar} {desc} [{elapsed}<{remaining}]"
            steps = self.cfg.max_iters
            self.bar = tqdm(total=steps, initial=progress.step, bar_format=layout, dynamic_ncols=True, smoothing=0.05)
        if self.resumed:
            self.event("resume", position=progress.position)
            note(f"resuming from {self.resumed.folder}")
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.event("stop", reason="finished")
        else:
            self.event("stop", reason="signal" if self.world.signals.received else f"{type(error).__name__}: {error}")
            self.plot()
        if self.bar is not None:
            self.bar.close()
        for name, dashboard in self.dashboards.items():
            with self.never_fatal(name):
                dashboard.close(failed=error is not None)

    def open_dashboards(self) -> None:
        if self.cfg.wandb_log:
            self.history.wandb_id = self.history.wandb_id or uuid.uuid4().hex[:16]
            with self.never_fatal("wandb"):
                self.dashboards["wandb"] = Wandb(self.cfg, self.history.wandb_id)
        if self.cfg.tensorboard:
            with self.never_fatal("tensorboard"):
                self.dashboards["tensorboard"] = TensorBoard(self.cfg.folder)

    @contextmanager
    def never_fatal(self, what: str) -> Iterator[None]:
        """Turns an error into a warning, which is given once."""
        try:
            yield
        except Exception as error:
            if what not in self.failed:
                warn(f"{what} failed ({type(error).__name__}: {error}); training goes on")
            self.failed.add(what)

    def event(self, event: str, **values: object) -> None:
        """Adds a row to metrics.jsonl and the dashboards."""
        if self.world.rank > 0:
            return
        progress = self.progress
        row = {"event": event, "step": progress.step, **values, "tokens": progress.tokens, "train_s": progress.train_s}
        with self.never_fatal(f"writing {self.log}"):
            metrics.append_row(self.log, row)
        for name, dashboard in self.dashboards.items():
            with self.never_fatal(name):
                dashboard.log(row)

    def step(self, loss: float, lr: float, grad_norm: float, **others: Tensor | float) -> None:
        """Shows the step that has just been made, and logs it if that is due. Any other keyword is logged too."""
        progress = self.progress
        self.watch_loss(loss)
        seconds = progress.train_s - self.mark.train_s
        speed = (progress.tokens - self.mark.tokens) / seconds
        is_logged = progress.step % self.cfg.log_interval == 0 or progress.step >= self.cfg.max_iters
        if is_logged:
            step_time = seconds / (progress.step - self.mark.step)
            mfu = self.mfu(speed)
            memory = peak_memory_gb(self.world.device)
            speeds = {"tokens_per_s": speed, "step_time_s": step_time, "mfu": mfu, "peak_memory_gb": memory}
            own = {key: as_number(value) for key, value in others.items()}
            self.event("step", loss=loss, lr=lr, grad_norm=grad_norm, **speeds, **own)
            self.own_metrics = "".join(f", {key} {value:.4g}" for key, value in own.items())
            self.mark = Mark(progress.step, progress.tokens, progress.train_s)

        status = f"loss {loss:.4f}{self.own_metrics}, {speed:,.0f} tokens/s"
        if self.bar is not None:
            self.bar.set_description_str(status, refresh=False)
            self.bar.update()
        elif is_logged:
            if mfu:
                status += f", MFU {mfu:.0%}"
            left = tqdm.format_interval((self.cfg.max_iters - progress.step) * step_time)
            note(f"step {progress.step}/{self.cfg.max_iters}: {status}, {memory:.1f} GB, {left} left")

    def mfu(self, tokens_per_s: float) -> float | None:
        """Returns the model FLOPs utilisation: the share of the devices' peak that this speed amounts to."""
        if not self.peak_flops:
            return None
        return tokens_per_s * self.size.flops_per_token / (self.peak_flops * self.world.size)

    def watch_loss(self, loss: float) -> None:
        had_diverged = self.history.diverged
        self.history.watch_loss(self.progress.step - 1, loss)  # it is the loss of the weights before the update
        if self.history.diverged and not had_diverged:
            self.warn_of_divergence()

    def warn_of_divergence(self) -> None:
        history = self.history
        folders = [checkpoint_at(self.cfg.folder, history.good_step), self.cfg.folder / "best"]
        kept = [str(folder) for folder in folders if folder and folder.is_dir()]  # without validation there is no best/
        reached = max(history.mean_loss or 0, history.scores.get("train_loss") or 0)
        rise = f"its mean loss rose from {history.lowest_mean_loss:.3g} to {reached:.3g}"
        problem = f"the run has diverged: after step {history.good_step} {rise}"
        if kept:
            cure = "To go on from there, give that to --init_from, with a lower --learning_rate and a new --out_dir."
            warn(f"{problem}. Kept from before: {' and '.join(kept)}.\n{cure}")
        else:
            warn(f"{problem}. No model from before is on disk.\nStart again with a lower --learning_rate.")

    def skip(self, loss: float, grad_norm: float) -> None:
        """Logs a step that was not finite, and so was not taken."""
        first = self.progress.position
        rows = self.cfg.rows_per_step
        self.event("skip", position=first, rows=rows, loss=loss, grad_norm=grad_norm)
        warn(f"skipped rows {first} to {first + rows - 1}: loss {loss:.4g}, gradient norm {grad_norm:.4g}")

    def evaluation(self, scores: dict[str, float]) -> None:
        history = self.history
        history.scores = metrics.strict(scores)
        history.scored_step = self.progress.step
        if history.has_blown_up(scores["train_loss"]):  # the running mean is too slow to show the last steps
            history.diverged = True
        if self.progress.step == 0 and "val_loss" in scores:
            history.first_scores = metrics.strict(validation_before(scores, self.original.val_bpb))
        self.event(
            "eval", train_loss=scores["train_loss"], val_loss=scores.get("val_loss"), val_bpb=scores.get("val_bpb")
        )
        line = f"step {self.progress.step}: train loss {scores['train_loss']:.4f}"
        if "val_loss" in scores:
            line += f", val loss {scores['val_loss']:.4f}, {scores['val_bpb']:.4f} bits per byte"
        note(line)
        if time.monotonic() > self.plotted + PLOT_EVERY_S:
            self.plot()

    def texts(self, scores: dict[str, dict[str, float]]) -> None:
        self.history.text_scores = {}  # a resumed run may have other texts
        for name, text_scores in scores.items():
            self.text(name, text_scores)

    def text(self, name: str, scores: dict[str, float]) -> None:
        """Logs the scores of one of eval_texts, and shows how far they have moved since step 0."""
        history = self.history
        step = self.progress.step
        self.event("text", name=name, **scores)
        history.text_scores[name] = metrics.strict(scores)
        if step == 0:
            history.first_text_scores[name] = metrics.strict(text_before(scores, self.original.text_bpb.get(name)))
        first = history.first_text_scores.get(name, {})

        figures = []
        for key, value in scores.items():
            figure = f"{LABELS[key]} {value:.3f}"
            before = first.get(key)
            if step > 0 and before and key != "bpb":
                figure += f" ({value / before - 1:+.1%} since the start)"
            figures.append(figure)
        note(f"step {step}: {name}: {', '.join(figures)}")

        before = first.get("perplexity")
        if step > 0 and before and scores["perplexity"] > 1.1 * before:
            self.note_forgetting(name)

    def note_forgetting(self, name: str) -> None:
        """Says, once in a run, that the perplexity on one of eval_texts has risen."""
        if self.history.noted_forgetting:
            return
        self.history.noted_forgetting = True
        cure = "Mix in more text like it, as with --source=\"{'new/': 7, 'old/': 1}\", or lower --learning_rate."
        if self.cfg.pretrained and self.cfg.max_forgetting is None:
            cure += " With --max_forgetting=0.02, a run ends on a blend with the original that has lost no more."
        note(f"the model is forgetting {name}: its perplexity has risen by more than a tenth. {cure}")

    def blend(self, weight: float, scores: Mapping[str, float | None], texts: Json) -> None:
        """Logs the scores of a point between the original and the trained model."""
        scores = metrics.strict(scores)
        point = Point(weight, scores.get("val_loss"), scores.get("val_bpb"), metrics.strict(texts))
        self.blends.points.append(point)
        self.event("blend", **asdict(point))

    def stands_for_best(self) -> bool:
        """Returns whether the run stands for best/, and not for the model of its latest step."""
        best_val_loss = self.progress.best_val_loss
        if best_val_loss is not None and self.blends.forgotten(self.history.text_scores):
            return True
        return self.history.is_worse_than(best_val_loss)

    def sample(self, prompt: str, text: str, is_answer: bool) -> None:
        self.event("sample", prompt=prompt, text=text)
        gap = "\n" if is_answer else ""
        note(f"step {self.progress.step} sample:\n{prompt}{gap}{text}\n")

    def elapsed_s(self) -> float:
        """Returns the seconds that the run has taken, over all of its starts."""
        return time.monotonic() - self.began

    def plot(self) -> None:
        if self.world.rank > 0:
            return
        with self.never_fatal("drawing loss.png"):
            rows = metrics.read_rows(self.log, thinned=True)
            plot_runs({self.cfg.folder.name: [rows]}, self.cfg.folder / "loss.png")
        self.plotted = time.monotonic()

    def conclude(self, best_blend_weight: float | None) -> Json:
        """Draws the plot, sums the run up, and returns what result.json is to hold. best/ may be a blend."""
        self.plot()
        history = self.history
        if history.diverged:
            self.warn_of_divergence()
        val_loss = history.scores.get("val_loss")
        texts = {name: self.text_before_and_after(name) for name in history.text_scores}
        stands_for_best = self.stands_for_best()
        if self.blends.points:
            note(self.blends.table(self.as_given(), chosen_weight=best_blend_weight if stands_for_best else 1))
        self.note_outcome(stands_for_best)
        model = "best" if stands_for_best else "final"
        return {
            "model": model,
            "steps": self.progress.step,
            "tokens": self.progress.tokens,
            "params": self.size.params,
            "val_loss": val_loss,
            "val_loss_before": history.first_scores.get("val_loss"),
            "best_val_loss": self.progress.best_val_loss,
            "perplexity": None if val_loss is None else perplexity(val_loss),
            "val_bpb": history.scores.get("val_bpb"),
            "diverged": history.diverged,
            "elapsed_s": self.elapsed_s(),
            "train_s": self.progress.train_s,
            "texts": texts,
            "blends": [asdict(point) for point in self.blends.points],
            "best_blend": best_blend_weight,
            "out_dir": str(self.cfg.folder),
        }

    def as_given(self) -> Point | None:
        """Returns the scores of init_from as it was given, if the run has changed it before the first step."""
        if not self.cfg.extend_vocab and not self.cfg.quantize:
            return None
        scores = self.history.first_scores
        return Point(0, scores.get("val_loss"), scores.get("val_bpb"), self.history.first_text_scores)

    def note_outcome(self, stands_for_best: bool) -> None:
        """Says which model the run stands for, and what a fine-tune has gained with it."""
        last = self.history.scores.get("val_loss")
        after = self.progress.best_val_loss if stands_for_best else last
        forgotten = self.blends.forgotten(self.history.text_scores)
        if stands_for_best and forgotten:
            note(f"final/ has lost more than max_forgetting on {', '.join(forgotten)}, so best/ is chosen")
        elif stands_for_best:
            note(f"validation loss was {after:.4f} at best and {last:.4f} at the end, so best/ is chosen")

        before = self.history.first_scores.get("val_loss")
        before_bpb = self.history.first_scores.get("val_bpb")
        if not self.cfg.pretrained or not before or not before_bpb or after is None:
            return
        loss = f"validation loss {before:.4f} → {after:.4f}"
        bits = f"bits per byte {before_bpb:.4f} → {before_bpb * after / before:.4f}"
        note(f"before and after: {loss}, {bits}")
        if after >= before:
            note(f"this run has not improved on {self.cfg.init_from}")

    def text_before_and_after(self, name: str) -> Json:
        """Prints and returns a scored text's figures at the start and at the last step."""
        before = {}
        after = {}
        moves = []
        for key in ("perplexity", "bpb"):
            before[key] = self.history.first_text_scores.get(name, {}).get(key)
            after[key] = self.history.text_scores[name].get(key)
            if before[key] and after[key]:
                moves.append(f"{LABELS[key]} {before[key]:.3f} → {after[key]:.3f}")
        if moves:
            note(f"{name}: {', '.join(moves)} at the last step")
        return {"before": before, "after": after}


def validation_before(step_0: dict[str, float], original_bpb: float | None) -> dict[str, float]:
    """Returns the given model's scores. Its loss is rescaled to the run's tokens, since extend_vocab changes them."""
    bpb = original_bpb or step_0["val_bpb"]
    return {"val_loss": step_0["val_loss"] * (bpb / step_0["val_bpb"]), "val_bpb": bpb}


def text_before(step_0: dict[str, float], original_bpb: float | None) -> dict[str, float]:
    """Returns the given model's scores on one of eval_texts, rescaled as in `validation_before`."""
    if original_bpb is None:
        return step_0
    loss = math.log(step_0["perplexity"]) * original_bpb / step_0["bpb"]
    return {"perplexity": perplexity(loss), "bpb": original_bpb}


def as_number(value: Tensor | float) -> float:
    return full_tensor(value).item() if isinstance(value, Tensor) else float(value)
