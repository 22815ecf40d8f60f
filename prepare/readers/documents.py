"""Reads files as documents: texts and chats in a fixed order, with a count of everything that is left out."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import BinaryIO, TypeVar

from harness.encoding import Unusable, check_encoding
from harness.errors import UserError
from harness.files import Json
from prepare.readers.audit import NoFields
from prepare.readers.contents import Contents
from prepare.readers.fields import parse_fields
from prepare.readers.formats import Broken
from prepare.readers.ledger import REAL_SHARE
from prepare.readers.notes import Notes
from prepare.readers.record_files import RecordFile
from prepare.readers.text import pieces, split_documents
from prepare.readers.turns import Message
from prepare.sources import File
from prepare.sources.download import Downloader
from prepare.sources.find import list_files

MOST_UNKNOWN = 2**20  # the most stored bytes of a folder's files that are left out for having no known field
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
    patience: float = 600.0  # seconds for which a failing download is retried
    fields: Sequence[str] = ()
    may_leave_text: bool = False  # too much unread text gets a note, and not an error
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
        """Yields what `read` makes of each file. An unusable file is left out, unless the user named it.

        Files with text but no known field are left out only up to REAL_SHARE of the source, and MOST_UNKNOWN bytes.
        """
        first_file, first_item = start
        left_out: Counter[str] = Counter()
        self.left_out = left_out
        bytes_before = sum(self.size_of(file) for file in self.files[:first_file])
        found_any = False
        refusals = []
        unknown_room = min(REAL_SHARE * sum(self.sizes.values()), MOST_UNKNOWN)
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
                if isinstance(error, NoFields) and error.is_corpus:
                    unknown_room -= self.sizes.get(file, 0)
                if file.named or unknown_room < 0:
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

    def record_documents(self, contents: Contents, visit: FileVisit) -> Iterator[Document]:
        """Yields a text or a chat for each record that holds one, and counts the rest."""
        fields = parse_fields(self.fields, self.text_field)
        file = RecordFile(contents, fields, self.notes, visit.skip)
        for item in file.items(self.on_bad_record == "skip", self.may_leave_text):
            if file.left_out:  # counted as we go, since the pass may end before the file does
                visit.left_out.update(file.left_out)
                file.left_out.clear()
            where = contents.where(item.number)
            cursor = (visit.index, item.index)
            progress = visit.bytes_before + item.position
            if isinstance(item.content, str):
                yield Document(text=item.content, where=where, cursor=cursor, progress=progress)
            else:
                yield Document(messages=item.content, where=where, cursor=cursor, progress=progress)
        visit.left_out.update(file.left_out)

    def nothing_read_error(self, left_out: Counter[str], refusals: list[str]) -> UserError:
        """Returns the error for a source with no documents. It quotes the refusal that a flag is likeliest to cure."""
        what = self.files[0].name if len(self.files) == 1 else f"the {len(self.files)} files of the source"
        counts = ", ".join(f"{reason}: {count}" for reason, count in left_out.items())
        why = max(refusals, key=lambda refusal: "--text_field" in refusal, default="Point --source at some text.")
        return UserError(f"nothing to read in {what} ({counts or 'no records'}).\n{why}")


def read_text(reader: Reader, limit: int | None = None) -> str:
    """Returns a source's documents joined by blank lines, up to `limit` characters. A chat gives its turns' text."""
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
            fields = record.items() if isinstance(record, dict) else ()
            yield where, {key.strip().lower(): item for key, item in fields}
