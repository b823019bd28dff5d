"""Which source each draw of a segment comes from. Part of the stored order: never change it.

The sources are the leaves of a Huffman tree by quota. Of a node's first m draws,
floor((2m * left + node) / (2 * node)) go to its left child.
"""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True, eq=False)
class _Node:
    size: int
    source: int  # the earliest one below this node, which breaks ties
    children: "tuple[_Node, _Node] | None" = None

    def __lt__(self, other: "_Node") -> bool:
        return (self.size, self.source) < (other.size, other.source)


class Mixer:
    """An even interleaving of sources, given as {source number: quota}. Draws count from 0."""

    def __init__(self, quotas: Mapping[int, int]) -> None:
        heap = sorted(_Node(quota, source) for source, quota in quotas.items() if quota)
        self._leaves = {leaf.source: leaf for leaf in heap}
        self._parents: dict[_Node, _Node] = {}
        while len(heap) > 1:
            left, right = heapq.heappop(heap), heapq.heappop(heap)
            parent = _Node(left.size + right.size, min(left.source, right.source), (left, right))
            self._parents[left] = self._parents[right] = parent
            heapq.heappush(heap, parent)
        self._root = heap[0]

    def counts(self, draws: int) -> dict[int, int]:
        """How many of the first `draws` go to each source that has a quota."""
        return dict(_counts(self._root, draws))

    def assign(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """For each of these draws: its source, and that source's earlier draws in the segment."""
        sources, numbers = np.empty((2, stop - start), np.int64)
        pending = [(self._root, start, np.arange(stop - start))]
        while pending:
            node, first, places = pending.pop()
            if not len(places):
                continue
            if node.children is None:
                sources[places] = node.source
                numbers[places] = np.arange(first, first + len(places))
                continue
            left, right = node.children
            gone_left, goes_left = _split(left.size, node.size, first, len(places))
            pending.append((left, gone_left, places[goes_left]))
            pending.append((right, first - gone_left, places[~goes_left]))
        return sources, numbers

    def positions(self, source: int, numbers: ArrayLike) -> np.ndarray:
        """The inverse of `assign`: which of the segment's draws these draws of `source` are."""
        node, places = self._leaves[source], np.asarray(numbers).astype(object)
        while (parent := self._parents.get(node)) and parent.children:
            is_left = node is parent.children[0]
            node, places = parent, ((2 * places + 1) * parent.size - is_left) // (2 * node.size)
        return places.astype(np.int64)


def _counts(node: _Node, draws: int) -> Iterator[tuple[int, int]]:
    if node.children is None:
        yield node.source, draws
        return
    left, right = node.children
    gone_left = (2 * draws * left.size + node.size) // (2 * node.size)
    yield from _counts(left, gone_left)
    yield from _counts(right, draws - gone_left)


def _split(left: int, node: int, first: int, count: int) -> tuple[int, np.ndarray]:
    """How many of a node's draws before `first` went left, and which of the next `count` do."""
    # 2m * left passes 64 bits in a long run, so Python's integers take the bulk of it.
    gone_left, rest = divmod(2 * first * left + node, 2 * node)
    fits = 2 * (node + count * left) < 2**63
    ahead = np.arange(count + 1, dtype=np.int64 if fits else object)
    lefts = (ahead * (2 * left) + rest) // (2 * node)
    return gone_left, lefts[1:] != lefts[:-1]
