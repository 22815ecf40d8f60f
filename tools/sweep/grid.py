"""The sweep over corpora and tokenizers: a run for each pair, which is then scored in bits per character."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from harness.checkpoints.folders import saved_result
from harness.errors import RunError, UserError, note
from harness.files import Json
from harness.runs.command import read_command
from harness.settings.cli import BUNDLED, Arguments, command_table, read_config, stack
from harness.settings.keys import TRAINING
from harness.settings.schema import pick
from tools.sweep.loop import Failures, Job, check_unedited, raise_if_failed, surviving, sweep_folder, write_results
from tools.sweep.names import chosen_names, named
from tools.sweep.scores import ranked, score, show
from tools.sweep.texts import corpus_settings
from train import train

QUICK = {"max_iters": 200, "max_chars": 400_000}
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


@dataclass(kw_only=True)
class GridSettings:
    force: Annotated[bool, "train finished runs again"] = False
    corpora: Annotated[list[str], "sources, each named after its file or folder"] = field(default_factory=list)
    schemes: Annotated[list[str], "tokenizers"] = field(default_factory=list)
    only_corpus: Annotated[list[str], "run only the corpora of these names"] = field(default_factory=list)
    only_scheme: Annotated[list[str], "run only these tokenizers"] = field(default_factory=list)
    quick: Annotated[bool, "200 steps on 400,000 characters"] = False
    start: Annotated[str, "the samples' prompt, or FILE:path; empty starts a new document"] = ""


def read_grid(arguments: Arguments) -> Json:
    """Lays config/sweep.py, the user's config files, --quick and the flags over each other, in that order."""
    files = [str(BUNDLED / "sweep.py"), *arguments.words]
    layers = [read_config(file, command_table(GridSettings)) for file in files]
    quick = stack([*layers, arguments.flags]).get("quick")
    given = stack([*layers, QUICK if quick else {}, arguments.flags])
    for key, reason in UNSUITED.items():
        if key in given and given[key] != TRAINING[key].default:
            raise UserError(f"the grid does not take {key}: {reason}.\nLeave it out, or use --vary.")
    if given.get("val_fraction") == 0 and not given.get("val_source"):
        raise UserError("the sweep compares on held-out text.\nRaise --val_fraction, or give --val_source.")

    if not given.get("out_dir"):  # it is named after the run that train.py would make of the same command line
        name = read_command(files, for_training(arguments.flags)).run.folder.name
        name = name if name.startswith("sweep") else f"sweep-{name}"
        given["out_dir"] = f"out/{name}-quick" if quick else f"out/{name}"
    return given | {"force": given.get("force") or given.get("overwrite", False)}


def for_training(given: Json) -> Json:
    return {key: value for key, value in given.items() if key in TRAINING and key != "overwrite"}


def sweep_grid(arguments: Arguments) -> None:
    """Trains and scores the chosen cells. A cell is one corpus and one tokenizer, and an entry of results.json."""
    given = read_grid(arguments)
    settings = pick(GridSettings, given)
    training = for_training(given)
    folder = Path(given["out_dir"]).expanduser()
    corpora = named(settings.corpora)
    schemes = named(settings.schemes)
    rows = chosen_names(corpora, settings.only_corpus, "corpus")
    columns = chosen_names(schemes, settings.only_scheme, "scheme")

    def job_of(cell: Json, text: Json) -> Job:
        own = {"tokenizer": cell["tokenizer"], "out_dir": str(folder / cell["corpus"] / cell["scheme"])}
        return Job(f"{cell['corpus']} × {cell['scheme']}", training | text | own)

    failures: Failures = {}
    with sweep_folder(folder, key="scheme") as earlier:
        texts = {}  # the settings that give a row its text
        chosen: list[Json] = []
        for corpus in rows:
            with surviving(corpus, failures):  # once for the row, so that a dead server is not waited for again
                texts[corpus] = corpus_settings(training, corpora[corpus], folder / corpus)
                row = {"corpus": corpus, "source": corpora[corpus], "quick": settings.quick}
                chosen += [row | {"scheme": scheme, "tokenizer": schemes[scheme]} for scheme in columns]
        jobs = [job_of(cell, texts[cell["corpus"]]) for cell in chosen]
        if not settings.force:
            check_unedited(jobs)

        # The cells of earlier commands stay in the results, but as stale if this command would train them differently.
        cells = {}
        for cell in earlier:
            corpus = cell["corpus"]
            cell["stale"] = True
            with suppress(UserError, RunError):
                if corpus not in texts:
                    texts[corpus] = corpus_settings(training, corpora.get(corpus, cell["source"]), folder / corpus)
                cell["stale"] = not still_holds(job_of(cell, texts[corpus]))
            cells[corpus, cell["scheme"]] = cell

        for number, (cell, job) in enumerate(zip(chosen, jobs, strict=True), 1):
            note(f"[{number}/{len(jobs)}] {job.folder}")
            with surviving(job.name, failures):
                with job.logged():
                    result = train(job.given, overwrite=settings.force)
                    cells[cell["corpus"], cell["scheme"]] = cell | score(job.given, result, settings.start)
                write_results(folder, ranked(list(cells.values())))
        results = ranked(list(cells.values()))
        write_results(folder, results)
        if results:
            show(results, folder)
    raise_if_failed(failures)


def still_holds(job: Job) -> bool:
    """Returns whether a cell has finished as this command would train it."""
    if job.edits() or not saved_result(job.folder):
        return False
    with job.logged():
        return bool(train(job.given))  # it trains nothing here, but raises if the text has changed
