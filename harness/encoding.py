"""Turns a file's bytes into text with plain newlines. A file is UTF-8, or else what the user or chardet says it is."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

from harness.errors import UserError, note

COMMON_ENCODINGS = (  # what chardet may answer; the rest of its list wins only by chance, on a few words
    "utf-8 utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252 iso8859-15 mac-roman cp850 cp1250 iso8859-2 "
    "cp1251 koi8-r cp1253 cp1254 cp1255 cp1256 cp1257 cp874 gb18030 big5 cp932 euc-jp iso2022_jp cp949"
)
MIN_CONFIDENCE = 0.2  # a guess of chardet's below this is not acted on
CP1252_BONUS = 0.02  # added to the confidence of cp1252, which is by far the commonest
WIDE_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)  # UTF-32-LE's starts as UTF-16-LE's
ISO_2022_ESCAPE = b"\x1b$"  # that encoding writes Japanese in ASCII's bytes
REPLACEMENT = "\ufffd"  # what a byte that cannot be decoded reads as


class Unusable(UserError):
    """A file holds no text to read. That is an error if the user named it; if it lay in a folder, it is left out."""


def check_encoding(encoding: str | None) -> None:
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise UserError(f"unknown encoding {encoding}.\nGive one of Python's, such as cp874, gbk or cp1251.") from None


def count_non_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))


def utf8_score(data: bytes) -> int:
    """Returns the number of valid UTF-8 characters beyond ASCII, less the number of invalid sequences."""
    valid, _ = codecs.utf_8_decode(data, "ignore")  # unlike bytes.decode, this forgives a last character cut in two
    with_replacements, _ = codecs.utf_8_decode(data, "replace")
    invalid = len(with_replacements) - len(valid)
    return count_non_ascii(valid) - invalid


def has_controls(data: bytes) -> bool:
    """Returns whether there are several control bytes, as in UTF-16 or binary data. A text may have a stray one."""
    data = data.rstrip(b"\0")  # a crash can leave zeros at the end of a text
    return len(re.findall(rb"[\0-\6\x0e-\x19]", data)) > 2


def reads_as_ascii(chunk: bytes, at_start: bool) -> bool:
    """Returns whether the chunk can be decoded before the file's encoding is known."""
    if not chunk.isascii():
        return False
    if at_start:  # UTF-16 and ISO 2022 can consist of ASCII's bytes alone
        return not has_controls(chunk) and ISO_2022_ESCAPE not in chunk
    return True


def choose_encoding(chunk: bytes, name: str, given: str | None, tell: Callable[[str], None]) -> str:
    """Returns a file's encoding, judged by its first chunk that is not plain ASCII.

    UTF-8 wins even over the `given` encoding, since such a file may be damaged, or lie among older ones.
    """
    may_be_utf8 = not chunk.isascii() and not has_controls(chunk)
    if may_be_utf8 and utf8_score(chunk) >= 0:
        return "utf-8"
    if not given or chunk.startswith(WIDE_BOMS):
        return detect_encoding(chunk, name, tell)
    encoding = codecs.lookup(given).name
    if encoding in ("utf-16", "utf-32"):  # these decoders need a byte order mark, and there is none
        return f"{encoding}-le"
    return encoding


def detect_encoding(chunk: bytes, name: str, tell: Callable[[str], None]) -> str:
    """Returns chardet's best guess, or raises if it is unsure."""
    import chardet

    if not has_controls(chunk):  # lines of plain ASCII would only drown the evidence
        evidence = [line for line in chunk.splitlines() if not line.isascii()]
        chunk = b"\n".join(evidence) or chunk
    candidates = COMMON_ENCODINGS.split()
    guesses = chardet.detect_all(chunk, ignore_threshold=True, compat_names=False, include_encodings=candidates)
    bonus: dict[str | None, float] = {"cp1252": CP1252_BONUS}
    best = max(guesses, key=lambda guess: guess["confidence"] + bonus.get(guess["encoding"], 0))

    encoding = best["encoding"]
    if not encoding:
        raise Unusable(f"{name} is not text but binary data.\nUnpack or convert it. If it is text, give --encoding.")
    if best["confidence"] < MIN_CONFIDENCE and encoding not in ("cp1252", "utf-8"):
        raise UserError(f"{name} is not UTF-8; it may be {encoding}.\nName it with --encoding, or save it as UTF-8.")
    if best["confidence"] < 1 and encoding != "utf-8":  # a byte order mark is no guess
        tell(f"{name} is not UTF-8; read as {encoding} (--encoding overrides)")
    return encoding


def check_decoded(chunk: bytes, text: str, name: str, encoding: str | None, tell: Callable[[str], None]) -> None:
    """Warns if a few of the chunk's bytes were damaged, and raises if much of it is in another encoding."""
    damaged = 0
    if REPLACEMENT in text:
        damaged = text.count(REPLACEMENT) - chunk.count(REPLACEMENT.encode())  # less those that the file really holds
    much_damage = damaged > 4 and 6 * damaged > count_non_ascii(text)
    misread_utf8 = encoding == "cp1252" and utf8_score(chunk) > 9  # cp1252 decodes nearly any bytes without damage
    if much_damage or misread_utf8:
        raise UserError(f"{name} is not all {encoding} text.\nGive another --encoding, or save it all as UTF-8.")
    if damaged > 0:
        tell(f"warning: {name} has bytes that are not {encoding}; each reads as U+FFFD")


def decode(chunks: Iterator[bytes], name: str, encoding: str | None, tell: Callable[[str], None]) -> Iterator[str]:
    """Yields a file's text, without a BOM, NULs or carriage returns. Notes on guesses and damage go to `tell`."""
    chosen = None
    decoder = codecs.getincrementaldecoder("ascii")()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    at_start = True
    for chunk in chain(chunks, [b""]):  # the empty chunk flushes both decoders
        if not chosen and not reads_as_ascii(chunk, at_start):
            chosen = choose_encoding(chunk, name, encoding, tell)
            decoder = codecs.getincrementaldecoder(chosen)("replace")
        text = decoder.decode(chunk, final=not chunk)
        check_decoded(chunk, text, name, chosen, tell)

        if b"\0" in chunk:  # bytes are faster to search than text
            text = text.replace("\0", "")
        text = newlines.decode(text, final=not chunk)
        if at_start:
            text = text.lstrip("\ufeff")
        if text:
            at_start = False
            yield text


def read_text_file(path: Path, encoding: str | None) -> str:
    check_encoding(encoding)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.\nCheck the path and its permissions.") from None
    return "".join(decode(iter([content]), str(path), encoding, note))
