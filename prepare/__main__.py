"""Write token bins, and nothing else: python -m prepare [CONFIG...] [--key=value...]"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from data import Bin
from harness.checkpoints.models import find_model
from harness.errors import UserError, note, run_command
from harness.settings.cli import parse_args
from harness.settings.defaults import context_length
from harness.tokenizer import Tokenizer
from prepare import check_source, open_folder
from prepare.bins.pack import LOSS, PADDING, START
from prepare.bins.split import SPLITS
from prepare.dataset import find_dataset, is_foreign
from prepare.vocabulary import extended

CHUNK = 2**16  # tokens read at once


def documents(bin: Bin, tokenizer: Tokenizer) -> Iterator[tuple[list[int], list[int]]]:
    """Each document's ids, and which carry loss. Running text is cut at its end tokens, and chats by their mask."""
    ids: list[int] = []
    loss: list[int] = []
    for start in range(0, bin.tokens, CHUNK):
        tokens = bin.read(start, CHUNK).tolist()
        mask = np.fromfile(bin.path.with_suffix(".mask"), np.uint8, CHUNK, offset=start).tolist() if bin.packed else []
        for id, flags in zip(tokens, mask or [LOSS] * len(tokens), strict=True):
            if ids and (flags & START if bin.packed else ids[-1] == tokenizer.eos_id and len(ids) > 1):
                yield ids, loss
                ids, loss = [], []
            if not flags & PADDING:
                ids.append(id)
                loss.append(flags & LOSS)
    if ids:
        yield ids, loss


def spell(ids: Sequence[int], tokenizer: Tokenizer) -> str:
    """Like decode, but a special token inside a document is shown."""
    decoder = tokenizer.decoder()
    texts = [decoder.step(id) if tokenizer.piece(id) else tokenizer.spelling(id) for id in ids]
    return "".join(texts) + decoder.flush()


def show(split: str, ids: list[int], loss: list[int], tokenizer: Tokenizer) -> None:
    inner = slice(int(ids[0] == tokenizer.bos_id), len(ids) - (ids[-1] == tokenizer.eos_id))
    trained = [id for id, counts in zip(ids[inner], loss[inner], strict=True) if counts]
    row = {"split": split, "ids": ids, "text": spell(ids[inner], tokenizer), "trained": spell(trained, tokenizer)}
    print(json.dumps(row, ensure_ascii=False).translate({c: f"\\u{c:04x}" for c in (0x85, 0x2028, 0x2029)}))


def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse_args(argv, __doc__, ["Data", "overwrite", "init_from", "block_size"])
    check_source(cfg)
    cfg, tokenizer = replace(cfg, block_size=context_length(cfg)), None
    if cfg.pretrained:
        tokenizer = find_model(cfg.init_from).tokenizer()
        tokenizer = extended(cfg, tokenizer) if cfg.extend_vocab else tokenizer
    folder = find_dataset(cfg, tokenizer, cfg.overwrite)
    if is_foreign(folder) and cfg.source is not None and not cfg.show:
        raise UserError(f"{folder} holds another trainer's bins.\nMove them, or choose another --dataset.")
    corpus = open_folder(folder, cfg, tokenizer, produce=False)
    if any(part.feed for part in corpus.parts):
        note(f"{folder} has only the first part of the stream; training prepares the rest as it goes")
    else:
        note(f"the bins are in {folder}")
    for split in SPLITS:
        bins = [bin for part in corpus.parts for bin in getattr(part, split)]
        found = (document for bin in bins for document in documents(bin, corpus.tokenizer))
        for ids, loss in islice(found, None if cfg.show < 0 else cfg.show):
            show(split, ids, loss, corpus.tokenizer)


if __name__ == "__main__":
    run_command(main)
