"""Runs a Jinja chat template as transformers does, and holds our own template for tokenizers that bring none."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

from harness.errors import UserError
from harness.files import Json

if TYPE_CHECKING:
    import jinja2

Message = Json  # role and content; perhaps thinking, tool_calls, tool_call_id, name, weight, and tools
Messages = Sequence[Message]

# The chat format of tokenizers that bring none. Its tags are plain text; only bos and eos are special tokens.
OWN_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% if tools %}<tools>{{ tools | tojson }}</tools>{{ '\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{% if message['role'] == 'assistant' %}"
    "<assistant>"
    "{% set thinking = message['thinking'] or message['reasoning_content'] %}"
    "{% if thinking %}<think>{{ thinking }}</think>{{ '\\n' }}{% endif %}"
    "{{ message['content'] or '' }}"
    "{% for call in message['tool_calls'] or [] %}"
    "<tool_call>{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}</tool_call>"
    "{% endfor %}"
    "{{ eos_token }}"
    "{% else %}"
    "<{{ message['role'] }}>{{ message['content'] }}</{{ message['role'] }}>{{ '\\n' }}"
    "{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
OWN_HEADER = "<assistant>"  # opens an answer
# Matches the header's last character. A token must end there, because a prompt does.
OWN_HEADER_END = r"(?<=<assistant)>"


@dataclass
class Chat:
    """Holds what a template is given."""

    messages: Messages
    tools: list[Json] | None = None
    is_prompt: bool = False  # if true, the text ends with the header of the answer that is to be sampled
    thinking: bool | None = None  # whether that answer may start by thinking; None leaves it to the template


@dataclass
class Template:
    """Turns chats into text with one tokenizer's template."""

    tokenizer_name: str
    source: str
    special_tokens: dict[str, str]  # bos_token and the like
    today: date  # some templates print it

    def render(self, chat: Chat) -> str:
        switches = {} if chat.thinking is None else {"enable_thinking": chat.thinking}
        try:
            return compile_template(self.source).render(
                messages=chat.messages,
                tools=chat.tools,
                documents=None,
                add_generation_prompt=chat.is_prompt,
                strftime_now=self.today.strftime,
                **self.special_tokens,
                **switches,
            )
        except Exception as error:  # a template is a program, and can fail as any program does
            cure = "Give it the roles, and the order of turns, that it expects."
            raise self.error(f"failed: {error}", cure) from None

    def error(self, problem: str, cure: str) -> UserError:
        return UserError(f"the chat template of {self.tokenizer_name} {problem}.\n{cure}")


@lru_cache(maxsize=8)
def compile_template(source: str) -> "jinja2.Template":
    """Compiles a template with the options and helpers of transformers. It comes from the hub, so it is sandboxed."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = to_json
    sandbox.globals["raise_exception"] = raise_exception

    # {% generation %} is transformers' own tag around answers. It writes nothing, so an `if true` can replace it.
    source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
    source = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)
    return sandbox.from_string(source)


def to_json(value: object, **options: Any) -> str:
    options.setdefault("ensure_ascii", False)
    return json.dumps(value, **options)


def raise_exception(message: str) -> NoReturn:
    raise ValueError(message)
