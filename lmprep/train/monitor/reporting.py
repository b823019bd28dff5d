"""Watches a run on rank 0: metrics, trackers, the display and warnings. It changes nothing."""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from lmprep.curriculum.accounting.run_folder import Progress
from lmprep.curriculum.accounting.scores import HeldOutScores, overall_score, scored_tokens
from lmprep.curriculum.accounting.task_scores import percent
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.plan import PlanSegment
from lmprep.curriculum.recipe.sharing import shared_settings
from lmprep.progress import note, warn
from lmprep.tables import figure
from lmprep.train.evaluation.measuring import Measured
from lmprep.train.guard import Apply, Skip
from lmprep.train.learner import Outcome
from lmprep.train.monitor.display import SHOWN_SOURCES, Status, open_display
from lmprep.train.monitor.logs import RunLogs
from lmprep.train.monitor.trackers import Tracker
from lmprep.train.monitor.utilisation import Arithmetic

REFRESH_SECONDS = 0.5


@dataclass
class StepSums:
    """Sums over a stretch of steps. Skipped ones add only their time."""

    steps: int = 0
    seconds: float = 0.0
    waited: float = 0.0  # of those seconds, for batches
    tokens: int = 0
    targets: int = 0
    loss_sum: float = 0.0
    stats: dict[str, tuple[float, float]] = field(default_factory=dict)

    def add(self, outcome: Outcome, applied: bool, seconds: float, waited: float) -> None:
        self.steps += 1
        self.seconds += seconds
        self.waited += waited
        if applied:
            self.tokens += outcome.tokens
            self.targets += outcome.targets
            self.loss_sum += outcome.loss * outcome.targets
            for name, (top, bottom) in outcome.stats.items():
                before = self.stats.get(name, (0.0, 0.0))
                self.stats[name] = before[0] + top, before[1] + bottom

    def loss(self) -> float:
        return self.loss_sum / self.targets if self.targets else math.nan

    def ratios(self) -> dict[str, float]:
        return {name: top / bottom if bottom else 0.0 for name, (top, bottom) in self.stats.items()}


def _epoch_warnings(curriculum: Curriculum) -> dict[int, list[str]]:
    """By the step at which a source reaches `data.warn_epochs`."""
    plan, warnings = curriculum.plan, defaultdict(list)
    at_end = plan.cursors_at(plan.steps)
    for name, step in curriculum.warning_steps().items():
        warnings[step].append(
            f"step {step:,}: source {name!r} has reached {curriculum.recipe.data.warn_epochs:g} "
            f"epochs; the plan takes it to {at_end[name] / plan.units(name):.2f}"
        )
    return warnings


def _flat(record: dict[str, Any], prefix: str = "") -> dict[str, float]:
    """The finite numbers of a record, under keys like eval/code/loss."""
    flat: dict[str, float] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and math.isfinite(value) and key != "outside":
            flat[prefix + key] = float(value)
    return flat


