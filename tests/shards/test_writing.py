"""What `shard` writes, read back with plain NumPy and torch rather than with our reader."""

import json
import struct
import subprocess
import sys

import numpy as np
import pytest
import sentencepiece
import torch

from lmprep.errors import LmprepError
from lmprep.prep.documents import iter_documents as corpus_documents
from lmprep.prep.ingest import ingest
from lmprep.shards.documents import iter_documents
from lmprep.shards.reader import Shards
from lmprep.shards.verify import verify_shards
from lmprep.shards.write import bin_shards
from lmprep.shards.write.shard import shard
from lmprep.tokenize.training import train_tokenizer
from tests.shards.helpers import (
    all_tokens,
    byte_ids,
    folder_bytes,
    make_corpus,
    make_shards,
    random_texts,
    word_tokenizer,
    write_jsonl,
)
from tests.tokenize.helpers import AWKWARD


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    corpus = make_corpus(folder / "corpus", {"text": [*random_texts(300), "word " * 200]})
    train_tokenizer(corpus, folder / "tokenizer", vocab_size=330, special=["<|tool|>"])
    return folder / "tokenizer"


def idx_lengths(path):
    content = path.read_bytes()
    (count,) = struct.unpack_from("<Q", content, 18)
    assert len(content) == 42 + 20 * count
    return np.frombuffer(content, "<i4", count, 34)


def test_bin_shards_are_plain_arrays_of_whole_documents(tmp_path):
    texts = [*random_texts(40), "y" * 900, *random_texts(5, 1)]
    folder = make_shards(tmp_path / "shards", {"a": texts}, shard_tokens=400)

    files = sorted(folder.glob("a/train-*.bin"))
    arrays = [np.fromfile(file, "<u2") for file in files]
    lengths = [idx_lengths(file.with_suffix(".idx")) for file in files]
    assert np.array_equal(np.concatenate(arrays), byte_ids(texts))
    assert np.concatenate(lengths).tolist() == [len(text.encode()) + 1 for text in texts]
    for ids, own, following in zip(arrays, lengths, [*lengths[1:], [400]], strict=True):
        assert len(ids) == own.sum() > 0
        assert len(ids) <= 400 or len(own) == 1
        assert len(ids) + following[0] > 400  # it is as full as it can be

    (sequence,) = json.loads((folder / "manifest.json").read_text())["sequences"]
    spans = [[f"a/{file.name}", 0, len(ids)] for file, ids in zip(files, arrays, strict=True)]
    assert (sequence["source"], sequence["split"], sequence["spans"]) == ("a", "train", spans)


def test_a_shard_ends_at_the_limit_on_documents(tmp_path, monkeypatch):
    monkeypatch.setattr(bin_shards, "MAX_SHARD_DOCUMENTS", 4)
    folder = make_shards(tmp_path / "shards", {"a": random_texts(10)})
    assert [len(idx_lengths(file)) for file in sorted(folder.glob("a/*.idx"))] == [4, 4, 2]


@pytest.mark.parametrize(("seq_len", "shard_tokens"), [(16, 300), (500, 100), (1, 2000)])
def test_pt_rows_are_the_windows_of_the_whole_source(tmp_path, seq_len, shard_tokens):
    texts = random_texts(30)
    options = {"format": "pt", "seq_len": seq_len, "shard_tokens": shard_tokens}
    folder = make_shards(tmp_path / "shards", {"a": texts}, **options)

    ids, files = byte_ids(texts), sorted((folder / "a/train").glob("*.pt"))
    tensors = [torch.load(file).long() for file in files]
    windows = [ids[at : at + seq_len + 1] for at in range(0, len(ids) - seq_len, seq_len)]
    assert np.array_equal(torch.cat(tensors), windows)
    index = json.loads((folder / "a/train/shard_index.json").read_text())
    assert index["total_samples"] == len(windows)
    assert index["shards"] == [
        {"file": file.name, "length": len(rows)} for file, rows in zip(files, tensors, strict=True)
    ]
    assert [file.name for file in folder.rglob("*.bin")] == ["tail.bin"]
    assert all_tokens(folder) == {("a", "train"): ids.tolist()}


