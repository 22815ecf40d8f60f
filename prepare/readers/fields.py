"""Tells which of a record's fields holds which part of a text or a chat: what --fields says, or else their names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from harness.errors import UserError
from prepare.readers.values import dotted, find_key, snake

Parts = dict[str, list[str]]  # for each part, the keys or dotted paths that hold it

NAMES = {  # each part's field names. A prompt joins all of them in this order; most other parts take the first
    "text": "text content",
    "messages": "messages conversations conversation",
    "system": "system system_prompt system_message system_instruction",
    "tools": "tools functions",
    "history": "history",
    "prompt": "instruction context contexts passage question prompt query problem input inputs",
    "choices": "choices options",
    "thinking": "thinking reasoning reasoning_content cot chain_of_thought thought thoughts rationale",
    "answer": "chosen chosen_response response_chosen answer answers response output completion solution targets",
    "label": "label kto_tag is_correct correct weight",
}
MODELS = "model assistant ai gpt bot gold correct final preferred expected reference complex"
QUALIFIERS = {"prompt": "user human", "thinking": MODELS, "answer": MODELS}  # may precede a name: model_response
PICKS = ("correct", "answer_key", "gold")  # beside choices, these name the answer too
CHOICE_COLUMN = re.compile(r"(?:option|choice)_?([a-h0-8])|(?:op|answer_?)?([a-h])")
# Fields with such names are never read, or proposed, unless the user names them.
UNWANTED = re.compile(r"(^|_)(rejected|wrong|incorrect|bad|worse|negative|non_preferred|dispreferred)(_|$)")
REJECTED = re.compile(  # the names among those that are sure to hold a rejected answer
    r"(.+_)?(rejected|non_preferred|dispreferred)(_.+)?|(wrong|incorrect|bad|worse)_(answer|response|output)s?"
)

OF_FILES = ("records", "group")  # which list or object holds the records; which field joins rows into one chat
OF_TURNS = ("role", "content", "user", "assistant", "tool")  # two of a turn's fields, and what speakers are called
ALL_PARTS = OF_FILES + tuple(NAMES) + OF_TURNS + ("count_from", "unused")
ESSENTIAL = ("text", "messages", "prompt", "answer")

SHAPES = {  # files that are known by their keys, and the --fields that reads each
    ("cells", "nbformat"): "text=cells.source,unused=cells.outputs+cells.attachments+cells.metadata+metadata",
    ("mapping", "current_node"): "messages=mapping,unused=title+mapping.message.metadata",  # ChatGPT's export
    ("chat_messages", "uuid"): "messages=chat_messages,unused=name+summary+chat_messages.text",  # Claude's
    ("definition", "instances"): (  # Natural Instructions
        "records=instances,prompt=definition+input,answer=output.0,thinking=,"
        "unused=positive_examples+negative_examples+instances.output+reasoning+contributors+domains"
    ),
}


@dataclass(frozen=True, eq=False)
class Fields:
    """What the user has said about the fields."""

    value: str = ""  # of --fields, as in prompt=context+question,answer=answers.0
    text_field: str | None = None
    of_shape: bool = False  # the value is from SHAPES, and the user has said nothing

    @property
    def is_chosen(self) -> bool:
        return bool(self.value or self.text_field) and not self.of_shape

    @cached_property
    def named(self) -> Parts:
        """The paths of each part that the user named. A part with nothing after its = has none, and is not read."""
        named = {}
        for entry in filter(None, self.value.split(",")):
            part, sign, paths = entry.partition("=")
            if not sign or snake(part) not in ALL_PARTS:
                cure = f"Write --fields=PART=FIELD,... The parts are {', '.join(ALL_PARTS)}."
                raise UserError(f"cannot map {entry!r}.\n{cure}")
            named[snake(part)] = [path for path in paths.split("+") if path]
        if self.text_field:
            named["text"] = [self.text_field]
        return named

    @property
    def record_paths(self) -> list[str]:
        """The named fields of a record. `system` is not among them, since it may name a speaker instead."""
        paths = []
        for part in NAMES:
            if part != "system":
                paths += self.paths(part)
        return paths

    @cached_property
    def inner_paths(self) -> list[str]:
        """The paths that lead inside a field, so that a record's keys do not tell whether it has them."""
        return [path for path in self.record_paths + self.paths("system") if "." in path]

    def paths(self, part: str) -> list[str]:
        return self.named.get(part, [])

    def with_entry(self, entry: str) -> str:
        """Returns the value of --fields once an entry such as answer=solution is added."""
        named = self.named | Fields(entry).named
        entries = []
        for part, paths in named.items():
            tidy = [dotted(tuple(filter(None, path.split(".")))) for path in paths]
            entries.append(f"{part}={'+'.join(tidy)}")
        return ",".join(entries)

    def for_shape(self, keys: Sequence[str]) -> "Fields":
        """Returns the fields of the known shape that has these keys, unless the user has described the records."""
        if self.named.keys() <= {"records", "unused"}:
            names = {snake(key) for key in keys}
            for signature, value in SHAPES.items():
                if names.issuperset(signature):
                    return Fields(f"{value},{self.value}".rstrip(","), of_shape=not self.value)
        return self


