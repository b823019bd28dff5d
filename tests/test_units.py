import pytest

from lmprep.errors import LmprepError
from lmprep.units import format_bytes, format_count, format_duration, parse_bytes, parse_count


def test_amounts_are_read_exactly():
    counts = ["3B", "1.1M", "15T", "1_000", 3e9, 7]
    assert list(map(parse_count, counts)) == [3 * 10**9, 1_100_000, 15 * 10**12, 1000, 3 * 10**9, 7]
    assert list(map(parse_bytes, ["2GB", "1 KiB", "10b", 5])) == [2 * 10**9, 1024, 10, 5]


@pytest.mark.parametrize("text", ["", "-1", "1.5", "3X", "1,000", "nan"])
def test_anything_else_is_refused(text):
    with pytest.raises(LmprepError, match="write it like"):
        parse_count(text)


def test_formatting():
    assert [format_count(n) for n in (0, 950, 999_999, 12_500)] == ["0", "950", "1M", "12.5k"]
    assert format_bytes(286_600_000) == "287 MB"
    assert [format_duration(s) for s in (59.6, 3725)] == ["1:00", "1:02:05"]
