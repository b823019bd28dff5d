"""No text is in both splits. The held-out copy stays, unless the other was stored before it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from lmprep.errors import listed
from lmprep.prep.corpus import Part, Split
from lmprep.prep.groups.changes import OverwriteError
from lmprep.prep.groups.keys import find_copies
from lmprep.prep.groups.layout import Slot
from lmprep.prep.groups.parts import Destination
from lmprep.prep.groups.tasks import RewriteTask, rewrite
from lmprep.storage.files import hash_json
from lmprep.workers import Runner

REASONS: dict[Split, str] = {"train": "held_out", "val": "in_training"}  # to drop a split's copy

_Copies = dict[str, np.ndarray]  # as `find_copies` gives them


def separate_splits(folder: Path, slots: Sequence[Slot], runner: Runner, *, replace: bool) -> None:
    """Drop one copy of each text that is in both splits. A stored one takes `replace`."""
    stored = [slot for slot in slots if not slot.is_new]
    hashed = [slot for slot in slots if slot.is_new and not slot.made.held_out]
    trained = find_copies(folder, _parts(hashed, "val"), _parts(stored, "train"), runner)
    _drop(folder, hashed, "val", trained, runner)
    leaked = find_copies(folder, _parts(slots, "train"), _parts(slots, "val"), runner)
    if not replace:
        _refuse_losses(folder, _parts(stored, "train"), leaked)
    _drop(folder, slots, "train", leaked, runner)


def _parts(slots: Sequence[Slot], split: Split) -> list[Part]:
    return [part for slot in slots for part in slot.made.parts if part.split == split]


def _refuse_losses(folder: Path, stored: list[Part], copies: _Copies) -> None:
    counts: dict[str, int] = {}
    for part in stored:
        if part.file.path in copies:
            found = int(np.unpackbits(copies[part.file.path]).sum())
            counts[part.source] = counts.get(part.source, 0) + found
    if counts:
        raise OverwriteError(
            f"{folder} holds training documents that equal held-out ones. Pass --replace to drop "
            "them from training; a model that was trained on them has seen that held-out text:"
            + listed([f"{count:,} in the source {name!r}" for name, count in counts.items()])
        )


def _positions(parts: list[Part], copies: _Copies, reason: str) -> dict[str, np.ndarray]:
    none = np.zeros(1, np.uint8)
    bits = [np.unpackbits(copies.get(part.file.path, none), count=part.documents) for part in parts]
    return {reason: np.flatnonzero(np.concatenate(bits))}


def _drop(
    folder: Path, slots: Sequence[Slot], split: Split, copies: _Copies, runner: Runner
) -> None:
    changing, tasks = [], []
    for slot in slots:
        parts = _parts([slot], split)
        if own := {p.file.path: copies[p.file.path] for p in parts if p.file.path in copies}:
            to = Destination(folder, slot.source, slot.number, val_fraction=int(split == "val"))
            drops = partial(_positions, parts, own, REASONS[split])
            key = hash_json({path: bits.tobytes().hex() for path, bits in own.items()})
            changing.append(slot)
            tasks.append(RewriteTask(to, slot.made, folder, drops, key, only=split))
    rewrite(changing, tasks, runner)
