"""Folders that earlier releases stored still open, whole, and go on in the same order."""

import json
import shutil
from pathlib import Path

import pytest

import lmprep
from lmprep.curriculum.accounting.run_folder import StoredRun
from tests.shards.helpers import folder_bytes, write_jsonl
from tests.stored.make import RUNS, STOPPED_AT


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / request.param.name)


def test_every_kind_of_folder_verifies(stored):
    kinds = {lmprep.verify(path.parent)["kind"] for path in stored.rglob("manifest.json")}
    first = {"corpus", "tokenizer", "shards", "tokens", "run", "checkpoint", "model"}
    assert kinds == first | (set() if stored.name == "v1" else {"record"})


@pytest.mark.parametrize("name", ["corpus", "bin", "pt", "bytes"])
def test_every_document_comes_back(stored, name):
    expected = [
        (f"{path.parent.name}/{path.name}", row, text)
        for path in sorted(stored.glob("raw/*/*.jsonl"))
        for row, line in enumerate(path.read_bytes().splitlines())
        if (text := json.loads(line)["text"])
    ]
    assert [(d["file"], d["row"], d["text"]) for d in lmprep.documents(stored / name)] == expected


def test_appending_keeps_the_stored_files_and_the_runs_on_them(stored):
    def data_files():
        files = folder_bytes(stored / "corpus") | folder_bytes(stored / "bin")
        return {item for item in files.items() if item[0] != "manifest.json"}

    before = data_files()
    write_jsonl(stored / "raw/a/zz.jsonl", ["one more document"])
    lmprep.ingest(stored / "raw", stored / "corpus", val_fraction=0.15, dedup="exact", workers=1)
    lmprep.shard(stored / "corpus", stored / "bin", tokenizer=stored / "tokenizer")
    assert before < data_files()
    assert lmprep.audit(stored / "gpt-run")["steps"] == STOPPED_AT


@pytest.mark.parametrize("family", RUNS)
def test_a_run_resumes_and_its_recipe_gives_the_same_order(stored, family):
    expected = json.loads((stored / "expected.json").read_text())[family]
    recipe, run = stored / f"{family}.toml", stored / f"{family}-run"
    assert lmprep.plan(recipe).items() >= expected["plan"].items()
    assert [b.target_ids.sum().item() for b in lmprep.open_stream(recipe)] == expected["batches"]
    assert lmprep.ledger(run)["steps"] == STOPPED_AT
    assert lmprep.train_model(recipe, run)["data_digest"] == expected["data_digest"]
    assert lmprep.audit(run).items() >= expected["ledger"].items()
    losses = [line["loss"] for line in StoredRun(run).metrics()]
    assert losses == pytest.approx(expected["losses"], abs=2e-3)  # processors round differently


def test_a_record_goes_on_in_the_same_order(tmp_path):
    stored = shutil.copytree(Path(__file__).parent / "v2", tmp_path / "moved")
    expected, record = json.loads((stored / "expected.json").read_text()), stored / "record"
    assert lmprep.audit(record)["steps"] == STOPPED_AT
    list(lmprep.open_stream(stored / "record.toml", start_step=STOPPED_AT, record=record))
    assert lmprep.audit(record).items() >= expected["record"]["plan"].items()
