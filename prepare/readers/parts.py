"""Assembles a chat from the parts of one record: its turns, or else its prompt, thinking and answer."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from harness.errors import UserError
from harness.files import Json
from prepare.readers.choices import lettered, picked, written_out
from prepare.readers.fields import field_names, follow, parse_fields, plain
from prepare.readers.messages import Message, as_list, as_text, from_cell, is_missing, is_turn, is_turns, read_turn

TRANSCRIPT = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")  # how a preference pair with no prompt may hold its turns
WRONG_LABELS = ("false", "bad", "wrong", "incorrect", "rejected", "undesirable")
UNCLEAR_LABELS = ("0", "0.0", "-1", "no")  # each may as well be a class, or the answer itself


@dataclass
class Empty(Exception):
    """A record is sound, but has nothing to train on. The summary counts such records by `reason`."""

    reason: str


class Wrong(Empty):
    """The data marks a chat's answers as not to be learned."""


class NoField(Exception):
    """A record has no field that we know."""


@dataclass(slots=True)
class Parts:
    """One record's values, by the part that they play."""

    record: Json
    keys: dict[str, list[str]]  # each part's keys or dotted paths
    fields: tuple[str, ...]  # the user's --fields
    used: dict[str, str]  # the part that each key has been read as

    def value_at(self, key: str) -> Any:
        """Returns the value at a key or dotted path. If the path leads to several, their texts are joined."""
        if key in self.record:
            return self.record[key]
        found = list(follow(self.record, [key])) or list(follow(self.record, key.split(".")))
        if not found:
            raise NoField
        if len(found) == 1:
            return found[0]
        texts = [as_text(value) for value in found]
        return "\n\n".join(text for text in texts if text)

    def take(self, part: str) -> Json:
        """Marks the part's fields as used, and returns those that hold something."""
        values = {}
        for key in self.keys.get(part, ()):
            value = self.value_at(key)
            self.used[key] = part
            if not is_missing(value) and value not in ("", []):
                values[key] = value
        return values

    def one(self, part: str, fits: Callable[[Any], object] | None = None) -> Any:
        """Returns the part's first value, or None. A field whose value does not fit the part is left unused."""
        values = self.take(part)
        if not values:
            return None
        key = next(iter(values))
        if fits and not fits(from_cell(values[key])):
            del self.used[key]
            return None
        return values[key]

    def turns(self, turns: Any) -> list[Message]:
        messages = []
        for turn in as_list(turns, "the conversation"):
            messages += read_turn(turn, self.used)
        return messages

    def check_label(self) -> None:
        """Raises Wrong if a label marks the answer as wrong, and asks the user if a label is unclear."""
        for key in self.keys.get("label", ()):
            path = [key] if key in self.record else key.split(".")
            value = next(follow(self.record, path), "")
            label = plain(str(value))
            if label in UNCLEAR_LABELS and "label" not in parse_fields(self.fields):
                cure = f"Pass --fields=label={key} to leave such chats out, or --fields=label= to train on them."
                raise UserError(f"{key} is {label}, which may or may not mark a wrong answer.\n{cure}")
            if label in UNCLEAR_LABELS or label in WRONG_LABELS:
                raise Wrong("chats labelled as wrong")
            if label == "true":
                self.used[key] = "label"

    def chat(self) -> list[Message]:
        self.check_label()
        messages = self.turns(self.one("messages"))
        if "answer" in self.keys:
            is_pair = any("chosen" in plain(key) for key in self.keys["answer"])  # a preference pair
            is_answered = messages and messages[-1]["role"] == "assistant"
            if is_pair or not is_answered:
                messages = self.answered(messages, is_pair)

        if messages and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": as_text(self.one("system"))})
        messages = without_blank_system(messages)
        if messages:
            tools = as_list(self.one("tools", are_tools), "tools")
            if tools:
                messages[0]["tools"] = [read_tool(tool) for tool in tools]
        return messages

    def history(self) -> list[Message]:
        """Returns the earlier turns, which may be stored as pairs of a question and an answer."""
        messages = []
        for entry in as_list(self.one("history"), "history"):
            if isinstance(entry, list) and len(entry) == 2:
                question, answer = entry
                turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            else:
                turns = [entry]
            messages += self.turns(turns)
        return messages

    def question(self, choices: dict[str, str]) -> list[Message]:
        """Returns the history, and then every field of the prompt. Answers inside a prompt are only seen."""
        messages = self.history()
        texts = []
        for value in self.take("prompt").values():
            turns = from_cell(value.get("messages") if isinstance(value, dict) else value)
            if is_turns(turns):
                messages += only_seen(self.turns(turns))
            elif set(field_names(value)) <= {"type", "text", "value"}:
                texts.append(as_text(value))
            else:  # such as passages with their titles
                texts.append(json.dumps(value, ensure_ascii=False, default=str))
        if messages or "".join(texts).strip():
            texts.append(written_out(choices))

        texts = [text for text in dict.fromkeys(texts) if text.strip()]
        if messages and messages[-1]["role"] != "assistant":  # the turns end in a question, which a field may repeat
            texts = [text for text in texts if text != messages[-1]["content"]]
            if not texts:
                return messages
        return [*messages, {"role": "user", "content": "\n\n".join(texts)}]

    def agreed_answer(self, answers: Json) -> Any:
        """Returns the answer. Several fields must agree, unless the user mapped them: then they are joined."""
        if not answers:
            return None
        if len(answers) > 1 and "answer" in parse_fields(self.fields):
            return "\n\n".join(as_text(answer) for answer in answers.values())
        answer = next(iter(answers.values()))
        if any(other != answer for other in answers.values()):
            cure = f"Choose with --fields=answer=FIELD. The record's fields are: {', '.join(self.record)}."
            raise UserError(f"{' and '.join(answers)} could each be the answer.\n{cure}")
        return answer

    def answered(self, context: list[Message], is_pair: bool) -> list[Message]:
        """Returns the conversation so far, or else the prompt, followed by the answer."""
        answers = self.take("answer")
        answer = self.agreed_answer(answers)
        if context:
            choices = {}
            context = only_seen(context)
        else:
            choices = lettered(self.one("choices", lettered))
            context = self.question(choices)

        if is_pair and isinstance(answer, str):
            answer = transcript_turns(answer) or answer
        key = next(iter(answers), "")
        reply = self.turns(answer_as_turns(key, answer, choices))

        thoughts = [value for value in self.take("thinking").values() if isinstance(value, str | list | dict)]
        thinking = as_text(thoughts)
        if plain(thinking) not in ("", "on", "off", "true", "false"):  # those only say whether there is any
            reply[-1].setdefault("thinking", thinking)
        return join_reply(context, reply, is_pair)


