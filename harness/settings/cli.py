"""From a command line to a checked Config: defaults, then config files left to right, then flags."""

import ast
import difflib
import hashlib
import math
import operator
import re
import sys
import textwrap
import traceback
import types
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

from harness.errors import UserError
from harness.runs import saved_settings
from harness.settings import Config

BUNDLED = Path(__file__).resolve().parents[2] / "config"
FIELDS = {field.name: field for field in fields(Config)}
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
BOUNDS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}
# Changing a key forgets these, if an earlier file set them: they were another way to say it, or derived from it.
DISPLACES = {
    "max_iters": ["total_tokens"],
    "total_tokens": ["max_iters"],
    "warmup_fraction": ["warmup_iters"],
    "min_lr_fraction": ["min_lr"],
    "lr_decay_iters": ["schedule"],
    "arch": ["mixer", "mlp", "window", "hrr_local_window", "soliton_n_modes", "rg_period"],
    "window": ["hrr_local_window"],
    "n_embd": ["n_hidden", "head_dim"],
}


def parse_args(argv: Sequence[str] | None = None, about: str | None = None, sections: Sequence[str] = ()) -> Config:
    """The settings of a command. `--help` prints `about`, then the keys in `sections` (default: all)."""
    argv = sys.argv[1:] if argv is None else argv
    if "--help" in argv or "-h" in argv:
        print(f"{about or ''}\n{describe_settings(sections)}".strip())
        sys.exit(0)
    files, flags = split_args(argv)
    return build_config([*map(read_config, files), flags])


def parse_run_args(argv: Sequence[str] | None = None, about: str | None = None) -> Config:
    """The same for a command that trains: an unset `out_dir` is named after what makes this run differ."""
    argv = sys.argv[1:] if argv is None else argv
    cfg = parse_args(argv, about)
    files, flags = split_args(argv)
    layers = [read_config(file) for file in files]
    if cfg.out_dir is None:
        base = merge(layers)
        changes = [
            f"{key}={slug(value)}"
            for key, value in sorted(flags.items())
            if FIELDS[key].metadata["names_run"] and value not in (base.get(key, FIELDS[key].default), "resume")
        ]
        name = "-".join([Path(files[-1]).stem if files else "default", *changes])
        cfg.out_dir = str(Path("out", name if len(name) <= 120 else f"{name[:110]}-{digest(name)}"))
    if cfg.init_from == "resume":  # the run's own settings go underneath
        saved = {key: value for key, value in saved_settings(Path(cfg.out_dir).expanduser()).items() if key in FIELDS}
        for key in ("overwrite", "device", "backend"):
            saved.pop(key, None)
        origin = saved.get("init_from", "resume") if cfg.dry_run else "resume"
        cfg = build_config([saved, *layers, flags, {"out_dir": cfg.out_dir, "init_from": origin}])
    return cfg


