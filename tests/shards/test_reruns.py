"""`shard` after an append, a change, damage, a kill or a full disk."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import pytest

from lmprep.errors import LmprepError
from lmprep.prep.ingest import ingest
from lmprep.shards.manifest import ShardsManifest
from lmprep.shards.reader import Shards
from lmprep.shards.verify import verify_shards
from lmprep.shards.write import encoding
from lmprep.shards.write.shard import shard
from lmprep.storage.files import locked
from tests.shards.helpers import (
    all_tokens,
    byte_ids,
    flip_byte,
    folder_bytes,
    make_corpus,
    random_texts,
    write_jsonl,
)

BIN = {"tokenizer": "bytes", "shard_tokens": 500, "workers": 1}
PT = BIN | {"format": "pt", "seq_len": 24}
both_formats = pytest.mark.parametrize("options", [BIN, PT], ids=["bin", "pt"])


def add_input(root, name, seed):
    """Each call makes one more corpus part, or changes the one that holds `name`."""
    write_jsonl(root / "raw" / name, random_texts(8, seed))
    ingest(root / "raw", root / "corpus", val_fraction=0, workers=1, replace=True, prune=True)


@pytest.fixture
def root(tmp_path):
    for seed, name in enumerate(["a/0.jsonl", "b/0.jsonl", "a/1.jsonl", "a/2.jsonl"]):
        add_input(tmp_path, name, seed)
    return tmp_path


@pytest.fixture
def encoded(monkeypatch):
    """The corpus parts that get read, as "source/number"."""
    seen, read_part = [], encoding.read_part

    def watched(folder, part):
        seen.append(f"{part.source}/{int(Path(part.file.path).name[:5])}")
        return read_part(folder, part)

    monkeypatch.setattr(encoding, "read_part", watched)
    return seen


def fresh_bytes(root, options):
    shutil.rmtree(root / "fresh", ignore_errors=True)
    shard(root / "corpus", root / "fresh", **options)
    return folder_bytes(root / "fresh")


def stamps(folder):
    files = (folder / name for name in folder_bytes(folder))
    return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in files}


@both_formats
def test_a_rerun_touches_nothing(root, options, encoded):
    shard(root / "corpus", root / "out", **options)
    before, encoded[:] = stamps(root / "out"), []
    shard(root / "corpus", root / "out", **options)
    assert (stamps(root / "out"), encoded) == (before, [])


@both_formats
def test_an_append_encodes_only_what_is_new_and_keeps_a_run_s_pin(root, options, encoded):
    shard(root / "corpus", root / "out", **options)
    old, before, encoded[:] = Shards(root / "out").sequence("a"), stamps(root / "out"), []
    old_ids, old_bounds = old.read(0, old.tokens).tolist(), old.document_bounds().tolist()
    add_input(root, "a/00.jsonl", 7)
    add_input(root, "c/0.jsonl", 8)
    shard(root / "corpus", root / "out", **options)

    assert sorted(encoded) == ["a/3", "c/0"]
    rewritten = {file.name for file, _ in before.items() - stamps(root / "out").items()}
    assert rewritten <= {"manifest.json", "tail.bin", "shard_index.json"}
    assert folder_bytes(root / "out") == fresh_bytes(root, options)
    pinned = Shards(root / "out").sequence("a", tokens=old.tokens)
    assert pinned.identity == old.identity != Shards(root / "out").sequence("a").identity
    assert pinned.read(0, pinned.tokens).tolist() == old_ids
    assert pinned.document_bounds().tolist() == old_bounds


@pytest.mark.parametrize(("options", "redone"), [(BIN, ["a/1"]), (PT, ["a/1", "a/2"])])
def test_a_changed_input_is_redone(root, options, redone, encoded):
    shard(root / "corpus", root / "out", **options)
    encoded.clear()
    add_input(root, "a/1.jsonl", 99)
    shard(root / "corpus", root / "out", **options, replace=True)
    assert sorted(encoded) == redone
    assert folder_bytes(root / "out") == fresh_bytes(root, options)


@both_formats
@pytest.mark.parametrize("name", ["a/0.jsonl", "a/2.jsonl"])
def test_a_removed_input_leaves_no_files(root, options, name):
    shard(root / "corpus", root / "out", **options)
    (root / "raw" / name).unlink()
    ingest(root / "raw", root / "corpus", val_fraction=0, workers=1, prune=True)
    shard(root / "corpus", root / "out", **options, prune=True)
    assert folder_bytes(root / "out") == fresh_bytes(root, options)


@both_formats
def test_a_part_number_that_the_corpus_uses_again(root, options, encoded):
    shard(root / "corpus", root / "out", **options)
    (root / "raw/a/0.jsonl").unlink()
    add_input(root, "a/3.jsonl", 7)
    encoded.clear()
    shard(root / "corpus", root / "out", **options, replace=True)
    assert len(encoded) == (1 if options is BIN else 3)
    texts = [text for seed in (2, 3, 7) for text in random_texts(8, seed)]
    assert all_tokens(root / "out")["a", "train"] == byte_ids(texts).tolist()
    assert folder_bytes(root / "out") == fresh_bytes(root, options)


def test_new_settings_replace_all_of_the_old_files(root):
    for options in (BIN, PT, PT | {"seq_len": 7}, BIN | {"shard_tokens": "1M"}):
        shard(root / "corpus", root / "out", **options, replace=True)
        assert folder_bytes(root / "out") == fresh_bytes(root, options)
    assert not (root / "out/a/train").exists()


@both_formats
def test_a_rerun_repairs_any_damaged_or_lost_file(root, options):
    intact = fresh_bytes(root, options)
    for number, name in enumerate(name for name in sorted(intact) if name != "manifest.json"):
        (flip_byte if number % 2 else Path.unlink)(root / "fresh" / name)
        shard(root / "corpus", root / "fresh", **options)
        assert folder_bytes(root / "fresh") == intact, name


@both_formats
def test_a_rerun_repairs_a_lost_manifest(root, options):
    intact = fresh_bytes(root, options)
    (root / "fresh/manifest.json").unlink()
    with pytest.raises(LmprepError, match="unfinished"):
        Shards(root / "fresh")
    shard(root / "corpus", root / "fresh", **options)
    assert folder_bytes(root / "fresh") == intact


def test_a_large_corpus_puts_several_parts_in_a_shard(root, monkeypatch, encoded):
    shard(root / "corpus", root / "single", tokenizer="bytes")
    monkeypatch.setattr(encoding, "_GROUP_FROM_BYTES", 0)
    monkeypatch.setattr(encoding, "_TASKS_WANTED", 1)
    result = shard(root / "corpus", root / "out", tokenizer="bytes")
    assert result["sources"]["a"]["train"]["files"] == 1
    assert all_tokens(root / "out") == all_tokens(root / "single")

    add_input(root, "a/3.jsonl", 7)
    add_input(root, "a/4.jsonl", 8)
    encoded.clear()
    result = shard(root / "corpus", root / "out", tokenizer="bytes")
    assert (encoded, result["sources"]["a"]["train"]["files"]) == (["a/3", "a/4"], 2)
    assert verify_shards(root / "out") == []


class Killed(BaseException):
    pass


@both_formats
def test_an_update_can_stop_at_every_rename_or_deletion(root, options, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # only for speed
    options = options | {"shard_tokens": "1M", "replace": True}
    shard(root / "corpus", root / "before", **options)
    add_input(root, "a/1.jsonl", 99)
    add_input(root, "b/1.jsonl", 98)
    expected = fresh_bytes(root, options)

    def stopping(function, left):
        def call(*args, **keywords):
            if next(left) <= 0:
                raise Killed
            return function(*args, **keywords)

        return call

    for allowed in count():
        out = shutil.copytree(root / "before", root / f"out{allowed}")
        with monkeypatch.context() as patch:
            left = count(allowed, -1)
            for name in ("replace", "unlink"):
                patch.setattr(os, name, stopping(getattr(os, name), left))
            try:
                shard(root / "corpus", out, **options)
                break
            except Killed:
                pass
        assert not (out / "manifest.json").exists() or verify_shards(out) == []
        shard(root / "corpus", out, **options)
        assert folder_bytes(out) == expected, allowed
    assert allowed > 15


def start_shard(corpus, out, **keywords):
    arguments = ["shard", corpus, "--tokenizer", "bytes", "--shard-tokens", "500", "-o", out]
    # -B: under a limit on file size, Python would leave cut .pyc files behind.
    command = [sys.executable, "-B", "-m", "lmprep", *arguments, "--workers", "2"]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **pipes, **keywords)


def test_kill_9_at_20_random_moments(tmp_path):
    corpus = make_corpus(tmp_path / "corpus", {f"s{n}": random_texts(15, n) for n in range(8)})
    expected, draw, unfinished = fresh_bytes(tmp_path, BIN), random.Random(0), 0
    for attempt in range(20):
        out, files = tmp_path / f"out{attempt}", draw.randrange(1, len(expected))
        with start_shard(corpus, out) as process:
            # By progress rather than by the clock, so that the kills land inside the work.
            while process.poll() is None and sum(len(n) for *_, n in os.walk(out)) < files:
                time.sleep(0.002)
            process.send_signal(signal.SIGKILL)
        if not (out / "manifest.json").exists():
            unfinished += 1
            with pytest.raises(LmprepError, match="unfinished"):
                Shards(out)
        shard(corpus, out, **BIN)
        assert folder_bytes(out) == expected
    assert unfinished


def test_a_full_disk_is_named_and_finished_work_is_kept(tmp_path, encoded):
    sources = {"fits": random_texts(105, words=8), "too-large": ["x" * 2550]}
    assert len("".join(sources["fits"]).encode()) > 2550  # the largest task is finished first
    corpus = make_corpus(tmp_path / "corpus", sources)

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    with start_shard(corpus, tmp_path / "out", preexec_fn=limit_file_size) as process:
        message = process.stderr.read()
    assert process.returncode == 1
    assert "no space left to write" in message
    assert "Traceback" not in message
    shard(corpus, tmp_path / "out", **BIN)
    assert encoded == ["too-large/0"]
    assert folder_bytes(tmp_path / "out") == fresh_bytes(tmp_path, BIN)


def test_a_second_writer_is_refused(root):
    intact = fresh_bytes(root, BIN)
    with locked(root / "fresh"), pytest.raises(LmprepError, match="in use by another"):
        shard(root / "corpus", root / "fresh", **PT)
    assert folder_bytes(root / "fresh") == intact


def test_an_unfinished_corpus_is_refused(root):
    (root / "corpus/manifest.json").unlink()
    with pytest.raises(LmprepError, match=r"unfinished.*lmprep ingest"):
        shard(root / "corpus", root / "out", **BIN)


@pytest.mark.parametrize("damage", [flip_byte, Path.unlink, lambda path: os.truncate(path, 50)])
def test_a_damaged_corpus_part_is_named(root, damage):
    part = next(root.glob("corpus/train/b/*.parquet"))
    damage(part)
    with pytest.raises(LmprepError, match=part.name):
        shard(root / "corpus", root / "out", **BIN)
    assert not (root / "out/manifest.json").exists()


def test_a_user_s_files_are_never_touched(root):
    (root / "out/a").mkdir(parents=True)
    theirs = [root / "out/notes.txt", root / "out/a/train.bin", root / "out/a/x-00000.bin"]
    in_the_way = root / "out/a/train-00001-000-00000.idx"
    for path in (*theirs, in_the_way):
        path.write_text("mine")
    for _ in range(2):
        with pytest.raises(LmprepError, match=f"{in_the_way.name} is in the way"):
            shard(root / "corpus", root / "out", **BIN)
    assert in_the_way.read_text() == "mine"

    in_the_way.unlink()
    for options in (BIN, PT):
        shard(root / "corpus", root / "out", **options, replace=True)
    assert [path.read_text() for path in theirs] == ["mine"] * 3


@pytest.mark.parametrize("finished", [True, False])
def test_a_folder_of_another_kind_is_refused(root, finished):
    other = shutil.copytree(root / "corpus", root / "other")
    if not finished:
        (other / "manifest.json").unlink()
    before = folder_bytes(other)
    with pytest.raises(LmprepError, match="choose another output folder"):
        shard(root / "corpus", other, **BIN)
    assert folder_bytes(other) == before


def test_receipts_that_a_power_cut_emptied_only_cost_time(root, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ShardsManifest, "write", lambda *_: 1 / 0)
        shard(root / "corpus", root / "out", **BIN)
    receipts = list((root / "out").glob(f".*/{'?' * 32}.json"))
    assert receipts
    for number, receipt in enumerate(receipts):
        receipt.write_bytes(bytes(number))
    shard(root / "corpus", root / "out", **BIN)
    assert folder_bytes(root / "out") == fresh_bytes(root, BIN)
