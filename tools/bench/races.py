"""The races to a peer's loss: with nanoGPT on characters, and with nanochat on subwords."""

import pickle
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np

from harness.errors import note
from harness.settings import STDLIB, Config
from harness.settings.cli import BUNDLED, parse_args
from prepare import open_corpus
from tools.bench import workers
from tools.bench.cases import Bench, Row, ours, outline, peer
from tools.bench.workers import Job

RACERS = {  # a bundled config, and its seeds
    "nanomill, any shape": ("speedrun", (1, 2, 3)),
    "nanomill, nanoGPT's shape": ("shakespeare_char", (1, 2, 3)),
    "tuned GPT-2 with AdamW": ("speedrun_adamw", (1, 2, 3)),
    "nanomill, nanoGPT's shape and time": ("shakespeare_long", (1,)),
}
SCALES, STEPS, SHARES = (1, 2, 3), 500, (0.6, 0.65, 0.7, 0.8)  # of nanochat's rates; its steps; and ours, over those
SCORING = "--block_size=128 --eval_interval=0 --eval_iters=0"


def standings(bench: Bench, racers: dict[str, list[Job]], has_peer: bool) -> list[Row]:
    """Each racer's medians over its seeds. The peer is the first, and only those that reach its loss get a ratio."""
    results = bench.run({f"{name} {i}": job for name, jobs in racers.items() for i, job in enumerate(jobs)})
    rows: list[Row] = []
    for name, jobs in racers.items():
        seeds = [results[f"{name} {i}"] for i in range(len(jobs))]
        losses = [seed["val_loss"] for seed in seeds]
        row = {key: median(seed[key] for seed in seeds) for key in seeds[0].keys() & {"train_s", "process_s", "tokens"}}
        if has_peer and rows and median(losses) <= rows[0]["loss"]:
            row["speed_ratio"] = rows[0]["train_s"] / row["train_s"]
        rows.append({"name": name, "loss": median(losses), "losses": losses} | row)
    return rows


def race(bench: Bench) -> Iterator[Row]:
    """Bundled configs against nanoGPT's recipe for a CPU."""
    source, racers = [f"--source={bench.source}"] if bench.source else [], {}
    flags = {"nanoGPT": ["--arch=gpt2", "--block_size=64"]}
    for name, (config, seeds) in RACERS.items():
        flags[name] = bench.flags(config, str(BUNDLED / f"{config}.py"), *source)
        runs = [[*flags[name], f"--seed={seed}", f"--out_dir={bench.scratch}/{config}-{seed}"] for seed in seeds]
        racers[name] = [ours(workers.our_run, args=args) for args in runs[: 1 if bench.toy else None]]
    dataset, length = bench.scratch / "nanogpt", 4 if bench.toy else 2000
    vocab_size = write_for_nanogpt(parse_args(flags[next(iter(RACERS))]), dataset)  # which also prepares ours, untimed
    if bench.nanogpt:
        theirs = peer(workers.nanogpt, checkout=str(bench.nanogpt), dataset=str(dataset), length=length)
        racers = {"nanoGPT": [theirs]} | racers
    else:
        note("no ratios in this case without --nanogpt=PATH, a checkout of karpathy/nanoGPT")
    for row in standings(bench, racers, has_peer=bool(bench.nanogpt)):
        cfg, model = outline(flags[row["name"]], vocab_size)
        flops = model.flops_per_token(cfg.context) * row["tokens"]
        yield row | {"share_of_peak": flops / row["train_s"] / bench.peak_flops}


def write_for_nanogpt(cfg: Config, folder: Path) -> int:
    """Our very splits in nanoGPT's format, without special tokens, as its own script writes them. Returns the size."""
    with closing(open_corpus(cfg)) as corpus:
        train, val = (bin.read(0, bin.tokens) for bin in (corpus.parts[0].train[0], corpus.parts[0].val[0]))
        train, val = (ids[corpus.tokenizer.token_bytes()[ids] > 0] for ids in (train, val))
    used = np.union1d(train, val)
    folder.mkdir()
    for name, ids in {"train": train, "val": val}.items():
        np.searchsorted(used, ids).astype(np.uint16).tofile(folder / f"{name}.bin")
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(used)}))
    return len(used)


def subwords(bench: Bench) -> Iterator[Row]:
    """The same rows as nanochat, in the same order, and the whole validation split."""
    if not bench.nanochat:
        note("this case needs --nanochat=PATH, a checkout of karpathy/nanochat")
        return
    for source in bench.corpora or [STDLIB]:
        for row in standings(bench, subword_racers(bench, source), has_peer=True):
            yield row | {"name": f"{Path(source).stem}: {row['name']}"}


def subword_racers(bench: Bench, source: str) -> dict[str, list[Job]]:
    """nanochat at the rates that suit the first seed best, our default, and the fast preset in runs of some lengths."""
    seeds, length = ((1,), 4) if bench.toy else ((1, 2, 3), STEPS)

    def flags(arch: str, steps: int, seed: int) -> list[str]:
        scored = bench.flags(f"{arch}-{steps}-{seed}", f"--source={source}", *SCORING.split())
        return [*scored, f"--arch={arch}", f"--max_iters={steps}", f"--seed={seed}", "--overwrite"]

    def theirs(scale: int, seed: int) -> Job:
        cfg, path = parse_args(flags("gpt", length, seed)), bench.scratch / f"rows-{seed}.npz"
        with closing(open_corpus(cfg)) as corpus:
            val, size = corpus.fixed_rows("val"), corpus.tokenizer.vocab_size
            np.savez(path, train=corpus.batch(0, length * cfg.batch_size), val=val.batch(range(val.count)))
        work = {"rows": str(path), "vocab_size": size, "batch_size": cfg.batch_size, "compiled": not bench.toy}
        return peer(workers.nanochat, checkout=str(bench.nanochat), scale=scale, seed=seed, **work)

    tried = bench.run({str(scale): theirs(scale, 1) for scale in SCALES})
    scale = min(SCALES, key=lambda scale: tried[str(scale)]["val_loss"])
    racers = {f"nanochat, {scale} times its rates, {length} steps": [theirs(scale, seed) for seed in seeds]}
    for arch, steps in [("gpt", length), *(("fast", round(share * length)) for share in SHARES)]:
        racers[f"--arch={arch}, {steps} steps"] = [ours(workers.our_run, args=flags(arch, steps, s)) for s in seeds]
    return racers
