import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmprep.curriculum.recipe.training_settings import ScheduleSettings
from lmprep.train.optim.schedules import continued_schedule, new_schedule, scale_at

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


@given(settings, settings, st.integers(20, 60), st.integers(1, 60))
def test_a_change_keeps_the_past_and_never_warms_up_again(first, second, step, more):
    before = new_schedule(first, 60)
    after = scales(continued_schedule(before, step, second, step + more), step + more)
    assert after[:step] == scales(before, step)
    assert after[step] == pytest.approx(after[step - 1])
    assert all(0 < b <= a + 1e-12 for a, b in zip(after[step - 1 :], after[step:], strict=False))


@pytest.mark.parametrize("step", [3, 30])
def test_a_longer_budget_before_the_decay_equals_having_planned_it(step):
    wsd = ScheduleSettings(name="wsd", warmup_steps=10)
    longer = continued_schedule(new_schedule(wsd, 50), step, wsd, 100)
    assert scales(longer, 100) == pytest.approx(scales(new_schedule(wsd, 100), 100))
