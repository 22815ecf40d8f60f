"""Finds the folder of bins that the settings ask for, and has it written if it is not there."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from harness.errors import UserError, note, warn
from harness.files import Json, drafting, read_json_or_empty, write_json
from harness.settings import DataSettings
from harness.tokenizer import Tokenizer, load_tokenizer
from harness.tokenizer.vocabularies import DEFAULT, TRAINED, kind_of, make_tokenizer
from prepare.bins.encode import LateChat
from prepare.bins.foreign import is_foreign
from prepare.bins.install import files_in, install
from prepare.bins.lengths import wanted_block_size
from prepare.bins.meta import digest, has_meta, read_meta
from prepare.bins.preview import Plan, make_plans
from prepare.bins.sampling import train_tokenizer
from prepare.bins.summary import summarize
from prepare.bins.write import write_parts
from prepare.recipe import (
    dataset_name,
    fingerprint_of,
    for_chats,
    has_older_reader,
    has_source,
    make_recipe,
    recipe_differences,
    source_is_gone,
    sources_of,
)


@dataclass
class TokenizerChoice:
    """The tokenizer that the bins are to have."""

    name: str
    loaded: Tokenizer | None  # a model's, or one from a file; any other is made only if bins must be written

    @property
    def identity(self) -> str:
        """What a recipe calls it: its fingerprint if it is already loaded, and otherwise its name."""
        if not self.loaded:
            return self.name
        if self.loaded.own_tags:  # older bins, named after the fingerprint alone, hold these tags as plain text
            return digest([self.loaded.fingerprint, self.loaded.own_tags])
        return self.loaded.fingerprint


def choose_tokenizer(cfg: DataSettings, given: Tokenizer | None) -> TokenizerChoice:
    """Returns the given tokenizer if there is one, and otherwise the one that the settings name."""
    if given:
        return TokenizerChoice(given.name, given)
    name = cfg.tokenizer or DEFAULT
    if kind_of(name) == "file":
        return TokenizerChoice(name, make_tokenizer(name))
    return TokenizerChoice(name, None)


@dataclass
class Request:
    """The bins that a command asks for."""

    cfg: DataSettings
    tokenizer: TokenizerChoice
    recipe: Json  # for text; `for_chats` adds to it if the source turns out to hold chats
    overwrite: bool
    longest_block: int  # chats may choose a block_size up to this; 0 if block_size is settled


def make_request(cfg: DataSettings, given: Tokenizer | None, overwrite: bool, longest_block: int) -> Request:
    """Returns the request for these settings. This reads a local source, in order to hash it."""
    tokenizer = choose_tokenizer(cfg, given)
    return Request(cfg, tokenizer, make_recipe(cfg, tokenizer.identity), overwrite, longest_block)


def data_folder(cfg: DataSettings) -> Path:
    return Path(cfg.data_dir).expanduser()


def visible_folders(cfg: DataSettings) -> list[Path]:
    """Returns the folders in data_dir, without the hidden drafts."""
    return sorted(data_folder(cfg).glob("[!.]*/"))


def find_dataset(
    cfg: DataSettings, tokenizer: Tokenizer | None = None, overwrite: bool = False, longest_block: int = 0
) -> Path:
    """Returns the folder of finished bins for these settings. A given tokenizer takes the place of cfg.tokenizer.

    With `longest_block`, the user gave no block_size, and chats may choose one up to that.
    """
    if cfg.dataset:
        return find_named(cfg, tokenizer, overwrite, longest_block)
    return find_by_recipe(make_request(cfg, tokenizer, overwrite, longest_block))


def find_by_recipe(request: Request) -> Path:
    """Returns the folder that is named after the request's recipe, writing it if need be."""
    existing = existing_bins(request)
    if existing:
        return found(existing)
    folder = data_folder(request.cfg) / dataset_name(request.cfg, request.tokenizer.name, request.recipe)
    with preparing(folder):
        existing = existing_bins(request)  # another process may have written them while we waited
        return found(existing) if existing else write_dataset(folder, request)


def found(folder: Path) -> Path:
    """Says what is in bins that were prepared earlier, and returns their folder."""
    summarize(folder, read_meta(folder), is_new=False)
    return folder


def measured_block_size(cfg: DataSettings, recipe: Json) -> int:
    """Returns the block_size that this recipe's chats asked for when they were last prepared, or else 0."""
    for folder in visible_folders(cfg):
        meta = read_json_or_empty(folder / "meta.json")
        if "wanted_block_size" in meta and meta["recipe"] | {"block_size": cfg.block_size} == for_chats(recipe, cfg):
            return meta["wanted_block_size"]
    return 0


