"""Taking up a run's folder: its lock, its newest whole checkpoint, and what may have changed on the way."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from harness.checkpoints import folders
from harness.checkpoints.folders import EXPORTING, FORMAT, Checkpoint, Tokens, checkpoints, step_of
from harness.checkpoints.models import read_model
from harness.checkpoints.runs import MAY_CHANGE, NAMING, START_AGAIN, changes, edited_code
from harness.checkpoints.tensors import load_tensors, optimizer_tensors, stored_tensors
from harness.distributed import World
from harness.errors import RunError, UserError, note, warn
from harness.files import is_whole, lock_folder, own_files, read_json, recover, remove_own
from harness.hf.export import obstacles
from harness.report.metrics import is_our_log
from harness.settings import Config
from harness.tokenizer import Tokenizer

T = TypeVar("T", bound=Tokens)
FOLDERS = ("best", "final", "export/final", "export/step_*", EXPORTING, "checkpoints/step_*")  # that a run writes


@contextmanager
def hold_run(cfg: Config, world: World) -> Iterator[Checkpoint | None]:
    """Lock the run's folder, and yield the checkpoint to go on from."""

    def take() -> Checkpoint | None:
        stack.enter_context(lock_folder(cfg.folder))
        tidy(cfg.folder)
        return find_checkpoint(cfg.folder, cfg)

    with ExitStack() as stack:
        yield None if cfg.dry_run else world.on_main(take)


def tidy(run: Path) -> None:
    """Finish or undo what a kill cut short."""
    for pattern in FOLDERS:
        recover((run / pattern).parent, Path(pattern).name)


def check_ownership(run: Path) -> None:
    """Refuse a folder in which the run would have to replace somebody else's files."""
    ours = {"metrics.jsonl": is_our_log(run / "metrics.jsonl"), "result.json": bool(folders.saved_result(run))}
    ours["loss.png"] = (ours["metrics.jsonl"] and (run / "metrics.jsonl").exists()) or bool(checkpoints(run))
    others = [run / name for name in ours if (run / name).is_file() and not ours[name]]
    for folder in [path for pattern in FOLDERS for path in run.glob(pattern) if not own_files(path)]:
        if folder.name in ("best", "final") and folder.parent == run and not ours["loss.png"]:
            others.append(folder)
        others += folder.glob("config.json")
    if others:
        raise UserError(f"nanomill did not write {others[0]}.\nMove it, or choose another --out_dir.")


def find_checkpoint(folder: Path, cfg: Config) -> Checkpoint | None:
    """The newest whole checkpoint, or None for a run that may start from the beginning."""
    check_ownership(folder)
    start = Path(cfg.init_from).expanduser().resolve()
    if cfg.overwrite and cfg.pretrained and start.exists() and start.is_relative_to(folder.resolve()):
        raise UserError(f"--overwrite would delete {cfg.init_from}, its own start.\nChoose another --out_dir.")
    saved = [] if cfg.overwrite else checkpoints(folder)
    if path := folders.newest_checkpoint(saved):
        state = read_json(path / "state.json", FORMAT)
        if state["progress"]["best_val_loss"] is not None and not is_whole(folder / "best"):
            note("the next evaluation will write best/ anew")
            state["progress"]["best_val_loss"] = None
        return Checkpoint(**vars(read_model(path)), state=state)
    if saved:
        raise RunError(f"every checkpoint in {folder} is damaged.\nRestore one from a backup. {START_AGAIN}")
    if cfg.init_from == "resume" or (cfg.eval_only and not cfg.pretrained):
        cure = "Drop --overwrite." if cfg.overwrite else "Check --out_dir and --init_from."
        raise UserError(f"there is no checkpoint to {'evaluate' if cfg.eval_only else 'resume'} in {folder}.\n{cure}")
    if not cfg.overwrite and (own_files(folder / "final") or (folder / "config.json").exists()):
        raise UserError(f"{folder} holds a finished model but no checkpoint to go on from.\n{START_AGAIN}")
    return None


def earlier_result(cfg: Config, step: int, max_steps: int) -> dict[str, Any] | None:
    """The result of a run that has nothing left to do. If its final/ is damaged, it has: writing that again."""
    result, folder = folders.saved_result(cfg.folder), cfg.folder
    ended = step >= max_steps and result.get("steps") == step
    if not ended or cfg.eval_only or cfg.overwrite or not is_whole(folder / "final"):
        return None
    limits = "--max_iters" + " and --max_epochs" * bool(cfg.max_epochs)
    note(f"{folder} has already finished, at step {step}.")
    note(f"To go on, raise {limits} and pass --out_dir={folder}. To start again, pass --overwrite.")
    return result | {"out_dir": str(folder)}


def refusal(checkpoint: Checkpoint, what: str) -> UserError:
    return UserError(f"cannot resume {checkpoint.folder} with {what}.\nRestore the setting. {START_AGAIN}")


