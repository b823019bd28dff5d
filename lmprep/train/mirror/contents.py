"""What a mirror holds, and whether a run may write there.

A mirror is laid out as a run folder. A checkpoint's manifest arrives last and leaves first.
"""

import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from lmprep.curriculum.accounting.run_folder import (
    CHECKPOINTS_NAME,
    MODEL_NAME,
    CheckpointManifest,
    RunManifest,
    checkpoint_path,
)
from lmprep.errors import LmprepError
from lmprep.shards.manifest import TOKENIZER_FOLDER
from lmprep.storage import remote
from lmprep.storage.files import LOCK_NAME
from lmprep.storage.manifests import MANIFEST_NAME, Manifest
from lmprep.storage.stores import Store
from lmprep.train.checkpoints import CARRY_NAME, OPTIMIZER_NAME

M = TypeVar("M", bound=Manifest)
T = TypeVar("T")

ELSEWHERE = "set checkpoint.mirror to an empty place, or go without one: --set checkpoint.mirror="

_OWN_NAMES = "|".join(map(re.escape, (MANIFEST_NAME, MODEL_NAME, OPTIMIZER_NAME, CARRY_NAME)))
_CHECKPOINT_FILE = re.compile(
    rf"{CHECKPOINTS_NAME}/step-(\d{{8,}})/(?:{_OWN_NAMES}|{TOKENIZER_FOLDER}/\w[^/]*)"
)
_IN_EMPTY_PLACES = ("README.md", "lost+found")  # and hidden files


class MirrorRefusedError(LmprepError):
    """The place is not this run's to use. Unlike a failure to reach it, this stops a start."""


def path_in_run(step: int, name: str) -> str:
    return str(checkpoint_path(Path(), step) / name)


@dataclass(frozen=True)
class MirrorContents:
    location: str
    sizes: dict[str, int]
    run: RunManifest | None
    checkpoints: dict[int, CheckpointManifest | None]  # by step; None if its manifest is damaged

    def checkpoint_files(self) -> dict[int, list[str]]:
        """Those that lmprep wrote, by step, of unfinished copies too. The manifest comes first."""
        files: dict[int, list[str]] = {}
        for path in sorted(self.sizes, key=lambda path: Path(path).name != MANIFEST_NAME):
            if match := _CHECKPOINT_FILE.fullmatch(path):
                files.setdefault(int(match[1]), []).append(path)
        return files

    def check_follows(self, run: RunManifest | None, folder: Path) -> None:
        """Refuse unless `run`, in `folder`, has had every start and resume that the mirror has."""
        if not (self.run and self.checkpoints):
            return  # nothing could be lost
        theirs, ours = self.run.start_ids, run.start_ids if run else []
        if not theirs or theirs[0] not in ours:
            raise MirrorRefusedError(f"the mirror {self.location} holds another run; {ELSEWHERE}")
        if not set(theirs) <= set(ours):
            raise self.has_gone_on(folder)

    def has_gone_on(self, folder: Path) -> MirrorRefusedError:
        return MirrorRefusedError(
            f"the run in the mirror {self.location} has gone on without {folder}. To resume from "
            f"the mirror, name a new output folder. To go on from {folder}, {ELSEWHERE}"
        )


def _manifest(store: Store, path: str, kind: type[M]) -> M | None:
    with tempfile.TemporaryDirectory() as folder:
        store.get(path, Path(folder, MANIFEST_NAME))
        with suppress(LmprepError):
            return kind.read(Path(folder))
    return None


def _run_manifest(store: Store, sizes: Mapping[str, int]) -> RunManifest | None:
    """None if the place is empty. Whatever is not a mirror is refused."""
    if LOCK_NAME in sizes:
        fault = "is an output folder of lmprep itself"
    elif MANIFEST_NAME in sizes:
        if run := _manifest(store, MANIFEST_NAME, RunManifest):
            return run
        fault = f"has a {MANIFEST_NAME} that is no run's, is damaged, or needs a newer lmprep"
    elif others := [p for p in sizes if not p.startswith(".") and p not in _IN_EMPTY_PLACES]:
        fault = f"holds other things, such as {min(others)}"
    else:
        return None
    raise MirrorRefusedError(f"the mirror {store.location} {fault}; {ELSEWHERE}")


def read_contents(store: Store, known: Mapping[int, CheckpointManifest]) -> MirrorContents:
    """Manifests that are `known` to be there are not fetched again."""
    sizes = store.sizes(CHECKPOINTS_NAME)
    contents = MirrorContents(store.location, sizes, _run_manifest(store, sizes), {})
    for step in contents.checkpoint_files():
        if (path := path_in_run(step, MANIFEST_NAME)) in sizes:
            saved = known.get(step) or _manifest(store, path, CheckpointManifest)
            contents.checkpoints[step] = saved
    return contents


def at_start(store: Store, action: Callable[[], T], verb: str = "read the mirror") -> T:
    """A mistyped host should not take minutes to be reported."""
    return remote.request(store.location, action, at_most=30, verb=verb, fix=store.fix)
