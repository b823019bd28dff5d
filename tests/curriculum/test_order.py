"""The order is a stored format. If a test here fails, existing runs can no longer be resumed."""

import itertools
import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from lmprep.curriculum.order.addresses import (
    addresses,
    steps_that_drew,
)
from lmprep.curriculum.order.digest import rows_digest
from lmprep.curriculum.order.mixing import Mixer
from lmprep.curriculum.order.permutation import Shuffles
from lmprep.curriculum.order.rows import read_rows
from tests.curriculum.helpers import planned
from tests.shards.helpers import made_up_shards

PHASES = [{"until": 0.3, "weights": {"a": 3, "b": 1, "Z": 1}}, {"weights": "natural"}]
GOLDEN = {
    "windows": (
        {},
        "a944 Z32 a768 b232 a816 a536 Z160 a928 b440 a608 a376 Z144",
        0x1C9FD4D20D9767A3,
    ),
    "documents": (
        {"crop": {"start": 2, "end": 1, "random": 1}, "min_tokens": 4},
        "a802 Z90 a899 b82 a73 a971 Z151 a557 b288 a393 a820 Z104",
        0x69C869B428E4B7C1,
    ),
    "streams": (
        {"stream_windows": 4},
        "a96 Z0 a288 b352 a104 Z8 a296 b360 a112 Z16 a304 b368",
        0x87860CA00F68715F,
    ),
}


@pytest.mark.parametrize("packing", GOLDEN)
def test_golden_order(packing, small_shards, tmp_path):
    keys, first_rows, digest = GOLDEN[packing]
    data = {"packing": packing, "max_epochs": 5, "val_tail": 0.05, **keys}
    curriculum = planned(
        tmp_path, small_shards, seed=42, data=data, phase=PHASES, train={"steps": 100}
    )
    rows = addresses(curriculum, range(1, 101))
    names = [curriculum.plan.sources[source] for source in rows.source]
    found = " ".join(
        f"{name}{start}" for name, start in zip(names[:12], rows.spans.start, strict=False)
    )
    ids = read_rows(curriculum, rows).ids()
    assert (found, rows_digest(*ids, 0)) == (first_rows, digest)


