"""Train every combination of some settings, and say which is best.

python -m tools.sweep [CONFIG] --vary learning_rate=1e-3,3e-3 --vary mlp=swiglu,gelu --seeds=3

--vary KEY=A,B takes any setting of train.py. The other settings apply to every run.
Without --vary or --seeds it compares tokenizers over corpora, in bits per character, starting from config/sweep.py:

python -m tools.sweep --quick --only_corpus=python               a trial of one row of that grid
python -m tools.sweep --corpora=a.txt,b/ --schemes=char,bpe512   your own
"""

# The docstring above is the command's help, so the map of files is here:
#   vary.py     the sweep over any settings
#   grid.py     the sweep over corpora and tokenizers, with names.py, texts.py and scores.py
#   loop.py     what both share: jobs, failures and results.json

import argparse
from collections.abc import Sequence

from harness.devices import world_size
from harness.errors import UserError
from harness.settings.cli import command_table, parse_command
from tools.sweep.grid import GridSettings, sweep_grid
from tools.sweep.vary import SeedSettings, sweep_settings

MOST_USED = "seeds force out_dir corpora schemes quick only_corpus only_scheme start max_iters max_chars device"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.sweep", add_help=False, allow_abbrev=False)
    parser.add_argument("--vary", action="append", default=[])  # the one flag that may come several times
    own, rest = parser.parse_known_args(argv)
    table = command_table(SeedSettings) | command_table(GridSettings)
    arguments = parse_command(rest, __doc__, table, MOST_USED.split())
    if world_size() > 1:
        raise UserError("the sweep runs in one process.\nStart it with python, not torchrun.")
    if own.vary or "seeds" in arguments.flags:
        sweep_settings(own.vary, arguments)
    else:
        sweep_grid(arguments)
