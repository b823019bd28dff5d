"""Large inputs, budgets, reruns, kills and full disks."""

import gzip
import itertools
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest

from lmprep.errors import LmprepError
from lmprep.prep.corpus import CorpusManifest
from lmprep.prep.groups import tasks as groups
from lmprep.prep.ingest import ingest
from lmprep.storage.files import locked
from tests.prep.helpers import A, B, C, contents, jsonl, origins, parquet, prose, texts, write

pytestmark = pytest.mark.usefixtures("small_groups")


@pytest.fixture
def raw(tmp_path):
    """Three sources: ranges of large files, a compressed file, and many small files."""
    write(tmp_path / "raw/a/big.jsonl", jsonl(prose(0, 300)))
    write(tmp_path / "raw/a/big.parquet", parquet({"text": prose(1, 200)}, row_group_size=20))
    write(tmp_path / "raw/b/0.jsonl.gz", gzip.compress(jsonl(prose(2, 200) + prose(0, 50))))
    for number, text in enumerate(prose(3, 30)):
        write(tmp_path / f"raw/c/{number:02}.txt", text)
    return tmp_path / "raw"


@pytest.fixture
def opened(monkeypatch):
    """The labels of the inputs that have been read into parts."""
    labels, cleaner = set(), groups.Cleaner

    def spy(sections, *args, **kwargs):
        labels.update(section.file.label for section in sections)
        return cleaner(sections, *args, **kwargs)

    monkeypatch.setattr(groups, "Cleaner", spy)
    return labels


def identities(folder):
    return {p: (p.stat().st_ino, p.stat().st_mtime_ns) for p in folder.rglob("*.parquet")}


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a.parquet"])
def test_a_large_file_is_shared_out_with_its_rows_intact(tmp_path, name):
    written = prose(0, 400)
    written[100] = "long " * 9000
    content = {
        "a.jsonl": b"\xef\xbb\xbf\n" + jsonl(written).replace(b'1"}\n', b'1"}\r\n \r\n\n'),
        "a.txt": "\ufeff" + "\r\n".join(written),
        "a.parquet": parquet({"id": range(400), "text": written}, row_group_size=7),
    }
    ingest([write(tmp_path / name, content[name])], tmp_path / "out", text_mode="line")
    assert len(CorpusManifest.read(tmp_path / "out").groups) > 5
    assert texts(tmp_path / "out") == written
    assert origins(tmp_path / "out") == [(f"a/{name}", row) for row in range(400)]


def test_a_fault_in_a_later_range_has_its_true_line(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl(prose(0, 300)) + b"\n{broken\n" + A)
    with pytest.raises(LmprepError, match=r"a\.jsonl, line 302:"):
        ingest([path], tmp_path / "out")


def test_small_files_share_a_part(tmp_path, raw, monkeypatch):
    monkeypatch.undo()
    ingest([raw / "c"], tmp_path / "out", val_fraction=0)
    [part] = CorpusManifest.read(tmp_path / "out").parts
    assert part.documents == 30


@pytest.mark.parametrize("dedup", ["none", "exact"])
def test_a_rerun_reads_only_what_is_new_or_changed(tmp_path, raw, opened, dedup):
    out = tmp_path / "out"
    first = ingest([raw], out, dedup=dedup)
    before, files, order = contents(out), identities(out), origins(out)
    opened.clear()
    os.utime(raw / "a/big.jsonl", (0, 0))
    assert ingest([raw.rename(tmp_path / "moved").rename(raw)], out, dedup=dedup) == first
    assert (opened, contents(out), identities(out)) == (set(), before, files)

    write(raw / "a/aaa.jsonl", A)
    ingest([raw], out, dedup=dedup)
    assert opened == {"a/aaa.jsonl"}
    assert files.items() < identities(out).items()
    assert origins(out) == [*order, ("a/aaa.jsonl", 0)]


@pytest.mark.parametrize("dedup", ["none", "exact"])
@pytest.mark.parametrize("name", ["a/big.jsonl", "c/07.txt"])
def test_a_change_of_equal_size_and_time_gives_the_bytes_of_a_fresh_run(tmp_path, raw, dedup, name):
    ingest([raw], tmp_path / "out", dedup=dedup)
    status = (raw / name).stat()
    write(raw / name, (raw / name).read_bytes().replace(b" w", b" W", 1))
    os.utime(raw / name, ns=(status.st_atime_ns, status.st_mtime_ns))
    for out in "out", "fresh":
        ingest([raw], tmp_path / out, dedup=dedup, replace=True)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_pruned_inputs_go_and_the_users_own_files_stay(tmp_path, raw, capsys):
    out = tmp_path / "out"
    ingest([raw], out)
    mine = [write(out / "train/b" / name, "mine") for name in ("x", f"00000-000-{0:016}.parquet")]
    shutil.rmtree(raw / "b")
    (raw / "c/07.txt").unlink()
    assert list(ingest([raw], out, prune=True)["sources"]) == ["a", "c"]
    assert "b/0.jsonl.gz\n  c/07.txt" in capsys.readouterr().err
    assert texts(out, source="c") == prose(3, 30)[:7] + prose(3, 30)[8:]
    assert sorted((out / "train/b").iterdir()) == sorted(mine)


