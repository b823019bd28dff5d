"""`--engine ray` on a two-node cluster on loopback gives the local engine's bytes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import lmprep
from tests.shards.helpers import folder_bytes, random_texts, write_jsonl


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The process that owns the cluster, and the environment with which to reach it."""
    home = tmp_path_factory.mktemp("home")  # Ray keeps its access token there
    env = os.environ | {"HOME": str(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # 0: loopback
    words = [sys.executable, Path(__file__).with_name("ray_cluster.py")]
    with subprocess.Popen(words, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        address = owner.stdout.readline().decode().strip()
        assert address.startswith("127.0.0.1:")
        yield psutil.Process(owner.pid), env | {"RAY_ADDRESS": address}


def kill_a_busy_worker(owner, driver):
    """A Ray worker takes the name of the task that it is running."""
    while driver.poll() is None:
        for process in owner.children(recursive=True):
            try:
                if process.cmdline()[0].startswith("ray::lmprep"):
                    process.send_signal(signal.SIGKILL)
                    return True
            except (psutil.Error, IndexError):
                continue
        time.sleep(0.005)
    return False


@pytest.mark.parametrize(("dedup", "kill"), [("near", False), ("exact", True)])
def test_same_bytes_as_the_local_engine(cluster, tmp_path, dedup, kill):
    owner, env = cluster
    for source in range(4):
        texts = random_texts(1500, seed=source, words=100) + random_texts(100, words=100)
        write_jsonl(tmp_path / f"raw/s{source}/text.jsonl", texts)
    counts = lmprep.ingest(tmp_path / "raw", tmp_path / "corpus", dedup=dedup, workers=1)
    assert counts["sources"]["s3"]["dropped"]["duplicate"] == 100
    lmprep.train_tokenizer(tmp_path / "corpus", tmp_path / "tokenizer", vocab_size=320)
    lmprep.shard(tmp_path / "corpus", tmp_path / "shards", tokenizer=tmp_path / "tokenizer")
    stages = {
        "corpus": ["ingest", "raw", "--dedup", dedup],
        "shards": ["shard", "ray-corpus", "--tokenizer", "tokenizer"],
    }
    for out, words in stages.items():
        command = [sys.executable, "-m", "lmprep", *words, "-o", f"ray-{out}", "--engine", "ray"]
        with subprocess.Popen(command, env=env, cwd=tmp_path) as driver:
            assert not kill or kill_a_busy_worker(owner, driver)
        assert driver.returncode == 0
        assert folder_bytes(tmp_path / f"ray-{out}") == folder_bytes(tmp_path / out)


def test_curate_gives_the_local_bytes_with_a_scorer_from_the_current_folder(cluster, tmp_path):
    for source in range(3):
        write_jsonl(tmp_path / f"raw/s{source}/text.jsonl", random_texts(200, seed=source % 2))
    lmprep.ingest(tmp_path / "raw", tmp_path / "corpus")
    (tmp_path / "mine.py").write_text("def size(texts): return [len(text) for text in texts]")
    command = [sys.executable, "-m", "lmprep", "curate", "corpus", "--dedup=exact"]
    command += ["--score=size=mine:size", "--where=size % 3 > 0", "--bucket=odd=size % 2 = 1"]
    for engine in "local", "ray":
        words = [*command, "-o", engine, "--engine", engine]
        subprocess.run(words, env=cluster[1], cwd=tmp_path, check=True)
    assert folder_bytes(tmp_path / "ray") == folder_bytes(tmp_path / "local")
