import json

import pytest
from hypothesis import given

from lmprep.errors import LmprepError
from lmprep.tokenize.loading import load_tokenizer
from lmprep.tokenize.sentencepiece_model import SentencePieceTokenizer
from lmprep.tokenize.to_huggingface import save_for_transformers
from tests.tokenize.helpers import AWKWARD, made_up_text, stock_model, texts, write_byte_level

transformers = pytest.importorskip("transformers")


def exported(tokenizer, folder, **options):
    save_for_transformers(tokenizer, folder, **options)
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

    def check(text):
        assert auto(text)["input_ids"] == tokenizer.encode(text)
        assert auto.decode(tokenizer.encode(text)) == text

    for text in [*AWKWARD, made_up_text(3000, seed=999, rare=True)]:
        check(text)
    given(texts)(check)()


def test_unigram_differs_only_in_the_order_of_tied_pieces(tmp_path, capsys):
    tokenizer = sentencepiece("unigram")
    auto = exported(tokenizer, tmp_path)
    assert "ties" in capsys.readouterr().err
    for text in [*AWKWARD, *(made_up_text(20, seed, rare=True) for seed in range(500, 600))]:
        ids = auto(text)["input_ids"]
        assert sorted(ids) == sorted(tokenizer.encode(text))
        assert auto.decode(ids) == text


def test_a_normalising_model_is_converted_with_a_warning(tmp_path, capsys):
    tokenizer = sentencepiece(
        normalization_rule_name="nmt_nfkc",
        remove_extra_whitespaces=True,
        add_dummy_prefix=True,
        byte_fallback=False,
    )
    auto = exported(tokenizer, tmp_path)
    assert "approximates" in capsys.readouterr().err
    for text in [" the   other\nbanana ", "ｔｈｅ жж ab\u2581ab"]:
        assert auto(text)["input_ids"] == tokenizer.encode(text)


def test_bos_is_added_only_if_the_shards_had_it(tmp_path):
    tokenizer = sentencepiece()
    auto = exported(tokenizer, tmp_path, bos=True)
    assert auto("the other")["input_ids"] == [tokenizer.info.bos_id, *tokenizer.encode("the other")]


def test_a_model_with_no_equivalent_is_refused(tmp_path):
    with pytest.raises(LmprepError, match="no equivalent"):
        save_for_transformers(sentencepiece("char"), tmp_path)
