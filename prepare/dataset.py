"""Finds the folder of bins that some settings ask for, and has it written if it is not there."""

from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from data import FORMAT
from harness.errors import RunError, UserError, note, warn
from harness.files import drafting, read_json, write_json
from harness.settings import Config
from harness.tokenizer import Tokenizer, load_tokenizer
from harness.tokenizer.vocabularies import DEFAULT, TRAINED, kind_of, make_tokenizer
from prepare.bins.foreign import find_bins
from prepare.bins.preview import make_plans, train_tokenizer
from prepare.bins.write import UNFINISHED, files_in, install, summarize, write_parts
from prepare.recipe import OPTIONS, dataset_name, fingerprint_of, for_chats, local_names, make_recipe, weighted_sources
from prepare.sources.find import list_files


def is_ours(folder: Path) -> bool:
    return (folder / "meta.json").exists() and not (folder / UNFINISHED).exists()


def is_foreign(folder: Path) -> bool:
    return not is_ours(folder) and not (folder / UNFINISHED).exists() and any(find_bins(folder).values())


def read_meta(folder: Path) -> dict[str, Any]:
    if "parts" not in (meta := read_json(folder / "meta.json")) and "format" not in meta:
        raise UserError(f"{folder} has a meta.json that nanomill did not write.\nChoose another --dataset.")
    return read_json(folder / "meta.json", FORMAT)


def source_is_gone(cfg: Config) -> bool:
    with suppress(UserError):
        return not all(map(list_files, local_names(cfg)))
    return True


def orphaned_bins(cfg: Config, fingerprint: str) -> Path | None:
    """A resumed run's own bins, if its source is gone and so cannot name them."""
    weights = [weight for _, weight in weighted_sources(cfg)]
    for folder in filter(is_ours, Path(cfg.data_dir).expanduser().glob("[!.]*/") if source_is_gone(cfg) else []):
        with suppress(UserError):
            if fingerprint_of(read_meta(folder), weights) == fingerprint:
                note(f"the source is gone; going on with this run's bins in {folder}")
                return folder
    return None


def misread(folder: Path, cfg: Config) -> bool:
    """Whether these bins must not serve: release 0.1.0 misread chats, splits and Arrow files. Its runs keep them."""
    if "reader" in (meta := read_meta(folder))["recipe"]:
        return False
    suspect = any(part["row"] or "chats_as_text" in part["train"] for part in meta["parts"])
    with suppress(UserError, RunError):  # without their source, bins of plain text are taken as they are
        for names, _ in weighted_sources(replace(cfg, source=cfg.source or meta["source"])):
            suspect |= any(file.split != "train" or file.suffix in (".arrow", ".feather") for file in list_files(names))
    if suspect and cfg.as_released:
        note("this run goes on with its source as release 0.1.0 read it; a new run may read more of it")
    return suspect and not cfg.as_released


def check_recipe(folder: Path, cfg: Config, tokenizer: str | None) -> None:
    """Refuse a named dataset that was made otherwise than the settings say. Without a source, they say little."""
    made, asked = (meta := read_meta(folder))["recipe"], dict[str, Any](tokenizer=tokenizer, block_size=cfg.block_size)
    if cfg.source is not None and not (cfg.source == meta["source"] and source_is_gone(cfg)):
        asked = dict.fromkeys(OPTIONS) | for_chats(make_recipe(cfg, tokenizer or ""), cfg)
    moot = ["tokenizer"] * (not tokenizer) + ["block_size", "train_on"] * ("block_size" not in made)
    if keys := [key for key, value in asked.items() if made.get(key) != value and key not in moot]:
        source = f"another source, or an earlier state of it ({meta['source']})"
        facts = " and ".join(source if key == "source" else f"{key}={meta.get(key, made.get(key))}" for key in keys)
        cure = "Use those settings (or --source=None) or another --dataset, or run `python -m prepare --overwrite`."
        raise UserError(f"{folder} was prepared with {facts}.\n{cure}")


def find_dataset(cfg: Config, tokenizer: Tokenizer | None = None, overwrite: bool = False) -> Path:
    """The folder of finished bins for these settings. A given tokenizer takes the place of cfg.tokenizer."""
    data_dir, name = Path(cfg.data_dir).expanduser(), tokenizer.name if tokenizer else cfg.tokenizer or DEFAULT
    named = data_dir / cfg.dataset if cfg.dataset else None
    if named and is_foreign(named) and not overwrite:
        return named
    if named and cfg.source is None and (overwrite or not is_ours(named)):
        known = sorted(path.name for path in data_dir.glob("[!.]*/") if is_ours(path) or is_foreign(path))
        cure = "Pass --source to prepare it" + f", or use one of: {', '.join(known[:20])}" * (bool(known) > overwrite)
        raise UserError(f"{'no source to prepare' if overwrite else 'there are no bins in'} {named}.\n{cure}.")
    if named and is_ours(named) and not overwrite and misread(named, cfg):
        warn(f"release 0.1.0 may have misread the source of {named}; `python -m prepare --overwrite` reads it again")
        if cfg.source is not None and not source_is_gone(cfg):
            return find_dataset(replace(cfg, dataset=None), tokenizer)

    # In a recipe, a tokenizer goes by its name where that says all, and otherwise by its fingerprint.
    given = tokenizer or (make_tokenizer(name) if kind_of(name) == "file" else None)
    identity, reader = given.fingerprint if given else name, {} if cfg.as_released else {"reader": 2}

    def existing() -> Path | None:
        if named and is_ours(named):
            check_recipe(named, cfg, identity if not tokenizer and (cfg.tokenizer or cfg.source) else None)
            return named
        # A resumed run brings the tokenizer that its first start made by name.
        for read_by, known_as, packed in product([reader, {}], [identity, name], [{}, for_chats({}, cfg)]):
            folder = data_dir / dataset_name(cfg, name, recipe | read_by | packed | {"tokenizer": known_as})
            suits = not named and is_ours(folder) and (not given or load_tokenizer(folder).fingerprint == identity)
            if suits and not misread(folder, cfg):
                return folder
        return None

    recipe = {} if named and is_ours(named) and not overwrite else make_recipe(cfg, identity)
    if not overwrite and (folder := existing()):
        return folder
    base = named or data_dir / dataset_name(cfg, name, recipe)
    base.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = (lock := FileLock(base.with_name(f".{base.name}.lock"))).acquire(timeout=1)
    except Timeout:
        note(f"waiting for another process that is preparing {base}")
        held = lock.acquire()
    with held:
        return (not overwrite and existing()) or write_dataset(base, cfg, recipe | reader, name, given)


def write_dataset(base: Path, cfg: Config, recipe: dict[str, Any], name: str, tokenizer: Tokenizer | None) -> Path:
    """Prepare the bins in a draft, which takes its name once it is whole. Hold the lock."""
    if is_ours(base):
        read_meta(base)
    if not tokenizer and kind_of(name) not in TRAINED:  # a failed download should not cost a pass over the corpus
        tokenizer = make_tokenizer(name)
    with drafting(base) as draft:
        plans = make_plans(cfg)
        recipe = for_chats(recipe, cfg) if any(plan.row for plan in plans) else recipe
        meta = write_parts(draft, cfg, plans, tokenizer or train_tokenizer(cfg, plans))
        meta |= {"source": cfg.source, "val_source": cfg.val_source, "recipe": recipe, "files": files_in(draft)}
        write_json(draft / "meta.json", meta)
        install(draft, folder := base if cfg.dataset else base.with_name(dataset_name(cfg, name, recipe)))
    summarize(folder, meta)
    return folder
