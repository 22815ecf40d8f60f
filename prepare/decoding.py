"""From bytes to text with plain newlines, a chunk at a time. A wrong guess would train on mojibake, so guess little."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from itertools import chain

from harness.errors import UserError

BOMS = {  # UTF-32 first: its little-endian mark starts like UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
CONTROLS = bytes([*range(7), *range(14, 26), *range(28, 32)])  # rare in text, and a tenth of random bytes
NOT_TEXT = {
    b"%PDF-": "a PDF",
    b"{\\rtf": "an RTF document",
    b"PK\x03\x04": "a zip archive or an Office file",
    b"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the real file)",
}
CP1252 = "".join(bytes([byte]).decode("cp1252", "ignore") or "\ufffd" for byte in range(256))
PUNCTUATION = "\xa0\xad«»‹›‘’“”„–—…•·´°€£"
ALPHABETS = ["àâæçéèêëîïôœùûüÿ", "àáâãçéêíóôõú", "àèéìíòóù", "åäæéöø", "áæðéíóöøúýþ", "äöõüšž"]
IMPOSTORS = set("ãðìõøûýþšž")  # what the letters of Czech, Turkish, Hungarian or Romanian become in cp1252
SYMBOL_INSIDE = re.compile("[a-z][¡-©¬¯±-³¶¸¹¼-¿×÷ƒ‚†‡ˆ‰˜ŠŽŒŸ\ufffd]+[a-z]")  # and of Polish, MacRoman or DOS text

Tell = Callable[[str], None]


class Unusable(UserError):
    """A file that holds no corpus: an error if the user named it, and left out if it only lay in a folder."""


def check_encoding(encoding: str | None) -> None:
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise UserError(f"unknown encoding {encoding}.\nGive one of Python's, such as cp874, gbk or cp1251.") from None


def choose_encoding(head: bytes, name: str, given: str | None, tell: Tell) -> str | None:
    """The encoding that a file's first bytes or the user declare. None leaves it to guessing."""
    if marked := next((wide for bom, wide in BOMS.items() if head.startswith(bom)), None):
        return marked
    given = None if given is None or head.startswith(codecs.BOM_UTF8) else codecs.lookup(given).name
    if given and given.startswith(("utf-16", "utf-32")):
        return given if given.endswith("e") else wide_encoding(head) or f"{given}-le"
    if wide := wide_encoding(head):
        tell(f"{name} has no byte order mark; read as {wide} (--encoding overrides)")
        return wide
    refuse_binary(head, name)
    if given is None and re.search(rb"\x1b\$[@B()]", head):  # ISO-2022 is seven bits wide, so it passes as UTF-8
        raise unknown_encoding(head, name)
    if given and not given.startswith("utf-8"):  # one folder may hold both, and no legacy text passes this by chance
        text, used = codecs.utf_8_decode(head, "ignore", False)
        if count_non_ascii(text) >= 20 and len(text.encode()) == used:
            tell(f"{name} is plainly UTF-8; read as that, not as {given}")
            return None
    return given


def decode(chunks: Iterator[bytes], name: str, encoding: str | None, tell: Tell) -> Iterator[str]:
    """A file's text, without a BOM, NULs or carriage returns. `tell` hears of guesses and damage."""
    head = next(chunks, b"")
    encoding = choose_encoding(head, name, encoding, tell)
    decoder = Declared(name, encoding, tell) if encoding else Guessing(name, tell)
    newlines, started = io.IncrementalNewlineDecoder(None, translate=True), False
    for chunk in chain([head], chunks, [b""]):
        text = decoder.decode(chunk)
        text = newlines.decode(text.replace("\0", "") if b"\0" in chunk else text, final=not chunk)
        if text := text if started else text.lstrip("\ufeff"):
            started = True
            yield text


def count_controls(data: bytes) -> int:
    return len(data) - len(data.translate(None, CONTROLS))


def wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32 without a mark: full of control bytes, and clean text when read the right way round."""
    if count_controls(head) * 100 <= len(head):
        return None
    scores = {}
    for encoding in BOMS.values():
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(head)
        except UnicodeDecodeError:
            continue
        one_script = len({ord(char) >> 8 for char in text}) == 1
        if not count_controls(text.encode()) and (one_script or re.search("[ \r\n，。]", text)):
            scores[encoding] = (len(re.findall("[ -~\r\n，。]", text)), one_script)
    return max(scores, key=scores.__getitem__, default=None)


def refuse_binary(head: bytes, name: str) -> None:
    kind = next((kind for magic, kind in NOT_TEXT.items() if head.startswith(magic)), None)
    body = head.rstrip(b"\0") or head  # a crash can leave zeros at the end of a text
    if not kind and head[257:262] == b"ustar":
        kind = "a tar archive"
    if not kind and count_controls(body) > 2 + len(body) // 100:
        kind = "binary data"
    if kind:
        raise Unusable(f"{name} is not text but {kind}.\nUnpack or convert it to text, JSONL, JSON, CSV or Parquet.")


def unknown_encoding(sample: bytes, name: str, guess: str | None = None) -> UserError:
    from charset_normalizer import from_bytes

    if not guess and (best := from_bytes(sample[: sample.rfind(b"\n") + 1] or sample).best()):
        guess = best.encoding
    hint = f"; it may be {guess}" if guess else ""
    return UserError(
        f"{name} is not UTF-8, Latin-1 or cp1252{hint}.\n"
        "Name it with --encoding (cp874 for Thai, gbk, big5, shift_jis, cp1251, mac_roman...), or save it as UTF-8."
    )


def count_non_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))


class Declared:
    """An encoding that the user or a BOM gave. A few bytes that do not fit are damage; many mean it is wrong."""

    def __init__(self, name: str, encoding: str, tell: Tell) -> None:
        self.name, self.encoding, self.tell = name, encoding, tell
        self.decoder = codecs.getincrementaldecoder(encoding)()
        self.wide, self.good = len("aa".encode(encoding)) - len("a".encode(encoding)) > 1, 0

    def decode(self, chunk: bytes) -> str:
        state, self.decoder.errors = self.decoder.getstate(), "strict"
        try:
            text, bad = self.decoder.decode(chunk, final=not chunk), 0
        except UnicodeDecodeError:
            self.decoder.setstate(state)
            self.decoder.errors = "replace"
            text = self.decoder.decode(chunk, final=not chunk)
            bad = text.count("\ufffd")
        good = (len(text) if self.wide else count_non_ascii(text)) - bad
        if bad * 20 > good + min(self.good, 1000):
            raise UserError(f"{self.name} is not {self.encoding} text.\nGive another --encoding, or leave it unset.")
        if bad:
            self.tell(f"warning: {self.name} has bytes that are not {self.encoding}; each reads as U+FFFD")
        self.good += good
        return text


class Guessing:
    """UTF-8 wherever the bytes are UTF-8. Each other chunk is judged alone, so late or mixed accents come out right."""

    def __init__(self, name: str, tell: Tell) -> None:
        self.name, self.tell = name, tell
        self.rest = b""  # the start of a character that the next chunk completes
        self.was_utf8 = False  # did the last chunk that went beyond ASCII do so in UTF-8?
        self.western = False  # settled, on enough words

    def decode(self, chunk: bytes) -> str:
        data = self.rest + chunk
        try:
            text, used = codecs.utf_8_decode(data, "strict", not chunk)
            self.was_utf8 |= not text.isascii()
        except UnicodeDecodeError:
            text, used = codecs.utf_8_decode(data, "ignore", not chunk)
            text = self.repair(data[:used], good=count_non_ascii(text), bad=used - len(text.encode()))
        self.rest = data[used:]
        return text

    def repair(self, data: bytes, good: int, bad: int) -> str:
        """`good` counts the characters beyond ASCII that are valid UTF-8, and `bad` the bytes that are not."""
        mended, surrogates = re.subn(rb"\xed[\xa0-\xbf][\x80-\xbf]", "\ufffd".encode(), data)
        if bad <= 3 * surrogates or (bad <= 4 and (self.was_utf8 or good >= bad)):
            return self.damaged(mended)

        # Files joined end to end may mix encodings. But "é", a no-break space and "»" in cp1252 are valid UTF-8 too.
        lines = data.splitlines(keepends=True) if good else [data]
        utf8 = {line for line in lines if not line.isascii() and is_utf8(line)}
        if good * 4 < bad and not re.search(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80", b"".join(utf8)):
            utf8 = set()
        if b"\xbd" in data and any(re.search(rb"\xbd(?:u[a-z]|il)", line) for line in lines if line not in utf8):
            raise unknown_encoding(data, self.name, "iso8859_15")  # its "œ" is cp1252's "½", and little else differs
        if not self.western:
            words = set(as_cp1252(b"".join(line for line in lines if line not in utf8)).split())
            accented = [word for word in words if not word.isascii()]
            if not looks_western(accented):
                if good >= 5 * bad:
                    return self.damaged(mended)
                raise unknown_encoding(data, self.name)
            self.western = len(accented) >= 100
        self.was_utf8 = bool(utf8)
        self.tell(f"{self.name} is not UTF-8; read as cp1252, which includes Latin-1 (--encoding overrides)")
        return "".join(line.decode() if line in utf8 else as_cp1252(line) for line in lines)

    def damaged(self, data: bytes) -> str:
        self.tell(f"warning: {self.name} has bytes that are not UTF-8; each reads as U+FFFD")
        return data.decode(errors="replace")


def is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def as_cp1252(data: bytes) -> str:
    return codecs.charmap_decode(data, "strict", CP1252)[0]


def looks_western(words: list[str]) -> bool:
    """Whether these distinct words, each with a character beyond ASCII, were rightly read as cp1252."""
    odd = f"[^\0-\x7f{PUNCTUATION}]"
    runs = sum(len(run) for word in words for run in re.findall(f"{odd}{{3,}}", word) if len(set(run)) > 1)
    if runs > 0.3 * sum(map(count_non_ascii, words)):  # another script: hardly any ASCII letters in its words
        return False
    slack = 0.04 * len(words)
    symbols_inside = sum(bool(SYMBOL_INSIDE.search(word)) for word in words)
    letters = [{char for char in word.lower() if char.isalpha() and not char.isascii()} for word in words]
    foreign = min(sum(not used <= set(alphabet) for used in letters) for alphabet in ALPHABETS)
    impostors = sum(bool(used & IMPOSTORS) for used in letters)
    return symbols_inside <= slack + (len(words) > 10) and min(foreign, impostors) <= slack + 2
