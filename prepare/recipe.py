"""A recipe: all that decides a dataset's tokens. It names the dataset, and tells whether bins on disk can be reused."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.errors import UserError
from harness.files import sha256
from harness.settings import STDLIB, Config, cli
from prepare.sources import is_remote
from prepare.sources.choose import files_of

KEYS = ("text_field", "encoding", "val_fraction", "max_tokens", "max_chars", "on_bad_record")
OPTIONS = ("fields", "special_tokens", "val_source")  # in a recipe only where they are set
HASHED = 2**28  # bytes; a larger source is known by its files' sizes and times, since reading it would delay every run


def weighted_sources(cfg: Config) -> list[tuple[list[str], float]]:
    """The parts of the mixture. A list of sources is one part."""
    source = STDLIB if cfg.source is None else cfg.source
    if not isinstance(source, dict):
        return [([source] if isinstance(source, str) else source, 1.0)]
    if min(source.values(), default=0) < 0 or not any(source.values()):
        raise UserError(f"source={source} is not a mixture.\nGive each source a weight above 0 (or 0 to leave it out).")
    return [([name], weight) for name, weight in source.items() if weight]


def local_names(cfg: Config) -> list[str]:
    names = [name for names, _ in weighted_sources(cfg) for name in names] + cfg.val_source
    return [name for name in names if not is_remote(name)]


def digest(value: Any, length: int = 16) -> str:
    return cli.digest(json.dumps(value, sort_keys=True), length)


def identity(name: str, cfg: Config) -> str:
    """What changes when a local source does, but not when it moves. A remote one is taken never to change."""
    if is_remote(name):
        return name
    files = files_of([name], cfg)
    small = sum(file.size or 0 for file in files) <= HASHED
    facts = [(file.suffix, sha256(Path(file.name)) if small else file.stamp) for file in files]
    splits = [file.split for file in files]
    return digest([facts, splits] if set(splits) - {"train"} else facts)


def make_recipe(cfg: Config, tokenizer: str) -> dict[str, Any]:
    parts = weighted_sources(cfg)
    recipe = {key: getattr(cfg, key) for key in KEYS} | {"tokenizer": tokenizer}
    recipe["source"] = [[identity(name, cfg) for name in names] for names, _ in parts]
    recipe |= {"stream": cfg.stream, "shard_tokens": cfg.shard_tokens if cfg.stream else None}
    recipe |= {key: getattr(cfg, key) for key in OPTIONS if getattr(cfg, key)}
    if cfg.val_source:
        recipe["val_source"] = [identity(name, cfg) for name in cfg.val_source]
    if len(parts) > 1 and (cfg.max_tokens or cfg.max_chars):  # only caps are shared out by weight before training
        return recipe | {"weights": [weight for _, weight in parts]}
    return recipe


def for_chats(recipe: dict[str, Any], cfg: Config) -> dict[str, Any]:
    """Packed rows depend on two more settings."""
    return recipe | {"block_size": cfg.block_size, "train_on": cfg.train_on}


def settings_of(meta: dict[str, Any], cfg: Config) -> Config:
    """The settings with which these bins' sources were read."""
    made = {key: value for key, value in meta["recipe"].items() if key in (*KEYS, *OPTIONS, "train_on")}
    legacy = "reader" not in meta["recipe"]
    return replace(replace(cfg, **made), val_source=meta.get("val_source", []), as_released=legacy)


def fingerprint_of(meta: dict[str, Any], weights: list[float]) -> str:
    shares = [weight / sum(weights) for weight in weights]
    return digest([meta["fingerprint"], shares]) if len(weights) > 1 else meta["fingerprint"]


def dataset_name(cfg: Config, tokenizer: str, recipe: dict[str, Any]) -> str:
    """Such as books-bpe2048-1f0c2a9e."""

    def stem(name: str) -> str:
        words = (re.sub(r"\W+", "_", part.partition(".")[0]).strip("_") for part in re.split(r"[/\\]", name))
        return next((word[:32] for word in reversed(list(words)) if word not in ("", "tokenizer")), "corpus")

    names = [name for names, _ in weighted_sources(cfg) for name in names]
    return f"{stem(names[0].partition('?')[0])}{'_etc' * (len(names) > 1)}-{stem(tokenizer)}-{digest(recipe, 8)}"
