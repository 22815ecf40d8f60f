"""Files of a model on the Hugging Face hub, through the hub's own cache."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from harness.errors import UserError

GPT2 = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")  # nanoGPT's names
TIMEOUT = 10  # seconds to wait for the hub's first answer


def is_repo_id(name: str) -> bool:
    return name in GPT2 or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None


def fetch(repo_id: str, patterns: Sequence[str]) -> Path:
    """A folder with those of the repository's files that match. Without a network, what the cache has of them."""
    from huggingface_hub import HfApi, errors, snapshot_download, utils

    repo_id = f"openai-community/{repo_id}" if repo_id in GPT2 else repo_id
    if not os.isatty(2):
        utils.disable_progress_bars()
    try:
        HfApi().model_info(repo_id, timeout=TIMEOUT)  # snapshot_download alone would wait on a silent host for ever
        return Path(snapshot_download(repo_id, allow_patterns=list(patterns)))
    except Exception as error:  # each release of the hub's client has another HTTP library, with its own errors
        if isinstance(error, OSError) and error.filename:
            raise  # the cache's disk, not the network
        with suppress(OSError, ValueError):
            folder = Path(snapshot_download(repo_id, allow_patterns=list(patterns), local_files_only=True))
            if any(any(folder.glob(pattern)) for pattern in patterns):
                return folder
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            problem = f"{repo_id} is gated.\nAccept its terms on the hub, then set HF_TOKEN or run `hf auth login`."
        elif isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
            problem = f"{repo_id} is no folder, nor a model on the hub.\nCheck the name; a private one needs HF_TOKEN."
        else:
            problem = f"cannot reach the hub for {repo_id} ({f'HTTP {status}' if status else type(error).__name__}).\n"
            problem += "Check the network and HF_HUB_OFFLINE, or give the path of a local copy."
        raise UserError(problem) from None
