"""SQL expressions: what they compute, beside SQLite, and what they may not do."""

import random
import sqlite3

import polars as pl
import pytest

from lmprep.errors import LmprepError
from lmprep.prep.curation.expressions import Expression

COLUMNS = {
    "score": pl.Series([1.0, None, 4.0, float("nan")]),
    "row": pl.Series([0, 1, 2, 3]),
    "meta.url": pl.Series(["a.org", "it's", None, "select"]),
    "tags": pl.Series([["x"], [], None, ["y", "x"]]),
    "absent": pl.Series([None] * 4),
}


def truth(sql):
    expression = Expression.parse(sql, "--where")
    expression.check_names(COLUMNS)
    return expression.truth(COLUMNS, 4).to_list()


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("score >= 3", [False, None, True, None]),
        ("score < 1.5", [True, None, False, None]),
        ("row > 1.5", [False, False, True, True]),
        ("row <= 999999999999999", [True] * 4),
        ("row%2=0 and row>-1", [True, False, True, False]),
        ("""meta.url IN ('it''s', 'select')""", [False, True, None, True]),
        (""""meta.url" LIKE '%.org' """, [True, False, None, False]),
        ("ends_with(upper(meta.url), 'ORG')", [True, False, None, False]),
        ("CAST(row AS double precision) / 2 > 1 OR row::text = '0'", [True, False, False, True]),
        ("CASE WHEN score IS NULL THEN row > 1 ELSE false END", [False, False, False, True]),
        ("array_contains(tags, 'x')", [True, False, None, True]),
        ("extract(year from date '2020-01-02') = 2020", [True] * 4),
        ("absent LIKE 'a%' OR row = 1", [None, True, None, None]),
        ("absent > 3", [None] * 4),
    ],
)
def test_values(sql, expected):
    assert truth(sql) == expected


def test_random_conditions_agree_with_sqlite():
    chance = random.Random(0)
    rows = [[chance.choice([None, *range(5)]) for _ in "ab"] for _ in range(30)]
    columns = pl.DataFrame(rows, ["a", "b"], orient="row").to_dict()
    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE t (a, b)")
    database.executemany("INSERT INTO t VALUES (?, ?)", rows)

    def condition(depth):
        if depth:
            joint = chance.choice(["AND", "or", "AND NOT"])
            return f"({condition(depth - 1)}) {joint} ({condition(chance.randrange(depth))})"
        tests = ["> 2", "<= b", "<> 1", "IS NULL", "IN (1, 3)", "BETWEEN 1 AND b", "+b=4"]
        return f"{chance.choice('ab')} {chance.choice(tests)}"

    for sql in (condition(chance.randrange(3)) for _ in range(100)):
        expected = [value for (value,) in database.execute(f"SELECT {sql} FROM t")]
        assert Expression.parse(sql, "").truth(columns, 30).to_list() == expected, sql
    database.close()


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("score > avg(score)", "aggregate"),
        ("count(*) > 1", "aggregate"),
        ("sum(score) OVER () > 1", "window"),
        ("random() < 0.5", "random"),
        ("scor > 1", "no column 'scor'; did you mean 'score'"),
        ("SCORE > 1", "did you mean 'score'"),
        ('meta.url = "en"', "single quotes"),
        ("meta.url > 3", "meta.url is String"),
        ("score", "not true or false"),
        ("score >= 3 row", "refused"),
        ("score >=", "refused"),
        ("meta.url = 'open", "cannot be read"),
        ("", "empty"),
        ("(" * 99 + "true" + ")" * 99, "nested too deeply"),
        (" OR ".join(["row = 1"] * 999), "too long"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_expression_is_named(sql, message):
    with pytest.raises(LmprepError, match=message) as raised:
        truth(sql)
    assert str(raised.value).startswith(f'--where "{sql[:20]}')


@pytest.mark.parametrize(
    "sql",
    [
        "row IN (SELECT n FROM read_csv('{}'))",
        "row IN (FROM read_csv('{}'))",
        "EXISTS (WITH t AS (TABLE read_csv('{}')) VALUES (1))",
        "true) AS value FROM read_csv('{}') WHERE (true",
        "true /* ' */ OR row IN (SELECT n FROM read_csv('{}'))",
        "true; SELECT n FROM read_csv('{}')",
    ],
)
def test_an_expression_opens_no_file(tmp_path, sql):
    """polars would raise FileNotFoundError if it got as far as trying."""
    with pytest.raises(LmprepError, match=r"no query|brackets|cannot be read"):
        truth(sql.format(tmp_path / "absent.csv"))


def test_thresholds_are_only_the_plain_comparisons():
    sql = "a >= 3 AND (b < -0.5 OR c + d > 1) and e > 2 * f OR g <= 1e-3"
    assert Expression.parse(sql, "").thresholds == [("a", 3), ("b", -0.5), ("g", 0.001)]
