import pickle
import sys
from types import ModuleType

import fasttext
import pyarrow as pa
import pytest

from lmprep.errors import LmprepError
from lmprep.prep.curation.scorers import Scorer

TEXTS = pa.array(["good fine\nnice", "bad awful", ""])
FUNCTIONS = """
import numpy as np
lengths = lambda texts: np.array([len(text) for text in texts])
gaps = lambda texts: (value for value in [None, float("nan"), True])
short = lambda texts: [1.0]
words = lambda texts: ["1"] * len(texts)
nested = lambda texts: np.ones((len(texts), 2))
nothing = lambda texts: None
fails = lambda texts: 1 / 0
number = 3
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "my_scores.py").write_text(FUNCTIONS)
    (tmp_path / "empty.bin").write_text("not a model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("my_scores", None)


def test_a_function_in_the_current_folder_scores_from_any_other(monkeypatch, folder):
    scorer = pickle.loads(pickle.dumps(Scorer.parse("size=my_scores:lengths")))
    monkeypatch.chdir(folder.parent)
    assert scorer.score(TEXTS).equals(pa.array([14.0, 9.0, 0.0]))


def test_none_and_nan_become_null():
    assert Scorer.parse("q=my_scores:gaps").score(TEXTS).to_pylist() == [None, None, 1.0]


def test_the_fingerprint_follows_the_code(folder):
    before = Scorer.parse("q=my_scores:lengths").fingerprint()
    assert Scorer.parse("other=my_scores:lengths").fingerprint() == before
    (folder / "my_scores.py").write_text(FUNCTIONS + "more = 1")
    assert Scorer.parse("q=my_scores:lengths").fingerprint() != before


@pytest.mark.parametrize(
    ("spec", "problem"),
    [
        ("my_scores:short", "1 scores for 3 texts"),
        ("my_scores:words", "one number for each text"),
        ("my_scores:nested", "one number for each text"),
        ("my_scores:nothing", "gave None"),
        ("my_scores:fails", "ZeroDivisionError"),
        ("my_scores:number", "not a function"),
        ("my_scores:absent", "no attribute 'absent'"),
        ("my_scores.py:lengths", "without .py"),
        ("my_scores", "NAME=module:function"),
        ("absent.bin:good", "no file"),
        ("empty.bin:good", "not a fastText model"),
    ],
)
def test_a_fault_names_the_scorer(spec, problem):
    with pytest.raises(LmprepError, match=f"q={spec}.*{problem}"):
        Scorer.parse(f"q={spec}").score(TEXTS)


def test_a_fasttext_model_gives_its_probability_of_the_label(folder):
    (folder / "train.txt").write_text("__label__hq good fine nice\n__label__lq bad awful\n" * 50)
    # The library initialises a tenth of its weights in each thread.
    model = fasttext.train_supervised("train.txt", dim=10, lr=1.0, thread=11, verbose=0)
    model.save_model("model.bin")
    expected = [
        dict(zip(*model.predict(t, k=2), strict=True)) for t in ("good fine nice", "bad awful")
    ]
    for label in ("hq", "__label__hq"):
        scores = Scorer.parse(f"q=model.bin:{label}").score(TEXTS).to_pylist()
        assert scores[:2] == pytest.approx([each["__label__hq"] for each in expected], abs=1e-4)
        assert scores[0] > 0.5 > scores[1]
    for spec in ("model.bin", "model.bin:best"):
        with pytest.raises(LmprepError, match="choose from hq, lq"):
            Scorer.parse(f"q={spec}").check()
    (folder / "train.txt").write_text("__label__lq good fine nice\n__label__hq bad awful\n" * 50)
    model = fasttext.train_supervised("train.txt", dim=10, lr=1.0, thread=11, verbose=0)
    model.save_model("model.bin")
    assert Scorer.parse("q=model.bin:hq").score(TEXTS)[0].as_py() < 0.5  # not the one in memory


def test_an_edit_to_the_module_counts_at_once(folder):
    """As in a notebook. Old scores must not be stored under the new code's fingerprint."""
    assert Scorer.parse("q=my_scores:lengths").score(TEXTS).to_pylist() == [14, 9, 0]
    (folder / "my_scores.py").write_text("lengths = lambda texts: [1, 2, 3]")
    assert Scorer.parse("q=my_scores:lengths").score(TEXTS).to_pylist() == [1, 2, 3]


def test_a_function_without_a_file_may_be_defined_again(monkeypatch):
    monkeypatch.setitem(sys.modules, "notebook", notebook := ModuleType("notebook"))
    fingerprints = []
    for value in 1, 2, 1:
        exec(f"def same(texts): return [{value} for _ in texts]", vars(notebook))
        scorer = Scorer.parse("q=notebook:same")
        assert scorer.score(TEXTS).to_pylist() == [value] * 3
        fingerprints.append(scorer.fingerprint())
    assert fingerprints[0] == fingerprints[2] != fingerprints[1]
