"""Writes the tokenizer and the bins of each source, and returns what meta.json says of them."""

import gc
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from itertools import chain
from pathlib import Path

from harness.errors import UserError, progress_bar, warn
from harness.files import Json, sha256
from harness.settings import DataSettings
from harness.tokenizer import Tokenizer
from prepare.bins.checked import write_checksums
from prepare.bins.encode import Encoded, Encoder, batch_chars
from prepare.bins.meta import FORMAT, digest, part_folder, token_dtype
from prepare.bins.pack import Block
from prepare.bins.pieces import batches
from prepare.bins.preview import Plan, at_most
from prepare.bins.shards import Mark, ShardFolder, StreamInfo, make_shards
from prepare.bins.split import SPLITS

TOTALS = ("tokens", "documents", "chars", "bytes", "unknown")  # that meta.json gives for each split
THREADS = 2  # batches that are tokenized at once, so that no core waits for reading or writing


def write_parts(folder: Path, cfg: DataSettings, plans: list[Plan], tokenizer: Tokenizer) -> Json:
    """Writes all but meta.json, and returns most of that."""
    tokenizer.save(folder)
    tokenizer.encode("")  # builds its engine, once, before the threads need it
    entries = []
    for index, plan in enumerate(plans):
        place = part_folder(folder, index, len(plans))
        entries.append(write_part(place, cfg, plan, tokenizer))

    meta: Json = {"format": FORMAT, "dtype": token_dtype(tokenizer.vocab_size), "vocab_size": tokenizer.vocab_size}
    for key in TOTALS:
        for split in SPLITS:
            meta[f"{split}_{key}"] = sum(entry[split].get(key, 0) for entry in entries)
    meta["tokenizer"] = tokenizer.name
    meta["fingerprint"] = digest([entry["hashes"] for entry in entries])
    meta["parts"] = entries
    return meta


def write_part(folder: Path, cfg: DataSettings, plan: Plan, tokenizer: Tokenizer) -> Json:
    """Writes one source's bins, and returns its entry in meta.json. A stream gets its validation split and shard 0."""
    folder.mkdir(exist_ok=True)
    limits = plan.token_limits(cfg.val_fraction)
    if plan.is_one_text and plan.max_tokens and not plan.first_part:
        move_cut_within_cap(plan, Encoder(cfg, tokenizer, row=0, room=limits["train"]))
    splits = ["val"] if plan.first_part else SPLITS
    encoders = {split: Encoder(cfg, tokenizer, plan.row, limits[split]) for split in splits}
    paths = write_bins(folder, plan, encoders)
    warn_of_special_tokens(plan, encoders)

    entry: Json = {"source": plan.source.names, "weight": plan.source.weight, "row": plan.row}
    for split, encoder in encoders.items():
        entry[split] = {"tokens": 0, "padding": 0, **encoder.counts}
    left_out = plan.reader.left_out.copy()
    if plan.val:
        left_out.update(plan.val.reader.left_out)
    entry["left_out"] = {reason: count for reason, count in left_out.items() if count}
    entry["notes"] = plan.reader.notes.said
    entry["hashes"] = {path.name: sha256(path) for path in paths}
    if plan.first_part:
        entry = start_stream(folder, plan, Encoder(cfg, tokenizer, plan.row), entry)
    check_not_empty(plan, entry)
    return entry


def move_cut_within_cap(plan: Plan, encoder: Encoder) -> None:
    """Where max_tokens ends a lone text early, holds out what follows the training part, not the text's far end."""
    for piece in plan.side("train"):
        encoder.encode([piece])
        if encoder.room <= 0:
            start, end = plan.split.held[piece.key]
            plan.split.held[piece.key] = (min(start, encoder.counts["chars"]), end)
            return


def write_bins(folder: Path, plan: Plan, encoders: dict[str, Encoder]) -> list[Path]:
    """Writes the bin of each encoder's split, with its mask if it is packed, and returns those files."""
    names = []
    for split in encoders:
        names.append(f"{split}.bin")
        if plan.row:
            names.append(f"{split}.mask")

    from_source = dict(encoders)
    if not plan.holds_out:
        del from_source["val"]
    blocks = encode_all(plan, from_source)
    if plan.val:
        blocks = chain(blocks, encode_all(plan.val, {"val": encoders["val"]}))

    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        for split, block in blocks:
            files[f"{split}.bin"].write(block.tokens.data)
            if plan.row:
                files[f"{split}.mask"].write(block.mask.data)
    for name in names:
        write_checksums(folder / name)
    return [folder / name for name in names]


