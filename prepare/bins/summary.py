"""Tells the user what went into a dataset, and what was left out."""

from collections import Counter
from pathlib import Path

from harness.errors import note, warn
from harness.files import Json
from prepare.bins.split import SPLITS


def summarize(folder: Path, meta: Json, is_new: bool) -> None:
    if not is_new:  # repeat what was said while its files were read
        for entry in meta["parts"]:
            for message in entry.get("notes", []):
                note(message)
    verb = "prepared" if is_new else "found"
    note(f"{verb} {folder} with {meta['tokenizer']} ({meta['vocab_size']:,} entries)")
    for entry in meta["parts"]:
        if len(meta["parts"]) > 1:
            note(f"  {', '.join(entry['source'])}, with weight {entry['weight']:g}")
        for split in SPLITS:
            note(f"  {split}: {describe_split(entry, split)}")
        counts = Counter(entry["train"]) + Counter(entry["val"])
        report_left_out(entry, counts)
        report_chats(entry["row"], counts)


def list_counts(counts: dict[str, int]) -> str:
    """Returns the counts above 0, as in "1,200 tokens, 3 documents"."""
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)


def describe_split(entry: Json, split: str) -> str:
    counts = entry[split]
    if split == "train" and "stream" in entry:
        return f"a first shard of {counts['tokens']:,} tokens, of about {entry['stream']['tokens']:,}"
    shown = {key: counts.get(key, 0) for key in ("tokens", "documents", "chars", "unknown")}
    return list_counts(shown) or "none"


def report_left_out(entry: Json, counts: Counter[str]) -> None:
    left_out = dict(entry["left_out"])
    left_out["chats that the template refused"] = counts["chats_refused"]
    left_out["chats with no answer to learn"] = counts["chats_unanswered"]
    if any(left_out.values()):
        note(f"  left out: {list_counts(left_out)}")


def report_chats(row: int, counts: Counter[str]) -> None:
    if row:
        kinds = {"whole": counts["chats_whole"], "longer than a row, which go on in others": counts["chats_long"]}
        padding = counts["padding"] / (counts["padding"] + counts["tokens"])
        note(f"  chats: {list_counts(kinds)}; {padding:.1%} padding")
    harmed = counts["chats_cut"] + counts["chats_dropped"] + counts["chats_as_text"]
    if harmed:
        cure = "`python -m prepare --overwrite` keeps them whole"
        warn(f"an earlier release cut, dropped or took as plain text {harmed:,} chats here; {cure}")
