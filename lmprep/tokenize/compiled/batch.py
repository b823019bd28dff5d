"""The buffers of one call: documents in, ids out, and room to work."""

import mmap
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lmprep.errors import LmprepError
from lmprep.prep.texts import text_buffers
from lmprep.tokenize.compiled.machine import inlined, kernel, trailing_zeros, unsigned

MARGIN = 64  # spare bytes around the text and after the ids, as kernels read and write ahead
BLOCK = 256  # chunks looked up at a time, and up to 63 more


class Text(NamedTuple):
    """Valid UTF-8. A newline stands around each document, or a space if that is their prefix."""

    data: np.ndarray  # uint8
    starts: np.ndarray  # int64[documents]
    stops: np.ndarray  # int64[documents]
    cuts: np.ndarray  # int64: a bit for each byte, set where a chunk ends before it


class Work(NamedTuple):
    """What `bpe` and `unigram` read and write."""

    text: np.ndarray  # `Text.data`
    ids: np.ndarray  # uint8, so that the same code serves ids of 2 bytes and of 4
    links: np.ndarray  # int32[3 * bytes of a chunk]
    tree: np.ndarray  # int64[2 * bytes of a chunk]
    best: np.ndarray  # float32[2 * bytes of a chunk]


def lay_out(texts: pa.Array, prefix: bool) -> Text:
    """The documents, cut only at their ends. With `prefix`, all but empty ones gain a space."""
    try:
        texts.validate(full=True)  # the kernels trust a character's first byte for its length
    except pa.ArrowInvalid as error:
        raise LmprepError(f"the text is not valid UTF-8 ({error}); ingest it again") from None
    source, bounds = text_buffers(texts)
    source.flags.writeable = False  # numba would compile anew for an array that is writable
    shifts = MARGIN + np.arange(len(texts))
    starts, stops = bounds[:-1] + shifts, bounds[1:] + shifts
    words = (stops[-1] + MARGIN) // 64 + 1
    data = np.full(64 * words, ord(" " if prefix else "\n"), np.uint8)
    text = Text(data, starts - (prefix & (starts < stops)), stops, np.zeros(words, np.int64))
    _copy_documents(source, bounds, text)
    return text


@kernel
def _copy_documents(source: np.ndarray, bounds: np.ndarray, text: Text) -> None:
    for document in range(len(text.stops)):
        stop = text.stops[document]
        shift = stop - bounds[document + 1]
        for place in range(bounds[document], bounds[document + 1]):
            text.data[unsigned(place + shift)] = source[unsigned(place)]
        text.cuts[stop >> 6] |= 1 << (stop & 63)


def _room(count: int, dtype: type) -> np.ndarray:
    """Memory that costs nothing until touched. NumPy would ask for huge pages, which do."""
    return np.frombuffer(mmap.mmap(-1, count * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE), dtype)


def make_work(text: Text, id_bytes: int) -> Work:
    """Room for an id from each byte, two separators a document, and a document in one chunk."""
    sizes = text.stops - text.starts
    places = int(sizes.max()) + 1
    return Work(
        text=text.data,
        ids=np.empty(id_bytes * (sizes.sum() + 2 * len(sizes)) + MARGIN, np.uint8),
        links=_room(3 * places, np.int32),
        tree=_room(2 * places, np.int64),
        best=_room(2 * places, np.float32),
    )


@inlined
def list_chunks(cuts: np.ndarray, start: int, stop: int, edges: np.ndarray) -> int:
    """Write `start` and the next block of cuts, up to `stop`, to `edges`; count the chunks."""
    edges[0], chunks, word = start, 0, start >> 6
    bits = cuts[word] & -2 << (start & 63)
    while True:
        while bits:
            chunks += 1
            edges[unsigned(chunks)] = edge = word << 6 | trailing_zeros(bits)
            if edge == stop:
                return chunks
            bits &= bits - 1
        if chunks >= BLOCK:
            return chunks
        word += 1
        bits = cuts[unsigned(word)]
