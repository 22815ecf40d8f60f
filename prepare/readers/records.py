"""What a record holds: a text, or a chat in one of the common shapes."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from harness.errors import UserError
from prepare.readers.fields import LEGACY_NAMES, UNWANTED, find_parts, key_of, parse_fields, plain, snake
from prepare.readers.formats import Broken
from prepare.readers.messages import Message, as_list, as_text, from_cell, is_turns, legacy_turns, lower_keys, read_turn

TRANSCRIPT = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")  # how a preference pair with no prompt may hold its turns


@dataclass
class Empty(Exception):
    """A sound record with nothing to train on. The reason is what the summary counts."""

    reason: str


class Wrong(Empty):
    """A chat whose answers the data marks as not to be learned."""


class NoField(Exception):
    """A record with no field that we know."""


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


def holds_records(value: Any, text_field: str | None, fields: tuple[str, ...]) -> bool:
    first = value[0] if isinstance(value, list) and value and not is_turns(value) else None
    inner = (holds_records(item, text_field, fields) for item in (first.values() if isinstance(first, dict) else ()))
    return isinstance(first, dict) and bool(find_parts(tuple(first), text_field, fields) or any(inner))


def unwrap(value: Any, text_field: str | None, fields: tuple[str, ...] = ()) -> Sequence[Any]:
    """The records in one JSON value: itself as a rule, or those in an array or in `{"data": [...]}`."""
    if isinstance(value, dict):
        if not find_parts(tuple(value), text_field, fields):
            for key in sorted(value, key=lambda key: plain(key) != "train"):
                if holds_records(value[key], text_field, fields):  # what lies beside them belongs to each
                    lists = [other for other in value if holds_records(value[other], text_field, fields)]
                    shared = {other: item for other, item in value.items() if other not in lists}
                    shared |= {f"{other}[]": other for other in lists if other != key}  # to be named as unused
                    return unwrap([shared | x if isinstance(x, dict) else x for x in value[key]], text_field, fields)
        elif text_field and "." in text_field and plain(text_field) not in lower_keys(value):
            return [value | {text_field: found} for found in follow(value, text_field.split("."))] or [value]
    elif isinstance(value, list):
        if is_turns(value):
            return [{"messages": value}]
        return [record for item in value for record in unwrap(item, text_field, fields)]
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


def read_record(
    record: Any, text_field: str | None, fields: tuple[str, ...] = (), used: dict[str, str] | None = None
) -> str | list[Message]:
    """A record's text or chat. `used` hears which part each field became. Raises Broken, Empty, NoField, UserError."""
    if not isinstance(record, dict):
        raise record if isinstance(record, Broken) else Broken(f"expected a JSON object, found {str(record)[:20]}")
    if not (keys := find_parts(tuple(record), text_field, fields)):  # one list of turns is a chat, whatever its name
        talks = [key for key, value in record.items() if is_turns(value) and not UNWANTED.search(snake(key))]
        mapped = (f"messages={''.join(talks)}", *fields)
        if len(talks) != 1 or text_field or not (keys := find_parts(tuple(record), None, mapped)):
            raise NoField
    used = {} if used is None else used
    if len(keys) == 1 and len(names := keys.get("text", [])) == 1 and type(text := record.get(names[0])) is str:
        used[names[0]] = "text"  # most records are this plain, and there may be a billion
        return checked_text(text)
    parts = Parts(record, keys, fields, used)
    if "messages" in keys or "answer" in keys:
        try:
            return checked_chat(parts.chat())
        except (Empty, Broken) as error:  # a text often spells the chat out, wrong answers and all
            if isinstance(error, Wrong) or (isinstance(error, Broken) and is_turns(parts.one("messages"))):
                raise
            parts.used.clear()
            if not parts.one("text"):
                raise
    values = parts.take("text").values()
    value = next(iter(values)) if len(values) == 1 else "\n\n".join(map(as_text, values))
    if type(value) is list and is_turns(value):
        parts.check_label()
        return checked_chat(parts.turns(value))
    return checked_text(value)


def checked_text(value: Any) -> str:
    if not (text := as_text(value)) or text.isspace():
        raise Empty("records with empty text")
    return text


