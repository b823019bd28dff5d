"""How many characters of a text lie in repeated word n-grams.

An n-gram can occur twice only if both of its (n - 1)-grams do, so each n looks at fewer
candidates than the last. Candidates are numbered from 1, since 0 marks an empty slot.
"""

import numpy as np

from lmprep.prep.compiling import inlined, unsigned, wide
from lmprep.prep.curation.signals.words.characters import kernel
from lmprep.prep.curation.signals.words.irregular import hashed
from lmprep.prep.curation.signals.words.splitting import STARTS_LINE, Words, word_length

LONGEST_TOP, LONGEST = 4, 10


def repeated_chars(words: Words, rows: np.ndarray) -> dict[int, np.ndarray]:
    """By n: characters in the commonest n-gram up to `LONGEST_TOP`, and then in all repeats."""
    room = int(np.diff(words.starts)[rows].max(initial=0)) + 2
    slots = np.empty(8 * room, np.uint32)
    chars = np.zeros((len(rows), LONGEST + 1), np.int64)
    keys, work = np.empty(room, np.int64), np.empty((4, room), np.uint32)
    _count_repeats(words.words, words.starts, rows, slots, keys, *work, chars)
    return {n: chars[:, n] for n in range(2, LONGEST + 1)}


@inlined
def _joined(left: int, right: int) -> int:
    return hashed(hashed(left ^ left >> 32, wide(0)), right)


@inlined
def _find_firsts(
    keys: np.ndarray, count: int, slots: np.ndarray, firsts: np.ndarray, tallies: np.ndarray
) -> None:
    """Give each candidate the first one that equals it, and tally them there."""
    bits = 1
    while 1 << bits < 4 * count:
        bits += 1
    mask = (1 << bits) - 1
    for slot in range(mask + 1):
        slots[unsigned(slot)] = 0
    for number in range(1, count + 1):
        key = keys[0] = keys[unsigned(number)]  # so an empty slot ends the search as a match does
        slot = key >> 64 - bits & mask
        while keys[slots[unsigned(slot)]] != key:
            slot = slot + 1 & mask
        found = wide(slots[unsigned(slot)])
        first = found + number * (found == 0)
        slots[unsigned(slot)] = firsts[unsigned(number)] = first
        tallies[unsigned(number)] = 0
        tallies[unsigned(first)] += 1


@inlined
def _commonest_chars(
    n: int, count: int, places: np.ndarray, tallies: np.ndarray, before: np.ndarray
) -> int:
    """The earliest wins a tie, and the spaces between its words count."""
    most, place = 1, 0
    for number in range(1, count + 1):
        if tallies[unsigned(number)] > most:
            most, place = wide(tallies[unsigned(number)]), wide(places[unsigned(number)])
    return most * (wide(before[place + n] - before[place]) + n - 1)


@inlined
def _duplicate_chars(
    n: int, count: int, places: np.ndarray, firsts: np.ndarray, seen: np.ndarray, before: np.ndarray
) -> int:
    """Walk the text, and leap over each n-gram at which the walk has stood before."""
    for number in range(count + 1):
        seen[unsigned(number)] = 0
    chars = resume = 0
    for number in range(1, count + 1):
        place, first = wide(places[unsigned(number)]), firsts[unsigned(number)]
        if place >= resume:
            if seen[first]:
                chars += wide(before[unsigned(place + n)] - before[unsigned(place)])
                resume = place + n
            seen[first] = 1
    return chars


@inlined
def _lengthen(
    keys: np.ndarray, count: int, places: np.ndarray, firsts: np.ndarray, tallies: np.ndarray
) -> int:
    """Join each repeated candidate to a repeated neighbour. Returns how many that gives."""
    kept = wide(0)
    for number in range(1, count):
        this, following = unsigned(number), unsigned(number + 1)
        repeated = min(tallies[firsts[this]], tallies[firsts[following]]) > 1
        adjacent = places[following] - places[this] == 1
        keys[unsigned(kept + 1)] = _joined(keys[this], keys[following])
        places[unsigned(kept + 1)] = places[this]
        kept += repeated & adjacent
    return kept


@kernel
def _count_repeats(
    words: np.ndarray,
    starts: np.ndarray,
    rows: np.ndarray,
    slots: np.ndarray,
    keys: np.ndarray,
    places: np.ndarray,  # of each candidate's first word
    firsts: np.ndarray,
    tallies: np.ndarray,
    before: np.ndarray,  # characters in the words before each
    chars: np.ndarray,
) -> None:
    for result, row in enumerate(rows):
        start, length = starts[row], starts[row + 1] - starts[row]
        before[0], previous = 0, wide(0)
        for at in range(length):
            word = words[unsigned(start + at)] | STARTS_LINE
            before[unsigned(at + 1)] = before[unsigned(at)] + word_length(word)
            keys[unsigned(at)], places[unsigned(at + 1)] = _joined(previous, word), at
            previous = word
        count = length - 1
        for n in range(2, min(length, LONGEST) + 1):
            _find_firsts(keys, count, slots, firsts, tallies)
            if n <= LONGEST_TOP:
                chars[result, n] = _commonest_chars(n, count, places, tallies, before)
            else:
                chars[result, n] = _duplicate_chars(n, count, places, firsts, slots, before)
            count = _lengthen(keys, count, places, firsts, tallies)
