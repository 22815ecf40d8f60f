"""Reads a dataclass's fields as settings, and checks the values that are given for them.

A field is declared as `name: Annotated[type, "help", Range(...)] = default`. The help and the range are optional.
"""

import ast
import math
import re
import types
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np

from harness.errors import UserError
from harness.settings.records import as_source

Settings = TypeVar("Settings")
TypeHint = Any
Value = Any  # a setting's: a number, text, list or dict, as in JSON

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list[str]: "a list of texts",
    list[int]: "a list of whole numbers",
}
PLAIN_TYPES: tuple[TypeHint, ...] = (bool, int, float, str, type(None), list, tuple, dict, Literal)


@dataclass(frozen=True)
class Range:
    """The bounds of a number."""

    least: float | None = None
    above: float | None = None
    most: float | None = None
    below: float | None = None

    def broken_by(self, number: float) -> str | None:
        """Returns, in words, the bound that a number is outside of."""
        if self.least is not None and number < self.least:
            return f"at least {self.least}"
        if self.above is not None and number <= self.above:
            return f"above {self.above}"
        if self.most is not None and number > self.most:
            return f"at most {self.most}"
        if self.below is not None and number >= self.below:
            return f"below {self.below}"
        return None


class Unsplit:
    """Marks a list of free texts, which a flag does not split at commas."""


class Paths:
    """Marks a setting that names files or folders."""


class Records:
    """Marks a setting that takes records from Python in place of files."""


class FileNames(list[str]):
    """Names of files, as opposed to texts. A flag's list is always one, and so is any list that has been checked."""


@dataclass
class Setting:
    name: str
    default: Value = None  # None also where it follows from other settings
    help: str = ""
    range: Range = Range()
    unsplit: bool = False
    names_files: bool = False
    takes_records: bool = False
    types: list[TypeHint] = field(default_factory=list)  # the alternatives of a union

    def read_hint(self, hint: TypeHint) -> None:
        """Takes the types, help and range from a type hint, however its unions and annotations are nested."""
        if get_origin(hint) in (Union, types.UnionType):
            for alternative in get_args(hint):
                self.read_hint(alternative)
        elif get_origin(hint) is Annotated:
            inner, *notes = get_args(hint)
            self.read_hint(inner)
            for note in notes:
                if isinstance(note, str):
                    self.help = note
                elif isinstance(note, Range):
                    self.range = note
                elif note is Unsplit:
                    self.unsplit = True
                elif note is Paths:
                    self.names_files = True
                elif note is Records:
                    self.takes_records = True
        elif (get_origin(hint) or hint) in PLAIN_TYPES:
            self.types.append(hint)
        else:  # a type of the user's own: any literal will do
            self.types.append(Any)

    @property
    def choices(self) -> tuple[str, ...]:
        """The words that it can be, if it is a Literal."""
        first = self.types[0]
        return get_args(first) if get_origin(first) is Literal else ()

    def describe_type(self) -> str:
        if self.choices:
            return f"one of {', '.join(self.choices)}"
        kinds = [kind for kind in self.types if kind is not type(None)]
        return " or ".join(TYPE_NAMES.get(kind, f"a {kind}") for kind in kinds)

    def parse(self, text: str) -> Value:
        """Returns what a flag's text means. Text that means nothing is returned as it is, for `check` to refuse."""
        if self.is_unset_by(text):
            return None
        if bool in self.types:
            return BOOLEANS.get(text.lower(), text)
        if int in self.types or float in self.types:
            with suppress(ValueError):
                return int(text) if text.isdigit() else float(text)
        if self.takes_literal(text):
            with suppress(ValueError, SyntaxError):  # a glob or a prompt may start with a bracket too
                return ast.literal_eval(text)
        if list[str] in self.types and not self.unsplit:
            return split_names(text)
        return text

    def is_unset_by(self, text: str) -> bool:
        if self.default is not None and type(None) not in self.types:
            return False  # it always has a value, so "None" is text, as in --start=None
        return text == "None" or (text == "auto" and self.name != "text_field")

    def takes_literal(self, text: str) -> bool:
        if list[str] in self.types:
            return text.startswith(("[", "(", "{"))
        return any(kind is Any or get_origin(kind) in (list, tuple, dict) for kind in self.types)

    def check(self, value: Value, where: str = "") -> Value:
        """Returns the value in this setting's type, or raises a UserError that starts with `where`. None unsets it."""
        if value is None:
            return None
        if self.takes_records and not isinstance(value, FileNames):
            value = as_source(value, f"{where}{self.name}")
        for kind in self.types:
            try:
                value = convert(value, kind)
            except TypeError:
                continue
            bound = self.range.broken_by(value)
            if bound:
                raise UserError(f"{where}{self.name}={value} is out of range.\nIt must be {bound}.")
            if self.names_files:
                check_file_names(f"{where}{self.name}", [value] if isinstance(value, str) else value)
            return FileNames(value) if self.takes_records and isinstance(value, list) else value
        raise UserError(f"{where}{self.name}={value!r:.200} is not valid.\nIt must be {self.describe_type()}.")


