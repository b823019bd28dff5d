"""Compression and encodings."""

import bz2
import gzip
import lzma
import random

import pyarrow as pa
import pytest

from lmprep.prep.ingest import ingest
from lmprep.prep.readers import decoding
from lmprep.storage.streams import zstd
from tests.prep.helpers import A, B, C, jsonl, parquet, prose, read, refusal, write

ABC = ["alpha", "beta", "gamma"]
COMPRESS = {
    "zst": zstd.compress,
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
}


def unended_frame():
    return zstd.ZstdCompressor().compress(A + B, zstd.ZstdCompressor.FLUSH_BLOCK)


@pytest.mark.parametrize("on_error", ["fail", "skip"])
@pytest.mark.parametrize(
    ("extension", "content"),
    [("zst", unended_frame())]
    + [(extension, compress(A + B + C)[:-8]) for extension, compress in COMPRESS.items()]
    + [(extension, b"") for extension in COMPRESS],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_t1_truncated_compression_fails(tmp_path, extension, content, on_error):
    assert "truncated" in refusal(tmp_path, f"a.jsonl.{extension}", content, on_error=on_error)


@pytest.mark.parametrize("extension", COMPRESS)
def test_t2_several_frames(tmp_path, extension):
    content = COMPRESS[extension](A + B) + COMPRESS[extension](C)
    assert read(tmp_path, f"a.JSONL.{extension.upper()}", content)[0] == ABC


def test_t2_skippable_frame_and_zero_padding(tmp_path):
    skippable = bytes.fromhex("502A4D18 04000000 00000000")
    content = skippable + zstd.compress(A + B) + zstd.compress(C)
    assert read(tmp_path, "a.jsonl.zst", content)[0] == ABC
    assert read(tmp_path, "a.jsonl.gz", gzip.compress(A + B + C) + bytes(100))[0] == ABC


@pytest.mark.parametrize("second", [b"junk" * 9, zstd.compress(B)[:4] + b"\xff" * 20])
def test_damage_after_a_whole_zstd_frame_fails(tmp_path, second):
    assert "damaged" in refusal(tmp_path, "a.jsonl.zst", zstd.compress(A) + second)


def test_t3_long_window(tmp_path):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    content = compressor.compress(A + B) + compressor.flush()
    with pytest.raises(zstd.ZstdError, match="too much memory"):
        zstd.decompress(content)
    assert read(tmp_path, "a.jsonl.zst", content)[0] == ABC[:2]


@pytest.mark.parametrize("extension", ["zst", "gz"])
def test_streams_longer_than_a_block(tmp_path, extension):
    written = prose(0, 100, words=4000)
    assert read(tmp_path, f"a.jsonl.{extension}", COMPRESS[extension](jsonl(written)))[0] == written


def test_compression_is_known_by_its_contents(tmp_path):
    assert read(tmp_path, "a.jsonl", gzip.compress(A))[0] == ["alpha"]
    assert read(tmp_path, "a.parquet.gz", gzip.compress(parquet({"text": ABC})))[0] == ABC
    assert "not the gzip" in refusal(tmp_path, "a.jsonl.gz", A)
    damaged = bytearray(gzip.compress(A + B + C))
    damaged[-6] ^= 1
    assert "damaged" in refusal(tmp_path, "b.jsonl.gz", damaged, on_error="skip")


def test_t4_lone_surrogates(tmp_path):
    content = rb'{"text":"a\ud83db\udc00c\ud83d\ude00"}' + b"\n" + rb'{"text":"ok","m":"\ud83d"}'
    found, counts = read(tmp_path, "a.jsonl", content)
    assert (found, counts["repaired"]) == (["a\ufffdb\ufffdc\U0001f600", "ok"], 1)


RAW = [b"alpha", b"caf\xe9 x", b"gamma"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", b"".join(b'{"text":"%s"}\n' % text for text in RAW)),
        ("a.json", b"[%s]" % b",".join(b'{"text":"%s"}' % text for text in RAW)),
        ("a.txt", b"\n".join(RAW)),
        ("a.parquet", parquet({"text": pa.array(RAW).view(pa.string())})),
        (
            "b.parquet",
            parquet(
                {
                    "translation": pa.StructArray.from_arrays(
                        [pa.array(RAW).view(pa.string())], ["en"]
                    )
                }
            ),
        ),
    ],
    ids=["jsonl", "json", "txt", "parquet", "struct"],
)
def test_t5_invalid_utf8_is_repaired_with_a_warning(tmp_path, capsys, name, content):
    found, counts = read(tmp_path, name, content, text_mode="line")
    assert (found, counts["repaired"]) == (["alpha", "caf\ufffd x", "gamma"], 1)
    assert f"{name}, row 1" in (warning := capsys.readouterr().err)
    assert "--encoding" in warning


