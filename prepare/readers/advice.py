"""Shows the shape of a file that cannot be read whole as it is, and values of --fields that have been tried on it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from harness.errors import UserError
from prepare.readers.fields import Fields
from prepare.readers.formats import Broken, Unclear
from prepare.readers.ledger import Ledger, Taken
from prepare.readers.parts import Empty, read_record
from prepare.readers.proposals import all_proposals
from prepare.readers.records import find_records
from prepare.readers.shape import Shape, sample_of, shape_of
from prepare.readers.tables import grouped
from prepare.readers.turns import Message
from prepare.readers.values import dotted

MOST_SHOWN = 25  # fields
MOST_OFFERED = 3  # values of --fields

Cures = dict[str, str]  # what each value of --fields does


def advise(rows: list[Any], unread: Sequence[str], among_others: bool) -> str:
    """Returns the fields of these rows, and the ways to read them. One way is to do without the `unread` fields."""
    rows = sample_of(rows)
    cures = cures_for(rows)
    if among_others:  # --fields applies to all of a folder's files
        cures = {with_usual_text(value): effect for value, effect in cures.items()}
    without = Fields(f"unused={'+'.join(unread)}")
    if unread and try_fields(without, rows).documents:
        cures[without.value] = "reads the rest as it is"
    return f"{describe(shape_of(rows))}\n{list_cures(cures)}"


def with_usual_text(value: str) -> str:
    """Returns a value such as text=body as text=body+text, so that files with a `text` field are still read."""
    paths = Fields(value).paths("text")
    return f"{value}+text" if paths and "text" not in paths else value


def field_names(rows: list[Any]) -> str:
    names = dict.fromkeys(path[0][:40] for path in shape_of(sample_of(rows)).values if path)
    return ", ".join(list(names)[:MOST_SHOWN]) or "none"


def describe(shape: Shape) -> str:
    """Returns a line for each field, with its share of the text and an example."""
    total = max(1, shape.chars(()))
    paths = sorted(shape.values, key=shape.chars, reverse=True)[:MOST_SHOWN]
    width = max((len(dotted(path)[:60]) for path in paths), default=0)
    lines = ["Its fields, with their shares of the text in the rows that were looked at:"]
    for path in shape.values:
        if path in paths:
            example = next(filter(None, shape.values[path]), shape.values[path][0])
            lines.append(f"  {dotted(path)[:60]:{width}}  {shape.chars(path) / total:4.0%}  {quoted(example)}")
    if len(shape.values) > len(paths):
        lines.append("  ...")
    return "\n".join(lines)


def list_cures(cures: Cures) -> str:
    if not cures:
        return "docs/data.md says how --fields and --text_field describe a file."
    lines = ["Say what to learn, by one of these or by a --fields or --text_field of your own (docs/data.md):"]
    for value, effect in cures.items():
        lines += [f"  --fields={value}", f"      {effect}"]
    return "\n".join(lines)


def quoted(value: Any) -> str:
    if isinstance(value, str) and len(value) > 50:
        value = value[:47] + "..."
    return json.dumps(value, ensure_ascii=False, default=str)[:70]


def cures_of(unclear: Unclear, fields: Fields, rows: list[Any]) -> Cures:
    """Returns those of an unclear record's own cures that work on these rows, as values of --fields."""
    rows = sample_of(rows)
    cures = {}
    for entry, effect in unclear.cures.items():
        trial = try_fields(Fields(fields.with_entry(entry)), rows)
        if trial.documents:
            cures[trial.value] = effect
    return cures


def cures_for(rows: list[Any]) -> Cures:
    """Returns the likeliest values that read these rows, each of which reads them differently."""
    rows = sample_of(rows)
    trials = []
    for rank, entries in all_proposals(shape_of(rows), is_one_row=len(rows) == 1):
        trial = try_fields(Fields(",".join(entries)), rows)
        if trial.documents:
            trials.append(replace(trial, rank=rank))
    distinct: dict[str, Trial] = {}  # the shortest value for each set of documents
    for trial in sorted(trials, key=Trial.order):
        learned = repr(trial.documents)
        if learned not in distinct or len(trial.value) < len(distinct[learned].value):
            distinct[learned] = trial
    return {trial.value: trial.effect() for trial in list(distinct.values())[:MOST_OFFERED]}


@dataclass
class Trial:
    """What one value of --fields makes of the rows."""

    value: str
    documents: list[str | list[Message]]
    ledger: Ledger
    rank: int = 0  # of its proposal

    def order(self) -> tuple[bool, int, float]:
        """Returns a key to sort by: first those that read most of the text, then the likeliest, then the fullest."""
        share = self.ledger.unread_share
        return share > 0.5, self.rank, round(share, 2)

    def effect(self) -> str:
        first = self.documents[0]
        if isinstance(first, str):
            effect = f"learns texts such as {quoted(first)}"
        else:
            index = next(i for i, turn in enumerate(first) if turn["role"] == "assistant")
            effect = f"learns {quoted(first[index]['content'])} after {quoted(first[index - 1]['content'])}"
        unread = [dotted(path) for path, _ in self.ledger.by_path.most_common(3)]
        return f"{effect}, and leaves out {', '.join(unread)}" if unread else effect


def try_fields(fields: Fields, rows: list[Any]) -> Trial:
    """Returns what the rows give with these fields, or no documents if that is an error.

    It is a dry run of RecordFile's loop, which it cannot call: that one prints notes, and asks for advice on an error.
    """
    trial = Trial(fields.value, [], Ledger())
    failed = Trial(fields.value, [], Ledger())
    unseen = fields.record_paths  # the named fields that no record has had so far
    if rows and isinstance(rows[0], dict):
        fields = fields.for_shape(list(rows[0]))
    try:
        if fields.paths("group"):
            rows = [row for _, row in grouped(enumerate(rows), fields.paths("group")[0], "")]
        for row in rows:
            taken = Taken()
            for record in find_records(row, fields, taken, looks_inside=True):
                unseen = record.lacks(unseen)
                with suppress(Empty):
                    trial.documents.append(read_record(record, taken))
            trial.ledger.enter(row, taken, is_chat=True)
    except (Broken, UserError):
        return failed
    except Unclear as unclear:  # try again, with its last cure added
        entry = list(unclear.cures)[-1]
        if fields.with_entry(entry) == fields.value:
            return failed
        return try_fields(Fields(fields.with_entry(entry)), rows)
    return failed if unseen else trial
