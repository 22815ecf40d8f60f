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
from helpers import ROOT, assert_same_run, events, snapshot, write_corpus
from matplotlib.image import imread
from server import Server

from harness.checkpoints import runs, saving
from harness.checkpoints.models import find_model
from harness.errors import RunError, Stopped, UserError
from harness.report.logger import Report
from harness.settings import Config
from sample import generate, load_model
from tools import sweep
from tools.sweep import cell as sweep_cell
from tools.sweep.report import draw_heatmap, format_table, ranked, width

TINY = {
    "corpora": "corpus.txt", "schemes": "char,byte", "out_dir": "grid", "device": "cpu", "compile": False,
    "n_layer": 1, "n_head": 2, "n_embd": 16, "block_size": 16, "batch_size": 16,
    "max_iters": 4, "eval_interval": 2, "max_new_tokens": 8,
}  # fmt: skip


@pytest.fixture(autouse=True)
def no_pictures(workspace, monkeypatch):
    """Drawing takes longer than these runs do."""
    monkeypatch.setattr(Report, "plot", lambda self: None)
    monkeypatch.setattr(sweep, "draw_heatmap", lambda results, to: to.write_text(json.dumps(results)))


def run(**changes):
    sweep.main([f"--{key}={value}" for key, value in (TINY | changes).items()])
    return results(changes.get("out_dir", "grid"))


def results(folder="grid"):
    return {(cell["corpus"], cell["scheme"]): cell for cell in json.loads(Path(folder, "results.json").read_bytes())}


def times(folder):
    return {path: path.stat().st_mtime_ns for path in snapshot(folder)}


def signal_at(monkeypatch, owner, method, when=lambda self: True):
    original = getattr(owner, method)

    def signalling(self, *args, **keywords):
        if when(self):
            os.kill(os.getpid(), signal.SIGTERM)
        return original(self, *args, **keywords)

    monkeypatch.setattr(owner, method, signalling)


def test_every_scheme_is_scored_on_all_the_same_characters():
    text = Path("corpus.txt").read_text("utf-8")
    held = text[int(len(text) * 0.9) :]
    cells = run(schemes="char,byte,bpe270", eval_iters=1, batch_size=2, learning_rate=0.03)
    for (_, scheme), cell in cells.items():
        saved = find_model(f"grid/corpus/{scheme}/best")
        model, tokenizer = load_model(saved), saved.tokenizer()
        ids = torch.tensor([tokenizer.bos_id, *tokenizer.encode(held), tokenizer.eos_id])
        windows = [ids[None, start : start + 17] for start in range(0, len(ids) - 1, 16)]
        loss_sum = sum(model(window[:, :-1], window[:, 1:]).item() for window in windows)
        assert cell["val_loss"] == pytest.approx(loss_sum / (len(ids) - 1), rel=1e-5)
        assert cell["bits_per_char"] == pytest.approx(loss_sum / math.log(2) / len(held), rel=1e-5)
        assert cell["bpb"] == pytest.approx(loss_sum / math.log(2) / len(held.encode()), rel=1e-5)
        assert (cell["tokens_per_char"], cell["vocab_size"]) == ((len(ids) - 2) / len(held), tokenizer.vocab_size)
    assert [cell["rank"] for cell in sorted(cells.values(), key=lambda cell: cell["bits_per_char"])] == [1, 2, 3]


def test_an_overfitted_cell_is_scored_and_sampled_at_its_best():
    Path("corpus.txt").write_text("ab" * 450 + "cdefghijkl" * 10)  # what it learns is of no use on the last tenth
    [cell] = run(schemes="char", max_iters=20, eval_interval=10, learning_rate=0.03, max_new_tokens=200).values()
    best = min(events("grid/corpus/char", "eval"), key=lambda row: row["val_loss"])
    assert cell["best_step"] == best["step"] < cell["steps"]
    assert cell["val_loss"] == pytest.approx(best["val_loss"])
    saved, cfg = find_model("grid/corpus/char/best"), Config(max_new_tokens=200, temperature=0.8, top_k=40)
    tokenizer, generator = saved.tokenizer(), torch.Generator().manual_seed(cfg.seed)
    drawn = generate(load_model(saved), [tokenizer.bos_id], cfg, generator, tokenizer.vocab_size)
    assert cell["sample"] == tokenizer.decode(token for [token] in drawn)