def test_sources_that_a_later_command_leaves_out_stay(tmp_path):
    z, a, out = (
        write(tmp_path / "z.jsonl", A + B),
        write(tmp_path / "a.jsonl", B + C),
        tmp_path / "o",
    )
    ingest([z], out, dedup="exact")
    ingest([a], out, dedup="exact")
    assert origins(out) == [("z/z.jsonl", 0), ("z/z.jsonl", 1), ("a/a.jsonl", 1)]
    with pytest.raises(LmprepError, match="--dedup exact"):
        ingest([a], out)
    with pytest.raises(LmprepError, match="name those sources"):
        ingest([write(z, A)], out, dedup="exact", replace=True)
    ingest([a, z], out, dedup="exact", replace=True)
    assert origins(out) == [("z/z.jsonl", 0), ("a/a.jsonl", 0), ("a/a.jsonl", 1)]


def test_new_settings_and_damaged_parts_are_redone(tmp_path, raw):
    ingest([raw], tmp_path / "out", dedup="exact")
    ingest([raw], tmp_path / "out", min_chars=172, replace=True)
    first, second, *_ = sorted((tmp_path / "out").rglob("*.parquet"))
    first.unlink()
    write(second, second.read_bytes()[::-1])
    for out in "out", "fresh":
        ingest([raw], tmp_path / out, min_chars=172)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_a_failed_run_keeps_its_finished_work_and_the_old_corpus(tmp_path, raw, opened, capsys):
    out = tmp_path / "out"
    write(raw / "z/bad.jsonl", A + b"{\n")
    with pytest.raises(LmprepError, match="line 2"):
        ingest([raw], out, workers=1)
    with pytest.raises(LmprepError, match="unfinished"):
        texts(out)
    opened.clear()
    ingest([raw], out, on_error="skip")
    assert opened == {"z/bad.jsonl"}
    before = texts(out)
    write(raw / "c/00.txt", "changed")
    with pytest.raises(LmprepError, match="line 2"):
        ingest([raw], out, replace=True)
    assert texts(out) == before
    assert "unfinished" in capsys.readouterr().err


def test_a_second_writer_is_refused(tmp_path, raw):
    with locked(tmp_path / "out"), pytest.raises(LmprepError, match="in use"):
        ingest([raw], tmp_path / "out")


@pytest.mark.parametrize("budget", [200, 9_000, 30_000, 70_000, 10**6])
def test_max_bytes_takes_the_start_of_each_source(tmp_path, raw, budget):
    ingest([raw], tmp_path / "all")
    counts = ingest([raw], tmp_path / "out", max_bytes=budget, workers=2)["sources"]
    for source in "abc":
        whole = texts(tmp_path / "all", source=source)
        fit = sum(total <= budget for total in itertools.accumulate(map(len, whole)))
        assert texts(tmp_path / "out", source=source) == whole[:fit]
        assert counts[source]["read"] == fit
    before = contents(tmp_path / "out")
    for out in "out", "alone":
        ingest([raw], tmp_path / out, max_bytes=budget, workers=1)
        assert contents(tmp_path / out) == before
    ingest([raw], tmp_path / "all", max_bytes=budget, replace=True)
    assert contents(tmp_path / "all") == before
    ingest([raw], tmp_path / "out", replace=True)
    assert len(texts(tmp_path / "out")) == 780


def test_max_bytes_when_later_files_yield_far_more_text(tmp_path):
    write(tmp_path / "in/0.jsonl", A.replace(b"}", b', "pad": "%s"}' % (b"x" * 9000)))
    for number in range(1, 5):
        write(tmp_path / f"in/{number}.jsonl", jsonl(["y" * 100] * 60))
    write(tmp_path / "in/5.jsonl", jsonl(["z" * 100] * 60) + b"{broken")
    ingest([tmp_path / "in"], tmp_path / "out", max_bytes=9005)
    assert texts(tmp_path / "out") == ["alpha"] + ["y" * 100] * 90
    with pytest.raises(LmprepError, match="line 61"):
        ingest([tmp_path / "in"], tmp_path / "out", max_bytes=90_000, replace=True)


