"""The released `Run`, on which copies of the released train.py stand, and the functions that took one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from harness import devices, distributed, memory
from harness.checkpoints import resume, runs, saving
from harness.checkpoints.folders import Checkpoint, saved_state
from harness.checkpoints.models import find_model
from harness.compat import PREFIX
from harness.compat.model import speed_up
from harness.errors import RunError
from harness.files import lock_folder
from harness.report.logger import Report
from harness.report.metrics import strict
from harness.report.plan import plan_run
from harness.settings import Config, defaults
from harness.settings.cli import checked_flags


@dataclass
class Progress:
    step: int = 0
    position: int = 0
    tokens: int = 0
    skips: int = 0
    reviewed: bool = False
    scores: dict[str, float | None] = field(default_factory=dict)
    scored_step: int | None = None
    best_val_loss: float | None = None
    first_perplexities: dict[str, float | None] = field(default_factory=dict)
    train_s: float = 0.0
    elapsed_s: float = 0.0
    wandb_id: str | None = None
    health: dict[str, Any] = field(default_factory=dict)
    text_scores: dict[str, Any] = field(default_factory=dict)
    max_steps: int = 0
    evaluated = property(lambda self: self.reviewed)


def saved_settings(run: Path) -> dict[str, Any]:
    return saved_state(run).get("given", {})


def check_same_model(checkpoint: Checkpoint, cfg: Config, model: dict[str, Any]) -> None:
    resume.check_model(checkpoint, cfg, model)


def check_config(cfg: Config) -> Config:
    return Config(**checked_flags(vars(cfg)))


def join_world(device: Any, backend: str | None) -> Any:
    return distributed.start_processes(Config(device=str(device), backend=backend))


@contextmanager
def lock_run(folder: Path, world: distributed.World) -> Iterator[None]:
    with ExitStack() as stack:
        world.on_main(lambda: stack.enter_context(lock_folder(folder)))
        world.on_main(lambda: resume.tidy(folder))
        yield


@contextmanager
def open_run(cfg: Config) -> Iterator["Run"]:
    cfg = runs.run_config(cfg)
    with distributed.start_processes(cfg) as world, resume.hold_run(cfg, world) as checkpoint:
        yield Run(cfg, cfg.folder, world, checkpoint)


class Run:
    def __init__(self, cfg: Config, folder: Path, world: distributed.World, checkpoint: Checkpoint | None) -> None:
        self.given, self.folder, self.world, self.checkpoint = cfg, folder, world, checkpoint
        self.base = (checkpoint or find_model(cfg.init_from)) if cfg.pretrained else None
        self.cfg = cfg = replace(cfg, out_dir=str(folder), block_size=defaults.context_length(cfg, self.base))
        self.block_size, self.rows_per_step, self.tokens_per_step = cfg.context, cfg.rows_per_step, cfg.tokens_per_step
        self.batch_size, self.sharded = defaults.micro_batches(cfg, world.size)[0], cfg.fsdp and world.size > 1
        self.stored = stored = checkpoint.state if checkpoint else {}
        self.progress, self.epoch_rows = Progress(**stored.get("progress", {})), stored.get("epoch_rows")
        self.dtype, self.scaler = world.dtype, devices.loss_scaler(world.device, world.dtype, stored.get("scaler", {}))
        self.report, self.stop, self.improved = Report(folder, world, self.progress), world.stop, False
        self.saved = (self.progress.step, self.progress.reviewed) if checkpoint else None

    def autocast(self) -> Any:
        return self.world.autocast()

    def settle(self, model: dict[str, Any]) -> Config:
        self.cfg = defaults.with_defaults(self.cfg, model)
        resume.check_model(self.checkpoint, self.cfg, model)
        return self.cfg

    def load_corpus(self, open_corpus: Callable[..., Any]) -> Any:
        cfg, progress, given = self.cfg, self.progress, self.base.tokenizer() if self.base else None
        self.corpus = resume.open_run_corpus(open_corpus, cfg, self.world, self.checkpoint, given)
        self.epoch_rows = self.epoch_rows or self.world.on_main(self.corpus.epoch_rows)
        self.planned_steps = defaults.planned_steps(cfg, cfg.rows_per_step, cfg.context, self.epoch_rows)
        self.last_step = progress.max_steps = defaults.last_step(cfg, self.epoch_rows, progress.step, progress.tokens)
        return self.corpus

    def earlier_result(self) -> dict[str, Any] | None:
        return resume.earlier_result(self.cfg, self.progress.step, self.last_step)

    def _fitted(self, model: Any) -> Config:
        """The released loop can only recompute."""
        fixed: Any = {"micro_batch_size": self.batch_size, "offload_optimizer": False, "keep_gathered": False}
        return memory.fit(replace(self.cfg, **fixed), self.world, model, {})

    def plan(self, model: Any) -> dict[str, Any]:
        return plan_run(
            self._fitted(model), self.world, model, model.flops_per_token(self.block_size), self.epoch_rows or 0
        )

    @contextmanager
    def training(self, model: Any, optimizer: Any) -> Iterator[None]:
        cfg, world, progress, flops = self.cfg, self.world, self.progress, model.flops_per_token(self.block_size)
        self.model, self.optimizer = model, optimizer
        if self.checkpoint:
            resume.restore_optimizer(self.checkpoint, model, optimizer)
            resume.warn_of_changes(self.checkpoint, cfg)
        compiled = devices.should_compile(
            cfg.compile, world.device, flops * cfg.tokens_per_step * self.last_step, flops
        )
        speed_up(model, bool(self._fitted(model).recomputed_blocks), compiled)
        self.replica = distributed.replicate(model) if world.size > 1 and not self.sharded else model
        if compiled or self.replica is not model:
            distributed.warm_up(self.replica, (self.batch_size, self.block_size), world.device, self.autocast())
        world.on_main(self.take_over_folder)
        progress.reviewed &= progress.step < self.last_step or progress.scored_step == progress.step
        with self.stop, closing(self.report), saving.on_stop(self.report, self.save):
            self.report.begin(replace(cfg, compile=compiled), flops, model.count_parameters(), self.checkpoint)
            yield

    def take_over_folder(self) -> None:
        resume.take_over_folder(self.cfg, self.checkpoint)

    def due(self, interval: int) -> bool:
        step = self.progress.step
        return step == 0 or step >= self.last_step or (interval > 0 and step % interval == 0)

    def checkpoint_due(self) -> bool:
        if saving.time_to_save(self.cfg, self.report):
            return True
        if self.cfg.save_interval is not None:
            return self.due(self.cfg.save_interval)
        return self.due(self.cfg.eval_interval) and (self.cfg.always_save_checkpoint or self.improved)

    def log_step(self, loss: float, grad_norm: float, share: float) -> None:
        progress = self.progress
        saving.watch_loss(progress.health, self.folder, progress.step, loss)
        progress.step, progress.skips, progress.reviewed = progress.step + 1, 0, False
        progress.position += self.rows_per_step
        progress.tokens += self.tokens_per_step
        self.report.step(loss, share * (self.cfg.learning_rate or 0), grad_norm, log=self.due(self.cfg.log_interval))

    def skip_step(self, loss: float, grad_norm: float) -> None:
        self.report.skip(self.rows_per_step, loss, grad_norm)
        self.progress.position += self.rows_per_step
        self.progress.skips += 1
        if self.progress.skips >= self.cfg.max_skips:
            raise self.diverged(f"{self.progress.skips} steps in a row were not finite (max_skips)")

    def diverged(self, sign: str) -> RunError:
        return saving.failure(self.folder, self.progress.step, sign)

    def log_scores(self, scores: dict[str, float]) -> None:
        progress, loss, best = self.progress, scores["val_loss"], self.progress.best_val_loss
        progress.scores, progress.scored_step = strict(scores), progress.step
        self.report.scores(**scores)
        self.improved = loss < (float("inf") if best is None else best) and self.save_model("best")
        progress.best_val_loss = loss if self.improved else best

    def save_model(self, name: str, **resumable: Any) -> bool:
        step = self.progress.step
        return saving.save_model(self.folder / name, self.world, self.model, self.corpus.tokenizer, step, **resumable)

    def _fields(self) -> dict[str, Any]:
        self.progress.elapsed_s, corpus = self.report.elapsed_s(), self.corpus
        origin = runs.origin(self.given, self.cfg, corpus.tokenizer.fingerprint, corpus.fingerprint)
        saved = self.saved == (self.progress.step, self.progress.reviewed)
        others = {"origin": origin, "scaler": self.scaler.state_dict(), "epoch_rows": self.epoch_rows, "saved": saved}
        return asdict(self.progress) | others

    def save(self) -> None:
        if saving.save_checkpoint(self.cfg, self.corpus, self.model, self.optimizer, self._fields(), self.report):
            self.saved = self.progress.step, self.progress.reviewed
        saving.collect(self.report)

    def export(self, model_folder: str, name: str) -> None:
        saving.export(self.folder, self.world, model_folder, name)

    def export_step(self) -> None:
        saving.export_step(self.folder, self.world, self.model, self.corpus.tokenizer, self.progress.step)

    def finish(self) -> dict[str, Any]:
        self.save()
        return saving.finish_run(self.cfg, self.corpus.tokenizer, self.model, self._fields(), self.report)


def today() -> Any:
    """train.py. Not imported at the top, where it may be a released copy that is importing this."""
    return import_module(f"{PREFIX}train")


@contextmanager
def as_state(run: Run) -> Iterator[Any]:
    """The run's progress as a TrainState, for as long as today's functions work on it."""
    fields = {"evaluated" if key == "reviewed" else key: value for key, value in run._fields().items()}
    run.report.progress = state = today().TrainState(**fields)
    try:
        yield state
    finally:
        vars(run.progress).update({key: getattr(state, key) for key in vars(run.progress).keys() - {"reviewed"}})
        run.progress.reviewed, run.report.progress = state.evaluated, run.progress
        run.saved = (state.step, state.evaluated) if state.saved else None
        run.scaler = devices.loss_scaler(run.world.device, run.dtype, state.scaler)


def fill_model(run: Run, model: Any) -> None:
    model.__init__(model.config, init=False)  # it came without storage
    today().shard_and_fill(model, run.cfg, run.world, run.checkpoint or run.base)


def loop(run: Run, model: Any, optimizer: Any, corpus: Any, texts: dict[str, str]) -> None:
    with as_state(run) as state:
        today().run_steps(run.cfg, run.world, corpus, model, run.replica, optimizer, state, run.report, texts)


def review(run: Run, model: Any, corpus: Any, texts: dict[str, str]) -> None:
    with as_state(run) as state:
        run.improved = today().evaluate_and_sample(run.cfg, run.world, corpus, model, state, run.report, texts)


def evaluate(run: Run, model: Any, corpus: Any) -> dict[str, float]:
    return today().estimate_loss(run.cfg, run.world, corpus, model)


def perplexities(run: Run, model: Any, corpus: Any, text: str) -> dict[str, float]:
    return today().text_perplexities(run.cfg, run.world, corpus, model, text)


def sample_text(run: Run, model: Any, corpus: Any, prompt: str) -> str:
    return today().continue_prompt(run.cfg, run.world, corpus, model, prompt)
