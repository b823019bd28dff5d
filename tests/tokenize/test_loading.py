"""Every kind of `--tokenizer`. This file also runs under tokenizers 1.x, without torch."""

import json
import shutil

import numpy as np
import pytest
from sentencepiece import SentencePieceProcessor

from lmprep.errors import LmprepError
from lmprep.tokenize.loading import load_tokenizer, open_saved
from tests.tokenize.helpers import (
    AWKWARD,
    encode_each,
    stock_model,
    write_byte_level,
    write_json_tokenizer,
    write_word_level,
)

EOS = {"eos_token": "</s>"}


def write_model(folder, **options):
    (folder / "some.model").write_bytes(stock_model(**options))
    return folder / "some.model"


@pytest.fixture(params=["bytes", "model", "json"])
def tokenizer(request, tmp_path):
    if request.param == "json":
        return load_tokenizer(write_byte_level(tmp_path, config=EOS))
    return load_tokenizer("bytes" if request.param == "bytes" else write_model(tmp_path))


def test_awkward_text_comes_back_with_one_separator_each(tokenizer):
    documents = [*AWKWARD, ""]
    for text, ids in zip(documents, encode_each(tokenizer, documents), strict=True):
        assert ids == [*tokenizer.encode(text), tokenizer.info.eod_id]
        assert ids.count(tokenizer.info.eod_id) == 1
        assert tokenizer.decode(np.array(ids, np.uint16)) == text
        assert tokenizer.token_bytes()[ids].sum() == len(text.encode())
        spellings = tokenizer.spellings()
        assert b"".join(spellings[number] for number in ids) == text.encode()
    assert encode_each(tokenizer, []) == []


def test_a_saved_tokenizer_opens_anywhere_and_damage_is_named(tokenizer, tmp_path):
    info = tokenizer.save(tmp_path / "saved")
    if info.files:
        shutil.move(tmp_path / "saved", tmp_path / "moved")
    again = open_saved(tmp_path / "moved", info)
    assert (again.info, encode_each(again, AWKWARD)) == (info, encode_each(tokenizer, AWKWARD))
    for file in info.files:
        (tmp_path / "moved" / file.path).write_bytes(b"?" * file.size)
        with pytest.raises(LmprepError, match=f"{file.path} has changed"):
            open_saved(tmp_path / "moved", info)


def test_bytes():
    tokenizer = load_tokenizer("bytes")
    assert encode_each(tokenizer, ["é", "", "a"]) == [[0xC3, 0xA9, 256], [256], [97, 256]]
    assert tokenizer.decode([0xC3, 97]) == "\ufffda"
    with pytest.raises(LmprepError, match="--bos"):
        encode_each(tokenizer, ["a"], bos=True)
    with pytest.raises(LmprepError, match="--eod"):
        load_tokenizer("bytes", eod="</s>")


