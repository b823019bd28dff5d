"""Two tables that find all matches of a pattern, with one look-up a byte each and no backtracking.

A matcher backtracks because it cannot see which of its steps will lead to a match. So a first
automaton reads the text backwards. Its state at a character is a `Choice`: for each node of the
pattern, the first step from which the rest of the text does give a match. A second automaton
reads those states forwards, and follows the choices.

Characters that match the same atoms are of one kind. The text is read as symbols: an ASCII byte is
itself; any other character is `KIND` plus its kind, then `INSIDE` for each further byte. One
that already has a cut before it, which no match may span, is `KIND_AFTER_CUT` plus its kind.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lmprep.tokenize.compiled.cutting.patterns import MATCHED, Pattern, Steps

INSIDE, KIND, KIND_AFTER_CUT = 0x80, 0x81, 0xC1
_MAX_KINDS, _MAX_STATES = 63, 256
_FAILED = -2


class Automata(NamedTuple):
    """The next state, at 256 * state + symbol. A forward state is odd where a chunk starts."""

    backward: np.ndarray
    forward: np.ndarray


class Choice(NamedTuple):
    start: int | None  # for a match that starts here; None inside a character
    nodes: tuple[int, ...]  # for a match that has come to each node
    ends: bool = False  # there is a cut before this character


def _choose(steps: Steps, atoms: int, live: frozenset[int]) -> int:
    for needs, bars, node in steps:
        if atoms & needs == needs and not atoms & bars and (node == MATCHED or node in live):
            return node
    return _FAILED


def _backward_row(pattern: Pattern, kinds: Sequence[int], live: frozenset[int]) -> list[Choice]:
    """The state for each kind, for each kind after a cut, and for `INSIDE`.

    `live` are the nodes from which the text after this character gives a match.
    """
    plain = [
        Choice(
            _choose(pattern.start, atoms, live),
            tuple(_choose(steps, atoms, live) for steps in pattern.nodes),
        )
        for atoms in kinds
    ]
    at_end = tuple(_choose(steps, 0, frozenset()) for steps in pattern.nodes)
    waiting = tuple(node if node in live else _FAILED for node in range(len(pattern.nodes)))
    return [*plain, *(Choice(each.start, at_end, True) for each in plain), Choice(None, waiting)]


def _forward_column(choice: Choice) -> list[int]:
    """The next state from each node, and last from the stretch between two matches."""
    between = len(choice.nodes)
    if choice.start is None:
        return [2 * node for node in range(between + 1)]
    starting = 2 * (between if choice.start == _FAILED else choice.start) + 1
    staying = choice.start == _FAILED and not choice.ends
    return [*(starting if node < 0 else 2 * node for node in choice.nodes), starting - staying]


def make_automata(
    pattern: Pattern, kinds: Sequence[int], ascii_kinds: np.ndarray
) -> Automata | None:
    """`kinds` has the atoms that each kind matches. None if the states do not fit in a byte."""
    if len(kinds) > _MAX_KINDS:
        return None
    states = _backward_row(pattern, kinds, frozenset())[-1:]
    numbers = {states[0]: 0}
    rows: dict[frozenset[int], list[int]] = {}
    backward = np.zeros((_MAX_STATES, 256), np.uint8)
    forward = np.zeros((_MAX_STATES // 2, 2, 256), np.uint8)
    count = len(kinds)
    symbols = [*range(KIND, KIND + count), *range(KIND_AFTER_CUT, KIND_AFTER_CUT + count), INSIDE]
    for number, state in enumerate(states):  # which grows meanwhile
        live = frozenset(node for node, step in enumerate(state.nodes) if step != _FAILED)
        if live not in rows:
            row = _backward_row(pattern, kinds, live)
            rows[live] = [numbers.setdefault(choice, len(numbers)) for choice in row]
            states[:] = numbers
        if len(states) > _MAX_STATES:
            return None
        backward[number, symbols] = rows[live]
        forward[: len(pattern.nodes) + 1, :, number] = np.array(_forward_column(state))[:, None]
    backward[:, :INSIDE] = backward[:, KIND + ascii_kinds]
    return Automata(backward.ravel(), forward.ravel())
