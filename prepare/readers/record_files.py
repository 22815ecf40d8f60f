"""Reads a file of rows as texts and chats. They are held back until the audit has accepted the file's start."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

from harness.errors import UserError
from prepare.readers.advice import cures_for, cures_of, list_cures
from prepare.readers.audit import Audit
from prepare.readers.contents import Contents
from prepare.readers.fields import Fields, wanted_columns
from prepare.readers.formats import Broken, Row, Unclear
from prepare.readers.ledger import Taken
from prepare.readers.notes import Notes
from prepare.readers.parts import Empty, read_record
from prepare.readers.records import Record, find_records
from prepare.readers.tables import as_rows, grouped
from prepare.readers.turns import Message


@dataclass(slots=True)
class Item:
    """A text or a chat, and its place in the file."""

    content: str | list[Message]
    index: int  # among the file's records
    number: int  # its line or row
    position: int  # stored bytes read so far


def open_rows(contents: Contents, fields: Fields, skip: int) -> tuple[Fields, int, Iterator[Row]]:
    """Returns the fields to read a file by, the number of records that its format could skip, and the rows after."""
    row_is_record = contents.is_columnar and not fields.paths("records") and not fields.paths("group")
    skipped = skip if row_is_record else 0
    wanted = partial(wanted_columns, fields=fields)
    rows = contents.rows(wanted, skipped, only_wanted="text" in fields.named and not fields.inner_paths)
    first = list(islice(rows, 2 if contents.format == "json" else 1))  # a lone JSON object may be a whole table
    rows = chain(first, rows)

    if contents.format == "json" and first and isinstance(first[0][1], dict):
        number, value = first[0]
        fields = fields.for_shape(list(value))
        table = as_rows(value) if len(first) == 1 and not fields.paths("records") else []
        if table:
            rows = ((number, row) for row in table)
    if fields.paths("group"):
        rows = grouped(rows, fields.paths("group")[0], contents.file.name)
    return fields, skipped, rows


def next_rows(rows: Iterator[Row]) -> list[Any]:
    """Returns a few more rows to base advice on. It stops at an error, which would hide the one being reported."""
    more = []
    with suppress(UserError):
        for _, row in islice(rows, 10):
            more.append(row)
    return more


class RecordFile:
    """One pass over a file of rows, from the record number `skip` on."""

    def __init__(self, contents: Contents, fields: Fields, notes: Notes, skip: int) -> None:
        self.contents = contents
        self.fields = fields
        self.notes = notes
        self.skip = skip
        self.left_out: Counter[str] = Counter()  # records, by reason

    def items(self, skips_broken: bool, may_leave_text: bool) -> Iterator[Item]:
        """Yields the texts and chats. In JSON and CSV, the skipped records are still read and audited."""
        fields, index, rows = open_rows(self.contents, self.fields, self.skip)
        self.notes.on_unused(self.contents.file.name, self.contents.unloaded)
        audit = Audit(self.contents.file, fields, self.notes, may_leave_text)
        if index:
            audit.pass_over(self.contents.position)
        held = []
        for number, row in rows:
            taken = Taken()
            records = find_records(row, fields, taken, looks_inside=self.contents.format == "json")
            documents = []
            for record in records:
                content = None
                try:
                    content = self.read(record, taken)
                except Unclear as unclear:
                    raise self.unclear_error(unclear, number, [row, *audit.examples, *next_rows(rows)]) from None
                except Broken as broken:
                    if not skips_broken and index >= self.skip:
                        raise self.broken_error(broken, number, [row, *audit.examples, *next_rows(rows)]) from None
                    taken.leave(record.value)
                    self.left_out["broken records"] += 1
                if content:
                    documents.append(content)
                    if index >= self.skip:
                        held.append(Item(content, index, number, self.contents.position))
                index += 1
            audit.enter(row, records, taken, documents)
            if audit.has_sample:
                audit.judge()
                yield from held
                held.clear()
        if index == 0:
            self.left_out["empty files"] += 1
        audit.finish()
        yield from held

    def read(self, record: Record, taken: Taken) -> str | list[Message] | None:
        """Returns a record's text or chat. One with nothing to learn is counted."""
        if record.parts:
            self.notes.on_reading(self.contents.file.name, record.parts)
        try:
            return read_record(record, taken)
        except Empty as empty:
            self.left_out[empty.reason] += 1
            return None

    def unclear_error(self, unclear: Unclear, number: int, rows: list[Any]) -> UserError:
        cures = cures_of(unclear, self.fields, rows) or cures_for(rows)
        return UserError(f"{self.contents.where(number)}: {unclear.cause}.\n{list_cures(cures)}")

    def broken_error(self, broken: Broken, number: int, rows: list[Any]) -> UserError:
        """Returns the error for the first of these rows, with advice in case it only has an unknown shape."""
        message = f"{self.contents.where(number)}: {broken.cause}.\nFix the record, or pass --on_bad_record=skip."
        cures = cures_for(rows) if broken.may_be_sound and isinstance(rows[0], dict | list) else {}
        if cures:
            message += f"\nOr is it sound? {list_cures(cures)}"
        return UserError(message)
