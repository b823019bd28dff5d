"""A seeded sample of a corpus's training text, in which every source takes part."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import xxhash

from lmprep.prep.corpus import Part, read_part
from lmprep.prep.texts import text_buffers
from lmprep.progress import progress

PASSAGE_BYTES = 2048  # the unit drawn, so that one huge document cannot fill the sample
_SPREAD = 20  # a source's sample is drawn from parts that hold this many times as much text,
_MIN_READ_BYTES = 250_000_000  # and at least this much, if the source has it
_WORD_START = re.compile(rb"(?<! ) ")
_CHARACTER_START = re.compile(rb"[^\x80-\xbf]|\Z")


def quotas(sizes: Mapping[str, int], budget: int) -> dict[str, int]:
    """Shares of `budget` by the square root of size, so that a small source has a say.

    What a source is too small to fill goes to the larger ones.
    """
    shares = {}
    weight_left = sum(map(math.isqrt, sizes.values()))
    for source in sorted(sizes, key=lambda source: (sizes[source], source)):
        weight = math.isqrt(sizes[source])
        shares[source] = min(sizes[source], max(1, budget * weight // max(weight_left, 1)))
        budget, weight_left = budget - shares[source], weight_left - weight
    return {source: shares[source] for source in sorted(sizes)}


def _parts_to_read(parts: list[Part], quota: int, random: np.random.PCG64) -> list[Part]:
    """Enough parts for a varied sample, so that the time does not grow with the corpus."""
    chosen, wanted = [], max(_SPREAD * quota, _MIN_READ_BYTES)
    for number in np.argsort(random.random_raw(len(parts))):
        if wanted > 0:
            chosen.append(parts[number])
            wanted -= parts[number].text_bytes
    return chosen


def _passage(document: memoryview, number: int) -> str:
    def edge(offset: int) -> int:
        """The next start of a word, or failing that of a character."""
        if not 0 < offset < len(document):
            return min(offset, len(document))
        match = _WORD_START.search(document, offset, offset + 64)
        match = match or _CHARACTER_START.search(document, offset)
        assert match
        return match.start()

    start = number * PASSAGE_BYTES
    return str(document[edge(start) : edge(start + PASSAGE_BYTES)], "utf-8")


def _draw(data: np.ndarray, bounds: np.ndarray, rate: float, random: np.random.PCG64) -> list[str]:
    """Each passage of these documents, with probability `rate`."""
    firsts = np.append(0, np.cumsum(-(-np.diff(bounds) // PASSAGE_BYTES)))
    # NumPy promises that the raw stream of a bit generator never changes.
    drawn = np.flatnonzero(random.random_raw(firsts[-1]) >> 11 < rate * 2**53)
    documents = np.searchsorted(firsts, drawn, side="right") - 1
    return [
        _passage(data[bounds[document] : bounds[document + 1]].data, int(number))
        for document, number in zip(documents, drawn - firsts[documents], strict=True)
    ]


def draw_sample(folder: Path, parts: list[Part], budget: int) -> dict[str, list[str]]:
    """Passages of about `budget` bytes in all, by source; the same on every run."""
    by_source = defaultdict(list)
    for part in parts:
        by_source[part.source].append(part)
    sizes = {source: sum(part.text_bytes for part in own) for source, own in by_source.items()}
    shares = quotas(sizes, budget)
    randoms = {name: np.random.PCG64(xxhash.xxh3_64_intdigest(name.encode())) for name in shares}
    chosen = {name: _parts_to_read(by_source[name], shares[name], randoms[name]) for name in shares}
    held = {source: sum(part.text_bytes for part in own) for source, own in chosen.items()}
    sample: dict[str, list[str]] = {source: [] for source in shares}
    with progress("Sampling", sum(held.values()), "bytes") as advance:
        for source, passages in sample.items():
            for part in chosen[source]:
                for batch in read_part(folder, part, columns=["text"]):
                    data, bounds = text_buffers(batch["text"])
                    passages += _draw(data, bounds, shares[source] / held[source], randoms[source])
                    advance(len(data))
            if not passages:
                batch = next(read_part(folder, chosen[source][0], columns=["text"]))
                passages.append(_passage(memoryview(batch["text"][0].as_py().encode()), 0))
    return sample
