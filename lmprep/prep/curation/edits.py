"""Rewritings of texts. Each text's result depends on that text alone."""

import ipaddress
import re
from collections.abc import Callable

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from lmprep.prep.curation.signals.lines import LINE, replace_rare

_FEWEST_WORDS, _LONGEST_WORD = 3, 1000
_CITATION = r"\[(?:\d*|edit|citation needed)\]"
_BOILERPLATE = (
    "(?i)terms of use|privacy policy|cookie policy|uses? cookies|use of cookies|javascript"
)
_FINAL_MARKS = ".?!\"'"
_IS_SUSPECT = rf"{_CITATION}|\]$|\.\.\.$|{_BOILERPLATE}"
_IS_SENTENCE = LINE.str.contains(f"[{_FINAL_MARKS}]$") & ~LINE.str.ends_with("...")
# Boilerplate stays where C4 would drop the whole document for it, so that the rules see it.
_DROPS_DOCUMENT = LINE.str.contains("(?i)lorem ipsum") | (
    LINE.str.contains("{", literal=True) & ~LINE.str.contains("(?i)javascript")
)
_IS_KEPT = _IS_SENTENCE & (_DROPS_DOCUMENT | ~LINE.str.contains(_BOILERPLATE))


def _to_arrow(texts: pl.Series) -> pa.Array:
    return texts.rechunk().to_arrow().cast(pa.large_string())


def keep_c4_lines(texts: pa.Array) -> pa.Array:
    """C4's lines: those that look like sentences, without citation marks or boilerplate."""
    from lmprep.prep.curation.signals.words.prose import prose_lines  # loads numba

    lines, starts = prose_lines(texts, f"{_FINAL_MARKS}]", _FEWEST_WORDS, _LONGEST_WORD)
    # The rest of the rules concern few lines, which one search finds.
    rows = np.flatnonzero(pl.Series(lines).str.contains(_IS_SUSPECT).to_numpy())
    if len(rows):
        suspects = pl.Series("line", lines.take(rows)).str.replace_all(_CITATION, "").to_frame()
        judged = _to_arrow(suspects.select(pl.when(_IS_KEPT).then(LINE)).to_series())
        lines = pc.replace_with_mask(lines, np.bincount(rows, minlength=len(lines)) > 0, judged)
        starts -= np.searchsorted(rows[judged.is_null().to_numpy(zero_copy_only=False)], starts)
    by_text = pa.LargeListArray.from_arrays(starts, lines.drop_null())
    return pc.utf8_trim_whitespace(pc.binary_join(by_text, pa.scalar("\n", pa.large_string())))


EMAIL_MARK, KEY_MARK = "email@example.com", "<KEY>"
IP_MARKS = {4: "192.0.2.1", 6: "2001:db8::1"}  # from the ranges that are reserved for examples

# Scripts that are written without spaces are left out, or an address would take in its neighbours.
_LETTERS = r"\p{Latin}\p{Cyrillic}\p{Greek}"
_EMAIL = rf"[{_LETTERS}0-9_][{_LETTERS}0-9_.%+'-]*@(?:[{_LETTERS}0-9-]+\.)+[{_LETTERS}]{{2,}}"
_KEY_KIND = "[A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----"
_TOKENS = (
    "(?:AKIA|ASIA)[0-9A-Z]{16}",  # AWS
    "gh[pousr]_[0-9A-Za-z]{36,}|github_pat_[0-9A-Za-z_]{50,}|glpat-[0-9A-Za-z_-]{20,}",
    "AIza[0-9A-Za-z_-]{35}",  # Google
    "xox[abeprs]-[0-9]+-[0-9A-Za-z-]{10,}",  # Slack
    "[rs]k_(?:live|test)_[0-9A-Za-z]{20,}",  # Stripe
    "sk-(?:proj|svcacct|admin|ant)-[0-9A-Za-z_-]{32,}|sk-[0-9A-Za-z]{32,}",  # OpenAI, Anthropic
    "hf_[0-9A-Za-z]{34,}|npm_[0-9A-Za-z]{36,}|pypi-AgE[0-9A-Za-z_-]{50,}",
    r"eyJ[0-9A-Za-z_-]{8,}\.eyJ[0-9A-Za-z_-]{8,}\.[0-9A-Za-z_-]{8,}",  # a JSON web token
)
_KEYS = (
    f"-----BEGIN {_KEY_KIND}(?s:.*?)-----END {_KEY_KIND}",
    rf"-----BEGIN {_KEY_KIND}(?:\s+[0-9A-Za-z+/=]{{16,}})+",  # one that was cut short
    rf"(?-u:\b)(?:{'|'.join(_TOKENS)})",
)
_IP_HINT = r"\.[0-9]{1,3}\.[0-9]{1,3}\.[0-9]|[23][0-9A-Fa-f]{3}:[0-9A-Fa-f]{0,4}:"
_IP = re.compile(
    r"(?<!\w)(?<!\w\.)(?:"
    r"[23][0-9a-f]{3}(?::[0-9a-f]{0,4}){1,6}:(?:[0-9a-f]{1,4}|(?<=::))"  # public ones begin so
    r"|\d{1,3}(?:\.\d{1,3}){3}"
    r")(?!\.?\w)",
    re.ASCII | re.IGNORECASE,
)
_NUMBERING = re.compile(r"(?:version|section|chapter|release|clause|§)\W{0,4}$", re.IGNORECASE)
_HEADING = re.compile(r"1?\d(?:\.\d\d?){3} (?![\w-]+\.\w)[A-Z][a-z]")  # a title, not a host
_NETWORK = re.compile(r"\b(?:ip|ipv4|dns|address|host|ping)\b|server|://", re.IGNORECASE)


def _masked_ip(match: re.Match[str]) -> str:
    try:
        address = ipaddress.ip_address(match[0])
    except ValueError:
        return match[0]
    before = match.string[max(match.start() - 40, 0) : match.start()]
    # Four small numbers are more often a section or a version than an address.
    small = address.version == 4 and max(address.packed) < 20
    numbering = _NUMBERING.search(before) or (small and not _NETWORK.search(before))
    if not before and _HEADING.match(match.string):
        numbering = not _NETWORK.search(match.string)
    public = address.is_global and not address.is_multicast
    return IP_MARKS[address.version] if public and not numbering else match[0]


def _mask_ips(texts: pl.Series) -> pl.Series:
    """polars finds the few lines that may hold an address, and Python judges each."""
    rows = texts.str.contains(_IP_HINT).arg_true()
    if rows.is_empty():
        return texts
    masked = []
    for lines in texts.gather(rows).str.split("\n"):
        found = lines.str.contains(_IP_HINT).arg_true()
        judged = [_IP.sub(_masked_ip, line) for line in lines.gather(found)]
        masked.append(lines.scatter(found, judged).str.join("\n").item())
    return texts.scatter(rows, masked)


def mask_pii(texts: pa.Array) -> pa.Array:
    """Replace keys, e-mail addresses and public IP addresses with fixed marks."""
    masked = pl.Series(texts)
    for pattern in _KEYS:
        masked = replace_rare(masked, pattern, KEY_MARK)
    return _to_arrow(_mask_ips(replace_rare(masked, _EMAIL, EMAIL_MARK)))


EDITS: dict[str, Callable[[pa.Array], pa.Array]] = {"c4": keep_c4_lines, "pii": mask_pii}
