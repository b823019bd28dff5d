"""`stats`, beside numpy and a tally."""

from collections import Counter
from datetime import timedelta

import numpy as np
import pytest

from lmprep import ingest, stats
from lmprep.errors import LmprepError
from lmprep.prep.curation import summary
from tests.prep.helpers import parquet, prose, write

CHANCE = np.random.default_rng(0)
TEXTS, SCORES = prose(0, 2000, words=3), CHANCE.random(2000)
KINDS = CHANCE.choice(["a", "b", "c"], 2000)


@pytest.fixture
def corpus(tmp_path, small_groups):
    content = parquet({"text": TEXTS, "score": SCORES, "kind": KINDS})
    paths = {"web": write(tmp_path / "a.parquet", content), "book": write(tmp_path / "b.txt", "é")}
    ingest(paths, tmp_path / "corpus", keep_field="web=score,kind")
    return tmp_path / "corpus"


def test_by_source(corpus):
    book, web = stats(corpus)["groups"].values()
    assert (web["documents"], web["bytes"]) == (2000, len("".join(TEXTS)))
    assert web["columns"]["kind"] == {"nulls": 0, "top": Counter(KINDS)}
    score = web["columns"]["score"]
    assert score["mean"] == pytest.approx(SCORES.mean())
    shares = [float(share) for share in score["quantiles"]]
    assert list(score["quantiles"].values()) == pytest.approx(np.quantile(SCORES, shares))
    assert (book["bytes"], book["columns"]["score"]) == (2, {"nulls": 1})


def test_by_and_where_and_signals(corpus):
    groups = stats(corpus, column="chars", by="kind", where="score > 0.5 OR chars = 1")["groups"]
    assert list(groups) == ["a", "b", "c", "null"]
    chosen = [len(t) for t, s, k in zip(TEXTS, SCORES, KINDS, strict=True) if s > 0.5 and k == "b"]
    assert groups["b"]["documents"] == len(chosen)
    assert groups["b"]["columns"]["chars"]["mean"] == pytest.approx(np.mean(chosen))
    assert stats(corpus, by="kind", where="false") == {"groups": {}}


def test_past_its_limits(corpus, monkeypatch, capsys):
    monkeypatch.setattr(summary, "MOST_NUMBERS", 400)
    monkeypatch.setattr(summary, "MOST_GROUPS", 100)
    score = stats(corpus, column="score")["groups"]["web"]["columns"]["score"]
    assert 0 < abs(score["quantiles"]["0.5"] - np.median(SCORES)) < 0.08
    assert (score["mean"], score["quantiles"]["1"]) == pytest.approx((SCORES.mean(), SCORES.max()))
    assert "seeded sample" in capsys.readouterr().err
    with pytest.raises(LmprepError, match="over 100 groups"):
        stats(corpus, by="score")
    with pytest.raises(LmprepError, match="did you mean 'words'"):
        stats(corpus, column="word")


def test_durations_are_counted_and_grouped_as_text(tmp_path):
    content = parquet({"text": ["a", "b", "c"], "took": [timedelta(days=n) for n in (1, 2, 1)]})
    ingest(write(tmp_path / "a.parquet", content), tmp_path / "corpus", keep_field="took")
    expected = {"P1D": 2, "P2D": 1}
    assert stats(tmp_path / "corpus")["groups"]["a"]["columns"]["took"]["top"] == expected
    groups = stats(tmp_path / "corpus", by="took")["groups"]
    assert {name: group["documents"] for name, group in groups.items()} == expected
