"""Which of a record's fields holds which part of a text or a chat. To read another shape, add its names here."""

import re
from collections.abc import Sequence
from functools import lru_cache

from harness.errors import UserError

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
LEGACY_NAMES = """messages conversations conversation, instruction question prompt input, answer response output
    completion, text content, input, thinking reasoning reasoning_content, system system_prompt, history"""
KNOWN = {name for names in NAMES.values() for name in names.split()}
UNWANTED = re.compile(r"(^|_)(rejected|wrong|incorrect|bad|worse|negative|non|dispreferred|has|is|num|n)(_|$)")


def plain(key: str) -> str:
    return key.strip().lower()


def snake(key: str) -> str:
    return re.sub(r"[\s-]+", "_", plain(re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", key)))


def parse_fields(fields: Sequence[str]) -> dict[str, list[str]]:
    """The user's own mapping, such as prompt=context+question. With nothing after the sign, a part is not read."""
    mapping = {}
    for field in fields:
        part, sign, keys = field.partition("=")
        if not sign or plain(part) not in NAMES:
            raise UserError(f"cannot map {field!r}.\nWrite --fields=PART=FIELD,... The parts are {', '.join(NAMES)}.")
        mapping[plain(part)] = [key for key in keys.split("+") if key]
    return mapping


def key_of(path: str, keys: Sequence[str]) -> str | None:
    """The key that a user's name or dotted path starts at."""
    matches = [key for start in (path, path.partition(".")[0]) for key in keys if plain(key) == plain(start)]
    return path if path in keys else next(iter(matches), None)


@lru_cache(maxsize=1024)
def find_parts(keys: tuple[str, ...], text_field: str | None, fields: tuple[str, ...] = ()) -> dict[str, list[str]]:
    """Each part's keys or dotted paths. Empty if these keys make neither a text nor a chat."""
    mapping = parse_fields(fields) | ({"text": [text_field]} if text_field else {})
    taken = [key_of(path, keys) for paths in mapping.values() for path in paths]
    if None in taken:
        return {}
    free, parts = {key: snake(key) for key in keys if key not in taken}, {}
    for part, names in NAMES.items():
        found = [key for name in names.split() for key in free if free[key] == name]
        if not found and part in ("prompt", "thinking", "answer") and (part == "thinking" or "text" not in parts):
            # An unknown name goes by its last word, as Complex_CoT and model_response do.
            unknown = [key for key, name in free.items() if name not in KNOWN and not UNWANTED.search(name)]
            found = [key for key in unknown if free[key].rpartition("_")[2] in names.split()]
        if found := mapping.get(part, found if part in ("prompt", "answer", "label") else found[:1]):
            parts[part] = found
    is_chat = "messages" in parts or ("answer" in parts and ("prompt" in parts or "chosen" in free.values()))
    if is_chat and not mapping.get("text"):
        return parts
    return {part: parts[part] for part in ("text", "label") if part in parts} if "text" in parts else {}


def wanted_columns(columns: Sequence[str], text_field: str | None, fields: tuple[str, ...] = ()) -> list[str]:
    parts = find_parts(tuple(columns), text_field, fields)
    wanted = {key_of(path, list(columns)) for paths in parts.values() for path in paths}
    return [column for column in columns if column in wanted]
