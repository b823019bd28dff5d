"""How much of a corpus's text a tokenizer loses, measured on a sample."""

import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa

from lmprep.errors import LmprepError, listed
from lmprep.prep.corpus import Part
from lmprep.tokenize.base import Tokenizer
from lmprep.tokenize.sampling import draw_sample

MAX_LOST_SHARE = 0.001
_SAMPLE_BYTES = 1_000_000
_SAMPLE_BYTES_A_SOURCE = 100_000


def _characters(text: str) -> Counter[str]:
    return Counter(unicodedata.normalize("NFKC", text))


def _round_trip(tokenizer: Tokenizer, texts: list[str]) -> list[str]:
    ids, lengths = tokenizer.encode_documents(pa.array(texts, pa.large_string()), bos=False)
    documents = np.split(ids, np.cumsum(lengths))[:-1]
    return [tokenizer.decode(document[:-1]) for document in documents]


def measure_lost_text(
    corpus: Path, parts: list[Part], tokenizer: Tokenizer, allow_lossy: bool
) -> dict[str, float]:
    """The share of characters that decoding does not give back, for each source that loses any."""
    if tokenizer.keeps_every_byte():  # then no sample is needed
        return {}
    budget = max(_SAMPLE_BYTES, _SAMPLE_BYTES_A_SOURCE * len({part.source for part in parts}))
    shares, refused = {}, []
    for source, passages in draw_sample(corpus, parts, budget).items():
        lost, total = Counter[str](), 0
        texts = [passage.strip(" ") for passage in passages]  # they are cut at spaces
        for text, decoded in zip(texts, _round_trip(tokenizer, texts), strict=True):
            given = _characters(text)
            lost += given - _characters(decoded)
            total += given.total()
        if not lost:
            continue
        shares[source] = lost.total() / total
        if shares[source] > MAX_LOST_SHARE:
            commonest = ", ".join(repr(character) for character, _ in lost.most_common(5))
            refused.append(f"{source}: {shares[source]:.2%} of {total:,}, such as {commonest}")
    if refused and not allow_lossy:
        raise LmprepError(
            f"this tokenizer loses characters of {corpus}, in a sample of each source:"
            f"{listed(refused)}\nTrain one that keeps them with `lmprep tokenize`, or pass "
            "--allow-lossy"
        )
    return shares
