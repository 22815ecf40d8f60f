"""Remote files that read like local ones: they seek by Range, and outlast dropped connections and rate limits."""

import io
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from filelock import FileLock

from harness.errors import RunError, UserError, note, warn
from harness.files import write_file
from harness.settings.cli import digest
from prepare.sources import File

SMALL = 8 * 2**20  # a file up to this size is fetched whole, and kept
CACHE_ROOM = 256 * 2**20  # for one source, so that streaming many small files cannot fill the disk
FIRST_CONTACT = 3.0  # seconds of retries for a host that has never answered
TIMEOUTS = (4.0, 30.0)  # to connect, and between bytes
OTHER_WAY = "Or download it another way and pass --source=FILE."
T = TypeVar("T")


class Unreachable(UserError):
    """A host that has never answered: more likely a typo, a firewall or no network than an outage."""


def hub() -> Any:
    """The hub as a file system. Its library sees to the token, proxies, rate limits and HF_HUB_OFFLINE."""
    from huggingface_hub import HfFileSystem

    return HfFileSystem(endpoint=os.environ.get("HF_ENDPOINT"), skip_instance_cache=True, max_workers=1)


def root_cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


class Downloader:
    """Opens the remote files of one source."""

    def __init__(self, cache_dir: Path | None, patience: float, versions: dict[str, Any] | None = None) -> None:
        self.cache_dir, self.patience, self.room = cache_dir, patience, CACHE_ROOM
        self.reached = False  # has a server been there at all?
        self.versions = versions or {}  # each file's size and ETag, when it was last opened

    def compare(self, name: str, size: int | None, version: str | None) -> None:
        pairs = zip(self.versions.get(name, ()), (size, version), strict=False)
        if any(old != new and None not in (old, new) for old, new in pairs):
            warn(f"{name} has changed on the server since this stream began, so its rows may repeat or be missed")
        self.versions[name] = [size, version]

    def open(self, file: File) -> tuple[BinaryIO, int | None]:
        """A stream, and its size if the server tells it."""
        readable = re.sub(r"[^\w.-]", "_", file.basename, flags=re.ASCII)[-60:]
        name = f"{digest(str(file.url), 16)}-{readable}"
        copy = self.cache_dir and self.cache_dir / name
        if copy and copy.is_file() and file.size in (None, copy.stat().st_size):
            return copy.open("rb"), copy.stat().st_size
        remote = RemoteFile(file, self)
        stream = io.BufferedReader(remote, 2**16)
        stream.peek(1)  # the first answer tells the size
        if not copy or self.room <= 0 or (remote.size or 0) > SMALL:
            return stream, remote.size
        with stream:
            content = stream.read(SMALL + 1)
        if len(content) > SMALL:  # the server had not said how long it is
            return io.BufferedReader(RemoteFile(file, self), 2**16), None
        copy.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(copy.with_name(".lock")):
            write_file(copy, content)
        self.room -= len(content)
        return copy.open("rb"), len(content)

    def retry(self, name: str, attempt: Callable[[], T]) -> T:
        """Try with growing pauses until patience runs out. The HTTP libraries count tries, and an outage is a time."""
        from urllib3 import Retry

        since, delay = time.monotonic(), 0.0
        while True:
            try:
                return attempt()
            except (UserError, RunError):
                raise
            except Exception as error:  # requests and the hub's library have their own classes, with the same fields
                response: Any = getattr(error.__cause__, "response", getattr(error, "response", None))
                status, headers = (0, {}) if response is None else (response.status_code, response.headers)
                cause = f"HTTP {status}" if status else root_cause(error)
                if isinstance(error, ValueError | FileNotFoundError) or (0 < status < 500 and status not in (408, 429)):
                    access = "; a private or gated repository needs HF_TOKEN" * name.startswith("hf://")
                    raise UserError(f"cannot fetch {name}: {cause}.\nCheck the address{access}. {OTHER_WAY}") from None
            try:
                asked = Retry().parse_retry_after(headers.get("Retry-After", "0"))
            except Exception:  # a malformed header asks for nothing
                asked = 0
            self.reached |= status == 429 or asked > 0  # a 502 may be only a proxy's
            left = (self.patience if self.reached else min(self.patience, FIRST_CONTACT)) + since - time.monotonic()
            if left <= 0 and not self.reached:
                raise Unreachable(f"cannot reach {name}: {cause}.\nCheck the address and the network. {OTHER_WAY}")
            if left <= 0 or asked > left:
                how = f"asks for a wait of {asked:.0f} s" if asked else f"sent nothing for {self.patience:.0f} s"
                raise RunError(f"gave up on {name}: the server {how} ({cause}).\nRun the same command again later.")
            if asked > 2 or 2 < delay < 4:
                note(f"{name}: {cause}; trying again for up to {left:.0f} s")
            time.sleep(max(asked, min(delay, left)))
            delay = min(30.0, max(0.1, 2 * delay))


