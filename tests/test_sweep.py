"""The corpus × tokenizer grid: its scores against a plain computation, and what it keeps, skips and refuses."""

import json
import math
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from helpers import ROOT, assert_same_run, events, losses, snapshot, write_corpus
from matplotlib.figure import Figure
from server import Server

from harness.checkpoints.models import find_model
from harness.checkpoints.saving import Saver
from harness.errors import RunError, Stopped, UserError
from harness.report.columns import width
from harness.report.logger import Report
from harness.runs import code
from harness.settings import SamplingSettings
from harness.settings.cli import command_table, split_args
from sample import Sampler, load_model
from tools import sweep
from tools.comparison.pictures import draw_heatmap
from tools.sweep.grid import GridSettings, read_grid
from tools.sweep.names import named
from tools.sweep.scores import format_table, ranked, tile_of
from train import train

RELEASE = ROOT / "tests/fixtures/format_1_f687d67"
TINY = {
    "corpora": "corpus.txt", "schemes": "char,byte", "out_dir": "grid", "device": "cpu", "compile": False,
    "n_layer": 1, "n_head": 2, "n_embd": 16, "block_size": 16, "batch_size": 16,
    "max_iters": 4, "eval_interval": 2, "max_new_tokens": 8,
}  # fmt: skip


@pytest.fixture(autouse=True)
def no_pictures(workspace, monkeypatch):
    """Drawing takes longer than these runs do."""
    monkeypatch.setattr(Report, "plot", lambda self: None)
    monkeypatch.setattr("tools.sweep.scores.draw_heatmap", lambda tiles, to, *_, **__: to.write_text(ascii(tiles)))


def run(**changes):
    sweep.main([f"--{key}={value}" for key, value in (TINY | changes).items()])
    return results(changes.get("out_dir", "grid"))


def results(folder="grid"):
    cells = json.loads(Path(folder, "results.json").read_bytes())
    return {(cell["corpus"], cell["scheme"]): cell for cell in cells}


def times(folder):
    return {path: path.stat().st_mtime_ns for path in snapshot(folder)}


def signal_at(monkeypatch, owner, method, when=lambda self: True):
    original = getattr(owner, method)

    def signalling(self, *args, **keywords):
        if when(self):
            os.kill(os.getpid(), signal.SIGTERM)
        return original(self, *args, **keywords)

    monkeypatch.setattr(owner, method, signalling)


def write_books():
    Path("books").mkdir()
    for letter in "abc":
        Path(f"books/{letter}.txt").write_text(" ".join(f"{letter}{n}" for n in range(3000)))


# ---- Scores ----


def total_loss(model, ids, block_size):
    """The summed loss of every token but the first, a window at a time."""
    total = 0
    for start in range(0, len(ids) - 1, block_size):
        window = torch.tensor([ids[start : start + block_size + 1]])
        total += model(window[:, :-1], window[:, 1:])["loss"].item()
    return total


def test_every_scheme_is_scored_on_all_the_same_characters():
    text = Path("corpus.txt").read_text("utf-8")
    held = text[int(len(text) * 0.9) :]
    cells = run(schemes="char,byte,bpe270", eval_iters=1, batch_size=2, learning_rate=0.03, val_fraction=0.1)
    for cell in cells.values():
        saved = find_model(f"grid/corpus/{cell['scheme']}/best")
        tokenizer = saved.tokenizer()
        ids = tokenizer.encode(held)
        nats = total_loss(load_model(saved), [tokenizer.bos_id, *ids, tokenizer.eos_id], TINY["block_size"])
        assert cell["val_loss"] == pytest.approx(nats / (len(ids) + 1), rel=1e-5)
        assert cell["bits_per_char"] == pytest.approx(nats / math.log(2) / len(held), rel=1e-5)
        assert cell["bpb"] == pytest.approx(nats / math.log(2) / len(held.encode()), rel=1e-5)
        assert cell["tokens_per_char"] == len(ids) / len(held)
        assert cell["vocab_size"] == tokenizer.vocab_size
    fewest_bits_first = sorted(cells.values(), key=lambda cell: cell["bits_per_char"])
    assert [cell["rank"] for cell in fewest_bits_first] == [1, 2, 3]


