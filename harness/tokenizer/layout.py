"""Finds where a chat template puts each answer, and which parts of a chat it leaves out.

A template is a program that gives only text. To learn where it puts a part of a chat, and whether it writes it at all,
we run it again with a placeholder for that part.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix

from harness.tokenizer.template import Chat, Message, Template

# A placeholder is OPEN, its message's index, a colon, the part's name, and CLOSE.
# Unicode sets these two code points aside for a program's own use.
OPEN = "\ufdd2"
CLOSE = "\ufdef"
PLACEHOLDER = re.compile(rf"{OPEN}\d+:[^{CLOSE}]*{CLOSE}")
ANSWER_PLACEHOLDERS = re.compile(
    rf"{OPEN}(\d+):[^{CLOSE}]*{CLOSE}"  # a message's first placeholder
    rf"(?:[^{OPEN}]*{OPEN}\1:[^{CLOSE}]*{CLOSE})*"  # its others, with the text between them
)

QUESTION = {"role": "user", "content": "?"}
ANSWER = {"role": "assistant", "content": "!"}


@dataclass(frozen=True, order=True)
class Part:
    """Names something in a chat that a template may write or leave out."""

    index: int  # of its message
    name: str  # as users read it in a warning: "thinking", "user message", "tool call 2"


@dataclass
class Span:
    """Marks a range of characters in a chat's text. The end is exclusive."""

    start: int
    end: int


@dataclass
class Outline:
    """Holds a chat's text with the contents of its answers taken out."""

    indexes: list[int]  # of each answer's message
    texts: list[str]  # texts[n] comes before the nth answer, and texts[n + 1] after it


@dataclass
class Frame:
    """Holds what a template writes around an answer's contents, once the prompt is over."""

    opening: str
    closing: str


class Layout:
    """Knows how one template lays out a chat."""

    def __init__(self, template: Template, stop_tokens: Sequence[str]) -> None:
        self.template = template
        self.stop_token = re.compile(any_of(stop_tokens))
        self.dropped_cache: dict[str, set[Part]] = {}

        self.question_prompt = template.render(Chat([QUESTION], is_prompt=True))
        question = template.render(Chat([QUESTION]))
        self.header = self.question_prompt.removeprefix(question)  # opens an answer, as "<|im_start|>assistant\n" does
        self.header_opens_thinking = self.header.rstrip().endswith("<think>")

        self.plain_frame = self.frame_of(ANSWER)
        if not self.header and not self.plain_frame.opening.isspace():
            self.plain_frame.opening = ""  # it is really a header, which this template leaves out of its prompts

    def ends_answers_with_stop_token(self) -> bool:
        text = self.template.render(Chat([QUESTION, ANSWER, QUESTION]))
        return bool(self.stop_token.search(text))

    def takes_thinking_apart(self) -> bool:
        """Returns whether the template reads thinking from a field of its own, or would cut it out of an answer."""
        thinking = placeholder(1, "thinking")
        answer = {"role": "assistant", "content": f"<think>{thinking}</think>!"}
        keeps_inline = thinking in self.template.render(Chat([QUESTION, answer]))
        reads_field = re.search(r"reasoning_content|\.thinking|['\"]thinking['\"]", self.template.source)
        return bool(reads_field) or not keeps_inline

    def find_answers(self, chat: Chat, text: str) -> dict[int, Span]:
        """Returns where each answer lies in the chat's text, by its message's index.

        An answer is all that the model writes, from the header to the stop token. That is more than the message's
        contents: it includes the tags around its thinking, and the brackets of a tool call.
        """
        outline = self.outline(chat)
        spans = {}
        position = 0  # where the previous answer's contents ended
        for n, index in enumerate(outline.indexes):
            before = outline.texts[n]
            after = outline.texts[n + 1]
            contents_start = position + len(before)
            if n == len(outline.indexes) - 1:
                contents_end = text.rfind(after, contents_start)
            else:
                contents_end = text.find(after, contents_start)
            if contents_end < 0 or not text.startswith(before, position):
                cure = "Check for an empty answer, or use another model."
                raise self.template.error("hides where this chat's answers are", cure)

            message = chat.messages[index]
            has_calls = "tool_calls" in message
            frame = self.frame_of(message) if has_calls else self.plain_frame
            start = position + self.answer_start(before, frame.opening, has_calls)
            end = contents_end + self.answer_end(after, frame.closing)
            spans[index] = Span(start, end)
            position = contents_end
        return spans

    def answer_start(self, before: str, opening: str, has_calls: bool) -> int:
        """Returns where an answer starts, within the text that comes before its contents."""
        headers = [self.header]
        if has_calls:  # a call may come without the <think> that ends the header of a prompt
            headers.append(self.header.partition("<think>")[0])
        for header in headers:
            if header and header in before:
                return before.rfind(header) + len(header)
        return len(before.removesuffix(opening))

    def answer_end(self, after: str, closing: str) -> int:
        """Returns where an answer ends, within the text that comes after its contents."""
        closing_end = len(commonprefix([closing, after]))
        stop = self.stop_token.search(after)
        if not stop:
            return closing_end
        between = after[closing_end : stop.start()]
        if between.strip():  # this stop token ends a later message
            return closing_end
        return stop.end()

    def outline(self, chat: Chat) -> Outline:
        """Renders the chat with placeholders in its answers, and splits the text at them."""
        messages = list(chat.messages)
        for index, message in enumerate(chat.messages):
            if message["role"] == "assistant":
                messages[index] = with_placeholders(index, message)
        text = self.template.render(replace(chat, messages=messages))

        # A tool's result may repeat the name in its call. Only the first belongs to the answer.
        names = {}
        for index, message in enumerate(chat.messages):
            for number, call in enumerate(message.get("tool_calls", []), start=1):
                names[placeholder(index, f"tool call {number}")] = call["function"]["name"]
        if names:
            text = restore_repeats(text, names)

        fields = ANSWER_PLACEHOLDERS.split(text)  # text, index, text, ..., index, text
        indexes = [int(index) for index in fields[1::2]]
        return Outline(indexes, texts=fields[::2])

    def frame_of(self, answer: Message) -> Frame:
        """Returns what the template writes around this answer, when it follows a single question."""
        texts = self.outline(Chat([QUESTION, answer])).texts
        opening = ""
        if texts[0].startswith(self.question_prompt):
            opening = texts[0].removeprefix(self.question_prompt)
        return Frame(opening, closing=texts[-1])

    def dropped_parts(self, chat: Chat) -> set[Part]:
        """Returns the parts that the template leaves out. Chats with the same parts are examined only once."""
        names = [part_names(message) for message in chat.messages]
        key = repr([names, chat.is_prompt, bool(chat.tools)])
        if key not in self.dropped_cache:
            self.dropped_cache[key] = self.find_dropped_parts(chat)
        return self.dropped_cache[key]

    def find_dropped_parts(self, chat: Chat) -> set[Part]:
        """Returns the parts that the template leaves out. Refuses a chat whose answers could not be learned rightly."""
        messages = [with_placeholders(index, message) for index, message in enumerate(chat.messages)]
        probe = replace(chat, messages=messages)
        text = self.template.render(probe)

        dropped = set()
        if chat.tools and text == self.template.render(replace(probe, tools=None)):
            dropped.add(Part(0, "list of tools"))
        positions = first_positions(text)
        for index, message in enumerate(chat.messages):
            result_position = positions.get(placeholder(index + 1, "tool message"), -1)
            for name in part_names(message):
                position = positions.get(placeholder(index, name), -1)
                if position < 0 and name.startswith(("tool call", "assistant")):
                    cure = "Use a model whose template writes those."
                    raise self.template.error(f"has no place for this chat's {name}", cure)
                if 0 <= result_position < position:
                    cure = "Remove that, or the result is learned too."
                    raise self.template.error(f"puts a tool's result before the {name}", cure)
                if position < 0:
                    dropped.add(Part(index, name))
        return dropped


