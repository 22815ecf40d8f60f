"""A first look at each source: how to split it, whether to pack or stream it, and what a new tokenizer learns from."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from harness.errors import note
from harness.settings import Config
from harness.tokenizer import Tokenizer
from harness.tokenizer.chat import plain_text
from harness.tokenizer.vocabularies import DEFAULT, TRAINED, kind_of, make_tokenizer
from prepare.bins.pack import Encoder
from prepare.bins.pieces import Piece, batches, read_pieces
from prepare.bins.split import Split, Survey
from prepare.readers.documents import Reader
from prepare.recipe import files_of, weighted_sources
from prepare.sources import File

CHARS_PER_TOKEN = 64  # more than any tokenizer averages: max_tokens bounds the reading too
SAMPLE = range(2**22, 2**26)  # characters that train a tokenizer: within these bounds, 2,000 for each entry
SCANNED = 2**30  # characters from which that sample is drawn
UNKNOWN = 1000  # a stream whose server gives no size is taken to be this many times what has been read
FIRST_PART = range(2**16, 2**24)  # characters of a stream that are looked at: within these bounds, about a shard


def make_reader(files: list[File], cfg: Config) -> Reader:
    return Reader(
        files,
        text_field=cfg.text_field,
        encoding=cfg.encoding,
        on_bad_record=cfg.on_bad_record,
        cache_dir=Path(cfg.data_dir).expanduser() / "downloads",
        patience=cfg.outage_timeout,
    )


def within(bounds: range, value: int) -> int:
    return max(bounds.start, min(value, bounds.stop))


@dataclass
class Plan:
    names: list[str]
    weight: float
    reader: Reader
    max_chars: int | None
    max_tokens: int | None
    split: Split = field(default_factory=Split)
    row: int = 0  # block_size + 1 if there are chats to pack
    lone: bool = False  # the source is one text
    first_part: list[Piece] = field(default_factory=list)  # of a stream, which is all that is read for now
    length: float = 0.0  # a stream's characters, estimated

    def pieces(self) -> Iterator[Piece]:
        return iter(self.first_part) if self.first_part else read_pieces(self.reader, self.max_chars)

    def side(self, split: str) -> Iterator[Piece]:
        return (part for piece in self.pieces() for side, part in self.split.sides(piece) if side == split)

    def rooms(self, fraction: float) -> dict[str, float]:
        """The tokens that each split may take. Four hold a word between two special tokens."""
        if not self.max_tokens:
            return {"train": math.inf, "val": math.inf}
        val = max(4, round(self.max_tokens * fraction))
        return {"train": max(4, self.max_tokens - val), "val": val}

    def look_at_stream(self, cfg: Config) -> None:
        """Keep the first part. A source that ends soon after is not worth streaming, and its length is then exact."""
        size, pieces = within(FIRST_PART, 4 * cfg.shard_tokens), self.pieces()
        parts = batches(pieces, size)
        first, second = next(parts, []), next(parts, [])
        if second and (after := next(pieces, None)):
            sizes = self.reader.sizes.values()  # asking a server about each of a thousand URLs would delay the start
            stored = sum(sizes) * len(self.reader.files) / max(1, len(sizes))
            length = after.place.chars * (max(1, stored / max(1, after.progress)) if stored else UNKNOWN)
            start = first[-1].place.chars - first[-1].place.offset
            if not first[-1].last and start > size // 2:  # half a book must not be held out, and the rest trained on
                first = [piece for piece in first if piece.place.chars < start]
            self.first_part, self.length = first, min(length, self.max_chars or math.inf)

    def cut_within_cap(self, cfg: Config, tokenizer: Tokenizer) -> None:
        """Where max_tokens ends a lone text early, hold out what follows the training part, not the text's far end."""
        if self.lone and self.max_tokens and not self.first_part:
            encoder = Encoder(cfg, tokenizer, 0, self.rooms(cfg.val_fraction)["train"])
            for piece in self.side("train"):
                encoder.encode([piece])
                if encoder.room <= 0:
                    start, end = self.split.held[piece.key]
                    self.split.held[piece.key] = (min(start, encoder.counts["chars"]), end)
                    return


def make_plans(cfg: Config) -> list[Plan]:
    sources, plans = weighted_sources(cfg), []
    for names, weight in sources:
        share = weight / sum(weight for _, weight in sources)
        max_tokens, max_chars = (cap and max(1, int(cap * share)) for cap in (cfg.max_tokens, cfg.max_chars))
        if max_tokens:
            max_chars = min(max_chars or 2**62, max(CHARS_PER_TOKEN * max_tokens, 2**16))
        plan = Plan(names, weight, make_reader(files_of(names, cfg), cfg), max_chars, max_tokens)
        if cfg.stream and (not max_tokens or max_tokens > 2 * cfg.shard_tokens):
            plan.look_at_stream(cfg)
        survey = Survey.of(plan.pieces(), None if plan.first_part else cfg.val_fraction)
        plan.split, plan.lone = survey.split(cfg.val_fraction, ", ".join(names)), len(survey.sizes) == 1
        plan.row = (cfg.block_size or 0) + 1 if survey.chats else 0
        plans.append(plan)
    return plans


def text_of(piece: Piece) -> str:
    return plain_text(piece.messages) if piece.messages else piece.text


def sample(plan: Plan, size: int, fraction: float) -> list[str]:
    """About `size` characters from all over the training split: the pieces whose hashes are highest."""
    kept: list[tuple[int, int, Piece]] = []
    # A token is at least a byte, so these bytes come before the cut, wherever the tokenizer then puts it.
    total, room = 0, plan.rooms(fraction)["train"] - 2 if plan.lone else math.inf
    for i, piece in enumerate(plan.side("train")):
        if room < math.inf:
            utf8 = piece.text.encode(errors="replace")[: int(room)]
            piece, room = piece.part(0, len(utf8.decode(errors="ignore"))), room - len(utf8)
        rank = (int(piece.key, 16) + piece.place.offset) * 0x9E3779B97F4A7C15 % 2**64
        heapq.heappush(kept, (rank, i, piece))
        total += piece.size
        while total > size and len(kept) > 1:
            total -= heapq.heappop(kept)[2].size
        if piece.place.chars > SCANNED or room <= 0:
            break
    return [text_of(piece) for _, _, piece in sorted(kept, key=lambda entry: entry[1])]


def train_tokenizer(cfg: Config, plans: list[Plan]) -> Tokenizer:
    """cfg.tokenizer, trained on these sources if it is of a kind that learns."""
    name, kind = cfg.tokenizer or DEFAULT, kind_of(cfg.tokenizer)
    if kind not in TRAINED:
        return make_tokenizer(name)
    if kind == "char":  # as in nanoGPT, no character of either split is unknown
        return make_tokenizer(name, (text_of(piece) for plan in plans for piece in plan.pieces()))
    size = within(SAMPLE, 2000 * int(name.removeprefix(kind) or 2**13)) // len(plans)
    texts = [text for plan in plans for text in sample(plan, size, cfg.val_fraction)]
    note(f"training the {name} tokenizer on {sum(map(len, texts)):,} characters")
    return make_tokenizer(name, texts)
