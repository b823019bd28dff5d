"""From a text file's bytes to UTF-8: a BOM, else --encoding, else UTF-8. Nothing is guessed.

Whatever cannot be decoded travels on as invalid UTF-8, which makes its record malformed.
"""

import codecs
import io
import re
from collections.abc import Iterable, Iterator

import numpy as np

from lmprep.errors import LmprepError
from lmprep.prep.readers.fields import Fault

MAX_DOCUMENT_BYTES = 256 * 2**20
MAX_BLANK_LINES = 2_000_000  # nearly twice the rows of a spreadsheet
_BLANK_LINE_BYTES = 128  # a longer one counts as several
SURROGATE = re.compile("[\ud800-\udfff]")
BAD_BYTES = Fault(
    "malformed",
    "bytes that are not valid in the file's encoding, which is UTF-8 unless you name another, "
    "such as --encoding cp1252 (Western Windows), cp1251, gbk or shift_jis",
)
_BOMS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16's, which it starts with
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}

# "surrogateescape" encodes this mark as the byte FF, which is never valid UTF-8.
codecs.register_error("lmprep-mark", lambda error: ("\udcff", error.end))


def choose_encoding(head: bytes, asked: str | None) -> tuple[str, int]:
    """The encoding of a file that starts with `head`, and the length of its BOM."""
    marked = ((name, len(bom)) for bom, name in _BOMS.items() if head.startswith(bom))
    return next(marked, (asked or "utf-8", 0))


def to_utf8(blocks: Iterator[bytes], encoding: str, shown: str) -> Iterator[bytes]:
    if encoding in ("utf-16", "utf-32"):
        raise LmprepError(
            f"{shown} has no BOM to give its byte order; pass --encoding {encoding}-le (as Windows "
            f"writes) or {encoding}-be"
        )
    if encoding == "utf-8":
        return blocks
    texts = codecs.iterdecode(blocks, encoding, "lmprep-mark")
    return (text.encode(errors="surrogateescape") for text in texts)


def checked(text: bytes, first_line: int) -> bytes | Fault:
    """`text`, if it is valid UTF-8."""
    try:
        if not text.isascii():
            text.decode()
    except UnicodeDecodeError as error:
        line = first_line + text.count(b"\n", 0, error.start)
        return BAD_BYTES.at(f"line {line}")
    return text


def too_large(place: str, fix: str) -> LmprepError:
    return LmprepError(
        f"{place} is over the limit of {MAX_DOCUMENT_BYTES // 2**20} MiB for one document; {fix}"
    )


def too_blank(shown: str) -> LmprepError:
    return LmprepError(
        f"{shown} is over the limit of {MAX_BLANK_LINES:,} blank lines with next to nothing "
        "between them; remove them"
    )


def _is_nearly_blank(block: bytes) -> bool:
    """Whether under 1% of it is visible. The start of an ordinary block settles that."""
    data, enough = np.frombuffer(block, np.uint8), len(block) // 100
    return all(np.count_nonzero(part > ord(" ")) < enough for part in (data[: 4 * enough], data))


def limit_blank_lines(blocks: Iterable[bytes], shown: str) -> Iterator[bytes]:
    """Billions of them compress to almost nothing, and would take a reader many minutes."""
    lines = 0
    for block in blocks:
        if len(block) > 4096 and _is_nearly_blank(block):
            lines += max(block.count(b"\n"), block.count(b"\r"), len(block) // _BLANK_LINE_BYTES)
            if lines > MAX_BLANK_LINES:
                raise too_blank(shown)
        yield block


def whole_lines(blocks: Iterable[bytes], shown: str, first_line: int = 1) -> Iterator[list[bytes]]:
    """Lists of lines, each with its LF. Nothing else ends a line."""
    unfinished: list[bytes] = []
    size, line = 0, first_line
    for block in filter(None, blocks):
        lines = io.BytesIO(block).readlines()  # several times faster than split()
        size += len(lines[0])
        if size > MAX_DOCUMENT_BYTES:
            fix = "break it into shorter records; for a list inside a JSON object, pass --records"
            raise too_large(f"{shown}, line {line},", fix)
        rest = b"" if block.endswith(b"\n") else lines.pop()
        if lines:
            lines[0] = b"".join([*unfinished, lines[0]])
            unfinished, size, line = [], len(rest), line + len(lines)
            yield lines
        unfinished.append(rest)
    if size:
        yield [b"".join(unfinished)]
