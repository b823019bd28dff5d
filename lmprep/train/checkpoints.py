"""Writes, reads and prunes checkpoints. Tensors are whole, so any number of ranks loads them."""

import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lmprep.curriculum.accounting.run_folder import (
    MODEL_NAME,
    CheckpointManifest,
    ShardPaths,
    StoredRun,
    checkpoint_step,
    list_checkpoints,
)
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.plan import Plan
from lmprep.curriculum.recipe.training_settings import CheckpointSettings
from lmprep.errors import LmprepError
from lmprep.models.base import LanguageModel
from lmprep.models.building import build_model
from lmprep.models.weights import distinct_weights, stored_names
from lmprep.shards.manifest import TOKENIZER_FOLDER
from lmprep.storage.files import STAGING_SUFFIX, StrPath, staged
from lmprep.storage.manifests import MANIFEST_NAME, FileRecord
from lmprep.tokenize.base import Tokenizer
from lmprep.train.devices.parallel import placed_like, whole
from lmprep.train.learner import Learner

OPTIMIZER_NAME = "optimizer.safetensors"
CARRY_NAME = "carry.safetensors"  # only for a model that carries state from step to step

Files = dict[str, dict[str, Tensor]]


def new_model(curriculum: Curriculum) -> LanguageModel:
    recipe = curriculum.recipe
    return build_model(
        recipe.model,
        vocab_size=curriculum.vocab_size,
        seq_len=recipe.data.seq_len,
        eod_id=curriculum.eod_id,
    )


def _copied(tensor: Tensor, room: Tensor | None) -> Tensor:
    if room is None or (room.shape, room.dtype) != (tensor.shape, tensor.dtype):
        room = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return room.copy_(tensor)