def transcript_turns(text: str) -> list[Json]:
    """Returns the turns of a text such as "Human: ... Assistant: ...", or nothing if it is no such text."""
    before, *rest = TRANSCRIPT.split(text)
    roles = rest[0::2]
    contents = rest[1::2]
    if before or len(roles) < 2:
        return []
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]


def answer_as_turns(key: str, answer: Any, choices: dict[str, str]) -> Any:
    """Returns the turn or turns that the answer in the field `key` stands for."""
    turns = from_cell(answer)
    if is_turns(turns) or is_turn(turns):
        return turns
    if plain(key) == "answers" and isinstance(answer, dict | list):  # all are right, as in SQuAD
        alternatives = answer.get("text", []) if isinstance(answer, dict) else answer
        answer = next(iter(alternatives), None)
    has_letters = any(choices)
    if has_letters:
        answer = picked(answer, choices)
    return {"role": "assistant", "content": answer}


def join_reply(context: list[Message], reply: list[Message], is_pair: bool) -> list[Message]:
    """Returns a prompt followed by its reply, which may be a whole conversation that repeats the prompt."""
    if is_pair:  # an answer at the end of the context is one of the pair
        while len(context) > 1 and context[-1]["role"] == "assistant":
            context = context[:-1]
    questions = [index for index, turn in enumerate(reply) if turn["role"] == "user"]
    if reply[0]["role"] == "assistant" or not questions:
        return context + reply

    prompt = context[-1]["content"].strip()
    repeats_prompt = not prompt or any(turn["content"].strip() == prompt for turn in reply)
    if repeats_prompt and reply[0]["role"] == "system":
        context = []
    elif repeats_prompt:
        context = [turn for turn in context if turn["role"] == "system"]
    if is_pair or repeats_prompt:  # both of a pair share all but their end
        last_question = questions[-1]
        reply = only_seen(reply[:last_question]) + reply[last_question:]
    return context + reply


def are_tools(value: Any) -> bool:
    tools = value if isinstance(value, list) else [value]
    return all(isinstance(from_cell(tool), dict) for tool in tools)


def read_tool(value: Any) -> Json:
    """Returns a tool's description in OpenAI's shape."""
    tool = from_cell(value)
    if "function" in tool:
        return tool
    return {"type": "function", "function": tool}


def only_seen(messages: list[Message]) -> list[Message]:
    """Returns the messages with their answers marked as not to be learned."""
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in messages]


def without_blank_system(messages: list[Message]) -> list[Message]:
    return [turn for turn in messages if turn["role"] != "system" or turn["content"].strip()]