def parse_fields(entries: Sequence[str], text_field: str | None = None) -> Fields:
    """Returns the two settings as one, and refuses an entry that names no part."""
    fields = Fields(",".join(entries), text_field or None)
    if fields.paths("count_from") not in ([], ["0"], ["1"]):
        raise UserError("--fields=count_from says how answers number their choices.\nIt must be 0 or 1.")
    return fields


def key_of(path: str, keys: Sequence[str]) -> str | None:
    """Returns the key that a name or a dotted path starts at."""
    whole = find_key(path, keys)
    return find_key(path.partition(".")[0], keys) if whole is None else whole


@lru_cache
def names_of(part: str) -> list[list[str]]:
    """Returns a part's own names, and then those with a qualifier, which count only if none of the first is there."""
    names = NAMES[part].split()
    qualified = []
    for word in QUALIFIERS.get(part, "").split():
        qualified += [f"{word}_{name}" for name in names]
    return [names, qualified]


def keys_named(part: str, keys: Sequence[str]) -> list[str]:
    """Returns the keys that bear one of the part's names, in the order of NAMES."""
    for names in names_of(part):
        found = sorted((key for key in keys if snake(key) in names), key=lambda key: names.index(snake(key)))
        if found:
            return found if part in ("prompt", "answer", "label") else found[:1]
    return []


def choice_letter(key: str) -> str:
    """Returns "B" for a column such as B or option_b, and "" for any other."""
    match = CHOICE_COLUMN.fullmatch(snake(key))
    return (match[1] or match[2]).upper() if match else ""


@lru_cache(maxsize=256)
def parts_by_name(keys: tuple[str, ...], fields: Fields, absent: tuple[str, ...] = ()) -> Parts:
    """Returns the parts of a record with these keys and without the `absent` paths.

    It has none if it lacks an essential part that the user named.
    """
    parts = {}
    for part in NAMES.keys() & fields.named.keys():
        parts[part] = [path for path in fields.paths(part) if key_of(path, keys) is not None and path not in absent]
        if part in ESSENTIAL and fields.paths(part) and not parts[part]:
            return {}

    spoken_for = [key_of(path, keys) for paths in parts.values() for path in paths]
    spoken_for += [find_key(path, keys) for path in fields.paths("unused")]
    free_keys = [key for key in keys if key not in spoken_for]
    parts = usual_parts(free_keys, has_choices=bool(parts.get("choices"))) | parts
    if fields.paths("text"):  # it may hold turns, which a label may mark as wrong
        parts = {"text": parts["text"], "label": parts["label"]}
    elif fields.paths("prompt") and not fields.paths("messages"):
        del parts["messages"]
    return {part: paths for part, paths in parts.items() if paths}


def usual_parts(keys: list[str], has_choices: bool) -> Parts:
    """Returns the parts that these keys are by their names alone."""
    parts = {part: keys_named(part, keys) for part in NAMES}
    columns = sorted(filter(choice_letter, keys), key=choice_letter)
    if len(columns) >= 2 and not parts["choices"]:
        parts["choices"] = columns
    if (has_choices or parts["choices"]) and not parts["answer"]:
        parts["answer"] = [key for key in keys if snake(key) in PICKS]
        parts["label"] = [key for key in parts["label"] if key not in parts["answer"]]
    return parts


def is_pair(parts: Parts) -> bool:
    """Returns whether the answer is the better of a preference pair."""
    return any("chosen" in snake(path) for path in parts.get("answer", []))


def is_chat(parts: Parts) -> bool:
    if "messages" in parts:
        return True
    return "answer" in parts and ("prompt" in parts or is_pair(parts))  # a pair may hold its own prompt


def wanted_columns(columns: Sequence[str], fields: Fields) -> list[str]:
    """Returns the columns of a table that would be read, or none if it has no text or chat."""
    parts = parts_by_name(tuple(columns), fields)
    paths = fields.paths("records") + fields.paths("group")
    if fields.paths("group"):
        paths += fields.paths("role") + fields.paths("content")
    if "text" in parts or is_chat(parts):
        for part_paths in parts.values():
            paths += part_paths
    wanted = {key_of(path, columns) for path in paths}
    return [column for column in columns if column in wanted]