def check_model(checkpoint: Checkpoint | None, cfg: Config, model: dict[str, Any]) -> None:
    """Refuse a model that cannot be exported as asked, or that the saved tensors and data position cannot serve."""
    if checkpoint:
        stored = {"lora_rank": 0, "extend_vocab": 0} | checkpoint.state["settings"]
        differences = changes(stored | checkpoint.settings, asdict(cfg) | model)
        differences |= changes(stored, {"block_size": cfg.block_size})
        fixed = ["optimizer", "extend_vocab", *(["arch"] if not cfg.pretrained else []), *model]
        if named := [differences[key] for key in fixed if key in differences.keys() - MAY_CHANGE - {"vocab_size"}]:
            raise refusal(checkpoint, ", ".join(named))
    if cfg.export_interval and (reasons := obstacles(model)):
        raise UserError(f"this model cannot be exported: {'; '.join(reasons)}.\nPass --export_interval=0.")


def open_run_corpus(
    open_corpus: Callable[..., T], cfg: Config, world: World, checkpoint: Checkpoint | None, given: Tokenizer | None
) -> T:
    """Rank 0 prepares the bins if need be, then the others open them. A resumed run must get the tokens that it had."""
    state = checkpoint.state if checkpoint else {}
    # Training a tokenizer again need not give the same one, so a run keeps its own.
    tokenizer = checkpoint.tokenizer() if checkpoint and state["settings"]["tokenizer"] == cfg.tokenizer else given
    bookmarks = state.get("bookmarks")
    own = state["corpus"] if state and not changes(state["settings"], asdict(cfg), "Data").keys() & NAMING else None
    corpus = world.main_first(lambda: open_corpus(cfg, tokenizer, bookmarks, world.rank == 0, own))
    corpus.check_length()
    if checkpoint:
        check_same_data(checkpoint, cfg, corpus.tokenizer.fingerprint, corpus.fingerprint)
    return corpus


def check_same_data(checkpoint: Checkpoint, cfg: Config, tokenizer: str, corpus: str) -> None:
    """Tokens are recognised by their fingerprints, wherever they are kept."""
    if (tokenizer, corpus) != (checkpoint.state["tokenizer"], checkpoint.state["corpus"]):
        named = ", ".join(changes(checkpoint.state["settings"], asdict(cfg), "Data").values())
        why = "the text of its source has changed" + ", or is read otherwise than by release 0.1.0" * cfg.as_released
        raise refusal(checkpoint, f"another corpus or tokenizer ({named or why})")


def warn_of_changes(checkpoint: Checkpoint, cfg: Config) -> None:
    changed = changes(checkpoint.state["settings"], asdict(cfg)) | edited_code(checkpoint.state)
    if named := [text for key, text in changed.items() if key in MAY_CHANGE]:
        warn(f"resuming after changes: {', '.join(named)}")


def restore_optimizer(checkpoint: Checkpoint, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Load any optimizer's state in place. Most make theirs in their first step, so take one that moves nothing."""
    stored, groups = dict(stored_tensors(checkpoint.folder, "optimizer")), optimizer.param_groups
    if not optimizer.state:
        known = {name.rpartition(".")[0] for name in stored}
        for name, p in model.named_parameters():
            p.grad = torch.zeros_like(p) if name in known and p.requires_grad else None
        optimizer.param_groups = [group | {"lr": 0.0} for group in groups]
        optimizer.step()
        optimizer.param_groups = groups
        model.zero_grad()
    tensors = optimizer_tensors(model, optimizer)
    if unused := [name for name in stored if name not in tensors]:
        warn(f"the optimizer has changed: it has no use for {len(unused)} saved tensors, such as {unused[0]}")
    load_tensors(tensors, (item for item in stored.items() if item[0] in tensors), partial=True)
    for name, p in model.named_parameters():
        for key, value in optimizer.state.get(p, {}).items():
            if value is not None and not isinstance(value, Tensor):
                optimizer.state[p][key] = type(value)(tensors[f"{name}.{key}"].item())


def take_over_folder(cfg: Config, checkpoint: Checkpoint | None) -> None:
    if cfg.overwrite:
        clear(cfg.folder)
    if checkpoint:
        set_aside_newer(checkpoint)
        (cfg.folder / "result.json").unlink(missing_ok=True)  # of an earlier end
    else:
        set_aside_best(cfg.folder)


def clear(run: Path) -> None:
    """Remove what nanomill wrote, and nothing else. Checkpoints go last, so a kill leaves a run that resumes."""
    check_ownership(run)
    for name in ("result.json", "loss.png", "metrics.jsonl"):
        (run / name).unlink(missing_ok=True)
    for folder in [path for pattern in FOLDERS for path in sorted(run.glob(pattern))]:
        if re.fullmatch(r"best|final|step_\d+(\.damaged_*)?", folder.name):  # not a copy that the user has named
            remove_own(folder)


def set_aside(folder: Path, name: str) -> Path:
    return set_aside(folder, f"{name}_") if folder.with_name(name).exists() else folder.rename(folder.with_name(name))


def set_aside_best(folder: Path) -> None:
    """A run that died before its first checkpoint starts again, but what it had reached is kept."""
    if (folder / "best/config.json").is_file() and (step := read_json(folder / "best/config.json")["step"]):
        kept = set_aside(folder / "best", f"best_at_{folders.step_name(step)}")
        warn(f"{folder} has no checkpoint, so the run starts again; its best model so far is now {kept}")


def set_aside_newer(checkpoint: Checkpoint) -> None:
    """Checkpoints after the one being resumed are damaged. Renamed, they no longer push good ones out."""
    for folder in checkpoints(checkpoint.folder.parent.parent):
        if step_of(folder) > step_of(checkpoint.folder):
            set_aside(folder, f"{folder.name}.damaged")
