"""Corpora in, token bins out. `open_corpus` returns the corpus of some settings, which data.py reads batches from.

A text passes through three packages:

    sources/       finds and downloads files
    readers/       turns their bytes into records and documents
    bins/          splits, tokenizes, packs and writes those

The modules here decide which bins are wanted, and serve a run:

    recipe.py      the settings that decide the tokens, and so name a dataset
    dataset.py     finds a recipe's folder, or has it written
    for_run.py     opens the corpus of a new or resumed run
    guess.py       estimates a corpus that has not been prepared
    budgeting.py   picks a new run's scale
    vocabulary.py  learns new tokens for an imported tokenizer
    original.py    scores the imported model as it was given
    excerpts.py    reads eval_texts, with chats.py
    show.py        prints documents from the bins, for --show
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from data import Bin, Corpus, Part
from harness.encoding import check_encoding
from harness.errors import UserError, note
from harness.files import Json
from harness.settings import DataSettings
from harness.tokenizer import Tokenizer, load_tokenizer
from harness.tokenizer.vocabularies import kind_of
from prepare.bins import foreign
from prepare.bins.checked import SMALL, CheckedBin, check_file
from prepare.bins.meta import part_folder, read_meta
from prepare.bins.stream import Stream, StreamSource
from prepare.dataset import find_dataset, find_run_bins, has_same_ids, with_rows_of
from prepare.readers.fields import parse_fields
from prepare.recipe import fingerprint_of, has_older_reader, local_names, settings_of, sources_of
from prepare.sources.find import list_files


def open_corpus(
    cfg: DataSettings,
    tokenizer: Tokenizer | None = None,
    bookmarks: list[Json | None] | None = None,
    produce: bool = True,
    fingerprint: str | None = None,
    longest_block: int = 0,
) -> Corpus:
    """Returns the corpus that these settings ask for, preparing it first if need be.

    `tokenizer` is an imported model's or a checkpoint's, and `bookmarks` and `fingerprint` are a checkpoint's.
    Of a run's processes, only one is to `produce` a stream's shards. With `longest_block`, chats choose the
    corpus's block_size, up to that.
    """
    folder = None
    if fingerprint:
        folder = find_run_bins(cfg, fingerprint, tokenizer)
    if folder is None:
        folder = find_dataset(cfg, tokenizer, longest_block=longest_block)
    return open_folder(folder, cfg, tokenizer, bookmarks, produce)


def open_folder(
    folder: Path,
    cfg: DataSettings,
    given: Tokenizer | None,
    bookmarks: list[Json | None] | None = None,
    produce: bool = True,
) -> Corpus:
    """Returns the corpus in a folder of finished bins, whose ids must suit the `given` tokenizer."""
    if foreign.is_foreign(folder):
        return open_foreign(folder, cfg, given)

    meta = read_meta(folder)
    tokenizer = load_tokenizer(folder)
    has_chats = any(entry["row"] for entry in meta["parts"])
    check_tokenizer(folder, tokenizer, given, has_chats)
    cfg = with_rows_of(meta, cfg)
    if given and has_chats and given.chat_date != tokenizer.chat_date:
        given = replace(given, chat_date=tokenizer.chat_date)  # so that a checkpoint can make these bins again

    sources = sources_of(meta, cfg)
    if not bookmarks or len(bookmarks) != len(sources):
        bookmarks = [None] * len(sources)
    parts = []
    for index, source in enumerate(sources):
        entry = meta["parts"][index] | {"source": source.names}
        place = part_folder(folder, index, len(sources))
        train = open_bin(place, meta["dtype"], entry, "train")
        val = open_bin(place, meta["dtype"], entry, "val")
        feed = None
        if "stream" in entry:
            stream_source = StreamSource(settings_of(meta, cfg), tokenizer, entry, verify=has_older_reader(meta))
            feed = Stream(place, stream_source, bookmarks[index], produce)
        parts.append(Part([train], [val], source.weight, feed))
    return Corpus(parts, given or tokenizer, fingerprint_of(meta, sources), cfg.block_size, cfg.seed)


def open_foreign(folder: Path, cfg: DataSettings, given: Tokenizer | None) -> Corpus:
    """Returns the corpus in another trainer's bins."""
    part = Part(foreign.open_split(folder, "train"), foreign.open_split(folder, "val"))
    tokenizer = foreign.find_tokenizer(folder, part.train[0].dtype, cfg.tokenizer, given)
    fingerprint = foreign.check_and_fingerprint(part, tokenizer)
    check_tokenizer(folder, tokenizer, given, has_chats=False)
    note(f"using another trainer's bins in {folder} as they are, with the {tokenizer.name} tokenizer")
    return Corpus([part], given or tokenizer, fingerprint, cfg.block_size, cfg.seed)


def open_bin(folder: Path, dtype: str, entry: Json, split: str) -> Bin:
    """Returns the bin of one split, or a stream's first shard, checked against its source's entry in meta.json."""
    packed = bool(entry["row"])
    hashes = entry["hashes"]
    path = folder / f"{split}.bin"
    if split == "train" and "stream" in entry:
        path = folder / "shards" / "000000.bin"
        if not packed:  # the hash of a packed shard covers its two files together, so it checks neither alone
            hashes = {path.name: hashes["shard"]}

    tokens = entry[split]["tokens"] + entry[split]["padding"]
    size = tokens * np.dtype(dtype).itemsize
    check_file(path, size, hashes.get(path.name))
    if packed:
        mask = path.with_suffix(".mask")
        check_file(mask, tokens, hashes.get(mask.name))
    return CheckedBin(path, dtype, tokens, packed=packed, stays_mapped=size <= SMALL)


def check_tokenizer(folder: Path, tokenizer: Tokenizer, given: Tokenizer | None, has_chats: bool) -> None:
    """Refuses bins whose ids mean something else to the model. Names say nothing: there are many bpe2048s."""
    if not given:
        return
    if not has_same_ids(tokenizer, given):
        what = "tokenizer"
    elif has_chats and given.chat_template != tokenizer.chat_template:
        what = "chat template"
    else:
        return
    raise UserError(
        f"{folder} was written with another {what} ({tokenizer.name}, {tokenizer.vocab_size:,} entries) "
        f"than the model's ({given.name}).\n"
        "Give --source and leave --dataset unset, to prepare the text with the model's own."
    )


def check_source(cfg: DataSettings) -> None:
    """Refuses what can be seen to be wrong without reading the corpus or using the network."""
    check_encoding(cfg.encoding)
    parse_fields(cfg.fields)
    if cfg.extend_vocab and (cfg.dataset or not cfg.pretrained):
        raise UserError("extend_vocab makes new bins for a model.\nPass --init_from and --source, and no --dataset.")
    if not cfg.pretrained:
        kind_of(cfg.tokenizer)  # refuses an unknown name
    local = local_names(cfg)
    if local and not cfg.dataset:  # named bins may outlive their source
        list_files(local)
