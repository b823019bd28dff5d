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
from tests.prep.helpers import A, B, C, contents, jsonl, parquet, prose, read, refusal, texts, write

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
        ("a.json", b"[%s]" % b",\n".join(b'{"text":"%s"}' % text for text in RAW)),
        ("a.txt", b"\n".join(RAW)),
        ("b.json", b"[%s]" % b",\n".join(b'"%s"' % text for text in RAW)),
        ("a.csv", b"\n".join([b"text", *RAW])),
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
    ids=["jsonl", "json", "txt", "strings", "csv", "parquet", "struct"],
)
def test_t5_invalid_utf8_is_malformed(tmp_path, name, content):
    message = refusal(tmp_path, name, content, text_mode="line")
    if name.endswith("parquet"):
        assert "row 1: the text is not valid UTF-8" in message
    else:
        assert f"line {3 if name == 'a.csv' else 2}: " in message
        assert "--encoding" in message
    found, counts = read(tmp_path, name, content, text_mode="line", on_error="skip")
    assert (found, counts["dropped"], counts["repaired"]) == (ABC[::2], {"malformed": 1}, 0)


@pytest.mark.parametrize(
    ("name", "last", "mode"),
    [
        ("a.jsonl", b'{"text": "\xe9"}', "file"),
        ("a.jsonl", b'{"text": "a", "other": "\xe9"}', "file"),
        ("a.txt", b"\xe9", "file"),
        ("a.txt", b"\xe9", "line"),
        ("a.txt", b"\xe9", "separator"),
    ],
)
def test_a_bad_byte_far_from_the_start_is_named_by_its_line(tmp_path, name, last, mode):
    lines = prose(0, 3000)
    start = jsonl(lines) if name == "a.jsonl" else "\n\n".join(lines[:1500]).encode() + b"\n\n"
    assert "line 3001: bytes" in refusal(tmp_path, name, start + last + b"\n", text_mode=mode)


def test_a_stored_replacement_character_is_no_repair(tmp_path):
    assert read(tmp_path, "a.jsonl", jsonl(["\ufffd", "\ud83d"]))[1]["repaired"] == 1


ACCENTED = ["café “déjà vu” – 5 €", "naïve garçon"]
SAMPLES = {
    "a.txt": "\r\n".join(ACCENTED),
    "a.csv": "\r\n".join(["text", *ACCENTED]),
    "a.jsonl": "".join(f'{{"text": "{text}"}}\r\n' for text in ACCENTED),
}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_bom_decides(tmp_path, name, encoding):
    content = SAMPLES[name].encode(encoding)
    for flag in (), "gbk":
        assert read(tmp_path, name, content, text_mode="line", encoding=flag)[0] == ACCENTED


@pytest.mark.parametrize("text", ["plain words", "простые слова"])
def test_utf16_without_a_bom_is_refused_until_it_is_named(tmp_path, text):
    content = text.encode("utf-16-be")
    assert "utf-16-be" in refusal(tmp_path, "a.txt", content)
    assert "byte order" in refusal(tmp_path, "a.txt", content, encoding="utf-16")
    assert read(tmp_path, "a.txt", content, encoding="utf-16-be")[0] == [text]


@pytest.mark.parametrize("name", SAMPLES)
def test_a_code_page_is_refused_until_it_is_named(tmp_path, name):
    content, mode = SAMPLES[name].encode("cp1252"), {"text_mode": "line"}
    assert "--encoding" in refusal(tmp_path, name, content, **mode)
    assert read(tmp_path, name, content, encoding="windows-1252", **mode)[0] == ACCENTED
    assert "--encoding" in refusal(tmp_path, name, content, encoding="utf-8", **mode)
    assert "--encoding" in refusal(tmp_path, name, content, encoding="ascii", **mode)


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
    assert "bytes" in refusal(tmp_path, "a.txt", random.Random(0).randbytes(3000))
    assert "binary" in refusal(tmp_path, "a.dat", random.Random(0).randbytes(3000))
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


@pytest.mark.parametrize(
    ("name", "start", "blank", "mode"),
    [
        ("a.jsonl", A, b"\n", "file"),
        ("a.jsonl", A, b" \r\n" * 5000 + B, "file"),
        ("a.jsonl", A, b" " * 9999 + b"\n", "file"),
        ("a.json", b"[", b"\n", "file"),
        ("a.csv", b"id,text\n", b",\n", "file"),
        ("a.tsv", b"id\ttext\n", b"\t\n", "file"),
        ("a.txt", b"", b"\r", "line"),
        ("a.txt", b"", b"\n", "separator"),
    ],
    ids=range(8),
)
def test_the_limit_on_blank_lines(tmp_path, monkeypatch, name, start, blank, mode):
    monkeypatch.setattr(decoding, "MAX_BLANK_LINES", 20_000)
    content = zstd.compress(start + blank * (3_000_000 // len(blank)))
    assert "limit of 20,000 blank" in refusal(tmp_path, f"{name}.zst", content, text_mode=mode)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.zst", "a.csv", "a.parquet"])
def test_a_git_lfs_pointer_is_no_document(tmp_path, name):
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 123\n"
    assert "git lfs pull" in refusal(tmp_path, name, pointer, on_error="skip")


def test_text_that_an_earlier_rule_stored_is_not_rewritten_unasked(tmp_path, monkeypatch):
    write(tmp_path / "in/a.txt", b"caf\xe9")
    with monkeypatch.context() as earlier:
        earlier.setattr(decoding, "checked", lambda text, line: text.decode(errors="replace"))
        ingest([tmp_path / "in"], tmp_path / "out")
    before = contents(tmp_path / "out")
    ingest([tmp_path / "in"], tmp_path / "out")
    assert contents(tmp_path / "out") == before
    write(tmp_path / "in/b.txt", "more")
    ingest([tmp_path / "in"], tmp_path / "out")
    assert texts(tmp_path / "out") == ["caf\ufffd", "more"]
