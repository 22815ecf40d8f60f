import json
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from corpora import chats, documents_of, jsonl, prose, save, settings, texts, tokens_of
from server import Server
from test_tokenizer import sentencepiece_style

from harness.errors import UserError
from harness.tokenizer import PIECE
from harness.tokenizer.vocabularies import from_characters, make_tokenizer
from model import IGNORE
from prepare import open_corpus
from prepare.__main__ import main
from prepare.bins import foreign
from prepare.bins.pieces import read_pieces
from prepare.dataset import find_dataset
from prepare.readers.documents import Reader
from prepare.sources.find import list_files

ROOT = Path(__file__).parent.parent


def meta_of(cfg):
    return json.loads((find_dataset(cfg) / "meta.json").read_text())


def datasets(cfg):
    return sorted(path.name for path in Path(cfg.data_dir).glob("[!.]*"))


def shown(capsys, cfg, *flags):
    keys = ("source", "data_dir", "tokenizer", "block_size", "val_fraction", "train_on", "dataset")
    given = [f"--{key}={getattr(cfg, key)}" for key in keys]
    main([*given, "--show=-1", *flags])
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("tokenizer", ["char", "byte", "bpe300"])
@pytest.mark.parametrize("length", [10, 1003, 3 * PIECE + 7])
def test_one_text_holds_out_exactly_its_last_characters(tmp_path, tokenizer, length):
    text = prose(length)
    cfg = settings(tmp_path, save(tmp_path / "book.txt", text), tokenizer=tokenizer)
    corpus = open_corpus(cfg)
    meta = meta_of(cfg)
    cut = int(length * 0.9)
    for split, expected in ("train", text[:cut]), ("val", text[cut:]):
        assert tokens_of(corpus, split) == [2, *corpus.tokenizer.backend.encode(expected).ids, 3]
        assert (meta[f"{split}_chars"], meta[f"{split}_bytes"]) == (len(expected), len(expected.encode()))
        assert (find_dataset(cfg) / f"{split}.bin").stat().st_size == 2 * meta[f"{split}_tokens"]


def test_a_long_text_gains_no_space_where_it_is_cut(tmp_path):
    text = prose(2 * PIECE)
    tokenizer = sentencepiece_style(tmp_path / "llama")
    corpus = open_corpus(settings(tmp_path, save(tmp_path / "book.txt", text)), tokenizer)
    assert "".join(documents_of(corpus, "train") + documents_of(corpus, "val")) == text


@pytest.mark.parametrize("count", [2, 3, 30, 400, 2500])
def test_documents_fall_on_one_side_with_their_duplicates(tmp_path, count):
    rows = texts(count, 40)
    rows += rows[::2]
    corpus = open_corpus(settings(tmp_path, save(tmp_path / "rows.jsonl", rows)))
    train = documents_of(corpus, "train")
    val = documents_of(corpus, "val")
    assert train
    assert val
    assert not set(train) & set(val)
    assert sorted(train + val) == sorted(rows)
    if count >= 30:
        assert 0.06 < len(val) / len(rows) < 0.14


@pytest.mark.parametrize(("sizes", "whole"), [([8, 9], False), ([0.01, 20], False), ([7, 8, 9, 10] * 2, True)])
def test_a_few_books_give_a_sensible_share(tmp_path, sizes, whole):
    books = [prose(int(size * 10_000), seed) for seed, size in enumerate(sizes)]
    for i, book in enumerate(books):
        save(tmp_path / "books" / f"{i}.txt", book)
    corpus = open_corpus(settings(tmp_path, str(tmp_path / "books")))
    train = documents_of(corpus, "train")
    val = documents_of(corpus, "val")
    assert len("".join(train + val)) == len("".join(books))
    assert 0.09 < len("".join(val)) / len("".join(books)) < 0.16
    assert (sorted(train + val) == sorted(books)) == whole


def test_reading_from_any_pieces_place_gives_the_rest(tmp_path):
    save(tmp_path / "all" / "a.txt", prose(5 * PIECE))
    save(tmp_path / "all" / "b.jsonl", ["short", prose(3 * PIECE, 1), *chats(2), "x" * (PIECE + 1)])
    reader = Reader(list_files(str(tmp_path / "all")))
    pieces = [(piece.text, piece.key, piece.first, piece.last, piece.place) for piece in read_pieces(reader)]
    for i, (*_, place) in enumerate(pieces):
        rest = read_pieces(reader, start=place)
        assert [(piece.text, piece.key, piece.first, piece.last, piece.place) for piece in rest] == pieces[i:]


