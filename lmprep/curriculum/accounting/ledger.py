"""What a run has seen after any step, by formula from its plan."""

from collections.abc import Iterable, Sequence
from typing import NotRequired, TypedDict

from lmprep.curriculum.accounting.exposure import skipped_steps, withheld_tokens
from lmprep.curriculum.accounting.masked import masked_tokens
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.packings.base import PackingLosses
from lmprep.curriculum.order.plan import Pin, Plan, PlanSegment
from lmprep.models.settings import ModelSize


class SourceAccount(PackingLosses):
    total_windows: int
    sampled_windows: int
    remaining_windows: int
    available_tokens: int
    edge_tokens: int
    sampled_tokens: int
    unique_tokens: int
    skipped_tokens: int
    withheld_tokens: NotRequired[int]  # only with `data.withhold`; none of them is also skipped
    masked_tokens: NotRequired[int]  # only for conversations; none is also skipped or withheld
    epochs: float
    coverage: float


class PhaseAccount(TypedDict):
    name: str
    first_step: int
    last_step: int
    windows: dict[str, int]


class AmendmentAccount(TypedDict):
    step: int  # the steps that were done
    changes: list[str]


class Ledger(ModelSize):
    steps: int
    tokens: int
    sources: dict[str, SourceAccount]
    phases: list[PhaseAccount]
    amendments: NotRequired[list[AmendmentAccount]]  # only if there are any


def ledger_at(curriculum: Curriculum, step: int, skipped: Iterable[Sequence[int]] = ()) -> Ledger:
    """The ledger after `step` steps. `skipped` holds inclusive (first, last) ranges of steps.

    It shows only the sources, phases and amendments that had taken effect by then, so a later
    amendment leaves it as it was. Only masks and a packing that pads open the shards.
    """
    plan = curriculum.plan
    plan.check_step(step, lowest=0)
    lost, gaps = dict.fromkeys(plan.sources, 0), skipped_steps(skipped, step)
    for edges in gaps.edges.reshape(-1, 2).tolist():
        before, after = (_sampled(plan, edge - 1)[0] for edge in edges)
        for name in plan.sources:
            lost[name] += curriculum.packing.targets(name, after[name])
            lost[name] -= curriculum.packing.targets(name, before[name])
    sampled, distinct = _sampled(plan, step)
    sources = {
        pin.name: _account(curriculum, pin, sampled[pin.name], distinct[pin.name], lost[pin.name])
        for pin in plan.pins
        if pin.since_step < max(step, 1)
    }
    withholds = any(each.after_step < max(step, 1) for each in plan.withholdings)
    for name, account in sources.items():
        also_masked = 0
        if withholds:
            account["withheld_tokens"], also_masked = withheld_tokens(curriculum, name, step, gaps)
        if plan.pin(name).masks:
            account["masked_tokens"] = masked_tokens(curriculum, name, step, gaps) - also_masked
    tokens = sum(source["sampled_tokens"] for source in sources.values())
    ledger: Ledger = {
        "steps": step,
        "tokens": tokens,
        **curriculum.recipe.model.size(plan.vocab_size, tokens),
        "sources": sources,
        "phases": [_phase(plan, s, step) for s in plan.segments if s.first_step <= step],
    }
    if made := [amendment for amendment in _amendments(plan) if amendment["step"] < step]:
        ledger["amendments"] = made
    return ledger


def trained_tokens(account: SourceAccount) -> int:
    left_out = account.get("withheld_tokens", 0) + account.get("masked_tokens", 0)
    return account["sampled_tokens"] - account["skipped_tokens"] - left_out


def _amendments(plan: Plan) -> list[AmendmentAccount]:
    made = [AmendmentAccount(step=a.step, changes=list(a.changes)) for a in plan.amendments]
    for each in plan.withholdings:
        if each.after_step:
            change = f"data.withhold: documents withheld from here on: {len(each.origins):,}"
            made.append({"step": each.after_step, "changes": [change]})
    return sorted(made, key=lambda amendment: amendment["step"])


def _sampled(plan: Plan, step: int) -> tuple[dict[str, int], dict[str, int]]:
    """Each source's windows so far, and how many of them are distinct."""
    part = step % plan.run_length  # how far the rows are into their unfinished runs
    begun = plan.cursors_at(step)
    ended = plan.cursors_at(step - part) if part else begun

    def windows(name: str, most_draws: int) -> int:
        whole, started = min(ended[name], most_draws), min(begun[name], most_draws)
        return whole * plan.run_length + (started - whole) * part

    return (
        {name: windows(name, begun[name]) for name in plan.sources},
        {name: windows(name, plan.units(name)) for name in plan.sources},
    )


def _account(
    curriculum: Curriculum, pin: Pin, sampled: int, distinct: int, skipped_tokens: int
) -> SourceAccount:
    packing = curriculum.packing
    sampled_tokens = packing.targets(pin.name, sampled)
    unique_tokens = sampled_tokens if distinct == sampled else packing.targets(pin.name, distinct)
    return {
        "total_windows": pin.windows,
        "sampled_windows": sampled,
        "remaining_windows": pin.windows - distinct,
        "available_tokens": pin.available_tokens,
        "edge_tokens": pin.edge_tokens,
        "sampled_tokens": sampled_tokens,
        "unique_tokens": unique_tokens,
        "skipped_tokens": skipped_tokens,
        "epochs": round(sampled / max(pin.windows, 1), 4),
        "coverage": round(distinct / max(pin.windows, 1), 4),
        **packing.losses(pin, sampled * curriculum.plan.seq_len - sampled_tokens),
    }


def _phase(plan: Plan, segment: PlanSegment, step: int) -> PhaseAccount:
    last = min(step, segment.last_step)
    part = last % plan.run_length
    begun, ended = plan.segment_draws(segment, last), plan.segment_draws(segment, last - part)
    windows = {n: ended[n] * plan.run_length + (begun[n] - ended[n]) * part for n in begun}
    return {
        "name": segment.name,
        "first_step": segment.first_step,
        "last_step": last,
        "windows": windows,
    }
