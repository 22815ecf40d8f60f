"""A training split that is written while the run trains, a shard at a time.

A thread of rank 0 writes shards ahead of the loop, and those behind it are deleted, except the first. The other
processes read them from the folder, so all must see the same data_dir. Rows are shuffled only within a shard.
"""

import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from data import Bin
from harness.errors import RunError, UserError, note
from harness.files import Json
from harness.settings import DataSettings
from harness.tokenizer import Tokenizer
from prepare.bins.checked import CheckedBin
from prepare.bins.encode import Encoder
from prepare.bins.meta import digest, token_dtype
from prepare.bins.pieces import batches, read_pieces
from prepare.bins.preview import at_most, make_reader, whole_over_part
from prepare.bins.shards import LEASE, End, Mark, Shard, ShardFolder, StreamInfo, make_shards
from prepare.bins.split import Split
from prepare.readers.documents import Reader
from prepare.sources import File
from prepare.sources.choose import split_files
from prepare.sources.download import Downloader
from prepare.sources.find import unvisited_file

AHEAD = 3  # shards that are made before they are asked for
MEASURED = 2**28  # characters that are read to learn a stream's length for max_epochs


class StreamSource:
    """The source of a stream that has begun, from which its later shards are made."""

    def __init__(self, cfg: DataSettings, tokenizer: Tokenizer, entry: Json, verify: bool) -> None:
        self.cfg = cfg
        self.tokenizer = tokenizer
        self.names: list[str] = entry["source"]
        self.row: int = entry["row"]
        self.hashes: dict[str, str] = entry["hashes"]
        self.info = StreamInfo(**entry["stream"])
        self.versions = dict(self.info.versions)  # grows as remote files are reached
        self.verify = verify  # whether to prove that reading the source again gives the same first shard

    def open_reader(self) -> Reader:
        """Returns a reader of the files that the stream began with."""
        if self.info.files:
            files = [File(**file) for file in self.info.files]
        else:
            files, _val, _left_out = split_files(self.names, self.cfg)
        reader = make_reader(files, self.cfg)
        reader.may_leave_text = self.verify  # an earlier release began it, which did not stop at unread fields
        reader.downloader.versions = self.versions
        reader.downloader.reached = True  # it gave the first part, so silence now is an outage and not a typo

        names = ", ".join(self.names)
        same_files = [file.size for file in files] == self.info.sizes
        if self.verify and not (same_files and self.gives_same_first_shard(reader)):
            raise RunError(
                f"{names} no longer gives the tokens that its stream began with: it has changed, or an earlier release "
                "read it differently.\nFinish the run with that release, or start a new one with --init_from=RUN."
            )
        if not same_files:
            cure = "Restore it, or start a new run on a new dataset."
            raise RunError(f"{names} has changed since its stream began.\n{cure}")
        return reader

    def gives_same_first_shard(self, reader: Reader) -> bool:
        first = next(self.shards(reader, 0, Mark()))
        return first.sha256() == self.hashes["shard"]

    def shards(self, reader: Reader, index: int, mark: Mark) -> Iterator[Shard]:
        encoder = Encoder(self.cfg, self.tokenizer, self.row)
        return make_shards(reader, encoder, self.info, index, mark)

    def warn_if_changed(self) -> None:
        """Opens the remote file that the stream had reached, so that the downloader warns if it has changed."""
        if not self.versions:
            return
        url = list(self.versions)[-1]
        with suppress(UserError, RunError):  # an outage is waited out once a shard is needed
            downloader = Downloader(cache_dir=None, patience=0, versions=self.versions)
            response, _size = downloader.open(unvisited_file(url))
            response.close()

    def measure_tokens(self) -> int:
        """Returns the stream's length, estimated by tokenizing every nth piece of the nth batch.

        Past MEASURED characters it goes by the stored bytes, so it is off if the source's end is unlike its start.
        """
        reader = self.open_reader()
        encoder = Encoder(self.cfg, self.tokenizer, self.row)
        split = Split(self.info.held)
        pieces = read_pieces(reader, self.info.max_chars)
        tokens = 0.0
        for stride, batch in enumerate(batches(pieces, 2**22), start=1):
            train = list(split.side("train", batch))
            if train:
                sample = train[::stride]
                scale = sum(piece.size for piece in train) / sum(piece.size for piece in sample)
                tokens += scale * len(encoder.encode(sample))
            chars = batch[-1].place.chars
            if chars > MEASURED:
                ratio = whole_over_part(reader, batch[-1])
                if self.info.max_chars:
                    ratio = min(ratio, self.info.max_chars / chars)
                tokens *= ratio
                note(f"the stream's length is estimated from its first {chars:,} characters")
                break
        return at_most(int(tokens), self.info.cap)


