"""Finds the records in a JSON value, and reads each as a text or as a chat."""

from collections.abc import Sequence
from typing import Any

from harness.files import Json
from prepare.readers.fields import UNWANTED, find_parts, follow, lower_keys, plain, snake
from prepare.readers.formats import Broken
from prepare.readers.messages import Message, as_text, is_turns
from prepare.readers.parts import Empty, NoField, Parts, Wrong, without_blank_system


def holds_records(value: Any, text_field: str | None, fields: tuple[str, ...]) -> bool:
    """Returns whether a value is a list of records, or of objects with such a list inside."""
    if not isinstance(value, list) or not value:
        return False
    first = value[0]
    if not isinstance(first, dict) or is_turns(value):
        return False
    if find_parts(tuple(first), text_field, fields):
        return True
    return any(holds_records(item, text_field, fields) for item in first.values())


def nested_records(wrapper: Json, text_field: str | None, fields: tuple[str, ...]) -> Sequence[Any]:
    """Returns the records in an object such as {"data": [...]}. What lies beside their list belongs to each."""
    lists = [key for key, value in wrapper.items() if holds_records(value, text_field, fields)]
    if not lists:
        return [wrapper]
    train_lists = [key for key in lists if plain(key) == "train"]
    chosen = train_lists[0] if train_lists else lists[0]

    shared = {key: value for key, value in wrapper.items() if key not in lists}
    for key in lists:
        if key != chosen:
            shared[f"{key}[]"] = key  # so that the note on unused fields names this list
    records = [shared | item if isinstance(item, dict) else item for item in wrapper[chosen]]
    return unwrap(records, text_field, fields)


def unwrap(value: Any, text_field: str | None, fields: tuple[str, ...] = ()) -> Sequence[Any]:
    """Returns the records in one JSON value: itself as a rule, or else those in an array or in {"data": [...]}."""
    if isinstance(value, dict):
        if not find_parts(tuple(value), text_field, fields):
            return nested_records(value, text_field, fields)
        if text_field and "." in text_field and plain(text_field) not in lower_keys(value):
            texts = follow(value, text_field.split("."))
            return [value | {text_field: text} for text in texts] or [value]
        return [value]
    if is_turns(value):
        return [{"messages": value}]
    if isinstance(value, list):
        records: list[Any] = []
        for item in value:
            records += unwrap(item, text_field, fields)
        return records
    if value is None or isinstance(value, str):
        return [{text_field or "text": value}]
    return [value]


def find_lone_chat(record: Json, fields: tuple[str, ...]) -> dict[str, list[str]]:
    """Returns the parts of a record whose only list of turns has a name that we do not know."""
    chats = [key for key, value in record.items() if is_turns(value) and not UNWANTED.search(snake(key))]
    if len(chats) != 1:
        return {}
    return find_parts(tuple(record), None, (f"messages={chats[0]}", *fields))


def read_record(
    record: Any, text_field: str | None, fields: tuple[str, ...], used: dict[str, str]
) -> str | list[Message]:
    """Returns a record's text or chat, and enters in `used` which part each field became.

    It raises Broken, Empty or NoField, or UserError if the record can be read in more than one way.
    """
    if isinstance(record, Broken):
        raise record
    if not isinstance(record, dict):
        raise Broken(f"expected a JSON object, found {str(record)[:20]}")
    keys = find_parts(tuple(record), text_field, fields)
    if not keys and not text_field:
        keys = find_lone_chat(record, fields)
    if not keys:
        raise NoField

    if len(keys) == 1 and len(keys.get("text", ())) == 1:  # most records are this plain, and there may be a billion
        key = keys["text"][0]
        if type(record.get(key)) is str:
            used[key] = "text"
            return checked_text(record[key])

    parts = Parts(record, keys, fields, used)
    if "messages" in keys or "answer" in keys:
        try:
            return checked_chat(parts.chat())
        except Wrong:  # its text is no way out: that often spells the chat out, wrong answers and all
            raise
        except (Empty, Broken) as error:
            if isinstance(error, Broken) and is_turns(parts.one("messages")):
                raise
            used.clear()
            if not parts.one("text"):
                raise
    return read_text_part(parts)


def read_text_part(parts: Parts) -> str | list[Message]:
    """Returns what a record's text fields hold, which may yet be a list of turns."""
    values = list(parts.take("text").values())
    if len(values) != 1:
        return checked_text("\n\n".join(as_text(value) for value in values))
    if is_turns(values[0]):
        parts.check_label()
        return checked_chat(parts.turns(values[0]))
    return checked_text(values[0])


def checked_text(value: Any) -> str:
    text = as_text(value)
    if not text or text.isspace():
        raise Empty("records with empty text")
    return text


def checked_chat(messages: list[Message]) -> list[Message]:
    """Returns the chat, unless it lacks a question or an answer to learn."""
    filled = [turn for turn in messages if turn["content"].strip() or "tool_calls" in turn]
    answers = [turn for turn in filled if turn["role"] == "assistant"]
    if not answers:
        raise Empty("chats with no answer")
    if all("weight" in turn for turn in answers):
        raise Wrong("chats with no answer to learn")
    has_user_turn = any(turn["role"] == "user" for turn in messages)
    if has_user_turn and len(filled) == len(answers):
        raise Empty("chats with no question")
    return without_blank_system(messages)
