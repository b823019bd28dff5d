"""What `train` returns, read back from the run folder."""

from pathlib import Path
from typing import Any

from lmprep.curriculum.accounting.ledger import Ledger, ledger_at
from lmprep.curriculum.accounting.run_folder import StoredRun, checkpoint_path
from lmprep.curriculum.accounting.scores import (
    HeldOutScores,
    SourceScore,
    overall_score,
    own_scores,
)
from lmprep.curriculum.accounting.task_scores import TaskScores
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.errors import LmprepError
from lmprep.models.settings import ModelSize, model_size
from lmprep.progress import warn
from lmprep.train.guard import NO_TARGETS


class TrainResult(ModelSize):
    steps: int
    total_steps: int
    tokens: int
    data_digest: str
    checkpoint: str | None  # None after a dry run
    stopped_by: str | None  # None at the end of the plan, else "stop_after", "SIGTERM" or "SIGINT"
    dry_run: bool
    eval_before: HeldOutScores
    eval_after: HeldOutScores
    eval_after_step: int | None
    overall: SourceScore | None  # of `eval_after`
    tasks: TaskScores  # those of `eval.tasks`, if they were scored at the last step
    got_worse: bool  # whether the overall held-out loss is above that of the starting weights
    ledger: Ledger


def logged_events(run: StoredRun, name: str) -> list[dict[str, Any]]:
    """None are taken from a log that has been changed."""
    return [] if run.log_faults() else [each for each in run.events() if each.get("event") == name]


def size_of(run: StoredRun) -> ModelSize:
    """A user's own model has no formula, so the trainer counted its weights at the start."""
    curriculum, tokens = run.curriculum, run.progress.tokens
    start = next(iter(logged_events(run, "start")), {})
    if "vocabulary_weights" in start:
        embedding, head = start["vocabulary_weights"]
        return model_size(start["parameters"], embedding, head, tokens)
    size = curriculum.recipe.model.size(curriculum.vocab_size, tokens)
    return {**size, "parameters": start.get("parameters", size["parameters"])}


def _worsening(before: HeldOutScores, after: HeldOutScores) -> str | None:
    """Says so if the loss has risen, over the sources that both evaluations have."""
    both = [name for name in own_scores(after) if name in before]
    first, last = (overall_score({n: scores[n] for n in both}) for scores in (before, after))
    if not (first and last) or last["loss"] <= first["loss"]:
        return None
    risen = [name for name in both if after[name]["loss"] > before[name]["loss"]]
    return (
        f"training has made the model worse: its held-out loss was {first['loss']:.4f} at the "
        f"start, and is now {last['loss']:.4f} (it rose on {', '.join(risen)}). Try a lower "
        "optimizer.lr, a larger train.batch_size or fewer epochs"
    )


def _steps_without_targets(run: StoredRun) -> int:
    skips = logged_events(run, "skip")
    return len({e["step"] for e in skips if e["reason"] == NO_TARGETS.reason})


def read_result(
    out: Path, curriculum: Curriculum, step: int, signal_name: str | None
) -> TrainResult:
    steps, checkpoint = curriculum.plan.steps, checkpoint_path(out, step)
    run = StoredRun(checkpoint)
    progress = run.progress
    held_out = {at: found for at, found in run.evaluations().items() if at <= step}
    last = max(held_out) if len(held_out) > 1 else None
    after = {} if last is None else held_out[last]
    skipped = sum(stop - first + 1 for first, stop in progress.skipped)
    empty = _steps_without_targets(run) if skipped else 0
    wanted, fix = "token of the assistant", "a larger data.seq_len or another data.crop"
    if curriculum.plan.withholdings:
        wanted, fix = "target to train on", "fewer documents in data.withhold"
    if empty == steps:
        raise LmprepError(
            f"{out} has learnt nothing, as no step held a {wanted}. Train again in a new folder, "
            f"with {fix}"
        )
    if step == steps and (
        skipped == steps or any(s["loss"] is None for s in own_scores(after).values())
    ):
        raise LmprepError(
            f"{out} reached its last step without a usable model: its loss is not finite. Train "
            "again in a new folder, with a lower optimizer.lr or a wider train.precision"
        )
    if skipped:
        why = f", {empty:,} for holding no {wanted}" if empty else ""
        warn(f"{skipped:,} of {step:,} steps were skipped{why}; the ledger has their tokens")
    before = held_out[min(held_out)] if held_out else {}
    if worsening := _worsening(before, after):
        warn(worsening)
    return {
        "steps": step,
        "total_steps": steps,
        "tokens": progress.tokens,
        "data_digest": progress.data_digest,
        "checkpoint": str(checkpoint),
        "stopped_by": None if step == steps else signal_name or "stop_after",
        "dry_run": False,
        "eval_before": before,
        "eval_after": after,
        "eval_after_step": last,
        "overall": overall_score(after),
        "tasks": run.task_results().get(step, {}),
        "got_worse": worsening is not None,
        **size_of(run),
        "ledger": ledger_at(curriculum, step, progress.skipped),
    }
