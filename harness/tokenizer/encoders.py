"""Encodes batches of plain text on every core. Text that looks like a special token stays text."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from harness.tokenizer.spec import parse_spec
from harness.tokenizer.text import PIECE, cut_text

os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")  # its default; left unsaid, the library warns at every fork


class SpecEncoder:
    """Encodes with the `tokenizers` library, which runs any tokenizer.json."""

    def __init__(self, spec_text: str, controls: set[str]) -> None:
        spec = json.loads(spec_text)
        for token in spec["added_tokens"]:
            token["special"] = token["content"] in controls
        if spec["model"].get("type") == "Unigram":
            # Its own vocabulary lists the special tokens, and it would match them. A noncharacter hides each.
            for entry in spec["model"]["vocab"]:  # [token, score]
                if entry[0] in controls:
                    entry[0] = "\uffff" + entry[0]
            spec["added_tokens"] = [token for token in spec["added_tokens"] if not token["special"]]
        self.backend = parse_spec(json.dumps(spec))
        self.backend.encode_special_tokens = True  # as ordinary text

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]


class TiktokenEncoder:
    """Encodes with tiktoken, which gives the same ids for its own vocabularies several times faster."""

    def __init__(self, pattern: str, pieces: list[bytes], special_tokens: dict[str, int]) -> None:
        import tiktoken

        ranks = {piece: id for id, piece in enumerate(pieces) if piece}
        # It never writes the special tokens, but is twice as slow if it is given none.
        self.encoding = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special_tokens)

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        if len(texts) < 2:
            return self.encode_group(texts)
        size = 1 + len(texts) // 64  # a task for each tiny text would cost too much
        groups = [texts[i : i + size] for i in range(0, len(texts), size)]
        arrays = []
        for encoded in thread_pool(os.getpid()).map(self.encode_group, groups):
            arrays.extend(encoded)
        return arrays

    def encode_group(self, texts: list[str]) -> list[np.ndarray]:
        return [self.encode(text) for text in texts]

    def encode(self, text: str) -> np.ndarray:
        if len(text) > PIECE:  # tiktoken's regex overflows its stack on a long enough run of spaces
            return np.concatenate([self.encode(piece) for piece in cut_text(text)])
        return self.encoding.encode_to_numpy(text, disallowed_special=())


@cache
def thread_pool(pid: int) -> ThreadPoolExecutor:
    """Returns one lasting pool per process: tiktoken warms a regex cache in each thread, and a fork inherits none."""
    cores = os.cpu_count() or 1
    return ThreadPoolExecutor(min(cores, 16))
