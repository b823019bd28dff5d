"""Curation through the commands: what they print, the report, and `run`."""

import json

import pytest

import lmprep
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
