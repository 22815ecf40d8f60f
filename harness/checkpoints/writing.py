"""Writes one model folder or checkpoint, from any number of processes."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from harness.checkpoints.tensors import local_part, own_share, save_tensors
from harness.distributed import World
from harness.files import Json, draft_of, seal, sha256, write_json
from harness.tokenizer import Tokenizer

Tensors = dict[str, Tensor]


@dataclass
class FolderContents:
    folder: Path
    tensors: dict[str, Tensors]  # by the stem of their files: "model", and in a checkpoint "optimizer" too
    documents: dict[str, Json]  # by their files' names
    tokenizer: Tokenizer

    def own_bytes(self, rank: int) -> int:
        """Returns the size of the tensors that this process is to write."""
        total = 0
        for tensors in self.tensors.values():
            total += sum(local_part(tensor).nbytes for tensor in own_share(tensors, rank).values())
        return total

    def copied_to_host(self, rank: int) -> "FolderContents":
        """Returns a copy that training cannot change."""
        copies = {}
        for stem, tensors in self.tensors.items():
            copies[stem] = {name: tensor.to("cpu", copy=True) for name, tensor in own_share(tensors, rank).items()}
        return replace(self, tensors=copies)


def write_folder(contents: FolderContents, world: World) -> None:
    """Every process writes its tensors into one hidden draft. Rank 0 adds the rest, and gives the draft its name."""
    draft = draft_of(contents.folder)

    def write_tensors() -> dict[str, str]:
        draft.mkdir(parents=True, exist_ok=True)  # on every process: NFS may not yet show what another has made
        hashes = {}
        for stem, tensors in contents.tensors.items():
            for path in save_tensors(tensors, draft, stem, world.rank):
                hashes[path.name] = sha256(path)
        return hashes

    def write_rest(hashes: dict[str, str]) -> None:
        contents.tokenizer.save(draft)
        for name, document in contents.documents.items():
            write_json(draft / name, document)
        seal(contents.folder, hashes)

    try:
        all_hashes: dict[str, str] = {}
        for hashes in world.on_all(write_tensors):
            all_hashes |= hashes
        world.on_main(lambda: write_rest(all_hashes))
    finally:
        if world.rank == 0:  # on a full disk, half a checkpoint must not hold on to the space
            shutil.rmtree(draft, ignore_errors=True)
