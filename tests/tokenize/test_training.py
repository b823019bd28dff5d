import json
import math
import random
import re
import subprocess
import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor

from lmprep.errors import LmprepError
from lmprep.prep.corpus import CorpusManifest
from lmprep.prep.documents import iter_documents
from lmprep.prep.ingest import ingest
from lmprep.storage.files import LOCK_NAME
from lmprep.tokenize import sampling
from lmprep.tokenize.chat.default import DEFAULT_TEMPLATE
from lmprep.tokenize.loading import load_tokenizer
from lmprep.tokenize.training import train_tokenizer
from lmprep.tokenize.vocabulary import default_vocab_size
from tests.chats import chat
from tests.tokenize.helpers import AWKWARD, encode_each, made_up_text

both_types = pytest.mark.parametrize("model_type", ["bpe", "unigram"])


def make_corpus(folder, sources, val_fraction=0):
    for name, documents in sources.items():
        lines = (json.dumps({"text": text}) + "\n" for text in documents)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    inputs = [folder / f"{name}.jsonl" for name in sources]
    ingest(inputs, folder / "corpus", val_fraction=val_fraction, workers=1)
    return folder / "corpus"


def stock(folder):
    return SentencePieceProcessor(str(folder / "tokenizer.model"))


def pieces(folder):
    return stock(folder).id_to_piece(list(range(stock(folder).vocab_size())))


def sample_of(corpus, budget):
    parts = [part for part in CorpusManifest.read(corpus).parts if part.split == "train"]
    return sampling.draw_sample(corpus, parts, budget)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """One source of short lines, and three that SentencePiece would drop if left to itself."""
    chooser = random.Random(0)

    def word():
        return "".join(chooser.choices("abcdefghijklmnop", k=chooser.randint(2, 7)))

    sources = {
        "short": [" ".join(word() for _ in range(8)) for _ in range(400)],
        "long": ["zzzz " * 900],
        "wide": ["中文" * 750],
        "reserved": ["yyyy " * 100 + "\u2585"] * 5,
    }
    return make_corpus(tmp_path_factory.mktemp("lines"), sources)


def test_every_source_gets_pieces(corpus, tmp_path):
    train_tokenizer(corpus, tmp_path, vocab_size=400)
    learned = pieces(tmp_path)
    assert len(learned) == 400
    for character in "z中y":
        assert any(character in piece and len(piece) > 1 for piece in learned[260:])


