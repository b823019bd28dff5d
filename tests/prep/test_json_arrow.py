"""Arrow's JSON parser may only be used where it reads what `json.loads` reads, line by line."""

import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmprep.prep.readers import json_arrow
from tests.prep.helpers import A, B, jsonl, origins, prose, read, refusal

DOUBTFUL = [
    b"\n",
    b'{"text":"one"}{"text":"two"}\n',
    b'{"text":"one"}{"text":"two"}\n\n',
    b'{"text":"one"} {"x":\n{}, "text":"two"}\n',
    b'{"text":"first","text":"last"}\n',
    b'{"text":"\\udc00"}\n',
    b'{"text":"\xff"}\n',
    b'{"text":null}\n',
    b'{"text":1}\n',
    b'{"other":"x"}\n',
    b'{"text":"x","other":[1,,2]}\n',
]


def quick(content):
    with mock.patch.object(json_arrow, "_WORTH_BYTES", 0):
        texts = json_arrow.plain_texts(content.splitlines(keepends=True), ["text"])
    return None if texts is None else [text.decode() for text in texts.to_pylist()]


@given(st.lists(st.text(), min_size=1), st.booleans(), st.sampled_from(["\n", "\r\n"]))
def test_plain_lines_are_taken(texts, escaped, ending):
    records = [{"meta": {"text": [n, None]}, "text": text} for n, text in enumerate(texts)]
    content = ending.join(json.dumps(record, ensure_ascii=escaped) for record in records)
    assert quick(content.encode()) == texts


@pytest.mark.parametrize("line", DOUBTFUL)
def test_doubtful_lines_are_not(line):
    assert quick(A + line + B) is None


@given(st.data())
def test_a_damaged_line_is_never_read_differently(data):
    line = bytearray(b'{"id":-1.5,"text":"a\\n\\u00e9 b","tags":[true,{"k":null}]}')
    for _ in range(data.draw(st.integers(1, 2))):
        at = data.draw(st.integers(0, len(line) - 1))
        line[at : at + data.draw(st.integers(0, 1))] = data.draw(
            st.sampled_from([b"", *(bytes([byte]) for byte in b'{}[]",:\\ \n\t0d\x80')])
        )
    content = A + bytes(line) + b"\n" + B
    if (found := quick(content)) is not None:
        assert found == [json.loads(each)["text"] for each in content.splitlines()]


def test_rows_and_lines_are_counted_across_both_parsers(tmp_path):
    before, after = prose(0, 5000), prose(1, 5000)
    content = jsonl(before) + b'\n{"text":\n' + jsonl(after)
    assert "line 5002" in refusal(tmp_path, "a.jsonl", content)
    with mock.patch.object(json_arrow, "plain_texts", return_value=None):
        slow = read(tmp_path, "a.jsonl", content, on_error="skip")
    assert read(tmp_path, "a.jsonl", content, on_error="skip") == slow
    assert slow[0] == before + after
    for corpus in tmp_path.glob("corpus-*"):
        assert [row for _, row in origins(corpus)] == [*range(5000), *range(5001, 10001)]
