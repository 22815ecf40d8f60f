"""How a race to a peer's loss is run, and the one with nanoGPT, on characters."""

import pickle
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import numpy as np

from data import Bin
from harness.errors import note
from harness.files import Json
from harness.settings.defaults import Facts, resolve
from harness.tokenizer import Tokenizer
from prepare import open_corpus
from tools.bench.cases.bench import Bench, config_for
from tools.bench.jobs import Finished, Job, our_job, peer_job
from tools.bench.results import Row
from tools.bench.workers import nanogpt, ours
from tools.bench.workers.measurements import TimedRun

Racers = dict[str, list[Job[TimedRun]]]  # by name, a job for each seed

SEEDS = (1, 2, 3)


def standings(bench: Bench, racers: Racers, peer: str | None) -> list[Row]:
    """Runs a race, and returns each racer's medians over its seeds. Those that reach the peer's loss get a ratio."""
    jobs = {}
    for name, seeds in racers.items():
        for i, job in enumerate(seeds):
            jobs[f"{name} {i}"] = job
    finished = bench.run(jobs)

    rows = {}
    for name, seeds in racers.items():
        runs = [finished[f"{name} {i}"] for i in range(len(seeds))]
        rows[name] = medians(name, runs)
    for name, row in rows.items():
        if peer and name != peer:
            row.speed_ratio = sooner_by(row, rows[peer])
    return list(rows.values())


def medians(name: str, runs: list[Finished[TimedRun]]) -> Row:
    losses = [run.result.val_loss for run in runs]
    tokens = median(run.result.tokens for run in runs)
    train_s = median(run.result.train_s for run in runs)
    process_s = median(run.process_s for run in runs)
    return Row(name, loss=median(losses), losses=losses, tokens=tokens, train_s=train_s, process_s=process_s)


def sooner_by(row: Row, peer: Row) -> float | None:
    """Returns how many times sooner a racer reached the peer's loss, or None if it did not reach it."""
    assert row.loss is not None and peer.loss is not None
    assert row.train_s and peer.train_s
    if row.loss > peer.loss:
        return None
    return peer.train_s / row.train_s


# ---- nanoGPT ----


@dataclass
class Entry:
    name: str
    config: str  # a bundled one
    seeds: tuple[int, ...] = SEEDS


ENTRIES = [
    Entry("speedrun.py: any shape", "speedrun"),
    Entry("shakespeare_char.py: nanoGPT's shape", "shakespeare_char"),
    Entry("speedrun_adamw.py: its model, tuned", "speedrun_adamw"),
    Entry("shakespeare_long.py: its shape and time", "shakespeare_long", seeds=(1,)),
]


def race_nanogpt(bench: Bench) -> Iterator[Row]:
    """Yields the standings of some bundled configs against nanoGPT's recipe for a CPU."""
    options = bench.options
    text = {"source": options.source} if options.source else {}
    dataset = bench.scratch / "nanogpt"
    vocab_size = write_for_nanogpt(bench.given("bins", ENTRIES[0].config, text), dataset)

    racers: Racers = {}
    settings: dict[str, Json] = {}  # each racer's, for counting its FLOPs
    peer = None
    if options.nanogpt:
        peer = "nanoGPT"
        work = nanogpt.Work(options.nanogpt, dataset, steps=4 if options.toy else nanogpt.STEPS)
        racers[peer] = [peer_job(nanogpt.run, work)]
        settings[peer] = {"arch": "gpt2", **nanogpt.SHAPE}
    else:
        note("no ratios in this case without --nanogpt=PATH, a checkout of karpathy/nanoGPT")

    for entry in ENTRIES:
        seeds = entry.seeds[:1] if options.toy else entry.seeds
        runs = [bench.given(f"{entry.config}-{seed}", entry.config, text, {"seed": seed}) for seed in seeds]
        racers[entry.name] = [our_job(ours.whole_run, ours.RunWork(given)) for given in runs]
        settings[entry.name] = runs[0]

    for row in standings(bench, racers, peer):
        assert row.tokens and row.train_s
        cfg = config_for(settings[row.name], vocab_size)
        yield replace(row, share_of_peak=bench.share_of_peak(cfg, row.tokens / row.train_s))


def write_for_nanogpt(given: Json, folder: Path) -> int:
    """Writes our very splits as nanoGPT's own script would, and returns the size of its vocabulary.

    This also prepares our bins, so that neither side is timed for that.
    """
    with closing(open_corpus(resolve(given, Facts()))) as corpus:
        part = corpus.parts[0]
        train = text_tokens(part.train[0], corpus.tokenizer)
        val = text_tokens(part.val[0], corpus.tokenizer)

    used = np.union1d(train, val)  # nanoGPT numbers only the characters that occur
    folder.mkdir()
    np.searchsorted(used, train).astype(np.uint16).tofile(folder / "train.bin")
    np.searchsorted(used, val).astype(np.uint16).tofile(folder / "val.bin")
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(used)}))
    return len(used)


def text_tokens(bin: Bin, tokenizer: Tokenizer) -> np.ndarray:
    """Returns all of a bin's tokens but the special ones, which stand for no bytes."""
    ids = bin.read(0, bin.tokens)
    return ids[tokenizer.token_bytes()[ids] > 0]
