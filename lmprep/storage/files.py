"""Atomic writes, JSON files, content hashes and folder locks."""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import xxhash

from lmprep.errors import LmprepError
from lmprep.progress import warn

StrPath = str | os.PathLike[str]

STAGING_SUFFIX = ".lmprep-tmp"
LOCK_NAME = ".lmprep-lock"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, 524)  # 524: ENOTSUPP, which errno lacks


def new_hash() -> xxhash.xxh3_128:
    """The content hash of every stored format. It detects damage and change, not forgery."""
    return xxhash.xxh3_128()


def hash_file(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, new_hash).hexdigest()


def hash_json(value: Any) -> str:
    """The hash of plain data, whatever the order of its keys."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), check_circular=False)
    return xxhash.xxh3_128_hexdigest(text.encode())


def read_json(path: Path, fix: str = "correct or restore it") -> dict[str, Any]:
    """The object that a JSON file holds."""
    try:
        stored = json.loads(path.read_bytes())
        if not isinstance(stored, dict):
            raise ValueError("it holds no JSON object")
    except ValueError as error:
        raise LmprepError(f"cannot read {path}: it is damaged ({error}); {fix}") from None
    return stored


def flush(path: Path) -> None:
    """Wait until a file's contents, or the names in a folder, would outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def scratch(path: Path) -> Iterator[Path]:
    """Yield a name beside `path`. Whatever is left there at the end is removed.

    The name is unique, so a retried task and its lost twin never write to one file.
    """
    aside = path.with_name(f".{path.name[:40]}.{os.urandom(6).hex()}{STAGING_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield aside
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise LmprepError(
                f"no space left to write {path} ({os.strerror(error.errno)}); free some disk "
                "space and run the same command again: finished work is kept"
            ) from error
        raise
    finally:
        _remove(aside)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a name at which to write a file or make a folder; it becomes `path` once whole."""
    with scratch(path) as aside:
        yield aside
        for written in (*aside.rglob("*"), aside):
            flush(written)
        aside.replace(path)
        flush(path.parent)


def write_atomic(path: Path, content: bytes | str) -> None:
    with staged(path) as aside:
        aside.write_bytes(content.encode() if isinstance(content, str) else content)


def write_receipt(path: Path, content: bytes | str) -> None:
    """`write_atomic` without waiting for the disk. Take a damaged receipt for a missing one."""
    with scratch(path) as aside:
        aside.write_bytes(content.encode() if isinstance(content, str) else content)
        aside.replace(path)


def _take_lock(folder: Path, lock: IO[bytes]) -> None:
    path = folder / LOCK_NAME
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        lock.seek(0)
        holder = lock.read(300).decode(errors="replace")
        if isinstance(error, BlockingIOError):
            raise LmprepError(
                f"{folder} is in use by another lmprep process ({holder or 'just starting'}); "
                "wait for it to end, or choose another output folder"
            ) from None
        if error.errno not in _NO_LOCKS:
            raise
        if holder:
            raise LmprepError(
                f"{folder} may be in use by another lmprep process ({holder}): its file system "
                f"has no locks to tell. If that process has ended, delete {path}"
            ) from None
        warn(
            f"the file system of {folder} has no locks, so if this command is killed, delete "
            f"{path} before the next. On Lustre, the mount option `flock` gives locks"
        )


def _clear_staging(folder: Path) -> None:
    for parent, folders, names in os.walk(folder):
        if LOCK_NAME in names and Path(parent) != folder:  # another writer's, perhaps at work
            folders.clear()
            continue
        for name in (*folders, *names):
            if name.startswith(".") and name.endswith(STAGING_SUFFIX):
                _remove(Path(parent, name))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make `folder`, be its only writer, and clear what a killed writer left half done.

    The system drops the lock when its holder dies, so the lock file itself can stay. It names the
    holder meanwhile, and is empty afterwards.
    """
    if folder.exists() and not folder.is_dir():
        raise LmprepError(f"{folder} is a file; name a folder for the output")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK_NAME).open("a+b", buffering=0) as lock:
        _take_lock(folder, lock)
        try:
            _clear_staging(folder)
            lock.truncate(0)
            with suppress(OSError):  # a full disk is reported by the first real write
                lock.write(f"pid {os.getpid()} on {socket.gethostname()}".encode())
            yield
        finally:
            lock.truncate(0)
