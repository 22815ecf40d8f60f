"""Tells the user how their files are being read, without saying anything twice."""

from harness.errors import note
from prepare.readers.fields import NAMES, Parts, is_chat

MOST_FILE_NOTES = 20  # the counts of what is left out go on after these
MOST_REMARKS = 100  # in some files, every record has fields of its own


class Notes:
    """Prints the notes on one source, and remembers what has been said."""

    def __init__(self) -> None:
        self.said: list[str] = []  # the bins keep these, for the runs that find them prepared
        self.file_notes: set[str] = set()
        self.remarks: set[str] = set()
        self.latest_parts: Parts = {}
        self.unused: set[str] = set()  # the fields that have been named

    def say(self, message: str) -> None:
        self.said.append(message)
        note(message)

    def on_file(self, message: str) -> None:
        """Prints a note on a single file, unless there have been too many."""
        if message in self.file_notes or len(self.file_notes) > MOST_FILE_NOTES:
            return
        self.file_notes.add(message)
        if len(self.file_notes) <= MOST_FILE_NOTES:
            self.say(message)
        else:
            self.say("(further notes on single files are not shown)")

    def once(self, name: str, remark: str) -> None:
        """Prints a remark on the first file that it applies to."""
        if remark not in self.remarks and len(self.remarks) < MOST_REMARKS:
            self.remarks.add(remark)
            self.say(f"{name}: {remark}")

    def on_reading(self, name: str, parts: Parts) -> None:
        """Says what each field is, as in "context + question as the prompt, answer as the answer"."""
        if parts == self.latest_parts:
            return
        self.latest_parts = parts
        shown = [part for part in NAMES if part in parts]
        if is_chat(parts) and "text" in shown:  # what becomes of it depends on each record
            shown.remove("text")
        elif not is_chat(parts):  # a label never drops a text
            shown = ["text"]
        phrases = [f"{' + '.join(parts[part])} as the {part}" for part in shown]
        self.once(name, f"reading {', '.join(phrases)}")

    def on_unused(self, name: str, paths: list[str]) -> None:
        new = [path for path in dict.fromkeys(paths) if path not in self.unused]
        if new and len(self.unused) < 10 * MOST_REMARKS:
            self.unused.update(new)
            self.say(f"{name}: text left unused in {', '.join(new)} (--fields can map it)")
