"""Guesses at values of --fields that read a file. That is harmless here: advice.py tries each, and the user picks."""

from collections.abc import Iterator

from prepare.readers.fields import NAMES, UNWANTED, Fields, parts_by_name
from prepare.readers.shape import Shape
from prepare.readers.turns import ROLES, SPEAKER
from prepare.readers.values import FieldPath, dotted, snake

MOST_TRIED = 8  # lists that are tried as the holders of records or turns
HINTS = {  # words in a field's name
    "prompt": {*NAMES["prompt"].split(), "q", "user", "human", "ask", "source", "src"},
    "thinking": {*NAMES["thinking"].split(), "explanation"},
    "answer": {*NAMES["answer"].split(), "a", "reply", "assistant", "bot", "target", "tgt", "summary"},
}

# How likely a proposal is to be what the user means, the likeliest first.
TURNS, NAMED_CHAT, TEXT, OTHER_CHAT = range(4)
Proposal = tuple[int, list[str]]  # one of those, and the entries of --fields


def relative(paths: list[FieldPath], holder: FieldPath) -> str:
    """Returns fields as the records in `holder` call them. One that lies beside that list goes by its own name."""
    inside = [path[len(holder) :] if path[: len(holder)] == holder else path[-1:] for path in paths]
    return "+".join(map(dotted, inside))


def hinted(part: str, paths: list[FieldPath]) -> list[FieldPath]:
    return [path for path in paths if HINTS[part] & set(dotted(path[-2:]).replace(".", "_").split("_"))]


def record_proposals(shape: Shape, holder: FieldPath) -> Iterator[Proposal]:
    """Yields ways to read the objects in one list, or the rows themselves, as texts or as questions and answers."""
    columns = shape.columns(holder)
    own = shape.texts(columns)
    above = [path for path in shape.values if path and holder[: len(path) - 1] == path[:-1]]
    texts = shape.texts([path for path in above if path not in columns and len(path) <= len(holder)]) + own
    if own:
        yield TEXT, [f"text={relative(own, holder)}"]

    known = parts_by_name(tuple(dict.fromkeys(path[len(holder)] for path in columns)), Fields())
    named = [path for path in columns if path[len(holder)] in known.get("answer", [])]
    answers = named or shape.texts(hinted("answer", columns)) or own[-1:]
    for answer in answers[:2]:
        placed = [key for part in ("system", "choices", "thinking", "tools", "history") for key in known.get(part, [])]
        others = [path for path in texts if path not in answers and not set(placed) & set(path[len(holder) :][:1])]
        thinking = [path for path in hinted("thinking", others) if path in own and "thinking" not in known]
        prompt = [path for path in others if path not in thinking]
        if not prompt:
            continue
        is_question = str(shape.values[prompt[-1]][0]).rstrip().endswith("?")
        is_named = is_question or hinted("answer", [answer]) or hinted("prompt", prompt)
        entries = [f"prompt={relative(prompt, holder)}", f"answer={relative([answer], holder)}"]
        if thinking:
            entries.insert(1, f"thinking={relative(thinking, holder)}")
        yield NAMED_CHAT if is_named else OTHER_CHAT, entries


