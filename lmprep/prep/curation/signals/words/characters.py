"""What part each character can play in a word, as bits."""

import functools
from pathlib import Path

import numpy as np
import polars as pl

from lmprep.prep.compiling import inlined, kernels_of, unsigned, wide

kernel = kernels_of(Path(__file__).parent)

# A word inherits the first four from its characters.
LETTER, REAL, NOT_PUNCTUATION, TERMINAL = (1 << bit for bit in range(4))
SPACE, LINE_BREAK, LOWER, UPPER, DIGIT, NUMBER = (1 << bit for bit in range(4, 10))
QUOTE, SYMBOL, CURRENCY, PREFIX, SUFFIX, BEFORE_STOP, INFIX = (1 << bit for bit in range(10, 17))

_LAST = 0x20000  # an ideograph, which stands for all that follow it

_QUOTES = "'\"`´‘’‚,“”„«»「」『』（）〔〕【】《》〈〉\u2329\u232a⟦⟧"
_MARKS = r"…,:;!?¡¿()\[\]{}<>_#*\&·。？！，、；：～।،؛؟۔٪"
_CURRENCIES = "$£¥฿﷼₠-₿"
_NOT_REAL = r"\x00-\x1f\x7f-\x9f[:punct:]\p{STerm}«»´–—’“”„…∶━►、〈〉《》「」【】％（），１：；～"
_CLASSES = {  # each the inside of a regular expression's [...]
    LETTER: r"\p{L}",
    REAL: f"^{_NOT_REAL}",
    NOT_PUNCTUATION: r"^\p{P}",
    TERMINAL: r"\p{STerm}",
    SPACE: r"\s\x1c-\x1f",
    LINE_BREAK: r"\n-\r\x1c-\x1e\x85\u2028\u2029",
    LOWER: r"\p{Ll}\p{Lo}",  # a script without cases counts as both
    UPPER: r"\p{Lu}\p{Lo}",
    DIGIT: "0-9",
    NUMBER: r"\p{N}",
    QUOTE: _QUOTES,
    SYMBOL: r"\p{So}…",
    CURRENCY: _CURRENCIES,
    PREFIX: rf"\p{{So}}{_MARKS}{_QUOTES}{_CURRENCIES}§%=–—",
    SUFFIX: rf"\p{{So}}{_MARKS}{_QUOTES}–—",
    BEFORE_STOP: rf"\p{{Ll}}\p{{Lo}}0-9{_MARKS}{_QUOTES}%²+|\-",
    INFIX: r"\p{So}….,:<>=/+*^~–—\-",
}


@functools.cache
def character_kinds() -> np.ndarray:
    """The bits of each code point."""
    points = np.r_[:0xD800, 0xE000 : _LAST + 1].astype("<u4")  # surrogates are never in a text
    characters = pl.Series(list(points.tobytes().decode("utf-32-le")))
    kinds = np.zeros(_LAST + 1, np.uint32)
    for bit, members in _CLASSES.items():
        kinds[points[characters.str.contains(f"[{members}]").to_numpy()]] |= bit
    return kinds


@inlined
def read_character(text: np.ndarray, at: int, kinds: np.ndarray) -> tuple[int, int, int]:
    """The code point at `at` in valid UTF-8, its bits, and where the next one starts."""
    point = wide(text[unsigned(at)])
    if point < 0x80:
        return point, wide(kinds[unsigned(point)]), at + 1
    size = 2 + (point >= 0xE0) + (point >= 0xF0)
    point &= 0x7F >> size
    for offset in range(1, size):
        point = point << 6 | text[unsigned(at + offset)] & 0x3F
    return point, wide(kinds[unsigned(min(point, _LAST))]), at + size
