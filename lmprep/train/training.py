"""`lmprep train` as a function: it finds the starting point, opens a session, and runs the loop."""

import io
import os
import tempfile
from contextlib import ExitStack, nullcontext, redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import NonNegativeInt

from lmprep.curriculum.accounting.run_folder import ShardPaths, StoredRun
from lmprep.curriculum.accounting.run_recipe import shards_override
from lmprep.curriculum.recipe.tables import (
    Overrides,
    RecipeLike,
    apply_overrides,
    inner_table,
    override_list,
    read_table,
    value_text,
)
from lmprep.errors import LmprepError, require
from lmprep.progress import note
from lmprep.storage.files import LOCK_NAME, StrPath, locked
from lmprep.train import loop
from lmprep.train.devices.memory import memory_advice
from lmprep.train.devices.parallel import compiler_advice, using_tf32
from lmprep.train.devices.world import World, join_world
from lmprep.train.learner_setup import build_learner, describe
from lmprep.train.micro_batch import fit_micro_batch
from lmprep.train.mirror.background import mirroring
from lmprep.train.mirror.restoring import restore_if_lost
from lmprep.train.monitor.reporting import open_reporter
from lmprep.train.monitor.utilisation import Arithmetic
from lmprep.train.result import TrainResult, read_result
from lmprep.train.saving import BackgroundSave
from lmprep.train.session import Session
from lmprep.train.starting import (
    StartingPoint,
    TrainRequest,
    announce,
    find_origin,
    held_out_pins,
    plan_start,
    shared_facts,
)
from lmprep.train.stopping import Interrupted, catching_signals

DRY_RUN_STEPS = 4


def train_model(
    recipe: RecipeLike,
    out: StrPath | None = None,
    *,
    overrides: Overrides = (),
    stop_after: NonNegativeInt | None = None,
    amend: bool = False,
    from_checkpoint: StrPath | None = None,
    weights_only: bool = False,
    dry_run: bool = False,
    shards: ShardPaths = (),
) -> TrainResult:
    """Train by `recipe` in the folder `out`, or resume the run that is there.

    `recipe` and `overrides` are as for `plan`; `shards` takes the place of `data.shards`. Under
    `torchrun`, every rank calls this and gets the same result. After Ctrl-C it saves, and then
    raises `KeyboardInterrupt`.
    """
    if out is None and not dry_run:
        raise LmprepError("name the run folder with -o RUN; only --dry-run needs none")
    if weights_only and from_checkpoint is None:
        raise LmprepError("--weights-only needs --from CHECKPOINT")
    source = None if from_checkpoint is None else Path(from_checkpoint)
    device = _device_choice(recipe, overrides)
    overrides = [
        *override_list(overrides),
        f"train.device={value_text(device)}",
        *shards_override(shards),
    ]
    with join_world(device) as world, ExitStack() as stack:
        world.require_same({"--stop-after": stop_after, "--dry-run": dry_run})
        # The trainer seeds torch at every step; its caller's state is put back afterwards.
        gpus = [world.device] if world.device.type == "cuda" else []
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        scratch = _scratch_folder(out, world, stack) if dry_run else None
        folder = Path(out or scratch or "")
        request = TrainRequest(recipe, folder, overrides, amend, source, weights_only)
        if scratch:
            return _dry_run(request, scratch, world, stop_after)
        world.on_leader(lambda: restore_if_lost(request))
        start = _lock_and_plan(request, world, stack)
        return _continue(request, start, world, stop_after, track=True)


def _lock_and_plan(request: TrainRequest, world: World, stack: ExitStack) -> StartingPoint:
    """An existing run is locked before it is read. A new folder waits for a valid recipe."""
    held = world.on_leader(lambda: (request.out / LOCK_NAME).exists() and _lock(request.out, stack))
    start = _plan_start(request, world)
    if not held:
        world.on_leader(lambda: _lock_unchanged(request, start, stack))
    return start


def _continue(
    request: TrainRequest,
    start: StartingPoint,
    world: World,
    stop_after: int | None,
    *,
    track: bool,
) -> TrainResult:
    """Train on, if anything is left to do. The folder is the caller's to lock.

    Without `track`, as in a dry run, nothing goes to a tracker or a mirror.
    """
    out, curriculum = request.out, start.curriculum
    step, signal_name, steps = start.step, None, curriculum.plan.steps
    last_step = steps if stop_after is None else min(stop_after, steps)
    if step < last_step or world.on_leader(lambda: _has_news(out, start)):
        with memory_advice(curriculum.recipe, world.size), compiler_advice():
            step, signal_name = _run_session(request, start, world, last_step, track)
    else:
        with mirroring(_mirror_of(start, track), out, world):  # its last copy may have failed
            if world.leads:
                note(f"{out} is already at step {step:,} of {steps:,}; nothing to do")
    result = world.on_leader(lambda: read_result(out, curriculum, step, signal_name))
    if signal_name == "SIGINT":
        raise Interrupted(result if track else _as_dry_run(result))
    return result


