"""Task files, in every layout and format. All rows are made up."""

import csv
import gzip
import io
import json
import zipfile

import pyarrow as pa
import pytest

from lmprep.errors import LmprepError
from lmprep.prep.tasks.files import read_task, read_tasks
from tests.prep.helpers import parquet, write

ROWS = [
    {"context": "A cat says", "choices": ["moo", "miaow, twice"], "answer": 1},
    {"context": 'Two "and"\ntwo', "choices": ["4", "5", "it's six"], "answer": 0},
]
OPTIONS = [
    (("A cat says", "moo"), ("A cat says", "miaow, twice")),
    tuple(('Two "and"\ntwo', choice) for choice in ["4", "5", "it's six"]),
]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(show, delimiter=",", above="", header=("context", "choices", "answer")):
    text = io.StringIO()
    rows = [[row["context"], show(row["choices"]), row["answer"]] for row in ROWS]
    csv.writer(text, delimiter=delimiter).writerows([header, rows[0], ["", "", ""], rows[1]])
    return above + text.getvalue()


def zipped(**members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in members.items():
            archive.writestr(f"{name}.jsonl", content)
    return data.getvalue()


FILES = {
    "quiz.jsonl": "\ufeff" + lines(ROWS[0]) + "\n" + lines(ROWS[1]),
    "quiz.jsonl.gz": gzip.compress(lines(*ROWS).encode()),
    "quiz.json": json.dumps(ROWS, indent=2),
    "quiz.parquet": parquet(pa.Table.from_pylist(ROWS)),
    "quiz.csv": table(json.dumps),
    "quiz.CSV": table(repr, ";", "My quiz\n\n", ("Context", " Choices", "ANSWER")),
    "quiz.tsv": table(json.dumps, "\t"),
    "quiz.zip": zipped(rows=lines(*ROWS)),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_task(tmp_path, name):
    task = read_task(write(tmp_path / name, FILES[name]))
    assert task.name == "quiz"
    assert [example.row for example in task.examples] == [0, 1]
    assert [example.question.options for example in task.examples] == OPTIONS
    assert [example.question.answer for example in task.examples] == [1, 0]


ASKED = "Question: Why?\nAnswer:"
LETTERED = "Why?\nA. so\nB. no\nAnswer:"
LAYOUTS = [
    ({"context": "Up and", "answer": "down"}, [("Up and", "down")], 0),
    ({"context": "1 + 1 =", "answer": "2"}, [("1 + 1 =", "2")], 0),
    ({"text": "Up and down"}, [("Up and", "down")], 0),
    (
        {"activity_label": "Tea", "ctx_a": "[header] Brew [title] Boil it.", "ctx_b": "then WE"}
        | {"endings": [" pour [step] it ", "run"], "label": "1"},
        [("Tea: Brew. Boil it. Then we", end) for end in ("pour it", "run")],
        1,
    ),
    (
        {"question": "Why?", "choices": {"text": ["so", "no"], "label": ["1", "2"]}}
        | {"answerKey": "1"},
        [(ASKED, "so"), (ASKED, "no")],
        0,
    ),
    ({"goal": "Why?", "sol1": "so", "sol2": "no", "label": 1}, [(ASKED, "so"), (ASKED, "no")], 1),
    (
        {"question": " Why? ", "subject": "odd_facts", "choices": ["so", "no"], "answer": 1},
        [(LETTERED, "A"), (LETTERED, "B")],
        1,
    ),
    (
        {"sentence": "So _ won. ", "option1": "Ann", "option2": "Bo", "answer": "2"},
        [("So Ann", "won."), ("So Bo", "won.")],
        1,
    ),
    ({"query": "Q", "choices": ["a", "b"], "gold": 1}, [("Q", "a"), ("Q", "b")], 1),
    ({"context_options": ["a", "b"], "continuation": "c", "gold": 0}, [("a", "c"), ("b", "c")], 0),
    ({"context": "Up and ", "continuation": "down"}, [("Up and", "down")], 0),
]


@pytest.mark.parametrize(("row", "options", "answer"), LAYOUTS)
def test_layouts(tmp_path, row, options, answer):
    [example] = read_task(write(tmp_path / "t.jsonl", lines(row))).examples
    assert example.question[:2] == (tuple(options), answer)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (ROWS[0] | {"answer": 2}, "0 to 1"),
        (ROWS[0] | {"answer": -1}, "0 to 1"),
        (ROWS[0] | {"answer": True}, "0 to 1"),
        (ROWS[0] | {"answer": "moo"}, "number of a choice"),
        (ROWS[0] | {"choices": []}, "no choices"),
        (ROWS[0] | {"choices": ["a"]}, "only one"),
        (ROWS[0] | {"choices": "['a' 'b']"}, "write a list"),
        (ROWS[0] | {"choices": ["a", ""]}, "choice 1 is empty"),
        (ROWS[0] | {"choices": ["a", None]}, "is null"),
        (ROWS[0] | {"context": "\ud800"}, "UTF-8"),
        ({"context": "a", "answer": 1}, "no choices"),
        ({"context": "a", "answer": " "}, "answer is empty"),
        ({"text": "a review", "label": 1}, "its fields are 'text', 'label'"),
        ({"goal": "a", "sol1": "b", "sol2": "c", "label": -1}, "hide its answers"),
        ([1], "not an object"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, cause):
    path = write(tmp_path / "t.jsonl", lines(ROWS[0]) + "\n" + lines(row))
    with pytest.raises(LmprepError, match=rf"t\.jsonl, line 3: .*{cause}"):
        read_task(path)


def test_a_bad_row_of_a_table_is_named_by_its_line(tmp_path):
    path = write(tmp_path / "t.csv", table(json.dumps) + 'c,"[""a"", ""b""]",7\n')
    with pytest.raises(LmprepError, match=r"t\.csv, line 6: 'answer' is '7'"):
        read_task(path)


def test_lines_of_text_keep_their_rows(tmp_path):
    task = read_task(write(tmp_path / "t.txt", "up and down\n\nin and out\n"))
    assert [(e.row, e.strings) for e in task.examples] == [(0, "up and down"), (2, "in and out")]


def test_names(tmp_path):
    first, second = (write(tmp_path / folder / "val.jsonl", lines(*ROWS)) for folder in "ab")
    assert [t.name for t in read_tasks([first, f"b={second}", first.parent])] == ["val", "b", "a"]
    with pytest.raises(LmprepError, match="NAME=PATH"):
        read_tasks([first, second])
    with pytest.raises(LmprepError, match="a task is one file"):
        read_task(write(tmp_path / "two.zip", zipped(a=lines(*ROWS), b=lines(*ROWS))))
    with pytest.raises(LmprepError, match="no rows"):
        read_task(write(tmp_path / "none.jsonl", "\n"))


def test_an_archive_without_a_task_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "task.zip", "w") as archive:
        archive.writestr("picture.png", "x")
    with pytest.raises(LmprepError, match=r"task\.zip holds no file to read"):
        read_task(tmp_path / "task.zip")
