"""Reads Parquet and Arrow files a batch at a time. pyarrow is slow to import, so each function imports it."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

from harness.errors import UserError
from harness.files import Json
from prepare.readers.formats import Row


@dataclass
class Columns:
    loaded: list[str]
    counted: list[str]  # those of them that nothing reads: they are loaded only to account for their text


ChooseColumns = Callable[[dict[str, str]], Columns]  # is given each column's type
OnProgress = Callable[[float], None]  # is called with the fraction of the file that has been read

PARQUET_BATCH_BYTES = 2**18
PARQUET_BATCH_ROWS = 1024  # at most
ARROW_BATCH_ROWS = 256
WHOLE_ROWS = 1000  # after these rows, a Parquet file's unread columns of ids are dropped, to save converting them


def without_nanoseconds(arrow_type: Any) -> Any:
    """Returns an Arrow type with integers in place of the times that are too fine for Python."""
    import pyarrow as pa

    if pa.types.is_struct(arrow_type):
        return pa.struct([field.with_type(without_nanoseconds(field.type)) for field in arrow_type])
    if pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type):
        return pa.large_list(without_nanoseconds(arrow_type.value_type))
    if getattr(arrow_type, "unit", None) == "ns":
        return pa.int64()
    return arrow_type


def without_nulls(value: Any) -> Any:
    """Returns a value without its null fields, at any depth. A turn keeps a null content."""
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        if item is not None or key == "content":
            kept[key] = without_nulls(item)
    return kept


def python_rows(batch: Any) -> list[Json]:
    import pyarrow as pa

    types = str(batch.schema.types)
    if "[ns" in types:
        schema = pa.schema([field.with_type(without_nanoseconds(field.type)) for field in batch.schema])
        batch = pa.Table.from_batches([batch]).cast(schema)
    rows = batch.to_pylist()
    if re.search("(arguments|parameters): struct", types):  # Arrow gives each tool the arguments of all the others
        for row in rows:
            for column, value in row.items():
                row[column] = without_nulls(value)
    return rows


def without_ids(batch: Any, counted: list[str]) -> Any:
    """Returns a batch without those of the `counted` columns that hold single ASCII words, such as ids and URLs."""
    import pyarrow as pa
    import pyarrow.compute as pc

    kept = []
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        may_go = name in counted and column.type in (pa.string(), pa.large_string())
        if not may_go or pc.any(pc.match_substring_regex(column, "[^!-~]")).as_py():
            kept.append(name)
    return batch.select(kept)


def column_types(schema: Any) -> dict[str, str]:
    return {field.name: str(field.type) for field in schema}


@contextmanager
def reporting_damage(name: str, format_name: str) -> Iterator[None]:
    """Turns pyarrow's errors into one that names the file."""
    import pyarrow as pa

    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        first_line = str(error).strip().partition("\n")[0]
        problem = f"{name} is a truncated or damaged {format_name} file ({first_line.rstrip('.')})"
        raise UserError(f"{problem}.\nFetch or write it again.") from None


def stored_size(row_group: Any) -> int:
    return sum(row_group.column(index).total_compressed_size for index in range(row_group.num_columns))


def rows_per_batch(row_group: Any) -> int:
    rows = PARQUET_BATCH_BYTES * row_group.num_rows // max(1, row_group.total_byte_size)
    return max(1, min(rows, PARQUET_BATCH_ROWS))


def parquet_rows(
    stream: BinaryIO, name: str, choose: ChooseColumns, skip: int, on_progress: OnProgress
) -> Iterator[Row]:
    """Yields a Parquet file's rows after the first `skip`, with only the chosen columns."""
    import pyarrow.parquet as pq

    with reporting_damage(name, "Parquet"):
        # With a buffer size and no pre-buffering, pages are read as needed, however large a row group is.
        file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
        columns = choose(column_types(file.schema_arrow))
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        sizes = [stored_size(group) for group in groups]
        total_size = max(1, sum(sizes))

        group_start = 0  # in rows
        bytes_before = 0
        for index, group in enumerate(groups):
            if group_start + group.num_rows > skip:
                rows_read = 0  # of this group
                for batch in file.iter_batches(rows_per_batch(group), [index], columns.loaded, use_threads=False):
                    batch_start = group_start + rows_read
                    rows_read += len(batch)
                    bytes_read = sizes[index] * rows_read / group.num_rows
                    on_progress((bytes_before + bytes_read) / total_size)
                    skipped = max(0, skip - batch_start)
                    if batch_start >= WHOLE_ROWS and columns.counted:
                        batch = without_ids(batch, columns.counted)
                    yield from enumerate(python_rows(batch[skipped:]), batch_start + skipped + 1)
            group_start += group.num_rows
            bytes_before += sizes[index]


def arrow_rows(stream: BinaryIO, name: str, choose: ChooseColumns, skip: int, on_progress: OnProgress) -> Iterator[Row]:
    """Yields the rows after the first `skip` of an Arrow stream (as `datasets` saves them), or a Feather 2 file."""
    import pyarrow as pa

    with reporting_damage(name, "Arrow"):
        length = stream.seek(0, io.SEEK_END)
        stream.seek(0)
        magic = stream.read(6)
        stream.seek(0)
        if magic == b"ARROW1":
            file = pa.ipc.open_file(stream)
            batches = (file.get_batch(index) for index in range(file.num_record_batches))
        else:
            file = pa.ipc.open_stream(stream)
            batches = file
        columns = choose(column_types(file.schema)).loaded

        batch_start = 0  # in rows
        for batch in batches:
            batch.validate(full=True)  # unlike Parquet's, its offsets are used as they were stored
            on_progress(stream.tell() / length)
            skipped = max(0, skip - batch_start)
            for offset in range(skipped, len(batch), ARROW_BATCH_ROWS):
                part = batch.select(columns).slice(offset, ARROW_BATCH_ROWS)
                yield from enumerate(python_rows(part), batch_start + offset + 1)
            batch_start += len(batch)
