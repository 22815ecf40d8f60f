"""Opens a run, new or stopped: takes its folder, finds what it starts from, and resolves its settings."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from harness.checkpoints.adapters import AdaptedModel, keep_a_copy, merged
from harness.checkpoints.folders import SavedModel, checkpoints, has_whole_model, newest_whole, saved_result
from harness.checkpoints.migrate import FORMAT, read_model_config
from harness.checkpoints.models import find_model, read_model
from harness.checkpoints.new_tokens import with_new_tokens
from harness.checkpoints.probe import check_same_code, was_trained_by_other_code
from harness.checkpoints.untrained import untrained_rows
from harness.devices import has_fp8
from harness.distributed import World
from harness.errors import RunError, UserError, note, warn
from harness.files import Json, is_whole, lock_folder, own_files, read_json_or_empty, write_json
from harness.fitting import fit
from harness.hardware import device_name
from harness.retrying import NEXT_FIT
from harness.runs import folder as folders
from harness.runs.code import save_code
from harness.runs.command import Command
from harness.runs.edits import (
    FIXED,
    Edits,
    find_edits,
    has_finished,
    in_words,
    kept_settings,
    makes_longer,
    stored_facts,
)
from harness.runs.record import RECORD, Checkpoint, CorpusFacts, Record, read_state
from harness.settings import Config, RunSettings, checks
from harness.settings.defaults import Facts, resolve
from harness.settings.keys import DATA, flatten
from harness.settings.scale import Sizing
from harness.tokenizer import Tokenizer

ChooseSizing = Callable[[Json, Facts, World], Sizing]  # prepare/budgeting.py's, since it must look at the corpus

START_AGAIN = "Choose another --out_dir, or pass --overwrite to start again there."


@dataclass
class Run:
    """A run that is about to start or to go on. It writes to its folder only in `begin`, which training calls.

    Each of its settings comes from the first of these that has it:

    1. `chosen`: the length that harness/budget.py has worked out from max_minutes.
    2. `kept`: the checkpoint's stored value, unless this command has changed that setting or one that it follows from.
    3. `command.given`: the config files and flags.
    4. A default, which may depend on `facts` about the base model, the budget and the corpus.

    Last, harness/fitting.py chooses again those that only suit the machine, such as micro_batch_size.
    """

    command: Command
    world: World
    checkpoint: Checkpoint | None  # the newest whole one
    base: SavedModel | None  # init_from, if its weights are needed: in a new run, and with LoRA
    edits: Edits  # the settings and source files that have changed since that checkpoint
    sizing: Sizing = field(default_factory=Sizing)  # what a new run's budget has decided

    @property
    def folder(self) -> Path:
        return self.command.run.folder

    @cached_property
    def kept(self) -> Json:
        """The stored settings that this command leaves as they were."""
        if not self.checkpoint:
            return {}
        return kept_settings(self.checkpoint.state.record, self.command.given)

    @cached_property
    def facts(self) -> Facts:
        """What the defaults depend on, as far as that is known without the corpus."""
        if self.checkpoint:
            return stored_facts(self.checkpoint.state)
        if self.base:
            self.base.config()  # refuses a model that model.py can no longer build
            return Facts(base_model=self.base.settings, vocab_size=self.base.settings["vocab_size"], sizing=self.sizing)
        return Facts(sizing=self.sizing)

    @cached_property
    def untrained_rows(self) -> list[int]:
        """The tokens whose rows a new LoRA run on chats must train. A plan reads no weights, and so knows of none."""
        cfg = self.draft
        if self.checkpoint or not self.base or not cfg.lora_rank or cfg.extend_vocab or cfg.dry_run:
            return []
        return untrained_rows(self.base)

    @cached_property
    def next_fit(self) -> Json:
        """The tighter settings that the last start left for this one, if it ran out of memory."""
        if self.draft.dry_run:
            return {}
        return self.world.on_main(lambda: read_json_or_empty(self.folder / NEXT_FIT))

    @cached_property
    def draft(self) -> Config:
        """The settings before the corpus is known. They are good for preparing it, and for finding mistakes early."""
        return resolve(self.command.given | self.kept, self.facts)

    def facts_with(self, corpus: CorpusFacts) -> Facts:
        """Returns all that the defaults depend on."""
        return replace(
            corpus.added_to(self.facts),
            untrained_rows=self.untrained_rows if corpus.chats_in_a_row else [],
            on_gpu=self.world.device.type == "cuda",
            processes=self.world.size,
        )

    def settings(self, corpus: CorpusFacts, chosen: Json | None = None) -> Config:
        """Returns the run's settings, resolved and fitted to this machine."""
        chosen = chosen or {}
        cfg = resolve(self.command.given | self.kept | chosen, self.facts_with(corpus))
        earlier_fit = self.kept if self.was_on_this_kind_of_device() else {}  # a CPU's choices would not suit a GPU
        return fit(cfg, self.world, self.command.given | chosen, earlier_fit | self.next_fit)

    def was_on_this_kind_of_device(self) -> bool:
        if not self.checkpoint:
            return False
        kind = self.world.device.type
        stored = self.checkpoint.state.record.settings.get("device")  # such as "cuda:0"
        return stored is None or stored.startswith(kind)

    def has_changed(self, *keys: str) -> bool:
        """Returns whether a resumed run has another value than its stored one for any of these settings."""
        stored = self.checkpoint.state.record.settings if self.checkpoint else {}
        return any(stored[key] != getattr(self.draft, key) for key in keys if key in stored)

    def needs_timing(self) -> bool:
        """Returns whether max_minutes has yet to be turned into a number of steps."""
        return bool(self.draft.max_minutes) and "max_iters" not in self.kept and not self.draft.eval_only

    def starting_model(self, tokenizer: Tokenizer) -> SavedModel | None:
        """Returns the weights to load: the checkpoint's, init_from's, or None from scratch."""
        if self.checkpoint and self.draft.eval_only:
            saved = find_model(str(self.folder), self.draft.init_from if self.draft.pretrained else None)
            check_same_code(saved.folder)
            return saved
        if self.checkpoint:
            return self.checkpoint.model
        if not self.base:
            return None
        if self.draft.eval_only:
            check_same_code(self.base.folder)
        self.world.main_first(self.base.weights)  # rank 0 downloads them, and the others find them in the cache
        if self.draft.extend_vocab:
            return with_new_tokens(self.base, tokenizer)
        return self.base

    def check(self) -> None:
        """Refuses what is wrong with the settings, before any data is prepared."""
        cfg = self.draft
        if self.checkpoint:
            self.checkpoint.model.config()  # refuses a model that model.py can no longer build
            stored = self.checkpoint.state.record.settings
            fixed = in_words(self.edits, FIXED & stored.keys())
            if fixed:
                raise self.refusal(fixed)
        base_model = self.facts.base_model
        if base_model is None:
            checks.check_heads(cfg.model, self.command.given | self.kept)
        else:
            checks.check_context(cfg.block_size, base_model)
            checks.warn_of_ignored(cfg, self.command.given)
        checks.check_config(cfg, self.command.given)
        if cfg.fp8 and not has_fp8(self.world.device):
            problem = f"{device_name(self.world.device)} has no fp8, as an RTX 4090, an L4 or an H100 has"
            raise UserError(f"{problem}.\nPass --fp8=False.")

    def refusal(self, what: str) -> UserError:
        assert self.checkpoint
        cure = "Restore the setting, or take the run's own with --init_from=resume."
        return UserError(f"cannot resume {self.checkpoint.folder} with {what}.\n{cure} {START_AGAIN}\n{self.way_on()}")

    def way_on(self) -> str:
        """Returns advice on how to keep the weights of a run that cannot be resumed."""
        assert self.checkpoint
        return f"A new run in another --out_dir keeps what this one has learned: --init_from={self.checkpoint.folder}"

    def check_same_corpus(self, fingerprint: str, tokenizer: str) -> None:
        """Refuses to go on with other tokens. They are known by their fingerprints, wherever they are kept."""
        if not self.checkpoint:
            return
        stored = self.checkpoint.state.record.corpus
        if fingerprint != stored.fingerprint or tokenizer != stored.tokenizer:
            cause = in_words(self.edits, DATA) or "the text of its source has changed, or is read differently now"
            raise self.refusal(f"another corpus or tokenizer ({cause})")

    def earlier_result(self) -> Json | None:
        """Returns the result of a run that has nothing left to do. A damaged final/ or result gives None."""
        if not self.checkpoint or not has_nothing_to_train(self.checkpoint, self.command):
            return None
        result = self.world.on_main(lambda: saved_result(self.folder))
        if result.get("steps") != self.checkpoint.state.step:
            return None
        if not self.world.on_main(lambda: is_whole(self.folder / "final")):
            return None
        limits = "--max_iters and --max_epochs" if self.draft.max_epochs else "--max_iters"
        note(f"{self.folder} has already finished, at step {self.checkpoint.state.step}.")
        note(f"To go on, raise {limits} and pass --out_dir={self.folder}. To start again, pass --overwrite.")
        if not self.checkpoint.state.record.code:
            warn("it has no copy of its source, so an edit of the code since then cannot be noticed")
        return {"model": "final"} | result | {"out_dir": str(self.folder)}

    def begin(self, cfg: Config, corpus: CorpusFacts) -> Record:
        """Takes the folder over and writes the run's record.

        It is called only once the data and the weights have loaded, so a failed start with --overwrite loses nothing.
        """
        if self.edits:
            warn(f"resuming after changes: {in_words(self.edits)}")
        if self.base and not self.checkpoint and was_trained_by_other_code(self.base.folder):
            warn(f"{self.base.folder} was trained by code that computed something else; it goes on under today's")
        return self.world.on_main(lambda: self.write_record(cfg, corpus))

    def write_record(self, cfg: Config, corpus: CorpusFacts) -> Record:
        """Prepares the folder for this start, and writes code/ and record.json. Only rank 0 calls it."""
        if self.checkpoint:
            base_fingerprint = self.checkpoint.state.record.base_fingerprint
        else:
            base_fingerprint = self.base.fingerprint() if self.base else None
        self.make_room(cfg)
        if cfg.lora_rank and self.base and base_fingerprint:
            keep_a_copy(self.base, base_fingerprint, self.folder)
        record = Record(
            name=self.command.name,
            given=self.command.given | {"init_from": cfg.init_from},  # never "resume"
            settings=flatten(cfg),
            base_model=self.facts.base_model,
            base_fingerprint=base_fingerprint,
            corpus=corpus,
            code=save_code(self.folder / "code"),
        )
        write_json(self.folder / RECORD, {"format": FORMAT} | asdict(record))
        return record

    def make_room(self, cfg: Config) -> None:
        """Removes, or sets aside, what this start outdates."""
        (self.folder / NEXT_FIT).unlink(missing_ok=True)
        if cfg.overwrite:
            folders.clear(self.folder)
        if not self.checkpoint:
            folders.set_aside_best(self.folder, f"{self.folder} has no checkpoint, so the run starts again")
            return
        if was_trained_by_other_code(self.folder / "best"):
            folders.set_aside_best(self.folder, "the model has been edited")
        elif self.has_changed("eval_rows"):
            folders.set_aside_best(self.folder, "the run now validates on other rows")
        step = self.checkpoint.state.step
        folders.set_aside_damaged(self.folder, step)
        (self.folder / "result.json").unlink(missing_ok=True)  # of an earlier end
        if any(name.endswith(".py") for name in self.edits):  # a source file is among the edits
            folders.set_aside_code(self.folder, step)


