"""Each format, as people save it."""

import json

import pyarrow as pa
import pyarrow.feather
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmprep.errors import LmprepError
from lmprep.prep.ingest import ingest
from lmprep.prep.readers import columnar
from lmprep.prep.readers.json_parsing import MAX_NESTING
from lmprep.storage import streams
from tests.prep.helpers import (
    BOM,
    A,
    B,
    C,
    as_csv,
    jsonl,
    origins,
    parquet,
    read,
    refusal,
    texts,
    write,
)


def arrow_stream(columns):
    table, sink = pa.table(columns), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return sink.getvalue().to_pybytes()


def feather(columns):
    sink = pa.BufferOutputStream()
    pyarrow.feather.write_feather(pa.table(columns), sink)
    return sink.getvalue().to_pybytes()


def records(written):
    return [{"id": number, "text": text} for number, text in enumerate(written)]


WRITERS = {
    "a.jsonl": jsonl,
    "lines.json": jsonl,
    "a.json": lambda written: json.dumps(records(written), ensure_ascii=False),
    "indented.json": lambda written: json.dumps(records(written), indent=1),
    "indented.jsonl": lambda written: "".join(json.dumps(r, indent=1) for r in records(written)),
    "strings.json": json.dumps,
    "a.csv": lambda written: as_csv([("id", "text"), *enumerate(written)]),
    "b.csv": lambda written: as_csv([("id", "Text"), *enumerate(written)], delimiter=";"),
    "a.tsv": lambda written: as_csv([("id", "text"), *enumerate(written)], delimiter="\t"),
    "a.parquet": lambda written: parquet({"text": written}, row_group_size=2),
    "a.arrow": lambda written: arrow_stream({"text": written}),
    "a.feather": lambda written: feather({"CONTENT": written}),
    "part-00000": jsonl,
}
AWKWARD = st.text(st.sampled_from('ab ,;\t"\\\r\n[]{}é中\u2028\x85😀'), min_size=1, max_size=12)


@given(st.sampled_from(sorted(WRITERS)), st.lists(AWKWARD, min_size=1, max_size=8))
def test_any_text_survives_any_format(tmp_path_factory, name, written):
    assert read(tmp_path_factory.mktemp("any"), name, WRITERS[name](written))[0] == written


@pytest.mark.parametrize("name", WRITERS)
def test_records_that_cross_blocks(tmp_path, monkeypatch, name):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 101)
    written = [f'{n} é中 "q",\n\\ ' * (n % 17 + 1) for n in range(120)]
    assert read(tmp_path, name, WRITERS[name](written))[0] == written


def test_t6_broken_lines(tmp_path, capsys):
    content = A + b'{"text":"cut\n' + B + b"null\n" + b'{"text":"end'
    assert "line 2" in refusal(tmp_path, "a.jsonl", content)
    found, counts = read(tmp_path, "a.jsonl", content, on_error="skip")
    assert (found, counts["dropped"]) == (["alpha", "beta"], {"malformed": 3})
    warnings = capsys.readouterr().err
    assert all(f"line {line}:" in warnings for line in (2, 4, 5))


def test_t7_untidy_other_fields(tmp_path):
    others = ["1"] * 150 + ['"s"', '{"a": 1}', "NaN", "1" * 42, "1" * 5000]
    content = "".join(f'{{"text":"r{n}","m":{other}}}\n' for n, other in enumerate(others))
    assert read(tmp_path, "a.jsonl", content)[0] == [f"r{n}" for n in range(155)]


def test_a_json_array_is_read_as_leniently_as_json_lines(tmp_path):
    content = b'[{"text": "a\\ud83d\\u0041", "n": NaN},\n{"id": 1}]'
    assert "line 2" in refusal(tmp_path, "a.json", content)
    found, counts = read(tmp_path, "a.json", content, on_error="skip")
    assert (found, counts["repaired"]) == (["a\ufffdA"], 1)


