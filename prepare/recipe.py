"""A recipe: all that decides a dataset's tokens. It names the dataset, and tells whether bins on disk can be reused."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from harness.errors import UserError
from harness.files import sha256
from harness.settings import STDLIB, Config
from harness.tokenizer import INFO
from prepare.sources import File, is_remote
from prepare.sources.find import list_files

KEYS = ("text_field", "encoding", "val_fraction", "max_tokens", "max_chars", "on_bad_record")
HASHED = 2**28  # bytes; a larger source is known by its files' sizes and times, since reading it would delay every run
OURS = re.compile(r"(train|val)\.(bin|mask)|meta\.json|tokenizer(_info)?\.json|shards|part_\d+")  # in a dataset


def weighted_sources(cfg: Config) -> list[tuple[list[str], float]]:
    """The parts of the mixture. A list of sources is one part."""
    source = STDLIB if cfg.source is None else cfg.source
    if not isinstance(source, dict):
        return [([source] if isinstance(source, str) else source, 1.0)]
    if min(source.values(), default=0) < 0 or not any(source.values()):
        raise UserError(f"source={source} is not a mixture.\nGive each source a weight above 0 (or 0 to leave it out).")
    return [([name], weight) for name, weight in source.items() if weight]


def files_of(names: list[str], cfg: Config) -> list[File]:
    """A source's files, apart from our own: a corpus may lie in data_dir, or around it."""
    data_dir = Path(cfg.data_dir).expanduser().resolve()

    def ours(file: File) -> bool:
        if file.named or file.url or not (path := Path(file.name).resolve()).is_relative_to(data_dir):
            return False
        folder, *rest = path.relative_to(data_dir).parts
        return bool(rest and OURS.fullmatch(rest[0]) and (data_dir / folder / INFO).exists())

    return [file for file in list_files(names) if not ours(file)]


def digest(value: Any, length: int = 16) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def identity(name: str, cfg: Config) -> str:
    """What changes when a local source does, but not when it moves. A remote one is taken never to change."""
    if is_remote(name):
        return name
    files = files_of([name], cfg)
    small = sum(file.size or 0 for file in files) <= HASHED
    return digest([(file.suffix, sha256(Path(file.name)) if small else file.stamp) for file in files])


def make_recipe(cfg: Config, tokenizer: str) -> dict[str, Any]:
    parts = weighted_sources(cfg)
    recipe = {key: getattr(cfg, key) for key in KEYS} | {"tokenizer": tokenizer}
    recipe["source"] = [[identity(name, cfg) for name in names] for names, _ in parts]
    recipe |= {"stream": cfg.stream, "shard_tokens": cfg.shard_tokens if cfg.stream else None}
    if len(parts) > 1 and (cfg.max_tokens or cfg.max_chars):  # only caps are shared out by weight before training
        return recipe | {"weights": [weight for _, weight in parts]}
    return recipe


def for_chats(recipe: dict[str, Any], cfg: Config) -> dict[str, Any]:
    """Packed rows depend on two more settings."""
    return recipe | {"block_size": cfg.block_size, "train_on": cfg.train_on}


def dataset_name(cfg: Config, tokenizer: str, recipe: dict[str, Any]) -> str:
    """Such as books-bpe2048-1f0c2a9e."""

    def stem(name: str) -> str:
        words = (re.sub(r"\W+", "_", part.partition(".")[0]).strip("_") for part in re.split(r"[/\\]", name))
        return next((word[:32] for word in reversed(list(words)) if word not in ("", "tokenizer")), "corpus")

    names = [name for names, _ in weighted_sources(cfg) for name in names]
    return f"{stem(names[0].partition('?')[0])}{'_etc' * (len(names) > 1)}-{stem(tokenizer)}-{digest(recipe, 8)}"
