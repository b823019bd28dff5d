"""Best-fit decreasing: puts documents into rows. Part of the stored order."""

import numpy as np

from lmprep.prep.compiling import compiled
from lmprep.shards.stretches import ranges_joined

_GROUP = 64  # amounts of free room that the search passes over at once


def fit_documents(bounds: np.ndarray, seq_len: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, first token and targets of each span, in the order of row and column.

    A document with more than `seq_len` targets is cut into whole rows and a rest.
    """
    targets = np.maximum(np.diff(bounds) - 1, 0)
    documents, pieces = ranges_joined(np.zeros_like(targets), -(-targets // seq_len))
    offsets = pieces * seq_len
    sizes = np.minimum(targets[documents] - offsets, seq_len)
    longest_first = np.argsort(-sizes, kind="stable")
    rows = _tightest_rows(sizes[longest_first], seq_len)
    by_row = rows.argsort(kind="stable")
    order = longest_first[by_row]
    return rows[by_row], (bounds[documents] + offsets)[order], sizes[order]


@compiled
def _tightest_rows(sizes: np.ndarray, seq_len: int) -> np.ndarray:
    """Each span goes to the row with the least room that holds it; of equals, the last used."""
    latest = np.full(seq_len + 1, -1)  # by free room: the top of a stack of rows
    below = np.full(len(sizes), -1)  # by row: the next in its stack
    in_group = np.zeros(seq_len // _GROUP + 1, np.int64)
    rows, opened = np.empty(len(sizes), np.int64), 0
    for number, size in enumerate(sizes):
        room = size
        while room < seq_len and latest[room] < 0:
            group = room // _GROUP
            room = room + 1 if in_group[group] else (group + 1) * _GROUP
        if room < seq_len:
            row = latest[room]
            latest[room] = below[row]
            in_group[room // _GROUP] -= 1
        else:
            row, room, opened = opened, seq_len, opened + 1
        rows[number] = row
        left = room - size
        if left:
            below[row], latest[left] = latest[left], row
            in_group[left // _GROUP] += 1
    return rows
