"""Made-up corpora, and ways to read bins back, for the tests of prepare/."""

import json
import random

import numpy as np

from harness.settings import Config

WORDS = "the mill wheel turns slowly while rain falls on grain été naïve น้ำ ไทย 水車 🤗 1789 don't"


def prose(chars, seed=0):
    rng = random.Random(seed)
    words = rng.choices(WORDS.split(), k=chars // 2 + 1)
    gaps = rng.choices([" ", ", ", ".\n", "\n\n", "  "], [20, 3, 2, 1, 1], k=len(words))
    return "".join(map(str.__add__, words, gaps))[: chars - 1] + "."


def texts(count, chars=200, seed=0):
    return [f"No. {i}: {prose(chars, seed * 10**6 + i)}" for i in range(count)]


def chats(count, seed=0):
    rng = random.Random(seed)
    return [
        {"question": f"{i}? {prose(rng.randint(5, 40), i)}", "answer": prose(rng.randint(5, 120), -i - 1)}
        for i in range(count)
    ]


def jsonl(rows):
    return "".join(json.dumps({"text": row} if isinstance(row, str) else row) + "\n" for row in rows).encode()


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else jsonl(content))
    return str(path)


def settings(folder, source, **changes):
    defaults = {"data_dir": str(folder / "data"), "tokenizer": "byte", "block_size": 32, "val_fraction": 0.1}
    return Config(source=source, **defaults | changes)


def tokens_of(corpus, split, part=0):
    return np.concatenate([bin.read(0, bin.tokens) for bin in getattr(corpus.parts[part], split)]).tolist()


def split_documents(ids, tokenizer):
    ends = [i for i, id in enumerate(ids) if id == tokenizer.eos_id]
    return [tokenizer.decode(ids[start + 1 : end]) for start, end in zip([-1, *ends], ends, strict=False)]


def documents_of(corpus, split, part=0):
    return split_documents(tokens_of(corpus, split, part), corpus.tokenizer)