@pytest.mark.parametrize(
    ("text", "caps"),
    [("ab ba " * 1500 + " zq" * 333, {}), ("ab ba " * 400 + "x" * 600 + " zq" * 9333, {"max_tokens": 3000})],
    ids=["whole", "capped"],
)
def test_a_tokenizer_learns_nothing_from_the_held_out_text(tmp_path, text, caps):
    cfg = settings(tmp_path, save(tmp_path / "book.txt", text), **caps)
    assert not any("zq" in token for token in open_corpus(replace(cfg, tokenizer="bpe300")).tokenizer.vocabulary)
    assert meta_of(replace(cfg, tokenizer="char"))["val_unknown"] == 0
    if not caps:
        assert meta_of(replace(cfg, tokenizer="word"))["val_unknown"] >= 333


@pytest.mark.parametrize("tokenizer", ["byte", "bpe300"])
def test_caps_cut_within_what_is_kept(tmp_path, tokenizer):
    text = prose(2 * PIECE)
    cfg = settings(tmp_path, save(tmp_path / "book.txt", text), tokenizer=tokenizer)
    corpus = open_corpus(replace(cfg, max_chars=5000))
    assert documents_of(corpus, "train") + documents_of(corpus, "val") == [text[:4500], text[4500:5000]]
    corpus = open_corpus(replace(cfg, max_tokens=5000))
    assert text.startswith("".join(documents_of(corpus, "train") + documents_of(corpus, "val")))
    assert 4490 < len(tokens_of(corpus, "train")) <= 4500
    assert 490 < len(tokens_of(corpus, "val")) <= 500
    meta = meta_of(replace(cfg, source=save(tmp_path / "rows.jsonl", texts(300)), max_tokens=2000))
    assert 1790 < meta["train_tokens"] <= 1800
    assert 190 < meta["val_tokens"] <= 200


@pytest.mark.parametrize(
    ("name", "content", "message"), [("a.txt", "x", "one char"), ("a.jsonl", chats(1), "one chat")]
)
def test_too_little_to_split_is_refused(tmp_path, name, content, message):
    cfg = settings(tmp_path, save(tmp_path / name, content))
    with pytest.raises(UserError, match=message):
        open_corpus(cfg)
    assert datasets(cfg) == []


def test_a_large_vocabulary_gets_32_bit_bins(tmp_path):
    text = "".join(map(chr, range(0x20000, 0x20000 + 70_000)))
    cfg = settings(tmp_path, save(tmp_path / "book.txt", text), tokenizer="char", encoding="utf-8")
    assert meta_of(cfg)["dtype"] == "uint32"
    assert documents_of(open_corpus(cfg), "val") == [text[63_000:]]


def test_bins_are_reused_until_the_recipe_or_the_source_changes(tmp_path):
    cfg = settings(tmp_path, save(tmp_path / "rows.jsonl", texts(20)))
    folder = find_dataset(cfg)
    written = (folder / "train.bin").stat().st_mtime_ns
    os.utime(cfg.source, (0, 0))
    assert folder.name.startswith("rows-byte-")
    assert find_dataset(replace(cfg, block_size=8, train_on="all")) == folder
    assert (folder / "train.bin").stat().st_mtime_ns == written
    assert find_dataset(replace(cfg, val_fraction=0.2)) != folder
    save(tmp_path / "rows.jsonl", [text.replace("No.", "no.") for text in texts(20)])
    assert find_dataset(cfg) != folder


RELEASE = ROOT / "tests/fixtures/format_1_f687d67"


@pytest.mark.parametrize("meta_file", sorted(RELEASE.glob("data/[!.]*/meta.json")), ids=lambda path: path.parent.name)
def test_the_releases_datasets_open(tmp_path, meta_file):
    meta = json.loads(meta_file.read_text())
    shutil.copytree(meta_file.parent, tmp_path / "data" / "stored")
    cfg = settings(tmp_path, None, dataset="stored", tokenizer=None)
    corpus = open_corpus(cfg, produce=False)
    assert corpus.fingerprint == meta["fingerprint"]
    for split in ("train", "val"):
        assert len(tokens_of(corpus, split)) == meta[f"{split}_tokens"]


