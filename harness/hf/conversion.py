"""Turns one of our models into a Hugging Face architecture and its tensors, from which each format is then written."""

from dataclasses import dataclass

import torch
from torch import Tensor

from harness.checkpoints.adapters import AdaptedModel, merged
from harness.checkpoints.folders import SavedModel
from harness.checkpoints.probe import check_same_code
from harness.checkpoints.tensors import Rows, common_dtype
from harness.errors import UserError, warn
from harness.files import Json
from harness.hf.architectures import ARCHITECTURES
from harness.hf.layers import layer_obstacles, layer_settings
from harness.hf.layout import Shape, layout
from harness.hf.reference import adapters_can_be_merged, code_obstacles
from harness.hf.rope import LLAMA3_ROPE
from harness.settings.schema import pick
from model import ModelConfig

# These never stop an export. Absent gains become ones, learned positions use no theta, and a softcap gets a warning.
HARMLESS = ("dropout", "softcap", "norm_gain", "rope_theta")


# ---- Choosing the architecture ----


def obstacles(settings: Json) -> list[str]:
    """Returns, as `key=value`, those of ModelConfig's fields that keep a model from being exported."""
    return obstacles_for(nearest_type(settings), settings)


def nearest_type(settings: Json) -> str:
    """Returns the model_type that has the fewest obstacles.

    Only architectures with the model's qk_norm are candidates. The default model has QK-norm, so a refusal should name
    the setting that the user changed, and never that one.
    """
    candidates = []
    for model_type, architecture in ARCHITECTURES.items():
        if architecture.fixed["qk_norm"] == bool(settings["qk_norm"]):
            candidates.append(model_type)
    return min(candidates, key=lambda model_type: len(obstacles_for(model_type, settings)))


def obstacles_for(model_type: str, settings: Json) -> list[str]:
    """Returns the settings that this architecture cannot express, as `key=value`."""
    architecture = ARCHITECTURES[model_type]
    free = {*architecture.keys, *HARMLESS}
    fixed = dict(architecture.fixed)
    if model_type == "gpt2":
        fixed["n_kv_head"] = settings["n_head"]
        fixed["head_dim"] = settings["n_embd"] / settings["n_head"]
        free.add("bias")  # absent ones become zeros
    if model_type in ("llama", "gemma3_text") and settings["n_embd"] % settings["n_head"]:
        free.remove("n_head")  # transformers 5 insists that it divides the width, whatever head_dim is
    scaling = settings.get("rope_scaling")
    if scaling and set(scaling) != set(LLAMA3_ROPE):
        free.discard("rope_scaling")  # only Llama 3's kind is written for a whole model

    by_layer = ("layer_pattern", *layer_settings(model_type))  # `layer_obstacles` judges these
    found = []
    for key, value in settings.items():
        if key in free or key in by_layer:
            continue
        fits = value == fixed[key] if key in fixed else not value  # a setting that it does not know must be off
        if not fits:
            found.append(f"{key}={value}")
    return found + layer_obstacles(model_type, pick(ModelConfig, settings))


# ---- Cutting our tensors into theirs ----


@dataclass
class Part:
    """Locates one of their tensors, as a range of rows in one of ours. It stays on disk until it is read."""

    source: Rows
    first_row: int
    shape: Shape

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        """Returns its values, a matrix as (outputs, inputs). `name` is only for messages."""
        end = self.first_row + self.shape[0]
        tensor = self.source[self.first_row : end].to(dtype)
        if dtype == torch.float16 and tensor.isinf().any():
            raise UserError(f"{name} has values too large for float16.\nExport with --dtype=bfloat16.")
        return tensor


@dataclass
class Converted:
    """Holds a model as it is to be written: its architecture, its tensors and their precision."""

    model_type: str
    parts: dict[str, Part]  # by their names in transformers
    dtype: torch.dtype
    vector_dtypes: dict[str, torch.dtype]  # these override `dtype`: a Qwen3.5 in bf16 has a few vectors in fp32

    def dtype_of(self, name: str) -> torch.dtype:
        return self.vector_dtypes.get(name, self.dtype)


def check_runs_elsewhere(saved: SavedModel) -> None:
    """Refuses a model that other programs would not run as it was trained."""
    cure = "Train without that to export; nanomill's own commands take the model as it is."
    reasons = obstacles(saved.settings)
    if reasons:
        raise UserError(f"an export cannot express {', '.join(reasons)}.\n{cure}")
    check_same_code(saved.folder)
    reasons = code_obstacles(nearest_type(saved.settings), saved.config())
    if isinstance(saved, AdaptedModel) and not adapters_can_be_merged(saved.lora.rank, saved.lora.alpha):
        reasons.append("harness/lora.py has been edited, and its adapters are no longer plain LoRA")
    if reasons:
        raise UserError(f"this model cannot be exported: {'; '.join(reasons)}.\n{cure}")


def convert(saved: SavedModel, dtype: torch.dtype | None) -> Converted:
    """Returns the model in their terms, with any adapters merged. Without `dtype`, it keeps its precision."""
    check_runs_elsewhere(saved)
    cap = saved.settings.get("softcap")
    if cap:
        warn(f"the format has no softcap: the export's logits are not capped at {cap:g}, so it will score differently")

    model_type = nearest_type(saved.settings)
    weights = merged(saved).weights()
    parts = split_weights(weights, model_type, saved.config())
    if dtype:
        return Converted(model_type, parts, dtype, vector_dtypes={})
    matrix_dtype = common_dtype(tensor for tensor in weights.values() if len(tensor.shape) > 1)
    vectors = {name: part.source for name, part in parts.items() if len(part.shape) == 1}
    return Converted(model_type, parts, matrix_dtype, {name: vector[:1].dtype for name, vector in vectors.items()})


def split_weights(weights: dict[str, Rows], model_type: str, config: ModelConfig) -> dict[str, Part]:
    """Returns their tensors by name. Each of ours must have a place among them."""
    tensors = layout(model_type, config)
    extra = [name for name in weights if name not in tensors]
    if extra:
        raise UserError(f"a {model_type} has no place for {', '.join(extra[:3])}.\nOnly model.py can run this model.")

    parts = {}
    for name, their_shapes in tensors.items():
        shape = stacked_shape(list(their_shapes.values()))
        source = weights[name] if name in weights else neutral_tensor(name, shape, model_type, config)
        if source is None or tuple(source.shape) != shape:
            raise UserError(f"the saved model has no {name} of shape {shape}.\nRestore its folder, or name another.")
        first_row = 0
        for their_name, their_shape in their_shapes.items():
            parts[their_name] = Part(source, first_row, their_shape)
            first_row += their_shape[0]
    return parts


def stacked_shape(shapes: list[Shape]) -> Shape:
    n_rows = sum(shape[0] for shape in shapes)
    row_shape = shapes[0][1:]
    return (n_rows, *row_shape)


def neutral_tensor(name: str, shape: Shape, model_type: str, config: ModelConfig) -> Tensor | None:
    """Returns a gain or a bias that has no effect, if the architecture needs this one and our model has none."""
    if name.endswith("norm.weight") and not config.norm_gain:
        return torch.zeros(shape) if config.norm == "rms_centred" else torch.ones(shape)
    if name.endswith("bias") and not config.bias and model_type == "gpt2":
        return torch.zeros(shape)
    return None
