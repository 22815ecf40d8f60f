"""What a record holds: a text, or a chat in one of the common shapes. To read another shape, add its names here."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from harness.tokenizer import fix_surrogates
from prepare.readers.formats import MAX_RECORD, TOO_LONG, Broken, parse_line

Message = dict[str, str]  # role (system, user or assistant), content, and sometimes thinking

NAMES = {  # each part's names, the likeliest first
    "text": ("text", "content"),
    "turns": ("messages", "conversations", "conversation"),
    "question": ("instruction", "question", "prompt", "input"),
    "detail": ("input", "context"),  # what an instruction works on
    "answer": ("answer", "response", "output", "completion"),
    "thinking": ("thinking", "reasoning", "reasoning_content"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
}
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai"], "assistant"),
}


@dataclass
class Empty(Exception):
    """A sound record with nothing to train on. The reason is what the summary counts."""

    reason: str


class NoField(Exception):
    """A record with no field that we know."""


def plain(key: str) -> str:
    return key.strip().lower()


def lower_keys(record: dict[str, Any]) -> dict[str, Any]:
    return {plain(key): value for key, value in record.items()}


@lru_cache(maxsize=1024)
def find_parts(keys: tuple[str, ...], text_field: str | None) -> dict[str, str]:
    """Which key holds which part. Empty if these keys make neither a text nor a chat."""
    known = {plain(key): key for key in reversed(keys)}
    if text_field is not None:
        if text_field in keys or plain(text_field) in known:
            return {"chosen": text_field if text_field in keys else known[plain(text_field)]}
        first = plain(text_field.partition(".")[0])
        return {"path": known[first]} if first in known else {}
    parts = {part: key for part, names in NAMES.items() if (key := next(filter(None, map(known.get, names)), None))}
    if "question" not in parts or "answer" not in parts:
        kept = ("text", "turns", "system") if "turns" in parts else ("text",)
        return {part: key for part, key in parts.items() if part in kept}
    detail = plain(parts.get("detail", ""))
    if parts.get("detail") == parts["question"] or (detail == "context" and plain(parts["question"]) != "instruction"):
        del parts["detail"]
    return parts


def wanted_columns(columns: Sequence[str], text_field: str | None) -> list[str]:
    return list(find_parts(tuple(columns), text_field).values())


def follow(value: Any, path: Sequence[str]) -> Iterator[Any]:
    """The values at a dotted path. A list on the way leads to one for each element, unless a number picks one."""
    if not path or value is None:
        yield value
    elif isinstance(value, dict) and plain(path[0]) in (fields := lower_keys(value)):
        yield from follow(fields[plain(path[0])], path[1:])
    elif isinstance(value, list) and path[0].isdecimal():
        yield from follow(value[int(path[0])] if int(path[0]) < len(value) else None, path[1:])
    elif isinstance(value, list):
        for item in value:
            yield from follow(item, path)


def unwrap(value: Any, text_field: str | None) -> Sequence[Any]:
    """The records in one JSON value: itself as a rule, or those in an array or in `{"data": [...]}`."""
    if isinstance(value, dict):
        parts = find_parts(tuple(value), text_field)
        if "path" in parts and text_field:
            return [{text_field: found} for found in follow(value, text_field.split("."))] or [value]
        if not parts:
            for inner in value.values():
                first = inner[0] if isinstance(inner, list) and inner else None
                if isinstance(first, dict) and find_parts(tuple(first), text_field):
                    return unwrap(inner, text_field)
    elif isinstance(value, list):
        if is_turns(value):
            return [{"messages": value}]
        return [record for item in value for record in unwrap(item, text_field)]
    elif value is None or isinstance(value, str):
        return [{text_field or "text": value}]
    return [value]


def field_names(value: Any, prefix: str = "", depth: int = 4) -> list[str]:
    """A record's fields for a message, with the nested ones as dotted paths."""
    while isinstance(value, list) and value:
        value = value[0]
    if not isinstance(value, dict) or not depth:
        return []
    inner = [name for key, item in value.items() for name in field_names(item, f"{prefix}{key}.", depth - 1)]
    return [prefix + key.strip()[:40] for key in value if key.strip()] + inner


