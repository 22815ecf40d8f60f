"""Released names of the tokenizers."""

from pathlib import Path

from harness.tokenizer import Tokenizer, fix_surrogates
from harness.tokenizer.published import read_published, read_spec  # noqa: F401
from harness.tokenizer.vocabularies import kind_of

mend = fix_surrogates


def check_tokenizer(name: str | None) -> None:
    kind_of(name)


def from_file(path: Path) -> Tokenizer:
    return Tokenizer(**read_published(path))
