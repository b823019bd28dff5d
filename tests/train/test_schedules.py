import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmprep.curriculum.recipe.training_settings import ScheduleSettings
from lmprep.errors import LmprepError
from lmprep.train.optim.schedules import Terms, continued_schedule, new_schedule, scale_at

settings = st.builds(
    ScheduleSettings,
    name=st.sampled_from(["cosine", "linear", "constant", "wsd"]),
    warmup_steps=st.integers(0, 20),
    min_lr_ratio=st.sampled_from([0.0, 0.1]),
    decay_fraction=st.sampled_from([0.2, 1.0]),
)


def scales(schedule, steps):
    return [scale_at(schedule, step) for step in range(1, steps + 1)]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"name": "constant", "warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"name": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"name": "linear", "warmup_steps": 2, "min_lr_ratio": 0.2}, [0.5, 1, 1, 0.8, 0.6, 0.4]),
        ({"name": "wsd", "decay_fraction": 0.5}, [1, 1, 1, 1, 1, 0.75, 0.5, 0.25]),
        ({"name": "cosine"}, [(1 + math.cos(math.pi * s / 5)) / 2 for s in range(5)]),
    ],
)
def test_shapes(table, expected):
    schedule = new_schedule(ScheduleSettings(**table), len(expected))
    assert scales(schedule, len(expected)) == pytest.approx(expected)


def terms(steps, lr=1.0, length=None, budget=None, batch_size=1, **table):
    return Terms(
        ScheduleSettings(**table), steps, length or steps, (budget or steps,), batch_size, lr
    )


def planned(new):
    return scales(new_schedule(new.settings, new.steps), new.steps)


def amended(old, step, new):
    schedule = continued_schedule(new_schedule(old.settings, old.steps), step, old, new)
    return scales(schedule, new.steps)


@given(settings, settings, st.integers(1, 60), st.integers(20, 200))
def test_a_change_keeps_the_past_and_ends_on_its_own_floor(first, second, step, more):
    old, new = terms(60, **first.plain()), terms(60 + more, **second.plain())
    after = amended(old, step, new)
    assert after[:step] == planned(old)[:step]
    assert all(0 < scale <= 1 + 1e-12 for scale in after)
    floor = 1 if second.name == "constant" else second.min_lr_ratio
    assert floor - 1e-12 <= after[-1] < floor + 0.15


@given(settings, st.integers(1, 59), st.integers(60, 200))
def test_a_longer_budget_joins_the_curve_of_having_planned_it(first, step, steps):
    new = terms(steps, **first.plain())
    after = amended(terms(60, **first.plain()), step, new)
    assert after[step + 20 :] == pytest.approx(planned(new)[step + 20 :])


@pytest.mark.parametrize("step", [3, 30])
def test_a_longer_budget_before_the_decay_equals_having_planned_it(step):
    old, new = (terms(steps, name="wsd", warmup_steps=10) for steps in (50, 100))
    assert amended(old, step, new) == pytest.approx(planned(new))


@pytest.mark.parametrize(("first", "second"), [(2000, 400), (2000, 1000), (400, 2000)])
def test_an_amended_warm_up_is_the_one_that_runs(first, second):
    old, new = (terms(5000, name="cosine", warmup_steps=steps) for steps in (first, second))
    assert amended(old, 500, new)[500:] == pytest.approx(planned(new)[500:])


def test_a_warm_up_that_cannot_run_is_refused():
    with pytest.raises(LmprepError, match="would have no effect"):
        amended(terms(90, warmup_steps=5), 50, terms(90, warmup_steps=9))
    with pytest.raises(LmprepError, match="only 4 steps follow"):
        amended(terms(90, warmup_steps=5), 90, terms(94, warmup_steps=9))


@pytest.mark.parametrize(("lr", "warmup"), [(3e-5, 2), (3e-4, 0), (1e-3, 5)])
def test_a_second_stage_runs_its_schedule_as_a_run_of_its_own_would(lr, warmup):
    old = terms(12, 3e-4, name="cosine", warmup_steps=2, min_lr_ratio=0.1)
    table = {"name": "cosine", "warmup_steps": warmup, "min_lr_ratio": 0.7}
    # The first case inherits its warm-up, and needs none: the rate is already above its peak.
    alone = terms(20, **table | {"warmup_steps": 0 if warmup == 2 else warmup})
    assert amended(old, 12, terms(32, lr, **table))[12:] == pytest.approx(planned(alone))


def test_a_finished_run_warms_up_again_even_if_it_had_no_warm_up():
    after = amended(terms(100, name="wsd"), 100, terms(400, name="wsd"))
    assert after[99] < after[100] < 0.2 and after[115:320] == pytest.approx([1] * 205)


@pytest.mark.parametrize("name", ["cosine", "linear", "wsd"])
def test_another_batch_size_stays_on_the_curve_over_tokens(name):
    table = {"name": name, "warmup_steps": 4, "budget": 1280}
    old, new = terms(40, **table), terms(30, length=20, batch_size=2, **table)
    assert amended(old, 20, new)[20:] == pytest.approx(planned(old)[20::2])


def test_stored_pieces_keep_their_rates():
    """An earlier version wrote this one for a warm-up that was shortened, and stayed low."""
    first = new_schedule(ScheduleSettings(name="constant", warmup_steps=8), 6)
    stuck = terms(6, name="constant").piece(2, 0.25)
    assert scales([*first, stuck], 6) == [0.125, 0.25, 0.25, 0.25, 0.25, 0.25]
    assert "decay_after" not in stuck.plain()
