"""Remote files that read like local ones. smart_open and huggingface_hub fetch them, and this module retries.

A file is read as it arrives. After a dropped connection it goes on by a Range request, or by skipping what it has.
A small file is kept, and then works offline: deleting the copy fetches a newer one.
"""

import io
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from filelock import FileLock

from harness.errors import RunError, UserError, note, warn
from harness.files import Json, short_hash, write_file
from prepare.sources import File

SMALL = 8 * 2**20  # a file of up to this many bytes is fetched whole, and kept
CACHE_ROOM = 256 * 2**20  # bytes kept of one source, so that streaming many small files cannot fill the disk
BUFFER_SIZE = 2**16
PIECE = 2**14  # bytes asked of a library at once, which are lost if the connection drops among them
FIRST_CONTACT = 3.0  # seconds of retries for a host that has never answered
FIRST_TIMEOUT = 10.0  # seconds that such a host may take to answer
TIMEOUT = 30.0  # seconds that any other host may take to answer, or to send the next byte
OTHER_WAY = "Or download it another way and pass --source=FILE."
T = TypeVar("T")


class Unreachable(UserError):
    """A host has never answered, which is more likely a typo, a firewall or no network than an outage."""


def hub() -> Any:
    """Returns the hub as a file system. Its library sees to the token, proxies, rate limits and HF_HUB_OFFLINE."""
    from huggingface_hub import HfFileSystem

    return HfFileSystem(endpoint=os.environ.get("HF_ENDPOINT"), skip_instance_cache=True, max_workers=1)


@dataclass
class Failure:
    """What one failed request tells about trying again."""

    cause: str
    permanent: bool  # trying again cannot help
    status: int = 0  # of the HTTP response, if there was one
    retry_after: float = 0  # seconds that the server asked us to wait


def describe_failure(error: Exception) -> Failure:
    """Reads an error of requests or of the hub's library. They have their own classes, with the same fields."""
    response = getattr(error, "response", None)
    response = getattr(error.__cause__, "response", response)
    bad_address = isinstance(error, ValueError | FileNotFoundError)
    if response is None or not response.status_code:
        return Failure(root_cause(error), permanent=bad_address)
    status = response.status_code
    refused = status < 500 and status not in (408, 412, 429)  # a timeout, a changed file and a rate limit
    retry_after = seconds_to_wait(response.headers.get("Retry-After", "0"))
    return Failure(f"HTTP {status}", bad_address or refused, status, retry_after)


def root_cause(error: BaseException) -> str:
    """Returns the message of the error that began a chain of them."""
    inner = error.__cause__ or error.__context__
    if inner:
        return root_cause(inner)
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def seconds_to_wait(retry_after: str) -> float:
    from urllib3 import Retry

    try:
        return Retry().parse_retry_after(retry_after)
    except Exception:  # a malformed header asks for nothing
        return 0


class Downloader:
    """Opens the remote files of one source, and keeps the small ones in `cache_dir`."""

    def __init__(self, cache_dir: Path | None, patience: float, versions: Json | None = None) -> None:
        self.cache_dir = cache_dir
        self.cache_room = CACHE_ROOM
        self.counted: set[Path] = set()  # the copies that have been taken off cache_room
        self.patience = patience  # seconds that an outage may last
        self.reached = False  # whether a server has ever answered
        self.versions = versions or {}  # each file's [size, ETag] when it was last opened; a stream stores this as JSON

    def open(self, file: File) -> tuple[BinaryIO, int | None]:
        """Returns a stream of the file, and its size if the server tells it."""
        copy = self.cache_path(file)
        if copy and copy.is_file():
            size = copy.stat().st_size
            if file.size in (None, size):
                return self.open_copy(copy, size)

        remote = RemoteFile(file, self)
        stream = io.BufferedReader(remote, BUFFER_SIZE)
        stream.peek(1)  # the first answer tells the size
        is_large = remote.size is not None and remote.size > SMALL
        if not copy or is_large or self.cache_room <= 0:
            return stream, remote.size

        with stream:
            content = stream.read(SMALL + 1)
        if len(content) > SMALL:  # the server had not said how long it is
            return io.BufferedReader(RemoteFile(file, self), BUFFER_SIZE), None
        copy.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(copy.with_name(".lock")):
            write_file(copy, content)
        return self.open_copy(copy, len(content))

    def open_copy(self, copy: Path, size: int) -> tuple[BinaryIO, int]:
        """Opens a kept file. One from an earlier run takes room too, or each run would keep as much again."""
        if copy not in self.counted:
            self.counted.add(copy)
            self.cache_room -= size
        return copy.open("rb"), size

    def cache_path(self, file: File) -> Path | None:
        if not self.cache_dir:
            return None
        safe_name = re.sub(r"[^\w.-]", "_", file.basename, flags=re.ASCII)
        return self.cache_dir / f"{short_hash(str(file.url), 16)}-{safe_name[-60:]}"

    def record_version(self, name: str, size: int | None, etag: str | None) -> None:
        """Remembers a file's size and ETag, and warns if either differs from the last time."""
        old_size, old_etag = self.versions.get(name, (None, None))
        if known_to_differ(old_size, size) or known_to_differ(old_etag, etag):
            warn(f"{name} has changed on the server since this stream began, so its rows may repeat or be missed")
        self.versions[name] = [size, etag]

    def retry(self, name: str, attempt: Callable[[], T]) -> T:
        """Calls `attempt` with growing pauses, until it succeeds or patience runs out.

        The HTTP libraries' own retries count tries, whereas an outage lasts a time.
        """
        started = time.monotonic()
        delay = 0.0
        while True:
            try:
                return attempt()
            except (UserError, RunError):
                raise
            except Exception as error:
                failure = describe_failure(error)
            if failure.status == 429 or failure.retry_after > 0:  # any other answer, such as 502, may be a proxy's
                self.reached = True

            patience = self.patience if self.reached else min(self.patience, FIRST_CONTACT)
            seconds_left = started + patience - time.monotonic()
            if failure.permanent or seconds_left <= 0 or failure.retry_after > seconds_left:
                raise self.final_error(name, failure)
            if failure.retry_after > 2 or 2 < delay < 4:  # the delay doubles, so it is in this range only once
                note(f"{name}: {failure.cause}; trying again for up to {seconds_left:.0f} s")
            time.sleep(max(failure.retry_after, min(delay, seconds_left)))
            delay = min(30.0, max(0.1, 2 * delay))

    def final_error(self, name: str, failure: Failure) -> UserError | RunError:
        """Returns the error for a request that will not be tried again."""
        cause = failure.cause
        if failure.permanent:
            access = "; a private or gated repository needs HF_TOKEN" if name.startswith("hf://") else ""
            return UserError(f"cannot fetch {name}: {cause}.\nCheck the address{access}. {OTHER_WAY}")
        if not self.reached:
            return Unreachable(f"cannot reach {name}: {cause}.\nCheck the address and the network. {OTHER_WAY}")
        if failure.retry_after:
            trouble = f"asks for a wait of {failure.retry_after:.0f} s"
        else:
            trouble = f"sent nothing for {self.patience:.0f} s"
        return RunError(f"gave up on {name}: the server {trouble} ({cause}).\nRun the same command again later.")


