"""What a run folder holds, and `StoredRun`, through which every command opens one.

RUN/manifest.json                 the resolved recipe, the plan and the schedule
RUN/recipe.toml                   that recipe, as a file to train from
RUN/metrics.jsonl                 a line per logged step
RUN/events.jsonl                  starts, resumes, skips, rollbacks...; only ever appended to
RUN/checkpoints/step-00000100/    tensors, the tokenizer, and a manifest with the rest of the state
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

from lmprep.curriculum.accounting.run_logs import EVENTS_NAME, METRICS_NAME, mark_fault, read_log
from lmprep.curriculum.accounting.scores import HeldOutScores
from lmprep.curriculum.accounting.task_scores import TaskScores
from lmprep.curriculum.order.curriculum import Curriculum, TokenizerCopy
from lmprep.curriculum.recipe.training_settings import ScheduleSettings
from lmprep.errors import LmprepError, listed
from lmprep.progress import warn
from lmprep.shards.manifest import TOKENIZER_FOLDER, tokenizer_files
from lmprep.storage.files import StrPath
from lmprep.storage.manifests import FileRecord, Manifest, folder_kind
from lmprep.storage.records import Record, added
from lmprep.tokenize.info import TokenizerInfo

CHECKPOINTS_NAME = "checkpoints"
MODEL_NAME = "model.safetensors"

ShardPaths = StrPath | Sequence[StrPath]  # where a run's shards are, if they have moved
# What a command needs of a checkpoint: its manifest; also the model and tokenizer; or every file.
Need = Literal["counters", "weights", "all"]


class SchedulePiece(Record):
    """The schedule from one change of budget or shape to the next."""

    after_step: int
    total_steps: int
    settings: ScheduleSettings
    start_scale: float  # where its warm-up begins; without one, the top of its decay
    decay_after: float | None = added(None)  # if it joins a decay that began at another step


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
    VERSION: ClassVar[int] = 2

    curriculum: dict[str, Any]
    schedule: list[SchedulePiece]
    started_from: str | None  # the path given to `--from`, relative to the run
    start_ids: list[str] = added([])  # a random one for each start and resume
    recipe_file: FileRecord | None = added(None)
    withheld_file: FileRecord | None = added(None)  # that `recipe_file` names
    shard_receipts: list[str] = added([])  # see `shards.checked_files`

    def stored_files(self) -> list[FileRecord]:
        """Checkpoints have the logs' hashes."""
        return [file for file in (self.recipe_file, self.withheld_file) if file]


class CheckpointManifest(Manifest):
    KIND: ClassVar[str] = "checkpoint"
    MADE_BY: ClassVar[str] = "lmprep train"
    VERSION: ClassVar[int] = 2

    curriculum: dict[str, Any]
    schedule: list[SchedulePiece]
    progress: Progress
    guard: GuardState
    optimizer: str  # whose state is stored; never "auto"
    held_out_loss: float | None  # the mean over sources, if this step was evaluated
    files: list[FileRecord]
    logs: list[FileRecord]  # of the run's logs, as far as they went at this step
    start_id: str | None = added(None)  # of the trainer that saved it
    tokenizer: TokenizerInfo | None = added(None)  # its files are in TOKENIZER_FOLDER
    bos: bool = added(False)  # whether the documents of the shards begin with one

    def stored_files(self) -> list[FileRecord]:
        return [*self.files, *tokenizer_files(self.tokenizer)]

    def files_for(self, need: Need) -> list[FileRecord]:
        weights = [file for file in self.files if file.path == MODEL_NAME]
        weights += tokenizer_files(self.tokenizer)
        return {"counters": [], "weights": weights, "all": self.stored_files()}[need]


def checkpoint_path(run: Path, step: int) -> Path:
    return run / CHECKPOINTS_NAME / f"step-{step:08}"


def checkpoint_step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first, whole or not."""
    found = (run / CHECKPOINTS_NAME).glob("step-*")
    return sorted((p for p in found if re.fullmatch(r"step-\d{8,}", p.name)), key=checkpoint_step)


def shard_folders(shards: ShardPaths) -> list[Path]:
    paths = [shards] if isinstance(shards, str | os.PathLike) else shards
    return [Path(path).resolve() for path in paths]


def _refuse_near_miss(path: Path) -> None:
    """List the checkpoints of the run that `path` points into; the one meant may be pruned."""
    for folder in (path, *path.parents[:2]):
        if folder.name == CHECKPOINTS_NAME and (kept := list_checkpoints(folder.parent)):
            raise LmprepError(
                f"{path} is not a checkpoint; name the run, {folder.parent}, for its latest, or "
                f"one of these in {folder}:{listed([checkpoint.name for checkpoint in kept])}"
            )


def _saved_by(run: Path, manifest: RunManifest, saved: CheckpointManifest) -> bool:
    """A checkpoint of version 1 has no id, but it has a hash of the run's events, with times."""
    if saved.start_id:
        return saved.start_id in manifest.start_ids
    marks = (mark for mark in saved.logs if mark.path == EVENTS_NAME and (run / mark.path).exists())
    return not any(mark_fault(run, mark) for mark in marks)


