"""A recipe is all that decides a dataset's tokens. It names the dataset, and tells whether bins can be reused."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from harness.errors import UserError
from harness.files import Json, sha256
from harness.settings import STDLIB, DataSettings
from prepare.bins.meta import digest
from prepare.sources import File, is_remote
from prepare.sources.choose import files_of
from prepare.sources.find import list_files
from prepare.sources.marks import SPLIT, SPLIT_WORD, data_paths

READER = 3  # the version of the rules by which files become documents
PACKER = 2  # and of those by which chats become rows. After a change to either, new runs prepare their source again
KEYS = ("text_field", "encoding", "val_fraction", "max_tokens", "max_chars", "on_bad_record")  # in every recipe
OPTIONS = ("fields", "special_tokens", "val_source")  # in a recipe only where they are set
HASHED = 2**28  # bytes; a larger source is known by its files' sizes and times, since reading it would delay every run


@dataclass
class Source:
    """One part of a mixture. A list of names is one part."""

    names: list[str]
    weight: float = 1.0

    def __str__(self) -> str:
        return ", ".join(self.names)


def weighted_sources(cfg: DataSettings) -> list[Source]:
    """Returns the parts of the mixture. Most corpora have just one."""
    source = STDLIB if cfg.source is None else cfg.source
    if isinstance(source, str):
        return [Source([source])]
    if not isinstance(source, dict):
        return [Source(source)]
    if min(source.values(), default=0) < 0 or not any(source.values()):
        raise UserError(f"source={source} is not a mixture.\nGive each source a weight above 0 (or 0 to leave it out).")
    return [Source([name], weight) for name, weight in source.items() if weight]


def source_names(cfg: DataSettings) -> list[str]:
    names = []
    for source in weighted_sources(cfg):
        names += source.names
    return names


def local_names(cfg: DataSettings) -> list[str]:
    """Returns the sources on this machine, including those for validation."""
    names = source_names(cfg) + cfg.val_source
    return [name for name in names if not is_remote(name)]


def has_source(cfg: DataSettings) -> bool:
    """Returns False if the settings name only bins. With neither a source nor a dataset, there is a default source."""
    return cfg.source is not None or not cfg.dataset


def source_is_gone(cfg: DataSettings) -> bool:
    """Returns whether any local source can no longer be found."""
    try:
        for name in local_names(cfg):
            list_files(name)
    except UserError:
        return True
    return False


def identity(name: str, cfg: DataSettings, reader: int = READER) -> str:
    """Returns a hash that changes when a local source does, but not when it moves.

    A remote source is known by its address alone, so that its bins are reused without a network.
    """
    if is_remote(name):
        return name
    files = files_of([name], cfg)
    if sum(file.size or 0 for file in files) <= HASHED:
        contents = [(file.suffix, sha256(Path(file.name))) for file in files]
    else:
        contents = [(file.suffix, file.stamp) for file in files]
    splits = hashed_splits(files, reader)
    if set(splits) - {"train"}:
        return digest([contents, splits])
    return digest(contents)


def hashed_splits(files: list[File], reader: int) -> list[str]:
    """Returns the files' splits as they enter the hash in a recipe of this version. Stored bins are found by it."""
    if reader == 1:
        return []
    if reader == 2:
        return splits_by_any_word(files)
    return [file.split for file in files]


def splits_by_any_word(files: list[File]) -> list[str]:
    """Returns the files' splits by the rule of reader 2, which is kept only to recognise the bins that it wrote.

    It took the first split's word anywhere in each path, if one path had "train" or began with a split's name.
    """
    paths = data_paths(files)
    splits = {}
    for file, path in paths.items():
        word = SPLIT_WORD.search(path)
        if word:
            splits[file] = str(word.lastgroup)
    has_name = any(re.match(rf"{SPLIT}(?:[./]|[-_]?\d)", path) for path in paths.values())
    has_train = any(splits.get(file, "train") == "train" for file in paths)
    if has_train and (has_name or "train" in splits.values()):
        return [splits.get(file, "train") for file in files]
    return []


