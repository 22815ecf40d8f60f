"""Conversations as tokens: the model's own Jinja template if it has one, and ours if not."""

import json
import re
from collections.abc import Sequence
from datetime import date
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
import tokenizers

from harness.errors import UserError
from harness.tokenizer import OWN_TEMPLATE, Tokenizer, fix_surrogates

Messages = Sequence[dict[str, str]]  # each has a role and a content, and an answer may have thinking
Rendered = tuple[str, list[tuple[int, int]]]  # a conversation's text, and where its answers start and end

# Unicode sets these code points aside for a program's own use.
ESCAPE = "\ufdd0\ufdef"  # breaks up a special token's spelling in a message; dropped once the real ones are found
SEAM = "\ufdd1\ufdef"  # keeps a token from spanning the end of a prompt
THOUGHT, ANSWER = "\ufdd2\ufdef", "\ufdd3\ufdef"  # stand-ins that show where a template puts those two
TODAY = date(2024, 7, 26)  # for templates that print the date: the same chats must give the same tokens tomorrow


@lru_cache(maxsize=8)
def compile_template(source: str) -> Any:
    """A template with the options and helpers that transformers gives it. It comes from the hub, so it is sandboxed."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    sandbox.globals.update(raise_exception=refuse, strftime_now=TODAY.strftime)
    source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)  # transformers' own tag for answers
    return sandbox.from_string(re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source))


def plain_text(messages: Messages) -> str:
    """Our format without its special tokens: what a new tokenizer learns from."""
    return compile_template(OWN_TEMPLATE).render(messages=messages, eos_token="")


class ChatFormat:
    """One tokenizer's way of writing a conversation."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.chat_template and tokenizer.eos_id is None:
            raise UserError(
                f"the {tokenizer.name} tokenizer has no chat template and no end token, so it cannot end an answer.\n"
                "Use a model or a tokenizer that has one, such as bpe2048."
            )
        self.tokenizer, self.source = tokenizer, tokenizer.chat_template or OWN_TEMPLATE
        self.variables = tokenizer.template_tokens()
        self.thinks = re.search(r"reasoning_content|\.thinking|['\"]thinking['\"]", self.source) is not None
        self.control = re.compile(f"(?={any_of(tokenizer.controls)})(.)", re.DOTALL)
        self.stop = re.compile(rf"\s*{any_of([tokenizer.spelling(id) for id in tokenizer.stop_ids])}")
        question = [{"role": "user", "content": "?"}]
        self.header = self.apply(question, prompt=True).removeprefix(self.apply(question))  # what opens an answer

        spec = json.loads(tokenizer.spec) | {"post_processor": None, "truncation": None, "padding": None}
        for token in spec["added_tokens"]:
            token["normalized"] &= token["content"] not in tokenizer.controls
        steps = [{"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}, spec["normalizer"]]
        spec["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
        self.engine = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self.engine.add_special_tokens([SEAM])

    def apply(self, messages: Messages, prompt: bool = False) -> str:
        try:
            template = compile_template(self.source)
            return template.render(messages=messages, add_generation_prompt=prompt, **self.variables)
        except Exception as error:  # a template is a program, and can fail as any program does
            raise UserError(
                f"the chat template of {self.tokenizer.name} failed: {error}.\n"
                "Give it the roles, and the order of turns, that it expects."
            ) from None

    def turn(self, role: str, content: str, thinking: str = "") -> dict[str, str]:
        """A message as templates read it, with nothing in it that could pass for a special token."""
        inline = role == "assistant" and not thinking and self.thinks and self.source != OWN_TEMPLATE
        if inline and (match := re.match(r"\s*<think>(.*?)</think>(.*)", content, re.DOTALL)):
            thinking, content = match[1].strip("\n"), match[2].lstrip("\n")
        content, thinking = (self.control.sub(rf"\1{ESCAPE}", fix_surrogates(text)) for text in (content, thinking))
        if thinking and not self.thinks:
            content, thinking = f"<think>{thinking}</think>\n{content}", ""
        return {"role": role, "content": content} | (
            {"thinking": thinking, "reasoning_content": thinking} if thinking else {}
        )

    def render(self, messages: Messages, prompt: bool = False) -> Rendered:
        """The text, and the answers' places: they are what differs when stand-ins are rendered instead."""
        turns = [self.turn(message["role"], message["content"], message.get("thinking") or "") for message in messages]
        blanks = [
            {key: {"role": "assistant", "content": ANSWER}.get(key, THOUGHT) for key in turn}
            if turn["role"] == "assistant"
            else turn
            for turn in turns
        ]
        text = self.apply(turns, prompt)
        frames = re.split(f"(?:{THOUGHT}.*?)?{ANSWER}", self.apply(blanks, prompt), flags=re.DOTALL)
        spans, at = [], 0
        for i, (before, after) in enumerate(zip(frames, frames[1:], strict=False), start=2):
            inside = at + len(before)
            end = text.rfind(after, inside) if i == len(frames) else text.find(after, inside)
            if end < 0 or not text.startswith(before, at):
                raise UserError(
                    f"cannot tell where the chat template of {self.tokenizer.name} puts this chat's answers.\n"
                    "Check for an empty answer, or use another model."
                )
            # All that follows the header is the model's to write, such as an empty <think></think>.
            start = at + before.rfind(self.header) + len(self.header) if self.header in before else inside
            stop = self.stop.match(after)
            spans.append((start, end + (stop.end() if stop else 0)))
            at = end
        return text, spans

    def encode(self, chats: Sequence[Rendered]) -> list[tuple[np.ndarray, np.ndarray]]:
        """The ids of each, and a mask that is true on its answers."""
        seam = "" if self.tokenizer.adds_space else SEAM  # there, a seam would start a new text, with a new space
        texts = []
        for text, spans in chats:
            cuts = [0, *(start for start, _ in spans), len(text)]
            texts.append(seam.join(text[start:end] for start, end in zip(cuts, cuts[1:], strict=False)))
        results = []
        for (_, spans), encoding in zip(chats, self.engine.encode_batch(texts, add_special_tokens=False), strict=True):
            ids, offsets = np.array(encoding.ids, np.uint32), np.array(encoding.offsets).reshape(-1, 2)
            mask = np.zeros(len(ids), bool)
            for i, (start, end) in enumerate(spans, start=1):
                mask |= (offsets[:, 1] > start + i * len(seam)) & (offsets[:, 0] < end + i * len(seam))
            real = ids != self.engine.token_to_id(SEAM)
            results.append((ids[real], mask[real]))
        return results


def any_of(words: Sequence[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, words)) or '(?!)'})"


chat_format = lru_cache(maxsize=4)(ChatFormat)


def render_chat(tokenizer: Tokenizer, messages: Messages) -> tuple[list[int], list[bool]]:
    """A conversation's ids, and a mask that is true on the answers, their thinking and their end tokens."""
    format = chat_format(tokenizer)
    ids, mask = format.encode([format.render(messages)])[0]
    return ids.tolist(), mask.tolist()


def chat_prompt(tokenizer: Tokenizer, messages: Messages) -> list[int]:
    """The ids up to where the assistant's next answer starts, as training saw them."""
    format = chat_format(tokenizer)
    tokenizer.check(
        plain_text([m for m in messages if m["role"] != "assistant"]) if not tokenizer.chat_template else ""
    )
    return format.encode([format.render(messages, prompt=True)])[0][0].tolist()
