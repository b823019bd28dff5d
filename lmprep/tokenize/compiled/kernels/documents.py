"""Text out of a batch, and ids into it."""

from lmprep.tokenize.compiled.batch import Batch
from lmprep.tokenize.compiled.kernels.machine import inlined
from lmprep.tokenize.compiled.tables import Tables


@inlined
def take_document(tables: Tables, batch: Batch, document: int) -> int:
    """Copy a document to `text`, with its prefix and a space after it; return its size there."""
    offset = batch.bounds[document]
    size = batch.bounds[document + 1] - offset
    batch.text[0] = batch.text[tables.prefix + size] = 0x20
    for place in range(size):
        batch.text[tables.prefix + place] = batch.data[offset + place]
    return tables.prefix + size if size else 0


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
