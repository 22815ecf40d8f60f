"""Scores the cells of a grid in bits per character, ranks them within each corpus, and shows them."""

import math
import shutil
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch

from harness.checkpoints.migrate import read_model_config
from harness.checkpoints.models import find_model
from harness.distributed import start_processes
from harness.errors import note
from harness.files import Json
from harness.report.columns import GAP, aligned, width
from harness.settings.defaults import Facts, resolve
from prepare import open_corpus
from sample import Sampler, load_model, read_start
from tools.comparison.pictures import Tile, draw_heatmap
from tools.comparison.table import cut, on_one_line
from tools.sweep.texts import held_out
from train import estimate_loss

FIGURES = {"tokens_per_char": "tokens/char", "val_loss": "val loss", "bits_per_char": "bits/char", "bpb": "bpb"}
FOOTNOTES = {
    "stale": "stale: trained with other settings or code, or on another text, so not ranked",
    "lossy": "lossy: pays nothing for the held-out text that it loses, so not ranked",
    "quick": "--quick: a trial, too short to rank tokenizers for long runs",
}


def score(given: Json, result: Json, start: str) -> Json:
    """Scores a run's best model on all the held-out text, and draws a sample. Its last model may have overfitted.

    The total loss includes the special tokens that end documents. It is divided by the text's characters and by its
    bytes, which are the same for every tokenizer. One that cannot reproduce the text is lossy.
    """
    cfg = replace(resolve(given, Facts()), eval_rows=0)
    saved = find_model(str(cfg.folder / "best"))
    tokenizer = saved.tokenizer()
    with start_processes(cfg) as world, closing(open_corpus(cfg, tokenizer)) as corpus:
        model = load_model(saved, world.device)
        loss = estimate_loss(model, corpus, cfg, world)["val_loss"]
        bits = loss * (corpus.parts[0].val[0].tokens - 1) / math.log(2)  # every token but the first is a target
        prompt = tokenizer.encode_prompt(read_start(start, cfg.encoding))
        sampler = Sampler(model, tokenizer, cfg, torch.Generator(world.device).manual_seed(cfg.seed))
        with world.inference(model):
            drawn = [tokens[0] for tokens in sampler.generate(prompt)]

    texts = held_out(cfg)
    text = "".join(texts)
    text_bytes = len(text.encode(errors="surrogatepass"))
    encoded = tokenizer.encode_batch(texts)
    decoded = "".join(tokenizer.decode(ids) for ids in encoded)
    return {
        "vocab_size": tokenizer.vocab_size,
        "tokens_per_char": sum(len(ids) for ids in encoded) / len(text),
        "val_loss": loss,
        "bits_per_char": bits / len(text),
        "bpb": bits / text_bytes,
        "sample": tokenizer.decode(prompt + drawn),
        "lossy": decoded != text,
        "lost_chars": max(0, len(text) - len(decoded)),
        "val_chars": len(text),
        "val_bytes": text_bytes,
        "best_step": read_model_config(saved.folder)["step"],
        "params": result["params"],
        "steps": result["steps"],
        "stale": False,
    }


def mark(cell: Json) -> str:
    """Returns why a cell is not ranked, or "" if it is."""
    return next((key for key in ("stale", "lossy") if cell[key]), "")


def ranked(cells: list[Json]) -> list[Json]:
    """Returns the cells grouped by corpus, each with its rank there."""
    grouped = []
    for corpus in dict.fromkeys(cell["corpus"] for cell in cells):
        row = [cell for cell in cells if cell["corpus"] == corpus]
        bits = sorted(cell["bits_per_char"] for cell in row if not mark(cell))
        for cell in row:
            rank = None if mark(cell) else 1 + bits.index(cell["bits_per_char"])
            grouped.append(cell | {"rank": rank})
    return grouped


def format_table(cells: list[Json], columns: int | None = None) -> str:
    """Returns the table. Samples go last, where they push no column out of line, and are cut to fit in `columns`."""
    rows = [["corpus", "scheme", "vocab", *FIGURES.values(), "best step", "rank"]]
    for cell in cells:
        figures = [f"{cell['vocab_size']:,}", *(f"{cell[key]:.3f}" for key in FIGURES)]
        step = f"{cell['best_step']}/{cell['steps']}"
        rows.append([cell["corpus"], cell["scheme"], *figures, step, mark(cell) or str(cell["rank"])])
    lines = [line + GAP for line in aligned(rows, names=2)]
    room = max(20, columns - width(lines[0])) if columns else sys.maxsize
    samples = ["sample", *(cut(on_one_line(cell["sample"]), room) for cell in cells)]
    return "\n".join(line + sample for line, sample in zip(lines, samples, strict=True))


def tile_of(cell: Json, cells: list[Json]) -> Tile:
    """Languages differ far more than tokenizers do, so a cell's colour is its excess over the best of its corpus."""
    bits = cell["bits_per_char"]
    if mark(cell):
        lost = f", {cell['lost_chars'] / cell['val_chars']:.1%} lost" if mark(cell) == "lossy" else ""
        return Tile(cell["corpus"], cell["scheme"], f"({bits:.2f})\n{mark(cell)}{lost}", math.nan)
    best = min(other["bits_per_char"] for other in cells if other["corpus"] == cell["corpus"] and other["rank"])
    excess = bits / best - 1
    standing = f"+{excess:.1%}" if excess else "best"
    return Tile(cell["corpus"], cell["scheme"], f"{bits:.2f}\n{standing}", excess)


def show(cells: list[Json], folder: Path) -> None:
    notes = "\n".join(text for key, text in FOOTNOTES.items() if any(cell[key] for cell in cells))
    columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    print(f"{format_table(cells, columns)}\n\n{notes}".rstrip(), flush=True)
    tiles = [tile_of(cell, cells) for cell in cells]
    draw_heatmap(tiles, folder / "heatmap.png", "Bits per held-out character (lower is better)", below=notes)
    note(f"results.json and heatmap.png are in {folder}")
