"""What is learned and what is held out; whose files are touched; and which bins a resumed run finds."""

import json
import os
import random
import re
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from corpora import chats, documents_of, jsonl, prose, save, settings, texts, tokens_of
from test_prepare import datasets, nanogpt_bins, shown
from test_stream import ROWS, all_shards, batches, streamed

from harness.errors import RunError, UserError
from model import IGNORE
from prepare import open_corpus
from prepare.dataset import find_dataset
from prepare.readers.text import PIECE


def learned(corpus):
    """The text of every target of the training split."""
    rows = corpus.fixed_rows("train")
    targets = rows.batch(range(rows.count)).targets
    return corpus.tokenizer.decode(targets[targets != IGNORE].tolist())


def marked_record(rng, i):
    """A chat in some shape. Every # is marked as not to be learned, and an answer of the form +i+ is to be."""

    def turn(role, content, **more):
        return {"role": role, "content": content, **more}

    bad = "#" * rng.randint(1, 30)
    ask = turn("user", f"{i}?")
    good = turn("assistant", f"+{i}+")
    call = {"tool_calls": [{"function": {"name": bad, "arguments": {bad: bad}}}]}
    wrong = turn("assistant", bad, **rng.choice([{}, {"thinking": bad}, call]))
    flagged = wrong | rng.choice([{"weight": 0}, {"loss_weight": 0.0}, {"train": False}, {"masked": True}])
    return rng.choice(
        [
            {"messages": [ask, flagged] * rng.randint(1, 2) + [ask, good]},
            {"messages": [ask, good, ask, flagged], "text": bad},
            {"messages": [ask, flagged], "text": bad},
            {"messages": [ask, wrong], "label": rng.choice([False, "false"]), "text": bad},
            {"prompt": [ask, wrong, ask], "completion": [good]},
            {"rejected": [ask, wrong], "chosen": [ask, good], "prompt": ask["content"]},
            {"conversations": [ask, wrong, ask], "chosen": good, "rejected": wrong},
            {"prompt": ask["content"], "chosen": good["content"], "rejected": bad},
        ]
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_text_marked_as_not_to_be_learned_never_carries_loss(tmp_path, seed, train_on):
    rng = random.Random(seed)
    records = [marked_record(rng, i) for i in range(60)]
    save(tmp_path / "set" / "train.jsonl", records)
    save(tmp_path / "set" / "test.jsonl", ["###"])
    cfg = settings(tmp_path, str(tmp_path / "set"), train_on=train_on, val_fraction=0, block_size=700)
    text = learned(open_corpus(cfg))
    assert "#" not in text
    assert ("?" in text) == (train_on == "all")
    assert set(re.findall(r"\+\d+\+", text)) == set(re.findall(r"\+\d+\+", json.dumps(records)))
    assert "#" not in learned(open_corpus(replace(cfg, block_size=rng.randint(40, 120))))
    save(tmp_path / "set" / "a_train.jsonl", texts(2100, 5))  # more than a first look at the source covers
    late = learned(open_corpus(cfg))
    assert "#" not in late and late.count("?") == text.count("?")
    assert set(re.findall(r"\+\d+\+", late)) == set(re.findall(r"\+\d+\+", text))


def test_a_call_is_learned_and_its_tool_and_result_are_seen(tmp_path, capsys):
    call = {"from": "function_call", "value": '{"name": "weigh", "arguments": {"sack": "rye"}}'}
    turns = [{"from": "human", "value": "Q"}, call, {"from": "observation", "value": "41 kg"}]
    source = save(
        tmp_path / "a.jsonl", [{"conversations": turns, "tools": [{"name": "weigh", "description": "Scales"}]}]
    )
    [row] = shown(capsys, settings(tmp_path, source, block_size=999, val_fraction=0))
    assert [word in row["trained"] for word in ("weigh", "rye", "Scales", "41 kg")] == [True, True, False, False]
    assert "Scales" in row["text"]
    assert "41 kg" in row["text"]


@pytest.mark.parametrize(
    "changes, train, val",
    [
        ({}, ["train"], ["valid"]),
        ({"val_fraction": 0}, ["train", "valid"], []),
        ({"val_source": ["other.txt"]}, ["train"], ["other"]),
        ({"val_source": ["set/test.jsonl"], "val_fraction": 0, "max_tokens": 900}, ["train"], ["test"]),
        ({"source": "set/t[re]*", "val_source": ["set"]}, ["train"], ["valid"]),
        ({"source": ["set/train.jsonl", "other.txt"], "val_source": ["other.txt"]}, ["train"], ["other"]),
        ({"source": "other.txt", "val_fraction": 0, "tokenizer": "char"}, ["other"], []),
    ],
)
def test_the_user_chooses_the_split(tmp_path, monkeypatch, changes, train, val):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "other.txt", "other")
    for name in ("train", "valid", "test"):
        save(tmp_path / "set" / f"{name}.jsonl", [name])
    corpus = open_corpus(replace(settings(tmp_path, "set"), **changes))
    assert (documents_of(corpus, "train"), documents_of(corpus, "val")) == (train, val)
    assert corpus.fixed_rows("val").count == len(val)


