"""Conversations as tokens: the model's own Jinja template if it has one, and ours if not.

A template is a program that gives only text. To learn where it puts a part of a chat, and whether it writes it at all,
we run it again with a stand-in for that part.
"""

import json
import re
from collections.abc import Sequence
from datetime import date
from functools import lru_cache
from os.path import commonprefix
from typing import Any, NoReturn

import numpy as np
import tokenizers

from harness.errors import UserError, warn
from harness.tokenizer import OWN_TEMPLATE, Tokenizer, fix_surrogates

Message = dict[str, Any]  # role and content; perhaps thinking, tool_calls, tool_call_id, name, weight, and tools
Messages = Sequence[Message]
Rendered = tuple[str, list[tuple[int, int, bool]]]  # a chat's text; each answer's start, end, and if it is learned

# Unicode sets these code points aside for a program's own use.
ESCAPE = "\ufdd0\ufdef"  # breaks up a special token's spelling in a message; dropped once the real ones are found
SEAM = "\ufdd1\ufdef"  # keeps a token from spanning the end of a prompt
STAND_IN = "\ufdd2{}:{}\ufdef".format  # for a part of a message: takes the message's number, and the part's name
ANSWER = re.compile("\ufdd2(\\d+):[^\ufdef]*\ufdef(?:[^\ufdd2]*\ufdd2\\1:[^\ufdef]*\ufdef)*")  # all of one message's
QUESTION = {"role": "user", "content": "?"}
TODAY = date(2024, 7, 26)  # for templates that print the date: the same chats must give the same tokens tomorrow