def test_t8_text_missing_or_not_a_string(tmp_path):
    content = jsonl(["alpha", None, "", " "]) + jsonl(["x"], "content") + jsonl([12, ["a", "b"]])
    message = refusal(tmp_path, "a.jsonl", content)
    assert "line 5" in message
    assert "'content'" in message
    found, counts = read(tmp_path, "a.jsonl", content, on_error="skip")
    assert found == ["alpha", " "]
    assert counts["dropped"] == {"null": 1, "empty": 1, "missing": 1, "wrong_type": 2}


@pytest.mark.parametrize("on_error", ["fail", "skip"])
@pytest.mark.parametrize("rows", [1, 2000])
def test_t8_a_file_without_the_field_fails(tmp_path, small_groups, on_error, rows):
    write(tmp_path / "in/a.jsonl", A)
    write(tmp_path / "in/b.jsonl", jsonl(["x"] * rows, "body"))
    with pytest.raises(LmprepError, match=r"b\.jsonl.*'body'"):
        ingest([tmp_path / "in"], tmp_path / "out", on_error=on_error)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.json", "a.parquet"])
@pytest.mark.parametrize("unit", ["word ", "xxxxx"])
def test_t9_one_huge_document(tmp_path, name, unit):
    written = ["alpha", unit * 600_000, "gamma"]
    assert read(tmp_path, name, WRITERS[name](written))[0] == written


def test_t10_bom_and_false_line_ends(tmp_path):
    content = BOM + A[:-1] + b"\r\n\r\n" + '{"text":"a\u2028b\x85c"}'.encode()
    found, counts = read(tmp_path, "a.jsonl", content)
    assert (found, counts["read"]) == (["alpha", "a\u2028b\x85c"], 2)
    text = "a\u2029b\fc\r\nd"
    assert read(tmp_path, "a.txt", BOM + text.encode(), text_mode="line")[0] == ["a\u2029b\fc", "d"]
    assert read(tmp_path, "a.txt", BOM + text.encode())[0] == [text]
    assert read(tmp_path, "b.jsonl", BOM + A + BOM + B)[0] == ["alpha", "beta"]


def test_t12_parquet_files_that_disagree(tmp_path):
    columns = [
        pa.array(["a"]),
        pa.array(["b"], pa.large_string()),
        pa.array(["c"], pa.string_view()),
        pa.array(["d"]).dictionary_encode(),
        pa.array([b"e"]),
        pa.array([], pa.string()),
    ]
    for number, column in enumerate(columns):
        write(tmp_path / f"in/_{number}.parquet", parquet({"text": column}))
    ingest([tmp_path / "in"], tmp_path / "out")
    assert texts(tmp_path / "out") == list("abcde")
    write(tmp_path / "in/odd.parquet", parquet({"content": ["x"]}))
    for on_error in "fail", "skip":
        with pytest.raises(LmprepError, match=r"odd\.parquet.*'content'"):
            ingest([tmp_path / "in"], tmp_path / "again", on_error=on_error)


@pytest.mark.parametrize("name", ["a.parquet", "a.feather", "a.arrow", "a.json"])
def test_a_cut_file_is_named(tmp_path, name):
    content = WRITERS[name](["alpha " * 50] * 5)[:-60]
    assert "truncated" in refusal(tmp_path, name, content, on_error="skip")


def test_a_changed_byte_under_a_page_checksum(tmp_path):
    content = parquet({"text": ["alpha" * 9]}, compression="none", write_page_checksum=True)
    assert "damaged" in refusal(tmp_path, "a.parquet", content.replace(b"alpha", b"alphb", 1))


def test_columns_of_the_wrong_type(tmp_path):
    assert "row 0" in refusal(tmp_path, "a.parquet", parquet({"text": [1, 2]}))
    assert "lmprep import" in refusal(tmp_path, "b.parquet", parquet({"tokenized": [[1, 2]]}))


