"""Downloads of models, from a hub on loopback that fails in each of the real one's ways."""

import errno
import json
from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import finish, flags, start
from hf_models import write_model
from server import Handler, Server
from test_lora import LORA

from harness.errors import UserError, explain
from harness.hf.importing import import_model
from sample import load_model

COMMIT = "c" * 40
API = "/api/models/owner/model"
FILES = f"/owner/model/resolve/{COMMIT}"
WEIGHTS = f"{FILES}/model.safetensors"


@pytest.fixture
def hub(workspace, monkeypatch):
    """Serves owner/model to an empty cache. `hub.failures[path]` lists the statuses that come before its content."""
    files = {path.name: path.read_bytes() for path in write_model(workspace / "remote", "llama").iterdir()}
    listing = [{"rfilename": name} for name in files]
    served = {f"{FILES}/{name}": content for name, content in files.items()}
    for revision in ("main", COMMIT):
        served[f"{API}/revision/{revision}"] = json.dumps({"sha": COMMIT, "siblings": listing}).encode()

    def send_file(handler, content):
        failures = handler.server.owner.failures.get(handler.entry.path)
        if failures:
            handler.answer(failures.pop(), {"Retry-After": "0"})
        else:
            handler.answer(200, {"ETag": f'"{abs(hash(content))}"', "X-Repo-Commit": COMMIT}, content)

    with Server(served) as server:
        server.failures = {}
        monkeypatch.setattr("harness.hf.hub.FILES", {})
        monkeypatch.setattr(Handler, "send_file", send_file)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
        constants = {
            "ENDPOINT": server.url(),
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url("{repo_id}/resolve/{revision}/{filename}"),
            "HF_HUB_CACHE": str(workspace / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        yield server


def assert_loads():
    saved = import_model("owner/model")
    expected = import_model("remote")
    assert saved.tokenizer().fingerprint == expected.tokenizer().fingerprint
    torch.testing.assert_close(load_model(saved).state_dict(), load_model(expected).state_dict(), atol=0, rtol=0)


def test_one_429_on_any_request_is_waited_out(hub):
    hub.failures = {path: [429] for path in hub.files}
    assert_loads()
    assert hub.failures[f"{API}/revision/main"] == hub.failures[WEIGHTS] == []


@pytest.mark.parametrize(("path", "status"), [(WEIGHTS, 403), (WEIGHTS, 429), (f"{API}/revision/main", 429)])
def test_a_refusal_that_lasts_is_given_as_the_cause(hub, path, status):
    hub.failures = {path: [status] * 99}
    with pytest.raises(UserError, match=f"cannot download owner/model: .*{status}"):
        assert_loads()
    hub.failures = {}
    assert_loads()


def test_a_full_disk_is_given_as_the_cause(hub, monkeypatch):
    def write_to_full_disk(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")  # a failed write names no file

    saved = import_model("owner/model")
    monkeypatch.setattr("huggingface_hub.file_download.http_get", write_to_full_disk)
    with pytest.raises(OSError) as raised:
        saved.weights()
    assert "the disk is full" in explain(raised.value).message


def test_an_outage_before_the_weights_have_come_is_not_taken_for_a_model_without_any(hub):
    saved = import_model("owner/model")
    hub.down = True
    with pytest.raises(UserError, match="cannot download owner/model"):
        saved.weights()


def test_a_cached_model_takes_one_request_and_serves_when_that_fails(hub):
    assert_loads()
    for failures in ([], [429] * 99):
        hub.failures = {f"{API}/revision/main": failures}
        hub.log.clear()
        assert_loads()
        assert len(hub.log) == 1
    hub.down = True
    assert_loads()


@pytest.mark.slow
def test_only_one_of_two_processes_asks_the_hub(hub):
    env = {"HF_ENDPOINT": hub.url(), "HF_HOME": str(Path("home").resolve()), "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
    settings = LORA | {"init_from": "owner/model", "max_iters": 2}
    finish(start(*flags(**settings), ranks=2, env=env))
    requests = Counter(request.path for request in hub.log)
    assert requests[f"{API}/revision/main"] == 1
    assert requests[WEIGHTS] == 2  # HEAD and GET
