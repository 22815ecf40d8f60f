"""Which of a source's files are trained on, which are validated on, and which are not corpus at all."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from harness.settings import Config
from harness.tokenizer import INFO
from prepare.sources import File
from prepare.sources.find import list_files

OURS = re.compile(r"(train|val)\.(bin|mask)(\.crc)?|meta\.json|tokenizer(_info)?\.(json|model)|shards|part_\d+")
IN_RUN = re.compile(r"metrics\.jsonl|result\.json|loss\.png|checkpoints|best|final|export|wandb|tensorboard")
EVERYTHING = re.compile(".*")


def is_output(folder: Path) -> bool:
    """Whether this is a run's folder or a model's."""
    with suppress(OSError), (folder / "metrics.jsonl").open("rb") as metrics:
        if re.search(rb'"event": ?"start"', metrics.readline(200)):
            return True
    return (folder / "config.json").exists() and any(folder.glob("*.safetensors"))


def files_of(names: list[str], cfg: Config) -> list[File]:
    """A source's files, apart from what nanomill writes: a corpus may lie around that, or in the same folder."""
    roots = [Path(os.path.expanduser(name)).resolve() for name in names]  # noqa: PTH111 (as in find.py)
    outputs = [Path(path).expanduser().resolve() for path in (cfg.out_dir, cfg.downloads) if path]

    @cache
    def own_names(folder: Path) -> re.Pattern[str] | None:
        if (folder := folder.resolve()) in outputs or is_output(folder):
            return IN_RUN if any(root.is_relative_to(folder) for root in roots) else EVERYTHING
        return OURS if (folder / INFO).exists() else None

    @cache
    def is_own(path: Path) -> bool:
        own = own_names(path.parent)
        return path != path.parent and (bool(own and own.fullmatch(path.name)) or is_own(path.parent))

    files = list_files(names, skip=lambda file: not file.named and not file.url and is_own(Path(file.name)))
    return [replace(file, split="train") for file in files] if cfg.as_released else files


def split_files(names: list[str], cfg: Config) -> tuple[list[File], list[File], list[File]]:
    """The files to train on, those to validate on, and those of the source that are left out."""
    files = files_of(names, cfg)
    val = files_of(cfg.val_source, cfg) if cfg.val_source else []
    val = [file for file in val if file.split == "val"] or val
    if not val and cfg.val_fraction:
        val = [file for file in files if file.split == "val"]
    held, trained = {file.key for file in val}, ("train",) if val else ("train", "val")
    files = [file for file in files if file.key not in held]
    return [f for f in files if f.split in trained], val, [f for f in files if f.split not in trained]
