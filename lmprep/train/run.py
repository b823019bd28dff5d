"""A run in progress: its counters, and all that the loop does besides learning."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lmprep.curriculum.accounting.run_folder import (
    CheckpointManifest,
    HeldOut,
    Progress,
    SchedulePiece,
    checkpoint_path,
    checkpoint_step,
    latest_sound,
    list_checkpoints,
)
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.stream import Batch, BatchStream
from lmprep.errors import LmprepError
from lmprep.progress import note, warn
from lmprep.storage.manifests import FileRecord
from lmprep.train import checkpoints
from lmprep.train.evaluation.held_out_loss import evaluate_model
from lmprep.train.guard import Apply, Guard, Rollback, Skip
from lmprep.train.learner import Learner, Outcome, seed_torch
from lmprep.train.monitor import logs
from lmprep.train.monitor.reporting import Reporter
from lmprep.train.optim.schedules import scale_at


def _due(step: int, every_steps: int) -> bool:
    return every_steps > 0 and step % every_steps == 0


@dataclass
class Run:
    """Every rank holds one and calls the same methods; only rank 0 has a `reporter`."""

    folder: Path
    curriculum: Curriculum
    schedule: list[SchedulePiece]
    learner: Learner
    guard: Guard
    last_step: int  # the end of the plan, or `--stop-after`
    progress: Progress = field(default_factory=Progress)
    reporter: Reporter | None = None
    signalled: bool = False

    def __post_init__(self) -> None:
        self.recipe, self.plan = self.curriculum.recipe, self.curriculum.plan
        self.world = self.learner.world
        self._batches: Iterator[Batch] | None = None
        self._began = self._step_seconds = 0.0

    def close(self) -> None:
        """Stop reading ahead. The next step opens a stream at the position then."""
        self._batches = None

    def event(self, name: str, step: int, **details: Any) -> None:
        record = {"event": name, "step": step, **details}
        self.world.on_leader(lambda: logs.append_event(self.folder, record))

    # ---- One step

    def finished(self) -> bool:
        return self.signalled or self.progress.step >= self.last_step

    def begin_step(self) -> Batch:
        self._began = time.perf_counter()
        if self._batches is None:
            world = self.world
            stream = BatchStream(self.curriculum, world.rank, world.size, self.progress.step)
            self._batches = iter(stream)
        batch = next(self._batches)
        if (segment := self.plan.segment_at(batch.step)).first_step == batch.step:
            self.guard.expect_new_losses()
            if self.reporter:
                self.reporter.phase_begins(segment)
        return batch

    def grow(self) -> None:
        if change := self.learner.model.grow(self.progress.step, self.plan.steps):
            self.event("grow", self.progress.step + 1, change=change)
            if self.world.leads:
                note(f"step {self.progress.step + 1:,}: {change}")

    def lr_scale(self, step: int) -> float:
        return scale_at(self.schedule, step) * self.guard.state.lr_factor

    def count_skipped(self, step: int, outcome: Outcome, reason: str) -> None:
        self.event("skip", step, reason=reason, tokens=outcome.tokens)
        skipped = self.progress.skipped
        first = skipped.pop()[0] if skipped and skipped[-1][1] == step - 1 else step
        skipped.append((first, step))
        if reason == "non_finite" and self.world.leads:
            warn(f"step {step:,} was skipped: its loss or its gradient is not finite")

    def advance(self, outcome: Outcome) -> None:
        progress = self.progress
        progress.step += 1
        progress.tokens += outcome.tokens
        progress.data_digest = f"{(int(progress.data_digest, 16) + outcome.digest) % 2**64:016x}"
        self.signalled = outcome.stop
        self._step_seconds = time.perf_counter() - self._began

    def report(self, outcome: Outcome, verdict: Apply | Skip, held_out: HeldOut) -> None:
        if self.reporter:
            step = self.progress.step
            due = _due(step, self.recipe.log.every_steps) or self._save_due()
            self.reporter.step(
                self.progress,
                outcome,
                verdict,
                lr=self.recipe.optimizer.lr * self.lr_scale(step),
                seconds=self._step_seconds,
                held_out=held_out,
                log=due or bool(held_out),
            )

    # ---- Evaluation

    def evaluate_if_due(self) -> HeldOut:
        step, saves = self.progress.step, self.recipe.checkpoint
        ranks_saves = saves.keep and saves.keep_best and _due(step, saves.every_steps)
        due = _due(step, self.recipe.eval.every_steps) or ranks_saves or step == self.plan.steps
        return self.evaluate() if due else {}

    def evaluate(self) -> HeldOut:
        if not self.recipe.eval.windows:
            return {}
        train, world = self.recipe.train, self.world
        share = -(-train.batch_size // world.size)
        seed_torch(world.device, self.recipe.seed, "evaluation")
        with self.learner.parallel.evaluating():
            return evaluate_model(
                self.learner.model,
                self.curriculum,
                windows=self.recipe.eval.windows,
                rows_at_once=min(train.micro_batch_size or share, share),
                world=world,
            )

    # ---- Checkpoints

    def _save_due(self) -> bool:
        step, saves = self.progress.step, self.recipe.checkpoint
        return _due(step, saves.every_steps) or _due(step, saves.milestone_steps) or self.finished()

    def save_if_due(self, held_out: HeldOut) -> None:
        if self._save_due():
            losses = [found["loss"] for found in held_out.values()]
            mean = sum(losses) / len(losses) if losses else math.nan
            self.save(mean if math.isfinite(mean) else None)

    def save(self, held_out_loss: float | None = None) -> None:
        step, guard = self.progress.step, self.guard
        path, files = checkpoint_path(self.folder, step), checkpoints.gather_tensors(self.learner)

        def describe(records: list[FileRecord]) -> CheckpointManifest:
            return CheckpointManifest(
                curriculum=self.curriculum.to_stored(path),
                schedule=self.schedule,
                progress=self.progress,
                guard=guard.state,
                optimizer=self.learner.optimizers.name,
                held_out_loss=held_out_loss,
                files=records,
                logs=logs.log_marks(self.folder),
            )

        def write() -> None:
            checkpoints.write_checkpoint(path, files, describe)
            reach = guard.next_rollback_steps()
            back = None if reach is None else _last_good_step(step + 1, reach)
            checkpoints.prune(self.folder, self.recipe.checkpoint, back)

        self.world.on_leader(write)

    def end(self, reason: str) -> None:
        """Record why this session ends, and have its last checkpoint vouch for that too."""
        step = self.progress.step
        if step == self.plan.steps:
            self.event("finish", step)
        else:
            self.event("stop", step, reason=reason)

        def vouch() -> None:
            path, marks = checkpoint_path(self.folder, step), logs.log_marks(self.folder)
            CheckpointManifest.read(path).changed(logs=marks).write(path)

        self.world.on_leader(vouch)

    def restore(self, checkpoint: Path, *, moments: bool = True) -> None:
        """Take up the state of a sound checkpoint."""
        manifest, learner = CheckpointManifest.read(checkpoint), self.learner
        checkpoints.load_weights(learner.model, checkpoint)
        same = manifest.optimizer == learner.optimizers.name
        if moments and not same and self.world.leads:
            warn(
                f"{checkpoint} holds the state of {manifest.optimizer}, "
                f"so {learner.optimizers.name} starts without any"
            )
        stored = checkpoints.read_tensors(checkpoint / checkpoints.OPTIMIZER_NAME)
        learner.optimizers.load_state(stored if moments and same else ())
        learner.carry.keep(checkpoints.load_carry(checkpoint, manifest))
        self.guard.restore(manifest.guard)
        if not moments:
            self.guard.state.norms.clear()
        self.progress = manifest.progress
        self.close()

    def roll_back(self, step: int, verdict: Rollback) -> None:
        """Go back to good weights; the steps up to `step` are then met again and passed over."""
        guard, most = self.guard, self.guard.settings.max_rollbacks
        if len(guard.rollbacks) >= most:
            self.event("give_up", step, reason=verdict.reason)
            raise LmprepError(
                f"giving up at step {step:,}: {verdict.reason}, and all {most} of "
                f"guard.max_rollbacks are used. The checkpoints in {self.folder} are kept. Look at "
                f"the data with `lmprep trace {self.folder} --step {step}`; then resume with a "
                "higher guard.max_rollbacks, and a higher guard.skip_steps or (with --amend) a "
                "lower optimizer.lr"
            )
        checkpoint = self.world.on_leader(lambda: self._good_checkpoint(step, verdict.skip_steps))
        to_step = checkpoint_step(checkpoint)
        first = max(step - verdict.skip_steps, to_step) + 1
        rollback = {
            "to_step": to_step,
            "skip": [first, step],
            "lr_factor": guard.lowered_lr_factor(),
        }
        self.event("rollback", step, reason=verdict.reason, **rollback)
        guard.rollbacks.append(rollback)
        self.world.on_leader(lambda: self._forget_after(to_step))
        self.restore(checkpoint)
        if self.reporter:
            self.reporter.rewound()
            warn(
                f"step {step:,}: {verdict.reason}. Rollback {len(guard.rollbacks)} of {most}: "
                f"back to step {to_step:,}, passing over steps {first:,} to {step:,}, "
                f"at {guard.state.lr_factor:g} of the rate"
            )

    def _good_checkpoint(self, step: int, skip_steps: int) -> Path:
        """The latest that is old enough; failing that, the oldest there is."""
        found = list_checkpoints(self.folder)
        old = [path for path in found if checkpoint_step(path) <= _last_good_step(step, skip_steps)]
        return latest_sound([*reversed(found[len(old) :]), *old], self.folder)

    def _forget_after(self, step: int) -> None:
        for path in reversed(list_checkpoints(self.folder)):
            if checkpoint_step(path) > step:
                checkpoints.remove_checkpoint(path)
        logs.rewind_logs(self.folder, step)


def _last_good_step(bad_step: int, skip_steps: int) -> int:
    """A step's loss shows the weights of the step before, so those are never trusted."""
    return bad_step - max(skip_steps, 2)
