"""Compiled code is kept on disk until it is out of date, and bounds checks reach all of it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest

import lmprep
from lmprep.tokenize.compiled import batch, encoder, machine
from lmprep.tokenize.sentencepiece_model import SentencePieceTokenizer
from tests.tokenize.helpers import encode_each, stock_model

# A small kernel, which marks the characters beyond ASCII. Its array is one too short.
SCRIPT = """
import numpy as np
from lmprep.tokenize.compiled.utf8 import _find_unlisted as kernel
text, found = np.frombuffer("a\xe9bcd\u0436".encode(), np.uint8), np.zeros(0x500, bool)
kernel(np.zeros(0x500, np.uint8), text, np.array([0, 8]), found[:0x436], np.zeros(1, bool))
print(np.flatnonzero(found).tolist(), "loaded" if kernel.stats.cache_hits else "compiled")
"""
COMPILED, LOADED = (f"{[0xE9, 0x436]} {how}\n" for how in ("compiled", "loaded"))


@pytest.fixture
def package(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(lmprep.__file__).parent, tmp_path / "lmprep", ignore=ignore)


def run(package, script=SCRIPT, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=package.parent,
        env=env | variables,
        capture_output=True,
        text=True,
    )
    return done.stderr + done.stdout


def test_code_is_kept_until_bounds_are_checked_or_another_file_changes(package):
    assert [run(package), run(package)] == [COMPILED, LOADED]
    assert "IndexError" in run(package, NUMBA_BOUNDSCHECK="1")
    callee = package / "tokenize/compiled/machine.py"
    callee.write_text(callee.read_text() + "# edited\n")
    assert run(package) == COMPILED


def test_damaged_code_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def was_loaded():
        def double(number):
            return 2 * number

        compiled = machine.kernel(double)
        assert compiled(21) == 42
        return bool(compiled.stats.cache_hits)

    assert [was_loaded(), was_loaded()] == [False, True]
    (index,), (code,) = tmp_path.rglob("*.nbi"), tmp_path.rglob("*.nbc")
    flipped = bytearray(code.read_bytes())
    flipped[len(flipped) // 4] ^= 1
    for path, content in [(index, b""), (index, b"junk"), (code, b""), (code, flipped)]:
        path.write_bytes(content)
        assert [was_loaded(), was_loaded()] == [False, True]
    index.unlink()
    index.mkdir()  # so that it can be neither read nor replaced
    assert [was_loaded(), was_loaded()] == [False, False]


def test_an_install_with_no_folder_to_write_to_works_and_warns(package):
    """A file in a folder's place stops even root."""
    for source in package.rglob("__init__.py"):
        (blocked := source.with_name("__pycache__")).touch()
    (package.parent / "a.model").write_bytes(stock_model())
    script = (
        "from lmprep.tokenize.loading import load_tokenizer; load_tokenizer('a.model')._compiled"
    )
    printed = run(package, script + SCRIPT, XDG_CACHE_HOME=blocked, HOME=blocked)
    warning, result = printed.splitlines(keepends=True)
    assert "NUMBA_CACHE_DIR" in warning
    assert result == COMPILED


@pytest.mark.skipif(not numba.config.BOUNDSCHECK, reason="needs NUMBA_BOUNDSCHECK=1")
@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
@pytest.mark.parametrize("short", ["ids", "symbols"])
def test_bounds_checks_stop_the_encoder_at_the_end_of_a_buffer(model_type, short, monkeypatch):
    def too_little(*arguments):
        work = batch.make_work(*arguments)
        return work._replace(**{short: getattr(work, short)[:2]})

    monkeypatch.setattr(encoder, "make_work", too_little)
    with pytest.raises(IndexError):
        encode_each(SentencePieceTokenizer(stock_model(model_type), "test"), ["the banana"])