@pytest.mark.parametrize(
    ("record", "fields", "expected"),
    [
        ({"translation": {"en": " Hi ", "fr": None, "zh": "你好"}}, (), "Hi\n你好"),
        ({"question": "Q", "answers": ["A", "", "B"]}, (), "Q\nA\nB"),
        ({"question": "Q", "answers": {"text": ["A"], "answer_start": [3]}}, (), "Q\nA"),
        ({"Content": "x", "id": 1}, (), "x"),
        ({"title": "T", "body": " b"}, "body,title", " b\nT"),
        ({"title": None, "body": "b"}, ["title", "body"], "b"),
        ({"meta": {"page": {"body": "x"}}}, "meta.page.body", "x"),
        ({"a.b": "x", "a": {"b": "y"}}, "a.b", "x"),
        ({"turns": [{"by": "u", "say": "a"}, {"by": "m", "say": "b"}]}, "turns.say", "a\nb"),
        ({"turns": [{"say": "a"}, {"say": "b"}]}, "turns.1.say", "b"),
        ({"lines": ["a", "b"]}, "lines.*", "a\nb"),
    ],
)
def test_text_fields(tmp_path, record, fields, expected):
    columns = {name: [value] for name, value in record.items()}
    assert read(tmp_path, "a.jsonl", json.dumps(record), text_field=fields)[0] == [expected]
    assert read(tmp_path, "a.parquet", parquet(columns), text_field=fields)[0] == [expected]


def test_an_unclear_or_mistyped_field_lists_the_fields(tmp_path):
    record = {"title": "T", "body": "b", "meta": {"note": "n"}}
    for name, content in [
        ("a.jsonl", json.dumps(record)),
        ("a.parquet", parquet({key: [value] for key, value in record.items()})),
    ]:
        for fields in (), "bdy", "title,bdy", "title,meta.nte":
            message = refusal(tmp_path, name, content, text_field=fields, on_error="skip")
            assert "'title'" in message


def test_a_field_that_first_appears_late(tmp_path):
    content = jsonl(range(150), "id") + A
    assert read(tmp_path, "a.jsonl", content, on_error="skip")[0] == ["alpha"]


def test_the_limit_on_nesting(tmp_path):
    def nested(depth):
        return '{"translation": %s"x"%s, "n": NaN}' % ("[" * depth, "]" * depth)  # noqa: UP031

    assert read(tmp_path, "a.jsonl", nested(MAX_NESTING))[0] == ["x"]
    assert "limit" in refusal(tmp_path, "b.jsonl", nested(100_000))
    assert "limit" in refusal(tmp_path, "b.json", f"[{nested(100_000)}]")


@pytest.mark.parametrize(
    ("content", "separator"),
    [
        ("a\nb\n\n\n \nc\n\n", None),
        ("a\nb\n<|endoftext|>\nc\n<|endoftext|>\n", None),
        ("a\nb\r\n%\r\nc", "\n%\n"),
        ("a\nb<eod>c", "<eod>"),
    ],
)
def test_separators(tmp_path, content, separator):
    found, counts = read(tmp_path, "a.txt", content, text_mode="separator", separator=separator)
    assert (found, counts["read"]) == (["a\nb", "c"], 2)


def test_separators_that_cross_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 53)
    written = [f"{n} " * (n % 40 + 1) for n in range(300)]
    found, counts = read(tmp_path, "a.md", "\r\n\r\n\r\n".join(written), text_mode="separator")
    assert (found, counts["read"]) == (written, 300)


def test_rows_count_dropped_records_but_not_blank_lines(tmp_path):
    path = write(tmp_path / "a.jsonl", A + b"\n" + jsonl([None, "é中"]) + C)
    counts = ingest([path], tmp_path / "out", min_chars=3)["sources"]["a"]
    assert counts["dropped"] == {"null": 1, "too_short": 1}
    assert origins(tmp_path / "out") == [("a/a.jsonl", 0), ("a/a.jsonl", 3)]


def test_a_map_inside_a_struct_is_read_by_its_keys(tmp_path):
    kind = pa.struct([("by_language", pa.map_(pa.string(), pa.string()))])
    column = pa.array([{"by_language": [("de", "eins"), ("en", "one")]}], kind)
    content = parquet({"words": column})
    assert read(tmp_path, "a.parquet", content, text_field="words.by_language.en")[0] == ["one"]


