"""What a cell stores in cell.json, and what has been edited since it was trained.

Its settings and its code are judged by its run's own record. cell.json adds only what that record cannot tell.
"""

from dataclasses import asdict, dataclass
from pathlib import Path

from harness.files import Json, read_json, write_json
from harness.runs.edits import find_edits, resumed_config
from harness.runs.record import newest_state

RECORD = "cell.json"
FORMAT = 1

# A run knows these by name, and may have been given the excerpt's in place of the corpus's. So cell.json judges them.
INPUT_KEYS = ("source", "tokenizer", "fields", "val_source")
# These change nothing that is learned, but they pick the best step, which is the one that is scored.
EVAL_KEYS = ("eval_interval", "eval_iters")


@dataclass
class Scores:
    """What a finished cell has measured. docs/sweep.md describes each field."""

    corpus: str
    scheme: str
    vocab_size: int
    tokens_per_char: float
    val_loss: float
    bits_per_char: float
    bpb: float
    sample: str
    lossy: bool
    lost_chars: int
    val_chars: int
    val_bytes: int
    best_step: int
    params: int
    source: str
    tokenizer: str
    quick: bool
    steps: int


@dataclass
class CellRecord:
    """What cell.json holds."""

    settings: Json  # `Cell.inputs`
    sampling: Json  # `Cell.sampling`
    result: Scores | None  # None until it has finished


def read_record(folder: Path) -> CellRecord | None:
    """Returns the record in a cell's folder, or None if the cell has not begun."""
    if not (folder / RECORD).exists():
        return None
    stored = read_json(folder / RECORD, FORMAT)
    result = Scores(**stored["result"]) if stored.get("result") else None
    return CellRecord(stored["settings"], stored["sampling"], result)


def write_record(folder: Path, record: CellRecord) -> None:
    write_json(folder / RECORD, {"format": FORMAT} | asdict(record))


def edited_inputs(record: CellRecord, inputs: Json) -> list[str]:
    """Returns those of the inputs that differ from the record's, each as "key old → new"."""
    edits = []
    for key, new in inputs.items():
        old = record.settings.get(key, new)
        if old != new:
            edits.append(f"{key} {old} → {new}")
    return edits


def edited_run(folder: Path, given: Json) -> list[str]:
    """Returns how the given settings, but for INPUT_KEYS, and today's code differ from those of a cell's run."""
    state = newest_state(folder)
    if not state:
        return ["no checkpoint is left to tell how"]
    shared = {key: value for key, value in given.items() if key not in INPUT_KEYS}
    own_inputs = {key: value for key, value in state.record.given.items() if key in INPUT_KEYS}
    asked = shared | own_inputs

    edits = list(find_edits(folder, state, asked).values())
    cfg = resumed_config(state, asked)
    for key in EVAL_KEYS:
        old = state.record.settings[key]
        new = getattr(cfg, key)
        if old != new:
            edits.append(f"{key} {old} → {new}")
    return edits
