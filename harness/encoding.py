"""From a file's bytes to text with plain newlines. A file is UTF-8, or else what the user or chardet says it is."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

from harness.errors import UserError, note

CONTROLS = bytes([*range(7), *range(14, 26), *range(28, 32)])  # rare in text, and a tenth of random bytes
IN_USE = (  # what chardet may answer; the rest of its list wins only by chance, on a few words
    "utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252 iso8859-15 mac-roman cp850 cp1250 iso8859-2 cp1251 "
    "koi8-r cp1253 cp1254 cp1255 cp1256 cp1257 cp874 gb18030 big5 cp932 euc-jp iso2022_jp cp949"
)
MOJIBAKE = re.compile(rb"\xc3[\x80-\xbf]|\xe2\x80")  # how UTF-8 writes Western accents and quote marks
SURE, TIE = 0.2, 0.02  # of chardet's confidence: enough to go by, and so near the best that cp1252 is likelier


class Unusable(UserError):
    """A file that holds no text to read: an error if the user named it, and left out if it only lay in a folder."""


def check_encoding(encoding: str | None) -> None:
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise UserError(f"unknown encoding {encoding}.\nGive one of Python's, such as cp874, gbk or cp1251.") from None


def is_binary(data: bytes) -> bool:
    data = data.rstrip(b"\0") or data  # a crash can leave zeros at the end of a text
    return len(data) - len(data.translate(None, CONTROLS)) > 2 + len(data) // 100


def count_non_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))


def utf8_counts(data: bytes) -> tuple[int, int]:
    """The characters beyond ASCII that are valid UTF-8, and the places that are not."""
    text = codecs.utf_8_decode(data, "replace", False)[0]
    bad = text.count("\ufffd") - data.count("\ufffd".encode())
    return count_non_ascii(text) - bad, bad


def guess_encoding(piece: bytes, name: str, tell: Callable[[str], None]) -> str:
    import chardet

    if b"\0" not in piece and not disguised(piece):  # lines of plain ASCII would only drown the evidence
        piece = b"\n".join(line for line in piece.splitlines() if not line.isascii())
    guesses = chardet.detect_all(piece, ignore_threshold=True, compat_names=False, include_encodings=IN_USE.split())
    scores = {guess["encoding"]: guess["confidence"] for guess in guesses}
    best = guesses[0]["encoding"]
    if not best or is_binary(piece.decode(best, "ignore").encode()):
        raise Unusable(f"{name} is not text but binary data.\nUnpack or convert it. If it is text, give --encoding.")
    if scores.get("cp1252", -1) + TIE >= scores[best]:
        best = "cp1252"
    elif scores[best] < SURE:
        raise UserError(f"{name} is not UTF-8; it may be {best}.\nName it with --encoding, or save the file as UTF-8.")
    if scores[best] < 1:  # a byte order mark is no guess
        tell(f"{name} is not UTF-8; read as {best} (--encoding overrides)")
    return best


def choose_encoding(piece: bytes, name: str, given: str | None, tell: Callable[[str], None]) -> str:
    """Judged by the first piece that is not ASCII. One folder may hold both old files and UTF-8 ones."""
    good, bad = utf8_counts(piece)
    if piece.startswith(codecs.BOM_UTF8) or (good >= 20 and not bad and not is_binary(piece)):
        return "utf-8"
    if given and not piece.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        return {"utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(given := codecs.lookup(given).name, given)
    damaged_at_most = bad <= min(good, 4) or 5 * bad <= good
    return "utf-8" if damaged_at_most and not disguised(piece) else guess_encoding(piece, name, tell)


def disguised(data: bytes) -> bool:
    """UTF-16, ISO-2022 and binary data can all pass for ASCII."""
    return is_binary(data) or (b"\x1b" in data and re.search(rb"\x1b\$[@B()]", data) is not None)


def decode(chunks: Iterator[bytes], name: str, encoding: str | None, tell: Callable[[str], None]) -> Iterator[str]:
    """A file's text, without a BOM, NULs or carriage returns. `tell` hears of guesses and damage."""
    chosen, decoder = None, codecs.getincrementaldecoder("ascii")()
    newlines, started = io.IncrementalNewlineDecoder(None, translate=True), False
    for chunk in chain(chunks, [b""]):
        if not chosen and (not chunk.isascii() or (not started and (encoding or disguised(chunk)))):
            chosen = choose_encoding(chunk, name, encoding, tell)
            decoder = codecs.getincrementaldecoder(chosen)("replace")
        text = decoder.decode(chunk, final=not chunk)
        if "\ufffd" in text and (bad := text.count("\ufffd") - chunk.count("\ufffd".encode())) > 0:
            if bad > 4 and 6 * bad > count_non_ascii(text):
                raise UserError(f"{name} is not all {chosen} text.\nGive another --encoding, or save it in just one.")
            tell(f"warning: {name} has bytes that are not {chosen}; each reads as U+FFFD")
        if chosen == "cp1252" and len(MOJIBAKE.findall(chunk)) >= 10:
            raise UserError(f"{name} is partly UTF-8 and partly not.\nConvert the files before you join them.")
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
