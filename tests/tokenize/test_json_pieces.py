"""The compiled encoder against the tokenizers library."""

import json
import random
import sys
import unicodedata
from collections import defaultdict
from copy import deepcopy
from functools import cache
from itertools import product

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from lmprep.tokenize.byte_level import LETTERS
from lmprep.tokenize.compiled.pieces import Obstacle
from lmprep.tokenize.tokenizer_json import HuggingFaceTokenizer
from tests.tokenize.helpers import AWKWARD, encode_each, made_up_text, texts

# Every class of character, in every UTF-8 length, and what the patterns and NFC single out.
PARTS = [
    *"astSKA 07'!/>\n\r\t\0\x04\x1c\x85\xa0éÉ\u01c5\u02b0\u017f²\u180e\u3000中あ，𝄞𝐀𝟎",
    *"e\u0301\u0323\u0338\u212a\u2126\u0958\u1100\u1161\u11a8\uac00\U0001d15e\u2581",
    *["re", "ll", "LL", "'s", "'ve", "'D", "  ", "123", "<t>", "<t>a"],
]
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SIGNS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"


def level(use_regex):
    options = {"add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}
    return {"type": "ByteLevel"} | options


def split_by(*patterns):
    options = {"type": "Split", "behavior": "Isolated", "invert": False}
    steps = [options | {"pattern": {"Regex": pattern}} for pattern in patterns]
    return {"type": "Sequence", "pretokenizers": [*steps, level(False)]}


def by_letters(digits):
    return split_by(rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}|{_SIGNS}[\r\n]*|{_SPACES}")


def by_case(digits, ending):
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return split_by(rf"{words}|{digits}|{_SIGNS}[\r\n/]*|{_SPACES}")


def metaspace(scheme, split=False):
    options = {"replacement": "\u2581", "prepend_scheme": scheme, "split": split}
    return {"pre_tokenizer": {"type": "Metaspace"} | options}


NFC = {"normalizer": {"type": "NFC"}}
RAW = {"<t>": False, "<t>a": False, "t>0": False}  # added tokens, and whether they are normalised
DIGITS = {"type": "Digits", "individual_digits": True}
MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}
PREPEND = {"type": "Prepend", "prepend": "\u2581"}
BYTE_LEVEL = {
    "gpt2": {"pre_tokenizer": level(True)},
    "neox": {"pre_tokenizer": level(True), "added": {" " * n: True for n in (2, 3, 7)}} | NFC,
    "smollm2": {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [DIGITS, level(True)]},
        "lacking": b"\x04\xf1",
    },
    "llama3": {"pre_tokenizer": by_letters(r"\p{N}{1,3}"), "ignore_merges": True},
    "qwen": {"pre_tokenizer": by_letters(r"\p{N}"), "added": RAW} | NFC,
    "cl100k": {
        "pre_tokenizer": split_by(
            r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}"
            r"| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++\z|\s*[\r\n]|\s+(?!\S)|\s"
        )
    },
    "o200k": {"pre_tokenizer": by_case(r"\p{N}{1,3}", f"{_CONTRACTION}?"), "ignore_merges": True},
    "tekken": {"pre_tokenizer": by_case(r"\p{N}", ""), "ignore_merges": True},
    "deepseek": {
        "pre_tokenizer": split_by(
            r"\p{N}{1,3}",
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!'/<>][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
            + _SPACES,
        ),
        "added": RAW | {"a<": True, "中": True, "st": True, "!": True},
    },
}
FROM_SENTENCEPIECE = {
    "prepend": {"normalizer": {"type": "Sequence", "normalizers": [PREPEND, MARK]}, "added": RAW},
    "replace": {"normalizer": MARK},
    "first": metaspace("first") | {"added": RAW},
    "always": metaspace("always", split=True) | {"added": RAW},
    "never": metaspace("never"),
    "exported": {"normalizer": {"type": "Prepend", "prepend": " "}, "space": " "},
}


def greedy_model(units, vocab, chooser):
    """Merges of all pairs, also across cuts, so that a wrong cut changes the ids.

    Many tokens have two merges, and some have none.
    """
    merges, made = [], set()
    for left, right in product(units, units):
        merges.append([left, right])
        made.add(left + right)
        third = chooser.choice(units)
        merges += [[left + right, third]] + [[left, right + third]] * (right + third in made)
    chooser.shuffle(merges)
    unreachable = ["".join(chooser.choices("ast", k=4)) for _ in range(40)]
    tokens = dict.fromkeys(["</s>", *vocab, *units, *map("".join, merges), *unreachable])
    return {"type": "BPE", "vocab": {token: n for n, token in enumerate(tokens)}, "merges": merges}


