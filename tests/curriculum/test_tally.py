"""Random recipes and amendments, against a tally of the tokens that the stream really gives.

The tally knows only the texts. It finds each row in them, and uses no address or formula.
"""

from collections import Counter, defaultdict
from fractions import Fraction

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from lmprep.curriculum.accounting.ledger import ledger_at
from lmprep.curriculum.order.addresses import steps_that_drew
from lmprep.curriculum.planning.prepare import prepare
from lmprep.curriculum.recipe.tables import RecipeError
from lmprep.curriculum.stream import BatchStream
from tests.curriculum.helpers import LATER, TRAIN, VAL, reloaded, write_recipe

PACKINGS = ["windows", "documents", "streams"]
MIN_TOKENS = 6  # shorter documents could be mistaken for each other
END = "\u0100"  # the end of a document, id 256

pytestmark = pytest.mark.parametrize("packing", PACKINGS)
thorough = settings(max_examples=40, suppress_health_check=[HealthCheck.filter_too_much])


class Source:
    """The rows that a source should give, as (start, stop) in its text."""

    def __init__(self, name, data):
        documents = [text + END for text in (TRAIN | LATER)[name]]
        self.text, self.seq_len = "".join(documents), data["seq_len"]
        self.kept = len(self.text) if name in VAL else int(len(self.text) * (1 - data["val_tail"]))
        if data["packing"] == "documents":
            spans, start = [], 0
            for document in documents:
                spans.append((start, start := start + len(document)))
            spans = [span for span in spans if span[1] <= self.kept]
            self.kept = spans[-1][1]
            self.spans = [(start, stop) for start, stop in spans if stop - start >= MIN_TOKENS]
        else:
            starts = range(0, self.kept - self.seq_len, self.seq_len)
            starts = starts[: len(starts) - len(starts) % data.get("stream_windows", 1)]
            self.spans = [(start, start + self.seq_len + 1) for start in starts]
        self.targets = [min(stop - start - 1, self.seq_len) for start, stop in self.spans]

    def find(self, inputs, targets):
        """The window and first token of a row."""
        real = [target for target in targets if target != -100]
        padding = self.seq_len - len(real)
        assert inputs[1:] == real[:-1] + [0] * padding and targets == real + [-100] * padding
        start = self.text.index("".join(map(chr, [inputs[0], *real])))
        [window] = [
            w for w, (a, b) in enumerate(self.spans) if a <= start and start + len(real) < b
        ]
        assert len(real) == self.targets[window]
        return window, start


def tally(curriculum, data):
    """The sources, and for each step its rows as (source, window, first token)."""
    stream = BatchStream(curriculum)
    sources, steps, samples = {name: Source(name, data) for name in stream.sources}, [], 0
    for batch in stream:
        assert (batch.step, batch.first_sample) == (len(steps) + 1, samples)
        names = [stream.sources[number] for number in batch.source_ids]
        pairs = zip(names, batch.input_ids.tolist(), batch.target_ids.tolist(), strict=True)
        rows = [(name, *sources[name].find(inputs, targets)) for name, inputs, targets in pairs]
        fresh = len(steps) % data.get("stream_windows", 1) == 0
        assert batch.resets.tolist() == [fresh] * len(rows)
        if not fresh:
            assert [row[:2] for row in rows] == [(n, window + 1) for n, window, _ in steps[-1]]
        steps.append(rows)
        samples += len(rows)
    return sources, steps


@st.composite
def data_tables(draw, packing):
    data = {"packing": packing, "seq_len": draw(st.integers(5, 12))}
    data["val_tail"] = draw(st.sampled_from([0, 0.125]))
    if packing == "documents":
        crops = ["start", "end", "random", {"start": 2, "end": 1, "random": 1}]
        data |= {"min_tokens": MIN_TOKENS, "crop": draw(st.sampled_from(crops))}
    if packing == "streams":
        data["stream_windows"] = draw(st.integers(1, 4))
    return data


@st.composite
def mixtures(draw, names):
    weights = st.just("natural") | st.dictionaries(
        st.sampled_from(names), st.sampled_from([0.01, 0.3, 1, 2, 7]), min_size=1
    )
    ends = draw(st.sampled_from([[], [0.5], [0.3, 0.65]]))
    return [{"until": until, "weights": draw(weights)} for until in [*ends, None]]


