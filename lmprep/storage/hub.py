"""Files from and to the Hugging Face Hub."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tenacity

from lmprep.errors import LmprepError, require
from lmprep.progress import note
from lmprep.storage.retry import http_status, is_temporary_status, retry

RETRY_SECONDS = (1.0, 4.0, 15.0, 60.0)

# Files that people edit on the Hub, each with a test of whether a content is still lmprep's own.
Editable = Mapping[str, Callable[[bytes], bool]]


def download_file(repo: str, name: str, *, not_local: str, fix: str) -> Path | None:
    """A model's file, in the Hub's cache. None if it has none, or if offline and not cached.

    An error starts with `not_local`, which says why the Hub was asked, and ends with `fix`.
    """
    try:
        hub = require("huggingface_hub", "hf")
    except LmprepError as error:
        raise LmprepError(f"{not_local}. To look on the Hub, {error}") from None
    try:
        return Path(hub.hf_hub_download(repo, name))
    except hub.errors.EntryNotFoundError:
        return None
    except Exception as error:  # the types depend on the Hub client's HTTP library
        reason = str(error).strip().partition("\n")[0]
        raise LmprepError(
            f"{not_local}, and the Hugging Face Hub did not give it ({reason}); {fix}"
        ) from error


def check_repo(repo: str) -> None:
    """Refuse a push that cannot work, before any time goes into the export."""
    utils = require("huggingface_hub.utils", "hf")  # the package does not load it by itself
    try:
        utils.validate_repo_id(repo)
    except ValueError:
        raise LmprepError(f"--push {repo!r} is no repository name; write it as USER/NAME") from None


def _is_users(api: Any, repo: str, name: str, is_ours: Callable[[bytes], bool]) -> bool:
    if not api.file_exists(repo, name):
        return False
    with tempfile.TemporaryDirectory() as folder:
        return not is_ours(Path(api.hf_hub_download(repo, name, local_dir=folder)).read_bytes())


def _upload(folder: Path, files: Sequence[str], repo: str, message: str, editable: Editable) -> str:
    hub = require("huggingface_hub", "hf")
    api = hub.HfApi()
    url = api.create_repo(repo, private=True, exist_ok=True)
    for name, is_ours in editable.items():
        if name in files and _is_users(api, url.repo_id, name, is_ours):
            note(f"{repo} has a {name} that lmprep did not write as it is, so that one is kept")
            files = [other for other in files if other != name]
    additions = [hub.CommitOperationAdd(name, folder / name) for name in files]
    api.create_commit(url.repo_id, additions, commit_message=message)
    return str(url)


def _is_temporary(error: Exception) -> bool:
    status = http_status(error)
    return status is None or is_temporary_status(status)


def _cause(error: Exception) -> str:
    """Not the client's own text, which can hold signed upload URLs."""
    status = http_status(error)
    return f"HTTP {status}" if status else type(error).__name__


def push_files(
    folder: Path, files: Sequence[str], repo: str, message: str, editable: Editable
) -> str:
    """Commit just `files` to `repo`, which is made private if it is new, and give its URL."""
    try:
        return retry(
            lambda: _upload(folder, files, repo, message, editable),
            is_temporary=_is_temporary,
            describe=lambda error: f"the push to {repo} failed ({_cause(error)})",
            pause=tenacity.wait_chain(*map(tenacity.wait_fixed, RETRY_SECONDS)),
            attempts=len(RETRY_SECONDS) + 1,
        )
    except Exception as error:  # the classes differ between releases of the Hub's client
        fix = (
            "check the network and HF_HUB_OFFLINE, and run the same command again"
            if _is_temporary(error)
            else "check the name, and log in with write access (`hf auth login`, or HF_TOKEN)"
        )
        raise LmprepError(
            f"cannot push to {repo} ({_cause(error)}); {fix}. The export in {folder} is complete"
        ) from error
