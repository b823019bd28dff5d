"""No text is in both splits, and a rerun loses nothing unasked."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest

import lmprep
from lmprep.errors import LmprepError
from lmprep.prep.corpus import CorpusManifest
from lmprep.prep.documents import iter_documents
from lmprep.prep.groups import building, keys
from lmprep.prep.ingest import ingest
from tests.prep.helpers import A, B, C, contents, jsonl, origins, prose, texts, write

pytestmark = pytest.mark.usefixtures("small_groups")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(name, written):
    return write(Path(name), written if isinstance(written, bytes) else jsonl(written))


def leaks():
    train, val = ({text.strip() for text in texts("out", split=s)} for s in ("train", "val"))
    return train & val


def refused(flag, *inputs, **options):
    before = contents(Path("out"))
    with pytest.raises(LmprepError, match=flag):
        ingest(inputs, "out", **options)
    assert contents(Path("out")) == before
    assert not Path("out/.lmprep-ingest").exists()


@pytest.mark.parametrize("dedup", ["none", "exact", "near"])
def test_the_held_out_copy_stays_and_every_other_goes(dedup):
    held_out, rest = prose(0, 40), prose(1, 200)
    put("val.jsonl", held_out)
    put("train.jsonl", held_out[:10] + rest + [f"{text}\n" for text in held_out[10:20]])
    put("other.jsonl", [f"\u3000 {text}\xa0" for text in held_out[20:]] + ["its own"])
    inputs = {"a": "other.jsonl", "x": "train.jsonl"}
    counts = ingest(inputs, "out", val={"x": "val.jsonl"}, val_fraction=0, dedup=dedup)["sources"]
    assert texts("out", split="val") == held_out
    assert texts("out", split="train") == ["its own", *rest]
    assert [sum(counts[name]["dropped"].values()) for name in "ax"] == [20, 20]


def test_copies_that_the_hash_parts_are_dropped_from_training(monkeypatch):
    monkeypatch.setattr(keys, "KEYS_AT_ONCE", 20)
    written = prose(0, 300)
    put("in/a.jsonl", written)
    put("in/b.jsonl", [f"{text}\n" for text in written])
    with monkeypatch.context() as patch:  # as the first release stored it
        patch.setattr(building, "separate_splits", lambda *_, **__: None)
        ingest("in", "out", val_fraction=0.3)
    leaked, val, train = leaks(), texts("out", split="val"), texts("out", split="train")
    assert len(leaked) > 100
    refused("--replace", "in", val_fraction=0.3)
    for out in "out", "fresh":
        counts = ingest("in", out, val_fraction=0.3, replace=True)["sources"]
    assert counts["in"]["dropped"] == {"held_out": len(leaked)}
    assert texts("out", split="val") == val
    assert texts("out", split="train") == [text for text in train if text.strip() not in leaked]
    assert contents(Path("out")) == contents(Path("fresh"))


def test_an_append_moves_nothing_stored():
    written = prose(0, 100)
    ingest([put("a.jsonl", written)], "out", val_fraction=0.5)
    before = list(iter_documents("out"))
    put("b.jsonl", [f" {text}" for text in written])
    dropped = ingest(["b.jsonl"], "out", val_fraction=0.5)["sources"]["b"]["dropped"]
    assert set(dropped) == {"held_out", "in_training"}
    assert list(iter_documents("out", source="a")) == before
    assert not leaks()


@pytest.mark.parametrize("dedup", ["none", "exact"])
def test_holding_out_stored_text_takes_replace_and_can_be_undone(dedup):
    options = {"val_fraction": 0, "dedup": dedup}
    ingest([put("a.jsonl", A + B), put("c.jsonl", C)], "out", **options)
    options["val"] = {"c": put("v.jsonl", B)}
    refused("--replace", "c.jsonl", **options)
    ingest("c.jsonl", "out", replace=True, **options)
    assert (texts("out", split="train"), texts("out", split="val")) == (
        ["alpha", "gamma"],
        ["beta"],
    )
    put("v.jsonl", ["delta"])
    ingest(["a.jsonl", "c.jsonl"], "out", replace=True, **options)
    assert texts("out", split="train") == ["alpha", "beta", "gamma"]


def test_val_files_stay_held_out_when_a_later_command_forgets_them():
    ingest({"x": put("a.jsonl", A)}, "out", val={"x": put("v.jsonl", B)})
    ingest({"x": ["a.jsonl", put("b.jsonl", B + C)]}, "out")
    assert (texts("out", split="train"), texts("out", split="val")) == (
        ["alpha", "gamma"],
        ["beta"],
    )


def test_each_string_of_an_evaluation_set_counts_by_itself():
    words = prose(0, 1, words=200)[0].split()
    quotes = {count: " ".join(words[10 * count :][:count]) for count in (7, 8, 11, 12)}
    items = [{"question": quotes[11], "choices": [quotes[7], quotes[8]], "answer": "B"}]
    put("set.jsonl", json.dumps(items[0]).encode())
    put("set.txt", f"first line\n{quotes[12]}\nlast line\n".encode())
    kept = [f"See: {quotes[7]}. Done", f"See: {quotes[11].rpartition(' ')[0]}. Done"]
    dropped = [f"See: {quotes[count].upper()}? Done" for count in (8, 11, 12)] + [quotes[8]]
    ingest([put("a.jsonl", dropped + kept)], "out", exclude=["set.jsonl", "set.txt"])
    assert texts("out") == kept


def test_the_corpus_keeps_its_exclusions():
    x, y, z, w = prose(0, 4)
    ingest([put("a.jsonl", [x, y, z])], "out", exclude=put("x.jsonl", [x]))
    Path("x.jsonl").unlink()
    ingest(["a.jsonl", put("b.jsonl", [x, w])], "out")
    assert texts("out") == [y, z, w]
    refused("--replace", "a.jsonl", "b.jsonl", exclude=put("y.jsonl", [y]))
    refused("name that source", "a.jsonl", exclude="y.jsonl", replace=True)
    ingest(["a.jsonl", "b.jsonl"], "out", exclude="y.jsonl", replace=True)
    assert texts("out") == [z, w]
    ingest(["a.jsonl", "b.jsonl"], "out", exclude="y.jsonl", replace=True, prune=True)
    assert texts("out") == [x, z, x, w]
    [stored] = Path("out").glob("*.ngrams")
    stored.write_bytes(bytes(8))
    with pytest.raises(LmprepError, match="ngrams"):
        lmprep.verify("out")


@pytest.mark.parametrize("max_bytes", [None, 9000])
@pytest.mark.parametrize("absent", ["raw/a/1.jsonl", "raw/a/big.jsonl", "raw/a"])
def test_an_input_that_is_away_for_one_run_changes_nothing(absent, max_bytes, capsys):
    for number, name in enumerate(["a/0", "a/1", "a/big", "a/z", "b/0"]):
        put(f"raw/{name}.jsonl", prose(number, 200 if "big" in name else 3))
    ingest("raw", "out", max_bytes=max_bytes)
    before = contents(Path("out"))
    Path(absent).rename("away")
    ingest("raw", "out", max_bytes=max_bytes)
    assert "--prune" in capsys.readouterr().err
    assert (
        CorpusManifest.read(Path("out")).groups
        == CorpusManifest.model_validate(
            {key: json.loads(before["manifest.json"])[key] for key in ("sources", "groups")}
        ).groups
    )
    Path("away").rename(absent)
    ingest("raw", "out", max_bytes=max_bytes)
    assert contents(Path("out")) == before


def test_other_paths_of_the_same_names_append_or_are_refused():
    for name, content in {"raw/a/0": A, "other/raw/b/0": B, "more/1": C, "clash/0": C}.items():
        put(f"{name}.jsonl", content)
    for inputs in "raw", "other/raw", "a=more":
        ingest(inputs, "out")
    assert texts("out") == ["alpha", "beta", "gamma"]
    refused("another NAME=", "a=clash")
    ingest("a=more", "out", prune=True)
    assert origins("out") == [("a/1.jsonl", 0)]


def test_what_would_overwrite_or_repeat_stored_text_is_refused():
    put("in/0.jsonl", A + B)
    put("in/1.jsonl", C)
    ingest("in", "out")
    refused("--min-chars.*--replace", "in", min_chars=5)
    refused("--max-bytes.*--replace", "in", max_bytes=9)
    Path("in/1.jsonl").rename("in/2.jsonl")
    refused("--prune", "in", replace=True)
    Path("in/2.jsonl").unlink()
    put("in/0.jsonl", A)
    refused("--replace", "in", prune=True)
    refused("--prune", "in", replace=True)
    ingest("in", "out", replace=True, prune=True)
    assert texts("out") == ["alpha"]


def test_a_rerun_leaves_a_released_corpus_as_it_is():
    for name in "raw", "corpus":
        shutil.copytree(Path(__file__).parents[1] / "stored/v1" / name, name)
    put("raw/a/README.md", b"About")
    before = contents(Path("corpus"))
    ingest("raw", "corpus", val_fraction=0.15, dedup="exact")
    assert contents(Path("corpus")) == before | {".lmprep-lock": b""}


@pytest.mark.parametrize("seed", range(6))
def test_no_sequence_of_reruns_loses_or_leaks_a_document(seed):
    rng, pool, away = random.Random(seed), prose(seed, 120, words=12), {}
    options = {"val_fraction": 0.3, "dedup": ["none", "exact"][seed % 2], "workers": 1}

    def some():
        count = rng.choice([2, 8, 8, 8, 200])
        return jsonl(rng.choice(pool) + rng.choice(["", "\n"]) for _ in range(count))

    def step(number):
        present = sorted(Path().glob("[rh]*/*/*.jsonl"))
        action = rng.choice(["add", "add", "hold out", "remove", "restore", "change"])
        if action == "hold out":
            put(f"held/a/{number}.jsonl", [rng.choice(pool), f"unseen {number}"])
        elif action == "remove" and len(present) > 1:
            path = rng.choice([path for path in present if path.name != "first.jsonl"])
            away[path] = path.read_bytes()
            path.unlink()
        elif action == "restore" and away:
            write(*away.popitem())
        else:
            added = f"raw/{rng.choice('abc')}/{number}.jsonl"
            put(rng.choice(present) if action == "change" else added, some())

    put("raw/a/first.jsonl", prose(99, 20))
    ingest("raw", "out", **options)
    outcomes, offered = Counter(), set()
    for number in range(20):
        step(number)
        val = ["a=held/a"] if any(Path().glob("held/a/*")) else []
        before, files = list(iter_documents("out")), contents(Path("out"))
        flags = {}
        while True:
            try:
                ingest("raw", "out", val=val, **options, **flags)
                break
            except LmprepError as error:  # a flag that it names must get us further
                assert contents(Path("out")) == files
                flags[
                    next(
                        f for f in ("replace", "prune") if f"--{f}" in str(error) and f not in flags
                    )
                ] = True
        outcomes[bool(flags)] += 1
        after = list(iter_documents("out"))
        assert not leaks()
        if not flags:
            assert after[: len(before)] == before
            assert files.keys() <= contents(Path("out")).keys()
        if "prune" not in flags:  # only a copy in the other split, or an earlier one, may oust it
            gone = {d["text"].strip() for d in before if Path("raw", d["file"]) in away}
            assert gone <= {d["text"].strip() for d in after}
        if not flags:  # every new text is stored, in one split or the other
            lines = [
                line
                for path in Path().glob("[rh]*/*/*.jsonl")
                for line in path.read_text().splitlines()
            ]
            new = {json.loads(line)["text"].strip() for line in lines} - offered
            assert new <= {d["text"].strip() for d in after}
        offered |= {d["text"].strip() for d in after}
    assert outcomes[True] and outcomes[False]


def test_what_max_bytes_left_unread_is_told(command):
    for number in range(4):
        put(f"in/{number}.jsonl", ["x" * 99 + str(number)] * 3)
    counts = ingest("in", "out", max_bytes=450)["sources"]["in"]
    assert counts["unread"] == {"max_bytes": 450, "files": 3, "first_file": "in/1.jsonl"}
    lmprep.shard("out", "shards", tokenizer="bytes")
    for folder in "out", "shards":
        command("report", folder, "-o", f"{folder}.html")
        assert "in/1.jsonl" in Path(f"{folder}.html").read_text()
    assert "unread" not in ingest("in", "out", max_bytes=1200, replace=True)["sources"]["in"]