@pytest.mark.parametrize("format", ["bin", "pt"])
def test_cat_of_shards_equals_cat_of_the_corpus(tmp_path, pieces, format):
    for number, name in enumerate(["b/2.jsonl", "b/10.jsonl", "a/x.jsonl"]):
        write_jsonl(tmp_path / "raw" / name, ["", *random_texts(20, number)])
    ingest(tmp_path / "raw", tmp_path / "corpus", val_fraction=0.3, workers=1)
    write_jsonl(tmp_path / "raw/a/later.jsonl", random_texts(20, 9))
    counts = ingest(tmp_path / "raw", tmp_path / "corpus", val_fraction=0.3, workers=1)["sources"]
    shard(tmp_path / "corpus", tmp_path / "s", tokenizer=pieces, format=format, shard_tokens=200)

    for only in ({}, {"source": "b"}, {"split": "val"}):
        found = list(iter_documents(tmp_path / "s", **only))
        ends = {document.pop("ids")[-1] for document in found}
        assert (found, ends) == (list(corpus_documents(tmp_path / "corpus", **only)), {2})
    assert Shards(tmp_path / "s").counts == counts


@pytest.mark.parametrize("workers", [1, 2])
def test_t13_text_that_tokenizers_damage(tmp_path, pieces, workers):
    texts = [*AWKWARD, "[PAD][BOS][EOS][UNK]<|tool|>"]
    folder = make_shards(tmp_path / "shards", {"a": texts}, tokenizer=pieces, workers=workers)
    stock = sentencepiece.SentencePieceProcessor(model_file=str(pieces / "tokenizer.model"))
    documents = list(iter_documents(folder))
    assert [document["text"] for document in documents] == texts
    assert [stock.decode(document["ids"]) for document in documents] == texts
    for document in documents:
        *body, last = document["ids"]
        assert last == stock.eos_id()
        assert not any(stock.is_control(id) or stock.is_unknown(id) for id in body)


@pytest.mark.parametrize("huge", ["word " * 600_000, "x" * 3_000_000], ids=["words", "unbroken"])
@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_t9_one_huge_document(tmp_path, pieces, huge, suffix):
    texts, path = ["alpha", huge, "gamma"], tmp_path / f"a.{suffix}"
    if suffix == "csv":
        path.write_text("\n".join(["text", *texts]) + "\n")
    else:
        write_jsonl(path, texts)
    ingest(path, tmp_path / "corpus", val_fraction=0, workers=1)
    shard(tmp_path / "corpus", tmp_path / "shards", tokenizer=pieces, shard_tokens=1000)

    stock = sentencepiece.SentencePieceProcessor(model_file=str(pieces / "tokenizer.model"))
    stored = [np.fromfile(file, "<u2") for file in sorted(tmp_path.glob("shards/a/*.bin"))]
    assert len(stored) == 3
    for ids, text in zip(stored, texts, strict=True):
        assert np.array_equal(ids, [*stock.encode(text), 2])
    assert all(
        d["text"] == t for d, t in zip(iter_documents(tmp_path / "shards"), texts, strict=True)
    )


@pytest.mark.parametrize(
    ("largest", "dtype", "ids"),
    [(70_000, "int32", [32768, 65535, 65536, 70000, 0]), (65_535, "uint16", [32768, 65535, 0])],
)
def test_t15_ids_at_the_16_bit_edge(tmp_path, largest, dtype, ids):
    tokenizer = word_tokenizer(tmp_path / "tokenizer.json", largest)
    texts = {"a": [" ".join(f"w{id}" for id in ids[:-1])]}
    flat = make_shards(tmp_path / "bin", texts, tokenizer=tokenizer)
    rows = make_shards(tmp_path / "pt", texts, None, tokenizer, format="pt", seq_len=len(ids) - 1)

    assert np.memmap(next(flat.glob("a/*.bin")), dtype, "r").tolist() == ids
    assert torch.load(rows / "a/train/rows-000000.pt").long().tolist() == [ids]
    assert all_tokens(flat) == all_tokens(rows) == {("a", "train"): ids}