def split_args(argv: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The config files, and the flags parsed by their keys' types."""
    files, flags, rest = [], {}, list(argv)
    while rest:
        word = rest.pop(0)
        if not word.startswith("-"):
            if "=" in word and not word.endswith(".py"):
                raise UserError(f"{word} is not a config file.\nWrite a setting as --{word}.")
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
    if path.is_file() and path.suffix != ".py":
        raise UserError(f"{name} is not a config file, which ends in .py.\nName a corpus with --source={name}.")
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
        raise UserError(
            f"{path} line {line}: {type(error).__name__}: {error}.\nA config is a Python file of plain assignments."
        ) from None
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    imported = {(alias.asname or alias.name).split(".")[0] for node in imports for alias in node.names}
    return {
        key: checked(known_key(key, f" in {path}"), value, f"{path}: ")
        for key, value in names.items()
        if not key.startswith("_") and (key in FIELDS or key not in imported) and not callable(value)
    }


def merge(layers: Iterable[dict[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for layer in layers:
        changed = [key for key, value in layer.items() if value is not None and value != values.get(key)]
        for key in changed:
            for displaced in DISPLACES.get(key, []):
                values.pop(displaced, None)
        if "n_head" in changed and values.get("n_kv_head"):
            values["n_kv_head"] = math.gcd(values["n_kv_head"], layer["n_head"])
        values |= layer
    return values


def build_config(layers: Iterable[dict[str, Any]]) -> Config:
    """Stack layers of checked settings, later over earlier."""
    return Config(**merge(layers))


def check_config(cfg: Config) -> Config:
    """A checked copy of a Config that was made in code."""
    return Config(**{key: checked(key, getattr(cfg, key), "") for key in FIELDS})


def known_key(key: str, where: str) -> str:
    if key not in FIELDS:
        cure = suggest(key, FIELDS) or "--help lists the settings."
        helper = " (Start a helper's name with an underscore.)" if where else ""
        raise UserError(f"unknown setting {key}{where}.\n{cure}{helper}")
    return key


def suggest(word: str, choices: Iterable[str]) -> str:
    nearest = {"lr": ["learning_rate"]}.get(word) or difflib.get_close_matches(word, list(choices), n=1)
    return f"Did you mean {nearest[0]}?" if nearest else ""


def choose(key: str, name: str, table: dict[str, Any]) -> Any:
    if name not in table:
        raise UserError(f"unknown {key} {name}.\n" + f"{suggest(name, table)} Choose from {', '.join(table)}.".strip())
    return table[name]


def indivisible(key: str, value: int, whole_key: str, whole: int) -> UserError:
    nearest = min((n for n in range(1, whole + 1) if whole % n == 0), key=lambda n: abs(n - value))
    return UserError(f"{key}={value} does not divide {whole_key}={whole}.\nTry --{key}={nearest}.")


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
        try:
            return int(text) if text.isdigit() else float(text)
        except ValueError:
            return text
    if list[str] not in kinds:
        return text
    if text.startswith(("[", "(", "{")):
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError):
            pass  # a glob or a prompt may start with a bracket too
    if FIELDS[key].metadata.get("free_text") or (len(text) < 256 and Path(text).exists()):
        return text
    names = re.split(r",(?=\s*\w+://)" if re.match(r"https?://", text) else ",", text)
    return [name.strip() for name in names if name.strip()] if len(names) > 1 else text


def convert(value: Any, kind: Any) -> Any:
    """`value` as a `kind`, or TypeError."""
    origin, number = get_origin(kind), isinstance(value, int | float) and not isinstance(value, bool)
    if origin is Literal and value in get_args(kind):
        return value
    if origin is list and isinstance(value, list | tuple | str | Path):
        items = value if isinstance(value, list | tuple) else [value] if value else []
        return [convert(item, str) for item in items]
    if origin is dict and isinstance(value, dict):
        return {convert(name, str): convert(weight, float) for name, weight in value.items()}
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
        for rule, (holds, words) in BOUNDS.items():
            bound = FIELDS[key].metadata.get(rule)
            if bound is not None and value is not None and not holds(value, bound):
                raise UserError(f"{where}{key}={value} is out of range.\nIt must be {words} {bound}.")
        return value
    raise UserError(f"{where}{key}={value!r} is not valid.\nIt must be {describe_type(key)}.")


def describe_type(key: str) -> str:
    words = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list[str]: "a list of texts"}
    kinds = [kind for kind in options(key) if kind is not type(None)]
    return " or ".join(
        "one of " + ", ".join(get_args(kind)) if get_origin(kind) is Literal else words.get(kind, "a dict of weights")
        for kind in kinds
    )


def describe_settings(sections: Sequence[str] = ()) -> str:
    """The keys of the given sections (a key's own name counts too), with their defaults and help."""
    lines, title, defaults = [], "", Config()
    for key, field in FIELDS.items():
        if sections and field.metadata["section"] not in sections and key not in sections:
            continue
        if title != field.metadata["section"]:
            title = field.metadata["section"]
            lines.append(f"\n{title}")
        default = getattr(defaults, key)
        flag = f"  --{key}" + ("" if default in (None, "", []) else f"={default}")
        choices = f" ({describe_type(key)})" if get_origin(options(key)[0]) is Literal else ""
        lines.append(textwrap.fill(f"{flag:<33} {field.metadata['help']}{choices}", 120, subsequent_indent=" " * 34))
    return "\n".join(lines)


def slug(value: Any) -> str:
    """A value as part of a folder's name. Where that loses something, a hash keeps unlike values apart."""
    text = str(value)
    if re.fullmatch(r"[\w.+-]{1,32}", text):
        return text
    last = re.findall(r"[\w-]+", text.rstrip("/").rsplit("/", 1)[-1]) or [""]
    return f"{last[0][:24]}.{digest(text)}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:6]
