"""Makes a chat of a record's prompt, choices, thinking and answer."""

import re
from typing import Any

from harness.files import Json
from prepare.readers.choices import Choices, picked, read_choices, written_out
from prepare.readers.fields import is_pair
from prepare.readers.formats import Unclear
from prepare.readers.ledger import Taken
from prepare.readers.records import Record
from prepare.readers.turns import Message, TurnReader, as_list, is_turns, known_role
from prepare.readers.values import from_cell, is_blank, is_objects, snake

TRANSCRIPT = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")  # how a preference pair with no prompt may hold its turns
PICK = re.compile(r"correct|right|gold|label|index|idx|answer_key")  # a field that may tell which answer is right
TEMPLATE = 300  # characters that a template may add to each piece of a chat


def answered(record: Record, context: list[Message], turns: TurnReader) -> list[Message]:
    """Returns the conversation so far, or else the prompt, followed by the answer."""
    taken = turns.taken
    choices = {} if context else read_choices(record, taken)
    reply = read_reply(record, choices, turns)
    while len(context) > 1 and context[-1]["role"] == "assistant":
        taken.remarks.append("left out the last answer of each conversation, since a field of its own takes its place")
        context.pop()
    context = only_seen(context) or read_question(record, choices, reply, turns)

    thoughts = [value for value in record.values("thinking") if isinstance(value, str | list | dict)]
    if thoughts and "thinking" not in reply[-1]:
        thinking = "\n".join(as_text(value, taken) for value in thoughts)
        if thinking.strip().lower() not in ("", "on", "off", "true", "false"):  # those only say whether there is any
            reply[-1]["thinking"] = thinking
    return join_reply(context, reply, is_pair(record.parts))


def read_question(record: Record, choices: Choices, reply: list[Message], turns: TurnReader) -> list[Message]:
    """Returns the history, and then every field of the prompt. Answers inside a prompt are only seen."""
    messages = turns.messages(as_list(record.one("history"), "history"))
    texts = []
    for value in record.values("prompt"):
        inner = from_cell(value.get("messages") if isinstance(value, dict) else value)
        if is_turns(inner):
            messages += only_seen(turns.messages(inner))
        else:
            texts.append(as_text(value, turns.taken))

    article = record.one("text")  # what an instruction such as "Summarise." is about
    if texts and isinstance(article, str) and "prompt" not in record.fields.named:
        answer = reply[-1]["content"]
        if article != answer and not spells_out(article, [*texts, answer]):
            starts_with_instruction = snake(record.parts["prompt"][0]) == "instruction"
            texts.insert(1 if starts_with_instruction else 0, turns.taken.text(article))
            turns.taken.remarks.append(f"reading {record.parts['text'][0]} as a part of the prompt")
    if choices and (messages or paragraphs(texts)):
        texts.append(written_out(choices))

    if messages and messages[-1]["role"] != "assistant":  # the turns end in a question, which a field may repeat
        texts = [text for text in texts if text != messages[-1]["content"]]
        if not paragraphs(texts):
            return messages
    return [*messages, {"role": "user", "content": paragraphs(texts)}]


def read_reply(record: Record, choices: Choices, turns: TurnReader) -> list[Message]:
    """Returns the turn or turns that the answer stands for."""
    answer = agreed_answer(record, turns.taken)
    parsed = from_cell(answer)
    entries = parsed if isinstance(parsed, list) else [parsed]
    if is_pair(record.parts) and isinstance(parsed, str):
        turns.taken.leave(answer)
        entries = transcript_turns(answer)
    if is_turns(entries) and known_role(entries[-1]) in ("assistant", "call"):
        return turns.messages(entries)

    if is_objects(answer) and all(item.get("type") == "text" for item in answer):  # the parts of a message
        text = turns.taken.text(answer)
    elif isinstance(answer, list | dict):
        text = turns.taken.json(answer)
    elif any(choices):  # they have letters
        text = picked(answer, choices, record, turns.taken)
    else:
        text = turns.taken.text(answer)
    return [{"role": "assistant", "content": text}]


