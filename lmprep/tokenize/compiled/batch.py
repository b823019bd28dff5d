"""The buffers of one call: documents in, ids out, and room to work."""

import threading
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lmprep.errors import LmprepError
from lmprep.prep.compiling import inlined, unsigned
from lmprep.prep.texts import text_buffers
from lmprep.tokenize.compiled.machine import kernel, trailing_zeros, without_lowest

MARGIN = 64  # spare bytes around the text and after the ids, as kernels read and write ahead
BLOCK = 256  # chunks looked up at a time, and up to 63 more
RING = 4096  # places whose scores `unigram` holds at once; more than the bytes of any piece
_KEPT_BYTES = 24 << 20  # only the part in use takes memory

_kept = threading.local()


class Text(NamedTuple):
    """Valid UTF-8. A space stands before each document, and may belong to it as its prefix."""

    data: np.ndarray  # uint8[64 * words]
    starts: np.ndarray  # int64[documents]
    stops: np.ndarray  # int64[documents]
    cuts: np.ndarray  # int64[words]: a bit for each byte, set where a chunk ends before it


class Work(NamedTuple):
    """What `bpe` and `unigram` read and write."""

    text: np.ndarray  # `Text.data`
    ids: np.ndarray  # uint8, so that the same code serves ids of 2 bytes and of 4
    symbols: np.ndarray  # int32[bytes of a chunk]
    ranks: np.ndarray  # int32[bytes of a chunk]
    tree: np.ndarray  # int64[bytes of a chunk / 16]
    best: np.ndarray  # float32[2 * RING]


def check_utf8(texts: pa.Array) -> None:
    """The kernels trust a character's first byte for its length."""
    try:
        texts.validate(full=True)
    except pa.ArrowInvalid as error:
        raise LmprepError(f"the text is not valid UTF-8 ({error}); ingest it again") from None


def room(purpose: str, size: int) -> np.ndarray:
    """Bytes that last until this thread asks for the same purpose again.

    Fresh memory for every batch would take a tenth of the time, as the system clears it.
    """
    if size > _KEPT_BYTES:
        pa.default_memory_pool().release_unused()  # what reading so large a batch left behind
        return np.empty(size, np.uint8)
    if not hasattr(_kept, purpose):
        setattr(_kept, purpose, np.empty(_KEPT_BYTES, np.uint8))
    kept: np.ndarray = getattr(_kept, purpose)
    return kept[:size]


def copied(data: np.ndarray) -> np.ndarray:
    """A copy of bytes in Arrow's pool, which uses freed memory again. numpy would ask for fresh."""
    copy = np.frombuffer(pa.allocate_buffer(len(data)), np.uint8)
    copy[:] = data
    return copy


def lay_out(texts: pa.Array, prefixed: np.ndarray) -> Text:
    """The documents, cut only at their starts and ends. Those in `prefixed` gain a space."""
    source, bounds = text_buffers(texts)
    source.flags.writeable = False  # numba would compile anew for an array that is writable
    shifts = MARGIN + np.arange(len(texts))
    starts, stops = bounds[:-1] + shifts, bounds[1:] + shifts
    words = (stops[-1] + MARGIN) // 64 + 1
    data = room("text", 64 * words)
    data[:MARGIN] = data[stops] = data[stops[-1] :] = ord(" ")
    text = Text(data, starts - prefixed, stops, np.zeros(words, np.int64))
    _copy_documents(source, bounds, text)
    return text


@kernel
def _copy_documents(source: np.ndarray, bounds: np.ndarray, text: Text) -> None:
    for document in range(len(text.stops)):
        start, stop = text.starts[document], text.stops[document]
        shift = stop - bounds[document + 1]
        for place in range(bounds[document], bounds[document + 1]):
            text.data[unsigned(place + shift)] = source[unsigned(place)]
        text.cuts[start >> 6] |= 1 << (start & 63)
        text.cuts[stop >> 6] |= 1 << (stop & 63)


def make_work(text: Text, id_bytes: int) -> Work:
    """Room for an id from each byte, two separators a document, and the longest chunk."""
    longest = 64 * (np.diff(np.flatnonzero(text.cuts), prepend=0).max() + 2)
    return Work(
        text=text.data,
        ids=room("ids", id_bytes * (len(text.data) + 2 * len(text.stops))),
        symbols=np.empty(longest, np.int32),
        ranks=np.empty(longest, np.int32),
        tree=np.empty(longest // 16, np.int64),
        best=np.empty(2 * RING, np.float32),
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
            bits = without_lowest(bits)
        if chunks >= BLOCK:
            return chunks
        word += 1
        bits = cuts[unsigned(word)]
