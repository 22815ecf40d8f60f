"""Recovers the merges that a tokenizer.json needs from a tiktoken vocabulary, which has only each token's rank."""

import math

from harness.tokenizer.spec import BYTE_OF

CHARACTER_OF = {byte: character for character, byte in BYTE_OF.items()}


def to_byte_level(token: bytes) -> str:
    """Returns a token's bytes as a byte-level vocabulary writes them."""
    return token.decode("latin-1").translate(CHARACTER_OF)


def merges_from_ranks(ranks: dict[bytes, int]) -> list[tuple[str, str]]:
    """Returns, in order of rank, the two parts that each token joins."""
    merges = []
    for token in sorted(ranks, key=lambda token: ranks[token]):
        parts = merge_until_two(token, ranks)
        if len(parts) == 2:
            left, right = parts
            merges.append((to_byte_level(left), to_byte_level(right)))
    return merges


def merge_until_two(token: bytes, ranks: dict[bytes, int]) -> list[bytes]:
    """Runs BPE on a token's bytes, and stops before the last merge, or when no two neighbours can be merged."""
    parts = [bytes([byte]) for byte in token]
    while len(parts) > 2:
        pairs = [parts[i] + parts[i + 1] for i in range(len(parts) - 1)]
        best = min(pairs, key=lambda pair: ranks.get(pair, math.inf))
        if best not in ranks:
            break
        i = pairs.index(best)
        parts[i : i + 2] = [best]
    return parts
