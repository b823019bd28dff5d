"""The hash of a source's ids and document lengths, whatever files hold them.

A digest is the polynomial whose coefficients are the documents' XXH3-64 hashes, taken at a fixed
point modulo 2^64. So the digests of neighbouring stretches join into the digest of the whole:
workers hash in parallel, and it does not matter where shards end. This is a stored format.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from xxhash import xxh3_64_intdigest

from lmprep.errors import LmprepError
from lmprep.shards.flat_tokens import FlatTokens, document_batches
from lmprep.shards.manifest import SourceSegment
from lmprep.storage.files import hash_json

BLOCK_TOKENS = 1 << 20  # without an index, blocks of this size stand in for documents
_POINT = 0x9E3779B97F4A7C15
_MODULUS = 1 << 64


def block_bounds(tokens: int) -> np.ndarray:
    return np.append(np.arange(0, tokens, BLOCK_TOKENS), tokens)


def extend_digest(digest: int, ids: np.ndarray, lengths: np.ndarray) -> int:
    """`digest` with more documents added. `ids` must have the type that `id_dtype` gives."""
    view, bounds = np.ascontiguousarray(ids).data, [0, *np.cumsum(lengths).tolist()]
    documents = map(view.__getitem__, map(slice, bounds, bounds[1:]))
    terms = np.fromiter(chain([digest], map(xxh3_64_intdigest, documents)), np.uint64, len(bounds))
    powers = np.full(len(lengths), _POINT, np.uint64).cumprod()[::-1]  # uint64 wraps at 2^64
    return (int(terms[:-1] @ powers) + int(terms[-1])) % _MODULUS


def format_digest(digest: int) -> str:
    return f"{digest:016x}"


def identity_of(segments: Sequence[SourceSegment]) -> str:
    terms = [segment.documents or -(-segment.tokens // BLOCK_TOKENS) for segment in segments]
    shifts = np.uint64(_POINT) ** np.array(terms, np.uint64)  # uint64 wraps at 2^64
    digest = tokens = documents = 0
    for segment, shift in zip(segments, shifts.tolist(), strict=True):
        digest = (digest * shift + int(segment.digest, 16)) % _MODULUS
        tokens += segment.tokens
        documents += segment.documents or 0
    return hash_json([tokens, documents, digest])


def check_ids(ids: np.ndarray, vocab_size: int, where: object, first: int = 0) -> None:
    """Refuse an id outside the vocabulary. `ids` start at token `first` of `where`."""
    if not len(ids) or (int(ids.max()) < vocab_size and (ids.dtype.kind == "u" or ids.min() >= 0)):
        return
    place = int(np.argmax((ids < 0) | (ids >= vocab_size)))
    raise LmprepError(
        f"{where} has the id {int(ids[place])} at token offset {first + place}, outside the "
        f"vocabulary of {vocab_size}; check --vocab-size, --tokenizer and --dtype"
    )


def digest_of(tokens: FlatTokens, bounds: np.ndarray, vocab_size: int) -> str:
    """The digest of the documents between `bounds`. Ids are checked before they are narrowed."""
    digest = 0
    for first, last in document_batches(bounds):
        parts = [np.empty(0, tokens.dtype)]
        for reader, start, stop in tokens.locate(int(bounds[first]), int(bounds[last])):
            parts.append(reader.read(start, stop))
            check_ids(parts[-1], vocab_size, reader.path, start)
        ids = np.concatenate(parts, dtype=tokens.dtype, casting="unsafe")
        digest = extend_digest(digest, ids, np.diff(bounds[first : last + 1]))
    return format_digest(digest)