def _run_session(
    request: TrainRequest, start: StartingPoint, world: World, last_step: int, track: bool
) -> tuple[int, str | None]:
    """The step that was reached, and the signal that stopped the run, if one did."""
    out, curriculum = request.out, start.curriculum
    with catching_signals() as stop, ExitStack() as stack:
        mirror = stack.enter_context(mirroring(_mirror_of(start, track), out, world))
        saving = stack.enter_context(BackgroundSave())
        # A failed save stops all ranks as a signal does. They then wait for it, and get its error.
        learner = build_learner(start, world, lambda: stop.is_made() or saving.has_failed())
        session = Session(out, start, learner, saving, last_step)
        session.mirror = mirror
        stack.callback(session.close)
        if world.leads:
            describe(learner, curriculum)
            arithmetic = Arithmetic.of(learner, curriculum.recipe.data.seq_len)
            reporter = open_reporter(session.writer.logs, curriculum, arithmetic, track)
            session.reporter = stack.enter_context(reporter)
        if world.device.type == "cuda":
            if learner.parallel.precision != "fp32":
                stack.enter_context(using_tf32())
            if curriculum.recipe.train.micro_batch_size is None:
                fit_micro_batch(learner, curriculum)
        if start.kind == "resume":
            session.resume()
        else:
            session.begin()
        loop.train(session)
        signal_name = next(filter(None, world.gather(stop.signal_name)), None)
        session.end(signal_name or "stop_after")
        if signal_name and world.leads:
            note(f"{signal_name}: saved step {session.progress.step:,}; the same command resumes")
    return session.progress.step, signal_name


def _mirror_of(start: StartingPoint, track: bool) -> str | None:
    return start.curriculum.recipe.checkpoint.mirror if track else None


def _has_news(out: Path, start: StartingPoint) -> bool:
    """Whether there is anything to record, such as a changed key or shards that have moved."""
    if start.kind != "resume":
        return True
    stored = StoredRun(out)
    lost_recipe = any(file.fault(out) for file in stored.manifest.stored_files())
    return lost_recipe or stored.curriculum.to_stored(out) != start.curriculum.to_stored(out)


def _device_choice(recipe: RecipeLike, overrides: Overrides) -> Any:
    """Read ahead of the rest, since the ranks must meet before one of them looks at the folder."""
    table = read_table(recipe)
    apply_overrides(table, overrides)
    return inner_table(table, "train").get("device") or "auto"


def _plan_start(request: TrainRequest, world: World) -> StartingPoint:
    origin = world.on_leader(lambda: find_origin(request))
    with nullcontext() if world.leads else redirect_stderr(io.StringIO()):  # warn only once
        start = world.on_every_rank(lambda: plan_start(request, *origin))
        world.require_same(shared_facts(start))
        announce(start)
    trackers = start.curriculum.recipe.log.trackers
    world.on_leader(lambda: all(require(tracker, extra=tracker) for tracker in trackers))
    receipts = world.on_leader(lambda: start.curriculum.check_tokens(start.receipts))
    pins = world.on_leader(lambda: held_out_pins(start))
    start.curriculum.plan = start.curriculum.plan.changed(pins=pins)
    return replace(start, receipts=receipts)


def _lock(folder: Path, stack: ExitStack) -> bool:
    stack.enter_context(locked(folder))
    return True


def _lock_unchanged(request: TrainRequest, start: StartingPoint, stack: ExitStack) -> None:
    _lock(request.out, stack)
    if start.kind != "resume" and find_origin(request)[0]:
        raise LmprepError(f"another trainer has just written to {request.out}; run this again")


def _scratch_folder(out: StrPath | None, world: World, stack: ExitStack) -> Path:
    """Beside `out` if there is one: that file system is the one to try, and all ranks see it."""
    if out is None and int(os.environ.get("LOCAL_WORLD_SIZE", world.size)) < world.size:
        raise LmprepError("on several nodes --dry-run needs -o RUN, on a disk that they all see")
    parents = Path(out).resolve().parents if out else []
    beside = next((parent for parent in parents if parent.is_dir()), None)

    def make() -> str:
        return stack.enter_context(tempfile.TemporaryDirectory(prefix="dry-run-", dir=beside))

    return Path(world.on_leader(make))


def _dry_run(
    request: TrainRequest, scratch: Path, world: World, stop_after: int | None
) -> TrainResult:
    """What `request` would do, for a few steps and in `scratch`, with a resume halfway."""
    start = _plan_start(request, world)
    if start.kind == "resume":
        start = replace(start, kind="branch")
    last = start.step + DRY_RUN_STEPS if stop_after is None else stop_after
    last = min(last, start.curriculum.plan.steps)
    request = TrainRequest(request.recipe, scratch, request.overrides)
    result = _continue(request, start, world, (start.step + last) // 2, track=False)
    if result["stopped_by"] in (None, "stop_after"):
        result = _continue(request, _plan_start(request, world), world, last, track=False)
    return _as_dry_run(result)


def _as_dry_run(result: TrainResult) -> TrainResult:
    return result | {"dry_run": True, "checkpoint": None}