def make_spec(name, sample="bn-"):
    parts, chooser = deepcopy((BYTE_LEVEL | FROM_SENTENCEPIECE)[name]), random.Random(name)
    if name in BYTE_LEVEL:
        lacking = {LETTERS[byte] for byte in parts.pop("lacking", b"")}
        units = sorted({LETTERS[byte] for byte in "".join([*PARTS, *sample]).encode()} - lacking)
        model = greedy_model(units, sorted(set(LETTERS) - lacking), chooser)
        model["ignore_merges"] = parts.pop("ignore_merges", False)
    else:
        units = [*"abnst0<>-\n中é𝄞", parts.pop("space", "\u2581")]
        model = greedy_model(units, [f"<0x{byte:02X}>" for byte in range(256)], chooser)
        model["byte_fallback"] = True
    flags = {"single_word": False, "lstrip": False, "rstrip": False}
    added, ids = [], dict(model["vocab"])
    for token, normalised in ({"</s>": False} | parts.pop("added", {})).items():
        number = ids.setdefault(token, len(ids))
        kind = {"special": token == "</s>", "normalized": normalised}
        added.append({"id": number, "content": token} | kind | flags)
    return {"version": "1.0", "added_tokens": added, "model": model} | parts


def checker(spec, obstacle=None):
    content = json.dumps(spec)
    ours, stock = (
        HuggingFaceTokenizer(content.encode(), "test"),
        tokenizers.Tokenizer.from_str(content),
    )
    assert ours._compilable() is obstacle if obstacle else ours._compiled
    options = {"add_special_tokens": False}
    if hasattr(stock, "compile"):
        stock, options["encode_special_tokens"] = stock.compile(), True
    else:
        stock.encode_special_tokens = True

    def check(documents):
        expected = stock.encode_batch(documents, **options)
        for text, ids, wanted in zip(
            documents, encode_each(ours, documents), expected, strict=True
        ):
            assert ids == [*wanted.ids, 0], ascii(text[:200])

    return check


@cache
def of_every_category():
    """Forty characters of each, with the last assigned ones, which libraries may not know."""
    by_category = defaultdict(list)
    for character in map(chr, [*range(0xD800), *range(0xE000, 0x20000), sys.maxunicode]):
        by_category[unicodedata.category(character)].append(character)
    chooser = random.Random(0)
    return [c for each in by_category.values() for c in chooser.choices(each, k=35) + each[-5:]]


@pytest.mark.parametrize("name", BYTE_LEVEL | FROM_SENTENCEPIECE)
def test_ids_equal_the_library(name):
    check, chooser = checker(make_spec(name)), random.Random(name)
    settings(max_examples=20)(given(st.lists(texts | st.text(), max_size=4))(check))()
    check(["".join(chooser.choices(PARTS, k=chooser.randint(0, 8))) for _ in range(2000)])
    check(["".join(chooser.choices(PARTS, k=5000)), made_up_text(500, rare=True), *AWKWARD])
    check([unit * size for unit in ("a", " ", "7", "A", " \n") for size in (63, 64, 513, 3001)])


@pytest.mark.parametrize("name", BYTE_LEVEL)
def test_characters_of_every_category(name):
    characters, chooser = of_every_category(), random.Random(name)
    check = checker(make_spec(name, characters))
    check([f"a{c}0{c}!{c} {c}{c}'s\n{c}A'{c}" for c in characters])
    check(["".join(chooser.choices(characters + PARTS * 10, k=6)) for _ in range(1000)])


def test_added_tokens_have_the_ids_that_the_library_gives_and_not_the_declared_ones():
    spec = make_spec("neox")
    spec["added_tokens"].reverse()
    checker(spec)([" " * size + "a" for size in range(12)])


def test_text_never_gives_a_special_token_that_merges_could_make():
    spec = make_spec("llama3")
    special = spec["model"]["vocab"]["at"]
    spec["added_tokens"].append(spec["added_tokens"][0] | {"id": special, "content": "at"})
    tokenizer = HuggingFaceTokenizer(json.dumps(spec).encode(), "test", "</s>")
    documents = ["at", "sat at"]
    found = encode_each(tokenizer, documents)
    assert found == [[*tokenizer.encode(text), 0] for text in documents]
    assert special not in found[0] + found[1]


@pytest.mark.parametrize(
    ("edit", "obstacle"),
    [
        (lambda spec: spec.update(normalizer={"type": "NFKC"}), Obstacle.NORMALISER),
        (lambda spec: spec["pre_tokenizer"].update(add_prefix_space=True), Obstacle.SPACES),
        (lambda spec: spec.update(pre_tokenizer=split_by("(?:ab)+|.")), Obstacle.PATTERN),
        (lambda spec: spec["added_tokens"][1].update(lstrip=True), Obstacle.ADDED_TOKENS),
        (
            lambda spec: spec["added_tokens"][-1].update(content="<K>K", normalized=False),
            Obstacle.ADDED_TOKENS,
        ),
    ],
)
def test_other_settings_go_to_the_library_and_say_so(edit, obstacle, capsys):
    edit(spec := make_spec("neox"))
    checker(spec, obstacle)([made_up_text(300, rare=True), *AWKWARD])
    (line,) = capsys.readouterr().err.splitlines()
    assert f"tokenizers {tokenizers.__version__}" in line
    assert obstacle.value in line
