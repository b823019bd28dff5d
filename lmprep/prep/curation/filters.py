"""The built-in filters: lists of limits on signals.

The first four have datatrove's limits and its names for reasons; `code` has StarCoder's limits.
"""

from dataclasses import dataclass
from typing import Literal

FilterName = Literal["gopher", "repetition", "c4", "fineweb", "code"]
EditName = Literal["c4", "pii"]


@dataclass(frozen=True)
class Threshold:
    """A document passes if its `signal` compares so with `limit`."""

    name: str
    signal: str
    comparison: Literal[">=", "<="]
    limit: float

    @property
    def sql(self) -> str:
        return f"{self.signal} {self.comparison} {self.limit}"


FILTERS: dict[str, tuple[Threshold, ...]] = {
    "gopher": (
        Threshold("short_doc", "real_words", ">=", 50),
        Threshold("long_doc", "real_words", "<=", 100_000),
        Threshold("below_avg_threshold", "mean_word_length", ">=", 3),
        Threshold("above_avg_threshold", "mean_word_length", "<=", 10),
        Threshold("too_many_hashes", "hashes_per_word", "<=", 0.1),
        Threshold("too_many_ellipsis", "ellipses_per_word", "<=", 0.1),
        Threshold("too_many_bullets", "bullet_line_share", "<=", 0.9),
        Threshold("too_many_end_ellipsis", "ellipsis_line_share", "<=", 0.3),
        Threshold("below_alpha_threshold", "letter_word_share", ">=", 0.8),
        Threshold("enough_stop_words", "stop_words", ">=", 2),
    ),
    "repetition": (
        Threshold("empty", "bytes", ">=", 1),
        Threshold("dup_para_frac", "duplicate_paragraph_share", "<=", 0.3),
        Threshold("dup_para_char_frac", "duplicate_paragraph_char_share", "<=", 0.2),
        Threshold("dup_line_frac", "duplicate_line_share", "<=", 0.3),
        Threshold("dup_line_char_frac", "duplicate_line_char_share", "<=", 0.2),
        Threshold("top_2_gram", "top_2gram_share", "<=", 0.2),
        Threshold("top_3_gram", "top_3gram_share", "<=", 0.18),
        Threshold("top_4_gram", "top_4gram_share", "<=", 0.16),
        Threshold("duplicated_5_n_grams", "duplicate_5gram_share", "<=", 0.15),
        Threshold("duplicated_6_n_grams", "duplicate_6gram_share", "<=", 0.14),
        Threshold("duplicated_7_n_grams", "duplicate_7gram_share", "<=", 0.13),
        Threshold("duplicated_8_n_grams", "duplicate_8gram_share", "<=", 0.12),
        Threshold("duplicated_9_n_grams", "duplicate_9gram_share", "<=", 0.11),
        Threshold("duplicated_10_n_grams", "duplicate_10gram_share", "<=", 0.1),
    ),
    "c4": (
        Threshold("lorem_ipsum", "lorem_ipsums", "<=", 0),
        Threshold("curly_bracket", "curly_brackets", "<=", 0),
        Threshold("too_few_sentences", "sentences", ">=", 5),
    ),
    "fineweb": (
        Threshold("empty", "filled_lines", ">=", 1),
        Threshold("line_punct_ratio", "terminated_line_share", ">=", 0.12),
        Threshold("short_line_ratio", "short_line_share", "<=", 0.67),
        Threshold("char_dup_ratio", "duplicate_filled_line_char_share", "<=", 0.01),
        Threshold("list_ratio", "newlines_per_word", "<=", 0.3),
    ),
    "code": (
        Threshold("longest_line", "longest_line", "<=", 1000),
        Threshold("mean_line", "mean_line_length", "<=", 100),
        Threshold("alphanumeric", "alphanumeric_share", ">=", 0.25),
        Threshold("xml", "xml_headers", "<=", 0),
    ),
}
IMPLIED_EDITS = {"c4": "c4"}  # by filter
ENGLISH_FILTERS = ("gopher", "repetition", "c4", "fineweb")