def test_a_named_dataset_is_never_replaced_unasked(tmp_path, capsys):
    source = save(tmp_path / "data" / "mine" / "input.txt", prose(2000))
    cfg = settings(tmp_path, str(Path(source).parent), dataset="mine")
    first = open_corpus(cfg).fingerprint
    assert open_corpus(cfg).fingerprint == open_corpus(replace(cfg, source=None, tokenizer=None)).fingerprint == first
    for other in (replace(cfg, tokenizer="char", overwrite=True), replace(cfg, source=None, tokenizer="char")):
        with pytest.raises(UserError, match="prepared with tokenizer=byte"):
            open_corpus(other)
    with pytest.raises(UserError, match="another tokenizer"):
        open_corpus(cfg, make_tokenizer("char", ["abc"]))
    with pytest.raises(UserError, match="no bins in .*\n.*mine"):
        open_corpus(replace(cfg, source=None, dataset="mien"))
    rows = shown(capsys, replace(cfg, tokenizer="char"), "--overwrite")
    assert "".join(row["text"] for row in rows) == Path(source).read_text("utf-8")
    save(Path(source), prose(2000, 1))
    with pytest.raises(UserError, match="another source"):
        open_corpus(replace(cfg, tokenizer="char"))


def test_a_checkpoints_tokenizer_gives_the_same_corpus_anywhere(tmp_path):
    cfg = settings(tmp_path, save(tmp_path / "rows.jsonl", texts(40)), tokenizer="unigram290")
    first = open_corpus(cfg)
    assert open_corpus(cfg, first.tokenizer).fingerprint == first.fingerprint
    assert len(datasets(cfg)) == 1
    moved = settings(tmp_path / "new", shutil.move(cfg.source, tmp_path / "moved.jsonl").as_posix())
    assert open_corpus(moved, first.tokenizer).fingerprint == first.fingerprint
    stranger = make_tokenizer("unigram290", [prose(3000, 9).upper()])
    assert open_corpus(moved, stranger).fingerprint != first.fingerprint


def test_bins_of_a_remote_source_need_no_network(tmp_path):
    with Server({"rows.jsonl": jsonl(texts(20))}) as server:
        cfg = settings(tmp_path, server.url("rows.jsonl"), outage_timeout=0)
        first = open_corpus(cfg).fingerprint
    shutil.rmtree(tmp_path / "data" / "downloads")
    assert open_corpus(cfg).fingerprint == first


def test_damaged_bins_are_refused(tmp_path):
    cfg = settings(tmp_path, save(tmp_path / "book.txt", prose(500)))
    os.truncate(find_dataset(cfg) / "train.bin", 100)
    with pytest.raises(UserError, match="train.bin is missing or damaged"):
        open_corpus(cfg)


def test_a_bad_record_leaves_no_bins_unless_it_is_skipped_and_counted(tmp_path):
    (tmp_path / "rows.jsonl").write_bytes(jsonl(texts(1500, 10)) + b'{"text": "cut\n' + jsonl(["", "last"]))
    cfg = settings(tmp_path, str(tmp_path / "rows.jsonl"))
    with pytest.raises(UserError, match="line 1501"):
        open_corpus(cfg)
    assert not list((tmp_path / "data").rglob("*.bin"))
    meta = meta_of(replace(cfg, on_bad_record="skip"))
    assert meta["train_documents"] + meta["val_documents"] == 1501
    assert sum(meta["parts"][0]["left_out"].values()) == 2


def test_two_that_prepare_at_once_take_turns(tmp_path, capsys):
    cfg = settings(tmp_path, save(tmp_path / "rows.jsonl", texts(100)), tokenizer="unigram290")
    with ThreadPoolExecutor(3) as pool:
        assert len({corpus.fingerprint for corpus in pool.map(open_corpus, [cfg] * 3)}) == 1
    assert capsys.readouterr().err.count("prepared ") == 1


# Forks once for each change that preparing makes to the disk, and kills the child just before that change.
KILLER = """
import itertools, os, shutil, signal, sys
from pathlib import Path
from corpora import settings, tokens_of
from prepare import open_corpus

folder, source, dataset = Path(sys.argv[1]), sys.argv[2], sys.argv[3] or None
cfg = settings(folder, source, dataset=dataset)

def outcome():
    corpus = open_corpus(cfg)
    assert not list(folder.rglob("*.draft"))
    return corpus.fingerprint, tokens_of(corpus, "train"), tokens_of(corpus, "val")

expected = outcome()
for moment in itertools.count():
    shutil.rmtree(cfg.data_dir)
    Path(cfg.data_dir, dataset or "").mkdir(parents=True)
    if os.fork() == 0:
        events = itertools.count()
        def hook(event, args):
            changes = event in ("os.rename", "os.mkdir", "os.remove") or event == "open" and args[2] & os.O_CREAT
            if changes and next(events) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(hook)
        open_corpus(cfg)
        os._exit(0)
    status = os.wait()[1]
    assert outcome() == expected
    if status == 0:
        print(moment)
        break
    assert os.WTERMSIG(status) == signal.SIGKILL
"""


