"""The factor on every rate, as a pure function of the step.

A run stores its schedule as pieces, one for each change. Stored pieces must keep their rates, so
`scale_at` never changes; `continued_schedule` decides what a change means.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lmprep.curriculum.accounting.run_folder import SchedulePiece
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.recipe.training_settings import ScheduleSettings
from lmprep.errors import LmprepError

# The share of the way from the floor to the top, when a fraction of the decay is done.
SHAPES: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "wsd": lambda done: 1 - done,
    "constant": lambda done: 1.0,
}


def _piece_at(schedule: Sequence[SchedulePiece], step: int) -> SchedulePiece:
    return next(piece for piece in reversed(schedule) if piece.after_step < step)


def _decay(piece: SchedulePiece) -> tuple[float, float]:
    """The step after which the rate falls, and the factor that it falls from."""
    settings, start, top = piece.settings, piece.after_step, piece.start_scale
    if start < settings.warmup_steps:
        start, top = settings.warmup_steps, 1.0
    if settings.name == "wsd":
        start = max(start, round(piece.total_steps * (1 - settings.decay_fraction)))
    return start if piece.decay_after is None else piece.decay_after, top


def _decayed(piece: SchedulePiece, step: int) -> float:
    start, top = _decay(piece)
    done = max(step - 1 - start, 0) / max(piece.total_steps - start, 1)
    floor = min(piece.settings.min_lr_ratio, top)
    return floor + (top - floor) * SHAPES[piece.settings.name](done)


def scale_at(schedule: Sequence[SchedulePiece], step: int) -> float:
    """For step 1 onward. The decay reaches its floor just after the last step, so none is idle."""
    piece = _piece_at(schedule, step)
    start, low, end = piece.after_step, piece.start_scale, piece.settings.warmup_steps
    if step > end:
        return _decayed(piece, step)
    high = 1 if piece.decay_after is None else _decayed(piece, end)
    return low + (high - low) * (step - start) / (end - start)


def steps_before_decay(schedule: Sequence[SchedulePiece]) -> set[int]:
    """The last step of each hold of `wsd`: where a longer run is best branched from."""
    ends = [piece.after_step for piece in schedule[1:]] + [schedule[-1].total_steps - 1]
    starts = [int(_decay(piece)[0]) for piece in schedule]
    return {
        start
        for piece, start, end in zip(schedule, starts, ends, strict=True)
        if piece.settings.name == "wsd" and max(piece.after_step, 1) <= start <= end
    }


def new_schedule(settings: ScheduleSettings, total_steps: int) -> list[SchedulePiece]:
    scale = 0.0 if settings.warmup_steps else 1.0
    return [
        SchedulePiece(after_step=0, total_steps=total_steps, settings=settings, start_scale=scale)
    ]


class Terms(NamedTuple):
    """What a recipe asks of the rates, as seen from some step."""

    settings: ScheduleSettings
    steps: int
    length: float  # the budget in steps; one in tokens or epochs, at the present batch size
    budget: tuple[int | None, ...]  # as written
    batch_size: int
    lr: float

    @classmethod
    def of(cls, curriculum: Curriculum, step: int) -> "Terms":
        recipe, plan, train = curriculum.recipe, curriculum.plan, curriculum.recipe.train
        begun = (s for s in plan.segments if s.first_step <= step)
        rows = sum((min(s.last_step, step) - s.first_step + 1) * s.batch_size for s in begun)
        length = plan.steps if train.steps else plan.steps - step + rows / train.batch_size
        budget = train.tokens, train.steps, train.epochs
        return cls(
            recipe.schedule, plan.steps, length, budget, train.batch_size, recipe.optimizer.lr
        )

    def piece(self, step: int, start_scale: float, warm_until: int = 0) -> SchedulePiece:
        settings = self.settings.changed(warmup_steps=warm_until)
        return SchedulePiece(
            after_step=step, total_steps=self.steps, settings=settings, start_scale=start_scale
        )

    def rise_steps(self, step: int, rise: float) -> int:
        """As steep as the warm-up. Trained weights need one even if fresh ones did not."""
        left = self.steps - step
        whole_rise = self.settings.warmup_steps or min(left // 20, 2000)
        return min(math.ceil(whole_rise * rise - 1e-9), left // 2)


def continued_schedule(
    schedule: Sequence[SchedulePiece], step: int, old: Terms, new: Terms
) -> list[SchedulePiece]:
    """Keep the rates up to `step`, and go on by the new terms; docs/training.md has the rules."""
    if not step:
        return new_schedule(new.settings, new.steps)
    if (old.settings, old.steps) == (new.settings, new.steps):
        return list(schedule)
    current, scale = _piece_at(schedule, step), scale_at(schedule, step)
    same_warmup = old.settings.warmup_steps == new.settings.warmup_steps
    warm_until = current.settings.warmup_steps
    if step == current.total_steps:
        piece = _next_stage(step, scale, old, new)
    elif step < warm_until and same_warmup and current.decay_after is None:
        piece = new.piece(step, scale, warm_until)
    elif step < (warmup := new.settings.warmup_steps):
        piece = new.piece(step, step / warmup, warmup)
    elif step < old.settings.warmup_steps:
        piece = _planned_curve(step, new)
    elif (old.settings, old.budget) == (
        new.settings,
        new.budget,
    ) and old.batch_size != new.batch_size:
        piece = _stretched(current, step, new)
    elif not same_warmup and warmup and new.steps <= old.steps:
        raise LmprepError(
            f"schedule.warmup_steps: {warmup:,} would have no effect, as the warm-up is over and "
            f"{step:,} steps are done. Restore it, or pass --from CHECKPOINT --weights-only to "
            "start a schedule afresh"
        )
    else:
        piece = _joining(step, scale, new)
    return [*(earlier for earlier in schedule if earlier.after_step < step), piece]


def _next_stage(step: int, scale: float, old: Terms, new: Terms) -> SchedulePiece:
    """After a finished run, the schedule runs again over the added steps, from its peak."""
    warmup, left = new.settings.warmup_steps, new.steps - step
    if warmup == old.settings.warmup_steps:
        scale = min(scale * old.lr / new.lr, 1.0) if new.lr else 1.0
        warmup = new.rise_steps(step, 1 - scale)
    elif warmup > left:
        raise LmprepError(
            f"schedule.warmup_steps: only {left:,} steps follow the checkpoint, so a warm-up of "
            f"{warmup:,} never reaches the peak rate; lower it"
        )
    else:
        scale = 0.0
    return new.piece(step, scale, step + warmup) if warmup else new.piece(step, 1.0)


def _planned_curve(step: int, new: Terms) -> SchedulePiece:
    """The rates that these terms would have given from step 1."""
    settings, start = new.settings, new.settings.warmup_steps
    if settings.name == "wsd":
        start = max(start, round(new.length * (1 - settings.decay_fraction)))
    return new.piece(step, 1.0).changed(decay_after=float(new.steps - new.length + start))


def _joining(step: int, scale: float, new: Terms) -> SchedulePiece:
    """Rise to the planned curve; or, from above it, fall over the steps that are left."""
    curve = _planned_curve(step, new)
    if (rise := _decayed(curve, step) - scale) < -1e-9:
        return new.piece(step, scale)
    if not (steps := new.rise_steps(step, rise)):
        return curve
    return new.piece(step, scale, step + steps).changed(decay_after=curve.decay_after)


def _stretched(current: SchedulePiece, step: int, new: Terms) -> SchedulePiece:
    """Another batch size keeps the curve over tokens, and changes only the steps that it takes."""
    start, top = _decay(current)
    stretch = (new.steps - step) / (current.total_steps - step)
    return new.piece(step, top).changed(decay_after=step + (start - step) * stretch)
