"""Turns a command line into the settings that it gives: config files from left to right, then flags.

What is given is a flat dict with only the keys that the user set. defaults.py works out the rest.
"""

import ast
import math
import sys
import textwrap
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.errors import UserError, suggest
from harness.files import Json
from harness.settings import ROOT
from harness.settings.keys import SECTIONS, TRAINING, Table
from harness.settings.schema import BOOLEANS, FileNames, Setting, settings_of

BUNDLED = ROOT / "config"

# Changing a key forgets these, if an earlier file set them: they were another way to say it, or were sized to it.
DISPLACES = {
    "max_iters": ["total_tokens", "max_minutes"],
    "total_tokens": ["max_iters", "max_minutes"],
    "max_minutes": ["max_iters", "total_tokens", "lr_decay_iters"],
    "warmup_fraction": ["warmup_iters"],
    "decay_fraction": ["lr_decay_start"],
    "min_lr_fraction": ["min_lr"],
    "lr_decay_iters": ["schedule"],
    "arch": ["mixer", "mlp", "layer_pattern", "window", "hrr_local_window", "soliton_n_modes", "rg_period"],
    "window": ["hrr_local_window"],
    "n_embd": ["n_hidden", "head_dim"],
}

# One config file may serve several commands, so each passes over the keys that another declares for itself.
OWN_KEYS = {
    "sample.py": ["start", "num_samples"],
    "prepare": ["show"],
    "tools.export": ["to", "bits", "adapter"],
    "tools.merge": ["weight", "minus"],
    "tools.sweep": ["corpora", "schemes", "only_corpus", "only_scheme", "quick", "force", "seeds"],
}


@dataclass
class Arguments:
    words: list[str]  # config files, or a model's name
    flags: Json


def command_table(own: type) -> Table:
    """Returns the settings that a command takes: its own dataclass's, and training's so that it can share a config."""
    documented = {key: setting for key, setting in settings_of(own).items() if setting.help}
    return TRAINING | documented


def parse_command(argv: Sequence[str] | None, about: str | None, table: Table, shown: Sequence[str]) -> Arguments:
    """Splits a command line. For --help it prints `about` and the `shown` keys and sections, and exits."""
    if argv is None:
        argv = sys.argv[1:]
    if "--help" in argv or "-h" in argv:
        print(f"{about or ''}\n{describe_settings(table, shown)}".strip())
        sys.exit(0)
    return split_args(argv, table)


def read_given(arguments: Arguments, table: Table = TRAINING) -> Json:
    """Returns the settings that a command's config files and flags give."""
    layers = [read_config(word, table) for word in arguments.words]
    return stack([*layers, arguments.flags])


def read_given_and_model(arguments: Arguments, table: Table) -> Json:
    """The same for a command that takes a model: a word that is no config becomes ModelChoice's `model_name`."""
    models = [word for word in arguments.words if is_model(word)]
    files = [word for word in arguments.words if word not in models]
    given = read_given(Arguments(files, arguments.flags), table)
    if not models:
        return given
    if len(models) > 1 or "out_dir" in arguments.flags:
        raise UserError(f"more than one model is named, {models[0]} among them.\nName just one.")
    if "init_from" not in arguments.flags:  # a config's is the start of its run, and not this model
        given.pop("init_from", None)
    return given | {"model_name": models[0]}


def is_model(word: str) -> bool:
    path = Path(word).expanduser()
    if word.endswith(".py") or path.exists():
        return path.is_dir()
    if word == "gpt2":  # a bundled config, but a model on the hub too
        return True
    is_bundled = (BUNDLED / f"{word.removeprefix('config/')}.py").exists()
    lacks_dashes = "=" in word.partition("/")[0]  # as in max_iters=3
    return not is_bundled and not lacks_dashes


def split_args(argv: Sequence[str], table: Table = TRAINING) -> Arguments:
    """Returns the bare words, and the flags parsed by their settings' types."""
    arguments = Arguments(words=[], flags={})
    rest = list(argv)
    while rest:
        word = rest.pop(0)
        if not word.startswith("-"):
            arguments.words.append(word)
            continue
        name, equals, text = word.lstrip("-").partition("=")
        setting = find_setting(name.replace("-", "_"), table)
        if not equals:
            text = take_value(setting, rest)
        value = setting.parse(text)
        if setting.takes_records and isinstance(value, list | tuple):
            value = FileNames(value)
        arguments.flags[setting.name] = setting.check(value, where="--")
    return arguments


def take_value(setting: Setting, rest: list[str]) -> str:
    """Removes and returns the word that follows a flag without an equals sign."""
    if bool in setting.types:  # a bare flag is true, and must not swallow a config file that follows it
        has_value = rest and rest[0].lower() in BOOLEANS
        return rest.pop(0) if has_value else "true"
    if not rest or rest[0].startswith("--"):
        raise UserError(f"--{setting.name} needs a value.\nWrite it as --{setting.name}=VALUE.")
    text = rest.pop(0)
    suffix = Path(text).suffix
    if suffix and rest and not rest[0].startswith("-") and Path(rest[0]).suffix == suffix:  # the shell expanded a glob
        raise UserError(f"--{setting.name} takes one value, and {rest[0]} follows {text}.\nPut a glob in quotes.")
    return text


