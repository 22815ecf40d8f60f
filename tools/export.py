"""Write a model as a Hugging Face folder, which transformers loads, or as one file that llama.cpp and Ollama run.

    python -m tools.export MODEL --to=FOLDER
    python -m tools.export MODEL --to=FOLDER --dtype=bfloat16
    python -m tools.export RUN --to=FOLDER --adapter=True      a LoRA run's adapter for peft, in place of merging it
    python -m tools.export MODEL --to=model.gguf --bits=8

MODEL is a run, checkpoint, model folder or hub id; without it, the newest run under out/. Without --dtype the weights
keep their precision. The target must be new or an empty folder; --overwrite replaces an earlier export, and no more.
"""

import harness  # noqa: F401

# isort: split
from collections.abc import Sequence
from pathlib import Path

import torch

from harness.checkpoints.folders import SavedModel
from harness.checkpoints.models import chosen_model
from harness.errors import UserError, note, run_command
from harness.files import own_files
from harness.hf.export import export_adapter, export_model
from harness.settings import Config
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


def write_gguf(cfg: Config, file: Path, dtype: torch.dtype | None) -> SavedModel:
    from harness.hf.gguf_file import export_gguf, is_export

    if cfg.adapter:
        raise UserError("a GGUF file holds the merged model.\nLeave out --adapter, or name a folder with --to.")
    if cfg.bits not in (None, 8):
        raise UserError(f"export cannot write bits={cfg.bits}.\nPass --bits=8, or none and then run llama-quantize.")
    if file.exists() and not (file.is_file() and is_export(file)):
        raise UserError(f"{file} is not an earlier export to GGUF.\nMove it away, or name a new file with --to.")
    if file.exists() and not cfg.overwrite:
        raise UserError(f"{file} is an earlier export.\nPass --overwrite to replace it, or name a new file.")
    export_gguf(saved := chosen_model(cfg), file, dtype, eight_bits=cfg.bits == 8)
    return saved


def main(argv: Sequence[str] | None = None) -> None:
    keys = ["to", "dtype", "bits", "adapter", "overwrite", "init_from", "out_dir"]
    cfg = parse_args(argv, __doc__, keys, takes_model=True)
    if not cfg.to:
        raise UserError("export needs a folder or a file to write.\nPass --to=FOLDER or --to=NAME.gguf.")
    target, dtype = Path(cfg.to).expanduser().resolve(), getattr(torch, cfg.dtype) if cfg.dtype else None
    if cfg.to.lower().endswith(".gguf"):
        saved = write_gguf(cfg, target, dtype)
    elif cfg.bits is not None:
        raise UserError("only a GGUF file can be written in fewer bits.\nPass --to=NAME.gguf, or leave out --bits.")
    else:
        check_target(target, cfg.overwrite)
        (export_adapter if cfg.adapter else export_model)(saved := chosen_model(cfg), target, dtype)
    note(f"exported {saved.folder} to {cfg.to}")


if __name__ == "__main__":
    run_command(main)
