"""URLs give the same documents as local files."""

import gzip
import os
import random
import sys
import time
from types import SimpleNamespace
from urllib.parse import unquote

import pytest

from lmprep.errors import LmprepError
from lmprep.prep.corpus import CorpusManifest
from lmprep.prep.documents import iter_documents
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
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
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
            if path:  # or the object is named as the folder
                write(folder / path, content)
            if is_s3:
                s3.put_object("bucket", os.path.normpath(f"data/{path}"), content)

        root = {"s3": "s3://bucket", "hf": "hf://datasets/org/set"}.get(request.param, traffic.url)
        yield SimpleNamespace(url=f"{root}/data", folder=folder, put=put, traffic=traffic)


def only(*kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)


def noise(count, size=10_000):
    rng = random.Random(count)
    return [rng.randbytes(size // 2).hex() for _ in range(count)]


def assert_same_as_local(tmp_path, store, pattern="{}/", out="out"):
    counts = ingest([pattern.format(store.url)], tmp_path / out, replace=True)["sources"]
    assert (
        counts
        == ingest([pattern.format(store.folder)], tmp_path / f"{out}-local", replace=True)[
            "sources"
        ]
    )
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
def test_an_outage_in_the_middle(tmp_path, store, failure):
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


def refused(tmp_path, url):
    with pytest.raises(LmprepError) as raised:
        ingest([f"a={url}"], tmp_path / "refused")
    assert not (tmp_path / "refused/manifest.json").exists()
    return str(raised.value)


@only("http", "s3")
@pytest.mark.parametrize("lines", [60, 70, 1], ids=["same length", "longer", "shorter"])
def test_a_file_that_changes_while_it_is_read(tmp_path, store, lines):
    store.put("a.txt", (b"a" * 9999 + b"\n") * 60)
    store.traffic.before[2] = lambda: store.put("a.txt", (b"b" * 9999 + b"\n") * lines)
    assert "changed while it was read" in refused(tmp_path, f"{store.url}/a.txt")


@only("http")
def test_a_change_is_seen_in_the_bytes_if_the_server_gives_no_version(tmp_path, store):
    # aiohttp drops what it has buffered when a connection breaks. Were that all of the first
    # answer, only the second would be read, and rightly taken. So half must overfill the buffer.
    size = 8 << 20
    store.put("a.txt", b"a" * size)
    traffic = store.traffic
    traffic.omitted, traffic.outage, traffic.failure = ["ETag"], [1], "cut"
    traffic.before[2] = lambda: store.put("a.txt", b"b" * size)
    assert "changed while it was read" in refused(tmp_path, f"{store.url}/a.txt")


@only("http without ranges")
def test_with_no_length_only_a_file_that_shows_its_own_end_is_read(tmp_path, store):
    store.put("a.jsonl", A + B)
    store.put("a.jsonl.gz", gzip.compress(jsonl(noise(9))))
    store.traffic.omitted = ["Content-Length"]
    assert_same_as_local(tmp_path, store, "{}/a.jsonl.gz")
    store.traffic.outage, store.traffic.failure = range(99), "cut"
    assert "gives no length" in refused(tmp_path, f"{store.url}/a.jsonl")
    assert "truncated" in refused(tmp_path, f"{store.url}/a.jsonl.gz")


@only("http")
@pytest.mark.parametrize("size", [1, 100_000])
def test_a_sign_in_page_is_no_document(tmp_path, store, size):
    page = b"\n<!DOCTYPE html><title>Sign in</title>" + b"x" * size
    for name, content in {"a.txt": page, "a.html": page, "mislabelled.txt": b"words"}.items():
        store.put(name, content)
    store.traffic.content_type = "text/html; charset=utf-8"
    assert "web page" in refused(tmp_path, f"{store.url}/a.txt")
    assert_same_as_local(tmp_path, store, "{}/a.html", "page")
    assert_same_as_local(tmp_path, store, "{}/mislabelled.txt")


@only("http", "hf")
def test_capped_ranges_behind_a_signed_redirect(tmp_path, store):
    store.put("a.jsonl", jsonl(noise(60)))
    store.traffic.largest_range, store.traffic.redirects = 50_000, 0
    assert_same_as_local(tmp_path, store, "{}/a.jsonl")


@only("hf")
def test_the_hub_is_asked_for_a_link_once_and_again_when_it_expires(tmp_path, store):
    store.put("a.jsonl", jsonl(noise(200)))
    store.traffic.redirects = 0
    store.traffic.before[4] = lambda: setattr(store.traffic, "signature", "new")
    assert_same_as_local(tmp_path, store)
    assert store.traffic.requests > 5
    assert store.traffic.redirects == 2


@only("s3", "hf")
def test_a_name_with_brackets_is_that_file_before_it_is_a_pattern(tmp_path, store):
    store.put("x[1].jsonl", A)
    store.put("x1.jsonl", B)
    for name, expected in ("x[1]", "alpha"), ("x[12]", "beta"):
        ingest([f"a={store.url}/{name}.jsonl"], tmp_path / expected)
        assert texts(tmp_path / expected) == [expected]


@only("s3")
@pytest.mark.parametrize("end", ["", "/", "/*.jsonl"])
def test_an_s3_folder_behind_an_empty_object_or_a_narrow_key(tmp_path, store, end):
    store.put("a.jsonl", A)
    store.put("", b"")
    assert_same_as_local(tmp_path, store, "{}" + end)

    def outside(environ):
        asked = unquote(environ["PATH_INFO"] + environ["QUERY_STRING"])
        return None if "data/" in asked else "AccessDenied"

    store.traffic.s3_error = outside
    assert_same_as_local(tmp_path, store, "{}" + end, "narrow")


@only("s3")
@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("ExpiredToken", "expired"),
        ("RequestTimeTooSkewed", "clock"),
        ("InvalidObjectState", "Glacier"),
    ],
)
def test_s3_refusals_name_their_cause(tmp_path, store, code, cause):
    store.put("a.jsonl", A)
    on_download = code == "InvalidObjectState"
    store.traffic.s3_error = lambda asked: (not on_download or "HTTP_RANGE" in asked) and code
    message = refused(tmp_path, f"{store.url}/a.jsonl")
    assert cause in message
    assert "AWS_ACCESS_KEY_ID" not in message
