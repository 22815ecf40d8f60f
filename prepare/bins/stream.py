"""A training split that is written while the run trains, a shard at a time.

Shard n is a pure function of the source. Beside it lies a mark that says where in the source it starts. Marks are
kept when shards are deleted, so any shard can be made again without reading all that came before.
"""

import hashlib
import json
import re
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from data import Bin, checksums, token_dtype
from harness.errors import RunError, UserError, note
from harness.files import read_json, write_file, write_json
from harness.settings import Config
from harness.tokenizer import Tokenizer
from prepare.bins.pack import PADDING, Block, Encoder, batch_chars
from prepare.bins.pieces import Place, batches, read_pieces
from prepare.bins.preview import Plan, make_reader, whole_over_part
from prepare.bins.split import Split
from prepare.readers.documents import Reader
from prepare.recipe import digest
from prepare.sources import File
from prepare.sources.choose import split_files
from prepare.sources.download import Downloader

AHEAD = 3  # shards that are made before they are asked for
LEASE = 3600  # seconds after its last step for which a run's shards are safe from other runs that share the folder
MEASURED = 2**28  # characters that are read to learn a stream's length for max_epochs
SHARD_FILE = re.compile(r"(\d{6,})\.(bin|mask)(\.crc)?|(\d{6,}|end)\.json|\.lock|[0-9a-f]{32}\.lease")
Mark = dict[str, Any]  # place: that of a batch of pieces; skip: how many of the batch's tokens precede the shard
START: Mark = {"place": Place(), "skip": 0}


@dataclass
class Shards:
    """The folder of shards and marks."""

    folder: Path
    stream: dict[str, Any]  # from meta.json
    encoder: Encoder

    def path(self, index: int, suffix: str = "bin") -> Path:
        return self.folder / f"{index:06}.{suffix}"

    def lock(self) -> FileLock:
        """Held while writing or deleting: several runs may share the folder."""
        return FileLock(self.folder / ".lock")

    def end(self) -> dict[str, Any] | None:
        """The last shard's index and tokens, if anyone has come that far."""
        return read_json(self.folder / "end.json") if (self.folder / "end.json").exists() else None

    def mark(self, index: int) -> tuple[int, Mark]:
        """The latest shard up to this one whose start is known."""
        index = next((i for i in range(index, 0, -1) if self.path(i, "json").exists()), 0)
        return index, read_json(self.path(index, "json")) if index else START

    def make(self, reader: Reader, index: int, mark: Mark) -> Iterator[tuple[Block, Mark | None]]:
        """The shards from this one on, each with the next one's mark. The last has none."""
        size, cap, split = self.stream["shard"], self.stream["cap"], Split(self.stream["held"])
        pieces = read_pieces(reader, self.stream["max_chars"], Place(*mark["place"]))
        blocks, filled, skip = [self.encoder.encode([])], 0, mark["skip"]
        for batch in batches(pieces, batch_chars(self.encoder.row, size)):
            tokens, mask = self.encoder.encode(list(split.side("train", batch)))
            while skip < len(tokens):
                if cap and index * size + filled >= cap:
                    yield joined(blocks), None
                    return
                if filled == size:
                    yield joined(blocks), {"place": batch[0].place, "skip": skip}
                    index, blocks, filled = index + 1, [], 0
                count = min(size - filled, len(tokens) - skip, cap - index * size - filled if cap else size)
                blocks.append(Block(tokens[skip : skip + count], mask[skip : skip + count]))
                filled, skip = filled + count, skip + count
            skip = 0
        yield joined(blocks), None

    def save(self, index: int, block: Block, following: Mark | None, keep: bool = True) -> None:
        """The .bin file comes last: whoever sees it can rely on the rest."""
        with self.lock():
            if following:
                write_json(self.path(index + 1, "json"), following)
            else:
                write_json(self.folder / "end.json", {"index": index, "tokens": len(block.tokens)})
            for suffix, array in ("mask", block.mask), ("bin", block.tokens):
                if keep and (suffix == "bin" or self.encoder.row):
                    write_file(self.path(index, f"{suffix}.crc"), checksums(array.tobytes()))
                    write_file(self.path(index, suffix), array.tobytes())


def joined(blocks: list[Block]) -> Block:
    return Block(*map(np.concatenate, zip(*blocks, strict=True)))


