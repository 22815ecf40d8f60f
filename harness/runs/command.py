"""Decides which run a command means. A trial never takes over the real run, and an edit never gets the old answer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.errors import note
from harness.files import Json, read_json_or_empty, short_hash
from harness.runs.edits import FIXED, Edits, find_edits, has_finished, in_words, makes_longer
from harness.runs.record import RECORD, SavedState, newest_state
from harness.settings import MachineSettings, RunSettings
from harness.settings.cli import Arguments, check_settings, parse_command, read_config, stack
from harness.settings.keys import DATA, LENGTH, NAMING, SECTIONS, TRAINING
from harness.settings.schema import pick

ConfigSource = str | Path | Mapping[str, object]  # a config file, or its assignments as a dict

OUT = Path("out")
MOST_USED = (  # the settings that --help shows
    "source init_from out_dir tokenizer max_iters batch_size block_size n_layer n_embd learning_rate device dry_run"
)
NOT_INHERITED = ("overwrite", "dry_run", "eval_only", "device", "backend")  # by --init_from=resume


@dataclass
class Command:
    """What the user asked for."""

    name: str | None  # for the run's record
    given: Json  # the settings that config files and flags gave, and always out_dir

    @property
    def run(self) -> RunSettings:
        return pick(RunSettings, self.given)

    @property
    def machine(self) -> MachineSettings:
        return pick(MachineSettings, self.given)


def parse_train_args(argv: Sequence[str] | None = None, about: str | None = None) -> Arguments:
    return parse_command(argv, about, TRAINING, shown=[*MOST_USED.split(), *SECTIONS])


def read_command(configs: Sequence[ConfigSource], flags: Mapping[str, object]) -> Command:
    """Reads config files and flags, and finds the folder of the run that they mean."""
    layers = []
    last_file = "default"
    for config in configs:
        if isinstance(config, Mapping):
            layers.append(check_settings(config))
        else:
            layers.append(read_config(str(config)))
            last_file = Path(config).stem
    flags = check_settings(flags)
    given = stack([*layers, flags])

    name: str | None
    if "out_dir" in given:
        folder = pick(RunSettings, given).folder
        name = name_of_run_in(folder)
    else:
        without_flags = stack(layers)
        if not pick(RunSettings, given).pretrained:  # Muon is then the default, so --optimizer=muon renames nothing
            without_flags = {"optimizer": "muon"} | without_flags
        name = run_name(last_file, without_flags, flags)
        folder = pick_folder(name, given)

    state = newest_state(folder) if given.get("init_from") == "resume" else None
    if state:  # the run's own settings go underneath
        inherited = {key: value for key, value in state.record.given.items() if key not in NOT_INHERITED}
        given = stack([inherited, *layers, flags])
        if given.get("dry_run"):  # a plan opens no checkpoint, so it starts where the run did
            given["init_from"] = state.record.settings["init_from"]
    return Command(name, given | {"out_dir": str(folder)})


def run_name(config_name: str, from_files: Json, flags: Json) -> str:
    """Returns the last config's name, followed by each flag that makes this run learn something else."""
    naming = {}
    for key, value in sorted(flags.items()):
        without_flag = from_files.get(key, TRAINING[key].default)
        if key in NAMING and value not in (without_flag, "resume"):
            naming[key] = value
    return folder_name(config_name, naming)


def folder_name(start: str, settings: Json) -> str:
    parts = [f"{key}={slug(value)}" for key, value in settings.items()]
    name = "-".join([start, *parts] if start else parts)
    if len(name) > 120:
        return f"{name[:110]}-{short_hash(name, 6)}"
    return name


def slug(value: object) -> str:
    """Returns a value as part of a folder's name. Where that loses something, a hash keeps unlike values apart."""
    text = str(value)
    if re.fullmatch(r"[\w.+-]{1,32}", text):
        return text
    file_name = text.rstrip("/").rpartition("/")[2]
    word = re.search(r"[\w-]+", file_name)
    return f"{word[0][:24] if word else ''}.{short_hash(text, 6)}"


def name_of_run_in(folder: Path) -> str | None:
    """Returns the name in the record of a folder's run. If there is no record yet, it is the folder's own name."""
    state = newest_state(folder)
    if state:
        return state.record.name
    return read_json_or_empty(folder / RECORD).get("name") or folder.name


@dataclass
class EarlierRun:
    """A run in out/NAME, out/NAME-2 or the like. It need not be this command's: out/exp-2 may be that of exp-2.py."""

    number: int  # 1 for out/NAME
    folder: Path
    state: SavedState


def runs_in_folders_of(name: str) -> list[EarlierRun]:
    """Returns the runs whose folders have this name, with or without a number, the highest first."""
    runs = []
    for folder in OUT.glob("*"):
        match = re.fullmatch(rf"{re.escape(name)}(?:-(\d+))?", folder.name)
        state = newest_state(folder) if match else None
        if match and state:
            runs.append(EarlierRun(int(match[1] or 1), folder, state))
    return sorted(runs, key=lambda run: run.number, reverse=True)


def is_named(run: EarlierRun, name: str) -> bool:
    """Returns whether a run's record has this name. If it has none, only a folder without a number counts."""
    if run.state.record.name is None:
        return run.number == 1
    return run.state.record.name == name


def pick_folder(name: str, given: Json) -> Path:
    """Returns out/NAME or, once an edit has followed a finished run there, out/NAME-2 and so on."""
    asked = pick(RunSettings, given)
    runs = runs_in_folders_of(name)
    # A run that differs in nothing is reused whatever its record's name, but --overwrite deletes only one of this name.
    for run in runs:
        may_take = is_named(run, name) or not asked.overwrite
        if may_take and not find_edits(run.folder, run.state, given):
            return run.folder

    candidates = [run for run in runs if run.state.record.name in (name, None)]
    if not candidates:
        return free_folder(name, first_number=1)
    newest = candidates[0]
    edits = find_edits(newest.folder, newest.state, given)
    if goes_on_in(newest, edits, name, given):
        return newest.folder

    own_numbers = [run.number for run in runs if is_named(run, name)]
    folder = free_folder(name, first_number=max(own_numbers, default=0) + 1)
    if edits and has_finished(newest.state):
        note(f"changed since {newest.folder} finished: {in_words(edits)}. So this run is {folder}")
    else:
        note(f"{newest.folder} may be another command's run, so this one is {folder}. --out_dir would take that one")
    return folder


def goes_on_in(run: EarlierRun, edits: Edits, name: str, given: Json) -> bool:
    """Returns whether an edited command still means this run, and not a new one."""
    asked = pick(RunSettings, given)
    if asked.eval_only or asked.init_from == "resume":
        return True
    only_changes_length = edits.keys() <= set(LENGTH) and not asked.overwrite
    if not is_named(run, name) and not only_changes_length:  # it may be another command's
        return False
    if asked.overwrite or not has_finished(run.state):
        return True
    can_resume = edits.keys().isdisjoint([*FIXED, *DATA])
    return can_resume and makes_longer(run.state, given)


def free_folder(name: str, first_number: int) -> Path:
    """Returns the first of out/NAME, out/NAME-2 and so on that has no checkpoint, nor another name's record."""
    number = first_number
    while True:
        folder = OUT / (name if number == 1 else f"{name}-{number}")
        owner = read_json_or_empty(folder / RECORD).get("name", name)
        if owner == name and not newest_state(folder):
            return folder
        number += 1
