"""Files in, documents out: texts and chats in a fixed order, with a count of everything that is left out."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from harness.encoding import Unusable, check_encoding
from harness.errors import UserError, note, warn
from prepare.readers.contents import Contents
from prepare.readers.fields import NAMES, key_of, wanted_columns
from prepare.readers.formats import Broken, Row
from prepare.readers.legacy import legacy_chat, legacy_record
from prepare.readers.messages import Message, has_text, lower_keys
from prepare.readers.records import Ambiguous, Empty, NoField, field_names, read_record, unwrap
from prepare.readers.text import pieces, separated
from prepare.sources import File
from prepare.sources.download import Downloader
from prepare.sources.find import list_files

SEARCH = 1000  # a file whose first records all lack a usable field is taken to have none
IDENTIFIER = re.compile(r"(^|[_ ])(id|uuid|hash)$", re.IGNORECASE)  # letters, but no text
MAX_NOTES = 20  # about single files; the counts in `left_out` go on


@dataclass(slots=True)
class Document:
    text: str = ""
    messages: list[Message] | None = None  # a chat has these in place of text
    more: bool = False  # a piece of a long text file: the next item goes on with the same document
    whole_file: bool = False  # from a plain text file, not from a record
    where: str = ""  # file and line
    cursor: tuple[int, int] = (0, 0)  # file and item; `documents(start=cursor)` yields this one first
    progress: int = 0  # about how many stored bytes of all the files are behind us


class Reader:
    """The documents of some files, as many times as they are asked for."""

    def __init__(
        self,
        files: Sequence[File],
        *,
        text_field: str | None = None,
        encoding: str | None = None,
        on_bad_record: str = "error",
        cache_dir: Path | None = None,
        patience: float = 600.0,
        fields: Sequence[str] = (),
        separators: bool = False,
        legacy: bool = False,
    ) -> None:
        check_encoding(encoding)
        self.files, self.text_field, self.encoding = list(files), text_field or None, encoding
        self.on_bad_record, self.cache_dir, self.patience = on_bad_record, cache_dir, patience
        self.left_out: Counter[str] = Counter()  # by reason, in the latest pass
        self.sizes = {file: file.size for file in files if file.size is not None}
        self.fields, self.separators, self.legacy = tuple(fields), separators, legacy
        self.shapes: dict[tuple[Any, ...], list[str]] = {}  # for each kind of record, the fields that are not read
        self.reported: set[str] = set()
        self.told: set[str] = set()
        self.downloader = Downloader(cache_dir, patience)

    def tell(self, message: str) -> None:
        if message not in self.told and len(self.told) <= MAX_NOTES:
            self.told.add(message)
            note(message if len(self.told) <= MAX_NOTES else "(further notes on single files are not shown)")

    def open(self, file: File) -> BinaryIO:
        if file.url is None:
            try:
                return Path(file.name).open("rb")
            except OSError as error:
                raise UserError(f"cannot read {file.name}: {error.strerror}.\nCheck the file's permissions.") from None
        stream, size = self.downloader.open(file)
        if size is not None:
            self.sizes[file] = size
        return stream

    def size_of(self, file: File) -> int:
        if file not in self.sizes:
            self.open(file).close()
        return self.sizes.get(file, 0)

    @contextmanager
    def contents(self, file: File) -> Iterator[Contents]:
        with self.open(file) as stream, Contents(file, stream, self.encoding, self.tell, self.cache_dir) as contents:
            yield contents

    def documents(self, start: tuple[int, int] = (0, 0)) -> Iterator[Document]:
        left_out = self.left_out = Counter()
        before = sum(map(self.size_of, self.files[: start[0]]))
        found, refusals = False, []
        for index in range(start[0], len(self.files)):
            file, skip, done = self.files[index], start[1] if index == start[0] else 0, 0
            try:
                if file.paperwork:
                    raise Unusable(
                        f"{file.name} is only paperwork or a cache, beside record files.\nName it to have it read."
                    )
                with self.contents(file) as contents:
                    read = self.texts if contents.format == "text" else self.records
                    for document in read(contents, index, skip, before, left_out):
                        found = True
                        yield document
                    done = contents.position
            except Unusable as error:
                if file.named:
                    raise
                left_out["files of no usable kind"] += 1
                refusals += [] if file.paperwork else [str(error)]
                self.tell(f"left out: {str(error).splitlines()[0]}")
            before += self.sizes.get(file) or done
        if not found and tuple(start) == (0, 0):
            raise self.nothing_left(left_out, refusals)

    def nothing_left(self, left_out: Counter[str], refusals: list[str]) -> UserError:
        what = self.files[0].name if len(self.files) == 1 else f"the {len(self.files)} files of the source"
        counts = ", ".join(f"{reason}: {count}" for reason, count in left_out.items()) or "no records"
        why = max(refusals, key=lambda refusal: "--text_field" in refusal, default="Point --source at some text.")
        return UserError(f"nothing to read in {what} ({counts}).\n{why}")

    def texts(
        self, contents: Contents, index: int, skip: int, before: int, left_out: Counter[str]
    ) -> Iterator[Document]:
        held = None  # until we know whether more follows
        items = pieces(contents.window)
        for item, (line, text, ends) in enumerate(
            separated(items) if self.separators else ((*p, False) for p in items)
        ):
            if held and item > skip:
                yield held
            held = Document(text, None, not ends, True, contents.where(line), (index, item), before + contents.position)
        if held is None or (held.cursor[1] == 0 and held.text.isspace()):
            left_out["empty files"] += 1
        elif held.cursor[1] >= skip:
            yield replace(held, more=False)

    def report(self, contents: Contents, record: dict[str, Any], used: dict[str, str]) -> None:
        """Say once what each field became, and name every field with text in it that became nothing."""
        keys = (*contents.columns, *record, *used.items())
        if (unread := self.shapes.get(keys)) is None:
            read = {key_of(path, list(record)) for path, part in used.items() if part}
            columns = [key for key, kind in contents.columns.items() if "string" in kind]
            others = dict.fromkeys([*record, *columns, *(key for key, part in used.items() if not part)])
            unread = [key for key in others if key not in read and not IDENTIFIER.search(key)]
            if len(self.shapes) < SEARCH:
                self.shapes[keys] = unread
            parts = {part: [key for key in used if used[key] == part] for part in NAMES if part in used.values()}
            reading = ", ".join(f"{' + '.join(names)} as the {part}" for part, names in parts.items())
            if reading not in self.reported:
                note(f"{contents.file.name}: reading {reading}")
            self.reported.add(reading)
        unused = unread and [key for key in unread if key not in self.reported and has_text(record.get(key, "unseen"))]
        if unused and len(self.reported) < SEARCH:
            self.reported.update(unused)
            tell = note if "text" in used.values() else warn  # a text's other fields are seldom more than its source
            tell(f"{contents.file.name}: text left unused in {', '.join(unused)} (--fields can map it)")

    def records(
        self, contents: Contents, index: int, skip: int, before: int, left_out: Counter[str]
    ) -> Iterator[Document]:
        text_field, nested = self.text_field, contents.format == "json"
        item = skip - 1 if contents.format == "parquet" else -1
        usable, lacking, fields = skip > 0, 0, dict[str, None]()
        for number, value in contents.rows(partial(wanted_columns, text_field=text_field, fields=self.fields), skip):
            for record in unwrap(value, text_field, self.fields) if nested else (value,):
                item += 1
                if item < skip:
                    continue
                record, used = legacy_record(record, text_field) if self.legacy else record, dict[str, str]()
                try:
                    content = read_record(record, text_field, self.fields, used)
                except Ambiguous as error:
                    raise Ambiguous(f"{contents.where(number)}: {error}") from None
                except Empty as empty:
                    usable = True
                    left_out[empty.reason] += 1
                except NoField:
                    lacking += 1
                    if not usable:
                        fields |= dict.fromkeys([*contents.columns, *field_names(record)])
                        if lacking == SEARCH:
                            raise self.no_field(contents.file, list(fields)) from None
                except Broken as broken:
                    if self.on_bad_record != "skip":
                        cure = "Fix the record, or pass --on_bad_record=skip."
                        raise UserError(f"{contents.where(number)}: {broken.cause}.\n{cure}") from None
                    left_out["broken records"] += 1
                else:
                    usable = True
                    if lacking:
                        left_out["records with no text field"] += lacking
                        lacking = 0
                    self.report(contents, record, used)
                    text, messages = (content, None) if isinstance(content, str) else ("", content)
                    messages = legacy_chat(messages) if messages and self.legacy else messages
                    progress = before + contents.position
                    yield Document(text, messages, False, False, contents.where(number), (index, item), progress)
        if lacking and not usable:
            raise self.no_field(contents.file, list(fields))
        if lacking or item < 0:
            left_out["records with no text field" if lacking else "empty files"] += lacking or 1

    def no_field(self, file: File, fields: list[str]) -> Unusable:
        missing = (
            f"field for {self.text_field or ','.join(self.fields)}"
            if self.text_field or self.fields
            else "text or chat field"
        )
        listed = ", ".join(fields[:40]) + (", ..." if len(fields) > 40 else "")
        return Unusable(
            f"{file.name} has no {missing}; its fields are: {listed or 'none'}.\n"
            "Pass --text_field=NAME, or for chats --fields=prompt=NAME,answer=NAME or --fields=messages=NAME."
        )


def read_text(
    source: str,
    *,
    encoding: str | None = None,
    cache_dir: Path | None = None,
    text_field: str | None = None,
    limit: int | None = None,
) -> str:
    """A source's documents joined by blank lines, up to `limit` characters. A chat gives the text of its turns."""
    reader = Reader(list_files(source), encoding=encoding, cache_dir=cache_dir, text_field=text_field)
    parts, size, gap = [], 0, ""
    for document in reader.documents():
        parts.append(gap + (document.text or "\n\n".join(turn["content"] for turn in document.messages or [])))
        size, gap = size + len(parts[-1]), "" if document.more else "\n\n"
        if limit is not None and size >= limit:
            break
    return "".join(parts)[:limit]


def read_records(
    source: str, *, encoding: str | None = None, cache_dir: Path | None = None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record as it is, with its keys in lower case, and where it is from. A text file is one with no fields."""
    reader = Reader(list_files(source), encoding=encoding, cache_dir=cache_dir)
    for file in (file for file in reader.files if not file.paperwork):
        try:
            with reader.contents(file) as contents:
                rows: Iterable[Row] = [(1, {})] if contents.format == "text" else contents.rows(lambda columns: [])
                for number, value in rows:
                    for record in value if isinstance(value, list) else [value]:
                        if isinstance(record, Broken):
                            raise UserError(f"{contents.where(number)}: {record.cause}.\nFix the record.")
                        yield contents.where(number), lower_keys(record) if isinstance(record, dict) else {}
        except Unusable as error:
            if file.named:
                raise
            reader.tell(f"left out: {str(error).splitlines()[0]}")
