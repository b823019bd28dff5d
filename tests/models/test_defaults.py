from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmprep.curriculum.recipe.training_settings import (
    OptimizerName,
    OptimizerSettings,
    ScheduleSettings,
)
from lmprep.models.gpt.settings import GptSettings
from lmprep.models.registry import FAMILIES, resolve_model
from tests.models.helpers import least_table


def defaults(table, name=None, steps=100, batch_tokens=2048):
    return resolve_model(table).training_defaults(name, steps=steps, batch_tokens=batch_tokens)


@given(
    st.sampled_from(list(FAMILIES)),
    st.sampled_from([None, *get_args(OptimizerName)]),
    st.integers(1, 10**12),
    st.integers(1, 10**8),
)
def test_defaults_are_valid_for_any_run(family, name, steps, batch_tokens):
    tables = defaults(least_table(family), name, steps, batch_tokens)
    optimizer = OptimizerSettings(**tables["optimizer"])
    assert optimizer.name == (name or ("muon" if family == "gpt" else "adamw"))
    assert optimizer.lr > 0
    assert ScheduleSettings(**tables["schedule"]).warmup_steps < steps
    # A role without a rate takes `lr`, which is right unless `lr` is Muon's.
    rates = optimizer.embedding_lr, optimizer.head_lr
    assert all(rates) if optimizer.name == "muon" else rates == (None, None)


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_wider_models_get_lower_rates(name):
    rates = [defaults({"preset": p}, name)["optimizer"]["lr"] for p in GptSettings.PRESETS]
    assert rates == sorted(set(rates), reverse=True)


def test_a_long_run_gets_lower_rates_unless_its_batch_grows_too():
    def rate(**run):
        return defaults({}, **run)["optimizer"]["lr"]

    assert rate(steps=10_000) < rate(steps=2_000)
    assert rate(steps=10_000, batch_tokens=500_000) == rate(steps=2_000, batch_tokens=500_000)
