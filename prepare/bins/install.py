"""Moves a finished draft of a dataset into its folder, deleting only what nanomill wrote there."""

import shutil
from contextlib import suppress
from pathlib import Path

from harness.errors import UserError
from harness.files import read_json, sync, write_json
from harness.tokenizer import INFO
from prepare.bins.meta import UNFINISHED, part_folder
from prepare.bins.shards import SHARD_FILE


def files_in(draft: Path) -> list[str]:
    paths = [path for path in draft.rglob("*") if path.is_file()]
    return sorted(path.relative_to(draft).as_posix() for path in paths)


def written_files(folder: Path) -> list[str]:
    """Returns the files in a dataset's folder that nanomill wrote, by its own record of them."""
    marker = folder / UNFINISHED
    if marker.exists():
        return read_json(marker)["files"] if marker.stat().st_size else []
    if not (folder / "meta.json").exists():
        return []
    meta = read_json(folder / "meta.json")
    if "parts" not in meta:
        return []

    names = ["meta.json", "tokenizer.json", INFO, *meta.get("files", [])]
    paths = [folder / name for name in names]
    for index, entry in enumerate(meta["parts"]):
        place = part_folder(folder, index, len(meta["parts"]))
        for name in entry["hashes"]:
            if "." in name:  # a stream also has hashes that are not of files
                paths += [place / name, place / f"{name}.crc"]
        if "stream" in entry:
            paths += [path for path in place.glob("shards/*") if SHARD_FILE.fullmatch(path.name)]
    return [path.relative_to(folder).as_posix() for path in paths]


def install(draft: Path, folder: Path) -> None:
    """Gives a finished draft its name. Files that we did not write stay: the corpus itself may be among them."""
    for path in [*draft.rglob("*"), draft]:
        sync(path)
    if folder.exists():
        replace_files(draft, folder)
    else:
        draft.rename(folder)
        sync(folder.parent)


def replace_files(draft: Path, folder: Path) -> None:
    """Moves the draft's files in one by one. Meanwhile a marker keeps the folder from being read."""
    old = written_files(folder)
    new = files_in(draft)
    for name in new:
        if name not in old and (folder / name).exists():
            raise UserError(f"{folder} has a {name} that nanomill did not write.\nChoose another --dataset.")

    write_json(folder / UNFINISHED, {"files": old + new})
    for name in old:
        (folder / name).unlink(missing_ok=True)
    for name in new:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(draft / name, folder / name)

    touched: set[Path] = set()
    for name in old + new:
        touched.update(Path(name).parents)
    for inner in sorted(touched, reverse=True):  # the deepest first
        with suppress(OSError):  # only an empty one goes
            sync(folder / inner)
            (folder / inner).rmdir()
    (folder / UNFINISHED).unlink()