class RemoteFile(io.RawIOBase):
    """One open response, replaced after a seek or a failure."""

    def __init__(self, file: File, downloader: Downloader) -> None:
        self.file, self.downloader = file, downloader
        self.size, self.position = file.size, 0
        self.version: str | None = None  # the ETag
        self.ranges = True  # until the server shows otherwise
        self.body: Any = None  # what is open
        self.at = self.stop = 0  # where its next byte lies in the file, and where it ends (0: at the file's end)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.ranges and self.size is not None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size or 0)[whence]
        return self.position

    def close(self) -> None:
        if self.body:
            self.body.close()
        super().close()

    def readinto(self, buffer: Any) -> int:
        """Fill the buffer, so that nothing downstream depends on how the bytes arrived."""
        filled = 0
        while filled < len(buffer) and (self.size is None or self.position < self.size):
            if not (data := self.downloader.retry(self.file.name, lambda: self.receive(len(buffer) - filled))):  # noqa: B023
                break
            buffer[filled : filled + len(data)] = data
            filled, self.position = filled + len(data), self.position + len(data)
        return filled

    def receive(self, count: int) -> bytes:
        if self.file.name.startswith("hf://"):
            self.body = self.body or hub().open(self.file.name, block_size=SMALL // 2)
            self.size, self.downloader.reached = self.body.size, True
            self.downloader.compare(self.file.name, self.size, self.body.details.get("blob_id"))
            self.body.seek(self.position)
            return self.body.read(count)
        body, self.body = self.body, None  # after a failure, the next try connects again
        if not body or self.at != self.position or self.at == self.stop:
            body = self.connect(count if self.at != self.position else None)
        data = body.read1(count) if self.position != self.size else b""  # read1 keeps what came before a drop
        if not data and self.position < (self.size or 0):
            raise ConnectionError(f"the connection closed at byte {self.position} of {self.size}")
        self.body, self.at = body, self.position + len(data)
        return data

    def connect(self, count: int | None) -> Any:
        """A response's body, whose next byte is the one at `position`. After a seek, ask only for `count` bytes."""
        import requests

        span = f"bytes={self.position}-{self.position + count - 1 if count else ''}"
        headers = {"Range": span, "Accept-Encoding": "identity", "User-Agent": "nanomill"}
        timeouts = [min(limit, max(self.downloader.patience, 1.0)) for limit in TIMEOUTS]
        response = requests.get(self.file.name, headers=headers, stream=True, timeout=(timeouts[0], timeouts[1]))
        self.downloader.reached |= response.status_code < 500
        if response.status_code == 416 and self.size is None:  # nothing is left from here on
            self.size = self.position
            return response.raw
        response.raise_for_status()
        part = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", response.headers.get("Content-Range", ""))
        at, self.stop, total = 0, 0, response.headers.get("Content-Length", "")
        if part and response.status_code == 206:
            at, self.stop, total = int(part[1]), int(part[2]) + 1, part[3]
        size, version = int(total) if total.isdigit() else self.size, response.headers.get("ETag")
        if self.size not in (None, size) or (version and self.version not in (None, version)) or at > self.position:
            raise RunError(f"{self.file.name} changed on the server while it was read.\nRun the same command again.")
        self.size, self.version, self.ranges = size, version or self.version, self.stop > 0
        self.downloader.compare(self.file.name, size, self.version)
        while at < self.position:  # the server ignored Range, and started over
            if not (skipped := len(response.raw.read1(min(self.position - at, 2**20)))):
                raise ConnectionError(f"the connection closed at byte {at}")
            at += skipped
        return response.raw
