"""Hand a SentencePiece model to the compiled encoder, if that is known to equal the library."""

from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa

from lmprep.prep.texts import each_text
from lmprep.tokenize.compiled.pieces import (
    MAX_BYTES,
    MAX_UNIGRAM_PIECE_BYTES,
    Bpe,
    Obstacle,
    Pieces,
    Prepared,
    Spellings,
    Unigram,
    first_obstacle,
)
from lmprep.tokenize.rewriting import SPACE_MARK, unchanged, with_prefix
from lmprep.tokenize.spelling import halves


def is_lossless(model: Any) -> bool:
    """Whether the model's settings keep every byte of a text."""
    normalizer = model.normalizer_spec
    return bool(
        model.trainer_spec.byte_fallback
        and not normalizer.precompiled_charsmap
        and not normalizer.remove_extra_whitespaces
    )


def model_pieces(model: Any, library: Any) -> Pieces | Obstacle:
    trainer, normalizer, kinds = model.trainer_spec, model.normalizer_spec, model.SentencePiece
    texts, all_scores, all_types = zip(
        *map(attrgetter("piece", "score", "type"), model.pieces), strict=True
    )
    scores, types = np.array(all_scores, np.float32), np.array(all_types)
    unigram, lossless = trainer.model_type == trainer.UNIGRAM, is_lossless(model)
    # The library rewrites the spaces of every text; rewriting the pieces once is the same.
    space = " " if lossless else SPACE_MARK

    def ids_of(kind: int) -> dict[str, int]:
        return {
            texts[n].replace(SPACE_MARK, space): n for n in np.flatnonzero(types == kind).tolist()
        }

    normal, user_defined = ids_of(kinds.NORMAL), ids_of(kinds.USER_DEFINED)
    spelled = [b""] * len(texts)
    for text, number in normal.items():
        spelled[number] = text.encode()
    spellings = Spellings.of(spelled)
    present = {
        Obstacle.MODEL: not unigram and trainer.model_type != trainer.BPE,
        Obstacle.NO_BYTES: not trainer.byte_fallback,
        Obstacle.PIECE_TYPES: kinds.UNUSED in types or (unigram and user_defined),
        Obstacle.SPACES: (
            space not in normal
            or " " in "".join(texts)
            or not normalizer.escape_whitespaces
            or (normalizer.add_dummy_prefix and trainer.treat_whitespace_as_suffix)
        ),
        Obstacle.CHARACTERS: not unigram and not normal.keys() >= set("".join(normal)),
        Obstacle.SCORES: unigram and scores.max() > 0,
        Obstacle.SIZE: len(spellings.data) > MAX_BYTES
        or (unigram and max(map(len, spelled)) > MAX_UNIGRAM_PIECE_BYTES),
    }
    if obstacle := first_obstacle(present):
        return obstacle
    prepare = with_prefix if normalizer.add_dummy_prefix else unchanged
    return Pieces(
        spellings=spellings,
        byte_ids=np.array([n for _, n in sorted(ids_of(kinds.BYTE).items())], np.int32),
        model=Unigram(scores) if unigram else _bpe(normal, scores),
        prepare=prepare if lossless else partial(_normalised, library),
        added=[{text.encode(): number for text, number in user_defined.items()}],
    )


def _bpe(ids: dict[str, int], scores: np.ndarray) -> Bpe:
    """SentencePiece joins any two neighbours that spell a piece, the best piece first."""
    found: list[int] = []
    for piece, number in ids.items():
        for left, right in halves(piece, ids):
            found += ids[left], ids[right], number
    merges = np.array(found, np.int32).reshape(-1, 3).T
    _, ranks = np.unique(-scores, return_inverse=True)
    characters = {piece: number for piece, number in ids.items() if len(piece) == 1}
    return Bpe(np.vstack([merges, ranks[merges[2]]], dtype=np.int32), characters)


def _normalised(library: Any, texts: pa.Array) -> Prepared:
    normalised = [library.normalize(bytes(text)) for text in each_text(texts)]
    return unchanged(pa.array(normalised, pa.large_binary()))
