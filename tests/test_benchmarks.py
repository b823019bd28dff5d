"""CI runs no benchmark, but it can tell when one no longer fits the code."""

import importlib
import pkgutil

import pytest

import benchmarks

NAMES = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)}
NEED_AN_EXTRA = {"tasks"}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(NAMES - NEED_AN_EXTRA))
def test_it_imports(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__
