import pyarrow as pa
import pytest
from datatrove.data import Document
from datatrove.pipeline.filters import C4QualityFilter
from hypothesis import given, settings
from hypothesis import strategies as st

from lmprep.prep.curation.edits import EDITS


def edited(name, *texts):
    return EDITS[name](pa.array(texts, pa.string())).to_pylist()


PIECES = [
    "one two three",
    "é",
    " ",
    "\t",
    ".",
    "...",
    '"',
    "?",
    "\n",
    "\r\n",
    "[12]",
    "[edit]",
    "]",
]
PIECES += [".\n", "x" * 998, "JavaScript", "Terms of Use", "\u2028", "\x85", "\x1f", "\xa0", "\x0c"]


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(st.sampled_from(PIECES), min_size=8).map("".join), max_size=5))
def test_c4_keeps_datatroves_lines(texts):
    documents = [Document(text, "id") for text in texts]
    assert all(C4QualityFilter(min_num_sentences=-1).filter(each) is True for each in documents)
    assert edited("c4", *texts) == [document.text for document in documents]


def test_c4_leaves_the_lines_that_drop_a_document():
    kept = "Lorem ipsum needs JavaScript.\nOur privacy policy is {here}."
    assert edited("c4", f"Menu\n{kept}\nJavaScript uses { {} } a lot.", "") == [kept, ""]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ask <jo.o'neil+x@mail.uni-ü.de>.", "Ask <email@example.com>."),
        ("请写信给li@mail.cn谢谢", "请写信给email@example.com谢谢"),
        ("a\nfrom 93.184.216.34:80, 93.184.216.35.\n", "a\nfrom 192.0.2.1:80, 192.0.2.1.\n"),
        ("5.18.1.86 example.org\n5.18.1.86 - -", "192.0.2.1 example.org\n192.0.2.1 - -"),
        ("13.52.10.4 GET /\n13.52.10.4 connected", "192.0.2.1 GET /\n192.0.2.1 connected"),
        ("5.18.1.86 is the server", "192.0.2.1 is the server"),
        ("nameserver 8.8.8.8", "nameserver 192.0.2.1"),
        ("[2606:4700:10::6814:179a]:443", "[2001:db8::1]:443"),
        ("at 2a00:1450:4001:81c:0:0:0:200e.", "at 2001:db8::1."),
        ("id=AKIA" + "Q7" * 8 + ";", "id=<KEY>;"),
        ("'ghp_" + "a1" * 18 + "' hf_" + "b" * 34, "'<KEY>' <KEY>"),
        ("a -----BEGIN RSA PRIVATE KEY-----\nMII\n-----END RSA PRIVATE KEY----- b", "a <KEY> b"),
        ("-----BEGIN PRIVATE KEY-----\n" + "M" * 64 + "\nand so on", "<KEY>\nand so on"),
    ],
)
def test_pii_is_replaced_once(text, expected):
    assert edited("pii", "plain", text, expected) == ["plain", expected, expected]


def test_pii_spares_what_only_looks_like_it():
    texts = [
        "127.0.0.1 10.1.2.3 192.168.0.1 255.255.255.0 224.0.0.251 ::1 fe80::1",
        "1.2.3.4.5 v2.6.32.27 300.1.2.3, version 2.6.32.27",
        "5.1.12.1 Introduction\n5.18.1.86 Protocols",
        "@decorator a@b user@localhost 2020:10:10 std::vector task-" + "a" * 40,
        "",
    ]
    assert edited("pii", *texts) == texts
