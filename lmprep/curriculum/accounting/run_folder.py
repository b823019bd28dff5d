"""What a run folder holds, and how to read it without torch.

RUN/manifest.json                 the resolved recipe, the plan and the schedule
RUN/metrics.jsonl                 a line per logged step
RUN/events.jsonl                  starts, resumes, skips, rollbacks...; only ever appended to
RUN/checkpoints/step-00000100/    tensors, and a manifest with the rest of the state
"""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypedDict

from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.recipe.training_settings import ScheduleSettings
from lmprep.errors import LmprepError, listed
from lmprep.progress import warn
from lmprep.storage.files import StrPath, new_hash
from lmprep.storage.manifests import FileRecord, Manifest, folder_kind
from lmprep.storage.records import Record

METRICS_NAME = "metrics.jsonl"
EVENTS_NAME = "events.jsonl"
CHECKPOINTS_NAME = "checkpoints"


class SourceScore(TypedDict):
    loss: float
    perplexity: float
    bits_per_byte: float | None


HeldOutScores = dict[str, SourceScore]


class SchedulePiece(Record):
    """The schedule from one change of budget or shape to the next."""

    after_step: int
    total_steps: int
    settings: ScheduleSettings
    start_scale: float  # the factor on the rates at `after_step`


@dataclass
class Progress:
    """The counters behind a set of weights. A rollback rewinds them with the weights."""

    step: int = 0
    tokens: int = 0  # real targets, those of skipped steps included
    data_digest: str = "0" * 16
    skipped: list[tuple[int, int]] = field(default_factory=list)  # first and last step, inclusive

    def skips(self, step: int) -> bool:
        return any(first <= step <= last for first, last in self.skipped)


@dataclass
class GuardState:
    losses: list[float] = field(default_factory=list)  # of recent applied steps
    norms: list[float] = field(default_factory=list)
    nonfinite_steps: int = 0  # in a row
    lr_factor: float = 1.0  # what rollbacks have left of the rates
    loss_scale: float = 2.0**16  # fp16 only
    steps_at_loss_scale: int = 0


class RunManifest(Manifest):
    KIND: ClassVar[str] = "run"
    MADE_BY: ClassVar[str] = "lmprep train"

    curriculum: dict[str, Any]
    schedule: list[SchedulePiece]
    started_from: str | None  # the path given to `--from`, relative to the run

    def stored_files(self) -> list[FileRecord]:
        return []  # they change as the run goes on, so each checkpoint has their hashes


class CheckpointManifest(Manifest):
    KIND: ClassVar[str] = "checkpoint"
    MADE_BY: ClassVar[str] = "lmprep train"

    curriculum: dict[str, Any]
    schedule: list[SchedulePiece]
    progress: Progress
    guard: GuardState
    optimizer: str  # whose state is stored; never "auto"
    held_out_loss: float | None  # the mean over sources, if this step was evaluated
    files: list[FileRecord]
    logs: list[FileRecord]  # of the run's logs, as far as they went at this step

    def stored_files(self) -> list[FileRecord]:
        return self.files


def checkpoint_path(run: Path, step: int) -> Path:
    return run / CHECKPOINTS_NAME / f"step-{step:08}"