def test_a_scheme_that_loses_text_is_marked_and_not_ranked(capsys):
    Path("corpus.txt").write_text("the wheel turns.\n" * 100)
    Path("odd.txt").write_text("the wheel turns.\n" * 99 + "the zebra naps..\n")
    cells = run(corpora="corpus.txt,odd.txt", schemes="word,char")
    word, char = cells["odd", "word"], cells["odd", "char"]
    assert word["bits_per_char"] < char["bits_per_char"]
    assert (word["lossy"], word["lost_chars"], word["rank"], char["rank"]) == (True, len("zebranaps"), None, 1)
    assert cells["corpus", "word"]["rank"] == 1  # there it knows every word
    assert [" lossy " in line for line in capsys.readouterr().out.splitlines()[1:5]] == [False, False, True, False]


def test_a_second_run_prints_the_same_without_loading_or_changing_anything(monkeypatch, capsys):
    run()
    first, before = capsys.readouterr(), times("grid")
    assert "val loss" not in first.err and "val loss" in Path("grid/corpus/char/log.txt").read_text("utf-8")
    for name in "train", "load_model", "make_plans":
        monkeypatch.delattr(sweep_cell, name)
    run()
    assert (capsys.readouterr().out, times("grid")) == (first.out, before)


def test_a_signal_stops_the_sweep_and_the_cut_cell_resumes(monkeypatch):
    reference = run(out_dir="reference")
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        signal_at(patch, Report, "step", lambda report: report.progress.step == 3)
        run()
    assert not results() and not Path("grid/corpus/byte").exists()
    with pytest.raises(UserError, match="max_iters 4 → 6"):
        run(max_iters=6)
    assert run() == reference
    assert [row["step"] for row in events("grid/corpus/char", "resume")] == [3]
    assert_same_run("grid/corpus/char", "reference/corpus/char")


def test_a_signal_while_a_cell_finishes_stops_the_sweep_too(monkeypatch):
    signal_at(monkeypatch, saving, "finish_run")
    with pytest.raises(Stopped):
        run()
    assert not Path("grid/corpus/byte").exists()


def test_mistakes_are_reported_and_the_rest_go_on(capsys):
    chats = (json.dumps({"question": f"{n} + 1?", "answer": f"{n + 1}"}) for n in range(30))
    Path("chats.jsonl").write_text("\n".join(chats))
    with Server() as server, pytest.raises(UserError, match="for gone, missing, chats, corpus × bpe2\\."):
        run(corpora=[server.url("gone.txt"), "missing.txt", "chats.jsonl", "corpus.txt"], schemes="bpe2,char")
    assert len(server.log) == 1 and list(results()) == [("corpus", "char")]
    output = capsys.readouterr()
    assert "bits/char" in output.out
    assert all(cause in output.err for cause in ("HTTP 404", "no file or folder", "holds chats", "out of range"))


@pytest.mark.parametrize("failure", [RunError("diverged"), ZeroDivisionError("a bug")])
def test_a_failed_cell_fails_the_sweep_at_its_end_and_is_tried_again(monkeypatch, capsys, failure):
    def train(cfg, real=sweep_cell.train):
        if cfg.tokenizer == "char":
            raise failure
        return real(cfg)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="corpus × char"):
        patch.setattr(sweep_cell, "train", train)
        run()
    assert str(failure) in capsys.readouterr().err and list(results()) == [("corpus", "byte")]
    assert list(run()) == [("corpus", "char"), ("corpus", "byte")]


def test_only_and_force_touch_the_chosen_cells_and_keep_the_others():
    write_corpus(Path("other.txt"), seed=1)
    both = {"corpora": "corpus.txt,other.txt"}
    assert list(run(**both, only_corpus="other", only_scheme="byte")) == [("other", "byte")]
    cells, before = run(**both, only_scheme="char"), times("grid")
    assert list(cells) == [("corpus", "char"), ("other", "char"), ("other", "byte")]
    assert run(**both, only_corpus="other.txt", only_scheme="char", force=True) == cells
    changed = {path for path, time in times("grid").items() if before[path] != time and len(path.parts) > 2}
    assert {path.parts[1:3] for path in changed} == {("other", "char")}
    assert Path("grid/other/char/final/config.json") in changed


