"""From a file's bytes to text with plain newlines. A file is UTF-8, or else what the user or chardet says it is."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

from harness.errors import UserError, note

IN_USE = (  # what chardet may answer; the rest of its list wins only by chance, on a few words
    "utf-8 utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252 iso8859-15 mac-roman cp850 cp1250 iso8859-2 "
    "cp1251 koi8-r cp1253 cp1254 cp1255 cp1256 cp1257 cp874 gb18030 big5 cp932 euc-jp iso2022_jp cp949"
)
SURE, PRIOR = 0.2, 0.02  # of chardet's confidence: enough to go by, and the head start of cp1252, by far the commonest


class Unusable(UserError):
    """A file that holds no text to read: an error if the user named it, and left out if it only lay in a folder."""


def check_encoding(encoding: str | None) -> None:
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise UserError(f"unknown encoding {encoding}.\nGive one of Python's, such as cp874, gbk or cp1251.") from None


def count_non_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))


def utf8_lead(data: bytes) -> int:
    """The characters beyond ASCII that are valid UTF-8, less the places that are not."""
    sound, whole = (codecs.utf_8_decode(data, errors)[0] for errors in ("ignore", "replace"))
    return count_non_ascii(sound) - (len(whole) - len(sound))


def has_controls(data: bytes) -> bool:
    """As UTF-16 and binary data have. A text may have a stray one, and a crash can leave zeros at its end."""
    return len(re.findall(rb"[\0-\6\x0e-\x19]", data.rstrip(b"\0"))) > 2


def choose_encoding(piece: bytes, name: str, given: str | None, tell: Callable[[str], None]) -> str:
    """By the first piece that is not plain ASCII. UTF-8 comes first: it may be damaged, or lie among older files."""
    if not has_controls(piece) and not piece.isascii() and utf8_lead(piece) >= 0:
        return "utf-8"
    if given and not piece.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        return {"utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(given := codecs.lookup(given).name, given)
    import chardet

    if not has_controls(piece):  # lines of plain ASCII would only drown the evidence
        piece = b"\n".join(line for line in piece.splitlines() if not line.isascii()) or piece
    guesses = chardet.detect_all(piece, ignore_threshold=True, compat_names=False, include_encodings=IN_USE.split())
    best = max(guesses, key=lambda guess: guess["confidence"] + PRIOR * (guess["encoding"] == "cp1252"))
    if not (found := best["encoding"]):
        raise Unusable(f"{name} is not text but binary data.\nUnpack or convert it. If it is text, give --encoding.")
    if best["confidence"] < SURE and found not in ("cp1252", "utf-8"):
        raise UserError(f"{name} is not UTF-8; it may be {found}.\nName it with --encoding, or save it as UTF-8.")
    if best["confidence"] < 1 and found != "utf-8":  # a byte order mark is no guess
        tell(f"{name} is not UTF-8; read as {found} (--encoding overrides)")
    return found


def decode(chunks: Iterator[bytes], name: str, encoding: str | None, tell: Callable[[str], None]) -> Iterator[str]:
    """A file's text, without a BOM, NULs or carriage returns. `tell` hears of guesses and damage."""
    chosen, decoder = None, codecs.getincrementaldecoder("ascii")()
    newlines, started = io.IncrementalNewlineDecoder(None, translate=True), False
    for chunk in chain(chunks, [b""]):
        if not chosen and (not chunk.isascii() or (not started and (has_controls(chunk) or b"\x1b$" in chunk))):
            chosen = choose_encoding(chunk, name, encoding, tell)
            decoder = codecs.getincrementaldecoder(chosen)("replace")
        text = decoder.decode(chunk, final=not chunk)
        bad = text.count("\ufffd") - chunk.count("\ufffd".encode()) if "\ufffd" in text else 0
        if (bad > 4 and 6 * bad > count_non_ascii(text)) or (chosen == "cp1252" and utf8_lead(chunk) > 9):
            raise UserError(f"{name} is not all {chosen} text.\nGive another --encoding, or save it all as UTF-8.")
        if bad > 0:
            tell(f"warning: {name} has bytes that are not {chosen}; each reads as U+FFFD")
        text = newlines.decode(text.replace("\0", "") if b"\0" in chunk else text, final=not chunk)
        if text := text if started else text.lstrip("\ufeff"):
            started = True
            yield text


def read_text_file(path: Path, encoding: str | None) -> str:
    check_encoding(encoding)
    try:
        return "".join(decode(iter([path.read_bytes()]), str(path), encoding, note))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.\nCheck the path and its permissions.") from None