def test_a_mixture_validates_on_val_source_once_and_follows_its_changes(tmp_path):
    source = {save(tmp_path / "a.txt", "a" * 99): 1.0, save(tmp_path / "b.txt", "b" * 99): 1.0}
    cfg = settings(tmp_path, source, val_source=[str(tmp_path / "v.txt")])
    for text in ("held", "else"):
        save(tmp_path / "v.txt", text)
        corpus = open_corpus(cfg)
        assert documents_of(corpus, "val") + documents_of(corpus, "val", 1) == [text]
        assert documents_of(corpus, "train", 1) == ["b" * 99]


@pytest.mark.parametrize("first", [5, *range(PIECE - 18, PIECE + 3, 2)])
def test_separators_end_documents_only_when_asked(tmp_path, capsys, first):
    parts = ["x" * first, "two\n\nlines", "y" * 2000]
    text = "<|endoftext|>" + "".join(f"{part}\n<|endoftext|>\n" for part in parts) + "\n"
    cfg = settings(tmp_path, save(tmp_path / "a.txt", text), val_fraction=0)
    assert documents_of(open_corpus(cfg), "train") == [text]
    assert re.search(r"warning: .*<\|endoftext\|>.*--special_tokens", capsys.readouterr().err)
    corpus = open_corpus(replace(cfg, special_tokens=True))
    assert tokens_of(corpus, "train").count(2) == 3
    assert documents_of(corpus, "train") == parts


def test_special_tokens_in_a_record_become_their_ids_once(tmp_path):
    source = save(tmp_path / "a.jsonl", ["<bos>a<pad>b<|endoftext|>"])
    corpus = open_corpus(settings(tmp_path, source, val_fraction=0, special_tokens=True))
    a, b = corpus.tokenizer.encode("ab")
    assert tokens_of(corpus, "train") == [2, a, 0, b, 3]


@pytest.mark.parametrize("out_dir", [".", "out/run"])
def test_nanomills_own_files_are_never_corpus(tmp_path, monkeypatch, out_dir):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "README.md", "about")
    save(tmp_path / "notes" / "metrics.jsonl.txt", "mine")
    cfg = settings(tmp_path, ".", out_dir=out_dir, val_fraction=0)
    first = open_corpus(cfg)
    for folder in (tmp_path / out_dir, tmp_path / "older"):
        save(folder / "metrics.jsonl", [{"event": "start"}, {"event": "sample", "text": "generated"}])
        save(folder / "checkpoints" / "step_1" / "state.json", "{}")
    for name in ("exported/config.json", "exported/model.safetensors", "exported/README.md", "data/downloads/a.txt"):
        save(tmp_path / name, "{}")
    assert documents_of(open_corpus(cfg), "train") == ["about", "mine"]
    assert len(list(tmp_path.rglob("train.bin"))) == 1
    assert open_corpus(cfg, first.tokenizer, fingerprint=first.fingerprint).fingerprint == first.fingerprint


