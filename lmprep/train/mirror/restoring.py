"""Brings a run back from its mirror onto an empty disk, where `train` then resumes it as usual."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from lmprep.curriculum.accounting.run_folder import (
    CHECKPOINTS_NAME,
    CheckpointManifest,
    RunManifest,
    checkpoint_path,
    list_checkpoints,
)
from lmprep.curriculum.accounting.run_logs import EVENTS_NAME, METRICS_NAME, mark_fault, read_log
from lmprep.curriculum.accounting.run_recipe import BESIDE_USERS_NAME, RECIPE_NAME
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.planning.amending import recipe_changes
from lmprep.curriculum.planning.prepare import prepare
from lmprep.curriculum.recipe.mirror_key import has_credentials, mirror_location, written_mirror
from lmprep.curriculum.recipe.tables import RecipeError, apply_overrides, read_table, recipe_path
from lmprep.errors import listed
from lmprep.progress import note, progress, warn
from lmprep.storage import remote
from lmprep.storage.files import LOCK_NAME, flush, locked, scratch
from lmprep.storage.manifests import MANIFEST_NAME
from lmprep.storage.stores import Store, open_store
from lmprep.train.mirror.checks import check_apart
from lmprep.train.mirror.contents import (
    ELSEWHERE,
    MirrorContents,
    MirrorRefusedError,
    at_start,
    read_contents,
)
from lmprep.train.mirror.copying import run_files, run_files_among
from lmprep.train.starting import TrainRequest

# Their keys suit a run to its machine, or only watch it. The budget and the batch are in the plan.
_FREE_TABLES = ("train", "checkpoint", "eval", "log")


def restore_if_lost(request: TrainRequest) -> None:
    """Whatever is refused leaves the run folder as it was."""
    location, out = _asked_location(request), request.out
    if location is None or list_checkpoints(out):
        return
    check_apart(location, out)
    store = open_store(location)
    contents = at_start(store, lambda: read_contents(store, {}))
    if not (contents.run and contents.checkpoints and _is_free_for(contents.run, out)):
        return
    _check_same_run(request, contents, store)
    with locked(out), scratch(out / "restored") as draft:
        if not list_checkpoints(out):  # unless another trainer was quicker
            step = _download(store, contents, draft)
            _move_in(draft, out)
            note(f"Restored {out} from {location}, at step {step:,}")


def _asked_location(request: TrainRequest) -> str | None:
    """Read ahead of the rest of the recipe, which is checked against the run that is there."""
    table = read_table(request.recipe)
    apply_overrides(table, request.overrides)
    if not (text := written_mirror(table)):
        return None
    location = mirror_location(text, recipe_path(request.recipe).parent)
    if has_credentials(text):
        warn(
            f"checkpoint.mirror is taken as {location}: credentials in a URL are neither used nor "
            "stored. They come from the environment, such as AWS_PROFILE or HF_TOKEN"
        )
    return location


def _is_free_for(run: RunManifest, out: Path) -> bool:
    """Whether `out` holds nothing of another run. A restore that was killed leaves this one's."""
    if not (out / MANIFEST_NAME).exists():
        return not any(
            (out / name).exists() for name in (CHECKPOINTS_NAME, EVENTS_NAME, METRICS_NAME)
        )
    return RunManifest.read(out).start_ids[:1] == run.start_ids[:1]


def _get(store: Store, path: str, folder: Path) -> None:
    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    get = partial(store.get, path, folder / path)
    remote.request(store.location, get, verb=f"fetch {path} from", fix=store.fix)


# ---- Whether the mirror has the run that was asked for


def _check_same_run(request: TrainRequest, contents: MirrorContents, store: Store) -> None:
    run, home = contents.run, recipe_path(request.recipe).parent
    assert run
    if request.started_from not in (None, run.started_from):
        raise MirrorRefusedError(
            f"the mirror {store.location} holds a run that did not start from "
            f"{request.from_checkpoint}, and a branch needs a mirror of its own; {ELSEWHERE}"
        )
    is_run_folder = (home / LOCK_NAME).exists() and list_checkpoints(home)
    if is_run_folder and RunManifest.read(home).start_ids[:1] == run.start_ids[:1]:
        raise MirrorRefusedError(
            f"the mirror {store.location} is that of {home}; to repeat that run, {ELSEWHERE}"
        )
    with tempfile.TemporaryDirectory() as folder:
        if EVENTS_NAME in contents.sizes:
            _get(store, EVENTS_NAME, Path(folder))
        amended = any(e.get("event") == "amend" for e in read_log(Path(folder, EVENTS_NAME)))
    if faults := _recipe_faults(request, run, max(contents.checkpoints), amended):
        raise MirrorRefusedError(
            f"the mirror {store.location} holds a run that this recipe does not resume:"
            f"{listed(faults)}\nFor a new run, {ELSEWHERE}"
        )


