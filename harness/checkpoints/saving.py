"""Writing model folders, checkpoints and exports, from one process or many."""

import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from harness.checkpoints.folders import EXPORTING, FORMAT, Tokens, checkpoints, step_name, step_of
from harness.checkpoints.models import read_model
from harness.checkpoints.tensors import local_rows, model_tensors, optimizer_tensors, own_share, save_tensors
from harness.devices import spare_host_bytes
from harness.distributed import World
from harness.errors import RunError, note, warn
from harness.files import draft_of, remove, remove_own, seal, sha256, write_json
from harness.hf.export import export_model
from harness.report.logger import Report
from harness.scoring import perplexity
from harness.settings import Config
from harness.tokenizer import Tokenizer


def save_model(
    folder: Path,
    world: World,
    model: nn.Module,
    tokenizer: Tokenizer,
    step: int,
    optimizer: Mapping[str, Tensor] | None = None,
    state: dict[str, Any] | None = None,
    defer: Callable[[Callable[[], None]], None] | None = None,
) -> bool:
    """Write a model folder or, given the optimizer's tensors and the run's state, a checkpoint. False if it is ruined.

    Every process writes its tensors into one draft, rank 0 adds the rest, and the draft takes the name. If the hosts
    have room for a copy of the tensors, `defer` is handed that work, to do later.
    """
    base, draft = getattr(model, "base", None), draft_of(folder)  # an adapter's folder only names its frozen weights
    stems = {"model": model_tensors(model, frozen=not base), "optimizer": optimizer or {}}
    tensors = {stem: own_share(named, world.rank) for stem, named in stems.items()}
    ruined = any(not local_rows(p)[0].isfinite().all() for p in model.parameters() if p.requires_grad)
    if state and state["progress"]["scored_step"] == step:
        ruined |= state["progress"]["scores"].get("val_loss", 0) is None
    size = sum(local_rows(tensor)[0].nbytes for named in tensors.values() for tensor in named.values())
    anywhere, cramped = world.max(ruined, 1.5 * size > spare_host_bytes())
    if anywhere:
        warn(f"not saving {folder}: the weights or the validation loss are not finite")
        return False

    def write_tensors() -> dict[str, str]:
        draft.mkdir(parents=True, exist_ok=True)  # on every process: NFS may not yet show what another has made
        paths = [path for stem, named in tensors.items() for path in save_tensors(named, draft, stem, world.rank)]
        return {path.name: sha256(path) for path in paths}

    def finish(hashes: dict[str, str]) -> None:
        tokenizer.save(draft)
        config = {"format": FORMAT, "step": step, "model": vars(model.config)}
        write_json(draft / "config.json", config | ({"base": base} if base else {}))
        if state:
            write_json(draft / "state.json", {"format": FORMAT, **state})
        seal(folder, hashes)

    def write() -> None:
        try:
            shares = world.on_all(write_tensors)
            world.on_main(lambda: finish({name: digest for share in shares for name, digest in share.items()}))
        finally:
            if world.rank == 0:  # on a full disk, half a checkpoint must not hold on to the space
                shutil.rmtree(draft, ignore_errors=True)

    if defer and not cramped:
        tensors = {stem: {name: t.to("cpu", copy=True) for name, t in named.items()} for stem, named in tensors.items()}
        world = replace(world, hosts=world.savers)
        defer(write)
    else:
        write()
    return True


def save_checkpoint(
    cfg: Config, corpus: Tokens, model: nn.Module, optimizer: Optimizer, fields: dict[str, Any], report: Report
) -> bool:
    """Write one, in the background if there is room. `fields` are a TrainState's. Returns whether it was begun."""
    world, step, health = report.world, fields["step"], fields["health"]
    progress = {"reviewed" if key == "evaluated" else key: value for key, value in fields.items()}
    if progress.pop("saved"):
        return True
    collect(report)
    state = progress.pop("origin") | {key: progress.pop(key) for key in ("scaler", "epoch_rows")}
    state["progress"] = progress | {"elapsed_s": (began := report.elapsed_s())}
    state["bookmarks"] = corpus.bookmarks(fields["position"]) if world.rank == 0 else None  # where each stream stands
    name, tensors = f"checkpoints/{step_name(step)}", optimizer_tensors(model, optimizer)
    report.saved_at, later = time.monotonic(), list[Callable[[], None]]()
    defer = later.append if step < fields["max_steps"] and not world.stop.halted else None  # only if training goes on
    if not save_model(cfg.folder / name, world, model, corpus.tokenizer, step, tensors, state, defer):
        return False
    stalled = report.elapsed_s() - began

    def complete() -> None:
        for write in later:
            write()
        if world.rank == 0:
            rotate(cfg.folder, cfg.keep_last, health["good"] if health.get("diverged") else None)
        report.event("save", step=step, path=name, seconds=report.elapsed_s() - began, stalled_s=stalled)
        note(f"saved {cfg.folder / name}")

    report.writing = ThreadPoolExecutor(1).submit(complete)
    return True


