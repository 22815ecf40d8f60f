"""What a run is: its record. Every checkpoint's state.json holds it, beside the run's progress."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.checkpoints.folders import SavedModel, checkpoints
from harness.checkpoints.migrate import read_run_state
from harness.errors import UserError
from harness.files import MANIFEST, Json, read_json, sha256
from harness.settings.defaults import Facts

RECORD = "record.json"  # a copy of the newest record, at the top of the run's folder


@dataclass
class CorpusFacts:
    fingerprint: str  # of the tokens
    tokenizer: str  # its fingerprint
    vocab_size: int  # rows of the model's embedding, which may be padded
    epoch_rows: int  # as first known: a stream's is an estimate, and the schedule must not move with it
    block_size: int = 0  # if the corpus chose it
    chat_rows: int = 0  # rows that are drawn until every chat has been
    chats_in_a_row: float = 0  # on average; 0 in running text
    sampling: Json = field(default_factory=dict)  # the settings that came with the tokenizer's model

    def added_to(self, facts: Facts) -> Facts:
        """Returns the facts that defaults depend on, with the corpus's filled in."""
        return replace(
            facts,
            vocab_size=self.vocab_size,
            epoch_rows=self.epoch_rows,
            block_size=self.block_size,
            chat_rows=self.chat_rows,
            chats_in_a_row=self.chats_in_a_row,
            sampling=self.sampling,
        )


@dataclass
class Record:
    name: str | None  # of the command that made it, as in "fineweb-seed=1"; None if that was not stored
    given: Json  # what config files and flags said
    settings: Json  # all of them, resolved
    base_model: Json | None  # the shape of init_from; None from scratch
    base_fingerprint: str | None  # of its weights
    corpus: CorpusFacts
    code: dict[str, str]  # the hash of each source file, as it is in the run's code/


@dataclass
class SavedState:
    """What state.json holds."""

    record: Record
    progress: Json  # train.py's TrainState
    history: Json  # the report's History
    scaler: Json  # fp16's loss scale
    bookmarks: list[Json | None]  # where each stream stands

    @property
    def step(self) -> int:
        return self.progress["step"]


@dataclass
class Checkpoint:
    """A model folder that also holds the optimizer's tensors and state.json."""

    model: SavedModel
    state: SavedState

    @property
    def folder(self) -> Path:
        return self.model.folder


def read_state(checkpoint: Path) -> SavedState:
    stored = read_run_state(checkpoint)
    corpus = CorpusFacts(**stored["record"].pop("corpus"))
    record = Record(corpus=corpus, **stored["record"])
    return SavedState(record, stored["progress"], stored["history"], stored["scaler"], stored["bookmarks"])


def newest_state(run: Path) -> SavedState | None:
    """Returns a run's newest state.json that is whole. It is quick, since the weights beside it are not hashed."""
    for folder in reversed(checkpoints(run)):
        with suppress(OSError, UserError):
            manifest = read_json(folder / MANIFEST)
            if all(manifest.get(name) == sha256(folder / name) for name in ("state.json", "config.json")):
                return read_state(folder)
    return None
