import gzip
import json
import time
from contextlib import closing
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
from corpora import chats, documents_of, jsonl, prose, save, settings, split_documents, texts
from server import Server

from harness.errors import RunError, UserError
from model import IGNORE
from prepare import open_corpus
from prepare.__main__ import main
from prepare.bins.stream import AHEAD

ROWS = texts(400, 800)
STEP = 12  # rows


def streamed(folder, source, **changes):
    return settings(folder, source, **{"stream": True, "shard_tokens": 2**14, "block_size": 500} | changes)


def wait_for(corpus, start):
    deadline = time.monotonic() + 60
    while not corpus.ready(start, STEP):
        assert time.monotonic() < deadline
        time.sleep(0.002)


def batches(corpus, steps):
    """Returns the bytes of each step's batch, waiting for its shards as the training loop does."""
    result = []
    for step in steps:
        wait_for(corpus, step * STEP)
        batch = corpus.batch(step * STEP, STEP)
        tensors = [batch.inputs, batch.targets]
        if batch.documents is not None:
            tensors.append(batch.documents.positions)
        result.append(np.stack(tensors).tobytes())
    return result


def all_shards(corpus):
    feed = corpus.parts[0].feed
    tokens = []
    index = 0
    while not feed.ended:
        bin = feed.shard(index)
        tokens += bin.read(0, bin.tokens).tolist()
        index += 1
    return tokens


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The fingerprint of ROWS, and their batches for more than an epoch, from a local file."""
    folder = tmp_path_factory.mktemp("reference")
    with closing(open_corpus(streamed(folder, save(folder / "rows.jsonl", ROWS)))) as corpus:
        result = corpus.fingerprint, batches(corpus, range(90))
    assert corpus.parts[0].feed.ended
    assert corpus.epoch_rows() < 80 * STEP
    return result


def test_a_stream_has_every_document_once_and_none_that_is_held_out(tmp_path):
    with closing(open_corpus(streamed(tmp_path, save(tmp_path / "rows.jsonl", ROWS + ROWS[:100])))) as corpus:
        val = documents_of(corpus, "val")
        train = split_documents(all_shards(corpus), corpus.tokenizer)
    assert val
    assert train == [row for row in ROWS + ROWS[:100] if row not in val]


def test_one_huge_text_streams_and_its_length_is_estimated(tmp_path):
    text = prose(1_500_000)
    with closing(open_corpus(streamed(tmp_path, save(tmp_path / "book.txt", text), shard_tokens=2**17))) as corpus:
        estimate = corpus.epoch_rows()
        [val] = documents_of(corpus, "val")
        before, after = split_documents(all_shards(corpus), corpus.tokenizer)
        assert before + val + after == text
        assert estimate == pytest.approx(corpus.epoch_rows(), rel=0.25)


def test_a_book_that_the_first_part_ends_in_is_not_on_both_sides(tmp_path):
    books = texts(12, 100_000)
    with closing(open_corpus(streamed(tmp_path, save(tmp_path / "books.jsonl", books), shard_tokens=2**17))) as corpus:
        val = documents_of(corpus, "val")
        train = split_documents(all_shards(corpus), corpus.tokenizer)
    assert val
    assert sorted(map(hash, val + train)) == sorted(map(hash, books))


def test_a_small_corpus_is_prepared_whole(tmp_path):
    cfg = streamed(tmp_path, save(tmp_path / "rows.jsonl", ROWS[:100]))
    corpus = open_corpus(cfg)
    assert corpus.parts[0].feed is None
    assert corpus.fingerprint == open_corpus(replace(cfg, stream=False)).fingerprint


@pytest.mark.parametrize("ignore_range", [False, True])
def test_batches_do_not_depend_on_a_faulty_server(tmp_path, reference, ignore_range):
    with Server({"rows.jsonl": jsonl(ROWS)}) as server:
        server.ignore_range = ignore_range
        server.drop_after = 100_000
        server.drops = 2
        server.busy = 2
        with closing(open_corpus(streamed(tmp_path, server.url("rows.jsonl")))) as corpus:
            assert (corpus.fingerprint, batches(corpus, range(90))) == reference
        assert server.drops == server.busy == 0


def test_the_disk_holds_only_a_few_shards(tmp_path):
    with closing(open_corpus(streamed(tmp_path, save(tmp_path / "rows.jsonl", ROWS)))) as corpus:
        for step in range(90):
            wait_for(corpus, step * STEP)
            names = [path.name for path in tmp_path.rglob("0*.bin")]
            assert "000000.bin" in names
            assert len(names) <= AHEAD + 5


@pytest.mark.parametrize("step", [0, 41, 85])
def test_a_run_resumes_in_an_empty_data_dir_without_starting_over(tmp_path, reference, step):
    source = save(tmp_path / "rows.jsonl", ROWS)
    with closing(open_corpus(streamed(tmp_path / "old", source))) as old:
        batches(old, range(step))
        bookmarks = json.loads(json.dumps(old.bookmarks(step * STEP)))
    with closing(open_corpus(streamed(tmp_path / "new", source), old.tokenizer, bookmarks)) as new:
        assert (new.fingerprint, batches(new, range(step, step + 5))) == (reference[0], reference[1][step : step + 5])
        if step == 41:  # in the middle of the first epoch: no earlier shard was made again
            assert not list((tmp_path / "new").rglob("000005.json"))
    with closing(open_corpus(streamed(tmp_path / "old", source))) as earlier:  # a checkpoint whose shards are gone
        assert batches(earlier, range(10, 14)) == reference[1][10:14]


def test_runs_and_ranks_share_a_folder(tmp_path, reference):
    cfg = streamed(tmp_path, save(tmp_path / "rows.jsonl", ROWS))
    with closing(open_corpus(cfg)) as first, closing(open_corpus(cfg)) as second:
        rank = open_corpus(cfg, produce=False)
        for step in range(50):
            wait_for(first, step * STEP)
            assert batches(second, [step + 40]) == [reference[1][step + 40]]
            assert rank.ready(step * STEP, STEP)
            assert batches(rank, [step]) == [reference[1][step]]
            assert not rank.parts[0].feed.ended  # although the second run has found the end


def test_an_outage_stalls_and_a_lasting_one_is_an_error(tmp_path):
    files = {f"{i}.jsonl.gz": gzip.compress(jsonl(ROWS[i * 50 : i * 50 + 50])) for i in range(8)}
    with Server(files) as server:
        cfg = streamed(tmp_path / "a", [server.url(name) for name in files])
        with closing(open_corpus(cfg)) as corpus:
            expected = batches(corpus, range(60))
        patient = open_corpus(replace(cfg, data_dir=str(tmp_path / "b")))
        hasty = open_corpus(replace(cfg, data_dir=str(tmp_path / "c"), outage_timeout=0))
        server.down = True
        with closing(patient), closing(hasty):
            assert not patient.ready(55 * STEP, STEP)
            with pytest.raises(RunError):
                batches(hasty, range(60))
            assert not patient.ready(55 * STEP, STEP)
            server.down = False
            assert batches(patient, range(55, 60)) == expected[55:]


def test_a_bad_record_far_in_stops_the_run_only_when_it_is_reached(tmp_path):
    (tmp_path / "rows.jsonl").write_bytes(jsonl(ROWS) + b'{"text": \n' + jsonl(ROWS))
    with closing(open_corpus(streamed(tmp_path, str(tmp_path / "rows.jsonl")))) as corpus:
        batches(corpus, range(60))
        with pytest.raises(UserError, match="line 40[12]"):
            batches(corpus, range(60, 90))


def test_chats_stream_packed_and_can_be_mixed_with_text(tmp_path):
    rows = chats(1400)
    source = {save(tmp_path / "chats.jsonl", rows): 1.0, save(tmp_path / "rows.jsonl", ROWS): 1.0}
    with closing(open_corpus(streamed(tmp_path, source))) as corpus:
        batches(corpus, range(40))
        bookmarks = corpus.bookmarks(40 * STEP)
        expected = batches(corpus, range(40, 44))
        chat = corpus.parts[0]
        answers = 0
        all_shards(corpus)
        for bin in chain(chat.val, map(chat.feed.shard, range(chat.feed.end.index + 1))):
            targets = np.stack([bin.row(i, 500).targets for i in range(bin.rows(500))])
            assert (targets != IGNORE).any(axis=1).all()
            answers += (targets != IGNORE).sum()
        assert answers == pytest.approx(sum(len(row["answer"].encode()) + 1 for row in rows), rel=0.001)
    cfg = streamed(tmp_path / "new", source)
    with closing(open_corpus(cfg, corpus.tokenizer, bookmarks)) as resumed:
        assert batches(resumed, range(40, 44)) == expected


def test_max_tokens_ends_a_stream(tmp_path):
    with closing(open_corpus(streamed(tmp_path, save(tmp_path / "rows.jsonl", ROWS), max_tokens=100_000))) as corpus:
        assert len(all_shards(corpus)) + corpus.parts[0].val[0].tokens == 100_000


def test_max_epochs_gets_the_length_of_a_stream_whose_start_is_unlike_the_rest(tmp_path):
    rows = [f"{i} " + "plain " * 100 for i in range(300)] + texts(600, 800)
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(jsonl(rows)))
    with closing(open_corpus(streamed(tmp_path, str(tmp_path / "rows.jsonl.gz"), max_epochs=1))) as corpus:
        estimate = corpus.epoch_rows()
        all_shards(corpus)
        assert estimate == pytest.approx(corpus.epoch_rows(), rel=0.02)


@pytest.mark.parametrize("data_dir", ["a", "b"])
@pytest.mark.parametrize("source", ["URL", "hf://datasets/owner/corpus/rows.jsonl"])
def test_a_url_that_changes_between_two_starts_is_noticed(tmp_path, capsys, monkeypatch, data_dir, source):
    path = "/datasets/owner/corpus/resolve/main/rows.jsonl"
    with Server({path: jsonl(ROWS)}) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url())
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        source = source.replace("URL", server.url(path))
        with closing(open_corpus(streamed(tmp_path / "a", source))) as first:
            bookmarks = json.loads(json.dumps(first.bookmarks(0)))
        assert "changed" not in capsys.readouterr().err
        server.files[path] = jsonl(ROWS).replace(b"No. 399", b"No. 999")
        open_corpus(streamed(tmp_path / data_dir, source), first.tokenizer, bookmarks).close()
    assert capsys.readouterr().err.count("has changed on the server") == 1


def test_a_stream_validates_on_its_own_files_and_trains_on_all_the_rest(tmp_path):
    for name, rows in {"train": ROWS, "valid": ["held"], "test": ["secret"]}.items():
        save(tmp_path / "set" / f"{name}.jsonl", [{"body": row} for row in rows])
    open_corpus(streamed(tmp_path, str(tmp_path / "set"), text_field="body", dataset="named")).close()
    with closing(open_corpus(streamed(tmp_path, None, dataset="named"))) as corpus:
        assert documents_of(corpus, "val") == ["held"]
        assert split_documents(all_shards(corpus), corpus.tokenizer) == ROWS


def test_prepare_writes_only_the_first_part(tmp_path, capsys):
    source = save(tmp_path / "rows.jsonl", ROWS)
    main([f"--source={source}", f"--data_dir={tmp_path}", "--stream", "--shard_tokens=16384", "--tokenizer=bpe300"])
    assert "only the first part" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.rglob("*.bin")) == ["000000.bin", "val.bin"]
