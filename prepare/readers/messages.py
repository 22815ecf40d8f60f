"""A field's value as text, and a list of turns as messages: OpenAI's, ShareGPT's or Anthropic's."""

import json
import re
from typing import Any

from harness.tokenizer import fix_surrogates
from prepare.readers.fields import NAMES, plain
from prepare.readers.formats import MAX_RECORD, TOO_LONG, Broken, parse_line

Message = dict[str, Any]  # as harness/tokenizer/chat.py renders it

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "function_response", "tool_response"], "tool"),
}
CONTENT, THINKING = ["content", "value", "text"], NAMES["thinking"].split()
WEIGHTS = ["weight", "loss_weight", "loss", "train", "training", "label"]  # if 0 or false, the turn is only seen
LETTER = re.compile(r"[^\W\d_]")


def lower_keys(record: dict[str, Any]) -> dict[str, Any]:
    return {plain(key): value for key, value in record.items()}


def has_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(has_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and LETTER.search(value) is not None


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
        if not (fields := lower_keys(value)).keys() & {"text", "value"}:
            raise Broken(f"expected text, found an object with the fields {', '.join(list(fields)[:20])}")
        return as_text(pop_first(fields, ["text", "value"]))
    return json.dumps(value) if isinstance(value, bool) else str(value)


def from_cell(value: Any) -> Any:
    """A cell of a table holds a list or an object as JSON."""
    parsed = parse_line(value.strip()) if isinstance(value, str) and value.lstrip()[:1] in ("[", "{") else value
    return value if isinstance(parsed, Broken) else parsed


def as_list(value: Any, what: str) -> list[Any]:
    if isinstance(value := from_cell(value), list | dict):
        return value if isinstance(value, list) else [value]
    if as_text(value).strip():
        raise Broken(f"{what} is not a list")
    return []


def is_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    keys = lower_keys(first).keys() if isinstance(first, dict) else set[str]()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def pop_first(fields: dict[str, Any], names: list[str]) -> Any:
    return next((fields.pop(name) for name in names if fields.get(name) not in (None, "")), None)


def read_call(call: Any) -> dict[str, Any]:
    function = from_cell(call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise Broken("a tool call has no name")
    arguments = from_cell(pop_first(dict(function), ["arguments", "parameters", "input", "args"]) or {})
    if not isinstance(arguments, dict):
        raise Broken("a tool call's arguments are not a JSON object")
    identity = {"id": str(call["id"])} if call.get("id") else {}
    return {"type": "function", **identity, "function": {"name": as_text(function["name"]), "arguments": arguments}}


def read_turn(turn: Any, used: dict[str, str]) -> list[Message]:
    """The turn's message, after those of any tool results inside it. `used` hears of text that is left unread."""
    if not isinstance(turn, dict):
        raise Broken("a turn is not an object with a role and content")
    fields = lower_keys(turn)
    speaker, said = pop_first(fields, ["role", "from"]), fields.keys() & {*CONTENT, "tool_calls", "function_call"}
    if speaker is None or not said:
        raise Broken(f"a turn needs role and content, or from and value, and has {', '.join(turn) or 'nothing'}")
    if (role := ROLES.get(plain(as_text(speaker)))) is None:
        raise Broken(f"a turn has the role {speaker!r:.40}, not system, user, assistant or tool")
    content, messages, texts, thoughts, calls = pop_first(fields, CONTENT), [], [], [], []
    if role == "call":
        role, calls, content = "assistant", as_list(content, "a tool call"), None
    elif role == "tool" and isinstance(content, dict | list) and '"type": "text"' not in json.dumps(content):
        content = json.dumps(content, ensure_ascii=False)
    for part in content if isinstance(content, list) else [content]:
        kind = plain(as_text(part.get("type"))) if isinstance(part, dict) else ""
        if kind in THINKING and role == "assistant":
            thoughts.append(pop_first(dict(part), [*THINKING, *CONTENT]))
        elif kind in ("tool_use", "tool_call"):
            calls.append(part)
        elif kind == "tool_result":
            result = {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
            messages += read_turn(result, used)
        elif kind in ("", "text", "input_text", "output_text"):
            texts.append(pop_first(lower_keys(part), CONTENT) if kind else part)
        else:
            raise Broken(f"a turn has a part of the type {kind!r:.40}, and only text can be read")
    more: dict[str, Any] = {key: as_text(fields.pop(key, None)) for key in ("name", "tool_call_id") if role == "tool"}
    if role == "assistant":
        calls += as_list(pop_first(fields, ["tool_calls", "function_call"]), "tool_calls")
        thinking = as_text([pop_first(fields, THINKING), *thoughts])
        more = {"thinking": thinking if thinking.strip() else "", "tool_calls": list(map(read_call, calls))}
    message = {"role": role, "content": as_text(texts)} | {key: value for key, value in more.items() if value}
    weights = {plain(str(fields.pop(name))) for name in WEIGHTS if name in fields}
    if role == "assistant" and (weights & {"0", "0.0", "false"} or fields.get("masked") is True):
        message["weight"] = 0
    used |= {f"a turn's {key}": "" for key, value in fields.items() if has_text(value)}
    return messages if messages and not texts else [*messages, message]


def legacy_turns(value: Any) -> Any:
    """Turns as release 0.1.0 saw them: every part was text, and it knew nothing of tools."""
    if not is_turns(value) or not all(isinstance(turn, dict) for turn in value):
        return value
    known = ["role", "from", *CONTENT, *THINKING[:3]]
    turns = [{key: as_text(item) for key, item in lower_keys(turn).items() if key in known} for turn in value]
    if any(ROLES.get(plain(turn.get("role") or turn.get("from", ""))) in ("call", "tool") for turn in turns):
        raise Broken("a turn is a tool call or its result")
    return turns