def has_nothing_to_train(checkpoint: Checkpoint, command: Command) -> bool:
    """Returns whether the run has finished, and this command is to train but does not make it longer."""
    if command.run.eval_only or not has_finished(checkpoint.state):
        return False
    return not makes_longer(checkpoint.state, command.given)


def new_run(command: Command, world: World, choose_sizing: ChooseSizing) -> Run:
    """Returns a run that starts from the beginning, at the scale that its budget affords."""
    base = None
    if command.run.pretrained:
        find = partial(find_model, command.run.init_from)
        found = find() if command.run.dry_run else world.on_main(find)  # only one process asks the hub
        base = merged(found)
    run = Run(command, world, checkpoint=None, base=base, edits={})
    run.check()
    choose = partial(choose_sizing, command.given, run.facts, world)
    sizing = choose() if command.run.dry_run else world.on_main(choose)
    return replace(run, sizing=sizing)


def resumed_run(command: Command, world: World, checkpoint: Checkpoint) -> Run:
    folder = command.run.folder
    edits = world.on_main(lambda: find_edits(folder, checkpoint.state, command.given))
    if edits and has_nothing_to_train(checkpoint, command):
        raise UserError(f"{folder} has finished, and since then this has changed: {in_words(edits)}.\n{START_AGAIN}")
    base = checkpoint.model.base if isinstance(checkpoint.model, AdaptedModel) else None
    run = Run(command, world, checkpoint, base, edits)
    run.check()
    # The scores so far may not compare with those to come.
    if run.has_changed("eval_rows"):
        checkpoint.state.progress["best_val_loss"] = None
        checkpoint.state.history["first_scores"] = {}
    if run.has_changed("eval_text_start", "eval_text_chars"):
        checkpoint.state.history["first_text_scores"] = {}
    return run


