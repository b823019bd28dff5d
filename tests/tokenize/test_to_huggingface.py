import json
import re

import pytest
from hypothesis import given
from sentencepiece import SentencePieceProcessor

from lmprep.errors import LmprepError
from lmprep.tokenize.loading import load_tokenizer
from lmprep.tokenize.sentencepiece_model import SentencePieceTokenizer
from lmprep.tokenize.to_huggingface import save_for_transformers
from lmprep.tokenize.to_sentencepiece import sentencepiece_file
from tests.tokenize.helpers import AWKWARD, made_up_text, stock_model, texts, write_byte_level

transformers = pytest.importorskip("transformers")


def exported(tokenizer, folder, bos=False):
    save_for_transformers(tokenizer, folder, bos=bos, seq_len=100_000)
    # A model's type must not lead AutoTokenizer to that model's own tokenizer class.
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    return transformers.AutoTokenizer.from_pretrained(folder)


def sentencepiece(*args, **options):
    return SentencePieceTokenizer(stock_model(*args, **options), "test.model")


@pytest.mark.parametrize("kind", ["bytes", "json", "bpe", "bpe with a dummy prefix"])
def test_auto_tokenizer_gives_the_same_ids_and_text(kind, tmp_path):
    tokenizer = {
        "bytes": lambda: load_tokenizer("bytes"),
        "json": lambda: load_tokenizer(write_byte_level(tmp_path / "own"), eod="</s>"),
        "bpe": sentencepiece,
        "bpe with a dummy prefix": lambda: sentencepiece(add_dummy_prefix=True),
    }[kind]()
    auto = exported(tokenizer, tmp_path)
    assert (auto.eos_token_id, len(auto)) == (tokenizer.info.eod_id, tokenizer.info.vocab_size)

    ended = auto("the other" + auto.eos_token)["input_ids"]
    assert ended == [*tokenizer.encode("the other"), tokenizer.info.eod_id]

    def check(text):
        text = re.sub("|".join(map(re.escape, auto.get_added_vocab())), "x", text)
        assert auto(text)["input_ids"] == tokenizer.encode(text)
        assert auto.decode(tokenizer.encode(text)) == text

    for text in [*AWKWARD, made_up_text(3000, seed=999, rare=True)]:
        check(text)
    given(texts)(check)()


def test_unigram_differs_only_in_the_order_of_tied_pieces(tmp_path):
    tokenizer = sentencepiece("unigram")
    auto = exported(tokenizer, tmp_path)
    for text in [*AWKWARD, *(made_up_text(20, seed, rare=True) for seed in range(500, 600))]:
        ids = auto(text, split_special_tokens=True)["input_ids"]
        assert sorted(ids) == sorted(tokenizer.encode(text))
        assert auto.decode(ids) == text


def test_a_normalising_model_is_converted(tmp_path):
    tokenizer = sentencepiece(
        normalization_rule_name="nmt_nfkc",
        remove_extra_whitespaces=True,
        add_dummy_prefix=True,
        byte_fallback=False,
    )
    auto = exported(tokenizer, tmp_path)
    for text in [" the   other\nbanana ", "ｔｈｅ жж ab\u2581ab"]:
        assert auto(text)["input_ids"] == tokenizer.encode(text)


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_user_defined_symbols_get_no_dummy_space_behind_them(tmp_path, model_type):
    symbols = "<br>,<br><br>,\n"
    tokenizer = sentencepiece(model_type, add_dummy_prefix=True, user_defined_symbols=symbols)
    auto = exported(tokenizer, tmp_path)
    for text in ["the\nother", "\n\nthe <br><br> banana<br>", "<br>"]:
        assert auto(text)["input_ids"] == tokenizer.encode(text)
        assert auto.decode(tokenizer.encode(text)) == text


def test_a_conversion_that_gives_other_ids_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("lmprep.tokenize.to_huggingface._normalizers", lambda proto: [])
    with pytest.raises(LmprepError, match="other ids than training"):
        exported(sentencepiece(add_dummy_prefix=True), tmp_path)


def test_a_separator_that_is_an_ordinary_piece_still_joins_its_neighbours(tmp_path):
    tokenizer = load_tokenizer(write_byte_level(tmp_path / "own"), eod="h")
    auto = exported(tokenizer, tmp_path)
    assert auto(" the" + auto.eos_token)["input_ids"] == [258, ord("h")]


def test_sentencepiece_reads_the_bytes_tokenizer():
    library = SentencePieceProcessor(model_proto=sentencepiece_file(load_tokenizer("bytes")))
    assert library.eos_id() == 256
    assert library.encode(text := " a  猫\n<unk>") == list(text.encode())


def test_bos_is_added_only_if_the_shards_had_it(tmp_path):
    tokenizer = sentencepiece()
    auto = exported(tokenizer, tmp_path, bos=True)
    assert auto("the other")["input_ids"] == [tokenizer.info.bos_id, *tokenizer.encode("the other")]


def test_a_model_with_no_equivalent_is_refused(tmp_path):
    with pytest.raises(LmprepError, match="no equivalent"):
        exported(sentencepiece("char"), tmp_path)