def _recipe_faults(request: TrainRequest, run: RunManifest, step: int, amended: bool) -> list[str]:
    """Stricter than a resume, since whoever names an empty folder may well mean a new run."""
    stored = Curriculum.from_stored(run.curriculum, request.out)
    plan = partial(prepare, request.recipe, request.overrides)
    try:
        recipe = plan(parent=stored, at_step=step, amend=request.amend).recipe
    except RecipeError as error:
        return error.faults
    if request.amend:
        return []
    if not (amended or run.started_from):  # a key that is left out then means its default
        with suppress(RecipeError):  # such as pretrained weights that this machine lacks
            recipe = plan().recipe
    return [
        f"{change}. Restore it, or pass --amend"
        for change in recipe_changes(stored.recipe, recipe)
        if change.table not in _FREE_TABLES
    ]


# ---- Fetching it


def _download(store: Store, contents: MirrorContents, draft: Path) -> int:
    """The logs and every whole checkpoint, since a rollback may need any. Gives the last step."""
    at_top, files = run_files_among(contents.sizes), contents.checkpoint_files()
    paths = at_top + [path for step in contents.checkpoints for path in files[step]]

    with progress("restore", sum(contents.sizes[path] for path in paths), "bytes") as advance:

        def fetch(paths: list[str]) -> None:
            for path in paths:
                _get(store, path, draft)
                advance(contents.sizes[path])

        fetch(at_top)
        whole = [
            step
            for step in sorted(contents.checkpoints)
            if _fetch_checkpoint(step, contents, draft, partial(fetch, files[step]))
        ]
    if not whole:
        raise MirrorRefusedError(
            f"the mirror {store.location} holds no whole checkpoint; to start again, {ELSEWHERE}"
        )
    _forget_later_rollbacks(draft, whole[-1])
    return whole[-1]


def _fetch_checkpoint(
    step: int, contents: MirrorContents, draft: Path, fetch: Callable[[], None]
) -> bool:
    """Whether it is whole. One that is not leaves nothing in `draft`."""
    saved, path = contents.checkpoints[step], checkpoint_path(draft, step)
    if saved and not any(mark_fault(draft, mark) for mark in saved.logs):
        fetch()
        if not any(file.fault(path) for file in saved.stored_files()):
            return True
        shutil.rmtree(path)
    warn(f"{path.name} in the mirror {contents.location} is damaged, and is left out")
    return False


def _forget_later_rollbacks(run: Path, step: int) -> None:
    """One to a checkpoint that was not copied would lower the rate too early. It is met again."""
    marks = CheckpointManifest.read(checkpoint_path(run, step)).logs
    size = next(mark.size for mark in marks if mark.path == EVENTS_NAME)
    for line in (run / EVENTS_NAME).read_bytes()[size:].splitlines(keepends=True):
        event = json.loads(line) if line.endswith(b"\n") else {}
        if event.get("event") == "rollback" and event["to_step"] > step:
            os.truncate(run / EVENTS_NAME, size)
            return
        size += len(line)


def _move_in(draft: Path, out: Path) -> None:
    """The manifest first and the checkpoints last, so that after a kill the restore is repeated."""
    for path in draft.rglob("*"):
        flush(path)
    for name in (MANIFEST_NAME, *run_files(draft)):
        is_users = name in (RECIPE_NAME, BESIDE_USERS_NAME) and (out / name).exists()
        if (draft / name).exists() and not is_users:
            (draft / name).replace(out / name)
    (out / CHECKPOINTS_NAME).mkdir(exist_ok=True)
    for checkpoint in reversed(list_checkpoints(draft)):
        checkpoint.rename(out / CHECKPOINTS_NAME / checkpoint.name)