@both_types
def test_another_process_writes_the_same_bytes(model_type, corpus, tmp_path, command):
    flags = ["--vocab-size", "400", "--model-type", model_type, "--sample-bytes", "20kB"]
    command("tokenize", corpus, "-o", tmp_path / "a", *flags)
    words = [sys.executable, "-m", "lmprep", "tokenize", corpus, "-o", tmp_path / "b", *flags]
    subprocess.run(words, check=True, capture_output=True)
    for name in ("tokenizer.model", "manifest.json"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


@both_types
@pytest.mark.parametrize("text", [None, "".join(map(chr, range(0x4E00, 0x5000)))], ids=["", "CJK"])
def test_too_large_a_vocabulary_is_refused_with_a_size_that_works(
    model_type, text, corpus, tmp_path, command
):
    corpus = make_corpus(tmp_path, {"distinct": [text]}) if text else corpus
    flags = ["tokenize", corpus, "-o", tmp_path / "out", "--model-type", model_type, "--vocab-size"]
    message = command(*flags, 32000, fails=True).stderr
    assert not (tmp_path / "out/manifest.json").exists()
    largest = int(re.search(r"largest possible size is (\d+)", message)[1])
    command(*flags, largest)
    assert stock(tmp_path / "out").vocab_size() == largest


@both_types
def test_awkward_text_is_lossless_and_special_tokens_stay_text(model_type, corpus, tmp_path):
    special = ["<|user|>", '<a,"b">', "</s>", "<|user|>"]
    train_tokenizer(corpus, tmp_path, model_type=model_type, special=special)
    model = stock(tmp_path)
    assert (model.pad_id(), model.bos_id(), model.eos_id(), model.unk_id()) == (0, 1, 2, 3)
    assert pieces(tmp_path)[4:7] == ["<|user|>", '<a,"b">', "<0x00>"]
    documents = [*AWKWARD, "".join(special)]
    for text, ids in zip(documents, encode_each(load_tokenizer(tmp_path), documents), strict=True):
        assert model.decode(ids) == text
        assert [number for number in ids if number < 6] == [ids[-1]] == [2]


@both_types
@pytest.mark.parametrize("text", ["a", "\n", "中文", "\0", "\u2585\u2581", "a\ud83db", "^]\\-["])
def test_any_tiny_corpus_gives_a_lossless_tokenizer(model_type, text, tmp_path):
    train_tokenizer(
        make_corpus(tmp_path, {"tiny": [text]}), tmp_path / "out", model_type=model_type
    )
    tokenizer = load_tokenizer(tmp_path / "out")
    assert [tokenizer.decode(ids) for ids in encode_each(tokenizer, AWKWARD)] == AWKWARD


def test_newlines_and_indentation_are_learned(tmp_path):
    code = "def f(x):\n        return x\n\n\n" * 50
    train_tokenizer(make_corpus(tmp_path, {"code": [code]}), tmp_path / "out")
    assert {"\u2581" * 4, "\n\n"} <= set(pieces(tmp_path / "out"))


@both_types
def test_an_alphabet_larger_than_the_vocabulary(model_type, tmp_path):
    chooser = random.Random(0)
    words = ["".join(chr(0x4E00 + chooser.randrange(2000)) for _ in "abc") for _ in range(1000)]
    text = "".join(chooser.choices(words, [1 / rank for rank in range(1, 1001)], k=5000))
    corpus = make_corpus(tmp_path, {"chinese": [text]})
    train_tokenizer(corpus, tmp_path / "out", vocab_size=500, model_type=model_type)
    model = stock(tmp_path / "out")
    assert (model.vocab_size(), model.decode(model.encode(text))) == (500, text)
    assert words[0] in pieces(tmp_path / "out")


def test_the_report_counts_what_stock_counts(corpus, tmp_path, command):
    result = command("tokenize", corpus, "-o", tmp_path, "--vocab-size", "1k", "--json")
    assert "Next: lmprep shard" in result.stderr
    report = json.loads(result.stdout)
    assert report["vocab_size"] == 1000
    documents = [document["text"] for document in iter_documents(corpus, "short")]
    size, tokens = len("".join(documents)), sum(map(len, stock(tmp_path).encode(documents)))
    expected = {"sample_bytes": size, "bytes_per_token": round(size / tokens, 3)}
    assert report["sources"]["short"] == expected
    table = command("tokenize", corpus, "-o", tmp_path, "--vocab-size", 1000).stdout
    assert re.search(rf"short +{size:,} +{size / tokens:.2f}", table)


def test_a_rerun_keeps_what_is_right_and_redoes_the_rest(tmp_path):
    corpus, out = make_corpus(tmp_path, {"one": [made_up_text(500)]}), tmp_path / "out"
    model = out / "tokenizer.model"
    first, written = train_tokenizer(corpus, out), model.stat().st_ino
    assert (train_tokenizer(corpus, out), model.stat().st_ino) == (first, written)
    model.write_bytes(model.read_bytes()[:-1])
    with pytest.raises(LmprepError, match=r"tokenizer\.model has"):
        load_tokenizer(out)
    assert train_tokenizer(corpus, out)["hash"] == load_tokenizer(out).info.hash == first["hash"]
    (out / "manifest.json").unlink()  # as after a kill between the two files
    with pytest.raises(LmprepError, match="unfinished"):
        load_tokenizer(out)
    assert train_tokenizer(corpus, out) == first
    assert train_tokenizer(corpus, out, vocab_size=300, replace=True)["vocab_size"] == 300
    make_corpus(tmp_path, {"one": [made_up_text(500)], "two": ["more"]})
    again = train_tokenizer(corpus, out, vocab_size=300, replace=True)
    assert list(again["sources"]) == ["one", "two"]


def test_a_copy_without_hidden_files_keeps_the_chat_template(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": chat("Why?", "Because.")}))
    ingest(tmp_path / "a.jsonl", tmp_path / "corpus", chat="messages", val_fraction=0, workers=1)
    train_tokenizer(tmp_path / "corpus", tmp_path / "out")
    (tmp_path / "out" / LOCK_NAME).unlink()
    assert load_tokenizer(tmp_path / "out").info.chat_template == DEFAULT_TEMPLATE


def test_other_files_are_never_replaced(corpus, tmp_path):
    with pytest.raises(LmprepError, match="is a corpus folder"):
        train_tokenizer(corpus, corpus)
    with pytest.raises(LmprepError, match="largest possible"):  # which leaves its lock file behind
        train_tokenizer(corpus, tmp_path, vocab_size=32000)
    (tmp_path / "tokenizer.model").write_text("mine")
    for _ in range(2):
        with pytest.raises(LmprepError, match="did not write"):
            train_tokenizer(corpus, tmp_path)
    assert (tmp_path / "tokenizer.model").read_text() == "mine"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--vocab-size", "200"], "must be from 261"),
        (["--vocab-size", "many"], "cannot read 'many'"),
        (["--sample-bytes", "0"], "--sample-bytes must be"),
        (["--special", "a b"], "cannot be told from text"),
        (["--special", "<0x41>"], "cannot be told from text"),
    ],
)
def test_bad_flags(flags, message, corpus, tmp_path, command):
    assert message in command("tokenize", corpus, "-o", tmp_path, *flags, fails=True).stderr


