"""Checks where an export is to go, and writes it there in the format that the name asks for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import torch

from harness.checkpoints.folders import SavedModel
from harness.errors import UserError, note
from harness.files import own_files
from harness.hf.export import export_model
from harness.hf.peft_adapter import export_adapter


@dataclass(kw_only=True)
class ExportSettings:
    to: Annotated[str | None, "the folder to write, or NAME.gguf for llama.cpp and Ollama"] = None
    bits: Annotated[int | None, "for GGUF: 8 stores the matrices as Q8_0"] = None
    adapter: Annotated[bool, "write a LoRA run's adapter alone, as peft saves one, and do not merge it"] = False
    dtype: Annotated[Literal["float32", "bfloat16", "float16"] | None, "precision; unset, the weights' own"] = None
    overwrite: Annotated[bool, "replace an earlier export"] = False

    @property
    def target(self) -> Path:
        return Path(self.to or "").expanduser().resolve()

    @property
    def as_gguf(self) -> bool:
        return (self.to or "").lower().endswith(".gguf")


def check_folder(folder: Path, cfg: ExportSettings) -> None:
    """Refuses flags that a folder cannot honour, and a target that holds anything but an export to be replaced."""
    if cfg.bits is not None:
        raise UserError("only a GGUF file can be written in fewer bits.\nPass --to=NAME.gguf, or leave out --bits.")
    if folder == Path.cwd() or folder.is_mount() or folder.is_file():
        raise UserError(f"an export cannot take the place of {folder}.\nName a new folder with --to.")
    present = {path.name for path in folder.glob("*")}
    if not present:
        return
    ours = own_files(folder)
    if "tokenizer_config.json" not in ours:  # every export has one, and no model folder of a run does
        raise UserError(f"{folder} is not empty, and is not an earlier export.\nName a new folder with --to.")
    added = present - ours
    if added:
        raise UserError(f"{folder} holds {min(added)}, which no export wrote.\nMove that away, or name a new folder.")
    if not cfg.overwrite:
        raise UserError(f"{folder} holds an earlier export.\nPass --overwrite to replace it, or name a new folder.")


def check_gguf(file: Path, cfg: ExportSettings) -> None:
    """Refuses flags that a GGUF file cannot honour, and a target that is anything but an export to be replaced."""
    from harness.hf.gguf_file import is_export  # its library is slow to import

    if cfg.adapter:
        raise UserError("a GGUF file holds the merged model.\nLeave out --adapter, or name a folder with --to.")
    if cfg.bits not in (None, 8):
        raise UserError(f"export cannot write bits={cfg.bits}.\nPass --bits=8, or none and then run llama-quantize.")
    if not file.exists():
        return
    if not file.is_file() or not is_export(file):
        raise UserError(f"{file} is not an earlier export to GGUF.\nMove it away, or name a new file with --to.")
    if not cfg.overwrite:
        raise UserError(f"{file} is an earlier export.\nPass --overwrite to replace it, or name a new file.")


def check_target(cfg: ExportSettings) -> None:
    if not cfg.to:
        raise UserError("export needs a folder or a file to write.\nPass --to=FOLDER or --to=NAME.gguf.")
    if cfg.as_gguf:
        check_gguf(cfg.target, cfg)
    else:
        check_folder(cfg.target, cfg)


def export(saved: SavedModel, cfg: ExportSettings) -> None:
    write(saved, cfg)
    note(f"exported {saved.folder} to {cfg.to}")


def write(saved: SavedModel, cfg: ExportSettings) -> None:
    """Writes the model to a target that `check_target` has passed."""
    dtype = getattr(torch, cfg.dtype) if cfg.dtype else None
    if cfg.as_gguf:
        from harness.hf.gguf_file import export_gguf

        export_gguf(saved, cfg.target, dtype, eight_bits=cfg.bits == 8)
    elif cfg.adapter:
        export_adapter(saved, cfg.target, dtype)
    else:
        export_model(saved, cfg.target, dtype)