def checkpoint_step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first, whole or not."""
    found = (run / CHECKPOINTS_NAME).glob("step-*")
    return sorted((p for p in found if re.fullmatch(r"step-\d{8,}", p.name)), key=checkpoint_step)


def checkpoint_faults(checkpoint: Path) -> list[str]:
    try:
        manifest = CheckpointManifest.read(checkpoint)
    except LmprepError as error:
        return [str(error)]
    return [fault for file in manifest.files if (fault := file.fault(checkpoint))]


def latest_whole(checkpoints: list[Path], run: Path) -> Path:
    """The last of `checkpoints` whose hashes hold, with a warning for each one passed over."""
    for checkpoint in reversed(checkpoints):
        if not (faults := checkpoint_faults(checkpoint)):
            return checkpoint
        warn(
            f"checkpoint {checkpoint.name} is damaged; falling back to the one before. {faults[0]}"
        )
    raise LmprepError(
        f"{run / CHECKPOINTS_NAME} holds no whole checkpoint; restore one from a copy, "
        "or train into a new folder"
    )


def find_checkpoint(run_or_checkpoint: Path) -> Path:
    """A checkpoint whose hashes hold: the one named, or the latest of the run named."""
    if (kind := folder_kind(run_or_checkpoint)) is None:
        _refuse_near_miss(run_or_checkpoint)
    if kind != CheckpointManifest.KIND:
        return StoredRun(run_or_checkpoint).checkpoint
    if faults := checkpoint_faults(run_or_checkpoint):
        raise LmprepError(f"{faults[0]}; name another checkpoint, or restore this one from a copy")
    return run_or_checkpoint


def _refuse_near_miss(path: Path) -> None:
    """List the checkpoints of the run that `path` points into; the one meant may be pruned."""
    for folder in (path, *path.parents[:2]):
        if folder.name == CHECKPOINTS_NAME and (kept := list_checkpoints(folder.parent)):
            raise LmprepError(
                f"{path} is not a checkpoint; name the run, {folder.parent}, for its latest, or "
                f"one of these in {folder}:{listed([checkpoint.name for checkpoint in kept])}"
            )


def read_log(path: Path) -> list[dict[str, Any]]:
    """The whole lines of a log. A killed writer can leave part of one at the end."""
    records = []
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    for number, line in enumerate(lines, start=1):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            records.append(record)
        else:
            warn(f"{path}, line {number} is damaged and was passed over")
    return records


def _log_fault(run: Path, mark: FileRecord) -> str | None:
    path = run / mark.path
    if not path.is_file():
        return f"{path} is missing"
    digest = new_hash()
    with path.open("rb") as file:
        digest.update(file.read(mark.size))
    if digest.hexdigest() != mark.hash:
        return f"{path} has changed or was cut short: it differs from what a checkpoint recorded"
    return None


class StoredRun:
    """A run as it stands on disk. Its counters are those of the latest whole checkpoint."""

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder)
        self.manifest = RunManifest.read(self.folder)

    @cached_property
    def curriculum(self) -> Curriculum:
        return Curriculum.from_stored(self.manifest.curriculum, self.folder)

    @cached_property
    def checkpoint(self) -> Path:
        if (checkpoints := self.checkpoints()) and (lost := self.lost_checkpoint()):
            warn(f"{lost} is missing; falling back to the checkpoint before")
        return latest_whole(checkpoints, self.folder)

    @cached_property
    def progress(self) -> Progress:
        return CheckpointManifest.read(self.checkpoint).progress

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def data_digest(self) -> str:
        return self.progress.data_digest

    @property
    def skipped(self) -> list[tuple[int, int]]:
        return self.progress.skipped

    def checkpoints(self) -> list[Path]:
        return list_checkpoints(self.folder)

    def metrics(self) -> list[dict[str, Any]]:
        """A record per logged step. In a live or killed run they can go beyond `step`."""
        return read_log(self.folder / METRICS_NAME)

    def events(self) -> list[dict[str, Any]]:
        return read_log(self.folder / EVENTS_NAME)

    def evaluations(self) -> dict[int, HeldOutScores]:
        """Held-out results by step, beginning with the weights that the run started from."""
        return {r["step"]: r["eval"] for r in (*self.events(), *self.metrics()) if "eval" in r}

    def lost_checkpoint(self) -> Path | None:
        """The one at which the run last stopped or resumed, if it is gone and none is newer."""
        for event in reversed(self.events()):
            if event.get("event") in ("finish", "stop", "resume", "rollback"):
                step = event.get("to_step", event["step"])
                lost = all(checkpoint_step(path) < step for path in self.checkpoints())
                return checkpoint_path(self.folder, step) if lost else None
        return None

    def faults(self) -> list[str]:
        """Every checkpoint's files, and the logs as far as a checkpoint has their hashes."""
        checkpoints = self.checkpoints()
        faults = [] if checkpoints else [f"{self.folder / CHECKPOINTS_NAME} holds no checkpoint"]
        if lost := self.lost_checkpoint():
            faults.append(f"{lost} is missing")
        for checkpoint in checkpoints:
            if damage := checkpoint_faults(checkpoint):
                faults += damage
                continue
            marks = CheckpointManifest.read(checkpoint).logs
            faults += [fault for mark in marks if (fault := _log_fault(self.folder, mark))]
        return list(dict.fromkeys(faults))
