"""Train one small GPT for each corpus and tokenizer, and compare them in bits per character.

python -m tools.sweep                                            the grid in config/sweep.py
python -m tools.sweep --quick --only_corpus=python               a trial of one row of it
python -m tools.sweep --corpora=a.txt,b/ --schemes=char,bpe512   your own; train.py's settings apply too
"""

import glob
import json
import os
import re
import shutil
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from harness.checkpoints.runs import parse_run_args
from harness.errors import RunError, UserError, choose, explain, note
from harness.files import lock_folder, read_json, write_file
from harness.settings import Config
from harness.settings.cli import BUNDLED, build_config, digest, parse_args, read_config, split_args
from prepare.sources import is_remote
from tools.sweep.cell import FORMAT, RECORD, SHARED, Cell, differences, held_out, on_excerpt, values, write_excerpt
from tools.sweep.report import draw_heatmap, format_table, ranked

COMMON = "corpora schemes quick only_corpus only_scheme force out_dir max_iters max_chars batch_size n_layer device"
QUICK = {"max_iters": 200, "max_chars": 400_000}
RESULTS, HEATMAP = "results.json", "heatmap.png"
UNSAFE = r'\x00-\x20/\\<>:"|*?,'  # in a folder's name, or in a list on the command line
UNSUITED = {
    "source": "--corpora names the texts",
    "dataset": "--corpora names the texts",
    "tokenizer": "--schemes names the tokenizers",
    "init_from": "every cell starts from scratch, and resumes by itself",
    "max_tokens": "each tokenizer would get another text; --max_chars gives them the same",
    "stream": "the held-out text must be known whole",
    "eval_only": "a finished grid is printed without training",
    "dry_run": "`python train.py config/sweep.py --dry_run` plans one cell",
}


def read_settings(argv: Sequence[str]) -> Config:
    """config/sweep.py, then the user's files, then --quick, then the flags."""
    base = str(BUNDLED / "sweep.py")
    parse_args(argv, __doc__, COMMON.split())  # for --help
    files, flags = split_args(argv)
    layers = [*map(read_config, [base, *files])]
    quick = build_config([*layers, flags]).quick
    cfg = build_config([*layers, QUICK if quick else {}, flags])
    if not cfg.out_dir:
        name = Path(str(parse_run_args([base, *argv]).out_dir)).name
        cfg.out_dir = str(Path("out", "sweep-" * (not name.startswith("sweep")) + name + "-quick" * quick))
    return cfg


def name_of(entry: str) -> str:
    """The name of its file or folder, without suffixes or anything that a file system might refuse."""
    path = unquote(urlsplit(entry).path) if is_remote(entry) else os.path.abspath(entry)  # noqa: PTH100 (keeps links)
    parts = re.split(r"[/\\]", re.split(r"[*?]", path)[0])
    stems = (re.sub(r"(\.[A-Za-z]+)?(\.(gz|zst|bz2|xz))?$", "", part) for part in reversed(parts))
    names = (re.sub(f"[{UNSAFE}]+", "_", stem).strip("._")[:60] for stem in stems)
    return next((name for name in names if name not in ("", "tokenizer")), "corpus")


def named(entries: list[str]) -> dict[str, str]:
    """Each entry under a name of its own, which it may give as NAME=ENTRY."""
    names: dict[str, str] = {}
    for entry in dict.fromkeys(entries):
        on_disk = glob.glob(entry)  # noqa: PTH207 (a path such as lang=fr/*.txt gives no name)
        given = None if on_disk else re.fullmatch(f"([^{UNSAFE}.=]{{1,60}})=(.+)", entry)
        name, entry = given.groups() if given else (name_of(entry), entry)
        if name.lower() in (RESULTS, HEATMAP, *map(str.lower, names)):  # some file systems ignore case
            name = f"{name}-{digest(entry)}"
        names[name] = entry
    return names


def picked(names: dict[str, str], only: list[str], kind: str) -> list[str]:
    """The names that --only_corpus or --only_scheme picks, by name or by entry."""
    if not names:
        raise UserError(f"the grid has no {kind}.\nGive at least one each of --corpora and --schemes.")
    for word in sorted(set(only) - set(names.values())):
        choose(f"--only_{kind}", word, names)  # refuses a name that the grid lacks
    return [name for name, entry in names.items() if not only or name in only or entry in only]


