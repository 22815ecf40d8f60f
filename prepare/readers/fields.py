"""Tells which of a record's fields holds which part of a text or a chat. To read another shape, add its names here."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from harness.errors import UserError
from harness.files import Json

NAMES = {  # each part's names: a prompt is all of its fields in this order, and other parts take the first
    "text": "text content",
    "messages": "messages conversations conversation",
    "system": "system system_prompt system_message",
    "tools": "tools functions",
    "history": "history",
    "prompt": "instruction context contexts passage question prompt query problem input inputs",
    "choices": "choices options",
    "thinking": "thinking reasoning reasoning_content cot chain_of_thought thought thoughts rationale",
    "answer": "chosen chosen_response response_chosen answer answers response output completion solution targets",
    "label": "label kto_tag is_correct correct weight",
}
KNOWN = set(" ".join(NAMES.values()).split())
UNWANTED = re.compile(r"(^|_)(rejected|wrong|incorrect|bad|worse|negative|non|dispreferred|has|is|num|n)(_|$)")


def plain(key: str) -> str:
    return key.strip().lower()


def snake(key: str) -> str:
    """Returns a key such as "System Prompt" or "systemPrompt" as system_prompt."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", key)
    return re.sub(r"[\s-]+", "_", plain(words))


def lower_keys(record: Json) -> Json:
    return {plain(key): value for key, value in record.items()}


def parse_fields(fields: Sequence[str]) -> dict[str, list[str]]:
    """Parses --fields, such as prompt=context+question. With nothing after the sign, a part is not read."""
    mapping = {}
    for field in fields:
        part, sign, keys = field.partition("=")
        if not sign or plain(part) not in NAMES:
            raise UserError(f"cannot map {field!r}.\nWrite --fields=PART=FIELD,... The parts are {', '.join(NAMES)}.")
        mapping[plain(part)] = [key for key in keys.split("+") if key]
    return mapping


def key_of(path: str, keys: Sequence[str]) -> str | None:
    """Returns the key that a user's name or dotted path starts at."""
    if path in keys:
        return path
    first_step = path.partition(".")[0]
    for name in (path, first_step):
        for key in keys:
            if plain(key) == plain(name):
                return key
    return None


def keys_in(parts: dict[str, list[str]], keys: Sequence[str]) -> set[str | None]:
    """Returns the keys that the parts' paths start at. None stands for a path that starts at none of them."""
    found = set()
    for paths in parts.values():
        found.update([key_of(path, keys) for path in paths])
    return found


def match_by_name(part: str, names: dict[str, str]) -> list[str]:
    """Returns the keys that bear one of the part's names, in the order of NAMES. `names` has each key's snake case."""
    found = []
    for wanted in NAMES[part].split():
        found += [key for key, name in names.items() if name == wanted]
    return found


def match_by_last_word(part: str, names: dict[str, str]) -> list[str]:
    """Returns the unknown keys that end in one of the part's names, as Complex_CoT and model_response do."""
    found = []
    for key, name in names.items():
        if name in KNOWN or UNWANTED.search(name):
            continue
        last_word = name.rpartition("_")[2]
        if last_word in NAMES[part].split():
            found.append(key)
    return found


def match_part(part: str, names: dict[str, str], has_text: bool) -> list[str]:
    """Returns the keys for a part that the user has not mapped. Beside a text, no prompt or answer is guessed."""
    found = match_by_name(part, names)
    may_guess = part == "thinking" or (part in ("prompt", "answer") and not has_text)
    if not found and may_guess:
        found = match_by_last_word(part, names)
    if part in ("prompt", "answer", "label"):
        return found
    return found[:1]


@lru_cache(maxsize=1024)
def find_parts(keys: tuple[str, ...], text_field: str | None, fields: tuple[str, ...] = ()) -> dict[str, list[str]]:
    """Returns each part's keys or dotted paths, or nothing if these keys make neither a text nor a chat."""
    mapping = parse_fields(fields)
    if text_field:
        mapping["text"] = [text_field]
    taken = keys_in(mapping, keys)
    if None in taken:
        return {}

    names = {key: snake(key) for key in keys if key not in taken}
    parts: dict[str, list[str]] = {}
    for part in NAMES:
        found = mapping[part] if part in mapping else match_part(part, names, has_text="text" in parts)
        if found:
            parts[part] = found

    has_question = "prompt" in parts or "chosen" in names.values()  # a preference pair may hold its own prompt
    is_chat = "messages" in parts or ("answer" in parts and has_question)
    if is_chat and not mapping.get("text"):
        return parts
    if "text" in parts:
        return {part: parts[part] for part in ("text", "label") if part in parts}
    return {}


def wanted_columns(columns: Sequence[str], text_field: str | None, fields: tuple[str, ...] = ()) -> list[str]:
    parts = find_parts(tuple(columns), text_field, fields)
    wanted = keys_in(parts, columns)
    return [column for column in columns if column in wanted]


def follow(value: Any, path: Sequence[str]) -> Iterator[Any]:
    """Yields the values at a dotted path. A list on the way gives one for each element, unless a number picks one."""
    if not path or value is None:
        yield value
    elif isinstance(value, dict):
        fields = lower_keys(value)
        key = plain(path[0])
        if key in fields:
            yield from follow(fields[key], path[1:])
    elif isinstance(value, list) and path[0].isdecimal():
        index = int(path[0])
        element = value[index] if index < len(value) else None
        yield from follow(element, path[1:])
    elif isinstance(value, list):
        for element in value:
            yield from follow(element, path)


def field_names(value: Any, prefix: str = "", depth: int = 4) -> list[str]:
    """Returns the names of a record's fields, with the nested ones as dotted paths."""
    while isinstance(value, list) and value:
        value = value[0]
    if not isinstance(value, dict) or depth == 0:
        return []
    names = [prefix + key.strip()[:40] for key in value if key.strip()]
    for key, item in value.items():
        names += field_names(item, f"{prefix}{key}.", depth - 1)
    return names
