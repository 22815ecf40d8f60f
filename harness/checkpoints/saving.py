"""Saves a run as it trains: checkpoints, best/, exports, and at the end final/ and result.json."""

import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from harness.checkpoints.adapters import Lora, reference_to
from harness.checkpoints.folders import EXPORTING, checkpoint_at, checkpoints, step_name
from harness.checkpoints.migrate import FORMAT, read_model_config
from harness.checkpoints.models import read_model
from harness.checkpoints.probe import make_probe
from harness.checkpoints.tensors import local_part, model_tensors, optimizer_tensors
from harness.checkpoints.writing import FolderContents, write_folder
from harness.distributed import World
from harness.errors import RunError, is_out_of_memory, note, warn
from harness.files import Json, own_files, remove, remove_own, write_json
from harness.hardware import spare_host_bytes
from harness.hf.export import export_model
from harness.hf.exportable import model_obstacles
from harness.report.history import Point, Progress
from harness.report.logger import Report
from harness.runs.folder import set_aside
from harness.runs.record import Record, SavedState
from harness.runs.run import Run
from harness.settings import Config
from harness.tokenizer import Tokenizer
from model import Transformer

NOT_FINITE = "the weights or the validation loss are not finite"
ROOM_ON_CPU = 50_000_000  # bytes for a checkpoint's copy. On a CPU it takes from the memory that training needs


@dataclass
class CheckpointContents:
    """The live objects that each checkpoint is taken from. train.py says what each is for."""

    model: Transformer
    tokenizer: Tokenizer
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    state: Progress
    bookmarks: Callable[[int], list[Json | None]]  # for a position in the data
    record: Record


@dataclass
class CheckpointJob:
    """A checkpoint to write. It holds all that a thread needs to know of the run, which moves on meanwhile."""

    contents: FolderContents
    step: int
    spared_step: int | None  # the last good one of a run that has diverged
    began: float  # by time.monotonic
    stalled_s: float | None = None  # how long training waited; None if it waits for all of it


