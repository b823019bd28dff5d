r"""Read a tokenizer's regular expression into the steps of a matcher.

An atom is a part that matches one character, such as `a`, `\p{L}` or `[^\r\n]`. Its meaning is left
to the tokenizer's library, which has its own version of Unicode. Only syntax that means the same
to every version of that library is read: alternatives, groups, greedy and possessive repeats of an
atom, an optional group, `\z`, and looking one character ahead.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

MATCHED = -1
_MAX_NODES = 120  # see `automata`

_ESCAPE = r"\\(?:[pPx]\{\w+\}|x[0-7][0-9A-Fa-f]|u[0-9A-Fa-f]{4}|[sSdDwWrntf]|[^\w<>])"
_SET = rf"\[(?:{_ESCAPE}|[^][\\]|\[(?:{_ESCAPE}|[^][\\])+\])+\]"
_ATOM = rf"{_ESCAPE}|{_SET}|[^][\\(){{}}|?*+^$]"
_REPEAT = r"(?P<sign>[?*+])(?P<possessive>\+)?|\{(?P<least>\d\d?)(?:,(?P<most>\d\d?))?\}"
_TERM = re.compile(
    rf"(?P<atom>{_ATOM})(?:{_REPEAT})?|\(\?(?P<look>[=!])(?P<ahead>{_ATOM})\)|(?P<end>\\z)"
    r"|(?P<group>\((?:\?i?:)?)"
)
# Without regard to case, "ss" may also match "ß", which is no match of one atom after another.
_SAFE_WITHOUT_CASE = re.compile(r"(?:'|[demrtlv]|s(?![st])|\[[demrstlv]+\]|\|)+\)")


class Step(NamedTuple):
    """Possible if the next character matches all atoms in `needs`, and none in `bars`."""

    needs: int  # a bit for each atom
    bars: int
    node: int  # reached by taking that character; or MATCHED, without taking it


Steps = tuple[Step, ...]  # the preferred one first
Part = Callable[[Steps], Steps]  # from the steps after a part of the pattern to those before it
Members = Callable[[str], Collection[str]]  # those of these characters that an atom matches


@dataclass(frozen=True)
class Pattern:
    """Each match is a chunk, and so is each stretch between matches."""

    start: Steps
    nodes: list[Steps]
    atoms: list[Members]


class _UnreadableError(Exception):
    pass


def read_pattern(source: str, members: Callable[[str], Members]) -> Pattern | None:
    """None if the syntax is not known here, or if a match could be empty."""
    reader = _Reader(source)
    try:
        start = reader.alternatives(caseless=False)((Step(0, 0, MATCHED),))
    except _UnreadableError:
        return None
    if reader.at < len(source) or any(step.node == MATCHED for step in start):
        return None
    return Pattern(start, reader.nodes, [members(atom) for atom in reader.atoms])


def _only_if(needs: int, bars: int, steps: Steps) -> Steps:
    return tuple(Step(step.needs | needs, step.bars | bars, step.node) for step in steps)


def _distinct(steps: Steps) -> Steps:
    return tuple(dict.fromkeys(steps))


class _Reader:
    def __init__(self, source: str) -> None:
        self.source, self.at = source, 0
        self.atoms: list[str] = []
        self.nodes: list[Steps] = []

    def alternatives(self, caseless: bool) -> Part:
        options = [self._sequence(caseless)]
        while self._take("|"):
            options.append(self._sequence(caseless))
        return lambda after: _distinct(tuple(step for each in options for step in each(after)))

    def _sequence(self, caseless: bool) -> Part:
        parts = []
        while term := _TERM.match(self.source, self.at):
            self.at = term.end()
            parts.append(self._term(term, caseless))
        return lambda after: reduce(lambda steps, part: part(steps), reversed(parts), after)

    def _term(self, term: re.Match[str], caseless: bool) -> Part:
        if term["group"]:
            return self._group(caseless="i" in term["group"])
        if term["end"]:
            return partial(_only_if, 0, self._bit(r"[\s\S]"))
        if term["look"]:
            bit = self._bit(term["ahead"])
            return partial(_only_if, *((bit, 0) if term["look"] == "=" else (0, bit)))
        bit = self._bit(f"(?i:{term['atom']})" if caseless else term["atom"])
        least = int(term["least"] or 1)
        counts = {"?": (0, 1), "*": (0, None), "+": (1, None)}
        least, most = counts.get(term["sign"], (least, int(term["most"] or least)))
        if most is not None and most < least:
            raise _UnreadableError
        return partial(self._repeat, bit, least, most, bool(term["possessive"]))

    def _group(self, caseless: bool) -> Part:
        if caseless and not _SAFE_WITHOUT_CASE.match(self.source, self.at):
            raise _UnreadableError
        inner = self.alternatives(caseless)
        if not self._take(")"):
            raise _UnreadableError
        return (lambda after: _distinct(inner(after) + after)) if self._take("?") else inner

    def _repeat(
        self, bit: int, least: int, most: int | None, possessive: bool, after: Steps
    ) -> Steps:
        leaving = _only_if(0, bit, after) if possessive else after
        if most is None:
            steps = (Step(bit, 0, len(self.nodes)), *leaving)
            self._node(steps)  # the one that its own first step leads to
        else:
            steps = after
            for _ in range(most - least):
                steps = (Step(bit, 0, self._node(steps)), *leaving)
        for _ in range(least):
            steps = (Step(bit, 0, self._node(steps)),)
        return steps

    def _node(self, steps: Steps) -> int:
        if len(self.nodes) >= _MAX_NODES:
            raise _UnreadableError
        if steps not in self.nodes:
            self.nodes.append(steps)
        return self.nodes.index(steps)

    def _bit(self, atom: str) -> int:
        if atom not in self.atoms:
            self.atoms.append(atom)
        return 1 << self.atoms.index(atom)

    def _take(self, character: str) -> bool:
        found = self.source.startswith(character, self.at)
        self.at += found
        return found
