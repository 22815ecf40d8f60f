"""Finds a saved model by any of its names: a hub id, or a Hugging Face, model, checkpoint or run folder."""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from harness.checkpoints.adapters import AdaptedModel, BaseReference, Lora, copy_name, merged
from harness.checkpoints.folders import SavedModel, checkpoints, has_whole_model, newest_whole, step_of
from harness.checkpoints.migrate import read_model_config
from harness.errors import UserError, note
from harness.files import MANIFEST, is_whole, read_json
from harness.hf.importing import import_model
from harness.settings import ModelChoice


def find_model(name: str, base_hint: str | None = None) -> SavedModel:
    """Returns the model of that name. If it is an adapter whose base has moved, `base_hint` says where to."""
    folder = Path(name).expanduser()
    if is_run(folder):
        return read_model(model_of_run(folder), base_hint)
    if is_our_model(folder):
        read_model_config(folder)  # refuses a later format, before that is taken for damage
        if not is_whole(folder):
            cure = f"Running its run's command again rebuilds final/. If you changed it on purpose, delete {MANIFEST}."
            raise UserError(f"{folder} is damaged.\n{cure}")
        return read_model(folder, base_hint)
    if not folder.exists() and not could_be_hub_id(name):
        raise UserError(f"there is no folder {name}.\nName a run, checkpoint or model folder, or a hub id.")
    return import_model(name)


def is_run(folder: Path) -> bool:
    return any((folder / part).exists() for part in ("checkpoints", "metrics.jsonl", "final"))


def is_our_model(folder: Path) -> bool:
    if not (folder / "config.json").is_file():
        return False
    config = read_json(folder / "config.json")
    return "format" in config and "model_type" not in config


def could_be_hub_id(name: str) -> bool:
    if "/" in name and Path(name).parent.is_dir():  # a mistyped path, such as out/fineweeb
        return False
    return re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", name) is not None


def model_of_run(run: Path) -> Path:
    """Returns the model that a run stands for: its latest, or best/ if the latest is marked as worse than that.

    The mark is `Report.stands_for_best` at the time of saving. Only final/ is saved after the blends have been scored,
    so a checkpoint, and with it an unfinished run, is judged without max_forgetting.
    """
    latest = latest_in_run(run)
    config = read_model_config(latest)
    best = run / "best"
    if config["worse_than_best"] and has_whole_model(best):
        note(f"using {best}, {origin_of(best)}, which the run found better than {latest}")
        return best
    if config["diverged"] or config["worse_than_best"]:
        problem = "had diverged" if config["diverged"] else "was worse than best/, which is gone or damaged"
        raise UserError(f"{latest} {problem}.\nName one of the run's checkpoints, or that folder itself to take it.")
    return latest


def origin_of(folder: Path) -> str:
    config = read_model_config(folder)
    if config["blend"]:
        return f"{config['blend']['weight']:.0%} of the way from the original to step {config['step']}"
    return f"from step {config['step']}"


def latest_in_run(run: Path) -> Path:
    """Returns a run's final/, unless that is damaged or there is a newer whole checkpoint."""
    final = run / "final"
    final_step = -1
    if has_whole_model(final):
        final_step = read_model_config(final)["step"]
    newer = newest_whole(folder for folder in checkpoints(run) if step_of(folder) > final_step)
    if newer:
        return newer
    if final_step >= 0:
        return final
    best = run / "best"
    if has_whole_model(best):
        return best
    raise UserError(f"the run in {run} has no whole model yet.\nWait for its first checkpoint, or train it again.")


def read_model(folder: Path, base_hint: str | None = None) -> SavedModel:
    """Returns the model in one of our folders. If that holds an adapter, its base is found too."""
    config = read_model_config(folder)
    if not config["lora"]:
        return SavedModel(folder, config["model"])
    lora = Lora.from_json(config["lora"])
    return AdaptedModel(folder, config["model"], lora, find_base(folder, lora.base, base_hint))


def find_base(adapter: Path, reference: BaseReference, hint: str | None) -> SavedModel:
    """Returns the first copy of an adapter's base that has the right fingerprint."""
    for find in places_of_base(adapter, reference, hint):
        try:
            base = merged(find())
            if base.fingerprint() == reference.fingerprint:
                return base
            problem = "its weights have changed since."
        except UserError as error:
            problem = str(error).splitlines()[0]
    cure = (
        "Restore that model there. Only to resume, sample, evaluate or export the adapter,"
        " you can instead name any copy of the model with --init_from."
    )
    raise UserError(f"{adapter} is an adapter for {reference.name}: {problem}\n{cure}")


def places_of_base(adapter: Path, reference: BaseReference, hint: str | None) -> Iterator[Callable[[], SavedModel]]:
    """Yields ways to find a base model: in the run's own copy, by its relative path, at `hint`, and by its name."""
    adapter = adapter.resolve()
    folders = [run / copy_name(reference.fingerprint) for run in adapter.parents[:2]]
    if reference.relative_path:
        folders.append(Path(os.path.normpath(adapter / reference.relative_path)))
    for folder in folders:
        if folder.exists() and folder != adapter:
            yield partial(find_model, str(folder), hint)
    if hint and hint != reference.name:
        yield partial(find_model, hint)
    if reference.revision:
        yield partial(import_model, reference.name, reference.revision)
    else:
        yield partial(find_model, reference.name, hint)


def chosen_model(choice: ModelChoice) -> SavedModel:
    """Returns the model that a command is pointed at: by name, by out_dir, by init_from, or else the newest run."""
    init_from = choice.init_from if choice.pretrained else None
    if choice.model_name:
        saved = find_model(choice.model_name, base_hint=init_from)
        if init_from and not isinstance(saved, AdaptedModel):
            raise UserError(f"more than one model is named, {choice.model_name} among them.\nName just one.")
        return saved

    if choice.out_dir:
        has_trained = (choice.folder / "final").is_dir() or checkpoints(choice.folder)
        if has_trained or not init_from:  # a run beats the model that its config starts from
            if not choice.folder.is_dir():
                cure = "Check --out_dir, or leave it out for the newest run."
                raise UserError(f"there is no run folder {choice.folder}.\n{cure}")
            return find_model(choice.out_dir, base_hint=init_from)
    if init_from:
        return find_model(init_from)

    run = newest_run()
    note(f"using the newest run, {run}")
    return find_model(str(run))


def newest_run() -> Path:
    saves: list[Path] = []
    for name in ("final", "best", "checkpoints"):
        saves += [path for path in Path("out").glob(f"*/{name}") if any(path.glob("[!.]*"))]
    if not saves:
        raise UserError("there is no trained run under out/.\nTrain one, or pass --out_dir=RUN or --init_from=MODEL.")
    return max(saves, key=lambda path: path.stat().st_mtime_ns).parent
