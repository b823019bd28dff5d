"""The output folder of `shard`, `import` or `export` while it is being written.

Names are claimed on disk before they are written. So after a kill, a rerun knows which files are
lmprep's, to replace or delete, and which are the user's, to leave alone.
"""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Generic, TypeVar

from lmprep.errors import LmprepError
from lmprep.shards.manifest import TOKENIZER_FOLDER, ShardsManifest, TokenFile, tokenizer_files
from lmprep.storage.files import LOCK_NAME, locked, write_atomic
from lmprep.storage.manifests import MANIFEST_NAME, Manifest, folder_kind
from lmprep.tokenize.base import Tokenizer

M = TypeVar("M", bound=Manifest)

_CLAIMS_NAME = "claims.json"
_NUMBERED = re.compile(r"-\d{5,}\.(bin|idx|origins|pt)$")


def _covers(claims: set[str], path: str) -> bool:
    """A claim is a path, or the stem of a series of numbered shards."""
    return path in claims or _NUMBERED.sub("", path) in claims


def _own_paths(manifest: Manifest | None) -> set[str]:
    files = manifest.stored_files() if manifest else []
    return {file.path for file in files if not (isinstance(file, TokenFile) and file.in_place)}


class Workspace(Generic[M]):
    """`previous` is the last finished manifest; `work` is a folder that `finish` removes."""

    def __init__(self, folder: Path, work: Path, previous: M | None) -> None:
        self.folder, self.work, self.previous = folder, work, previous
        self._claims = _own_paths(previous)
        self._claims_file = work / _CLAIMS_NAME
        if self._claims_file.exists():
            self._claims.update(json.loads(self._claims_file.read_bytes()))

    def owns(self, path: Path) -> bool:
        return _covers(self._claims, os.path.relpath(path.resolve(), self.folder))

    def _present(self) -> Iterator[str]:
        for parent, folders, names in os.walk(self.folder):
            folders[:] = [name for name in folders if name != self.work.name]
            below = Path(parent).relative_to(self.folder)
            yield from (str(below / name) for name in names if name != LOCK_NAME)

    def claim(
        self,
        names: Iterable[str],
        tokenizer: Tokenizer | None = None,
        *,
        stays_finished: bool = False,
    ) -> None:
        """Reserve files to write, and save the tokenizer.

        The folder is unfinished from now on, unless the last manifest is sure to stay true.
        """
        carried = tokenizer_files(tokenizer.info if tokenizer else None)
        new = {*names, *(file.path for file in carried)}
        others = [path for path in self._present() if not _covers(self._claims, path)]
        if others and self.previous is None and not self.work.exists():
            # Some lmprep command has been here. If it left only shards that are about to be
            # written, it was this one, and only the manifest is gone. Exports have common names.
            if not all(_covers(new, path) for path in others) or not any(
                map(_NUMBERED.search, set(others) - new)
            ):
                raise LmprepError(
                    f"{self.folder} holds unfinished output of another command or other "
                    "settings; remove it, or choose another output folder"
                )
        elif taken := [path for path in others if _covers(new, path)]:
            raise LmprepError(
                f"{self.folder / taken[0]} is in the way, and lmprep did not write it; "
                "move it, or choose another output folder"
            )
        self._claims |= new
        write_atomic(self._claims_file, json.dumps(sorted(self._claims)))
        if not stays_finished and (self.folder / MANIFEST_NAME).exists():
            (self.folder / MANIFEST_NAME).replace(self.work / MANIFEST_NAME)
        if tokenizer and any(file.fault(self.folder) for file in carried):
            tokenizer.save(self.folder / TOKENIZER_FOLDER)

    def finish(self, manifest: M) -> None:
        wanted = {file.path for file in manifest.stored_files()}
        for path in list(self._present()):
            if path not in wanted and _covers(self._claims, path):
                (self.folder / path).unlink()
                with suppress(OSError):  # stops at the first folder that still holds something
                    os.removedirs((self.folder / path).parent)
        if manifest != self.previous or not (self.folder / MANIFEST_NAME).exists():
            manifest.write(self.folder)
        shutil.rmtree(self.work)


def work_folder(folder: Path, command: str) -> Path:
    """It exists only while `command` is unfinished."""
    return folder / f".lmprep-{command}"


def _finished(folder: Path, command: str, kind: type[M]) -> M | None:
    found = folder_kind(folder)
    if found is None:
        return None
    if found != kind.KIND:
        raise LmprepError(f"{folder} is a {found} folder; choose another output folder")
    manifest = kind.read(folder)
    if isinstance(manifest, ShardsManifest):
        maker = "import" if manifest.format == "imported" else "shard"
        if maker != command:
            raise LmprepError(
                f"{folder} was made by `lmprep {maker}`; choose another output folder. "
                "A recipe's data.shards can list both"
            )
    return manifest


@contextmanager
def open_workspace(out: Path, command: str, kind: type[M]) -> Iterator[Workspace[M]]:
    folder = out.resolve()
    work = work_folder(folder, command)
    # Look before locking, so that a folder that is refused stays untouched.
    fresh = _finished(folder, command, kind) is None and not (folder / LOCK_NAME).exists()
    if fresh and not folder.is_file():
        work.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        previous = _finished(folder, command, kind) or _finished(work, command, kind)
        try:
            yield Workspace(folder, work, previous)
        except LmprepError:
            if fresh and not any(work.iterdir()):  # refused before any claim: leave no trace
                (folder / LOCK_NAME).unlink()
                work.rmdir()
            raise