def collect(report: Report, wait: bool = True) -> None:
    """Wait for the checkpoint that is being written, or only look. If it failed, that is raised on every process."""
    if report.writing and (wait or not report.world.max(not report.writing.done())[0]):
        writing, report.writing = report.writing, None
        report.world.on_all(writing.result)


def time_to_save(cfg: Config, report: Report) -> bool:
    return bool(cfg.save_minutes and report.world.max(time.monotonic() > report.saved_at + 60 * cfg.save_minutes)[0])


@contextmanager
def on_stop(report: Report, save: Callable[[], object]) -> Iterator[None]:
    """Save if the block ends early while the weights are a whole step's: after a stop, or in an evaluation."""
    try:
        yield
    except BaseException as error:
        world, progress = report.world, report.progress
        evaluating = not progress.evaluated and not isinstance(error, RunError)
        if progress.step and (world.stop.halted or (evaluating and world.size == 1)):  # only a stop reaches all ranks
            save()
        if report.writing and (failure := report.writing.exception()):  # this waits for it
            report.end(failure)
            raise failure from None
        report.end(error)
        raise


def checkpoint_at(run: Path, step: int) -> Path | None:
    """The newest one up to this step."""
    return max((folder for folder in checkpoints(run) if step_of(folder) <= step), key=step_of, default=None)


def rotate(folder: Path, keep_last: int, good_step: int | None = None) -> None:
    spared = None if good_step is None else checkpoint_at(folder, good_step)
    for old in checkpoints(folder)[:-keep_last] if keep_last else []:
        if old != spared:
            with suppress(OSError):  # say, a reader holds it open on Windows: the next save tries again
                remove_own(old)


def watch_loss(health: dict[str, Any], run: Path, step: int, loss: float) -> None:
    """Note in `health` whether the loss has blown up, and the last step whose weights gave a good one."""
    health["mean"] = 0.9 * health.get("mean", loss) + 0.1 * loss
    health["lowest"] = min(health.get("lowest", loss), health["mean"])
    limit, was_diverged = 1.5 * health["lowest"] + 1, health.get("diverged")
    health["diverged"] = health["mean"] > limit
    if max(loss, health["mean"]) <= limit:
        health["good"] = step
    if health["diverged"] and not was_diverged:
        warn_of_divergence(health, run)


def warn_of_divergence(health: dict[str, Any], run: Path) -> None:
    kept = " and ".join(str(folder) for folder in (checkpoint_at(run, health["good"]), run / "best") if folder)
    rise = f"after step {health['good']} its mean loss rose from {health['lowest']:.3g} to {health['mean']:.3g}"
    cure = "To go on from there, give that to --init_from, with a lower --learning_rate and a new --out_dir."
    warn(f"the run has diverged: {rise}. Kept from before: {kept}.\n{cure}")


def failure(run: Path, step: int, sign: str) -> RunError:
    kept = f" To go on from its last checkpoint, add --out_dir={run}." if checkpoints(run) else ""
    return RunError(f"at step {step}, {sign}.\nLower --learning_rate, or look at the data.{kept}")


def export(run: Path, world: World, model_folder: str, name: str) -> None:
    """From disk, so rank 0 can do it alone, a tensor at a time."""
    world.on_main(lambda: export_model(read_model(run / model_folder), run / "export" / name))
    note(f"exported {run / 'export' / name}")


def export_step(run: Path, world: World, model: nn.Module, tokenizer: Tokenizer, step: int) -> None:
    if save_model(run / EXPORTING, world, model, tokenizer, step):
        export(run, world, EXPORTING, step_name(step))
        world.on_main(lambda: remove(run / EXPORTING))


def finish_run(
    cfg: Config, tokenizer: Tokenizer, model: nn.Module, fields: dict[str, Any], report: Report
) -> dict[str, Any]:
    """Write final/, its export, and last of all result.json, which marks the run finished."""
    world, loss = report.world, fields["scores"].get("val_loss")
    collect(report)
    if not fields["saved"] or not save_model(cfg.folder / "final", world, model, tokenizer, fields["step"]):
        raise failure(cfg.folder, fields["step"], "the weights or the validation loss are not finite")
    if cfg.export_interval:
        export(cfg.folder, world, "final", "final")
    report.plot()
    result = {
        "steps": fields["step"],
        "tokens": fields["tokens"],
        "params": report.params,
        "val_loss": loss,
        "best_val_loss": fields["best_val_loss"],
        "perplexity": None if loss is None else perplexity(loss),
        "val_bpb": fields["scores"].get("val_bpb"),
        "diverged": fields["health"].get("diverged", False),
        "elapsed_s": report.elapsed_s(),
        "train_s": fields["train_s"],
        "texts": report.text_changes(),
        "out_dir": str(cfg.folder),
    }
    world.on_main(lambda: write_json(cfg.folder / "result.json", result))
    report.event("stop", reason="finished")
    note(f"finished; the model is in {cfg.folder / 'final'}")
    if result["diverged"]:
        warn_of_divergence(fields["health"], cfg.folder)
    return result
