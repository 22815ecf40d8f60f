"""Decides whether enough of a file's text has been read. If not, it stops with advice, and otherwise names the rest."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from harness.encoding import Unusable
from harness.errors import UserError
from prepare.readers.advice import advise, field_names
from prepare.readers.fields import NAMES, Fields
from prepare.readers.ledger import REAL_SHARE, Ledger, Taken
from prepare.readers.notes import Notes
from prepare.readers.records import Record
from prepare.readers.tables import takes_turns
from prepare.readers.values import dotted, snake
from prepare.sources import File

SAMPLE_CHARS = 2**18  # a file is first judged after this much of its text, or these many rows
SAMPLE_ROWS = 1000
EXAMPLES = 20  # advice is based on this many of the first rows, and about as many more that have unread text
MOST_COMPRESSION = 20  # the most characters that one stored byte is taken to hold
SIDE_NAMES = set(f"definition {NAMES['prompt']} {NAMES['choices']} {NAMES['answer']}".split())
SETTINGS_CHARS = 1000  # a lone object with less text than this is a file of settings


class NoFields(Unusable):
    """None of a file's records has a field that we know."""

    def __init__(self, message: str, is_corpus: bool) -> None:
        super().__init__(message)
        self.is_corpus = is_corpus  # it holds real text, unlike a file of settings such as package.json


class Audit:
    """Checks that one pass over one file reads enough of its text.

    A user who gave --fields or --text_field has chosen what to read, so the rest only gets a note.
    """

    def __init__(self, file: File, fields: Fields, notes: Notes, may_leave_text: bool) -> None:
        self.file = file
        self.fields = fields
        self.notes = notes
        self.may_leave_text = may_leave_text or fields.is_chosen
        self.ledger = Ledger(fields.paths("unused"))
        self.from_start = True  # False if the pass skips the file's first rows

        self.rows = 0
        self.documents = 0
        self.has_texts = False
        self.is_judged = False
        self.known = 0  # records with a field that we know
        self.unknown = 0
        self.one_sided: Counter[str] = Counter()  # rows in which a field named as a prompt or an answer is unread
        self.examples: list[Any] = []
        self.noted = 0  # how many unread fields have been named in a note
        self.unseen = fields.record_paths  # the named fields that no record has had so far

    def pass_over(self, stored_bytes: int) -> None:
        """Counts the skipped start of a file as read, so that a resumed stream is not judged by the rest alone."""
        self.from_start = False
        self.ledger.read += MOST_COMPRESSION * stored_bytes

    @property
    def has_sample(self) -> bool:
        """Whether enough of the file has been read to judge it."""
        return self.rows >= SAMPLE_ROWS or (self.known > 0 and self.ledger.read + self.ledger.unread >= SAMPLE_CHARS)

    def enter(self, row: Any, records: list[Record], taken: Taken, documents: Sequence[object]) -> None:
        """Counts a row, once its records have been read."""
        is_early = len(self.examples) < EXAMPLES and self.ledger.read + self.ledger.unread < SAMPLE_CHARS
        is_text = bool(documents) and isinstance(documents[0], str)
        unread = self.ledger.enter(row, taken, is_chat=bool(documents) and not is_text)
        if is_early or (unread and len(self.examples) < 2 * EXAMPLES):
            self.examples.append(row)
        if unread:
            self.one_sided.update({snake(path[0]) for path in unread if path} & SIDE_NAMES)

        self.rows += 1
        self.documents += len(documents)
        self.has_texts |= is_text
        for record in records:
            if record.parts:
                self.known += 1
            elif isinstance(record.value, dict):
                self.unknown += 1
            if self.unseen:
                self.unseen = record.lacks(self.unseen)
        for remark in taken.remarks:
            self.notes.once(self.file.name, remark)

    def judge(self) -> None:
        """Raises if no record has a field that we know, or too much text is unread. Less is named in a note."""
        if self.unknown and not self.known and self.from_start:
            raise self.no_fields_error()
        if not self.may_leave_text:
            self.check_share()
            if not self.is_judged and self.from_start:
                self.check_sides()
        self.is_judged = True
        if self.noted < len(self.ledger.to_mention):
            self.noted = len(self.ledger.to_mention)
            self.notes.on_unused(self.file.name, [dotted(path) for path in self.ledger.to_mention])

    def check_share(self) -> None:
        share = self.ledger.unread_share
        if share > REAL_SHARE:
            paths = [dotted(path) for path, _ in self.ledger.by_path.most_common(5)]
            problem = f"has {share:.0%} of its text in {', '.join(paths) or 'fields'}, which nothing reads"
            raise UserError(self.message(problem, may_do_without=paths))

    def check_sides(self) -> None:
        """Raises if most rows have an unread prompt or answer, however short, or if turns are read as plain texts."""
        names = [name for name, rows in self.one_sided.items() if 2 * rows > self.rows]
        if names:
            raise UserError(self.message(f"has text in {', '.join(names)}, which nothing reads", may_do_without=names))
        if self.has_texts and takes_turns(self.examples):
            raise UserError(self.message("has rows that may be the turns of conversations"))

    def finish(self) -> None:
        """Judges the whole file, at its end."""
        self.judge()
        # A field of --fields that no record has is misspelled, unless it belongs to another file of the same folder.
        if self.unseen and self.known and self.file.named and self.from_start and self.fields.is_chosen:
            raise UserError(self.message(f"has no field {self.unseen[0]}"))
        if self.known and not self.documents and self.ledger.read and self.file.named and not self.may_leave_text:
            raise UserError(self.message("has no text, and no chat with both a question and an answer to learn"))

    def no_fields_error(self) -> NoFields:
        asked_for = self.fields.text_field or self.fields.value
        missing = f"field for {asked_for}" if asked_for else "text or chat field"
        message = self.message(f"has no {missing}; its fields are: {field_names(self.examples)}")
        has_text = self.ledger.unread > (SETTINGS_CHARS if self.rows == 1 else 0)
        return NoFields(message, is_corpus=has_text and not self.may_leave_text)

    def message(self, problem: str, may_do_without: Sequence[str] = ()) -> str:
        advice = advise(self.examples, may_do_without, among_others=not self.file.named)
        return f"{self.file.name} {problem}.\n{advice}"
