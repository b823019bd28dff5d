"""The buffers of one call: documents in, ids out, and room to work."""

import mmap
from typing import NamedTuple

import numpy as np

from lmprep.tokenize.compiled.native import PADDING

BLOCK = 1024  # bytes searched for cuts at a time


class Batch(NamedTuple):
    data: np.ndarray  # uint8: every document
    bounds: np.ndarray  # int64[documents + 1]
    ids: np.ndarray
    lengths: np.ndarray  # int64[documents]
    text: np.ndarray  # uint8: the document in hand, with its prefix and padding
    cuts: np.ndarray  # int64: where the chunks of a block end
    keys: np.ndarray  # int64: for each cut, two words of key and a bucket of the cache
    links: np.ndarray  # int32[3 * bytes of a chunk]
    tree: np.ndarray  # int64[2 * bytes of a chunk]
    best: np.ndarray  # float32[2 * bytes of a chunk]


def _room(count: int, dtype: type) -> np.ndarray:
    """Memory that costs nothing until touched. NumPy would ask for huge pages, which do."""
    return np.frombuffer(mmap.mmap(-1, count * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE), dtype)


def make_batch(data: np.ndarray, bounds: np.ndarray, dtype: np.dtype) -> Batch:
    documents = len(bounds) - 1
    size = int(np.diff(bounds).max()) + 1 + PADDING  # a document may be one chunk
    return Batch(
        data=data,
        bounds=bounds,
        ids=np.empty(len(data) + 3 * documents + PADDING, dtype),
        lengths=np.empty(documents, np.int64),
        text=np.empty(size, np.uint8),
        cuts=np.empty(BLOCK + 1, np.int64),
        keys=np.empty(3 * (BLOCK + 1), np.int64),
        links=_room(3 * size, np.int32),
        tree=_room(2 * size, np.int64),
        best=_room(2 * size, np.float32),
    )
