"""Keeps a mirror up to date from a thread, while the run trains."""

import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from lmprep.curriculum.accounting.run_folder import CheckpointManifest, RunManifest
from lmprep.errors import LmprepError
from lmprep.progress import note, warn
from lmprep.storage import remote
from lmprep.storage.files import scratch
from lmprep.storage.stores import Store, open_store
from lmprep.train.devices.world import World
from lmprep.train.mirror.checks import check_mirror
from lmprep.train.mirror.contents import read_contents
from lmprep.train.mirror.copying import (
    changes_for,
    check_snapshot,
    snapshot_checkpoints,
    take_snapshot,
)

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 2.0, 300.0
_VERB = "copy to the mirror"


class Mirror:
    """Only the newest snapshot waits, so a slow or absent server never builds up a queue."""

    def __init__(self, store: Store, run: Path, snapshots: Path) -> None:
        self._store, self._run = store, run
        self._names = (snapshots / str(number) for number in count())
        self._known: dict[int, CheckpointManifest] = {}  # what the last copy left there
        self._waiting: Path | None = None
        self._current: Path | None = None  # the thread's, until it has been copied
        self._handover, self._wake = threading.Lock(), threading.Event()
        self._closing = self._abandoned = False
        self.failure: LmprepError | None = None  # of the last copy, once closed
        self._thread = threading.Thread(target=self._work, name="lmprep-mirror", daemon=True)
        self._thread.start()

    # ---- For the trainer

    def update(self) -> None:
        """Have the run copied as it is now. Meanwhile the folder's logs may grow, no more."""
        snapshot = next(self._names)
        try:
            take_snapshot(self._run, snapshot)
        except (OSError, LmprepError) as error:
            shutil.rmtree(snapshot, ignore_errors=True)
            self.failure = LmprepError(f"cannot {_VERB} {self._store.location} ({error})")
            warn(f"{self.failure}; trying again at the next save")
            return
        self.failure = None
        with self._handover:
            outdated, self._waiting = self._waiting, snapshot
        if outdated:
            shutil.rmtree(outdated, ignore_errors=True)
        self._wake.set()

    def close(self) -> None:
        """Let the thread end once the last snapshot is copied, or has failed for good."""
        self._closing = True
        self._wake.set()

    def abandon(self) -> None:
        self._abandoned = True
        self._wake.set()

    def has_ended(self, seconds: float | None) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    # ---- In the thread

    def _work(self) -> None:
        pause = None
        while True:
            self._wake.wait(pause)
            self._wake.clear()
            if self._closing or self._abandoned:
                break
            try:
                self._copy_newest()
                pause = None
            except Exception as error:  # each library has its own classes
                pause = min(2 * pause, LONGEST_PAUSE_SECONDS) if pause else FIRST_PAUSE_SECONDS
                if not self._abandoned:
                    warn(f"{self._describe(error)}; training goes on. Trying again in {pause:g} s")
        try:
            remote.request(self._store.location, self._copy_newest, verb=_VERB, fix=self._store.fix)
        except LmprepError as error:
            self.failure = error

    def _describe(self, error: Exception) -> str:
        if isinstance(error, LmprepError):
            return str(error)
        return remote.describe_failure(self._store.location, error, _VERB)

    def _copy_newest(self) -> None:
        with self._handover:
            newer, self._waiting = self._waiting, None
        if newer and self._current:
            shutil.rmtree(self._current, ignore_errors=True)
        self._current = newer or self._current
        if self._current and not self._abandoned:
            self._copy(self._current)
            shutil.rmtree(self._current, ignore_errors=True)
            self._current = None

    def _copy(self, snapshot: Path) -> None:
        known, self._known = self._known, {}  # after a failure, nothing is known
        contents = read_contents(self._store, known)
        contents.check_follows(RunManifest.read(snapshot), self._run)
        if not contents.run:
            self._store.create()
        checkpoints = snapshot_checkpoints(snapshot)
        changes = list(changes_for(snapshot, checkpoints, contents))
        check_snapshot(snapshot, checkpoints)  # afterwards, so it was whole while they were listed
        self._store.apply(changes)
        self._known = checkpoints


@contextmanager
def mirroring(location: str | None, run: Path, world: World) -> Iterator[Mirror | None]:
    """Every rank enters, and rank 0 gets the mirror. Leaving waits for a copy of the end state."""
    if location is None:
        yield None
        return
    world.on_leader(lambda: check_mirror(open_store(location), run))
    if not world.leads:
        yield None
        _await_last_copy(None, world)
        return
    with scratch(run / "mirror") as snapshots:
        snapshots.mkdir()
        mirror = Mirror(open_store(location), run, snapshots)
        try:
            yield mirror
            mirror.update()
            mirror.close()
            note(f"Copying to {location}")
            _await_last_copy(mirror, world)
        except Exception:  # the saves before an error are worth keeping
            mirror.close()
            mirror.has_ended(None)
            raise
        finally:
            mirror.abandon()


def _await_last_copy(mirror: Mirror | None, world: World) -> None:
    """The ranks meet every minute, since a copy can outlast the time that they wait for rank 0."""

    def has_ended() -> bool:
        assert mirror
        if (ended := mirror.has_ended(60)) and mirror.failure:
            raise LmprepError(
                f"{mirror.failure}. The mirror is behind the run folder; "
                "the same command, on this disk, makes up the copy"
            )
        return ended

    while not world.on_leader(has_ended):
        pass