@dataclass(slots=True)
class Parts:
    """One record's values, by the part that they play."""

    record: dict[str, Any]
    keys: dict[str, list[str]]
    fields: tuple[str, ...]
    used: dict[str, str]

    def take(self, part: str) -> dict[str, Any]:
        """The part's fields that hold something."""
        values = {}
        for key in self.keys.get(part, ()):
            if key in self.record:
                value = self.record[key]
            elif found := list(follow(self.record, [key])) or list(follow(self.record, key.split("."))):
                value = found[0] if len(found) == 1 else "\n\n".join(filter(None, map(as_text, found)))
            else:
                raise NoField
            self.used[key] = part
            if value not in (None, "", []) and value == value:
                values[key] = value
        return values

    def one(self, part: str, fits: Callable[[Any], Any] = lambda value: True) -> Any:
        """The part's value. A field that only has its name is left unused."""
        key, value = next(iter(self.take(part).items()), ("", None))
        if value is None or fits(from_cell(value)):
            return value
        del self.used[key]
        return None

    def turns(self, turns: Any) -> list[Message]:
        return [message for turn in as_list(turns, "the conversation") for message in read_turn(turn, self.used)]

    def check_label(self) -> None:
        for key in self.keys.get("label", ()):
            verdict = plain(str(next(follow(self.record, [key] if key in self.record else key.split(".")), "")))
            unclear = verdict in ("0", "0.0", "-1", "no")
            if unclear and "label" not in parse_fields(self.fields):
                cure = f"Pass --fields=label={key} to leave such chats out, or --fields=label= to train on them."
                raise UserError(f"{key} is {verdict}, which may or may not mark a wrong answer.\n{cure}")
            if unclear or verdict in ("false", "bad", "wrong", "incorrect", "rejected", "undesirable"):
                raise Wrong("chats labelled as wrong")
            if verdict == "true":
                self.used[key] = "label"

    def chat(self) -> list[Message]:
        self.check_label()
        messages = self.turns(self.one("messages"))
        chosen = any("chosen" in plain(key) for key in self.keys.get("answer", ()))
        if "answer" in self.keys and (chosen or not messages or messages[-1]["role"] != "assistant"):
            messages = self.answered(messages, chosen)
        if messages and messages[0]["role"] != "system" and (system := as_text(self.one("system"))).strip():
            messages.insert(0, {"role": "system", "content": system})
        messages = [turn for turn in messages if turn["role"] != "system" or turn["content"].strip()]
        if messages and (tools := list(map(from_cell, as_list(self.one("tools", are_tools), "tools")))):
            messages[0]["tools"] = [t if "function" in t else {"type": "function", "function": t} for t in tools]
        return messages

    def question(self, choices: dict[str, str]) -> list[Message]:
        """The history, and then every field of the prompt. Answers inside a prompt are only seen."""
        messages, texts = [], []
        for pair in as_list(self.one("history"), "history"):
            is_pair = isinstance(pair, list) and len(pair) == 2
            turns = [{"role": "user", "content": pair[0]}, {"role": "ai", "content": pair[1]}] if is_pair else [pair]
            messages += self.turns(turns)
        for value in self.take("prompt").values():
            if is_turns(turns := from_cell(value.get("messages") if isinstance(value, dict) else value)):
                messages += only_seen(self.turns(turns))
            elif set(field_names(value)) <= {"type", "text", "value"}:
                texts.append(as_text(value))
            else:  # such as passages with their titles
                texts.append(json.dumps(value, ensure_ascii=False, default=str))
        if messages or "".join(texts).strip():
            texts.append("\n".join(f"{letter}. {choice}".removeprefix(". ") for letter, choice in choices.items()))
        asked = [turn["content"] for turn in messages[-1:] if turn["role"] != "assistant"]
        text = "\n\n".join(text for text in dict.fromkeys(texts) if text.strip() and text not in asked)
        return messages if asked and not text else [*messages, {"role": "user", "content": text}]

    def answered(self, context: list[Message], chosen: bool) -> list[Message]:
        """The conversation so far, or else the prompt, followed by the answer."""
        answers = self.take("answer")
        key, answer = next(iter(answers.items()), ("", None))
        if "answer" in parse_fields(self.fields) and len(answers) > 1:
            answer = "\n\n".join(map(as_text, answers.values()))
        elif any(other != answer for other in answers.values()):
            cure = f"Choose with --fields=answer=FIELD. The record's fields are: {', '.join(self.record)}."
            raise UserError(f"{' and '.join(answers)} could each be the answer.\n{cure}")
        choices = {} if context else lettered(self.one("choices", lettered))
        context = only_seen(context) or self.question(choices)
        if chosen and isinstance(answer, str) and len(words := TRANSCRIPT.split(answer)) > 3 and not words[0]:
            answer = [{"role": role, "content": text} for role, text in zip(words[1::2], words[2::2], strict=True)]
        if not is_turns(turns := from_cell(answer)) and not is_turns([turns]):
            if plain(key) == "answers" and isinstance(answer, dict | list):  # all are right, as in SQuAD
                answer = next(iter(answer.get("text", []) if isinstance(answer, dict) else answer), None)
            turns = {"role": "assistant", "content": picked(answer, choices) if any(choices) else answer}
        reply = self.turns(turns)
        thinking = as_text([x for x in self.take("thinking").values() if isinstance(x, str | list | dict)])
        if plain(thinking) not in ("", "on", "off", "true", "false"):  # those only say whether there is any
            reply[-1].setdefault("thinking", thinking)
        while context[1:] and context[-1]["role"] == "assistant" and chosen:  # it is one of the pair
            context.pop()
        asked = [i for i, turn in enumerate(reply) if turn["role"] == "user"]
        if reply[0]["role"] == "assistant" or not asked:
            return context + reply
        # The answer is a whole conversation, which may repeat the prompt. Both of a pair share all but its end.
        repeats = context[-1]["content"].strip() in ("", *(turn["content"].strip() for turn in reply))
        before = [turn for turn in context if not repeats or turn["role"] == "system" != reply[0]["role"]]
        return before + (only_seen(reply[: asked[-1]]) + reply[asked[-1] :] if chosen or repeats else reply)