@pytest.mark.skipif(os.name == "nt", reason="needs fork and SIGKILL")
@pytest.mark.parametrize("dataset", ["", "named"])
def test_a_kill_at_any_moment_leaves_nothing_that_is_read(tmp_path, dataset):
    source = save(tmp_path / "rows.jsonl", texts(20))
    env = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}", "TOKENIZERS_PARALLELISM": "false"}
    done = subprocess.run([sys.executable, "-c", KILLER, tmp_path, source, dataset], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    assert int(done.stdout) > 10


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_chats_are_packed_whole_with_loss_where_it_was_asked_for(tmp_path, capsys, train_on):
    rows = chats(300)
    cfg = settings(tmp_path, save(tmp_path / "chats.jsonl", rows), block_size=400, train_on=train_on)
    expected = []
    for row in rows:
        text = f"<user>{row['question']}</user>\n<assistant>{row['answer']}"
        trained = text if train_on == "all" else row["answer"]
        expected.append((text, trained))
    documents = shown(capsys, cfg)
    assert sorted((row["text"], row["trained"]) for row in documents) == sorted(expected)
    corpus = open_corpus(cfg)
    train = [row for row in documents if row["split"] == "train"]
    batch = corpus.batch(0, corpus.epoch_rows())
    inputs = batch.inputs.numpy()
    targets = batch.targets.numpy()
    assert (targets != IGNORE).any(axis=1).all()
    assert not np.isin(targets, [0, 2]).any()
    assert (targets != IGNORE).sum() == sum(len(row["trained"].encode()) + 1 for row in train)
    assert (inputs == 0).mean() < 0.05
    assert find_dataset(replace(cfg, block_size=500)) != find_dataset(cfg)


def test_the_end_marker_is_learned_when_it_also_pads(tmp_path):
    cfg = settings(tmp_path, save(tmp_path / "chats.jsonl", chats(50)), block_size=300)
    corpus = open_corpus(cfg, replace(make_tokenizer("byte"), pad_id=3))
    rows = [corpus.fixed_rows(split) for split in ("train", "val")]
    assert sum((fixed.batch(range(fixed.count)).targets == 3).sum() for fixed in rows) == 50


def test_long_chats_are_counted_and_every_row_has_a_target(tmp_path, capsys):
    rows = [{"question": f"{i}", "answer": "a"} for i in range(30)]
    rows += [{"question": f"{i}", "answer": "a" * 99} for i in range(7)]
    rows += [{"question": f"{i}" * 99, "answer": "a"} for i in range(4)]
    cfg = settings(tmp_path, save(tmp_path / "chats.jsonl", rows), block_size=64, val_fraction=0.3)
    corpus = open_corpus(cfg)
    assert "30 whole, 11 longer than a row" in capsys.readouterr().err
    assert (corpus.batch(0, corpus.epoch_rows()).targets != IGNORE).any(dim=1).all()


def test_text_beside_chats_is_packed_with_them_and_all_trained_on(tmp_path, capsys):
    save(tmp_path / "both" / "a.jsonl", chats(20))
    save(tmp_path / "both" / "b.jsonl", texts(20, 50))
    documents = shown(capsys, settings(tmp_path, str(tmp_path / "both"), block_size=300))
    assert sorted(row["text"] for row in documents if row["text"] == row["trained"]) == sorted(texts(20, 50))
    assert len(documents) == 40


def test_a_mixture_has_one_tokenizer_and_draws_by_weight(tmp_path):
    a = save(tmp_path / "a.txt", "a" * 5000)
    b = save(tmp_path / "b.txt", "b" * 900)
    cfg = settings(tmp_path, {a: 1.0, b: 3.0}, tokenizer="char")
    corpus = open_corpus(cfg)
    rows = corpus.batch(0, 100).inputs.tolist()
    assert [corpus.tokenizer.decode(row)[0] for row in rows].count("b") == 75
    assert open_corpus(replace(cfg, source={a: 2.0, b: 6.0})).fingerprint == corpus.fingerprint
    assert open_corpus(replace(cfg, source={a: 1.0, b: 1.0})).fingerprint != corpus.fingerprint
    assert len(datasets(cfg)) == 1
    with pytest.raises(UserError, match="weight above 0"):
        open_corpus(replace(cfg, source={a: -1.0, b: 1.0}))


def nanogpt_bins(folder, text):
    characters = sorted(set(text))
    folder.mkdir(parents=True)
    stoi = {character: id for id, character in enumerate(characters)}
    meta = {"vocab_size": len(stoi), "itos": dict(enumerate(characters)), "stoi": stoi}
    (folder / "meta.pkl").write_bytes(pickle.dumps(meta))
    for split, part in ("train", text[:900]), ("val", text[900:]):
        np.array([stoi[character] for character in part], np.uint16).tofile(folder / f"{split}.bin")
    return characters


def test_nanogpts_character_bins_are_used_as_they_are(tmp_path, capsys):
    text = prose(1000)
    characters = nanogpt_bins(tmp_path / "data" / "theirs", text)
    cfg = settings(tmp_path, "a config's own source.txt", dataset="theirs", tokenizer="char")
    corpus = open_corpus(cfg)
    assert corpus.tokenizer.vocab_size == len(characters)
    assert corpus.tokenizer.eos_id is None
    assert [row["text"] for row in shown(capsys, cfg)] == [text[:900], text[900:]]
    assert open_corpus(cfg, from_characters(characters)).fingerprint == corpus.fingerprint
    with pytest.raises(UserError, match="another tokenizer"):
        open_corpus(cfg, make_tokenizer("char", [text]))
    with pytest.raises(UserError, match="another trainer's bins"):
        main([f"--data_dir={cfg.data_dir}", "--dataset=theirs", f"--source={__file__}"])


def test_a_pickle_that_names_code_is_refused(tmp_path):
    nanogpt_bins(tmp_path / "data" / "theirs", prose(1000))
    (tmp_path / "data" / "theirs" / "meta.pkl").write_bytes(pickle.dumps({"itos": Path("x")}))
    with pytest.raises(UserError, match="runs no pickled code"):
        open_corpus(settings(tmp_path, None, dataset="theirs"))


@pytest.mark.parametrize(("magic", "dtype"), foreign.LLMC.items())
def test_llmc_shards_are_used_as_they_are(tmp_path, magic, dtype):
    folder = tmp_path / "data" / "web"
    ids = np.arange(300) % 260
    make_tokenizer("byte").save(tmp_path / "tokenizer")
    folder.mkdir(parents=True)
    for name, part in zip(["train_000001", "train_000002", "val_000000"], np.split(ids, 3), strict=True):
        header = np.array([magic, 1, len(part)] + [0] * 253, np.int32)
        (folder / f"web_{name}.bin").write_bytes(header.tobytes() + part.astype(dtype).tobytes())
    cfg = settings(tmp_path, None, dataset="web", tokenizer=str(tmp_path / "tokenizer"))
    corpus = open_corpus(cfg)
    assert tokens_of(corpus, "train") + tokens_of(corpus, "val") == ids.tolist()
    make_tokenizer("char", ["abc"]).save(tmp_path / "tokenizer")
    with pytest.raises(UserError, match="holds the id 99"):
        open_corpus(cfg)
    os.truncate(folder / "web_val_000000.bin", 1100)
    with pytest.raises(UserError, match="web_val_000000.bin is cut short"):
        open_corpus(cfg)


@pytest.mark.slow
def test_nanogpts_gpt2_bins_suit_the_imported_gpt2(tmp_path):
    imported = make_tokenizer("openai-community/gpt2")
    text = prose(1000)
    (tmp_path / "data" / "owt").mkdir(parents=True)
    for split in ("train", "val"):
        np.array(imported.encode(text), np.uint16).tofile(tmp_path / "data" / "owt" / f"{split}.bin")
    cfg = settings(tmp_path, None, dataset="owt", tokenizer=None)
    for corpus in (open_corpus(cfg), open_corpus(cfg, imported)):
        assert corpus.tokenizer.decode(tokens_of(corpus, "val")) == text
    with pytest.raises(UserError, match="another tokenizer"):
        open_corpus(cfg, make_tokenizer("HuggingFaceTB/SmolLM2-135M"))
    ours = settings(tmp_path, save(tmp_path / "book.txt", text), dataset="ours", tokenizer="gpt2")
    assert open_corpus(ours).fingerprint == open_corpus(ours, imported).fingerprint
