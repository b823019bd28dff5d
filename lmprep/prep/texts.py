"""The bytes of an Arrow string array, without a copy."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
import xxhash


def text_buffers(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The UTF-8 bytes of a string array, and where each text starts and ends in them."""
    if texts.type != pa.large_string():
        texts = texts.cast(pa.large_string())
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
    return np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0]


def read_only_buffers(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """`text_buffers` of one type, so that a kernel is compiled once."""
    data, bounds = text_buffers(texts)
    data.flags.writeable = False
    return data, bounds


def text_sizes(texts: pa.Array) -> np.ndarray:
    return np.diff(text_buffers(texts)[1])


def each_text(texts: pa.Array) -> Iterator[memoryview]:
    data, bounds = text_buffers(texts)
    view = data.data
    return (view[start:stop] for start, stop in pairwise(bounds.tolist()))


def text_hashes(texts: pa.Array) -> np.ndarray:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, each_text(texts)), np.uint64, len(texts))
