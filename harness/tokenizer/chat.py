"""Turns conversations into token ids and a loss mask, with the model's own Jinja template if it has one, or ours.

`ChatFormat.render` writes a conversation as text, and finds its answers with the help of layout.py.
`ChatFormat.encode` tokenizes that text, and marks the tokens of the answers.

Loss falls on all that follows an answer's header, up to and including its stop token: thinking, text and tool calls.
No token spans the end of the header, so the prompt that sampling builds is, token for token, the start of what training
saw.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import lru_cache
from typing import Any

import numpy as np
import tokenizers

from harness.errors import UserError, warn
from harness.files import Json
from harness.tokenizer.core import Tokenizer
from harness.tokenizer.layout import Layout, Part, Span, any_of
from harness.tokenizer.template import OWN_HEADER, OWN_TEMPLATE, Chat, Message, Messages, Template, compile_template
from harness.tokenizer.text import fix_surrogates

# Unicode sets these code points aside for a program's own use. Neither marker reaches the ids.
ESCAPE = "\ufdd0\ufdef"  # breaks up text in a message that looks like a special token
BOUNDARY = "\ufdd1\ufdef"  # goes before each answer, so that no token spans the end of a prompt

EMPTY_THINKING = re.compile(r"\s*(<think>)?\s*</think>\n{0,2}")
LONGEST_CHAT = 2**22  # characters. A chat is encoded whole, which takes about 300 bytes for each


@dataclass
class Answer:
    """Says which characters of a chat's text are one answer, and whether they carry loss."""

    start: int
    end: int
    learned: bool


Rendered = tuple[str, list[Answer]]  # a chat's text, and its answers


@dataclass
class Transcript:
    """Holds what a template made of a chat."""

    text: str
    spans: dict[int, Span]  # of the answers, by their messages' indexes
    dropped: set[Part]  # what the text lacks