def amended_run(draw, data, small_shards, later_shards, folder):
    """A plan after up to three amendments, and each earlier plan with the step it ended at."""
    length, shards, names = data.get("stream_windows", 1), [small_shards], list(TRAIN)
    curriculum, at_step, earlier = None, 0, []
    for _ in range(draw(st.integers(1, 4))):
        if curriculum:
            at_step = length * draw(st.integers(at_step // length, curriculum.plan.steps // length))
            earlier.append((curriculum, at_step))
            if draw(st.booleans()):
                shards, names = [small_shards, later_shards], [*TRAIN, *LATER]
        caps = draw(st.sampled_from([(99, "error"), (2.5, "rebalance"), (1, "rebalance")]))
        keys = {"max_epochs": caps[0], "on_exhausted": caps[1]}
        keys["max_oversample"] = draw(st.sampled_from([None, None, 1.5]))
        train = {"batch_size": draw(st.integers(1, 7))}
        train["steps"] = at_step + length * draw(st.integers(4, 24 // length))
        phases, seed = draw(mixtures(names)), curriculum.recipe.seed if curriculum else len(shards)
        path = write_recipe(folder, shards, seed=seed, data=data | keys, phase=phases, train=train)
        try:
            curriculum = prepare(path, parent=curriculum, at_step=at_step, amend=True)
        except RecipeError as error:
            assert all("runs out at step" in fault for fault in error.faults)
            assume(curriculum)
            earlier.pop()
            break
        curriculum = reloaded(curriculum, folder)
    return curriculum, earlier


def check_epochs(sources, steps, length):
    """No unit repeats before its source's epoch ends."""
    drawn = defaultdict(list)
    for rows in steps[::length]:
        for name, window, _ in rows:
            assert window % length == 0
            drawn[name].append(window)
    for name, windows in drawn.items():
        units = len(sources[name].spans) // length
        for start in range(0, len(windows), units):
            assert len(set(epoch := windows[start : start + units])) == len(epoch)


def check_shares(plan, steps):
    for segment in plan.segments:
        blocks = steps[segment.first_step - 1 : segment.last_step : plan.run_length]
        names, total = [row[0] for rows in blocks for row in rows], sum(segment.quotas.values())
        counts = Counter()
        for drawn, name in enumerate(names, start=1):
            counts[name] += 1
            for other, quota in segment.quotas.items():
                assert abs(counts[other] * total - drawn * quota) < 2 * total
        if segment.last_step not in [amendment.step for amendment in plan.amendments]:
            assert counts == Counter(segment.quotas)


def check_ledger(curriculum, sources, steps, skipped=()):
    seen, lost = defaultdict(list), Counter()
    for step, rows in enumerate([[], *steps]):
        for name, window, _ in rows:
            seen[name].append(window)
            if any(first <= step <= last for first, last in skipped):
                lost[name] += sources[name].targets[window]
        ledger = ledger_at(curriculum, step, skipped)
        assert ledger["steps"] == step and {*TRAIN, *seen} <= set(ledger["sources"])
        assert ledger["tokens"] == sum(sources[n].targets[w] for n in seen for w in seen[n])
        for name, account in ledger["sources"].items():
            check_account(account, sources[name], seen.get(name, []), lost[name])
        ends = [0, *(phase["last_step"] for phase in ledger["phases"])]
        assert ends[-1] == step
        for before, phase in zip(ends, ledger["phases"], strict=False):
            counted = Counter(row[0] for rows in steps[before : phase["last_step"]] for row in rows)
            assert (phase["first_step"], Counter(phase["windows"])) == (before + 1, counted)


def check_account(account, source, windows, lost):
    total, sampled_tokens = len(source.spans), sum(source.targets[w] for w in windows)
    expected = {
        "total_windows": total,
        "sampled_windows": len(windows),
        "remaining_windows": total - len(set(windows)),
        "available_tokens": sum(source.targets),
        "edge_tokens": source.kept - sum(source.targets),
        "sampled_tokens": sampled_tokens,
        "unique_tokens": sum(source.targets[w] for w in set(windows)),
        "skipped_tokens": lost,
        "epochs": round(len(windows) / total, 4),
        "coverage": round(len(set(windows)) / total, 4),
    }
    if "padding_tokens" in account:
        lengths = [stop - start for start, stop in source.spans]
        expected["edge_tokens"] = total
        expected["short_tokens"] = source.kept - sum(lengths)
        expected["cropped_tokens"] = sum(max(n - source.seq_len - 1, 0) for n in lengths)
        expected["padding_tokens"] = len(windows) * source.seq_len - sampled_tokens
    assert account == expected


@thorough
@given(st.data())
def test_any_plan_through_its_amendments(packing, small_shards, later_shards, tmp_path_factory, on):
    data, folder = on.draw(data_tables(packing)), tmp_path_factory.mktemp("tally")
    curriculum, earlier = amended_run(on.draw, data, small_shards, later_shards, folder)
    sources, steps = tally(curriculum, data)
    assert len(steps) == curriculum.plan.steps
    check_epochs(sources, steps, curriculum.plan.run_length)
    check_shares(curriculum.plan, steps)
    ranges = st.tuples(st.integers(1, len(steps)), st.integers(0, 4)).map(lambda r: (r[0], sum(r)))
    check_ledger(curriculum, sources, steps, on.draw(st.lists(ranges, max_size=3)))

    for before, at_step in earlier:  # finished steps never change
        assert tally(before, data)[1][:at_step] == steps[:at_step]
        assert not at_step or ledger_at(before, at_step) == ledger_at(curriculum, at_step)

    last_step = on.draw(st.integers(0, len(steps)))
    for name, source in sources.items():
        start = on.draw(st.integers(0, len(source.text) - 1))
        stop = start + on.draw(st.integers(1, 60))
        expected = {
            step
            for step, rows in enumerate(steps[:last_step], start=1)
            for other, window, first in rows
            if other == name and first < stop and first + source.targets[window] >= start
        }
        assert steps_that_drew(curriculum, name, start, stop, last_step) == sorted(expected)


@settings(thorough, max_examples=12)
@given(st.data())
def test_epochs_draw_every_window_exactly_so_often(packing, small_shards, tmp_path_factory, on):
    data, folder = on.draw(data_tables(packing)), tmp_path_factory.mktemp("epochs")
    phases = [{"until": 0.3, "weights": {"a": 1, "Z": 5}}, {"until": 0.6}, {}]
    curriculum, at_step = None, 0
    for epochs in (1, 2):
        train = {"epochs": epochs, "batch_size": on.draw(st.integers(3, 9))}
        keys = data | {"on_exhausted": "rebalance"}
        path = write_recipe(folder, small_shards, data=keys, phase=phases, train=train)
        curriculum = prepare(path, parent=curriculum, at_step=at_step, amend=True)
        sources, steps = tally(curriculum, data)
        assert Counter(row[:2] for rows in steps for row in rows) == {
            (name, window): epochs for name in TRAIN for window in range(len(sources[name].spans))
        }
        length = curriculum.plan.run_length
        assert {len(rows) for rows in steps[at_step:-length]} == {train["batch_size"]}
        assert [curriculum.plan.batch_size_at(n + 1) for n in range(len(steps))] == [
            *map(len, steps)
        ]
        at_step = on.draw(st.sampled_from([len(steps), len(steps) // length // 2 * length]))
    check_epochs(sources, steps, length)
    check_ledger(curriculum, sources, steps)


@thorough
@given(st.data())
def test_a_phase_is_its_weights_rounded(packing, small_shards, tmp_path_factory, on):
    data, folder = on.draw(data_tables(packing)), tmp_path_factory.mktemp("weights")
    phases, length = on.draw(mixtures(list(TRAIN))), data.get("stream_windows", 1)
    blocks = on.draw(st.integers(4, 30))
    keys, train = data | {"max_epochs": 99}, {"steps": blocks * length}
    curriculum = prepare(write_recipe(folder, small_shards, data=keys, phase=phases, train=train))
    sources, steps = tally(curriculum, data)
    ends = [0, *(int(Fraction(str(phase["until"] or 1)) * blocks) * length for phase in phases)]
    for phase, start, end in zip(phases, ends, ends[1:], strict=False):
        weights = phase["weights"]
        if weights == "natural":
            weights = {name: len(source.spans) for name, source in sources.items()}
        counts = Counter(row[0] for rows in steps[start:end:length] for row in rows)
        for name in TRAIN:
            share = counts.total() * weights.get(name, 0) / sum(weights.values())
            assert abs(counts[name] - share) < 1