def encode_all(plan: Plan, encoders: dict[str, Encoder]) -> Iterator[tuple[str, Block]]:
    """Yields each split's blocks in order, with its name, until the source ends or every split is full."""
    jobs: deque[dict[str, Future[list[Encoded]]]] = deque()  # for each batch, a job for each split

    def finish_oldest() -> Iterator[tuple[str, Block]]:
        oldest = jobs.popleft()
        for split, job in oldest.items():
            yield split, encoders[split].assemble(job.result())

    def all_full() -> bool:
        return all(encoder.room <= 0 for encoder in encoders.values())

    bar = progress_bar("preparing", stored_bytes(plan), "B", shown=not plan.first_part)
    with ThreadPoolExecutor(THREADS) as pool, bar, seldom_collecting():
        for batch in batches(plan.pieces(), batch_chars(plan.row)):
            batch_jobs = {}
            for split, encoder in encoders.items():
                pieces = list(plan.split.side(split, batch))
                batch_jobs[split] = pool.submit(encoder.tokenize, pieces)
            jobs.append(batch_jobs)
            bar.update(batch[-1].progress - bar.n)
            if len(jobs) > THREADS:
                yield from finish_oldest()
            if all_full():
                break
        while jobs and not all_full():
            yield from finish_oldest()


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """Collects garbage less often. A batch is many small objects, and each full collection scans all of torch's."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def stored_bytes(plan: Plan) -> int | None:
    """Returns how many bytes will be read, if that is known."""
    sizes = plan.reader.sizes
    if plan.max_chars or len(sizes) != len(plan.reader.files):
        return None
    return sum(sizes.values())


def start_stream(folder: Path, plan: Plan, encoder: Encoder, entry: Json) -> Json:
    """Writes shard 0, and returns the source's entry with all that is needed to make the others."""
    row = plan.row or 1
    shard_tokens = encoder.cfg.shard_tokens
    if shard_tokens < row:
        raise UserError(f"shard_tokens={shard_tokens} is less than a row of {row}.\nRaise --shard_tokens.")
    cap = None
    if plan.max_tokens:
        rows = (plan.max_tokens - entry["val"]["tokens"]) // row
        cap = max(1, rows) * row
    info = StreamInfo(shard_tokens // row * row, cap, plan.max_chars, plan.split.held)

    shard = next(make_shards(plan.reader, encoder, info, 0, Mark()))
    (folder / "shards").mkdir()
    ShardFolder(folder / "shards", packed=bool(plan.row)).save(shard)

    # The rest is taken to have as many tokens to a character as what has been encoded.
    counts = encoder.counts
    train_chars = plan.stream_chars
    if plan.holds_out:
        train_chars -= entry["val"].get("chars", 0)
    estimate = train_chars * (counts["tokens"] + counts["padding"]) / max(1, counts["chars"])
    info.tokens = at_most(max(int(estimate), len(shard.block)), cap)

    files = plan.reader.files
    info.sizes = [file.size for file in files]
    if all(file.url for file in files):
        info.files = [asdict(file) for file in files]
    info.versions = plan.reader.downloader.versions

    known_sizes = [plan.reader.sizes.get(file) for file in files]
    hashes = {"shard": shard.sha256(), "rest": digest([known_sizes, cap, plan.max_chars])}
    padding = shard.block.padding
    train = {**counts, "tokens": len(shard.block) - padding, "padding": padding}
    return entry | {"train": train, "stream": asdict(info), "hashes": entry["hashes"] | hashes}


def warn_of_special_tokens(plan: Plan, encoders: dict[str, Encoder]) -> None:
    found: set[str] = set()
    for encoder in encoders.values():
        found |= encoder.special_as_text
    if found:
        tokens = ", ".join(sorted(found)[:5])
        cure = "If it stands for the special token, pass --special_tokens."
        warn(f"{plan.source} spells out {tokens}, which is learned as plain text. {cure}")


def check_not_empty(plan: Plan, entry: Json) -> None:
    splits = SPLITS if plan.has_val else ["train"]
    for split in splits:
        if entry[split]["tokens"] < 2:
            cure = "Use more chats that have answers" if plan.row else "Use more text, or a higher cap"
            raise UserError(f"nothing of {plan.source} is left for the {split} split.\n{cure}.")