class Reporter:
    def __init__(
        self,
        logs: RunLogs,
        curriculum: Curriculum,
        trackers: list[Tracker],
        show: Callable[[Status], None],
        arithmetic: Arithmetic,
    ) -> None:
        self.logs, self.plan, self.arithmetic = logs, curriculum.plan, arithmetic
        self.trackers, self.show, self.live = trackers, show, sys.stderr.isatty()
        self.warnings = _epoch_warnings(curriculum)
        self.held_out: HeldOutScores = {}
        self.session, self.logged, self.shown = StepSums(), StepSums(), StepSums()
        self._first_step_ended = 0.0

    def rewound(self) -> None:
        self.logged, self.shown = StepSums(), StepSums()

    def evaluated(self, step: int, measured: Measured) -> None:
        """For the results that come without a step: those of the starting weights."""
        self._track({"step": step, **measured.logged()})
        self._show(step, measured, in_a_line=True)  # a live panel begins only with step 1

    def phase_begins(self, segment: PlanSegment) -> None:
        if len(self.plan.segments) > 1:
            most = sorted(segment.quotas.items(), key=lambda item: -item[1])
            shares = [f"{name} {draws / segment.draws:.1%}" for name, draws in most if draws]
            shown = ", ".join(shares[:SHOWN_SOURCES]) + ("..." if shares[SHOWN_SOURCES:] else "")
            note(f"step {segment.first_step:,}: phase {segment.name!r} draws {shown}")

    def step(
        self,
        progress: Progress,
        outcome: Outcome,
        verdict: Apply | Skip,
        *,
        lr: float,
        seconds: float,
        waited: float,
        measured: Measured,
        log: bool,
    ) -> None:
        for tally in (self.session, self.logged, self.shown):
            tally.add(outcome, isinstance(verdict, Apply), seconds, waited)
        self._first_step_ended = self._first_step_ended or time.perf_counter()
        for warning in self.warnings.pop(progress.step, ()):
            warn(warning)
        if log:
            record = self._record(progress, outcome, verdict, lr)
            record |= measured.logged()
            self.logs.append_metrics(record)
            self._track(record)
            self.logged = StepSums()
        refresh = self.shown.seconds >= REFRESH_SECONDS if self.live else log
        if refresh:
            self.show(self._status(progress, lr))
            self.shown = StepSums()
        self._show(progress.step, measured, in_a_line=not self.live)

    def _epochs(self, cursors: dict[str, int]) -> dict[str, float]:
        return {name: draws / max(self.plan.units(name), 1) for name, draws in cursors.items()}

    def _record(
        self, progress: Progress, outcome: Outcome, verdict: Apply | Skip, lr: float
    ) -> dict[str, Any]:
        tally, applied = self.logged, isinstance(verdict, Apply)
        speed = tally.tokens / tally.seconds
        cursors, earlier = (self.plan.cursors_at(progress.step - n) for n in (0, tally.steps))
        return {
            "step": progress.step,
            "loss": outcome.loss if applied else None,
            "lr": lr,
            "tokens": progress.tokens,
            "data_digest": progress.data_digest,
            "phase": self.plan.phase_at(progress.step),
            "mean_loss": tally.loss(),
            "grad_norm": outcome.norm,
            "max_norm": verdict.max_norm if isinstance(verdict, Apply) else None,
            "tokens_per_second": round(speed, 1),
            "flops_per_second": round(speed * self.arithmetic.token_flops),
            "utilisation": self.arithmetic.utilisation(speed),
            "data_wait": round(tally.waited / tally.seconds, 4),
            "epochs": self._epochs(cursors),
            "draws": {name: draws - earlier[name] for name, draws in cursors.items()},
            **({"skipped": verdict.reason} if isinstance(verdict, Skip) else {}),
            **({"stats": tally.ratios()} if tally.stats else {}),
        }

    def _status(self, progress: Progress, lr: float) -> Status:
        seconds_per_step = self.session.seconds
        if self.session.steps > 1:  # the first one may have compiled the model
            elapsed = time.perf_counter() - self._first_step_ended
            seconds_per_step = elapsed / (self.session.steps - 1)
        return Status(
            step=progress.step,
            total_steps=self.plan.steps,
            phase=self.plan.phase_at(progress.step),
            loss=self.shown.loss(),
            lr=lr,
            tokens=progress.tokens,
            tokens_per_second=self.shown.tokens / self.shown.seconds,
            seconds_left=(self.plan.steps - progress.step) * seconds_per_step,
            stats=self.shown.ratios(),
            epochs=self._epochs(self.plan.cursors_at(progress.step)),
            held_out=self.held_out,
            utilisation=self.arithmetic.utilisation(self.shown.tokens / self.shown.seconds),
            data_wait=self.shown.waited / self.shown.seconds,
        )

    def _track(self, record: dict[str, Any]) -> None:
        for tracker in self.trackers:
            tracker.log(record["step"], _flat({k: v for k, v in record.items() if k != "step"}))

    def _show(self, step: int, measured: Measured, *, in_a_line: bool) -> None:
        held_out, tasks = measured
        self.held_out = held_out or self.held_out
        if held_out and in_a_line:
            losses = ", ".join(f"{name} {found['loss']:.4f}" for name, found in held_out.items())
            overall = overall_score(held_out)
            basis = f" (on {scored_tokens(overall)} tokens)" if overall else ""
            note(f"step {step:,}  held-out loss: {losses}{basis}")
        for name, score in tasks.items():
            bits, accuracy = figure(score["bits_per_byte"]), percent(score["accuracy"])
            note(f"step {step:,}  {name}: {bits} bits per byte, {accuracy} right")


@contextmanager
def open_reporter(
    logs: RunLogs, curriculum: Curriculum, arithmetic: Arithmetic, track: bool
) -> Iterator[Reporter]:
    recipe, folder = curriculum.recipe, logs.folder
    with ExitStack() as stack:
        names = dict.fromkeys(recipe.log.trackers if track else [])
        config = shared_settings(recipe)
        trackers = [stack.enter_context(closing(Tracker(name, folder, config))) for name in names]
        yield Reporter(logs, curriculum, trackers, stack.enter_context(open_display()), arithmetic)
