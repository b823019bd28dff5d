"""CI runs no benchmark, but it can tell when one no longer fits the code."""

import importlib
import pkgutil

import pytest

import benchmarks

NAMES = [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_imports(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__