@pytest.mark.parametrize("whole_bytes", [0, 1 << 30], ids=["buffered", "at once"])
def test_parquet_pages_are_checked_however_they_are_read(tmp_path, monkeypatch, whole_bytes):
    monkeypatch.setattr(columnar, "_WHOLE_GROUP_BYTES", whole_bytes)
    options = {"compression": "none", "write_page_checksum": True, "row_group_size": 2}
    content = parquet({"text": ["one", "two", "three"]}, write_statistics=False, **options)
    assert read(tmp_path, "a.parquet", content)[0] == ["one", "two", "three"]
    assert "damaged" in refusal(tmp_path, "a.parquet", content.replace(b"three", b"threw"))


SQUAD = {
    "version": "é",
    "data": [
        {"title": "t", "paragraphs": [{"context": "a", "n": float("nan")}, {"context": "é中"}]},
        {"paragraphs": []},
        {"paragraphs": [{"context": "c"}], "after": [1, {"data": 2}]},
    ],
}


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("block_bytes", [5, 1 << 18])
def test_records_inside_an_object(tmp_path, monkeypatch, indent, block_bytes):
    monkeypatch.setattr(streams, "BLOCK_BYTES", block_bytes)
    content = json.dumps(SQUAD, indent=indent, ensure_ascii=False)
    options = {"records": "data.paragraphs", "text_field": "context"}
    assert read(tmp_path, "a.json", content, **options)[0] == ["a", "é中", "c"]
    assert read(tmp_path, "b.jsonl", f"{content}\n{content}", **options)[1]["kept"] == 6
    assert "truncated" in refusal(tmp_path, "c.json", content[:-1], **options)


def test_records_that_are_not_where_they_are_said_to_be(tmp_path):
    assert "--records" in refusal(tmp_path, "a.json", json.dumps(SQUAD))
    assert "--records" in refusal(tmp_path, "a.json", json.dumps(SQUAD), text_field="context")
    assert "'version', 'data'" in refusal(tmp_path, "a.json", json.dumps(SQUAD), records="dat")
    content = '[{"rows": [{"text": "a"}]},\n{"cols": []}]'
    assert "line 2: no field 'rows'" in refusal(tmp_path, "b.json", content, records="rows")
    found, counts = read(tmp_path, "b.json", content, records="b=rows", on_error="skip")
    assert (found, counts["dropped"]) == (["a"], {"missing": 1})


COLUMNS = json.dumps({"id": {"0": 7, "1": 8}, "body": {"0": "a", "1": "b"}})
LINES = (A + B).decode()
STORIES = "a\n<|endoftext|>\nb\n<|endoftext|>\n"


@pytest.mark.parametrize(
    ("name", "content", "cause", "options", "expected"),
    [
        ("a.json", COLUMNS, "orient", {"records": "body.*"}, ["a", "b"]),
        ("a.txt", LINES, "--format jsonl", {"format": "jsonl"}, ["alpha", "beta"]),
        ("a.txt", LINES, "--format text", {"format": "text"}, [LINES]),
        ("a.txt", STORIES, "--text-mode separator", {"text_mode": "separator"}, ["a", "b"]),
        ("a.txt", STORIES, "--text-mode file", {"text_mode": "file"}, [STORIES]),
    ],
    ids=range(5),
)
def test_what_is_ambiguous_is_refused_with_a_flag_that_works(
    tmp_path, name, content, cause, options, expected
):
    assert cause in refusal(tmp_path, name, content, text_field="body", on_error="skip")
    assert read(tmp_path, name, content, **options)[0] == expected


def test_a_separator_that_first_comes_late_is_not_overlooked(tmp_path):
    content = "a long story\n\n" * 30_000 + STORIES
    assert "--separator" in refusal(tmp_path, "a.txt", content, text_mode="separator")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", "", "is empty"),
        ("a.txt", "", "is empty"),
        ("a.csv", "id,text\n", "at most a header"),
        ("a.json", "[]", "an empty list"),
        ("a.jsonl", jsonl([None, ""]), "1 null, 1 empty"),
    ],
)
def test_an_input_without_documents_is_named_with_the_cause(tmp_path, name, content, cause):
    assert cause in refusal(tmp_path, name, content)
