"""A model as arrays: a trie of its pieces, and which characters may be neighbours in a piece."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lmprep.files import hash_file, hash_json
from lmprep.tokenize.compiled.machine import (
    MIX,
    PADDING,
    Pointer,
    entry,
    inlined,
    load,
    load_bytes,
    pointers,
)

_JOIN, _CUT, _ASK = 0, 1, 2  # what two neighbouring bytes say about the place between them
_UNKNOWN_PENALTY = np.float32(10)  # SentencePiece's, below the lowest score


class Tables(NamedTuple):
    byte_pairs: np.ndarray  # uint8[first | second << 8]: _JOIN, _CUT or _ASK
    joined: np.ndarray  # uint8[_pair_hash]: 1 if two characters may be neighbours in a piece
    trie: np.ndarray  # a hash table. [2 * node]: parent << 8 | byte; [2 * node + 1]: id; else -1
    root: int  # the number of other nodes, a power of two
    scores: np.ndarray  # float32[id]; a character's byte pieces add up to the unknown score
    ranks: np.ndarray  # int32[id]: the lowest merges first
    byte_ids: np.ndarray  # int32[byte]
    unigram: bool
    prefix: int  # 1 if a space is put before every text
    # Numba renews cached code only if the entry's own file, or an argument's type, has changed.
    # This array's type is named after the hash of all the files here.
    version: np.ndarray


@inlined
def character_bytes(lead: int) -> int:
    return 1 + (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0)


@inlined
def _pair_hash(text: Pointer, at: int) -> int:
    """20 bits from the characters before and after `at`. A collision only forgoes a cut."""
    start = at - 1
    while text[start] & 0xC0 == 0x80:
        start -= 1
    return load_bytes(text, start, at - start + character_bytes(text[at])) * MIX >> 44 & 0xFFFFF


@inlined
def find_cuts(tables: Tables, text: Pointer, start: int, stop: int, cuts: Pointer) -> int:
    """List the places from `start` to `stop` that no piece can span; return their number."""
    count = 0
    for at in range(start, stop):
        verdict = np.int64(tables.byte_pairs[load(text, at - 1) & 0xFFFF])
        if verdict == _ASK:
            verdict = _CUT - tables.joined[_pair_hash(text, at)]
        cuts[count] = at
        count += verdict  # no branch: it would be mispredicted at nearly every word
    return count


@inlined
def _child_slot(tables: Tables, node: int, byte: int) -> int:
    """The slot that holds that child of `node`, or the free one where it would go."""
    key = node << 8 | byte
    slot = key * MIX >> 36 & tables.root - 1
    while tables.trie[2 * slot] != key and tables.trie[2 * slot] != -1:
        slot = slot + 1 & tables.root - 1
    return slot


@inlined
def walk(tables: Tables, node: int, text: Pointer, start: int, stop: int) -> int:
    """The node that these bytes lead to from `node`; -1 if no piece goes that way."""
    while start < stop and node >= 0:
        node = _child_slot(tables, node, text[start])
        if tables.trie[2 * node] == -1:
            return -1
        start += 1
    return node


@inlined
def piece_at(tables: Tables, node: int) -> int:
    """The id of the piece that ends at `node`, or -1."""
    return np.int64(tables.trie[2 * node + 1]) if node >= 0 else -1


class _Pieces(NamedTuple):
    text: np.ndarray
    bounds: np.ndarray
    ids: np.ndarray


@entry
def _add_pieces(arrays: Tables, pieces: _Pieces) -> None:
    tables, (text, bounds, ids) = pointers(arrays), pointers(pieces)
    for piece in range(len(pieces.ids)):
        node = tables.root
        for at in range(bounds[piece], bounds[piece + 1]):
            parent, node = node, _child_slot(tables, node, text[at])
            tables.trie[2 * node] = parent << 8 | text[at]
            if at > bounds[piece] and text[at] & 0xC0 != 0x80:
                pair = load(text, at - 1) & 0xFFFF
                tables.byte_pairs[pair] = _ASK if pair & 0x8080 else _JOIN
                tables.joined[_pair_hash(text, at)] = 1
        tables.trie[2 * node + 1] = ids[piece]


def make_tables(model: Any) -> Tables:
    """`model` is a ModelProto that `why_not_compiled` accepts."""
    normal, byte = model.SentencePiece.NORMAL, model.SentencePiece.BYTE
    byte_ids = np.empty(256, np.int32)
    all_scores, ids, spellings = [], [], []
    for number, piece in enumerate(model.pieces):
        all_scores.append(piece.score)
        if piece.type == normal:
            ids.append(number)
            # Stock rewrites the spaces of every text; rewriting the pieces once is the same.
            spellings.append(piece.piece.replace("\u2581", " ").encode())
        elif piece.type == byte:
            byte_ids[int(piece.piece[3:5], 16)] = number
    scores = np.array(all_scores, np.float32)
    scores[byte_ids] = scores[ids].min() - _UNKNOWN_PENALTY
    scores[byte_ids[0x80:0xC0]] = 0
    bits = scores.view(np.int32)
    byte_pairs = np.full(1 << 16, _CUT, np.uint8)
    byte_pairs[0x8000:0xC000] = _JOIN  # inside a character
    bounds = np.cumsum([0, *map(len, spellings)])
    nodes = 1 << int(bounds[-1] * 1.1 + 1).bit_length()
    sources = hash_json([hash_file(path) for path in sorted(Path(__file__).parent.glob("*.py"))])
    tables = Tables(
        byte_pairs=byte_pairs,
        joined=np.zeros(1 << 20, np.uint8),
        trie=np.full(2 * nodes, -1, np.int32),
        root=nodes,
        scores=scores,
        ranks=np.where(bits < 0, bits & 0x7FFFFFFF, ~bits),  # a float's bits sort like the float
        byte_ids=byte_ids,
        unigram=model.trainer_spec.model_type == model.trainer_spec.UNIGRAM,
        prefix=int(model.normalizer_spec.add_dummy_prefix),
        version=np.empty(0, [(sources, np.uint8)]),
    )
    text = np.frombuffer(b"".join(spellings) + bytes(PADDING), np.uint8)
    _add_pieces(tables, _Pieces(text, bounds, np.array(ids)))
    return tables
