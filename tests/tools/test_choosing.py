"""Curation through the commands: what they print, the report, and `run`."""

import json

import pytest

import lmprep
from lmprep.errors import LmprepError
from tests.prep.helpers import parquet, prose, write

TEXTS = [f"<b>row{row}</b> {text}" for row, text in enumerate(prose(0, 300))]


@pytest.fixture
def scored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scores = [row % 6 for row in range(300)]
    return write(tmp_path / "web.parquet", parquet({"text": TEXTS, "score": scores}))


def words(result):
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def test_what_the_commands_print(scored, command):
    command("ingest", "web=web.parquet", "-o", "corpus", "--keep-field", "score")
    assert "web 0 2.5 0 0 1 2.5 4 5 5 5" in words(command("stats", "corpus"))
    flags = "--where", "score >= 2", "--bucket", "top=score >= 5"
    assert "where 100 100" in words(command("curate", "corpus", *flags, "--dry-run"))
    printed = words(command("curate", "corpus", "-o", "chosen", *flags))
    assert printed[2:] == [
        "read 300",
        "dropped: where 100",
        "kept 200",
        "of those, to SOURCE-top 50",
    ]
    first = json.loads(command("cat", "chosen", "--dropped", "--limit", "1").stdout)
    assert first == {"source": "web", "file": "web/web.parquet", "row": 0, "reason": "where"}
    found = json.loads(command("cat", "chosen", "--where", "row = 11").stdout)
    assert (found["source"], found["fields"]) == ("web-top", {"score": 5})


@pytest.mark.slow
def test_the_report_shows_dropped_text_only_when_asked(scored, tmp_path):
    lmprep.ingest({"web": scored}, "corpus", keep_field="score", where="score >= 1")
    lmprep.curate("corpus", "chosen", where="score >= 2.5")
    lmprep.report("chosen", page := tmp_path / "report.html")
    html = page.read_text()
    assert "<td>earlier: where</td><td>50</td><td>250</td>" in html
    assert "<td>where</td><td>100</td><td>150</td>" in html
    assert "where: score" in html and "the threshold, 2.5" in html and "languages" in html
    assert not any(text.split(maxsplit=1)[1][:30] in html for text in TEXTS)
    lmprep.report("chosen", page, examples="corpus")
    assert "&lt;b&gt;row1&lt;/b&gt;" in page.read_text() and "<b>" not in page.read_text()


def is_odd(texts):
    return [int(text.partition("</b>")[0][-1]) % 2 for text in texts]


@pytest.mark.slow
def test_run_curates_and_resumes_only_with_the_same_flags(scored, command):
    flags = "--tokenizer", "bytes", "--max-tokens", "4k", "--set", "model.preset=tiny"
    run = "run", "web=web.parquet", "-o", "out", *flags, "--keep-field=score", "--where=score > 1"
    curation = "--score", f"odd={__name__}:is_odd", "--where", "odd = 1", "--bucket"
    for _ in range(2):
        result = json.loads(command(*run, *curation, "top=score >= 4", "--json").stdout)
        assert list(result["ledger"]["sources"]) == ["web", "web-top"]
    found = {(each["source"], each["row"] % 6) for each in lmprep.documents("out/shards")}
    assert found == {("web", 3), ("web-top", 5)}
    with pytest.raises(LmprepError, match="some of --filter"):
        lmprep.run({"web": scored}, "out")
    options = {"keep_field": "score", "where": ["score > 1", "odd = 1"], "tokenizer": "bytes"}
    with pytest.raises(LmprepError, match="another --bucket"):
        lmprep.run({"web": scored}, "out", score={"odd": f"{__name__}:is_odd"}, **options)


def test_run_does_not_curate_under_shards_that_were_made_without(scored):
    lmprep.ingest({"web": scored}, "out/corpus")
    lmprep.shard("out/corpus", "out/shards", tokenizer="bytes")
    with pytest.raises(LmprepError, match="made without --filter"):
        lmprep.run({"web": scored}, "out", filter="gopher", tokenizer="bytes")
