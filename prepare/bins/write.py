"""Writes a dataset's folder: the tokenizer, the bins of each source, and last of all meta.json."""

import shutil
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from data import FORMAT, checksums, token_dtype
from harness.errors import UserError, note, progress_bar, warn
from harness.files import read_json, sha256, sync, write_file, write_json
from harness.settings import Config
from harness.tokenizer import INFO, Tokenizer
from prepare.bins.pack import Block, Encoded, Encoder, batch_chars
from prepare.bins.pieces import batches
from prepare.bins.preview import Plan
from prepare.bins.split import SPLITS
from prepare.bins.stream import SHARD_FILE, start_stream
from prepare.recipe import digest

TOTALS = ("tokens", "documents", "chars", "bytes", "unknown")  # that meta.json gives for each split
UNFINISHED = ".unfinished"  # in a folder whose files are being replaced


def part_folder(folder: Path, index: int, count: int) -> Path:
    return folder / f"part_{index}" if count > 1 else folder


def write_checksums(path: Path) -> None:
    with path.open("rb") as file:
        write_file(Path(f"{path}.crc"), map(checksums, iter(lambda: file.read(2**20), b"")))


def encode_all(plan: Plan, encoders: dict[str, Encoder]) -> Iterator[tuple[str, Block]]:
    """Each split's blocks in order. Two batches are tokenized at once, so that no core waits for reading or writing."""
    jobs, sizes = list[dict[str, Future[list[Encoded]]]](), plan.reader.sizes
    total = sum(sizes.values()) if len(sizes) == len(plan.reader.files) and not plan.max_chars else None
    with ThreadPoolExecutor(2) as pool, progress_bar("preparing", total, "B", not plan.first_part) as bar:
        for batch in chain(batches(plan.pieces(), batch_chars(plan.row)), [[], []]):  # the empty ones push out the last
            jobs.append({key: pool.submit(encoders[key].tokenize, [*plan.split.side(key, batch)]) for key in encoders})
            bar.update(batch[-1].progress - bar.n if batch else 0)
            if len(jobs) > 2:
                yield from ((split, encoders[split].assemble(job.result())) for split, job in jobs.pop(0).items())
            if all(encoder.room <= 0 for encoder in encoders.values()):
                break


def write_part(folder: Path, cfg: Config, plan: Plan, tokenizer: Tokenizer) -> dict[str, Any]:
    """Write one source's bins, and return its entry in meta.json. Of a stream: the validation split and one shard."""
    folder.mkdir(exist_ok=True)
    plan.cut_within_cap(cfg, tokenizer)
    splits, rooms = ["val"] if plan.first_part else SPLITS, plan.rooms(cfg.val_fraction)
    encoders = {split: Encoder(cfg, tokenizer, plan.row, rooms[split]) for split in splits}
    names = [f"{split}.{suffix}" for split in splits for suffix in ("bin", "mask")[: 2 if plan.row else 1]]
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        own = {split: encoders[split] for split in splits if split == "train" or plan.holds_out}
        blocks = chain(encode_all(plan, own), encode_all(plan.val, {"val": encoders["val"]}) if plan.val else [])
        for split, (tokens, mask) in blocks:
            for name, array in (f"{split}.bin", tokens), (f"{split}.mask", mask):
                if len(array):
                    files[name].write(array.data)
    for name in names:
        write_checksums(folder / name)
    if spelled := sorted(set().union(*(encoder.spelled for encoder in encoders.values()))):
        cure = "If it stands for the special token, pass --special_tokens."
        warn(f"{', '.join(plan.names)} spells out {', '.join(spelled[:5])}, which is learned as plain text. {cure}")
    left_out = plan.reader.left_out + (plan.val.reader.left_out if plan.val else Counter())
    part: dict[str, Any] = {"source": plan.names, "weight": plan.weight, "row": plan.row}
    part |= {split: {"tokens": 0, "padding": 0, **encoder.counts} for split, encoder in encoders.items()}
    part |= {"left_out": dict(left_out), "hashes": {name: sha256(folder / name) for name in names}}
    if plan.first_part:
        part |= start_stream(folder, cfg, plan, tokenizer, part)
    for split in SPLITS if plan.holds_out or plan.val else ["train"]:
        if part[split].get("tokens", 0) < 2:
            cure = "Raise --block_size: no answer starts within it" if plan.row else "Use more text, or a higher cap"
            raise UserError(f"nothing of {', '.join(plan.names)} is left for the {split} split.\n{cure}.")
    return part


