"""Sorts runs into variants, which differ in settings or code, each with its seeds. Then it says which is best."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import mean, stdev

from harness.files import Json
from harness.settings.defaults import FROM_LENGTH
from harness.settings.keys import DATA, LEARNING, TRAINING, keys_of
from tools.comparison.code import first_of_each_version, version_of
from tools.comparison.runs import LoggedRun

METRICS = {"val_loss": "validation loss", "val_bpb": "bits per byte"}
BOOKKEEPING = {"seed", "out_dir", "overwrite", "data_dir", *keys_of("Saving", "Evaluating and logging", "Sampling")}


@dataclass
class Variant:
    differences: Json  # what sets it apart from the others
    runs: list[LoggedRun] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)  # one for each seed; none if a run has a problem

    @property
    def label(self) -> str:
        return ", ".join(f"{key}={shown(value)}" for key, value in self.differences.items()) or self.runs[0].folder.name

    @property
    def problems(self) -> str:
        """Such as "1 diverged". The other seeds are then not ranked either, since they are the lucky ones."""
        found = [run.problem for run in self.runs if run.problem]
        return ", ".join(f"{found.count(problem)} {problem}" for problem in dict.fromkeys(found))

    @property
    def mean(self) -> float:
        return mean(self.scores) if self.scores else math.nan

    @property
    def spread(self) -> float:
        """The standard deviation over the seeds."""
        return stdev(self.scores) if len(self.scores) > 1 else 0.0

    def figure(self) -> str:
        if len(self.scores) > 1:
            return f"{self.mean:.4f} ± {self.spread:.4f}"
        return f"{self.mean:.4f}" if self.scores else self.problems


@dataclass
class Comparison:
    variants: list[Variant]
    metric: str  # a key of METRICS
    is_fair: bool  # whether runs on the same held-out text were also scored on the same part of it

    def contests(self) -> list[list[Variant]]:
        """Returns the variants that have scores, the best first, in a list for each held-out text."""
        by_text = defaultdict(list)
        for variant in self.variants:
            if variant.scores:
                by_text[variant.runs[0].held_out].append(variant)
        return [sorted(variants, key=lambda variant: variant.mean) for variants in by_text.values()]


def shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return "unset" if value is None else str(value)


def in_order(value: object) -> tuple[float, str]:
    """A key that sorts numbers as numbers, and anything else as text."""
    return (value, "") if isinstance(value, int | float) else (math.inf, str(value))


def differs(runs: Sequence[LoggedRun], key: str) -> bool:
    return len({str(run.settings[key]) for run in runs if key in run.settings}) > 1


def differing_keys(runs: list[LoggedRun], codes: list[str], varied: Sequence[str]) -> list[str]:
    """Returns the settings that set the runs apart: those that were given, without those that followed from them."""
    given = {key for run in runs for key in run.given} - BOOKKEEPING | set(varied) - {"seed"}
    keys = [key for key in dict.fromkeys([*TRAINING, *sorted(given)]) if key in given and differs(runs, key)]

    alike = defaultdict(list)  # if these still differ, it is by defaults, such as those of another device
    for run, code in zip(runs, codes, strict=True):
        alike[code, str([run.settings.get(key) for key in keys])].append(run)
    is_timed = any(run.settings.get("max_minutes") for run in runs)  # then even two seeds differ in their length
    by_chance = ["seed", *FROM_LENGTH] if is_timed else ["seed"]
    for key in LEARNING:
        if key not in by_chance and any(differs(group, key) for group in alike.values()):
            keys.append(key)
    return keys


def were_scored_alike(runs: list[LoggedRun]) -> bool:
    """Returns False if another batch, context or tokenizer has given some run another sample of the same text."""
    samples = {(run.held_out, run.scored_rows) for run in runs}
    return len(samples) == len({run.held_out for run in runs})


def compare(runs: list[LoggedRun], varied: Sequence[str] = ()) -> Comparison:
    firsts = first_of_each_version(runs)
    codes = [version_of(run, firsts) for run in runs]
    keys = differing_keys(runs, codes, varied)
    corpora = {run.corpus.get("fingerprint") for run in runs} - {None}
    was_text_edited = len(corpora) > 1 and set(keys).isdisjoint([*DATA, "init_from", "total_tokens", "max_minutes"])
    variants: dict[str, Variant] = {}
    for run, code in zip(runs, codes, strict=True):
        differences = {key: run.settings.get(key) for key in keys}
        if len(firsts) > 1:
            differences["code"] = code
        if was_text_edited:
            differences["corpus"] = run.corpus.get("fingerprint", "")[:6]
        variants.setdefault(str(differences), Variant(differences)).runs.append(run)

    sound = [run for run in runs if not run.problem]
    tokenizers = {run.corpus.get("tokenizer") for run in runs} - {None}
    metric = "val_bpb" if len(tokenizers) > 1 else "val_loss"
    on_whole = not were_scored_alike(sound) and all(run.whole_scores() for run in sound)
    for variant in variants.values():
        if not variant.problems:
            by_seed = {run.settings.get("seed"): run for run in variant.runs}  # a repeat is no further evidence
            for run in by_seed.values():
                variant.scores.append((run.whole_scores() if on_whole else run.own_scores())[metric])

    ordered = sorted(variants.values(), key=lambda variant: [in_order(value) for value in variant.differences.values()])
    return Comparison(ordered, metric, is_fair=on_whole or were_scored_alike(sound))


def seed_noise(one: Variant, other: Variant) -> float:
    """Returns the gap that seeds alone leave between two equal variants once in twenty times, by Student's t-test."""
    error = math.sqrt(sum(variant.spread**2 / len(variant.scores) for variant in (one, other)))
    freedom = len(one.scores) + len(other.scores) - 2
    t = 1.96 + 2.3 / freedom + 4.7 / freedom**2  # within 2% of the distribution's 97.5th percentile
    return t * error


def verdict(ranked: list[Variant], is_fair: bool) -> str:
    best, second = ranked[:2]
    lead = second.mean - best.mean
    opening = f"Best: {best.label}. Its lead over {second.label} is {lead:.4f}"
    if not is_fair:
        return f"{opening}, but on different samples of the text. Runs with --eval_iters=0 would compare."
    if min(len(best.scores), len(second.scores)) < 2:
        return f"{opening}. One seed cannot tell that from noise: tools.sweep takes --seeds=3."
    noise = seed_noise(best, second)
    if lead > noise:
        return f"{opening}, which is larger than the seeds' noise of {noise:.4f}."
    return f"{opening}, which is within the seeds' noise of {noise:.4f}."
