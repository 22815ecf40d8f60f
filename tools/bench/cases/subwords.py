"""The races with nanochat, on subwords: to its loss at two scales, and for a minute at the one that a budget picks."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from data import Corpus
from harness.distributed import World
from harness.errors import note
from harness.files import Json
from harness.settings import STDLIB, Config
from harness.settings.defaults import Facts, fill_scale, resolve
from harness.settings.scale import Scale, scale_of
from prepare import open_corpus
from prepare.budgeting import choose_sizing
from tools.bench.cases.bench import Bench, train_batches, val_batches
from tools.bench.cases.races import SEEDS, Racers, medians, standings
from tools.bench.jobs import Job, our_job, peer_job
from tools.bench.results import Row
from tools.bench.workers import nanochat, ours
from tools.bench.workers.measurements import TimedRun

RATE_MULTIPLES = (1, 2, 3)  # of nanochat's rates. It races at the best of them
SCORING = {"eval_interval": 0, "eval_iters": 0}  # once, on the whole validation split
NO_CHECKOUT = "--nanochat=PATH, a checkout of karpathy/nanochat"


@dataclass
class Course:
    scale: Scale
    steps: int  # nanochat's, unless one pass over the corpus takes fewer
    seeds: tuple[int, ...]
    lengths: dict[str, tuple[float, ...]]  # of each preset's runs, as shares of nanochat's steps, shortest first
    compiled: bool = False  # ours then compiles as nanochat does, and that is left out of its time too


NARROW = Course(scale_of(128), 500, SEEDS, {"gpt": (1,), "fast": (0.6, 0.65, 0.7, 0.8)})
WIDE = Course(scale_of(256), 250, SEEDS[:1], {"gpt": (1,), "fast": (0.75,)}, compiled=True)


def race_nanochat(course: Course, bench: Bench) -> Iterator[Row]:
    """Yields the standings against nanochat, which gets the same rows in the same order, on each corpus."""
    if not bench.options.nanochat:
        note(f"this case needs {NO_CHECKOUT}")
        return
    for source in bench.options.corpora or [STDLIB]:
        for row in SubwordRace(bench, course, source).run():
            yield replace(row, name=f"{Path(source).stem}: {row.name}")


class SubwordRace:
    """The race on one corpus: nanochat, and nanomill's default and its fast preset in runs of several lengths."""

    def __init__(self, bench: Bench, course: Course, source: str) -> None:
        self.bench = bench
        self.course = course
        self.source = source
        self.seeds = course.seeds[:1] if bench.options.toy else course.seeds
        cfg = resolve(self.given("gpt", course.steps, seed=0), Facts())
        with closing(open_corpus(cfg)) as corpus:
            self.steps = min(4 if bench.options.toy else course.steps, corpus.epoch_rows() // cfg.rows_per_step)

    def run(self) -> list[Row]:
        multiple = self.bench.options.nanochat_rates or self.best_rate_multiple()
        peer = f"nanochat, {multiple} times its rates, {self.steps} steps"
        racers = {peer: [self.nanochat_job(multiple, seed) for seed in self.seeds]}
        for arch, shares in self.course.lengths.items():
            for share in shares:
                racers |= self.our_racer(arch, round(share * self.steps))
        theirs, *our_rows = standings(self.bench, racers, peer)
        return [theirs, *(shortest_winner(our_rows, arch) for arch in self.course.lengths)]

    def best_rate_multiple(self) -> int:
        """Tries nanochat at each multiple of its rates with the first seed, and returns the one of lowest loss."""
        jobs = {str(multiple): self.nanochat_job(multiple, self.seeds[0]) for multiple in RATE_MULTIPLES}
        finished = self.bench.run(jobs)
        return min(RATE_MULTIPLES, key=lambda multiple: finished[str(multiple)].result.val_loss)

    def given(self, arch: str, steps: int, seed: int) -> Json:
        scale = self.course.scale
        sizes = {"arch": arch, "block_size": scale.block_size, "batch_size": scale.tokens_per_step // scale.block_size}
        fill_scale(sizes, scale)
        if self.course.compiled and not self.bench.options.toy:
            sizes["compile"] = True
        given = self.bench.given(f"{arch}-{steps}-{seed}", {"source": self.source}, sizes, SCORING)
        return given | {"max_iters": steps, "seed": seed, "overwrite": True}  # over the last corpus's run

    def our_racer(self, arch: str, steps: int) -> Racers:
        runs = [ours.RunWork(self.given(arch, steps, seed), counts_compiling=False) for seed in self.seeds]
        return {f"--arch={arch}, {steps} steps": [our_job(ours.whole_run, run) for run in runs]}

    def nanochat_job(self, rate_multiple: int, seed: int) -> Job[TimedRun]:
        cfg = resolve(self.given("gpt", self.steps, seed), Facts())
        with closing(open_corpus(cfg)) as corpus:
            return peer_job(nanochat.run, work_for_nanochat(self.bench, corpus, cfg, rate_multiple))


def shortest_winner(rows: list[Row], arch: str) -> Row:
    """Returns a preset's shortest run that reached the peer's loss, or else its longest."""
    runs = [row for row in rows if row.name.startswith(f"--arch={arch},")]
    return next((row for row in runs if row.speed_ratio), runs[-1])


def work_for_nanochat(bench: Bench, corpus: Corpus, cfg: Config, rate_multiple: int) -> nanochat.Work:
    """Returns the rows, the depth and the width of our run with these settings."""
    assert bench.options.nanochat
    return nanochat.Work(
        checkout=bench.options.nanochat,
        train=[nanochat.Batch(batch.inputs, batch.targets) for batch in train_batches(corpus, cfg)],
        val=[nanochat.Batch(batch.inputs, batch.targets) for batch in val_batches(corpus, cfg)],
        n_layer=cfg.model.n_layer,
        n_embd=cfg.model.n_embd,
        vocab_size=corpus.tokenizer.vocab_size,
        rate_multiple=rate_multiple,
        seed=cfg.seed,
        compile=not bench.options.toy,
        device=bench.device,
    )


def installed_source() -> list[str]:
    """Returns the Python files of torch and transformers: some 80 MB of text that needs no network."""
    found = [find_spec(name) for name in ("torch", "transformers")]
    return [str(Path(spec.origin).parent / "**/*.py") for spec in found if spec and spec.origin]


def one_minute(bench: Bench) -> Iterator[Row]:
    """Yields the loss after `python train.py --max_minutes=1`, and nanochat's at that scale after training as long."""
    options = bench.options
    source = options.corpora or (STDLIB if options.toy else installed_source())
    given = bench.given("minute", {"source": source, "eval_interval": 0}) | {"max_minutes": 1}
    sizing = choose_sizing(given, Facts(), World(bench.device, bench.dtype))
    facts = Facts(sizing=sizing, on_gpu=bench.device.type == "cuda")

    with closing(open_corpus(resolve(given, facts))) as corpus:  # so that preparing takes none of the minute
        name = "nanomill, --max_minutes=1"
        mine = bench.run({name: our_job(ours.whole_run, ours.RunWork(given))})[name]
        yield medians(name, [mine])
        if not options.nanochat:
            note(f"no peer in this case without {NO_CHECKOUT}")
            return
        cfg = resolve(given, replace(facts, epoch_rows=corpus.epoch_rows()))
        one_pass = replace(cfg, max_iters=max(1, corpus.epoch_rows() // cfg.rows_per_step))
        work = work_for_nanochat(bench, corpus, one_pass, options.nanochat_rates or 1)

    name = "nanochat, training as long"
    theirs = bench.run({name: peer_job(nanochat.run, replace(work, seconds=mine.result.train_s))})[name]
    yield medians(name, [theirs])
