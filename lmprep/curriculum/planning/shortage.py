"""Explains a recipe that overdraws a source: where it runs out, and what would fit."""

import math
from dataclasses import replace
from fractions import Fraction

from lmprep.curriculum.order.packings.registry import PACKINGS
from lmprep.curriculum.planning.segments import Layout, PlanRequest, lay_out
from lmprep.curriculum.recipe.settings import exact
from lmprep.curriculum.recipe.tables import key_text, value_text

_MOST_WEIGHT_TRIALS = 10  # each lays the plan out again, which adds up over hundreds of sources


def shortage_faults(request: PlanRequest, layout: Layout) -> list[str]:
    if not layout.short:
        return []
    plan = request.done.extended(layout.segments)
    needs, budget = plan.cursors_at(plan.steps), _fitting_budget(request, plan.steps)
    if request.data.on_exhausted == "rebalance":
        otherwise = ["add a source with room, as the others cannot take its share"]
    else:
        otherwise = ['set data.on_exhausted = "rebalance"'] if _can_rebalance(request) else []
    faults = []
    for number, name in enumerate(layout.short):
        allowed, units = request.caps[name], plan.units(name)
        step = plan.step_of_draw(name, max(allowed, request.cursors[name]))
        epochs, key = request.max_epochs(name)
        fixes = list(budget)
        if number < _MOST_WEIGHT_TRIALS:
            fixes[:0] = _fitting_weight(request, layout, name, needs[name] - allowed)
        if request.train.epochs:  # no cap can lift it
            key, epochs = "train.epochs", request.train.epochs
            fixes.append("end the earlier phases sooner")
        else:
            cap = math.ceil(Fraction(100 * needs[name], units)) / 100
            own_key = key_text("data", "sources", name, "max_epochs")
            fixes.insert(0, f"set {own_key} = {value_text(cap)}")
        unit = PACKINGS[plan.packing].UNIT
        faults.append(
            f"{key}: {name!r} runs out at step {step} of {plan.steps}: the plan needs "
            f"{needs[name]:,} of its {unit}, and the cap of {epochs:g} x {units:,} allows "
            f"{allowed:,}. To fit, {', or '.join(fixes + otherwise)}"
        )
    return faults


def _can_rebalance(request: PlanRequest) -> bool:
    data = request.data.changed(on_exhausted="rebalance")
    return not lay_out(replace(request, data=data)).short


def _fitting_budget(request: PlanRequest, steps: int) -> list[str]:
    """The largest budget that overdraws no source, by bisection."""
    if request.train.epochs:
        return []
    done, key = request.done, request.budget_key

    def budget(blocks: int) -> int:
        more = blocks * done.run_length
        tokens = (request.samples_done + more * request.train.batch_size) * done.seq_len
        return tokens if key == "tokens" else done.steps + more

    def attempt(blocks: int) -> Layout:
        train = request.train.changed(**{key: budget(blocks)})
        return lay_out(replace(request, train=train))

    fits, fails = 0, (steps - done.steps) // done.run_length
    while fails - fits > 1:
        middle = (fits + fails) // 2
        fits, fails = (fits, middle) if attempt(middle).short else (middle, fails)
    return [] if attempt(fits).faults else [f"lower the budget to train.{key} = {budget(fits)}"]


def _fitting_weight(request: PlanRequest, layout: Layout, name: str, excess: int) -> list[str]:
    """A weight that takes the whole excess off the phase that draws most of the source."""
    pairs = zip(layout.phases, layout.segments, strict=True)
    number, segment = max(pairs, key=lambda pair: pair[1].quotas.get(name, 0))
    weights, quota = request.phases[number].weights, segment.quotas[name] - excess - 1
    if isinstance(weights, dict) and len(segment.quotas) > 1 and quota > 0:
        others = sum(exact(weight) for other, weight in weights.items() if other != name)
        weight = Fraction(quota, segment.draws - quota) * others
        digit = Fraction(10) ** (math.floor(math.log10(weight)) - 2)
        lower = float(weight // digit * digit)
        phases = list(request.phases)
        phases[number] = phases[number].changed(weights=weights | {name: lower})
        if name not in lay_out(replace(request, phases=phases)).short:
            key = key_text("phase", number, "weights", name)
            return [f"lower its weight to {key} = {value_text(lower)}"]
    return ["lower its weights"] if len(segment.quotas) > 1 else []