def test_a_cell_is_the_run_that_train_makes_of_the_same_settings():
    run(schemes="char")
    shared = {key: value for key, value in TINY.items() if key not in ("corpora", "schemes")}
    train("config/sweep.py", shared, source="corpus.txt", tokenizer="char", out_dir="alone")
    assert_same_run("grid/corpus/char", "alone")


def test_an_overfitted_cell_is_scored_and_sampled_at_its_best():
    Path("corpus.txt").write_text("ab" * 450 + "cdefghijkl" * 10)  # what it learns is of no use on the last tenth
    sampling = {"max_new_tokens": 200, "temperature": 1.1, "top_k": 5}
    [cell] = run(schemes="char", max_iters=20, eval_interval=10, learning_rate=0.03, seed=7, **sampling).values()
    best = min(events("grid/corpus/char", "eval"), key=lambda row: row["val_loss"])
    assert cell["best_step"] == best["step"] < cell["steps"]
    assert cell["val_loss"] == pytest.approx(best["val_loss"])

    saved = find_model("grid/corpus/char/best")
    tokenizer = saved.tokenizer()
    sampler = Sampler(load_model(saved), tokenizer, SamplingSettings(**sampling), torch.Generator().manual_seed(7))
    drawn = [tokens[0] for tokens in sampler.generate([tokenizer.bos_id])]
    assert cell["sample"] == tokenizer.decode(drawn)


def test_a_scheme_that_loses_text_is_marked_and_not_ranked(capsys):
    Path("corpus.txt").write_text("the wheel turns.\n" * 100)
    Path("odd.txt").write_text("the wheel turns.\n" * 99 + "the zebra naps..\n")
    cells = run(corpora="corpus.txt,odd.txt", schemes="word,char")
    word = cells["odd", "word"]
    char = cells["odd", "char"]
    assert word["bits_per_char"] < char["bits_per_char"]
    assert word["lossy"]
    assert word["lost_chars"] == len("zebranaps")
    assert word["rank"] is None
    assert char["rank"] == 1
    assert cells["corpus", "word"]["rank"] == 1  # there it knows every word
    [marked] = [line for line in capsys.readouterr().out.splitlines() if " lossy " in line]
    assert marked.split()[:2] == ["odd", "word"]


def test_a_cap_draws_on_every_book(capsys):
    write_books()
    [char] = run(corpora="books", schemes="char", max_chars=6000).values()
    assert set("abc") <= set(find_model("grid/books/char/best").tokenizer().vocabulary)
    assert char["source"] == "books"
    assert 500 < char["val_chars"] <= 600
    assert "all over" in capsys.readouterr().err

    cells = run(corpora="books", schemes="char,byte", max_chars=6000)
    assert cells["books", "byte"]["val_chars"] == char["val_chars"]
    assert not any(cell["stale"] for cell in cells.values())


# ---- Running it again ----


def test_a_second_run_prints_the_same_and_trains_nothing(monkeypatch, capsys):
    run()
    first = capsys.readouterr()
    assert "val loss" not in first.err
    assert "val loss" in Path("grid/corpus/char/log.txt").read_text("utf-8")
    monkeypatch.delattr("train.train_step")
    run()
    assert capsys.readouterr().out == first.out


def test_a_signal_stops_the_sweep_and_the_cut_cell_resumes(monkeypatch):
    reference = run(out_dir="reference")
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        signal_at(patch, Report, "step", lambda report: report.progress.step == 3)
        run()
    assert not Path("grid/corpus/byte").exists()
    with pytest.raises(UserError, match="max_iters 4 → 6"):
        run(max_iters=6)
    assert run() == reference
    assert [row["step"] for row in events("grid/corpus/char", "resume")] == [3]
    assert_same_run("grid/corpus/char", "reference/corpus/char")


