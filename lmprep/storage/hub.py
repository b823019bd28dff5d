"""Uploads an exported model to the Hugging Face Hub."""

import time
from collections.abc import Sequence
from pathlib import Path

from lmprep.errors import LmprepError, require
from lmprep.progress import warn

RETRY_SECONDS = (1.0, 4.0, 15.0, 60.0)


def check_repo(repo: str) -> None:
    """Refuse a push that cannot work, before any time goes into the export."""
    hub = require("huggingface_hub", "hf")
    try:
        hub.utils.validate_repo_id(repo)
    except ValueError:
        raise LmprepError(f"--push {repo!r} is no repository name; write it as USER/NAME") from None


def _upload(folder: Path, files: Sequence[str], repo: str, message: str) -> str:
    hub = require("huggingface_hub", "hf")
    api = hub.HfApi()
    url = api.create_repo(repo, private=True, exist_ok=True)
    additions = [hub.CommitOperationAdd(name, folder / name) for name in files]
    api.create_commit(url.repo_id, additions, commit_message=message)
    return str(url)


def push_files(folder: Path, files: Sequence[str], repo: str, message: str) -> str:
    """Commit just `files` to `repo`, which is made private if it is new, and give its URL."""
    waits = iter(RETRY_SECONDS)
    while True:
        try:
            return _upload(folder, files, repo, message)
        except Exception as error:  # the classes differ between releases of the Hub's client
            status = getattr(getattr(error, "response", None), "status_code", None)
            # The client's own text can hold signed upload URLs.
            cause = f"HTTP {status}" if status else type(error).__name__
            refused = status is not None and status < 500 and status not in (408, 429)
            if refused or (wait := next(waits, None)) is None:
                fix = (
                    "check the name, and log in with write access (`hf auth login`, or HF_TOKEN)"
                    if refused
                    else "check the network and HF_HUB_OFFLINE, and run the same command again"
                )
                raise LmprepError(
                    f"cannot push to {repo} ({cause}); {fix}. The export in {folder} is complete"
                ) from error
            warn(f"the push to {repo} failed ({cause}); trying again in {wait:g} s")
            time.sleep(wait)
