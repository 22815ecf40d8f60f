"""Record files as numbered rows, in flat memory: JSON Lines, JSON, CSV, Parquet and Arrow."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, BinaryIO

from harness.encoding import Unusable
from harness.errors import UserError
from prepare.readers.text import Window

MAX_RECORD = 2**26  # characters
MAX_DEPTH = 100
TOO_LONG = f"the record is longer than the limit of {MAX_RECORD:,} characters"
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels"
HEAD = 2**16  # characters that a file's layout is judged by
DECODER = json.JSONDecoder(strict=False)  # lets a raw tab stand in a string
SPACE = re.compile(r"\s*(```\w*\s*)?")  # pasted JSON comes in a fence
TURNS = re.compile(r'\[\s*\{\s*"(role|from)"\s*:\s*"(system|user|human)"')  # an array that is one chat
NO_DELIMITER = "\x1f"  # for a table of one column, whose commas are text

Row = tuple[int, Any]  # a line or row number, and the value there or a Broken
Wanted = Callable[[Any], list[str]]  # of these columns, the ones to read; where they have types, they come as a dict
Progress = Callable[[float], None]  # hears the share of the file that is done


@dataclass
class Broken(Exception):
    """A record that cannot be read. Those after it can."""

    cause: str


def lines(window: Window) -> Iterator[str | Broken]:
    """Lines without their ends. One that passes the limit is never held whole."""
    parts, size = list[str](), 0
    for chunk in chain(window.rest(), ["\n"]):
        first, *others = chunk.split("\n")
        if (size := size + len(first)) <= MAX_RECORD:
            parts.append(first)
        if others:
            yield "".join(parts) if size <= MAX_RECORD else Broken(TOO_LONG)
            yield from others[:-1]
            parts, size = [others[-1]], len(others[-1])


def too_deep(value: Any, room: int = MAX_DEPTH) -> bool:
    children = value.values() if type(value) is dict else value if type(value) is list else ()
    return any(room == 1 or too_deep(child, room - 1) for child in children if type(child) in (dict, list))


def json_fault(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return "not valid JSON (a number has too many digits)"
    if error.msg.startswith("Unterminated") or error.pos >= len(error.doc.rstrip()):
        return "not valid JSON (it ends in the middle of a record)"
    return f"not valid JSON ({error.msg[0].lower()}{error.msg[1:]} before {error.doc[error.pos : error.pos + 20]!r})"


def parse_line(line: str) -> Any:
    try:
        value, end = DECODER.raw_decode(line)
        if end < len(line) and line[end:] != ",":
            raise json.JSONDecodeError("Extra data", line, end)
    except (ValueError, RecursionError) as error:
        return Broken(json_fault(error))
    return Broken(TOO_DEEP) if len(line) > 2 * MAX_DEPTH and too_deep(value) else value


def is_json_lines(head: str) -> bool:
    """Whether this looks like one value a line, whatever the file is called."""
    first = [line for line in head.split("\n") if line.strip()][:3]
    if first and first[0].lstrip().startswith("["):
        return len(first) > 1 and isinstance(parse_line(first[0].strip()), list)
    if not first or first[0].rstrip().endswith(("{", "[")):
        return False
    return any(line.startswith("{") and isinstance(parse_line(line.strip()), dict) for line in first)


def json_rows(window: Window, name: str, named_lines: bool) -> Iterator[Row]:
    head = re.sub(r"\A```\w*", "", window.peek(HEAD))
    if not (is_json_lines(head) or (named_lines and not re.match(r"\s*(\[|\{\s*\n)", head))):
        yield from json_values(window, name)
        return
    for number, line in enumerate(lines(window), 1):
        if isinstance(line, Broken):
            yield number, line
        elif (line := line.strip(" \t\x1a\x1e\ufeff\xa0")) and line[:3] != "```":  # joined files keep their BOMs
            yield number, parse_line(line)


def json_values(window: Window, name: str) -> Iterator[Row]:
    """Values one after another, laid out in any way. An array at the top gives its elements, one at a time."""
    text, at, line = "", 0, 1  # `line` is that of text[at]
    ended = in_array = after_value = False

    def refuse(number: int, cause: str) -> UserError:
        # Settings with comments, such as tsconfig.json, lie in many a folder of source code.
        kind = Unusable if not (in_array or after_value) and text.startswith("{\n", at) else UserError
        return kind(f"{name} line {number}: {cause}.\nFix the file. Only in JSON Lines can a record be skipped.")

    while True:
        start = SPACE.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        char = text[at : at + 1]
        opens = char == "[" and not in_array and not TURNS.match(text, at)
        if opens or (char == "]" and in_array) or (char == "," and after_value):
            in_array, after_value, at = opens or (in_array and char == ","), False, at + 1
            continue
        if not char and ended:
            if in_array:
                raise refuse(line, "not valid JSON (the file ends inside an array, so it may be cut short)")
            return
        try:
            value, end = DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            if ended or not (error.msg.startswith("Unterminated") or error.pos > len(text) - 16):
                raise refuse(line + text.count("\n", at, error.pos), json_fault(error)) from None
        except (ValueError, RecursionError) as error:
            raise refuse(line, json_fault(error)) from None
        else:
            if ended or isinstance(value, dict | list | str) or end < len(text) - 16:  # a number may go on
                yield line, Broken(TOO_DEEP) if too_deep(value) else value
                line, at, after_value = line + text.count("\n", at, end), end, True
                continue
        # The value runs past what we hold. Doubling keeps the time linear.
        held = len(text) - at
        if held > MAX_RECORD:
            raise refuse(line, TOO_LONG)
        more = window.take(len(window.peek(max(HEAD, min(held, MAX_RECORD + 1 - held)))))
        text, at, ended = text[at:] + more, 0, not more


def csv_layout(head: str, wanted: Wanted) -> tuple[dict[str, Any], int]:
    """The csv module's options, and how many lines (`sep=;`, titles, blank rows) lie above the header."""
    declared = re.match(r'"?sep=(.)"?[,;\t]*\n', head, re.IGNORECASE)
    body, candidates = "\n" + head[declared.end() :] if declared else head, []
    for delimiter in declared[1] if declared else ",;\t|":
        reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True)
        rows, line = [], 0
        for row in islice(reader, 50):
            if filled := sum(bool(cell.strip()) for cell in row):
                rows.append((line, row, filled))
            line = reader.line_num
        if not rows:
            return {}, int(bool(declared))
        width, votes = max(Counter(len(row) for _, row, _ in rows).items(), key=lambda pair: pair[::-1])
        usual = Counter(filled for _, row, filled in rows if len(row) == width).most_common(1)[0][0]
        wide = [entry for entry in rows if entry[2] >= usual]
        known = [entry for entry in wide[:1] + rows[:12] if entry[0] <= wide[0][0] + 3 and wanted(entry[1])]
        line, header, _ = (known or wide)[0]
        candidates.append(((bool(known), len(header) > 1, votes / len(rows), len(header)), delimiter, line, header))
    _, delimiter, line, header = max(candidates, key=lambda candidate: candidate[0])
    table = head.split("\n", line)[-1]
    options = {
        "delimiter": delimiter if len(header) > 1 else NO_DELIMITER,
        "skipinitialspace": bool(re.match(rf"[^\n]*\S{re.escape(delimiter)} ", table)),  # id, text
        "strict": True,
    }
    if options["delimiter"] in ("\t", NO_DELIMITER):  # often written with no quoting, so a quote mark is text
        try:
            list(csv.reader(io.StringIO(table), **options))  # type: ignore[arg-type]
        except csv.Error as error:
            if "end of data" not in str(error):
                options["quoting"] = csv.QUOTE_NONE
    return options, line


