"""CSV and TSV as spreadsheets save them. Every cell is text: nothing is converted."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from lmprep.errors import LmprepError
from lmprep.prep.corpus import ReadSettings
from lmprep.prep.readers import decoding
from lmprep.prep.readers.base import FileSection, RawBatch, kept_column, utf8_blocks
from lmprep.prep.readers.fields import Fault, TextFields, Value, detect_fields, no_such_field
from lmprep.storage.streams import BLOCK_BYTES

_HEADER_SEARCH_ROWS = 30
_NO_DELIMITER = "\ud800"  # decoded text never holds it
_INNER_CR = "\ud801"  # stands in for a CR that ends no row, which `csv` would refuse
_QUOTED_CELL = re.compile(r'[^"]*+| ?"(?:[^"]++|"")*+"')
_QUOTING = """in a quoted cell, write " as "", not with a backslash (Spark: option escape='"')"""


@dataclass(frozen=True)
class _Header:
    cells: list[str]
    lines: int  # that it and the titles above it take
    delimiter: str

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells]

    @property
    def width(self) -> int:
        """Without the unnamed columns at its end."""
        return max(number for number, name in enumerate(self.names, 1) if name)

    @property
    def spaced(self) -> bool:
        """Typed with a space after each delimiter."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


def _filled(row: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _positions(names: list[str], field: str) -> list[int]:
    exact = [number for number, name in enumerate(names) if name == field.strip()]
    return exact or [n for n, name in enumerate(names) if name.lower() == field.strip().lower()]


def _candidates(head: str, delimiter: str) -> Iterator[_Header]:
    """The rows that could be the header: above it come only narrower titles, or a blank row."""
    reader = csv.reader(io.StringIO(head, newline=""), delimiter=delimiter)
    widest, after_blank = 0, False
    for row in islice(reader, _HEADER_SEARCH_ROWS):
        filled = _filled(row)
        if filled > widest or (filled and after_blank and widest <= 2):
            cells = [cell.replace('"', "") if cell.startswith(' "') else cell for cell in row]
            yield _Header(cells, reader.line_num, delimiter)
        is_remark = len(row) <= 2 and delimiter.join(row).lower().startswith(("sep=", "# "))
        widest, after_blank = max(widest, 0 if is_remark else filled), not filled


def _find_header(head: str, section: FileSection, fields: list[str]) -> _Header | None:
    delimiters = "\t,;|" if section.file.format == "tsv" else ",;\t|"
    if head[:4].lower() == "sep=" and head[5:6] in ("\r", "\n") and head[4] in delimiters:
        delimiters = head[4]
    csv.field_size_limit(max(csv.field_size_limit(), decoding.MAX_DOCUMENT_BYTES))
    headers = [header for delimiter in delimiters for header in _candidates(head, delimiter)]

    def has_text(header: _Header) -> bool:
        if fields:
            return all(_positions(header.names, field) for field in fields)
        return detect_fields(header.names) is not None

    headers = list(filter(has_text, headers)) or headers
    best = min(headers, key=lambda h: (_filled(h.cells) < 2, h.lines), default=None)
    if best and decoding.SURROGATE.search("".join(best.cells)):
        raise LmprepError(f"{section.shown}, line {best.lines}: {decoding.BAD_BYTES.detail}")
    return best


def _line(data: bytes) -> str:
    text = data.decode(errors="surrogateescape")
    inner = text.rstrip("\r\n").count("\r") if "\r" in text else 0
    return text.replace("\r", _INNER_CR, inner) if inner else text


def _open(section: FileSection, settings: ReadSettings) -> tuple[str, Iterator[str]]:
    """The start of the file, and all its lines. A bare CR ends rows only if it ends the first."""
    blocks = utf8_blocks(section, settings, by_lines=True)
    head = next(blocks, b"")
    lines = chain.from_iterable(decoding.whole_lines(chain([head], blocks), section.shown))
    first_lines = io.BytesIO(head).readlines() or [b""]
    if b"\r" in first_lines[0].rstrip(b"\r\n"):
        lines = chain.from_iterable(line.splitlines(keepends=True) for line in lines)
        first_lines = head.splitlines(keepends=True)
    return "".join(map(_line, first_lines)), map(_line, lines)


def field_names(section: FileSection, settings: ReadSettings) -> list[str] | None:
    header = _find_header(_open(section, settings)[0], section, settings.text_fields)
    return header.names if header else None


def _reader(lines: Iterable[str], header: _Header, *, quoted: bool) -> Any:
    return csv.reader(
        lines,
        # One column shows no delimiter, and a spreadsheet quotes only the one that it uses.
        delimiter=header.delimiter if len(header.cells) > 1 else _NO_DELIMITER,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=header.spaced,
        strict=True,
    )


def _is_quoted(lines: Iterator[str], header: _Header) -> bool:
    """Many programs write TSV with no quoting, so that a cell may start with a lone quote mark.

    The whole file decides. It is quoted if every quote mark is part of a quoted cell of one line,
    or else if more of its rows come out right that way.
    """
    width, has_loose_quote = len(header.cells), False
    bad_unquoted = bad_quoted = 0

    def watched() -> Iterator[str]:
        nonlocal bad_unquoted, has_loose_quote
        for line in islice(lines, header.lines, None):
            bad_unquoted += line.count("\t") + 1 != width and not line.isspace()
            if not has_loose_quote and '"' in line:
                cells = line.rstrip("\r\n").split("\t")
                has_loose_quote = not all(map(_QUOTED_CELL.fullmatch, cells))
            yield line

    reader = _reader(watched(), header, quoted=True)
    while True:
        try:
            row = next(reader)
            bad_quoted += len(row) != width and _filled(row) > 0
        except StopIteration:
            break
        except csv.Error:
            bad_quoted += 1
    if width == 1:  # any line is a row, so only the quoted reading can fail
        return not bad_quoted
    return not has_loose_quote or bad_quoted < bad_unquoted


def _rows(
    section: FileSection, settings: ReadSettings, lines: Iterator[str], header: _Header
) -> Iterator[tuple[int, list[str] | Fault]]:
    """The rows below the header, each with the line that it starts on."""
    quoted = header.delimiter != "\t" or _is_quoted(_open(section, settings)[1], header)
    reader = _reader(islice(lines, header.lines, None), header, quoted=quoted)
    while True:
        line = header.lines + reader.line_num + 1
        try:
            yield line, _decoded(next(reader))
        except StopIteration:
            return
        except csv.Error:
            # A cell that is too large spans lines too, since `whole_lines` limits each.
            if header.lines + reader.line_num > line:
                raise LmprepError(
                    f"{section.shown}, line {line}: a quote opened here is not closed properly "
                    f"within the limit of {decoding.MAX_DOCUMENT_BYTES // 2**20} MiB, so the rows "
                    f"after it cannot be told apart; close it, and {_QUOTING}"
                ) from None
            yield line, Fault("malformed", f"a misplaced quote; {_QUOTING}")


def _decoded(row: list[str]) -> list[str] | Fault:
    try:
        "".join(row).encode()
    except UnicodeEncodeError:
        row = [cell.replace(_INNER_CR, "\r") for cell in row]
        return decoding.BAD_BYTES if any(map(decoding.SURROGATE.search, row)) else row
    return row


def _columns(section: FileSection, header: _Header, fields: list[str]) -> dict[str, int]:
    if not fields:
        return {str(number): number for number in range(len(header.cells))}
    columns = {}
    for field in fields:
        if not (positions := _positions(header.names, field)):
            raise no_such_field(section.shown, field, header.names)
        if len(positions) > 1:
            raise LmprepError(f"{section.shown} has several columns named {field!r}; rename them")
        columns[field] = positions[0]
    return columns


def _is_record(row: list[str], header: _Header) -> bool:
    """Blank rows are not records, nor is the header where joined files repeat it."""
    if len(header.cells) == 1 and len(row) == 1:
        return row != ["\x1a"]
    if not "".join(row).strip(" \t\x1a"):
        return False
    return [row[0].lstrip("\ufeff"), *row[1:]] != header.cells


def _misfit(row: list[str], header: _Header) -> Fault:
    detail = f"{len(row)} fields, but the header has {header.width}"
    return Fault("malformed", f"{detail}; quote cells that hold {header.delimiter!r} or a line end")


def _record_batches(
    rows: Iterator[tuple[int, list[str] | Fault]], header: _Header, shown: str
) -> Iterator[tuple[list[list[str] | Fault], int]]:
    """The rows that are records, some at a time, and their size."""
    batch: list[list[str] | Fault] = []
    size, blanks, width = 0, 0, header.width
    for line, row in rows:
        if isinstance(row, Fault):
            batch.append(row.at(f"line {line}"))
        elif not _is_record(row, header):
            if (blanks := blanks + 1) > decoding.MAX_BLANK_LINES:
                raise decoding.too_blank(shown)
        elif len(row) < width or any(row[width:]):
            batch.append(_misfit(row, header).at(f"line {line}"))
        else:
            batch.append(row)
            size, blanks = size + sum(map(len, row)), 0
        if size + 64 * len(batch) >= BLOCK_BYTES:
            yield batch, size
            batch, size = [], 0
    yield batch, size


def _cells(rows: list[list[str] | Fault], header: _Header, name: str) -> list[str | None]:
    if not (positions := _positions(header.names, name)):
        return [None] * len(rows)
    return [None if isinstance(row, Fault) else row[positions[0]] for row in rows]


def read(section: FileSection, settings: ReadSettings) -> Iterator[RawBatch]:
    head, lines = _open(section, settings)
    if (header := _find_header(head, section, settings.text_fields)) is None:
        return
    fields, width = TextFields(settings.text_fields), header.width
    positions = _columns(section, header, fields.paths)

    def text_of(row: list[str]) -> Value:
        if len(fields.paths) == 1:
            return row[positions[fields.paths[0]]]
        return fields.text_of({name: row[n] for name, n in positions.items() if n < width})

    numbered, first_row = _rows(section, settings, lines, header), 0
    for rows, size in _record_batches(numbered, header, section.shown):
        texts = [row if isinstance(row, Fault) else text_of(row) for row in rows]
        columns = {
            name: kept_column(section, field, _cells(rows, header, field.path))
            for name, field in settings.read_fields.items()
        }
        yield RawBatch(first_row, texts, size, columns)
        first_row += len(rows)


def whole_records(section: FileSection) -> Iterator[tuple[str, Any]]:
    settings = ReadSettings()
    head, lines = _open(section, settings)
    if (header := _find_header(head, section, [])) is None:
        return
    names = header.names[: header.width]
    for line, row in _rows(section, settings, lines, header):
        if isinstance(row, Fault):
            yield f"line {line}", row
        elif _is_record(row, header):
            fits = len(row) >= len(names) and not any(row[len(names) :])
            record = dict(zip(names, row, strict=False))
            yield f"line {line}", record if fits else _misfit(row, header)
