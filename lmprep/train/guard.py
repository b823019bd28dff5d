"""Judges each step from numbers that all ranks share, so all reach one verdict."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmprep.curriculum.accounting.run_folder import GuardState
from lmprep.curriculum.recipe.training_settings import GuardSettings

LOSS_HISTORY = 50
MIN_LOSS_HISTORY = 3
LOSS_SCALE_GROWTH_STEPS = 2000


@dataclass(frozen=True)
class Apply:
    max_norm: float


@dataclass(frozen=True)
class Skip:
    reason: str  # "non_finite", "overflow", "rollback" or "no_targets"


@dataclass(frozen=True)
class Rollback:
    reason: str  # in words
    skip_steps: int


Verdict = Apply | Skip | Rollback

# Even with no gradient, momentum and weight decay would move the weights.
NO_TARGETS = Skip("no_targets")


class Guard:
    """`state` is saved and rewound with the weights.

    The rollbacks come from the run's events instead: if they were rewound too, the run would
    meet the same spike for ever.
    """

    def __init__(self, settings: GuardSettings, *, vocab_size: int, scales_loss: bool) -> None:
        self.settings, self.scales_loss = settings, scales_loss
        self.guessing_loss = math.log(vocab_size)  # what any text costs a model that knows nothing
        self.state = GuardState()
        self.rollbacks: list[dict[str, Any]] = []

    def restore(self, state: GuardState) -> None:
        self.state = state
        self.state.lr_factor = min([state.lr_factor, *(r["lr_factor"] for r in self.rollbacks)])

    @property
    def loss_scale(self) -> float:
        return self.state.loss_scale if self.scales_loss else 1.0

    def passes_over(self, step: int) -> bool:
        return any(r["skip"][0] <= step <= r["skip"][1] for r in self.rollbacks)

    def expect_new_losses(self) -> None:
        """A new mixture has its own level of loss, so the history starts again from a bound."""
        if losses := self.state.losses:
            losses[:] = [max(self.guessing_loss, statistics.median(losses))]

    def next_rollback_steps(self) -> int | None:
        """How far a rollback at the next step would reach; None if none is in sight."""
        if self.state.nonfinite_steps:
            return self._steps_to_undo(self.state.nonfinite_steps + 1)
        watches_spikes = self.settings.spike_factor or self.settings.spike_loss
        return self.settings.skip_steps if watches_spikes else None

    def lowered_lr_factor(self) -> float:
        factor, settings = self.state.lr_factor, self.settings
        return min(factor, max(factor * settings.rollback_lr_factor, settings.rollback_lr_floor))

    def judge(self, loss: float, norm: float, *, warming_up: bool = False) -> Verdict:
        state, settings = self.state, self.settings
        if not (math.isfinite(loss) and math.isfinite(norm)):
            return self._judge_nonfinite(loss)
        if settings.spike_loss and loss > settings.spike_loss and not warming_up:
            return Rollback(f"the loss is {loss:.4g}, above guard.spike_loss", settings.skip_steps)
        if settings.spike_factor and state.losses:
            usual = statistics.median(state.losses)
            if len(state.losses) < MIN_LOSS_HISTORY:
                usual = max(usual, self.guessing_loss)
            if loss > settings.spike_factor * usual:
                return Rollback(
                    f"the loss is {loss:.4g}, against an expected {usual:.4g}", settings.skip_steps
                )
        verdict = Apply(self._max_norm())
        self._remember(loss, norm)
        return verdict

    def _judge_nonfinite(self, loss: float) -> Verdict:
        state = self.state
        if math.isfinite(loss) and self.loss_scale > 1:
            state.loss_scale, state.steps_at_loss_scale = state.loss_scale / 2, 0
            return Skip("overflow")
        state.nonfinite_steps += 1
        if state.nonfinite_steps <= self.settings.max_nonfinite_steps:
            return Skip("non_finite")
        steps = self._steps_to_undo(state.nonfinite_steps)
        if state.nonfinite_steps == 1:
            return Rollback("the loss or the gradient is not finite", steps)
        return Rollback(f"{state.nonfinite_steps} steps in a row were not finite", steps)

    def _steps_to_undo(self, nonfinite_steps: int) -> int:
        """The update just before a run of non-finite steps may be what broke the weights."""
        return max(self.settings.skip_steps, nonfinite_steps + 1)

    def _max_norm(self) -> float:
        settings, norms = self.settings, self.state.norms
        if settings.clip_percentile and len(norms) >= settings.clip_min_history:
            return float(np.percentile(norms, settings.clip_percentile))
        return settings.clip_norm or math.inf

    def _remember(self, loss: float, norm: float) -> None:
        state = self.state
        state.nonfinite_steps = 0
        state.losses.append(loss)
        del state.losses[:-LOSS_HISTORY]
        state.norms.append(norm)
        del state.norms[: -self.settings.clip_max_history]
        if self.scales_loss:
            state.steps_at_loss_scale += 1
            if state.steps_at_loss_scale == LOSS_SCALE_GROWTH_STEPS:
                state.loss_scale, state.steps_at_loss_scale = state.loss_scale * 2, 0
