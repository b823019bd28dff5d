"""The buffers of one call: documents in, ids out, and room to work."""

from typing import NamedTuple

import numpy as np

from lmprep.tokenize.compiled.machine import PADDING, inlined
from lmprep.tokenize.compiled.tables import Tables

BLOCK = 4096  # bytes searched for cuts at a time


class Batch(NamedTuple):
    data: np.ndarray  # uint8: every document
    bounds: np.ndarray  # int64[documents + 1]
    ids: np.ndarray
    lengths: np.ndarray  # int64[documents]
    text: np.ndarray  # uint8: the document in hand, with its prefix and padding
    cuts: np.ndarray  # int64[BLOCK]
    links: np.ndarray  # int32[3 * bytes of a chunk]
    tree: np.ndarray  # int64[2 * bytes of a chunk]
    best: np.ndarray  # float32[2 * bytes of a chunk]


def make_batch(data: np.ndarray, bounds: np.ndarray, dtype: np.dtype) -> Batch:
    documents = len(bounds) - 1
    # A document may be one chunk. If it is not, most of the room is never touched, and is free.
    size = int(np.diff(bounds).max()) + 1 + PADDING
    data = data.view()
    data.flags.writeable = False  # so that one compiled version serves every buffer
    return Batch(
        data=data,
        bounds=bounds,
        ids=np.empty(len(data) + 3 * documents + PADDING, dtype),
        lengths=np.empty(documents, np.int64),
        text=np.empty(size, np.uint8),
        cuts=np.empty(BLOCK, np.int64),
        links=np.empty(3 * size, np.int32),
        tree=np.empty(2 * size, np.int64),
        best=np.empty(2 * size, np.float32),
    )


@inlined
def put_piece(tables: Tables, batch: Batch, piece: int, start: int, stop: int, at: int) -> int:
    """Write a piece's id at `at`, or for -1 the ids of its bytes; return the next place."""
    if piece >= 0:
        batch.ids[at] = piece
        return at + 1
    while start < stop:
        batch.ids[at] = tables.byte_ids[batch.text[start]]
        start, at = start + 1, at + 1
    return at
