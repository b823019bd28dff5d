"""Which files of a folder are data."""

import json
import re
import shlex
from pathlib import Path

import pytest

from lmprep.errors import LmprepError
from lmprep.prep.corpus import CorpusManifest
from lmprep.prep.ingest import ingest
from tests.prep.helpers import A, B, C, origins, parquet, texts, write
from tests.prep.test_readers import arrow_stream


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(files):
    for name, content in files.items():
        write(Path(name), content)


def link(name, target):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).symlink_to(Path(target).absolute())


@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl test.jsonl",
        "train/0.jsonl validation/0.jsonl",
        "train.txt val.txt prepare.py",
        "train.txt val.txt a.py b.py c.py",
        "train/a.txt dev/a.txt prepare.py",
        "train.en valid.en",
        "training.jsonl testing.txt",
        "trainset.jsonl holdout.jsonl",
    ],
)
@pytest.mark.parametrize("expanded", [False, True])
def test_split_names_are_refused_however_they_arrive(names, expanded):
    make({f"d/{name}": A if name.endswith("jsonl") else name for name in names.split()})
    with pytest.raises(LmprepError, match="--val"):
        ingest(sorted(Path("d").iterdir()) if expanded else "d", "out")


def test_only_a_name_makes_a_test_file_a_source():
    make({"d/train.jsonl": A, "d/test.jsonl": B})
    with pytest.raises(LmprepError, match="--val"):
        ingest(["a=d/train.jsonl", "d/test.jsonl"], "out")
    ingest(["d/train.jsonl", "d/test.jsonl"], "out", ignore="test*")
    with pytest.raises(LmprepError, match="--val"):
        ingest("d/test.jsonl", "out")
    ingest("more=d/test.jsonl", "out")
    assert texts("out") == ["alpha", "beta"]


def test_a_source_trees_own_names_are_no_splits():
    names = "train.py test.py c/train.yaml c/eval.yaml training.md testing.md"
    names += " train/a.c train/notes.txt test/a.c test/notes.txt"
    make({f"repo/{name}": name for name in names.split()})
    assert ingest("code=repo", "out")["sources"]["code"]["kept"] == 10


@pytest.mark.parametrize(
    "others",
    [
        [f"{number}.py" for number in range(20)],
        ["paper.tex"],
        ["b.jsonl.lz4"],
        ["b.json.deflate"],
        ["b.pdf", "c.docx"],
        ["_delta_log/0.json"],
    ],
)
def test_what_may_be_data_is_refused_with_a_flag_that_works(command, others):
    make({"d/a.jsonl": A} | {f"d/{name}": "some text" for name in others})
    message = command("ingest", "x=d", "-o", "out", fails=True).stderr
    flags = shlex.split(re.search(r"(--ignore ('.*?'|\w+) ?)+", message)[0])
    command("ingest", "x=d", "-o", "out", *flags)
    assert texts("out") == ["alpha"]
    listed = CorpusManifest.read(Path("out")).passed_over
    assert listed == sorted({f"x/{name.partition('/')[0]}" for name in others})


def test_data_that_is_named_like_a_sidecar_is_read():
    make({"d/a.json": A, "d/stats.json": B, "d/license_plates.jsonl": C, "d/state.jsonl": A})
    make({"d/dataset_info.json": "{}", "d/LICENSE-MIT": "x", "d/urls.txt": "x", "d/a.md5": "x"})
    assert len(ingest("d", "out")["passed_over"]) == 4
    assert texts("out") == ["alpha", "gamma", "alpha", "beta"]


@pytest.mark.parametrize("glob", ["tags", "tags/", "*/tags/*", "d/x/tags", "./d/x/tags/*", "1.*"])
def test_ignore_takes_a_name_a_folder_or_a_path(glob):
    make({"d/x/text/0.jsonl": A, "d/x/tags/1.jsonl": '{"id": 1}'})
    with pytest.raises(LmprepError, match="--ignore"):
        ingest("d", "refused")
    ingest("d", "out", ignore=glob)
    assert texts("out") == ["alpha"]


def test_a_saved_data_set_is_what_its_description_lists():
    state = json.dumps({"_data_files": [{"filename": "data-0.arrow"}]})
    for folder in "ds/a", "ds/stale":
        for name in "data-0", "data-1", "cache-0123456789abcdef", "mine":
            write(Path(folder, f"{name}.arrow"), arrow_stream({"text": [f"{folder}/{name}"]}))
        make({f"{folder}/state.json": state, "ds/dataset_dict.json": '{"splits": ["a"]}'})
    ingest("ds", "out")
    assert texts("out") == ["ds/a/data-0"]
    Path("ds/a/data-0.arrow").unlink()
    with pytest.raises(LmprepError, match=r"data-0\.arrow is missing"):
        ingest("ds", "other")


def test_a_hub_cache_is_the_snapshot_that_its_main_names():
    repo, old, new = "hub/datasets--org--set", "a" * 40, "b" * 40
    make({f"{repo}/blobs/{n}": parquet({"text": [f"blob {n}"]}) for n in range(3)})
    for commit, name, blob in (old, 0, 0), (old, 1, 1), (new, 0, 0), (new, 2, 2):
        link(f"{repo}/snapshots/{commit}/data/{name}.parquet", f"{repo}/blobs/{blob}")
    with pytest.raises(LmprepError, match="snapshots/COMMIT"):
        ingest(repo, "out")
    write(Path(repo, "refs/main"), new)
    ingest({"set": repo}, "out")
    ingest("hub", "all")
    assert texts("out") == texts("all") == ["blob 0", "blob 2"]
    assert origins("out") == [("set/data/0.parquet", 0), ("set/data/2.parquet", 0)]


def test_no_file_is_read_twice_through_links():
    make({"d/b/1.jsonl": A, "d/b/2.jsonl": B})
    ingest("d", "out", val_fraction=0)
    link("d/a", "d/b")
    link("d/b/0.jsonl", "d/b/1.jsonl")
    link("elsewhere.jsonl", "d/b/2.jsonl")
    ingest("d", "out", val_fraction=0)
    assert origins("out") == [("b/1.jsonl", 0), ("b/2.jsonl", 0)]
    counts = ingest("x=d", "held", val="x=elsewhere.jsonl")["sources"]["x"]
    assert (counts["read"], texts("held", split="val")) == (2, ["beta"])


def test_a_folders_own_name_is_no_pattern():
    make({"[D]/a-0.jsonl": A, "[D]/b-0.jsonl": B, "D/a-0.jsonl": C})
    ingest("x=[D]/a-*", "out")
    assert texts("out") == ["alpha"]


def test_a_dict_names_sources():
    make({"web/0.jsonl": A, "clean/web/0.jsonl": '{"body": "b"}', "clean/more.txt": "c"})
    ingest({"web": ["clean/web", Path("clean/more.txt")]}, "out", text_field={"web": "body"})
    assert texts("out") == ["b", "c"]


def test_litter_among_the_files_that_a_shell_expanded_is_passed_over():
    make({"ds/data-0.arrow": arrow_stream({"text": ["a"]})})
    make({"ds/cache-0123456789abcdef.arrow": arrow_stream({"text": ["a"]})})
    ingest(sorted(Path("ds").iterdir()), "out")
    assert texts("out") == ["a"]
