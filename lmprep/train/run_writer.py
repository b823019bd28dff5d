"""All that a trainer writes into its run folder. Only rank 0 calls its methods."""

import secrets
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

from lmprep.curriculum.accounting.run_folder import (
    CheckpointManifest,
    RunManifest,
    StoredRun,
    checkpoint_path,
    checkpoint_step,
    list_checkpoints,
)
from lmprep.curriculum.accounting.run_recipe import recipe_text, write_recipe, write_withheld
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.errors import LmprepError
from lmprep.progress import warn
from lmprep.storage.manifests import MANIFEST_NAME
from lmprep.train import checkpoints
from lmprep.train.monitor.logs import RunLogs
from lmprep.train.starting import StartingPoint


def last_good_step(bad_step: int, skip_steps: int) -> int:
    """A step's loss shows the weights of the step before, so those are never trusted."""
    return bad_step - max(skip_steps, 2)


class RunWriter:
    def __init__(self, folder: Path, start: StartingPoint) -> None:
        self.folder, self.start, self.curriculum = folder, start, start.curriculum
        self.logs = RunLogs(folder)
        self._start_id = secrets.token_hex(8)
        self._watched, self._receipts = start.curriculum, start.receipts
        # Loaded now, so that a damaged one is refused before any step and not at the first save.
        self._tokenizer = self.curriculum.tokenizer() if self.curriculum.tokenizer_info else None

    def write_manifest(self) -> None:
        """And the recipe. From here on, the run knows this trainer's checkpoints as its own."""
        start, folder = self.start, self.folder
        earlier = RunManifest.read(folder) if (folder / MANIFEST_NAME).exists() else None
        self.curriculum.pin_origins()
        amended = any(event.get("event") == "amend" for event in self.logs.events())
        whole_history = not (start.started_from or start.amended or amended)
        text = recipe_text(self.curriculum, folder, whole_history=whole_history)
        RunManifest(
            curriculum=self.curriculum.to_stored(folder),
            schedule=start.schedule,
            started_from=start.started_from,
            start_ids=[*(earlier.start_ids if earlier else []), self._start_id],
            recipe_file=write_recipe(folder, text, earlier.recipe_file if earlier else None),
            withheld_file=write_withheld(folder, self.curriculum.plan),
            shard_receipts=self._receipts,
        ).write(folder)

    def prepare_save(
        self, step: int, tensors: checkpoints.Files, **state: Any
    ) -> Callable[[Event], None]:
        """What writes the checkpoint as of now, however the run and its logs go on meanwhile.

        `state` has the trainer's fields of the checkpoint's manifest.
        """
        self._check_shards_again()
        path, curriculum = checkpoint_path(self.folder, step), self.curriculum
        manifest = CheckpointManifest(
            curriculum=curriculum.to_stored(path),
            schedule=self.start.schedule,
            files=[],
            logs=self.logs.marks(),
            start_id=self._start_id,
            bos=curriculum.begins_with_bos,
            **deepcopy(state),
        )
        return partial(checkpoints.write_checkpoint, path, tensors, self._tokenizer, manifest)

    def _check_shards_again(self) -> None:
        """No weights are saved that may have learnt from a file that changed under them.

        The shards get a second chance, opened anew: an append rewrites some files.
        """
        if not all(home.exists() for home in self.curriculum.homes.values()):
            return  # moved away: files that are open stay as they were, and no other opens
        try:
            self._receipts = self._watched.check_tokens(self._receipts)
        except LmprepError:
            stored = self.curriculum.to_stored(self.folder)
            self._watched = Curriculum.from_stored(stored, self.folder)
            self._receipts = self._watched.check_tokens()

    def mark_logs(self, step: int) -> None:
        """Have a checkpoint cover the lines that were written after it."""
        path = checkpoint_path(self.folder, step)
        CheckpointManifest.read(path).changed(logs=self.logs.marks()).write(path)

    # ---- Going back

    def good_checkpoint(self, bad_step: int, skip_steps: int) -> Path:
        """The latest that is old enough; failing that, the oldest there is."""
        found, last = list_checkpoints(self.folder), last_good_step(bad_step, skip_steps)
        old = [path for path in found if checkpoint_step(path) <= last]
        return StoredRun(self.folder).last_whole([*reversed(found[len(old) :]), *old])

    def rewind_for_rollback(self, checkpoint: Path) -> None:
        for path in reversed(self._later_than(checkpoint)):
            checkpoints.remove_checkpoint(path)
        self.logs.rewind(CheckpointManifest.read(checkpoint).logs)

    def rewind_for_resume(self, checkpoint: Path) -> None:
        self.logs.rewind(CheckpointManifest.read(checkpoint).logs)
        for path in self._later_than(checkpoint):  # it would have been chosen if it were whole
            aside = checkpoints.set_aside(path, "damaged")
            event = {"event": "damaged_checkpoint", "step": checkpoint_step(path)}
            self.logs.append_event(event | {"to_step": checkpoint_step(checkpoint)})
            warn(f"the damaged checkpoint is now {aside}; delete it when you like")

    def _later_than(self, checkpoint: Path) -> list[Path]:
        step = checkpoint_step(checkpoint)
        return [path for path in list_checkpoints(self.folder) if checkpoint_step(path) > step]