class Saver:
    """Every process has one, for a `with` block. If a stop ends the block early, it saves on the way out."""

    def __init__(self, run: Run, cfg: Config, contents: CheckpointContents, report: Report) -> None:
        self.cfg = cfg
        self.world = run.world
        self.contents = contents
        self.state = contents.state
        self.report = report
        self.lora = None
        if cfg.lora_rank and run.base and contents.record.base_fingerprint:
            base = reference_to(run.base, contents.record.base_fingerprint)
            self.lora = Lora(cfg.lora_rank, cfg.lora_alpha, cfg.quantize, base)
        self.probe = make_probe(contents.model, cfg.lora_rank, cfg.lora_alpha)
        self.last_saved = self.moment() if run.checkpoint else None
        self.last_saved_at = time.monotonic()
        self.writing: Future[None] | None = None  # a checkpoint, in the background
        self.updating_step: int | None = None  # the step that the latest update started from
        contents.optimizer.register_step_pre_hook(self.note_update)

    def note_update(self, *_: object) -> None:
        self.updating_step = self.state.step

    def moment(self) -> tuple[int, bool]:
        """Returns how far the run has come. Two checkpoints of the same moment would be the same."""
        return self.state.step, self.state.evaluated

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            return
        # It is safe to save unless the optimizer is half way through an update. But every process must take part.
        # A stop reaches them all, while an error may strike only one, so only a single process saves after an error.
        is_alone = self.world.size == 1
        is_updating = self.updating_step == self.state.step
        failed_in_evaluation = is_alone and not self.state.evaluated and not isinstance(error, RunError)
        ran_out_of_memory = is_alone and is_out_of_memory(error) and not is_updating
        if ran_out_of_memory:  # saving needs the memory that the failed pass still holds
            traceback.clear_frames(error.__traceback__)
            self.contents.optimizer.zero_grad()
        if self.state.step > 0 and (self.world.signals.halted or failed_in_evaluation or ran_out_of_memory):
            self.save_checkpoint()
        if self.writing:
            self.writing.result()  # waits for it, and raises its error if it has one

    # Model folders.

    def model_folder(self, name: str, blend: Point | None = None) -> FolderContents:
        """Returns what a model folder of this name is to hold."""
        folder = self.cfg.folder / name
        config = {
            "format": FORMAT,
            "step": self.state.step,
            "model": asdict(self.cfg.model),
            "lora": self.lora.to_json(folder) if self.lora else None,
            "probe": asdict(self.probe),
            "diverged": False,
            "worse_than_best": False,
            "blend": asdict(blend) if blend else None,
        }
        if name != "best":
            config["diverged"] = self.report.history.diverged
            config["worse_than_best"] = self.report.stands_for_best()
        tensors = model_tensors(self.contents.model, frozen=not self.lora)  # LoRA's frozen weights are its base's
        return FolderContents(folder, {"model": tensors}, {"config.json": config}, self.contents.tokenizer)

    def is_ruined(self, name: str) -> bool:
        """Returns whether the weights, or their validation loss, are not finite. Such a model is never saved."""
        trained = [p for p in self.contents.model.parameters() if p.requires_grad]
        is_finite = all(local_part(p).isfinite().all() for p in trained)
        history = self.report.history
        if history.scored_step == self.state.step and history.scores.get("val_loss", 0) is None:
            is_finite = False
        if self.world.any(not is_finite):
            warn(f"not saving {self.cfg.folder / name}: {NOT_FINITE}")
            return True
        return False

    def save_model(self, name: str, blend: Point | None = None) -> bool:
        """Writes the model to this folder of the run, and returns whether it did. It may hold a blend's weights."""
        contents = self.model_folder(name, blend)
        if self.is_ruined(name):
            return False
        write_folder(contents, self.world)
        return True

    def export(self) -> None:
        """Writes the model as it is now to export/, for Hugging Face."""
        if self.save_model(EXPORTING):
            self.export_folder(EXPORTING, step_name(self.state.step))
            self.world.on_main(lambda: remove(self.cfg.folder / EXPORTING))

    def export_folder(self, model_folder: str, name: str) -> None:
        """Exports a saved model to export/NAME. It is read from the disk, so that rank 0 can do this alone."""
        target = self.cfg.folder / "export" / name
        self.world.on_main(lambda: export_model(read_model(self.cfg.folder / model_folder), target))
        note(f"exported {target}")

    # Checkpoints.

    def save_minutes_have_passed(self) -> bool:
        if not self.cfg.save_minutes:
            return False
        return self.world.any(time.monotonic() > self.last_saved_at + 60 * self.cfg.save_minutes)

    def checkpoint_folder(self, name: str) -> FolderContents:
        live = self.contents
        state = SavedState(
            record=live.record,
            progress=asdict(live.state),  # type: ignore[call-overload]
            history=asdict(replace(self.report.history, elapsed_s=self.report.elapsed_s())),
            scaler=live.scaler.state_dict(),
            bookmarks=live.bookmarks(live.state.position) if self.world.rank == 0 else [],
        )
        contents = self.model_folder(name)
        contents.tensors["optimizer"] = optimizer_tensors(live.model, live.optimizer)
        contents.documents["state.json"] = {"format": FORMAT} | asdict(state)
        return contents

    def save_checkpoint(self) -> None:
        """Writes a checkpoint, unless this very state is on disk already.

        If training goes on and the hosts have room for a copy of the tensors, a thread writes that copy meanwhile.
        """
        if self.last_saved == self.moment():
            return
        self.wait()
        began = time.monotonic()
        self.last_saved_at = began
        step = self.state.step
        name = f"checkpoints/{step_name(step)}"
        contents = self.checkpoint_folder(name)
        if self.is_ruined(name):
            return

        training_goes_on = step < self.cfg.max_iters and not self.world.signals.halted
        has_room = self.has_room_to_copy(contents)
        history = self.report.history
        spared_step = history.good_step if history.diverged else None
        if training_goes_on and has_room:
            copy = contents.copied_to_host(self.world.rank)
            savers = replace(self.world, hosts=self.world.savers)
            job = CheckpointJob(copy, step, spared_step, began, stalled_s=time.monotonic() - began)
            self.writing = ThreadPoolExecutor(1).submit(self.write_checkpoint, job, savers)
        else:
            self.write_checkpoint(CheckpointJob(contents, step, spared_step, began), self.world)
        self.last_saved = self.moment()

    def has_room_to_copy(self, contents: FolderContents) -> bool:
        """Returns whether every process has host memory for a copy of its tensors, and half as much again."""
        room = spare_host_bytes()
        if self.world.device.type != "cuda":
            room = min(room, ROOM_ON_CPU)
        return not self.world.any(1.5 * contents.own_bytes(self.world.rank) > room)

    def write_checkpoint(self, job: CheckpointJob, world: World) -> None:
        write_folder(job.contents, world)
        world.on_main(lambda: rotate(self.cfg.folder, self.cfg.keep_last, job.spared_step))
        seconds = time.monotonic() - job.began
        stalled_s = seconds if job.stalled_s is None else job.stalled_s
        path = f"checkpoints/{step_name(job.step)}"
        self.report.event("save", step=job.step, path=path, seconds=seconds, stalled_s=stalled_s)
        note(f"saved {job.contents.folder}")

    def wait(self) -> None:
        """Waits for the checkpoint that is being written. If that failed, the error is raised on every process."""
        if self.writing:
            writing = self.writing
            self.writing = None
            self.world.on_all(writing.result)

    def check_background(self) -> None:
        """Raises the error of a background write that has failed, without waiting for one that is still going."""
        if self.writing and not self.world.any(not self.writing.done()):
            self.wait()

    # The end.

    def save_last_checkpoint(self) -> Path:
        """Returns the last step's checkpoint once it is safely on disk. Nothing writes a checkpoint after this."""
        self.save_checkpoint()
        self.wait()
        if self.last_saved != self.moment():
            raise self.failure(NOT_FINITE)
        return self.cfg.folder / "checkpoints" / step_name(self.state.step)

    def finish(self) -> Json:
        """Writes final/ and the exports, and then result.json, which marks the run finished."""
        run = self.cfg.folder
        if not self.save_model("final"):
            raise self.failure(NOT_FINITE)
        weight = self.world.on_main(lambda: blend_weight(run / "best", self.state.step))
        exports = self.cfg.export_interval > 0
        best_matters = weight is not None or self.report.stands_for_best()  # it is a blend, or the better model
        self.export_at_end("final", is_wanted=exports)
        self.export_at_end("best", is_wanted=exports and best_matters)
        result = self.report.conclude(best_blend_weight=weight)
        self.world.on_main(lambda: write_json(run / "result.json", result))
        note(f"finished; the model is in {run / result['model']}")
        return result

    def export_at_end(self, name: str, is_wanted: bool) -> None:
        """Exports final/ or best/. An export from before the run was made longer is renewed, wanted or not."""
        run = self.cfg.folder
        if not self.world.any(bool(own_files(run / name))):
            return
        has_old_export = self.world.any(bool(own_files(run / "export" / name)))
        if has_old_export and model_obstacles(self.cfg.model):  # the model has been edited since
            kept = self.world.on_main(lambda: set_aside(run / "export" / name, "before_the_edit"))
            note(f"this model cannot be exported; the run's earlier export is now {kept}")
        elif is_wanted or has_old_export:
            self.export_folder(name, name)

    def failure(self, sign: str) -> RunError:
        """Returns the error for a run that has blown up."""
        cure = "Lower --learning_rate, or look at the data."
        if checkpoints(self.cfg.folder):
            cure += f" To go on from its last checkpoint, add --out_dir={self.cfg.folder}."
        return RunError(f"at step {self.state.step}, {sign}.\n{cure}")


def blend_weight(folder: Path, step: int) -> float | None:
    """Returns the trained model's share in a model folder, if that holds a blend with the model of this step."""
    if not own_files(folder):
        return None
    config = read_model_config(folder)
    return config["blend"]["weight"] if config["blend"] and config["step"] == step else None


def rotate(run: Path, keep_last: int, spared_step: int | None) -> None:
    """Removes all but the newest `keep_last` checkpoints. A run that has diverged also keeps its last good one."""
    if not keep_last:
        return
    spared = None if spared_step is None else checkpoint_at(run, spared_step)
    for old in checkpoints(run)[:-keep_last]:
        if old != spared:
            with suppress(OSError):  # say, a reader holds it open on Windows: the next save tries again
                remove_own(old)
