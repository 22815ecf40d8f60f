"""A stream's shards: how they are cut from the source, and the folder that holds them.

Shard n is a pure function of the source. Beside it lies a mark that says where in the source it starts. Marks are
kept when shards are deleted, so any shard can be made again without reading all that came before.
"""

import hashlib
import json
import math
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock

from harness.files import Json, read_json, write_file, write_json
from prepare.bins.checked import checksums
from prepare.bins.encode import Encoder, batch_chars
from prepare.bins.pack import Block, join
from prepare.bins.pieces import BEGINNING, Place, batches, read_pieces
from prepare.bins.split import Span, Split
from prepare.readers.documents import Reader

LEASE = 3600  # seconds after its last step for which a run's shards are safe from other runs in the same folder
SHARD_DATA = re.compile(r"(?P<index>\d{6,})\.(bin|mask)(\.crc)?")
SHARD_FILE = re.compile(SHARD_DATA.pattern + r"|(\d{6,}|end)\.json|\.lock|[0-9a-f]{32}\.lease")  # all that we write


@dataclass
class StreamInfo:
    """What meta.json records of a stream, so that its later shards can be made."""

    shard: int  # tokens in every shard but the last
    cap: int | None  # the most tokens in all of them
    max_chars: int | None
    held: dict[str, Span]  # the text of the validation split
    tokens: int = 0  # in all shards, estimated from the first
    sizes: list[int | None] = field(default_factory=list)  # of the source's files
    files: list[Json] | None = None  # those files, if all are remote
    versions: Json = field(default_factory=dict)  # of the remote files that have been read, as their server gave them


@dataclass(frozen=True)
class Mark:
    """Where in the source a shard starts."""

    place: Place = BEGINNING  # of a batch of pieces
    skip: int = 0  # tokens of that batch which precede the shard

    @classmethod
    def from_json(cls, stored: Json) -> "Mark":
        cursor, *rest = stored["place"]
        return cls(Place(tuple(cursor), *rest), stored["skip"])


@dataclass(frozen=True)
class End:
    """The last shard of a stream."""

    index: int
    tokens: int


@dataclass
class Shard:
    index: int
    block: Block
    next_mark: Mark | None  # the last shard has none

    def sha256(self) -> str:
        content = self.block.tokens.tobytes() + self.block.mask.tobytes()
        return hashlib.sha256(content).hexdigest()


def make_shards(reader: Reader, encoder: Encoder, info: StreamInfo, index: int, mark: Mark) -> Iterator[Shard]:
    """Yields the shards from number `index` on, which starts at `mark`."""
    split = Split(info.held)
    pieces = read_pieces(reader, info.max_chars, mark.place)
    allowed = info.cap - index * info.shard if info.cap else math.inf  # tokens until the cap
    blocks = [encoder.encode([])]  # of the shard that is being filled; even an empty one has its dtype
    room = info.shard
    position = mark.skip  # in the batch's tokens
    for batch in batches(pieces, batch_chars(encoder.row, info.shard)):
        block = encoder.encode(list(split.side("train", batch)))
        while position < len(block):
            if allowed <= 0:
                yield Shard(index, join(blocks), None)
                return
            if room == 0:  # a full shard waits until here, where it is known not to be the last
                yield Shard(index, join(blocks), Mark(batch[0].place, position))
                index += 1
                blocks = []
                room = info.shard
            count = int(min(room, len(block) - position, allowed))
            blocks.append(block.part(position, count))
            position += count
            room -= count
            allowed -= count
        position = 0
    yield Shard(index, join(blocks), None)


@dataclass
class ShardFolder:
    """The folder of shards and marks, which several runs may use at once."""

    folder: Path
    packed: bool

    def path(self, index: int, suffix: str = "bin") -> Path:
        return self.folder / f"{index:06}.{suffix}"

    def has(self, index: int) -> bool:
        return self.path(index).exists()

    def lock(self) -> FileLock:
        """Returns the lock to hold while writing or deleting."""
        return FileLock(self.folder / ".lock")

    def read_end(self) -> End | None:
        """Returns the stream's end, if any run has come that far."""
        path = self.folder / "end.json"
        return End(**read_json(path)) if path.exists() else None

    def write_end(self, end: End) -> None:
        write_json(self.folder / "end.json", asdict(end))

    def latest_mark(self, index: int) -> tuple[int, Mark]:
        """Returns the number and mark of the latest shard up to this one whose start is known."""
        for earlier in range(index, 0, -1):
            path = self.path(earlier, "json")
            if path.exists():
                return earlier, Mark.from_json(read_json(path))
        return 0, Mark()

    def write_mark(self, index: int, mark: Mark) -> None:
        write_json(self.path(index, "json"), asdict(mark))

    def save(self, shard: Shard, keep_tokens: bool = True) -> None:
        """Writes what follows the shard, and then the shard. Whoever sees its .bin file can rely on the rest."""
        with self.lock():
            if shard.next_mark:
                self.write_mark(shard.index + 1, shard.next_mark)
            else:
                self.write_end(End(shard.index, len(shard.block)))
            if not keep_tokens:
                return
            if self.packed:
                self.write_data(shard.index, "mask", shard.block.mask.tobytes())
            self.write_data(shard.index, "bin", shard.block.tokens.tobytes())

    def write_data(self, index: int, suffix: str, content: bytes) -> None:
        write_file(self.path(index, f"{suffix}.crc"), checksums(content))
        write_file(self.path(index, suffix), content)

    def renew_lease(self, lease: Path, indexes: list[int]) -> None:
        """Records in its lease which shards a run needs, and deletes those that no run does."""
        with self.lock():
            lease.write_text(json.dumps(indexes))
            needed = self.leased_shards() | {0}
            for path in sorted(self.folder.iterdir()):  # each .bin before its mask and checksums
                match = SHARD_DATA.fullmatch(path.name)
                if match and int(match["index"]) not in needed:
                    path.unlink(missing_ok=True)

    def leased_shards(self) -> set[int]:
        """Returns the shards that some run needs, and deletes the leases that have expired."""
        leased = set()
        for lease in self.folder.glob("*.lease"):
            with suppress(FileNotFoundError, ValueError):  # its run has just closed, or was killed in writing it
                if time.time() - lease.stat().st_mtime > LEASE:
                    lease.unlink()
                else:
                    leased.update(json.loads(lease.read_text()))
        return leased
