"""The bookkeeping around the loop: where a run stands, what it has told the user, and what it has put on disk."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from harness import devices, parallel, resuming, runs
from harness.checkpoints import saving as checkpoints
from harness.checkpoints.models import find_model
from harness.checkpoints.saving import Checkpoint, Progress
from harness.checkpoints.tensors import load_tensors, local_rows, stored_tensors
from harness.errors import RunError, UserError, note, warn
from harness.files import read_json, remove, write_json
from harness.hf.export import export_model, obstacles
from harness.plan import Planner
from harness.processes import Stop, World, join_world
from harness.report.logger import Report
from harness.report.metrics import strict
from harness.scoring import perplexity
from harness.settings import Config, defaults
from harness.settings.cli import FIELDS, check_config


@contextmanager
def open_run(cfg: Config) -> Iterator["Run"]:
    cfg = check_config(cfg)
    folder = Path(cfg.out_dir or "out/default").expanduser()
    if cfg.dry_run:  # it may be planning for another machine, so the device and the processes need not be here
        size = cfg.processes or int(os.environ.get("WORLD_SIZE", "1"))
        yield Run(cfg, folder, World(devices.planned_device(cfg.device), size=size), None)
        return
    if cfg.processes:
        raise UserError(f"--processes is for --dry_run.\nTo train, use torchrun --nproc_per_node={cfg.processes}.")
    if cfg.expandable_segments:  # read when CUDA starts
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    with join_world(devices.pick_device(cfg.device), cfg.backend) as world, resuming.lock_run(folder, world):
        yield Run(cfg, folder, world, world.on_main(lambda: resuming.find_checkpoint(folder, cfg)))


class Run:
    """Set up in the order of its methods. Every process makes the same calls, and holds the same `progress`."""

    def __init__(self, cfg: Config, folder: Path, world: World, checkpoint: Checkpoint | None) -> None:
        self.folder, self.world, self.checkpoint = folder, world, checkpoint
        if checkpoint:  # it beats init_from, which then says only where the run came from
            cfg = replace(cfg, init_from=checkpoint.state["given"]["init_from"])
        self.given = cfg
        self.base = (checkpoint or find_model(cfg.init_from)) if cfg.pretrained else None
        self.block_size = defaults.context_length(cfg, self.base)
        self.cfg = replace(cfg, block_size=self.block_size)
        self.batch_size, micro_batches = defaults.micro_batches(cfg, world.size)
        self.rows_per_step = self.batch_size * micro_batches
        self.tokens_per_step = self.rows_per_step * self.block_size
        self.sharded = cfg.fsdp and world.size > 1
        self.dtype = devices.pick_dtype(cfg.dtype, world.device)
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=self.dtype == torch.float16 and not cfg.dry_run)
        self.progress = Progress(**checkpoint.state["progress"]) if checkpoint else Progress()
        self.saved = (self.progress.step, self.progress.reviewed) if checkpoint else None
        self.improved = False
        self.epoch_rows: int | None = None  # these two wait for the corpus
        self.planned_steps = defaults.planned_steps(cfg, self.rows_per_step, self.block_size, None)
        self.report, self.stop = Report(folder, world, self.progress), Stop(world)

    def autocast(self) -> Any:
        return devices.autocast(self.world.device, self.dtype)

    def settle(self, model: dict[str, Any]) -> Config:
        """Fill in the settings that follow from the model's, and make the checks that need no data."""
        shared = model.keys() & FIELDS.keys() - {"block_size", "vocab_size"}
        self.cfg = defaults.with_rates(replace(self.cfg, **{key: model[key] for key in shared}), model["n_embd"])
        if self.checkpoint:
            resuming.check_same_model(self.checkpoint, self.cfg, model)
        if self.cfg.export_interval and (reasons := obstacles(model)):
            raise UserError(f"this model cannot be exported: {'; '.join(reasons)}.\nPass --export_interval=0.")
        return self.cfg

    def load_corpus(self, open_corpus: Callable[..., Any]) -> Any:
        """Rank 0 prepares the data, then the others open it. Its size settles the run's length."""
        cfg, checkpoint, progress = self.cfg, self.checkpoint, self.progress
        # Training a tokenizer again need not give the same one, so a run keeps its own.
        keeps = checkpoint if checkpoint and checkpoint.state["settings"]["tokenizer"] == cfg.tokenizer else self.base
        bookmarks = checkpoint.state["bookmarks"] if checkpoint else None

        def open_here(my_turn: bool) -> None:
            if my_turn:
                self.corpus = open_corpus(cfg, keeps and keeps.tokenizer(), bookmarks, produce=self.world.rank == 0)

        self.world.on_all(lambda: open_here(self.world.rank == 0))
        self.world.on_all(lambda: open_here(self.world.rank > 0))
        try:
            self.corpus.check_length()
            if checkpoint:
                resuming.check_same_data(checkpoint, cfg, self.corpus.tokenizer.fingerprint, self.corpus.fingerprint)
        except UserError:
            self.corpus.close()
            raise
        # A stream's length is an estimate until its end is met, and the schedule must not move when it is.
        self.epoch_rows = checkpoint.state["epoch_rows"] if checkpoint else self.world.on_main(self.corpus.epoch_rows)
        self.planned_steps = defaults.planned_steps(cfg, self.rows_per_step, self.block_size, self.epoch_rows)
        self.last_step = self.planned_steps
        if self.planned_steps != cfg.max_iters and (cfg.total_tokens or cfg.max_epochs):
            # A budget of tokens stays the same budget when the batch has changed on the way.
            self.last_step += progress.step - progress.tokens // self.tokens_per_step
        return self.corpus

    def earlier_result(self) -> dict[str, Any] | None:
        """The result of a run that has nothing left to do."""
        path, step = self.folder / "result.json", self.progress.step
        if self.checkpoint and not self.cfg.eval_only and step >= self.last_step and path.is_file():
            result = read_json(path)
            if result.get("steps") == step and (self.folder / "final").is_dir():
                limits = "--max_iters" + " and --max_epochs" * bool(self.cfg.max_epochs)
                note(f"{self.folder} has already finished, at step {step}.")
                note(f"To go on, raise {limits} and pass --out_dir={self.folder}. To start again, pass --overwrite.")
                return result
        return None

    def plan(self, model: Any) -> dict[str, Any]:
        """Say what the run will need, before any weight takes up room."""
        planner = Planner(model, self.world.device.type, self.dtype, self.block_size)
        needs = planner.plan(self.cfg, self.world.size, self.planned_steps, self.epoch_rows)
        planner.announce(needs, self.cfg, devices.memory_bytes(self.world.device), self.folder)
        return needs

    @contextmanager
    def training(self, model: Any, optimizer: Any) -> Iterator[None]:
        """Restore the optimizer, wrap the model, take over the folder, and save if the loop is stopped."""
        cfg, world, progress = self.cfg, self.world, self.progress
        self.model, self.optimizer = model, optimizer
        devices.configure(world.device, cfg.deterministic)
        if self.checkpoint:
            load_tensors(optimizer.tensors(), stored_tensors(self.checkpoint.folder, "optimizer"))
            if self.checkpoint.state["scaler"]:
                self.scaler.load_state_dict(self.checkpoint.state["scaler"])
            resuming.warn_of_changes(self.checkpoint, cfg)
        flops = model.flops_per_token(self.block_size)
        total = flops * self.tokens_per_step * self.planned_steps
        compiled = parallel.should_compile(cfg.compile, world.device, total, flops)
        parallel.speed_up(model, cfg.activation_checkpointing, compiled)
        self.replica = parallel.replicate(model) if world.size > 1 and not self.sharded else model
        if compiled or self.replica is not model:
            parallel.warm_up(self.replica, (self.batch_size, self.block_size), world.device, self.autocast())
        world.on_main(self.take_over_folder)
        peak = devices.peak_flops(world.device, self.dtype)
        chosen: Any = {
            "device": str(world.device),
            "dtype": str(self.dtype).removeprefix("torch."),
            "compile": compiled,
        }
        with self.stop, closing(self.report):
            facts = {"params": model.count_parameters(), "processes": world.size, "threads": torch.get_num_threads()}
            self.report.start(replace(cfg, **chosen), self.last_step, peak and peak * world.size / flops, **facts)
            if self.checkpoint:
                self.report.event("resume", position=progress.position)
                note(f"resuming from {self.checkpoint.folder}")
            if progress.step >= self.last_step:  # the end has moved to here, and the end is always evaluated
                progress.reviewed = progress.reviewed and progress.scored_step == progress.step
            try:
                yield
            except BaseException as error:
                # The weights are a whole step's after a stop, and in a review. Only a stop is sure to reach all ranks.
                in_review = world.size == 1 and not progress.reviewed and not isinstance(error, RunError)
                if progress.step and (self.stop.halted or in_review):
                    self.save()
                self.report.event("stop", reason="signal" if self.stop.signum else f"{type(error).__name__}: {error}")
                self.report.plot()
                raise
        note(f"finished; the model is in {self.folder / 'final'}")

    def take_over_folder(self) -> None:
        """The first change to a used folder, made only once everything has loaded."""
        if self.cfg.overwrite:
            runs.clear(self.folder)
        if self.checkpoint:
            resuming.set_aside_newer(self.checkpoint)
            (self.folder / "result.json").unlink(missing_ok=True)  # of an earlier end
        else:
            resuming.set_aside_best(self.folder)

    def due(self, interval: int) -> bool:
        """At the start, at the end, and every `interval` steps."""
        step = self.progress.step
        return step == 0 or step >= self.last_step or (interval > 0 and step % interval == 0)

    def checkpoint_due(self) -> bool:
        if self.cfg.save_interval is not None:
            return self.due(self.cfg.save_interval)
        return self.due(self.cfg.eval_interval) and (self.cfg.always_save_checkpoint or self.improved)

    def log_step(self, loss: float, grad_norm: float, share: float) -> None:
        progress = self.progress
        progress.step += 1
        progress.position += self.rows_per_step
        progress.tokens += self.tokens_per_step
        progress.skips, progress.reviewed = 0, False
        self.report.step(loss, share * (self.cfg.learning_rate or 0), grad_norm, log=self.due(self.cfg.log_interval))

    def skip_step(self, loss: float, grad_norm: float) -> None:
        progress, rows = self.progress, self.rows_per_step
        self.report.skip(rows, loss, grad_norm)
        progress.position += rows
        progress.skips += 1
        if progress.skips >= self.cfg.max_skips:
            raise self.diverged(f"{progress.skips} steps in a row were not finite (max_skips)")

    def diverged(self, sign: str) -> RunError:
        kept = f" To go on from its last checkpoint, add --out_dir={self.folder}." if self.saved else ""
        return RunError(f"at step {self.progress.step}, {sign}.\nLower --learning_rate, or look at the data.{kept}")

    def log_scores(self, scores: dict[str, float]) -> None:
        progress, loss = self.progress, scores["val_loss"]
        progress.scores, progress.scored_step = strict(scores), progress.step
        self.report.scores(**scores)
        best = math.inf if progress.best_val_loss is None else progress.best_val_loss
        self.improved = loss < best and self.save_model("best")
        if self.improved:
            progress.best_val_loss = loss

    def save_model(self, name: str, **resumable: Any) -> bool:
        """Write a model folder, unless a weight is not finite."""
        spoilt = any(not local_rows(weight)[0].isfinite().all() for weight in self.model.state_dict().values())
        if self.world.max(spoilt)[0]:
            warn(f"not saving {self.folder / name}: some weights are not finite")
            return False
        tokenizer, step = self.corpus.tokenizer, self.progress.step
        checkpoints.save_model(self.folder / name, self.world, self.model, tokenizer, step, **resumable)
        return True

    def save(self) -> None:
        """Write a checkpoint, unless this very one is on disk."""
        progress = self.progress
        if self.saved == (progress.step, progress.reviewed):
            return
        if progress.scored_step == progress.step and progress.scores["val_loss"] is None:
            warn(f"not saving step {progress.step}: its validation loss is not finite")
            return
        progress.elapsed_s, name = self.report.elapsed_s(), f"checkpoints/{runs.step_name(progress.step)}"
        state = {
            "progress": asdict(progress),
            "scaler": self.scaler.state_dict(),
            "settings": asdict(self.cfg),
            "given": asdict(self.given),
            "tokenizer": self.corpus.tokenizer.fingerprint,
            "corpus": self.corpus.fingerprint,
            "epoch_rows": self.epoch_rows,
            "bookmarks": self.corpus.bookmarks(progress.position) if self.world.rank == 0 else None,
        }
        if self.save_model(name, optimizer=self.optimizer.tensors(), state=state):
            self.saved = progress.step, progress.reviewed
            self.world.on_main(lambda: runs.rotate(self.folder, self.cfg.keep_last))
            self.report.event("save", path=name, seconds=self.report.elapsed_s() - progress.elapsed_s)
            note(f"saved {self.folder / name}")

    def export(self, model_folder: str, name: str) -> None:
        """From disk, so rank 0 can do it alone, a tensor at a time."""
        to = self.folder / "export" / name
        self.world.on_main(lambda: export_model(find_model(os.fspath(self.folder / model_folder)), to))
        note(f"exported {to}")

    def export_step(self) -> None:
        if self.save_model(runs.EXPORTING):
            self.export(runs.EXPORTING, runs.step_name(self.progress.step))
            self.world.on_main(lambda: remove(self.folder / runs.EXPORTING))

    def finish(self) -> dict[str, Any]:
        progress, loss = self.progress, self.progress.scores["val_loss"]
        if loss is None:
            raise self.diverged("the validation loss is not finite")
        self.save()
        if not self.save_model("final"):
            raise self.diverged("the weights are not finite")
        if self.cfg.export_interval:
            self.export("final", "final")
        self.report.plot()
        result = {
            "steps": progress.step,
            "tokens": progress.tokens,
            "params": self.model.count_parameters(),
            "val_loss": loss,
            "best_val_loss": progress.best_val_loss,
            "perplexity": perplexity(loss),
            "val_bpb": progress.scores["val_bpb"],
            "elapsed_s": self.report.elapsed_s(),
            "train_s": progress.train_s,
        }
        self.world.on_main(lambda: write_json(self.folder / "result.json", result))  # last: it marks the run finished
        self.report.event("stop", reason="finished")
        return result
