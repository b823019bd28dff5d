"""Learn a lossless SentencePiece model from passages of text."""

import io
import math
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from lmprep.errors import LmprepError
from lmprep.tokenize.manifest import TokenizerSettings
from lmprep.tokenize.sampling import PASSAGE_BYTES

BUILT_IN = ("<pad>", "<s>", "</s>", "<unk>")
_COVERAGE = 0.9999  # of the sample's characters; rarer ones are left to the byte pieces
# The trainer drops a whole sentence for U+2585, reads U+2581 as a space, and reserves the others.
_NEVER_PIECES = "\0\x1f\u2581\u2585"
_OPTIONS: dict[str, Any] = {
    "pad_id": 0,
    "bos_id": 1,
    "eos_id": 2,
    "unk_id": 3,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "add_dummy_prefix": False,
    "allow_whitespace_only_pieces": True,
    "byte_fallback": True,
    "character_coverage": 1.0,  # `_alphabet` has chosen already
    "max_sentence_length": 2 * PASSAGE_BYTES,
    "hard_vocab_limit": False,
    "num_threads": 8,  # fixed, because unigram scores depend on it
    "minloglevel": 2,
}


def reserved_ids(special: Sequence[str]) -> int:
    return len(BUILT_IN) + len(special) + 256


def default_vocab_size(sample_bytes: int, special: Sequence[str]) -> int:
    """A power of two that grows with the sample: 2,048 for 1 MB, and 32,768 from 31 MB on."""
    size = 1 << min(int(math.log2(sample_bytes ** (2 / 3) / 3 + 1)), 15)
    return max(size, 1 << (reserved_ids(special) + 128).bit_length())


def _alphabet(passages: Sequence[str]) -> str:
    """The characters that deserve a piece, commonest first, the space aside."""
    counts = np.zeros(sys.maxunicode + 1, np.int64)
    for start in range(0, len(passages), 1000):
        text = "".join(passages[start : start + 1000])
        found = np.bincount(np.frombuffer(text.encode("utf-32-le"), np.uint32))
        counts[: len(found)] += found
    counts[list(map(ord, _NEVER_PIECES + " "))] = 0
    order = np.argsort(-counts, kind="stable")
    before = np.cumsum(counts[order]) - counts[order]
    return "".join(map(chr, order[before < _COVERAGE * counts.sum()]))


def _sentences(passages: Sequence[str], alphabet: str) -> Iterator[str]:
    """The stretches between other characters: the trainer cannot be told to keep so few."""
    yield " "  # without a piece of its own, a space would decode as U+2581
    stretch = re.compile(f"[ {re.escape(alphabet)}]+")
    for passage in passages:
        yield from stretch.findall(passage)


def _run_trainer(
    passages: Sequence[str], alphabet: str, size: int, settings: TokenizerSettings
) -> bytes:
    model = io.BytesIO()
    # BPE ignores this, but it is part of the file's bytes.
    pruning: dict[str, Any] = {"seed_sentencepiece_size": max(10 * size, 100_000)}
    if settings.model_type == "unigram":  # fewer rounds are quicker, and compress no worse
        pruning = {"seed_sentencepiece_size": max(4 * size, 100_000), "shrinking_factor": 0.5}
    try:
        SentencePieceTrainer.train(
            sentence_iterator=_sentences(passages, alphabet),
            model_writer=model,
            model_type=settings.model_type,
            vocab_size=size,
            control_symbols=settings.special,
            **_OPTIONS | pruning,
        )
    except (RuntimeError, ValueError) as error:
        raise LmprepError(
            f"SentencePiece cannot train on this sample ({error}); try another --model-type, "
            "--vocab-size or --sample-bytes"
        ) from error
    return model.getvalue()


def learn_model(passages: Sequence[str], size: int, settings: TokenizerSettings) -> bytes:
    """A `.model` of `size` pieces; fewer will do only where the user asked for no size."""
    alphabet = _alphabet(passages)
    room = size - reserved_ids(settings.special) - 1
    # Characters get half of the ids, and more only if longer pieces cannot fill the rest.
    for characters in sorted({min(len(alphabet), limit) for limit in (room // 2, room)}):
        model = _run_trainer(passages, alphabet[:characters], size, settings)
        found = SentencePieceProcessor(model_proto=model).vocab_size()
        if found == size:
            return model
    check_filled(size, found, settings)
    return model


def check_filled(size: int, found: int, settings: TokenizerSettings) -> None:
    if found != size and settings.vocab_size is not None:
        raise LmprepError(
            f"--vocab-size {size} is more than this sample can fill: the largest possible size "
            f"is {found}. Ask for that or less, leave the flag out, or bring more text"
        )
