"""Some of a source's tokens, such as those that are trained on, withheld or searched for."""

from collections.abc import Iterable
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike


def ranges_joined(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each number of these ranges: which range it is in, and the number."""
    counts = np.maximum(stops - starts, 0)
    which = np.arange(len(counts)).repeat(counts)
    return which, np.arange(len(which)) + (starts + counts - counts.cumsum())[which]


class Stretches:
    """`edges` never fall: where the first stretch starts, where it stops, and so on."""

    def __init__(self, edges: ArrayLike) -> None:
        self.edges = np.asarray(edges, "<i8").ravel()
        self.starts, self.stops = self.edges[::2], self.edges[1::2]

    def __len__(self) -> int:
        return len(self.starts)

    @classmethod
    def of(cls, inside: np.ndarray) -> Self:
        """From a bool for each token."""
        return cls(np.flatnonzero(np.diff(inside, prepend=False, append=False)))

    @classmethod
    def joined(cls, parts: Iterable[tuple[int, "Stretches"]]) -> Self:
        """Each part comes with the place of its first token in the whole."""
        shifted = (start + part.edges for start, part in parts)
        return cls(np.concatenate([np.zeros(0, np.int64), *shifted]))

    def between(self, start: int, stop: int) -> Self:
        """Of the tokens from `start` up to `stop`, counted from `start`."""
        ranges = self.edges.clip(start, stop).reshape(-1, 2) - start
        return type(self)(ranges[ranges[:, 0] < ranges[:, 1]])

    def __and__(self, other: "Stretches") -> "Stretches":
        """Each stretch of the result lies in a single one of each operand."""
        mine, theirs = other.overlaps(self.starts, self.stops)
        starts = np.maximum(self.starts[mine], other.starts[theirs])
        return Stretches(np.c_[starts, np.minimum(self.stops[mine], other.stops[theirs])])

    def hold(self, places: np.ndarray) -> np.ndarray:
        return (self.edges.searchsorted(places, "right") & 1).astype(bool)

    def overlaps(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of each range and stretch that share a token. No range may be empty."""
        return ranges_joined(
            self.stops.searchsorted(starts, "right"), self.starts.searchsorted(stops)
        )

    def count(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """How many tokens of each of these ranges they hold."""
        return self._before(stops) - self._before(starts)

    def _before(self, places: np.ndarray) -> np.ndarray:
        passed = self.edges.searchsorted(places, "right")
        return self._signed_sums[passed] + places * (passed & 1)

    @cached_property
    def _signed_sums(self) -> np.ndarray:
        """The stops less the starts, among the first 0, 1, 2... edges."""
        return np.append(0, (self.edges.reshape(-1, 2) * [-1, 1]).cumsum())
