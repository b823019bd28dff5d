"""Where the words begin inside a run of characters without spaces.

The aim is spaCy's English tokens, on which datatrove's thresholds rest. Marks are peeled from both
ends of the run, and what is left is cut at marks inside it, unless it is irregular or a URL.

`run` holds one integer a character: its code point << 32, its kind, and the bit `CUT`.
"""

import numpy as np

from lmprep.prep.compiling import called, inlined, unsigned, wide
from lmprep.prep.curation.signals.words.characters import (
    BEFORE_STOP,
    CURRENCY,
    DIGIT,
    INFIX,
    LOWER,
    PREFIX,
    QUOTE,
    SUFFIX,
    SYMBOL,
    UPPER,
)
from lmprep.prep.curation.signals.words.irregular import LONGEST, UNIT, WORD, hashed, word_ends

CUT = 1 << 31  # a word begins at this character

_ALPHABETIC = LOWER | UPPER
_ALPHANUMERIC = _ALPHABETIC | DIGIT
_LONGEST_UNIT = 4
_LONGEST_REJOINED = 5
_STOP, _COMMA, _COLON, _HYPHEN, _PLUS, _SLASH, _AT, _UNDERSCORE = map(ord, ".,:-+/@_")
_APOSTROPHES, _ESSES, _ARITHMETIC, _DASHES, _RELATIONS, _PATH_STARTS = (
    tuple(map(ord, marks)) for marks in ("'’", "sS", "+-*^", "-–—~", ":<>=/", "/?#")
)


@inlined
def _point(run: np.ndarray, at: int) -> int:
    return run[unsigned(at)] >> 32


@inlined
def _irregular(run: np.ndarray, start: int, stop: int, table: np.ndarray, kind: int) -> int:
    if stop - start > LONGEST:
        return 0
    value = kind
    for at in range(start, stop):
        value = hashed(value, _point(run, at))
    return word_ends(table, value)


@inlined
def _repeats(run: np.ndarray, first: int, end: int, step: int) -> int:
    """How often the character at `first` stands in a row, going towards `end`."""
    at = first + step
    while at != end and _point(run, at) == _point(run, first):
        at += step
    return abs(at - first)


@inlined
def _prefix_length(run: np.ndarray, start: int, stop: int) -> int:
    if run[unsigned(start)] & PREFIX:
        return 1
    if _point(run, start) == _PLUS:
        return wide(start + 1 == stop or not run[unsigned(start + 1)] & DIGIT)
    stops = _repeats(run, start, stop, wide(1)) if _point(run, start) == _STOP else 0
    return stops if stops > 1 else 0


@inlined
def _suffix_length(run: np.ndarray, start: int, stop: int, table: np.ndarray) -> int:
    last = stop - 1
    if last < start or run[unsigned(last)] & SUFFIX:
        return wide(last >= start)
    if last == start:
        return 0
    before = run[unsigned(last - 1)]
    if _point(run, last) == _STOP:
        if before >> 32 == _STOP:
            return _repeats(run, last, start - 1, wide(-1))
        capitals = last - 2 >= start and before & run[unsigned(last - 2)] & UPPER != 0
        return wide(capitals or before & BEFORE_STOP != 0)
    if before >> 32 in _APOSTROPHES and _point(run, last) in _ESSES:
        return 2
    if before & DIGIT and run[unsigned(last)] & CURRENCY:
        return 1
    for at in range(last, max(start, last - _LONGEST_UNIT), -1):
        if run[unsigned(at - 1)] & DIGIT:
            return stop - at if _irregular(run, at, stop, table, wide(UNIT)) else 0
    return 0


@inlined
def _infix_length(run: np.ndarray, at: int, stop: int) -> int:
    if run[unsigned(at)] & SYMBOL:
        return 1
    if at + 1 == stop:
        return 0
    point, before, after = _point(run, at), run[unsigned(at - 1)], run[unsigned(at + 1)]
    if point == _STOP:
        if after >> 32 == _STOP:
            return _repeats(run, at, stop, wide(1))
        return wide(before & (LOWER | QUOTE) != 0 and after & (UPPER | QUOTE) != 0)
    if point == _COMMA:
        return wide(before & _ALPHABETIC != 0 and after & _ALPHABETIC != 0)
    if not before & _ALPHANUMERIC:
        return 0
    if before & DIGIT and point in _ARITHMETIC and (after & DIGIT or after >> 32 == _HYPHEN):
        return 1
    if point in _DASHES:
        length = _repeats(run, at, min(at + 3, stop - 1), wide(1)) if point == _HYPHEN else 1
        return length if run[unsigned(at + length)] & _ALPHABETIC else 0
    return wide(point in _RELATIONS and after & _ALPHABETIC != 0)