def known_to_differ(old: object, new: object) -> bool:
    return None not in (old, new) and old != new


class RemoteFile(io.RawIOBase):
    """A library's stream of a remote file, which is opened again where it stood after any failure."""

    def __init__(self, file: File, downloader: Downloader) -> None:
        self.file = file
        self.downloader = downloader
        self.size = file.size
        self.version: str | None = None  # an ETag, or the hub's hash
        self.position = 0
        self.body: Any = None  # the library's open stream

    def connect(self) -> Any:
        """Opens the file through the hub's library or smart_open, and checks that it is still the same one."""
        name = self.file.name
        body: Any
        if name.startswith("hf://"):
            body = hub().open(name, block_size=SMALL // 2)
            size = body.size
            version = body.details.get("blob_id")
        else:
            import smart_open.http

            timeout = min(TIMEOUT if self.downloader.reached else FIRST_TIMEOUT, max(self.downloader.patience, 1.0))
            headers = {"User-Agent": "nanomill"}
            body = smart_open.http.open(name, "rb", headers=headers, timeout=timeout, buffer_size=PIECE)
            size = body.content_length if body.content_length >= 0 else None
            version = body.response.headers.get("ETag")
        self.downloader.reached = True
        if self.position and (known_to_differ(self.size, size) or known_to_differ(self.version, version)):
            raise RunError(f"{name} changed on the server while it was read.\nRun the same command again.")
        self.size = size
        self.version = version
        self.downloader.record_version(name, size, version)
        return body

    def receive(self, count: int) -> bytes:
        """Tries once to fetch up to `count` bytes from `position` on. Only at the file's end are there none."""
        body = self.body or self.connect()
        self.body = None  # so that after a failure, the next try connects again
        try:
            if body.tell() != self.position:
                body.seek(self.position)
        except io.UnsupportedOperation:  # the server ignores Range, so read up to there
            body = self.connect()
            while body.tell() < self.position and body.read(min(PIECE, self.position - body.tell())):
                pass
        data = body.read(min(count, PIECE))
        if not data and self.size is None and self.accepts_ranges:  # only asking for more tells an end from a cut
            body = self.connect()
            body.seek(self.position)
            data = body.read(min(count, PIECE))
        if not data and self.position < (self.size or 0):
            raise ConnectionError(f"the connection closed at byte {self.position} of {self.size}")
        self.body = body
        return data

    @cached_property
    def accepts_ranges(self) -> bool:
        if self.file.name.startswith("hf://"):
            return True

        def try_to_seek() -> bool:
            with self.connect() as body, suppress(io.UnsupportedOperation):
                body.seek(1)
                return True
            return False

        return self.downloader.retry(self.file.name, try_to_seek)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.size is not None and self.accepts_ranges

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: self.size or 0}
        self.position = origins[whence] + offset
        return self.position

    def close(self) -> None:
        if self.body:
            self.body.close()
        super().close()

    def readinto(self, buffer: Any) -> int:
        """Fills the whole buffer, so that nothing downstream depends on how the bytes arrived."""
        filled = 0
        while filled < len(buffer):
            if self.size is not None and self.position >= self.size:
                break
            data = self.downloader.retry(self.file.name, partial(self.receive, len(buffer) - filled))
            if not data:
                self.size = self.position
                break
            buffer[filled : filled + len(data)] = data
            filled += len(data)
            self.position += len(data)
        return filled
