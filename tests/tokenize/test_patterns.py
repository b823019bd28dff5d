"""Cutting by a pattern, against Python's own regular expressions."""

import random
import re
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

from lmprep.tokenize.compiled.batch import lay_out
from lmprep.tokenize.compiled.cutting.patterns import read_pattern
from lmprep.tokenize.compiled.cutting.splitting import PatternRule

ATOMS = ["a", "b", "é", "[ab]", "[^a]", r"\s", "[中é]"]
REPEATS = ["", "", "?", "*", "+", "?+", "*+", "++", "{2}", "{1,3}"]


def members(atom):
    return re.compile(atom).findall


def random_pattern(chooser, depth=0):
    def term():
        if (draw := chooser.random()) < 0.1:
            return f"(?{chooser.choice('=!')}{chooser.choice(ATOMS)})"
        if draw < 0.25 and not depth:
            return f"(?:{random_pattern(chooser, 1)}){chooser.choice(['', '?'])}"
        return chooser.choice(ATOMS) + chooser.choice(REPEATS)

    options = range(chooser.randint(1, 3))
    return "|".join("".join(term() for _ in range(chooser.randint(1, 3))) for _ in options)


def chunks(rule, documents):
    text = lay_out(pa.array(documents), np.zeros(len(documents), bool))
    rule.cut(text)
    cuts = np.flatnonzero(np.unpackbits(text.cuts.view(np.uint8), bitorder="little"))
    for start, stop in zip(text.starts, text.stops, strict=True):
        edges = cuts[(start <= cuts) & (cuts <= stop)]
        yield [text.data[left:right].tobytes().decode() for left, right in pairwise(edges)]


def test_random_patterns_cut_as_re_does():
    chooser, tried = random.Random(0), 0
    while tried < 60:
        pattern = read_pattern(source := random_pattern(chooser), members)
        if pattern and len(pattern.nodes) < 9:
            tried += 1
            sizes = [0, 1, 2, 3, 5, 8, 400]
            documents = ["".join(chooser.choices("aaabb é中", k=size)) for size in sizes]
            documents += [documents[-1] * 40, "a" * 9000, documents[-1] * 20]  # several lanes
            expected = [list(filter(None, re.split(f"({source})", text))) for text in documents]
            assert list(chunks(PatternRule(pattern), documents)) == expected, source


@pytest.mark.parametrize(
    "source",
    [
        "a*",
        "a|",
        "a+?",
        "a{1,3}+",
        "a{3,1}",
        "(ab)+",
        "a$",
        r"\ba",
        "(?<!a)b",
        "(?i:ss)",
        "(a",
        "a)",
    ],
)
def test_syntax_that_is_unknown_or_may_match_nothing_is_not_read(source):
    assert read_pattern(source, members) is None


def test_a_pattern_that_looks_too_far_ahead_has_no_automata():
    assert PatternRule(read_pattern("[ab]{12}a", members)).automata is None