def agreed_answer(record: Record, taken: Taken) -> Any:
    """Returns the answer. Several fields must agree, unless the user named them: then they are joined."""
    answers = record.values("answer")
    paths = record.parts["answer"]
    if not answers:  # an empty list is itself an answer, except under `answers`, where it means that there is none
        is_empty_list = record.at(paths[0]) == [] and snake(paths[0]) != "answers"
        return "[]" if is_empty_list else None
    if len(answers) > 1 and record.fields.paths("answer"):
        return "\n\n".join(as_text(answer, taken) for answer in answers)
    if any(other != answers[0] for other in answers[1:]):
        paths = [path for path in paths if not is_blank(record.at(path))]
        cures = {f"answer={snake(path)}": f"learns {path}" for path in paths}
        raise Unclear(f"{' and '.join(paths)} could each be the answer", cures)
    if snake(paths[0]) == "answers" and isinstance(from_cell(answers[0]), dict | list):
        return first_alternative(from_cell(answers[0]), record, taken)
    return answers[0]


def first_alternative(answers: Json | list[Any], record: Record, taken: Taken) -> Any:
    """Returns the first of several answers that are all right, as in SQuAD. Asks if they may not all be."""
    alternatives = answers.get("text", answers) if isinstance(answers, dict) else answers
    if not isinstance(alternatives, list) or not alternatives:
        return alternatives or None
    is_named = bool(record.fields.paths("answer"))
    if is_objects(alternatives) and all(item.keys() <= {"text", "answer_start"} for item in alternatives):
        alternatives = [item.get("text") for item in alternatives]
    elif is_objects(alternatives) and is_named:
        return alternatives
    elif is_objects(alternatives):
        first = alternatives[0]
        longest = snake(max(first, key=lambda key: len(str(first[key]))))
        cures = {f"answer=answers.0.{longest}": f"learns the first one's {longest}"}
        raise Unclear("answers holds objects, which may not all be right", cures | {"answer=answers": "learns JSON"})

    picks = [snake(key) for key in record.value if PICK.search(snake(key))]
    if picks and len(alternatives) > 1 and not is_named:
        cures = {f"choices=answers,answer={picks[0]},label=": "reads them as choices"}
        raise Unclear(f"{picks[0]} may tell which answer is right", cures | {"answer=answers.0": "learns the first"})
    taken.leave(alternatives[1:], "all but the first of each question's answers")
    return alternatives[0]


def as_text(value: Any, taken: Taken) -> str:
    """Returns lines and a message's parts as text, and anything with more to it, such as titled passages, as JSON."""
    items = value if isinstance(value, list) else [value]
    for item in items:
        if isinstance(item, list) or (isinstance(item, dict) and item.keys() - {"type"} not in ({"text"}, {"value"})):
            return taken.json(value)
    return taken.text(value)


def paragraphs(texts: list[str]) -> str:
    return "\n\n".join(text for text in dict.fromkeys(texts) if text.strip())


def spells_out(text: str, pieces: list[str]) -> bool:
    """Returns whether a text is only a chat's pieces in some template, like the `text` of many copies of Alpaca."""
    if len(pieces) < 2:
        return False
    answer = pieces[-1].strip()
    before, found, after = text.rpartition(answer) if answer else ("", "", "")
    if not found or after.count(" ") > 1 or len(after) > 40:  # only an end marker may follow
        return False
    length = sum(len(piece) + TEMPLATE for piece in pieces)
    return len(text) <= length and all(piece.strip() in before for piece in pieces[-8:-1])


def transcript_turns(text: str) -> list[Json]:
    """Returns the turns of a text such as "Human: ... Assistant: ...", or nothing if it is no such text."""
    before, *rest = TRANSCRIPT.split(text)
    roles = rest[0::2]
    contents = rest[1::2]
    if before or len(roles) < 2:
        return []
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]


def join_reply(context: list[Message], reply: list[Message], is_pair: bool) -> list[Message]:
    """Returns a prompt followed by its reply, which may be a whole conversation that repeats the prompt."""
    questions = [index for index, turn in enumerate(reply) if turn["role"] == "user"]
    if reply[0]["role"] == "assistant" or not questions:
        return context + reply

    repeated = {"", *(turn["content"].strip() for turn in reply)}
    repeats_prompt = context[-1]["content"].strip() in repeated
    if repeats_prompt:
        context = [turn for turn in context if turn["content"].strip() not in repeated]
    if is_pair or repeats_prompt:  # the chats of a preference pair differ only in their last answer
        last_question = questions[-1]
        reply = only_seen(reply[:last_question]) + reply[last_question:]
    return context + reply


def only_seen(messages: list[Message]) -> list[Message]:
    """Returns the messages with their answers marked as not to be learned."""
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in messages]
