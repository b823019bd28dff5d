"""Decides what `train` was asked for: a new run, a resume, or a branch from a checkpoint."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from lmprep.curriculum.accounting.run_folder import (
    CHECKPOINTS_NAME,
    RunManifest,
    SchedulePiece,
    StoredRun,
)
from lmprep.curriculum.accounting.run_logs import EVENTS_NAME, METRICS_NAME, read_log
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.plan import Pin
from lmprep.curriculum.planning.amending import recipe_changes, tokenizer_faults
from lmprep.curriculum.planning.overlap import marked_pins
from lmprep.curriculum.planning.prepare import prepare, prepare_table
from lmprep.curriculum.recipe.tables import (
    RecipeError,
    RecipeLike,
    Table,
    override_list,
    read_table,
    recipe_path,
)
from lmprep.errors import LmprepError
from lmprep.progress import note, warn
from lmprep.storage.files import hash_json
from lmprep.storage.manifests import MANIFEST_NAME, no_manifest
from lmprep.train.optim.schedules import Terms, continued_schedule, new_schedule, scale_at


@dataclass(frozen=True)
class TrainRequest:
    recipe: RecipeLike
    out: Path
    overrides: Sequence[str]
    amend: bool = False
    from_checkpoint: Path | None = None
    weights_only: bool = False

    @property
    def started_from(self) -> str | None:
        if self.from_checkpoint is None:
            return None
        return os.path.relpath(self.from_checkpoint.resolve(), self.out.resolve())


@dataclass(frozen=True)
class StartingPoint:
    """`branch` takes all of a checkpoint into a new folder, and `weights` only its weights."""

    kind: Literal["new", "resume", "branch", "weights"]
    curriculum: Curriculum
    schedule: list[SchedulePiece]
    started_from: str | None
    checkpoint: Path | None = None
    step: int = 0
    changes: list[str] = field(default_factory=list)  # of the recipe, in words
    amended: bool = False  # whether the plan, the optimizer or the schedule has changed
    new_peak: bool = False  # whether a branch has its own `optimizer.lr`
    receipts: list[str] = field(default_factory=list)  # for the shards, once they are checked


def find_origin(request: TrainRequest) -> tuple[bool, Path | None]:
    """Whether to resume `out`, and the checkpoint to load. It hashes, so one rank calls it."""
    out = request.out
    if (out / MANIFEST_NAME).exists():
        stored, started_from = StoredRun(out), RunManifest.read(out).started_from
        if request.started_from not in (None, started_from):
            raise LmprepError(
                f"{out} already holds a run that did not start from {request.from_checkpoint}; "
                "give --from a new output folder, or leave it out to resume this run"
            )
        if stored.checkpoints() or read_log(out / METRICS_NAME):
            return True, stored.checkpoint_to_resume()
        # Otherwise it ended before its first checkpoint was whole, and nothing was trained.
    elif taken := [n for n in (CHECKPOINTS_NAME, METRICS_NAME, EVENTS_NAME) if (out / n).exists()]:
        raise LmprepError(
            f"{out / MANIFEST_NAME} is missing, and {out / taken[0]} would be written over; choose "
            "a new output folder. If this was a run, go on from it with --from CHECKPOINT"
        )
    elif request.amend and not request.from_checkpoint:
        raise LmprepError(f"--amend needs a run to amend: {no_manifest(out, '`lmprep train`')}")
    if request.from_checkpoint is None:
        return False, None
    return False, StoredRun(request.from_checkpoint).require(
        "weights" if request.weights_only else "all"
    )


def plan_start(request: TrainRequest, resumes: bool, checkpoint: Path | None) -> StartingPoint:
    """Check the recipe against what it follows on from. Nothing is written."""
    if checkpoint is None:
        return _fresh(request, read_table(request.recipe))
    origin = StoredRun(checkpoint)
    saved = origin.saved
    if resumes:
        # The run's plan, not the checkpoint's: an amendment can be newer than the checkpoint.
        stored = RunManifest.read(request.out)
        parent = StoredRun(request.out).curriculum
        start = StartingPoint("resume", parent, stored.schedule, stored.started_from, checkpoint)
        start = replace(start, receipts=stored.shard_receipts)
        return _continued(request, start, saved.progress.step, amend=request.amend)
    parent = origin.curriculum
    parents_mirror = _drop_mirror(parent)
    if request.weights_only:
        start = _with_weights(request, parent, checkpoint)
    else:
        start = StartingPoint("branch", parent, saved.schedule, request.started_from, checkpoint)
        start = _continued(request, start, saved.progress.step, amend=True)
    if parents_mirror and start.curriculum.recipe.checkpoint.mirror == parents_mirror:
        raise LmprepError(
            f"checkpoint.mirror: {parents_mirror} belongs to {request.from_checkpoint}, and a "
            "branch needs a mirror of its own; name one, or none: --set checkpoint.mirror="
        )
    return start


def _drop_mirror(parent: Curriculum) -> str | None:
    """Keep a branch from inheriting it. Returns what it was."""
    saves = parent.recipe.checkpoint
    parent.recipe = parent.recipe.changed(checkpoint=saves.changed(mirror=None))
    return saves.mirror


def _with_weights(request: TrainRequest, parent: Curriculum, checkpoint: Path) -> StartingPoint:
    table = read_table(request.recipe)
    if not table.get("model"):  # the weights say what the model is
        table["model"] = parent.recipe.model.model_dump(mode="json")
    start = _fresh(request, table)
    start.curriculum.took_weights = True
    plan = start.curriculum.plan
    if faults := tokenizer_faults(parent.plan, plan.vocab_size, plan.tokenizer_hash):
        raise RecipeError(recipe_path(request.recipe), faults)
    changes = recipe_changes(parent.recipe, start.curriculum.recipe)
    model_changes = [str(change) for change in changes if change.table == "model"]
    return replace(start, kind="weights", checkpoint=checkpoint, changes=model_changes)


def _fresh(request: TrainRequest, table: Table) -> StartingPoint:
    curriculum = prepare_table(table, recipe_path(request.recipe), request.overrides)
    schedule = new_schedule(curriculum.recipe.schedule, curriculum.plan.steps)
    return StartingPoint("new", curriculum, schedule, request.started_from)


def _continued(
    request: TrainRequest, stored: StartingPoint, step: int, *, amend: bool
) -> StartingPoint:
    parent = stored.curriculum
    curriculum = prepare(
        request.recipe, request.overrides, parent=parent, at_step=step, amend=amend
    )
    curriculum.origins = parent.origins
    recipe, steps = curriculum.recipe, curriculum.plan.steps
    differences = recipe_changes(parent.recipe, recipe)
    changes = [str(change) for change in differences]
    amended = curriculum.plan.segments != parent.plan.segments
    if amended and step:  # this also names the sources that came or went
        changes = list(dict.fromkeys(changes + curriculum.plan.amendments[-1].changes))
    amended |= recipe.data.withhold != parent.recipe.data.withhold
    amended |= any(change.table in ("optimizer", "schedule") for change in differences)
    if step == steps and (amended or stored.kind == "branch"):
        raise LmprepError(
            f"nothing is left to train: a budget counts from step 1, and the checkpoint's {step:,} "
            "steps have used it up. Raise it, or start at 0 with --from RUN --weights-only"
        )
    terms = Terms.of(parent, step), Terms.of(curriculum, step)
    return replace(
        stored,
        curriculum=curriculum,
        schedule=continued_schedule(stored.schedule, step, *terms),
        step=step,
        changes=changes,
        amended=amended,
        new_peak=stored.kind == "branch" and recipe.optimizer.lr != parent.recipe.optimizer.lr,
    )


def held_out_pins(start: StartingPoint) -> list[Pin]:
    """The plan's pins, once it is known what of their held-out text is trained on. It reads."""
    if start.kind in ("resume", "branch") and not start.amended:
        return start.curriculum.plan.pins
    brought = start.checkpoint if start.kind == "weights" else None
    pins = marked_pins(start.curriculum, StoredRun(brought).curriculum if brought else None)
    if names := [repr(pin.name) for pin in pins if pin.trained_on]:
        note(f"Evaluation leaves out held-out text of {', '.join(names)} that is also trained on")
    return pins