def test_a_signal_while_a_cell_finishes_stops_the_sweep_too(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        signal_at(patch, Saver, "finish")
        run()
    assert not Path("grid/corpus/byte").exists()
    assert list(run()) == [("corpus", "char"), ("corpus", "byte")]


def test_a_sweep_of_the_release_keeps_its_finished_cell_and_finishes_its_stopped_one(workspace):
    for name in ("sweep", "data"):
        shutil.copytree(RELEASE / name, workspace / name)
    shutil.copy(RELEASE / "corpus.txt", workspace)
    finished = snapshot("sweep/corpus/char/checkpoints")
    command = (
        "--corpora=corpus.txt --schemes=char,byte --n_layer=1 --n_head=1 --n_embd=8 --n_hidden=8 --block_size=16 "
        "--batch_size=2 --eval_interval=4 --eval_iters=1 --log_interval=1 --keep_last=1 --compile=False "
        "--max_iters=8 --max_new_tokens=5 --out_dir=sweep --device=cpu"
    )
    sweep.main(command.split())

    assert snapshot("sweep/corpus/char/checkpoints") == finished
    assert [row["step"] for row in events("sweep/corpus/byte", "resume")] == [4]
    uninterrupted = json.loads((RELEASE / "losses.json").read_bytes())["sweep/corpus/byte"]
    assert losses("sweep/corpus/byte") == pytest.approx(uninterrupted, rel=1e-6)
    cells = results("sweep").values()
    assert [cell["bits_per_char"] for cell in cells] == pytest.approx([4.768, 8.142], abs=5e-4)
    assert [cell["rank"] for cell in cells] == [1, 2]


def test_only_and_force_touch_the_chosen_cells_and_keep_the_others():
    write_corpus(Path("other.txt"), seed=1)
    both = {"corpora": "corpus.txt,other.txt"}
    assert list(run(**both, only_corpus="other", only_scheme="byte")) == [("other", "byte")]
    cells = run(**both, only_scheme="char")
    assert list(cells) == [("other", "byte"), ("other", "char"), ("corpus", "char")]

    before = {(corpus, scheme): times(f"grid/{corpus}/{scheme}/final") for corpus, scheme in cells}
    assert run(**both, only_corpus="other.txt", only_scheme="char", force=True) == cells
    for corpus, scheme in cells:
        was_trained_again = times(f"grid/{corpus}/{scheme}/final") != before[corpus, scheme]
        assert was_trained_again == ((corpus, scheme) == ("other", "char"))


def test_other_settings_or_another_text_are_refused_or_marked_but_never_reused():
    run(max_chars=5000)
    before = times("grid")
    with pytest.raises(UserError, match="max_chars 5000 → 6000"):
        run(max_chars=6000)
    assert times("grid") == before

    cells = run(max_chars=6000, force=True, only_scheme="char").values()
    assert [cell["stale"] for cell in cells] == [False, True]
    assert [cell["rank"] for cell in cells] == [1, None]
    write_corpus(Path("corpus.txt"), seed=1)
    with pytest.raises(UserError, match="no new result for corpus × char"):
        run(max_chars=6000, only_scheme="char")
    assert all(cell["stale"] for cell in results().values())


def test_a_default_that_is_spelled_out_is_no_edit():
    first = run(schemes="char")
    assert run(schemes="char", n_kv_head=TINY["n_head"]) == first


def test_an_edit_of_the_code_never_gets_the_old_scores(monkeypatch):
    read_source = code.read_source

    def append_to_model(line):
        edited = read_source("model.py") + line
        monkeypatch.setattr(code, "read_source", lambda name: edited if name == "model.py" else read_source(name))

    first = run()
    append_to_model(b"# a comment\n")
    assert run() == first
    append_to_model(b"IGNORE = -2\n")
    with pytest.raises(UserError, match=r"trained otherwise \(the code of model.py\)"):
        run()
    assert [cell["stale"] for cell in run(force=True, only_scheme="char").values()] == [False, True]


def test_other_sampling_settings_draw_again_without_training():
    [first] = run(schemes="char").values()
    before = times("grid/corpus/char/best")
    [second] = run(schemes="char", start="the mi").values()
    assert second["sample"].startswith("the mi")
    assert second | {"sample": ""} == first | {"sample": ""}
    assert times("grid/corpus/char/best") == before


def test_a_tokenizer_file_is_a_scheme_known_by_its_contents():
    run()
    shutil.copytree("grid/corpus/byte/best", "mine")
    cells = run(schemes="mine/tokenizer.json")
    assert cells["corpus", "mine"]["bits_per_char"] == cells["corpus", "byte"]["bits_per_char"]
    shutil.copytree("grid/corpus/char/best", "mine", dirs_exist_ok=True)
    with pytest.raises(UserError, match=r"trained otherwise \(the contents of tokenizer"):
        run(schemes="mine/tokenizer.json")


# ---- Failures and mistakes ----


def test_mistakes_are_reported_and_the_rest_go_on(capsys):
    chats = [json.dumps({"question": f"{n} + 1?", "answer": f"{n + 1}"}) for n in range(30)]
    Path("chats.jsonl").write_text("\n".join(chats))
    with Server() as server, pytest.raises(UserError, match="for gone; missing; chats; corpus × bpe2\\."):
        run(corpora=[server.url("gone.txt"), "missing.txt", "chats.jsonl", "corpus.txt"], schemes="bpe2,char")
    assert len(server.log) == 1
    assert list(results()) == [("corpus", "char")]
    output = capsys.readouterr()
    assert "bits/char" in output.out
    for cause in ("HTTP 404", "no file or folder", "holds chats", "out of range"):
        assert cause in output.err


@pytest.mark.parametrize("failure", [RunError("diverged"), ZeroDivisionError("a bug")])
def test_a_failed_cell_fails_the_sweep_at_its_end_and_is_tried_again(monkeypatch, capsys, failure):
    def fail_on_char(given, **flags):
        if given["tokenizer"] == "char":
            raise failure
        return train(given, **flags)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="corpus × char"):
        patch.setattr("tools.sweep.grid.train", fail_on_char)
        run()
    assert str(failure) in capsys.readouterr().err
    assert list(results()) == [("corpus", "byte")]
    assert set(run()) == {("corpus", "char"), ("corpus", "byte")}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"only_corpus": "corpse"}, "Did you mean corpus?"),
        ({"only_scheme": "char,bite"}, "Did you mean byte?"),
        ({"schemes": ""}, "has no scheme"),
        ({"source": "corpus.txt"}, "--corpora"),
        ({"max_tokens": 100}, "--max_chars"),
        ({"val_fraction": 0}, "held-out"),
    ],
)
def test_a_mistake_in_the_settings_is_refused_before_anything_is_written(workspace, changes, message):
    with pytest.raises(UserError, match=message):
        run(**changes)
    assert list(workspace.iterdir()) == [workspace / "corpus.txt"]


