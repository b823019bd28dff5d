"""Builds a `Run` from a `Start`, and brings its folder into line with it."""

from collections.abc import Callable
from pathlib import Path

import torch

from lmprep.curriculum.accounting.run_folder import (
    EVENTS_NAME,
    CheckpointManifest,
    RunManifest,
    checkpoint_step,
    list_checkpoints,
    read_log,
)
from lmprep.curriculum.recipe.training_settings import OptimizerSettings
from lmprep.progress import note, warn
from lmprep.train import checkpoints
from lmprep.train.devices.parallel import Parallel
from lmprep.train.devices.world import World
from lmprep.train.guard import Guard
from lmprep.train.learner import Learner, seed_torch
from lmprep.train.monitor import logs
from lmprep.train.optim.optimizers import Optimizers, choose_optimizer, device_bytes
from lmprep.train.run import Run
from lmprep.train.starting import Start
from lmprep.units import format_bytes, format_count


def _parameter_count(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _optimizer_settings(start: Start, parallel: Parallel) -> OptimizerSettings:
    settings, world = start.curriculum.recipe.optimizer, parallel.world
    if settings.name != "auto":
        return settings

    def choose() -> str:
        earlier = None
        if start.checkpoint and start.kind != "weights":
            earlier = CheckpointManifest.read(start.checkpoint).optimizer
        if earlier == "adamw" or (earlier == "adafactor" and not parallel.sharded):
            note(f'optimizer.name = "auto" chose {earlier}, whose state is in the checkpoint')
            return earlier
        count, memory = _parameter_count(parallel.model), device_bytes(world.device)
        name = choose_optimizer(count, memory, parallel.sharded)
        note(
            f'optimizer.name = "auto" chose {name}, for {format_count(count)} parameters '
            f"and {format_bytes(memory)} of memory"
        )
        return name

    return settings.model_copy(update={"name": world.on_leader(choose)})


def build_learner(
    start: Start, recipe_folder: Path, world: World, stop_requested: Callable[[], bool]
) -> Learner:
    recipe = start.curriculum.recipe
    seed_torch(world.device, recipe.seed, "weights")
    model = checkpoints.new_model(start.curriculum)
    if start.checkpoint is None:
        model.load_pretrained(recipe_folder)
    elif start.kind == "weights":
        checkpoints.load_weights(model, start.checkpoint)
    model.z_loss = recipe.guard.z_loss
    parallel = Parallel(model.train(), recipe.train, world)
    optimizers = Optimizers(model, _optimizer_settings(start, parallel), world, parallel.precision)
    return Learner(parallel, optimizers, recipe, stop_requested)


def build_run(folder: Path, start: Start, learner: Learner, last_step: int) -> Run:
    """With all state loaded, and nothing written yet: weights that do not fit leave no trace."""
    recipe = start.curriculum.recipe
    fp16 = learner.parallel.precision == "fp16"
    guard = Guard(recipe.guard, vocab_size=start.curriculum.vocab_size, scales_loss=fp16)
    if start.kind == "resume":
        events = learner.world.on_leader(lambda: read_log(folder / EVENTS_NAME))
        guard.rollbacks = [event for event in events if event.get("event") == "rollback"]
    run = Run(folder, start.curriculum, start.schedule, learner, guard, last_step)
    if start.checkpoint and start.kind != "weights":
        run.restore(
            start.checkpoint, moments=start.kind == "resume" or recipe.optimizer.inherit_state
        )
    return run


def describe(run: Run) -> None:
    learner, recipe, world = run.learner, run.recipe, run.world
    device = torch.cuda.get_device_name() if world.device.type == "cuda" else "cpu"
    ranks = f"{world.size} x {device} ({recipe.train.parallel})" if world.size > 1 else device
    note(
        f"{recipe.model.family}, {_parameter_count(learner.model):,} parameters; "
        f"{learner.optimizers.name}; {learner.parallel.precision} on {ranks}"
    )
    rows, length = recipe.train.batch_size, recipe.data.seq_len
    note(f"{run.plan.steps:,} steps of {rows:,} x {length:,} tokens")
    if recipe.train.parallel == "fsdp" and world.size == 1:
        warn('train.parallel = "fsdp" shards nothing in one process; start several with torchrun')


def _write_manifest(folder: Path, start: Start) -> None:
    stored = start.curriculum.to_stored(folder)
    RunManifest(curriculum=stored, schedule=start.schedule, started_from=start.started_from).write(
        folder
    )


def begin_folder(run: Run, start: Start) -> None:
    """Measure and save the starting weights, so that there is always a checkpoint to return to."""
    run.world.on_leader(lambda: _write_manifest(run.folder, start))
    held_out = run.evaluate()
    run.world.on_leader(lambda: logs.rewind_logs(run.folder, start.step))
    details = {"from": start.started_from, "weights_only": start.kind == "weights"}
    run.event(
        "start",
        start.step,
        ranks=run.world.size,
        optimizer=run.learner.optimizers.name,
        parameters=_parameter_count(run.learner.model),
        **(details if start.checkpoint else {}),
        eval=held_out,
    )
    if start.amended:
        run.event("amend", start.step, changes=start.changes)
    run.save()
    if run.reporter:
        run.reporter.evaluated(start.step, held_out)


def resume_folder(run: Run, start: Start) -> None:
    """Forget what came after the checkpoint, and record what has changed."""

    def rewind() -> None:
        logs.rewind_logs(run.folder, start.step)
        for path in list_checkpoints(run.folder):
            if checkpoint_step(path) > start.step:  # it would have been chosen if it were sound
                aside = checkpoints.set_aside(path, "damaged")
                event = {"event": "damaged_checkpoint", "step": checkpoint_step(path)}
                logs.append_event(run.folder, event | {"to_step": start.step})
                warn(f"the damaged checkpoint is now {aside}; delete it when you like")

    run.world.on_leader(rewind)
    run.event("resume", start.step, ranks=run.world.size, changes=start.changes)
    if start.amended:
        run.event("amend", start.step, changes=start.changes)
    run.world.on_leader(lambda: _write_manifest(run.folder, start))
