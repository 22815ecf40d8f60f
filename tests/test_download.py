import random
import threading
import time
from email.utils import formatdate

import pytest
from reading import jsonl, parquet, read, reader, zstd
from server import Server

from harness.errors import RunError, UserError
from prepare.readers.documents import Reader
from prepare.sources import download, find
from prepare.sources.find import list_files

RECORDS = [{"text": random.Random(index).randbytes(500).hex(), "id": index} for index in range(600)]
TEXTS = [record["text"] for record in RECORDS]
FILES = {
    "a.jsonl": jsonl(RECORDS).encode(),
    "a.jsonl.zst": zstd(jsonl(RECORDS).encode()),
    "a.parquet": parquet(RECORDS, row_group_size=100),
}
REPO = "/datasets/owner/corpus/resolve/main"


class Clock:
    """Stands in for the time module: sleeping only moves it on."""

    def __init__(self):
        self.now = 0.0
        self.time = time.time

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(download, "time", Clock())
    return download.time


@pytest.fixture
def server():
    with Server(FILES) as server:
        yield server


@pytest.fixture
def hub(server, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", server.url())
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    for name in ["README.md", ".gitattributes", "train/1.jsonl", "train/0.jsonl", "train/more/2.jsonl", "val.jsonl"]:
        server.files[f"{REPO}/{name}"] = jsonl([{"text": name}]).encode()
    return server


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    "switches",
    [
        {},
        {"drop_after": 30_000},
        {"drop_after": 30_000, "send_length": False},
        {"drop_after": 100_000, "drops": 3, "ignore_range": True},
        {"ignore_range": True, "send_length": False},
        {"busy": 3},
    ],
    ids=str,
)
def test_a_bad_network_changes_neither_documents_nor_progress(server, name, switches):
    clean = list(reader(server.url(name)).documents())
    vars(server).update(switches)
    assert [document.text for document in clean] == TEXTS
    assert list(reader(server.url(name)).documents()) == clean


def test_a_dropped_download_resumes_where_it_stopped(server):
    server.drop_after = 50_000
    assert read(server.url("a.jsonl")) == TEXTS
    resumed = [request for request in server.log if "range" in request.headers]
    assert 0.9 < sum(request.sent for request in resumed) / len(FILES["a.jsonl"]) < 1.1


@pytest.mark.parametrize("header", ["seconds", "date"])
def test_a_429_is_waited_out_for_as_long_as_it_asks(server, clock, header):
    server.busy = 1
    server.busy_headers = {
        "seconds": {"Retry-After": "55"},
        "date": {"Retry-After": formatdate(time.time() + 55, usegmt=True)},
    }[header]
    assert read(server.url("a.jsonl")) == TEXTS
    assert 45 < clock.now <= 55 and len(server.log) == 2


@pytest.mark.parametrize("name", FILES)
def test_a_lasting_outage_is_a_failed_run_once_patience_is_spent(server, clock, name):
    server.down_after = 200_000
    with pytest.raises(RunError, match=f"gave up on .*{name}"):
        read(server.url(name), patience=100)
    assert clock.now == pytest.approx(100)


def test_an_outage_between_two_files_is_waited_out(server, clock):
    documents = Reader(list_files([server.url("a.jsonl"), server.url("a.jsonl.zst")])).documents()
    assert [next(documents).text for _ in TEXTS] == TEXTS
    server.down = True
    sleep = clock.sleep

    def sleep_until_it_is_back(seconds):
        sleep(seconds)
        server.down = clock.now < 60

    clock.sleep = sleep_until_it_is_back
    assert [document.text for document in documents] == TEXTS and clock.now >= 60


def test_a_wrong_address_or_no_network_fails_at_once_with_the_cure(server, clock):
    with pytest.raises(UserError, match="(?s)HTTP 404.*--source=FILE"):
        read(server.url("missing.txt"))
    server.down = True
    with pytest.raises(UserError, match="(?s)cannot reach.*--source=FILE"):
        read(server.url("a.jsonl"))
    assert clock.now < 5


def test_a_file_that_changes_midway_is_not_spliced(server):
    server.drop_after = 200_000
    documents = reader(server.url("a.jsonl")).documents()
    next(documents)
    server.files["/a.jsonl"] += b"\n"
    with pytest.raises(RunError, match="changed"):
        list(documents)


def test_a_web_page_is_not_taken_for_the_file(server):
    server.files["/blob/input.txt"] = b"\n<!DOCTYPE html><html>input.txt</html>"
    with pytest.raises(UserError, match="web page"):
        read(server.url("blob/input.txt"))


def test_a_small_file_is_fetched_once_and_then_works_offline(server, tmp_path):
    url = server.url("a.jsonl.zst?download=true")
    next(reader(url, cache_dir=tmp_path).documents())
    server.down = True
    assert read(url, cache_dir=tmp_path) == TEXTS and len(server.log) == 1


