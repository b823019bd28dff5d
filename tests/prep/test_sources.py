"""Arguments, strays, splits and the command."""

import json
import os
import shlex

import pyarrow.parquet as pq
import pytest

from lmprep.errors import LmprepError
from lmprep.prep.corpus import CorpusManifest
from lmprep.prep.ingest import ingest
from tests.prep.helpers import A, B, C, contents, jsonl, origins, parquet, prose, texts, write
from tests.prep.test_readers import arrow_stream


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(tmp_path, files):
    for name, content in files.items():
        write(tmp_path / name, content)


def labels(corpus="out"):
    return list(dict.fromkeys(file for file, _ in origins(corpus)))


def test_each_form_of_argument(tmp_path):
    names = [
        "raw/top.jsonl",
        "raw/web/b.jsonl",
        "raw/web/a/x.jsonl",
        "one.v2.jsonl",
        "lang=en/a.jsonl",
    ]
    make(tmp_path, dict.fromkeys([*names, "g/1.jsonl", "g/2.txt", "n/d/1.jsonl", "[x].jsonl"], A))
    ingest(["raw", "one.v2.jsonl", "lang=en", "g/*.jsonl", "named=n", "[x].jsonl"], "out")
    assert labels() == [
        "[x]/[x].jsonl",
        "g/1.jsonl",
        "lang=en/a.jsonl",
        "named/d/1.jsonl",
        "one.v2/one.v2.jsonl",
        "raw/top.jsonl",
        "web/a/x.jsonl",
        "web/b.jsonl",
    ]


def test_several_paths_make_one_source_and_no_file_is_read_twice(tmp_path):
    make(tmp_path, {"day1/a.jsonl": A, "day2/a.jsonl": B, "day2/b.jsonl": C})
    ingest(["web=day1", "web=day2", "web=day1", "other=day2/b.jsonl"], "out")
    assert labels() == ["other/b.jsonl", "web/a.jsonl", "web/day2/a.jsonl"]


def test_strays_are_listed_and_passed_over(tmp_path, command):
    strays = ["README.md", "web/README.md", "web/.DS_Store", "web/_SUCCESS", "web/LICENSE.txt"]
    strays += ["web/get.py", "web/a.png", "web/.a.parquet.crc", "web/dataset_info.json"]
    strays += ["notes/README.md"]
    make(tmp_path / "raw", dict.fromkeys(strays, "stray"))
    make(tmp_path / "raw", {"web/a.parquet": parquet({"text": ["a"]}), "web/b.txt": "b"})
    make(tmp_path / "raw", {"notes/a.txt": "c", "notes/blob": bytes(range(256))})
    result = command("ingest", "raw", "-o", "out", "--json")
    assert texts("out") == ["c", "a", "b"]
    listed = json.loads(result.stdout)["passed_over"]
    assert sorted(listed) == sorted([*(f"raw/{name}" for name in strays), "notes/blob"])
    assert all(name in result.stderr for name in listed)


def test_a_source_tree_is_text_throughout(tmp_path):
    kept = ["Makefile", "README.md", "__init__.py", "package.json", "test/a.py", "train/a.py"]
    make(tmp_path / "repo", {name: f"# {name}\n" for name in [*kept, ".git/config", "a.pyc"]})
    ingest(["code=repo"], "out")
    assert texts("out") == [f"# {name}\n" for name in kept]


def test_a_saved_hugging_face_dataset(tmp_path):
    make(tmp_path / "ds", {"dataset_dict.json": '{"splits": []}'})
    for split in "train", "test":
        files = {"data-00000-of-00001.arrow": arrow_stream({"text": [split]}), "state.json": "{}"}
        make(tmp_path / "ds" / split, files | {"dataset_info.json": "{}"})
    with pytest.raises(LmprepError, match="--val"):
        ingest(["ds"], "out")
    ingest(["ds=ds/train"], "out", val="ds=ds/test")
    assert (texts("out", split="train"), texts("out", split="val")) == (["train"], ["test"])
    assert len(labels()) == 2


@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        (["train.jsonl"], ["valid.jsonl"]),
        (["c4-train.00.json", "c4-train.01.json"], ["c4-validation.00.json"]),
        (["data/train-0-ab.jsonl", "data/train-1-cd.jsonl"], ["data/test-0-ef.jsonl"]),
        (["train/0.jsonl", "train/1.jsonl"], ["dev/0.jsonl", "dev/1.jsonl"]),
        (["0_train.jsonl", "1_train.jsonl"], ["0_val.jsonl", "1_val.jsonl"]),
        (["wiki.train.raw"], ["wiki.test.raw"]),
    ],
)
def test_the_commands_offered_for_split_files_work(tmp_path, command, train, held_out):
    for name in train + held_out:
        write(tmp_path / "in" / name, name if name.endswith("raw") else jsonl([name]))
    message = command("ingest", "in", "-o", "out", fails=True).stderr
    offers = [shlex.split(line.partition("lmprep")[2]) for line in message.splitlines()[-3:]]
    outcomes = [(train, held_out), (train + held_out, []), (train, [])]
    for number, (offer, expected) in enumerate(zip(offers, outcomes, strict=True)):
        command(*offer, "-o", f"out{number}", "--val-fraction", 0)
        assert (
            texts(f"out{number}", split="train"),
            texts(f"out{number}", split="val"),
        ) == expected


