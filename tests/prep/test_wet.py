"""WET files, written here by the letter of the WARC standard."""

import gzip

import pyarrow as pa
import pytest

from lmprep.prep.cleaning import Cleaner
from lmprep.prep.corpus import KeptField, ReadSettings
from lmprep.prep.readers.base import FileSection, InputFile
from lmprep.storage.streams import Location
from tests.prep.helpers import read, refusal, write

PAGES = ["é中\n", "a\r\n\r\nWARC/1.0\r\nb", "word " * 300_000]


def record(body, kind="conversion", length=None):
    body = body.encode() if isinstance(body, str) else body
    head = f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: http://example.org/{len(body)}\r\n"
    return f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body + b"\r\n\r\n"


RECORDS = [record("made: up", "warcinfo"), *map(record, PAGES)]


def test_a_page_is_a_document(tmp_path):
    whole = b"".join(RECORDS)
    for name, content in {
        "a.warc.wet.gz": b"".join(map(gzip.compress, RECORDS)),
        "b.wet.gz": gzip.compress(whole),
        "part-0": whole,
    }.items():
        found, counts = read(tmp_path, name, content)
        assert (found, counts["read"]) == (PAGES, 3)


def test_the_url_is_a_further_column(tmp_path):
    path = str(write(tmp_path / "a.wet", b"".join(RECORDS)))
    section = FileSection(InputFile("a", Location(path, path, None), "wet"))
    settings = ReadSettings(kept_fields={"url": KeptField(path="url", type="string")})
    table = pa.Table.from_batches(Cleaner([section], settings, skip_faults=False).batches())
    assert table["url"].to_pylist() == [f"http://example.org/{len(p.encode())}" for p in PAGES]
    assert table["row"].to_pylist() == [0, 1, 2]


def test_every_cut_inside_a_record_fails(tmp_path):
    last = record("the second")
    for size in range(1, len(last) - 4, 3):
        assert "truncated" in refusal(tmp_path, "a.wet", record("a") + last[:size], on_error="skip")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (record("too long", length=3) + record("b"), "damaged"),
        (record("<html>", "response"), "WET files"),
        (record("a", length=1 << 40), "limit"),
        (b"WARC/1.0\r\nA: " + b"x" * 2_000_000, "header is over"),
        (record("a") + record(b"\xe9"), "row 1: the text is not valid UTF-8"),
    ],
    ids=range(5),
)
def test_bad_records(tmp_path, content, cause):
    assert cause in refusal(tmp_path, "a.warc", content)