def owner_of(key: str) -> str | None:
    """Returns the command that declares a key for itself, if one does."""
    for command, keys in OWN_KEYS.items():
        if key in keys:
            return command
    return None


def find_setting(key: str, table: Table, file: Path | None = None) -> Setting:
    if key in table:
        return table[key]
    if owner_of(key):
        raise UserError(f"{key} is a setting of {owner_of(key)}, and has no effect here.\nLeave it out.")
    cure = suggest(key, table) or "--help lists the settings."
    if file:
        raise UserError(f"unknown setting {key} in {file}.\n{cure} (Start a helper's name with an underscore.)")
    raise UserError(f"unknown setting {key}.\n{cure}")


def check_settings(values: Mapping[str, object], table: Table = TRAINING) -> Json:
    """Returns settings that were given from Python, each checked and converted to its type."""
    return {key: find_setting(key, table).check(value) for key, value in values.items()}


def check_call(own: type, values: Mapping[str, object]) -> Json:
    """The same for a function that takes only one dataclass's settings. It refuses any other."""
    taken = settings_of(own)
    for key in values:
        if key not in taken and (key in TRAINING or owner_of(key)):
            raise UserError(f"{key} has no effect in this call.\nIt takes {', '.join(taken)}.")
    return check_settings(values, command_table(own))


def find_config(name: str) -> Path:
    """Returns the path of a config file. Bundled ones are found from any folder."""
    path = Path(name).expanduser()
    if path.suffix != ".py" and (path.is_file() or "=" in name):
        flag = name if "=" in name else f"source={name}"
        raise UserError(f"{name} is not a config file, which ends in .py.\nDid you mean --{flag}?")
    if not path.is_file() and path.parent in (Path(), Path("config")):
        path = BUNDLED / f"{path.name.removesuffix('.py')}.py"
    if not path.is_file():
        bundled = [f"config/{file.name}" for file in sorted(BUNDLED.glob("*.py"))]
        cure = suggest(name, bundled) or f"Bundled: {', '.join(bundled)}"
        raise UserError(f"no config file {name}.\n{cure}")
    return path


def read_config(name: str, table: Table = TRAINING) -> Json:
    """Runs a config file, and returns its assignments. Imports, functions and _names are its own business."""
    path = find_config(name)
    variables: Json = {"__file__": str(path)}
    try:
        tree = ast.parse(path.read_bytes(), str(path))
        exec(compile(tree, str(path), "exec"), variables)
    except Exception as error:
        problem = f"{path} line {failed_line(error, path)}: {type(error).__name__}: {error}"
        raise UserError(f"{problem}.\nA config is plain Python.") from None

    imported = imported_names(tree)
    values = {}
    for key, value in variables.items():
        if key.startswith("_") or callable(value):
            continue
        if key not in table and (key in imported or owner_of(key)):
            continue
        values[key] = find_setting(key, table, path).check(value, where=f"{path}: ")
    return values


def failed_line(error: Exception, path: Path) -> int:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename == str(path) and frame.lineno:
            return frame.lineno
    return getattr(error, "lineno", None) or 1  # a SyntaxError has its own


def imported_names(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
    return names


def stack(layers: Iterable[Json]) -> Json:
    """Returns checked settings laid over each other, later over earlier. None unsets a key."""
    given: Json = {}
    for layer in layers:
        changed = [key for key, value in layer.items() if value is not None and value != given.get(key)]
        for key in changed:
            for displaced in DISPLACES.get(key, []):
                given.pop(displaced, None)
        if "n_head" in changed and given.get("n_kv_head"):  # it must still divide n_head
            given["n_kv_head"] = math.gcd(given["n_kv_head"], layer["n_head"])
        given |= layer
    if "top_k" in given and given["top_k"] is None:  # nanoGPT's way to say "all"
        given["top_k"] = 0
    return {key: value for key, value in given.items() if value is not None}


def describe_settings(table: Table, shown: Sequence[str]) -> str:
    """Returns the help: first the keys that `shown` names, and then the rest of the sections that it names."""
    first = [key for key in shown if key in table]
    groups = {"Most used": first}
    for title in shown:
        if title in SECTIONS:
            groups[title] = [key for key in SECTIONS[title] if key not in first]

    lines = []
    for title, keys in groups.items():
        if keys:
            lines.append(f"\n{title}")
            lines += [describe_setting(table[key]) for key in keys]
    return "\n".join(lines)


def describe_setting(setting: Setting) -> str:
    flag = f"  --{setting.name}"
    if setting.default not in (None, "", []):
        flag += f"={setting.default}"
    text = setting.help
    if setting.choices:
        text += f" ({setting.describe_type()})"
    return textwrap.fill(f"{flag:<33} {text}", 120, subsequent_indent=" " * 34)