def write_parts(folder: Path, cfg: Config, plans: list[Plan], tokenizer: Tokenizer) -> dict[str, Any]:
    """Write all but meta.json, and return most of that."""
    tokenizer.save(folder)
    tokenizer.encode("")  # builds its engine, once, before the threads need it
    parts = [write_part(part_folder(folder, i, len(plans)), cfg, plan, tokenizer) for i, plan in enumerate(plans)]
    meta = {"format": FORMAT, "dtype": token_dtype(tokenizer.vocab_size), "vocab_size": tokenizer.vocab_size}
    meta |= {f"{split}_{key}": sum(part[split].get(key, 0) for part in parts) for key in TOTALS for split in SPLITS}
    fingerprint = digest([part["hashes"] for part in parts])
    return meta | {"tokenizer": tokenizer.name, "fingerprint": fingerprint, "parts": parts}


def written(folder: Path) -> list[str]:
    """The files in a dataset's folder that nanomill wrote, by its own record of them."""
    if (folder / UNFINISHED).exists():
        return read_json(folder / UNFINISHED)["files"] if (folder / UNFINISHED).stat().st_size else []
    meta = read_json(folder / "meta.json") if (folder / "meta.json").exists() else {}
    paths = [folder / name for name in ("meta.json", "tokenizer.json", INFO, *meta.get("files", ())) if "parts" in meta]
    for i, part in enumerate(meta.get("parts", ())):
        place = part_folder(folder, i, len(meta["parts"]))
        paths += [place / (name + suffix) for name in part["hashes"] if "." in name for suffix in ("", ".crc")]
        paths += [path for path in place.glob("shards/*") if "stream" in part and SHARD_FILE.fullmatch(path.name)]
    return [path.relative_to(folder).as_posix() for path in paths]


def files_in(draft: Path) -> list[str]:
    return sorted(path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file())


def install(draft: Path, folder: Path) -> None:
    """Give a finished draft its name. Files that we did not write stay: the corpus itself may be among them."""
    for path in [*draft.rglob("*"), draft]:
        sync(path)
    if not folder.exists():
        draft.rename(folder)
        sync(folder.parent)
        return
    old, new = written(folder), files_in(draft)
    if in_the_way := [name for name in new if name not in old and (folder / name).exists()]:
        raise UserError(f"{folder} has a {in_the_way[0]} that nanomill did not write.\nChoose another --dataset.")
    write_json(folder / UNFINISHED, {"files": old + new})
    for name in old:
        (folder / name).unlink(missing_ok=True)
    for name in new:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(draft / name, folder / name)
    for inner in sorted({parent for name in old + new for parent in Path(name).parents}, reverse=True):
        with suppress(OSError):  # only an empty one goes
            sync(folder / inner)
            (folder / inner).rmdir()
    (folder / UNFINISHED).unlink()


def summarize(folder: Path, meta: dict[str, Any]) -> None:
    note(f"prepared {folder} with {meta['tokenizer']} ({meta['vocab_size']:,} entries)")
    for part in meta["parts"]:
        if len(meta["parts"]) > 1:
            note(f"  {', '.join(part['source'])}, with weight {part['weight']:g}")
        for split in SPLITS:
            counts = Counter(part[split])
            if split == "train" and "stream" in part:
                note(f"  train: a first shard of {counts['tokens']:,} tokens, of about {part['stream']['tokens']:,}")
                continue
            facts = [f"{counts[key]:,} {key}" for key in ("tokens", "documents", "chars", "unknown") if counts[key]]
            note(f"  {split}: {', '.join(facts) or 'none'}")
        counts = Counter(part["train"]) + Counter(part["val"])
        left_out = part["left_out"] | {"chats that the template refused": counts["chats_refused"]}
        left_out["late chats with answers that must not be learned"] = 0 if part["row"] else counts["chats_dropped"]
        if any(left_out.values()):
            note(f"  left out: {', '.join(f'{count:,} {reason}' for reason, count in left_out.items() if count)}")
        if part["row"]:
            whole, cut, dropped = counts["chats_whole"], counts["chats_cut"], counts["chats_dropped"]
            padding = counts["padding"] / (counts["padding"] + counts["tokens"])
            note(f"  chats: {whole:,} whole, {cut:,} cut, {dropped:,} dropped; {padding:.1%} padding")
            if cut + dropped > whole / 4:
                warn(f"many chats are longer than block_size={part['row'] - 1}, and lose their ends. Raise it.")
        if counts["chats_as_text"]:
            cure = "To train on their answers alone, make them a source of their own in a mixture."
            warn(f"{counts['chats_as_text']:,} chats came after much plain text, and are trained on as such. {cure}")