def test_other_settings_or_another_text_are_refused_or_marked_but_never_reused():
    run(quick=True)
    before = times("grid")
    with pytest.raises(UserError, match="max_chars 400000 → 1500000"):
        run()
    assert times("grid") == before
    char, byte = run(force=True, only_scheme="char").values()
    assert [(cell["quick"], cell["stale"], cell["rank"]) for cell in (char, byte)] == [
        (False, False, 1),
        (True, True, None),
    ]
    write_corpus(Path("corpus.txt"), seed=1)
    with pytest.raises(UserError, match=r"trained otherwise \(text "):
        run(only_scheme="char")


def test_an_edit_of_the_code_never_gets_the_old_scores(workspace, monkeypatch):
    for name in runs.CODE:
        shutil.copy(ROOT / name, workspace)
    monkeypatch.setattr(runs, "ROOT", workspace)
    first, source = run(), Path("model.py").read_text("utf-8")
    Path("model.py").write_text(f"{source}# a comment\n", "utf-8")
    assert run() == first
    Path("model.py").write_text(f"{source}IGNORE = -2\n", "utf-8")
    with pytest.raises(UserError, match=r"trained otherwise \(the code of model.py\)"):
        run()
    assert [cell["stale"] for cell in run(force=True, only_scheme="char").values()] == [False, True]


def test_other_sampling_settings_draw_again_without_training():
    [first] = run(schemes="char").values()
    before = times("grid/corpus/char/best")
    [second] = run(schemes="char", start="the mi").values()
    assert second["sample"].startswith("the mi") and second | {"sample": ""} == first | {"sample": ""}
    assert times("grid/corpus/char/best") == before


def test_a_tokenizer_file_is_a_scheme_known_by_its_contents():
    run()
    shutil.copytree("grid/corpus/byte/best", "mine")
    cells = run(schemes="mine/tokenizer.json")
    assert cells["corpus", "mine"]["bits_per_char"] == cells["corpus", "byte"]["bits_per_char"]
    shutil.copytree("grid/corpus/char/best", "mine", dirs_exist_ok=True)
    with pytest.raises(UserError, match=r"trained otherwise \(tokenizer "):
        run(schemes="mine/tokenizer.json")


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
def test_a_mistake_in_the_settings_is_refused_before_anything_is_written(changes, message):
    with pytest.raises(UserError, match=message):
        run(**changes)
    assert os.listdir() == ["corpus.txt"]  # noqa: PTH208


def test_two_sweeps_cannot_share_a_folder():
    with FileLock("grid/.lock"), pytest.raises(UserError, match="another run is using grid"):
        run()


def test_flags_beat_quick_which_beats_config_files_and_a_trial_has_its_own_folder():
    Path("mine.py").write_text("max_iters = 900\nn_layer = 2\n")
    lines = ["", "--quick", "mine.py", "mine.py --quick", "--quick --max_iters=5", "--only_scheme=char --force"]
    settings = [sweep.read_settings(line.split()) for line in lines]
    assert [(cfg.max_iters, cfg.max_chars, cfg.n_layer, Path(cfg.out_dir).name) for cfg in settings] == [
        (3000, 1_500_000, 4, "sweep"),
        (200, 400_000, 4, "sweep-quick"),
        (900, 1_500_000, 2, "sweep-mine"),
        (200, 400_000, 2, "sweep-mine-quick"),
        (5, 400_000, 4, "sweep-max_iters=5-quick"),
        (3000, 1_500_000, 4, "sweep"),
    ]
    assert list(sweep.named(settings[0].corpora)) == ["shakespeare", "proust", "python"]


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
    assert list(sweep.named([entry])) == [name]


def test_names_stay_apart_even_where_case_is_ignored():
    entries = ["a/book.txt", "b/book.txt", "c/Book.md", "results.json.txt"]
    names = sweep.named([*entries, entries[0]])
    assert list(names.values()) == entries and len({"results.json", *map(str.lower, names)}) == 5


