"""Machine code is kept on disk, and is never used once it is damaged or out of date."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lmprep

# A small kernel, which lists the characters beyond ASCII.
SCRIPT = """
import sys, numpy as np
from lmprep.tokenize.compiled.native import call
text, found = np.frombuffer("a\xe9b\u4e2d".encode(), np.uint8), np.zeros(4, np.int32)
count = call("cuts.unclassified", np.zeros(1 << 16, np.uint8), text, len(text), found)
print(found[:count].tolist(), "compiled" if "numba" in sys.modules else "loaded")
"""
COMPILED, LOADED = (f"{[0xE9, 0x4E2D]} {how}\n" for how in ("compiled", "loaded"))


@pytest.fixture
def package(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(lmprep.__file__).parent, tmp_path / "lmprep", ignore=ignore)


def run(package, **variables):
    env = (
        os.environ | {"XDG_CACHE_HOME": package.parent / "home", "NUMBA_CACHE_DIR": ""} | variables
    )
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=package.parent, env=env, capture_output=True, text=True
    )
    return done.stderr + done.stdout


def edit_kernel(package, old, new):
    source = package / "tokenize/compiled/kernels/cuts.py"
    assert old in source.read_text()
    source.write_text(source.read_text().replace(old, new))


def test_code_is_kept_until_it_is_damaged_or_its_source_changes(package):
    assert [run(package), run(package)] == [COMPILED, LOADED]
    [kept] = package.rglob("*.code")
    kept.write_bytes(kept.read_bytes()[:-1] + b"x")
    assert [run(package), run(package)] == [COMPILED, LOADED]
    edit_kernel(package, "text[at] >= 0xC0", "text[at] >= 0xE0")
    assert run(package) == f"{[0x4E2D]} compiled\n"


def test_an_install_that_cannot_be_written_to(package, tmp_path):
    """A file in a folder's place stops even root."""
    (blocked := package / "tokenize/compiled/__pycache__").touch()
    warning, result = run(package, XDG_CACHE_HOME=blocked).splitlines(keepends=True)
    assert "NUMBA_CACHE_DIR" in warning
    assert result == COMPILED
    for variable in "NUMBA_CACHE_DIR", "XDG_CACHE_HOME":
        folder = {variable: tmp_path / variable}
        assert [run(package, **folder), run(package, **folder)] == [COMPILED, LOADED]
        assert list(folder[variable].rglob("*.code"))


def test_code_that_needs_numba_to_run_is_not_kept(package):
    edit_kernel(package, "    for at in range(size):", "    for at in range(0, size, size // 7):")
    warning, result = run(package).splitlines(keepends=True)  # a step of 0 would raise
    assert "cannot run without it" in warning
    assert result == COMPILED
    assert not list(package.rglob("*.code"))
