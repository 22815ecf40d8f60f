"""Reads the choices of a multiple-choice question, and the answer that picks one of them."""

import re
from typing import Any

from prepare.readers.fields import choice_letter
from prepare.readers.formats import Unclear
from prepare.readers.ledger import Taken, is_text
from prepare.readers.records import Record
from prepare.readers.values import from_cell, is_blank, is_objects

Choices = dict[str, str]  # by letter. A single string that lists all the choices has the key ""


def read_choices(record: Record, taken: Taken) -> Choices:
    """Returns the choices in a record's fields: a column each, or all in one. It is empty if they are not choices."""
    paths = record.parts.get("choices", [])
    choices: Any
    if len(paths) > 1 and all(map(choice_letter, paths)):
        choices = {choice_letter(path): record.at(path) for path in paths}
        is_picked = str(record.one("answer")).strip().upper() in choices
        if len(paths) == 2 and not is_picked and not any(map(is_text, choices.values())):
            return {}  # columns such as a and b may be any numbers
    elif len(paths) > 1:
        choices = [record.at(path) for path in paths]
    else:
        choices = from_cell(record.one("choices"))
    if isinstance(choices, str):
        return {"": taken.text(choices)}
    if is_objects(choices) and all(choice.keys() == {"label", "text"} for choice in choices):
        choices = {str(choice["label"]): choice["text"] for choice in choices}
    if isinstance(choices, list):
        choices = {chr(ord("A") + index): choice for index, choice in enumerate(choices)}
    if not isinstance(choices, dict):
        return {}
    if choices.keys() == {"label", "text"} and all(isinstance(column, list) for column in choices.values()):
        choices = dict(zip(map(str, choices["label"]), choices["text"], strict=False))
    if any(len(letter) > 2 or isinstance(choice, dict) for letter, choice in choices.items()):
        return {}
    texts = {letter: taken.text(choice) for letter, choice in choices.items() if not is_blank(choice)}
    return without_own_letters(texts)


def without_own_letters(choices: Choices) -> Choices:
    """Returns "8" for "B)8", if every choice starts with its letter."""
    bare = {letter: without_letter(letter, choice) for letter, choice in choices.items()}
    if all(bare[letter] != choice for letter, choice in choices.items()):
        return bare
    return choices


def without_letter(letter: str, text: str) -> str:
    return re.sub(rf"^\s*\(?{re.escape(letter)}\s*(\)|:|\.(?!\d))\s*", "", text, flags=re.IGNORECASE)


def written_out(choices: Choices) -> str:
    """Returns the choices as a prompt shows them, one a line."""
    lines = [f"{letter}. {choice}".removeprefix(". ") for letter, choice in choices.items()]
    return "\n".join(lines)


def picked(answer: Any, choices: Choices, record: Record, taken: Taken) -> str:
    """Returns the choice, such as "B. barley", whose letter or index the answer is. Any other answer stays as it is.

    An index counts from 0, unless --fields has count_from=1.
    """
    text = taken.text(answer)
    letter = text.strip().removesuffix(".0")  # pandas may store an index as a float
    stored = record.one("choices")
    is_a_choice = answer in choices.values() or (isinstance(stored, list) and answer in stored)
    count_from = record.fields.paths("count_from")
    if letter.isdecimal() and (count_from or (letter not in choices and not is_a_choice)):
        first = int(count_from[0]) if count_from else 0
        if len(letter) > 4 or not 0 <= int(letter) - first < len(choices):
            problem = f"the answer {letter:.20} is not an index from {first} into its {len(choices)} choices"
            raise Unclear(problem, {"count_from=1": "counts from 1", "choices=": "learns it as it is, without them"})
        letter = list(choices)[int(letter) - first]
    if letter not in choices and letter not in choices.values():
        letter = letter.strip("().").upper()
    if letter in choices:
        return f"{letter}. {choices[letter]}"
    return text
