"""Where a valid recipe would not do what its writer meant: faults if that is sure, else doubts."""

import shlex
from collections.abc import Mapping

from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.packings.registry import PACKINGS
from lmprep.curriculum.order.pinning import is_masked
from lmprep.curriculum.order.plan import Plan
from lmprep.curriculum.planning.amending import START_AFRESH
from lmprep.curriculum.planning.shard_checks import bos_faults, crop_faults
from lmprep.curriculum.recipe.settings import Recipe
from lmprep.curriculum.recipe.tables import WrittenKeys, key_text, value_text
from lmprep.shards.reader import Shards


def weight_faults(
    recipe: Recipe, written: WrittenKeys, parent: Curriculum | None, folders: list[Shards]
) -> list[str]:
    """One weight set on a natural phase would drop every other source."""
    sources, faults = sorted(name for shards in folders for name in shards.sources), []
    stored = [phase.weights for phase in parent.recipe.phase] if parent else []
    for number, phase in enumerate(recipe.phase):
        if not isinstance(given := phase.weights, dict) or given in stored[number : number + 1]:
            continue
        if written.starts_weights(number) and (dropped := set(sources) - set(given)):
            key, every = f"phase[{number}].weights", dict.fromkeys(sources, 1.0) | given
            faults.append(
                f"{key}: the phase is natural, so it has no weights to change one of, and "
                f"{', '.join(map(repr, sorted(dropped)))} would get nothing. Give them all, as in "
                f"--set {shlex.quote(f'{key}={value_text(every)}')}"
            )
    return faults


def packing_faults(recipe: Recipe) -> list[str]:
    if recipe.model.stops_at_documents or not PACKINGS[recipe.data.packing].SEPARATES:
        return []
    return [
        f"data.packing: {recipe.data.packing} puts several documents in a row, and "
        f'{recipe.model.family} cannot keep them apart; use "documents" or "windows", or the '
        "family gpt or hf"
    ]


def mask_faults(recipe: Recipe, plan: Plan, homes: Mapping[str, Shards]) -> list[str]:
    faults = []
    for name in sorted(plan.weighted):
        key, shards = key_text("data", "sources", name, "train_on"), homes[name]
        if recipe.data.train_on(name) == "assistant" and name not in shards.chat_sources:
            faults.append(
                f"{key}: the source holds no conversations; remove this, or ingest it with --chat"
            )
        elif is_masked(shards, name, recipe.data) != bool(masks := plan.pin(name).masks):
            was = value_text("assistant" if masks else "all")
            faults.append(f"{key}: changed from {was}, which a run cannot do. {START_AFRESH}")
    return faults


def source_faults(
    recipe: Recipe,
    written: WrittenKeys,
    plan: Plan,
    parent: Curriculum | None,
    homes: Mapping[str, Shards],
) -> list[str]:
    """Of the sources that enter the run now. Those that it has drawn on stay as they were."""
    entering = plan.weighted - parent.plan.weighted if parent else plan.weighted
    if not entering:
        return []
    faults = bos_faults({name: homes[name] for name in sorted(plan.weighted)})
    if not written.has("data", "crop"):
        faults += crop_faults([plan.pin(name) for name in sorted(entering)], recipe.data.seq_len)
    return faults


def doubts(curriculum: Curriculum, written: WrittenKeys) -> list[str]:
    """Warnings about a recipe that will run exactly as it stands."""
    warnings = _source_warnings(curriculum) + _rate_warnings(curriculum, written)
    if (warmup := curriculum.recipe.schedule.warmup_steps) > (steps := curriculum.plan.steps):
        warnings.append(
            f"schedule.warmup_steps: the run ends at step {steps:,}, so a warm-up of "
            f"{warmup:,} steps never reaches the peak rate; lower it"
        )
    return warnings


def _rate_warnings(curriculum: Curriculum, written: WrittenKeys) -> list[str]:
    """A rate of AdamW's size, given to a Muon that the user did not choose."""
    recipe, optimizer = curriculum.recipe, curriculum.recipe.optimizer
    if optimizer.name != "muon" or written.has("optimizer", "name"):
        return []
    usual = recipe.training_defaults(curriculum.plan.steps)["optimizer"]["lr"]
    if not written.has("optimizer", "lr") or optimizer.lr > usual / 10:
        return []
    return [
        f"optimizer.lr: {optimizer.lr:g} goes to muon, which by default takes {usual:g} here, and "
        'the embedding and the head keep rates of their own. Write optimizer.name = "adamw" if the '
        'rate is meant for that, or "muon" if this is what you want'
    ]


def _source_warnings(curriculum: Curriculum) -> list[str]:
    data, planned, warnings = curriculum.recipe.data, curriculum.plan, []
    natural = any(phase.weights == "natural" for phase in curriculum.recipe.phase)
    for pin in planned.pins:
        if natural and not pin.windows:
            why = curriculum.packing.why_empty(pin, data)
            warnings.append(f"{pin.name!r} is left out, as it {why}")
    ends = planned.cursors_at(planned.steps)
    nearing = [
        f"{name!r} at step {step:,} (it ends at {ends[name] / planned.units(name):.2f})"
        for name, step in sorted(curriculum.warning_steps().items(), key=lambda item: item[1])
    ]
    if nearing:
        more = f", and {len(nearing) - 8} more" if len(nearing) > 8 else ""
        warnings.append(
            f"data.warn_epochs: {data.warn_epochs:g} epochs are reached by "
            f"{', '.join(nearing[:8])}{more}"
        )
    return warnings
