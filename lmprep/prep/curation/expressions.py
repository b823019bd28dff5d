"""SQL expressions over one document's columns, evaluated by polars.

polars' SQL can also open files and look across rows. So an expression is cut into tokens first,
and polars gets only tokens that cannot start a query.
"""

import math
import operator
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from lmprep.errors import LmprepError, suggest

_NAME = r'(?:[^\W\d]\w*|"(?:[^"]|"")+")'
_TOKEN = re.compile(
    rf"""\s*(?:
      (?P<literal> '(?:[^']|'')*' | (?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w.]) )
    | (?P<name> {_NAME}(?:\.(?:{_NAME}|\d+))* )
    | (?P<mark> [(),\[\]] | (?:(?!--|/\*)[-+*/%<>=!~^|&:@])+ )
    )""",
    re.VERBOSE,
)
_KEYWORDS = re.compile(
    "and|or|xor|not|in|is|null|true|false|like|ilike|rlike|regexp|escape|between|case|when|then|"
    "else|end|as|distinct|from|for|both|leading|trailing|any|all|array|interval",
    re.IGNORECASE,
)
_LIMIT = re.compile(r"(?:^|\( |(?i:and|or) )c(\d+) [<>]=? ((?:- )?[\d.]\S*)(?=$| [)\w])")
_PLAIN_LIMIT = re.compile(r"c0 ([<>]=?) (\d{1,15}|\d*\.\d+)", re.ASCII)
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_STARTS_QUERY = ("with", "from", "values", "table")
_MOST_OPERATORS, _DEEPEST = 500, 30  # polars recurses for each, and would overflow its stack
_STAND_INS = (pl.Null, pl.String, pl.Float64)  # for a column whose type no value shows
_POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)
_ONE_AT_A_TIME = (
    "an expression sees one document at a time, so it may hold no aggregate, window or random "
    "number. For a threshold, see `lmprep stats`"
)


class _Token(NamedTuple):
    text: str
    kind: str
    column: str | None = None


def _split(sql: str) -> Iterator[_Token]:
    place = 0
    while place < len(sql):
        if not (found := _TOKEN.match(sql, place)):
            raise ValueError(f"it cannot be read from {sql[place:].strip()[:20]!r} on")
        yield _Token(found[0].strip(), found.lastgroup or "")
        place = found.end()


def _is_column(before: list[str], token: _Token, after: _Token) -> bool:
    """As against a keyword, a function, a type, or a unit of time."""
    if token.kind != "name" or _KEYWORDS.fullmatch(token.text) or after.text == "(":
        return False
    is_type = before[-1] in ("as", "::", "double") or after.text.startswith("'")
    return not (is_type or before == ["extract", "("])


def _tokens(sql: str) -> Iterator[_Token]:
    tokens, before, depth = list(_split(sql)), ["", ""], 0
    if not tokens:
        raise ValueError("it is empty")
    if sum(token.kind != "literal" and token.text != "," for token in tokens) > _MOST_OPERATORS:
        raise ValueError("it is too long; split it into rules, or list values with IN")
    for token, after in zip(tokens, [*tokens[1:], _Token("", "")], strict=True):
        word = token.text.lower()
        if word == "select" or (before[-1] == "(" and word in _STARTS_QUERY):
            raise ValueError("it can read only the document's columns, so it may hold no query")
        if word == "over" and before[-1] == ")":
            raise ValueError(_ONE_AT_A_TIME)
        if not 0 <= (depth := depth + (word in ("(", "[")) - (word in (")", "]"))) <= _DEEPEST:
            raise ValueError("its brackets do not match, or are nested too deeply")
        if _is_column(before, token, after):
            steps = re.findall(r'"((?:[^"]|"")+)"|(\w+)', token.text)
            name = ".".join(quoted.replace('""', '"') or plain for quoted, plain in steps)
            token = token._replace(column=name)
        yield token
        before = [before[-1], word]


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def _without_nan(series: pl.Series) -> pl.Series:
    has_nan = series.dtype.is_float() and math.isnan(series.sum())  # far quicker than filling
    return series.fill_nan(None) if has_nan else series


