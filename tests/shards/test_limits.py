"""`shard` and its readers with a tokenizer that loses text, few descriptors or little memory."""

import errno
import resource
import subprocess
import sys

import pytest
import sentencepiece

import lmprep
from lmprep.errors import LmprepError
from lmprep.shards.reader import Shards
from lmprep.tokenize.base import ByteTokenizer
from tests.shards.helpers import folder_bytes, make_corpus, make_shards

PLAIN = "the old fox finds a red lamp under every stone"


@pytest.fixture(scope="module")
def stock_model(tmp_path_factory):
    """With the library's defaults: it normalises, and has no byte fallback."""
    prefix = tmp_path_factory.mktemp("stock") / "stock"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([PLAIN]),
        model_prefix=prefix,
        model_type="bpe",
        vocab_size=40,
        minloglevel=2,
    )
    return prefix.with_suffix(".model")


@pytest.mark.parametrize("lost", ["\n", "河"])
def test_a_source_that_loses_characters_needs_the_flag(tmp_path, stock_model, lost):
    text = f"{PLAIN}{lost}{PLAIN}"
    corpus = make_corpus(tmp_path / "corpus", {"large": [PLAIN] * 500, "small": [text]})
    with pytest.raises(LmprepError, match=r"(?s)small: 1\.08%.*--allow-lossy"):
        lmprep.shard(corpus, tmp_path / "s", tokenizer=stock_model)
    assert not folder_bytes(tmp_path / "s")
    result = lmprep.shard(corpus, tmp_path / "s", tokenizer=stock_model, allow_lossy=True)
    assert result["lost_text"] == Shards(tmp_path / "s").manifest.lost_text
    assert result["lost_text"] == {"small": 1 / len(text)}
    assert lmprep.shard(corpus, tmp_path / "s", tokenizer=stock_model) == result


def test_normalisation_is_no_loss_and_a_small_one_is_recorded(tmp_path, stock_model):
    texts = {"ligature": [PLAIN.replace("fi", "\ufb01")], "rare": [*[PLAIN] * 30, "河"]}
    shards = make_shards(tmp_path / "s", texts, tokenizer=stock_model)
    assert Shards(shards).manifest.lost_text == {"rare": 1 / (30 * len(PLAIN) + 1)}


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.ENOMEM, "no memory")])
def test_a_document_too_large_for_the_memory_is_named(tmp_path, monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(ByteTokenizer, "encode_documents", fail)
    with pytest.raises(LmprepError, match=r"row 1 of a/train.jsonl, a document of 5 kB"):
        make_shards(tmp_path / "s", {"a": ["x", "y" * 5000, "z"]})


def test_a_process_reads_more_shards_than_it_may_open(tmp_path):
    shards = make_shards(tmp_path / "s", {"a": [f"{n:03}" for n in range(80)]}, shard_tokens=1)
    script = (
        "import sys; from lmprep.shards.reader import Shards\n"
        "tokens = Shards(sys.argv[1]).sequence('a')\n"
        "assert (tokens.gather(range(0, 320, 4), 4).ravel() == tokens.read(0, 320)).all()"
    )

    def limit_open_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    subprocess.run([sys.executable, "-c", script, shards], preexec_fn=limit_open_files, check=True)
