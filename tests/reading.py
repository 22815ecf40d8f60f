"""What the tests of reading share."""

import json

from prepare.readers.documents import Reader
from prepare.sources.find import list_files


def reader(source, **options):
    return Reader(list_files(str(source)), **options)


def read(source, **options):
    """Each document's text or messages, with the pieces of a long text joined."""
    contents, going_on = [], False
    for document in reader(source, **options).documents():
        contents.append(document.messages or (contents.pop() if going_on else "") + document.text)
        going_on = document.more
    return contents


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def zstd(data):
    import pyarrow as pa

    return pa.compress(data, "zstd", asbytes=True)


def parquet(records, **options):
    import pyarrow as pa
    import pyarrow.parquet as pq

    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(records), sink, **options)
    return sink.getvalue().to_pybytes()


def arrow(records, kind="stream"):
    import pyarrow as pa

    sink, table = pa.BufferOutputStream(), pa.Table.from_pylist(records)
    with getattr(pa.ipc, f"new_{kind}")(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=100)
    return sink.getvalue().to_pybytes()
