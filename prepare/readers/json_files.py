"""Reads JSON Lines, and JSON in any other layout, one record at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from harness.encoding import Unusable
from harness.errors import UserError
from prepare.readers.formats import HEAD, MAX_RECORD, TOO_LONG, Broken, Row, lines
from prepare.readers.text import Window

MAX_DEPTH = 100
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels"
DECODER = json.JSONDecoder(strict=False)  # lets a raw tab stand in a string
PADDING = " \t\x1a\x1e\ufeff\xa0"  # what may surround a line; joined files keep their BOMs
SPACE = re.compile(r"\s*(```\w*\s*)?")  # pasted JSON comes in a Markdown fence
CHAT_ARRAY = re.compile(  # one conversation, and not a list of records
    r'\[\s*\{(\s*"content"\s*:\s*"(?:[^"\\]|\\.)*+"\s*,)?\s*"(role|from)"\s*:\s*"(system|user|human)"'
)
LOOKAHEAD = 16  # this near the buffer's end, a number or a word such as `true` may have been cut in two


def too_deep(value: Any, levels: int = MAX_DEPTH) -> bool:
    """Returns whether a value has more than `levels` levels of objects and arrays."""
    if type(value) is dict:
        children: Iterable[Any] = value.values()
    elif type(value) is list:
        children = value
    else:
        return False
    if levels == 0:
        return True
    for child in children:  # noqa: SIM110 (a generator is slower, and this runs for every record)
        if type(child) in (dict, list) and too_deep(child, levels - 1):
            return True
    return False


def describe_error(error: Exception) -> str:
    """Returns what the decoder's error means, in words for the user."""
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return "not valid JSON (a number has too many digits)"
    if error.msg.startswith("Unterminated") or error.pos >= len(error.doc.rstrip()):
        return "not valid JSON (it ends in the middle of a record)"
    complaint = error.msg[0].lower() + error.msg[1:]
    following = error.doc[error.pos : error.pos + 20]
    return f"not valid JSON ({complaint} before {following!r})"


def parse_line(line: str) -> Any:
    """Returns the one value on a line, which may end in a comma, or else a Broken."""
    try:
        value, end = DECODER.raw_decode(line)
        if end < len(line) and line[end:] != ",":
            raise json.JSONDecodeError("Extra data", line, end)
    except (ValueError, RecursionError) as error:
        return Broken(describe_error(error))
    if len(line) > 2 * MAX_DEPTH and too_deep(value):  # each level takes two brackets
        return Broken(TOO_DEEP)
    return value


def is_json_lines(head: str) -> bool:
    """Returns whether a file starts as if it had one value a line, whatever it is called."""
    first_lines = [line for line in head.split("\n") if line.strip()][:3]
    if not first_lines:
        return False
    first = first_lines[0].strip()
    if first.startswith("["):  # a single such line is an array of records
        return len(first_lines) > 1 and isinstance(parse_line(first), list)
    if first.endswith(("{", "[")):
        return False
    objects = [line.strip() for line in first_lines if line.startswith("{")]
    return any(isinstance(parse_line(line), dict) for line in objects)


def json_rows(window: Window, name: str, named_lines: bool) -> Iterator[Row]:
    """Returns a file's values. `named_lines` says that its name suggests JSON Lines, which decides a doubtful case."""
    head = re.sub(r"\A```\w*", "", window.peek(HEAD))
    spans_lines = re.match(r"\s*(\[|\{\s*\n)", head)
    if is_json_lines(head) or (named_lines and not spans_lines):
        return json_lines(window)
    return JsonScanner(window, name).rows()


def json_lines(window: Window) -> Iterator[Row]:
    for number, line in enumerate(lines(window), 1):
        if isinstance(line, Broken):
            yield number, line
            continue
        line = line.strip(PADDING)
        if line and line[:3] != "```":
            yield number, parse_line(line)


class JsonScanner:
    """Reads values one after another, laid out in any way. An array at the top gives its elements, one at a time."""

    def __init__(self, window: Window, name: str) -> None:
        self.window = window
        self.name = name
        self.buffer = ""
        self.position = 0  # in the buffer
        self.line = 1  # of that position, in the file
        self.file_ended = False  # the buffer holds all that is left
        self.in_array = False
        self.after_value = False

    def rows(self) -> Iterator[Row]:
        while True:
            self.skip_punctuation()
            if self.file_ended and self.position == len(self.buffer):
                break
            decoded = self.decode_value()
            if decoded is None:
                self.read_more()
                continue
            value, end = decoded
            yield self.line, Broken(TOO_DEEP) if too_deep(value) else value
            self.move_to(end)
            self.after_value = True
        if self.in_array:
            raise self.error(self.line, "not valid JSON (the file ends inside an array, so it may be cut short)")

    def move_to(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def skip_punctuation(self) -> None:
        """Moves past white space, the commas between values, and the brackets of an array at the top."""
        while True:
            space = SPACE.match(self.buffer, self.position)
            if space and space.end() > self.position:
                self.move_to(space.end())
            char = self.buffer[self.position : self.position + 1]
            if char == "[" and not self.in_array:
                if CHAT_ARRAY.match(self.buffer, self.position):
                    return
                self.in_array = True
            elif char == "]" and self.in_array:
                self.in_array = False
            elif char != "," or not self.after_value:
                return
            self.after_value = False
            self.position += 1

    def decode_value(self) -> tuple[Any, int] | None:
        """Returns the next value and where it ends, or None if it may run past the end of the buffer."""
        near_end = len(self.buffer) - LOOKAHEAD
        try:
            value, end = DECODER.raw_decode(self.buffer, self.position)
        except json.JSONDecodeError as error:
            may_be_cut = error.msg.startswith("Unterminated") or error.pos > near_end
            if may_be_cut and not self.file_ended:
                return None
            line = self.line + self.buffer.count("\n", self.position, error.pos)
            raise self.error(line, describe_error(error)) from None
        except (ValueError, RecursionError) as error:
            raise self.error(self.line, describe_error(error)) from None
        if end < near_end or self.file_ended or isinstance(value, dict | list | str):
            return value, end
        return None  # a number may go on

    def read_more(self) -> None:
        """Doubles what is unread in the buffer, which keeps the time for a long value linear."""
        unread = self.buffer[self.position :]
        if len(unread) > MAX_RECORD:
            raise self.error(self.line, TOO_LONG)
        up_to_limit = MAX_RECORD + 1 - len(unread)
        more = self.window.peek(max(HEAD, min(len(unread), up_to_limit)))
        self.window.take(len(more))
        self.buffer = unread + more
        self.position = 0
        self.file_ended = not more

    def error(self, line: int, cause: str) -> UserError:
        message = f"{self.name} line {line}: {cause}.\nFix the file. Only in JSON Lines can a record be skipped."
        among_records = self.in_array or self.after_value
        if not among_records and self.buffer.startswith("{\n", self.position):
            return Unusable(message)  # settings with comments, such as tsconfig.json, lie in many a folder of code
        return UserError(message)