class Producer:
    """A thread that writes the shards that a run wants."""

    def __init__(self, source: StreamSource, folder: ShardFolder) -> None:
        self.source = source
        self.folder = folder
        self.needed: Sequence[int] = []  # for the next step
        self.wanted: Sequence[int] = []  # those, and the ones to make ahead of time
        self.error: BaseException | None = None  # what ended the thread
        self.closed = False
        self.wake = threading.Event()
        self.thread = threading.Thread(target=self.run, name="stream", daemon=True)

    def order(self, needed: Sequence[int], wanted: Sequence[int]) -> None:
        self.needed = needed
        self.wanted = wanted
        self.wake.set()
        if not self.thread.ident:
            self.thread.start()

    def close(self) -> None:
        self.closed = True
        self.wake.set()
        if self.thread.ident:
            self.thread.join(timeout=2)  # it may be waiting out an outage, and then it dies with the process

    def run(self) -> None:
        try:
            self.produce()
        except BaseException as error:  # raised in the loop's thread, once it needs a shard that never came
            self.error = error

    def first_missing(self) -> int | None:
        """Returns the first wanted shard that is not on disk, leaving out any past the end."""
        end = self.folder.read_end()
        for index in self.wanted:
            is_past_end = end is not None and index > end.index
            if not is_past_end and not self.folder.has(index):
                return index
        return None

    def produce(self) -> None:
        """Works towards the first missing shard from the nearest mark before it, one shard a turn."""
        reader = None
        shards: Iterator[Shard] = iter(())
        upcoming = None  # the number of the shard that `shards` gives next
        while not self.closed:
            self.wake.clear()
            missing = self.first_missing()
            if missing is None:
                self.wake.wait()
                continue
            start, mark = self.folder.latest_mark(missing)
            try:
                reader = reader or self.source.open_reader()
                if start != upcoming:
                    shards = self.source.shards(reader, start, mark)
                shard = next(shards)
            except RunError:
                if missing in self.needed:
                    raise
                upcoming = None  # nobody needs it yet, and the outage may be over by then
                self.wake.wait()
                continue
            upcoming = shard.index + 1
            if not self.closed:
                self.folder.save(shard, keep_tokens=shard.index in self.wanted)
            if not shard.next_mark and reader.left_out:
                counts = [f"{count:,} {reason}" for reason, count in reader.left_out.items()]
                note(f"the stream left out: {', '.join(counts)}")


