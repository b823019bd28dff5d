"""One chunk by the unigram model: the best path, in the very float32 steps of SentencePiece.

Those steps add to a score that runs through the whole text, and their rounding breaks ties such
as "--" + "-" against "-" + "--". So a chunk's path can depend on the score before it. Each cached
path therefore has a `limit`, and is used only while the score is smaller in size than that.
"""

import numpy as np

from lmprep.tokenize.compiled.batch import Work
from lmprep.tokenize.compiled.machine import called, inlined, load, load_bytes, unsigned, wide
from lmprep.tokenize.compiled.tables import Tables, put_piece
from lmprep.tokenize.compiled.trie import piece_at, prefetch_nodes, root, walk
from lmprep.tokenize.compiled.utf8 import character_bytes

RESET = 100_000  # SentencePiece's score starts again from 0 once it passes this
_SPACE_MARK = 0x8196E2  # U+2581 in UTF-8


@inlined
def _propose(work: Work, place: int, stop: int, piece: int, total: np.float32) -> None:
    """`best` holds the two best scores at each place, and `links` the winning last step."""
    best = work.best[2 * stop]
    work.best[2 * stop + 1] = max(work.best[2 * stop + 1], min(best, total))
    if total > best:
        work.best[2 * stop] = total
        work.links[3 * stop], work.links[3 * stop + 1] = piece, place


@inlined
def _search(tables: Tables, work: Work, start: int, size: int, score: np.float32) -> float:
    """Fill `best` and `links`; return the size of the lowest score met, infinite after a reset."""
    trie, text, best = tables.trie, work.text, work.best
    prefetch_nodes(trie, text, start, size)
    for index in range(2 * size + 2):
        best[index] = -np.inf
    best[0], place, frontier, lowest = score, wide(0), wide(0), score
    while place < size:
        score = best[2 * place]
        if abs(score) > RESET:
            for ahead in range(place, frontier + 1):
                best[2 * ahead] -= score
            score, lowest = np.float32(0), np.float32(-np.inf)
        after = place + character_bytes(text[start + place])
        node, stop, known = root(trie), place, False
        while stop < size and node >= 0:
            node, stop = walk(trie, node, text, start + stop, start + stop + 1), stop + 1
            piece = piece_at(trie, node)
            if piece >= 0:
                total = score + tables.scores[piece]
                _propose(work, place, stop, piece, total)
                known, lowest = known or stop == after, min(lowest, total)
        if not known:
            total = score + tables.scores[tables.byte_ids[0]]
            lowest = min(lowest, total)
            if load_bytes(text, start + place, after - place) == _SPACE_MARK:
                total, lowest = np.float32(0), np.float32(-np.inf)  # `encode` cuts the text here
            _propose(work, place, after, wide(-1), total)
        place, frontier = after, max(frontier, stop)
    return -np.float64(lowest)


@called
def best_path(
    tables: Tables, work: Work, start: int, size: int, at: int, score: np.float32
) -> tuple[int, np.float32, int]:
    """Write the ids from `at` on; return the next place, the new score and the path's limit.

    From score 0, the limit holds for any other score. An addition errs by at most 2**-24 of its
    result, so a path survives if each of its steps leads by `size` such errors, for both rivals,
    in this search and in the other one. From a negative score, it holds within `rounding_class`.
    """
    depth = _search(tables, work, start, size, score)
    links, best, place, lead = work.links, work.best, size, np.inf
    while place:
        lead = min(lead, np.float64(best[2 * place]) - best[2 * place + 1])
        links[3 * links[3 * place + 1] + 2], place = place, links[3 * place + 1]
    while place < size:
        stop = links[3 * place + 2]
        at = put_piece(tables, work, wide(links[3 * stop]), start + place, start + stop, at)
        place = stop
    if score == 0:
        limit = min(lead * 2.0**23 / size - depth, RESET) - depth - 2
    else:
        exponent = rounding_class(score) >> 1 & 0xFF
        limit = min(1 << max(0, min(exponent - 126, 20)), RESET) - (depth + score) - 1
    return at, best[2 * size], int(limit) if limit > 0 else 0


@inlined
def rounding_class(score: np.float32) -> int:
    """A score's sign, exponent and last bit.

    Scores that share them differ by an even number of units in the last place. Adding the same
    terms to each rounds the same way, for as long as the sums keep that exponent.
    """
    bits = wide(np.float32(score).view(np.uint32))
    return bits >> 23 << 1 | bits & 1


@inlined
def replay(tables: Tables, ids: np.ndarray, start: int, stop: int, score: np.float32) -> np.float32:
    """The score after the ids between these bytes."""
    mask = (1 << 8 * tables.id_bytes) - 1
    while start < stop:
        score += tables.scores[unsigned(load(ids, start) & mask)]
        start += tables.id_bytes
    return score
