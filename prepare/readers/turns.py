"""Reads the turns of a conversation as messages: OpenAI's, ShareGPT's, Anthropic's, Gemini's, or as --fields says."""

from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import Any

from harness.files import Json
from prepare.readers.fields import NAMES, OF_TURNS, Fields
from prepare.readers.formats import Broken
from prepare.readers.ledger import Taken
from prepare.readers.part_types import INTERFACE, MEDIA, PART_TYPES, THINKING, is_data, is_result, type_of
from prepare.readers.values import (
    by_name,
    find_key,
    first_of,
    follow,
    from_cell,
    is_blank,
    is_objects,
    snake,
    values_at,
)

Message = Json  # as harness/tokenizer/chat.py renders it

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "function_response", "tool_response"], "tool"),
}

# The names that a turn's fields go by.
SURE_SPEAKER = ["role", "from", "sender", "speaker"]
SPEAKER = [*SURE_SPEAKER, "author"]  # a plain text may have an author too
CONTENT = ["content", "value", "text", "parts", "message"]
CALLS = ["tool_calls", "function_call"]
WEIGHTS = ["weight", "loss_weight", "loss", "train", "training", "label"]  # if 0 or false, the turn is only seen


def as_list(value: Any, what: str) -> list[Any]:
    """Returns a value that should be a list. A lone object counts as a list of one, and a blank as an empty one."""
    value = from_cell(value)
    if isinstance(value, list):
        return value
    if isinstance(value, dict):
        return [value]
    if is_blank(value) or not str(value).strip():
        return []
    raise Broken(f"{what} is not a list")


def speaker_of(fields: Json) -> Any:
    speaker = first_of(fields, SPEAKER)
    return speaker.get("role") if isinstance(speaker, dict) else speaker


@lru_cache
def names_speaker(keys: tuple[str, ...]) -> bool:
    return any(snake(key) in SPEAKER for key in keys)


def names_content(turn: Json) -> bool:
    return any(snake(key) in CONTENT + CALLS for key in turn)


def known_role(value: Any) -> str | None:
    if not isinstance(value, dict) or not names_speaker(tuple(value)):
        return None
    speaker = speaker_of(by_name(value))
    return ROLES.get(snake(speaker)) if isinstance(speaker, str) and len(speaker) < 32 else None


def is_turn(value: Any) -> bool:
    """Returns whether a value is plainly a turn: it has a role that we know, and something to say."""
    return known_role(value) is not None and names_content(value)


