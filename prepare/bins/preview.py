"""Takes a first look at each source, and plans how to split it and whether to pack or stream it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

from harness.errors import UserError, note
from harness.settings import DataSettings
from prepare.bins.pieces import Piece, batches, read_pieces
from prepare.bins.split import Split, check_splittable, choose_split, take_survey
from prepare.readers.documents import Reader
from prepare.recipe import Source, weighted_sources
from prepare.sources import File
from prepare.sources.choose import split_files

MAX_CHARS_PER_TOKEN = 64  # more than any tokenizer averages, so that max_tokens bounds the reading too
USUAL_FRACTION = 0.05  # stands for a val_fraction of 0 in deciding how far to look ahead, and in dividing max_tokens
FEWEST_TOKENS = 4  # in a split: they hold a word between two special tokens
SCANNED = 2**30  # a sample of a source is drawn from this many characters at its start
UNKNOWN_RATIO = 1000  # a stream whose server gives no size is taken to be this many times what has been read
MIN_FIRST_PART = 2**16  # characters of a stream that are read before training: about a shard, within these bounds
MAX_FIRST_PART = 2**24


@dataclass
class Plan:
    """How one source is to be prepared."""

    source: Source
    reader: Reader
    max_chars: int | None
    max_tokens: int | None
    split: Split = field(default_factory=Split)
    row: int = 0  # block_size + 1 if there are chats to pack
    is_one_text: bool = False
    first_part: list[Piece] = field(default_factory=list)  # of a stream, which is all that is read for now
    stream_chars: float = 0.0  # a stream's length, estimated
    holds_out: bool = True  # the validation split is cut from this source
    val: "Plan | None" = None  # or else it has files of its own, or there is none

    @property
    def has_val(self) -> bool:
        return self.holds_out or self.val is not None

    def pieces(self) -> Iterator[Piece]:
        if self.first_part:
            return iter(self.first_part)
        return read_pieces(self.reader, self.max_chars)

    def side(self, split: str) -> Iterator[Piece]:
        """Returns the pieces of one split."""
        if split == "val" and self.val:
            return self.val.pieces()
        return self.split.side(split, self.pieces())

    def token_limits(self, val_fraction: float) -> dict[str, float]:
        """Returns how many tokens each split may take."""
        if not self.max_tokens:
            return {"train": math.inf, "val": math.inf}
        val = 0
        if self.has_val:
            fraction = val_fraction or USUAL_FRACTION
            val = max(FEWEST_TOKENS, round(self.max_tokens * fraction))
        return {"train": max(FEWEST_TOKENS, self.max_tokens - val), "val": val}


def make_reader(files: list[File], cfg: DataSettings) -> Reader:
    return Reader(
        files,
        text_field=cfg.text_field,
        encoding=cfg.encoding,
        on_bad_record=cfg.on_bad_record,
        cache_dir=cfg.downloads,
        patience=cfg.outage_timeout,
        fields=cfg.fields,
        special_tokens=cfg.special_tokens,
    )


def make_plans(cfg: DataSettings, scan_all: bool = False) -> list[Plan]:
    """Returns a plan for each source of the mixture. With `scan_all`, chats are looked for to its very end."""
    sources = weighted_sources(cfg)
    total_weight = sum(source.weight for source in sources)
    plans = []
    for index, source in enumerate(sources):
        may_validate = index == 0 or not cfg.val_source  # a mixture keeps val_source with its first part
        plan = make_plan(cfg, source, source.weight / total_weight, may_validate)
        if scan_all and not plan.row and has_chats(plan):
            plan.row = cfg.block_size + 1
        plans.append(plan)
    return plans


def with_val_plans(plans: list[Plan]) -> list[Plan]:
    """Returns the plans, followed by those of their validation files."""
    return plans + [plan.val for plan in plans if plan.val]


def has_chats(plan: Plan) -> bool:
    pieces = chain(plan.pieces(), plan.val.pieces() if plan.val else [])
    return any(piece.messages for piece in pieces)


def make_plan(cfg: DataSettings, source: Source, portion: float, may_validate: bool) -> Plan:
    """Returns the plan for a source that gets this portion of the caps."""
    train_files, val_files, left_out = split_files(source.names, cfg)
    if not train_files:
        raise UserError(f"all of {source} is in val_source.\nUse --val_fraction to hold a share out.")
    if left_out:
        note(f"left out, as a split that is not for training: {some_of(left_out)} (name a file to have it read)")

    max_tokens = scale_cap(cfg.max_tokens, portion)
    max_chars = scale_cap(cfg.max_chars, portion)
    if max_tokens:
        max_chars = at_most(max(MAX_CHARS_PER_TOKEN * max_tokens, 2**16), max_chars)
    plan = Plan(source, make_reader(train_files, cfg), max_chars, max_tokens)
    plan.holds_out = cfg.val_fraction > 0 and not val_files

    is_short = max_tokens is not None and max_tokens <= 2 * cfg.shard_tokens
    if cfg.stream and not is_short:
        plan.first_part, plan.stream_chars = read_first_part(plan, cfg.shard_tokens)
    if plan.first_part:
        survey = take_survey(plan.first_part)
    else:
        survey = take_survey(plan.pieces(), cfg.val_fraction or USUAL_FRACTION)

    if plan.holds_out:
        check_splittable(survey, str(source))
        plan.split = choose_split(survey, cfg.val_fraction)
        plan.is_one_text = len(survey.lengths) == 1
    elif val_files and may_validate:
        plan.val = plan_validation(cfg, plan, val_files)
        survey.chats |= take_survey(plan.val.pieces(), USUAL_FRACTION).chats
    if survey.chats:
        plan.row = cfg.block_size + 1
    return plan


def plan_validation(cfg: DataSettings, plan: Plan, files: list[File]) -> Plan:
    """Returns the plan for a source's own validation files, all of which are held out."""
    max_chars = plan.max_chars
    if plan.first_part:
        max_chars = at_most(MAX_FIRST_PART, max_chars)
    up_to = f", up to {max_chars:,} characters" if max_chars else ""
    note(f"validating on {some_of(files)}{up_to}, in place of a share of the training files")
    return Plan(plan.source, make_reader(files, cfg), max_chars, plan.max_tokens, Split(fraction=1.0))


