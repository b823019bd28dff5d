"""Plain text: a document per file, per line, or between separators."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from lmprep.errors import LmprepError
from lmprep.prep.corpus import ReadSettings
from lmprep.prep.file_names import FileName
from lmprep.prep.readers import decoding
from lmprep.prep.readers.base import FileSection, RawBatch, kept_columns, utf8_blocks
from lmprep.prep.readers.fields import Fault, Value
from lmprep.prep.readers.json_parsing import parse_record

_END_OF_TEXT = b"<|endoftext|>"
_END_OF_TEXT_LINE = re.compile(rb"\n<\|endoftext\|>\r?\n\s*\S")
_BLANK_LINES = re.compile(rb"\n(?:[ \t]*\r?\n)++")
_SPLIT_IT = "pass --text-mode line or --text-mode separator to make several of it"


def read(section: FileSection, settings: ReadSettings) -> Iterator[RawBatch]:
    modes = {"file": _read_whole, "line": _read_lines, "separator": _read_separated}
    blocks = utf8_blocks(section, settings, by_lines=settings.text_mode != "file")
    head = next(blocks, b"")
    if head.startswith(b"{") and _may_mislead(section) and not section.first_row:
        _refuse_json_lines(section, head)
    for records in modes[settings.text_mode](section, settings, chain([head], blocks)):
        yield records._replace(columns=kept_columns(section, settings, records.values))  # all null


def _may_mislead(section: FileSection) -> bool:
    """Data sets of every kind are saved as .txt. A script or a page is what its name says."""
    extension = FileName.of(section.shown).extension
    return section.file.asked.assumed_text and extension in ("txt", "text", "")


def _refuse_json_lines(section: FileSection, head: bytes) -> None:
    first, _, rest = head.partition(b"\n")
    if rest.lstrip()[:1] in (b"{", b"") and isinstance(parse_record(first), dict):
        raise LmprepError(
            f"{section.shown} is named like text, but holds JSON Lines; pass --format jsonl to "
            "read its records, or --format text to take it as it is"
        )


def _read_whole(
    section: FileSection, _: ReadSettings, blocks: Iterator[bytes]
) -> Iterator[RawBatch]:
    held, size = [], 0
    for block in blocks:
        held.append(block)
        size += len(block)
        if size > decoding.MAX_DOCUMENT_BYTES:
            raise decoding.too_large(section.shown, _SPLIT_IT)
    text = b"".join(held)
    held.clear()
    if _END_OF_TEXT_LINE.search(text) and _may_mislead(section):
        raise LmprepError(
            f"{section.shown} has <|endoftext|> lines between its texts; pass --text-mode "
            "separator to make a document of each, or --text-mode file to keep it as one"
        )
    yield RawBatch(0, [decoding.checked(text, 1)], size)


def _read_lines(
    section: FileSection, _: ReadSettings, blocks: Iterator[bytes]
) -> Iterator[RawBatch]:
    row = section.first_row
    for lines in decoding.whole_lines(blocks, section.shown, section.first_line):
        texts = [line.removesuffix(b"\n").removesuffix(b"\r") for line in lines]
        values: list[Value] = [*texts]
        if isinstance(decoding.checked(b"".join(lines), row + 1), Fault):
            values = [decoding.checked(text, line) for line, text in enumerate(texts, row + 1)]
        yield RawBatch(row, values, sum(map(len, lines)))
        row += len(lines)


def _separator(text: str | None, head: bytes) -> re.Pattern[bytes]:
    if text is None and _END_OF_TEXT not in head:
        return _BLANK_LINES
    wanted = text.encode(errors="surrogateescape") if text else _END_OF_TEXT
    return re.compile(rb"\r?\n".join(map(re.escape, wanted.replace(b"\r\n", b"\n").split(b"\n"))))


def _between(text: bytearray, line: int) -> Value:
    """The line ends next to a separator belong to it, not to the documents."""
    kept = text.lstrip(b"\r\n")
    line += text.count(b"\n", 0, len(text) - len(kept))
    return decoding.checked(bytes(kept.rstrip(b"\r\n")), line)


def _read_separated(
    section: FileSection, settings: ReadSettings, blocks: Iterator[bytes]
) -> Iterator[RawBatch]:
    head = next(blocks)
    separator = _separator(settings.separator, head)
    overlap = 2 * len(settings.separator or _END_OF_TEXT) * 4 + 4096
    row, line, rest = 0, 1, bytearray()
    for block in chain([head], blocks, [None]):
        searched = max(len(rest) - overlap, 0)
        rest += block or b""
        if separator is _BLANK_LINES and rest.find(_END_OF_TEXT, searched) >= 0:
            raise LmprepError(
                f"{section.shown} has <|endoftext|>, but only far from its start; pass "
                "--separator '<|endoftext|>', or --separator '\\n\\n' to split at blank lines"
            )
        texts: list[Value] = []
        start = 0
        for match in separator.finditer(rest, searched):
            if block is not None and len(rest) - match.end() < 256:
                break  # the next block may lengthen this run of blank lines
            texts.append(_between(rest[start : match.start()], line))
            line += rest.count(b"\n", start, match.end())
            start = match.end()
        rest = rest[start:] if start else rest
        if len(rest) > decoding.MAX_DOCUMENT_BYTES:
            raise decoding.too_large(f"{section.shown}, row {row},", "check --separator")
        if block is None and (last := _between(rest, line)):
            texts.append(last)
        yield RawBatch(row, texts, start)
        row += len(texts)


def whole_records(section: FileSection) -> Iterator[tuple[str, Any]]:
    """A record a line, and None for a blank one, which keeps its row."""
    for batch in read(section, ReadSettings(text_mode="line")):
        for line, value in enumerate(batch.values, batch.first_row + 1):
            if isinstance(value, bytes | str):
                value = {"text": value} if value.strip() else None
            yield f"line {line}", value
