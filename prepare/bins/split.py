"""Chooses the held-out text. That depends on the text alone, so it is the same on every machine and tokenizer.

A document's side follows from its key, which is a hash of its content, so duplicates are never on both sides.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from harness.errors import UserError
from harness.tokenizer import PIECE
from prepare.bins.pieces import Piece

SPLITS = ("train", "val")
ENOUGH = 100  # with this many held-out documents, chance alone gives nearly the right fraction
MOST_SURVEYED = 2**18  # documents

Span = tuple[int, int]  # the start and end of a document's held-out characters
WHOLE: Span = (0, 2**62)
NOTHING: Span = (0, 0)


@dataclass
class Split:
    """Says which characters are for validation. All others are for training."""

    held: dict[str, Span] = field(default_factory=dict)  # by a document's key
    fraction: float = 0.0  # any other document is held out whole if its key lies in this first fraction of all keys

    def side(self, split: str, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Yields what these pieces give to one split."""
        for piece in pieces:
            if piece.key in self.held and not piece.messages:
                yield from self.cut(split, piece)
            elif split == self.split_of(piece.key):
                yield piece

    def split_of(self, key: str) -> str:
        """Returns the split of a document that is not cut."""
        if key in self.held:
            _start, end = self.held[key]
            return "val" if end > 0 else "train"
        is_held = int(key, 16) < self.fraction * 2**64
        return "val" if is_held else "train"

    def cut(self, split: str, piece: Piece) -> Iterator[Piece]:
        """Yields the part of the piece inside its document's held-out span, or for training those outside."""
        held_start, held_end = self.held[piece.key]
        start = held_start - piece.place.offset
        end = held_end - piece.place.offset
        size = len(piece.text)
        first = piece.first or 0 in (start, end)  # the span's edge may fall exactly between two pieces
        last = piece.last or size in (start, end)
        piece = replace(piece, first=first, last=last)
        spans = [(start, end)] if split == "val" else [(0, start), (end, size)]
        for low, high in spans:
            low = max(low, 0)
            high = min(high, size)
            if low < high:
                yield piece.part(low, high)


@dataclass
class Survey:
    """The documents at the start of a corpus, by key."""

    lengths: dict[str, int] = field(default_factory=dict)  # in characters
    chars: Counter[str] = field(default_factory=Counter)  # the same, with a document's duplicates added
    chats: set[str] = field(default_factory=set)
    whole: bool = True  # whether these are all the documents


def take_survey(pieces: Iterable[Piece], fraction: float | None = None) -> Survey:
    """Looks at all the pieces, or with `fraction` stops once there are enough documents to split by chance."""
    enough = math.inf
    if fraction:
        smaller_side = min(fraction, 1 - fraction)
        enough = min(ENOUGH / smaller_side, MOST_SURVEYED)
    survey = Survey()
    for piece in pieces:
        if piece.first and len(survey.lengths) >= enough:
            survey.whole = False
            break
        end = piece.place.offset + len(piece.text)
        survey.lengths[piece.key] = max(survey.lengths.get(piece.key, 0), end)
        survey.chars[piece.key] += len(piece.text)
        if piece.messages:
            survey.chats.add(piece.key)
    return survey


def check_splittable(survey: Survey, source: str) -> None:
    if len(survey.lengths) >= 2:
        return
    if not survey.lengths:
        amount = "no text"
    elif survey.chats:
        amount = "only one chat"
    elif sum(survey.lengths.values()) < 2:
        amount = "only one character"
    else:
        return
    raise UserError(f"{source} gives {amount}, and some must be held out.\nUse more data, or raise --max_chars.")


def choose_split(survey: Survey, fraction: float) -> Split:
    """Holds out whole documents if some come near the fraction, and otherwise the end of the longest text."""
    keys = sorted(survey.lengths)
    if not survey.whole:  # chance decides, but one document is pinned to each side so that neither is empty
        return Split({keys[0]: WHOLE, keys[-1]: NOTHING}, fraction)
    if len(keys) == 1:
        return Split({keys[0]: end_of_text(survey.lengths[keys[0]], fraction)})

    # Take whole documents while they fit, but never all.
    total = survey.chars.total()
    target = fraction * total
    held: dict[str, Span] = {}
    held_chars = 0
    for key in keys:
        if held_chars + survey.chars[key] <= target and len(held) < len(keys) - 1:
            held[key] = (0, survey.lengths[key])
            held_chars += survey.chars[key]
    if held and held_chars >= target / 2:
        return Split(held)

    # That is too little. Add the smallest of the rest, or if even that is too much, the end of the longest.
    rest = [key for key in keys if key not in held]
    smallest = min(rest, key=lambda key: survey.chars[key])
    longest = max(rest, key=lambda key: survey.lengths[key])
    limit = max(2 * fraction, 0.25) * total
    too_much = len(rest) == 1 or held_chars + survey.chars[smallest] > limit
    can_cut = longest not in survey.chats and survey.lengths[longest] > PIECE
    if too_much and can_cut:
        missing = (target - held_chars) / survey.chars[longest]
        held[longest] = end_of_text(survey.lengths[longest], missing)
    elif not too_much or not held:
        held[smallest] = (0, survey.lengths[smallest])
    return Split(held)


def end_of_text(length: int, fraction: float) -> Span:
    """Returns the last `fraction` of a text, leaving at least one character on each side."""
    start = max(1, int(length * (1 - fraction)))
    return min(start, length - 1), length
