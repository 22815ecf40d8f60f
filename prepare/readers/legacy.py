"""What release 0.1.0 saw of a record, so that its runs get their own tokens again: see `legacy_reading`."""

from typing import Any

from prepare.readers.fields import key_of, plain
from prepare.readers.messages import Message, is_turns

CHAT = ["messages conversations conversation", "instruction question prompt input", "answer response output completion"]
OTHERS = ["text content", "input", "thinking reasoning reasoning_content", "system system_prompt", "history"]


def legacy_record(record: Any, text_field: str | None) -> Any:
    if not isinstance(record, dict):
        return record
    known = {plain(key): key for key in reversed(record)}
    picks = [next(filter(None, map(known.get, names.split())), None) for names in CHAT + OTHERS]
    messages, question, answer, text = picks[:4]
    if text_field:
        picks = [key_of(text_field, list(record))]
    elif not (messages or text or (question and answer)):
        return {"messages": next(filter(is_turns, record.values()), None)}
    elif "instruction" in known and "input" not in known:
        picks.append(known.get("context"))
    return {key: value for key, value in record.items() if key in picks}


def legacy_chat(messages: list[Message]) -> list[Message]:
    return [{key: turn[key] for key in ("role", "content", "thinking") if key in turn} for turn in messages]
