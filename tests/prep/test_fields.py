"""`ingest --keep-field` and `--where`, and the list of what was dropped."""

import datetime
import decimal
import json
import subprocess
import sys
import zipfile
from collections import Counter

import pyarrow as pa
import pytest

from lmprep import documents, ingest
from lmprep.errors import LmprepError
from tests.prep.helpers import contents, parquet, prose, write

RECORDS = [
    {"text": text, "score": None if n % 7 == 0 else n % 5, "meta": {"url": f"u{n}"}, "ok": n > 3}
    for n, text in enumerate(prose(0, 60, words=5))
]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def fields(corpus, name):
    return [document["fields"][name] for document in documents(corpus)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet", "a.arrow", "a.zip"])
def test_where_reads_any_field_and_kept_ones_are_stored(tmp_path, name):
    path, table = tmp_path / name, pa.Table.from_pylist(RECORDS)
    if name == "a.arrow":
        with pa.ipc.new_file(path, table.schema) as file:
            file.write_table(table)
    elif name == "a.zip":
        with zipfile.ZipFile(path, "w") as file:
            file.writestr("b.jsonl", lines(RECORDS))
    else:
        forms = {"a.jsonl": lines(RECORDS), "a.json": json.dumps(RECORDS)}
        write(path, forms.get(name) or parquet(table))
    where = ["score >= 3 AND ok", "url <> 'u8' AND meta.url <> 'u9' AND row < 50 AND chars > 1"]
    out = tmp_path / "out"
    result = ingest({"a": path}, out, keep_field="meta.url:url", where=where, val_fraction=0.3)
    kept = [n for n in range(4, 50) if n % 7 and n % 5 >= 3 and n not in (8, 9)]
    expected = [(n, {"url": f"u{n}"}) for n in kept]
    assert [(d["row"], d["fields"]) for d in documents(out)] == expected
    assert result["sources"]["a"]["dropped"] == {"where": 60 - len(kept)}
    assert result["sources"]["a"]["nulls"] == {"where": len(range(7, 50, 7))}
    dropped = [(d["row"], d["reason"]) for d in documents(out, dropped=True)]
    assert dropped == [(n, "where") for n in range(60) if n not in kept]


def test_csv_has_only_text_and_wet_has_urls(tmp_path):
    csv = write(tmp_path / "a.csv", "text;Score\none;007\ntwo;2\n")
    with pytest.raises(LmprepError, match=r"score >= 3.*TRY_CAST"):
        ingest(csv, tmp_path / "refused", where="score >= 3")
    ingest(csv, tmp_path / "csv", keep_field="score", where="TRY_CAST(score AS DOUBLE) >= 3")
    assert fields(tmp_path / "csv", "score") == ["007"]
    page = "WARC/1.0\r\nWARC-Type: conversion\r\nWARC-Target-URI: {}\r\nContent-Length: 2\r\n\r\n{}"
    pages = page.format("a.org", "aa\r\n\r\n") + page.format("b.com", "bb\r\n\r\n")
    wet = write(tmp_path / "a.wet", pages)
    ingest(wet, tmp_path / "wet", keep_field="url", where="url LIKE '%.com'")
    assert fields(tmp_path / "wet", "url") == ["b.com"]


def test_types_are_kept(tmp_path):
    columns = {
        "id": [2**62],
        "tags": [["a", "b"]],
        "day": [datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)],
        "price": [decimal.Decimal("1.50")],
        "kind": pa.array(["x"]).dictionary_encode(),
        "nan": [float("nan")],
    }
    path = write(tmp_path / "a.parquet", parquet({"text": ["t"], **columns}))
    ingest(path, tmp_path / "out", keep_field=",".join(columns))
    [found] = documents(tmp_path / "out", where="extract(year from day) = 2020 AND price > 1")
    expected = [2**62, ["a", "b"], "2020-01-02 00:00:00+00:00", "1.50", "x", None]
    assert found["fields"] == dict(zip(columns, expected, strict=True))


def test_a_field_may_turn_up_late_or_widen_late(tmp_path, small_groups):
    records = [{"text": f"t{n}", "score": n} for n in range(9000)]
    records[-1] |= {"score": 0.5, "late": "here"}
    paths = {"a": write(tmp_path / "a.jsonl", lines(records)), "b": write(tmp_path / "b.txt", "b")}
    for name, workers in ("one", 1), ("one", 1), ("two", 3):
        ingest(paths, tmp_path / name, keep_field=["score", "a=late"], workers=workers)
    assert fields(tmp_path / "one", "score") == [*range(8999), 0.5, None]
    assert [d["row"] for d in documents(tmp_path / "one", where="late = 'here'")] == [8999]
    assert contents(tmp_path / "one") == contents(tmp_path / "two")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_field": "scor"}, "--keep-field names 'scor'.*did you mean 'score'"),
        ({"where": "scor > 1"}, "--where names 'scor'.*did you mean 'score'"),
        ({"keep_field": "score:row"}, "score:input_row"),
        ({"keep_field": ["score:x", "ok:x"]}, "'x' to both"),
        ({"keep_field": "meta"}, "FIELD.PART"),
        ({"keep_field": "score"}, r"'score' of .*2\.jsonl.*int64.*string"),
    ],
)
def test_a_bad_field_is_named_and_the_corpus_stays(tmp_path, options, message):
    write(tmp_path / "in/1.jsonl", lines(RECORDS))
    write(tmp_path / "in/2.jsonl", lines([{"text": "x", "score": "high"}]))
    ingest({"a": tmp_path / "in"}, out := tmp_path / "out")
    before = list(documents(out))
    with pytest.raises(LmprepError, match=message):
        ingest({"a": tmp_path / "in"}, out, replace=True, **options)
    assert list(documents(out)) == before


def test_other_fields_need_replace_and_val_files_lose_nothing(tmp_path):
    paths = {"a": write(tmp_path / "a.jsonl", lines(RECORDS[10:]))}
    val = {"a": write(tmp_path / "v.jsonl", lines(RECORDS[:10]))}
    ingest(paths, out := tmp_path / "out", val=val, where="score > 3")
    assert len(list(documents(out, split="val"))) == 10
    for options in {"where": "score > 2"}, {"where": "score > 3", "keep_field": "ok"}:
        with pytest.raises(LmprepError, match=r"stored with (--where score > 3|no --keep-field)\."):
            ingest(paths, out, val=val, **options)


def test_every_drop_is_listed(tmp_path, small_groups):
    texts = prose(1, 200)
    path = write(
        tmp_path / "a.jsonl", lines({"text": t} for t in [*texts, "", *texts[:9]]) + "{x\n"
    )
    result = ingest(path, out := tmp_path / "out", dedup="exact", on_error="skip")
    dropped = {each["row"]: each["reason"] for each in documents(out, dropped=True)}
    assert dropped == {200: "empty", 210: "malformed"} | dict.fromkeys(range(201, 210), "duplicate")
    assert Counter(dropped.values()) == result["sources"]["a"]["dropped"]
    assert [d["row"] for d in documents(out, dropped=True, where="reason = 'empty'")] == [200]


@pytest.mark.slow
def test_ingest_needs_neither_polars_nor_numba(tmp_path):
    path = write(tmp_path / "a.jsonl", lines([*RECORDS, {"text": ""}]))
    program = (
        "import lmprep, sys; lmprep.ingest(sys.argv[1], sys.argv[2], keep_field='score');"
        "assert not {'polars', 'numba'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program, path, tmp_path / "out"], check=True)
