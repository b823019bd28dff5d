"""What a tiktoken rank file leaves out: how text is split, and the special tokens."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from lmprep.tokenize.spelling import END_OF_TEXT

SplitRuleName = Literal["gpt2", "cl100k", "o200k", "llama3", "llama4", "qwen"]

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_CASED_WORDS = rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
_NUMBERS = r"\p{N}{1,3}"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_O200K = rf"{_CASED_WORDS}|{_NUMBERS}|{_SYMBOLS}[\r\n/]*|{_SPACES}"

_LLAMA_BOS, _LLAMA_EOS = "<|begin_of_text|>", "<|end_of_text|>"


class SplitRule(NamedTuple):
    pattern: str
    special: Sequence[str | None]  # in the order of the ids that no rank has; None skips one
    sha256: Sequence[str]  # the start of that of each published file
    eos: str = END_OF_TEXT
    bos: str | None = None
    nfc: bool = False


def _marked(names: str) -> list[str]:
    return [f"<|{name}|>" for name in names.split()]


def _numbered(name: str, start: int, stop: int) -> list[str]:
    return [f"<|{name}_{number}|>" for number in range(start, stop)]


SPLIT_RULES = {
    "gpt2": SplitRule(
        rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+",
        [END_OF_TEXT],
        ["306cd27f03c1a714", "94b5ca7dff4d0076"],
    ),
    "cl100k": SplitRule(
        rf"{_WORDS}|{_NUMBERS}|{_SYMBOLS}[\r\n]*|\s+\z|{_SPACES}",
        [None, *_marked("endoftext fim_prefix fim_middle fim_suffix")]
        + [None] * 15
        + _marked("endofprompt"),
        ["223921b76ee99bde"],
    ),
    "o200k": SplitRule(
        _O200K, [None, END_OF_TEXT, *[None] * 18, "<|endofprompt|>"], ["446a9538cb6c348e"]
    ),
    "llama3": SplitRule(
        rf"{_WORDS}|{_NUMBERS}|{_SYMBOLS}[\r\n]*|{_SPACES}",
        [
            _LLAMA_BOS,
            _LLAMA_EOS,
            *_numbered("reserved_special_token", 0, 2),
            *_marked("finetune_right_pad_id step_id start_header_id end_header_id"),
            *_marked("eom_id eot_id python_tag image"),
            *_numbered("reserved_special_token", 2, 246),
        ],
        ["82e9d31979e92ab9"],
        _LLAMA_EOS,
        _LLAMA_BOS,
    ),
    "llama4": SplitRule(
        _O200K,
        [
            _LLAMA_BOS,
            _LLAMA_EOS,
            *_marked("fim_prefix fim_middle fim_suffix header_start header_end eom eot step"),
            *_numbered("reserved_special_token", 0, 2038),  # Meta names some, for images and tools
        ],
        ["d0bdbaf59b0762c8"],
        _LLAMA_EOS,
        _LLAMA_BOS,
    ),
    "qwen": SplitRule(
        rf"{_WORDS}|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}",
        [*_marked("endoftext im_start im_end"), *_numbered("extra", 0, 205)],
        ["b2b1b8dfb5cc5f02"],
        nfc=True,
    ),
}