def read_first_part(plan: Plan, shard_tokens: int) -> tuple[list[Piece], float]:
    """Returns the first part of a stream, and an estimate of the characters in all of it.

    The tokenizer and the validation split come from that part alone. A source that ends within twice its length is
    not worth streaming, and gives no pieces.
    """
    size = min(max(4 * shard_tokens, MIN_FIRST_PART), MAX_FIRST_PART)
    pieces = plan.pieces()
    parts = batches(pieces, size)
    first_part = next(parts, [])
    next(parts, None)  # pass over as much again
    beyond = next(pieces, None)
    if beyond is None:
        return [], 0.0
    chars = beyond.place.chars * whole_over_part(plan.reader, beyond)

    # End with a whole document, unless that loses half the part. Otherwise a book's start could be held out as if
    # it were all of it.
    last = first_part[-1]
    document_start = last.place.chars - last.place.offset
    if not last.last and document_start > size // 2:
        first_part = [piece for piece in first_part if piece.place.chars < document_start]
    return first_part, min(chars, plan.max_chars or math.inf)


def whole_over_part(reader: Reader, piece: Piece) -> float:
    """Returns how many times longer the source is than what was read up to this piece, by their stored bytes."""
    known = reader.sizes.values()  # asking a server about each of a thousand URLs would delay the start
    stored = sum(known) * len(reader.files) / max(1, len(known))
    if not stored:
        return UNKNOWN_RATIO
    return max(1, stored / max(1, piece.progress))


def scale_cap(cap: int | None, portion: float) -> int | None:
    return max(1, int(cap * portion)) if cap else None


def at_most(value: int, cap: int | None) -> int:
    return min(value, cap) if cap else value


def some_of(files: list[File]) -> str:
    """Returns the first few files' names, for a message."""
    names = ", ".join(file.name for file in files[:3])
    if len(files) > 3:
        return f"{names} and {len(files) - 3:,} more"
    return names