@dataclass(frozen=True)
class Expression:
    shown: str  # for messages: where it was given, and its text
    _tokens: tuple[_Token, ...]

    @classmethod
    @lru_cache(maxsize=256)  # each task asks for the same rules
    def parse(cls, sql: str, place: str) -> Self:
        """`place` is the flag or the rule that it comes from."""
        shown = f'{place} "{sql[:200]}"'
        try:
            expression = cls(shown, tuple(_tokens(sql.strip())))
            # Without a table polars knows no column's type, so NULL stands in for each.
            blank = expression._sql(dict.fromkeys(expression.columns, "NULL"))
            if not pl.sql_expr(f"({blank})").meta.is_row_separable():
                raise ValueError(_ONE_AT_A_TIME)
        except (ValueError, *_POLARS_ERRORS) as error:
            cause = re.sub("unable to parse .*", "it is not a whole expression", _first_line(error))
            raise LmprepError(
                f"{shown} is refused: {cause}. "
                "Write an SQL expression, such as: score >= 3 AND lang = 'en'"
            ) from None
        return expression

    @cached_property
    def columns(self) -> list[str]:
        """The names that it reads. A dotted path is one name."""
        return list(dict.fromkeys(token.column for token in self._tokens if token.column))

    @cached_property
    def thresholds(self) -> list[tuple[str, float]]:
        """Each column that it compares with a plain number, as in `score >= 3`, and the number."""
        limits = _LIMIT.findall(self._numbered_sql)
        return [(self.columns[int(n)], float(limit.replace(" ", ""))) for n, limit in limits]

    def check_names(self, known: Collection[str]) -> None:
        for name in self.columns:
            if name not in known:
                quoted = any(token.text == f'"{name}"' for token in self._tokens)
                hint = " (Text goes in 'single quotes'.)" if quoted else ""
                raise LmprepError(f"{self.shown}: {no_such_column(name, known)}{hint}")

    def values(self, columns: Mapping[str, pl.Series], rows: int) -> pl.Series:
        """One for each row. NaN counts as null, where polars would rank it above every number."""
        names = self._aliases
        given = [_without_nan(columns[name]).alias(alias) for name, alias in names.items()]
        frame = pl.DataFrame([*given, pl.Series("each", np.zeros(rows, np.int8))])
        query = f"SELECT each, ({self._numbered_sql}) AS value FROM self"  # so a constant repeats
        untyped = [series.name for series in given if series.dtype == pl.Null]
        errors = []
        for types in product(_STAND_INS, repeat=min(len(untyped), 4)):
            try:
                typed = frame.cast(dict(zip(untyped, types, strict=False))) if untyped else frame
                # The default engine takes a millisecond to start, for each rule and batch.
                return _without_nan(typed.lazy().sql(query).collect(engine="in-memory")["value"])
            except _POLARS_ERRORS as error:
                errors.append(_first_line(error))
        cause = errors[0]
        for name, alias in names.items():
            cause = cause.replace(f"'{alias}'", repr(name))
        kinds = ", ".join(f"{name} is {columns[name].dtype}" for name in names)
        hint = f". Here {kinds}; TRY_CAST(x AS DOUBLE) makes a number of text" if kinds else ""
        raise LmprepError(f"{self.shown} failed: {cause}{hint}")

    def truth(self, columns: Mapping[str, pl.Series], rows: int) -> pl.Series:
        """True, false or null for each row."""
        if plain := _PLAIN_LIMIT.fullmatch(self._numbered_sql):
            # Such are the rules of filters, and planning a query would take most of their time.
            series, limit = columns[self.columns[0]], (float if "." in plain[2] else int)(plain[2])
            if series.dtype in (pl.Int64, pl.Float64):
                passed: pl.Series = _COMPARISONS[plain[1]](_without_nan(series), limit)
                return passed
        values = self.values(columns, rows)
        if values.dtype not in (pl.Boolean, pl.Null):
            raise LmprepError(
                f"{self.shown} gives {values.dtype}, not true or false; compare it with something"
            )
        return values.cast(pl.Boolean)

    @cached_property
    def _aliases(self) -> dict[str, str]:
        return {name: f"c{number}" for number, name in enumerate(self.columns)}

    @cached_property
    def _numbered_sql(self) -> str:
        return self._sql(self._aliases)

    def _sql(self, replacements: Mapping[str, str]) -> str:
        return " ".join(replacements[t.column] if t.column else t.text for t in self._tokens)


def no_such_column(name: str, known: Collection[str]) -> str:
    nearest = suggest(name.lower() if name.lower() in known else name, known)
    return f"there is no column {name!r}; {nearest}"
