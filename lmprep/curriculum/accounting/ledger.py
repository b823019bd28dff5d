"""What a run has seen after any step, by formula from its plan."""

from collections.abc import Iterable, Sequence
from typing import Any

from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.plan import Pin, Plan, PlanSegment


def ledger_at(
    curriculum: Curriculum, step: int, skipped: Iterable[Sequence[int]] = ()
) -> dict[str, Any]:
    """The ledger after `step` steps. `skipped` holds inclusive (first, last) ranges of steps.

    It shows only the sources, phases and amendments that had taken effect by then, so a later
    amendment leaves it as it was. The key "amendments", [{"step": steps done, "changes": [text]}],
    is there only if there are any. Only `documents` packing opens the shards.
    """
    plan = curriculum.plan
    plan.check_step(step, lowest=0)
    lost = dict.fromkeys(plan.sources, 0)
    for first, last in _disjoint(skipped, step):
        before, after = (_sampled(plan, end)[0] for end in (first - 1, last))
        for name in plan.sources:
            lost[name] += _targets(curriculum, name, after[name])
            lost[name] -= _targets(curriculum, name, before[name])
    sampled, distinct = _sampled(plan, step)
    sources = {
        pin.name: _account(curriculum, pin, sampled[pin.name], distinct[pin.name], lost[pin.name])
        for pin in plan.pins
        if pin.since_step < max(step, 1)
    }
    ledger = {
        "steps": step,
        "tokens": sum(source["sampled_tokens"] for source in sources.values()),
        "sources": sources,
        "phases": [_phase(plan, s, step) for s in plan.segments if s.first_step <= step],
    }
    amendments = [amendment.model_dump() for amendment in plan.amendments if amendment.step < step]
    return ledger | {"amendments": amendments} if amendments else ledger


def _disjoint(ranges: Iterable[Sequence[int]], step: int) -> Iterable[tuple[int, int]]:
    reached = 0
    for first, last in sorted(map(tuple, ranges)):
        first, last = max(first, reached + 1), min(last, step)
        if first <= last:
            yield first, last
            reached = last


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


def _targets(curriculum: Curriculum, source: str, windows: int) -> int:
    """The real targets in a source's first `windows`."""
    plan = curriculum.plan
    if plan.packing != "documents" or not windows:
        return windows * plan.seq_len
    epochs, rest = divmod(windows, plan.pin(source).windows)
    if not rest:
        return epochs * plan.pin(source).available_tokens
    documents = curriculum.documents(source)
    return documents.drawn_targets(plan.shuffles, plan.source_numbers[source], windows)


def _account(
    curriculum: Curriculum, pin: Pin, sampled: int, distinct: int, skipped_tokens: int
) -> dict[str, Any]:
    sampled_tokens = _targets(curriculum, pin.name, sampled)
    unique_tokens = (
        sampled_tokens if distinct == sampled else _targets(curriculum, pin.name, distinct)
    )
    account = {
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
    }
    if curriculum.plan.packing == "documents":
        account["short_tokens"] = pin.short_tokens
        account["cropped_tokens"] = pin.cropped_tokens
        account["padding_tokens"] = sampled * curriculum.plan.seq_len - sampled_tokens
    return account


def _phase(plan: Plan, segment: PlanSegment, step: int) -> dict[str, Any]:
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
