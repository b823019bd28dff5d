"""A tokenizer as the compiled encoder takes it, or what keeps it from the encoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

import numpy as np
import pyarrow as pa

from lmprep.tokenize.compiled.batch import Text

MAX_BYTES = 3_500_000  # of all spellings: a trie key is a node and a byte in 31 bits
MAX_UNIGRAM_PIECE_BYTES = 4000

# The texts as the model gets them, and for each whether a space goes before it.
Prepared = tuple[pa.Array, np.ndarray]


class Rule(Protocol):
    def cut(self, text: Text) -> None:
        """Set more bits in `text.cuts`."""


class Obstacle(Enum):
    """Why a tokenizer runs in its own library. Each value follows the words "this tokenizer"."""

    MODEL = "is neither BPE nor SentencePiece's unigram"
    NO_BYTES = "is not byte-level and has no byte fallback"
    NORMALISER = "normalises text in another way than NFC"
    SPLITTER = "has a pre-tokenizer that the compiled encoder lacks"
    PATTERN = "splits text by a regular expression that the compiled encoder cannot read"
    SPACES = "writes spaces in an unusual way"
    AFFIXES = "marks the start or the end of words"
    MERGES = "merges in an unusual way"
    ADDED_TOKENS = "matches added tokens in an unusual way"
    IDS = "gives two tokens one id"
    PIECE_TYPES = "has unused pieces, or user-defined pieces in a unigram model"
    CHARACTERS = "has a piece with a character that is no piece"
    SCORES = "has scores above 0"
    SIZE = "is too large"


def first_obstacle(present: dict[Obstacle, object]) -> Obstacle | None:
    return next((obstacle for obstacle, found in present.items() if found), None)


@dataclass(frozen=True)
class Spellings:
    """The bytes of each id, back to back; none for an id that text cannot give."""

    data: bytes
    bounds: np.ndarray  # int64[ids + 1]

    @classmethod
    def of(cls, spellings: Sequence[bytes]) -> "Spellings":
        return cls(b"".join(spellings), np.cumsum([0, *map(len, spellings)]))


@dataclass(frozen=True)
class Bpe:
    merges: np.ndarray  # int32[4, merges]: left id, right id, joined id, rank (the lowest first)
    characters: dict[str, int] | None = None  # the ids that merging starts from; None for bytes
    whole_chunks: bool = False  # a chunk that spells a piece is that piece, whatever the merges


@dataclass(frozen=True)
class Unigram:
    scores: np.ndarray  # float32[id]


@dataclass(frozen=True)
class Pieces:
    spellings: Spellings
    byte_ids: np.ndarray  # int32[256]; -1 for a byte that the tokenizer drops
    model: Bpe | Unigram
    prepare: Callable[[pa.Array], Prepared]
    # Ids by spelling, of tokens that are cut out first. Each group is sought where the last left.
    added: Sequence[dict[bytes, int]] = ()
    rules: Sequence[Rule] = ()  # each splits what the last left