def _run_around(checkpoint: Path) -> tuple[Path, RunManifest | CheckpointManifest]:
    """The run that saved a checkpoint and still holds it; or else the checkpoint, alone."""
    saved = CheckpointManifest.read(checkpoint)
    for path in (checkpoint, checkpoint.resolve()):  # either may be a link to the other
        if path.parent.name == CHECKPOINTS_NAME:
            with suppress(LmprepError):
                manifest = RunManifest.read(run := path.parent.parent)
                if _saved_by(run, manifest, saved):
                    return run, manifest
    return checkpoint, saved


class StoredRun:
    """A run as of one checkpoint: the one that `path` names, or else the run's latest.

    Whatever it hands out has been checked against what the run recorded, or is refused. It never
    puts an earlier checkpoint in the place of a damaged one: only a trainer goes back.
    """

    def __init__(self, path: StrPath, shards: ShardPaths = ()) -> None:
        self.path, self._moved = Path(path), shard_folders(shards)
        if (kind := folder_kind(self.path)) is None:
            _refuse_near_miss(self.path)
        self._named = kind == CheckpointManifest.KIND
        self.folder, self.manifest = (
            _run_around(self.path) if self._named else (self.path, RunManifest.read(self.path))
        )
        self.alone = isinstance(self.manifest, CheckpointManifest)  # so there are no logs

    @cached_property
    def curriculum(self) -> Curriculum:
        """With the checkpoint's tokenizer, so only tokens need the shards.

        A run's plan can hold an amendment that is newer than its checkpoints.
        """
        curriculum = Curriculum.from_stored(self.manifest.curriculum, self.folder)
        if self._named and not self.alone:  # the run has the newer word on where the shards are
            homes = curriculum.homes
            curriculum = Curriculum.from_stored(self.saved.curriculum, self.path)
            curriculum.move_sources(homes)
        curriculum.find_sources_in(self._moved)
        events = read_log(self.folder / EVENTS_NAME)  # an older run says so only there
        curriculum.took_weights |= any(event.get("weights_only") for event in events)
        with suppress(LmprepError):  # then the shards' tokenizer serves, if it is the run's
            if info := self.saved.tokenizer:
                folder = self.checkpoint / TOKENIZER_FOLDER
                curriculum.tokenizer_copy = TokenizerCopy(folder, info, self.saved.bos)
        return curriculum

    # ---- The checkpoint

    @cached_property
    def checkpoint(self) -> Path:
        """Only its manifest has been checked; call `require` before reading its tensors."""
        return self.require("counters")

    @cached_property
    def saved(self) -> CheckpointManifest:
        return CheckpointManifest.read(self.checkpoint)

    @property
    def progress(self) -> Progress:
        return self.saved.progress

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

    def require(self, need: Need) -> Path:
        """The checkpoint, once the files that are needed have been hashed."""
        checkpoint = self.path if self._named else self._latest()
        if not (faults := self._checkpoint_faults(checkpoint, need)):
            return checkpoint
        others = (path for path in reversed(self.checkpoints()) if path != checkpoint)
        if whole := next((p for p in others if not self._checkpoint_faults(p, need)), None):
            raise LmprepError(
                f"{faults[0]}. Restore the checkpoint from a copy, or name {whole} in the place "
                f"of {self.path}"
            )
        raise LmprepError(f"{faults[0]}. Restore the checkpoint from a copy; no other is whole")

    def _latest(self) -> Path:
        """Even if it is gone: the events say where the run last stopped."""
        if latest := self._lost_checkpoint() or next(reversed(self.checkpoints()), None):
            return latest
        raise LmprepError(
            f"{self.folder / CHECKPOINTS_NAME} holds no checkpoint; restore one from a copy, or "
            "run `lmprep train` again if it ended before its first"
        )

    def _lost_checkpoint(self) -> Path | None:
        """The one at which the run last stopped or resumed, if it is gone and none is newer."""
        for event in reversed(read_log(self.folder / EVENTS_NAME)):
            if event.get("event") in ("finish", "stop", "resume", "rollback"):
                step = event.get("to_step", event["step"])
                lost = all(checkpoint_step(path) < step for path in self.checkpoints())
                return checkpoint_path(self.folder, step) if lost else None
        return None

    def _checkpoint_faults(self, checkpoint: Path, need: Need) -> list[str]:
        if not checkpoint.exists():
            return [f"{checkpoint} is missing"]
        try:
            saved = CheckpointManifest.read(checkpoint)
        except LmprepError as error:
            return [str(error)]
        if checkpoint != self.path and (fault := self._misplaced(checkpoint, saved)):
            return [fault]
        return [fault for file in saved.files_for(need) if (fault := file.fault(checkpoint))]

    def _misplaced(self, checkpoint: Path, saved: CheckpointManifest) -> str | None:
        assert isinstance(self.manifest, RunManifest)
        if not _saved_by(self.folder, self.manifest, saved):
            doubt = "" if saved.start_id else f", or {self.folder / EVENTS_NAME} has changed"
            return f"{checkpoint} was saved by another run{doubt}"
        if saved.progress.step != checkpoint_step(checkpoint):
            return f"{checkpoint} was renamed: it holds step {saved.progress.step:,}"
        return None

    # ---- Going back, which only a trainer does

    def last_whole(self, checkpoints: list[Path]) -> Path:
        """The last of `checkpoints` whose hashes hold, with a warning for each one passed over."""
        for checkpoint in reversed(checkpoints):
            if not (faults := self._checkpoint_faults(checkpoint, "all")):
                return checkpoint
            warn(f"checkpoint {checkpoint.name} is damaged; going back further. {faults[0]}")
        raise LmprepError(
            f"{self.folder / CHECKPOINTS_NAME} holds no whole checkpoint; restore one from a copy, "
            "or train into a new folder"
        )

    def checkpoint_to_resume(self) -> Path:
        """A trainer would prune or return to another run's checkpoint, so any is refused."""
        misplaced, checkpoints = [], self.checkpoints()
        for checkpoint in checkpoints:
            with suppress(LmprepError):  # a damaged one is passed over below
                misplaced.append(self._misplaced(checkpoint, CheckpointManifest.read(checkpoint)))
        if faults := [fault for fault in misplaced if fault]:
            raise LmprepError(
                f"{self.folder} cannot resume. Move these out of it, or go on from one of them in "
                f"a new folder with --from CHECKPOINT:{listed(faults)}"
            )
        if checkpoints and (lost := self._lost_checkpoint()):
            warn(f"{lost} is missing; going back to the checkpoint before")
        checkpoint = self.last_whole(checkpoints)
        StoredRun(checkpoint).check_logs()
        return checkpoint

    # ---- The logs

    def metrics(self) -> list[dict[str, Any]]:
        """A record per logged step. In a live or killed run they can go beyond `step`."""
        self.check_logs()
        return read_log(self.folder / METRICS_NAME)

    def events(self) -> list[dict[str, Any]]:
        self.check_logs()
        return read_log(self.folder / EVENTS_NAME)

    def evaluations(self) -> dict[int, HeldOutScores]:
        """Held-out results by step, beginning with the weights that the run started from."""
        return {r["step"]: r["eval"] for r in (*self.events(), *self.metrics()) if "eval" in r}

    def task_results(self) -> dict[int, TaskScores]:
        """Likewise, for the tasks of `eval.tasks`."""
        return {r["step"]: r["tasks"] for r in (*self.events(), *self.metrics()) if "tasks" in r}

    def log_faults(self) -> list[str]:
        """The logs, as far as the checkpoint has their hashes."""
        faults = []
        for mark in [] if self.alone else self.saved.logs:
            path = self.folder / mark.path
            later = read_log(path, mark.size) if mark.path == METRICS_NAME else []
            if fault := mark_fault(self.folder, mark):
                faults.append(fault)
            elif any(record["step"] <= self.step for record in later):
                faults.append(f"{path} has changed: lines were added for steps that it had logged")
        return faults

    def check_logs(self) -> None:
        if faults := self.log_faults():
            raise LmprepError(
                f"{faults[0]}. Restore it from a copy; or go on with new logs: "
                f"`lmprep train RECIPE -o NEW --from {self.checkpoint}`"
            )

    def faults(self) -> list[str]:
        """The recipe, every checkpoint's files, and the logs."""
        checkpoints = [*self.checkpoints(), *filter(None, [self._lost_checkpoint()])]
        faults = [] if checkpoints else [f"{self.folder / CHECKPOINTS_NAME} holds no checkpoint"]
        faults += [f for file in self.manifest.stored_files() if (f := file.fault(self.folder))]
        for checkpoint in checkpoints:
            faults += self._checkpoint_faults(checkpoint, "all") or self._unmarked(checkpoint)
        with suppress(LmprepError):  # a fault of the latest checkpoint is among the above
            faults += self.log_faults()
        return list(dict.fromkeys(faults))

    def _unmarked(self, checkpoint: Path) -> list[str]:
        marks = CheckpointManifest.read(checkpoint).logs
        return [fault for mark in marks if (fault := mark_fault(self.folder, mark))]