def test_two_sweeps_cannot_share_a_folder():
    with FileLock("grid/.lock"), pytest.raises(UserError, match="another run is using grid"):
        run()


@pytest.mark.parametrize("name", ["results.json", "heatmap.png"])
def test_the_users_own_results_are_never_replaced(name):
    Path(name).write_text("mine")
    with pytest.raises(UserError, match=name):
        run(out_dir=".", force=True)
    assert Path(name).read_text() == "mine"


# ---- Settings and names ----


def read_settings(words):
    return read_grid(split_args(words, command_table(GridSettings)))


def test_flags_beat_quick_which_beats_config_files():
    Path("mine.py").write_text("max_iters = 900\nn_layer = 2\n")
    mine = read_settings(["mine.py"])
    quick = read_settings(["mine.py", "--quick"])
    flagged = read_settings(["--max_iters=5", "mine.py", "--quick"])
    assert mine["max_iters"] == 900
    assert quick["max_iters"] < mine["max_iters"]
    assert quick["max_chars"] < mine["max_chars"]
    assert quick["n_layer"] == 2
    assert flagged == quick | {"max_iters": 5, "out_dir": flagged["out_dir"]}


@pytest.mark.parametrize(
    ("line", "folder"),
    [
        ("", "sweep"),
        ("--quick", "sweep-quick"),
        ("mine.py", "sweep-mine"),
        ("mine.py --quick", "sweep-mine-quick"),
        ("--quick --max_iters=5", "sweep-max_iters=5-quick"),
        ("--corpora=a.txt --only_scheme=char --force --start=Once --batch_size=2", "sweep"),
    ],
)
def test_a_trial_has_a_folder_of_its_own(line, folder):
    Path("mine.py").write_text("n_layer = 2\n")
    assert read_settings(line.split())["out_dir"] == f"out/{folder}"


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        ("books/Moby Dick.txt", "Moby_Dick"),
        ("books/", "books"),
        ("books/**/*.txt", "books"),
        ("../น้ำ.jsonl.gz", "น้ำ"),
        ("น้ำ=water.txt", "น้ำ"),
        ("https://example.com/a%3Ab.txt?raw=1", "a_b"),
        ("https://example.com/", "corpus"),
        ("Qwen/Qwen3-0.6B", "Qwen3-0.6B"),
        ("/models/mine/tokenizer.json", "mine"),
    ],
)
def test_an_entry_is_named_after_its_file_or_folder(entry, name):
    assert list(named([entry])) == [name]


