"""Remote files that read like local ones: they seek by Range, and outlast dropped connections and rate limits."""

import hashlib
import io
import os
import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import requests
import urllib3
from filelock import FileLock

from harness.errors import RunError, UserError, note
from harness.files import write_file
from prepare.sources import File

SMALL = 8 * 2**20  # a file up to this size is fetched whole, and kept
CACHE_ROOM = 256 * 2**20  # for one source, so that streaming many small files cannot fill the disk
FIRST_CONTACT = 3.0  # seconds of retries for a host that has never answered
TIMEOUTS = (4.0, 30.0)  # to connect, and between bytes
BY_HAND = "Or download it another way and pass --source=FILE."


class Unreachable(UserError):
    """A host that has never answered: more likely a typo, a firewall or no network than an outage."""


class Busy(Exception):
    """A failure that may pass. `wait` is the seconds that the server asked for."""

    def __init__(self, cause: str, wait: float = 0.0) -> None:
        super().__init__(cause)
        self.wait = wait


def asked_wait(headers: Mapping[str, str]) -> float:
    """Retry-After (seconds or a date), or the hub's `RateLimit: "api";r=0;t=55`."""
    after = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", after):
        return float(after)
    if date := parsedate_tz(after):
        return max(0.0, mktime_tz(date) - time.time())
    reset = re.search(r"\b(?:t|reset)=(\d+)", headers.get("RateLimit", ""))
    return float(reset[1]) if reset else 0.0


def refusal(name: str, status: int, headers: Mapping[str, str]) -> Exception:
    """What an HTTP error status means for us."""
    if status in (408, 425, 429) or status >= 500:
        return Busy(f"HTTP {status}", asked_wait(headers) if status in (429, 503) else 0.0)
    cure = "Check the address."
    if name.startswith("hf://") and status in (401, 403):
        cure = "Check the name; for a private or gated repository, get access and set HF_TOKEN."
    return UserError(f"cannot fetch {name}: HTTP {status}.\n{cure} {BY_HAND}")


class Backoff:
    """The waits between tries of one thing, from its first failure until it works."""

    def __init__(self, name: str) -> None:
        self.name, self.since, self.delay, self.told = name, time.monotonic(), 0.0, False

    def wait(self, error: Exception, patience: float, reached: bool) -> None:
        """Sleep until the next try, or give up."""
        asked = error.wait if isinstance(error, Busy) else 0.0
        left = patience - (time.monotonic() - self.since)
        cause = root_cause(error)
        if left <= 0 and not reached:
            raise Unreachable(f"cannot reach {self.name}: {cause}.\nCheck the address and the network. {BY_HAND}")
        if left <= 0 or asked > left:
            how = f"asks for a wait of {asked:.0f} s" if asked > max(left, 0) else f"sent nothing for {patience:.0f} s"
            raise RunError(f"gave up on {self.name}: the server {how} ({cause}).\nRun the same command again later.")
        pause = max(asked, min(self.delay, left))
        if pause >= 2 and not self.told:
            note(f"{self.name}: {cause}; trying again for up to {left:.0f} s")
            self.told = True
        time.sleep(pause)
        self.delay = min(30.0, max(0.1, 2 * self.delay))


def root_cause(error: BaseException) -> str:
    while inner := error.__cause__ or (None if isinstance(error, Busy) else error.__context__):
        error = inner
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


class Downloader:
    """Opens the remote files of one source."""

    def __init__(self, cache_dir: Path | None, patience: float) -> None:
        self.cache_dir, self.patience = cache_dir, patience
        self.room = CACHE_ROOM
        self.reached = False  # has a server been there at all?

    def open(self, file: File) -> tuple[BinaryIO, int | None]:
        """A stream, and its size if the server tells it."""
        copy = self.cache_dir and self.cache_dir / copy_name(file)
        if copy and copy.is_file() and file.size in (None, copy.stat().st_size):
            return copy.open("rb"), copy.stat().st_size
        remote = RemoteFile(file, self)
        stream = io.BufferedReader(remote, 2**16)
        stream.peek(1)  # the first answer tells the size
        if copy and self.room > 0 and (remote.size or 0) <= SMALL:
            content = stream.read(SMALL + 1)
            stream.close()
            if len(content) > SMALL:  # the server had not said how long it is
                return io.BufferedReader(RemoteFile(file, self), 2**16), None
            copy.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(copy.with_name(".lock")):
                write_file(copy, content)
            self.room -= len(content)
            return copy.open("rb"), len(content)
        return stream, remote.size


def copy_name(file: File) -> str:
    readable = re.sub(r"[^\w.-]", "_", file.basename, flags=re.ASCII)[-60:]
    return f"{hashlib.sha256(str(file.url).encode()).hexdigest()[:16]}-{readable}"


