"""Cut text by a pattern: spell it as symbols, and run the pattern's two `automata` over those."""

import sys
import threading

import numpy as np

from lmprep.errors import LmprepError
from lmprep.prep.compiling import inlined, unsigned, wide
from lmprep.tokenize.compiled.batch import Text, room
from lmprep.tokenize.compiled.cutting.automata import (
    KIND,
    KIND_AFTER_CUT,
    Automata,
    make_automata,
)
from lmprep.tokenize.compiled.cutting.patterns import Pattern
from lmprep.tokenize.compiled.machine import kernel, load, store, trailing_zeros, without_lowest
from lmprep.tokenize.compiled.utf8 import EACH_BYTE, code_point, find_unlisted

_LANE_BYTES = 4160  # no power of two, or the lanes would compete for places in the CPU's cache
# Times this, the lowest bits of eight bytes stand in the top byte.
_GATHER = np.uint64(0x0102040810204080)


class PatternRule:
    """The library is asked about each character when it is first met."""

    def __init__(self, pattern: Pattern) -> None:
        self._pattern = pattern
        self._symbols = np.zeros(sys.maxunicode + 1, np.uint8)  # by code point; 0 if not yet met
        self._kinds: dict[int, int] = {}  # by the atoms that they match
        self._lock = threading.Lock()
        self.automata: Automata | None = None
        self._learn(np.arange(128))

    def _learn(self, points: np.ndarray) -> None:
        characters, known = "".join(map(chr, points.tolist())), len(self._kinds)
        atoms = dict.fromkeys(characters, 0)
        for number, members in enumerate(self._pattern.atoms):
            for character in members(characters):
                atoms[character] |= 1 << number
        kinds = [self._kinds.setdefault(found, len(self._kinds)) for found in atoms.values()]
        self._symbols[points] = KIND + np.array(kinds)
        if len(self._kinds) > known:
            ascii_kinds = self._symbols[:128] - KIND
            self.automata = make_automata(self._pattern, list(self._kinds), ascii_kinds)

    def cut(self, text: Text) -> None:
        points, _ = find_unlisted(self._symbols, text.data, np.array([0, len(text.data)]))
        with self._lock:
            if len(points):
                self._learn(points)
            automata = self.automata
        if automata is None:
            raise LmprepError(
                "the tokenizer's pattern tells too many kinds of character apart; simplify it"
            )
        symbols, states = room("symbols", len(text.data)), room("states", len(text.data))
        _spell(self._symbols, text.data, text.cuts, symbols)
        _cut(automata, symbols, states, text.cuts)


@kernel
def _spell(by_point: np.ndarray, text: np.ndarray, cuts: np.ndarray, symbols: np.ndarray) -> None:
    for start in range(0, len(text), 8):
        word = load(text, start)
        beyond = word >> 7 & EACH_BYTE
        store(symbols, start, word & ~(beyond * 0x7F))  # which leaves INSIDE of those
        leads = beyond & word >> 6
        while leads:
            at = start + (trailing_zeros(leads) >> 3)
            symbols[unsigned(at)] = by_point[unsigned(code_point(text, at))]
            leads = without_lowest(leads)
    for index in range(len(cuts)):
        bits = cuts[index]
        while bits:
            at = 64 * index + trailing_zeros(bits)
            symbol = by_point[unsigned(code_point(text, at))]
            symbols[unsigned(at)] = symbol + KIND_AFTER_CUT - KIND
            bits = without_lowest(bits)


@inlined
def _step(table: np.ndarray, symbols: np.ndarray, states: np.ndarray, state: int, at: int) -> int:
    states[unsigned(at)] = state = wide(table[unsigned(state << 8 | symbols[unsigned(at)])])
    return state


@inlined
def _run(table: np.ndarray, symbols: np.ndarray, states: np.ndarray, first: int, way: int) -> None:
    """Write the state after each symbol from `first` on, going up or down as `way` says.

    A look-up must wait for the one before it, so eight lanes run side by side. Each starts from
    a guess, and is then corrected until it agrees with what the guess gave.
    """
    lane, state = way * _LANE_BYTES, wide(0)
    blocks_end = first + len(symbols) // (8 * _LANE_BYTES) * 8 * lane
    for block in range(first, blocks_end, 8 * lane):
        a = b = c = d = e = f = g = h = wide(0)
        for at in range(block, block + lane, way):
            a = _step(table, symbols, states, a, at)
            b = _step(table, symbols, states, b, at + lane)
            c = _step(table, symbols, states, c, at + 2 * lane)
            d = _step(table, symbols, states, d, at + 3 * lane)
            e = _step(table, symbols, states, e, at + 4 * lane)
            f = _step(table, symbols, states, f, at + 5 * lane)
            g = _step(table, symbols, states, g, at + 6 * lane)
            h = _step(table, symbols, states, h, at + 7 * lane)
        for start in range(block, block + 8 * lane, lane):
            for at in range(start, start + lane, way):
                guessed = states[at]
                state = _step(table, symbols, states, state, at)
                if state == guessed:
                    break
            state = wide(states[start + lane - way])
    for at in range(blocks_end, first + way * len(symbols), way):
        state = _step(table, symbols, states, state, at)


@kernel
def _cut(automata: Automata, symbols: np.ndarray, states: np.ndarray, cuts: np.ndarray) -> None:
    _run(automata.backward, symbols, states, len(states) - 1, wide(-1))
    _run(automata.forward, states, symbols, wide(0), wide(1))
    for index in range(len(cuts)):
        bits = 0
        for first in range(0, 64, 8):
            odd = unsigned(load(symbols, 64 * index + first) & EACH_BYTE)
            bits |= wide(odd * _GATHER >> unsigned(56)) << first
        cuts[index] |= bits
