"""JSON Lines, JSON arrays and runs of indented objects, told apart by their contents."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import orjson
import pyarrow as pa

from lmprep.errors import LmprepError
from lmprep.prep.corpus import ReadSettings
from lmprep.prep.readers import decoding, json_arrow
from lmprep.prep.readers.base import (
    SAMPLE_RECORDS,
    FileSection,
    RawBatch,
    kept_columns,
    utf8_blocks,
)
from lmprep.prep.readers.chat import record_fields
from lmprep.prep.readers.fields import Fault, TextFields, Value, describe, no_such_field
from lmprep.prep.readers.json_parsing import JsonStream, parse_record
from lmprep.storage.streams import BLOCK_BYTES

BLANK = b" \t\r\n\x1a"  # a line of only these is no record; 1A ends some DOS files

_BATCH_BYTES = 2 << 20


class _JsonBatch(NamedTuple):
    values: list[Any] | pa.Array  # an array holds the records' texts
    lines: list[int] | range  # where each value starts
    size: int


def is_json_lines(head: bytes, *, named_so: bool) -> bool:
    first, second, *_ = [*head.lstrip().split(b"\n", 2), b""]
    if first.startswith(b"["):
        return bool(second.strip(BLANK)) and isinstance(parse_record(first), list)
    if first.strip() == b"{":
        return second.startswith(b"{")
    if named_so or not second or isinstance(parse_record(first), dict):
        return True
    return second.startswith(b"{") and isinstance(parse_record(second), dict)


def _gathered(batches: Iterator[list[bytes]]) -> Iterator[tuple[list[bytes], int]]:
    """Lines and their size, in batches that grow: a caller that stops early has read little."""
    lines: list[bytes] = []
    size = given = 0
    for more in batches:
        lines += more
        size += sum(map(len, more))
        if size >= min(given // 8, _BATCH_BYTES):
            yield lines, size
            lines, size, given = [], 0, given + size
    if lines:
        yield lines, size


def _parse_lines(
    blocks: Iterator[bytes], section: FileSection, paths: list[str]
) -> Iterator[_JsonBatch]:
    line = section.first_line
    for lines, size in _gathered(decoding.whole_lines(blocks, section.shown, line)):
        numbers: list[int] | range = range(line, line + len(lines))
        try:
            values = json_arrow.plain_texts(lines, paths) or list(map(orjson.loads, lines))
        except orjson.JSONDecodeError:
            numbers = [n for n, text in zip(numbers, lines, strict=True) if text.strip(BLANK)]
            values = [parse_record(lines[number - line]) for number in numbers]
        line += len(lines)
        yield _JsonBatch(values, numbers, size)


def _parse_document(
    blocks: Iterator[bytes], section: FileSection, path: str | None
) -> Iterator[_JsonBatch]:
    stream = JsonStream(blocks, section.shown)
    values, lines, taken = [], [], 0
    for value, line in stream.records(path):
        values.append(value)
        lines.append(line)
        if stream.taken - taken >= BLOCK_BYTES:
            yield _JsonBatch(values, lines, stream.taken - taken)
            values, lines, taken = [], [], stream.taken
    yield _JsonBatch(values, lines, stream.taken - taken)


def _parse(section: FileSection, settings: ReadSettings, paths: list[str]) -> Iterator[_JsonBatch]:
    """Whole records; or, where that is quicker, only their texts at `paths`."""
    blocks = utf8_blocks(section, settings, by_lines=True)
    head = next(blocks, b"")
    named_so = section.file.format == "jsonl"
    if section.span or (not settings.records and is_json_lines(head, named_so=named_so)):
        return _parse_lines(chain([head], blocks), section, paths)
    return _parse_document(chain([head], blocks), section, settings.records)


def _is_table_of_columns(record: dict[str, Any]) -> bool:
    """{COLUMN: {ROW: VALUE}}, which pandas writes by default."""
    rows = [column if isinstance(column, dict) else {} for column in record.values()]
    return bool(rows) and all(each and all(map(str.isdecimal, each)) for each in rows)


def field_names(section: FileSection, settings: ReadSettings) -> list[str] | None:
    """The keys of the first records. Any text fields that were asked for must be among them."""
    values: list[Any] = []
    fields, first_fault = record_fields(settings), None
    for parsed in _parse(section, settings, []):
        if parsed.values and not values:
            first_fault = _text(parsed.values[0], parsed.lines[0], fields, strings=False)
        values += parsed.values
        records = [value for value in values[:SAMPLE_RECORDS] if isinstance(value, dict)]
        if len(values) >= SAMPLE_RECORDS or any("text" in record for record in records):
            break
    valid = [value for value in values if not isinstance(value, Fault)]
    if not values or (valid and all(isinstance(value, str | None) for value in valid)):
        return None
    if not records and isinstance(first_fault, Fault):
        raise LmprepError(
            f"{section.shown}, {first_fault.place}: {first_fault.detail}. No usable record "
            "follows; if the file is not JSON, pass --format"
        )
    if len(values) == 1 and _is_table_of_columns(records[0]) and "*" not in "".join(fields.paths):
        raise LmprepError(
            f"{section.shown} holds columns, as pandas' to_json writes them by default; save it "
            'with orient="records", or pass --records "COLUMN.*"'
        )
    names = list(dict.fromkeys(key for record in records for key in record))
    # A lone field is checked by every record; one of several would go missing unnoticed.
    if len(fields.paths) > 1 and (lacking := fields.lacking(records)):
        raise no_such_field(section.shown, lacking[0], names)
    return names


def _text(value: Any, line: int, fields: TextFields, *, strings: bool) -> Value:
    if isinstance(value, dict):
        record, value = value, fields.text_of(value)
        if isinstance(value, Fault) and fields.may_hide_records(record):
            hint = "; if a list in it holds the records, pass --records FIELD"
            value = Fault(value.reason, value.detail + hint)
    elif not isinstance(value, Fault) and not (strings and isinstance(value, str | None)):
        value = Fault("malformed", f"the record is {describe(value)}, not a JSON object")
    return value.at(f"line {line}") if isinstance(value, Fault) else value


def _plain_texts(values: list[Any], paths: list[str]) -> list[Value] | None:
    """The fast way, for when every record has a string in the one text field."""
    try:
        [key] = paths
        texts = [value[key] for value in values]
    except (KeyError, TypeError, ValueError):
        return None
    return texts if set(map(type, texts)) <= {str, type(None)} else None


def read(section: FileSection, settings: ReadSettings) -> Iterator[RawBatch]:
    fields, row = record_fields(settings), section.first_row
    strings = False  # whether the file is a list of bare texts
    only = [] if settings.read_fields else fields.paths
    for values, lines, size in _parse(section, settings, only):
        columns = kept_columns(section, settings, values)
        if isinstance(values, list):
            if row == 0 and values and not section.span:
                parsed = [value for value in values if not isinstance(value, Fault)]
                strings = all(isinstance(value, str | None) for value in parsed) and any(parsed)
            values = _plain_texts(values, fields.paths) or [
                _text(value, line, fields, strings=strings)
                for value, line in zip(values, lines, strict=True)
            ]
        yield RawBatch(row, values, size, columns)
        row += len(values)


def whole_records(section: FileSection) -> Iterator[tuple[str, Any]]:
    for values, lines, _ in _parse(section, ReadSettings(), []):
        yield from zip((f"line {line}" for line in lines), values, strict=True)
