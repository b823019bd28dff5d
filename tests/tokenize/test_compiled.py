"""The compiled encoder against stock SentencePiece."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from lmprep.errors import LmprepError
from lmprep.tokenize.compiled import batch, cache, encoder
from lmprep.tokenize.compiled.pieces import Obstacle
from lmprep.tokenize.sentencepiece_model import SentencePieceTokenizer
from tests.tokenize.helpers import AWKWARD, encode_each, made_up_text, stock_model, texts

SETTINGS = [
    {},
    {"add_dummy_prefix": True},
    {"add_dummy_prefix": True, "allow_whitespace_only_pieces": False, "split_digits": True},
    {"split_by_whitespace": False, "split_by_unicode_script": False},
    {"treat_whitespace_as_suffix": True},
    {"character_coverage": 0.98, "max_sentencepiece_length": 40, "control_symbols": "ж,<|user|>"},
    {"remove_extra_whitespaces": True},
    {
        "normalization_rule_name": "nmt_nfkc",
        "remove_extra_whitespaces": True,
        "add_dummy_prefix": True,
    },
]
both_types = pytest.mark.parametrize("model_type", ["bpe", "unigram"])


def checker(content):
    """A function that holds the compiled encoder, with one lasting cache, to stock."""
    ours = SentencePieceTokenizer(content, "test.model")
    stock = SentencePieceProcessor(model_proto=content, num_threads=1)
    assert ours._compiled

    def check(documents, bos=False):
        assert encode_each(ours, documents, bos) == stock.encode(
            documents, add_bos=bos, add_eos=True
        )

    return check


def edited(content, edit):
    model = ModelProto.FromString(content)
    edit(model)
    return model.SerializeToString()


def normal_pieces(model):
    return [piece for piece in model.pieces if piece.type == piece.NORMAL]


@both_types
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_ids_equal_stock(model_type, settings):
    check = checker(stock_model(model_type, **settings))
    given(st.lists(texts, max_size=4), st.booleans())(lambda found, bos: check(found, bos))()
    check([made_up_text(15_000, seed=1000, rare=True)])


@pytest.mark.parametrize("settings", [SETTINGS[1], SETTINGS[-1]], ids=str)
def test_user_defined_pieces_are_cut_out_first(settings):
    symbols = "<0x41,aba,abab,\u2581\u2581,\t,文中"
    check = checker(stock_model(user_defined_symbols=symbols, **settings))
    check([made_up_text(words, seed=words, rare=True) for words in (*range(50), 5000)])


@both_types
@pytest.mark.parametrize("seed", range(4))
def test_ids_equal_stock_with_tied_scores_and_missing_pieces(model_type, seed):
    """Training never drops a piece's own parts, or even its characters, but an edit may."""
    chooser = random.Random(seed)

    def scramble(model):
        for piece in normal_pieces(model):
            piece.score = -chooser.randint(0, 6) * 1.1
            needed = piece.piece == "\u2581" or (model_type == "bpe" and len(piece.piece) == 1)
            if not needed and chooser.random() < 0.15:
                model.pieces.remove(piece)

    check = checker(edited(stock_model(model_type), scramble))
    check([made_up_text(3000, seed=1000 + number, rare=True) for number in range(5)])


@pytest.mark.parametrize("scale", [0.001, 1, 37, 1500, 30_000])
def test_unigram_follows_the_rounding_and_resets_of_the_running_score(scale):
    def rescale(model):
        chooser = random.Random(0)
        for piece in normal_pieces(model):  # all the paths through a chunk come close to a tie
            piece.score = -scale * (
                len(piece.piece) + chooser.random() * 10 ** -chooser.randint(1, 6)
            )

    content = edited(stock_model("unigram"), rescale)
    documents = [made_up_text(words, seed=words, rare=True) for words in (30, 400, 9000, 50_000)]
    checker(content)(documents * 2)


def test_unigram_score_can_be_positive_after_a_reset():
    """The reset comes inside a chunk, which a long piece has passed with a better score."""

    def rescale(model):
        chooser = random.Random(0)
        for piece in normal_pieces(model):
            piece.score = -chooser.uniform(1, 2) * (20_000 if len(piece.piece) == 1 else 300)

    checker(edited(stock_model("unigram"), rescale))([made_up_text(30_000, seed=1000, rare=True)])


def test_unigram_chunks_really_depend_on_what_came_before():
    """Otherwise the test above would prove nothing about rounding."""
    stock = SentencePieceProcessor(model_proto=stock_model("unigram"))
    line = made_up_text(100, seed=7) + "\0"
    assert stock.encode(line * 200) != stock.encode(line) * 200
    checker(stock_model("unigram"))([line * 200])