@called
def _is_host_and_path(run: np.ndarray, start: int, stop: int) -> bool:
    at = label = start
    shared = LOWER  # by all characters of the last label
    while at < stop:
        point = _point(run, at)
        if point == _STOP:
            if at == label or _point(run, at - 1) in (_HYPHEN, _UNDERSCORE):
                return False
            label, shared = at + 1, LOWER
        elif run[at] & _ALPHANUMERIC or point > 0xA0:
            shared &= run[at]
        elif at > label and point in (_HYPHEN, _UNDERSCORE):
            shared = 0
        else:
            break
        at += 1
    if label == start or at - label < 2 or not shared:
        return False
    if at + 2 < stop and _point(run, at) == _COLON and run[at + 1] & run[at + 2] & DIGIT:
        at += 1
        while at < stop and run[at] & DIGIT:
            at += 1
    return at == stop or _point(run, at) in _PATH_STARTS


@called
def _is_url(run: np.ndarray, start: int, stop: int) -> bool:
    in_scheme = True
    for at in range(start, stop):
        point = _point(run, at)
        if point == _AT and at > start and _is_host_and_path(run, at + 1, stop):
            return True
        if in_scheme and point == _COLON and start + 2 <= at < stop - 3:
            slashes = _point(run, at + 1) == _SLASH and _point(run, at + 2) == _SLASH
            if slashes and _is_host_and_path(run, at + 3, stop):
                return True
        in_scheme &= run[at] & _ALPHANUMERIC != 0 or point in (_STOP, _HYPHEN, _PLUS, _UNDERSCORE)
    return _is_host_and_path(run, start, stop)


@inlined
def _cut_inside(run: np.ndarray, start: int, stop: int) -> None:
    at, may_be_url = start + 1, True
    while at < stop:
        length = _infix_length(run, at, stop) if run[unsigned(at)] & INFIX else 0
        if length:
            if may_be_url and _is_url(run, start, stop):
                return
            may_be_url = False
            run[unsigned(at)] |= CUT
            run[unsigned(at + length)] |= CUT
        at += max(length, 1)


@inlined
def _peel(run: np.ndarray, stop: int, table: np.ndarray) -> tuple[int, int]:
    """Cut off prefixes and suffixes, in turns. Returns the bounds of the rest."""
    start, word = wide(0), wide(WORD)
    while start < stop:
        inner_start = start + _prefix_length(run, start, stop)
        run[unsigned(inner_start)] |= CUT
        if inner_start > start and _irregular(run, inner_start, stop, table, word):
            return inner_start, stop
        inner_stop = stop - _suffix_length(run, inner_start, stop, table)
        run[unsigned(inner_stop)] |= CUT
        if inner_stop < stop and _irregular(run, start, inner_stop, table, word):
            return start, inner_stop
        both = inner_start > start and inner_stop < stop
        if inner_start == start and inner_stop == stop:
            break
        start, stop = inner_start, inner_stop
        if both and _irregular(run, start, stop, table, word):
            break
    return start, stop


@inlined
def _cut_irregular(run: np.ndarray, start: int, stop: int, ends: int) -> None:
    for at in range(start + 1, stop):
        run[unsigned(at)] = run[unsigned(at)] & ~CUT | (ends >> at - start & 1) * CUT


@inlined
def _rejoin(run: np.ndarray, length: int, table: np.ndarray) -> None:
    """Words that together spell a short irregular one become it: `)` and `:`, or `x` and `.`."""
    start = 0
    while start < length:
        value, found, ends, words = wide(WORD), start + 1, 0, 0
        if run[unsigned(start)] & CUT:
            for stop in range(start + 1, min(start + _LONGEST_REJOINED, length) + 1):
                value = hashed(value, _point(run, stop - 1))
                if run[unsigned(stop)] & CUT:
                    words += 1
                    if words > 1 and word_ends(table, value):
                        found, ends = stop, word_ends(table, value)
            _cut_irregular(run, start, found, ends)
        start = found


@called
def cut_words(run: np.ndarray, length: int, ends: int, table: np.ndarray) -> None:
    """Set `CUT` where each word begins, and at `length`. `ends` is `word_ends` of the whole."""
    run[length] = CUT
    if ends:
        _cut_irregular(run, wide(0), length, ends)
        return
    start, stop = _peel(run, length, table)
    inner_ends = _irregular(run, start, stop, table, wide(WORD))
    if inner_ends:
        _cut_irregular(run, start, stop, inner_ends)
    else:
        _cut_inside(run, start, stop)
    _rejoin(run, length, table)
