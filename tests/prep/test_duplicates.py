"""--dedup and --exclude."""

import json
import random
import re

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmprep.prep.curation.ngrams import minhashes, ngram_hashes
from lmprep.prep.ingest import ingest
from tests.prep.helpers import contents, jsonl, origins, prose, read, texts, write


def test_exact_keeps_the_first_copy_across_files_and_sources(tmp_path, small_groups):
    rng, pool = random.Random(0), prose(0, 700, words=8)
    written = {f"{s}/{n}.jsonl": rng.choices(pool, k=400) for s in "ab" for n in range(2)}
    first = {}
    for name, some in written.items():
        write(tmp_path / "in" / name, jsonl(some))
        for row, text in enumerate(some):
            first.setdefault(text, (name, row))
    counts = ingest([tmp_path / "in"], tmp_path / "one", dedup="exact", workers=1)["sources"]
    assert texts(tmp_path / "one") == list(first)
    assert origins(tmp_path / "one") == list(first.values())
    assert sum(each["dropped"]["duplicate"] for each in counts.values()) == 1600 - len(first)
    ingest([tmp_path / "in"], tmp_path / "two", dedup="exact", workers=2)
    assert contents(tmp_path / "one") == contents(tmp_path / "two")


def test_temporary_parts_that_a_power_cut_left_blank_are_made_again(tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl", jsonl(prose(0, 50) * 2))
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr("lmprep.prep.curation.duplicates.find_duplicates", lambda *_, **__: 1 / 0)
        ingest([path], tmp_path / "out", dedup="exact")
    [part] = (tmp_path / "out").glob(".lmprep-ingest/train/*/*.parquet")
    part.write_bytes(bytes(part.stat().st_size))
    for out in "out", "fresh":
        ingest([path], tmp_path / out, dedup="exact")
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_a_dropped_copy_is_not_counted_as_repaired(tmp_path):
    _, counts = read(tmp_path, "a.jsonl", jsonl(["a\ud83d", "a\ud83d", "b"]), dedup="exact")
    assert counts == {"read": 3, "kept": 2, "repaired": 1, "dropped": {"duplicate": 1}}


@pytest.mark.parametrize("dedup", ["exact", "near"])
def test_stored_copies_win_and_a_change_brings_later_ones_back(tmp_path, dedup):
    x, y, z = prose(1, 3)
    write(tmp_path / "in/m/1.jsonl", jsonl([x, y]))
    ingest([tmp_path / "in"], tmp_path / "out", dedup=dedup)
    write(tmp_path / "in/a/1.jsonl", jsonl([x, z]))
    write(tmp_path / "in/b/1.jsonl", jsonl([z]))
    ingest([tmp_path / "in"], tmp_path / "out", dedup=dedup)
    assert origins(tmp_path / "out") == [("m/1.jsonl", 0), ("m/1.jsonl", 1), ("a/1.jsonl", 1)]
    write(tmp_path / "in/m/1.jsonl", jsonl([y]))
    ingest([tmp_path / "in"], tmp_path / "out", dedup=dedup, replace=True)
    assert texts(tmp_path / "out") == [y, x, z]
    (tmp_path / "in/a/1.jsonl").unlink()
    ingest([tmp_path / "in"], tmp_path / "out", dedup=dedup, prune=True)
    assert origins(tmp_path / "out") == [("m/1.jsonl", 0), ("b/1.jsonl", 0)]


@pytest.mark.parametrize(
    ("vocabulary", "space"),
    [
        ([f"w{n}" for n in range(3000)], " "),
        ([chr(0x4E00 + n) for n in range(3000)], ""),
        ([chr(0x4E00 + n) + chr(0x5E00 + n % 97) for n in range(3000)], ""),
    ],
    ids=["latin", "chinese characters", "chinese words"],
)
def test_near_finds_planted_copies_and_spares_the_rest(tmp_path, monkeypatch, vocabulary, space):
    monkeypatch.setattr("lmprep.prep.curation.duplicates.KEYS_PER_TASK", 9000)
    monkeypatch.setattr("lmprep.prep.groups.layout.GROUP_BYTES", 500_000)
    rng, zipf = random.Random(0), [1 / rank for rank in range(1, 3001)]
    footer = rng.choices(vocabulary, k=40)
    originals = [rng.choices(vocabulary, zipf, k=160) + footer for _ in range(2000)]
    copies = [list(words) for words in originals[:400]]
    for words in copies:
        for place in 20, 70, 120, 170:  # 2%, far enough apart to spoil the most shingles
            words[place] = rng.choice(vocabulary)
    write(tmp_path / "in/a/1.jsonl", jsonl(map(space.join, originals)))
    write(tmp_path / "in/b/1.jsonl", jsonl(map(space.join, copies + originals[:3])))
    counts = ingest([tmp_path / "in"], tmp_path / "out", dedup="near")["sources"]
    assert counts["a"]["dropped"] == {}
    assert counts["b"]["dropped"]["duplicate"] == 3
    assert counts["b"]["dropped"]["near_duplicate"] >= 0.97 * len(copies)


def test_near_spares_short_and_wordless_texts(tmp_path):
    written = ["1 + 1", "1 - 1", "***", "---", "Yes.", "yes!"]
    assert read(tmp_path, "a.jsonl", jsonl([*written, "***"]), dedup="near")[0] == written


@given(
    st.lists(st.text("aB1é中文 ,\n😀𠀀", max_size=25), min_size=1, max_size=6), st.integers(1, 3)
)
def test_ngram_hashes_match_a_plain_reference(written, n):
    hashes, starts = ngram_hashes(pa.array(written, pa.large_string()), n, short_too=False)
    words = [re.findall("[ab1é]+|[中文𠀀]", text.lower()) for text in written]
    ngrams = [[tuple(w[i : i + n]) for i in range(len(w) - n + 1)] for w in words]
    assert list(starts[1:] - starts[:-1]) == list(map(len, ngrams))
    flat = [ngram for some in ngrams for ngram in some]
    assert len(set(flat)) == len(set(hashes)) == len(set(zip(flat, hashes, strict=True)))


def test_signatures_estimate_the_overlap():
    pairs = [" ".join(f"p{p}w{n + s}" for n in range(300)) for p in range(50) for s in (0, 100)]
    values = minhashes(*ngram_hashes(pa.array(pairs, pa.large_string()), 1, short_too=False))
    agreement = (values[::2] == values[1::2]).mean(axis=1)
    assert agreement.mean() == pytest.approx(200 / 400, abs=0.02)
    assert agreement.std() < 0.06  # 0.046 for independent permutations


def test_exclude_drops_documents_that_share_thirteen_words(tmp_path):
    question, other, unrelated = prose(2, 3, words=40)
    words, poem = question.split(), "".join(chr(0x4E00 + n) for n in range(20))
    kept = [f"x {' '.join(words[5:17])} y", unrelated, "so, two plus two"]
    dropped = [f"x {', '.join(words[5:18]).upper()} y", f"前{poem}后", "Two plus two?"]
    items = [{"id": 1, "problem": question, "choices": [other, poem]}, {"problem": "two plus two"}]
    benchmark = write(tmp_path / "eval.jsonl", "\n".join(map(json.dumps, items)))
    found, counts = read(tmp_path, "a.jsonl", jsonl([*kept, None, *dropped]), exclude=benchmark)
    assert (found, counts["dropped"]) == (kept, {"null": 1, "excluded": 3})


def test_a_changed_exclusion_set_is_noticed_and_spares_val(tmp_path):
    x, y, z = prose(3, 3)
    train, test = write(tmp_path / "a.jsonl", jsonl([x, y, z])), tmp_path / "test.jsonl"
    for held_out, expected in (x, [y, z]), (y, [x, z]):
        write(test, jsonl([held_out]))
        ingest([train], tmp_path / "out", val=f"a={test}", exclude=test, replace=True, prune=True)
        assert texts(tmp_path / "out", split="train") == expected
        assert texts(tmp_path / "out", split="val") == [held_out]


@pytest.mark.parametrize(("flag", "saved_as"), [("a=latin-1", "utf-8"), ("latin-1", "latin-1")])
def test_only_an_encoding_for_all_inputs_is_that_of_the_excluded(tmp_path, flag, saved_as):
    question = "Où est le café préféré de la mère de Zoé"
    test = write(tmp_path / "test.txt", question.encode(saved_as))
    content = f"other\n{question} ?".encode("latin-1")
    options = {"text_mode": "line", "encoding": flag, "exclude": test}
    assert read(tmp_path, "a.txt", content, **options)[0] == ["other"]
