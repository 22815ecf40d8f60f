"""Remote files that read like local ones: they seek by Range, and outlast dropped connections and rate limits."""

import io
import os
import re
import time
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from filelock import FileLock

from harness.errors import RunError, UserError, note, warn
from harness.files import Json, short_hash, write_file
from prepare.sources import File

SMALL = 8 * 2**20  # a file of up to this many bytes is fetched whole, and kept
CACHE_ROOM = 256 * 2**20  # bytes kept of one source, so that streaming many small files cannot fill the disk
BUFFER_SIZE = 2**16
FIRST_CONTACT = 3.0  # seconds of retries for a host that has never answered
CONNECT_TIMEOUT = 4.0
READ_TIMEOUT = 30.0  # seconds between one byte and the next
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
    refused = status < 500 and status not in (408, 429)  # those two are a timeout and a rate limit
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
        self.patience = patience  # seconds that an outage may last
        self.reached = False  # whether a server has ever answered
        self.versions = versions or {}  # each file's [size, ETag] when it was last opened; a stream stores this as JSON

    def open(self, file: File) -> tuple[BinaryIO, int | None]:
        """Returns a stream of the file, and its size if the server tells it."""
        copy = self.cache_path(file)
        if copy and copy.is_file():
            size = copy.stat().st_size
            if file.size in (None, size):
                return copy.open("rb"), size

        remote = self.remote_file(file)
        stream = io.BufferedReader(remote, BUFFER_SIZE)
        stream.peek(1)  # the first answer tells the size
        is_large = remote.size is not None and remote.size > SMALL
        if not copy or is_large or self.cache_room <= 0:
            return stream, remote.size

        with stream:
            content = stream.read(SMALL + 1)
        if len(content) > SMALL:  # the server had not said how long it is
            return io.BufferedReader(self.remote_file(file), BUFFER_SIZE), None
        copy.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(copy.with_name(".lock")):
            write_file(copy, content)
        self.cache_room -= len(content)
        return copy.open("rb"), len(content)

    def cache_path(self, file: File) -> Path | None:
        if not self.cache_dir:
            return None
        safe_name = re.sub(r"[^\w.-]", "_", file.basename, flags=re.ASCII)
        return self.cache_dir / f"{short_hash(str(file.url), 16)}-{safe_name[-60:]}"

    def remote_file(self, file: File) -> "RemoteFile":
        if file.name.startswith("hf://"):
            return HubFile(file, self)
        return HttpFile(file, self)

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
    """A raw stream that retries every read. A subclass says how the bytes are received."""

    def __init__(self, file: File, downloader: Downloader) -> None:
        self.file = file
        self.downloader = downloader
        self.size = file.size
        self.position = 0
        self.body: Any = None  # the library's open stream

    @abstractmethod
    def receive(self, count: int) -> bytes:
        """Tries once to fetch up to `count` bytes from `position` on. Only at the file's end are there none."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.size is not None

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
                break
            buffer[filled : filled + len(data)] = data
            filled += len(data)
            self.position += len(data)
        return filled


class HubFile(RemoteFile):
    """A file at an hf:// path, read through the hub's library."""

    def receive(self, count: int) -> bytes:
        if not self.body:
            self.body = hub().open(self.file.name, block_size=SMALL // 2)
        self.size = self.body.size
        self.downloader.reached = True
        self.downloader.record_version(self.file.name, self.size, self.body.details.get("blob_id"))
        self.body.seek(self.position)
        return self.body.read(count)


class HttpFile(RemoteFile):
    """A file at a URL, read from one open response, which is replaced after a seek or a failure."""

    def __init__(self, file: File, downloader: Downloader) -> None:
        super().__init__(file, downloader)
        self.etag: str | None = None
        self.accepts_ranges = True  # until the server shows otherwise
        self.body_position = 0  # where in the file the open response's next byte lies
        self.body_end = 0  # where that response ends; 0 if it runs to the end of the file

    def seekable(self) -> bool:
        return self.accepts_ranges and super().seekable()

    def receive(self, count: int) -> bytes:
        body = self.body
        self.body = None  # so that after a failure, the next try connects again
        if self.body_position != self.position:  # after a seek, ask for no more than is needed
            body = self.connect(f"bytes={self.position}-{self.position + count - 1}")
        elif not body or self.body_position == self.body_end:
            body = self.connect(f"bytes={self.position}-")

        data = b""
        if self.position != self.size:
            data = body.read1(count)  # unlike read, it keeps what came before a dropped connection
        if not data and self.position < (self.size or 0):
            raise ConnectionError(f"the connection closed at byte {self.position} of {self.size}")
        self.body = body
        self.body_position = self.position + len(data)
        return data

    def connect(self, byte_range: str) -> Any:
        """Requests a range that starts at `position`, and returns a body whose next byte is that one."""
        import requests

        headers = {"Range": byte_range, "Accept-Encoding": "identity", "User-Agent": "nanomill"}
        patience = max(self.downloader.patience, 1.0)
        timeout = (min(CONNECT_TIMEOUT, patience), min(READ_TIMEOUT, patience))
        response = requests.get(self.file.name, headers=headers, stream=True, timeout=timeout)
        if response.status_code < 500:
            self.downloader.reached = True
        if response.status_code == 416 and self.size is None:  # nothing is left from here on
            self.size = self.position
            return response.raw
        response.raise_for_status()

        extent = extent_of(response)
        etag = response.headers.get("ETag") or None
        changed = known_to_differ(self.size, extent.file_size) or known_to_differ(self.etag, etag)
        if changed or extent.start > self.position:
            raise RunError(f"{self.file.name} changed on the server while it was read.\nRun the same command again.")
        if extent.file_size is not None:
            self.size = extent.file_size
        self.etag = etag or self.etag
        self.body_end = extent.end
        self.accepts_ranges = extent.end > 0
        self.downloader.record_version(self.file.name, self.size, self.etag)

        offset = extent.start
        while offset < self.position:  # the server ignored Range, and started over
            skipped = response.raw.read1(min(self.position - offset, 2**20))
            if not skipped:
                raise ConnectionError(f"the connection closed at byte {offset}")
            offset += len(skipped)
        return response.raw


@dataclass
class Extent:
    """The part of a file that an HTTP response holds."""

    start: int
    end: int  # 0 if the server sends the whole file and not a range
    file_size: int | None


def extent_of(response: Any) -> Extent:
    content_range = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", response.headers.get("Content-Range", ""))
    if content_range and response.status_code == 206:
        first, last, total = content_range.groups()
        return Extent(int(first), int(last) + 1, parse_size(total))
    return Extent(0, 0, parse_size(response.headers.get("Content-Length", "")))


def parse_size(text: str) -> int | None:
    return int(text) if text.isdigit() else None
