import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tracemalloc
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import arrow, jsonl, parquet, read, reader, save, zstd

from harness.errors import UserError
from prepare.readers import formats, json_files
from prepare.readers.documents import read_records

TEXTS = ['Déjà, "vu"; twice', "two\n\nlines\twith a tab", "ไทย 🤗 \u2028 </user>", " [1, 2] "]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
LINES = jsonl(RECORDS).encode()
PRETTY = [json.dumps(record, indent=2) for record in RECORDS]


def table(rows, **options):
    out = io.StringIO()
    csv.writer(out, **options).writerows(rows)
    return out.getvalue()


def csv_of(records, header=None, **options):
    rows = [record.values() for record in records]
    return table([header or list(records[0]), *rows], **options)


def noise(count, size=1000):
    rng = random.Random(0)
    return [{"text": rng.randbytes(rng.randrange(1, size)).hex(), "id": index} for index in range(count)]


def written_as(name, records):
    """Returns the content of a file of the records, in the format that its name gives."""
    stem, _, suffix = name.rpartition(".")
    if suffix in COMPRESSORS:
        return COMPRESSORS[suffix](written_as(stem, records).encode())
    if suffix == "txt":
        return " ".join(record["text"] for record in records)
    return WRITERS[suffix](records)


COMPRESSORS = {"gz": partial(gzip.compress, compresslevel=1), "zst": zstd, "xz": lzma.compress}
WRITERS = {
    "jsonl": jsonl,
    "json": json.dumps,
    "csv": csv_of,
    "arrow": arrow,
    "parquet": partial(parquet, row_group_size=2500),
}
FILES = {
    "plain.jsonl": LINES,
    "untidy.jsonl": b"\xef\xbb\xbf\r\n" + LINES.replace(b"\n", b" \r\n\r\n").replace(b'"text"', b'"Text "'),
    "joined.jsonl": LINES.replace(b"\n", b"\n\xef\xbb\xbf"),
    "wide.jsonl": LINES.decode().encode("utf-16"),
    "lines.json": LINES,
    "no_suffix": LINES,
    "UPPER.JSONL.GZ": gzip.compress(LINES),
    "gzip_unsaid.jsonl": gzip.compress(LINES[:30]) + gzip.compress(LINES[30:]),
    "not_gzip.jsonl.gz": LINES,
    "frames.jsonl.zst": zstd(LINES[:30]) + zstd(LINES[30:]),
    "a.jsonl.bz2": bz2.compress(LINES),
    "a.jsonl.xz": lzma.compress(LINES),
    "array.json": json.dumps(RECORDS, ensure_ascii=False),
    "pretty.json": json.dumps(RECORDS, indent=2),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "pretty.jsonl": "\n".join(PRETTY),
    "pasted.json": f"```json\n{json.dumps(RECORDS, indent=2)}\n```\n",
    "pasted.jsonl": b"```jsonl\n" + LINES + b"```",
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=1),
    "comma.csv": csv_of(RECORDS),
    "semicolon.csv": csv_of(RECORDS, delimiter=";"),
    "declared.csv": "sep=|\n" + csv_of(RECORDS, delimiter="|"),
    "titled.csv": "Export, of May;\n;\n\n" + csv_of(RECORDS, [" ID ", " TEXT "], delimiter=";") + ";\n\n",
    "quoted.csv": csv_of(RECORDS, quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "pasted.csv": f"```csv\n{csv_of(RECORDS)}```\n",
    "joined.csv": csv_of(RECORDS[:2]) + csv_of(RECORDS[2:]),
    "column.csv": table([["text"], *zip(TEXTS)]),
    "tabs.tsv": csv_of(RECORDS, delimiter="\t").encode("utf-16"),
    "tabs.csv.zst": zstd(csv_of(RECORDS, delimiter="\t").encode()),
    "groups.parquet": parquet(RECORDS, row_group_size=3),
    "binary.parquet": parquet([{"TEXT": text.encode()} for text in TEXTS]),
    "packed.parquet.gz": gzip.compress(parquet(RECORDS)),
    "stream.arrow": arrow(RECORDS),
    "file.feather": arrow(RECORDS, "file"),
    "packed.arrow.gz": gzip.compress(arrow(RECORDS)),
    "parquet_unsaid": parquet(RECORDS),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_documents(tmp_path, name):
    assert read(save(tmp_path / name, FILES[name])) == TEXTS


def test_tables_without_quoting_keep_their_quote_marks_and_commas(tmp_path):
    texts = ['"Well," she said, "no."', "One, two, three"]
    assert read(save(tmp_path / "a.tsv", f"id\ttext\n1\t{texts[0]}\n2\t{texts[1]}\n")) == texts
    assert read(save(tmp_path / "a.csv", "\n".join(["text", *texts]))) == texts


@pytest.mark.parametrize(
    "name, write", [("a.csv", csv_of), ("a.json", json.dumps), ("a.jsonl", jsonl), ("b.json", jsonl)]
)
def test_records_far_longer_than_a_chunk_are_read_whole(tmp_path, name, write):
    records = [{"text": 'long, "é"\n' * 50_000, "id": 1.5}, *({"text": "é" * n, "id": 1e-7} for n in range(1, 400))]
    assert read(save(tmp_path / name, write(records))) == [record["text"] for record in records]


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.zst", "a.jsonl.xz", "a.parquet", "a.json"])
@pytest.mark.parametrize("kept", [0.0, 0.001, 0.5, 0.9999])
def test_a_truncated_file_is_named_even_when_bad_records_are_skipped(tmp_path, name, kept):
    whole = written_as(name, noise(100))
    with pytest.raises(UserError, match=name):
        read(save(tmp_path / name, whole[: int(len(whole) * kept)]), on_bad_record="skip")


@pytest.mark.parametrize(
    "name, content, line",
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "cut\n{"text": "b"}\n', 3),
        ("a.json", '{"text": oops}\n{"text": "a"}\n{"text": "b"}\n', 1),
        ("a.jsonl", '{"text": "a"}\n12\n{"text": "b"}\n', 2),
        ("a.jsonl", '{"text": "a"}\n{"text": {"en": "c"}}\n{"text": "b"}\n', 2),
        ("a.jsonl", '{"text": "a"}\n' + "[" * 100_000 + '\n{"text": "b"}\n', 2),
        ("a.jsonl", '{"text": "a"}\n{"text": "c", "x": ' + "[" * 100 + "]" * 100 + '}\n{"text": "b"}\n', 2),
        ("a.jsonl", '{"text": "a"}\n{"text": "' + "c" * 400_000 + '"}\n{"text": "b"}\n', 2),
        ("a.csv", "Title\nid,text\n1,a\n2,not,quoted\n3,b\n", 4),
        ("a.csv", 'id,text\n1,a\n2,b\n3,"cut\n', 4),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_record_is_an_error_with_its_line_or_else_a_count(tmp_path, monkeypatch, name, content, line):
    monkeypatch.setattr(formats, "MAX_RECORD", 200_000)
    path = save(tmp_path / name, content)
    with pytest.raises(UserError, match=f"(?s){name} line {line}: .*--on_bad_record=skip"):
        read(path)
    source = reader(path, on_bad_record="skip")
    assert [document.text for document in source.documents()] == ["a", "b"]
    assert source.left_out == {"broken records": 1}


@pytest.mark.parametrize(
    "element, cause", [('"' + "c" * 400_000 + '"', "longer"), ("[" * 100_000, "deeper"), ("{]", "valid")], ids=range(3)
)
def test_a_fault_in_an_array_names_its_line(tmp_path, monkeypatch, element, cause):
    monkeypatch.setattr(json_files, "MAX_RECORD", 200_000)
    with pytest.raises(UserError, match=f"a.json line 20002: .*{cause}"):
        read(save(tmp_path / "a.json", "[\n" + '"text",\n' * 20_000 + element + "\n]"))


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.zst", "a.jsonl.gz", "a.json", "a.arrow", "a.csv", "a.parquet"])
def test_memory_is_flat_and_progress_follows_the_text(tmp_path, name):
    source = reader(save(tmp_path / name, written_as(name, noise(4000))))
    total = sum(len(document.text) for document in source.documents())
    seen = 0
    tracemalloc.start()
    try:
        for document in source.documents():
            seen += len(document.text)
            assert abs(document.progress / source.files[0].size - seen / total) < 0.08
        assert tracemalloc.get_traced_memory()[1] < 0.7 * total
    finally:
        tracemalloc.stop()


def test_reading_from_a_cursor_goes_on_exactly(tmp_path):
    records = [*noise(20), {"text": "", "id": 0}, *noise(20)]
    save(tmp_path / "a.txt", "word " * 50_000)
    save(tmp_path / "b.png", bytes(range(256)))
    save(tmp_path / "c.jsonl", jsonl(records) + "broken\n" + jsonl(RECORDS))
    save(tmp_path / "d.parquet", parquet(records, row_group_size=7))
    save(tmp_path / "d.arrow", arrow(records))
    save(tmp_path / "e.csv", csv_of(RECORDS))
    source = reader(tmp_path, on_bad_record="skip")
    documents = list(source.documents())
    for index, document in enumerate(documents):
        assert list(source.documents(document.cursor)) == documents[index:]


def test_task_files_come_as_raw_records(tmp_path):
    tasks = [{"Query": "Q, or not?", "Gold": "1"}, {"Query": "R", "Gold": "0"}]
    for name, content in {
        "a.jsonl": jsonl(tasks),
        "a.csv": "Title\n" + csv_of(tasks),
        "a.parquet": parquet(tasks),
    }.items():
        path = str(save(tmp_path / name, content))
        where, records = zip(*read_records(path), strict=True)
        assert where[0].startswith(path)
        assert records == ({"query": "Q, or not?", "gold": "1"}, {"query": "R", "gold": "0"})
    text = str(save(tmp_path / "a.txt", "text"))
    assert list(read_records(text)) == [(f"{text} line 1", {})]


@pytest.mark.parametrize("kind", ["stream", "file"])
def test_a_truncated_arrow_file_is_named(tmp_path, kind):
    with pytest.raises(UserError, match="a.arrow is a truncated"):
        read(save(tmp_path / "a.arrow", arrow(noise(300), kind)[:100_000]))


def test_times_in_nanoseconds_do_not_hinder_reading(tmp_path):
    time = pa.array([1], pa.timestamp("ns"))
    turn = pa.StructArray.from_arrays([["assistant"], ["A"], time], ["role", "content", "sent"])
    path = str(tmp_path / "a.parquet")
    pq.write_table(pa.table({"log": pa.ListArray.from_arrays([0, 1], turn), "time": time}), path)
    assert read(path) == [[{"role": "assistant", "content": "A"}]]
    assert next(read_records(path))[1]["time"] == 1


def test_a_long_zstd_window_is_named_as_the_cause(tmp_path):
    header = b"\x28\xb5\x2f\xfd\x00" + bytes([(31 - 10) << 3])  # what --long=31 declares
    frame = header + (len(LINES) << 3 | 1).to_bytes(3, "little") + LINES  # one block, stored as it is
    with pytest.raises(UserError, match="zstd -d --long=31"):
        read(save(tmp_path / "a.jsonl.zst", frame))
