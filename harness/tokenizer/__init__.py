"""Turns text into token ids and back. Every kind of tokenizer is one `tokenizer.json`, plus its special tokens' ids.

The tokenizer:
    core.py          the `Tokenizer`, which encodes, decodes and saves itself; start here
    encoders.py      encodes batches on every core
    text.py          repairs and cuts text before it is encoded
    spec.py          reads and edits the contents of a tokenizer.json

Making one:
    vocabularies.py  makes one from its name
    training.py      trains a new vocabulary
    loading.py       reads a saved or a published one
    ranks.py         converts tiktoken's
    extending.py     adds tokens, for --extend_vocab
    trimming.py      drops the tokens that a model has no row for
    splits.py        the ways of splitting text that llama.cpp knows

Chats:
    chat.py          turns conversations into ids and a loss mask
    template.py      runs a chat template, and holds our own
    layout.py        finds where a template puts each answer
    rows.py          fits a long chat into rows
"""

from harness.tokenizer.core import INFO, Tokenizer
from harness.tokenizer.loading import HUB_FILES, load_tokenizer
from harness.tokenizer.spec import BYTE_OF
from harness.tokenizer.text import PIECE, cut_text, fix_surrogates

__all__ = ["BYTE_OF", "HUB_FILES", "INFO", "PIECE", "Tokenizer", "cut_text", "fix_surrogates", "load_tokenizer"]
