"""Finding a saved model by any of its names: a hub id, or a Hugging Face, model, checkpoint or run folder.

A folder that holds an adapter names its base model, and can be read as the two merged.
"""

import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.checkpoints.folders import FORMAT, SavedModel, checkpoints, newest_checkpoint, step_of
from harness.errors import UserError, note
from harness.files import MANIFEST, is_whole, new_folder, own_files, read_json, sha256
from harness.hf.importing import ImportedModel, import_model
from harness.settings import Config
from harness.settings.cli import digest


def find_model(name: str) -> SavedModel:
    folder = Path(name).expanduser()
    if any((folder / part).exists() for part in ("checkpoints", "metrics.jsonl", "final")):
        return latest_in_run(folder)
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    if "format" in config and "model_type" not in config:
        saved = read_model(folder)  # first, so that a later format is not taken for damage
        if not is_whole(folder):
            cure = f"Running its run's command again rebuilds final/. If you changed it on purpose, delete {MANIFEST}."
            raise UserError(f"{folder} is damaged.\n{cure}")
        return saved
    hub_id = re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", name) and not ("/" in name and folder.parent.is_dir())
    if not folder.exists() and not hub_id:
        raise UserError(f"there is no folder {name}.\nName a run, checkpoint or model folder, or a hub id.")
    return import_model(name)


class Merged(SavedModel):
    """`base`, a model with adapters, as a plain one. They are added to each matrix as it is read."""

    def weights(self) -> Iterator[tuple[str, Any]]:
        assert self.base
        tensors, settings = dict[str, Any](self.base.weights()), self.base.settings
        for layer in [name.removesuffix(".adapter.a.weight") for name in tensors if ".adapter.a." in name]:
            a, b = (tensors.pop(f"{layer}.adapter.{half}.weight")[:] for half in "ab")
            added = (*tensors[f"{layer}.weight"].added, (b * settings["lora_alpha"] / settings["lora_rank"], a))
            tensors[f"{layer}.weight"] = replace(tensors[f"{layer}.weight"], added=added)
        return iter(tensors.items())


def merged(saved: SavedModel) -> SavedModel:
    plain = saved.settings | {"lora_rank": 0, "quantize": None}
    return Merged(saved.folder, plain, base=saved) if saved.settings.get("lora_rank") else saved


def base_record(base: SavedModel) -> dict[str, str]:
    """Where a model is, and a fingerprint of its files."""
    tensors: Any = dict(base.base.weights() if base.base else base.weights())
    hashes = sorted(map(sha256, {path for tensor in tensors.values() for path, _, _ in tensor.pieces}))
    name = base.name if isinstance(base, ImportedModel) and not Path(base.name).expanduser().exists() else ""
    return {"name": name or str(base.folder.resolve()), "fingerprint": digest("".join(hashes), 32)}


def lasting_record(base: SavedModel, run: Path) -> dict[str, str]:
    """The same, for an adapter in `run`. A model that nanomill wrote may be replaced or rotated away, so is copied."""
    record, names = base_record(base), own_files(base.folder) - {MANIFEST}
    copy = run.resolve() / f"base_{record['fingerprint'][:8]}"
    if names and not copy.exists():
        with new_folder(copy) as draft:
            for name in names:
                shutil.copy(base.folder / name, draft)
    return record | {"name": str(copy)} if names else record


def read_model(folder: Path) -> SavedModel:
    """One of our folders. If it holds an adapter, its base model must be where it was, and as it was."""
    if not (record := (config := read_json(folder / "config.json", FORMAT)).get("base")):
        return SavedModel(folder, config["model"])
    copies = [path for run in folder.parents[:2] for path in run.glob(f"base_{record['fingerprint'][:8]}")]
    try:
        base = merged(find_model(str(copies[0]) if copies else record["name"]))
        if base_record(base)["fingerprint"] != record["fingerprint"]:
            raise UserError("its weights have changed since.")
    except UserError as error:
        problem = f"{folder} is an adapter for {record['name']}: {str(error).splitlines()[0]}"
        raise UserError(f"{problem}\nRestore that model there, as it was.") from None
    return SavedModel(folder, config["model"], base=base)


def latest_in_run(run: Path) -> SavedModel:
    """A run's final/, unless that is damaged or there is a newer good checkpoint."""
    final, best = run / "final", run / "best"
    finished = read_json(final / "config.json", FORMAT)["step"] if own_files(final) and is_whole(final) else -1
    newer = newest_checkpoint(folder for folder in checkpoints(run) if step_of(folder) > finished)
    if newer or finished >= 0:
        return read_model(newer or final)
    if own_files(best) and is_whole(best):
        return read_model(best)
    raise UserError(f"the run in {run} has no whole model yet.\nWait for its first checkpoint, or train it again.")


def chosen_model(cfg: Config) -> SavedModel:
    """The model that a command is pointed at: by init_from, by out_dir, or else the newest run under out/."""
    run = Path(cfg.out_dir or "").expanduser()
    if cfg.pretrained and not (cfg.out_dir and ((run / "final").is_dir() or checkpoints(run))):
        return find_model(cfg.init_from)
    if cfg.out_dir:  # it beats init_from, which a run's config may set
        if not run.is_dir():
            raise UserError(f"there is no run folder {run}.\nCheck --out_dir, or leave it out for the newest run.")
        return find_model(cfg.out_dir)
    saves = [path for pattern in ("final", "best", "checkpoints") for path in Path("out").glob(f"*/{pattern}")]
    saves = [path for path in saves if any(path.glob("[!.]*"))]
    if not saves:
        raise UserError("there is no trained run under out/.\nTrain one, or pass --out_dir=RUN or --init_from=MODEL.")
    run = max(saves, key=lambda path: path.stat().st_mtime_ns).parent
    note(f"using the newest run, {run}")
    return find_model(str(run))