class Stream:
    """A data.Feed. One process of a run produces the shards, and the others only watch the folder."""

    def __init__(self, folder: Path, source: StreamSource, bookmark: Json | None, produce: bool) -> None:
        self.source = source
        self.id = digest(source.hashes)
        self.folder = ShardFolder(folder / "shards", packed=bool(source.row))
        self.producer = Producer(source, self.folder) if produce else None
        self.lease = self.folder.folder / f"{uuid.uuid4().hex}.lease"
        self.leased_at = 0.0
        self.requested: Sequence[int] = []

        # Whether the folder already records the end depends on timing and on other runs. To be reproducible, a run
        # takes notice of the end only on reaching it.
        end = self.folder.read_end()
        self.end = end if end and end.index == 0 else None
        if bookmark and bookmark["id"] == self.id:
            self.restore(bookmark)

        self.first = self.bin(0)
        if not self.first.rows(source.cfg.block_size):
            raise UserError(f"a shard has {self.first.tokens} tokens, too few for block_size.\nRaise --shard_tokens.")
        if produce:
            source.warn_if_changed()

    def bookmark(self, index: int) -> Json:
        """Returns what a checkpoint needs in order to go on at this shard in an empty data_dir."""
        index, mark = self.folder.latest_mark(index)
        return {
            "id": self.id,
            "index": index,
            "mark": asdict(mark),
            "end": asdict(self.end) if self.end else None,
            "versions": dict(self.source.versions),
        }

    def restore(self, bookmark: Json) -> None:
        self.source.versions.update(bookmark.get("versions", {}))
        if bookmark["end"]:
            self.end = End(**bookmark["end"])
        with self.folder.lock():
            if bookmark["index"]:
                self.folder.write_mark(bookmark["index"], Mark.from_json(bookmark["mark"]))
            if self.end:
                self.folder.write_end(self.end)

    @property
    def ended(self) -> bool:
        return self.end is not None

    @cached_property
    def estimated_tokens(self) -> int:
        """The stream's length. The first part gives a rough one, and max_epochs needs a better."""
        if not self.source.cfg.max_epochs:
            return self.source.info.tokens
        note("reading ahead to learn the length of an epoch")
        return self.source.measure_tokens()

    def rows(self, block_size: int) -> int:
        rows_per_shard = self.first.rows(block_size)
        if self.end:
            last = self.bin(self.end.index)
            return self.end.index * rows_per_shard + last.rows(block_size)
        return self.estimated_tokens * rows_per_shard // self.source.info.shard

    def bin(self, index: int) -> Bin:
        tokens = self.source.info.shard
        if self.end and index == self.end.index:
            tokens = self.end.tokens
        dtype = token_dtype(self.source.tokenizer.vocab_size)
        return CheckedBin(self.folder.path(index), dtype, tokens, packed=self.folder.packed)

    def shard(self, index: int) -> Bin:
        """Returns a shard, waiting for it if need be. Shard 0 is always there."""
        is_ready = index == 0 or (index in self.requested and self.folder.has(index))
        if not is_ready:
            while not self.request([index]):
                time.sleep(0.01)
        return self.bin(index)

    def request(self, shards: Sequence[int]) -> bool:
        """Asks for the shards of the next step, and returns whether each is on disk or lies past the end."""
        error = None
        if self.producer:
            lease_is_old = time.time() - self.leased_at > LEASE / 10
            if shards != self.requested or lease_is_old:
                self.claim(self.producer, shards)
            error = self.producer.error  # read first: the thread may finish a shard, and then fail on the next
        self.requested = shards

        missing = [index for index in shards if not self.folder.has(index)]
        end = self.end or self.folder.read_end()
        if end and max(shards) >= end.index:
            self.end = end
            missing = [index for index in missing if index <= end.index]
        if missing and error:
            raise error
        return not missing

    def claim(self, producer: Producer, shards: Sequence[int]) -> None:
        """Takes a lease on these shards and the next few, and has them made."""
        following = shards[-1] + 1
        ahead = list(range(following, following + AHEAD))
        if self.end:  # the next epoch starts again at shard 0
            ahead = [index % (self.end.index + 1) for index in ahead]
        wanted = [*shards, *ahead]
        self.folder.renew_lease(self.lease, [*self.requested, *wanted])  # other ranks may be a step behind
        self.leased_at = time.time()
        producer.order(shards, wanted)

    def close(self) -> None:
        if self.producer:
            self.producer.close()
        self.lease.unlink(missing_ok=True)
