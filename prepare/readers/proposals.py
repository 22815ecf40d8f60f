"""Guesses at values of --fields that read a file. A wrong guess is harmless: advice.py tries each, and the user picks.

A `holder` is the path of the list whose objects are the records, or () if the rows themselves are.
"""

import re
from collections.abc import Iterator

from prepare.readers.fields import NAMES, UNWANTED, Fields, parts_by_name
from prepare.readers.questions import PICK
from prepare.readers.shape import Shape, is_below
from prepare.readers.turns import ROLES, SPEAKER
from prepare.readers.values import FieldPath, dotted, snake

MOST_TRIED = 8  # lists that are tried as the holders of records or turns
CONVERSATION = re.compile("messages|conversation|dialog|turns|chat")
HINTS = {  # words in a field's name
    "prompt": NAMES["prompt"] + " q user human ask source src",
    "thinking": NAMES["thinking"] + " explanation",
    "answer": NAMES["answer"] + " a reply assistant bot target tgt summary ideal",
}

# How likely a proposal is to be what the user means, the likeliest first.
SURE, LIKELY, TEXT, UNLIKELY = range(4)
Proposal = tuple[int, list[str]]  # one of those, and the entries of --fields


def relative(paths: list[FieldPath], holder: FieldPath) -> str:
    """Returns fields as the records in `holder` call them. One that lies beside that list goes by its own name."""
    inside = [path[len(holder) :] if is_below(path, holder) else path[-1:] for path in paths]
    return "+".join(map(dotted, inside))


def hinted(part: str, paths: list[FieldPath]) -> list[FieldPath]:
    """Returns the paths whose last key has a word that suggests the part."""
    hints = set(HINTS[part].split())
    return [path for path in paths if hints & set(snake(path[-1]).split("_"))]


def record_proposals(shape: Shape, holder: FieldPath) -> Iterator[Proposal]:
    """Yields ways to read the objects in one list, or the rows themselves, as texts or as questions and answers."""
    columns = [path for path in shape.columns(holder) if path != holder]
    own = shape.texts(columns)
    if own:
        yield TEXT, [f"text={relative(own, holder)}"]
    beside = [path for path in shape.values if 0 < len(path) <= len(holder) and is_below(holder, path[:-1])]
    texts = shape.texts(beside) + own
    texts += [path for path in shape.lists if path[:-1] == holder and snake(path[-1]) in NAMES["prompt"].split()]

    keys = {path: path[len(holder)] for path in columns}  # the record's own key that each lies under
    known = parts_by_name(tuple(dict.fromkeys(keys.values())), Fields())
    placed = []  # those that are read by their names in any case
    for part in ("system", "choices", "thinking", "tools", "history"):
        placed += [path for path in columns if keys[path] in known.get(part, [])]
    texts = [path for path in texts if path not in placed]

    answers = [path for path in columns if keys[path] in known.get("answer", [])]
    if "choices" in known:
        answers += [path for path in columns if PICK.search(snake(path[-1])) and path not in placed]
    answers += hinted("answer", texts) or [path for path in hinted("answer", columns) if path not in placed]
    answers = list(dict.fromkeys(answers))
    if not answers:  # no name suggests one, so try the last field of text
        answers = [path for path in own if path in texts][-1:]
    others = [path for path in texts if path not in answers]
    for answer in answers[:2]:
        yield from chat_proposals(shape, holder, answer, others)


def chat_proposals(shape: Shape, holder: FieldPath, answer: FieldPath, others: list[FieldPath]) -> Iterator[Proposal]:
    """Yields the way to learn one field after all the others."""
    thinking = [path for path in hinted("thinking", others) if is_below(path, holder)]
    prompt = [path for path in others if path not in thinking]
    if not prompt:
        return
    entries = [f"prompt={relative(prompt, holder)}"]
    if thinking:
        entries.append(f"thinking={relative(thinking, holder)}")
    entries.append(f"answer={relative([answer], holder)}")
    is_question = any(str(value).rstrip().endswith("?") for value in shape.values.get(prompt[-1], []))
    is_likely = is_question or hinted("answer", [answer]) or hinted("prompt", prompt)
    yield LIKELY if is_likely else UNLIKELY, entries


def speakers_in(shape: Shape, turns: FieldPath) -> dict[FieldPath, list[str]]:
    """Returns the fields of a list's objects that may name a speaker, with their values in order."""
    speakers = {}
    for path in shape.columns(turns):
        names = [snake(str(value)[:99]) for value in shape.values[path] if value is not None]
        values = list(dict.fromkeys(names))
        is_named = any(snake(key) in SPEAKER for key in path[len(turns) :])
        are_short = all(len(value) < 25 and value.count("_") < 2 for value in values)
        are_few = are_short and 2 <= len(values) <= 3
        if is_named or (are_few and turns):
            speakers[path] = values
    return speakers