def test_a_cut_download_is_never_kept(server, tmp_path):
    server.down_after = 200_000
    with pytest.raises(RunError):
        read(server.url("a.jsonl"), cache_dir=tmp_path)
    server.down = False
    assert read(server.url("a.jsonl"), cache_dir=tmp_path) == TEXTS


@pytest.mark.parametrize("name", ["big.jsonl.zst", "big.parquet"])
def test_the_first_documents_of_a_large_file_need_little_of_it(server, tmp_path, name):
    big = (
        FILES["a.jsonl.zst"] * 100 if "zst" in name else parquet(RECORDS * 50, use_dictionary=False, compression="none")
    )
    server.files[f"/{name}"] = big
    server.drop_after = 2**20  # or a socket's buffers would blur the count
    assert next(reader(server.url(name), cache_dir=tmp_path).documents()).text == TEXTS[0]
    assert server.sent < len(big) / 4 and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "path, names",
    [
        ("", ["train/0.jsonl", "train/1.jsonl", "train/more/2.jsonl", "val.jsonl"]),
        ("/train/", ["train/0.jsonl", "train/1.jsonl", "train/more/2.jsonl"]),
        ("/train/*.jsonl", ["train/0.jsonl", "train/1.jsonl"]),
        ("/**/[2v]*.jsonl", ["train/more/2.jsonl", "val.jsonl"]),
        ("@main/train/1.jsonl", ["train/1.jsonl"]),
    ],
)
def test_hub_paths_name_files_folders_and_globs(hub, path, names):
    assert read(f"hf://datasets/owner/corpus{path}") == names


def test_a_hub_listing_waits_out_a_429(hub):
    hub.busy = 2
    assert len(list_files("hf://datasets/owner/corpus/train")) == 3


def test_a_hub_listing_that_never_comes_is_given_up(hub, monkeypatch):
    monkeypatch.setattr(find, "LISTING_TIMEOUT", 0.5)
    hub.stalls = "/tree/"
    threads = set(threading.enumerate())
    with pytest.raises(RunError, match="did not list"):
        list_files("hf://datasets/owner/corpus/train")
    hub.stopped.set()  # let the listing end, or it would go on asking this port during later tests
    for thread in set(threading.enumerate()) - threads:
        thread.join(timeout=10)


def test_offline_mode_keeps_away_from_the_hub(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        read("hf://datasets/owner/corpus/val.jsonl")
    assert not hub.log


@pytest.mark.parametrize("name", FILES)
def test_hub_files_of_any_format_are_read_with_the_token_whatever_netrc_says(hub, name, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login someone password made-up\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    hub.files[f"{REPO}/{name}"] = FILES[name]
    assert read(f"hf://datasets/owner/corpus/{name}") == TEXTS
    assert {request.headers["authorization"] for request in hub.log} == {"Bearer hf_made_up"}


def test_a_wrong_hub_path_is_named(hub):
    for path, message in [
        ("corpus/vall.jsonl", r"mean hf://datasets/owner/corpus/val\.jsonl"),
        ("corpus/*.csv", "no files"),
        ("other", "404"),
    ]:
        with pytest.raises(UserError, match=message):
            list_files(f"hf://datasets/owner/{path}")


def test_a_small_hub_file_works_offline_once_fetched(hub, tmp_path):
    for hub.down in (False, True):
        assert read("hf://datasets/owner/corpus/val.jsonl", cache_dir=tmp_path) == ["val.jsonl"]


def test_the_token_goes_to_the_hub_alone(hub):
    with Server({"/signed": hub.files[f"{REPO}/val.jsonl"], "/b.txt": b"text"}) as storage:
        hub.redirects[f"{REPO}/val.jsonl"] = storage.url("signed")
        assert read("hf://datasets/owner/corpus/val.jsonl") + read(storage.url("b.txt")) == ["val.jsonl", "text"]
    assert {request.headers.get("authorization") for request in hub.log if request.path != "/"} == {"Bearer hf_made_up"}
    assert len(storage.log) == 2 and "hf_made_up" not in str(storage.log)


def test_reading_again_keeps_no_more_files_than_there_is_room_for(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "CACHE_ROOM", 200)
    with Server({f"{index}.txt": b"x" * 100 for index in range(6)}) as server:
        files = list_files([server.url(f"{index}.txt") for index in range(6)])
        for _ in range(2):
            downloader = download.Downloader(tmp_path, patience=1)
            for file in [files[0], *files]:  # a file that is opened twice takes its room once
                stream, _size = downloader.open(file)
                with stream:
                    assert stream.read() == b"x" * 100
            assert len(list(tmp_path.glob("*.txt"))) == 2
