"""Which text is held out. It depends on the text alone, so it is the same on every machine and for every tokenizer."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from harness.errors import UserError
from harness.tokenizer import PIECE
from prepare.bins.pieces import Piece

SPLITS = ("train", "val")
ENOUGH = 100  # held-out documents, from which on chance alone gives nearly the right share


@dataclass
class Split:
    held: dict[str, tuple[int, int]] = field(default_factory=dict)  # a document's key -> its held-out characters
    fraction: float = 0.0  # besides, whole documents whose keys lie in this first share of all keys

    def sides(self, piece: Piece) -> Iterator[tuple[str, Piece]]:
        """The piece with its split, in parts if a cut runs through it."""
        if piece.key not in self.held:
            yield "val" if int(piece.key, 16) < self.fraction * 2**64 else "train", piece
        elif piece.messages:
            yield "val" if self.held[piece.key][1] else "train", piece
        else:
            start, end = (at - piece.place.offset for at in self.held[piece.key])
            size = len(piece.text)
            piece = replace(piece, first=piece.first or 0 in (start, end), last=piece.last or size in (start, end))
            for split, a, b in ("train", 0, start), ("val", start, end), ("train", end, size):
                if max(a, 0) < min(b, size):
                    yield split, piece.part(max(a, 0), min(b, size))

    def side(self, split: str, pieces: Iterable[Piece]) -> Iterator[Piece]:
        return (part for piece in pieces for side, part in self.sides(piece) if side == split)


@dataclass
class Survey:
    """The documents at the start of a corpus."""

    sizes: dict[str, int] = field(default_factory=dict)  # characters, by key
    chars: dict[str, int] = field(default_factory=dict)  # the same, with a document's duplicates added
    chats: set[str] = field(default_factory=set)
    whole: bool = True  # whether that was all of it

    @classmethod
    def of(cls, pieces: Iterable[Piece], fraction: float | None = None) -> "Survey":
        """Look at all the pieces; with `fraction`, stop once there are enough documents to split by chance."""
        survey = cls()
        enough = min(ENOUGH / min(fraction, 1 - fraction), 2**18) if fraction else float("inf")
        for piece in pieces:
            if piece.first and len(survey.sizes) >= enough:
                survey.whole = False
                break
            survey.sizes[piece.key] = max(survey.sizes.get(piece.key, 0), piece.place.offset + len(piece.text))
            survey.chars[piece.key] = survey.chars.get(piece.key, 0) + len(piece.text)
            if piece.messages:
                survey.chats.add(piece.key)
        return survey

    def split(self, fraction: float, name: str) -> Split:
        """Hold out whole documents if some come near the share, and otherwise the end of the longest text."""
        if len(self.sizes) < 2 and (self.chats or sum(self.sizes.values()) < 2):
            amount = "no text" if not self.sizes else "only one chat" if self.chats else "only one character"
            raise UserError(f"{name} gives {amount}, and some must be held out.\nUse more data, or raise --max_chars.")
        keys = sorted(self.sizes)
        if not self.whole:  # the two ends of the order keep either side from being empty
            return Split({keys[0]: (0, 2**62), keys[-1]: (0, 0)}, fraction)
        total = sum(self.chars.values())
        target, size, held = fraction * total, 0, dict[str, tuple[int, int]]()
        for key in keys:
            if size + self.chars[key] <= target and len(held) < len(keys) - 1:
                held[key], size = (0, self.sizes[key]), size + self.chars[key]
        if held and size >= target / 2:
            return Split(held)
        rest = [key for key in keys if key not in held]
        least, longest = min(rest, key=self.chars.__getitem__), max(rest, key=self.sizes.__getitem__)
        too_much = len(rest) == 1 or size + self.chars[least] > max(2 * fraction, 0.25) * total
        if too_much and longest not in self.chats and (self.sizes[longest] > PIECE or len(keys) == 1):
            length = self.sizes[longest]
            share = fraction if len(keys) == 1 else (target - size) / self.chars[longest]
            held[longest] = (min(max(1, int(length * (1 - share))), length - 1), length)
        elif len(rest) > 1 and not (held and too_much):
            held[least] = (0, self.sizes[least])
        return Split(held)
