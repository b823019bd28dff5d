"""Before a run writes to its mirror: is the place its own, and is it the newer of the two?"""

from pathlib import Path

from lmprep.curriculum.accounting.run_folder import RunManifest, list_checkpoints
from lmprep.curriculum.accounting.run_logs import EVENTS_NAME, METRICS_NAME, UNDONE_NAME, read_log
from lmprep.errors import LmprepError
from lmprep.progress import warn
from lmprep.storage.manifests import MANIFEST_NAME
from lmprep.storage.remote import is_url
from lmprep.storage.stores import Store
from lmprep.train.mirror.contents import (
    ELSEWHERE,
    MirrorContents,
    MirrorRefusedError,
    at_start,
    read_contents,
)


def check_apart(location: str, run: Path) -> None:
    mirror, folder = Path(location).resolve(), run.resolve()
    if not is_url(location) and (mirror.is_relative_to(folder) or folder.is_relative_to(mirror)):
        raise MirrorRefusedError(
            f"the mirror {location} and the run folder {run} must lie outside each other; "
            f"{ELSEWHERE}"
        )


def _is_older_copy(run: Path, contents: MirrorContents) -> bool:
    """Whether the mirror has logged and saved steps that `run` has never reached."""
    logs = (read_log(run / name) for name in (EVENTS_NAME, METRICS_NAME, UNDONE_NAME))
    furthest = max((line["step"] for log in logs for line in log), default=0)
    if max(contents.checkpoints) <= furthest:
        return False
    return contents.sizes.get(METRICS_NAME, 0) > (run / METRICS_NAME).stat().st_size


def check_mirror(store: Store, run: Path) -> None:
    """A run that is under way on this disk goes on even if its mirror cannot be reached."""
    check_apart(store.location, run)
    try:
        contents = at_start(store, lambda: read_contents(store, {}))
        if not contents.run:
            at_start(store, store.create, "make the mirror")
    except LmprepError as error:
        if isinstance(error, MirrorRefusedError) or not list_checkpoints(run):
            raise
        warn(f"{error}. Training goes on, and each save tries again")
        return
    contents.check_follows(RunManifest.read(run) if (run / MANIFEST_NAME).exists() else None, run)
    if contents.checkpoints and _is_older_copy(run, contents):
        raise contents.has_gone_on(run)
