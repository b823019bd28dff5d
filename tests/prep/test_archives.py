"""Tar and zip files give what the same files in a folder give."""

import gzip
import io
import json
import lzma
import shlex
import tarfile
import zipfile

import pytest

from lmprep.errors import LmprepError
from lmprep.prep.documents import iter_documents
from lmprep.prep.ingest import ingest
from lmprep.storage import archives
from lmprep.storage.streams import zstd
from tests.prep.helpers import (
    A,
    B,
    C,
    contents,
    jsonl,
    origins,
    parquet,
    prose,
    read,
    refusal,
    texts,
    write,
)
from tests.prep.servers import http_server


def tar(members, *others):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
        for info in others:
            archive.addfile(info)
    return sink.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return sink.getvalue()


PACKERS = {
    "a.tar": tar,
    "a.TGZ": lambda members: gzip.compress(tar(members)),
    "a.tar.zst": lambda members: zstd.compress(tar(members)),
    "a_data.xz": lambda members: lzma.compress(tar(members), preset=0),
    "a.zip": zipped,
}
both_kinds = pytest.mark.parametrize("name", ["a.TGZ", "a.zip"])
FILES = {
    "README.md": b"about",
    "__MACOSX/._b.jsonl": b"\0\5",
    "b.jsonl": jsonl(prose(0, 40)),
    "c/d.parquet": parquet({"text": prose(1, 40)}),
    "c/e.jsonl.gz": gzip.compress(jsonl(prose(2, 40))),
    "c/f.tsv": b'id\ttext\n1\t"open\n2\tshut"\n',
    "c/part-00000": A,
    "c/é.txt": "é".encode("utf-16"),
    "logo.png": b"\x89PNG",
}


@pytest.mark.parametrize("name", PACKERS)
@pytest.mark.parametrize("small_bytes", [100, 1 << 20], ids=["streamed", "held"])
def test_an_archive_gives_what_its_folder_gives(tmp_path, monkeypatch, name, small_bytes):
    monkeypatch.setattr(archives, "_SMALL_BYTES", small_bytes)
    for path, content in FILES.items():
        write(tmp_path / "loose" / name / path, content)
    write(tmp_path / "packed" / name, PACKERS[name](FILES))
    loose, packed = (
        ingest([f"s={tmp_path / kind}"], tmp_path / f"{kind}-out", val_fraction=0.3)
        for kind in ("loose", "packed")
    )
    assert loose["sources"] == packed["sources"]
    assert loose["sources"]["s"]["kept"] == 124
    assert list(iter_documents(tmp_path / "loose-out")) == list(
        iter_documents(tmp_path / "packed-out")
    )
    assert {f"s/{name}/README.md", f"s/{name}/logo.png"} <= set(packed["passed_over"])


@both_kinds
def test_an_archive_behind_a_url(tmp_path, monkeypatch, name):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write(tmp_path / "served" / name, PACKERS[name]({"a.jsonl": A, "b.jsonl": B}))
    with http_server(tmp_path / "served") as server:
        ingest([f"{server.url}/{name}"], tmp_path / "all")
        ingest([f"{server.url}/{name}/b*"], tmp_path / "some")
    assert (texts(tmp_path / "all"), texts(tmp_path / "some")) == (["alpha", "beta"], ["beta"])


def test_a_webdataset_and_a_tar_of_tars(tmp_path):
    members = {f"{n:02}.{kind}": b'{"n": %d}' % n for n in range(12) for kind in ("json", "jpg")}
    members |= {f"{n:02}.txt": b"text %d" % n for n in range(12)}
    path = write(tmp_path / "a.tar", tar({"in/x_data.xz": lzma.compress(tar(members), preset=0)}))
    result = ingest([path], tmp_path / "out", val_fraction=0)
    assert texts(tmp_path / "out") == [f"text {n}" for n in range(12)]
    assert origins(tmp_path / "out")[3] == ("a/a.tar/in/x_data.xz/03.txt", 0)
    assert "a/a.tar/in/x_data.xz/*.json" in result["passed_over"]
    deep = zipped({"b.zip": zipped({"c.zip": zipped({"d.jsonl": A})})})
    assert "limit of 2 archives" in refusal(tmp_path, "a.zip", deep)


@both_kinds
def test_a_members_name_is_never_a_path(tmp_path, name):
    secret = write(tmp_path / "secret.parquet", parquet({"text": ["secret"]}))
    members = {"../../up.txt": b"up", str(secret): parquet({"text": ["packed"]})}
    path = write(tmp_path / "in/deep" / name, PACKERS[name](members))
    before = contents(tmp_path)
    ingest([path], tmp_path / "out")
    assert sorted(texts(tmp_path / "out")) == ["packed", "up"]
    assert (f"a/{name}/up.txt", 0) in origins(tmp_path / "out")
    assert {p: data for p, data in contents(tmp_path).items() if p[:4] != "out/"} == before


def test_links_are_passed_over_and_a_name_may_come_once(tmp_path):
    link = tarfile.TarInfo("link.txt")
    link.type, link.linkname = tarfile.SYMTYPE, str(write(tmp_path / "secret.txt", "secret"))
    assert read(tmp_path, "a.tar", tar({"a.txt": b"a"}, link))[0] == ["a"]
    assert "twice" in refusal(tmp_path, "b.tar", tar({"a.txt": b"old", "./a.txt": b"new"}))