def test_overwriting_a_dataset_removes_only_what_was_written(tmp_path):
    a = save(tmp_path / "a.jsonl", ROWS)
    b = save(tmp_path / "b.txt", prose(500))
    folder = find_dataset(streamed(tmp_path, {a: 1.0, b: 1.0}, dataset="mine"))
    mine = ["part_0/shards/notes.bin", "part_7/train.bin", "train.mask"]
    for name in mine:
        save(folder / name, "mine")
    find_dataset(settings(tmp_path, b, dataset="mine"), overwrite=True)
    assert [(folder / name).read_text() for name in mine] == ["mine"] * 3
    assert not (folder / "part_1").exists()
    assert len(list(folder.rglob("*.bin"))) == 4
    with pytest.raises(UserError, match="train.mask that nanomill did not write"):
        find_dataset(
            settings(tmp_path, save(tmp_path / "c.jsonl", chats(9)), dataset="mine", block_size=300), overwrite=True
        )
    nanogpt_bins(tmp_path / "data" / "theirs", prose(1000))
    with pytest.raises(UserError, match="did not write"):
        find_dataset(settings(tmp_path, b, dataset="theirs"), overwrite=True)


def flip_a_bit(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["train.bin", "train.mask", "val.bin"])
@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("checksummed", [False, True])
def test_a_flipped_bit_is_noticed_before_its_tokens_are_used(tmp_path, monkeypatch, name, large, checksummed):
    monkeypatch.setattr("prepare.bins.checked.SMALL", 0 if large else 2**26)
    cfg = settings(tmp_path, save(tmp_path / "a.jsonl", chats(60)), block_size=300)
    path = find_dataset(cfg) / name
    flip_a_bit(path, -7)
    if not checksummed:
        Path(f"{path}.crc").unlink()
    is_named = pytest.raises(UserError, match=f"{name} is missing or damaged")
    if large and checksummed:  # then opening reads nothing
        rows = open_corpus(cfg).fixed_rows(path.stem)
        with is_named:
            rows.batch(range(rows.count))
    else:
        with is_named:
            open_corpus(cfg)


def test_a_damaged_shard_is_named(tmp_path):
    with closing(open_corpus(streamed(tmp_path, save(tmp_path / "rows.jsonl", ROWS)))) as corpus:
        shard = corpus.parts[0].feed.shard(1)
        flip_a_bit(shard.path, 9000)
        with pytest.raises(UserError, match="000001.bin is missing or damaged"):
            shard.read(4400, 200)


@pytest.mark.parametrize("name", ["train.bin", "train.mask"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 5000)], ids=["deleted", "shortened"])
def test_a_file_that_is_lost_during_a_run_is_named(tmp_path, name, damage):
    cfg = settings(tmp_path, save(tmp_path / "a.jsonl", chats(60)), block_size=300)
    corpus = open_corpus(cfg)
    damage(find_dataset(cfg) / name)
    with pytest.raises(UserError, match=f"{name} is missing or damaged"):
        corpus.batch(0, 1)


def resume(cfg, first):
    return open_corpus(cfg, first.tokenizer, fingerprint=first.fingerprint)


@pytest.mark.parametrize("rows", [texts(20), chats(20)], ids=["texts", "chats"])
def test_a_run_finds_its_bins_without_its_source_but_not_after_a_change(tmp_path, capsys, rows):
    cfg = settings(tmp_path, save(tmp_path / "a.jsonl", rows), block_size=300)
    first = open_corpus(cfg)
    assert resume(replace(cfg, val_fraction=0.4), first).fingerprint == first.fingerprint
    assert open_corpus(replace(cfg, val_fraction=0.4), first.tokenizer).fingerprint != first.fingerprint
    save(tmp_path / "a.jsonl", rows[1:])
    assert resume(cfg, first).fingerprint != first.fingerprint
    Path(cfg.source).unlink()
    assert tokens_of(resume(cfg, first), "train") == tokens_of(first, "train")
    assert "the source is gone" in capsys.readouterr().err
    with pytest.raises(UserError, match="no file or folder"):
        open_corpus(cfg)