def shared_facts(start: StartingPoint) -> dict[str, object]:
    """What must be the same on every rank, by name. Paths may differ."""
    plan = start.curriculum.plan
    paths = {"data": {"shards"}, "checkpoint": {"mirror"}}
    tables = start.curriculum.recipe.model_dump(mode="json", exclude=paths)
    settings = (setting.partition("=") for setting in override_list(tables))
    facts: dict[str, object] = {key: value for key, _, value in settings}
    facts |= {f"the tokens of {pin.name!r}": pin.identity for pin in plan.pins}
    return facts | {"the plan": hash_json(plan.plain()), "the steps that are done": start.step}


def announce(start: StartingPoint) -> None:
    if start.checkpoint:
        action = {"resume": "Resuming", "branch": "Starting", "weights": "Taking the weights"}
        note(f"{action[start.kind]} from {start.checkpoint}")
    for change in start.changes:
        note(f"  {change}")
    for message in start.curriculum.warnings:
        warn(message)
    if start.amended and start.step < (steps := start.curriculum.plan.steps):
        peak, piece = start.curriculum.recipe.optimizer.lr, start.schedule[-1]
        turns = sorted({start.step + 1, piece.settings.warmup_steps, steps})
        rates = [
            f"{peak * scale_at(start.schedule, step):.3g} at step {step:,}"
            for step in turns
            if start.step < step <= steps
        ]
        note(f"  The rate will be {', '.join(rates)}")
