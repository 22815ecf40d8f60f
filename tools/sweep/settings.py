"""The sweep's own flags, and the training settings that it hands on to every cell."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from harness.errors import UserError
from harness.files import Json
from harness.runs.command import read_command
from harness.settings.cli import BUNDLED, command_table, parse_command, read_config, stack
from harness.settings.keys import TRAINING
from harness.settings.schema import pick

MOST_USED = "corpora schemes quick only_corpus only_scheme force out_dir max_iters max_chars batch_size n_layer device"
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
class SweepSettings:
    corpora: Annotated[list[str], "sources, each named after its file or folder"] = field(default_factory=list)
    schemes: Annotated[list[str], "tokenizers"] = field(default_factory=list)
    only_corpus: Annotated[list[str], "run only the corpora of these names"] = field(default_factory=list)
    only_scheme: Annotated[list[str], "run only these tokenizers"] = field(default_factory=list)
    quick: Annotated[bool, "200 steps on 400,000 characters"] = False
    force: Annotated[bool, "train finished cells again"] = False
    start: Annotated[str, "the samples' prompt, or FILE:path; empty starts a new document"] = ""

    # These have no help, and so are not flags of its own.
    out_dir: str
    training: Json  # what was given of train.py's settings


def read_settings(argv: Sequence[str] | None, about: str | None = None) -> SweepSettings:
    """Lays config/sweep.py, the user's config files, --quick and the flags over each other, in that order."""
    table = command_table(SweepSettings)
    arguments = parse_command(argv, about, table, MOST_USED.split())
    files = [str(BUNDLED / "sweep.py"), *arguments.words]
    layers = [read_config(file, table) for file in files]
    given = stack([*layers, arguments.flags])
    quick = given.get("quick", False)
    if quick:
        given = stack([*layers, QUICK, arguments.flags])
    check_suited(given)

    training = for_training(given)
    if training.pop("overwrite", False):  # train.py's word for it
        given["force"] = True
    if not given.get("out_dir"):
        given["out_dir"] = str(default_folder(files, arguments.flags, quick))
    return pick(SweepSettings, given | {"training": training})


def for_training(given: Json) -> Json:
    return {key: value for key, value in given.items() if key in TRAINING}


def default_folder(files: list[str], flags: Json, quick: bool) -> Path:
    """Returns a folder that is named after the run which train.py would make of the same command line."""
    name = read_command(files, for_training(flags)).run.folder.name
    if not name.startswith("sweep"):
        name = f"sweep-{name}"
    if quick:
        name = f"{name}-quick"
    return Path("out", name)


def check_suited(given: Json) -> None:
    """Refuses the settings, and the way of starting, with which cells could not be compared."""
    for key, reason in UNSUITED.items():
        if key in given and given[key] != TRAINING[key].default:
            raise UserError(f"the sweep does not take {key}: {reason}.\nLeave it out.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("the sweep runs in one process.\nStart it with python, not torchrun.")
    if given.get("val_fraction") == 0 and not given.get("val_source"):
        raise UserError("the sweep compares on held-out text.\nRaise --val_fraction, or give --val_source.")
