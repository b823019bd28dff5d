"""`curate`, beside plain loops over the records and beside `ingest`."""

import json
import random
import sys
from collections import Counter

import pytest

from lmprep import curate, documents, ingest, verify
from lmprep.errors import LmprepError
from lmprep.prep.corpus import CorpusManifest
from lmprep.prep.groups import curating
from tests.prep.helpers import contents, jsonl, prose, texts, write

SCORERS = """
def sevens(texts): return [text.count("7") for text in texts]
def short(texts): return [1.0] * (len(texts) - 1)
def late(texts): return [1 / (text != "last") for text in texts]
"""


def scored(path, seed, count=200):
    chance = random.Random(seed)
    scores = [chance.choice([None, *range(6)]) for _ in range(count)]
    records = [{"text": t, "score": s} for t, s in zip(prose(seed, count), scores, strict=True)]
    return write(path, "".join(json.dumps(record) + "\n" for record in records))


def make_corpus(folder, names=("web", "wiki"), **options):
    paths = {name: scored(folder / f"{name}.jsonl", len(name)) for name in names}
    ingest(paths, folder / "corpus", keep_field="score", val_fraction=0.1, **options)
    return folder / "corpus"


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write(tmp_path / "own_scorers.py", SCORERS)
    yield make_corpus(tmp_path)
    sys.modules.pop("own_scorers", None)


def by_origin(folder, **options):
    return {(each["file"], each["row"]): each for each in documents(folder, **options)}


def reasons(folder):
    return {key: each["reason"] for key, each in by_origin(folder, dropped=True).items()}


def test_scores_rules_and_buckets_match_a_plain_loop(small_groups, corpus, tmp_path):
    rules = '[[rule]]\nname = "lucky"\nkeep = "sevens >= 9"\nsources = ["web"]'
    result = curate(
        corpus,
        "out",
        where="score >= 1",
        score="sevens=own_scorers:sevens",
        rules=write(tmp_path / "rules.toml", rules),
        bucket={"top": "score >= 5", "good": "score >= 3"},
    )
    kept, dropped = {}, {}
    for key, each in by_origin(corpus).items():
        score, sevens = each["fields"]["score"], each["text"].count("7")
        if not score or (each["source"] == "web" and sevens < 9):
            dropped[key] = "lucky" if score else "where"
        else:
            home = each["source"] + ("-top" if score >= 5 else "-good" if score >= 3 else "")
            kept[key] = each | {"source": home, "fields": {"score": score, "sevens": sevens}}
    assert (by_origin("out"), reasons("out")) == (kept, dropped)
    homes = Counter(each["source"] for each in kept.values())
    assert result["sources"]["web"] == {
        "read": 200,
        "kept": homes["web"] + homes["web-top"] + homes["web-good"],
        "repaired": 0,
        "dropped": Counter(why for (file, _), why in dropped.items() if file.startswith("web")),
        "nulls": {"where": (tmp_path / "web.jsonl").read_text().count("null")},
        "moved": {"web-top": homes["web-top"], "web-good": homes["web-good"]},
    }
    assert verify("out")["ok"]


def test_counts_chain_through_every_curate(tmp_path):
    corpus = make_corpus(tmp_path, where="score >= 1")
    curate(corpus, tmp_path / "a", where="score >= 2", bucket="top=score >= 4")
    curate(tmp_path / "a", out := tmp_path / "b", where="row < 150", bucket="best=score = 5")
    counts, stored = CorpusManifest.read(out).counts(), Counter(d["source"] for d in documents(out))
    assert {name: each["kept"] for name, each in counts.items()} == stored
    for each in counts.values():
        came = each["read"] + sum(each.get("received", {}).values())
        assert came == each["kept"] + sum(
            [*each["dropped"].values(), *each.get("moved", {}).values()]
        )
    assert counts["web-top-best"]["received"] == {"web-top": stored["web-top-best"]}
    assert sum(each["read"] for each in counts.values()) == 400
    assert reasons(out).keys() == by_origin(corpus).keys() - by_origin(out).keys()