def test_default_vocabulary_sizes():
    sizes = [default_vocab_size(size, []) for size in (1, 10**6, 10**7, 36 * 10**6, 10**9)]
    assert sizes == [512, 2048, 8192, 32768, 32768]
    assert default_vocab_size(1, [f"<{number}>" for number in range(1000)]) == 2048


@given(st.dictionaries(st.text(max_size=2), st.integers(1, 10**13)), st.integers(1, 10**9))
@example({"a": 3, "b": 4}, 7)
def test_quotas_spend_the_budget_on_every_source(sizes, budget):
    shares = sampling.quotas(sizes, budget)
    assert all(1 <= shares[source] <= size for source, size in sizes.items())
    rounded_away = sum(2 * math.isqrt(size) + len(sizes) + 1 for size in sizes.values())
    assert -rounded_away <= sum(shares.values()) - min(budget, sum(sizes.values())) <= len(sizes)


def test_a_large_budget_takes_all_training_text_and_no_held_out_text(tmp_path):
    documents = [made_up_text(words, words) + "中" * words for words in range(1, 3000, 100)]
    corpus = make_corpus(tmp_path, {"text": documents}, val_fraction=0.3)
    training = [document["text"] for document in iter_documents(corpus, split="train")]
    assert len(training) < len(documents)
    assert "".join(sample_of(corpus, 10**9)["text"]) == "".join(training)


def test_a_small_budget_is_spread_over_a_huge_document_and_all_sources(tmp_path):
    numbers = " ".join(map(str, range(500_000)))
    corpus = make_corpus(tmp_path, {"huge": [numbers], "small": ["hello"], "x": ["x" * 3_000_000]})
    sample = sample_of(corpus, 500_000)
    assert sample["small"] == ["hello"]
    for source in ("huge", "x"):
        assert len("".join(sample[source])) == pytest.approx(250_000, rel=0.25)
    assert {int(passage.split()[0]) // 100_000 for passage in sample["huge"]} == set(range(5))
    assert all(sample_of(corpus, 1).values())
