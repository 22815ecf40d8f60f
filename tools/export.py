"""Write a model as a Hugging Face folder, which transformers loads, or as one file that llama.cpp and Ollama run.

    python -m tools.export MODEL --to=FOLDER
    python -m tools.export MODEL --to=FOLDER --dtype=bfloat16
    python -m tools.export RUN --to=FOLDER --adapter=True      a LoRA run's adapter for peft, in place of merging it
    python -m tools.export MODEL --to=model.gguf --bits=8

MODEL is a run, checkpoint, model folder or hub id; without it, the newest run under out/. Without --dtype the weights
keep their precision. The target must be new or an empty folder; --overwrite replaces an earlier export, and no more.
"""

from collections.abc import Sequence

from harness.checkpoints.models import chosen_model
from harness.errors import run_command
from harness.hf.target import ExportSettings, check_target, export
from harness.settings import ModelChoice
from harness.settings.cli import command_table, parse_command, read_given_and_model
from harness.settings.schema import pick


def main(argv: Sequence[str] | None = None) -> None:
    shown = ["to", "dtype", "bits", "adapter", "overwrite", "init_from", "out_dir"]
    table = command_table(ExportSettings)
    arguments = parse_command(argv, __doc__, table, shown)
    given = read_given_and_model(arguments, table)
    cfg = pick(ExportSettings, given)
    check_target(cfg)  # first, since the model may have to be downloaded
    export(chosen_model(pick(ModelChoice, given)), cfg)


if __name__ == "__main__":
    run_command(main)
