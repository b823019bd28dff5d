"""CSV and TSV, as people save them."""

import pytest

from tests.prep.helpers import BOM, as_csv, read, refusal


def test_t11_csv(tmp_path):
    cells = ["NA", "null", "007", "1.50", 'a\r\nb "q"', ""]
    content = BOM + as_csv([("text", "id"), *zip(cells, range(6), strict=True)]).encode()
    found, counts = read(tmp_path, "a.csv", content)
    assert (found, counts["dropped"]) == (cells[:5], {"empty": 1})
    assert read(tmp_path, "b.csv", "text,id\n007,1\n1.50,2\n")[0] == ["007", "1.50"]
    for on_error in "fail", "skip":
        message = refusal(tmp_path, "c.csv", 'id,text\n1,"a\n2,b\n3,c\n', on_error=on_error)
        assert "line 2: a quote" in message
    assert "line 2: 3 fields" in refusal(tmp_path, "d.csv", "id,text\n1,a,b\n")


@pytest.mark.parametrize(
    "content",
    [
        "id;text\r\n1;a, b\r\n2;c\r\n",
        "sep=;\nid;text\n1;a, b\n2;c\n",
        'My export,\n,\nid,text\n1,"a, b"\n\n,\n2,c\n,\n',
        'Text\n\nid,text\n1,"a, b"\n2,c',
        'id, text\n1, "a, b"\n2, c\n',
        'id,text,,\n1,"a, b",,\n2,c\n',
        'id,text\r1,"a, b"\r2,c\r',
        '\ufeffid,text\n1,"a, b"\n\ufeffid,text\n2,c\n',
        'Export\n\ntext\n"a, b"\nc\n',
        "# Exported\n# by me\ntext\na, b\nc\n",
        'id,note,text\r1,"x\ny","a, b"\r2,,c\r',
        "id|TEXT \n1|a, b\n2|c\n",
    ],
)
def test_csv_as_people_save_it(tmp_path, content):
    found, counts = read(tmp_path, "a.CSV", content)
    assert (found, counts["read"]) == (["a, b", "c"], 2)


def test_a_data_row_is_never_taken_for_the_header(tmp_path):
    assert "'kind', 'body'" in refusal(tmp_path, "a.csv", "kind,body\nimage,x\ntext,y\ntext,z\n")
    assert "'body'" in refusal(tmp_path, "b.csv", "body\ntext\nmore\n")


def test_tsv_without_quoting(tmp_path):
    written = ['"Hi," she said', 'a 5" disk', '"open']
    content = "id\ttext\n" + "".join(f"1\t{text}\n" for text in written)
    assert read(tmp_path, "a.tsv", content)[0] == written


@pytest.mark.parametrize("before", [0, 4000])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (['"Come in, he said.', "Nobody moved.", 'It was ajar."'], None),
        (['"Hello"', 'a 5" disk'], None),
        (['"Hello"', '"a ""b"""'], ["Hello", 'a "b"']),
        (['"two\nlines"', 'a 5" disk'], ["two\nlines", 'a 5" disk']),
        (['"a\ttab"'], ["a\ttab"]),
        (["one \r two"], None),
    ],
)
def test_tsv_quoting_wherever_the_first_quote_falls(tmp_path, before, cells, expected):
    plain = ["A plain sentence that goes on for a while, so that the file grows long."] * before
    content = "id\ttext\tlabel\n" + "".join(f"1\t{cell}\tx\n" for cell in plain + cells)
    assert read(tmp_path, "a.tsv", content)[0] == plain + (expected or cells)


def test_a_broken_row_does_not_make_a_tsv_quoted(tmp_path):
    content = 'id\ttext\n1\t"open\n2\tclosed"\nbroken\n'
    found, counts = read(tmp_path, "a.tsv", content, on_error="skip")
    assert (found, counts["dropped"]) == (['"open', 'closed"'], {"malformed": 1})


def test_quotes_behind_backslashes_are_named(tmp_path):
    assert "backslash" in refusal(tmp_path, "a.csv", 'id,text\n1,"She said \\"go\\", and left"\n')
