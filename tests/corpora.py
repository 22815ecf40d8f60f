"""Made-up corpora, and ways to read bins back, for the tests of prepare/."""

import json
import random

import numpy as np

from harness.settings import DataSettings

WORDS = "the mill wheel turns slowly while rain falls on grain été naïve น้ำ ไทย 水車 🤗 1789 don't"


def prose(chars, seed=0):
    """Returns exactly this many characters of words in several scripts."""
    rng = random.Random(seed)
    words = rng.choices(WORDS.split(), k=chars // 2 + 1)
    gaps = rng.choices([" ", ", ", ".\n", "\n\n", "  "], [20, 3, 2, 1, 1], k=len(words))
    text = "".join(word + gap for word, gap in zip(words, gaps, strict=True))
    return text[: chars - 1] + "."


def texts(count, chars=200, seed=0):
    return [f"No. {i}: {prose(chars, seed * 10**6 + i)}" for i in range(count)]


def chats(count, seed=0):
    rng = random.Random(seed)
    rows = []
    for i in range(count):
        question = prose(rng.randint(5, 40), i)
        answer = prose(rng.randint(5, 120), -i - 1)
        rows.append({"question": f"{i}? {question}", "answer": answer})
    return rows


def jsonl(rows):
    """Returns the bytes of a JSON Lines file. A string becomes a record with a text field."""
    records = [{"text": row} if isinstance(row, str) else row for row in rows]
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def save(path, content):
    """Writes a string as text or a list as JSON Lines, and returns the path as a source."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else jsonl(content))
    return str(path)


def settings(folder, source, **changes):
    defaults = {"data_dir": str(folder / "data"), "tokenizer": "byte", "block_size": 32, "val_fraction": 0.1}
    return DataSettings(source=source, **defaults | changes)


def tokens_of(corpus, split, part=0):
    bins = getattr(corpus.parts[part], split)
    return np.concatenate([bin.read(0, bin.tokens) for bin in bins]).tolist()


def split_documents(ids, tokenizer):
    ends = [i for i, id in enumerate(ids) if id == tokenizer.eos_id]
    return [tokenizer.decode(ids[start + 1 : end]) for start, end in zip([-1, *ends], ends, strict=False)]


def documents_of(corpus, split, part=0):
    return split_documents(tokens_of(corpus, split, part), corpus.tokenizer)
