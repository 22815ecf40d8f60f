"""Released names of the tokenizers."""

from pathlib import Path

from harness.tokenizer import Tokenizer, fix_surrogates
from harness.tokenizer.chat import Messages, chat_format
from harness.tokenizer.published import read_published, read_spec  # noqa: F401
from harness.tokenizer.vocabularies import kind_of

mend = fix_surrogates


def render_chat(tokenizer: Tokenizer, messages: Messages) -> tuple[list[int], list[bool]]:
    ids, mask = chat_format(tokenizer).encode([chat_format(tokenizer).render(messages)])[0]
    return ids.tolist(), mask.tolist()


def check_tokenizer(name: str | None) -> None:
    kind_of(name)


def from_file(path: Path) -> Tokenizer:
    return Tokenizer(**read_published(path))