def placeholder(index: int, name: str) -> str:
    return f"{OPEN}{index}:{name}{CLOSE}"


def first_positions(text: str) -> dict[str, int]:
    """Returns where each placeholder first stands."""
    positions: dict[str, int] = {}
    for match in PLACEHOLDER.finditer(text):
        positions.setdefault(match[0], match.start())
    return positions


def restore_repeats(text: str, originals: dict[str, str]) -> str:
    """Returns the text with each of these placeholders kept where it first stands, and replaced everywhere else."""
    firsts = first_positions(text)

    def replacement(match: re.Match[str]) -> str:
        found = match[0]
        if match.start() == firsts[found]:
            return found
        return originals.get(found, found)

    return PLACEHOLDER.sub(replacement, text)


def part_names(message: Message) -> list[str]:
    """Returns the names of the parts that a message holds."""
    names = []
    if "thinking" in message:
        names.append("thinking")
    if "tool_calls" not in message:
        names.append(f"{message['role']} message")
        return names
    if message["content"]:
        names.append("text beside a tool call")
    for i in range(len(message["tool_calls"])):
        names.append(f"tool call {i + 1}")
    return names


def with_placeholders(index: int, message: Message) -> Message:
    """Returns a copy of the message with a placeholder for each part. That of a call replaces the function's name."""
    copy = dict(message)
    calls: list[Message] = []
    for name in part_names(message):
        text = placeholder(index, name)
        if name == "thinking":
            copy["thinking"] = text
            copy["reasoning_content"] = text
        elif name.startswith("tool call"):
            call = message["tool_calls"][len(calls)]
            function = call["function"] | {"name": text}
            calls.append(call | {"function": function})
        else:
            copy["content"] = text
    if calls:
        copy["tool_calls"] = calls
    return copy


def any_of(words: Sequence[str]) -> str:
    """Returns a regular expression that matches any of the words, and nothing if there are none."""
    alternatives = "|".join(map(re.escape, words)) or "(?!)"
    return f"(?:{alternatives})"
