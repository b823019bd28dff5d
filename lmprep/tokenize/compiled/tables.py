"""A vocabulary as arrays."""

import sys
from typing import NamedTuple

import numpy as np

from lmprep.tokenize.compiled.native import PADDING, call
from lmprep.tokenize.compiled.pieces import WHITESPACE, Pieces

JOIN, CUT, ASK = 0, 1, 2
SPACE, QUOTE = b" '"
_UNKNOWN_PENALTY = np.float32(10)  # SentencePiece's, below the lowest score


class Tables(NamedTuple):
    trie: np.ndarray  # a hash table. [2 * node]: parent << 8 | byte; [2 * node + 1]: id; else -1
    root: int  # the number of other nodes, a power of two
    scores: np.ndarray  # float32[id]; a character's byte pieces add up to the unknown score
    worst: int  # more than the running unigram score can grow by one id
    ranks: np.ndarray  # int32[id]: the lowest merges first
    splits: np.ndarray  # int32[id]: see `Pieces`
    byte_ids: np.ndarray  # int32[byte]
    byte_pairs: np.ndarray  # uint8[first | second << 8]: see `kernels.cuts`
    joined: np.ndarray  # uint8[hash of two characters]: 1 if they may be neighbours in a piece
    classes: np.ndarray  # uint8[code point]
    byte_level: bool
    prefix: int  # 1 if a space goes before every text


def _byte_pairs(classes: np.ndarray | None) -> np.ndarray:
    """The table for GPT-2's pattern; or without `classes`, for SentencePiece before any piece."""
    table = np.full((256, 256), CUT if classes is None else ASK, np.uint8)  # [second, first]
    if classes is not None:
        first, second = classes[None, :128], classes[:128, None]
        plain = table[:128, :128]
        plain[:] = first != second
        plain[:, SPACE] = JOIN
        plain[(first == WHITESPACE) & (second == WHITESPACE)] = ASK
        plain[[*b"stmdrvl"], QUOTE] = ASK
    table[0x80:0xC0] = JOIN  # inside a character
    return table.ravel()


def make_tables(pieces: Pieces) -> Tables:
    ids, scores = np.array(pieces.ids), pieces.scores.copy()
    scores[pieces.byte_ids] = scores[ids].min() - _UNKNOWN_PENALTY
    scores[pieces.byte_ids[0x80:0xC0]] = 0
    bits = scores.view(np.int32)
    classes = np.zeros(sys.maxunicode + 1, np.uint8)
    if pieces.classify:
        classes[:128] = pieces.classify(np.arange(128))
    bounds = np.cumsum([0, *pieces.sizes])
    nodes = 1 << int(bounds[-1] * 1.1 + 1).bit_length()
    tables = Tables(
        trie=np.full(2 * nodes, -1, np.int32),
        root=nodes,
        scores=scores,
        worst=int(min(-1.01 * float(scores.min()), 1e6)) + 2,
        ranks=np.where(bits < 0, bits & 0x7FFFFFFF, ~bits),  # a float's bits sort like the float
        splits=np.empty(0, np.int32) if pieces.splits is None else pieces.splits,
        byte_ids=pieces.byte_ids,
        byte_pairs=_byte_pairs(classes if pieces.classify else None),
        joined=np.zeros(1 << 20, np.uint8),
        classes=classes,
        byte_level=pieces.classify is not None,
        prefix=int(pieces.prefix),
    )
    text = np.frombuffer(pieces.text + bytes(PADDING), np.uint8)
    call("building.add_pieces", tables, text, bounds, ids, len(ids))
    return tables
