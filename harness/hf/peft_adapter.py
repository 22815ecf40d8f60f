"""Writes a LoRA run's adapters without their base model, as the peft library saves them."""

from pathlib import Path

import torch
from torch import Tensor

from harness.checkpoints.adapters import AdaptedModel
from harness.checkpoints.folders import SavedModel
from harness.checkpoints.tensors import Rows, stored_tensors, write_safetensors
from harness.errors import UserError, note
from harness.files import new_folder, read_json, write_json
from harness.hf.conversion import check_runs_elsewhere
from harness.hf.importing import ImportedModel
from harness.hf.layout import Layout, layout


def export_adapter(saved: SavedModel, to: Path, dtype: torch.dtype | None = None) -> None:
    """Writes the folder `to`, in place of any earlier export. Without `dtype`, the matrices keep their precision."""
    if not isinstance(saved, AdaptedModel) or not isinstance(saved.base, ImportedModel):
        raise UserError(f"{saved.folder} is no adapter for a Hugging Face model.\nLeave out --adapter.")
    trained = dict(stored_tensors(saved.folder, "model"))
    if saved.tokenizer().vocab_size > saved.base.tokenizer().vocab_size:
        raise UserError("an adapter alone cannot carry the tokens of extend_vocab.\nLeave out --adapter.")
    check_runs_elsewhere(saved)
    if saved.lora.quantize:
        note("this adapter was trained beside four-bit weights: load its base with bitsandbytes' nf4")

    model_type = saved.base.model_type
    tensors = peft_tensors(trained, layout(model_type, saved.config()))
    if dtype is not None:
        tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    modules = {name.split(".")[-3] for name in tensors if ".lora_" in name}  # q_proj, of ...q_proj.lora_A.weight
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "fan_in_fan_out": model_type == "gpt2",  # whether the base stores its matrices transposed
        "r": saved.lora.rank,
        "lora_alpha": saved.lora.alpha,
        "base_model_name_or_path": saved.base.full_name(),
        "target_modules": sorted(modules),
    }
    # AutoModelForCausalLM loads only the text model of a multimodal Qwen3.5, but the whole of a multimodal Gemma 3.
    whole_type = read_json(saved.base.folder / "config.json")["model_type"]
    if whole_type == "gemma3":
        tensors = {name.replace(".model.model.", ".model.model.language_model."): t for name, t in tensors.items()}
        config["target_modules"] = rf".*language_model.*\.({'|'.join(sorted(modules))})"
    if whole_type == "qwen3_5":
        note("this adapter is for the text model: load its base with transformers' AutoModelForCausalLM")
    with new_folder(to) as draft:
        write_safetensors(tensors, draft / "adapter_model.safetensors", {"format": "pt"})
        saved.tokenizer().save_for_transformers(draft)
        write_json(draft / "adapter_config.json", config)


def peft_tensors(trained: dict[str, Rows], base_layout: Layout) -> dict[str, Tensor]:
    """Returns the matrices A and B for each of their layers. Those that we fuse get the same A, and their rows of B.

    Embeddings in which some rows have learned go along whole, and peft loads them over the base's.
    """
    tensors = {}
    for name, their_shapes in base_layout.items():
        if name in trained:
            [their_name] = their_shapes
            tensors[f"base_model.model.{their_name}"] = trained[name][:]
        adapter = name.removesuffix(".weight") + ".adapter"
        if f"{adapter}.a.weight" not in trained:
            continue
        a = trained[f"{adapter}.a.weight"][:]  # (rank, inputs)
        b = trained[f"{adapter}.b.weight"][:]  # (outputs, rank)
        outputs = [shape[0] for shape in their_shapes.values()]
        for their_name, their_b in zip(their_shapes, b.split(outputs), strict=True):
            layer = "base_model.model." + their_name.removesuffix(".weight")
            tensors[f"{layer}.lora_A.weight"] = a.clone()  # safetensors refuses tensors that share memory
            tensors[f"{layer}.lora_B.weight"] = their_b.clone()
    return tensors
