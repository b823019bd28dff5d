"""An output folder while a command writes it: the one way to replace lmprep's earlier files.

A file is lmprep's if the last manifest lists it, or if its name was claimed on disk before it was
written. So after a kill, a rerun knows what it may replace or delete. All else is the user's.

An output that resumes calls `claim`, writes its files and calls `finish`. Others are made in a
`draft` folder and go in with `move_in`. Until one of these is called nothing stored has changed,
so that is the time to compare with `previous`, and to call `refuse_to_replace` or `refuse_to_prune`
unless the user gave the flag.
"""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Generic, TypeVar

from lmprep.errors import LmprepError, listed
from lmprep.storage.files import LOCK_NAME, locked, scratch, staged, write_atomic
from lmprep.storage.manifests import MANIFEST_NAME, Manifest, folder_kind

M = TypeVar("M", bound=Manifest)

_NUMBERED = re.compile(r"-\d{5,}\.(bin|idx|origins|masks\.npy|pt)$")


def _covers(claims: set[str], path: str) -> bool:
    """A claim is a path, or the stem of a series of numbered shards."""
    return path in claims or _NUMBERED.sub("", path) in claims


class OutputFolder(Generic[M]):
    """`previous` is the last finished manifest; `work` is a folder that `finish` removes."""

    def __init__(self, folder: Path, work: Path, previous: M | None, *, is_new: bool) -> None:
        self.folder, self.work, self.previous = folder, work, previous
        self.is_new = is_new  # no lmprep command has been here before
        self._manifest_file, self._claims_file = folder / MANIFEST_NAME, work / "claims.json"
        self._claims = {file.path for file in previous.own_files()} if previous else set()
        if self._claims_file.exists():
            self._claims.update(json.loads(self._claims_file.read_bytes()))

    def owns(self, path: Path) -> bool:
        return _covers(self._claims, os.path.relpath(path.resolve(), self.folder))

    def refuse_to_replace(self, losses: Sequence[str]) -> None:
        """Refuse if there are any `losses`: things stored from other inputs or settings."""
        if losses:
            raise LmprepError(
                f"this would overwrite what {self.folder} holds:{listed(losses)}\n"
                "Choose another output folder, or pass --replace"
            )

    def refuse_to_prune(self, losses: Sequence[str]) -> None:
        """Refuse if there are any `losses`: things stored that are no longer among the inputs."""
        if losses:
            raise LmprepError(
                f"{self.folder} holds what is no longer among the inputs:{listed(losses)}\n"
                "Choose another output folder, or pass --prune (or --replace) to drop it"
            )

    def outdated_by(self, manifest: M) -> list[str]:
        """The files of `previous` that `manifest` lacks, or has with other contents."""
        hashes = {file.path: file.hash for file in manifest.stored_files()}
        earlier = self.previous.own_files() if self.previous else []
        return [file.path for file in earlier if hashes.get(file.path) != file.hash]

    def check_free(self, names: set[str]) -> None:
        """Refuse if a file of the user's has one of these names."""
        for path in self._unclaimed():
            if _covers(names, path):
                raise LmprepError(
                    f"{self.folder / path} is in the way, and lmprep did not write it as it is; "
                    "move it, or choose another output folder"
                )

    def claim(self, names: set[str], *, stays_finished: bool = False) -> None:
        """Reserve files to write.

        The folder is unfinished from now on, unless the last manifest is sure to stay true.
        """
        if self.previous is None and not self.work.exists():
            self._check_only_manifest_is_lost(names)
        else:
            self.check_free(names)
        self._reserve(names, stays_finished=stays_finished)

    def finish(self, manifest: M, strays: Iterable[Path] = ()) -> None:
        """Write `manifest`, and delete lmprep's files that it does not list, then the `strays`."""
        if self._manifest_file.exists() and manifest != self.previous:
            manifest.write(self.folder)  # first, so that no manifest ever lists a deleted file
        unlisted = self._present() - {file.path for file in manifest.stored_files()}
        outdated = [self.folder / path for path in unlisted if _covers(self._claims, path)]
        for path in chain(outdated, strays):
            path.unlink(missing_ok=True)
            with suppress(OSError):  # stops at the first folder that still holds something
                os.removedirs(path.parent)
        if not self._manifest_file.exists():
            manifest.write(self.folder)
        shutil.rmtree(self.work, ignore_errors=True)

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """An empty folder on the same disk, which is removed at the end."""
        with scratch(self.folder / "draft") as aside:
            aside.mkdir()
            yield aside

    def move_in(self, draft: Path, manifest: M, *, keep_edited: bool = False) -> None:
        """Finish with the files in `draft`. One that is there already, and equal, is no obstacle.

        With `keep_edited`, an earlier file that has changed counts as the user's, not as damaged.
        """
        if keep_edited and self.previous:
            self._claims -= {f.path for f in self.previous.own_files() if f.fault(self.folder)}
        drafted = [file for file in manifest.own_files() if (draft / file.path).exists()]
        changing = [file for file in drafted if file.fault(self.folder)]
        self.check_free({file.path for file in changing})
        only_adds = not any(_covers(self._claims, file.path) for file in changing)
        self._reserve({file.path for file in drafted}, stays_finished=only_adds)
        for file in changing:
            with staged(self.folder / file.path) as aside:
                (draft / file.path).rename(aside)
        self.finish(manifest)

    def _present(self) -> set[str]:
        paths: set[str] = set()
        for parent, folders, names in os.walk(self.folder):
            folders[:] = [name for name in folders if name != self.work.name]
            below = Path(parent).relative_to(self.folder)
            paths.update(str(below / name) for name in names if name != LOCK_NAME)
        return paths

    def _unclaimed(self) -> list[str]:
        return sorted(path for path in self._present() if not _covers(self._claims, path))

    def _check_only_manifest_is_lost(self, names: set[str]) -> None:
        """Some command has been here. It was this one if it left just the shards to be written.

        Names without a number prove nothing: those of exports, such as train.bin, are common.
        """
        left = self._unclaimed()
        all_expected = all(_covers(names, path) for path in left)
        if left and not (all_expected and any(map(_NUMBERED.search, set(left) - names))):
            raise LmprepError(
                f"{self.folder} holds unfinished output of another command or other "
                "settings; remove it, or choose another output folder"
            )

    def _reserve(self, names: set[str], *, stays_finished: bool) -> None:
        self._claims |= names
        write_atomic(self._claims_file, json.dumps(sorted(self._claims)))
        if not stays_finished and self._manifest_file.exists():
            self._manifest_file.replace(self.work / MANIFEST_NAME)


