"""The data digest: a sum that changes if any row is lost, repeated, moved or altered."""

import numpy as np
import xxhash


def rows_digest(input_ids: np.ndarray, target_ids: np.ndarray, first_sample: int) -> int:
    """What consecutive rows add to the running digest, modulo 2^64.

    Each row gives the XXH3-64 of its input ids then its target ids, as little-endian int64,
    seeded with its sample number. A sum has no order, so ranks can add theirs up.
    """
    rows = np.concatenate([input_ids, target_ids], axis=1, dtype="<i8")
    samples = range(first_sample, first_sample + len(rows))
    return sum(map(xxhash.xxh3_64_intdigest, np.ascontiguousarray(rows), samples)) % 2**64
