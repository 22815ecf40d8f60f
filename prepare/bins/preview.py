"""A first look at each source: how to split it, whether to pack or stream it, and what a new tokenizer learns from."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from harness.errors import UserError, note
from harness.settings import Config
from harness.tokenizer import Tokenizer
from harness.tokenizer.chat import plain_text
from harness.tokenizer.vocabularies import DEFAULT, TRAINED, kind_of, make_tokenizer
from prepare.bins.pack import Encoder
from prepare.bins.pieces import Piece, batches, read_pieces
from prepare.bins.split import Split, Survey
from prepare.readers.documents import Reader
from prepare.recipe import weighted_sources
from prepare.sources import File
from prepare.sources.choose import split_files

CHARS_PER_TOKEN = 64  # more than any tokenizer averages: max_tokens bounds the reading too
SAMPLE = range(2**22, 2**26)  # characters that train a tokenizer: within these bounds, 2,000 for each entry
USUAL = Config.val_fraction  # with val_fraction=0, it still says how far to look ahead
SCANNED = 2**30  # characters from which that sample is drawn
UNKNOWN = 1000  # a stream whose server gives no size is taken to be this many times what has been read
FIRST_PART = range(2**16, 2**24)  # characters of a stream that are looked at: within these bounds, about a shard


def make_reader(files: list[File], cfg: Config) -> Reader:
    keys = ("text_field", "encoding", "on_bad_record", "fields", "special_tokens", "as_released")
    return Reader(files, cache_dir=cfg.downloads, patience=cfg.outage_timeout, **{k: getattr(cfg, k) for k in keys})


def within(bounds: range, value: int) -> int:
    return max(bounds.start, min(value, bounds.stop))


def whole_over_part(reader: Reader, piece: Piece) -> float:
    """How many times longer the source is than what was read up to this piece, by their stored bytes."""
    sizes = reader.sizes.values()  # asking a server about each of a thousand URLs would delay the start
    stored = sum(sizes) * len(reader.files) / max(1, len(sizes))
    return max(1, stored / max(1, piece.progress)) if stored else UNKNOWN


def some_of(files: list[File]) -> str:
    return ", ".join(file.name for file in files[:3]) + (f" and {len(files) - 3:,} more" if files[3:] else "")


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
    holds_out: bool = True  # the validation split is cut from this source
    val: "Plan | None" = None  # or else it has files of its own, or there is none

    def pieces(self) -> Iterator[Piece]:
        return iter(self.first_part) if self.first_part else read_pieces(self.reader, self.max_chars)

    def side(self, split: str) -> Iterator[Piece]:
        return self.val.pieces() if split == "val" and self.val else self.split.side(split, self.pieces())

    def rooms(self, fraction: float) -> dict[str, float]:
        """The tokens that each split may take. Four hold a word between two special tokens."""
        if not self.max_tokens:
            return {"train": math.inf, "val": math.inf}
        val = max(4, round(self.max_tokens * (fraction or USUAL))) if self.holds_out or self.val else 0
        return {"train": max(4, self.max_tokens - val), "val": val}

    def look_at_stream(self, cfg: Config) -> None:
        """Keep the first part. A source that ends soon after is not worth streaming, and its length is then exact."""
        size, pieces = within(FIRST_PART, 4 * cfg.shard_tokens), self.pieces()
        parts = batches(pieces, size)
        first, second = next(parts, []), next(parts, [])
        if second and (after := next(pieces, None)):
            length = after.place.chars * whole_over_part(self.reader, after)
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
    sources, plans = weighted_sources(cfg), list[Plan]()
    for names, weight in sources:
        share = weight / sum(weight for _, weight in sources)
        max_tokens, max_chars = (cap and max(1, int(cap * share)) for cap in (cfg.max_tokens, cfg.max_chars))
        if max_tokens:
            max_chars = min(max_chars or 2**62, max(CHARS_PER_TOKEN * max_tokens, 2**16))
        train, val, left_out = split_files(names, cfg)
        if not train:
            raise UserError(f"all of {', '.join(names)} is in val_source.\nUse --val_fraction to hold a share out.")
        if left_out:
            note(f"left out, as a split that is not for training: {some_of(left_out)} (name a file to have it read)")
        plan = Plan(names, weight, make_reader(train, cfg), max_chars, max_tokens)
        plan.holds_out = cfg.val_fraction > 0 and not val
        if cfg.stream and (not max_tokens or max_tokens > 2 * cfg.shard_tokens):
            plan.look_at_stream(cfg)
        survey = Survey.of(plan.pieces(), None if plan.first_part else cfg.val_fraction or USUAL)
        if plan.holds_out:
            plan.split, plan.lone = survey.split(cfg.val_fraction, ", ".join(names)), len(survey.sizes) == 1
        elif val and not (cfg.val_source and plans):  # a mixture keeps val_source with its first part
            limit = min(max_chars or 2**62, FIRST_PART.stop) if plan.first_part else max_chars
            plan.val = Plan(names, weight, make_reader(val, cfg), limit, max_tokens, Split(fraction=1.0))
            survey.chats |= Survey.of(plan.val.pieces(), USUAL).chats
            up_to = f", up to {limit:,} characters" if limit else ""
            note(f"validating on {some_of(val)}{up_to}, in place of a share of the training files")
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


def training_sample(cfg: Config, plans: list[Plan], entries: int) -> list[str]:
    size = within(SAMPLE, 2000 * entries) // len(plans)
    return [text for plan in plans for text in sample(plan, size, cfg.val_fraction)]


def train_tokenizer(cfg: Config, plans: list[Plan]) -> Tokenizer:
    """cfg.tokenizer, trained on these sources if it is of a kind that learns."""
    name, kind = cfg.tokenizer or DEFAULT, kind_of(cfg.tokenizer)
    if kind not in TRAINED:
        return make_tokenizer(name)
    if kind == "char":  # as in nanoGPT, no character of either split is unknown
        plans = [*plans, *(plan.val for plan in plans if plan.val)]
        return make_tokenizer(name, (text_of(piece) for plan in plans for piece in plan.pieces()))
    texts = training_sample(cfg, plans, int(name.removeprefix(kind) or 2**13))
    note(f"training the {name} tokenizer on {sum(map(len, texts)):,} characters")
    return make_tokenizer(name, texts, cfg.as_released)
