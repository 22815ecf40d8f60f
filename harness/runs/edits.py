"""Compares a command with a stored run: which stored settings still hold, and what has been edited."""

import json
import math
from collections.abc import Iterable
from pathlib import Path

from harness.checkpoints.adapters import merged
from harness.checkpoints.models import find_model
from harness.errors import UserError
from harness.files import Json
from harness.runs.code import edited_files
from harness.runs.record import Record, SavedState
from harness.settings import Config, LengthSettings
from harness.settings.defaults import FOLLOWERS, FROM_LENGTH, MAY_DIFFER_FROM_BASE, Facts, resolve
from harness.settings.keys import BATCH, LEARNING, LENGTH, flatten, keys_of
from harness.settings.schema import pick
from harness.tokenizer.vocabularies import kind_of, make_tokenizer

Edits = dict[str, str]  # for each edited key or file, the edit in words

# Each command says these anew. They are stored only to show how the run was last started.
EACH_START = ["out_dir", "overwrite", "dry_run", "eval_only", *keys_of("Machine")]

# The saved tensors and the data position would be of no use with another value of these.
FIXED = {"init_from", "optimizer", "block_size", "extend_vocab", *keys_of("Model", "Shape")} - {*MAY_DIFFER_FROM_BASE}


def as_stored(values: Json) -> Json:
    """Returns values as they would come back from the disk, where a tuple is a list."""
    return json.loads(json.dumps(values))


def changed_keys(record: Record, given: Json) -> set[str]:
    """Returns the keys that have been added, removed or given another value since the run was last started."""
    given = as_stored(given)
    changed = {key for key in record.given | given if record.given.get(key) != given.get(key)}
    if given.get("init_from") == "resume":
        changed.discard("init_from")
    return changed


def kept_settings(record: Record, given: Json) -> Json:
    """Returns the stored settings that still hold: all but the changed ones, and those that followed from them."""
    changed = changed_keys(record, given)
    outdated = {*changed, *EACH_START}
    for key in changed:
        outdated.update(FOLLOWERS.get(key, []))
    counts_tokens = "total_tokens" in given or "max_epochs" in given
    if counts_tokens and changed.intersection(BATCH):
        outdated.update(FROM_LENGTH)
    return {key: value for key, value in record.settings.items() if key not in outdated}


def stored_facts(state: SavedState) -> Facts:
    record = state.record
    facts = Facts(
        base_model=record.base_model,
        on_gpu=record.settings.get("device", "cpu").startswith("cuda"),
        step=state.step,
        tokens=state.progress["tokens"],
    )
    return record.corpus.added_to(facts)


def resumed_config(state: SavedState, given: Json) -> Config:
    """Returns the settings with which a stored run would go on under this command."""
    return resolve(given | kept_settings(state.record, given), stored_facts(state))


def edited_settings(state: SavedState, given: Json) -> Edits:
    """Returns the settings that decide what is learned, and that this command would change, as "key old → new".

    A default that is now spelled out is no edit, nor is another way of cutting the same rows into batches.
    """
    changed = changed_keys(state.record, given)
    cfg = resumed_config(state, given)
    old = state.record.settings
    new = as_stored(flatten(cfg))

    # `edited_base` compares init_from by its weights, and a change of hrr_local_window shows in `window`.
    ignored = {"init_from", "hrr_local_window"}
    if pick(LengthSettings, new | old).rows_per_step == cfg.rows_per_step:
        ignored.update(BATCH)
    differing = []
    for key in LEARNING:
        is_comparable = key in old or key in changed  # a setting may be newer than the run
        if key not in ignored and is_comparable and old.get(key) != new[key]:
            differing.append(key)
    causes = [key for key in differing if key in changed or key in FIXED]  # the others only followed from these
    return {key: f"{key} {old.get(key)} → {new[key]}" for key in causes or differing}


def edited_base(record: Record, given: Json, finished: bool) -> Edits:
    """Returns the edit, if init_from is not the model that the run started from.

    The same name is taken on trust until the run has finished: going on needs only its own checkpoint.
    """
    old = record.settings["init_from"]
    new = given.get("init_from", "scratch")
    if new == "resume" or (new == old and not finished):
        return {}
    is_same = Path(new).expanduser().resolve() == Path(old).expanduser().resolve()  # for want of a fingerprint
    if new != "scratch" and record.base_fingerprint:
        try:
            is_same = merged(find_model(new)).fingerprint() == record.base_fingerprint
        except UserError:
            if new != old:  # a base may be deleted once it has served, but a new name must be right
                raise
    if is_same:
        return {}
    return {"init_from": f"the weights of init_from={old}" if new == old else f"init_from {old} → {new}"}


def edited_tokenizer(record: Record, given: Json) -> Edits:
    """Returns the edit, if the tokenizer is a file on this machine that has changed under the same name."""
    name = given.get("tokenizer")
    if not name or name != record.settings.get("tokenizer") or record.base_model or record.settings.get("dataset"):
        return {}
    if kind_of(name) != "file" or not Path(name).expanduser().exists():
        return {}
    is_same = make_tokenizer(name).fingerprint == record.corpus.tokenizer
    return {} if is_same else {"tokenizer": f"the contents of tokenizer={name}"}


def edited_code(run: Path, record: Record) -> Edits:
    return {name: f"the code of {name}" for name in edited_files(run, record.code)}


def find_edits(run: Path, state: SavedState, given: Json) -> Edits:
    """Returns how this command differs from the stored run in its base model, tokenizer, settings and code."""
    finished = has_finished(state)
    base = edited_base(state.record, given, finished)
    tokenizer = edited_tokenizer(state.record, given) if finished else {}  # a stopped run has its own copy
    return base | tokenizer | edited_settings(state, given) | edited_code(run, state.record)


def has_finished(state: SavedState) -> bool:
    """Returns whether the run has made all the steps that it was last asked for."""
    return state.step >= state.record.settings["max_iters"]


def makes_longer(state: SavedState, given: Json) -> bool:
    """Returns whether this command asks a finished run for more steps. Only a setting of its length can do that."""
    changed = changed_keys(state.record, given).intersection(LENGTH)
    cfg = resumed_config(state, given)
    if not changed or cfg.max_iters <= state.step:
        return False
    if not cfg.max_minutes:
        return True

    # A budget of time would be spent all over again, so some limit must really have been loosened.
    old = state.record.given
    if cfg.max_minutes != old.get("max_minutes"):
        return cfg.max_minutes > old.get("max_minutes", 0)
    return any(given.get(key, math.inf) > old.get(key, math.inf) for key in changed)


def in_words(edits: Edits, keys: Iterable[str] | None = None) -> str:
    """Returns the edits, or those of some keys, as a list for a message."""
    wanted = set(edits if keys is None else keys)
    return ", ".join(text for key, text in edits.items() if key in wanted)
