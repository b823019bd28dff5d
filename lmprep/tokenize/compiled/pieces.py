"""A vocabulary as the encoder takes it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

# The classes of character in GPT-2's pattern. 0 is for one that has not been looked up.
LETTER, NUMBER, OTHER, WHITESPACE = 1, 2, 3, 4
MAX_BYTES = 3_500_000  # of `text`: a trie key is a node and a byte in 31 bits


@dataclass(frozen=True)
class Pieces:
    text: bytes  # the spellings of the pieces that text can give, back to back
    sizes: list[int]  # of those spellings
    ids: list[int]  # of those pieces
    scores: np.ndarray  # float32[every id]; BPE merges the highest first
    byte_ids: np.ndarray  # int32[256]
    unigram: bool = False
    prefix: bool = False  # a space goes before every text
    # Only for byte-level BPE: the bytes in the left part of the merge that makes each id,
    # and a function from code points to their classes.
    splits: np.ndarray | None = None
    classify: Callable[[np.ndarray], np.ndarray] | None = None
