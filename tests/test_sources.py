import os
import subprocess
import sys
from pathlib import Path

import pytest
from reading import arrow, jsonl, read, reader, save

from harness.errors import UserError
from harness.settings import STDLIB
from prepare.sources import is_remote
from prepare.sources.find import list_files


def names(source, root):
    return [Path(file.name).relative_to(root).as_posix() for file in list_files(source)]


def test_a_folder_is_walked_in_one_order_without_hidden_files(tmp_path):
    for name in ["b.txt", "a/z.txt", "a.txt", "B.txt2", ".git/config", "a/.DS_Store", "__pycache__/a.pyc"]:
        save(tmp_path / name, name)
    assert names(str(tmp_path), tmp_path) == ["B.txt2", "a/z.txt", "a.txt", "b.txt"]
    assert names(f"{tmp_path}/**/*.txt", tmp_path) == ["a/z.txt", "a.txt", "b.txt"]
    assert names(f"{tmp_path}/[a]*", tmp_path) == ["a/z.txt", "a.txt"]


def test_a_list_keeps_its_order_and_reads_no_file_twice(tmp_path):
    save(tmp_path / "a.txt", "a")
    save(tmp_path / "b.txt", "b")
    assert names([str(tmp_path / "b.txt"), str(tmp_path)], tmp_path) == ["b.txt", "a.txt"]


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_links_are_followed_but_not_round_a_loop(tmp_path):
    save(tmp_path / "elsewhere/a.txt", "a")
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "corpus/loop").symlink_to(tmp_path / "corpus")
    assert read(tmp_path / "corpus") == ["a"]


def test_brackets_in_a_real_name_are_no_glob_and_home_is_expanded(tmp_path, monkeypatch):
    save(tmp_path / "book [1].txt", "text")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    assert read("~/book [1].txt") == ["text"]


def test_the_stamp_changes_with_the_file(tmp_path):
    path = save(tmp_path / "a.txt", "one")
    (before,) = list_files(str(path))
    assert list_files(str(path)) == [before]
    os.utime(path, ns=(1, 1))
    assert list_files(str(path))[0].stamp != before.stamp


def test_a_wrong_source_is_named_with_the_nearest_one(tmp_path):
    save(tmp_path / "books/proust.txt", "text")
    (tmp_path / "void").mkdir()
    for source, message in [
        (tmp_path / "books/prust.txt", r"Did you mean .*proust\.txt"),
        (tmp_path / "boks/proust.txt", r"Did you mean .*books.proust\.txt"),
        (tmp_path / "void", "no files in"),
        (tmp_path / "*.jsonl", "no files in"),
        ("s3://bucket/a.txt", r"http\(s\) URL"),
        ("hf://datasets", "OWNER/NAME"),
    ]:
        with pytest.raises(UserError, match=message):
            list_files(str(source))


def test_only_urls_and_hub_paths_are_remote():
    assert [is_remote(name) for name in ("https://a/b", "hf://datasets/a/b", "http.txt")] == [True, True, False]


def test_files_of_no_usable_kind_are_listed_once_and_left_out(tmp_path, capsys):
    save(tmp_path / "train.jsonl", jsonl([{"text": "record"}]))
    save(tmp_path / "notes.md", "notes")
    unusable = {
        "README.md": "About this data set",
        "dataset_info.json": '{"content": "web pages"}',
        "cover.png": bytes(range(256)),
        "paper.pdf": "%PDF-1.4 obj",
        "tsconfig.json": '{\n  // a comment\n  "strict": true\n}',
        "scores.csv": "id,score\n1,2\n",
    }
    for name, content in unusable.items():
        save(tmp_path / name, content)
    source = reader(tmp_path)
    for _ in range(2):
        assert [document.text for document in source.documents()] == ["notes", "record"]
        assert source.left_out == {"files of no usable kind": 6}
    notes = capsys.readouterr().err
    assert all(notes.count(name) == 1 for name in unusable)


