"""From a command line to a checked Config: defaults, then config files left to right, then flags."""

import ast
import hashlib
import math
import operator
import re
import sys
import textwrap
import traceback
import types
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import fields
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

from harness.errors import UserError, suggest
from harness.settings import ROOT, Config

BUNDLED = ROOT / "config"
FIELDS = {field.name: field for field in fields(Config)}
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
BOUNDS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "below": operator.lt}
# Changing a key forgets these, if an earlier file set them: they were another way to say it, or derived from it.
DISPLACES = {
    "max_iters": ["total_tokens", "max_minutes"],
    "total_tokens": ["max_iters", "max_minutes"],
    "max_minutes": ["max_iters", "total_tokens", "lr_decay_iters"],
    "warmup_fraction": ["warmup_iters"],
    "min_lr_fraction": ["min_lr"],
    "lr_decay_iters": ["schedule"],
    "arch": ["mixer", "mlp", "window", "hrr_local_window", "soliton_n_modes", "rg_period"],
    "window": ["hrr_local_window"],
    "n_embd": ["n_hidden", "head_dim"],
}


def parse_args(
    argv: Sequence[str] | None = None, about: str | None = None, sections: Sequence[str] = (), takes_model: bool = False
) -> Config:
    """The settings of a command. If it `takes_model`, a bare word that is no config names that model."""
    argv = sys.argv[1:] if argv is None else argv
    if "--help" in argv or "-h" in argv:
        print(f"{about or ''}\n{describe_settings(sections)}".strip())
        sys.exit(0)
    words, flags = split_args(argv)
    models = [word for word in words if takes_model and is_model(word)]
    if models and (len(models) > 1 or flags.keys() & {"init_from", "out_dir"}):
        raise UserError(f"more than one model is named, {models[0]} among them.\nName just one.")
    for name in models:
        flags |= {"init_from": f"./{name}" if name in ("scratch", "resume") else name, "out_dir": None}
    return build_config([*(read_config(word) for word in words if word not in models), flags])


def is_model(word: str) -> bool:
    path = Path(word).expanduser()
    if word.endswith(".py") or path.exists():
        return path.is_dir()
    bundled = word != "gpt2" and (BUNDLED / f"{word.removeprefix('config/')}.py").exists()  # GPT-2 is on the hub too
    return not bundled and "=" not in word.partition("/")[0]


def keys_of(*sections: str) -> list[str]:
    return [key for key, field in FIELDS.items() if field.metadata["section"] in sections]


