"""A loopback web server that misbehaves on request, and answers enough of the hub's API to stand in for it.

with Server({"/a.txt": b"text"}) as server:
    server.drop_after = 1000
    read(server.url("/a.txt"))
"""

import hashlib
import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

BLOCK = 2**16  # bytes written at once


@dataclass
class Request:
    path: str
    headers: dict  # with names in lower case
    status: int = 0
    sent: int = 0  # bytes of the body


class Server:
    """Serves `files`, a dict of path to bytes. As a hub it lists the paths under /datasets/OWNER/NAME/resolve/main/."""

    def __init__(self, files=None):
        self.files = {"/" + path.lstrip("/"): content for path, content in (files or {}).items()}
        self.log = []  # a Request for each one made
        self.redirects = {}  # path -> URL
        self.ignore_range = False
        self.send_length = True  # otherwise the body just ends, with no Content-Length
        self.drop_after = None  # bytes of a body after which its connection is closed
        self.drops = float("inf")  # how many times that happens
        self.busy = 0  # how many of the next requests get a 429
        self.busy_headers = {"Retry-After": "0"}
        self.down = False  # every connection is closed unanswered, until this is unset
        self.down_after = None  # bytes sent in all, after which `down` sets itself
        self.stalls = None  # a request with this in its path is never answered
        self.stopped = threading.Event()
        self.http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.http.owner = self

    def url(self, path=""):
        return f"http://127.0.0.1:{self.http.server_port}/{path.lstrip('/')}".rstrip("/")

    @property
    def sent(self):
        return sum(request.sent for request in self.log)

    def __enter__(self):
        threading.Thread(target=self.http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.stop()

    def stop(self):
        """Goes down for good: new connections are refused."""
        self.down = True
        self.stopped.set()
        self.http.shutdown()
        self.http.server_close()

    def tree(self, repo, folder, recursive):
        """Returns the hub's listing of a folder in a dataset."""
        root = f"/datasets/{repo}/resolve/main/"
        prefix = f"{root}{folder}/" if folder else root
        entries = {}
        for path, content in self.files.items():
            if not path.startswith(prefix):
                continue
            child, nested, _ = path.removeprefix(prefix).partition("/")
            if nested:
                entries[prefix + child] = {"type": "directory", "oid": "0"}
            if recursive or not nested:
                entries[path] = {"type": "file", "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        return [{"path": path.removeprefix(root), **entry} for path, entry in entries.items()]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        server = self.server.owner
        url = urlsplit(self.path)
        path = unquote(url.path)
        self.entry = Request(path, {name.lower(): value for name, value in self.headers.items()})
        server.log.append(self.entry)
        if server.stalls and server.stalls in path:
            server.stopped.wait()
        if server.down:
            return

        dataset = re.fullmatch(r"/api/datasets/(?P<repo>[^/]+/[^/]+)(/revision/main)?", path)
        listing = re.fullmatch(r"/api/datasets/(?P<repo>[^/]+/[^/]+)/tree/main/?(?P<folder>.*)", path)
        if server.busy:
            server.busy -= 1
            self.answer(429, server.busy_headers)
        elif path in server.redirects:
            self.answer(302, {"Location": server.redirects[path]})
        elif dataset:
            self.send_dataset_info(dataset["repo"])
        elif listing:
            self.send_listing(listing["repo"], listing["folder"], recursive="recursive=true" in url.query.lower())
        elif path in server.files:
            self.send_file(server.files[path])
        else:
            self.answer(404, {})

    do_HEAD = do_GET

    def send_dataset_info(self, repo):
        body = b'{"id": "a/b"}'
        if self.server.owner.tree(repo, "", recursive=False):
            self.answer(200, {}, body)
        else:
            self.answer(404, {"X-Error-Code": "RepoNotFound"}, body)

    def send_listing(self, repo, folder, recursive):
        entries = self.server.owner.tree(repo, folder, recursive)
        body = json.dumps(entries).encode()
        if entries:
            self.answer(200, {}, body)
        else:
            self.answer(404, {"X-Error-Code": "EntryNotFound"}, body)

    def send_file(self, content):
        size = len(content)
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        headers = {"ETag": f'"{hash(content)}"'}
        if self.server.owner.ignore_range or not span:
            self.answer(200, headers, content)
        elif int(span[1]) >= size:
            self.answer(416, {"Content-Range": f"bytes */{size}"})
        else:
            first = int(span[1])
            last = min(int(span[2] or size), size - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{size}"
            self.answer(206, headers, memoryview(content)[first : last + 1])

    def answer(self, status, headers, body=b""):
        server = self.server.owner
        self.entry.status = status
        self.send_response(status)
        if server.send_length:
            self.send_header("Content-Length", len(body))
        for name, value in headers.items():
            self.send_header(name, value)
        if server.drop_after is not None and server.drops > 0 and len(body) > server.drop_after:
            body = body[: server.drop_after]
            server.drops -= 1
        with suppress(ConnectionError):  # the client has read enough
            self.end_headers()
            if self.command == "GET":
                self.send_body(body)

    def send_body(self, body):
        """Writes a block at a time, until the body ends or the server goes down."""
        server = self.server.owner
        while self.entry.sent < len(body) and not server.down:
            room = BLOCK
            if server.down_after is not None:
                room = max(0, min(BLOCK, server.down_after - server.sent))
            block = body[self.entry.sent : self.entry.sent + room]
            self.entry.sent += len(block)
            if server.down_after is not None and server.sent >= server.down_after:
                server.down = True
                server.down_after = None
            self.wfile.write(block)
