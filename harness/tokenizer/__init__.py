"""Turns text into token ids and back. Every kind of tokenizer is one `tokenizer.json`, plus its special tokens' ids.

Start with core.py, which holds the `Tokenizer`. vocabularies.py makes one from its name, loading.py reads one from
files, and chat.py encodes conversations with one.
"""

from harness.tokenizer.core import INFO, Tokenizer
from harness.tokenizer.loading import HUB_FILES, load_tokenizer
from harness.tokenizer.spec import BYTE_OF
from harness.tokenizer.text import PIECE, cut_text, fix_surrogates

__all__ = ["BYTE_OF", "HUB_FILES", "INFO", "PIECE", "Tokenizer", "cut_text", "fix_surrogates", "load_tokenizer"]
