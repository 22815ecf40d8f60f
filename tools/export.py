"""Write a model as a Hugging Face folder, which transformers loads and llama.cpp converts.

    python -m tools.export MODEL --to=FOLDER
    python -m tools.export MODEL --to=FOLDER --dtype=bfloat16
    python -m tools.export RUN --to=FOLDER --adapter=True      a LoRA run's adapter for peft, in place of merging it

MODEL is a run, checkpoint, model folder or hub id; without it, the newest run under out/. Without --dtype the weights
keep their precision. FOLDER must be new or empty; --overwrite replaces an earlier export, and nothing else.
"""

import harness  # noqa: F401

# isort: split
from collections.abc import Sequence
from pathlib import Path

import torch

from harness.checkpoints.models import chosen_model
from harness.errors import UserError, note, run_command
from harness.files import own_files
from harness.hf.export import export_adapter, export_model
from harness.settings.cli import parse_args


def check_target(folder: Path, overwrite: bool) -> None:
    if folder == Path.cwd() or folder.is_mount() or folder.is_file():
        raise UserError(f"an export cannot take the place of {folder}.\nName a new folder with --to.")
    if not any(folder.glob("*")):
        return
    if "tokenizer_config.json" not in own_files(folder):
        raise UserError(f"{folder} is not empty, and is not an earlier export.\nName a new folder with --to.")
    if added := sorted({path.name for path in folder.iterdir()} - own_files(folder)):
        raise UserError(f"{folder} holds {added[0]}, which no export wrote.\nMove that away, or name a new folder.")
    if not overwrite:
        raise UserError(f"{folder} holds an earlier export.\nPass --overwrite to replace it, or name a new folder.")


def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse_args(argv, __doc__, ["to", "dtype", "adapter", "overwrite", "init_from", "out_dir"], takes_model=True)
    if not cfg.to:
        raise UserError("export needs a folder to write.\nPass --to=FOLDER.")
    folder = Path(cfg.to).expanduser().resolve()
    check_target(folder, cfg.overwrite)
    saved = chosen_model(cfg)
    (export_adapter if cfg.adapter else export_model)(saved, folder, getattr(torch, cfg.dtype) if cfg.dtype else None)
    note(f"exported {saved.folder} to {cfg.to}")


if __name__ == "__main__":
    run_command(main)