def plan(cfg: Config, folder: Path) -> tuple[list[Cell], list[Cell]]:
    """All the cells, and the chosen ones."""
    for key, reason in UNSUITED.items():
        if getattr(cfg, key) != getattr(Config(), key):
            raise UserError(f"the sweep does not take {key}: {reason}.\nLeave it out.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("the sweep runs in one process.\nStart it with python, not torchrun.")
    if not (cfg.val_fraction or cfg.val_source):
        raise UserError("the sweep compares on held-out text.\nRaise --val_fraction, or give --val_source.")
    corpora, schemes = named(cfg.corpora), named(cfg.schemes)
    rows, columns = picked(corpora, cfg.only_corpus, "corpus"), picked(schemes, cfg.only_scheme, "scheme")
    run = replace(cfg, overwrite=False, block_size=cfg.block_size or 128)
    cells = [
        Cell(corpus, scheme, replace(run, source=source, tokenizer=tokenizer, out_dir=str(folder / corpus / scheme)))
        for corpus, source in corpora.items()
        for scheme, tokenizer in schemes.items()
    ]
    return cells, [cell for cell in cells if cell.corpus in rows and cell.scheme in columns]


def check_conflicts(folder: Path, cells: list[Cell]) -> None:
    """Refuse, before anything is changed, to replace the user's files or take other settings' work for this grid's."""
    empty = (folder / RESULTS).is_file() and (folder / RESULTS).read_bytes() == b"[]\n"
    for path in [] if empty or any(folder.glob(f"*/*/{RECORD}")) else [folder / RESULTS, folder / HEATMAP]:
        if path.exists():
            raise UserError(f"{path} belongs to no cell of a sweep.\nMove it, or choose another --out_dir.")
    for cell in cells:
        conflict = ""
        with suppress(UserError, OSError):  # say, a missing corpus: that fails in its turn, and the rest go on
            conflict = cell.conflict()
        if conflict:
            cure = "Restore that, choose another --out_dir, or pass --force to train the chosen cells again."
            raise UserError(f"{cell.folder} was trained otherwise ({conflict}).\n{cure}")


def publish(folder: Path, cfg: Config, cells: list[Cell]) -> list[dict[str, Any]]:
    """Gather every finished cell in the folder, this grid's first, and update results.json and the heatmap."""
    paths = dict.fromkeys([*(cell.folder / RECORD for cell in cells), *sorted(folder.glob(f"*/*/{RECORD}"))])
    texts, results = {}, []
    for cell in cells:
        with suppress(UserError, OSError):
            texts[cell.corpus] = cell.settings["text"]
    for path in paths:
        with suppress(UserError):  # not there yet; or damaged, which is reported when the cell is chosen
            record = read_json(path, FORMAT)
            if result := record.get("result"):
                text = texts.setdefault(result["corpus"], record["settings"]["text"])
                results.append(result | {"stale": bool(differences(record, values(cfg, SHARED) | {"text": text}))})
    results, path = ranked(results), folder / RESULTS
    content = json.dumps(results, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
    if not path.exists() or path.read_bytes() != content or (results and not (folder / HEATMAP).exists()):
        (folder / HEATMAP).unlink(missing_ok=True)
        write_file(path, content)
        if results:
            draw_heatmap(results, folder / HEATMAP)
    return results


@contextmanager
def surviving(what: object, failures: dict[str, int]) -> Iterator[None]:
    """Report a failure, keep its exit status, and go on. A signal is no Exception, so it ends the sweep."""
    try:
        yield
    except Exception as error:
        message, failures[str(what)] = explain(error) or (traceback.format_exc().rstrip(), 1)
        note(f"{what}: {message}")


def sweep(cfg: Config) -> tuple[list[dict[str, Any]], dict[str, int]]:
    """Run the chosen cells. Return what results.json holds, and the exit status of each thing that failed."""
    folder, afresh = Path(cfg.out_dir or "out/sweep").expanduser(), cfg.force or cfg.overwrite
    cells, chosen = plan(cfg, folder)
    failures, texts = dict[str, int](), dict[str, list[str]]()
    with lock_folder(folder):
        check_conflicts(folder, [] if afresh else chosen)
        for number, cell in enumerate(chosen, start=1):
            with surviving(cell, failures):
                if cell.corpus in failures or (not afresh and cell.finished()):
                    continue
                if cell.corpus not in texts:
                    with surviving(cell.corpus, failures):  # once, so that a dead server is not waited for again
                        write_excerpt(cell.cfg)
                        texts = {cell.corpus: held_out(on_excerpt(cell.cfg))}
                if cell.corpus in texts:
                    note(f"[{number}/{len(chosen)}] {cell}: training; see {cell.folder / 'log.txt'}")
                    try:
                        result = cell.run(texts[cell.corpus], afresh)
                    finally:  # after a failure or a signal too: --force may have removed a result
                        publish(folder, cfg, cells)
                    note(f"  {result['bits_per_char']:.3f} bits per character" + ", but lossy" * result["lossy"])
        return publish(folder, cfg, cells), failures


def main(argv: Sequence[str] | None = None) -> None:
    cfg = read_settings(sys.argv[1:] if argv is None else argv)
    results, failures = sweep(cfg)
    if results:
        print(format_table(results, shutil.get_terminal_size().columns if sys.stdout.isatty() else None), flush=True)
        note(f"{RESULTS} and {HEATMAP} are in {cfg.out_dir}")
    if failures:
        error = UserError if set(failures.values()) == {2} else RunError
        raise error(f"no new result for {', '.join(failures)}.\nFix the causes above, and run the sweep again.")
