"""Appending needs no flag. Whatever else would take away from stored shards is refused."""

import shlex
import shutil
from pathlib import Path

import pytest

import lmprep
from lmprep.errors import LmprepError
from lmprep.shards.reader import Shards
from lmprep.tools.commands.printing import print_next_after_ingest
from tests.shards.helpers import (
    all_tokens,
    byte_ids,
    folder_bytes,
    make_corpus,
    random_texts,
    write_jsonl,
)

A, B, C = (random_texts(6, seed) for seed in range(3))
STORED = {"a/0.jsonl": A, "a/1.jsonl": B, "b/0.jsonl": C}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shard_files(files, **options):
    """Shard a corpus made afresh, so that only `shard` can refuse."""
    for folder in ("raw", "corpus"):
        shutil.rmtree(folder, ignore_errors=True)
    for name, texts in files.items():
        write_jsonl(Path("raw", name), texts)
    lmprep.ingest("raw", "corpus", val_fraction=0, workers=1)
    lmprep.shard("corpus", "shards", **{"tokenizer": "bytes", "shard_tokens": 300} | options)


def ids_of(files):
    texts = {}
    for name in sorted(files):
        texts.setdefault((name[0], "train"), []).extend(filter(None, files[name]))
    return {name: byte_ids(own).tolist() for name, own in texts.items()}


@pytest.mark.parametrize(
    ("change", "flag"),
    [
        ({"c/0.jsonl": ["new"]}, None),
        ({"a/2.jsonl": ["new"]}, None),
        ({"a/1.jsonl": [*B, "new"]}, None),
        ({"a/1.jsonl": None}, "prune"),
        ({"b/0.jsonl": None}, "prune"),
        ({"a/0.jsonl": [*A, "new"]}, "replace"),
        ({"a/1.jsonl": B[:-1]}, "replace"),
        ({"a/1.jsonl": [*B[:-1], B[-1] + "!"]}, "replace"),
        ({"a/1.jsonl": ["", *B]}, "replace"),  # the same tokens from other rows
        ({"b/0.jsonl": None, "a/0.jsonl": C}, "replace"),
    ],
)
def test_each_change_of_the_corpus_needs_its_flag(change, flag):
    shard_files(STORED)
    before = folder_bytes("shards")
    files = {name: texts for name, texts in (STORED | change).items() if texts}
    for too_weak in {None: [], "prune": [{}], "replace": [{}, {"prune": True}]}[flag]:
        with pytest.raises(LmprepError, match=f"pass --{flag}"):
            shard_files(files, **too_weak)
        assert folder_bytes("shards") == before
    shard_files(files, **({flag: True} if flag else {}))
    assert all_tokens("shards") == ids_of(files)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tokenizer": "bytes"}, "another tokenizer"),
        ({"bos": True}, "no --bos, not --bos"),
        ({"tokenizer": "tokenizer", "eod": "<|x|>"}, "--eod"),
        ({"format": "pt"}, "--format bin, not --format pt"),
        ({"shard_tokens": 50}, "--shard-tokens"),
    ],
)
def test_other_settings_are_refused_by_name(options, cause):
    make_corpus("corpus", {"a": A})
    lmprep.train_tokenizer("corpus", "tokenizer", vocab_size=280, special=["<|x|>"])
    lmprep.shard("corpus", "shards", tokenizer="tokenizer")
    before = folder_bytes("shards")
    with pytest.raises(LmprepError, match=f"(?s){cause}.*--replace"):
        lmprep.shard("corpus", "shards", **options, prune=True)
    assert folder_bytes("shards") == before


def test_after_an_append_the_tokenizer_stays_and_the_hint_appends(command, capsys):
    write_jsonl(Path("raw/a/0.jsonl"), A)
    lmprep.ingest("raw", "corpus", val_fraction=0)
    with pytest.raises(LmprepError, match="give --tokenizer"):
        lmprep.shard("corpus", "shards")
    first = lmprep.train_tokenizer("corpus", "tokenizer", vocab_size=280)["hash"]
    with pytest.raises(LmprepError, match="another --vocab-size"):
        lmprep.train_tokenizer("corpus", "tokenizer", vocab_size=290)
    lmprep.shard("corpus", "shards", tokenizer="tokenizer", bos=True, shard_tokens=99)
    old = Shards("shards").sequence("a")

    write_jsonl(Path("raw/a/1.jsonl"), B)
    lmprep.ingest("raw", "corpus", val_fraction=0)
    tokenize = ["tokenize", "corpus", "-o", "tokenizer", "--vocab-size", 280]
    assert "only `lmprep shard`" in command(*tokenize, fails=True).stderr
    print_next_after_ingest(Path("corpus"), is_new=False)
    command(*shlex.split(capsys.readouterr().err.partition("Next: lmprep")[2]))
    shards = Shards("shards")
    assert (shards.tokenizer_info.hash, shards.sequence("a").documents) == (first, 12)
    assert shards.sequence("a", tokens=old.tokens).identity == old.identity
    command(*tokenize, "--replace")


@pytest.mark.parametrize("bos", [False, True])
def test_shards_keep_a_separator_and_bos_that_are_no_longer_the_default(bos):
    make_corpus("corpus", {"a": A})
    special = ["<|im_end|>", "<|endoftext|>"]
    lmprep.train_tokenizer("corpus", "own", vocab_size=280, model_type="byte-bpe", special=special)
    Path("chat").mkdir()
    shutil.copy("own/tokenizer.json", "chat")
    Path("chat/tokenizer_config.json").write_text('{"eos_token": "<|im_end|>", "bos_token": "<s>"}')
    lmprep.shard("corpus", "shards", tokenizer="chat", bos=bos, eod="<|im_end|>")
    stored = folder_bytes("shards")
    written = {path: path.stat().st_mtime_ns for path in Path("shards").rglob("*.bin")}

    Path("chat/special_tokens_map.json").write_text('{"bos_token": "</s>"}')
    lmprep.shard("corpus", "shards", tokenizer="chat", bos=bos)
    assert folder_bytes("shards") == stored
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert Shards("shards").tokenizer().separator() == "<|im_end|>"
    lmprep.shard("corpus", "shards", tokenizer="chat", bos=bos, replace=True)
    assert Shards("shards").tokenizer().separator() == "<|endoftext|>"


def test_a_bos_that_the_stored_tokenizer_lacks_is_refused_before_anything_changes():
    shard_files(STORED)
    before = folder_bytes("shards")
    with pytest.raises(LmprepError, match="leave out --bos"):
        lmprep.shard("corpus", "shards", bos=True, replace=True)
    assert folder_bytes("shards") == before
