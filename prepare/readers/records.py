"""Finds the records in a row of a file: the row itself as a rule, or else those in a list or an object inside it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from harness.files import Json
from prepare.readers.branches import has_replies, holds_turns
from prepare.readers.fields import NAMES, UNWANTED, Fields, Parts, is_chat, key_of, keys_named, parts_by_name
from prepare.readers.ledger import LABEL_NAME, Taken
from prepare.readers.turns import ROLES, SURE_SPEAKER, is_turn, is_turns
from prepare.readers.values import (
    MOST_NAMED,
    find_key,
    from_cell,
    is_blank,
    is_keyed,
    is_objects,
    snake,
    values_at,
)
from prepare.sources.marks import SPLIT_WORD

SHARED_PARTS = ("system", "tools", "prompt")  # what lies beside a list under one of these names belongs to each record
SIDES = list(ROLES) + NAMES["prompt"].split() + NAMES["answer"].split()  # names for one side of a conversation


@dataclass(slots=True)
class Record:
    """One text or chat of a file."""

    value: Any  # an object, unless the record is broken
    parts: Parts  # empty if it has no field that we know
    fields: Fields

    def values(self, part: str) -> list[Any]:
        """Returns what the part's fields hold, without blanks. A path through a list gives several values."""
        values = []
        for path in self.parts.get(part, ()):
            values += values_at(self.value, path)
        return [value for value in values if not is_blank(value)]

    def one(self, part: str) -> Any:
        """Returns the part's value, or None. Several values come as a list."""
        if part not in self.parts:
            return None
        values = self.values(part)
        return values if len(values) > 1 else next(iter(values), None)

    def lacks(self, paths: list[str]) -> list[str]:
        """Returns those of the paths that lead to nothing."""
        if not isinstance(self.value, dict):
            return paths
        return [path for path in paths if not values_at(self.value, path)]

    def at(self, path: str) -> Any:
        return next(iter(values_at(self.value, path)), None)


def as_record(value: Any, fields: Fields, beside: Json) -> Record:
    """Returns a value as a record. A bare text, a bare conversation and a list of columns all become objects."""
    if value is None or isinstance(value, str):
        value = {fields.text_field or "text": value}
    elif has_replies(value) or is_objects(value):
        value = {"messages": value}
    elif isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)}
    if not isinstance(value, dict):
        return Record(value, {}, fields)
    if beside:
        value = beside | value
    return Record(value, find_parts(value, fields), fields)


def find_parts(record: Json, fields: Fields) -> Parts:
    """Returns the parts of a record, or none if they make neither a text nor a chat."""
    absent = tuple([path for path in fields.inner_paths if not values_at(record, path)])
    parts = parts_by_name(tuple(record), fields, absent)
    if is_chat(parts) or fields.paths("text") or fields.paths("messages"):
        return parts
    chats = [key for key, value in record.items() if type(value) in (list, dict) and holds_turns(value)]
    chats = [key for key in chats if not UNWANTED.search(snake(key))]
    if len(chats) == 1 and "messages" not in fields.named and not fields.paths("prompt"):
        return parts | {"messages": chats}
    if "text" in parts and not is_turn(record):  # a lone turn is no text: it may be a question
        return {"text": parts["text"]}
    return {}


def find_records(row: Any, fields: Fields, taken: Taken, looks_inside: bool) -> list[Record]:
    """Returns a row's records. With `looks_inside`, a row that is no record itself is searched for nested ones."""
    if fields.paths("records"):
        records: list[Record] = []
        for path in fields.paths("records"):
            records += named_records(row, path, fields, beside={})
        return records or [Record(row, {}, fields)]
    if is_objects(row) and not could_be_turns(row) and not is_turns(row) and not fields.paths("messages"):
        return [record for item in row for record in find_records(item, fields, taken, looks_inside)]

    record = as_record(row, fields, beside={})
    if not looks_inside or not isinstance(record.value, dict):
        return [record]
    if not record.parts:
        return search_wrapper(record.value, fields, taken, beside={}) or [record]
    if fields.text_field and "." in fields.text_field:  # each value on that path is a document
        return [as_record({fields.text_field: text}, fields, {}) for text in record.values("text")] or [record]
    return [record]