def test_names_stay_apart_even_where_case_is_ignored():
    entries = ["a/book.txt", "b/book.txt", "c/Book.md", "results.json.txt"]
    names = named([*entries, entries[0]])
    assert list(names.values()) == entries
    lower_case = {name.lower() for name in names}
    assert len(lower_case) == len(entries)
    assert "results.json" not in lower_case


# ---- The table and the heatmap ----


def example(corpus, scheme, bits, **changes):
    values = dict.fromkeys(["vocab_size", "tokens_per_char", "val_loss", "bpb", "best_step", "steps"], 1)
    values |= {"sample": "", "lossy": False, "stale": False, "quick": False}
    values |= {"corpus": corpus, "scheme": scheme, "bits_per_char": bits}
    return values | changes


def test_the_table_lines_up_in_any_script_and_shows_control_codes_as_text():
    assert width("西遊記") == 6
    assert width("ที่นี่") == 2
    cells = ranked([example(name, "char", 1.0, sample=f"@\n\x1b[2J{name * 90}") for name in ("西遊記", "ที่นี่", "en")])
    headings, *lines = format_table(cells, columns=110).split("\n")
    assert len(lines) == len(cells)
    for line in lines:
        assert "@\\n\\x1b[2J" in line
        assert width(line) in (109, 110)  # a wide character may not fit in the last column
        assert width(line.partition("@")[0]) == headings.index("sample")
    assert "西遊記" * 90 in format_table(cells)


def test_the_heatmap_compares_within_a_corpus_and_leaves_out_marked_cells(monkeypatch):
    figures = []
    save = Figure.savefig

    def keep_and_save(figure, *args, **keywords):
        figures.append(figure)
        save(figure, *args, **keywords)

    monkeypatch.setattr(Figure, "savefig", keep_and_save)
    cells = [
        example("$x_$", "a", 2.0),
        example("$x_$", "b", 2.2),
        example("$x_$", "c", 1.0, lossy=True, lost_chars=5, val_chars=20),
        example("西遊記", "a", 6.6),
        example("西遊記", "b", 6.0),
        example("西遊記", "c", 3.0, stale=True),
    ]
    draw_heatmap([tile_of(cell, ranked(cells)) for cell in ranked(cells)], Path("heatmap.png"), "Bits")
    assert Path("heatmap.png").read_bytes().startswith(b"\x89PNG")

    panel = figures[0].axes[0]
    assert [text.get_text() for text in panel.texts] == [
        "2.00\nbest", "2.20\n+10.0%", "(1.00)\nlossy, 25.0% lost",
        "6.60\n+10.0%", "6.00\nbest", "(3.00)\nstale",
    ]  # fmt: skip
    first_row, second_row = panel.images[0].get_array().tolist()  # what is coloured
    assert first_row == pytest.approx([0, 0.1, None])
    assert second_row == pytest.approx([0.1, 0, None])