def start_stream(folder: Path, cfg: Config, plan: Plan, tokenizer: Tokenizer, part: dict[str, Any]) -> dict[str, Any]:
    """Write shard 0, and return what meta.json needs in order to make the others."""
    row = plan.row or 1
    if cfg.shard_tokens < row:
        raise UserError(f"shard_tokens={cfg.shard_tokens} is less than a row of {row}.\nRaise --shard_tokens.")
    cap = plan.max_tokens and max(row, (plan.max_tokens - part["val"]["tokens"]) // row * row)
    stream = {"shard": cfg.shard_tokens // row * row, "cap": cap, "max_chars": plan.max_chars, "held": plan.split.held}
    shards = Shards(folder / "shards", stream, Encoder(cfg, tokenizer, plan.row))
    shards.folder.mkdir()
    block, following = next(shards.make(plan.reader, 0, START))
    shards.save(0, block, following)
    counts, files = shards.encoder.counts, plan.reader.files
    estimate = (plan.length - part["val"].get("chars", 0) * plan.holds_out) * (counts["tokens"] + counts["padding"])
    stream["tokens"] = min(max(int(estimate / max(1, counts["chars"])), len(block.tokens)), cap or 2**62)
    stream["sizes"] = [file.size for file in files]
    stream["files"] = [asdict(file) for file in files] if all(file.url for file in files) else None
    stream["versions"] = plan.reader.downloader.versions
    padding = int(np.count_nonzero(block.mask & PADDING))
    hashes = {"shard": hashlib.sha256(block.tokens.tobytes() + block.mask.tobytes()).hexdigest()}
    hashes["rest"] = digest([[plan.reader.sizes.get(file) for file in files], cap, plan.max_chars])
    train = dict(counts) | {"tokens": len(block.tokens) - padding, "padding": padding}
    return {"train": train, "stream": stream, "hashes": part["hashes"] | hashes}


class Stream:
    """A data.Feed. One process of a run makes the shards, in a thread; the others only watch the folder."""

    def __init__(
        self, folder: Path, cfg: Config, part: dict[str, Any], tokenizer: Tokenizer, bookmark: Any, produce: bool
    ) -> None:
        self.cfg, self.part, self.produce, self.id = cfg, part, produce, digest(part["hashes"])
        self.shards = Shards(folder / "shards", part["stream"], Encoder(cfg, tokenizer, part["row"]))
        self.dtype, self.size = token_dtype(tokenizer.vocab_size), part["stream"]["shard"]
        self.lease, self.leased = self.shards.folder / f"{uuid.uuid4().hex}.lease", 0.0
        self.asked: Sequence[int] = []
        self.wanted: list[int] = []
        self.error: BaseException | None = None
        self.wake, self.closed = threading.Event(), False
        self.thread = threading.Thread(target=self.work, name="stream", daemon=True)

        # What the folder knows depends on timing and on other runs. A run learns of the end only on reaching it.
        end = self.shards.end()
        self.end = end if end and end["index"] == 0 else None
        self.versions = dict(part["stream"].get("versions", {}))
        if bookmark and bookmark["id"] == self.id:
            self.versions |= bookmark.get("versions", {})
            self.end = bookmark["end"] or self.end
            with self.shards.lock():
                if bookmark["index"]:
                    write_json(self.shards.path(bookmark["index"], "json"), bookmark["mark"])
                if self.end:
                    write_json(self.shards.folder / "end.json", self.end)
        self.first = self.shard(0)
        if not self.first.rows(cfg.block_size or 1):
            raise UserError(f"a shard has {self.first.tokens} tokens, too few for block_size.\nRaise --shard_tokens.")
        for name in list(self.versions)[-1:] if produce else []:  # warn if the file that it had reached has changed
            with suppress(UserError, RunError):  # an outage is waited out once a shard is needed
                Downloader(None, 0, self.versions).open(File(name, None, name, name))[0].close()

    @cached_property
    def tokens(self) -> int:
        """The stream's length. The first part gives a rough one; for max_epochs, read on and tokenize a sample."""
        stream, tokens = self.part["stream"], 0.0
        if not self.cfg.max_epochs:
            return stream["tokens"]
        note("reading ahead to learn the length of an epoch")
        reader, split = self.open_reader(), Split(stream["held"])
        for stride, batch in enumerate(batches(read_pieces(reader, stream["max_chars"]), 2**22), start=1):
            if train := list(split.side("train", batch)):
                scale = sum(piece.size for piece in train) / sum(piece.size for piece in train[::stride])
                tokens += scale * len(replace(self.shards.encoder, counts=Counter()).encode(train[::stride]).tokens)
            if (chars := batch[-1].place.chars) > MEASURED:
                tokens *= min(whole_over_part(reader, batch[-1]), (stream["max_chars"] or 2**62) / chars)
                note(f"the stream's length is estimated from its first {chars:,} characters")
                break
        return min(int(tokens), stream["cap"] or 2**62)

    @property
    def ended(self) -> bool:
        return self.end is not None

    def rows(self, block_size: int) -> int:
        if self.end:
            return self.end["index"] * self.first.rows(block_size) + self.bin(self.end["index"]).rows(block_size)
        return self.tokens * self.first.rows(block_size) // self.size

    def bin(self, index: int) -> Bin:
        tokens = self.end["tokens"] if self.end and index == self.end["index"] else self.size
        return Bin(self.shards.path(index), self.dtype, tokens, packed=bool(self.part["row"]))

    def shard(self, index: int) -> Bin:
        if index and (index not in self.asked or not self.shards.path(index).exists()):
            while not self.request([index]):
                time.sleep(0.01)
        return self.bin(index)

    def request(self, shards: Sequence[int]) -> bool:
        before, self.asked = self.asked, shards
        if self.produce and (shards != before or time.time() - self.leased > LEASE / 10):
            self.claim(shards, before)
        error = self.error  # read first: the thread may finish a shard, and then fail on the next
        missing = [index for index in shards if not self.shards.path(index).exists()]
        end = self.end or self.shards.end()
        if end and max(shards) >= end["index"]:
            self.end, missing = end, [index for index in missing if index <= end["index"]]
        if missing and error:
            raise error
        return not missing

    def claim(self, shards: Sequence[int], before: Sequence[int]) -> None:
        """Say which shards this run needs, and delete those that no run does. Other ranks may be a step behind."""
        ahead = [shards[-1] + 1 + i for i in range(AHEAD)]
        wanted = [*shards, *(index % (self.end["index"] + 1) if self.end else index for index in ahead)]
        with self.shards.lock():
            self.lease.write_text(json.dumps([*before, *wanted]))
            needed, self.leased = {0}, time.time()
            for lease in self.shards.folder.glob("*.lease"):
                with suppress(FileNotFoundError, ValueError):  # its run has just closed, or was killed in writing it
                    if self.leased - lease.stat().st_mtime > LEASE:
                        lease.unlink()
                    needed.update(json.loads(lease.read_text()))
            for path in sorted(self.shards.folder.iterdir()):  # each .bin before its mask and checksums
                if (shard := SHARD_FILE.fullmatch(path.name)) and shard[1] and int(shard[1]) not in needed:
                    path.unlink(missing_ok=True)
        self.wanted = wanted
        self.wake.set()
        if not self.thread.ident:
            self.thread.start()

    def open_reader(self) -> Reader:
        stream = self.part["stream"]
        files = [File(**file) for file in stream["files"] or []] or split_files(self.part["source"], self.cfg)[0]
        if [file.size for file in files] != stream["sizes"]:
            cure = "Restore it, or start a new run on a new dataset."
            raise RunError(f"{', '.join(self.part['source'])} has changed since its stream began.\n{cure}")
        reader = make_reader(files, self.cfg)
        reader.downloader.versions = self.versions
        reader.downloader.reached = True  # it gave the first part, so silence now is an outage and not a typo
        return reader

    def work(self) -> None:
        """Make the first wanted shard that is missing, and again, going on from the last one where that is nearest."""
        making: Iterator[tuple[Block, Mark | None]] = iter(())
        reader, at = None, -1  # at: the shard that `making` gives next
        try:
            while not self.closed:
                self.wake.clear()
                end = self.shards.end()
                needed = (index for index in self.wanted if not end or index <= end["index"])
                index = next((index for index in needed if not self.shards.path(index).exists()), None)
                if index is None:
                    self.wake.wait()
                    continue
                start, mark = self.shards.mark(index)
                reader = reader or self.open_reader()
                if at != start:
                    making, at = self.shards.make(reader, start, mark), start
                try:
                    block, following = next(making)
                except RunError:
                    if index in self.asked:
                        raise
                    at = -1  # nobody needs it yet, and the outage may be over by then
                    self.wake.wait()
                    continue
                if not self.closed:
                    self.shards.save(at, block, following, keep=at in self.wanted)
                if not following and reader.left_out:
                    note(f"the stream left out: {', '.join(f'{n:,} {why}' for why, n in reader.left_out.items())}")
                at += 1
        except BaseException as error:  # raised in the loop's thread, once it needs a shard that never came
            self.error = error

    def bookmark(self, index: int) -> Any:
        index, mark = self.shards.mark(index)
        return {"id": self.id, "index": index, "mark": mark, "end": self.end, "versions": dict(self.versions)}

    def close(self) -> None:
        self.closed = True
        self.wake.set()
        if self.thread.ident:
            self.thread.join(timeout=2)  # it may be waiting out an outage, and then it dies with the process
        self.lease.unlink(missing_ok=True)
