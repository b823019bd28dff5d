"""A table of byte pairs settles most places, and leaves the rest to the rule."""

import numpy as np

from lmprep.prep.compiling import inlined, wide
from lmprep.tokenize.compiled.machine import load

JOIN, CUT, ASK = 0, 1, 1 << 8


def pair_table(verdict: int) -> np.ndarray:
    """[second byte, first byte]: `verdict`, except inside a character."""
    table = np.full((256, 256), verdict, np.uint16)
    table[0x80:0xC0] = JOIN
    return table


@inlined
def verdicts(pairs: np.ndarray, text: np.ndarray, start: int) -> tuple[int, int]:
    """A bit for each of 64 places that is a CUT, and for each ASK. Branches would be slower."""
    cuts = asks = 0
    for first in range(0, 64, 8):
        eight = 0
        for offset in range(8):
            eight |= wide(pairs[load(text, start + first + offset - 1) & 0xFFFF]) << offset
        cuts |= (eight & 0xFF) << first
        asks |= eight >> 8 << first
    return cuts, asks
