"""Finds the folder of bins that some settings ask for, and has it written if it is not there."""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from data import FORMAT
from harness.errors import RunError, UserError, note, warn
from harness.files import draft_of, read_json, write_json
from harness.settings import Config
from harness.tokenizer import Tokenizer, load_tokenizer
from harness.tokenizer.vocabularies import DEFAULT, TRAINED, kind_of, make_tokenizer
from prepare.bins.foreign import find_bins
from prepare.bins.preview import make_plans, make_reader, train_tokenizer
from prepare.bins.write import UNFINISHED, files_in, install, summarize, write_parts
from prepare.readers.records import Ambiguous
from prepare.recipe import OPTIONS, dataset_name, fingerprint_of, for_chats, local_names, make_recipe, weighted_sources
from prepare.sources import File
from prepare.sources.choose import OURS, files_of

READER = {
    "reader": 2
}  # in meta.json; also in the recipe of what release 0.1.0 may have misread, for a folder of its own


def is_ours(folder: Path) -> bool:
    return (folder / "meta.json").exists() and not (folder / UNFINISHED).exists()


def is_foreign(folder: Path) -> bool:
    return not is_ours(folder) and not (folder / UNFINISHED).exists() and any(find_bins(folder).values())


def read_meta(folder: Path) -> dict[str, Any]:
    if "parts" not in (meta := read_json(folder / "meta.json")) and "format" not in meta:
        raise UserError(f"{folder} has a meta.json that nanomill did not write.\nChoose another --dataset.")
    return read_json(folder / "meta.json", FORMAT)


def new_kinds(files: list[File]) -> bool:
    return any(file.split != "train" or file.suffix in (".arrow", ".feather") for file in files)


def read_otherwise_now(cfg: Config, meta: dict[str, Any] | None = None) -> bool:
    """Whether release 0.1.0 may have misread these sources: chats, folders with splits, and Arrow files."""
    if meta and ("reader" in meta or any(part["row"] or "chats_as_text" in part["train"] for part in meta["parts"])):
        return "reader" not in meta
    cfg = replace(cfg, outage_timeout=0)
    try:
        sources = [files_of(names, cfg) for names, _ in weighted_sources(cfg)]
        return any(new_kinds(files) or next(make_reader(files, cfg).documents()).messages for files in sources)
    except (UserError, RunError) as error:  # without their source, bins of plain text are taken as they are
        return isinstance(error, Ambiguous)


def source_is_gone(cfg: Config) -> bool:
    try:
        return not all(files_of([name], cfg) for name in local_names(cfg))
    except UserError:
        return True


def differing(meta: dict[str, Any], cfg: Config, tokenizer: str | None) -> list[str]:
    """The keys in which these settings ask for another recipe. Without a source, they say little."""
    made, asked = meta["recipe"], dict[str, Any](tokenizer=tokenizer)
    if cfg.source is not None or not cfg.dataset:
        cfg, then = replace(cfg, legacy_reading="reader" not in meta), replace(cfg, source=meta["source"])
        if dataset_name(cfg, "", {}) == dataset_name(then, "", {}) and source_is_gone(cfg):  # the bins are all there is
            asked = make_recipe(cfg, tokenizer or "", lambda name, cfg: name)
            asked |= {key: made.get(key) for key in ("source", "val_source") if key in asked}
        else:
            asked = make_recipe(cfg, tokenizer or "")
        asked = dict.fromkeys(OPTIONS) | (for_chats(asked, cfg) if "block_size" in made else asked)
    elif "block_size" in made:
        asked["block_size"] = cfg.block_size
    return [key for key, value in asked.items() if made.get(key) != value and (tokenizer or key != "tokenizer")]