# The command with small groups. Its first argument says whether to use worker processes.
SCRIPT = """
import os, signal, sys
from lmprep.prep import updating
from lmprep.prep.groups import layout
from lmprep.tools.cli import main
layout.GROUP_BYTES = 12_000
updating._WORTH_PROCESSES_BYTES = 0 if sys.argv.pop(1) == "1" else 1 << 40
print(flush=True)
"""
DIES_AT_THE_END = "updating.finish_corpus = lambda *_: os.kill(os.getpid(), signal.SIGKILL)"


def start(*arguments, processes=False, before="", **options):
    command = [
        sys.executable,
        "-B",
        "-c",
        f"{SCRIPT}{before}\nmain()",
        str(int(processes)),
        "ingest",
        *map(str, arguments),
    ]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
    process.stdout.readline()  # the imports are done
    return process


def finish(*arguments, **options):
    process = start(*arguments, **options)
    errors = process.communicate()[1].decode()
    assert process.returncode == 0, errors


def test_worker_processes_give_the_same_bytes(tmp_path, raw):
    finish(raw, "-o", tmp_path / "one", "--dedup", "near", "--workers", 1)
    finish(raw, "-o", tmp_path / "two", "--dedup", "near", "--workers", 2, processes=True)
    assert contents(tmp_path / "one") == contents(tmp_path / "two")


@pytest.mark.parametrize("dedup", ["none", "exact"])
def test_kills_at_random_moments_end_in_the_same_bytes(tmp_path, raw, monkeypatch, dedup):
    monkeypatch.undo()
    monkeypatch.setattr("lmprep.prep.groups.layout.GROUP_BYTES", 12_000)
    options = {"dedup": dedup, "val_fraction": 0.2}
    ingest([raw], tmp_path / "unbroken", **options)
    expected, rng, unfinished = contents(tmp_path / "unbroken"), random.Random(0), 0
    for attempt in range(10):
        out = tmp_path / f"out{attempt}"
        flags = ["-o", out, "--dedup", dedup, "--val-fraction", 0.2]
        # Some never finish, however late a busy machine lets the kill come.
        before = DIES_AT_THE_END if attempt < 3 else ""
        process = start(raw, *flags, processes=not attempt, before=before)
        files = rng.randrange(1, len(expected) * (3 if dedup == "exact" else 1))
        while process.poll() is None and sum(len(f) for _, _, f in os.walk(out)) < files:
            time.sleep(0.002)
        process.send_signal(signal.SIGKILL)
        process.communicate()
        unfinished += not (out / "manifest.json").exists()
        ingest([raw], out, **options)
        assert contents(out) == expected
    assert unfinished >= 3


@pytest.mark.parametrize("dedup", ["none", "exact"])
def test_a_full_disk_is_explained_and_can_be_resumed(tmp_path, raw, dedup):
    def limit_files():  # writes then fail as they do on a full disk or quota
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))

    process = start(raw, "-o", tmp_path / "out", "--dedup", dedup, preexec_fn=limit_files)
    errors = process.communicate()[1].decode()
    assert process.returncode == 1
    assert "no space left" in errors
    assert "Traceback" not in errors
    for out in "out", "unbroken":
        finish(raw, "-o", tmp_path / out, "--dedup", dedup)
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


def test_receipts_that_a_power_cut_emptied_only_cost_time(tmp_path, raw, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(CorpusManifest, "write", lambda *_: 1 / 0)
        ingest([raw], tmp_path / "out")
    receipts = list((tmp_path / "out").rglob("receipts/*.json"))
    assert receipts
    for number, receipt in enumerate(receipts):
        receipt.write_bytes(bytes(number))
    for out in "out", "unbroken":
        ingest([raw], tmp_path / out)
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


def test_parts_and_their_names_reach_the_disk_before_the_manifest(tmp_path, raw, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    ingest([raw], tmp_path / "out")
    before = synced[: synced.index((tmp_path / "out/manifest.json").stat().st_ino)]
    parts = [
        tmp_path / "out" / part.file.path for part in CorpusManifest.read(tmp_path / "out").parts
    ]
    assert {path.stat().st_ino for part in parts for path in (part, part.parent)} <= set(before)


def test_the_name_of_a_remade_part_reaches_the_disk(tmp_path, raw, monkeypatch):
    ingest([raw], tmp_path / "out")
    part = tmp_path / "out" / CorpusManifest.read(tmp_path / "out").parts[0].file.path
    part.unlink()
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    ingest([raw], tmp_path / "out")
    assert {part.stat().st_ino, part.parent.stat().st_ino} <= set(synced)