def are_tools(value: Any) -> bool:
    return all(isinstance(from_cell(tool), dict) for tool in (value if isinstance(value, list) else [value]))


def only_seen(messages: list[Message]) -> list[Message]:
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in messages]


def lettered(choices: Any) -> dict[str, str]:
    """Each choice by its letter: from a list, from {"A": ...}, or from lists of labels and texts side by side."""
    if isinstance(choices := from_cell(choices), str):  # already written out
        return {"": as_text(choices)}
    if isinstance(choices, list):
        choices = {chr(ord("A") + i): choice for i, choice in enumerate(choices)}
    elif isinstance(choices, dict) and choices.keys() == {"label", "text"}:
        choices = dict(zip(map(str, choices["label"]), choices["text"], strict=False))
    if not isinstance(choices, dict) or any(len(key) > 2 or isinstance(choices[key], dict) for key in choices):
        return {}
    return {letter: as_text(choice) for letter, choice in choices.items() if choice is not None}


def picked(answer: Any, choices: dict[str, str]) -> Any:
    """An answer that is a choice's letter or index, as that choice."""
    letter = as_text(answer).strip().removesuffix(".0")
    if letter.isdecimal() and letter not in choices and answer not in choices.values():
        if len(letter) > 4 or int(letter) >= len(choices):
            cure = "Give answers as letters, or as the choices' own text."
            raise UserError(f"the answer {letter:.20} is not an index from 0 into its {len(choices)} choices.\n{cure}")
        letter = list(choices)[int(letter)]
    return f"{letter}. {choices[letter]}" if letter in choices else answer


def checked_chat(messages: list[Message]) -> list[Message]:
    said = [turn for turn in messages if turn["content"].strip() or "tool_calls" in turn]
    answers = [turn for turn in said if turn["role"] == "assistant"]
    if all("weight" in turn for turn in answers):
        raise Wrong("chats with no answer to learn") if answers else Empty("chats with no answer")
    if len(said) == len(answers) and any(turn["role"] == "user" for turn in messages):
        raise Empty("chats with no question")
    return [turn for turn in messages if turn["role"] != "system" or turn["content"].strip()]


def legacy_record(record: dict[str, Any], text_field: str | None) -> dict[str, Any]:
    """The fields that release 0.1.0 saw, so that its runs get their own tokens again."""
    known = {plain(key): key for key in reversed(record)}
    picks = [next(filter(None, map(known.get, names.split())), None) for names in LEGACY_NAMES.split(",")]
    messages, question, answer, text = picks[:4]
    if text_field:
        picks = [key_of(text_field, list(record))]
    elif not (messages or text or (question and answer)):
        return {"messages": legacy_turns(next(filter(is_turns, record.values()), None))}
    elif "instruction" in known and "input" not in known:
        picks.append(known.get("context"))
    return {key: legacy_turns(value) for key, value in record.items() if key in picks}
