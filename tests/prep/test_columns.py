"""Further columns and further reasons to drop, from the readers to the parts; and the counts."""

import json

import pyarrow as pa
import pytest

from lmprep.errors import LmprepError
from lmprep.prep.cleaning import Cleaner
from lmprep.prep.corpus import Counts, KeptField, ReadSettings, read_part
from lmprep.prep.groups import tasks
from lmprep.prep.groups.parts import Destination, write_parts
from lmprep.prep.ingest import ingest
from lmprep.prep.inputs.sources import find_inputs
from lmprep.prep.readers.base import FileSection
from tests.prep.helpers import A, B, parquet, write

RECORDS = [
    {"text": f"text {n}" if n % 5 else "", "id": 2**60 + n, "meta": {"url": f"u{n}"}}
    for n in range(3000)
]
KEPT = {
    "id": KeptField(path="id", type="int64"),
    "url": KeptField(path="meta.url", type="string"),
    "score": KeptField(path="score", type="double"),
}


def cleaner_of(tmp_path, files, kept=KEPT, **options):
    paths = [f"a={write(tmp_path / name, content)}" for name, content in files.items()]
    found = find_inputs(paths, [], [], tmp_path / "out", None).files["a"].values()
    settings = ReadSettings(text_fields=["text"], text_mode="line", kept_fields=kept)
    return Cleaner(list(map(FileSection, found)), settings, skip_faults=True, **options)


def stored(tmp_path, cleaner):
    parts = write_parts(cleaner.batches(), Destination(tmp_path / "out", "a", 0, val_fraction=0))
    batches = [batch for part in parts for batch in read_part(tmp_path / "out", part)]
    return parts, pa.Table.from_batches(batches)


def test_kept_fields_reach_the_parts_from_every_format(tmp_path):
    files = {
        "a.json": json.dumps(RECORDS),
        "b.jsonl": "\n".join(map(json.dumps, RECORDS)) + "\n{broken",
        "c.parquet": parquet(pa.Table.from_pylist(RECORDS), row_group_size=700),
        "d.csv": "text,meta.url\nx,007\na,b,c\ny,8\n",
        "e.txt": "plain",
    }
    _, table = stored(tmp_path, cleaner_of(tmp_path, files))
    expected = [(r["text"], r["id"], r["meta"]["url"], None) for r in RECORDS if r["text"]] * 3
    expected += [("x", None, "007", None), ("y", None, "8", None), ("plain", None, None, None)]
    assert table.column_names == ["text", "file", "row", *KEPT]
    assert [tuple(row.values()) for row in table.select(["text", *KEPT]).to_pylist()] == expected


@pytest.mark.parametrize("value", ["7", 1.5, [1], 10**19])
def test_a_field_of_another_type_is_named(tmp_path, value):
    cleaner = cleaner_of(tmp_path, {"a.jsonl": json.dumps({"text": "x", "id": value})})
    with pytest.raises(LmprepError, match=r"'id' of .*a\.jsonl cannot be kept as int64"):
        stored(tmp_path, cleaner)


def test_any_rule_can_drop_and_the_first_reason_counts(tmp_path):
    rules = {
        "odd": lambda batch: batch["id"].to_numpy() % 2 == 1,
        "late": lambda batch: batch["row"].to_numpy() >= 10,
    }
    cleaner = cleaner_of(tmp_path, {"a.json": json.dumps(RECORDS[:20])}, rules=rules)
    parts, table = stored(tmp_path, cleaner)
    counts = Counts.of(parts, read=cleaner.read, repaired=0, dropped=cleaner.dropped)
    assert table["row"].to_pylist() == [2, 4, 6, 8]
    assert list(counts.dropped.items()) == [("empty", 4), ("late", 4), ("odd", 8)]


def test_a_document_that_is_lost_on_its_way_stops_the_run(tmp_path, monkeypatch):
    def lossy(batches, destination):
        return write_parts((batch.slice(1) for batch in batches), destination)

    monkeypatch.setattr(tasks, "write_parts", lossy)
    with pytest.raises(RuntimeError, match="read 2 records, but stored 1"):
        ingest([write(tmp_path / "a.jsonl", A + B)], tmp_path / "out")
    assert not (tmp_path / "out/manifest.json").exists()
