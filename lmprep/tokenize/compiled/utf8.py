"""Characters in UTF-8 that is known to be valid."""

import numpy as np

from lmprep.prep.compiling import inlined, unsigned, wide
from lmprep.tokenize.compiled.machine import kernel, load

EACH_BYTE = 0x0101010101010101


@inlined
def character_bytes(lead: int) -> int:
    return 1 + (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0)


@inlined
def previous(text: np.ndarray, at: int) -> int:
    """Where the character before `at` starts."""
    start = at - 1
    while text[unsigned(start)] & 0xC0 == 0x80:
        start -= 1
    return start


@inlined
def code_point(text: np.ndarray, at: int) -> int:
    lead = text[unsigned(at)]
    point, size = wide(lead), character_bytes(lead)
    if size > 1:
        point &= 0x7F >> size
        for offset in range(1, size):
            point = point << 6 | text[unsigned(at + offset)] & 0x3F
    return point


def find_unlisted(
    listed: np.ndarray, text: np.ndarray, bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The code points beyond ASCII that are 0 in `listed`, and the documents that have them."""
    text = text.view()
    text.flags.writeable = False  # as Arrow's arrays are; numba would compile for both kinds
    points, documents = np.zeros(len(listed), bool), np.zeros(len(bounds) - 1, bool)
    _find_unlisted(listed, text, bounds, points, documents)
    return np.flatnonzero(points), np.flatnonzero(documents)


@kernel
def _find_unlisted(
    listed: np.ndarray, text: np.ndarray, bounds: np.ndarray, points: np.ndarray, found: np.ndarray
) -> None:
    for document in range(len(found)):
        at, stop = bounds[document], bounds[document + 1]
        while at < stop:
            if at + 16 <= stop and not (load(text, at) | load(text, at + 8)) >> 7 & EACH_BYTE:
                at += 16
                continue
            end = min(at + 16, stop)
            while at < end:
                point = code_point(text, at)
                if point >= 0x80 and not listed[unsigned(point)]:
                    points[point] = found[document] = True
                at += character_bytes(text[unsigned(at)])