@both_kinds
def test_splits_are_refused_with_commands_that_work(tmp_path, command, name):
    members = {"d/train-0.jsonl": A, "d/train-1.jsonl": B, "d/test.jsonl": C}
    message = refusal(tmp_path, name, PACKERS[name](members))
    for number, (way, val) in enumerate([("hold it out", ["gamma"]), ("leave it out", [])]):
        line = message.partition(f"to {way}:")[2].splitlines()[0]
        command(*shlex.split(line)[1:], "-o", out := tmp_path / f"out{number}")
        assert (texts(out, split="train"), texts(out, split="val")) == (["alpha", "beta"], val)
        assert (f"a/{name}/d/train-1.jsonl", 0) in origins(out)
    with pytest.raises(LmprepError, match=r"did you mean 'd/test\.jsonl'"):
        ingest([f"{tmp_path}/{name}/d/tset.jsonl"], tmp_path / "typo")
    with pytest.raises(LmprepError, match="is a part of"):
        ingest({"a": [tmp_path / name / "d/tr*", tmp_path / name / "d"]}, tmp_path / "twice")


def test_flags_reach_the_members_and_a_rerun_notices_them(tmp_path):
    path = write(tmp_path / "a.zip", zipped({"train.txt": A, "test.txt": B, "train2.txt": C}))
    out, options = tmp_path / "out", {"format": "jsonl", "ignore": ["test*"]}
    ingest([path], out, **options)
    assert texts(out) == ["alpha", "gamma"]
    options["ignore"].append("train2*")
    with pytest.raises(LmprepError, match="--replace"):
        ingest([path], out, **options)
    ingest([path], out, replace=True, **options)
    assert texts(out) == ["alpha"]


def test_an_evaluation_set_in_an_archive_may_hold_any_split(tmp_path):
    written = prose(0, 3)
    members = {
        "train.json": json.dumps({"q": written[0]}),
        "test.json": json.dumps({"q": written[1]}),
    }
    exclude = write(tmp_path / "eval.zip", zipped(members))
    assert read(tmp_path, "a.jsonl", jsonl(written), exclude=exclude)[0] == written[2:]


def test_records_in_a_later_archive_need_their_field(tmp_path):
    write(tmp_path / "in/a.zip", zipped({"a.txt": "a"}))
    write(tmp_path / "in/b.zip", zipped({"b.jsonl": jsonl(["b"], "body")}))
    with pytest.raises(LmprepError, match=r"b\.zip/b\.jsonl.*--text-field"):
        ingest([tmp_path / "in"], tmp_path / "out")


@both_kinds
def test_an_archive_beside_its_unpacked_copy_is_refused(tmp_path, name):
    write(tmp_path / "in" / name, PACKERS[name]({"set/a.jsonl": A}))
    write(tmp_path / "in/set/a.jsonl", A)
    with pytest.raises(LmprepError, match=f"--ignore {name}"):
        ingest([tmp_path / "in"], tmp_path / "out")
    ingest([tmp_path / "in"], tmp_path / "out", ignore=name)
    assert texts(tmp_path / "out") == ["alpha"]


WHOLE = tar({"a.txt": b"a" * 600, "b.txt": b"b"})
DAMAGED = {
    "in a member.tar": WHOLE[:700],
    "between members.tar": WHOLE[:1536],
    "in a header.tar": WHOLE[:1600],
    "a bad header.tar": WHOLE.replace(b"b.txt", b"c.txt"),
    "joined.tar": WHOLE + WHOLE,
    "empty.tar": b"",
    "no checksum.tgz": gzip.compress(WHOLE)[:-4],
    "cut.zip": zipped({"a.txt": "a"})[:-9],
    "changed.zip": zipped({"a.txt": "alpha"}, zipfile.ZIP_STORED).replace(b"alpha", b"alphb"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_damage_is_an_error_in_skip_mode_too(tmp_path, name):
    assert "truncated" in refusal(tmp_path, name, DAMAGED[name], on_error="skip")


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "FREE_EXPANSION_BYTES", 100_000)
    large = b"a" * 2_000_000
    for name, content in {
        "a.zip": zipped({"a.txt": large}),
        "a.tar.zst": zstd.compress(tar({"a.txt": large})),
        "b.tar.zst": zstd.compress(tar({"a.txt": b"a"}) + bytes(len(large))),
        "b.zip": zipped({"a.txt.zst": zstd.compress(large)}),
        "c.zip": zipped({"a.tar.zst": zstd.compress(tar({"a.txt": large}))}),
    }.items():
        assert "200 times its size" in refusal(tmp_path, name, content)
    assert "Deflate" in refusal(tmp_path, "d.zip", zipped({"a.txt": "a"}, zipfile.ZIP_BZIP2))
    monkeypatch.setattr(archives, "MAX_MEMBERS", 2)
    assert "limit of 2 members" in refusal(tmp_path, "a.tar", tar(dict.fromkeys("abc", b"x")))


def test_each_line_of_a_text_file_is_excluded_from_inside_an_archive_too(tmp_path):
    questions = prose(5, 3, words=9)
    exclude = write(tmp_path / "eval.zip", zipped({"test.txt": "\n".join(questions).encode()}))
    content = jsonl(["other", f"she asked {questions[1]} again"])
    assert read(tmp_path, "a.jsonl", content, exclude=exclude)[0] == ["other"]