def reference_source(quotas, draw):
    """The source of a draw and its count so far, as docs/data-order.md words it."""
    nodes = [(quota, source, None, None) for source, quota in quotas.items() if quota]
    while len(nodes) > 1:
        left, right, *nodes = sorted(nodes, key=lambda node: node[:2])
        nodes.append((left[0] + right[0], min(left[1], right[1]), left, right))
    size, source, left, right = nodes[0]
    while left:
        before, after = ((2 * m * left[0] + size) // (2 * size) for m in (draw, draw + 1))
        node, draw = (left, before) if after > before else (right, draw - before)
        size, source, left, right = node
    return source, draw


def reference_unit(seed, name, size, draw):
    def mix(x):
        x %= 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    golden = 0x9E3779B97F4A7C15
    epoch, cell = divmod(draw, size)
    key = mix(xxhash.xxh3_64_intdigest(f"{seed}:{name}".encode()) + epoch * golden)
    rows = math.isqrt(size - 1) + 1
    cols = -(-size // rows)
    while True:
        row, col = divmod(cell, cols)
        for n in range(1, 17, 2):
            row = (row + mix((key + n * golden) ^ col)) % rows
            col = (col + mix((key + (n + 1) * golden) ^ row)) % cols
        if (cell := row * cols + col) < size:
            return cell


amounts = st.integers(0, 9) | st.integers(0, 10**15) | st.integers(10**17, 10**18)


@given(st.lists(amounts, min_size=1, max_size=8).filter(any), st.fractions(0, 1))
def test_mixing_is_exact_at_any_size_and_can_be_inverted(sizes, where):
    quotas, total = dict(enumerate(sizes)), sum(sizes)
    mixer, start = Mixer(quotas), int(where * max(total - 40, 0))
    draws = range(start, min(start + 40, total))
    found = list(zip(*(part.tolist() for part in mixer.assign(start, draws.stop)), strict=True))
    assert found == [reference_source(quotas, draw) for draw in draws]
    assert [mixer.positions(source, [number])[0] for source, number in found] == list(draws)
    assert mixer.counts(total) == {source: n for source, n in quotas.items() if n}
    for source, count in mixer.counts(start).items():
        assert abs(count - Fraction(start * quotas[source], total)) < 2


def test_the_deepest_tree_stays_within_two_draws():
    sizes = [1, 1]
    while len(sizes) < 22:
        sizes.append(sizes[-1] + sizes[-2])
    total = sum(sizes)
    sources, _ = Mixer(dict(enumerate(sizes))).assign(0, total)
    for source, size in enumerate(sizes):
        error = (sources == source).cumsum() - np.arange(1, total + 1) * size / total
        assert abs(error).max() < 2


@given(
    st.integers(0, 2**63 - 1), st.integers(1, 50) | st.integers(1, 10**15), st.integers(0, 10**15)
)
def test_the_shuffle_equals_plain_integers_and_can_be_inverted(seed, size, first):
    shuffles, draws = Shuffles(seed, ["x", "中"], [3, size]), np.arange(first, first + 20)
    units = shuffles.drawn(1, draws)
    assert units.tolist() == [reference_unit(seed, "中", size, draw) for draw in draws.tolist()]
    assert (shuffles.draws_of(1, units, draws // size) == draws).all()


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_a_tiny_source_takes_all_its_orders_about_equally(size):
    orders = math.factorial(size)
    epochs = Shuffles(0, ["x"], [size]).drawn(0, np.arange(200 * orders * size)).reshape(-1, size)
    counts = Counter(map(tuple, epochs.tolist()))
    assert set(counts) == set(itertools.permutations(range(size)))
    assert min(counts.values()) > 140 and max(counts.values()) < 260


def test_shuffles_are_unrelated_to_position_epoch_name_and_seed():
    size = 10_007
    draws = np.arange(size)
    shuffles = Shuffles(0, ["x", "y"], [size, size])
    first = shuffles.drawn(0, draws)
    assert sorted(first) == list(draws)
    others = [shuffles.drawn(0, draws + size), shuffles.drawn(1, draws), np.roll(first, 1)]
    for other in [draws, Shuffles(1, ["x"], [size]).drawn(0, draws), *others]:
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.04
    assert len(set(np.diff(first) % size)) > 0.6 * size  # a random order has 1 - 1/e of the gaps


def test_a_run_of_a_quadrillion_tokens(tmp_path):
    sizes = {"a": 7 * 10**14 + 1, "b": 3 * 10**14 + 17, "c": 12_345}
    shards = made_up_shards(tmp_path / "shards", sizes, shard_tokens=10**14)
    curriculum = planned(
        tmp_path, shards, data={"seq_len": 1}, train={"epochs": 1, "batch_size": 10_000}
    )
    plan, windows = curriculum.plan, [size - 1 for size in sizes.values()]
    assert plan.steps == -(-sum(windows) // 10_000)
    rows = addresses(curriculum, range(plan.steps - 1, plan.steps + 1))
    assert rows.sample[-1] == sum(windows) - 1
    for index in range(0, len(rows.step), 997):
        source, draw = reference_source(dict(enumerate(windows)), int(rows.sample[index]))
        name, start = plan.sources[source], int(rows.spans.start[index])
        assert (source, reference_unit(0, name, windows[source], draw)) == (
            rows.source[index],
            start,
        )
        assert rows.step[index] in steps_that_drew(curriculum, name, start, start + 1, plan.steps)


def test_the_digest_is_a_sum_of_seeded_hashes():
    inputs, targets = np.arange(12).reshape(3, 4), np.full((3, 4), -100)
    rows = [np.array([*i, *t], "<i8").tobytes() for i, t in zip(inputs, targets, strict=True)]
    expected = sum(xxhash.xxh3_64(row, seed=7 + n).intdigest() for n, row in enumerate(rows))
    assert rows_digest(inputs, targets, 7) == expected % 2**64
    assert rows_digest(np.asfortranarray(inputs), np.asfortranarray(targets), 7) == expected % 2**64
    assert rows_digest(inputs[:0], targets[:0], 7) == 0
