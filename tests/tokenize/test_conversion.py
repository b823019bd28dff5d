"""Rank, Tekken and vocab.json files, the separator's sources, and byte-level training."""

import json
from base64 import b64encode

import pytest
import tokenizers
from hypothesis import given, settings

import lmprep
from lmprep.errors import LmprepError
from lmprep.tokenize.loading import load_tokenizer, open_saved
from lmprep.tokenize.split_rules import SPLIT_RULES
from tests.tokenize.helpers import (
    AWKWARD,
    encode_each,
    made_up_text,
    stock_model,
    texts,
    write_byte_level,
)

# Merging cannot reach "other".
LONGER = [
    "ab",
    "na",
    "  ",
    "th",
    "the",
    " the",
    "aab",
    "abab",
    "nana",
    "00",
    "000",
    "other",
    "\n\n",
]
TOKENS = [*(bytes([byte]) for byte in range(256)), *map(str.encode, LONGER)]


def write_ranks(folder):
    lines = (f"{b64encode(token).decode()} {rank}\r\n" for rank, token in enumerate(TOKENS))
    (folder / "tokenizer.model").write_text("".join(lines))
    return folder


@pytest.mark.parametrize(("rule", "eod"), [("gpt2", 0), ("cl100k", 1), ("o200k", 1), ("llama3", 1)])
def test_ranks_give_the_ids_of_tiktoken(rule, eod, tmp_path):
    tiktoken = pytest.importorskip("tiktoken")
    ranks = {token: rank for rank, token in enumerate(TOKENS)}
    pattern = SPLIT_RULES[rule].pattern
    stock = tiktoken.Encoding(rule, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    info = load_tokenizer(write_ranks(tmp_path), split_rule=rule).save(tmp_path / "saved")
    ours = open_saved(tmp_path / "saved", info)

    @settings(max_examples=30, deadline=None)
    @given(texts)
    def check(text):
        text += "<|endoftext|>other"
        (ids,) = encode_each(ours, [text])
        assert ids == [*stock.encode_ordinary(text), len(TOKENS) + eod]
        assert ours.decode(ids) == text

    check()


def test_a_split_rule_is_asked_for_only_where_it_is_missing(tmp_path):
    with pytest.raises(LmprepError, match=r"tiktoken rank file.*--split-rule: gpt2"):
        load_tokenizer(write_ranks(tmp_path))
    with pytest.raises(LmprepError, match="did you mean 'llama3'"):
        load_tokenizer(tmp_path, split_rule="llama-3")
    with pytest.raises(LmprepError, match="leave out --split-rule"):
        load_tokenizer(write_byte_level(tmp_path), split_rule="gpt2")


def test_tekken_shifts_its_ranks_and_uses_only_the_first(tmp_path):
    sizes = {"default_vocab_size": 357, "default_num_special_tokens": 100}
    vocab = [{"rank": n, "token_bytes": b64encode(t).decode()} for n, t in enumerate(TOKENS)]
    tekken = {"config": sizes | {"pattern": SPLIT_RULES["o200k"].pattern}, "vocab": vocab}
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    assert encode_each(load_tokenizer(tmp_path), ["abna"], bos=True) == [[1, 356, 210, 197, 2]]


def test_vocab_and_merges_equal_the_json_that_they_came_from(tmp_path):
    path = write_byte_level(tmp_path, config={"eos_token": "</s>", "bos_token": "<s>"})
    documents, model = [*AWKWARD, "the the t"], json.loads(path.read_text())["model"]
    expected = encode_each(load_tokenizer(path), documents, bos=True)
    path.unlink()
    (tmp_path / "vocab.json").write_text(json.dumps(model["vocab"]))
    (tmp_path / "merges.txt").write_text("\n".join(["#version: 0.2", *model["merges"], ""]))
    assert encode_each(load_tokenizer(tmp_path), documents, bos=True) == expected


def test_the_separator_of_older_repositories_and_of_chat_models(tmp_path):
    path = write_byte_level(tmp_path, config={"eos_token": "<s>"})
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "</s>"}}')
    assert load_tokenizer(path).separator() == "</s>"
    for file in tmp_path.iterdir():
        chat = file.read_text().replace("</s>", "<|im_end|>").replace("<s>", "<|endoftext|>")
        file.write_text(chat)
    assert load_tokenizer(path).separator() == "<|endoftext|>"
    assert load_tokenizer(path, eod="<|im_end|>").separator() == "<|im_end|>"


def test_a_sentencepiece_model_takes_the_configured_eos(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(stock_model(control_symbols="<eod>"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<eod>"}')
    assert load_tokenizer(tmp_path).separator() == "<eod>"


@pytest.mark.skipif(tokenizers.__version__ >= "1", reason="uses the interface of 0.x")
class TestBesideTheLibrary:
    def test_an_added_token_has_the_id_that_the_library_gives_it(self, tmp_path):
        path = write_byte_level(tmp_path)
        spec = json.loads(path.read_text())
        spec["added_tokens"].append(spec["added_tokens"][0] | {"id": 300, "content": "<e>"})
        path.write_text(json.dumps(spec))
        expected = tokenizers.Tokenizer.from_file(str(path)).token_to_id("<e>")
        assert load_tokenizer(path, eod="<e>").info.eod_id == expected == 261

    def test_an_added_token_is_spelled_at_the_id_that_the_library_gives_it(self, tmp_path):
        path = write_byte_level(tmp_path)
        spec = json.loads(path.read_text())
        for number, content in (300, "<one>"), (261, "<other>"):
            changes = {"id": number, "content": content, "special": False}
            spec["added_tokens"].append(spec["added_tokens"][0] | changes)
        path.write_text(json.dumps(spec))
        ids = tokenizers.Tokenizer.from_file(str(path)).encode("<one><other>").ids
        spellings = load_tokenizer(path, eod="</s>").spellings()
        assert [spellings[number] for number in ids] == [b"<one>", b"<other>"]

    def test_byte_bpe_is_trained_lossless_and_the_same_each_time(self, tmp_path):
        (tmp_path / "a.txt").write_text(made_up_text(3000))
        corpus, out = tmp_path / "corpus", tmp_path / "out"
        lmprep.ingest([tmp_path / "a.txt"], corpus, val_fraction=0, workers=1)
        flags = {"model_type": "byte-bpe", "vocab_size": 330, "special": ["<|user|>"]}
        result = lmprep.train_tokenizer(corpus, out, **flags)
        assert result == lmprep.train_tokenizer(corpus, tmp_path / "again", **flags)
        ours, stock = load_tokenizer(out), tokenizers.Tokenizer.from_file(f"{out}/tokenizer.json")
        assert (ours.info.hash, ours.info.vocab_size) == (result["hash"], 330)
        assert stock.token_to_id("<|user|>") == 4
        text = made_up_text(200, seed=1)
        assert encode_each(ours, [text], bos=True) == [[1, *stock.encode(text).ids, 2]]
        assert [ours.decode(ids) for ids in encode_each(ours, AWKWARD)] == AWKWARD
