"""Decides which of a source's files are trained on, which are validated on, and which nanomill wrote itself."""

import re
from functools import cache
from pathlib import Path

from harness.settings import DataSettings
from harness.tokenizer import INFO
from prepare.sources import File
from prepare.sources.find import expand_home, list_files

# The names that nanomill writes in a prepared dataset's folder, and in a run's.
IN_DATASET = re.compile(r"(train|val)\.(bin|mask)(\.crc)?|meta\.json|tokenizer(_info)?\.(json|model)|shards|part_\d+")
IN_RUN = re.compile(r"metrics\.jsonl|result\.json|loss\.png|checkpoints|best|final|export|wandb|tensorboard")
EVERYTHING = re.compile(".*")


def is_run_folder(folder: Path) -> bool:
    try:
        with (folder / "metrics.jsonl").open("rb") as metrics:
            first_line = metrics.readline(200)
    except OSError:
        return False
    return re.search(rb'"event": ?"start"', first_line) is not None


def is_model_folder(folder: Path) -> bool:
    return (folder / "config.json").exists() and any(folder.glob("*.safetensors"))


def own_names(folder: Path, sources: list[Path], outputs: list[Path]) -> re.Pattern[str] | None:
    """Returns a pattern for the names in `folder` that are nanomill's, or None if it wrote nothing there."""
    if folder in outputs or is_run_folder(folder) or is_model_folder(folder):
        holds_source = any(source.is_relative_to(folder) for source in sources)
        return IN_RUN if holds_source else EVERYTHING
    if (folder / INFO).exists():
        return IN_DATASET
    return None


def files_of(names: list[str], cfg: DataSettings) -> list[File]:
    """Returns a source's files without those that nanomill wrote, which may lie inside the corpus or beside it."""
    sources = [expand_home(name).resolve() for name in names]
    outputs = [Path(path).expanduser().resolve() for path in (cfg.out_dir, cfg.downloads) if path]

    @cache
    def own_names_in(folder: Path) -> re.Pattern[str] | None:
        return own_names(folder.resolve(), sources, outputs)

    @cache
    def is_own(path: Path) -> bool:
        if path == path.parent:
            return False
        pattern = own_names_in(path.parent)
        if pattern and pattern.fullmatch(path.name):
            return True
        return is_own(path.parent)

    def skip(file: File) -> bool:
        if file.named or file.url:
            return False
        return is_own(Path(file.name))

    return list_files(names, skip)


def validation_files(files: list[File], cfg: DataSettings) -> list[File]:
    """Returns the files of --val_source, or else those among `files` that are named as a validation split."""
    if cfg.val_source:
        given = files_of(cfg.val_source, cfg)
        val_split = [file for file in given if file.split == "val"]
        return val_split or given
    if cfg.val_fraction:
        return [file for file in files if file.split == "val"]
    return []


def split_files(names: list[str], cfg: DataSettings) -> tuple[list[File], list[File], list[File]]:
    """Returns the files to train on, those to validate on, and those of the source that are left out."""
    files = files_of(names, cfg)
    val = validation_files(files, cfg)
    val_keys = {file.key for file in val}
    others = [file for file in files if file.key not in val_keys]

    trained_splits = ("train",) if val else ("train", "val")
    train = [file for file in others if file.split in trained_splits]
    left_out = [file for file in others if file.split not in trained_splits]
    return train, val, left_out