@pytest.mark.parametrize("dedup", ["exact", "near"])
def test_duplicates_and_exclusion_are_those_of_ingest(tmp_path, small_groups, dedup):
    base = prose(0, 150, words=60)
    copies = [text + " more" * (n % 2) for n, text in enumerate(base)]
    mixed = random.Random(0).sample(base + copies, 300)
    paths = {n: write(tmp_path / f"{n}.jsonl", jsonl(mixed[i::2])) for i, n in enumerate("ab")}
    options = {"dedup": dedup, "exclude": write(tmp_path / "test.jsonl", jsonl(base[:5]))}
    expected = ingest(paths, tmp_path / "direct", val_fraction=0.3, **options)
    ingest(paths, tmp_path / "raw", val_fraction=0.3)
    result = curate(tmp_path / "raw", out := tmp_path / "out", bucket="odd=row % 2 = 1", **options)
    assert reasons(out) == reasons(tmp_path / "direct")
    assert [c["dropped"] for c in result["sources"].values()] == [
        c["dropped"] for c in expected["sources"].values()
    ]
    assert all(d["source"].endswith("-odd") == d["row"] % 2 for d in documents(out))
    assert curate(tmp_path / "raw", out, bucket="odd=row % 2 = 1", **options) == result


def test_no_edit_puts_a_text_in_both_splits(tmp_path):
    letters = [f"write to u{n}@mail.org about w{n % 20}" for n in range(200)]
    ingest(write(tmp_path / "a.jsonl", jsonl(letters)), raw := tmp_path / "raw", val_fraction=0.05)
    [counts] = curate(raw, out := tmp_path / "out", edit="pii")["sources"].values()
    assert len(texts(out, split="val")) == len(texts(raw, split="val")) > 0
    assert texts(out, split="train")
    assert not set(texts(out, split="train")) & set(texts(out, split="val"))
    assert counts["dropped"] == Counter(reasons(out).values()) == {"held_out": 200 - counts["kept"]}
    assert counts["edited"]["pii"]["documents"] == 200


def test_val_files_are_never_edited_or_dropped(tmp_path):
    val = ["mail a@mail.org", "mail a@mail.org", "x"]
    own = write(tmp_path / "a.jsonl", jsonl(prose(0, 5)))
    ingest(own, raw := tmp_path / "raw", val={"a": write(tmp_path / "v.jsonl", jsonl(val))})
    curate(raw, out := tmp_path / "out", edit="pii", where="chars > 50", dedup="exact")
    assert texts(out, split="val") == val


def test_a_file_of_rules_tunes_and_limits_a_filter(corpus, tmp_path, capsys):
    curate(corpus, "plain", rules=write(tmp_path / "r.toml", '[filter.gopher]\nsources = ["web"]'))
    assert Counter(reasons("plain").values()) == {"gopher.short_doc": 200}
    assert "most of the source 'web'" in capsys.readouterr().err
    tuned = """
        [filter.gopher]
        sources = ["web"]
        short_doc = 30
        enough_stop_words = false
        [[rule]]
        name = "gopher.early"
        keep = "row < 10"
    """
    curate(corpus, "tuned", rules=write(tmp_path / "r.toml", tuned))
    assert reasons("tuned") == {("web/web.jsonl", row): "gopher.early" for row in range(10, 200)}


def test_a_dry_run_shows_first_and_alone_and_writes_nothing(corpus, tmp_path):
    rules = write(tmp_path / "r.toml", '[[rule]]\nname = "even"\nkeep = "row % 2 = 0"')
    options, before = {"where": "row >= 50", "rules": rules}, contents(tmp_path)
    result = curate(corpus, "out", dry_run=True, **options)
    assert contents(tmp_path) == before
    found = {name: (each["first"], each["alone"]) for name, each in result["rules"].items()}
    assert found == {"where": (100, 100), "even": (150, 200)}
    assert [each["row"] % 2 for each in result["rules"]["even"]["examples"]] == [1, 1, 1]
    assert result["sources"] == curate(corpus, "out", **options)["sources"]


