"""Reads a field's value as text, and a turn as messages: OpenAI's, ShareGPT's or Anthropic's."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from harness.files import Json
from harness.tokenizer import fix_surrogates
from prepare.readers.fields import NAMES, lower_keys, plain
from prepare.readers.formats import MAX_RECORD, TOO_LONG, Broken
from prepare.readers.json_files import parse_line

Message = Json  # as harness/tokenizer/chat.py renders it

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "function_response", "tool_response"], "tool"),
}

# The names that a turn's fields go by.
CONTENT = ["content", "value", "text"]
THINKING = NAMES["thinking"].split()
CALLS = ["tool_calls", "function_call"]
WEIGHTS = ["weight", "loss_weight", "loss", "train", "training", "label"]  # if 0 or false, the turn is only seen

LETTER = re.compile(r"[^\W\d_]")


def has_text(value: Any) -> bool:
    """Returns whether a value has a letter in it, at any depth."""
    if isinstance(value, dict):
        return any(map(has_text, value.values()))
    if isinstance(value, list):
        return any(map(has_text, value))
    return isinstance(value, str) and LETTER.search(value) is not None


def is_missing(value: Any) -> bool:
    return value is None or value != value  # pandas writes a missing cell as NaN


def as_text(value: Any) -> str:
    if isinstance(value, str):
        if len(value) > MAX_RECORD:
            raise Broken(TOO_LONG)
        return fix_surrogates(value).replace("\0", "")
    if is_missing(value):
        return ""
    if isinstance(value, bytes):
        try:
            return as_text(value.decode())
        except UnicodeDecodeError:
            raise Broken("a binary column holds something other than UTF-8 text") from None
    if isinstance(value, list):  # lines, or the parts of a message
        return "\n".join(as_text(item) for item in value if item is not None)
    if isinstance(value, dict):
        fields = lower_keys(value)
        if "text" not in fields and "value" not in fields:
            raise Broken(f"expected text, found an object with the fields {', '.join(list(fields)[:20])}")
        return as_text(pop_first(fields, ["text", "value"]))
    if isinstance(value, bool):
        return json.dumps(value)
    return str(value)


def from_cell(value: Any) -> Any:
    """Returns the list or object that a table's cell holds as JSON, or else the value as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    parsed = parse_line(value.strip())
    return value if isinstance(parsed, Broken) else parsed


def as_list(value: Any, what: str) -> list[Any]:
    """Returns a value that should be a list. A lone object counts as a list of one, and a blank as an empty one."""
    value = from_cell(value)
    if isinstance(value, list):
        return value
    if isinstance(value, dict):
        return [value]
    if as_text(value).strip():
        raise Broken(f"{what} is not a list")
    return []


def is_turn(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    keys = lower_keys(value).keys()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def is_turns(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and is_turn(value[0])


def pop_first(fields: Json, names: list[str]) -> Any:
    """Removes and returns the first of these fields that holds something. Returns None if none does."""
    for name in names:
        if fields.get(name) not in (None, ""):
            return fields.pop(name)
    return None


def read_call(call: Any) -> Json:
    """Returns a tool call in OpenAI's shape, but with its arguments as an object."""
    function = None
    if isinstance(call, dict):
        function = from_cell(call.get("function") or call)
    if not isinstance(function, dict) or not function.get("name"):
        raise Broken("a tool call has no name")
    arguments = pop_first(dict(function), ["arguments", "parameters", "input", "args"])
    arguments = from_cell(arguments or {})
    if not isinstance(arguments, dict):
        raise Broken("a tool call's arguments are not a JSON object")

    result: Json = {"type": "function"}
    if call.get("id"):
        result["id"] = str(call["id"])
    result["function"] = {"name": as_text(function["name"]), "arguments": arguments}
    return result


@dataclass
class Content:
    """The parts of a turn's content, sorted by their type."""

    texts: list[Any] = field(default_factory=list)
    thoughts: list[Any] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)
    tool_results: list[Message] = field(default_factory=list)


def read_content(value: Any, role: str, used: dict[str, str]) -> Content:
    if role == "tool" and isinstance(value, dict | list):
        has_text_parts = '"type": "text"' in json.dumps(value)
        if not has_text_parts:  # it is the tool's own data
            value = json.dumps(value, ensure_ascii=False)

    content = Content()
    parts = value if isinstance(value, list) else [value]
    for part in parts:
        kind = plain(as_text(part.get("type"))) if isinstance(part, dict) else ""
        if not kind:
            content.texts.append(part)
        elif kind in ("text", "input_text", "output_text"):
            content.texts.append(pop_first(lower_keys(part), CONTENT))
        elif kind in THINKING and role == "assistant":
            content.thoughts.append(pop_first(dict(part), THINKING + CONTENT))
        elif kind in ("tool_use", "tool_call"):
            content.calls.append(part)
        elif kind == "tool_result":
            result = {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
            content.tool_results += read_turn(result, used)
        else:
            raise Broken(f"a turn has a part of the type {kind!r:.40}, and only text can be read")
    return content


def pop_extras(fields: Json, role: str, content: Content) -> Json:
    """Returns what a message has besides its role and content, and removes it from the turn's `fields`."""
    extras: Json = {}
    if role == "tool":
        for key in ("name", "tool_call_id"):
            extras[key] = as_text(fields.pop(key, None))
    if role == "assistant":
        calls = content.calls + as_list(pop_first(fields, CALLS), "tool_calls")
        thought = pop_first(fields, THINKING)
        thinking = as_text([thought, *content.thoughts])
        if thinking.strip():
            extras["thinking"] = thinking
        extras["tool_calls"] = [read_call(call) for call in calls]
    return {key: value for key, value in extras.items() if value}


def is_masked(fields: Json) -> bool:
    """Returns whether a turn is marked as one to be seen and not learned."""
    weights = {plain(str(fields.get(name))) for name in WEIGHTS}
    return bool(weights & {"0", "0.0", "false"}) or fields.get("masked") is True


def read_turn(turn: Any, used: dict[str, str]) -> list[Message]:
    """Returns the turn's message, after those of any tool results inside it. Unread text is entered in `used`."""
    if not isinstance(turn, dict):
        raise Broken("a turn is not an object with a role and content")
    fields = lower_keys(turn)  # each is removed as it is read
    speaker = pop_first(fields, ["role", "from"])
    if speaker is None or fields.keys().isdisjoint(CONTENT + CALLS):
        raise Broken(f"a turn needs role and content, or from and value, and has {', '.join(turn) or 'nothing'}")
    role = ROLES.get(plain(as_text(speaker)))
    if role is None:
        raise Broken(f"a turn has the role {speaker!r:.40}, not system, user, assistant or tool")

    value = pop_first(fields, CONTENT)
    if role == "call":
        role = "assistant"
        content = Content(calls=as_list(value, "a tool call"))
    else:
        content = read_content(value, role, used)
    extras = pop_extras(fields, role, content)
    message: Message = {"role": role, "content": as_text(content.texts), **extras}
    if role == "assistant" and is_masked(fields):
        message["weight"] = 0

    for key, unread in fields.items():
        if key not in WEIGHTS and has_text(unread):
            used[f"a turn's {key}"] = ""
    if content.tool_results and not content.texts:
        return content.tool_results
    return [*content.tool_results, message]
