"""Corpora in, token bins out. `open_corpus` is all that training needs; docs/data.md follows a text on its way."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from data import Bin, Corpus, Part, damaged
from harness.encoding import check_encoding
from harness.errors import UserError, note
from harness.files import sha256
from harness.settings import Config
from harness.tokenizer import Tokenizer, load_tokenizer
from harness.tokenizer.vocabularies import kind_of
from prepare.bins.foreign import open_foreign
from prepare.bins.stream import Stream
from prepare.bins.write import part_folder, write_checksums
from prepare.dataset import find_dataset, is_foreign, orphaned_bins, read_meta, source_is_gone
from prepare.readers.fields import parse_fields
from prepare.recipe import fingerprint_of, local_names, settings_of, weighted_sources
from prepare.sources import COLUMNAR, COMPRESSED, is_remote
from prepare.sources.choose import split_files
from prepare.sources.find import list_files

SMALL = 2**26  # bytes that are hashed in a moment


def check_source(cfg: Config) -> None:
    """Refuse what can be seen to be wrong without reading the corpus or using the network."""
    check_encoding(cfg.encoding)
    parse_fields(cfg.fields)
    if cfg.extend_vocab and (cfg.dataset or not cfg.pretrained):
        raise UserError("extend_vocab makes new bins for a model.\nPass --init_from and --source, and no --dataset.")
    if not cfg.pretrained:
        kind_of(cfg.tokenizer)
    if (local := local_names(cfg)) and not cfg.dataset:  # named bins may outlive their source
        list_files(local)


def guess_rows(cfg: Config) -> int:
    """For a plan: the training rows of a local corpus, from its size alone. 0 if it is not here."""
    names = [name for names, _ in weighted_sources(cfg) for name in names]
    if any(map(is_remote, names)) or source_is_gone(cfg) or (cfg.dataset and not cfg.source):
        return 0
    files = split_files(names, cfg)[0]
    size = sum((f.size or 0) * (3 if f.suffix in COLUMNAR or COMPRESSED.search(f.name) else 1) for f in files)
    tokens = min(size, cfg.max_chars or size) / (1 if cfg.tokenizer in ("byte", "char") else 3.5)
    return max(1, int(min(tokens, cfg.max_tokens or tokens) * (1 - cfg.val_fraction) / cfg.context))


def open_corpus(
    cfg: Config,
    tokenizer: Tokenizer | None = None,
    bookmarks: list[Any] | None = None,
    produce: bool = True,
    fingerprint: str | None = None,
) -> Corpus:
    """The corpus that these settings ask for, prepared first if need be.

    `tokenizer` is an imported model's or a checkpoint's, and `bookmarks` and `fingerprint` are a checkpoint's.
    Of a run's processes, only one is to `produce` a stream's shards.
    """
    folder = (fingerprint and orphaned_bins(cfg, fingerprint)) or find_dataset(cfg, tokenizer)
    return open_folder(folder, cfg, tokenizer, bookmarks, produce)


def open_folder(
    folder: Path, cfg: Config, given: Tokenizer | None, bookmarks: list[Any] | None = None, produce: bool = True
) -> Corpus:
    assert cfg.block_size, "the caller resolves it"
    if is_foreign(folder):
        part, tokenizer, fingerprint = open_foreign(folder, cfg.tokenizer, given)
        check_match(folder, tokenizer, given, chats=False)
        note(f"using another trainer's bins in {folder} as they are, with the {tokenizer.name} tokenizer")
        return Corpus([part], given or tokenizer, fingerprint, cfg.block_size, cfg.seed)

    meta, tokenizer = read_meta(folder), load_tokenizer(folder)
    entries, parts = meta["parts"], []
    check_match(folder, tokenizer, given, chats := any(entry["row"] for entry in entries))
    if cfg.source is not None or not cfg.dataset:  # the sources may have moved, and their weights changed
        pairs = zip(entries, weighted_sources(cfg), strict=False)
        entries = [entry | {"source": names, "weight": weight} for entry, (names, weight) in pairs]
    marks = bookmarks if bookmarks and len(bookmarks) == len(entries) else [None] * len(entries)
    for i, entry in enumerate(entries):
        place = part_folder(folder, i, len(entries))
        path = place / "shards" / "000000.bin" if "stream" in entry else place / "train.bin"
        train, val = open_bin(path, meta, entry, "train"), open_bin(place / "val.bin", meta, entry, "val")
        feed = Stream(place, settings_of(meta, cfg), entry, tokenizer, marks[i], produce) if "stream" in entry else None
        parts.append(Part([train], [val], entry["weight"], feed))
    fingerprint = fingerprint_of(meta, [part.weight for part in parts])
    return Corpus(parts, given or tokenizer, fingerprint, cfg.block_size, cfg.seed, chats and not cfg.as_released)


def open_bin(path: Path, meta: dict[str, Any], entry: dict[str, Any], split: str) -> Bin:
    """A small bin is hashed now. A large one is checked block by block, as data.py reads it, once it has checksums."""
    bin = Bin(path, meta["dtype"], entry[split]["tokens"] + entry[split]["padding"], packed=bool(entry["row"]))
    sizes = [(path, bin.tokens * np.dtype(bin.dtype).itemsize), *[(path.with_suffix(".mask"), bin.tokens)] * bin.packed]
    for file, size in sizes:
        expected = entry["hashes"].get(file.name, not bin.packed and entry["hashes"].get("shard"))
        hashed = expected and (size <= SMALL or not Path(f"{file}.crc").exists())
        if not file.exists() or file.stat().st_size != size or (hashed and sha256(file) != expected):
            raise damaged(file)
        if hashed and size > SMALL:
            with suppress(OSError):  # the folder may be read-only
                write_checksums(file)
    return bin


def check_match(folder: Path, tokenizer: Tokenizer, given: Tokenizer | None, chats: bool) -> None:
    """The ids in the bins must mean the same to the model. Names say nothing: there are many bpe2048s."""
    if not given or (given.spec, given.chat_template) == (tokenizer.spec, tokenizer.chat_template):
        return
    same_ids = tokenizer.vocabulary.items() <= given.vocabulary.items()
    if not same_ids or (chats and given.chat_template != tokenizer.chat_template):
        what = f"{'chat template' if same_ids else 'tokenizer'} ({tokenizer.name}, {tokenizer.vocab_size:,} entries)"
        cure = "Give --source and leave --dataset unset, to prepare the text with the model's own."
        raise UserError(f"{folder} was written with another {what} than the model's ({given.name}).\n{cure}")
