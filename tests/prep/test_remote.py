"""URLs give the same documents as local files."""

import gzip
import random
import sys
import time
from types import SimpleNamespace

import pytest

from lmprep.errors import LmprepError
from lmprep.prep.corpus import CorpusManifest, iter_documents
from lmprep.prep.ingest import ingest
from lmprep.storage import retry
from tests.prep.helpers import A, B, contents, jsonl, parquet, prose, texts, write
from tests.prep.servers import http_server, s3_server

SECRET = "dummy-s3cr3t"


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Dummy credentials only, no proxy, and short pauses between retries."""
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "HF_TOKEN":
        monkeypatch.setenv(name, SECRET)
    for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE":
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    for name in "AWS_PROFILE", "AWS_ENDPOINT_URL_S3":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: time.sleep(0.01))
    monkeypatch.setattr(retry, "time", clock)


@pytest.fixture(params=["http", "http without ranges", "hf", "s3"])
def store(request, tmp_path, monkeypatch):
    """`put(path, content)` saves a file both under `folder` and under `url`."""
    folder = tmp_path / "served/data"
    folder.mkdir(parents=True)
    is_s3 = request.param == "s3"
    with s3_server() if is_s3 else http_server(folder.parent) as traffic:
        traffic.ranges = request.param != "http without ranges"
        monkeypatch.setenv("AWS_ENDPOINT_URL", traffic.url)
        monkeypatch.setenv("HF_ENDPOINT", traffic.url)
        if is_s3:
            from moto.s3.models import s3_backends

            s3 = s3_backends["123456789012"]["aws"]
            s3.reset()
            s3.create_bucket("bucket", "us-east-1")

        def put(path, content):
            write(folder / path, content)
            if is_s3:
                s3.put_object("bucket", f"data/{path}", content)

        root = {"s3": "s3://bucket", "hf": "hf://datasets/org/set"}.get(request.param, traffic.url)
        yield SimpleNamespace(url=f"{root}/data", folder=folder, put=put, traffic=traffic)


def only(*kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)


def noise(count, size=10_000):
    rng = random.Random(count)
    return [rng.randbytes(size // 2).hex() for _ in range(count)]


def assert_same_as_local(tmp_path, store, pattern="{}/", out="out"):
    counts = ingest([pattern.format(store.url)], tmp_path / out)["sources"]
    assert counts == ingest([pattern.format(store.folder)], tmp_path / f"{out}-local")["sources"]
    assert list(iter_documents(tmp_path / out)) == list(iter_documents(tmp_path / f"{out}-local"))


def test_folders_globs_and_files(tmp_path, store):
    store.put("README.md", b"stray")
    store.put("web/a b.parquet", parquet({"text": noise(30)}, row_group_size=7))
    store.put("web/deep/é.jsonl.gz", gzip.compress(jsonl(prose(0, 50))))
    store.put("web/empty.jsonl", b"")
    store.put("books/a.csv", b"id;text\r\n1;x\r\n")
    store.put("books/b.jsonl", jsonl(noise(20)))
    for number, pattern in enumerate(
        ["{}/", "w={}/**/*.parquet", "{}/web/a b.parquet", "{}/books"]
    ):
        assert_same_as_local(tmp_path, store, pattern, f"out{number}")
    with pytest.raises(LmprepError, match=r"absent\.jsonl"):
        ingest([f"{store.url}/absent.jsonl"], tmp_path / "absent")


def test_a_rerun_downloads_only_what_has_changed(tmp_path, store):
    store.put("a/a.jsonl", jsonl(noise(60)))
    store.put("b/b.txt", b"old")
    ingest([f"{store.url}/"], tmp_path / "out")
    store.put("b/b.txt", b"new")
    store.traffic.sent = 0
    assert_same_as_local(tmp_path, store)
    assert store.traffic.sent < 100


@only("s3")
def test_over_a_thousand_objects_and_an_outage(tmp_path, store, capsys):
    for number, text in enumerate(prose(0, 1050, words=5)):
        store.put(f"web/{number:04}.txt", text.encode())
    store.traffic.outage = range(500, 508)
    assert_same_as_local(tmp_path, store)
    assert (store.traffic.failed, len(texts(tmp_path / "out"))) == (8, 1050)
    assert SECRET not in capsys.readouterr().err
    assert not any(SECRET.encode() in data for data in contents(tmp_path / "out").values())


@only("http", "http without ranges", "hf")
@pytest.mark.parametrize("failure", [503, "cut"])
def test_an_outage_in_the_middle(tmp_path, store, failure, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    for number in range(4):
        store.put(f"{number}.parquet", parquet({"text": noise(30 + number)}, row_group_size=9))
    store.traffic.outage, store.traffic.failure = range(6, 14), failure
    assert_same_as_local(tmp_path, store)
    assert store.traffic.failed == 8


@only("http")
def test_a_lasting_outage_is_explained_and_can_be_resumed(tmp_path, store, monkeypatch):
    monkeypatch.setenv("LMPREP_RETRY_SECONDS", "1")
    store.put("a.jsonl", A)
    store.traffic.outage = range(10**6)
    with pytest.raises(LmprepError, match=r"a\.jsonl \(HTTP 503\).*same command"):
        ingest([f"{store.url}/"], tmp_path / "out")
    store.traffic.outage = range(0)
    assert_same_as_local(tmp_path, store)


@only("http", "hf", "s3")
@pytest.mark.parametrize("name", ["jsonl", "parquet"])
def test_max_bytes_reads_only_what_it_needs(tmp_path, store, name):
    written = noise(400)
    content = jsonl(written) if name == "jsonl" else parquet({"text": written}, row_group_size=10)
    for number in range(3):
        store.put(f"{number}.{name}", content)
    ingest([f"{store.url}/"], tmp_path / "out", max_bytes="150kB")
    assert texts(tmp_path / "out") == written[:15]
    assert store.traffic.sent < len(content) / 3


@only("hf", "s3")
def test_a_large_parquet_file_is_shared_out_and_its_other_columns_stay_unread(
    tmp_path, store, monkeypatch
):
    monkeypatch.setattr("lmprep.prep.groups.layout.GROUP_BYTES", 4_000_000)
    content = parquet({"page": noise(80, 50_000), "text": noise(80, 2000)}, row_group_size=20)
    store.put("a.parquet", content)
    assert_same_as_local(tmp_path, store)
    assert len(CorpusManifest.read(tmp_path / "out").groups) == 4
    assert store.traffic.sent < len(content) / 3


@only("http")
@pytest.mark.parametrize(("status", "fails"), [(503, False), (403, True)])
def test_secrets_in_a_url_are_neither_stored_nor_shown(tmp_path, store, command, status, fails):
    store.put("a.jsonl", A + B + b"{\n")
    store.traffic.outage, store.traffic.failure = range(1, 3), status
    url = store.url.replace("://", f"://me:{SECRET}@") + f"/a.jsonl?X-Signature={SECRET}"
    result = command("ingest", url, "-o", tmp_path / "out", "--on-error", "skip", fails=fails)
    assert f"{store.url}/a.jsonl (HTTP {status})" in result.stderr
    assert SECRET not in result.output
    assert not any(SECRET.encode() in data for data in contents(tmp_path / "out").values())
    assert fails or texts(tmp_path / "out", source="a") == ["alpha", "beta"]


@only("s3")
def test_s3_mistakes(tmp_path, store, command):
    store.put("a.jsonl", A)
    result = command(
        "ingest", f"s3://me:{SECRET}/x@bucket/data", "-o", tmp_path / "out", fails=True
    )
    assert "AWS_SECRET_ACCESS_KEY" in result.stderr
    assert SECRET not in result.output
    store.traffic.outage, store.traffic.failure = range(99), 403
    assert "AWS_PROFILE" in command("ingest", store.url, "-o", tmp_path / "out", fails=True).stderr


@only("s3")
def test_a_missing_extra_gives_the_install_command(tmp_path, store, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(LmprepError, match=r'pip install "\.\[s3\]"'):
        ingest([store.url], tmp_path / "out")
