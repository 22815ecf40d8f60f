"""Write token bins, and nothing else: python -m prepare [CONFIG...] [--key=value...]"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from harness.checkpoints.models import find_model
from harness.distributed import planned_world
from harness.errors import UserError, note, run_command
from harness.files import Json
from harness.settings import Config, DataSettings, MachineSettings
from harness.settings.cli import command_table, parse_command, read_given
from harness.settings.defaults import Facts, default_block_size, is_given_a_shape, longest_block_size, resolve
from harness.settings.schema import Range, pick
from harness.tokenizer import Tokenizer
from prepare import check_source, open_folder
from prepare.bins.foreign import is_foreign
from prepare.budgeting import choose_sizing
from prepare.dataset import find_dataset
from prepare.show import show_documents
from prepare.vocabulary import extended


@dataclass(kw_only=True)
class PrepareSettings(DataSettings):
    show: Annotated[int, "print the first N documents of each split (-1: all)", Range(least=-1)] = 0


def prepare_bins(cfg: DataSettings, tokenizer: Tokenizer | None, show: int, longest_block: int) -> None:
    """Writes the bins if need be, says where they are, and prints `show` documents of each split."""
    folder = find_dataset(cfg, tokenizer, cfg.overwrite, longest_block)
    asks_to_write = cfg.source is not None and not show
    if asks_to_write and is_foreign(folder):
        raise UserError(f"{folder} holds another trainer's bins.\nMove them, or choose another --dataset.")
    corpus = open_folder(folder, cfg, tokenizer, produce=False)
    if any(part.feed for part in corpus.parts):
        note(f"{folder} has only the first part of the stream; training prepares the rest as it goes")
    else:
        note(f"the bins are in {folder}")
    show_documents(corpus, show)


def settings_of_run(given: Json) -> Config:
    """Returns the settings at the scale that train.py would choose, so that it finds these bins."""
    sizing = choose_sizing(given, Facts(), planned_world(pick(MachineSettings, given)))
    return resolve(given, Facts(sizing=sizing))


def main(argv: Sequence[str] | None = None) -> None:
    table = command_table(PrepareSettings)
    given = read_given(parse_command(argv, __doc__, table, ["show", "overwrite", "init_from", "Data"]), table)
    cfg = pick(PrepareSettings, {"block_size": default_block_size(base_model=None)} | given)
    check_source(cfg)

    tokenizer = None
    base_model = None
    if cfg.pretrained:
        base = find_model(cfg.init_from)
        base_model = base.settings
        cfg.block_size = given.get("block_size", default_block_size(base_model))
        tokenizer = base.tokenizer()
        if cfg.extend_vocab:
            tokenizer = extended(cfg, tokenizer)
    elif given.get("total_tokens") or given.get("max_minutes") or is_given_a_shape(given):
        run = settings_of_run(given)
        cfg.tokenizer = run.tokenizer
        cfg.block_size = run.block_size
    longest_block = 0 if "block_size" in given else longest_block_size(base_model)
    prepare_bins(cfg, tokenizer, cfg.show, longest_block)


if __name__ == "__main__":
    run_command(main)
