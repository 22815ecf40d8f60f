"""Tells what each part of a turn's content is: text, thinking, a tool's call or result, a picture or data."""

import re
from typing import Any

from prepare.readers.fields import NAMES
from prepare.readers.values import by_name, first_of, snake

THINKING = NAMES["thinking"].split()
PART_TYPES = {
    **dict.fromkeys(["text", "input_text", "output_text"], "text"),
    **dict.fromkeys(THINKING, "thinking"),
    **dict.fromkeys(["tool_use", "tool_call", "function_call"], "call"),
    **dict.fromkeys(["tool_result", "function_response"], "result"),
}
# Parts that ChatGPT's exports hold, but that were never said in the chat.
INTERFACE = ("user_editable_context", "model_editable_context", "reasoning_recap")
MEDIA = re.compile(r"((input|output)_)?(image|audio|video|file|document|inline_data)(_(url|data|asset_pointer))?")


def is_known(kind: str) -> bool:
    return kind in PART_TYPES or kind in INTERFACE or MEDIA.fullmatch(kind) is not None


def type_of(part: Any) -> str:
    """Returns the type of one part of a turn's content, or "" for an object that is no part but the user's data."""
    if not isinstance(part, dict):
        return "text"
    fields = by_name(part)
    declared = first_of(fields, ["type", "content_type"])
    if isinstance(declared, str):
        kind = snake(declared)
        return kind if is_known(kind) or "type" in fields else "text"  # ChatGPT has many kinds of text
    names = fields.keys() - {"thought", "thought_signature"}  # Gemini's parts are known by their one key
    if names <= {"text"} or names == {"value"}:
        return "thinking" if fields.get("thought") is True else "text"
    name = names.pop()
    is_part = not names and (name.startswith("function_") or name.endswith("_data"))
    return name if is_part else ""


def is_data(value: Any, role: str) -> bool:
    """Returns whether a turn's content is a list or an object to be learned as JSON, and not the parts of a message."""
    if not isinstance(value, list | dict):
        return False
    parts = value if isinstance(value, list) else [value]
    if role == "tool":
        parts = [part for part in parts if isinstance(part, dict) and part.keys() & {"type", "content_type"}]
    elif all(isinstance(part, int | float | list) for part in parts):
        return True
    return not any(is_known(type_of(part)) for part in parts)


def is_result(part: Any) -> bool:
    return PART_TYPES.get(type_of(part)) == "result"