class ChatFormat:
    """Renders and encodes conversations for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer, today: date) -> None:
        if not tokenizer.chat_template and tokenizer.eos_id is None:
            problem = f"the {tokenizer.name} tokenizer has no chat template and no end token to end an answer with"
            raise UserError(f"{problem}.\nUse a model or a tokenizer that has one, such as bpe2048.")
        self.tokenizer = tokenizer
        source = tokenizer.chat_template or OWN_TEMPLATE
        self.template = Template(tokenizer.name, source, tokenizer.template_tokens(), today)
        self.layout = Layout(self.template, [tokenizer.id_to_token(id) for id in tokenizer.stop_ids])
        self.takes_thinking_apart = self.layout.takes_thinking_apart()
        self.warn_once = lru_cache(warn)  # the cache swallows a message that was given before
        if not self.layout.ends_answers_with_stop_token():
            warn(f"the chat template of {tokenizer.name} ends no answer with a token that stops sampling")

        # Matches the first character of a control token.
        self.control_start = re.compile(f"(?={any_of(tokenizer.controls)})(.)", re.DOTALL)
        # Matches an answer that starts with its thinking. If the header has the opening tag, the answer need not.
        opening_tag = "(?:<think>)?" if self.layout.header_opens_thinking else "<think>"
        self.inline_thinking = re.compile(
            rf"(?P<space>\s*){opening_tag}(?P<thinking>.*?)</think>(?P<rest>.*)", re.DOTALL
        )

        self.backend = backend_for_markers(tokenizer)
        self.boundary_id = self.backend.token_to_id(BOUNDARY)

    # From messages to text

    def render(self, messages: Messages, prompt: bool = False, thinking: bool | None = None) -> Rendered:
        """Returns the text and its answers. With `prompt`, the text ends where the next answer would start."""
        prepared = [self.prepare_message(message) for message in messages]
        if not prompt and not any(has_thinking(message) for message in prepared):
            thinking = False  # SmolLM3's template would ask for thinking, and these answers would teach it to disobey
        chat = Chat(prepared, self.escape(tools_of(messages)), prompt, thinking)
        transcript = self.transcribe(chat)
        if len(transcript.text) > LONGEST_CHAT:
            problem = f"a chat has {len(transcript.text):,} characters, and the most is {LONGEST_CHAT:,}"
            raise UserError(f"{problem}.\nCut it into several chats.")
        if transcript.dropped and not prompt:
            transcript = self.restore_dropped(chat, transcript)
        self.warn_of_dropped(chat, transcript.dropped)

        answers = []
        for index, span in transcript.spans.items():
            start = span.start
            # Qwen3's template gives an answer without thinking an empty block. Learning it would teach never to think.
            empty_block = EMPTY_THINKING.match(transcript.text, span.start, span.end)
            if empty_block and "</think>" not in prepared[index]["content"]:
                start = empty_block.end()
            learned = messages[index].get("weight") != 0
            answers.append(Answer(start, span.end, learned))
        return transcript.text, answers

    def prepare_message(self, message: Message) -> Message:
        """Returns the message as the template should get it: escaped, and with its thinking where it will be read."""
        content = message.get("content") or ""
        thinking = message.get("thinking")
        prepared = {"role": message["role"], "content": self.escape(content)}
        for key in ("tool_calls", "tool_call_id", "name"):
            if message.get(key):
                prepared[key] = self.escape(message[key])

        inline = None
        if message["role"] == "assistant" and not thinking:
            inline = self.inline_thinking.match(content)
        is_own_format = self.layout.header == OWN_HEADER  # which keeps such an answer as it was written
        if inline and self.takes_thinking_apart and not is_own_format:
            thinking = inline["thinking"].strip("\n")
            prepared["content"] = self.escape(inline["rest"].lstrip("\n"))
        elif inline:  # these two tags are meant as tags, so only the text around them is escaped
            inside = self.escape(inline["thinking"])
            rest = self.escape(inline["rest"])
            prepared["content"] = f"{inline['space']}<think>{inside}</think>{rest}"

        if thinking and self.takes_thinking_apart:
            prepared["thinking"] = self.escape(thinking)
            prepared["reasoning_content"] = prepared["thinking"]
        elif thinking:  # the template knows nothing of thinking, so it goes before the answer
            prepared["content"] = f"<think>{self.escape(thinking)}</think>\n{prepared['content']}"
        return prepared

    def escape(self, value: Any) -> Any:
        """Returns a copy of a JSON value in which no text could pass for a special token."""
        if isinstance(value, str):
            return self.control_start.sub(rf"\1{ESCAPE}", fix_surrogates(value))
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def transcribe(self, chat: Chat) -> Transcript:
        dropped = self.layout.dropped_parts(chat)
        text = self.template.render(chat)
        return Transcript(text, self.layout.find_answers(chat, text), dropped)

    def restore_dropped(self, chat: Chat, transcript: Transcript) -> Transcript:
        """Restores the system prompt or the last answer's thinking, which some templates have only in sampling.

        Mistral v0.3's writes the system prompt only if a question ends the chat, and DeepSeek-R1-Distill's cuts the
        thinking out of every answer. The last answer is then written as it would be sampled: after the prompt, and
        after its thinking.
        """
        last = len(chat.messages) - 1
        if last == 0 or last not in transcript.spans:
            return transcript
        span = transcript.spans[last]
        answer = transcript.text[span.start : span.end]
        ending = transcript.text[span.end :]
        prompt_chat = Chat(chat.messages[:-1], chat.tools, is_prompt=True)
        dropped_from_prompt = self.layout.dropped_parts(prompt_chat)

        restored = set()
        system = Part(0, "system message")
        if system in transcript.dropped and system not in dropped_from_prompt:
            restored.add(system)
        thinking = Part(last, "thinking")
        if thinking in transcript.dropped and "</think>" not in self.layout.header + answer:
            restored.add(thinking)
            opening_tag = "" if self.layout.header_opens_thinking else "<think>\n"
            thoughts = chat.messages[last]["thinking"].strip()
            answer = f"{opening_tag}{thoughts}\n</think>\n\n{answer}"
        if not restored:
            return transcript

        prompt = self.transcribe(prompt_chat)
        start = len(prompt.text)
        spans = prompt.spans | {last: Span(start, start + len(answer))}
        return Transcript(prompt.text + answer + ending, spans, transcript.dropped - restored)

    def warn_of_dropped(self, chat: Chat, dropped: set[Part]) -> None:
        for part in sorted(dropped):
            name = part.name
            if name == "thinking" and chat.is_prompt:
                continue
            if name == "thinking" and part.index < len(chat.messages) - 1:
                name = "thinking of earlier answers"
            self.warn_once(f"the chat template of {self.tokenizer.name} drops the {name}, so the model never sees that")

    # From text to ids

    def encode(self, chats: Sequence[Rendered], prompts: bool = False) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns each chat's ids and loss mask. Learned answers carry loss; with `prompts`, so do non-answers."""
        # A tokenizer that adds a space would take a boundary for the start of a new text, and add another.
        boundary = "" if self.tokenizer.adds_space else BOUNDARY
        texts = [insert_before_answers(boundary, text, answers) for text, answers in chats]
        encodings = self.backend.encode_batch(texts, add_special_tokens=False)

        results = []
        for (_, answers), encoding in zip(chats, encodings, strict=True):
            ids = np.array(encoding.ids, np.uint32)
            mask = loss_mask(encoding, answers, len(boundary), outside_answers=prompts)
            keep = ids != self.boundary_id
            results.append((ids[keep], mask[keep]))
        return results


