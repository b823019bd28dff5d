"""The factor on every rate, as a pure function of the step."""

import math
from collections.abc import Callable, Sequence

from lmprep.curriculum.accounting.run_folder import SchedulePiece
from lmprep.curriculum.recipe.training_settings import ScheduleSettings

# The share of the way from the floor to the top, when a fraction of the decay is done.
SHAPES: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "wsd": lambda done: 1 - done,
    "constant": lambda done: 1.0,
}


def _piece_at(schedule: Sequence[SchedulePiece], step: int) -> SchedulePiece:
    return next(piece for piece in reversed(schedule) if piece.after_step < step)


def scale_at(schedule: Sequence[SchedulePiece], step: int) -> float:
    """For step 1 onward. The decay reaches its floor just after the last step, so none is idle."""
    piece = _piece_at(schedule, step)
    settings, start, top = piece.settings, piece.after_step, piece.start_scale
    if start < settings.warmup_steps:
        if step <= settings.warmup_steps:
            return top + (1 - top) * (step - start) / (settings.warmup_steps - start)
        start, top = settings.warmup_steps, 1.0
    if settings.name == "wsd":
        start = max(start, round(piece.total_steps * (1 - settings.decay_fraction)))
    done = max(step - 1 - start, 0) / max(piece.total_steps - start, 1)
    floor = min(settings.min_lr_ratio, top)
    return floor + (top - floor) * SHAPES[settings.name](done)


def new_schedule(settings: ScheduleSettings, total_steps: int) -> list[SchedulePiece]:
    scale = 0.0 if settings.warmup_steps else 1.0
    return [
        SchedulePiece(after_step=0, total_steps=total_steps, settings=settings, start_scale=scale)
    ]


def continued_schedule(
    schedule: Sequence[SchedulePiece], step: int, settings: ScheduleSettings, total_steps: int
) -> list[SchedulePiece]:
    """Keep the rates up to `step`, and go on from the last of them with no second warm-up."""
    if not step:
        return new_schedule(settings, total_steps)
    if step >= _piece_at(schedule, step).settings.warmup_steps:
        settings = settings.model_copy(update={"warmup_steps": 0})
    piece = SchedulePiece(
        after_step=step,
        total_steps=total_steps,
        settings=settings,
        start_scale=scale_at(schedule, step),
    )
    return [*(earlier for earlier in schedule if earlier.after_step < step), piece]