def work_folder(folder: Path, command: str) -> Path:
    """It exists only while `command` is unfinished."""
    return folder / f".lmprep-{command}"


def _finished(folder: Path, command: str, kind: type[M]) -> M | None:
    found = folder_kind(folder)
    if found is None:
        return None
    if found != kind.KIND:
        raise LmprepError(f"{folder} is a {found} folder; choose another output folder")
    return kind.read_to_update(folder, command)


@contextmanager
def open_output(out: Path, command: str, kind: type[M]) -> Iterator[OutputFolder[M]]:
    """Be the only writer of `out`, which holds a manifest of this kind or none."""
    folder = out.resolve()
    work = work_folder(folder, command)
    # Look before locking, so that a folder that is refused stays untouched.
    is_new = _finished(folder, command, kind) is None and not (folder / LOCK_NAME).exists()
    if is_new and not folder.is_file():
        work.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        previous = _finished(folder, command, kind) or _finished(work, command, kind)
        at_first = set(folder.iterdir())
        try:
            yield OutputFolder(folder, work, previous, is_new=is_new)
        except LmprepError:
            # If it was refused before it wrote anything, it leaves no trace.
            if is_new and not any(work.iterdir()) and set(folder.iterdir()) == at_first:
                (folder / LOCK_NAME).unlink()
                work.rmdir()
            raise
