"""Read stored tokens through, checking their range and taking their digest."""

import numpy as np

from lmprep.errors import LmprepError
from lmprep.shards.flat_tokens import FlatTokens, document_batches
from lmprep.shards.identity import extend_digest, format_digest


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
