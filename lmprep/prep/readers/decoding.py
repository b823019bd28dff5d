"""Text files in any encoding, as blocks of UTF-8.

Whatever cannot be decoded travels on as invalid UTF-8, so that one place repairs and counts it.
"""

import codecs
import io
import re
from collections.abc import Iterable, Iterator

from lmprep.errors import LmprepError

MAX_DOCUMENT_BYTES = 256 * 2**20
MARK_BAD = "lmprep-mark"  # the name of a codec error handler
_MARK = "\udcff"  # "surrogateescape" encodes this as the byte FF, which is never valid UTF-8
_SURROGATE = re.compile("[\ud800-\udfff]")
_BOMS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # before UTF-16's, which it starts with
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_CONTROLS = bytes(set(range(32)) - set(b"\b\t\n\v\f\r\x1a\x1b"))
_SNIFF_BYTES = 8192

codecs.register_error(MARK_BAD, lambda error: (_MARK, error.end))


def to_bytes(text: str) -> bytes:
    """UTF-8, with an invalid byte in place of each lone surrogate."""
    return _SURROGATE.sub(_MARK, text).encode(errors="surrogateescape")


def too_large(place: str, fix: str) -> LmprepError:
    return LmprepError(
        f"{place} is over the limit of {MAX_DOCUMENT_BYTES // 2**20} MiB for one document; {fix}"
    )


def _unmarked_utf16(head: bytes) -> str | None:
    """Latin text in UTF-16 has a NUL in every other byte, and hardly any other control byte."""
    head = head[:_SNIFF_BYTES]
    for name, low, high in ("utf-16-le", 0, 1), ("utf-16-be", 1, 0):
        letters, pairs = head[low::2], len(head) // 2
        plain = len(letters.translate(None, _CONTROLS))
        if pairs >= 4 and head[high::2].count(0) > 0.5 * pairs and plain > 0.9 * pairs:
            return name
    return None


def _utf8_evidence(head: bytes) -> tuple[int, int, int]:
    """Valid characters beyond ASCII, invalid sequences, and the separate runs of the latter."""
    if head.isascii():
        return 0, 0, 0
    text = codecs.getincrementaldecoder("utf-8")(MARK_BAD).decode(head)
    invalid = text.count(_MARK)
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    return valid, invalid, len(re.findall(f"{_MARK}+", text)) if invalid else 0


def looks_binary(head: bytes, *, named_as_text: bool) -> bool:
    head = head[:_SNIFF_BYTES]
    controls = len(head) - len(head.translate(None, _CONTROLS))
    if not controls or _unmarked_utf16(head) or head.startswith(tuple(b for b, _ in _BOMS)):
        return False
    if b"\0" in head and not named_as_text:
        return True
    return controls > (0.02 if _utf8_evidence(head)[1] else 0.4) * len(head)


def choose_encoding(head: bytes, asked: str | None) -> tuple[str, int]:
    """The encoding of a file that starts with `head`, and the length of its BOM.

    A file that is plainly Unicode is read as such whatever was `asked`, since folders mix both.
    """
    for bom, name in _BOMS:
        if head.startswith(bom):
            return name, len(bom)
    if asked and asked.startswith(("utf-16", "utf-32")):
        return (asked if asked.endswith("e") else _unmarked_utf16(head) or f"{asked}-le"), 0
    if b"\0" in head[:_SNIFF_BYTES] and (wide := _unmarked_utf16(head)):
        return wide, 0
    if asked is None:
        return "utf-8", 0
    valid, invalid, _ = _utf8_evidence(head)
    return "utf-8" if valid and not invalid else asked, 0


def code_page_line(head: bytes, *, spreadsheet: bool) -> int | None:
    """The first line to show that a file is in another encoding, not UTF-8 with a little damage."""
    valid, invalid, runs = _utf8_evidence(head)
    # Excel saves CSV in the system's code page, so there a single accent is evidence enough.
    if invalid <= valid or not (spreadsheet or runs >= 3 or invalid >= 6):
        return None
    text = head.decode(errors=MARK_BAD)
    return text.count("\n", 0, text.index(_MARK)) + 1


def whole_lines(blocks: Iterable[bytes], shown: str, first_line: int = 1) -> Iterator[list[bytes]]:
    """Lists of lines, each with its LF. Nothing else ends a line."""
    unfinished: list[bytes] = []
    size, line = 0, first_line
    for block in filter(None, blocks):
        lines = io.BytesIO(block).readlines()  # several times faster than split()
        size += len(lines[0])
        if size > MAX_DOCUMENT_BYTES:
            raise too_large(f"{shown}, line {line},", "break it into shorter records")
        rest = b"" if block.endswith(b"\n") else lines.pop()
        if lines:
            lines[0] = b"".join([*unfinished, lines[0]])
            unfinished, size, line = [], len(rest), line + len(lines)
            yield lines
        unfinished.append(rest)
    if size:
        yield [b"".join(unfinished)]