@pytest.mark.parametrize("dedup", ["none", "exact"])
def test_it_resumes_and_appends_with_the_bytes_of_one_go(corpus, tmp_path, monkeypatch, dedup):
    options = {"where": "score >= 2", "bucket": "top=score >= 4", "dedup": dedup}
    done, real, allowed = [], curating.CurateTask._curate, [1]

    def dying(task, folder):
        if len(done) >= allowed[0]:
            raise KeyboardInterrupt
        done.append(task.key)
        return real(task, folder)

    monkeypatch.setattr(curating.CurateTask, "_curate", dying)
    with pytest.raises(KeyboardInterrupt):
        curate(corpus, "out", **options)
    allowed[0] = 99
    curate(corpus, "out", **options)
    make_corpus(tmp_path, names=("web", "wiki", "zines"))
    curate(corpus, "out", **options)
    assert len(done) == len(set(done)) == len(CorpusManifest.read(corpus).groups)
    curate(corpus, "whole", **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.slow
def test_processes_give_the_same_bytes(tmp_path, monkeypatch):
    corpus = make_corpus(tmp_path)
    monkeypatch.setattr("lmprep.prep.curate._WORTH_PROCESSES_BYTES", 0)
    for workers in 1, 2:
        options = {"where": "score >= 2", "bucket": "top=score >= 4", "workers": workers}
        curate(corpus, tmp_path / str(workers), **options)
    assert contents(tmp_path / "1") == contents(tmp_path / "2")


def test_a_rerun_takes_nothing_away_unasked(corpus, tmp_path):
    curate(corpus, out := tmp_path / "out", where="score >= 2")
    before = contents(out)
    with pytest.raises(LmprepError, match=r"another --where.*--replace"):
        curate(corpus, out, where="score >= 3")
    with pytest.raises(LmprepError, match="made by `lmprep ingest`"):
        curate(out, corpus)
    with pytest.raises(LmprepError, match="made by `lmprep curate`"):
        ingest(tmp_path / "web.jsonl", out)
    make_corpus(tmp_path, replace=True, min_chars=170)
    with pytest.raises(LmprepError, match=r"has changed.*--replace"):
        curate(corpus, out, where="score >= 2")
    make_corpus(tmp_path, names=["web"], prune=True, replace=True)
    with pytest.raises(LmprepError, match=r"(?s)--prune.*wiki\.jsonl"):
        curate(corpus, out, where="score >= 2")
    assert contents(out) == before
    assert list(curate(corpus, out, where="score >= 2", prune=True)["sources"]) == ["web"]
    curate(corpus, out, where="score >= 3", replace=True)
    curate(corpus, "fresh", where="score >= 3")
    assert contents(out) == contents(tmp_path / "fresh")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "scor > 1"}, "did you mean 'score'"),
        ({"where": "text > 1"}, "text is String"),
        ({"where": "false", "dedup": "exact"}, "no document is left"),
        ({"bucket": "score >= 4"}, "NAME=SQL"),
        ({"bucket": ["a=true", "a=false"]}, "second source 'web-a'"),
        ({"filter": "gofer"}, "did you mean 'gopher'"),
        ({"score": "score=own_scorers:sevens"}, "there is a column 'score'"),
        ({"score": "s=own_scorers:short"}, "own_scorers:short"),
        ({"score": "s=own_scorers:late"}, "own_scorers:late.*ZeroDivisionError"),
        ({"rules": "[filter.gopher]\nshort = 3"}, "did you mean 'short_doc'"),
        ({"rules": "[filter.gopher]\nshort_doc = 'a'"}, r"filter\.gopher\.short_doc"),
        ({"rules": "[[rule]]\nname = 'a'"}, r"rule\.0\.keep"),
        ({"rules": "[edit.pii]\nsources = ['webb']"}, "did you mean 'web'"),
        ({"rules": "[rule"}, "as TOML"),
    ],
)
def test_a_fault_is_named_and_the_output_stays(corpus, tmp_path, options, message):
    ingest({"z": write(tmp_path / "z.jsonl", jsonl([*prose(9, 20), "last"]))}, corpus)
    curate(corpus, out := tmp_path / "out")
    before = contents(out)
    if "rules" in options:
        options = {"rules": write(tmp_path / "rules.toml", options["rules"])}
    with pytest.raises(LmprepError, match=message):
        curate(corpus, out, replace=True, **options)
    assert contents(out) == before


def test_what_exclude_passes_over_is_listed(corpus, tmp_path, capsys):
    write(tmp_path / "evals/test.jsonl", jsonl(prose(7, 2)))
    write(tmp_path / "evals/stats.json", jsonl(prose(8, 2)))
    for function, given, out in (curate, corpus, "curated"), (ingest, "web.jsonl", "ingested"):
        assert function(given, out, exclude="evals")["passed_over"] == ["evals/stats.json"]
        assert "evals/stats.json" in capsys.readouterr().err
