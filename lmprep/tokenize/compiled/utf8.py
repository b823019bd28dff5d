"""Characters in UTF-8 that is known to be valid."""

import numpy as np

from lmprep.tokenize.compiled.machine import inlined, unsigned, wide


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
