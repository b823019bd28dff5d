"""`documents` packing: which documents are rows, and which part of a long one is kept."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from lmprep.curriculum.order.permutation import Shuffles, keyed_hash, make_key
from lmprep.curriculum.recipe.settings import exact

_BLOCK = 1 << 14  # draws between the running totals that `drawn_targets` keeps


class Documents:
    """The documents between `bounds` that are long enough to be rows. Row w is `numbers[w]`."""

    def __init__(self, bounds: np.ndarray, seq_len: int, min_tokens: int) -> None:
        lengths = np.diff(bounds)
        self.numbers = np.flatnonzero(lengths >= min_tokens)
        self.starts, self.lengths = bounds[self.numbers], lengths[self.numbers]
        self.short_tokens = int(lengths.sum() - self.lengths.sum())
        self._seq_len = seq_len
        self._totals: dict[int, list[int]] = {}

    def __len__(self) -> int:
        return len(self.numbers)

    def targets(self, rows: np.ndarray | slice) -> np.ndarray:
        return np.minimum(self.lengths[rows] - 1, self._seq_len)

    @cached_property
    def available_tokens(self) -> int:
        return int(self.targets(slice(None)).sum())

    @property
    def cropped_tokens(self) -> int:
        return int(self.lengths.sum()) - self.available_tokens - len(self)

    def drawn_targets(self, shuffles: Shuffles, source: int, draws: int) -> int:
        """The targets in a source's first `draws`.

        Part of an epoch has to be added up. Running totals are kept, so that a trainer that asks
        at every step goes through each epoch once.
        """
        epoch, rest = divmod(draws, len(self))

        def between(start: int, stop: int) -> int:
            rows = shuffles.drawn(source, epoch * len(self) + np.arange(start, stop))
            return int(self.targets(rows).sum())

        totals = self._totals.setdefault(epoch, [epoch * self.available_tokens])
        for block in range(len(totals) - 1, rest // _BLOCK):
            totals.append(totals[-1] + between(block * _BLOCK, (block + 1) * _BLOCK))
        return totals[rest // _BLOCK] + between(rest - rest % _BLOCK, rest)


def crop_limits(crop: str | Mapping) -> tuple[int, int]:
    """Cut the range of a 32-bit hash into start, end and random, by their weights."""
    weights = {crop: 1} if isinstance(crop, str) else crop
    start, end, random = (exact(weights.get(part, 0)) for part in ("start", "end", "random"))
    total = start + end + random
    return 2**32 * start // total, 2**32 * (start + end) // total


def crop_offsets(
    seed: int, limits: tuple[int, int], samples: np.ndarray, spare: np.ndarray
) -> np.ndarray:
    """The tokens passed over in documents that are `spare` too long. Part of the stored order."""
    choice = keyed_hash(make_key(seed, "/crop"), samples) >> 32
    anywhere = keyed_hash(make_key(seed, "/offset"), samples) % (spare + 1).astype(np.uint64)
    later = np.where(choice < limits[1], spare, anywhere.astype(np.int64))
    return np.where(choice < limits[0], 0, later)
