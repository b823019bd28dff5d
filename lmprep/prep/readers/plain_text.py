"""Plain text: a document per file, per line, or between separators."""

import re
from collections.abc import Iterator
from itertools import chain

from lmprep.prep.corpus import ReadSettings
from lmprep.prep.readers import decoding
from lmprep.prep.readers.base import (
    NOT_UTF8,
    CodePageError,
    FileSection,
    RawBatch,
    kept_columns,
    utf8_blocks,
)
from lmprep.prep.readers.fields import Fault, Value

_END_OF_TEXT = "<|endoftext|>"
_BLANK_LINES = re.compile(rb"\n(?:[ \t]*\r?\n)+")
_SPLIT_IT = "pass --text-mode line or --text-mode separator to make several of it"


def read(section: FileSection, settings: ReadSettings) -> Iterator[RawBatch]:
    modes = {"file": _read_whole, "line": _read_lines, "separator": _read_separated}
    for records in modes[settings.text_mode](section, settings):
        yield records._replace(columns=kept_columns(section, settings, records.values))  # all null


def _read_whole(section: FileSection, settings: ReadSettings) -> Iterator[RawBatch]:
    blocks, size = [], 0
    try:
        decoded = utf8_blocks(section, settings)
    except CodePageError:
        yield RawBatch(0, [Fault("malformed", NOT_UTF8, "row 0")], 0)
        return
    for block in decoded:
        blocks.append(block)
        size += len(block)
        if size > decoding.MAX_DOCUMENT_BYTES:
            raise decoding.too_large(section.shown, _SPLIT_IT)
    text = b"".join(blocks)
    blocks.clear()
    yield RawBatch(0, [text], size)


def _read_lines(section: FileSection, settings: ReadSettings) -> Iterator[RawBatch]:
    row, blocks = section.first_row, utf8_blocks(section, settings, by_lines=True)
    for lines in decoding.whole_lines(blocks, section.shown, section.first_line):
        texts: list[Value] = [line.removesuffix(b"\n").removesuffix(b"\r") for line in lines]
        yield RawBatch(row, texts, sum(map(len, lines)))
        row += len(lines)


def _separator(text: str | None, head: bytes) -> re.Pattern[bytes]:
    if text is None and _END_OF_TEXT.encode() not in head:
        return _BLANK_LINES
    lines = decoding.to_bytes(text or _END_OF_TEXT).replace(b"\r\n", b"\n").split(b"\n")
    return re.compile(rb"\r?\n".join(map(re.escape, lines)))


def _read_separated(section: FileSection, settings: ReadSettings) -> Iterator[RawBatch]:
    """The line ends next to a separator belong to it, not to the documents."""
    blocks = utf8_blocks(section, settings, by_lines=True)
    head = next(blocks, b"")
    separator = _separator(settings.separator, head)
    overlap = 2 * len(settings.separator or _END_OF_TEXT) * 4 + 4096
    row, rest = 0, bytearray()
    for block in chain([head], blocks, [None]):
        searched = max(len(rest) - overlap, 0)
        rest += block or b""
        texts: list[Value] = []
        start = 0
        for match in separator.finditer(rest, searched):
            if block is not None and len(rest) - match.end() < 256:
                break  # the next block may lengthen this run of blank lines
            texts.append(bytes(rest[start : match.start()].strip(b"\r\n")))
            start = match.end()
        rest = rest[start:] if start else rest
        if len(rest) > decoding.MAX_DOCUMENT_BYTES:
            raise decoding.too_large(f"{section.shown}, row {row},", "check --separator")
        if block is None and (last := rest.strip(b"\r\n")):
            texts.append(bytes(last))
        yield RawBatch(row, texts, start)
        row += len(texts)
