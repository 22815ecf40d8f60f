"""train(source=[...]) takes records that are in memory, and knows them by their contents."""

import shutil
from datetime import date
from pathlib import Path

import numpy as np
import pytest
from corpora import chats, save, texts
from reading import read

from harness.errors import UserError
from harness.settings.cli import check_settings, split_args
from train import train

TINY = {"tokenizer": "byte", "n_layer": 1, "n_embd": 32, "n_head": 2, "batch_size": 2, "compile": False}
TINY |= {"eval_iters": 1, "schedule": "constant", "warmup_iters": 0}
CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]


def source_of(value):
    return check_settings({"source": value})["source"]


def weights(run):
    return next(Path(run, "final").glob("model*.safetensors")).read_bytes()


@pytest.mark.parametrize("records", [texts(30), chats(30)], ids=["texts", "chats"])
def test_records_train_as_their_file_does_and_resume_from_any_iterable(workspace, records):
    train(TINY, source=save(Path("a.jsonl"), records), max_iters=4, out_dir="file")
    train(TINY, source=records, max_iters=2, out_dir="memory")
    shutil.rmtree("data")
    train(TINY, source=iter(records), max_iters=4, out_dir="memory")
    assert weights("memory") == weights("file")
    with pytest.raises(UserError, match="another corpus"):
        train(TINY, source=records[1:], max_iters=6, out_dir="memory")


def test_other_records_are_another_run_and_a_plan_writes_nothing(workspace):
    before = set(Path().rglob("*"))
    train(TINY, source=texts(30), dry_run=True)
    assert set(Path().rglob("*")) == before
    runs = [train(TINY, source=tuple(texts(30, seed=seed)), max_iters=1)["out_dir"] for seed in (0, 1, 0)]
    assert runs[0] == runs[2] != runs[1]


@pytest.mark.parametrize(
    "records, documents",
    [
        (["One text.", "See a.txt or b/c"], ["One text.", "See a.txt or b/c"]),
        ([f"name{letter}" for letter in "abcdefghi"], [f"name{letter}" for letter in "abcdefghi"]),
        (np.array(["น้ำ", "ไทย"]), ["น้ำ", "ไทย"]),
        ({"b c.", "a b."}, ["a b.", "b c."]),
        ([CHAT, {"question": "Q", "answer": "A"}, "A text.", None], [CHAT, CHAT, "A text."]),
        ([{"text": "A text.", "day": date(2020, 1, 2), "score": np.float32(1), "ids": np.arange(2)}], ["A text."]),
    ],
)
def test_texts_dicts_and_chats_are_read_as_in_a_file(workspace, records, documents):
    assert read(source_of(records)) == documents


@pytest.mark.parametrize(
    "names", [["boks", "my wiki"], ["my book.txt", "a.jsonl.gz"], ["hf://datasets/a/b", "old notes"], ["a/", "b/*"]]
)
def test_names_stay_names_though_no_such_files_exist(workspace, names):
    assert source_of(names) == source_of(map(str, names)) == names


def test_the_order_of_a_records_fields_does_not_matter():
    assert source_of([{"question": "Q", "answer": "A"}]) == source_of([{"answer": "A", "question": "Q"}])


def test_a_flag_always_names_files():
    flags = split_args(["--source=Some books.,More books!"]).flags
    assert check_settings(flags)["source"] == ["Some books.", "More books!"]


def test_what_is_no_record_is_named():
    with pytest.raises(UserError, match="record 2 of source: it holds a set"):
        source_of([{"text": "a"}, {"text": {"b"}}])


@pytest.mark.slow
def test_a_data_set_of_the_datasets_library_is_the_same_source_as_its_rows():
    import datasets

    data = datasets.Dataset.from_list(chats(30))
    assert source_of(data) == source_of(data.to_iterable_dataset()) == source_of(chats(30))
    with pytest.raises(UserError, match="to_dict"):
        source_of(data.to_pandas())