def test_a_stream_that_met_a_bad_record_can_resume_and_skip_it(tmp_path):
    (tmp_path / "rows.jsonl").write_bytes(jsonl(ROWS) + b'{"text": \n' + jsonl(["the last"]))
    cfg = streamed(tmp_path, str(tmp_path / "rows.jsonl"))
    with closing(open_corpus(cfg)) as first, pytest.raises(UserError, match="line 40[12]"):
        all_shards(first)
    with closing(resume(replace(cfg, on_bad_record="skip"), first)) as resumed:
        assert resumed.fingerprint == first.fingerprint
        assert resumed.tokenizer.decode(all_shards(resumed)).endswith("the last")


@pytest.fixture
def old_bins(workspace):
    """The settings and the fingerprint of bins that release 0.1.0 wrote, which lie in data/ with their source."""
    shutil.copytree(Path(__file__).parent / "fixtures/format_1", workspace, dirs_exist_ok=True)
    [folder] = Path("data").glob("[!.]*/")
    meta = json.loads((folder / "meta.json").read_text())
    return settings(workspace, "corpus.txt", tokenizer="char"), meta["fingerprint"]


def test_old_bins_serve_their_run_and_a_new_run_prepares_its_own(old_bins):
    cfg, fingerprint = old_bins
    assert open_corpus(cfg, fingerprint=fingerprint).fingerprint == fingerprint
    [old] = datasets(cfg)
    assert find_dataset(cfg).name != old
    save(Path("corpus.txt"), prose(500))
    assert open_corpus(cfg, fingerprint=fingerprint).fingerprint != fingerprint


@pytest.mark.parametrize("source", ["corpus.txt", None])
def test_old_bins_open_by_name_with_a_warning(old_bins, capsys, source):
    cfg, fingerprint = old_bins
    [old] = datasets(cfg)
    assert open_corpus(replace(cfg, source=source, dataset=old)).fingerprint == fingerprint
    assert capsys.readouterr().err.count("--overwrite") == 1
    assert datasets(cfg) == [old]


@pytest.mark.parametrize("read_alike", [True, False])
def test_an_old_stream_goes_on_only_if_its_source_still_gives_the_same_tokens(tmp_path, read_alike):
    rows = [{"text": row, "body": row.upper()} for row in ROWS]
    cfg = streamed(tmp_path, save(tmp_path / "rows.jsonl", rows), dataset="old")
    with closing(open_corpus(replace(cfg, text_field="text", data_dir=str(tmp_path / "reference")))) as reference:
        expected = batches(reference, range(20, 22))
    path = find_dataset(replace(cfg, text_field="text" if read_alike else "body")) / "meta.json"
    meta = json.loads(path.read_text())
    del meta["recipe"]["reader"]
    meta["recipe"]["text_field"] = None
    path.write_text(json.dumps(meta))
    with closing(open_corpus(cfg, fingerprint=meta["fingerprint"])) as resumed:
        if read_alike:
            assert batches(resumed, range(20, 22)) == expected
        else:
            with pytest.raises(RunError, match="no longer gives the tokens"):
                batches(resumed, range(20, 22))


def test_a_stream_that_began_as_text_stops_at_a_chat(tmp_path):
    cfg = streamed(tmp_path, save(tmp_path / "rows.jsonl", ROWS + chats(3)))
    with closing(open_corpus(cfg)) as corpus, pytest.raises(UserError, match="(?s)line 401: a chat.*mixture"):
        all_shards(corpus)
