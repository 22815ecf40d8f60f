"""With no flags, a run loses no answer, and sizes itself to its data."""

import json
import random
from collections import Counter
from datetime import date
from pathlib import Path

import numpy as np
import pytest
from corpora import chats, prose, save, settings
from helpers import events
from hf_models import edit_config, write_model

from harness.errors import UserError
from harness.settings.defaults import Facts, resolve
from harness.tokenizer import chat, loading
from harness.tokenizer.rows import cut_chat
from prepare import open_corpus
from prepare.__main__ import main as prepare
from train import train

SMALL = {"n_layer": 1, "n_embd": 16, "tokenizer": "byte", "out_dir": "run"}
pytestmark = pytest.mark.usefixtures("workspace")


def settings_of(run):
    return events(run, "start")[-1]["settings"]


def learned_tokens(corpus):
    counts = Counter()
    for split in ("train", "val"):
        rows = corpus.fixed_rows(split)
        targets = rows.batch(range(rows.count)).targets
        counts.update(targets[targets >= 0].tolist())
    return counts


@pytest.mark.parametrize("seed", range(30))
def test_every_target_is_in_one_row_after_the_opening_and_what_came_just_before(seed):
    rng = random.Random(seed)
    turns = [np.full(rng.choice([1, 3, 20, 200]), turn % 2, bool) for turn in range(rng.randint(2, 7))]
    loss = np.concatenate(turns)
    width = rng.choice([2, 3, 9, 33, 129])
    learned = []
    for ids, mask in cut_chat(np.arange(len(loss)), loss, width):
        assert len(ids) <= width and not mask[0] and mask.any()
        first = mask.argmax()
        near = min(width // 4, ids[first]) or 1
        assert ids[first - near : first].tolist() == list(range(ids[first] - near, ids[first]))
        assert ids[: width // 4].tolist() == list(range(min(len(ids), width // 4))) or width < 4
        learned += ids[mask].tolist()
    assert learned == np.flatnonzero(loss).tolist()


@pytest.mark.parametrize("block_size", [8, 50, 4000])
def test_the_answers_are_learned_whole_at_any_block_size(tmp_path, capsys, block_size):
    rows = chats(20) + [{"question": prose(900, i), "answer": prose(300 * i + 1, i)} for i in range(3)]
    cfg = settings(tmp_path, save(tmp_path / "chats.jsonl", rows), block_size=block_size)
    corpus = open_corpus(cfg)
    tokenizer = corpus.tokenizer
    expected = Counter({tokenizer.eos_id: len(rows)})
    for row in rows:
        expected.update(tokenizer.encode(row["answer"]))
    assert learned_tokens(corpus) == expected

    first_time = capsys.readouterr().err
    open_corpus(cfg)
    assert "question as the prompt" in first_time and "chats: " in first_time
    assert capsys.readouterr().err == first_time.replace("prepared", "found")


def test_a_few_hundred_chats_get_enough_steps_and_evaluations_as_the_plan_said(capsys):
    edit_config(write_model(Path("base"), "llama"), max_position_embeddings=4096)
    command = {"init_from": "base", "source": save(Path("chats.jsonl"), chats(300)), "lora_rank": 2, "out_dir": "run"}
    plan = train(command, dry_run=True)
    assert not Path("data").exists() and not Path("run").exists()
    result = train(command)
    said = capsys.readouterr().err
    assert result["steps"] >= 40 and 2 < plan["passes"] <= 3 and 8 <= len(events("run", "eval")) <= 14
    assert plan["sized"].items() <= settings_of("run").items()
    assert "chats: 300 whole" in said and f"sized with --block_size={plan['sized']['block_size']}" in said
    assert f"validation loss {result['val_loss_before']:.4f} → {result['val_loss']:.4f}" in said
    assert result["val_loss_before"] == events("run", "eval")[0]["val_loss"]
    assert train(command) == result


def tickets():
    return save(Path("chats.jsonl"), [{"question": prose(20 + 10 * i, i), "answer": "Oil it."} for i in range(60)])


def test_chats_choose_the_block_size_and_their_bins_are_found_again(capsys):
    prepare([f"--source={tickets()}", "--tokenizer=byte"])
    assert "chats: 60 whole" in capsys.readouterr().err
    train(SMALL, source="chats.jsonl", max_iters=1)
    train(SMALL, source="chats.jsonl", max_iters=2)
    [folder] = Path("data").glob("[!.]*")
    assert settings_of("run")["block_size"] > 600
    train(SMALL, dataset=folder.name, max_iters=1, out_dir="named")
    assert settings_of("named")["block_size"] == settings_of("run")["block_size"]
    train(SMALL, source="chats.jsonl", max_iters=1, out_dir="given", block_size=48, batch_size=3, eval_interval=7)
    assert [settings_of("given")[key] for key in ("block_size", "batch_size", "eval_interval")] == [48, 3, 7]


def test_bins_of_a_given_block_size_are_not_written_again_when_chats_choose_the_same():
    size = train(SMALL, source=tickets(), dry_run=True)["sized"]["block_size"]
    prepare(["--source=chats.jsonl", "--tokenizer=byte", f"--block_size={size}"])
    [path] = Path("data").glob("*/train.bin")
    written = path.stat().st_mtime_ns
    prepare(["--source=chats.jsonl", "--tokenizer=byte"])
    assert [path.stat().st_mtime_ns for path in Path("data").glob("*/train.bin")] == [written]


def test_they_choose_no_more_than_the_model_and_the_memory_allow():
    edit_config(write_model(Path("base"), "llama"), max_position_embeddings=200)
    train(init_from="base", source=tickets(), max_iters=1, out_dir="run")
    assert settings_of("run")["block_size"] == 200
    large = {"source": "chats.jsonl", "tokenizer": "byte", "n_embd": 64, "n_hidden": 65536, "dry_run": True}
    roomy = train(large, memory_gb=50)
    tight = train(large, memory_gb=2.5)
    assert tight["sized"]["block_size"] < roomy["sized"]["block_size"] and tight["memory_gb"] <= 2.5


def test_one_very_long_chat_does_not_leave_a_small_file_without_steps():
    source = save(Path("chats.jsonl"), [*chats(100), {"question": "All?", "answer": prose(3000)}])
    assert train(SMALL, source=source, dry_run=True)["steps"] >= 40


def test_a_large_file_of_chats_is_read_to_its_end():
    base = {"vocab_size": 50, "block_size": 2048}
    cfg = resolve({"init_from": "base"}, Facts(base, 50, epoch_rows=9000, block_size=512, chat_rows=9000))
    assert cfg.max_iters * cfg.rows_per_step >= 9000


def test_in_a_mixture_every_chat_is_read_and_much_text_keeps_its_usual_context():
    source = save(Path("chats.jsonl"), [{"question": f"{n}?", "answer": "Aye."} for n in range(400)])
    train(SMALL, source={source: 1, save(Path("small.txt"), prose(900)): 1}, eval_interval=0)
    meta = json.loads(next(Path("data").glob("*/meta.json")).read_text())
    rows = events("run", "start")[0]["steps"] * settings_of("run")["batch_size"]
    assert rows / 2 * meta["parts"][0]["row"] >= meta["parts"][0]["train"]["tokens"]
    few = save(Path("few.jsonl"), [{"question": f"{n}?", "answer": "Aye."} for n in range(20)])
    mixture = {few: 1, save(Path("large.txt"), prose(50_000)): 9}
    assert (
        train(SMALL, source=mixture, dry_run=True)["sized"]["block_size"]
        == train(SMALL, dry_run=True)["sized"]["block_size"]
    )


def test_a_chat_past_the_limit_is_refused_with_its_line(tmp_path):
    source = save(tmp_path / "chats.jsonl", [*chats(20), {"question": "?", "answer": "word " * 10**6}])
    with pytest.raises(UserError, match="line 21: a chat has 5,000,.* characters, and the most is"):
        open_corpus(settings(tmp_path, source))


def test_a_template_gets_todays_date_and_a_run_keeps_the_day_of_its_bins(monkeypatch):
    write_model(Path("base"), "llama")
    dated = (
        "{{ strftime_now('%d %b %Y') }}" + json.loads(Path("base/tokenizer_config.json").read_text())["chat_template"]
    )
    Path("base/chat_template.jinja").write_text(dated)
    command = {"init_from": "base", "source": save(Path("chats.jsonl"), chats(20)), "out_dir": "run"}
    train(command, max_iters=1)

    class Later(date):
        today = classmethod(lambda cls: date(2031, 2, 3))

    for module in (chat, loading):
        monkeypatch.setattr(module, "date", Later)
    train(command, max_iters=1, out_dir="second")
    Path("data").rename("lost")
    assert train(command, max_iters=2)["steps"] == train(command, max_iters=2, out_dir="second")["steps"] == 2
    tokenizer = loading.load_tokenizer("run/final")
    assert tokenizer.decode(chat.chat_prompt(tokenizer, [{"role": "user", "content": "?"}])).startswith("03 Feb 2031")
