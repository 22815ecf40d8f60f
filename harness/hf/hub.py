"""Fetches a model's files from the Hugging Face hub, through the hub's own cache and with its own retries."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from harness.errors import DISK_FULL, UserError
from harness.files import write_file

GPT2 = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")  # nanoGPT's names
TIMEOUT = 10  # seconds to wait for the hub's first answer
RETRIES = 5  # after an answer such as 429 or 503
FILES: dict[str, list[str]] = {}  # the names of the files in each commit that the hub has been asked about


def is_repo_id(name: str) -> bool:
    return name in GPT2 or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None


def full_name(repo_id: str) -> str:
    return f"openai-community/{repo_id}" if repo_id in GPT2 else repo_id


def fetch(repo_id: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    """Returns a folder with the repository's files that match the patterns, at the commit `revision` or the newest.

    If the hub does not answer, the cache is used alone.
    """
    from huggingface_hub import hf_hub_download, utils  # slow to import, and most commands never need it

    repo_id = full_name(repo_id)
    if not os.isatty(2):  # standard error is a log
        utils.disable_progress_bars()
    cached = cached_folder(repo_id, patterns, revision)

    # Each release of the hub's client has another HTTP library, with its own errors.
    try:
        commit = revision or "main"
        if commit not in FILES:
            commit = find_commit(repo_id, commit, retries=0 if cached else RETRIES)
    except Exception as error:
        if cached:
            return cached
        raise UserError(why_not_found(repo_id, error)) from None
    try:
        for file in FILES[commit]:
            if any(fnmatchcase(file, pattern) for pattern in patterns):
                hf_hub_download(repo_id, file, revision=commit)
    except Exception as error:
        if isinstance(error, OSError) and (error.filename or error.errno in DISK_FULL):
            raise  # the cache's disk has failed, and not the network
        raise UserError(why_not_downloaded(repo_id, error)) from None

    folder = cache_of(repo_id) / "snapshots" / commit
    if not revision and folder != cached:
        mark_as_newest(folder)
    return folder


def find_commit(repo_id: str, revision: str, retries: int) -> str:
    """Asks the hub for a commit's hash and files. The library's own call would ask only once."""
    from huggingface_hub import constants, utils

    utils.validate_repo_id(repo_id)
    url = f"{constants.ENDPOINT}/api/models/{repo_id}/revision/{revision}"
    headers = utils.build_hf_headers()
    response = utils.http_backoff(
        "GET", url, headers=headers, timeout=TIMEOUT, max_retries=retries, retry_on_exceptions=()
    )
    utils.hf_raise_for_status(response)
    answer = response.json()
    FILES[answer["sha"]] = [file["rfilename"] for file in answer["siblings"]]
    return answer["sha"]


# ---- The cache ----


def cached_folder(repo_id: str, patterns: Sequence[str], revision: str | None) -> Path | None:
    """Returns the repository's folder in the cache, if that holds any file which matches the patterns."""
    from huggingface_hub import snapshot_download

    try:
        path = snapshot_download(repo_id, revision=revision, allow_patterns=list(patterns), local_files_only=True)
        folder = Path(path)
        for pattern in patterns:
            if any(folder.glob(pattern)):
                return folder
    except (OSError, ValueError):
        pass
    return None


def cache_of(repo_id: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"models--{repo_id.replace('/', '--')}"


def mark_as_newest(snapshot: Path) -> None:
    """Records that the cache's REPO/snapshots/COMMIT is the main branch, by which it is found offline."""
    refs = snapshot.parent.parent / "refs"
    with suppress(OSError):  # the cache may be read-only
        refs.mkdir(parents=True, exist_ok=True)
        write_file(refs / "main", snapshot.name.encode())


# ---- Messages ----


def why_not_found(repo_id: str, error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError, HFValidationError

    if isinstance(error, GatedRepoError):
        return why_not_downloaded(repo_id, error)
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", None)
    if isinstance(error, HFValidationError) or status in (401, 403, 404):
        return f"{repo_id} is no folder, nor a model on the hub.\nCheck the name; a private one needs HF_TOKEN."
    if status:
        return why_not_downloaded(repo_id, error)
    cure = "Check the network and HF_HUB_OFFLINE, or give the path of a local copy."
    return f"cannot reach the hub for {repo_id} ({type(error).__name__}).\n{cure}"


def why_not_downloaded(repo_id: str, error: BaseException) -> str:
    from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError

    if isinstance(error, LocalEntryNotFoundError) and error.__cause__:  # its own message always blames the network
        error = error.__cause__
    if isinstance(error, GatedRepoError):
        return f"{repo_id} is gated.\nAccept its terms on the hub, then set HF_TOKEN or run `hf auth login`."
    cause = " ".join(str(error).split()) or type(error).__name__
    cure = "Once that has passed or is put right, run the same command again. Or give the path of a local copy."
    return f"cannot download {repo_id}: {cause}\n{cure}"
