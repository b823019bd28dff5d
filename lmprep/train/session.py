"""One stretch of training: its counters, and all that the loop does besides learning."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import lmprep
from lmprep.curriculum.accounting.run_folder import CheckpointManifest, Progress, checkpoint_step
from lmprep.curriculum.accounting.scores import HeldOutScores, own_scores
from lmprep.curriculum.accounting.task_scores import warn_of_weak_scores
from lmprep.curriculum.stream import Batch, BatchStream
from lmprep.errors import LmprepError
from lmprep.models.weights import parameter_count
from lmprep.progress import note, warn
from lmprep.train import checkpoints
from lmprep.train.evaluation.held_out_loss import evaluate_model
from lmprep.train.evaluation.measuring import EvalFileScorer, Measured
from lmprep.train.guard import Apply, Guard, Rollback, Skip
from lmprep.train.learner import Learner, Outcome, seed_torch
from lmprep.train.learner_setup import device_name, vocabulary_weights
from lmprep.train.mirror.background import Mirror
from lmprep.train.monitor.reporting import Reporter
from lmprep.train.optim.schedules import scale_at, steps_before_decay
from lmprep.train.run_writer import RunWriter, last_good_step
from lmprep.train.saving import BackgroundSave
from lmprep.train.starting import StartingPoint


def _due(step: int, every_steps: int) -> bool:
    return every_steps > 0 and step % every_steps == 0


class Session:
    """Every rank holds one and calls the same methods; only rank 0 has a `reporter` or `mirror`."""

    def __init__(
        self,
        folder: Path,
        start: StartingPoint,
        learner: Learner,
        saving: BackgroundSave,
        last_step: int,
    ) -> None:
        """Load all state and write nothing, so that weights that do not fit leave no trace."""
        self.folder, self.start, self.learner, self.world = folder, start, learner, learner.world
        self.curriculum, self.schedule = start.curriculum, start.schedule
        self.recipe, self.plan = self.curriculum.recipe, self.curriculum.plan
        self.last_step = last_step  # the end of the plan, or `--stop-after`
        self._before_decay = steps_before_decay(start.schedule)  # saved, and kept for good
        self.progress = Progress()
        self.writer, self.saving = RunWriter(folder, start), saving
        self._saved: checkpoints.Files = {}
        self._eval_files = EvalFileScorer(self.curriculum, self.world)
        self.reporter: Reporter | None = None
        self.mirror: Mirror | None = None
        self.signalled = False
        self._batches: Iterator[Batch] | None = None
        self._began = self._step_seconds = self._waited = 0.0
        fp16 = learner.parallel.precision == "fp16"
        self.guard = Guard(self.recipe.guard, vocab_size=self.plan.vocab_size, scales_loss=fp16)
        if start.kind == "resume":
            events = self.world.on_leader(self.writer.logs.events)
            self.guard.rollbacks = [event for event in events if event.get("event") == "rollback"]
        if start.checkpoint and start.kind != "weights":
            moments = start.kind == "resume" or self.recipe.optimizer.inherit_state
            self.restore(start.checkpoint, moments=moments)
            if start.new_peak:  # the parent's rollbacks lowered another rate than this one
                self.guard.state.lr_factor = 1.0

    def close(self) -> None:
        """Stop reading ahead. The next step opens a stream at the position then."""
        self._batches = None

    def event(self, name: str, step: int, **details: Any) -> None:
        record = {"event": name, "step": step, **details}
        self.world.on_leader(lambda: self.writer.logs.append_event(record))

    def _update_mirror(self) -> None:
        if self.mirror:
            self.mirror.update()

    # ---- Beginning and end

    def begin(self) -> None:
        """Measure and save the first weights, so that there is always a checkpoint to return to."""
        start = self.start
        self.world.on_leader(self.writer.write_manifest)
        measured = self.evaluate()
        self.world.on_leader(lambda: self.writer.logs.rewind([]))
        details = {"from": start.started_from, "weights_only": start.kind == "weights"}
        self.event(
            "start",
            start.step,
            **self._machine(),
            optimizer=self.learner.optimizers.name,
            parameters=parameter_count(self.learner.model),
            vocabulary_weights=vocabulary_weights(self.learner.model),
            **(details if start.checkpoint else {}),
            **{"eval": {}} | measured.logged(),
        )
        if start.amended:
            self.event("amend", start.step, changes=start.changes)
        self.save()
        self.finish_saving()
        if self.reporter:
            self.reporter.evaluated(start.step, measured)
            warn_of_weak_scores(measured.tasks)

    def resume(self) -> None:
        """Forget what came after the checkpoint, and record what has changed."""
        start, checkpoint = self.start, self.start.checkpoint
        assert checkpoint
        self.world.on_leader(lambda: self.writer.rewind_for_resume(checkpoint))
        self.event("resume", start.step, **self._machine(), changes=start.changes)
        if start.amended:
            self.event("amend", start.step, changes=start.changes)
        self.world.on_leader(self.writer.write_manifest)
        self._update_mirror()

    def _machine(self) -> dict[str, Any]:
        versions = {"lmprep": lmprep.__version__, "torch": str(torch.__version__)}
        return {"versions": versions, "device": device_name(self.world), "ranks": self.world.size}

    def end(self, reason: str) -> None:
        """Record why this session ends, and have its last checkpoint cover that line too."""
        self.finish_saving()
        step = self.progress.step
        if step == self.plan.steps:
            self.event("finish", step)
        else:
            self.event("stop", step, reason=reason)
        self.world.on_leader(lambda: self.writer.mark_logs(step))

    # ---- One step

    def finished(self) -> bool:
        return self.signalled or self.progress.step >= self.last_step

    def begin_step(self) -> Batch:
        self._began = time.perf_counter()
        if self._batches is None:
            world = self.world
            stream = BatchStream(self.curriculum, world.rank, world.size, self.progress.step)
            stream.pins_memory = world.device.type == "cuda"
            self._batches = iter(stream)
        batch = next(self._batches)
        self._waited = time.perf_counter() - self._began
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

    def report(self, outcome: Outcome, verdict: Apply | Skip, measured: Measured) -> None:
        if self.reporter:
            step = self.progress.step
            due = _due(step, self.recipe.log.every_steps) or self._save_due()
            self.reporter.step(
                self.progress,
                outcome,
                verdict,
                lr=self.recipe.optimizer.lr * self.lr_scale(step),
                seconds=self._step_seconds,
                waited=self._waited,
                measured=measured,
                log=due or any(measured),
            )

    # ---- Evaluation

    def evaluate_if_due(self) -> Measured:
        step, saves = self.progress.step, self.recipe.checkpoint
        ranks_saves = saves.keep and saves.keep_best and _due(step, saves.every_steps)
        due = _due(step, self.recipe.eval.every_steps) or ranks_saves or step == self.last_step
        return self.evaluate() if due else Measured()

    def evaluate(self) -> Measured:
        train, settings, world = self.recipe.train, self.recipe.eval, self.world
        if not (settings.windows or settings.tasks):
            return Measured()
        model, rows = self.learner.model, self.learner.rows_at_once(train.batch_size)
        seed_torch(world.device, self.recipe.seed, "evaluation")
        with self.learner.parallel.evaluating():
            held_out = evaluate_model(
                model, self.curriculum, windows=settings.windows, rows_at_once=rows, world=world
            )
            texts, tasks = self._eval_files.measure(model, rows)
        return Measured(held_out | texts, tasks)

    # ---- Checkpoints

    def _save_due(self) -> bool:
        step, saves = self.progress.step, self.recipe.checkpoint
        periodic = _due(step, saves.every_steps) or _due(step, saves.milestone_steps)
        return periodic or step in self._before_decay or self.finished()

    def save_if_due(self, held_out: HeldOutScores) -> None:
        if self._save_due():
            losses = [found["loss"] for found in own_scores(held_out).values()]
            mean = sum(losses) / len(losses) if losses else math.nan
            self.save(mean if math.isfinite(mean) else None)

    def save(self, held_out_loss: float | None = None) -> None:
        """Copy the state. A thread then writes it, prunes, and hands the run to the mirror."""
        self.finish_saving()
        step, reach = self.progress.step, self.guard.next_rollback_steps()
        back = None if reach is None else last_good_step(step + 1, reach)
        self._saved = checkpoints.gather_tensors(self.learner, self._saved)

        def start() -> None:
            write = self.writer.prepare_save(
                step,
                self._saved,
                progress=self.progress,
                guard=self.guard.state,
                optimizer=self.learner.optimizers.name,
                held_out_loss=held_out_loss,
            )

            def write_and_tidy() -> None:
                write(self.saving.abandoned)
                checkpoints.prune(self.folder, self.recipe.checkpoint, back, self._before_decay)
                self._update_mirror()

            self.saving.start(write_and_tidy)

        self.world.on_leader(start)

    def finish_saving(self) -> None:
        """Before anything else touches the checkpoints. Every rank gets the save's error."""
        self.world.on_leader(self.saving.wait)

    def restore(self, checkpoint: Path, *, moments: bool = True) -> None:
        """Take up the state of a checkpoint whose hashes hold."""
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
        carries = any(file.path == checkpoints.CARRY_NAME for file in manifest.files)
        carry = checkpoints.read_tensors(checkpoint / checkpoints.CARRY_NAME) if carries else ()
        learner.carry.keep([tensor for _, tensor in carry])
        self.guard.restore(manifest.guard)
        if not moments:
            self.guard.state.norms.clear()
        self.progress = manifest.progress
        self.close()

    def roll_back(self, step: int, verdict: Rollback) -> None:
        """Go back to good weights; the steps up to `step` are then met again and passed over."""
        self.finish_saving()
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
        checkpoint = self.world.on_leader(
            lambda: self.writer.good_checkpoint(step, verdict.skip_steps)
        )
        to_step = checkpoint_step(checkpoint)
        first = max(step - verdict.skip_steps, to_step) + 1
        rollback = {
            "to_step": to_step,
            "skip": [first, step],
            "lr_factor": guard.lowered_lr_factor(),
        }
        self.event("rollback", step, reason=verdict.reason, **rollback)
        guard.rollbacks.append(rollback)
        self.world.on_leader(lambda: self.writer.rewind_for_rollback(checkpoint))
        self._update_mirror()
        self.restore(checkpoint)
        if self.reporter:
            self.reporter.rewound()
            warn(
                f"step {step:,}: {verdict.reason}. Rollback {len(guard.rollbacks)} of {most}: "
                f"back to step {to_step:,}, passing over steps {first:,} to {step:,}, "
                f"at {guard.state.lr_factor:g} of the rate"
            )
