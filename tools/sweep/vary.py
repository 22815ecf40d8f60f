"""The sweep over any settings: a run for each combination of their values, and for each seed."""

import itertools
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from harness.checkpoints.folders import saved_result
from harness.errors import UserError, note
from harness.files import Json, write_json
from harness.runs.command import folder_name, read_command
from harness.settings import RunSettings, Size
from harness.settings.cli import Arguments, command_table, find_setting, read_config, split_args, stack
from harness.settings.keys import TRAINING
from harness.settings.schema import pick
from tools.comparison import pictures
from tools.comparison.runs import WHOLE_VALIDATION, LoggedRun, read_run
from tools.comparison.table import comparison_table
from tools.comparison.variants import compare, were_scored_alike
from tools.sweep.loop import Failures, Job, check_unedited, raise_if_failed, surviving, sweep_folder, write_results
from train import train

Axes = dict[str, list[object]]  # the values of each varied setting
NOT_VARIED = ("out_dir", "overwrite", "dry_run", "eval_only")


@dataclass(kw_only=True)
class SeedSettings:
    seeds: Annotated[Size | None, "train each combination of --vary with this many seeds"] = None


def read_axes(words: list[str], flags: Json) -> Axes:
    """Parses the KEY=A,B of each --vary. Values are read as the flag --KEY would read them, and repeats are dropped."""
    axes: Axes = {}
    for word in words:
        name, _, text = word.partition("=")
        setting = find_setting(name.replace("-", "_"), TRAINING)
        texts = re.findall(r"\[.*?\]|\{.*?\}|[^,]+", text)  # a list or a mixture is one value
        if not texts or setting.name in NOT_VARIED:
            raise UserError(f"cannot vary {word}.\nWrite a setting and its values, as in --vary n_layer=2,4.")
        if setting.name in axes | flags:
            raise UserError(f"{setting.name} is given twice.\nPut all of its values in one --vary.")
        values = [split_args([f"--{setting.name}={text.strip()}"]).flags[setting.name] for text in texts]
        axes[setting.name] = list({str(value): value for value in values}.values())
    return axes


def combine(axes: Axes, keys: list[str], seeds: Iterable[object]) -> list[Json]:
    """Returns each run's varied settings. The seed changes last, so that a sweep cut short has tried every variant."""
    combinations = []
    for seed in seeds:
        for values in itertools.product(*(axes[key] for key in keys)):
            combinations.append(dict(zip(keys, values, strict=True)) | {"seed": seed})
    return combinations


def make_jobs(folder: Path, files: list[Json], flags: Json, combinations: list[Json]) -> list[Job]:
    jobs = []
    for varied in combinations:
        name = folder_name("", varied)
        jobs.append(Job(name, stack([*files, flags | varied | {"out_dir": str(folder / name)}])))
    return jobs


def default_folder(name: str, files: list[Json], flags: Json, combinations: list[Json]) -> Path:
    """Returns out/NAME or, as train.py does after an edit, out/NAME-2 and so on."""
    folder = Path("out", name)
    for number in itertools.count(2):
        edits = [job.edits() for job in make_jobs(folder, files, flags, combinations)]
        if not any(edits):
            break
        note(f"changed since {folder}: {max(edits)}")  # any one that is not empty will do
        folder = Path("out", f"{name}-{number}")
    return folder


def sweep_settings(words: list[str], arguments: Arguments) -> None:
    flags = dict(arguments.flags)
    force = flags.pop("force", False) | flags.pop("overwrite", False)
    files = [read_config(word, command_table(SeedSettings)) for word in arguments.words]
    seeds = stack([*files, flags]).get("seeds")
    for layer in (*files, flags):
        layer.pop("seeds", None)
    for key in flags:
        if key not in TRAINING:
            raise UserError(f"--{key} is for the grid of corpora and tokenizers.\nLeave it out, or --vary and --seeds.")
    shared = stack([*files, flags])
    axes = read_axes(words, flags)
    if shared.get("dry_run") or shared.get("eval_only") or shared.get("init_from") == "resume":
        raise UserError("a sweep only trains, and resumes by itself.\nLeave out dry_run, eval_only and resume.")
    if seeds and "seed" in axes:
        raise UserError("the seeds are given twice.\nLeave out --seeds, or --vary seed.")

    keys = [key for key in axes if key != "seed"]
    first_seed = pick(RunSettings, shared).seed
    combinations = combine(axes, keys, axes.get("seed") or range(first_seed, first_seed + (seeds or 1)))

    if flags.get("out_dir"):  # a config's out_dir is not used, since it is meant for a single run
        folder = Path(flags["out_dir"]).expanduser()
    else:
        name = read_command(arguments.words, flags | {"out_dir": None}).name
        folder = default_folder(f"sweep-{name}-by-{'-'.join(keys) or 'seed'}", files, flags, combinations)
    jobs = make_jobs(folder, files, flags, combinations)

    failures: Failures = {}
    with sweep_folder(folder, key="settings"):
        if not force:
            check_unedited(jobs)
        write_results(folder, results_of(jobs, combinations, failures))
        note(f"the runs are in {folder}, each with a log.txt")
        for number, job in enumerate(jobs, 1):
            note(f"[{number}/{len(jobs)}] {job.name}")
            with surviving(job.name, failures), job.logged():
                train(job.given, overwrite=force)
            write_results(folder, results_of(jobs, combinations, failures))
        report(folder, jobs, keys, failures)
    raise_if_failed(failures)


def results_of(jobs: list[Job], combinations: list[Json], failures: Failures) -> Json:
    runs = []
    for job, varied in zip(jobs, combinations, strict=True):
        outcome = {"error": failures[job.name].message} if job.name in failures else saved_result(job.folder)
        runs.append(outcome | {"settings": varied, "out_dir": str(job.folder)})
    return {"runs": runs}


def rescore_if_needed(jobs: list[Job], runs: dict[str, LoggedRun], failures: Failures) -> None:
    """Scores the runs on the whole validation split, if they were evaluated on different samples of it."""
    sound = {name: run for name, run in runs.items() if not run.problem}
    if were_scored_alike(list(sound.values())):
        return
    note("the runs were validated on different rows, so each is scored on the whole validation split")
    for job in jobs:
        if job.name in sound and not sound[job.name].whole_scores():
            with surviving(job.name, failures), job.logged():
                scores = train(job.given, eval_only=True, eval_rows=0)
                write_json(job.folder / WHOLE_VALIDATION, scores | {"result": sound[job.name].result})


def report(folder: Path, jobs: list[Job], keys: list[str], failures: Failures) -> None:
    """Prints the table, and draws the pictures."""
    runs: dict[str, LoggedRun] = {}
    for job in jobs:
        is_outdated = job.name in failures and saved_result(job.folder)  # say, its corpus has changed since
        if not is_outdated:
            with suppress(UserError):  # it failed before it logged anything
                runs[job.name] = read_run(job.folder)
    if not runs:
        return

    rescore_if_needed(jobs, runs, failures)
    comparison = compare(list(runs.values()), keys)
    print(comparison_table(comparison), flush=True)
    pictures.draw_training(comparison, folder / "curves.png")
    if len(keys) == 1:
        pictures.draw_curve(comparison, keys[0], folder / "curve.png")
    if len(keys) == 2:
        pictures.draw_two_keys(comparison, keys[0], keys[1], folder / "heatmap.png")
    note(f"results.json and the pictures are in {folder}")
