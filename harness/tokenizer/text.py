"""Makes text safe to encode: repairs what UTF-8 cannot hold, and cuts what is too long."""

import re
from collections.abc import Iterator

PIECE = 2**16  # the most characters that are encoded at once

# The places to cut at, best first. `.*` is greedy, so each pattern finds the last such place.
CUTS = [
    re.compile(r".*\S(?= \S)", re.DOTALL),  # before a lone space
    re.compile(r".*\S\n(?=\S)", re.DOTALL),  # after a line
    re.compile(r".*\w(?=\s)", re.DOTALL),  # before any white space
    re.compile(r".*\w(?=[.,。，])", re.DOTALL),  # before punctuation
]


def fix_surrogates(text: str) -> str:
    """Returns the text with U+FFFD for each lone surrogate, which UTF-8 cannot hold."""
    if text.isascii():  # which Python knows without looking
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def cut_text(text: str) -> Iterator[str]:
    """Yields pieces of at most PIECE characters. Where it can, it cuts at a place that no token would span."""
    start = 0
    while len(text) - start > PIECE:
        end = find_cut(text, earliest=start + PIECE // 2, latest=start + PIECE)
        yield text[start:end]
        start = end
    yield text[start:]


def find_cut(text: str, earliest: int, latest: int) -> int:
    """Returns the best position to cut at in this range, or its end if there is no good one."""
    for pattern in CUTS:
        match = pattern.match(text, earliest, latest)
        if match:
            return match.end()
    return latest
