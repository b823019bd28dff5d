"""One stretch of training: from a `Start` to the end of the plan, `--stop-after` or a signal."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lmprep.curriculum.accounting.ledger import ledger_at
from lmprep.curriculum.accounting.run_folder import (
    CheckpointManifest,
    RunManifest,
    StoredRun,
    checkpoint_path,
)
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.errors import LmprepError
from lmprep.progress import note, warn
from lmprep.train import assembly
from lmprep.train.devices.memory import memory_advice
from lmprep.train.devices.world import World
from lmprep.train.loop import train
from lmprep.train.monitor.reporting import open_reporter
from lmprep.train.starting import Request, Start
from lmprep.train.stopping import catching_signals


def run_session(
    request: Request, start: Start, world: World, stop_after: int | None, *, track: bool
) -> dict[str, Any]:
    """The result of `train_model`. The folder is the caller's to lock."""
    out, curriculum = request.out, start.curriculum
    step, signal_name, steps = start.step, None, curriculum.plan.steps
    last_step = steps if stop_after is None else min(stop_after, steps)
    if step < last_step or world.on_leader(lambda: _has_news(out, start)):
        with memory_advice(curriculum.recipe, world.size):
            step, signal_name = _train(request, start, world, last_step, track)
    elif world.leads:
        note(f"{out} is already at step {step:,} of {steps:,}; nothing to do")
    return world.on_leader(lambda: _result(out, curriculum, step, signal_name))


def _has_news(out: Path, start: Start) -> bool:
    """Whether there is anything to record, such as a changed key or shards that have moved."""
    stored = start.curriculum.to_stored(out)
    return start.kind != "resume" or RunManifest.read(out).curriculum != stored


def _train(
    request: Request, start: Start, world: World, last_step: int, track: bool
) -> tuple[int, str | None]:
    """The step that was reached, and the signal that stopped the run, if one did."""
    with catching_signals() as stop, ExitStack() as stack:
        learner = assembly.build_learner(start, request.recipe.parent, world, stop.is_made)
        run = assembly.build_run(request.out, start, learner, last_step)
        stack.callback(run.close)
        if world.leads:
            assembly.describe(run)
            run.reporter = stack.enter_context(open_reporter(run.folder, run.curriculum, track))
        (assembly.resume_folder if start.kind == "resume" else assembly.begin_folder)(run, start)
        train(run)
        signal_name = next(filter(None, world.gather(stop.signal_name)), None)
        run.end(signal_name or "stop_after")
        if signal_name and world.leads:
            note(f"{signal_name}: saved step {run.progress.step:,}; the same command resumes")
    return run.progress.step, signal_name


def _result(
    out: Path, curriculum: Curriculum, step: int, signal_name: str | None
) -> dict[str, Any]:
    steps, checkpoint = curriculum.plan.steps, checkpoint_path(out, step)
    progress = CheckpointManifest.read(checkpoint).progress
    held_out = {at: found for at, found in StoredRun(out).evaluations().items() if at <= step}
    last = max(held_out) if len(held_out) > 1 else None
    after = {} if last is None else held_out[last]
    skipped = sum(stop - first + 1 for first, stop in progress.skipped)
    if step == steps and (skipped == steps or any(s["loss"] is None for s in after.values())):
        raise LmprepError(
            f"{out} reached its last step without a usable model: its loss is not finite. Train "
            "again in a new folder, with a lower optimizer.lr or a wider train.precision"
        )
    if skipped:
        warn(f"{skipped:,} of {step:,} steps were skipped; the ledger has their tokens")
    return {
        "steps": step,
        "total_steps": steps,
        "tokens": progress.tokens,
        "data_digest": progress.data_digest,
        "checkpoint": str(checkpoint),
        "stopped_by": None if step == steps else signal_name or "stop_after",
        "dry_run": False,
        "eval_before": held_out[min(held_out)] if held_out else {},
        "eval_after": after,
        "eval_after_step": last,
        "ledger": ledger_at(curriculum, step, progress.skipped),
    }