@contextmanager
def open_run(command: Command, world: World, choose_sizing: ChooseSizing) -> Iterator[Run]:
    """Locks the run's folder for as long as the block lasts, and yields the run."""
    with ExitStack() as lock:

        def take_folder() -> Checkpoint | None:
            lock.enter_context(lock_folder(command.run.folder))
            folders.tidy(command.run.folder)
            folders.check_ownership(command.run.folder)
            return find_checkpoint(command.run)

        checkpoint = world.on_main(take_folder)  # rank 0 does it, and every process gets the result
        if checkpoint:
            yield resumed_run(command, world, checkpoint)
        else:
            yield new_run(command, world, choose_sizing)


def find_checkpoint(asked: RunSettings) -> Checkpoint | None:
    """Returns the newest whole checkpoint, or None for a run that may start from the beginning."""
    run = asked.folder
    saved = [] if asked.overwrite else checkpoints(run)
    if not saved:
        check_may_start(asked)
        return None
    folder = newest_whole(saved)
    if folder is None:
        raise RunError(f"every checkpoint in {run} is damaged.\nRestore one from a backup. {START_AGAIN}")

    state = read_state(folder)
    best = run / "best"
    if has_whole_model(best) and not was_trained_by_other_code(best):
        blend = read_model_config(best)["blend"]
        if blend:  # it was scored after the last checkpoint had been written
            state.progress["best_val_loss"] = blend["val_loss"]
    elif state.progress["best_val_loss"] is not None:
        note("if the run trains on, its next evaluation will write best/ anew")
        state.progress["best_val_loss"] = None
    return Checkpoint(read_model(folder, base_hint=asked.init_from if asked.pretrained else None), state)


def check_may_start(asked: RunSettings) -> None:
    """Refuses to start from the beginning where that is not what was meant, or would lose a model."""
    run = asked.folder
    if asked.init_from == "resume" or (asked.eval_only and not asked.pretrained):
        verb = "evaluate" if asked.eval_only else "resume"
        cure = "Drop --overwrite." if asked.overwrite else "Check --out_dir and --init_from."
        raise UserError(f"there is no checkpoint to {verb} in {run}.\n{cure}")
    if asked.overwrite:
        start = Path(asked.init_from).expanduser().resolve()
        if asked.pretrained and start.exists() and start.is_relative_to(run.resolve()):
            raise UserError(f"--overwrite would delete {asked.init_from}, its own start.\nChoose another --out_dir.")
    elif own_files(run / "final") or (run / "config.json").exists():
        raise UserError(f"{run} holds a finished model but no checkpoint to go on from.\n{START_AGAIN}")