class RemoteFile(io.RawIOBase):
    """One open response, replaced after a seek or a failure."""

    def __init__(self, file: File, downloader: Downloader) -> None:
        self.file, self.downloader = file, downloader
        self.size, self.position = file.size, 0
        self.version: str | None = None  # the ETag
        self.ranges = True  # until the server shows otherwise
        self.jumped = False  # after a seek, ask for one read's worth only
        self.response: requests.Response | None = None
        self.stop: int | None = None  # where the open response ends

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.ranges and self.size is not None

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        target = offset + (0, self.position, self.size or 0)[whence]
        if target != self.position:
            self.hang_up()
            self.position, self.jumped = target, True
        return target

    def hang_up(self) -> None:
        if self.response is not None:
            self.response.close()
        self.response = None

    def close(self) -> None:
        self.hang_up()
        super().close()

    def readinto(self, buffer: Any) -> int:
        backoff, downloader = Backoff(self.file.name), self.downloader
        while True:
            try:
                data = self.receive(len(buffer))
                break
            except (Busy, requests.ConnectionError, requests.Timeout, urllib3.exceptions.HTTPError) as error:
                self.hang_up()
                patience = downloader.patience if downloader.reached else min(downloader.patience, FIRST_CONTACT)
                backoff.wait(error, patience, downloader.reached)
            except requests.RequestException as error:
                raise UserError(f"cannot fetch {self.file.name}: {error}.\nCheck the address. {BY_HAND}") from None
        buffer[: len(data)] = data
        self.position += len(data)
        if self.position == self.stop:
            self.hang_up()
        return len(data)

    def receive(self, count: int) -> bytes:
        if self.size is not None and self.position >= self.size:
            return b""
        response = self.response or self.connect(count)
        data = read_some(response, count) if self.position != self.size else b""
        if not data and self.size is not None and self.position < self.size:
            raise Busy(f"the connection closed at byte {self.position} of {self.size}")
        return data

    def connect(self, count: int) -> requests.Response:
        """Open a response whose next byte is the one at `position`."""
        name, last = self.file.name, self.position + count - 1 if self.jumped else ""
        headers = {"Range": f"bytes={self.position}-{last}", "Accept-Encoding": "identity", "User-Agent": "nanomill"}
        if name.startswith("hf://"):  # requests drops the token when a redirect leaves the hub's host
            from huggingface_hub.utils import build_hf_headers

            headers |= build_hf_headers()
        timeouts = [min(limit, max(self.downloader.patience, 1.0)) for limit in TIMEOUTS]
        response = requests.get(str(self.file.url), headers=headers, stream=True, timeout=(timeouts[0], timeouts[1]))
        self.response, self.jumped = response, False
        self.downloader.reached |= response.status_code < 500 or "Retry-After" in response.headers  # not a proxy's 502
        if response.status_code == 416 and self.size is None:  # nothing is left from here on
            self.size = self.position
            return response
        if not response.ok:
            raise refusal(name, response.status_code, response.headers)

        span = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", response.headers.get("Content-Range", ""))
        self.ranges = response.status_code == 206 and span is not None
        if self.ranges and span:
            at, self.stop, total = int(span[1]), int(span[2]) + 1, span[3]
        else:
            at, self.stop, total = 0, None, response.headers.get("Content-Length", "")
        size, version = int(total) if total.isdigit() else self.size, response.headers.get("ETag")
        if self.size not in (None, size) or (version and self.version not in (None, version)) or at > self.position:
            raise RunError(f"{name} changed on the server while it was being read.\nRun the same command again.")
        self.size, self.version = size, version or self.version
        while at < self.position:  # the server ignored Range, and started over
            if not (skipped := len(read_some(response, min(self.position - at, 2**20)))):
                raise Busy(f"the connection closed at byte {at}")
            at += skipped
        return response


def read_some(response: requests.Response, count: int) -> bytes:
    """Up to `count` bytes as stored. Unlike `read`, `read1` hands over what came before a connection dropped."""
    return response.raw.read1(count, decode_content=False) or b""


def hub_endpoint() -> str:
    return os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")


def hub_tree(
    source: str, kind: str, repo: str, revision: str | None, folder: PurePosixPath, recursive: bool
) -> dict[PurePosixPath, tuple[int, str] | None]:
    """What a folder on the hub holds: for a file its size and hash, for a folder None."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    backoff, api = Backoff(source), HfApi(endpoint=hub_endpoint())
    while True:
        try:
            requests.head(api.endpoint, timeout=TIMEOUTS)  # with no network, the library would try for half a minute
            entries = api.list_repo_tree(
                repo, str(folder) if folder.name else None, recursive=recursive, revision=revision, repo_type=kind
            )
            return {PurePosixPath(e.path): (e.size, e.blob_id) if isinstance(e, RepoFile) else None for e in entries}
        except Exception as error:  # the errors' classes follow the HTTP library, which differs between releases
            if (response := getattr(error, "response", None)) is None:
                backoff.wait(error, FIRST_CONTACT, reached=False)
            elif isinstance(refused := refusal(source, response.status_code, response.headers), Busy):
                backoff.wait(refused, 330.0, reached=True)  # the hub counts requests in five-minute windows
            else:
                raise refused from None