def check_file_names(setting: str, names: list[str]) -> None:
    """Refuses a name that no file system allows, which is usually a text that was given in place of its file."""
    for name in names:
        longest_part = max(len(part.encode(errors="replace")) for part in re.split(r"[/\\]", name))
        if "://" not in name and (longest_part > 255 or len(name) > 1000 or "\0" in name):
            raise UserError(f"{setting}={name[:40]!r}… cannot be the name of a file.\nGive a path, and not the text.")


def split_names(text: str) -> str | list[str]:
    """Splits a flag's text at commas, unless they are part of a file's name or of a URL."""
    if len(text) < 256 and Path(text).exists():
        return text
    separator = r",(?=\s*\w+://)" if re.match(r"https?://", text) else ","
    names = re.split(separator, text)
    if len(names) == 1:
        return text
    return [name.strip() for name in names if name.strip()]


def convert(value: Value, kind: TypeHint) -> Value:
    """Returns `value` as a `kind`, or raises TypeError."""
    origin: TypeHint = get_origin(kind)
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()  # a numpy scalar becomes Python's
    if kind is Any or (origin is Literal and value in get_args(kind)):
        return value
    if origin in (list, tuple) and isinstance(value, list | tuple):
        return origin(convert(item, get_args(kind)[0]) for item in value)
    if origin in (list, tuple) and isinstance(value, str | Path | int):  # one item, or none for ""
        return convert([value] if value else [], kind)
    if origin is dict and isinstance(value, dict):
        return {convert(name, str): convert(item, get_args(kind)[1]) for name, item in value.items()}
    if kind is float and is_number(value):
        return float(value)
    if kind is int and is_number(value) and value == int(value):  # as in 3e9
        return int(value)
    if kind is str and isinstance(value, str | Path):
        return str(value)
    if kind in (bool, list, tuple, dict) and isinstance(value, kind):
        return value
    raise TypeError


def is_number(value: Value) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def settings_of(cls: type) -> dict[str, Setting]:
    """Returns a dataclass's fields, inherited ones included, as settings."""
    hints = get_type_hints(cls, include_extras=True)
    settings = {}
    for declared in fields(cls):
        setting = Setting(declared.name)
        setting.read_hint(hints[declared.name])
        if declared.default is not MISSING:
            setting.default = declared.default
        elif declared.default_factory is not MISSING:
            setting.default = declared.default_factory()
        settings[declared.name] = setting
    return settings


def pick(cls: type[Settings], values: Mapping[str, Value]) -> Settings:
    """Returns the dataclass that is made from those of the values that it has fields for."""
    names = {declared.name for declared in fields(cls)}  # type: ignore[arg-type]
    return cls(**{key: value for key, value in values.items() if key in names})
