"""Tells the user how their files are being read, without saying anything twice."""

import re

from harness.errors import note
from harness.files import Json
from prepare.readers.contents import Contents
from prepare.readers.fields import NAMES, key_of
from prepare.readers.messages import has_text

MAX_FILE_NOTES = 20  # the counts of what is left out go on after these
MAX_REMEMBERED = 1000  # shapes of record, and names of fields; in some files every record has its own
IDENTIFIER = re.compile(r"(^|[_ ])(id|uuid|hash)$", re.IGNORECASE)  # such a field has letters, but no text


def describe_reading(used: dict[str, str]) -> str:
    """Returns a phrase such as "context + question as the prompt, answer as the answer"."""
    phrases = []
    for part in NAMES:
        keys = [key for key in used if used[key] == part]
        if keys:
            phrases.append(f"{' + '.join(keys)} as the {part}")
    return ", ".join(phrases)


def unread_fields(record: Json, columns: dict[str, str], used: dict[str, str]) -> list[str]:
    """Returns the fields that became no part of the document, apart from identifiers."""
    read = {key_of(path, list(record)) for path, part in used.items() if part}
    text_columns = [name for name, column_type in columns.items() if "string" in column_type]
    in_turns = [name for name, part in used.items() if not part]
    fields = dict.fromkeys(list(record) + text_columns + in_turns)
    unread = [name for name in fields if name not in read]
    return [name for name in unread if not IDENTIFIER.search(name)]


class Notes:
    """Prints the notes on one source, and remembers what has been said."""

    def __init__(self) -> None:
        self.said: list[str] = []  # the bins keep these, for the runs that find them prepared
        self.file_notes: set[str] = set()
        self.reported: set[str] = set()  # the readings that were described, and the unused fields that were named
        self.unread_by_shape: dict[tuple[object, ...], list[str]] = {}

    def say(self, message: str) -> None:
        self.said.append(message)
        note(message)

    def on_file(self, message: str) -> None:
        """Prints a note on a single file, unless there have been too many."""
        if message in self.file_notes or len(self.file_notes) > MAX_FILE_NOTES:
            return
        self.file_notes.add(message)
        if len(self.file_notes) <= MAX_FILE_NOTES:
            self.say(message)
        else:
            self.say("(further notes on single files are not shown)")

    def on_record(self, contents: Contents, record: Json, used: dict[str, str]) -> None:
        """Says what each field became, and names every field with text in it that became nothing.

        `used` gives the part that each field was read as, or "" for a field of a turn that was not read.
        """
        shape = tuple(contents.columns) + tuple(record) + tuple(used.items())
        unread = self.unread_by_shape.get(shape)
        if unread is None:
            unread = unread_fields(record, contents.columns, used)
            if len(self.unread_by_shape) < MAX_REMEMBERED:
                self.unread_by_shape[shape] = unread
            reading = describe_reading(used)
            if reading not in self.reported:
                self.reported.add(reading)
                self.say(f"{contents.file.name}: reading {reading}")

        unused = []
        for name in unread:
            if name in self.reported:
                continue
            if name not in record or has_text(record[name]):  # a column that was never loaded may hold text
                unused.append(name)
        if unused and len(self.reported) < MAX_REMEMBERED:
            self.reported.update(unused)
            is_text = "text" in used.values()  # a text's other fields are seldom more than its source
            prefix = "" if is_text else "warning: "
            self.say(f"{prefix}{contents.file.name}: text left unused in {', '.join(unused)} (--fields can map it)")
