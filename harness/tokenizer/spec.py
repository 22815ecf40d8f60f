"""Reads and edits a "spec": the contents of a tokenizer.json, as the `tokenizers` library writes it."""

from pathlib import Path

import tokenizers

from harness.errors import UserError
from harness.files import Json

# Patterns that split text into words before it is tokenized.
GPT2_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# BLOOM's split, which llama.cpp knows. It cuts at white space and sentence punctuation, never at a combining mark.
BLOOM_PATTERN = r" ?[^(\s|.,!?…。，、।۔،)]+"

BYTE_FALLBACK_TOKEN = r"<0x[0-9A-F]{2}>"  # how SentencePiece writes a byte of a character that it has no token for


def byte_level_alphabet() -> dict[str, int]:
    """Returns the byte that each character stands for in a byte-level vocabulary, which writes bytes as GPT-2 did."""
    visible = list(range(33, 127))  # printable ASCII
    visible += [byte for byte in range(161, 256) if byte != 173]  # printable Latin-1, but for the soft hyphen
    invisible = [byte for byte in range(256) if byte not in visible]
    alphabet = {chr(byte): byte for byte in visible}
    for i, byte in enumerate(invisible):
        alphabet[chr(256 + i)] = byte
    return alphabet


BYTE_OF = byte_level_alphabet()


def read_spec(path: Path) -> str:
    """Returns the text of a tokenizer.json, after checking that it is one."""
    try:
        spec = path.read_text("utf-8-sig")
        tokenizers.Tokenizer.from_str(spec)
    except FileNotFoundError:
        cure = "If it has an older kind of tokenizer, transformers' AutoTokenizer and save_pretrained write one."
        raise UserError(f"{path.parent} has no {path.name}.\n{cure}") from None
    except Exception as error:  # the library raises nothing more specific
        raise UserError(f"{path} is not a tokenizer.json ({error}).\nGive a file that `tokenizers` saved.") from None
    return spec


def parse_spec(spec: str) -> tokenizers.Tokenizer:
    """Returns the library's tokenizer for a spec, set never to truncate or pad."""
    backend = tokenizers.Tokenizer.from_str(spec)
    backend.no_truncation()
    backend.no_padding()
    return backend


def is_byte_level_bpe(spec: Json) -> bool:
    return spec["model"].get("type") == "BPE" and "ByteLevel" in str(spec["pre_tokenizer"])


def merges_of(model: Json) -> list[tuple[str, str]]:
    """Returns a BPE model's merges as pairs. A file may hold each as a list, or as one string with a space in it."""
    merges = []
    for merge in model.get("merges", []):
        left, right = merge.split(" ") if isinstance(merge, str) else merge
        merges.append((left, right))
    return merges


def steps_of(pre_tokenizer: Json) -> list[Json]:
    """Returns the steps of a pre-tokenizer, which is either a sequence of them or a single one."""
    return pre_tokenizer.get("pretokenizers", [pre_tokenizer])


def split_step(pattern: str, behavior: str) -> Json:
    """Returns a pre-tokenizer step that splits text at a regular expression."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def with_marks_as_letters(pattern: str) -> str:
    """Returns a split pattern in GPT-2's manner, changed to keep combining marks with their letters."""
    pattern = pattern.replace(r"\p{L}+", r"[\p{L}\p{M}]+")
    return pattern.replace(r"\s\p{L}", r"\s\p{L}\p{M}")
