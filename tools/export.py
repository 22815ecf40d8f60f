"""Write a model as a Hugging Face folder, which transformers loads and llama.cpp converts.

    python -m tools.export --out_dir=RUN --to=FOLDER
    python -m tools.export --init_from=MODEL --to=FOLDER --dtype=bfloat16

With neither, the newest run under out/. Without --dtype the weights keep their precision. FOLDER must be new or
empty; --overwrite replaces an earlier export, and nothing else.
"""

import harness  # noqa: F401

# isort: split
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from harness.checkpoints.models import chosen_model
from harness.errors import UserError, note, run_command
from harness.files import read_json
from harness.hf.export import MARK, export_model
from harness.settings.cli import parse_args

EXPORTED = r"(|generation_|tokenizer_)config\.json|tokenizer\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"


def check_target(folder: Path, overwrite: bool) -> None:
    """An export takes the folder's place whole, so refuse one that holds anything of the user's."""
    if folder == Path.cwd() or folder.is_mount() or folder.is_file():
        raise UserError(f"an export cannot take the place of {folder}.\nName a new folder with --to.")
    names = sorted(path.name for path in folder.iterdir()) if folder.exists() else []
    if not names:
        return
    if "config.json" not in names or MARK not in read_json(folder / "config.json"):
        raise UserError(f"{folder} is not empty, and is not an earlier export.\nName a new folder with --to.")
    if added := [name for name in names if not re.fullmatch(EXPORTED, name)]:
        raise UserError(
            f"{folder} holds {', '.join(added[:3])}, which no export wrote.\nMove that away, or name a new folder."
        )
    if not overwrite:
        raise UserError(f"{folder} holds an earlier export.\nPass --overwrite to replace it, or name a new folder.")


def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse_args(argv, __doc__, ["out_dir", "init_from", "overwrite", "dtype", "to"])
    if not cfg.to:
        raise UserError("export needs a folder to write.\nPass --to=FOLDER.")
    folder = Path(cfg.to).expanduser().resolve()
    check_target(folder, cfg.overwrite)
    saved = chosen_model(cfg)
    export_model(saved, folder, getattr(torch, cfg.dtype) if cfg.dtype else None)
    note(f"exported {saved.folder} to {cfg.to}, as a {read_json(folder / 'config.json')['model_type']} model")


if __name__ == "__main__":
    run_command(main)