def split_args(argv: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The config files, and the flags parsed by their keys' types."""
    files, flags, rest = [], {}, list(argv)
    while rest:
        word = rest.pop(0)
        if not word.startswith("-"):
            files.append(word)
            continue
        name, equals, text = word.lstrip("-").partition("=")
        key = known_key(name.replace("-", "_"), "")
        if not equals:
            if bool in options(key):  # a bare flag is true, and must not swallow a config file that follows it
                text = rest.pop(0) if rest and rest[0].lower() in BOOLEANS else "true"
            elif rest and not rest[0].startswith("--"):
                text = rest.pop(0)
                if rest and not rest[0].startswith("-") and Path(text).suffix == Path(rest[0]).suffix != "":
                    raise UserError(f"--{key} takes one value, and {rest[0]} follows {text}.\nPut a glob in quotes.")
            else:
                raise UserError(f"--{key} needs a value.\nWrite it as --{key}=VALUE.")
        flags[key] = checked(key, parse_flag(key, text), "--")
    return files, flags


def read_config(name: str) -> dict[str, Any]:
    """Run a config file and return its assignments. Bundled ones are found from any folder."""
    path = Path(name).expanduser()
    if path.suffix != ".py" and (path.is_file() or "=" in name):
        flag = name if "=" in name else f"source={name}"
        raise UserError(f"{name} is not a config file, which ends in .py.\nDid you mean --{flag}?")
    if not path.is_file() and path.parent in (Path(), Path("config")):
        path = BUNDLED / f"{path.name.removesuffix('.py')}.py"
    if not path.is_file():
        bundled = [f"config/{file.name}" for file in sorted(BUNDLED.glob("*.py"))]
        raise UserError(f"no config file {name}.\n{suggest(name, bundled) or 'Bundled: ' + ', '.join(bundled)}")
    names: dict[str, Any] = {"__file__": str(path)}
    try:
        tree = ast.parse(path.read_bytes(), str(path))
        exec(compile(tree, str(path), "exec"), names)
    except Exception as error:
        frames = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = frames[-1] if frames else getattr(error, "lineno", None) or 1
        raise UserError(f"{path} line {line}: {type(error).__name__}: {error}.\nA config is plain Python.") from None
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    imported = {(alias.asname or alias.name).split(".")[0] for node in imports for alias in node.names}
    return {
        key: checked(known_key(key, f" in {path}"), value, f"{path}: ")
        for key, value in names.items()
        if not key.startswith("_") and (key in FIELDS or key not in imported) and not callable(value)
    }


def build_config(layers: Iterable[dict[str, Any]]) -> Config:
    """Stack layers of checked settings, later over earlier."""
    values: dict[str, Any] = {}
    for layer in layers:
        changed = [key for key, value in layer.items() if value is not None and value != values.get(key)]
        for displaced in [name for key in changed for name in DISPLACES.get(key, [])]:
            values.pop(displaced, None)
        if "n_head" in changed and values.get("n_kv_head"):
            values["n_kv_head"] = math.gcd(values["n_kv_head"], layer["n_head"])
        values |= layer
    return Config(**values)


def checked_flags(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: checked(known_key(key, ""), value, "") for key, value in settings.items()}


def known_key(key: str, where: str) -> str:
    if key not in FIELDS:
        cure = suggest(key, FIELDS) or "--help lists the settings."
        helper = " (Start a helper's name with an underscore.)" if where else ""
        raise UserError(f"unknown setting {key}{where}.\n{cure}{helper}")
    return key


def options(key: str) -> tuple[Any, ...]:
    """The types that a key may have."""
    declared = FIELDS[key].type
    return get_args(declared) if get_origin(declared) in (Union, types.UnionType) else (declared,)


def parse_flag(key: str, text: str) -> Any:
    """What a flag's text means for this key. Text that means nothing is returned for `checked` to refuse."""
    kinds = options(key)
    if type(None) in kinds and (text == "None" or (text == "auto" and key != "text_field")):
        return None
    if bool in kinds:
        return BOOLEANS.get(text.lower(), text)
    if int in kinds or float in kinds:
        with suppress(ValueError):
            return int(text) if text.isdigit() else float(text)
    containers = any(get_origin(kind) in (list, tuple, dict) for kind in kinds)
    if Any in kinds or (containers and (list[str] not in kinds or text.startswith(("[", "(", "{")))):
        with suppress(ValueError, SyntaxError):  # a glob or a prompt may start with a bracket too
            return ast.literal_eval(text)
    if list[str] not in kinds:
        return text
    if FIELDS[key].metadata.get("free_text") or (len(text) < 256 and Path(text).exists()):
        return text
    names = re.split(r",(?=\s*\w+://)" if re.match(r"https?://", text) else ",", text)
    return [name.strip() for name in names if name.strip()] if len(names) > 1 else text


def convert(value: Any, kind: Any) -> Any:
    """`value` as a `kind`, or TypeError."""
    origin, number = get_origin(kind), isinstance(value, int | float) and not isinstance(value, bool)
    if kind is Any or (origin is Literal and value in get_args(kind)):
        return value
    if origin in (list, tuple) and isinstance(value, list | tuple | str | Path | int):
        items = value if isinstance(value, list | tuple) else [value] if value else []
        return origin(convert(item, get_args(kind)[0]) for item in items)
    if origin is dict and isinstance(value, dict):
        return {convert(name, str): convert(item, get_args(kind)[1]) for name, item in value.items()}
    if kind in (int, float) and number and math.isfinite(value) and (kind is float or value == int(value)):
        return kind(value)
    if kind is str and isinstance(value, str | Path):
        return str(value)
    if kind in (bool, type(None)) and isinstance(value, kind):
        return value
    raise TypeError


def checked(key: str, value: Any, where: str) -> Any:
    for kind in options(key):
        try:
            value = convert(value, kind)
        except TypeError:
            continue
        for words, holds in BOUNDS.items():
            bound = FIELDS[key].metadata.get(words.removeprefix("at "))
            if bound is not None and value is not None and not holds(value, bound):
                raise UserError(f"{where}{key}={value} is out of range.\nIt must be {words} {bound}.")
        return value
    raise UserError(f"{where}{key}={value!r} is not valid.\nIt must be {describe_type(key)}.")


def describe_type(key: str) -> str:
    words = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list[str]: "a list of texts"}
    kinds = [kind for kind in options(key) if kind is not type(None)]
    choices = get_args(kinds[0]) if get_origin(kinds[0]) is Literal else ()
    return f"one of {', '.join(choices)}" if choices else " or ".join(words.get(kind, f"a {kind}") for kind in kinds)


def describe_settings(sections: Sequence[str] = ()) -> str:
    """Settings with their defaults and help: first those that `sections` names itself, then those of its sections."""
    titles = {key: "Most used" for key in sections if key in FIELDS}
    for key in keys_of(*sections) if sections else FIELDS:
        titles.setdefault(key, FIELDS[key].metadata["section"])
    lines, defaults = [], Config()
    for title, keys in groupby(titles, titles.get):
        lines.append(f"\n{title}")
        for key in keys:
            default, text = getattr(defaults, key), FIELDS[key].metadata["help"]
            flag = f"  --{key}" + ("" if default in (None, "", []) else f"={default}")
            choices = f" ({describe_type(key)})" if get_origin(options(key)[0]) is Literal else ""
            lines.append(textwrap.fill(f"{flag:<33} {text}{choices}", 120, subsequent_indent=" " * 34))
    return "\n".join(lines)


def digest(text: str, length: int = 6) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:length]
