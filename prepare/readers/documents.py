"""Files in, documents out: texts and chats in a fixed order, with a count of everything that is left out."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from harness.encoding import Unusable, check_encoding
from harness.errors import UserError, note, warn
from prepare.readers.contents import Contents
from prepare.readers.fields import NAMES, key_of, wanted_columns
from prepare.readers.formats import Broken
from prepare.readers.messages import Message, has_text, lower_keys
from prepare.readers.records import Empty, NoField, field_names, legacy_record, read_record, unwrap
from prepare.readers.text import pieces, separated
from prepare.sources import File
from prepare.sources.download import Downloader
from prepare.sources.find import list_files

SEARCH = 1000  # a file whose first records all lack a usable field is taken to have none
IDENTIFIER = re.compile(r"(^|[_ ])(id|uuid|hash)$", re.IGNORECASE)  # letters, but no text
LACKING = "records with no text field"
MAX_NOTES = 20  # about single files; the counts in `left_out` go on


@dataclass(slots=True)
class Document:
    text: str = ""
    messages: list[Message] | None = None  # a chat has these in place of text
    more: bool = False  # a piece of a long text file: the next item goes on with the same document
    where: str = ""  # file and line
    cursor: tuple[int, int] = (0, 0)  # file and item; `documents(start=cursor)` yields this one first
    progress: int = 0  # about how many stored bytes of all the files are behind us


@dataclass(eq=False)
class Reader:
    """The documents of some files, as often as they are asked for. Most options are the settings of their names."""

    files: Sequence[File]
    _: KW_ONLY
    text_field: str | None = None
    encoding: str | None = None
    on_bad_record: str = "error"
    cache_dir: Path | None = None
    patience: float = 600.0
    fields: Sequence[str] = ()
    special_tokens: bool = False
    as_released: bool = False

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        self.left_out: Counter[str] = Counter()  # by reason, in the latest pass
        self.sizes = {file: file.size for file in self.files if file.size is not None}
        self.unread: dict[tuple[Any, ...], list[str]] = {}  # for each kind of record, the fields that are not read
        self.told, self.reported = set[str](), set[str]()  # notes on files; readings and unread fields
        self.downloader = Downloader(self.cache_dir, self.patience)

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

    def documents(self, start: tuple[int, int] = (0, 0), read: Callable[..., Any] | None = None) -> Iterator[Any]:
        """Documents, or else what `read` makes of each file's contents."""
        left_out = self.left_out = Counter()
        before = sum(map(self.size_of, self.files[: start[0]]))
        found, refusals = False, []
        for index in range(start[0], len(self.files)):
            file, skip, done = self.files[index], start[1] if index == start[0] else 0, 0
            try:
                if file.paperwork:
                    raise Unusable(f"{file.name} is paperwork or a cache, beside records.\nName it to have it read.")
                with self.contents(file) as contents:
                    usual = self.texts if contents.format == "text" else self.records
                    for document in (read or usual)(contents, index, skip, before, left_out):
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
        held, items = None, pieces(contents.window)  # a piece is held until we know whether more follows
        marked = separated(items) if self.special_tokens else ((line, text, False) for line, text in items)
        for item, (line, text, ends) in enumerate(marked):
            if held and item > skip:
                yield held
            held = Document(text, None, not ends, contents.where(line), (index, item), before + contents.position)
        if held is None or (held.cursor[1] == 0 and held.text.isspace()):
            left_out["empty files"] += 1
        elif held.cursor[1] >= skip:
            yield replace(held, more=False)

    def report(self, contents: Contents, record: dict[str, Any], used: dict[str, str]) -> None:
        """Say once what each field became, and name every field with text in it that became nothing."""
        keys = (*contents.columns, *record, *used.items())
        if (unread := self.unread.get(keys)) is None:
            read = {key_of(path, list(record)) for path, part in used.items() if part}
            columns = [key for key, kind in contents.columns.items() if "string" in kind]
            others = dict.fromkeys([*record, *columns, *(key for key, part in used.items() if not part)])
            unread = [key for key in others if key not in read and not IDENTIFIER.search(key)]
            if len(self.unread) < SEARCH:
                self.unread[keys] = unread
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
        text_field, mapping, nested = self.text_field or None, tuple(self.fields), contents.format == "json"
        rows = contents.rows(partial(wanted_columns, text_field=text_field, fields=mapping), skip)
        records = ((at, x) for at, value in rows for x in (unwrap(value, text_field, mapping) if nested else (value,)))
        passed = skip if contents.format in ("json", "csv") else 0  # the others have skipped by themselves
        item, usable, lacking, fields = skip - 1, skip > 0, 0, dict[str, None]()
        for item, (number, record) in enumerate(islice(records, passed, None), skip):
            legacy, used = self.as_released and isinstance(record, dict), dict[str, str]()
            try:
                record = legacy_record(record, text_field) if legacy else record
                content = read_record(record, text_field, mapping, used)
            except UserError as error:  # it can be read in more than one way, and only the user can say which
                raise UserError(f"{contents.where(number)}: {error}") from None
            except Empty as empty:
                usable = True
                left_out[empty.reason] += 1
            except NoField:
                left_out[LACKING], lacking = left_out[LACKING] + 1, lacking + 1
                fields |= {} if usable else dict.fromkeys([*contents.columns, *field_names(record)])
                if lacking == SEARCH and not usable:
                    break
            except Broken as broken:
                if self.on_bad_record != "skip":
                    cure = "Fix the record, or pass --on_bad_record=skip."
                    raise UserError(f"{contents.where(number)}: {broken.cause}.\n{cure}") from None
                left_out["broken records"] += 1
            else:
                usable, progress = True, before + contents.position
                self.report(contents, record, used)
                text, messages = (content, None) if isinstance(content, str) else ("", content)
                if messages and legacy:
                    messages = [{k: m[k] for k in ("role", "content", "thinking") if k in m} for m in messages]
                yield Document(text, messages, False, contents.where(number), (index, item), progress)
        if lacking and not usable:  # it counts as a file, not as records
            left_out -= Counter({LACKING: lacking})
            raise self.no_field(contents.file, list(fields))
        if item < 0:
            left_out["empty files"] += 1

    def no_field(self, file: File, fields: list[str]) -> Unusable:
        wanted, listed = self.text_field or ",".join(self.fields), ", ".join(fields[:40]) + ", ..." * (len(fields) > 40)
        missing = f"field for {wanted}" if wanted else "text or chat field"
        cure = "Pass --text_field=NAME, or for chats --fields=prompt=NAME,answer=NAME or --fields=messages=NAME."
        return Unusable(f"{file.name} has no {missing}; its fields are: {listed or 'none'}.\n{cure}")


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

    def rows(contents: Contents, *place: Any) -> Iterator[tuple[str, dict[str, Any]]]:
        for number, value in [(1, None)] if contents.format == "text" else contents.rows(lambda columns: []):
            for record in value if isinstance(value, list) else [value]:
                if isinstance(record, Broken):
                    raise UserError(f"{contents.where(number)}: {record.cause}.\nFix the record.")
                yield contents.where(number), lower_keys(record) if isinstance(record, dict) else {}

    return Reader(list_files(source), encoding=encoding, cache_dir=cache_dir).documents(read=rows)