def make_recipe(cfg: DataSettings, tokenizer: str, reader: int = READER) -> Json:
    """Returns the recipe as meta.json stores it, for a source without chats."""
    sources = weighted_sources(cfg)
    recipe = {key: getattr(cfg, key) for key in KEYS}
    recipe["tokenizer"] = tokenizer
    recipe["source"] = []
    for source in sources:
        recipe["source"].append([identity(name, cfg, reader) for name in source.names])
    recipe["stream"] = cfg.stream
    recipe["shard_tokens"] = cfg.shard_tokens if cfg.stream else None
    for key in OPTIONS:
        if getattr(cfg, key):
            recipe[key] = getattr(cfg, key)
    if cfg.val_source:
        recipe["val_source"] = [identity(name, cfg, reader) for name in cfg.val_source]
    is_capped = cfg.max_tokens or cfg.max_chars
    if len(sources) > 1 and is_capped:  # before training, the weights only divide the caps
        recipe["weights"] = [source.weight for source in sources]
    recipe["reader"] = READER
    return recipe


def for_chats(recipe: Json, cfg: DataSettings) -> Json:
    """Returns the recipe with what packed rows also depend on."""
    return recipe | {"block_size": cfg.block_size, "train_on": cfg.train_on, "packer": PACKER}


def reader_of(meta: Json) -> int:
    return meta["recipe"].get("reader", 1)


def has_older_reader(meta: Json) -> bool:
    """Returns whether an earlier release wrote these bins, which read some files differently."""
    return reader_of(meta) < READER


def recipe_differences(meta: Json, cfg: DataSettings, tokenizer: str = "") -> list[str]:
    """Returns the keys in which the bins' recipe differs from the settings' own. This reads the source."""
    recipe = make_recipe(cfg, tokenizer, reader_of(meta))
    asked = dict.fromkeys(OPTIONS) | recipe
    if "block_size" in meta["recipe"]:
        asked = for_chats(asked, cfg)
    del asked["reader"]
    asked.pop("packer", None)
    if not tokenizer:
        del asked["tokenizer"]
    return [key for key, value in asked.items() if meta["recipe"].get(key) != value]


def settings_of(meta: Json, cfg: DataSettings) -> DataSettings:
    """Returns the settings with which these bins' sources were read."""
    recipe = meta["recipe"]
    keys = KEYS + OPTIONS + ("train_on",)
    stored = {key: recipe[key] for key in keys if key in recipe}
    stored["val_source"] = meta.get("val_source", [])  # the recipe has their hashes, and not their names
    return replace(cfg, **stored)


def sources_of(meta: Json, cfg: DataSettings) -> list[Source]:
    """Returns the bins' sources. The settings come first: a source may have moved, and its weight changed."""
    if has_source(cfg):
        return weighted_sources(cfg)[: len(meta["parts"])]
    return [Source(entry["source"], entry["weight"]) for entry in meta["parts"]]


def fingerprint_of(meta: Json, sources: list[Source]) -> str:
    """Returns a hash of the bins' tokens, and of the proportions in which they are mixed."""
    if len(sources) == 1:
        return meta["fingerprint"]
    total = sum(source.weight for source in sources)
    proportions = [source.weight / total for source in sources]
    return digest([meta["fingerprint"], proportions])


def short_name(path: str) -> str:
    """Returns the last informative name in a path or URL, as "books" for data/books.tar.gz."""
    for component in reversed(re.split(r"[/\\]", path)):
        stem = component.partition(".")[0]
        word = re.sub(r"\W+", "_", stem).strip("_")
        if word not in ("", "tokenizer"):
            return word[:32]
    return "corpus"


def dataset_name(cfg: DataSettings, tokenizer: str, recipe: Json) -> str:
    """Returns a name such as books-bpe2048-1f0c2a9e."""
    names = source_names(cfg)
    without_query = names[0].partition("?")[0]
    source = short_name(without_query)
    if len(names) > 1:
        source += "_etc"
    return f"{source}-{short_name(tokenizer)}-{digest(recipe, 8)}"
