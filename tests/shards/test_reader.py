import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from lmprep.errors import LmprepError
from lmprep.shards import flat_tokens
from lmprep.shards.formats import token_files
from lmprep.shards.reader import Shards
from lmprep.storage.files import hash_json
from tests.shards.helpers import byte_ids, made_up_shards, make_shards, random_texts

TEXTS = random_texts(40)
IDS = byte_ids(TEXTS)
BOUNDS = np.cumsum([0, *(len(text.encode()) + 1 for text in TEXTS)]).tolist()
CONTAINERS = [
    {},
    {"shard_tokens": 300},
    {"shard_tokens": 1},
    {"format": "pt", "seq_len": 16},
    {"format": "pt", "seq_len": 16, "shard_tokens": 300},
    {"format": "pt", "seq_len": 100_000},
]


@pytest.fixture(scope="module", params=CONTAINERS, ids=str)
def shards(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader") / "shards"
    return Shards(make_shards(folder, {"a": TEXTS, "b": ["x"]}, {"b": ["y"]}, **request.param))


def plain_identity(texts):
    """The stored format, written out."""
    digest = 0
    for text in texts:
        document = xxh3_64_intdigest(byte_ids([text]).astype("<u2").tobytes())
        digest = (digest * 0x9E3779B97F4A7C15 + document) % 2**64
    return hash_json([len(byte_ids(texts)), len(texts), digest])


@given(data=st.data())
def test_reads_equal_slices_of_the_flat_sequence(shards, data):
    length = data.draw(st.sampled_from([1, 2, 16, 17, 18, 700]))
    step = data.draw(st.sampled_from([1, 16]))
    numbers = data.draw(st.lists(st.integers(0, (len(IDS) - length) // step), max_size=20))
    starts, sequence = np.array(numbers, np.int64) * step, shards.sequence("a")
    expected = [IDS[start : start + length].tolist() for start in starts]

    assert sequence.gather(starts, length).tolist() == expected
    assert [sequence.read(start, start + length).tolist() for start in starts] == expected


def test_long_reads_and_chunks(shards, monkeypatch):
    monkeypatch.setattr(token_files, "_LONG_READ_TOKENS", 20)
    monkeypatch.setattr(flat_tokens, "CHUNK_TOKENS", 333)
    sequence = shards.sequence("a")
    assert np.array_equal(np.concatenate(list(sequence.chunks(5))), IDS[5:])
    assert sequence.read(7, 7).tolist() == []


@pytest.mark.parametrize("start", [-1, len(IDS) - 3])
def test_a_window_outside_the_sequence_is_an_error(shards, start):
    with pytest.raises(IndexError):
        shards.sequence("a").gather(np.array([0, start]), 4)


def test_identity_is_of_the_contents_alone(shards):
    assert shards.sequence("a").identity == plain_identity(TEXTS)
    assert plain_identity(TEXTS) != plain_identity([TEXTS[1], TEXTS[0], *TEXTS[2:]])


@pytest.mark.parametrize("documents", [0, 1, 17, 40])
def test_a_prefix_is_the_sequence_as_it_was(shards, documents):
    earlier = shards.sequence("a", tokens=BOUNDS[documents])
    assert (earlier.tokens, earlier.documents) == (BOUNDS[documents], documents)
    assert earlier.identity == plain_identity(TEXTS[:documents])
    assert earlier.document_bounds().tolist() == BOUNDS[: documents + 1]
    found = list(earlier.documents_from({"a/train.jsonl": [17]}))
    assert found == ([("a/train.jsonl", 17, *BOUNDS[17:19])] if documents > 17 else [])


@pytest.mark.parametrize("tokens", [BOUNDS[17] + 1, len(IDS) + 1])
def test_a_length_that_the_source_never_had_is_refused(shards, tokens):
    with pytest.raises(LmprepError, match=r"'a' in .* has changed"):
        shards.sequence("a", tokens=tokens)


def test_documents_and_origins(shards):
    sequence = shards.sequence("a")
    assert sequence.origins([39, 0, 39]) == [("a/train.jsonl", row) for row in (39, 0, 39)]
    assert not any(sequence.documents_from({"a/other.jsonl": [3]}))
    starts = np.array([0, BOUNDS[3] - 1, BOUNDS[20]])
    stops = np.array([BOUNDS[1], BOUNDS[30] + 1, len(IDS)])
    assert sequence.documents_in(starts, stops) == [range(1), range(2, 31), range(20, 40)]


def test_splits_and_unknown_names(shards):
    assert shards.sources == ["a", "b"]
    assert shards.sequence("b", "val").read(0, 2).tolist() == [ord("y"), 256]
    empty = shards.sequence("a", "val")
    assert (empty.tokens, empty.documents, empty.document_bounds().tolist()) == (0, 0, [0])
    with pytest.raises(LmprepError, match="did you mean 'a'"):
        shards.sequence("aa")
    with pytest.raises(LmprepError, match="unknown split"):
        shards.sequence("a", "test")


def test_a_used_sequence_can_be_pickled(shards):
    sequence = shards.sequence("a")
    assert sequence.gather([3], 5).tolist() == [IDS[3:8].tolist()]
    assert pickle.loads(pickle.dumps(sequence)).gather([3], 5).tolist() == [IDS[3:8].tolist()]


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux")
def test_open_files_are_bounded_and_mapped_without_read_ahead(tmp_path):
    texts = [f"{number:03}" for number in range(token_files.MAX_OPEN_FILES + 50)]
    sequence = Shards(make_shards(tmp_path / "s", {"a": texts}, shard_tokens=1)).sequence("a")
    assert np.array_equal(sequence.gather(np.arange(len(texts)) * 4, 4).ravel(), byte_ids(texts))

    lines = Path("/proc/self/smaps").read_text().splitlines()
    ours = [number for number, line in enumerate(lines) if str(tmp_path) in line]
    assert len(ours) == token_files.MAX_OPEN_FILES
    flags = next(line for line in lines[ours[0] :] if line.startswith("VmFlags"))
    assert "rr" in flags.split()  # random reads


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 10)])
def test_a_cut_or_missing_file_is_named_rather_than_read(tmp_path, damage):
    folder = make_shards(tmp_path / "shards", {"a": TEXTS})
    path = next(folder.glob("a/*.bin"))
    damage(path)
    for use in (Shards(folder).check_sizes, lambda: Shards(folder).sequence("a").gather([0], 2)):
        with pytest.raises(LmprepError, match=path.name):
            use()


def test_addresses_in_trillions_of_tokens_need_only_the_manifest(tmp_path):
    sequence = Shards(made_up_shards(tmp_path, {"web": 2 * 10**12 + 5})).sequence("web")
    pieces = sequence.locate(sequence.tokens - 7, sequence.tokens)
    assert [(reader.path.name[:11], start, stop) for reader, start, stop in pieces] == [
        ("train-01999", 10**9 - 2, 10**9),
        ("train-02000", 0, 5),
    ]
    assert sequence.prefix(10**12).identity != sequence.identity