def backend_for_markers(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """Returns the library's tokenizer, made to delete each ESCAPE and to give BOUNDARY a token of its own."""
    spec = tokenizer.chat_spec()
    spec["post_processor"] = None
    # Normalizers run once the real special tokens have been found, so the escaped ones stay text.
    normalizers = [{"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}]
    if spec["normalizer"]:
        normalizers.append(spec["normalizer"])
    spec["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
    backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    backend.add_special_tokens([BOUNDARY])
    return backend


def insert_before_answers(marker: str, text: str, answers: list[Answer]) -> str:
    pieces = []
    position = 0
    for answer in answers:
        pieces.append(text[position : answer.start])
        position = answer.start
    pieces.append(text[position:])
    return marker.join(pieces)


def loss_mask(
    encoding: tokenizers.Encoding, answers: list[Answer], boundary_length: int, outside_answers: bool
) -> np.ndarray:
    """Returns whether each token carries loss. A token belongs to an answer if any of its characters does."""
    offsets = np.array(encoding.offsets).reshape(-1, 2)  # (tokens, 2), in characters
    token_starts, token_ends = offsets.T.copy()  # a search would copy a column each time
    mask = np.full(len(offsets), outside_answers)
    shift = 0  # by the boundaries that were inserted so far
    for answer in answers:
        shift += boundary_length
        if answer.start < answer.end:
            first = np.searchsorted(token_ends, answer.start + shift, side="right")
            end = np.searchsorted(token_starts, answer.end + shift)
            mask[first:end] = answer.learned
    return mask


def has_thinking(message: Message) -> bool:
    return "thinking" in message or "</think>" in message["content"]


def tools_of(messages: Messages) -> list[Json] | None:
    """Returns the schemas of a chat's tools, which its first message holds."""
    if not messages:
        return None
    return messages[0].get("tools") or None


def plain_text(messages: Messages) -> str:
    """Returns a chat in our own format without its special tokens, which is what a new tokenizer learns from."""
    return compile_template(OWN_TEMPLATE).render(messages=messages, tools=tools_of(messages), eos_token="")


def chat_format(tokenizer: Tokenizer) -> ChatFormat:
    """Returns the format in which training writes this tokenizer's chats."""
    return dated_format(tokenizer, date.fromisoformat(tokenizer.chat_date))


@lru_cache(maxsize=4)
def dated_format(tokenizer: Tokenizer, today: date) -> ChatFormat:
    return ChatFormat(tokenizer, today)


def chat_prompt(tokenizer: Tokenizer, messages: Messages, thinking: bool | None = None) -> list[int]:
    """Returns the ids up to where the assistant's next answer starts, as training saw them, but with today's date."""
    template = tokenizer.chat_template or ""
    format = dated_format(tokenizer, date.today()) if "strftime_now" in template else chat_format(tokenizer)
    thinks = "<think>" in template
    if thinking is not None and thinking != thinks and "enable_thinking" not in template:
        raise format.template.error("has no switch for thinking", "Leave out --thinking.")
    if not template:
        from_user = [message for message in messages if message["role"] != "assistant"]
        tokenizer.check(plain_text(from_user))
    rendered = format.render(messages, prompt=True, thinking=thinking)
    ids, _ = format.encode([rendered])[0]
    return ids.tolist()
