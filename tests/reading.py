"""What the tests of reading share."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from prepare.readers.documents import Reader
from prepare.sources.find import list_files


def reader(source, **options):
    return Reader(list_files(str(source)), **options)


def read(source, **options):
    """Returns each document's text or messages, with the pieces of a long text joined."""
    contents = []
    continues = False
    for document in reader(source, **options).documents():
        if continues:
            contents[-1] += document.text
        else:
            contents.append(document.messages or document.text)
        continues = document.more
    return contents


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def parquet(records, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(records), sink, **options)
    return sink.getvalue().to_pybytes()


def arrow(records, kind="stream"):
    sink = pa.BufferOutputStream()
    table = pa.Table.from_pylist(records)
    with getattr(pa.ipc, f"new_{kind}")(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=100)
    return sink.getvalue().to_pybytes()
