"""The compiled encoder against the tokenizers library, on tokenizers of GPT-2's kind."""

import json
import random
import sys

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from lmprep.tokenize.loading import load_tokenizer
from tests.tokenize.helpers import AWKWARD, encode_each, made_up_text, texts, write_byte_level

# Every class of character, in every UTF-8 length, and what the pattern says of apostrophes.
PARTS = [
    *"ast 07'!\n\t\0\x1c\x85\xa0é²\u0301\u180e\u3000中，𝄞𝐀𝟎",
    "re",
    "ll",
    "'s",
    "'ve",
    "'D",
    "  ",
]


def write_greedy(folder, seed, edit=lambda spec: None):
    """Random merges, also across the pattern's cuts, so that a missed cut changes the ids."""
    path = write_byte_level(folder, config={"eos_token": "</s>", "bos_token": "<s>"})
    spec, chooser = json.loads(path.read_text()), random.Random(seed)
    vocab, merges = spec["model"]["vocab"], spec["model"]["merges"]
    letters = list(vocab)[:256]
    tokens = sorted({letters[byte] for byte in ("".join(PARTS) + "bn-").encode()})
    pairs = [(left, right) for left in tokens for right in tokens]
    for left, right in chooser.sample(pairs, len(pairs)):
        longer = (chooser.choice(tokens), chooser.choice("ab-" + left))
        for pair in ((left, right), longer):
            if (token := "".join(pair)) not in vocab:
                vocab[token] = len(vocab)
                merges.append(" ".join(pair))
                tokens.append(token)
    edit(spec)
    path.write_text(json.dumps(spec))
    return path


def checker(path):
    ours, stock = load_tokenizer(path), tokenizers.Tokenizer.from_file(str(path))
    options = {"add_special_tokens": False}
    if hasattr(stock, "compile"):
        stock, options["encode_special_tokens"] = stock.compile(), True
    else:
        stock.encode_special_tokens = True

    def check(documents):
        expected = [[259, *found.ids, 260] for found in stock.encode_batch(documents, **options)]
        assert encode_each(ours, documents, bos=True) == expected

    return check


@pytest.mark.parametrize("seed", range(3))
def test_ids_equal_the_library(seed, tmp_path, capsys):
    check, chooser = checker(write_greedy(tmp_path, seed)), random.Random(seed)
    given(st.lists(texts | st.text(), max_size=4))(check)()
    check(["".join(chooser.choices(PARTS, k=chooser.randint(0, 8))) for _ in range(5000)])
    check(["".join(chooser.choices(PARTS, k=30_000)), made_up_text(3000, rare=True), *AWKWARD])
    check(["a" * size + "'llama's" for size in range(1015, 1030)] + [" " * 5000, "ab" * 50_000])
    assert not capsys.readouterr().err  # so it was not the library on both sides


def test_characters_from_all_of_unicode(tmp_path):
    def join_everything(spec):
        vocab = spec["model"]["vocab"]
        for left in "a0!":
            for right in list(vocab)[0xC0:0x100]:
                if left + right not in vocab:
                    vocab[left + right] = len(vocab)
                    spec["model"]["merges"].insert(0, f"{left} {right}")

    points = [*range(0x3100), *range(0xE000, sys.maxunicode, 211)]
    check = checker(write_greedy(tmp_path, 0, join_everything))
    check([f"a{c}0{c}!{c} {c}{c}'s" for c in map(chr, points)])


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda spec: spec.update(normalizer={"type": "NFC"}), "normalises"),
        (lambda spec: spec["pre_tokenizer"].update(add_prefix_space=True), "splits text"),
        (lambda spec: spec["pre_tokenizer"].update(use_regex=False), "splits text"),
        (lambda spec: spec["added_tokens"][0].update(special=False), "added tokens"),
        (lambda spec: spec["model"].update(ignore_merges=True), "merges in an unusual way"),
        (lambda spec: spec["model"]["merges"].append("h e"), "merges that do not"),
    ],
)
def test_other_settings_go_to_the_library_and_say_so(edit, reason, tmp_path, capsys):
    checker(write_greedy(tmp_path, 0, edit))([made_up_text(300, rare=True), *AWKWARD])
    (line,) = capsys.readouterr().err.splitlines()
    assert f"tokenizers {tokenizers.__version__}" in line
    assert reason in line