def test_a_stored_replacement_character_is_no_repair(tmp_path):
    assert read(tmp_path, "a.txt", b"\xef\xbf\xbd\n\xff", text_mode="line")[1]["repaired"] == 1


ACCENTED = ["café “déjà vu” – 5 €", "naïve garçon"]
SAMPLES = {
    "a.txt": "\r\n".join(ACCENTED),
    "a.csv": "\r\n".join(["text", *ACCENTED]),
    "a.jsonl": "".join(f'{{"text": "{text}"}}\r\n' for text in ACCENTED),
}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_encodings_need_no_flag(tmp_path, name, encoding):
    assert read(tmp_path, name, SAMPLES[name].encode(encoding), text_mode="line")[0] == ACCENTED


@pytest.mark.parametrize("name", SAMPLES)
def test_a_code_page_is_refused_until_it_is_named(tmp_path, name):
    content, mode = SAMPLES[name].encode("cp1252"), {"text_mode": "line"}
    assert "--encoding" in refusal(tmp_path, name, content, on_error="skip", **mode)
    assert read(tmp_path, name, content, encoding="windows-1252", **mode)[0] == ACCENTED
    assert read(tmp_path, name, content, encoding="utf-8", **mode)[1]["repaired"] == 2
    assert read(tmp_path, name, SAMPLES[name], encoding="cp1252", **mode)[0] == ACCENTED


def test_a_whole_file_in_a_code_page_is_a_record_that_can_be_skipped(tmp_path):
    write(tmp_path / "in/a.py", "é")
    write(tmp_path / "in/b.py", ACCENTED[0].encode("cp1252"))
    counts = ingest([tmp_path / "in"], tmp_path / "out", on_error="skip")["sources"]["in"]
    assert (counts["kept"], counts["dropped"]) == (1, {"malformed": 1})


def test_a_chinese_code_page(tmp_path):
    text = "床前明月光，疑是地上霜。"
    assert "--encoding" in refusal(tmp_path, "a.txt", text.encode("gbk"))
    assert read(tmp_path, "a.txt", text.encode("gbk"), encoding="gbk")[0] == [text]


def test_a_named_binary_file_is_refused(tmp_path):
    assert "binary" in refusal(tmp_path, "a.txt", random.Random(0).randbytes(3000))
    assert "convert" in refusal(tmp_path, "a.xlsx", b"PK\3\4")
    assert read(tmp_path, "b.txt", "a\0b")[0] == ["a\0b"]


@pytest.mark.parametrize(
    ("name", "content", "mode"),
    [
        ("a.txt", "%s", "file"),
        ("a.txt", "a\n%s", "line"),
        ("a.txt", "a\n\n%s", "separator"),
        ("a.jsonl", '{"text": "%s"}', "file"),
        ("a.json", '[{"text": "%s"}]', "file"),
        ("a.csv", "text\n%s", "file"),
    ],
)
def test_the_limit_on_a_document(tmp_path, monkeypatch, name, content, mode):
    monkeypatch.setattr(decoding, "MAX_DOCUMENT_BYTES", 2**20)
    message = refusal(tmp_path, name, content % ("x" * 2**22), text_mode=mode, on_error="skip")
    assert "limit of 1 MiB" in message