def test_val_takes_its_files_out_of_a_folder_and_replaces_the_hash_split(tmp_path):
    make(tmp_path, {"in/train.jsonl": jsonl(prose(0, 50)), "in/val.jsonl": B})
    ingest(["in"], "out", val=["in=in/val.jsonl"], val_fraction=0.5)
    assert (texts("out", split="train"), texts("out", split="val")) == (prose(0, 50), ["beta"])


def test_titles_are_not_splits(tmp_path):
    make(tmp_path / "in", {"the-train-robbery.txt": "a", "the-test-of-time.txt": "b"})
    assert ingest(["in"], "out")["sources"]["in"]["kept"] == 2


def test_the_output_and_other_lmprep_folders_are_never_read(tmp_path):
    make(tmp_path, {"in/web/a.jsonl": A})
    for out in "in/out", "in/out", "in/web/second":
        ingest(["in"], out)
        assert labels(out) == ["web/a.jsonl"]
    ingest(["web=in/**/*"], "in/third")
    assert texts("in/third") == ["alpha"]
    with pytest.raises(LmprepError, match="output folder"):
        ingest(["in"], "in")


def test_links_and_odd_names(tmp_path):
    write(tmp_path / "in" / os.fsdecode(b"caf\xe9.txt"), "a")
    (tmp_path / "in/link.txt").symlink_to(write(tmp_path / "b.txt", "b"))
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    os.mkfifo(tmp_path / "in/pipe")
    ingest(["<b>&_%=in", "..=b.txt"], "out")
    assert labels() == ["../b.txt", "<b>&_%/caf\\xe9.txt"]
    assert {path.parent.name for path in tmp_path.rglob("*.parquet")} == {"b", "source"}


def test_options_by_source(tmp_path, command):
    make(tmp_path, {"a.jsonl": jsonl(["x"], "body"), "b.csv": "q,r\né,z\n".encode("cp1252")})
    options = ["--text-field", "body", "--text-field", "b=q,r", "--encoding", "b=cp1252"]
    result = command("ingest", "a.jsonl", "b.csv", "-o", "out", *options)
    assert texts("out") == ["x", "é\nz"]
    assert "Next: lmprep tokenize out" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("a.jsnl", "did you mean 'a.jsonl'"),
        ("'*.csv'", "no file matches"),
        ("empty", "holds no file"),
        ("web=", "NAME=PATH"),
        ("a.jsonl --val b=a.jsonl", "no source"),
        ("a.jsonl --val a=a.jsonl", "only once"),
        ("a.jsonl --text-field aa=text", "did you mean 'a'"),
        ("a.jsonl --val-fraction 1", "--val-fraction"),
        ("a.jsonl --val-fraction nan", "--val-fraction"),
        ("a.jsonl --encoding hex", "unknown --encoding"),
        ("a.jsonl --max-bytes lots", "500MB"),
        ("a.jsonl --max-bytes 2", "larger than --max-bytes"),
        ("a.jsonl --separator x", "--text-mode separator"),
        ("a.jsonl --min-chars 99", "no document"),
    ],
)
def test_mistakes_name_their_fix(tmp_path, command, arguments, expected):
    make(tmp_path, {"a.jsonl": A, "empty/.keep": ""})
    assert expected in command("ingest", *shlex.split(arguments), "-o", "out", fails=True).stderr


def test_a_foreign_manifest_is_left_alone(tmp_path):
    make(tmp_path, {"a.jsonl": A, "out/manifest.json": '{"name": "my app"}'})
    before = contents(tmp_path / "out")
    with pytest.raises(LmprepError, match="did not write it"):
        ingest(["a.jsonl"], "out")
    assert contents(tmp_path / "out") == before


def test_the_split_goes_by_text_and_any_tool_can_read_it(tmp_path, small_groups):
    written = prose(0, 1000, words=5)
    make(tmp_path, {"a.jsonl": jsonl(written), "b.jsonl": jsonl(written[::-1])})
    ingest(["a.jsonl", "b.jsonl"], "out", val_fraction=0.2)
    held_out = texts("out", source="a", split="val")
    assert 160 < len(held_out) < 240
    assert texts("out", source="b", split="val") == held_out[::-1]
    table = pq.read_table("out/val")
    assert table.column_names == ["text", "file", "row"]
    assert table["text"].to_pylist() == held_out + held_out[::-1]
    for part in CorpusManifest.read(tmp_path / "out").parts:
        stored = pq.read_table(tmp_path / "out" / part.file.path)["text"].to_pylist()
        assert (part.documents, part.text_bytes) == (len(stored), len("".join(stored)))


@pytest.mark.parametrize("dedup", ["none", "exact"])
def test_a_first_document_that_must_train_does_so_for_good(tmp_path, dedup):
    make(tmp_path, {"in/m.jsonl": A + B})
    ingest(["in"], "out", val_fraction=0.999, dedup=dedup)
    assert (texts("out", split="train"), texts("out", split="val")) == (["alpha"], ["beta"])
    make(tmp_path, {"in/a.jsonl": jsonl(prose(0, 3000, 3)) + A, "in/m.jsonl": A + B + C})
    ingest(["in"], "out", val_fraction=0.999, dedup=dedup, replace=True)
    assert len(set(texts("out", split="train"))) > 1
    assert "alpha" in set(texts("out", split="train")) - set(texts("out", split="val"))
