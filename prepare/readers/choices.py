"""Reads the choices of a multiple-choice question, and the answer that picks one of them."""

from typing import Any

from harness.errors import UserError
from prepare.readers.messages import as_text, from_cell


def lettered(value: Any) -> dict[str, str]:
    """Returns each choice by its letter, or nothing if the value is no set of choices.

    It may be a list, an object such as {"A": ...}, or lists of labels and texts side by side.
    A string has its choices written out already, and comes under the letter "".
    """
    choices = from_cell(value)
    if isinstance(choices, str):
        return {"": as_text(choices)}
    if isinstance(choices, list):
        choices = {chr(ord("A") + index): choice for index, choice in enumerate(choices)}
    if not isinstance(choices, dict):
        return {}
    if choices.keys() == {"label", "text"}:
        letters = [str(label) for label in choices["label"]]
        choices = dict(zip(letters, choices["text"], strict=False))
    for letter, choice in choices.items():
        if len(letter) > 2 or isinstance(choice, dict):
            return {}
    return {letter: as_text(choice) for letter, choice in choices.items() if choice is not None}


def written_out(choices: dict[str, str]) -> str:
    """Returns the choices as a prompt shows them, one a line."""
    lines = [f"{letter}. {choice}".removeprefix(". ") for letter, choice in choices.items()]
    return "\n".join(lines)


def picked(answer: Any, choices: dict[str, str]) -> Any:
    """Returns the choice whose letter or index the answer is. Any other answer is returned as it is."""
    letter = as_text(answer).strip().removesuffix(".0")
    is_index = letter.isdecimal() and letter not in choices and answer not in choices.values()
    if is_index:
        if len(letter) > 4 or int(letter) >= len(choices):
            cure = "Give answers as letters, or as the choices' own text."
            raise UserError(f"the answer {letter:.20} is not an index from 0 into its {len(choices)} choices.\n{cure}")
        letter = list(choices)[int(letter)]
    if letter in choices:
        return f"{letter}. {choices[letter]}"
    return answer
