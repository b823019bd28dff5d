"""The signals by name, and their values for a batch of texts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
import pyarrow as pa

from lmprep.prep.curation.signals import lines
from lmprep.prep.curation.signals.language import identify_languages
from lmprep.prep.texts import text_sizes

if TYPE_CHECKING:
    from lmprep.prep.curation.signals.words.splitting import Words


class Signals:
    """The signals of one batch. What several of them need, such as the words, is found once."""

    def __init__(self, texts: pa.Array) -> None:
        self.texts = texts.cast(pa.large_string())
        self._measured: dict[Measure, tuple[np.ndarray, dict[str, np.ndarray]]] = {}
        self._split: tuple[np.ndarray, Words] | None = None

    def column(self, name: str, wanted: np.ndarray | None = None) -> pl.Series:
        """The signal for each text, or for those that the mask `wanted` picks."""
        signal = SIGNALS[name]
        rows = np.arange(len(self.texts)) if wanted is None else np.flatnonzero(wanted)
        values = self.values(signal.measure, rows)[name] if len(rows) else np.empty(0, object)
        if values.dtype == object:
            return pl.Series(name, values.tolist(), signal.dtype)
        series = pl.Series(name, values)
        return series if series.dtype == signal.dtype else series.cast(signal.dtype)

    def values(self, measure: "Measure", rows: np.ndarray) -> dict[str, np.ndarray]:
        """What `measure` gives for these rows, which ascend."""
        if measure not in self._measured or not _covers(self._measured[measure][0], rows):
            self._measured[measure] = rows, measure(self, rows)
        known, values = self._measured[measure]
        if len(known) == len(rows):
            return values
        places = np.searchsorted(known, rows)
        return {name: column[places] for name, column in values.items()}

    def strings(self, rows: np.ndarray) -> pl.Series:
        return self._series.filter(np.bincount(rows, minlength=len(self.texts)) > 0)

    def words(self, rows: np.ndarray) -> "Words":
        from lmprep.prep.curation.signals.words.splitting import split_words  # loads numba

        if self._split is None or not _covers(self._split[0], rows):
            self._split = rows, split_words(self.texts, rows)
        return self._split[1]

    @cached_property
    def _series(self) -> pl.Series:
        return pl.Series(self.texts)


Values = dict[str, np.ndarray]
Measure = Callable[[Signals, np.ndarray], Values]  # several signals at once, for some rows


def _covers(known: np.ndarray, rows: np.ndarray) -> bool:
    return np.array_equal(known.take(np.searchsorted(known, rows), mode="clip"), rows)


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.zeros(len(part)), where=whole > 0)


def _bytes(batch: Signals, rows: np.ndarray) -> Values:
    return {"bytes": text_sizes(batch.texts)[rows]}


def _chars(batch: Signals, rows: np.ndarray) -> Values:
    return {"chars": batch.strings(rows).str.len_chars().to_numpy()}


def _language(batch: Signals, rows: np.ndarray) -> Values:
    return {column.name: column.to_numpy() for column in identify_languages(batch.strings(rows))}


def _words(batch: Signals, rows: np.ndarray) -> Values:
    from lmprep.prep.curation.signals.words.counts import count_words

    counts = count_words(batch.words(rows), rows)
    return counts | {
        "mean_word_length": _share(counts["real_chars"], counts["real_words"]),
        "letter_word_share": _share(counts["letter_words"], counts["words"]),
    }


def _per_word(name: str, pattern: str) -> Measure:
    def measure(batch: Signals, rows: np.ndarray) -> Values:
        counts = batch.strings(rows).str.count_matches(pattern).to_numpy()
        return {name: _share(counts, batch.values(_words, rows)["words"])}

    return measure


def _matches(name: str, pattern: str) -> Measure:
    return lambda batch, rows: {name: batch.strings(rows).str.count_matches(pattern).to_numpy()}


def _lines(batch: Signals, rows: np.ndarray) -> Values:
    counts = lines.count_lines(batch.strings(rows))
    return {
        "lines": counts["lines"],
        "bullet_line_share": _share(counts["bullets"], counts["lines"]),
        "ellipsis_line_share": _share(counts["ellipses"], counts["lines"]),
    }


def _repeats(piece: str, count: Callable[[pl.Series], lines.Counts]) -> Measure:
    def measure(batch: Signals, rows: np.ndarray) -> Values:
        counts, chars = count(batch.strings(rows)), batch.values(_chars, rows)["chars"]
        return {
            f"duplicate_{piece}_share": _share(counts["repeats"], counts["lines"]),
            f"duplicate_{piece}_char_share": _share(counts["chars"], chars),
        }

    return measure


def _ngrams(batch: Signals, rows: np.ndarray) -> Values:
    from lmprep.prep.curation.signals.words.repeats import LONGEST_TOP, repeated_chars

    chars = batch.values(_chars, rows)["chars"]
    return {
        f"{'top' if n <= LONGEST_TOP else 'duplicate'}_{n}gram_share": _share(repeated, chars)
        for n, repeated in repeated_chars(batch.words(rows), rows).items()
    }


def _filled_lines(batch: Signals, rows: np.ndarray) -> Values:
    counts = lines.count_filled_lines(batch.strings(rows))
    chars = batch.values(_chars, rows)["chars"] - counts["newlines"]
    return {
        "filled_lines": counts["lines"],
        "terminated_line_share": _share(counts["terminated"], counts["lines"]),
        "short_line_share": _share(counts["short"], counts["lines"]),
        "duplicate_filled_line_char_share": _share(counts["repeated_chars"], chars),
    }


def _line_lengths(batch: Signals, rows: np.ndarray) -> Values:
    counts = lines.measure_lines(batch.strings(rows))
    mean = _share(counts["chars"], counts["lines"])
    return {"longest_line": counts["longest"], "mean_line_length": mean}


def _alphanumerics(batch: Signals, rows: np.ndarray) -> Values:
    from lmprep.prep.curation.signals.words.counts import count_alphanumerics

    chars = batch.values(_chars, rows)["chars"]
    return {"alphanumeric_share": _share(count_alphanumerics(batch.texts, rows), chars)}


def _xml_headers(batch: Signals, rows: np.ndarray) -> Values:
    heads = batch.strings(rows).str.head(100)
    return {"xml_headers": heads.str.count_matches("<?xml version=", literal=True).to_numpy()}


@dataclass(frozen=True)
class Signal:
    dtype: Any  # polars'
    measure: Measure
    meaning: str


def _count(measure: Measure, meaning: str) -> Signal:
    return Signal(pl.Int64, measure, meaning)


def _ratio(measure: Measure, meaning: str) -> Signal:
    return Signal(pl.Float64, measure, meaning)


_repeated_paragraphs = _repeats("paragraph", lines.count_repeated_paragraphs)
_repeated_lines = _repeats("line", lines.count_repeated_lines)

SIGNALS = {
    "bytes": _count(_bytes, "bytes of UTF-8"),
    "chars": _count(_chars, "characters (code points)"),
    "words": _count(_words, "words; a punctuation mark is one"),
    "lines": _count(_lines, "lines, blank ones too"),
    "lang": Signal(pl.String, _language, "the language's ISO 639-1 code"),
    "lang_score": _ratio(_language, "the probability of that language"),
    "sentences": _count(_words, "sentences; each line starts one"),
    "real_words": _count(_words, "words that are not only punctuation"),
    "stop_words": _count(_words, "how many of the, be, to, of, and, that, have, with occur"),
    "mean_word_length": _ratio(_words, "mean characters in a real word"),
    "letter_word_share": _ratio(_words, "share of words with a letter"),
    "hashes_per_word": _ratio(_per_word("hashes_per_word", "#"), "# signs per word"),
    "ellipses_per_word": _ratio(_per_word("ellipses_per_word", r"\.{3}|…"), "ellipses per word"),
    "newlines_per_word": _ratio(_per_word("newlines_per_word", "\n"), "newlines per word"),
    "bullet_line_share": _ratio(_lines, "share of lines that start with • or -"),
    "ellipsis_line_share": _ratio(_lines, "share of lines that end in an ellipsis"),
    "duplicate_paragraph_share": _ratio(_repeated_paragraphs, "share of paragraphs seen before"),
    "duplicate_paragraph_char_share": _ratio(
        _repeated_paragraphs, "share of characters in paragraphs seen before"
    ),
    "duplicate_line_share": _ratio(_repeated_lines, "share of lines seen before"),
    "duplicate_line_char_share": _ratio(
        _repeated_lines, "share of characters in lines seen before"
    ),
    **{
        f"top_{n}gram_share": _ratio(_ngrams, f"share of characters in the commonest {n}-gram")
        for n in range(2, 5)
    },
    **{
        f"duplicate_{n}gram_share": _ratio(_ngrams, f"share of characters in {n}-grams seen before")
        for n in range(5, 11)
    },
    "lorem_ipsums": _count(_matches("lorem_ipsums", "(?i)lorem ipsum"), 'uses of "lorem ipsum"'),
    "curly_brackets": _count(_matches("curly_brackets", r"\{"), "opening curly brackets"),
    "filled_lines": _count(_filled_lines, "lines that are not blank"),
    "terminated_line_share": _ratio(_filled_lines, "share of filled lines that end a sentence"),
    "short_line_share": _ratio(_filled_lines, "share of filled lines of at most 30 characters"),
    "duplicate_filled_line_char_share": _ratio(
        _filled_lines, "share of characters, newlines apart, in filled lines seen before"
    ),
    "longest_line": _count(_line_lengths, "characters in the longest line"),
    "mean_line_length": _ratio(_line_lengths, "mean characters in a line"),
    "alphanumeric_share": _ratio(_alphanumerics, "share of letters and digits among characters"),
    "xml_headers": _count(_xml_headers, "XML declarations in the first 100 characters"),
}