def is_turns(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and is_turn(value[0])


@dataclass
class Content:
    """The parts of a turn's content, sorted by their type."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)


@dataclass
class TurnReader:
    """Reads the turns of one record."""

    fields: Fields
    taken: Taken

    def messages(self, turns: list[Any]) -> list[Message]:
        messages = []
        has_usual_names = self.fields.named.keys().isdisjoint((*OF_TURNS, "system"))
        for index, turn in enumerate(turns):
            if has_usual_names and is_plain(turn):  # a fast path for the commonest turns
                speaker, content = turn.values()
                self.taken.read.add(speaker)
                messages.append({"role": ROLES[speaker], "content": self.taken.text(content)})
            else:
                messages += self.entry(turn, index)
        return without_empty_turns(messages)

    def entry(self, turn: Any, index: int) -> list[Message]:
        """Returns the messages of one entry in a conversation: a turn, or a question with its answer."""
        by_position = "assistant" if index % 2 else "user"
        if isinstance(turn, list) and len(turn) == 2 and not any(map(is_turn, turn)):
            return self.turn("user", {"content": turn[0]}) + self.turn("assistant", {"content": turn[1]})
        if isinstance(turn, str) and self.fields.paths("messages"):
            return self.turn(by_position, {"content": turn})
        if not isinstance(turn, dict):
            raise Broken("a turn is not an object with a role and content")

        fields = by_name(turn)
        has_content = names_content(turn)
        if self.fields.paths("content"):
            contents = self.named_values(turn, "content")
            has_content = bool(contents)
            fields["content"] = contents[0] if len(contents) == 1 else list(map(self.taken.text, contents))
        if self.fields.named.get("role") == []:
            return self.turn(by_position, fields)
        speaker = next(iter(self.named_values(turn, "role")), speaker_of(fields))
        if speaker is None:
            return self.exchange(turn)
        if not has_content:
            raise Broken(f"a turn needs a role and content, and has {', '.join(turn)}")
        role = self.role_of(str(speaker))
        if role is None:
            raise Broken(f"a turn has the role {speaker!r:.40}, not system, user, assistant or tool")
        self.taken.set_aside.add(str(speaker))
        return self.turn(role, fields)

    def named_values(self, turn: Json, part: str) -> list[Any]:
        values = []
        for path in self.fields.paths(part):
            values += values_at(turn, path)
        return values

    def role_of(self, speaker: str) -> str | None:
        for role in ("system", "user", "assistant", "tool"):
            if role in self.fields.named and find_key(speaker, self.fields.paths(role)):
                return role
        return ROLES.get(snake(speaker))

    def exchange(self, turn: Json) -> list[Message]:
        """Returns the messages of an entry that has a field for each speaker, as {"human": ..., "bot": ...} has."""
        said: dict[str, list[Any]] = {"system": [], "user": [], "assistant": []}
        for key, value in turn.items():
            role = self.role_of(key)
            if not role and snake(key) in NAMES["prompt"].split():
                role = "user"
            elif not role and snake(key) in NAMES["answer"].split():
                role = "assistant"
            if role in said and not is_blank(value):
                said[role].append(value)
        if not any(said.values()) or len(said["assistant"]) > 1:
            raise Broken(f"a turn needs a role and content, and has {', '.join(turn) or 'nothing'}")
        messages = []
        for role, values in said.items():
            if values:
                messages += self.turn(role, {"content": values[0] if len(values) == 1 else values})
        return messages

    def turn(self, role: str, fields: Json) -> list[Message]:
        """Returns the turn's message. The results of tools that lie among its parts become messages of their own."""
        value = first_of(fields, CONTENT)
        if role == "call":
            return [self.message("assistant", fields, Content(calls=as_list(value, "a tool call")))]
        if is_data(value, role) and "parts" not in fields:
            return [self.message(role, fields, Content(texts=[self.taken.json(value)]))]

        messages = []
        for are_results, parts in groupby(value if isinstance(value, list) else [value], is_result):
            if are_results:
                messages += [self.result(part) for part in parts]
                continue
            content = Content()
            self.add_parts(content, list(parts), role)
            messages.append(self.message(role, fields, content))
        return messages or [self.message(role, fields, Content())]

    def result(self, part: Json) -> Message:
        result = by_name(by_name(part).get("function_response", part))
        output = first_of(result, ["content", "response"])
        fields = {"content": output, "name": result.get("name"), "tool_call_id": result.get("tool_use_id")}
        return self.turn("tool", fields)[-1]

    def add_parts(self, content: Content, value: Any, role: str) -> None:
        """Sorts the parts into `content`. One of an unknown type is left to the ledger."""
        for part in value if isinstance(value, list) else [value]:
            if not isinstance(part, dict):
                if part is not None:
                    content.texts.append(self.taken.text(part))
                continue
            fields = by_name(part)
            kind = type_of(part)
            if MEDIA.fullmatch(kind):
                cause = f"a turn has a part of the type {kind!r:.40}, and only text can be read"
                raise Broken(cause, may_be_sound=False)
            if kind in INTERFACE:
                self.taken.leave(part, "what the chat's interface showed or remembered")
            elif PART_TYPES.get(kind) == "thinking" and role == "assistant":
                content.thoughts.append(self.thought(first_of(fields, CONTENT + THINKING)))
            elif PART_TYPES.get(kind) == "call":
                content.calls.append(fields.get("function_call", part))
            elif PART_TYPES.get(kind) == "text" or not kind:
                self.add_parts(content, first_of(fields, [*CONTENT, "result"]), role)

    def thought(self, value: Any) -> str:
        """Returns thinking as text. ChatGPT's is a list of steps, each with a heading."""
        if is_objects(value) and "content" in value[0]:
            value = list(follow(self.taken.whole(value), ["content"]))
        return self.taken.text(value)

    def message(self, role: str, fields: Json, content: Content) -> Message:
        if role == "user":  # Claude's exports keep pasted files apart
            pasted = follow(fields.get("attachments", []), ["extracted_content"])
            content.texts[:0] = [self.taken.text(text) for text in pasted if text]
        text = "\n".join(content.texts)
        if role == "assistant" and (fields.get("is_thought") is True or fields.get("channel") == "analysis"):
            content.thoughts.append(text)
            text = ""
        elif role == "assistant" and isinstance(fields.get("recipient"), str) and fields["recipient"] != "all":
            # In ChatGPT's exports, a turn that is addressed to a tool is a call of it.
            content.calls.append({"name": fields["recipient"], "arguments": {"input": text}})
            text = ""
        return {"role": role, "content": text} | self.extras(role, fields, content)

    def extras(self, role: str, fields: Json, content: Content) -> Json:
        """Returns what a message has besides its role and content."""
        extras: Json = {}
        if role == "tool":
            for key in ("name", "tool_call_id"):
                extras[key] = self.taken.text(fields.get(key))
        if role == "assistant":
            thinking = self.taken.text([first_of(fields, THINKING), *content.thoughts])
            if thinking.strip():
                extras["thinking"] = thinking
            calls = content.calls + as_list(first_of(fields, CALLS), "tool_calls")
            extras["tool_calls"] = [self.call(call) for call in calls]
        extras = {key: value for key, value in extras.items() if value}
        if role == "assistant" and is_masked(fields):
            extras["weight"] = 0
        return extras

    def call(self, call: Any) -> Json:
        """Returns a tool call in OpenAI's shape, but with its arguments as an object."""
        function = None
        if isinstance(call, dict):
            function = from_cell(call.get("function") or call)
        if not isinstance(function, dict) or not function.get("name"):
            raise Broken("a tool call has no name")
        arguments = from_cell(first_of(by_name(function), ["arguments", "parameters", "input", "args"]) or {})
        if not isinstance(arguments, dict):
            raise Broken("a tool call's arguments are not a JSON object")

        result: Json = {"type": "function"}
        if call.get("id"):
            result["id"] = str(call["id"])
        result["function"] = {"name": self.taken.text(function["name"]), "arguments": self.taken.whole(arguments)}
        return result


def is_plain(turn: Any) -> bool:
    """Returns whether a turn is a speaker and a text, and nothing else."""
    if type(turn) is not dict or tuple(turn) not in (("role", "content"), ("from", "value")):
        return False
    speaker, content = turn.values()
    return type(content) is str and speaker in ("system", "user", "human", "assistant", "gpt")


def without_empty_turns(messages: list[Message]) -> list[Message]:
    """Drops an empty turn if the next has the same role. Its thinking moves to that next turn."""
    kept: list[Message] = []
    for message in messages:
        before = kept[-1] if kept else {}
        is_empty = before.get("content") == "" and "tool_calls" not in before
        if is_empty and before["role"] == message["role"] != "tool":
            kept.pop()
            if "thinking" in before:
                message["thinking"] = f"{before['thinking']}\n{message.get('thinking', '')}".strip()
        kept.append(message)
    return kept


def is_masked(fields: Json) -> bool:
    """Returns whether a turn is marked as one to be seen and not learned. Any other weight counts as 1."""
    weights = {str(fields[name]).strip().lower() for name in WEIGHTS if name in fields}
    return bool(weights & {"0", "0.0", "false"}) or fields.get("masked") is True