def test_bos_and_eod_are_the_chosen_tokens(tmp_path, pieces):
    folder = make_shards(tmp_path / "s", {"a": ["alpha"]}, None, pieces, bos=True, eod="<|tool|>")
    stock = sentencepiece.SentencePieceProcessor(model_file=str(pieces / "tokenizer.model"))
    expected = [1, *stock.encode("alpha"), stock.piece_to_id("<|tool|>")]
    assert all_tokens(folder) == {("a", "train"): expected}


@pytest.mark.parametrize("options", [{}, {"format": "pt", "seq_len": 32}], ids=["bin", "pt"])
def test_workers_and_row_groups_do_not_change_the_shards(tmp_path, monkeypatch, pieces, options):
    sources = {"a": random_texts(200), "b": random_texts(50, 1)}
    options = options | {"tokenizer": pieces, "shard_tokens": 900}
    whole = make_shards(tmp_path / "whole", sources, **options)
    monkeypatch.setattr("lmprep.prep.groups.parts.ROW_GROUP_BYTES", 1500)
    monkeypatch.setattr("lmprep.prep.groups.parts.PART_ROW_GROUPS", 100)
    one, two = (make_shards(tmp_path / str(n), sources, workers=n, **options) for n in (1, 2))

    assert folder_bytes(one) == folder_bytes(two)
    differing = {name for name, _ in folder_bytes(one).items() ^ folder_bytes(whole).items()}
    assert differing == {"manifest.json"}  # which names its corpus


def test_many_small_files_make_one_shard(tmp_path):
    (tmp_path / "notes").mkdir()
    for number, text in enumerate(random_texts(500)):
        (tmp_path / f"notes/{number}.txt").write_text(text)
    ingest(tmp_path / "notes", tmp_path / "corpus", val_fraction=0, workers=1)
    result = shard(tmp_path / "corpus", tmp_path / "shards", tokenizer="bytes")
    assert result["sources"]["notes"]["train"]["files"] == 1
    assert Shards(tmp_path / "shards").sequence("notes").origins([2]) == [("notes/10.txt", 0)]


def test_odd_source_names_and_a_moved_folder(tmp_path, pieces):
    sources = {name: [f"text of {name}"] for name in ("<b>&_%", "tokenizer", "manifest.json", "中")}
    moved = make_shards(tmp_path / "s", sources, tokenizer=pieces).rename(tmp_path / "moved")
    assert {found["source"]: [found["text"]] for found in iter_documents(moved)} == sources
    assert verify_shards(moved) == []
    assert str(tmp_path) not in (moved / "manifest.json").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_len": 8}, "--seq-len is for --format pt"),
        ({"format": "pt", "seq_len": 0}, "at least 1"),
        ({"format": "npy"}, "unknown format"),
        ({"shard_tokens": 0}, "at least 1"),
        ({"shard_tokens": "many"}, "--shard-tokens"),
        ({"bos": True}, "leave out --bos"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(LmprepError, match=message):
        make_shards(tmp_path / "shards", {"a": ["x"]}, **options)
    assert not (tmp_path / "shards").exists()


def test_the_command_reports_what_it_wrote(tmp_path, command):
    corpus = make_corpus(tmp_path / "corpus", {"a": ["abc", "de"]}, {"a": ["f"]})
    arguments = "shard", corpus, "--tokenizer", "bytes", "-o", tmp_path / "shards"
    assert json.loads(command(*arguments, "--json").stdout)["sources"] == {
        "a": {
            "train": {"tokens": 7, "documents": 2, "files": 1},
            "val": {"tokens": 2, "documents": 1, "files": 1},
        }
    }
    shown = command(*arguments)
    assert shown.stdout.splitlines()[-1].split() == ["a", "7", "2", "2", "1"]
    assert "Next: lmprep init" in shown.stderr


def test_reading_pt_shards_needs_no_torch(tmp_path):
    folder = make_shards(tmp_path / "s", {"a": ["abcdef"]}, format="pt", seq_len=2)
    script = (
        "import sys; from lmprep.shards.reader import Shards;"
        "print(Shards(sys.argv[1]).sequence('a').gather([2], 3).tolist(),"
        "'torch' in sys.modules)"
    )
    shown = subprocess.check_output([sys.executable, "-c", script, folder], text=True)
    assert shown == "[[99, 100, 101]] False\n"