def read_record(record: Any, text_field: str | None) -> str | list[Message]:
    """A record's text or chat. Raises Broken, Empty or NoField."""
    if not isinstance(record, dict):
        raise record if isinstance(record, Broken) else Broken(f"expected a JSON object, found {str(record)[:20]}")
    parts = find_parts(tuple(record), text_field)
    if not parts:
        raise NoField
    if "turns" in parts or "question" in parts:
        try:
            return checked_chat(read_chat({part: record[key] for part, key in parts.items()}))
        except (Empty, Broken):
            if "text" not in parts or not record[parts["text"]]:
                raise
    if "path" in parts and text_field:
        if not (found := list(follow(record, text_field.split(".")))):
            raise NoField
        value = found[0] if len(found) == 1 else "\n\n".join(filter(None, map(as_text, found)))
    else:
        value = record[parts["chosen" if text_field else "text"]]
    if type(value) is list and is_turns(value):
        return checked_chat(read_turns(value))
    text = as_text(value)
    if not text or text.isspace():
        raise Empty("records with empty text")
    return text


def as_text(value: Any) -> str:
    if isinstance(value, str):
        if len(value) > MAX_RECORD:
            raise Broken(TOO_LONG)
        return fix_surrogates(value).replace("\0", "")
    if value is None or value != value:  # pandas writes a missing cell as NaN
        return ""
    if isinstance(value, bytes):
        try:
            return as_text(value.decode())
        except UnicodeDecodeError:
            raise Broken("a binary column holds something other than UTF-8 text") from None
    if isinstance(value, list):  # lines, or the parts of a message
        return "\n".join(as_text(item) for item in value if item is not None)
    if isinstance(value, dict):
        if "text" not in (fields := lower_keys(value)):
            raise Broken(f"expected text, found an object with the fields {', '.join(field_names(value)[:20])}")
        return as_text(fields["text"])
    return json.dumps(value) if isinstance(value, bool) else str(value)


def as_list(value: Any, what: str) -> list[Any]:
    if isinstance(value, str) and value.strip():  # a cell of a table holds it as JSON
        value = parse_line(value.strip())
    if isinstance(value, list):
        return value
    if isinstance(value, Broken | dict) or as_text(value).strip():
        raise Broken(f"{what} is not a list")
    return []


def is_turns(value: Any) -> bool:
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    keys = lower_keys(value[0]).keys()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def message(role: str, content: Any, thinking: Any = None) -> Message:
    thought = as_text(thinking)
    return {"role": role, "content": as_text(content)} | ({"thinking": thought} if thought.strip() else {})


def read_turns(turns: list[Any]) -> list[Message]:
    """OpenAI's `role` and `content`, or ShareGPT's `from` and `value`."""
    messages = []
    for turn in turns:
        if not isinstance(turn, dict):
            raise Broken("a turn is not an object with a role and content")
        fields = lower_keys(turn)
        speaker = fields.get("role") or fields.get("from")
        said = [fields[key] for key in ("content", "value", "text") if key in fields]
        if speaker is None or not said:
            raise Broken(f"a turn needs role and content, or from and value, and has {', '.join(fields) or 'nothing'}")
        if (role := ROLES.get(plain(as_text(speaker)))) is None:
            raise Broken(f"a turn has the role {speaker!r:.40}, not system, user or assistant")
        thinking = next(filter(None, map(fields.get, NAMES["thinking"])), None) if role == "assistant" else None
        messages.append(message(role, next((item for item in said if item is not None), None), thinking))
    return messages


def read_chat(parts: dict[str, Any]) -> list[Message]:
    messages = read_turns(as_list(parts.get("turns"), "the conversation"))
    if not messages and "question" in parts:
        for pair in as_list(parts.get("history"), "history"):
            if isinstance(pair, list) and len(pair) == 2:
                messages += [message("user", pair[0]), message("assistant", pair[1])]
            else:
                messages += read_turns([pair])
        question, answer = parts["question"], parts["answer"]
        if is_turns(question):
            messages += read_turns(question)
        else:
            asked = (as_text(question), as_text(parts.get("detail")))
            messages.append(message("user", "\n\n".join(text for text in asked if text.strip())))
        messages += read_turns(answer) if is_turns(answer) else [message("assistant", answer, parts.get("thinking"))]
    if messages and messages[0]["role"] != "system":
        messages.insert(0, message("system", parts.get("system")))
    return messages


def checked_chat(messages: list[Message]) -> list[Message]:
    said = {turn["role"] for turn in messages if turn["content"].strip()}
    if "assistant" not in said:
        raise Empty("chats with no answer")
    if said == {"assistant"} and any(turn["role"] == "user" for turn in messages):
        raise Empty("chats with no question")
    return [turn for turn in messages if turn["role"] != "system" or turn["content"].strip()]