def example(corpus, scheme, bits, sample="", lossy=False):
    figures = dict.fromkeys(["vocab_size", "tokens_per_char", "val_loss", "bpb", "steps", "best_step", "val_chars"], 1)
    marks = {"lossy": lossy, "lost_chars": int(lossy), "stale": False, "quick": False}
    return {"corpus": corpus, "scheme": scheme, "bits_per_char": bits, "sample": sample} | figures | marks


def test_the_table_lines_up_in_any_script_and_shows_control_codes_as_text():
    assert (width("西遊記"), width("ที่นี่")) == (6, 2)
    cells = ranked([example(name, "char", 1.0, f"@\n\x1b[2J{name * 90}") for name in ("西遊記", "ที่นี่", "en")])
    lines = format_table(cells, 110).split("\n")
    assert len(lines) == 4 and all("@\\n\\x1b[2J" in line and width(line) in (109, 110) for line in lines[1:])
    assert {width(line.split("@")[0]) for line in lines[1:]} == {lines[0].index("sample")}
    assert "西遊記" * 90 in format_table(cells)


def test_heatmap_colours_compare_within_a_corpus_and_leave_out_a_lossy_cell():
    def colours(scale=1.0, second=2.2, lossy=1.0):
        cells = [example("$x_$", "a", 2.0), example("$x_$", "b", second), example("$x_$", "c", lossy, lossy=True)]
        draw_heatmap(ranked([*cells, example("西遊記", "a", 3 * scale), example("西遊記", "b", 3.6 * scale)]), to)
        pixels, counts = torch.from_numpy(imread(to)[::4, ::4]).flatten(0, 1).unique(dim=0, return_counts=True)
        return pixels[counts > 200].tolist()  # those that fill a cell

    to = Path("heatmap.png")
    assert colours() == colours(scale=3.0, lossy=9.0) != colours(second=2.1)


def test_heatmap_colours_tell_apart_both_close_cells_and_very_poor_ones():
    draw_heatmap(ranked([example("a", str(bits), bits) for bits in (2.0, 2.01, 2.04, 2.8, 3.2)]), to := Path("a.png"))
    pixels, counts = torch.from_numpy(imread(to)[::4, ::4]).flatten(0, 1).unique(dim=0, return_counts=True)
    assert len(filled := pixels[counts > 200]) == 6 and torch.pdist(filled).min() > 0.15  # with the white around them


def write_books():
    Path("books").mkdir()
    for letter in "abc":
        Path(f"books/{letter}.txt").write_text(" ".join(f"{letter}{n}" for n in range(3000)))


def test_a_cap_draws_on_every_book(capsys):
    write_books()
    [cell] = run(corpora="books", schemes="char", max_chars=6000).values()
    assert set("abc") <= set(find_model("grid/books/char/best").tokenizer().vocabulary)
    assert cell["source"] == "books" and 500 < cell["val_chars"] <= 600 and "all over" in capsys.readouterr().err
    assert run(corpora="books", schemes="char,byte", max_chars=6000)["books", "byte"]["val_chars"] == cell["val_chars"]


def test_a_released_sweep_opens_and_its_new_cells_get_its_text(monkeypatch, capsys):
    write_books()
    with monkeypatch.context() as patch:
        patch.setattr(sweep, "write_excerpt", lambda cfg: None)
        first = run(corpora="books", schemes="char", max_chars=6000)
    assert run(corpora="books", schemes="char", max_chars=6000) == first
    run(corpora="books", schemes="char,word", max_chars=6000)
    assert "b" not in find_model("grid/books/word/best").tokenizer().vocabulary
    assert "go on as they began" in capsys.readouterr().err and not Path("grid/books", sweep_cell.EXCERPT).exists()


@pytest.mark.parametrize("name", ["results.json", "heatmap.png"])
def test_the_users_own_results_are_never_replaced(name):
    Path(name).write_text("mine")
    with pytest.raises(UserError, match=name):
        run(out_dir=".", force=True)
    assert Path(name).read_text() == "mine"
