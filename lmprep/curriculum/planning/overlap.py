"""Finds held-out text that is also trained on, so that evaluation can leave it out.

`ingest` keeps a corpus's splits apart. But `data.val_tail` cuts training text, which may hold
copies, and weights from another run bring their own history. A run looks once, and stores what it
finds in its pins. The data order is not touched.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.kept_tokens import Stretch
from lmprep.curriculum.order.permutation import scramble
from lmprep.curriculum.order.plan import Pin
from lmprep.errors import LmprepError
from lmprep.shards.reader import TokenSequence
from lmprep.storage.files import new_hash


class _Trained(NamedTuple):
    """The tokens of `sequence` before `stop`."""

    sequence: TokenSequence
    stop: int


def marked_pins(curriculum: Curriculum, parent: Curriculum | None) -> list[Pin]:
    """The plan's pins with `trained_on` filled in. `parent` gave this run its first weights."""
    plan, earlier = curriculum.plan, parent.plan.pins if parent else []
    shared = {pin.identity for pin in plan.pins} & {pin.identity for pin in earlier}
    own = [
        _Trained(curriculum.sequence(pin.name), pin.tail_start)
        for pin in plan.pins
        if pin.name in plan.weighted or pin.identity in shared
    ]
    others = []
    for pin in earlier:
        if parent and pin.identity not in shared:
            with suppress(LmprepError):  # weights can come without their shards
                others.append(_Trained(parent.sequence(pin.name), pin.tail_start))

    pins = []
    for pin in plan.pins:
        train, val = (list(pin.trained_on.get(split, ())) for split in ("train", "val"))
        for old in earlier:
            if old.identity == pin.identity and old.tail_start > pin.tail_start:
                train.append((pin.tail_start, old.tail_start))
            train += old.trained_on.get("train", []) if old.identity == pin.identity else []
            val += old.trained_on.get("val", []) if old.val_identity == pin.val_identity else []
        if pin.tail_tokens:
            train += _copies(curriculum.sequence(pin.name), pin.tail_start, own + others)
        if others:
            val += _copies(curriculum.sequence(pin.name, "val"), 0, others)
        found = {"train": sorted(set(train)), "val": sorted(set(val))}
        pins.append(pin.changed(trained_on={split: s for split, s in found.items() if s}))
    return pins


def trained_copies(documents: TokenSequence, curriculum: Curriculum) -> list[Stretch]:
    """What of these documents, which have the run's tokenizer, is in a source that it draws on."""
    plan = curriculum.plan
    drawn = [_Trained(curriculum.sequence(n), plan.pin(n).tail_start) for n in curriculum.drawn]
    return list(_copies(documents, 0, drawn))


def _copies(held_out: TokenSequence, start: int, trained: list[_Trained]) -> Iterator[Stretch]:
    """Of each document that reaches past `start`, as much as a copy of it is trained on."""
    if not held_out.documents:
        return
    bounds = held_out.document_bounds()
    bounds = bounds[bounds.searchsorted(start, "right") - 1 :]
    starts, lengths = bounds[:-1], np.diff(bounds)
    keys = _keys(held_out, starts, lengths)
    reach: dict[str, int] = {}  # by a document's hash
    matched = set()
    for sequence, stop in trained:
        for first, length, key in _alike(sequence, stop, lengths, keys):
            if sequence is not held_out or first != starts[0]:  # it is no copy of itself
                digest = _digest(sequence, first, length)
                reach[digest] = max(reach.get(digest, 0), min(length, stop - first))
                matched.add(key)
    for first, length, key in zip(starts.tolist(), lengths.tolist(), keys.tolist(), strict=True):
        stop = first + (reach.get(_digest(held_out, first, length), 0) if key in matched else 0)
        if stop > max(first, start):
            yield first, stop


def _alike(
    sequence: TokenSequence, stop: int, lengths: np.ndarray, keys: np.ndarray
) -> Iterator[tuple[int, int, int]]:
    """The start, length and key of each document before `stop` that has one of these keys."""
    for offset, segment in sequence.placed_segments() if sequence.documents else ():
        bounds = offset + sequence.bounds_in(segment)
        starts, sizes = bounds[:-1], np.diff(bounds)
        near = (starts < stop) & np.isin(sizes, lengths)
        starts, sizes = starts[near], sizes[near]
        found = _keys(sequence, starts, sizes)
        same = np.isin(found, keys)
        yield from zip(*(each[same].tolist() for each in (starts, sizes, found)), strict=True)


def _keys(sequence: TokenSequence, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """From each document's length and three of its tokens, so that few need reading whole."""
    keys = lengths.astype(np.uint64)
    for quarter in (1, 2, 3):
        places = np.minimum(starts + lengths * quarter // 4, sequence.tokens - 1)
        keys = scramble(keys) + sequence.gather(places, 1)[:, 0].astype(np.uint64)
    return keys


def _digest(sequence: TokenSequence, start: int, length: int) -> str:
    digest = new_hash()
    for chunk in sequence.chunks(start, start + length):
        digest.update(chunk.tobytes())
    return digest.hexdigest()