def role_entries(speakers: list[str]) -> list[str]:
    """Returns the entries that give each speaker a role. Whoever speaks second is taken for the assistant."""
    users = [speaker for speaker in speakers if speaker not in ROLES]
    entries = []
    has_assistant = any(ROLES.get(speaker) == "assistant" for speaker in speakers)
    others = [speaker for speaker in speakers[1:] if ROLES.get(speaker) != "user"]
    if not has_assistant and others:
        assistant = others[-1] if speakers[0] == "system" else others[0]
        entries.append(f"assistant={assistant}")
        users = [speaker for speaker in users if speaker != assistant]
    return [f"user={'+'.join(users)}", *entries] if users else entries


def turn_proposals(shape: Shape, turns: FieldPath) -> Iterator[Proposal]:
    """Yields ways to read the objects in one list as turns."""
    speakers = speakers_in(shape, turns)
    texts = shape.texts([path for path in shape.values if is_below(path, turns) and path not in speakers])
    if not texts:
        return
    content = f"content={relative([max(texts, key=shape.chars)], turns)}"
    for path, values in list(speakers.items())[:3]:
        if len(values) > 5:  # people's own names
            yield SURE, ["role=", content]
        else:
            yield SURE, [f"role={relative([path], turns)}", content, *role_entries(values)]
    own = [path for path in texts if path[:-1] == turns]
    if turns and not speakers and len(own) == 2:
        yield LIKELY, [f"user={relative(own[:1], turns)}", f"assistant={relative(own[1:], turns)}"]
    elif turns and not speakers:
        yield UNLIKELY, ["role=", content]


def chat_list_proposals(shape: Shape, turns: FieldPath, is_one_row: bool) -> Iterator[Proposal]:
    """Yields ways to read one list as a conversation."""
    holder = shape.holder_of(turns)
    entries = [*in_records(holder), f"messages={relative([turns], holder)}"]
    beside = [path for path in shape.texts(shape.columns(holder)) if path != turns]
    context = [path for path in beside if snake(path[-1]) not in ("title", "name", "summary")]
    if context:  # such as a document that the conversation is about
        entries.append(f"system={relative(context, holder)}")

    is_likely = bool(holder or not is_one_row)
    if turns in shape.text_lists:
        is_likely &= CONVERSATION.search(snake(turns[-1])) is not None
    if len(shape.roles_in(turns)) > 1:
        yield SURE, entries
    else:
        yield LIKELY if is_likely else UNLIKELY, entries
    if turns in shape.lists:
        for rank, more in turn_proposals(shape, turns):
            yield rank if rank == SURE or is_likely else UNLIKELY, entries + more


def grouping_proposals(shape: Shape) -> Iterator[Proposal]:
    """Yields ways to read a turn in each row, by a field that the first two have in common."""
    for path in shape.columns(()):
        values = shape.values[path]
        is_id = len(set(values)) > 1 or snake(path[-1]).endswith("id")
        if len(values) > 1 and values[0] == values[1] and is_id:
            for rank, more in turn_proposals(shape, ()):
                yield rank, [f"group={dotted(path)}", *more]


def whole_file_proposals(shape: Shape) -> Iterator[Proposal]:
    """Yields ways to read a file that is one object: its lists of texts, or its values by their keys."""
    lists = shape.text_lists[:MOST_TRIED]
    train = [path for path in lists if snake(path[-1]) == "train"]
    if train:
        yield LIKELY, in_records(*train)
    elif lists:
        has_nothing_else = len(lists) == len(shape.values)
        yield LIKELY if has_nothing_else else TEXT, in_records(*lists)
    keys = [path[0] for path in shape.values if path]
    if keys and all(key.endswith("?") for key in keys):
        yield SURE, ["records=.", "prompt=key", "answer=text"]
    elif len(keys) > MOST_TRIED or all(re.search(r"[\d ]", key) for key in keys) or keys[:1] == ["key"]:
        yield SURE, ["records=."]


def in_records(*holders: FieldPath) -> list[str]:
    """Returns the entry that points at these lists, or none if the rows themselves are the records."""
    return [f"records={'+'.join(map(dotted, holders))}"] if holders[0] else []


def all_proposals(shape: Shape, is_one_row: bool) -> Iterator[Proposal]:
    for turns in shape.lists[:MOST_TRIED] + shape.text_lists[:MOST_TRIED]:
        yield from chat_list_proposals(shape, turns, is_one_row)
    yield from grouping_proposals(shape)
    if is_one_row:
        yield from whole_file_proposals(shape)

    # The turns of a conversation are never offered as records, since its questions would then be learned.
    chats = [path for path in shape.lists if len(shape.roles_in(path)) > 1 and speakers_in(shape, path)]
    chats = [path for path in chats if path not in map(shape.holder_of, chats)]  # a list of chats is no chat
    holders = [path for path in shape.lists if not any(is_below(path, chat) for chat in chats)]
    holders = [path for path in holders if not UNWANTED.search(snake(path[-1]))][:MOST_TRIED]
    for holder in [*holders, ()]:
        siblings = [other for other in holders if holder and other[:-1] == holder[:-1]]
        for rank, entries in record_proposals(shape, holder):
            yield rank, in_records(holder) + entries
            if len(siblings) > 1:
                yield rank, in_records(*siblings) + entries
