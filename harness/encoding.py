"""Turns a file's bytes into text with plain newlines. A file is UTF-8, or else what the user or chardet says it is."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

from harness.errors import UserError, note

CANDIDATES = (  # what chardet may answer; the rest of its list wins only by chance, on a few words
    "utf-8 utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252 iso8859-15 mac-roman cp850 cp1250 iso8859-2 "
    "cp1251 koi8-r cp1253 cp1254 cp1255 cp1256 cp1257 cp874 gb18030 big5 cp932 euc-jp iso2022_jp cp949"
)
SURE = 0.2  # the least confidence at which chardet's guess is used
# A few accents never reach that, so Windows' cp1252 wins if it is this near the best guess. A Central European or
# Turkish file with few letters of its own therefore needs --encoding.
NEAR_TIE = 0.02
WIDE_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)  # UTF-32-LE's starts as UTF-16-LE's
CONTROLS = re.compile(rb"[\0-\6\x0e-\x19][^\0]|\x1b\$")  # a few of these mean UTF-16 or 32, ISO 2022 or binary data


class Unusable(UserError):
    """A file holds no text to read. That is an error if the user named it; if it lay in a folder, it is left out."""


def check_encoding(encoding: str | None) -> None:
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise UserError(f"unknown encoding {encoding}.\nGive one of Python's, such as cp874, gbk or cp1251.") from None


def utf8_share(chunk: bytes) -> float:
    """Returns the share of the characters beyond ASCII that are valid UTF-8."""
    valid, _ = codecs.utf_8_decode(chunk, "ignore")  # unlike bytes.decode, this forgives a last character cut in two
    all_characters, _ = codecs.utf_8_decode(chunk, "replace")
    plain = len(valid.encode("ascii", "ignore"))
    return (len(valid) - plain) / max(1, len(all_characters) - plain)


def is_wide(chunk: bytes) -> bool:
    """Returns whether the bytes look like UTF-16 or UTF-32, or other data that is not built on ASCII."""
    return chunk.startswith(WIDE_BOMS) or len(CONTROLS.findall(chunk[:4096])) > 2


def is_wide_encoding(encoding: str) -> bool:
    return is_wide("wide".encode(encoding))


def choose_encoding(chunk: bytes, name: str, given: str | None, tell: Callable[[str], None]) -> str:
    """Returns a file's encoding. `given` is passed over where it cannot be right, so a folder may mix old and new."""
    if not is_wide(chunk) and utf8_share(chunk) >= 0.5:
        return "utf-8"
    if given and not chunk.startswith(WIDE_BOMS) and (not is_wide(chunk) or is_wide_encoding(given)):
        return given

    import chardet

    if not is_wide(chunk):  # lines of plain ASCII would drown the evidence
        chunk = b"\n".join(line for line in chunk.splitlines() if not line.isascii())
    guesses = chardet.detect_all(chunk, ignore_threshold=True, compat_names=False, include_encodings=CANDIDATES.split())
    best = guesses[0]["confidence"]
    near_ties = [guess["encoding"] for guess in guesses if guess["confidence"] >= best - NEAR_TIE]
    encoding = "cp1252" if "cp1252" in near_ties else near_ties[0]
    if not encoding:
        raise Unusable(f"{name} is not text but binary data.\nUnpack or convert it. If it is text, give --encoding.")
    if best < SURE and encoding != "cp1252":
        raise UserError(f"{name} is not UTF-8; it may be {encoding}.\nName it with --encoding, or save it as UTF-8.")
    if best < 1 and encoding != "utf-8":  # a byte order mark is no guess
        tell(f"{name} is not UTF-8; read as {encoding} (--encoding overrides)")
    return encoding


def decode(chunks: Iterator[bytes], name: str, given: str | None, tell: Callable[[str], None]) -> Iterator[str]:
    """Yields a file's text, without a BOM, NULs or carriage returns. Notes on guesses and damage go to `tell`.

    The decoders are those of io.TextIOWrapper. But that needs the encoding at once, and a stream may be ASCII for
    gigabytes before it shows its own. So the first chunk that is not ASCII decides it.
    """
    head = next(chunks, b"")
    chunks = chain([head], chunks)
    if given and is_wide_encoding(given) and head.isascii() and not CONTROLS.search(head):
        given = None  # this file is plain text, so the name was meant for others in its folder

    encoding = given or "ascii"
    is_decided = False
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for index, chunk in enumerate(chain(chunks, [b""])):  # the empty chunk flushes both decoders
        if not is_decided and (not chunk.isascii() or (index == 0 and is_wide(chunk))):
            if not chunk[-1:].isascii():  # a character may be cut in two
                chunk += next(chunks, b"")
            encoding = choose_encoding(chunk, name, given, tell)
            is_decided = True
            decoder = codecs.getincrementaldecoder(encoding)("replace" if given else "strict")
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeError:
            cure = f"Name its encoding with --encoding. If a few bytes are damaged, --encoding={encoding} replaces them"
            raise UserError(f"{name} has bytes that are not {encoding}.\n{cure}.") from None

        damaged = text.count("\ufffd") - chunk.count("\ufffd".encode()) if given else 0
        has_utf8 = encoding == "cp1252" and utf8_share(chunk) > 0.2  # cp1252 takes nearly any bytes
        if has_utf8 or damaged > 4 + len(text) // 500:
            raise UserError(f"{name} is not all {encoding} text.\nGive another --encoding, or save it all as UTF-8.")
        if damaged > 0:
            tell(f"warning: {name} has bytes that are not {encoding}; each reads as U+FFFD")

        text = newlines.decode(text.replace("\0", ""), final=not chunk)
        if index == 0:
            text = text.lstrip("\ufeff")
        if text:
            yield text


def read_text_file(path: Path, encoding: str | None) -> str:
    check_encoding(encoding)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.\nCheck the path and its permissions.") from None
    return "".join(decode(iter([content]), str(path), encoding, note))
