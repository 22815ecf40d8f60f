"""Reads files as documents: texts and chats in a fixed order, with a count of everything that is left out."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO, TypeVar

from harness.encoding import Unusable, check_encoding
from harness.errors import UserError
from harness.files import Json
from prepare.readers.contents import Contents
from prepare.readers.fields import field_names, lower_keys, wanted_columns
from prepare.readers.formats import Broken, Row
from prepare.readers.messages import Message
from prepare.readers.notes import Notes
from prepare.readers.parts import Empty, NoField
from prepare.readers.records import read_record, unwrap
from prepare.readers.text import pieces, split_documents
from prepare.sources import File
from prepare.sources.download import Downloader
from prepare.sources.find import list_files

MAX_FIELDLESS = 1000  # a file whose first records all lack a usable field is taken to have none
FIELDLESS = "records with no text field"
MAX_LISTED_FIELDS = 40  # in an error message
T = TypeVar("T")


@dataclass(slots=True)
class Document:
    text: str = ""
    messages: list[Message] | None = None  # a chat has these in place of text
    more: bool = False  # a piece of a long text file: the next item goes on with the same document
    where: str = ""  # file and line
    cursor: tuple[int, int] = (0, 0)  # file and item; `documents(start=cursor)` yields this one first
    progress: int = 0  # about how many stored bytes of all the files have been read


@dataclass
class FileVisit:
    """Where one file stands in a pass over the source."""

    index: int  # among the source's files
    skip: int  # how many of its items lie before the cursor that the pass started at
    bytes_before: int  # the stored size of the files before it
    left_out: Counter[str]  # the whole pass's counts, which this file adds to


@dataclass(eq=False)
class Reader:
    """Reads the documents of some files, as often as asked. Most options are the settings of the same names."""

    files: Sequence[File]
    _: KW_ONLY
    text_field: str | None = None
    encoding: str | None = None
    on_bad_record: str = "error"
    cache_dir: Path | None = None
    patience: float = 600.0
    fields: Sequence[str] = ()
    special_tokens: bool = False

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        self.left_out: Counter[str] = Counter()  # by reason, in the latest pass
        self.sizes = {file: file.size for file in self.files if file.size is not None}
        self.notes = Notes()
        self.downloader = Downloader(self.cache_dir, self.patience)

    def documents(self, start: tuple[int, int] = (0, 0)) -> Iterator[Document]:
        """Returns the documents from the cursor `start` on."""
        return self.read_files(self.file_documents, start)

    def read_files(
        self, read: Callable[[Contents, FileVisit], Iterator[T]], start: tuple[int, int] = (0, 0)
    ) -> Iterator[T]:
        """Yields what `read` makes of each file. An unusable file is left out, unless the user named it."""
        first_file, first_item = start
        left_out: Counter[str] = Counter()
        self.left_out = left_out
        bytes_before = sum(self.size_of(file) for file in self.files[:first_file])
        found_any = False
        refusals = []
        for index in range(first_file, len(self.files)):
            file = self.files[index]
            skip = first_item if index == first_file else 0
            bytes_read = 0
            try:
                with self.contents(file) as contents:
                    for item in read(contents, FileVisit(index, skip, bytes_before, left_out)):
                        found_any = True
                        yield item
                    bytes_read = contents.position
            except Unusable as error:
                if file.named:
                    raise
                left_out["files of no usable kind"] += 1
                if not file.paperwork:
                    refusals.append(str(error))
                self.notes.on_file(f"left out: {str(error).splitlines()[0]}")
            bytes_before += self.sizes.get(file) or bytes_read
        if not found_any and first_file == first_item == 0:
            raise self.nothing_read_error(left_out, refusals)

    def open(self, file: File) -> BinaryIO:
        """Returns a stream of the file's stored bytes. A remote file's size is learned on the way."""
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
        """Returns the file's stored size, or 0 if its server does not tell it."""
        if file not in self.sizes:
            self.open(file).close()
        return self.sizes.get(file, 0)

    @contextmanager
    def contents(self, file: File) -> Iterator[Contents]:
        if file.paperwork:
            raise Unusable(f"{file.name} is paperwork or a cache, beside records.\nName it to have it read.")
        with (
            self.open(file) as stream,
            Contents(file, stream, self.encoding, self.notes.on_file, self.cache_dir) as contents,
        ):
            yield contents

    def file_documents(self, contents: Contents, visit: FileVisit) -> Iterator[Document]:
        if contents.format == "text":
            return self.text_documents(contents, visit)
        return self.record_documents(contents, visit)

    def text_documents(self, contents: Contents, visit: FileVisit) -> Iterator[Document]:
        """Yields a text file in pieces. Each is held back until it is known whether more follows."""
        text_pieces = pieces(contents.window)
        if self.special_tokens:
            text_pieces = split_documents(text_pieces)
        held = None
        for item, piece in enumerate(text_pieces):
            if held and item > visit.skip:
                yield held
            held = Document(
                text=piece.text,
                more=not piece.ends_document,
                where=contents.where(piece.line),
                cursor=(visit.index, item),
                progress=visit.bytes_before + contents.position,
            )
        if held is None or (item == 0 and held.text.isspace()):
            visit.left_out["empty files"] += 1
        elif item >= visit.skip:
            yield replace(held, more=False)

    def records(self, contents: Contents, skip: int) -> Iterator[Row]:
        """Returns a file's records after the first `skip`, each with its line or row number."""
        text_field = self.text_field or None
        fields = tuple(self.fields)
        wanted = partial(wanted_columns, text_field=text_field, fields=fields)
        rows = contents.rows(wanted, skip)
        if contents.format == "json":
            rows = unwrap_rows(rows, text_field, fields)
        if contents.format in ("json", "csv"):  # the others have skipped by themselves
            rows = islice(rows, skip, None)
        return rows

    def record_documents(self, contents: Contents, visit: FileVisit) -> Iterator[Document]:
        """Yields a text or a chat for each record that holds one, and counts the rest."""
        text_field = self.text_field or None
        fields = tuple(self.fields)
        is_empty = visit.skip == 0
        has_usable_field = visit.skip > 0  # a cursor only ever points into a file that has one
        fieldless = 0
        seen_fields: dict[str, None] = {}  # an ordered set, for the error if none of them is usable

        for item, (number, record) in enumerate(self.records(contents, visit.skip), visit.skip):
            is_empty = False
            used: dict[str, str] = {}
            try:
                content = read_record(record, text_field, fields, used)
            except UserError as error:  # it can be read in more than one way, and only the user can say which
                raise UserError(f"{contents.where(number)}: {error}") from None
            except Empty as empty:
                has_usable_field = True
                visit.left_out[empty.reason] += 1
            except NoField:
                fieldless += 1
                visit.left_out[FIELDLESS] += 1
                if not has_usable_field:
                    seen_fields.update(dict.fromkeys([*contents.columns, *field_names(record)]))
                    if fieldless == MAX_FIELDLESS:
                        break
            except Broken as broken:
                if self.on_bad_record != "skip":
                    cure = "Fix the record, or pass --on_bad_record=skip."
                    raise UserError(f"{contents.where(number)}: {broken.cause}.\n{cure}") from None
                visit.left_out["broken records"] += 1
            else:
                has_usable_field = True
                self.notes.on_record(contents, record, used)
                where = contents.where(number)
                cursor = (visit.index, item)
                progress = visit.bytes_before + contents.position
                if isinstance(content, str):
                    yield Document(text=content, where=where, cursor=cursor, progress=progress)
                else:
                    yield Document(messages=content, where=where, cursor=cursor, progress=progress)

        if fieldless and not has_usable_field:
            visit.left_out -= Counter({FIELDLESS: fieldless})  # it counts as one file, not as records
            raise self.no_field_error(contents.file, list(seen_fields))
        if is_empty:
            visit.left_out["empty files"] += 1

    def no_field_error(self, file: File, seen_fields: list[str]) -> Unusable:
        asked_for = self.text_field or ",".join(self.fields)
        missing = f"field for {asked_for}" if asked_for else "text or chat field"
        listed = ", ".join(seen_fields[:MAX_LISTED_FIELDS])
        if len(seen_fields) > MAX_LISTED_FIELDS:
            listed += ", ..."
        cure = "Pass --text_field=NAME, or for chats --fields=prompt=NAME,answer=NAME or --fields=messages=NAME."
        return Unusable(f"{file.name} has no {missing}; its fields are: {listed or 'none'}.\n{cure}")

    def nothing_read_error(self, left_out: Counter[str], refusals: list[str]) -> UserError:
        """Returns the error for a source with no documents. It quotes the refusal that a flag is likeliest to cure."""
        what = self.files[0].name if len(self.files) == 1 else f"the {len(self.files)} files of the source"
        counts = ", ".join(f"{reason}: {count}" for reason, count in left_out.items())
        why = max(refusals, key=lambda refusal: "--text_field" in refusal, default="Point --source at some text.")
        return UserError(f"nothing to read in {what} ({counts or 'no records'}).\n{why}")


