"""One chunk by the unigram model: the best path, in the very float32 steps of SentencePiece.

Those steps add to a score that runs through the whole text, and their rounding breaks ties such
as "--" + "-" against "-" + "--". So a chunk's path can depend on the score before it. Each cached
path therefore has a `limit`, and is used only while the score is smaller in size than that.
"""

from typing import NamedTuple

import numpy as np

from lmprep.prep.compiling import called, inlined, unsigned, wide
from lmprep.tokenize.compiled.batch import RING, Work
from lmprep.tokenize.compiled.machine import load, load_bytes, store
from lmprep.tokenize.compiled.pieces import Pieces, Unigram
from lmprep.tokenize.compiled.trie import make_trie, piece_at, prefetch_nodes, root, walk
from lmprep.tokenize.compiled.utf8 import character_bytes, previous

RESET = 100_000  # SentencePiece's score starts again from 0 once it passes this
_SPACE_MARK = 0x8196E2  # U+2581 in UTF-8
_UNKNOWN_PENALTY = np.float32(10)  # SentencePiece's, below the lowest score


class UnigramTables(NamedTuple):
    trie: np.ndarray
    scores: np.ndarray  # float32[id]; a character's byte pieces add up to the unknown score
    worst: int  # more than the running score can grow by one byte of ids
    sizes: np.ndarray  # int32[id]: its bytes of text
    byte_ids: np.ndarray  # int32[byte]
    id_bytes: int


def make_unigram_tables(pieces: Pieces, model: Unigram, id_bytes: int) -> UnigramTables:
    scores, sizes = model.scores.copy(), np.diff(pieces.spellings.bounds).astype(np.int32)
    scores[pieces.byte_ids] = scores[sizes > 0].min() - _UNKNOWN_PENALTY
    scores[pieces.byte_ids[0x80:0xC0]] = 0
    return UnigramTables(
        trie=make_trie(pieces.spellings, np.arange(len(sizes))),
        scores=scores,
        worst=int(min(-1.01 * float(scores.min()), 1e6)) // id_bytes + 2,
        sizes=sizes,
        byte_ids=pieces.byte_ids,
        id_bytes=id_bytes,
    )


@inlined
def _slot(place: int) -> int:
    """`best` holds the two best scores at each of the latest places, from this index on."""
    return 2 * (place & RING - 1)


@inlined
def _clear(best: np.ndarray, start: int, stop: int) -> None:
    for place in range(start, stop):
        best[_slot(place)] = best[_slot(place) + 1] = -np.inf


@inlined
def _propose(work: Work, stop: int, piece: int, total: np.float32) -> None:
    """`symbols` holds the last piece of the best path to each place; -1 for an unknown one."""
    best, slot = work.best, _slot(stop)
    best[slot + 1] = max(best[slot + 1], min(best[slot], total))
    if total > best[slot]:
        best[slot], work.symbols[unsigned(stop)] = total, piece


@inlined
def _search(tables: UnigramTables, work: Work, start: int, size: int, score: np.float32) -> float:
    """Fill `best` and `symbols`; return the size of the lowest score, infinite after a reset."""
    trie, text, best = tables.trie, work.text, work.best
    prefetch_nodes(trie, text, start, size)
    _clear(best, wide(0), min(size + 1, RING))
    best[0], place, frontier, lowest = score, wide(0), wide(0), score
    while place < size:
        score = best[_slot(place)]
        if abs(score) > RESET:
            for ahead in range(place, frontier + 1):
                best[_slot(ahead)] -= score
            score, lowest = np.float32(0), np.float32(-np.inf)
        after = place + character_bytes(text[start + place])
        node, stop, known = root(trie), place, False
        while stop < size and node >= 0:
            node, stop = walk(trie, node, text, start + stop, start + stop + 1), stop + 1
            piece = piece_at(trie, node)
            if piece >= 0:
                total = score + tables.scores[piece]
                _propose(work, stop, piece, total)
                known, lowest = known or stop == after, min(lowest, total)
        if not known:
            total = score + tables.scores[tables.byte_ids[0]]
            lowest = min(lowest, total)
            if load_bytes(text, start + place, after - place) == _SPACE_MARK:
                total, lowest = np.float32(0), np.float32(-np.inf)  # `encode` cuts the text here
            _propose(work, after, wide(-1), total)
        _clear(best, place + RING, min(after + RING, size + 1))
        place, frontier = after, max(frontier, stop)
    return -np.float64(lowest)


@inlined
def _write_path(tables: UnigramTables, work: Work, start: int, size: int, at: int) -> int:
    place = wide(0)
    while place < size:
        piece = wide(work.symbols[place])
        for _ in range(1 if piece >= 0 else character_bytes(work.text[start + place])):
            byte_id = wide(tables.byte_ids[work.text[start + place]])
            store(work.ids, at, piece if piece >= 0 else byte_id)
            at, place = at + tables.id_bytes, place + (tables.sizes[piece] if piece >= 0 else 1)
    return at


@called
def best_path(
    tables: UnigramTables, work: Work, start: int, size: int, at: int, score: np.float32
) -> tuple[int, np.float32, int]:
    """Write the ids from `at` on; return the next place, the new score and the path's limit.

    From score 0, the limit holds for any other score. An addition errs by at most 2**-24 of its
    result, so a path survives if each of its steps leads by `size` such errors, for both rivals,
    in this search and in the other one. From a negative score, it holds within `rounding_class`.
    It means nothing for a chunk that is longer than the ring, but such a chunk is not cached.
    """
    depth = _search(tables, work, start, size, score)
    symbols, best, place, lead = work.symbols, work.best, size, np.inf
    piece = symbols[size]
    while place:  # each piece of the path moves from its end to its start
        lead = min(lead, np.float64(best[_slot(place)]) - best[_slot(place) + 1])
        if piece >= 0:
            place -= tables.sizes[piece]
        else:
            place = previous(work.text, start + place) - start
        piece, symbols[place] = symbols[place], piece
    at = _write_path(tables, work, start, size, at)
    if score == 0:
        limit = min(lead * 2.0**23 / size - depth, RESET) - depth - 2
    else:
        exponent = rounding_class(score) >> 1 & 0xFF
        limit = min(1 << max(0, min(exponent - 126, 20)), RESET) - (depth + score) - 1
    return at, best[_slot(size)], int(limit) if limit > 0 else 0


@inlined
def rounding_class(score: np.float32) -> int:
    """A score's sign, exponent and last bit.

    Scores that share them differ by an even number of units in the last place. Adding the same
    terms to each rounds the same way, for as long as the sums keep that exponent.
    """
    bits = wide(np.float32(score).view(np.uint32))
    return bits >> 23 << 1 | bits & 1


@inlined
def replay(
    tables: UnigramTables, ids: np.ndarray, start: int, stop: int, score: np.float32
) -> np.float32:
    """The score after the ids between these bytes."""
    mask = (1 << 8 * tables.id_bytes) - 1
    while start < stop:
        score += tables.scores[unsigned(load(ids, start) & mask)]
        start += tables.id_bytes
    return score