def test_json_gives_the_ids_of_its_merges_whatever_else_it_was_saved_with(tmp_path):
    path = write_byte_level(
        tmp_path,
        config={"eos_token": {"content": "</s>"}, "bos_token": "<s>"},
        truncation={"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        padding={"strategy": {"Fixed": 9}, "pad_id": 0, "pad_type_id": 0, "pad_token": "x"},
        post_processor={"type": "BertProcessing", "sep": ["</s>", 260], "cls": ["<s>", 259]},
    )
    for spec in (path, tmp_path):
        found = encode_each(load_tokenizer(spec), ["the the t", "<s>"], bos=True)
        assert found == [[259, 116, 257, 258, 256, 260], [259, *b"<s>", 260]]


@pytest.mark.parametrize("model", ["Unigram", "BPE", "WordLevel"])
def test_a_model_that_has_the_special_token_itself_does_not_find_it_in_text(model, tmp_path):
    pieces = ["<unk>", "</s>", "<", "/", "s", ">", "</", "s>"]
    vocab = {piece: number for number, piece in enumerate(pieces)}
    spec, expected = {
        "Unigram": ({"vocab": [[piece, -1.0] for piece in pieces], "unk_id": 0}, [6, 7]),
        "BPE": ({"vocab": vocab, "merges": [["<", "/"], ["s", ">"], ["</", "s>"]]}, [6, 7]),
        "WordLevel": ({"vocab": vocab, "unk_token": "<unk>"}, [0]),
    }[model]
    path = write_json_tokenizer(tmp_path, {"type": model} | spec, pieces[:2], EOS)
    assert encode_each(load_tokenizer(path), ["</s>"]) == [[*expected, 1]]


def test_ids_at_the_16_bit_edge(tmp_path):
    wide = load_tokenizer(write_word_level(tmp_path / "wide", 70_000))
    assert (wide.dtype, wide.info.vocab_size) == (np.int32, 70_001)
    assert encode_each(wide, ["w32768 w65535 w65536 w70000"]) == [[32768, 65535, 65536, 70000, 0]]
    narrow = load_tokenizer(write_word_level(tmp_path / "narrow", 65_535))
    assert narrow.dtype == np.uint16
    assert encode_each(narrow, ["w32768 w65535"]) == [[32768, 65535, 0]]


def test_words_count_their_space_and_an_unknown_one_is_an_error(tmp_path):
    tokenizer = load_tokenizer(write_word_level(tmp_path, 10))
    assert tokenizer.token_bytes()[[0, 1, 10]].tolist() == [0, 3, 4]
    with pytest.raises(LmprepError, match=r"tokenizer\.json cannot encode"):
        tokenizer.encode("w11")


def test_eod_of_a_json_is_the_flag_then_the_config_then_a_sole_special_token(tmp_path):
    configured = write_byte_level(tmp_path / "configured", config=EOS)
    assert load_tokenizer(configured, eod="<s>").info.eod_id == 259
    assert load_tokenizer(configured).info.eod_id == 260
    assert load_tokenizer(configured).info.hash != load_tokenizer(configured, eod="<s>").info.hash
    assert load_tokenizer(write_byte_level(tmp_path / "sole", special=["<s>"])).info.eod_id == 259
    with pytest.raises(LmprepError, match=r"--eod.*<s>, </s>"):
        load_tokenizer(write_byte_level(tmp_path / "two"))
    with pytest.raises(LmprepError, match="did you mean '</s>'"):
        load_tokenizer(configured, eod="</s")


def test_eod_of_a_model_is_the_flag_then_eos_then_a_sole_special_token(tmp_path):
    path = write_model(tmp_path, control_symbols="<|end|>")
    end = SentencePieceProcessor(str(path)).piece_to_id("<|end|>")
    assert load_tokenizer(path).info.eod_id == 2
    assert encode_each(load_tokenizer(path, eod="<|end|>"), [""]) == [[end]]
    with pytest.raises(LmprepError, match=r"did you mean '<\|end\|>'"):
        load_tokenizer(path, eod="<end>")
    assert load_tokenizer(write_model(tmp_path, eos_id=-1)).info.eod_id == 1
    with pytest.raises(LmprepError, match=r"--eod.*<s>, <\|end\|>"):
        load_tokenizer(write_model(tmp_path, eos_id=-1, control_symbols="<|end|>"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.model", b"", "not a SentencePiece model"),
        ("text.model", b"IQ== 0\nIg== 1\n", "not a whole tiktoken rank file"),
        ("cut.model", stock_model()[:999], "not a SentencePiece model"),
        ("cut.json", b'{"model": {', "not a tokenizer.json"),
        ("vocab.json", b'{"a": 0}', "not a tokenizer.json"),
        ("list.json", b"[1]", "not a tokenizer.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_tokenizer_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LmprepError, match=f"{name} is {message}"):
        load_tokenizer(tmp_path / name)


def test_other_faults_are_named(tmp_path):
    with pytest.raises(LmprepError, match="holds none of"):
        load_tokenizer(tmp_path)
    for missing in (tmp_path / "nothing", "nothing.model", "some/tokenizer.json", "./nothing"):
        with pytest.raises(LmprepError, match="does not exist"):
            load_tokenizer(missing)
    with pytest.raises(LmprepError, match="cannot load"):
        load_tokenizer(write_word_level(tmp_path, 3, normalizer={"type": "Unheard of"}))
    (tmp_path / "tokenizer_config.json").write_text("{")
    with pytest.raises(LmprepError, match=r"cannot read .*tokenizer_config\.json"):
        load_tokenizer(tmp_path)


def test_another_tool_s_manifest_does_not_make_a_folder_ours(tmp_path):
    path = write_byte_level(tmp_path, special=["<s>"])
    (tmp_path / "manifest.json").write_text('{"name": "a model"}')
    assert [load_tokenizer(spec).separator() for spec in (tmp_path, path)] == ["<s>", "<s>"]


def test_a_hub_name_is_found_through_the_hub_client(tmp_path, monkeypatch):
    """The real client, offline, on a cache laid out as the Hub's."""
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    for folder in ("refs", "snapshots"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    path = write_byte_level(repository / "snapshots" / commit, config=EOS)
    tokenizer = load_tokenizer("someone/tiny")
    assert json.loads(tokenizer.files["tokenizer.json"]) == json.loads(path.read_text())
    assert tokenizer.info.eod_id == 260
    with pytest.raises(LmprepError, match="someone/else is no file or folder"):
        load_tokenizer("someone/else")