def unwrap_rows(rows: Iterator[Row], text_field: str | None, fields: tuple[str, ...]) -> Iterator[Row]:
    """Yields the records inside each JSON value, under that value's line number."""
    for number, value in rows:
        for record in unwrap(value, text_field, fields):
            yield number, record


def read_text(
    source: str,
    *,
    encoding: str | None = None,
    cache_dir: Path | None = None,
    text_field: str | None = None,
    limit: int | None = None,
) -> str:
    """Returns a source's documents joined by blank lines, up to `limit` characters. A chat gives its turns' text."""
    reader = Reader(list_files(source), encoding=encoding, cache_dir=cache_dir, text_field=text_field)
    parts = []
    length = 0
    gap = ""
    for document in reader.documents():
        text = document.text
        if document.messages:
            text = "\n\n".join(turn["content"] for turn in document.messages)
        parts.append(gap + text)
        length += len(gap) + len(text)
        if limit is not None and length >= limit:
            break
        gap = "" if document.more else "\n\n"
    return "".join(parts)[:limit]


def read_records(
    source: str, *, encoding: str | None = None, cache_dir: Path | None = None
) -> Iterator[tuple[str, Json]]:
    """Returns where each record is from, and the record as it is stored but with its keys in lower case."""
    reader = Reader(list_files(source), encoding=encoding, cache_dir=cache_dir)
    return reader.read_files(lambda contents, visit: raw_records(contents))


def raw_records(contents: Contents) -> Iterator[tuple[str, Json]]:
    if contents.format == "text":  # it counts as one record with no fields
        yield contents.where(1), {}
        return
    for number, value in contents.rows(wanted=lambda columns: []):  # with no choice, every column is read
        where = contents.where(number)
        records = value if isinstance(value, list) else [value]
        for record in records:
            if isinstance(record, Broken):
                raise UserError(f"{where}: {record.cause}.\nFix the record.")
            yield where, lower_keys(record) if isinstance(record, dict) else {}
