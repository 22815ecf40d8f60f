"""Released names of prepare/ that nothing needs any more."""

from pathlib import PurePosixPath

from prepare.sources.download import Downloader, hub


def hub_endpoint() -> str:
    return hub().endpoint.rstrip("/")


def hub_tree(
    source: str, kind: str, repo: str, revision: str | None, folder: PurePosixPath, recursive: bool
) -> dict[PurePosixPath, tuple[int, str] | None]:
    root = f"{kind}s/" * (kind != "model") + repo + (f"@{revision}" if revision else "")
    options = {"maxdepth": None if recursive else 1, "withdirs": True, "detail": True}
    found = Downloader(None, 330.0).retry(source, lambda: hub().find(str(root / folder), **options))
    tree = {PurePosixPath(name).relative_to(root): entry for name, entry in found.items()}
    return {
        path: (e["size"], e["blob_id"]) if e["type"] == "file" else None for path, e in tree.items() if path != folder
    }
