"""Reads a Hugging Face model, from the hub or a folder, as one of ours. Each file is fetched when it is needed."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from harness.checkpoints.folders import SavedModel
from harness.checkpoints.tensors import Rows, StoredTensor, index_tensors
from harness.errors import UserError, note, warn
from harness.files import read_json
from harness.hf import hub
from harness.hf.config_file import read_settings, text_config
from harness.hf.layout import INDEX, WEIGHTS, Shape, is_transposed, layout
from harness.tokenizer import HUB_FILES, Tokenizer, load_tokenizer
from harness.tokenizer.trimming import trimmed

# Old releases of transformers saved these constants among the weights.
BUFFERS = re.compile(r"\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)$")
OTHER_PARTS = ("vision_tower", "multi_modal_projector", "visual", "mtp")  # for images, and multi-token prediction
MISMATCH = "The weights are incomplete, or are not those of its config.json."
ADAPTER = "adapter_config.json"  # marks a PEFT adapter
HOW_TO_MERGE = "Merge it with peft's merge_and_unload(), save it with its tokenizer, and name that folder."

note_once = lru_cache(note)  # the cache swallows a message that was given before


@dataclass
class ImportedModel(SavedModel):
    """A Hugging Face model, under model.py's names."""

    name: str  # a hub id or a folder, as the user gave it
    model_type: str
    revision: str | None  # the commit on the hub that all its files come from; None for a folder

    def full_name(self) -> str:
        """Returns the name by which other programs find it from any folder: its hub id, or its absolute path."""
        return hub.full_name(self.name) if self.revision else str(self.folder.resolve())

    def tokenizer(self) -> Tokenizer:
        published = load_tokenizer(files_of(self.name, HUB_FILES, self.revision))
        return trimmed(published, self.settings["vocab_size"])

    def weights(self) -> dict[str, Rows]:
        tensors = layout(self.model_type, self.config())
        unused = self.stored_tensors()
        if self.settings["tie_embeddings"] and "lm_head.weight" in unused:  # stored twice, or under this name alone
            [embed_name] = tensors["embed"]
            head = unused.pop("lm_head.weight")
            embed = unused.setdefault(without_prefix(embed_name), head)
            self.check_tied(head, embed)

        weights: dict[str, Rows] = {}
        for name, shapes in tensors.items():
            weights[name] = self.take_stacked(unused, shapes)
        self.check_leftovers(list(unused))
        return weights

    def check_leftovers(self, names: list[str]) -> None:
        """Refuses tensors that our model has no use for, except for constants and the OTHER_PARTS, which get a note."""
        others: Counter[str] = Counter()
        extra = []
        for name in names:
            part = name.partition(".")[0]
            if part in OTHER_PARTS:
                others[part] += 1
            elif not BUFFERS.search(name):
                extra.append(name)
        if others:
            parts = ", ".join(f"{part}.* ({count})" for part, count in others.items())
            note_once(f"using the text model of {self.full_name()}, and leaving out these tensors: {parts}")
        if extra:
            problem = f"{self.name} has tensors that a {self.model_type} lacks: {', '.join(extra[:3])}"
            raise UserError(f"{problem}.\n{MISMATCH}")

    def check_tied(self, head: StoredTensor, embed: StoredTensor) -> None:
        """Refuses a head that is not the embedding. Only their first and last rows are read."""
        for rows in (slice(256), slice(-256, None)):
            if not head[rows].equal(embed[rows]):
                problem = f"{self.name} is said to be tied, but its lm_head.weight differs from its embedding"
                raise UserError(f"{problem}.\nSet tie_word_embeddings to false in its config.json.")

    def take_stacked(self, unused: dict[str, StoredTensor], shapes: dict[str, Shape]) -> StoredTensor:
        """Removes the tensors that `shapes` names from `unused`, and returns them as one, stacked by rows."""
        transposed = any(is_transposed(name) for name in shapes)
        pieces = []
        for name, shape in shapes.items():
            stored_shape = shape[::-1] if transposed else shape
            tensor = unused.pop(without_prefix(name), None)
            if tensor is None or tensor.shape != stored_shape:
                raise UserError(f"{self.name} has no tensor {name} of shape {stored_shape}.\n{MISMATCH}")
            pieces += tensor.pieces
            row_shape = tensor.row_shape  # the same in each
        return StoredTensor(pieces, row_shape, transposed)

    def stored_tensors(self) -> dict[str, StoredTensor]:
        """Returns the tensors in the one file, or else those that the index names. No other weights are downloaded."""
        folder = files_of(self.name, [WEIGHTS, INDEX], self.revision)
        if (folder / WEIGHTS).exists():
            tensors = index_tensors([folder / WEIGHTS])
        elif (folder / INDEX).exists():
            tensors = self.sharded_tensors(read_json(folder / INDEX).get("weight_map", {}))
        else:
            refuse_adapter(self.name, self.folder)
            cure = "Pickles such as pytorch_model.bin are never read; if you trust one, save_pretrained converts it."
            raise UserError(f"found no {WEIGHTS} for {self.name}.\n{cure}")
        return {without_prefix(name): tensor for name, tensor in tensors.items()}

    def sharded_tensors(self, file_of: dict[str, str]) -> dict[str, StoredTensor]:
        """Returns each tensor from the shard in which the index places it."""
        files = set(file_of.values())
        folder = files_of(self.name, [INDEX, *files], self.revision)
        shards = {file: index_tensors([folder / file]) for file in files}
        tensors = {}
        for name, file in file_of.items():
            if name in shards[file]:
                tensors[name] = shards[file][name]
        return tensors


def import_model(name: str, revision: str | None = None) -> ImportedModel:
    """Returns the model with this hub id or in this folder. Only its config.json is read."""
    folder = files_of(name, ["config.json", ADAPTER], revision)
    is_local = Path(name).expanduser().exists()
    commit = None if is_local else folder.name  # the hub's cache names each folder after its commit
    if not (folder / "config.json").is_file():
        refuse_adapter(name, folder)
        raise UserError(f"{name} holds no model: it has no config.json.\nName a run, checkpoint or model folder.")
    config = read_json(folder / "config.json")
    settings = read_settings(name, config)
    if (folder / ADAPTER).is_file():
        warn(
            f"{name} holds a PEFT adapter ({ADAPTER}), which is not applied. Only its whole weights are used, "
            f"since they may include it already. If they do not: {HOW_TO_MERGE}"
        )
    return ImportedModel(folder, settings, name, text_config(config)["model_type"], commit)


def files_of(name: str, patterns: Sequence[str], revision: str | None) -> Path:
    """Returns the folder of that name, or else one with the hub model's files that match the patterns."""
    folder = Path(name).expanduser()
    if folder.exists():
        return folder
    return hub.fetch(name, patterns, revision)


def without_prefix(name: str) -> str:
    """Returns a tensor's name without the prefixes that depend on which class of transformers saved the model."""
    return re.sub(r"^((model|transformer|language_model)\.)+", "", name)


def refuse_adapter(name: str, folder: Path) -> None:
    """Raises an error that says what to do if a folder with no whole model holds a PEFT adapter."""
    if (folder / ADAPTER).is_file():
        base = read_json(folder / ADAPTER).get("base_model_name_or_path") or "another model"
        raise UserError(f"{name} is a PEFT adapter for {base}, not a whole model.\n{HOW_TO_MERGE}")
