"""When some tokens were targets, and how many were withheld. It inverts the order."""

from collections.abc import Iterable, Sequence

import numpy as np

from lmprep.curriculum.order.addresses import spans_that_drew
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.shards.stretches import Stretches


def skipped_steps(ranges: Iterable[Sequence[int]], step: int) -> Stretches:
    """From inclusive (first, last) ranges, which may overlap or go beyond `step`."""
    edges = [1]
    for first, last in sorted(map(tuple, ranges)):
        if (start := max(first, edges[-1])) <= min(last, step):
            edges += [start, min(last, step) + 1]
    return Stretches(edges[1:])


def withheld_tokens(
    curriculum: Curriculum, source: str, step: int, skipped: Stretches
) -> tuple[int, int]:
    """The withheld targets up to `step` and outside `skipped`; and the masked ones among them."""
    plan, total, unmasked = curriculum.plan, 0, 0
    ends = [min(each.after_step, step) for each in plan.withholdings[1:]]
    for each, last_step in zip(plan.withholdings, [*ends, step], strict=True):
        if not (stretches := each.stretches.get(source)):
            continue
        trainable = _trainable(curriculum, source, stretches)
        for steps, spans in spans_that_drew(curriculum, source, stretches, last_step):
            targets = spans.chosen((steps > each.after_step) & ~skipped.hold(steps)).target_ranges()
            total += int(stretches.count(*targets).sum())
            unmasked += int(trainable.count(*targets).sum())
    return total, total - unmasked


def trained_steps(
    curriculum: Curriculum, source: str, passages: Stretches, step: int, skipped: Stretches
) -> list[set[int]]:
    """For each passage, the steps up to `step` in which any of its tokens was a trained target.

    A passage lies within one document.
    """
    pieces = _trainable(curriculum, source, passages)
    owners = passages.starts.searchsorted(pieces.starts, "right") - 1
    found: list[set[int]] = [set() for _ in range(len(passages))]
    for span_steps, spans in spans_that_drew(curriculum, source, pieces, step):
        span, piece = pieces.overlaps(*spans.target_ranges())
        steps = span_steps[span]
        trained = ~skipped.hold(steps)
        for ruled, withheld in curriculum.plan.withheld(source, steps):
            trained &= ~(ruled & withheld.hold(pieces.starts[piece]))
        for owner, at in np.c_[owners[piece], steps][trained].tolist():
            found[owner].add(at)
    return found


def _trainable(curriculum: Curriculum, source: str, tokens: Stretches) -> Stretches:
    """Those that no mask covers."""
    has_masks = curriculum.plan.pin(source).masks
    return tokens & curriculum.sequence(source).masks if has_masks else tokens