@both_types
def test_a_tiny_cache_that_grows_and_fills_gives_the_same_ids(model_type, monkeypatch):
    monkeypatch.setattr(cache, "SLOTS", 32)
    monkeypatch.setattr(cache, "SPILL_WORDS", 600)
    monkeypatch.setattr(encoder, "GROW_AFTER_BYTES", 60_000)
    check = checker(stock_model(model_type))
    for seed in range(1000, 1004):
        check([made_up_text(5000, seed, rare=True)])


@both_types
def test_chunks_of_every_length_around_the_limits(model_type):
    sizes = [*range(70), *range(500, 520), *range(1020, 1030)]
    documents = [(unit * size)[:size] for unit in ("-", "ab", "中", " ") for size in sizes]
    checker(stock_model(model_type))(documents * 2)


@both_types
def test_huge_documents_and_huge_chunks(model_type):
    """A quadratic merge would never finish the last."""
    checker(stock_model(model_type))(["word " * 600_000, "x" * 300_000, "a" * 1_000_000])


def test_working_memory_follows_the_longest_chunk_and_not_the_document():
    def working_bytes(document):
        text = batch.lay_out(pa.array([document]), np.array([False]))
        SentencePieceTokenizer(stock_model(), "test.model")._compiled._cut(text)
        work = batch.make_work(text, 2)
        return sum(array.nbytes for array in work) / len(document)

    assert working_bytes("the banana\0" * 100_000) < 4
    assert 8 < working_bytes("a" * 1_000_000) < 12


@both_types
def test_ids_beyond_16_bits(model_type):
    def shift(model):
        pieces = list(model.pieces)
        del model.pieces[3:]
        for number in range(66_000):
            model.pieces.add(piece=f"<filler{number}>", type=ModelProto.SentencePiece.CONTROL)
        model.pieces.extend(pieces[3:])

    checker(edited(stock_model(model_type), shift))([made_up_text(5000, seed=1000, rare=True)] * 2)


@both_types
def test_an_id_for_every_byte_fits(model_type):
    checker(stock_model(model_type, add_dummy_prefix=True))(["\0", "", "\0" * 700] * 99, bos=True)


@both_types
@pytest.mark.parametrize("prefix", [False, True])
def test_a_literal_space_mark_survives(model_type, prefix):
    tokenizer = SentencePieceTokenizer(stock_model(model_type, add_dummy_prefix=prefix), "test")
    marked = ["\u2581", "\u2581\u2581 a", "the \u2581", made_up_text(3000).replace("()", "\u2581")]
    for text, ids in zip(AWKWARD + marked, encode_each(tokenizer, AWKWARD + marked), strict=True):
        assert ids[:-1] == tokenizer.encode(text)
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("documents", [[b"a\xf0"], [b"\x80" * 99], [b"\xe4\xb8", b"\xad"]])
def test_invalid_utf8_is_refused(documents):
    unchecked = pa.array(documents, pa.large_binary()).view(pa.large_string())
    with pytest.raises(LmprepError, match="not valid UTF-8"):
        SentencePieceTokenizer(stock_model(), "test.model").encode_documents(unchecked, bos=False)


def test_threads_and_sliced_arrays():
    tokenizer = SentencePieceTokenizer(stock_model(), "test.model")
    array = pa.array([made_up_text(500, seed) for seed in range(64)])

    def encode(number):
        return tokenizer.encode_documents(array.slice(number, 1), bos=False)[0]

    with ThreadPoolExecutor(4) as pool:
        found = np.concatenate(list(pool.map(encode, range(64))))
    assert found.tolist() == [n for text in array for n in [*tokenizer.encode(text.as_py()), 2]]


@pytest.mark.parametrize(
    ("settings", "obstacle"),
    [
        ({"byte_fallback": False}, Obstacle.NO_BYTES),
        ({"model_type": "unigram", "user_defined_symbols": "<0x41,aba"}, Obstacle.PIECE_TYPES),
        ({"add_dummy_prefix": True, "treat_whitespace_as_suffix": True}, Obstacle.SPACES),
        ({"model_type": "char"}, Obstacle.MODEL),
    ],
    ids=str,
)
def test_other_settings_go_to_the_library_and_say_so_once(settings, obstacle, capsys):
    content = stock_model(**settings)
    tokenizer = SentencePieceTokenizer(content, "test.model")
    documents = [made_up_text(300, seed=1000, rare=True), "", " "]
    stock = SentencePieceProcessor(model_proto=content)
    for bos in (False, True):
        expected = stock.encode(documents, add_bos=bos, add_eos=True)
        assert encode_each(tokenizer, documents, bos) == expected
    (line,) = capsys.readouterr().err.splitlines()
    assert "sentencepiece library" in line
    assert obstacle.value in line
