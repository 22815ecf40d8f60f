"""Chooses the text that a new tokenizer learns from."""

import heapq
from collections.abc import Iterable, Iterator

from harness.errors import note
from harness.settings import DataSettings
from harness.tokenizer import Tokenizer
from harness.tokenizer.chat import plain_text
from harness.tokenizer.vocabularies import DEFAULT, kind_of, make_tokenizer
from prepare.bins.pieces import Piece
from prepare.bins.preview import SCANNED, Plan, with_val_plans

CHARS_PER_ENTRY = 2000  # of sample for each entry of the vocabulary, between these bounds:
MIN_SAMPLE = 2**22
MAX_SAMPLE = 2**26
WORD_ENTRIES = 2**13  # assumed of a tokenizer whose name gives no size
GOLDEN = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio: multiplying by it scatters neighbouring numbers


def train_tokenizer(cfg: DataSettings, plans: list[Plan]) -> Tokenizer:
    """Returns cfg.tokenizer, which is of a kind that learns, trained on these sources."""
    name = cfg.tokenizer or DEFAULT
    kind = kind_of(name)
    if kind == "char":  # as in nanoGPT, no character of either split is unknown
        return make_tokenizer(name, all_texts(plans))
    entries = int(name.removeprefix(kind) or WORD_ENTRIES)
    texts = training_sample(cfg, plans, entries)
    note(f"training the {name} tokenizer on {sum(map(len, texts)):,} characters")
    return make_tokenizer(name, texts)


def text_of(piece: Piece) -> str:
    return plain_text(piece.messages) if piece.messages else piece.text


def all_texts(plans: list[Plan]) -> Iterator[str]:
    for plan in with_val_plans(plans):
        yield from map(text_of, plan.pieces())


def training_sample(cfg: DataSettings, plans: list[Plan], entries: int) -> list[str]:
    """Returns enough training text to learn this many entries from, equally much of each source."""
    chars = min(max(CHARS_PER_ENTRY * entries, MIN_SAMPLE), MAX_SAMPLE)
    texts = []
    for plan in plans:
        pieces = plan.side("train")
        if plan.is_one_text and plan.max_tokens:
            # The held-out text will follow the last training token, wherever the tokenizer puts that. A token is
            # at least a byte, so these bytes come before it. Two tokens are for the start and the end.
            tokens = plan.token_limits(cfg.val_fraction)["train"]
            pieces = first_bytes(pieces, int(tokens) - 2)
        texts += [text_of(piece) for piece in sample(pieces, chars // len(plans))]
    return texts


def first_bytes(pieces: Iterable[Piece], count: int) -> Iterator[Piece]:
    """Yields the pieces that lie within the first `count` bytes of UTF-8, the last one cut short."""
    for piece in pieces:
        utf8 = piece.text.encode(errors="replace")[:count]
        yield piece.part(0, len(utf8.decode(errors="ignore")))
        count -= len(utf8)
        if count <= 0:
            return


def sample(pieces: Iterable[Piece], chars: int) -> list[Piece]:
    """Returns about `chars` characters from all over the pieces, in order: those whose hashes are highest."""
    heap: list[tuple[int, int]] = []  # the hash and index of each piece that is kept
    kept: dict[int, Piece] = {}
    total = 0
    for index, piece in enumerate(pieces):
        number = int(piece.key, 16) + piece.place.offset
        heapq.heappush(heap, (number * GOLDEN % 2**64, index))
        kept[index] = piece
        total += piece.size
        while total > chars and len(kept) > 1:
            _, lowest = heapq.heappop(heap)
            dropped = kept.pop(lowest)
            total -= dropped.size
        if piece.place.chars > SCANNED:
            break
    return list(kept.values())
