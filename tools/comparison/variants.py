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
    text: str = ""  # identifies its held-out text
    runs: list[LoggedRun] = field(default_factory=list)
    problems: str = ""  # such as "1 diverged". Its other seeds are then not ranked, as their mean would be biased
    scores: dict[int, float] = field(default_factory=dict)  # by seed; none if it has problems

    @property
    def label(self) -> str:
        return ", ".join(f"{key}={shown(value)}" for key, value in self.differences.items()) or self.runs[0].folder.name

    @property
    def mean(self) -> float:
        return mean(self.scores.values()) if self.scores else math.nan

    @property
    def spread(self) -> float:
        """The standard deviation over the seeds."""
        return stdev(self.scores.values()) if len(self.scores) > 1 else 0.0

    def figure(self) -> str:
        if len(self.scores) > 1:
            return f"{self.mean:.4f} ± {self.spread:.4f}"
        return f"{self.mean:.4f}" if self.scores else self.problems


@dataclass
class Comparison:
    variants: list[Variant]
    metric: str  # a key of METRICS
    is_fair: bool  # whether runs on the same held-out text were also scored on the same part of it
    code_versions: list[LoggedRun]  # the first run of each version of the source

    def contests(self) -> list[list[Variant]]:
        """Returns the variants that have scores, the best first, in a list for each held-out text."""
        by_text = defaultdict(list)
        for variant in self.variants:
            if variant.scores:
                by_text[variant.text].append(variant)
        return [sorted(variants, key=lambda variant: variant.mean) for variants in by_text.values()]

    def caveat(self) -> str:
        if len(self.contests()) < 2:
            return ""
        return "Runs that hold out different texts are not ranked against each other. Give them one --val_source."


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
    given = {key for run in runs for key in run.given if key not in BOOKKEEPING}
    wanted = {key for key in given if differs(runs, key)}.union(varied)
    keys = [key for key in TRAINING if key in wanted]  # in the order of --help
    keys += sorted(wanted - TRAINING.keys())  # fields that only a run's own model.py had

    # Runs that agree in those, and in their code, may still have got other defaults, as on another device.
    alike = defaultdict(list)
    for run, code in zip(runs, codes, strict=True):
        alike[code, str([run.settings.get(key) for key in keys])].append(run)
    is_timed = any(run.settings.get("max_minutes") for run in runs)  # then even two seeds differ in their length
    by_chance = ["seed", *FROM_LENGTH] if is_timed else ["seed"]
    for key in LEARNING:
        if key not in by_chance and any(differs(group, key) for group in alike.values()):
            keys.append(key)
    return keys


def sort_into_variants(runs: list[LoggedRun], code_versions: list[LoggedRun], varied: Sequence[str]) -> list[Variant]:
    codes = [version_of(run, code_versions) for run in runs]
    keys = differing_keys(runs, codes, varied)
    corpora = {run.corpus.get("fingerprint") for run in runs} - {None}
    # If the tokens differ, and no setting explains it, then the corpus itself was changed between the runs.
    was_text_edited = len(corpora) > 1 and set(keys).isdisjoint([*DATA, "init_from", "total_tokens", "max_minutes"])

    variants: dict[str, Variant] = {}
    for run, code in zip(runs, codes, strict=True):
        differences = {key: run.settings.get(key) for key in keys}
        text = "" if len(corpora) == 1 else run.held_out  # the same tokens are the same text, under any name
        if len(code_versions) > 1:
            differences["code"] = code
        if was_text_edited:
            text = run.corpus.get("fingerprint", "")
            differences["corpus"] = text[:6]
        variants.setdefault(str(differences), Variant(differences, text)).runs.append(run)
    return sorted(variants.values(), key=lambda variant: [in_order(value) for value in variant.differences.values()])


def were_scored_alike(runs: list[LoggedRun]) -> bool:
    """Returns False if another batch, context or tokenizer has given some run another sample of the same text."""
    samples = {(run.held_out, run.scored_rows) for run in runs}
    return len(samples) == len({run.held_out for run in runs})


def problems_of(variant: Variant, metric: str) -> str:
    if metric == "val_bpb" and variant.runs[0].settings.get("tokenizer") == "word":  # it pays nothing for unknown words
        return "lossy"
    found = [run.problem for run in variant.runs if run.problem]
    return ", ".join(f"{found.count(problem)} {problem}" for problem in dict.fromkeys(found))


def compare(runs: list[LoggedRun], varied: Sequence[str] = ()) -> Comparison:
    """Groups the runs into variants, and scores them. Any `varied` keys are shown, whether or not they differ."""
    tokenizers = {run.corpus.get("tokenizer") for run in runs} - {None}
    metric = "val_bpb" if len(tokenizers) > 1 else "val_loss"  # a loss per token does not compare across tokenizers
    sound = [run for run in runs if not run.problem]
    are_alike = were_scored_alike(sound)
    on_whole = not are_alike and all(run.whole_scores() for run in sound)

    code_versions = first_of_each_version(runs)
    variants = sort_into_variants(runs, code_versions, varied)
    for variant in variants:
        variant.problems = problems_of(variant, metric)
        if not variant.problems:
            for run in variant.runs:  # a repeated seed counts once, with its last run's score
                scores = run.whole_scores() if on_whole else run.own_scores()
                variant.scores[run.settings.get("seed", 0)] = scores[metric]
    return Comparison(variants, metric, is_fair=on_whole or are_alike, code_versions=code_versions)


def seed_noise(one: Variant, other: Variant) -> float:
    """Returns the smallest gap between two variants' means that is significant at the 5% level, by Student's t-test.

    A seed fixes the order of the data, so it moves both alike. If they have the same three or more, the test is paired.
    """
    seeds = one.scores.keys()
    if seeds == other.scores.keys() and len(seeds) >= 3:
        error = stdev(one.scores[seed] - other.scores[seed] for seed in seeds) / math.sqrt(len(seeds))
        freedom = len(seeds) - 1
    else:
        error = math.sqrt(sum(variant.spread**2 / len(variant.scores) for variant in (one, other)))
        freedom = len(one.scores) + len(other.scores) - 2
    t = 1.96 + 2.3 / freedom + 4.7 / freedom**2  # within 2% of the distribution's 97.5th percentile
    return t * error


def verdict(ranked: list[Variant], is_fair: bool) -> str:
    best, second = ranked[:2]
    lead = second.mean - best.mean
    opening = f"Best: {best.label}. Its lead over {second.label} is {lead:.4f}"
    if not lead:
        return f"{best.label} and {second.label} score exactly the same."
    if not is_fair:
        return f"{opening}, but on different samples of the text. Runs with --eval_iters=0 would compare."
    if min(len(best.scores), len(second.scores)) < 2:
        return f"{opening}. One seed cannot tell that from noise: tools.sweep takes --seeds=3."
    noise = seed_noise(best, second)
    if lead > noise:
        return f"{opening}, which is larger than the seeds' noise of {noise:.4f}."
    return f"{opening}, which is within the seeds' noise of {noise:.4f}."
