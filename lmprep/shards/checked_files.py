"""Hashes large files once: a receipt in the user's cache spares those that have not changed since.

A receipt names a file by its *stamp*: the expected hash, the inode, the size and both times. The
system sets the change time at every write, and no program can set it back. A fault of the disk
itself leaves the stamp as it was, so `audit` and `verify` never trust receipts.
"""

import fcntl
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from lmprep.errors import LmprepError, listed
from lmprep.progress import progress
from lmprep.storage.cache import cache_folder
from lmprep.storage.files import hash_json
from lmprep.storage.manifests import FileRecord
from lmprep.workers import task_runner

_SECOND = 10**9
_CLOCK_TICK = 20 * 10**6


def _stamp(folder: Path, file: FileRecord) -> str | None:
    """None for a missing file, and for one so new that another write could leave the same times."""
    try:
        found = (folder / file.path).stat()
    except OSError:
        return None
    tick = _CLOCK_TICK if found.st_ctime_ns % _SECOND else 2 * _SECOND  # some keep whole seconds
    if abs(time.time_ns() - found.st_ctime_ns) < tick:
        return None
    return hash_json([file.hash, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns])


@contextmanager
def _receipts(folder: Path) -> Iterator[IO[bytes]]:
    """Locked, so that of several ranks one hashes and the others find its receipts."""
    path = cache_folder("checked") / hash_json(str(folder.resolve()))
    with path.open("a+b", buffering=0) as opened:
        with suppress(OSError):
            fcntl.flock(opened, fcntl.LOCK_EX)
        opened.seek(0)
        yield opened


def check_once(
    folder: Path, files: Sequence[FileRecord], fix: str, trusted: Collection[str] = ()
) -> str:
    """Refuse files that differ from their records, with the advice `fix`.

    Returns one receipt for them all. Passed back in `trusted`, it works without the user's cache.
    """
    stamps = [_stamp(folder, file) for file in files]
    receipt = hash_json(stamps) if all(stamps) else ""
    if receipt and receipt in trusted:
        return receipt
    faults = []
    with _receipts(folder) as receipts, task_runner(None, threads=True) as runner:
        known = set(receipts.read().decode(errors="replace").split())
        due = [pair for pair in zip(files, stamps, strict=True) if pair[1] not in known]
        found = runner.map(lambda pair: pair[0].fault(folder), due)
        with progress("check", sum(file.size for file, _ in due), "bytes") as advance:
            for (file, stamp), fault in zip(due, found, strict=True):
                advance(file.size)
                if fault:
                    faults.append(fault)
                elif stamp:
                    with suppress(OSError):
                        receipts.write(f"{stamp}\n".encode())
    if faults:
        raise LmprepError(f"{folder} is damaged; {fix}:{listed(faults)}")
    return receipt
