"""Sizes and counts as people write them."""

import re
from fractions import Fraction

from lmprep.errors import LmprepError

_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_BYTES = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgtp", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_NUMBER = re.compile(r"\s*(\d[\d_]*(?:\.\d+)?(?:e\+?\d{1,2})?)\s*([a-z]*)\s*")


def _parse(value: int | float | str, units: dict[str, int], examples: str) -> int:
    match = _NUMBER.fullmatch(str(value).lower())
    if match and match[2] in units:
        amount = Fraction(match[1].replace("_", "")) * units[match[2]]
        if amount.denominator == 1 or match[2].endswith("ib"):
            return int(amount)
    raise LmprepError(f"cannot read {value!r} as a whole amount; write it like {examples}")


def parse_count(value: int | float | str) -> int:
    """Read 5000, "250k", "1.5M", "3B" or "15T", exactly."""
    return _parse(value, _COUNTS, "5000, 250k, 1.5M or 3B")


def parse_bytes(value: int | float | str) -> int:
    """Read 4096, "500MB" or "2GiB"."""
    return _parse(value, _BYTES, "4096, 500MB or 2GiB")


def _scaled(amount: float, units: tuple[str, ...]) -> str:
    power = 0
    while abs(amount) >= 999.5 and power < len(units) - 1:
        amount, power = amount / 1000, power + 1
    return (f"{amount:.3g}" if abs(amount) < 999.5 else f"{amount:,.0f}") + units[power]


def format_count(count: float) -> str:
    """Three significant digits: 950, 12.5k, 3B."""
    return _scaled(count, ("", "k", "M", "B", "T"))


def format_bytes(size: float) -> str:
    """Three significant digits, in powers of 1000: 950 B, 286 MB."""
    return _scaled(size, (" B", " kB", " MB", " GB", " TB", " PB"))


def format_duration(seconds: float) -> str:
    """M:SS, or H:MM:SS from an hour on."""
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"