def turn_proposals(shape: Shape, turns: FieldPath) -> Iterator[Proposal]:
    """Yields ways to read the objects in one list as turns."""
    columns = shape.columns(turns)
    speakers = {}  # the fields that may name a speaker, and their values
    for path in columns:
        values = list(dict.fromkeys(str(value) for value in shape.values[path] if value is not None))
        is_named = bool({snake(key) for key in path[len(turns) :]} & set(SPEAKER))
        are_few = 2 <= len(values) <= 3 and all(len(value) < 25 and value.count(" ") < 2 for value in values)
        if is_named or (are_few and turns):
            speakers[path] = values
    below = [path for path in shape.values if path[: len(turns)] == turns and path not in speakers]
    texts = shape.texts(below)
    if not texts:
        return
    content = f"content={relative([max(texts, key=shape.chars)], turns)}"
    for path, values in list(speakers.items())[:3]:
        unknown = [snake(value) for value in values if snake(value) not in ROLES]
        known = {ROLES.get(snake(value)) for value in values}
        entries = [f"role={relative([path], turns)}", content]
        if len(unknown) > 4:  # people's own names
            yield TURNS, ["role=", content]
            continue
        if "assistant" not in known and unknown:
            entries.append(f"assistant={unknown.pop(0 if 'user' in known else min(1, len(unknown) - 1))}")
        if unknown:
            entries.insert(2, f"user={'+'.join(unknown)}")
        yield TURNS, entries
    own = [path for path in texts if len(path) == len(turns) + 1]
    if turns and not speakers and len(own) == 2:
        yield NAMED_CHAT, [f"user={relative(own[:1], turns)}", f"assistant={relative(own[1:], turns)}"]
    elif turns and not speakers:
        yield OTHER_CHAT, ["role=", content]


def chat_list_proposals(shape: Shape, turns: FieldPath, is_one_row: bool) -> Iterator[Proposal]:
    """Yields ways to read one list as a conversation."""
    holder = shape.holder_of(turns)
    entries = [*in_records(holder), f"messages={relative([turns], holder)}"]
    context = [path for path in shape.texts(shape.columns(holder)) if path != turns and snake(path[-1]) != "title"]
    if context:  # such as a document that the conversation is about
        entries.append(f"system={relative(context, holder)}")
    is_likely = turns in shape.lists and (holder or not is_one_row)
    roles = {snake(str(value)) for path in shape.columns(turns) for value in shape.values[path]} & set(ROLES)
    if len(roles) > 1:
        yield TURNS, entries
    else:
        yield NAMED_CHAT if is_likely else OTHER_CHAT, entries
    if turns in shape.lists:
        for rank, more in turn_proposals(shape, turns):
            yield rank if rank == TURNS or is_likely else OTHER_CHAT, entries + more


def grouping_proposals(shape: Shape) -> Iterator[Proposal]:
    """Yields ways to read a turn in each row, by a field that the first two have in common."""
    for path in shape.columns(()):
        values = shape.values[path]
        is_id = len(set(values)) > 1 or snake(path[-1]).endswith("id")
        if len(values) > 1 and values[0] == values[1] and is_id:
            for rank, more in turn_proposals(shape, ()):
                yield rank, [f"group={dotted(path)}", *more]


def in_records(*holders: FieldPath) -> list[str]:
    return [f"records={'+'.join(map(dotted, holders))}"] if holders[0] else []


def all_proposals(shape: Shape, is_one_row: bool) -> Iterator[Proposal]:
    for turns in shape.lists[:MOST_TRIED] + shape.text_lists[:MOST_TRIED]:
        yield from chat_list_proposals(shape, turns, is_one_row)
    yield from grouping_proposals(shape)

    wanted = [holder for holder in shape.lists if not UNWANTED.search(snake(holder[-1]))][:MOST_TRIED]
    for holder in [*wanted, ()]:
        siblings = [other for other in wanted if holder and other[:-1] == holder[:-1]]
        for rank, entries in record_proposals(shape, holder):
            yield rank, in_records(holder) + entries
            if len(siblings) > 1 and rank == TEXT:
                yield rank, in_records(*siblings) + entries

    if is_one_row and shape.text_lists:
        yield NAMED_CHAT if len(shape.values) == 1 else TEXT, in_records(*shape.text_lists[:MOST_TRIED])
    keys = [path[0] for path in shape.columns(())]
    if is_one_row and keys and all(" " in key or key[-1:].isdigit() for key in keys):  # each key leads to a text
        yield TEXT, ["records=."]
        yield NAMED_CHAT if keys[0].endswith("?") else OTHER_CHAT, ["records=.", "prompt=key", "answer=text"]