def named_records(value: Any, path: str, fields: Fields, beside: Json) -> Iterator[Record]:
    """Yields the records in the list or object at a dotted path. A lone dot stands for the value itself."""
    value = from_cell(value)
    step, _, rest = path.strip(".").partition(".")
    key = find_key(step, value) if step and isinstance(value, dict) else None
    if key is not None:
        yield from named_records(value[key], rest, fields, beside | shared_fields(value, fields, but=key))
    elif isinstance(value, list) or (step and is_keyed(value)):
        for item in value.values() if isinstance(value, dict) else value:
            if step:
                yield from named_records(item, path, fields, beside)
            else:
                yield as_record(item, fields, beside)
    elif isinstance(value, dict) and not step:
        whole = as_record(value, fields, beside)
        if whole.parts:
            yield whole
        else:
            yield from (as_record(item, fields, beside | {"key": key}) for key, item in value.items())


def shared_fields(wrapper: Json, fields: Fields, but: str | None = None) -> Json:
    """Returns the fields beside a list that belong to each of its records."""
    keys = [key for key in wrapper if key != but]
    shared: list[str | None] = []
    for part in NAMES:
        shared += [key_of(path, keys) for path in fields.paths(part)]
        if part in SHARED_PARTS:
            shared += keys_named(part, keys)
    return {key: wrapper[key] for key in shared if key is not None}


def search_wrapper(wrapper: Json, fields: Fields, taken: Taken, beside: Json) -> list[Record]:
    """Returns the records in {"data": [...]}, in {"id1": {...}, "id2": {...}} or deeper, if there is no doubt."""
    has_ids = is_keyed(wrapper)
    if has_ids and could_be_turns(list(wrapper.values())):
        return []
    shared = beside if has_ids else beside | shared_fields(wrapper, fields)
    found = {}
    for key, child in wrapper.items():
        own = {name: value for name, value in shared.items() if name != key}
        records = search_field(child, fields, taken, own | {"key": key} if has_ids else own)
        if records:
            found[key] = records
    lone_texts = [key for key in found if isinstance(wrapper[key], dict) and is_lone_text(found[key])]
    if len(lone_texts) < 3 and not has_ids:  # a field such as {"text": ...} may be anything, even a question
        found = {key: records for key, records in found.items() if key not in lone_texts}
    return choose_among(found, wrapper, taken)


def is_lone_text(records: list[Record]) -> bool:
    return len(records) == 1 and not is_chat(records[0].parts)


def search_field(value: Any, fields: Fields, taken: Taken, beside: Json) -> list[Record]:
    """Returns the readable records in one field of a wrapper."""
    if isinstance(value, dict) or is_turns(value):
        record = as_record(value, fields, beside)
        if record.parts:
            return [record]
        return search_wrapper(value, fields, taken, beside) if isinstance(value, dict) else []
    records = []
    if isinstance(value, list):
        for item in value:
            records += search_field(item, fields, taken, beside)
        if not any(is_chat(record.parts) for record in records) and could_be_turns(value):
            return []
    return records


def choose_among(found: dict[str, list[Record]], wrapper: Json, taken: Taken) -> list[Record]:
    """Returns the records of all the fields that hold some, or of the training split, or none if the user must say."""
    if len(found) > MOST_NAMED:  # the keys are ids
        return [record for held in found.values() for record in held]
    splits = {key: SPLIT_WORD.fullmatch(snake(key)) for key in found}
    if any(split and split.lastgroup == "train" for split in splits.values()):
        for key in [key for key, split in splits.items() if split and split.lastgroup != "train"]:
            taken.leave(wrapper[key], f"{key}, as a split that is not for training")
            del found[key]
    records = [record for held in found.values() for record in held]
    names = [snake(key) for key in found]
    if any(UNWANTED.search(name) for name in names):
        return []
    if len(found) > 1 and any(name in SIDES or name.removesuffix("s") in SIDES for name in names):
        return []
    lists = [key for key in found if isinstance(wrapper[key], list)]
    if len(lists) > 1 and not is_keyed(wrapper) and any(is_chat(record.parts) for record in records):
        return []  # one of them may be examples, or wrong
    return records


def could_be_turns(items: list[Any]) -> bool:
    """Returns whether a list may be a conversation: its objects name a speaker, or a field has two values in turn."""
    items = items[:20]
    if not is_objects(items):
        return False
    for key in items[0]:
        if snake(key) in SURE_SPEAKER:
            return True
        values = [item.get(key) for item in items]
        if snake(key) in NAMES["text"].split() or not all(isinstance(value, str | bool) for value in values):
            continue
        if len(set(values)) > 1 and all(snake(str(value)) in ROLES for value in values):
            return True
        alternates = len(set(values)) == 2 and all(a != b for a, b in pairwise(values))
        are_names = all(str(value).count(" ") <= 1 for value in values)
        if alternates and are_names and not LABEL_NAME.fullmatch(snake(key)):
            return True
    return False
