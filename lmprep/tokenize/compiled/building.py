"""From `Pieces` to `Tables`."""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lmprep.files import hash_file, hash_json
from lmprep.tokenize.compiled.cuts import ASK, JOIN, byte_pairs, pair_hash
from lmprep.tokenize.compiled.machine import PADDING, entry, load, pointers
from lmprep.tokenize.compiled.pieces import Pieces
from lmprep.tokenize.compiled.tables import Tables, child_slot

_UNKNOWN_PENALTY = np.float32(10)  # SentencePiece's, below the lowest score


class _Spellings(NamedTuple):
    text: np.ndarray
    bounds: np.ndarray
    ids: np.ndarray


@entry
def _add_pieces(arrays: Tables, spellings: _Spellings) -> None:
    tables, (text, bounds, ids) = pointers(arrays), pointers(spellings)
    for piece in range(len(spellings.ids)):
        node = tables.root
        for at in range(bounds[piece], bounds[piece + 1]):
            parent, node = node, child_slot(tables, node, text[at])
            tables.trie[2 * node] = parent << 8 | text[at]
            if not tables.byte_level and at > bounds[piece] and text[at] & 0xC0 != 0x80:
                pair = load(text, at - 1) & 0xFFFF
                tables.byte_pairs[pair] = ASK if pair & 0x8080 else JOIN
                tables.joined[pair_hash(text, at)] = 1
        tables.trie[2 * node + 1] = ids[piece]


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
    sources = hash_json([hash_file(path) for path in sorted(Path(__file__).parent.glob("*.py"))])
    tables = Tables(
        trie=np.full(2 * nodes, -1, np.int32),
        root=nodes,
        scores=scores,
        worst=int(min(-1.01 * float(scores.min()), 1e6)) + 2,
        ranks=np.where(bits < 0, bits & 0x7FFFFFFF, ~bits),  # a float's bits sort like the float
        splits=np.empty(0, np.int32) if pieces.splits is None else pieces.splits,
        byte_ids=pieces.byte_ids,
        byte_pairs=byte_pairs(classes if pieces.classify else None),
        joined=np.zeros(1 << 20, np.uint8),
        classes=classes,
        byte_level=pieces.classify is not None,
        prefix=int(pieces.prefix),
        version=np.empty(0, [(sources, np.uint8)]),
    )
    text = np.frombuffer(pieces.text + bytes(PADDING), np.uint8)
    _add_pieces(tables, _Spellings(text, bounds, ids))
    return tables
