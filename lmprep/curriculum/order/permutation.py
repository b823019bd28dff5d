"""The shuffle of each source in each epoch. Part of the stored order: never change it.

A Feistel network permutes a grid of rows x columns cells that just covers the source. A result
beyond the source's end goes through again (cycle walking), so no index is ever stored.
"""

from collections.abc import Callable, Sequence
from math import isqrt

import numpy as np
import xxhash

_ROUND_PAIRS = 8  # with fewer, a source of five or six windows favours some of its orders
_GOLDEN = 0x9E3779B97F4A7C15
_ROUND_KEYS = [np.uint64(_GOLDEN * n % 2**64) for n in range(1, 2 * _ROUND_PAIRS + 1)]


def make_key(seed: int, name: str) -> np.uint64:
    return np.uint64(xxhash.xxh3_64_intdigest(f"{seed}:{name}".encode()))


def scramble(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser: each input bit flips about half of the 64 output bits."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)


def keyed_hash(keys: np.ndarray | np.uint64, numbers: np.ndarray) -> np.ndarray:
    return scramble(keys + numbers.astype(np.uint64) * np.uint64(_GOLDEN))


def _forward(cells: np.ndarray, keys: np.ndarray, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
    row, col = np.divmod(cells, cols)
    for even, odd in zip(_ROUND_KEYS[::2], _ROUND_KEYS[1::2], strict=True):
        row = (row + scramble((keys + even) ^ col) % rows) % rows
        col = (col + scramble((keys + odd) ^ row) % cols) % cols
    return row * cols + col


def _back(cells: np.ndarray, keys: np.ndarray, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
    row, col = np.divmod(cells, cols)
    for even, odd in zip(_ROUND_KEYS[-2::-2], _ROUND_KEYS[::-2], strict=True):
        col = (col + cols - scramble((keys + odd) ^ row) % cols) % cols
        row = (row + rows - scramble((keys + even) ^ col) % rows) % rows
    return row * cols + col


class Shuffles:
    """The permutations of all sources. `sources` is a source's number, or one for each value."""

    def __init__(self, seed: int, names: Sequence[str], sizes: Sequence[int]) -> None:
        rows = [isqrt(max(size, 1) - 1) + 1 for size in sizes]
        self._keys = np.array([make_key(seed, name) for name in names], np.uint64)
        self._sizes = np.array(sizes, np.int64)
        self._rows = np.array(rows, np.uint64)
        self._cols = np.array([-(-n // r) for n, r in zip(sizes, rows, strict=True)], np.uint64)

    def drawn(self, sources: np.ndarray | int, draws: np.ndarray) -> np.ndarray:
        """What each of a source's draws takes, the draws counting on through its epochs."""
        epochs, places = np.divmod(draws, self._sizes[sources])
        return self._walk(_forward, sources, epochs, places)

    def draws_of(self, source: int, units: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        """The inverse of `drawn`: the draw that takes each unit in the epoch beside it."""
        return epochs * self._sizes[source] + self._walk(_back, source, epochs, units)

    def _walk(
        self,
        network: Callable[..., np.ndarray],
        sources: np.ndarray | int,
        epochs: np.ndarray,
        values: np.ndarray,
    ) -> np.ndarray:
        sources = np.broadcast_to(sources, values.shape)
        keys = keyed_hash(self._keys[sources], epochs)
        sizes = self._sizes[sources].astype(np.uint64)
        rows, cols = self._rows[sources], self._cols[sources]
        cells = network(values.astype(np.uint64), keys, rows, cols)
        out = np.flatnonzero(cells >= sizes)
        while len(out):
            cells[out] = network(cells[out], keys[out], rows[out], cols[out])
            out = out[cells[out] >= sizes[out]]
        return cells.astype(np.int64)