def test_a_readme_is_text_among_texts_or_when_named(tmp_path):
    save(tmp_path / "README.md", "about")
    save(tmp_path / "main.py", "pass")
    assert read(tmp_path) == ["about", "pass"]
    save(tmp_path / "a.jsonl", jsonl([{"text": "record"}]))
    assert read(tmp_path / "README.md") == ["about"]


def test_a_folder_with_nothing_usable_is_an_error_that_lists_the_fields(tmp_path):
    save(tmp_path / "a.png", bytes(range(256)))
    save(tmp_path / "b.jsonl", jsonl([{"body": "text"}]))
    with pytest.raises(UserError, match=r"(?s)nothing to read.*fields are: body"):
        read(tmp_path)


def test_the_standard_library_reads_quietly_as_one_document_a_file(capsys):
    source = reader(STDLIB)
    documents = list(source.documents())
    assert sum(not document.more for document in documents) == len(source.files) > 300
    assert not source.left_out and not capsys.readouterr().err
    root = Path(os.__file__).parent
    for name in names(STDLIB, root):
        assert {"test", "site-packages", "encodings"}.isdisjoint(name.split("/"))


def test_reading_local_text_imports_neither_pyarrow_nor_requests():
    code = "import sys, prepare.readers.documents; sys.exit(bool({'pyarrow', 'requests'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent.parent).returncode == 0


@pytest.mark.parametrize(
    "splits",
    [
        {"test.jsonl": "test", "train.jsonl": "train", "valid.jsonl": "val", "contest.jsonl": "train"},
        {"data/test_sft-00000-of-00001.parquet": "test", "data/train_sft-00000-of-00001.parquet": "train"},
        {"train/test_cases.arrow": "train", "validation/0.arrow": "val", "README.md": "train"},
        {"wiki.test.raw": "test", "wiki.train.raw": "train", "Wiki.Dev.raw": "val"},
        {"all.csv": "train", "test.csv": "test"},
        {"train.jsonl": "train", "alpaca_test.jsonl": "test", "test-00000-of-00001.parquet": "test"},
        {"gsm8k_main_train.jsonl": "train", "gsm8k_main_test.jsonl": "test", "the-acid-test.jsonl": "train"},
        {"Stories-train.txt": "train", "Stories-valid.txt": "val", "acid-test.txt": "train"},
        {"c4-train.00000-of-01024.json.gz": "train", "c4-validation.00000-of-00008.json.gz": "val"},
        {"train.txt": "train", "test_data.txt": "test", "the-last-train.txt": "train", "the-last-test.txt": "train"},
        {"cnn_daily_train.jsonl": "train", "cnn_dm_test.jsonl": "test", "dev_with_answers.jsonl": "val"},
        {"train_data/a.txt": "train", "dev_data/a.txt": "val"},
        dict.fromkeys(["the-acid-test.txt", "the-night-train.txt", "val-of-the-hills.txt", "a-road.txt"], "train"),
        dict.fromkeys(["Night Train/1.txt", "Test of Time/1.txt", "night-train.jsonl", "acid-test.jsonl"], "train"),
        {"all.csv": "train", "blood_test.csv": "train"},
        {"test.jsonl": "train", "valid.jsonl": "train"},
        {"train.py": "train", "test_train.py": "train", "tests/test.txt": "train"},
    ],
)
def test_splits_are_known_by_name_below_the_source(tmp_path, splits):
    for name in splits:
        save(tmp_path / "test" / name, "")
    files = list_files(str(tmp_path / "test"))
    assert {Path(file.name).relative_to(tmp_path / "test").as_posix(): file.split for file in files} == splits
    assert {file.split for file in list_files([file.name for file in files])} == {"train"}


def test_a_saved_dataset_gives_the_files_that_its_state_lists(tmp_path):
    save(tmp_path / "state.json", '{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}')
    save(tmp_path / "data-00000-of-00001.arrow", arrow([{"text": "fresh"}]))
    for name in ("data-00001-of-00002.arrow", "cache-12ab.arrow"):
        save(tmp_path / name, arrow([{"text": "stale"}]))
    assert read(tmp_path) == ["fresh"]
