"""The user's cache: files that only save time, and that may be deleted."""

import atexit
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path


def cache_folder(name: str) -> Path:
    """A folder that can be written. Without a home for it, it lasts as long as the process."""
    users = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lmprep")
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("LMPREP_CACHE") or users, name).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return _passing_folder(name)


@cache
def _passing_folder(name: str) -> Path:
    folder = tempfile.mkdtemp(prefix=f"lmprep-{name}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
