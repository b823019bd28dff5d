"""One copy: a snapshot of the run folder, and the changes that make a mirror equal to it."""

import fnmatch
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from lmprep.curriculum.accounting.run_folder import (
    CheckpointManifest,
    RunManifest,
    checkpoint_step,
    list_checkpoints,
)
from lmprep.curriculum.accounting.run_logs import EVENTS_NAME, METRICS_NAME, UNDONE_NAME, mark_fault
from lmprep.curriculum.accounting.run_recipe import BESIDE_USERS_NAME, RECIPE_NAME
from lmprep.errors import LmprepError
from lmprep.storage.files import STAGING_SUFFIX
from lmprep.storage.manifests import MANIFEST_NAME
from lmprep.storage.stores import FileChange
from lmprep.train.checkpoints import is_kept_for_good
from lmprep.train.mirror.contents import MirrorContents, path_in_run
from lmprep.train.monitor.trackers import ID_FILE

# In the order of copying. An event is there before it takes effect, as in the run.
_RUN_FILES = (
    EVENTS_NAME,
    "withheld-????????????.jsonl",
    MANIFEST_NAME,
    RECIPE_NAME,
    BESIDE_USERS_NAME,
    ID_FILE,
    UNDONE_NAME,
    METRICS_NAME,
)


def run_files(folder: Path) -> list[str]:
    return run_files_among([path.name for path in folder.iterdir()])


def run_files_among(names: Collection[str]) -> list[str]:
    """What lmprep keeps beside a run's checkpoints."""
    return [name for pattern in _RUN_FILES for name in fnmatch.filter(names, pattern)]


def _link(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # on another disk, or one without hard links: pruning may then fail a copy
        target.symlink_to(source.absolute())


def take_snapshot(run: Path, snapshot: Path) -> None:
    """The run as it is, safe from later pruning and rollbacks. Tensors are linked, not copied."""
    snapshot.mkdir()
    recipes = [file.path for file in RunManifest.read(run).stored_files() if not file.fault(run)]
    users = {RECIPE_NAME, BESIDE_USERS_NAME} - set(recipes)  # they may hold credentials
    for name in run_files(run):
        if name not in users:
            shutil.copyfile(run / name, snapshot / name)
    for checkpoint in list_checkpoints(run):
        for path in sorted(checkpoint.rglob("*")):
            target = snapshot / checkpoint.relative_to(run) / path.relative_to(checkpoint)
            target.parent.mkdir(parents=True, exist_ok=True)
            if path.name == MANIFEST_NAME:  # a link would have `prune` read it again
                shutil.copyfile(path, target)
            elif path.is_file():
                _link(path, target)


def snapshot_checkpoints(snapshot: Path) -> dict[int, CheckpointManifest]:
    """Oldest first, without those that are visibly damaged."""
    found = {}
    for checkpoint in list_checkpoints(snapshot):
        with suppress(LmprepError):
            saved = CheckpointManifest.read(checkpoint)
            if not any(file.fault(checkpoint, contents=False) for file in saved.stored_files()):
                found[checkpoint_step(checkpoint)] = saved
    return found


def check_snapshot(snapshot: Path, checkpoints: dict[int, CheckpointManifest]) -> None:
    """A mirror must not follow a run folder that is being deleted, or whose logs were edited."""
    marks = checkpoints[max(checkpoints)].logs if checkpoints else []
    if not marks or any(mark_fault(snapshot, mark) for mark in marks):
        raise LmprepError("the run folder is damaged, so it is not copied to the mirror")


def _missing_files(
    step: int, saved: CheckpointManifest, held: CheckpointManifest | None, sizes: dict[str, int]
) -> list[str]:
    there = held.stored_files() if held else []
    names = [
        file.path
        for file in saved.stored_files()
        if file not in there or sizes.get(path_in_run(step, file.path)) != file.size
    ]
    return [path_in_run(step, n) for n in [*names, MANIFEST_NAME] if names or saved != held]


def changes_for(
    snapshot: Path, checkpoints: dict[int, CheckpointManifest], mirror: MirrorContents
) -> Iterator[FileChange]:
    """Ordered so that a run can resume from the mirror wherever they are cut short.

    What a rollback undid goes first. Logs come before the checkpoints that have their hashes.
    What was pruned goes last, when something newer is there.
    """
    files = mirror.checkpoint_files()
    held = {
        step: saved
        for step, saved in mirror.checkpoints.items()
        if saved
        and (saved == checkpoints.get(step) or not any(mark_fault(snapshot, m) for m in saved.logs))
    }
    for step in sorted(files.keys() - held.keys(), reverse=True):
        yield from (FileChange(path, None) for path in files[step])

    paths = run_files(snapshot)
    if not mirror.run:  # without its manifest, the mirror would look like somebody's files
        paths.sort(key=lambda name: name != MANIFEST_NAME)
    for step, saved in checkpoints.items():
        paths += _missing_files(step, saved, held.get(step), mirror.sizes)
    yield from (FileChange(path, snapshot / path) for path in paths)

    # Pruning never takes one that is kept for good, so the user did, perhaps trusting the mirror.
    for step in held.keys() - set(map(checkpoint_step, list_checkpoints(snapshot))):
        if step < max(checkpoints, default=0) and not is_kept_for_good(held[step]):
            yield from (FileChange(path, None) for path in files[step])
    yield from (FileChange(path, None) for path in mirror.sizes if path.endswith(STAGING_SUFFIX))
