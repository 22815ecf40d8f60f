"""Reads what a comparison needs from a run's folder."""

from dataclasses import dataclass
from pathlib import Path

from harness.checkpoints.folders import saved_result
from harness.errors import UserError
from harness.files import Json, read_json_or_empty
from harness.report.metrics import read_rows
from harness.runs.record import RECORD, newest_state

WHOLE_VALIDATION = "whole_validation.json"  # a sweep adds it where its runs were validated on different rows

# These settings decide which text is held out.
TEXT_KEYS = ("dataset", "val_source", "text_field", "fields", "train_on")
SPLIT_KEYS = ("source", "val_fraction", "max_chars", "max_tokens")  # only where there is no val_source


@dataclass
class LoggedRun:
    folder: Path
    rows: list[Json]  # of metrics.jsonl
    result: Json  # empty unless it has finished
    settings: Json  # all of them, resolved
    given: Json
    code: dict[str, str]  # the hash of each file in its code/
    corpus: Json  # the fingerprints of its tokens and its tokenizer

    @property
    def problem(self) -> str:
        """Why it cannot be ranked, or "" if it can."""
        if not self.result:
            has_failed = self.rows[-1].get("reason", "signal") not in ("signal", "finished")
            return "failed" if has_failed else "unfinished"
        if self.result.get("diverged"):
            return "diverged"
        return "not validated" if self.result["val_loss"] is None else ""

    @property
    def held_out(self) -> str:
        """A key that is equal for runs that were validated on the same text."""
        keys = TEXT_KEYS if self.settings.get("val_source") else TEXT_KEYS + SPLIT_KEYS
        return str([self.settings.get(key) or None for key in keys])

    @property
    def scored_rows(self) -> str:
        """A key that is equal for runs whose evaluations took the same sample of that text."""
        if not self.settings.get("eval_rows"):
            return "all"
        return str([self.settings["eval_rows"], self.settings["block_size"], self.corpus.get("tokenizer")])

    def own_scores(self) -> Json:
        """Returns val_loss and val_bpb of the model that the run stands for."""
        result = self.result
        loss = result["best_val_loss"] if result.get("model") == "best" else result["val_loss"]
        return {"val_loss": loss, "val_bpb": result["val_bpb"] * loss / result["val_loss"]}

    def whole_scores(self) -> Json:
        """Returns the same over all of the validation split, or nothing if that was not scored."""
        if self.scored_rows == "all":
            return self.own_scores()
        stored = read_json_or_empty(self.folder / WHOLE_VALIDATION)
        return stored if stored.get("result") == self.result else {}  # they differ if it was trained again since


def read_run(path: Path) -> LoggedRun:
    """Takes a run's folder, or its metrics.jsonl. A log alone will do, since its `start` rows have the settings."""
    log = path if path.is_file() else path / "metrics.jsonl"
    rows = read_rows(log, thinned=True)
    if not rows:
        raise UserError(f"there are no metrics in {log}.\nName the folder of a run that has started.")
    folder = log.parent
    result = saved_result(folder)

    state = newest_state(folder)
    if state:
        record = state.record
        return LoggedRun(folder, rows, result, record.settings, record.given, record.code, vars(record.corpus))
    stored = read_json_or_empty(folder / RECORD)
    starts = [row.get("settings", {}) for row in rows if row["event"] == "start"]
    settings = stored.get("settings") or (starts[-1] if starts else {})
    given = stored.get("given", {})
    return LoggedRun(folder, rows, result, settings, given, stored.get("code", {}), stored.get("corpus", {}))
