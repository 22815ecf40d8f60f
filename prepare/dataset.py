"""Finds the folder of bins that some settings ask for, and has it written if it is not there."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from data import FORMAT
from harness.errors import UserError, note
from harness.files import draft_of, read_json, write_json
from harness.settings import Config
from harness.tokenizer import Tokenizer, load_tokenizer
from harness.tokenizer.vocabularies import DEFAULT, TRAINED, kind_of, make_tokenizer
from prepare.bins.foreign import find_bins
from prepare.bins.preview import make_plans, train_tokenizer
from prepare.bins.write import UNFINISHED, install, summarize, write_parts
from prepare.recipe import OURS, dataset_name, for_chats, make_recipe


def is_ours(folder: Path) -> bool:
    return (folder / "meta.json").exists() and not (folder / UNFINISHED).exists()


def is_foreign(folder: Path) -> bool:
    return not is_ours(folder) and not (folder / UNFINISHED).exists() and any(find_bins(folder).values())


def read_meta(folder: Path) -> dict[str, Any]:
    if "parts" not in (meta := read_json(folder / "meta.json")) and "format" not in meta:
        raise UserError(f"{folder} has a meta.json that nanomill did not write.\nChoose another --dataset.")
    return read_json(folder / "meta.json", FORMAT)


def check_recipe(folder: Path, cfg: Config, tokenizer: str | None) -> None:
    """Refuse a named dataset that was made otherwise than the settings say. Without a source, they say little."""
    meta = read_meta(folder)
    made, asked = meta["recipe"], dict[str, Any](tokenizer=tokenizer)
    if cfg.source is not None:
        try:
            asked = make_recipe(cfg, tokenizer or "")
        except UserError:
            if cfg.source != meta["source"]:  # else it was deleted once prepared, and the bins are all there is
                raise
    if "block_size" in made:
        asked |= for_chats({}, cfg) if cfg.source is not None else {"block_size": cfg.block_size}
    if not tokenizer:
        del asked["tokenizer"]
    if differences := [key for key, value in asked.items() if made.get(key) != value]:
        facts = [
            f"another source, or an earlier state of it ({meta['source']})"
            if key == "source"
            else f"{key}={meta['tokenizer'] if key == 'tokenizer' else made.get(key)}"
            for key in differences
        ]
        raise UserError(
            f"{folder} was prepared with {' and '.join(facts)}.\n"
            "Use those settings (or --source=None), choose another --dataset, "
            "or replace it with `python -m prepare --overwrite`."
        )


def find_dataset(cfg: Config, tokenizer: Tokenizer | None = None, overwrite: bool = False) -> Path:
    """The folder of finished bins for these settings. A given tokenizer takes the place of cfg.tokenizer."""
    data_dir, name = Path(cfg.data_dir).expanduser(), tokenizer.name if tokenizer else cfg.tokenizer or DEFAULT
    named = data_dir / cfg.dataset if cfg.dataset else None
    if named and is_foreign(named) and not overwrite:
        return named
    if named and cfg.source is None and (overwrite or not is_ours(named)):
        known = sorted(path.name for path in data_dir.glob("[!.]*/") if is_ours(path) or is_foreign(path))
        raise UserError(
            f"{'no source to prepare' if overwrite else 'there are no bins in'} {named}.\nPass --source to prepare it"
            + (f", or use one of: {', '.join(known[:20])}." if known and not overwrite else ".")
        )

    # In a recipe, a tokenizer goes by its name where that says all, and otherwise by its fingerprint.
    given = tokenizer or (make_tokenizer(name) if kind_of(name) == "file" else None)
    identity = given.fingerprint if given else name

    def existing() -> Path | None:
        if named:
            if is_ours(named):
                check_recipe(named, cfg, identity if not tokenizer and (cfg.tokenizer or cfg.source) else None)
                return named
            return None
        # A resumed run brings the tokenizer that its first start made by name.
        for variant in (recipe, recipe | {"tokenizer": name}) if given else (recipe,):
            for folder in (data_dir / dataset_name(cfg, name, r) for r in (variant, for_chats(variant, cfg))):
                if is_ours(folder) and (not given or load_tokenizer(folder).fingerprint == identity):
                    return folder
        return None

    recipe = {} if named and is_ours(named) and not overwrite else make_recipe(cfg, identity)
    if not overwrite and (folder := existing()):
        return folder
    base = named or data_dir / dataset_name(cfg, name, recipe)
    base.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(base.with_name(f".{base.name}.lock"))
    with suppress(Timeout):
        lock.acquire(timeout=1)
    if not lock.is_locked:
        note(f"waiting for another process that is preparing {base}")
        lock.acquire()
    try:
        return (not overwrite and existing()) or write_dataset(base, cfg, recipe, name, given, overwrite)
    finally:
        lock.release()


def write_dataset(
    base: Path, cfg: Config, recipe: dict[str, Any], name: str, tokenizer: Tokenizer | None, overwrite: bool
) -> Path:
    """Prepare the bins in a draft, which takes its name once it is whole. Hold the lock."""
    if base.is_dir() and not is_ours(base) and not (base / UNFINISHED).exists():
        in_the_way = [path.name for path in base.iterdir() if OURS.fullmatch(path.name)]
        if in_the_way and not (overwrite and set(in_the_way) <= {"train.bin", "val.bin"}):
            raise UserError(f"{base} has a {in_the_way[0]} that nanomill did not write.\nChoose another --dataset.")
    elif is_ours(base):
        read_meta(base)
    if not tokenizer and kind_of(name) not in TRAINED:  # a failed download should not cost a pass over the corpus
        tokenizer = make_tokenizer(name)
    draft = draft_of(base)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        plans = make_plans(cfg)
        if any(plan.row for plan in plans):
            recipe = for_chats(recipe, cfg)
        meta = write_parts(draft, cfg, plans, tokenizer or train_tokenizer(cfg, plans))
        write_json(draft / "meta.json", meta | {"source": cfg.source, "recipe": recipe})
        folder = base if cfg.dataset else base.with_name(dataset_name(cfg, name, recipe))
        install(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    summarize(folder, meta)
    return folder
