"""Signals and filters, against datatrove's code and plain loops."""

import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from datatrove.data import Document
from datatrove.pipeline import filters as peers
from datatrove.pipeline.filters import gopher_repetition_filter as peer_counts
from datatrove.utils.word_tokenizers import WordTokenizer
from hypothesis import given, settings
from hypothesis import strategies as st

from lmprep.prep.curation.edits import EDITS
from lmprep.prep.curation.filters import FILTERS, IMPLIED_EDITS
from lmprep.prep.curation.signals.registry import SIGNALS, Signals
from lmprep.prep.curation.signals.words.splitting import split_words, word_length

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def signal(name, *texts):
    return Signals(pa.array(texts, pa.string())).column(name).to_list()


def words_of(text):
    found = split_words(pa.array([text]), np.arange(1))
    characters = iter("".join(text.split()))
    lengths = word_length.py_func(found.words[: found.starts[1]])
    return ["".join(next(characters) for _ in range(length)) for length in lengths]


SPACY_WORDS = {  # as spaCy 3.8 splits them
    "Don't re-use =======": "Do n't re - use = = = = = = =",
    "“I’ll go,” said Mr. Li’s son.": "“ I ’ll go , ” said Mr. Li ’s son .",
    "(We cannot, e.g. in the U.S.)": "( We can not , e.g. in the U.S. )",
    "It's $3.50, 10km or 5% of 1,000...": "It 's $ 3.50 , 10 km or 5 % of 1,000 ...",
    "2+2 1990-95 3-way a--b a/b and/or": "2 + 2 1990 - 95 3 - way a -- b a / b and/or",
    "end.Next one,two wait..what NATO.": "end . Next one , two wait .. what NATO .",
    "<https://a-b.example.org/x-y?q=z>.": "< https://a-b.example.org/x-y?q=z > .",
    "first-last@example.org my-file.TXT": "first-last@example.org my - file . TXT",
    "def f(x): return x_1[n] +1 +y": "def f(x ): return x_1[n ] +1 + y",
    "well shell wed 你好，世界。 ok😀ok": "well shell we d 你好，世界 。 ok 😀 ok",
}


@pytest.mark.parametrize("text", SPACY_WORDS)
def test_words_are_spacys(text):
    assert words_of(text) == SPACY_WORDS[text].split()


@quick
@given(
    st.text(
        st.sampled_from("aB1.-'s:/@ ()$…é中😀\U0010ffff\n\xa0\x00") | st.characters(codec="utf-8")
    )
)
def test_words_hold_each_character_once_and_no_space(text):
    words = words_of(text)
    assert "".join(words) == "".join(text.split())
    assert all(word and word in text for word in words)


def test_a_sentence_begins_at_a_line_or_after_a_terminal_mark():
    texts = ['Dr. Li left. "Why?!" she asked.', "One\n\nTwo. 3.5 is three", "Wait... no.", " \n"]
    assert signal("sentences", *texts) == [3, 3, 1, 0]


@quick
@given(st.lists(st.lists(st.sampled_from(["a", "bb", "éçé"]), max_size=60), min_size=1, max_size=3))
def test_ngram_shares_are_datatroves(documents):
    batch = Signals(pa.array([" ".join(words) for words in documents]))
    for n in range(2, 11):
        shares = batch.column(f"{'top' if n < 5 else 'duplicate'}_{n}gram_share")
        for words, share in zip(documents, shares, strict=True):
            if len(words) < n:
                chars = 0
            elif n < 5:
                chars = peer_counts.find_top_duplicate(peer_counts.get_n_grams(words, n))
            else:
                chars = peer_counts.find_all_duplicate(words, n)
            assert share == chars / max(len(" ".join(words)), 1)


@quick
@given(st.lists(st.text("a1é- \n\r\x0c\u2028", max_size=12), min_size=1, max_size=4))
def test_line_and_character_counts_are_pythons(texts):
    def mean(values):
        return sum(values) / max(len(values), 1)

    references = {
        "bytes": lambda text: len(text.encode()),
        "chars": len,
        "lines": lambda text: len(text.splitlines()),
        "longest_line": lambda text: max(map(len, text.splitlines()), default=0),
        "mean_line_length": lambda text: mean([len(line) for line in text.splitlines()]),
        "bullet_line_share": lambda text: mean([s.strip()[:1] == "-" for s in text.splitlines()]),
        "alphanumeric_share": lambda text: mean([character.isalnum() for character in text]),
        "filled_lines": lambda text: sum(bool(line.strip()) for line in text.split("\n")),
    }
    for name, reference in references.items():
        assert signal(name, *texts) == list(map(reference, texts)), name
    for piece, pattern, strip in (("line", "\n+", str), ("paragraph", "\n{2,}", str.strip)):
        pieces = [re.split(pattern, strip(text)) for text in texts]
        expected = [peer_counts.find_duplicates(each)[0] / len(each) for each in pieces]
        assert signal(f"duplicate_{piece}_share", *texts) == expected


