"""Takes a run folder back to an earlier checkpoint, for a resume or a rollback."""

from pathlib import Path

from lmprep.curriculum.accounting.run_folder import checkpoint_step, latest_whole, list_checkpoints
from lmprep.progress import warn
from lmprep.train import checkpoints
from lmprep.train.monitor import logs


def last_good_step(bad_step: int, skip_steps: int) -> int:
    """A step's loss shows the weights of the step before, so those are never trusted."""
    return bad_step - max(skip_steps, 2)


def good_checkpoint(run: Path, bad_step: int, skip_steps: int) -> Path:
    """The latest that is old enough; failing that, the oldest there is."""
    found = list_checkpoints(run)
    old = [path for path in found if checkpoint_step(path) <= last_good_step(bad_step, skip_steps)]
    return latest_whole([*reversed(found[len(old) :]), *old], run)


def rewind_for_rollback(run: Path, step: int) -> None:
    for path in reversed(list_checkpoints(run)):
        if checkpoint_step(path) > step:
            checkpoints.remove_checkpoint(path)
    logs.rewind_logs(run, step)


def rewind_for_resume(run: Path, step: int) -> None:
    logs.rewind_logs(run, step)
    for path in list_checkpoints(run):
        if checkpoint_step(path) > step:  # it would have been chosen if it were whole
            aside = checkpoints.set_aside(path, "damaged")
            event = {"event": "damaged_checkpoint", "step": checkpoint_step(path)}
            logs.append_event(run, event | {"to_step": step})
            warn(f"the damaged checkpoint is now {aside}; delete it when you like")