def gather_tensors(learner: Learner, spent: Files) -> Files:
    """Every rank must call this; rank 0 gets copies of the tensors, on the CPU.

    They are written over `spent`, an earlier result: fresh memory costs more than the copying.
    """

    def collect(file: str, named: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        kept, rooms = {}, spent.pop(file, {})
        for name, tensor in named:
            tensor = whole(tensor.detach())
            if learner.world.leads:
                kept[name] = _copied(tensor, rooms.pop(name, None))
        return kept

    files = {
        MODEL_NAME: collect(MODEL_NAME, distinct_weights(learner.model).items()),
        OPTIMIZER_NAME: collect(OPTIMIZER_NAME, learner.optimizers.state()),
    }
    if learner.carries_state:
        mine = [tensor.cpu() for tensor in learner.carry.tensors]
        # Just after a restore, every rank holds all the rows.
        by_first_row = dict(learner.world.gather((learner.carry.first_row if mine else -1, mine)))
        if held := [tensors for tensors in by_first_row.values() if tensors]:
            parts = zip(*held, strict=True)
            files[CARRY_NAME] = {f"{i:04}": torch.cat(rows) for i, rows in enumerate(parts)}
    return files


def write_checkpoint(
    path: Path,
    files: Files,
    tokenizer: Tokenizer | None,
    manifest: CheckpointManifest,
    abandoned: Event,
) -> None:
    with staged(path) as aside:
        aside.mkdir()
        for name, tensors in files.items():
            if abandoned.is_set():
                raise CancelledError
            try:
                write_tensors(aside / name, tensors)
            except SafetensorError as error:
                raise LmprepError(
                    f"cannot write {path / name} ({error}); if the disk is full, free some space "
                    "and run the same command again: earlier checkpoints are kept"
                ) from error
        manifest.changed(
            files=[FileRecord.of(aside, name) for name in files],
            tokenizer=tokenizer.save(aside / TOKENIZER_FOLDER) if tokenizer else None,
        ).write(aside)


def write_tensors(path: Path, tensors: dict[str, Tensor], **options: Any) -> None:
    """With the mode of any new file: safetensors makes its own private, whatever the umask."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, **options)
    path.chmod(mode)


def read_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    with safe_open(path, framework="pt") as file:
        for name in sorted(file.keys()):
            yield name, file.get_tensor(name).clone()  # a copy, since the file is mapped


def load_weights(model: LanguageModel, checkpoint: Path) -> None:
    """Strictly: every name and shape must agree."""
    wanted = model.state_dict(keep_vars=True)
    names, loaded = stored_names(wanted), {}

    def misfit(detail: str) -> LmprepError:
        return LmprepError(
            f"the weights in {checkpoint} do not fit the model: {detail}. Give [model] the family "
            f"and sizes in {checkpoint / MANIFEST_NAME}, or start a new run without these weights"
        )

    for name, tensor in read_tensors(checkpoint / MODEL_NAME):
        if name not in wanted:
            raise misfit(f"the model has no {name}")
        if tensor.shape != wanted[name].shape:
            raise misfit(f"{name} is {list(tensor.shape)}, not {list(wanted[name].shape)}")
        loaded[name] = placed_like(tensor, wanted[name])
    if missing := [name for name in names.values() if name not in loaded]:
        raise misfit(f"they lack {missing[0]}")
    model.load_state_dict({name: loaded[stored] for name, stored in names.items()})


def stored_model(checkpoint: Path, curriculum: Curriculum) -> LanguageModel:
    """In evaluation mode, from a checkpoint whose weights have been hashed."""
    with torch.random.fork_rng(devices=[]):
        model = new_model(curriculum)
    load_weights(model, checkpoint)
    return model.eval()


def load_model(
    run_or_checkpoint: StrPath, device: torch.device, shards: ShardPaths = ()
) -> tuple[LanguageModel, Curriculum, int]:
    """The model in evaluation mode, its curriculum, and the steps behind its weights."""
    run = StoredRun(run_or_checkpoint, shards)
    return stored_model(run.require("weights"), run.curriculum).to(device), run.curriculum, run.step


def remove_checkpoint(path: Path) -> None:
    """One that holds a file of the user's gives up only its own files, and its name.

    A link goes, and what it points to stays: the user put that elsewhere.
    """
    if path.is_symlink():
        path.unlink()
        return
    own = {MANIFEST_NAME, MODEL_NAME, OPTIMIZER_NAME, CARRY_NAME}
    with suppress(LmprepError):
        own.update(file.path for file in CheckpointManifest.read(path).stored_files())
    if all(str(found.relative_to(path)) in own | {TOKENIZER_FOLDER} for found in path.rglob("*")):
        shutil.rmtree(path.rename(path.with_name(f".{path.name}{STAGING_SUFFIX}")))
        return
    rest = set_aside(path, "pruned")
    for name in own:
        (rest / name).unlink(missing_ok=True)


def set_aside(path: Path, label: str) -> Path:
    """Rename a checkpoint so that the run no longer sees it."""
    aside = path.with_name(f"{label}-{path.name}")
    while aside.exists() or aside.is_symlink():
        aside = aside.with_name(f"{aside.name}-again")
    return path.rename(aside)


class _Retention(NamedTuple):
    """What a checkpoint's manifest says about keeping it."""

    held_out_loss: float | None = None
    for_good: bool = False  # as the run stood when it was saved, whatever has changed since


def _is_milestone(step: int, settings: CheckpointSettings) -> bool:
    return bool(step and settings.milestone_steps and step % settings.milestone_steps == 0)


def is_kept_for_good(saved: CheckpointManifest) -> bool:
    settings = CheckpointSettings.model_validate(saved.curriculum["recipe"]["checkpoint"])
    step, last_step = saved.progress.step, Plan.model_validate(saved.curriculum["plan"]).steps
    return not settings.keep or _is_milestone(step, settings) or step == last_step


@cache
def _read_retention(checkpoint: Path, _inode: int, _changed_ns: int) -> _Retention:
    """Read once for as long as the manifest is the same file: a run may keep thousands."""
    saved = CheckpointManifest.read(checkpoint)
    return _Retention(saved.held_out_loss, is_kept_for_good(saved))


def _retention(checkpoint: Path) -> _Retention:
    try:
        found = (checkpoint / MANIFEST_NAME).stat()
        return _read_retention(checkpoint, found.st_ino, found.st_ctime_ns)
    except (LmprepError, OSError):  # a damaged one has no claim to stay
        return _Retention()


def prune(
    run: Path, settings: CheckpointSettings, rollback_step: int | None, kept_steps: set[int]
) -> None:
    """`rollback_step` is the latest step to which the next rollback could return."""
    if not settings.keep:
        return
    checkpoints = list_checkpoints(run)
    saved = {path: _retention(path) for path in checkpoints}
    losses = {path: r.held_out_loss for path, r in saved.items() if r.held_out_loss is not None}
    kept = checkpoints[-settings.keep :]
    if settings.keep_best and losses:
        kept.append(min(losses, key=losses.__getitem__))
    if rollback_step is not None:
        early = [path for path in checkpoints if checkpoint_step(path) <= rollback_step]
        kept += checkpoints[max(len(early) - 1, 0) :]  # the later ones must live to be old enough
    for path in checkpoints:
        step = checkpoint_step(path)
        for_good = saved[path].for_good or step in kept_steps or _is_milestone(step, settings)
        if not for_good and path not in kept:
            remove_checkpoint(path)