def check_recipe(folder: Path, cfg: Config, tokenizer: str | None) -> None:
    """Refuse a named dataset that was made otherwise than the settings say."""
    meta = read_meta(folder)
    if differences := differing(meta, cfg, tokenizer):
        facts = [
            f"another source, or an earlier state of it ({meta['source']})"
            if key == "source"
            else f"{key}={meta.get(key) if key in ('tokenizer', 'val_source') else meta['recipe'].get(key)}"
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

    if named and is_ours(named) and not overwrite and not cfg.legacy_reading:
        meta = read_meta(named)
        if read_otherwise_now(replace(cfg, source=cfg.source or meta["source"]), meta):
            problem = f"release 0.1.0 prepared {named}, and may have misread its fields, labels or splits"
            if cfg.source is not None and not source_is_gone(cfg):
                note(f"{problem}; using other bins, until `python -m prepare --overwrite` replaces those")
                return find_dataset(replace(cfg, dataset=None), tokenizer)
            warn(f"{problem}. Before a new run, prepare it again from its source")

    # In a recipe, a tokenizer goes by its name where that says all, and otherwise by its fingerprint.
    given = tokenizer or (make_tokenizer(name) if kind_of(name) == "file" else None)
    identity = given.fingerprint if given else name
    reader = {} if cfg.legacy_reading else READER

    def existing() -> Path | None:
        if named:
            if is_ours(named):
                check_recipe(named, cfg, identity if not tokenizer and (cfg.tokenizer or cfg.source) else None)
                return named
            return None
        # A resumed run brings the tokenizer that its first start made by name.
        for variant in (recipe, recipe | {"tokenizer": name}) if given else (recipe,):
            for option in (for_chats(variant, cfg) | reader, variant | reader, variant):
                folder = data_dir / dataset_name(cfg, name, option)
                suits = is_ours(folder) and (not given or load_tokenizer(folder).fingerprint == identity)
                if suits and (cfg.legacy_reading or not read_otherwise_now(cfg, read_meta(folder))):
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
        if in_the_way := [path.name for path in base.iterdir() if OURS.fullmatch(path.name)]:
            raise UserError(
                f"{base} has a {in_the_way[0]} that nanomill did not write.\nMove it, or choose another --dataset."
            )
    elif is_ours(base):
        read_meta(base)
    if not tokenizer and kind_of(name) not in TRAINED:  # a failed download should not cost a pass over the corpus
        tokenizer = make_tokenizer(name)
    draft = draft_of(base)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        plans, reader = make_plans(cfg), {} if cfg.legacy_reading else READER
        if any(plan.row for plan in plans):
            recipe = for_chats(recipe, cfg) | reader
        elif any(new_kinds(files_of(plan.names, cfg)) for plan in plans) or (is_ours(base) and not overwrite):
            recipe = recipe | reader
        meta = write_parts(draft, cfg, plans, tokenizer or train_tokenizer(cfg, plans))
        meta |= {"source": cfg.source, "val_source": cfg.val_source, "recipe": recipe, "files": files_in(draft)}
        write_json(draft / "meta.json", meta | reader)
        folder = base if cfg.dataset else base.with_name(dataset_name(cfg, name, recipe))
        install(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    summarize(folder, meta)
    return folder


def find_again(cfg: Config, tokenizer: Tokenizer | None, fingerprint: str) -> Path:
    """A resumed run's own bins: on the disk, or prepared again as they were. Failing that, what the settings give."""
    data_dir, weights = Path(cfg.data_dir).expanduser(), [weight for _, weight in weighted_sources(cfg)]
    if cfg.dataset and (cfg.source is None or is_foreign(data_dir / cfg.dataset)):
        return find_dataset(cfg, tokenizer)

    def is_its_own(folder: Path) -> bool:
        with suppress(UserError):
            return is_ours(folder) and fingerprint_of(read_meta(folder), weights) == fingerprint
        return False

    released = "this run goes on with its source as release 0.1.0 read it; a new run may read more of it"
    for folder in filter(is_its_own, sorted(data_dir.glob("[!.]*/"), key=lambda path: path.name != cfg.dataset)):
        meta, gone = read_meta(folder), source_is_gone(cfg)
        if not (gone and any("stream" in part for part in meta["parts"])) and not differing(meta, cfg, None):
            if gone or read_otherwise_now(cfg, meta):
                note(f"the source is gone; going on with this run's bins in {folder}" if gone else released)
            return folder
    with suppress(Ambiguous):
        if is_its_own(folder := find_dataset(cfg, tokenizer)) or "reader" not in read_meta(folder)["recipe"]:
            return folder
    with suppress(UserError):
        if is_its_own(folder := find_dataset(replace(cfg, legacy_reading=True, dataset=None), tokenizer)):
            note(released)
            return folder
    note(
        "if release 0.1.0 began this run, its source is now read or rendered otherwise, and its tokens cannot be "
        "made again: restore its bins to data_dir, or start a new run from its model with --init_from"
    )
    return find_dataset(cfg, tokenizer)
