"""A vocabulary as the arrays that `bpe` and `unigram` read."""

from typing import NamedTuple

import numpy as np

from lmprep.tokenize.compiled.batch import Work
from lmprep.tokenize.compiled.machine import inlined, store, wide
from lmprep.tokenize.compiled.pieces import Pieces
from lmprep.tokenize.compiled.trie import make_trie

_UNKNOWN_PENALTY = np.float32(10)  # SentencePiece's, below the lowest score


class Tables(NamedTuple):
    trie: np.ndarray
    scores: np.ndarray  # float32[id]; a character's byte pieces add up to the unknown score
    worst: int  # more than the running unigram score can grow by one byte of ids
    ranks: np.ndarray  # int32[id]: the lowest merges first
    splits: np.ndarray  # int32[id]: see `Pieces`
    byte_ids: np.ndarray  # int32[byte]
    byte_level: bool
    id_bytes: int


def make_tables(pieces: Pieces, id_bytes: int) -> Tables:
    scores = pieces.scores.copy()
    scores[pieces.byte_ids] = scores[pieces.ids].min() - _UNKNOWN_PENALTY
    scores[pieces.byte_ids[0x80:0xC0]] = 0
    bits = scores.view(np.int32)
    return Tables(
        trie=make_trie(pieces),
        scores=scores,
        worst=int(min(-1.01 * float(scores.min()), 1e6)) // id_bytes + 2,
        ranks=np.where(bits < 0, bits & 0x7FFFFFFF, ~bits),  # a float's bits sort like the float
        splits=np.empty(0, np.int32) if pieces.splits is None else pieces.splits,
        byte_ids=pieces.byte_ids,
        byte_level=pieces.splits is not None,
        id_bytes=id_bytes,
    )


@inlined
def put_piece(tables: Tables, work: Work, piece: int, start: int, stop: int, at: int) -> int:
    """Write a piece's id at `at`, or for -1 the ids of its bytes; return the next place."""
    if piece >= 0:
        store(work.ids, at, piece)
        return at + tables.id_bytes
    for place in range(start, stop):
        store(work.ids, at, wide(tables.byte_ids[work.text[place]]))
        at += tables.id_bytes
    return at
