"""`lmprep train` as a function."""

import io
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lmprep.curriculum.recipe.tables import apply_overrides, inner_table, read_table, value_text
from lmprep.errors import LmprepError, require
from lmprep.storage.files import LOCK_NAME, StrPath, locked
from lmprep.train.devices.world import World, join_world
from lmprep.train.session import run_session
from lmprep.train.starting import Request, Start, announce, find_origin, plan_start

DRY_RUN_STEPS = 4


def train_model(
    recipe: StrPath,
    out: StrPath | None = None,
    *,
    overrides: Sequence[str] = (),
    stop_after: int | None = None,
    amend: bool = False,
    from_checkpoint: StrPath | None = None,
    weights_only: bool = False,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Train by `recipe` in the folder `out`, or resume the run that is there.

    `overrides` are "KEY=VALUE". Under `torchrun`, every rank calls this and gets the same result:
    the steps and tokens so far, the ledger, the held-out results before and after, and
    `stopped_by`, which is None at the end of the plan, else "stop_after", "SIGTERM" or "SIGINT".
    """
    if out is None and not dry_run:
        raise LmprepError("name the run folder with -o RUN; only --dry-run needs none")
    if weights_only and from_checkpoint is None:
        raise LmprepError("--weights-only needs --from CHECKPOINT")
    source = None if from_checkpoint is None else Path(from_checkpoint)
    device = _device_choice(Path(recipe), overrides)
    overrides = [*overrides, f"train.device={value_text(device)}"]
    with join_world(device) as world, _own_random_state(world), ExitStack() as stack:
        scratch = _scratch_folder(out, world, stack) if dry_run else None
        folder = Path(out or scratch or "")
        request = Request(Path(recipe), folder, overrides, amend, source, weights_only)
        if scratch:
            return _dry_run(request, scratch, world, stop_after)
        return _train(request, world, stop_after)


def _device_choice(recipe: Path, overrides: Sequence[str]) -> Any:
    """Read ahead of the rest, since the ranks must meet before one of them looks at the folder."""
    table = read_table(recipe)
    apply_overrides(table, overrides)
    return inner_table(table, "train").get("device") or "auto"


def _own_random_state(world: World) -> Any:
    """The trainer seeds torch at every step; its caller's state is put back afterwards."""
    return torch.random.fork_rng(devices=[world.device] if world.device.type == "cuda" else [])


def _plan_start(request: Request, world: World) -> Start:
    origin = world.on_leader(lambda: find_origin(request))
    with nullcontext() if world.leads else redirect_stderr(io.StringIO()):  # warn only once
        start = plan_start(request, *origin)
        announce(start)
    world.on_leader(start.curriculum.check_sizes)
    for tracker in start.curriculum.recipe.log.trackers if world.leads else ():
        require(tracker, extra=tracker)
    return start


def _train(request: Request, world: World, stop_after: int | None) -> dict[str, Any]:
    with ExitStack() as stack:
        out = request.out
        # An existing run is locked before it is read. A new folder waits for a sound recipe.
        held = world.on_leader(lambda: (out / LOCK_NAME).exists() and _lock(out, stack))
        start = _plan_start(request, world)
        if not held:
            world.on_leader(lambda: _lock_unchanged(request, start, stack))
        return run_session(request, start, world, stop_after, track=True)


def _lock(folder: Path, stack: ExitStack) -> bool:
    stack.enter_context(locked(folder))
    return True


def _lock_unchanged(request: Request, start: Start, stack: ExitStack) -> None:
    _lock(request.out, stack)
    if start.kind != "resume" and find_origin(request)[0]:
        raise LmprepError(f"another trainer has just written to {request.out}; run this again")


def _scratch_folder(out: StrPath | None, world: World, stack: ExitStack) -> Path:
    """Beside `out` if there is one: that file system is the one to try, and all ranks see it."""
    parents = Path(out).resolve().parents if out else []
    beside = next((parent for parent in parents if parent.is_dir()), None)

    def make() -> str:
        return stack.enter_context(tempfile.TemporaryDirectory(prefix="dry-run-", dir=beside))

    return Path(world.on_leader(make))


def _dry_run(
    request: Request, scratch: Path, world: World, stop_after: int | None
) -> dict[str, Any]:
    """What `request` would do, for a few steps and in `scratch`, with a resume halfway."""
    start = _plan_start(request, world)
    if start.kind == "resume":
        start = replace(start, kind="branch")
    last = start.step + DRY_RUN_STEPS if stop_after is None else stop_after
    last = min(last, start.curriculum.plan.steps)
    request = Request(request.recipe, scratch, request.overrides)
    result = run_session(request, start, world, (start.step + last) // 2, track=False)
    if result["stopped_by"] in (None, "stop_after"):
        result = run_session(request, _plan_start(request, world), world, last, track=False)
    return result | {"dry_run": True, "checkpoint": None}