@lru_cache(maxsize=8)
def compile_template(source: str) -> Any:
    """A template with the options and helpers that transformers gives it. It comes from the hub, so it is sandboxed."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment as Sandbox

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    sandbox.globals.update(raise_exception=refuse, strftime_now=TODAY.strftime)
    source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)  # transformers' own tag for answers
    return sandbox.from_string(re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source))


def tools_of(messages: Messages) -> list[Any] | None:
    return (messages[0].get("tools") or None) if messages else None


def parts_of(turn: Message) -> list[str]:
    """The names of what a message holds."""
    parts = ["thinking"] if "thinking" in turn else []
    if turn["content"] or "tool_calls" not in turn:
        parts.append("text beside a tool call" if "tool_calls" in turn else f"{turn['role']} message")
    return parts + [f"tool call {k + 1}" for k in range(len(turn.get("tool_calls", [])))]


def with_stand_ins(i: int, turn: Message) -> Message:
    blank, calls = dict(turn), list[Any]()
    for part in parts_of(turn):
        if part == "thinking":
            blank["thinking"] = blank["reasoning_content"] = STAND_IN(i, part)
        elif part.startswith("tool call"):
            call = turn["tool_calls"][len(calls)]
            calls.append(call | {"function": call["function"] | {"name": STAND_IN(i, part)}})
        else:
            blank["content"] = STAND_IN(i, part)
    return blank | {"tool_calls": calls} if calls else blank


def plain_text(messages: Messages) -> str:
    """Our format without its special tokens: what a new tokenizer learns from."""
    return compile_template(OWN_TEMPLATE).render(messages=messages, tools=tools_of(messages), eos_token="")


class ChatFormat:
    """One tokenizer's way of writing a conversation. With `legacy`, release 0.1.0's, for the runs that it began."""

    def __init__(self, tokenizer: Tokenizer, legacy: bool = False) -> None:
        if not tokenizer.chat_template and tokenizer.eos_id is None:
            problem = f"the {tokenizer.name} tokenizer has no chat template and no end token to end an answer with"
            raise UserError(f"{problem}.\nUse a model or a tokenizer that has one, such as bpe2048.")
        self.tokenizer, self.source = tokenizer, tokenizer.chat_template or OWN_TEMPLATE
        self.variables, self.legacy = tokenizer.template_tokens(), legacy
        self.control = re.compile(f"(?={any_of(tokenizer.controls)})(.)", re.DOTALL)
        spelling = tokenizer.backend.id_to_token if legacy else tokenizer.spelling
        self.stop = re.compile(any_of([spelling(id) or "" for id in tokenizer.stop_ids]))
        self.prompt = self.apply([QUESTION], prompt=True)
        self.header = self.prompt.removeprefix(self.apply([QUESTION]))  # what opens an answer
        self.opens_thinking = self.header.rstrip().endswith("<think>") and not legacy
        # Thinking is handed over apart if the template reads it so, or would cut it out of the answer.
        inline = self.apply([QUESTION, {"role": "assistant", "content": f"<think>{SEAM}</think>!"}])
        reads_field = re.search(r"reasoning_content|\.thinking|['\"]thinking['\"]", self.source)
        self.thinks = bool(reads_field) or (SEAM not in inline and not legacy)
        opening, closing = ("", "") if legacy else self.frame({"role": "assistant", "content": "!"})
        self.plain_frame = opening if self.header or opening.isspace() else "", closing  # or else it is the header
        self.dropped_by_shape: dict[str, set[tuple[int, str]]] = {}
        self.warn = lru_cache(warn)  # each thing is said once
        if not self.stop.search(self.apply([QUESTION, {"role": "assistant", "content": "!"}, QUESTION])):
            self.warn(f"the chat template of {tokenizer.name} ends no answer with a token that stops sampling")

        spec = tokenizer.chat_spec() | {"post_processor": None}
        steps = [{"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}, spec["normalizer"]]
        spec["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
        self.engine = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self.engine.add_special_tokens([SEAM])

    def apply(self, messages: Messages, prompt: bool = False, tools: list[Any] | None = None) -> str:
        variables = self.variables | ({} if self.legacy else {"tools": tools, "documents": None})
        try:
            return compile_template(self.source).render(messages=messages, add_generation_prompt=prompt, **variables)
        except Exception as error:  # a template is a program, and can fail as any program does
            self.refuse(f"failed: {error}", "Give it the roles, and the order of turns, that it expects.")

    def refuse(self, problem: str, cure: str) -> NoReturn:
        raise UserError(f"the chat template of {self.tokenizer.name} {problem}.\n{cure}") from None

    def escape(self, value: Any) -> Any:
        """A JSON value with nothing in it that could pass for a special token."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return self.control.sub(rf"\1{ESCAPE}", fix_surrogates(value)) if isinstance(value, str) else value

    def turn(self, role: str, content: str | None = "", thinking: str = "", **more: Any) -> Message:
        """A message as templates read it."""
        content, inline = content or "", rf"(\s*)(<think>){'?' * self.opens_thinking}(.*?)</think>(.*)"
        match = re.match(inline, content, re.DOTALL) if role == "assistant" and not thinking else None
        if match and self.thinks and self.header != "<assistant>":  # in our own format, such an answer is as written
            thinking, content, match = match[3].strip("\n"), match[4].lstrip("\n"), None
        turn = {"role": role, "content": self.escape(content)}
        turn |= {key: self.escape(more[key]) for key in ("tool_calls", "tool_call_id", "name") if more.get(key)}
        if match and not self.legacy:
            turn["content"] = f"{match[1]}<think>{self.escape(match[3])}</think>{self.escape(match[4])}"
        elif thinking and self.thinks:
            turn["thinking"] = turn["reasoning_content"] = self.escape(thinking)
        elif thinking:
            turn["content"] = f"<think>{self.escape(thinking)}</think>\n{turn['content']}"
        return turn

    def outline(self, turns: Messages, prompt: bool = False, tools: list[Any] | None = None) -> list[str]:
        """The text with the answers taken out: what precedes the first, its message's number, what follows, etc."""
        blanks = [with_stand_ins(i, turn) if turn["role"] == "assistant" else turn for i, turn in enumerate(turns)]
        text = self.apply(blanks, prompt, tools)
        for i, turn in enumerate(turns):
            for k, call in enumerate(turn.get("tool_calls", []), start=1):  # a result may repeat its tool's name
                before, stand_in, after = text.partition(STAND_IN(i, f"tool call {k}"))
                text = before + stand_in + after.replace(stand_in, call["function"]["name"])
        return ANSWER.split(text)

    def frame(self, answer: Message) -> tuple[str, str]:
        """What the template writes around an answer of this kind, once the prompt is over."""
        outline = self.outline([QUESTION, answer])
        return outline[0][len(self.prompt) :] if outline[0].startswith(self.prompt) else "", outline[-1]

    def dropped(self, turns: Messages, prompt: bool, tools: list[Any] | None) -> set[tuple[int, str]]:
        """The parts that the template does not write, each after its message's number."""
        parts = [(i, part) for i, turn in enumerate(turns) for part in parts_of(turn)]
        if (shape := repr((parts, prompt, bool(tools)))) not in self.dropped_by_shape:
            blanks = [with_stand_ins(i, turn) for i, turn in enumerate(turns)]
            text = self.apply(blanks, prompt, tools)
            unused = {(0, "list of tools")} if tools and text == self.apply(blanks, prompt) else set()
            places = {part: text.find(STAND_IN(*part)) for part in parts}
            for (i, part), place in places.items():
                if place < 0 and part.startswith(("tool call", "assistant")):
                    self.refuse(f"has no place for this chat's {part}", "Use a model whose template writes those.")
                if place > places.get((i + 1, "tool message"), place) >= 0:
                    self.refuse(f"puts a tool's result before the {part}", "Remove that, or the result is learned too.")
            self.dropped_by_shape[shape] = unused | {part for part, place in places.items() if place < 0}
        return self.dropped_by_shape[shape]

    def locate(self, turns: Messages, prompt: bool, tools: list[Any] | None) -> tuple[str, dict[int, tuple[int, int]]]:
        """The template's text, and where each answer starts and ends, by its message's number."""
        text, outline = self.apply(turns, prompt, tools), self.outline(turns, prompt, tools)
        spans, at = {}, 0
        for n in range(1, len(outline), 2):
            before, i, after = outline[n - 1], int(outline[n]), outline[n + 1]
            inside = at + len(before)
            end = text.rfind(after, inside) if n + 2 == len(outline) else text.find(after, inside)
            if end < 0 or not text.startswith(before, at):
                self.refuse("hides where this chat's answers are", "Check for an empty answer, or use another model.")
            # The model writes all from the header to the stop token: an empty <think></think>, a call's brackets.
            calls = "tool_calls" in turns[i]
            opening, closing = self.frame(turns[i]) if calls else self.plain_frame
            headers = [self.header, self.header.partition("<think>")[0] if calls else ""]
            starts = [at + before.rfind(header) + len(header) for header in headers if header and header in before]
            start = starts[0] if starts else inside - len(opening) if before.endswith(opening) else inside
            closed, stop = len(commonprefix([closing, after])), self.stop.search(after)
            spans[i] = start, end + (stop.end() if stop and not after[closed : stop.start()].strip() else closed)
            at = end
        return text, spans

    def render(self, messages: Messages, prompt: bool = False) -> Rendered:
        """The text, and the answers' places. One that has weight 0 is not learned."""
        turns, tools = [self.turn(**message) for message in messages], self.escape(tools_of(messages))
        dropped, last = set() if self.legacy else self.dropped(turns, prompt, tools), len(turns) - 1
        text, spans = self.locate(turns, prompt, tools)
        if dropped and last > 0 and last in spans and not prompt:
            # Some templates have a system prompt, or thinking, only in sampling. There the last answer is put as it
            # would be sampled: after the prompt, and after its thinking.
            answer, rest = text[slice(*spans[last])], text[spans[last][1] :]
            wanted = dropped & {(0, "system message")} - self.dropped(turns[:-1], True, tools)
            if (last, "thinking") in dropped and "</think>" not in self.header + answer:
                opening, wanted = "" if self.opens_thinking else "<think>\n", wanted | {(last, "thinking")}
                answer = f"{opening}{turns[last]['thinking'].strip()}\n</think>\n\n{answer}"
            if wanted:
                text, spans = self.locate(turns[:-1], True, tools)
                spans[last], text, dropped = (len(text), len(text + answer)), text + answer + rest, dropped - wanted
        for i, part in sorted(dropped):
            if not (prompt and part == "thinking"):
                part = "thinking of earlier answers" if part == "thinking" and i < last else part
                self.warn(f"the chat template of {self.tokenizer.name} drops the {part}, so the model never sees that")
        return text, [(start, end, messages[i].get("weight") != 0) for i, (start, end) in spans.items()]

    def encode(self, chats: Sequence[Rendered], prompts: bool = False) -> list[tuple[np.ndarray, np.ndarray]]:
        """The ids of each, and a mask that is true on its learned answers; with `prompts`, also outside any answer."""
        seam = "" if self.tokenizer.adds_space else SEAM  # there, a seam would start a new text, with a new space
        texts = []
        for text, spans in chats:
            cuts = [0, *(start for start, *_ in spans), len(text)]
            texts.append(seam.join(text[start:end] for start, end in zip(cuts, cuts[1:], strict=False)))
        results = []
        for (_, spans), encoding in zip(chats, self.engine.encode_batch(texts, add_special_tokens=False), strict=True):
            ids, offsets = np.array(encoding.ids, np.uint32), np.array(encoding.offsets).reshape(-1, 2)
            mask = np.full(len(ids), prompts)
            for i, (start, end, learned) in enumerate(spans, start=1):
                inside = (offsets[:, 1] > start + i * len(seam)) & (offsets[:, 0] < end + i * len(seam))
                mask[inside & (start < end)] = learned
            real = ids != self.engine.token_to_id(SEAM)
            results.append((ids[real], mask[real]))
        return results


def any_of(words: Sequence[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, words)) or '(?!)'})"


chat_format = lru_cache(maxsize=4)(ChatFormat)


def chat_prompt(tokenizer: Tokenizer, messages: Messages) -> list[int]:
    """The ids up to where the assistant's next answer starts, as training saw them."""
    format = chat_format(tokenizer)
    tokenizer.check("" if tokenizer.chat_template else plain_text([m for m in messages if m["role"] != "assistant"]))
    return format.encode([format.render(messages, prompt=True)])[0][0].tolist()