class SpacedWords(WordTokenizer):
    """Enough for `made_up_text`, which has spaces around its marks and a sentence a line."""

    def word_tokenize(self, text):
        return text.split()

    def sent_tokenize(self, text):
        return [text]

    def span_tokenize(self, text):
        return [(0, len(text))]


def made_up_text(rng):
    common = "the of with cat river window yellow quickly garden mountain paper".split()  # noqa: SIM905
    odd = [
        "#",
        "...",
        "7",
        "ox",
        "extraordinarily",
        "{",
        "Lorem ipsum",
        "JavaScript",
        "use cookies",
    ]
    vocabulary = rng.sample(common, rng.choice([3, 11, 11])) + rng.choice(
        [[], [], *([o] for o in odd)]
    ) * rng.choice([1, 3, 30])
    start, end = rng.choice(["", "", "", "- "]), rng.choice([" .", " .", " !", " ...", ""])
    width, again = rng.choice([2, 8, 20]), rng.choice([0, 0, 0.2, 0.5])
    lines = []
    for _ in range(rng.randrange(25)):
        fresh = start + " ".join(rng.choices(vocabulary, k=rng.randint(1, width))) + end
        lines.append(rng.choice(lines) if lines and rng.random() < again else fresh)
    return rng.choice(["\n", "\n", "\n\n", "\n\n\n\n"]).join(lines)


def reasons(name, texts):
    """The first rule of the filter that each text fails."""
    texts = pa.array(texts)
    batch = Signals(EDITS[IMPLIED_EDITS[name]](texts) if name in IMPLIED_EDITS else texts)
    found = np.full(len(texts), None)
    for rule in FILTERS[name]:
        still_in = np.equal(found, None)
        passes = batch.column(rule.signal, still_in).to_frame().sql(f"SELECT {rule.sql} FROM self")
        found[np.flatnonzero(still_in)[~passes.to_series().to_numpy()]] = rule.name
    return found.tolist()


@pytest.mark.parametrize(
    ("name", "peer_name", "least_reasons"),
    [
        ("gopher", "GopherQualityFilter", 10),
        ("repetition", "GopherRepetitionFilter", 10),
        ("c4", "C4QualityFilter", 4),
        ("fineweb", "FineWebQualityFilter", 6),
    ],
)
def test_a_filter_gives_datatroves_reasons(name, peer_name, least_reasons):
    rng = random.Random(0)
    texts = [made_up_text(rng) for _ in range(500)]
    peer = getattr(peers, peer_name)(language=SpacedWords())
    verdicts = [peer.filter(Document(text, "id")) for text in texts]
    expected = [None if v is True else v[1].removeprefix("gopher_") for v in verdicts]
    assert len(Counter(expected)) >= least_reasons
    assert reasons(name, texts) == expected


def test_the_code_filter_drops_minified_files_and_data():
    texts = ["int x = 1;\n", "a\n" * 50 + "b" * 1001, "c" * 101, "{ } ;\n", '<?xml version="1.0"?>']
    assert reasons("code", texts) == [None, "longest_line", "mean_line", "alphanumeric", "xml"]


@pytest.mark.parametrize("name", SIGNALS)
def test_a_value_depends_on_neither_the_batch_nor_the_mask(name):
    texts = ["", "One two, one two.\n\n- the end...\n", "\n", "Ein Hund läuft über die Straße."]
    alone = [signal(name, text)[0] for text in texts]
    batch = Signals(pa.array(["left out", *texts]).slice(1))
    for mask in ([0, 0, 0, 0], [0, 1, 0, 1], [0, 0, 0, 1], [1, 1, 1, 1]):
        column = batch.column(name, np.array(mask, bool))
        assert (column.name, column.dtype) == (name, SIGNALS[name].dtype)
        assert column.to_list() == [v for v, m in zip(alone, mask, strict=True) if m]
    assert signal(name) == []


def test_languages():
    german = "Der Zug kam heute wieder zu spät, und wir mussten lange in der Kälte warten. "
    english = "The train was late again today, and we had to wait in the cold for a long time. "
    texts = [
        english,
        english * 4 + german * 60,
        "今天火车又晚点了，我们在寒风中等了很久。",
        "12 34",
    ]
    assert signal("lang", *texts) == ["en", "de", "zh", None]
    assert signal("lang", "Notes") == [None]
    assert signal("lang_score", "这个命令显示当前目录中的文件列表，以及它们的大小。")[0] > 0.9
    *known, unknown = signal("lang_score", *texts)
    assert all(0.65 < score <= 1 for score in known)
    assert unknown == 0


def test_the_manual_lists_every_signal_and_rule():
    page = (Path(__file__).parents[2] / "docs" / "filters.md").read_text()
    assert [name for name in SIGNALS if f"`{name}`" not in page] == []
    rules = [f"`{rule.name}` | `{rule.sql}`" for rules in FILTERS.values() for rule in rules]
    assert [rule for rule in rules if rule not in page] == []
