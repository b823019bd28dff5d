"""Counts over the lines and paragraphs of texts. Each filter has its own idea of a line."""

import numpy as np
import polars as pl

Counts = dict[str, np.ndarray]

LINE = pl.col("line")
SHORT_LINE_CHARS = 30

_OTHER_BREAKS = r"\r\n?|[\x0b\x0c\x1c-\x1e\x85\u2028\u2029]"
_CHARS = LINE.str.len_chars()
_IS_REPEAT = ~(LINE.hash() ^ pl.col("number").hash()).is_first_distinct()


def split_at(texts: pl.Series, separator: str) -> pl.DataFrame:
    """A row for each piece, in order: its text's `number`, and the piece as `line`."""
    return texts.str.split(separator).to_frame("line").with_row_index("number").explode("line")


def replace_rare(texts: pl.Series, pattern: str, replacement: str) -> pl.Series:
    """`replace_all`, without copying the texts that have no match."""
    rows = np.flatnonzero(texts.str.contains(pattern).to_numpy())
    if not len(rows):
        return texts
    return texts.clone().scatter(rows, texts.gather(rows).str.replace_all(pattern, replacement))


def split_lines(texts: pl.Series) -> pl.DataFrame:
    """Lines as Python's `splitlines` finds them."""
    pieces = split_at(replace_rare(texts, _OTHER_BREAKS, "\n"), "\n")
    return pieces.filter((LINE != "") | (pl.col("number") == pl.col("number").shift(-1)))


def _totals(lines: pl.DataFrame, texts: pl.Series, **terms: pl.Expr) -> Counts:
    """Each term's sum over the lines of each text, and their number as `lines`."""
    edges = np.searchsorted(lines["number"].to_numpy(), np.arange(len(texts) + 1, dtype=np.uint32))
    totals = {"lines": np.diff(edges)}
    filled = totals["lines"] > 0
    for column in lines.select(**terms):
        totals[column.name] = np.zeros(len(texts), np.int64)
        sums = np.add.reduceat(column.to_numpy(), edges[:-1][filled], dtype=np.int64)
        totals[column.name][filled] = sums
    return totals


def count_lines(texts: pl.Series) -> Counts:
    """Over all lines, blank ones too."""
    return _totals(
        split_lines(texts).with_columns(LINE.str.strip_chars()),
        texts,
        bullets=LINE.str.starts_with("-") | LINE.str.starts_with("•"),
        ellipses=LINE.str.ends_with("...") | LINE.str.ends_with("…"),
    )


def measure_lines(texts: pl.Series) -> Counts:
    lines = split_lines(texts).select("number", chars=_CHARS.cast(pl.Int64))
    longest = np.zeros(len(texts), np.int64)
    np.maximum.at(longest, lines["number"].to_numpy(), lines["chars"].to_numpy())
    return _totals(lines, texts, chars=pl.col("chars")) | {"longest": longest}


def _count_repeats(lines: pl.DataFrame, texts: pl.Series) -> Counts:
    filled = lines.filter(LINE != "")
    repeats = _totals(filled.filter(_IS_REPEAT), texts, chars=_CHARS)
    return _totals(filled, texts) | {"repeats": repeats["lines"], "chars": repeats["chars"]}


def count_repeated_paragraphs(texts: pl.Series) -> Counts:
    pieces = split_at(texts.str.strip_chars(), "\n\n")
    return _count_repeats(pieces.with_columns(LINE.str.strip_prefix("\n")), texts)


def count_repeated_lines(texts: pl.Series) -> Counts:
    """Over lines that are not empty, and an empty one for newlines at either end of the text."""
    counts = _count_repeats(split_at(texts, "\n"), texts)
    first, last = texts.str.starts_with("\n").to_numpy(), texts.str.ends_with("\n").to_numpy()
    counts["lines"] += first.astype(int) + last
    counts["repeats"] += first & last
    return counts


def count_filled_lines(texts: pl.Series) -> Counts:
    """Over lines that are not blank, with their spaces."""
    lines = split_at(texts, "\n")
    counts = _totals(
        lines.filter(LINE.str.strip_chars_end() != ""),
        texts,
        terminated=LINE.str.contains(r"\p{STerm}$"),
        short=_CHARS <= SHORT_LINE_CHARS,
        repeated_chars=_CHARS * _IS_REPEAT,
    )
    return counts | {"newlines": _totals(lines, texts)["lines"] - 1}
