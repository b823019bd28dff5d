"""Which tokens of a source are trained on: those of the assistant's turns.

A segment's `.masks.npy` file holds int64 [ranges, 2]: the first token of each trained range and the
one after its last, counted from the start of the segment.
"""

import io
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import numpy as np

from lmprep.errors import LmprepError
from lmprep.storage.files import new_hash

MASKS_SUFFIX = ".masks.npy"


class Masks:
    """`edges` never fall: where the first range starts, where it stops, and so on."""

    def __init__(self, edges: np.ndarray) -> None:
        self.edges = edges.astype("<i8", copy=False)

    @classmethod
    def of(cls, trained: np.ndarray) -> "Masks":
        """From a bool for each token."""
        return cls(np.flatnonzero(np.diff(trained, prepend=False, append=False)))

    @classmethod
    def joined(cls, parts: Iterable[tuple[int, "Masks"]]) -> "Masks":
        """Each part comes with the place of its first token in the whole."""
        shifted = (start + part.edges for start, part in parts)
        return cls(np.concatenate([np.zeros(0, np.int64), *shifted]))

    @classmethod
    def read(cls, path: Path, tokens: int) -> "Masks":
        try:
            edges = np.load(path).reshape(-1, 2).ravel()
        except (OSError, ValueError, EOFError) as error:
            raise LmprepError(f"cannot read {path} ({error}); restore or remake it") from None
        if (np.diff(edges, prepend=0, append=tokens) < 0).any():
            raise LmprepError(f"{path} disagrees with its manifest; restore or remake it")
        return cls(edges)

    def stored(self) -> bytes:
        np.save(content := io.BytesIO(), self.edges.reshape(-1, 2))
        return content.getvalue()

    @cached_property
    def identity(self) -> str:
        """The same however shards are cut, since no range runs from one document into the next."""
        digest = new_hash()
        digest.update(self.edges.tobytes())
        return str(digest.hexdigest())

    def between(self, start: int, stop: int) -> "Masks":
        """Of the tokens from `start` up to `stop`, counted from `start`."""
        ranges = self.edges.clip(start, stop).reshape(-1, 2) - start
        return Masks(ranges[ranges[:, 0] < ranges[:, 1]].ravel())

    def is_trained(self, places: np.ndarray) -> np.ndarray:
        return (self.edges.searchsorted(places, "right") & 1).astype(bool)

    def trained_before(self, places: np.ndarray) -> np.ndarray:
        """How many of the tokens before each place are trained on."""
        passed = self.edges.searchsorted(places, "right")
        return self._signed_sums[passed] + places * (passed & 1)

    @cached_property
    def _signed_sums(self) -> np.ndarray:
        """The stops less the starts, among the first 0, 1, 2... edges."""
        return np.append(0, (self.edges.reshape(-1, 2) * [-1, 1]).cumsum())
