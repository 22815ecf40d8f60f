import os

# Two busy torch processes that each want every core slow each other down badly. Subprocesses inherit this.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
from helpers import TINY, write_corpus

from harness.errors import UserError
from harness.hf import hub


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """An empty current folder with a small corpus in it."""
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path / "corpus.txt")
    return tmp_path


@pytest.fixture
def tiny(workspace):
    """Makes the settings of a run that takes a moment, as a dict. None unsets a key."""
    return lambda **changes: TINY | changes


@pytest.fixture
def chat_model():
    """The name of a published model with a chat template. Not every mirror of the hub serves it."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        hub.fetch(name, ["config.json"])
    except UserError as error:
        pytest.skip(str(error))
    return name
