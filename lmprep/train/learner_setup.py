"""Builds the model and its optimizers for a starting point, and says what they are."""

from collections import Counter
from collections.abc import Callable

import torch

from lmprep.curriculum.accounting.run_folder import CheckpointManifest
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.recipe.idle_keys import tied_head_fault
from lmprep.curriculum.recipe.training_settings import OptimizerSettings
from lmprep.errors import LmprepError
from lmprep.models.base import LanguageModel
from lmprep.models.weights import parameter_count
from lmprep.progress import note, warn
from lmprep.train import checkpoints
from lmprep.train.devices.parallel import Parallel
from lmprep.train.devices.world import World
from lmprep.train.learner import Learner, seed_torch
from lmprep.train.optim.optimizers import Optimizers, choose_optimizer, device_bytes
from lmprep.train.starting import StartingPoint
from lmprep.units import format_bytes, format_count


def vocabulary_weights(model: LanguageModel) -> tuple[int, int]:
    """As `ModelSettings.vocabulary_weights`, but counted, so it serves a user's own model too."""
    roles, sizes = model.roles(), Counter[str]()
    for name, parameter in model.named_parameters():
        sizes[roles[name]] += parameter.numel()
    return (sizes["embedding"], sizes["head"]) if sizes["head"] else (0, sizes["embedding"])


def _optimizer_settings(start: StartingPoint, parallel: Parallel) -> OptimizerSettings:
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
        count, memory = parameter_count(parallel.model), device_bytes(world.device)
        name = choose_optimizer(count, memory, parallel.sharded)
        note(
            f'optimizer.name = "auto" chose {name}, for {format_count(count)} parameters '
            f"and {format_bytes(memory)} of memory"
        )
        return name

    return settings.model_copy(update={"name": world.on_leader(choose)})


def build_learner(
    start: StartingPoint, world: World, stop_requested: Callable[[], bool]
) -> Learner:
    recipe = start.curriculum.recipe
    seed_torch(world.device, recipe.seed, "weights")
    model = checkpoints.new_model(start.curriculum)
    # Of a user's own model, `plan` cannot know this.
    is_tied = "head" not in model.roles().values()
    if is_tied and start.kind in ("new", "weights") and (fault := tied_head_fault(recipe)):
        raise LmprepError(fault)
    if start.checkpoint is None:
        model.load_pretrained(start.curriculum.recipe_folder)
    elif start.kind == "weights":
        checkpoints.load_weights(model, start.checkpoint)
    model.z_loss = recipe.guard.z_loss
    parallel = Parallel(model.train(), recipe.train, world)
    optimizers = Optimizers(model, _optimizer_settings(start, parallel), world, parallel.precision)
    return Learner(parallel, optimizers, start.curriculum, stop_requested)


def device_name(world: World) -> str:
    return torch.cuda.get_device_name() if world.device.type == "cuda" else "cpu"


def describe(learner: Learner, curriculum: Curriculum) -> None:
    recipe, world = curriculum.recipe, learner.world
    device = device_name(world)
    ranks = f"{world.size} x {device} ({recipe.train.parallel})" if world.size > 1 else device
    note(
        f"{recipe.model.family}, {parameter_count(learner.model):,} parameters; "
        f"{learner.optimizers.name}; {learner.parallel.precision} on {ranks}"
        + (", compiled" if learner.parallel.compiled else "")
    )
    rows, length = recipe.train.batch_size, recipe.data.seq_len
    note(f"{curriculum.plan.steps:,} steps of {rows:,} x {length:,} tokens")
    if recipe.train.parallel == "fsdp" and world.size == 1:
        warn('train.parallel = "fsdp" shards nothing in one process; start several with torchrun')