def csv_rows(window: Window, name: str, wanted: Wanted) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    options, above = csv_layout(window.peek(HEAD), wanted)

    def table() -> Iterator[str]:
        for number, line in islice(enumerate(lines(window), 1), above, None):
            if isinstance(line, Broken):
                raise UserError(f"{name} line {number}: {line.cause}.\nSplit it, or save it as a text file.")
            yield line.lstrip("\ufeff\x1a") + "\n"

    reader = csv.reader(table(), **options)
    header: list[str] = []
    while True:
        number = above + reader.line_num + 1
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = "a quoted cell is not closed where it should be"
            yield number, Broken(TOO_LONG if "limit" in str(error) else f"not valid CSV ({cause})")
            continue
        # Joined tables repeat their header, and pasted ones end in a fence.
        if not any(map(str.strip, row)) or row in (header, ["```"]):
            continue
        if not header:
            header = row
        elif any(map(str.strip, row[len(header) :])):
            yield number, Broken(f"the row has {len(row)} cells and the header {len(header)} (is a cell not quoted?)")
        else:
            yield number, dict(zip(header, row + [""] * (len(header) - len(row)), strict=False))


def without_nanoseconds(kind: Any) -> Any:
    """An Arrow type with integers in place of times too fine for Python."""
    import pyarrow as pa

    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(without_nanoseconds(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.large_list(without_nanoseconds(kind.value_type))
    return pa.int64() if getattr(kind, "unit", None) == "ns" else kind


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None or key == "content"}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def python_rows(batch: Any) -> list[dict[str, Any]]:
    import pyarrow as pa

    types = str(batch.schema.types)
    if "[ns" in types:
        schema = pa.schema([field.with_type(without_nanoseconds(field.type)) for field in batch.schema])
        batch = pa.Table.from_batches([batch]).cast(schema)
    if re.search("(arguments|parameters): struct", types):  # Arrow gives each tool the arguments of all the others
        return [{key: without_nulls(value) for key, value in row.items()} for row in batch.to_pylist()]
    return batch.to_pylist()


@contextmanager
def naming_damage(name: str, kind: str) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(f"{name} is a truncated or damaged {kind} file ({cause}).\nFetch or write it again.") from None


def parquet_rows(stream: BinaryIO, name: str, wanted: Wanted, skip: int, on_progress: Progress) -> Iterator[Row]:
    """Rows after the first `skip`, with only the wanted columns."""
    import pyarrow.parquet as pq

    with naming_damage(name, "Parquet"):
        # With a buffer size and no pre-buffering, pages are read as needed, however large a row group is.
        table = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
        columns = wanted({field.name: str(field.type) for field in table.schema_arrow}) or None
        groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
        sizes = [sum(group.column(i).total_compressed_size for i in range(group.num_columns)) for group in groups]
        number, before, total = 0, 0, max(1, sum(sizes))
        for index, (group, size) in enumerate(zip(groups, sizes, strict=True)):
            first, end = number, number + group.num_rows
            batch_size = max(1, min(1024, group.num_rows * 2**18 // max(1, group.total_byte_size)))
            for batch in table.iter_batches(batch_size, [index], columns, use_threads=False) if end > skip else ():
                on_progress((before + size * (number - first + len(batch)) / group.num_rows) / total)
                yield from enumerate(python_rows(batch[max(0, skip - number) :]), max(skip, number) + 1)
                number += len(batch)
            number, before = end, before + size


def arrow_rows(stream: BinaryIO, name: str, wanted: Wanted, skip: int, on_progress: Progress) -> Iterator[Row]:
    """The same for an Arrow stream, as Hugging Face's datasets saves them, or an Arrow or Feather file."""
    import pyarrow as pa

    with naming_damage(name, "Arrow"):
        length, _ = stream.seek(0, io.SEEK_END), stream.seek(0)
        is_file, number = stream.read(6) == b"ARROW1", 0
        stream.seek(0)
        table = pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)
        columns = wanted({field.name: str(field.type) for field in table.schema}) or table.schema.names
        for batch in map(table.get_batch, range(table.num_record_batches)) if is_file else table:
            batch.validate(full=True)  # unlike Parquet's, its offsets are used as they were stored
            on_progress(stream.tell() / length)
            for start in range(max(0, skip - number), len(batch), 256):
                yield from enumerate(python_rows(batch.select(columns).slice(start, 256)), number + start + 1)
            number += len(batch)