def existing_bins(request: Request) -> Path | None:
    """Returns the folder that this recipe was written to, if there is one and it is not to be overwritten.

    A folder is named after its recipe's hash, as in books-bpe2048-1a2b3c4d, and two things about that recipe are not
    known yet, which leaves four to try:

    - Name or fingerprint. A run's first start asks for a tokenizer by name, such as "bpe2048". On resuming it brings
      that very tokenizer, which a recipe would know by its fingerprint.
    - Text or chats. A recipe for chats has more keys, and only reading the source would tell which it holds.
    """
    if request.overwrite:
        return None
    cfg = request.cfg
    tokenizer = request.tokenizer
    candidates = []
    for known_as in (tokenizer.identity, tokenizer.name):
        for_text = request.recipe | {"tokenizer": known_as}
        block_size = cfg.block_size
        if request.longest_block:
            block_size = min(measured_block_size(cfg, for_text), request.longest_block)
        candidates += [for_text, for_chats(for_text, replace(cfg, block_size=block_size))]
    for candidate in candidates:
        folder = data_folder(cfg) / dataset_name(cfg, tokenizer.name, candidate)
        if not has_meta(folder):
            continue
        if not tokenizer.loaded or load_tokenizer(folder).fingerprint == tokenizer.loaded.fingerprint:
            return folder
    return None


def find_named(cfg: DataSettings, given: Tokenizer | None, overwrite: bool, longest_block: int) -> Path:
    """Returns the folder that --dataset names, once it holds bins that fit the settings."""
    folder = data_folder(cfg) / str(cfg.dataset)
    if overwrite and cfg.source is None:
        raise UserError(f"no source to prepare {folder}.\nPass --source to prepare it.")
    if not overwrite and is_foreign(folder):
        return folder
    if overwrite or not has_meta(folder):
        if cfg.source is None:
            raise no_bins(folder, cfg)
        request = make_request(cfg, given, overwrite, longest_block)
        with preparing(folder):
            if overwrite or not has_meta(folder):  # or else it was written while we waited
                return write_dataset(folder, request)

    meta = read_meta(folder)
    if longest_block:
        cfg = with_rows_of(meta, cfg)
    check_recipe(folder, meta, cfg, given)
    if has_older_reader(meta):
        warn(f"an earlier release prepared {folder}; `python -m prepare --overwrite` may read its source better")
    return found(folder)


def with_rows_of(meta: Json, cfg: DataSettings) -> DataSettings:
    """Returns the settings with the block_size that these bins' chats were packed for, if they have any."""
    return replace(cfg, block_size=meta["recipe"].get("block_size", cfg.block_size))


def no_bins(folder: Path, cfg: DataSettings) -> UserError:
    known = [path.name for path in visible_folders(cfg) if has_meta(path) or is_foreign(path)]
    cure = "Pass --source to prepare it"
    if known:
        cure += f", or use one of: {', '.join(known[:20])}"
    return UserError(f"there are no bins in {folder}.\n{cure}.")


def check_recipe(folder: Path, meta: Json, cfg: DataSettings, given: Tokenizer | None) -> None:
    """Refuses a named dataset that was made with other settings. Without a source, few of them can be compared."""
    recipe = meta["recipe"]
    tokenizer_identity = ""  # which compares nothing: a model's own tokenizer is compared later, by its ids
    if not given and (cfg.tokenizer or cfg.source):
        tokenizer_identity = choose_tokenizer(cfg, None).identity

    outlived_source = cfg.source == meta["source"] and source_is_gone(cfg)
    can_compare_source = cfg.source is not None and not outlived_source
    if can_compare_source:
        keys = recipe_differences(meta, cfg, tokenizer_identity)
    else:
        keys = []
        if tokenizer_identity and recipe["tokenizer"] != tokenizer_identity:
            keys.append("tokenizer")
        if not rows_fit(meta, cfg):
            keys.append("block_size")
    if keys:
        facts = " and ".join(describe_setting(meta, key) for key in keys)
        those = "those settings" if cfg.source is None else "those settings (or --source=None)"
        cure = f"Use {those} or another --dataset, or run `python -m prepare --overwrite`."
        raise UserError(f"{folder} was prepared with {facts}.\n{cure}")


def rows_fit(meta: Json, cfg: DataSettings) -> bool:
    """Returns False for chats that were packed for another block_size."""
    return meta["recipe"].get("block_size", cfg.block_size) == cfg.block_size


def describe_setting(meta: Json, key: str) -> str:
    if key == "source":
        return f"another source, or an earlier state of it ({meta['source']})"
    value = meta.get(key, meta["recipe"].get(key))  # meta has names where the recipe has hashes
    return f"{key}={value}"


