"""JSON Lines, JSON arrays and runs of indented objects, told apart by their contents."""

import codecs
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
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
from lmprep.prep.readers.fields import Fault, TextFields, Value, describe, no_such_field
from lmprep.storage.streams import BLOCK_BYTES

MAX_NESTING = 500  # always read; the parsers give up somewhere between this and 1,024 levels
BLANK = b" \t\r\n\x1a"  # a line of only these is no record; 1A ends some DOS files

_BATCH_BYTES = 2 << 20
_TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"
_SPACE = re.compile(r"[ \t\r\n\x1a\ufeff]*")
_OPEN_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+\\?\Z')
# int() refuses very long numbers.
_DECODER = json.JSONDecoder(parse_int=lambda text: int(text) if len(text) <= 20 else float(text))


class _JsonBatch(NamedTuple):
    values: list[Any] | pa.Array  # an array holds the records' texts
    lines: list[int] | range  # where each value starts
    size: int


def _parse_line(line: bytes) -> Any:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        pass  # orjson also refuses NaN, lone surrogates and bad UTF-8, which we can take
    try:
        return _DECODER.decode(line.decode(errors=decoding.MARK_BAD).strip("\ufeff\r\n\x1a"))
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        return Fault("malformed", f"malformed JSON ({problem} at column {error.colno})")
    except RecursionError:
        return Fault("malformed", _TOO_DEEP)


def is_json_lines(head: bytes, *, named_so: bool) -> bool:
    first, second, *_ = [*head.lstrip().split(b"\n", 2), b""]
    if first.startswith(b"["):
        return bool(second.strip(BLANK)) and isinstance(_parse_line(first), list)
    if first.strip() == b"{":
        return second.startswith(b"{")
    if named_so or not second or isinstance(_parse_line(first), dict):
        return True
    return second.startswith(b"{") and isinstance(_parse_line(second), dict)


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
            values = [_parse_line(lines[number - line]) for number in numbers]
        line += len(lines)
        yield _JsonBatch(values, numbers, size)


class _JsonStream:
    """Takes values one at a time from a JSON text of any size.

    ijson would not do: it gives no lines, refuses NaN, and turns a lone surrogate into other text.
    """

    def __init__(self, blocks: Iterator[bytes], shown: str) -> None:
        self._blocks = codecs.iterdecode(blocks, "utf-8", decoding.MARK_BAD)
        self._shown, self._text, self._at = shown, "", 0
        self.line, self.taken = 1, 0

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self.taken += to - self._at
        self._at = to

    def _read_more(self) -> bool:
        """Double what is held, so that a long value is parsed only a few times."""
        rest = self._text[self._at :]
        if len(rest) > decoding.MAX_DOCUMENT_BYTES:
            raise decoding.too_large(f"{self._shown}, line {self.line},", "save it as JSON Lines")
        more = "".join(islice(self._blocks, 1 + len(rest) // BLOCK_BYTES))
        self._text, self._at = rest + more, 0
        return bool(more)

    def broken(self, problem: str) -> LmprepError:
        return LmprepError(
            f"{self._shown}, line {self.line}: {problem}. Past that point its records cannot be "
            "told apart, so they cannot be skipped; fix the file, or fetch it again"
        )

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        if found := self.peek() == character:
            self._advance(self._at + 1)
        return found

    def value(self) -> tuple[Any, int]:
        """The next value, and its line."""
        self.peek()
        while True:
            start = self._at
            try:
                value, end = _DECODER.raw_decode(self._text, start)
            except json.JSONDecodeError as error:
                at_end = error.pos > len(self._text) - 16
                if (at_end or _OPEN_STRING.match(self._text, error.pos)) and self._read_more():
                    continue
                self._advance(self._at + error.pos - start)
                raise self.broken(f"malformed or truncated JSON ({error.msg})") from None
            except RecursionError:
                raise self.broken(_TOO_DEEP) from None
            if end > len(self._text) - 16 and self._read_more():
                continue  # a number may go on in the next block
            line = self.line
            self._advance(self._at + end - start)
            return value, line

    def values(self) -> Iterator[tuple[Any, int]]:
        """The items of each top-level array, and each other top-level value."""
        while self.peek():
            if not self.skip("["):
                yield self.value()
                continue
            while not self.skip("]"):
                yield self.value()
                if not self.skip(",") and self.peek() != "]":
                    raise self.broken("malformed or truncated JSON (expecting ',' or ']')")


def _parse_document(blocks: Iterator[bytes], section: FileSection) -> Iterator[_JsonBatch]:
    stream = _JsonStream(blocks, section.shown)
    values, lines, taken = [], [], 0
    for value, line in stream.values():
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
    if section.span or is_json_lines(head, named_so=section.file.format == "jsonl"):
        return _parse_lines(chain([head], blocks), section, paths)
    return _parse_document(chain([head], blocks), section)


def field_names(section: FileSection, settings: ReadSettings) -> list[str] | None:
    """The keys of the first records. Any text fields that were asked for must be among them."""
    values: list[Any] = []
    fields, first_fault = TextFields(settings.text_fields), None
    for parsed in _parse(section, settings, []):
        if parsed.values and not values:
            first_fault = _text(parsed.values[0], parsed.lines[0], fields, strings=False)
        values += parsed.values
        records = [value for value in values[:SAMPLE_RECORDS] if isinstance(value, dict)]
        if len(values) >= SAMPLE_RECORDS or any("text" in record for record in records):
            break
    if all(isinstance(value, str) for value in values):
        return None
    if not records and isinstance(first_fault, Fault):
        raise LmprepError(
            f"{section.shown}, {first_fault.place}: {first_fault.detail}, and no JSON object "
            "follows; if it is not JSON, pass --format"
        )
    names = list(dict.fromkeys(key for record in records for key in record))
    # A lone field is checked by every record; one of several would go missing unnoticed.
    if len(fields.paths) > 1 and (lacking := fields.lacking(records)):
        raise no_such_field(section.shown, lacking[0], names)
    return names


def _text(value: Any, line: int, fields: TextFields, *, strings: bool) -> Value:
    if isinstance(value, dict):
        value = fields.text_of(value)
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
    fields, row = TextFields(settings.text_fields), section.first_row
    strings = False  # whether the file is a list of bare texts
    only = [] if settings.kept_fields else fields.paths
    for values, lines, size in _parse(section, settings, only):
        columns = kept_columns(section, settings, values)
        if isinstance(values, list):
            if row == 0 and values and not section.span:
                strings = all(isinstance(value, str | None) for value in values) and any(values)
            values = _plain_texts(values, fields.paths) or [
                _text(value, line, fields, strings=strings)
                for value, line in zip(values, lines, strict=True)
            ]
        yield RawBatch(row, values, size, columns)
        row += len(values)
