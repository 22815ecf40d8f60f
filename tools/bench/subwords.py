"""The race with nanochat, on subwords: the same rows, in the same order, and the whole validation split."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np

from harness.errors import note
from harness.settings import STDLIB
from harness.settings.cli import parse_args
from prepare import open_corpus
from tools.bench import workers
from tools.bench.cases import Bench, Row, ours, peer
from tools.bench.workers import Job

SCALES, STEPS, STRIDE = (1, 2, 3), 500, 25  # of nanochat's rates; its steps; and between the lengths of ours
SCORING = "--block_size=128 --eval_interval=0 --eval_iters=0"


def race(bench: Bench) -> Iterator[Row]:
    if not bench.nanochat:
        note("this case needs --nanochat=PATH, a checkout of karpathy/nanochat")
        return
    for source in bench.corpora or [STDLIB]:
        for row in race_on(bench, source):
            yield row | {"name": f"{Path(source).stem}: {row['name']}"}


def race_on(bench: Bench, source: str) -> Iterator[Row]:
    """The first seed picks nanochat's rates, and the shortest run of ours that matches it. Then all seeds race."""
    seeds, length, stride = ((1,), 4, 2) if bench.toy else ((1, 2, 3), STEPS, STRIDE)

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
    target, scale = min((result["val_loss"], int(scale)) for scale, result in tried.items())
    low, high = 0, length  # too few steps, and enough
    while high - low > stride:
        steps = (low + high) // (2 * stride) * stride
        loss = bench.run({"fast": ours(workers.our_run, args=flags("fast", steps, 1))})["fast"]["val_loss"]
        low, high = (low, steps) if loss <= target else (steps, high)

    racers = {f"nanochat, {scale} times its rates, {length} steps": [theirs(scale, seed) for seed in seeds]}
    for arch, steps in [("gpt", length), ("fast", high), ("fast", high + 2 * stride)]:  # other seeds may need more
        racers[f"--arch={arch}, {steps} steps"] = [ours(workers.our_run, args=flags(arch, steps, s)) for s in seeds]
    results = bench.run({f"{name} {i}": job for name, jobs in racers.items() for i, job in enumerate(jobs)})
    rows: list[Row] = []
    for name in racers:
        losses, times = ([results[f"{name} {i}"][key] for i in range(len(seeds))] for key in ("val_loss", "train_s"))
        rows.append({"name": name, "loss": median(losses), "losses": losses, "train_s": median(times)})
    yield rows[0]
    for row in rows[1:]:
        yield row | ({"speed_ratio": rows[0]["train_s"] / row["train_s"]} if row["loss"] <= rows[0]["loss"] else {})
