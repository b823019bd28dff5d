"""Writing inputs and reading corpora back."""

import csv
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmprep.errors import LmprepError
from lmprep.prep.documents import iter_documents
from lmprep.prep.ingest import ingest

BOM = b"\xef\xbb\xbf"
A, B, C = (b'{"text":"%s"}\n' % word for word in (b"alpha", b"beta", b"gamma"))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def jsonl(texts, field="text"):
    return "".join(json.dumps({field: text}) + "\n" for text in texts).encode()


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def parquet(columns, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, **options)
    return sink.getvalue().to_pybytes()


def prose(seed, count, words=30):
    """Distinct texts of made-up words."""
    rng = random.Random(seed)
    return [" ".join(f"w{rng.randrange(5000)}" for _ in range(words)) for _ in range(count)]


def texts(corpus, **filters):
    return [document["text"] for document in iter_documents(corpus, **filters)]


def origins(corpus):
    return [(document["file"], document["row"]) for document in iter_documents(corpus)]


def contents(folder):
    """Every file's bytes, hidden ones too."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def read(tmp_path, name, content, **options):
    """The texts and counts that one file gives."""
    out = tmp_path / f"corpus-{len(list(tmp_path.iterdir()))}"
    [counts] = ingest([write(tmp_path / name, content)], out, **options)["sources"].values()
    found = texts(out)
    assert counts["read"] - sum(counts["dropped"].values()) == counts["kept"] == len(found)
    return found, counts


def refusal(tmp_path, name, content, **options):
    """The message with which one file is refused."""
    with pytest.raises(LmprepError) as raised:
        ingest([write(tmp_path / name, content)], tmp_path / "refused", **options)
    assert name in str(raised.value)
    assert not (tmp_path / "refused/manifest.json").exists()
    return str(raised.value)