@contextmanager
def preparing(folder: Path) -> Iterator[None]:
    """Holds the lock by which processes that want the same dataset take turns."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_name(f".{folder.name}.lock"))
    try:
        held = lock.acquire(timeout=1)
    except Timeout:
        note(f"waiting for another process that is preparing {folder}")
        held = lock.acquire()
    with held:
        yield


def write_dataset(folder: Path, request: Request) -> Path:
    """Prepares the bins, and returns their folder. The caller holds the lock."""
    tokenizer = request.tokenizer.loaded
    if not tokenizer and kind_of(request.tokenizer.name) not in TRAINED:
        tokenizer = make_tokenizer(request.tokenizer.name)  # now, so that a failed download costs no reading
    try:
        return write_plans(folder, request, make_plans(request.cfg), tokenizer)
    except LateChat:
        note("the source has chats after all, so it is read again, to be packed as chats are")
        return write_plans(folder, request, make_plans(request.cfg, scan_all=True), tokenizer)


def write_plans(folder: Path, request: Request, plans: list[Plan], tokenizer: Tokenizer | None) -> Path:
    """Writes the bins, and returns their folder. Without a tokenizer, one is trained once it is needed.

    They go into a hidden draft that takes its name only when it is whole, so a kill leaves nothing that is later read.
    """
    cfg = request.cfg
    recipe = request.recipe
    with drafting(folder) as draft:
        has_chats = any(plan.row for plan in plans)  # only chats are packed into rows of a set length
        measured = {}
        if has_chats and request.longest_block:
            tokenizer = tokenizer or train_tokenizer(cfg, plans)
            wanted = wanted_block_size(cfg, plans, tokenizer)
            measured["wanted_block_size"] = wanted
            cfg = replace(cfg, block_size=min(wanted, request.longest_block))
            plans = [replace(plan, row=cfg.block_size + 1) if plan.row else plan for plan in plans]
        if has_chats:
            recipe = for_chats(recipe, cfg)
        if not cfg.dataset:  # chats get another name, while the lock is always named after the recipe for text
            folder = folder.with_name(dataset_name(cfg, request.tokenizer.name, recipe))

        if has_meta(folder):
            meta = read_meta(folder)  # refuses to replace another program's meta.json, or a later release's
            if measured and not request.overwrite and meta["recipe"] == recipe:
                # The chats chose a block_size that an earlier command had given, so its bins are the ones we want.
                write_json(folder / "meta.json", meta | measured)
                return found(folder)

        tokenizer = tokenizer or train_tokenizer(cfg, plans)
        meta = write_parts(draft, cfg, plans, tokenizer) | measured
        meta |= {"source": cfg.source, "val_source": cfg.val_source, "recipe": recipe, "files": files_in(draft)}
        write_json(draft / "meta.json", meta)
        install(draft, folder)
    summarize(folder, meta, is_new=True)
    return folder


def find_run_bins(cfg: DataSettings, fingerprint: str, tokenizer: Tokenizer | None) -> Path | None:
    """Returns the bins with a resumed run's fingerprint, whatever their name, unless their source has changed."""
    folders = visible_folders(cfg)
    if cfg.dataset:
        folders.insert(0, data_folder(cfg) / cfg.dataset)
    for folder in folders:
        if not holds_run_bins(folder, cfg, fingerprint, tokenizer):
            continue
        if not has_source(cfg):
            return found(folder)
        if source_is_gone(cfg):
            note(f"the source is gone; going on with this run's bins in {folder}")
            return found(folder)
        if source_is_unchanged(read_meta(folder), cfg):
            return found(folder)
    return None


def holds_run_bins(folder: Path, cfg: DataSettings, fingerprint: str, tokenizer: Tokenizer | None) -> bool:
    """Returns whether the folder's bins have this fingerprint, and suit the run's block_size and tokenizer."""
    if not has_meta(folder):
        return False
    try:
        meta = read_meta(folder)
        sources = sources_of(meta, cfg)
        if fingerprint_of(meta, sources) != fingerprint or not rows_fit(meta, cfg):
            return False
        return tokenizer is None or has_same_ids(load_tokenizer(folder), tokenizer)
    except UserError:  # an unreadable dataset must not stop a run that has another
        return False


def has_same_ids(of_bins: Tokenizer, of_model: Tokenizer) -> bool:
    """Returns whether every id of the bins' tokenizer means the same to the model's."""
    return of_bins.spec == of_model.spec or of_bins.vocabulary.items() <= of_model.vocabulary.items()


def source_is_unchanged(meta: Json, cfg: DataSettings) -> bool:
    """Returns whether the source is the one that these bins were made from."""
    differences = recipe_differences(meta, cfg)
    if any("stream" in entry for entry in meta["parts"]):
        # A stream's fingerprint covers only its first shard. The later ones are still to be made, by the recipe in
        # meta.json, so all of that must match: even on_bad_record, which changes nothing in finished bins.
        return not differences
    return "source" not in differences and "val_source" not in differences
