"""What all readers share: the file or range to read, and its contents as UTF-8."""

import codecs
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from lmprep.errors import LmprepError
from lmprep.prep.corpus import Format, KeptField, ReadSettings
from lmprep.prep.file_names import PROSE, FileName
from lmprep.prep.readers import decoding
from lmprep.prep.readers.fields import Value, value_at
from lmprep.storage.streams import Location, read_blocks, read_span

STRINGS = (pa.string(), pa.large_string(), pa.string_view())
SAMPLE_RECORDS = 1000  # how many records are searched for the text field
NOT_UTF8 = (
    "the file is not UTF-8. Name its encoding, such as --encoding cp1252 (Western Windows), "
    "cp1251, gbk or shift_jis; --encoding utf-8 replaces each bad byte with U+FFFD"
)


class CodePageError(LmprepError):
    """Fatal, unless the file is a single record, which can be skipped like any other."""


class BinaryFileError(LmprepError):
    """Fatal for a file that the user named; one found in a folder is passed over."""


@dataclass(frozen=True, slots=True)
class InputFile:
    label: str  # SOURCE/path, as origins give it
    location: Location
    format: Format
    held_out: bool = False
    named: bool = False  # by the user, as against found in a folder


@dataclass(frozen=True, slots=True)
class FileSection:
    """A whole file, or the lines or row groups that start within a range of its bytes."""

    file: InputFile
    span: tuple[int, int] | None = None
    first_row: int = 0
    first_line: int = 1

    @property
    def shown(self) -> str:
        return self.file.location.shown


class RawBatch(NamedTuple):
    """Consecutive records, as every reader gives them."""

    first_row: int
    values: list[Value] | pa.Array  # the texts; an array is of large_binary
    size: int  # in bytes, roughly
    columns: Mapping[str, pa.Array] = {}  # one for each of the settings' kept fields


def kept_column(section: FileSection, field: KeptField, values: list[Any] | pa.Array) -> pa.Array:
    """`values` in the field's type. Numbers are never turned into text, nor text into numbers."""
    wanted = pa.type_for_alias(field.type)
    try:
        found = values if isinstance(values, pa.Array) else pa.array(values)
        found = found.dictionary_decode() if pa.types.is_dictionary(found.type) else found
        if found.null_count < len(found) and (found.type in STRINGS) != (wanted in STRINGS):
            raise TypeError(f"it holds {found.type}")
        return found.cast(wanted)
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError) as error:
        raise LmprepError(
            f"the field {field.path!r} of {section.shown} cannot be kept as {field.type} "
            f"({error}); give it one type in all the source's records"
        ) from None


def kept_columns(
    section: FileSection, settings: ReadSettings, records: list[Any]
) -> dict[str, pa.Array]:
    return {
        name: kept_column(section, field, [value_at(record, field.path) for record in records])
        for name, field in settings.kept_fields.items()
    }


def utf8_blocks(
    section: FileSection, settings: ReadSettings, *, by_lines: bool = False
) -> Iterator[bytes]:
    """The section's text without a BOM. With `by_lines`, a file that has only CRs gets LFs."""
    location = section.file.location
    blocks: Iterator[bytes] = read_blocks(location)
    head = next(blocks, b"")
    encoding, bom_bytes = decoding.choose_encoding(head, settings.encoding)
    if not encoding.startswith(("utf-16", "utf-32")):
        as_text = section.file.format != "text" or FileName.of(location.shown).extension in PROSE
        if decoding.looks_binary(head, named_as_text=as_text):
            raise BinaryFileError(
                f"{section.shown} holds binary data, not text; if its name misleads, pass --format "
                "or --encoding"
            )
    if encoding == "utf-8" and not bom_bytes and settings.encoding is None:
        spreadsheet = section.file.format in ("csv", "tsv")
        if line := decoding.code_page_line(head, spreadsheet=spreadsheet):
            raise CodePageError(f"{section.shown}, line {line}: {NOT_UTF8}")
    if section.span:
        blocks = read_span(location, section.span, whole_lines=True)
        head, bom_bytes = next(blocks, b""), 0 if section.span[0] else bom_bytes
    blocks = chain([head[bom_bytes:]], blocks)
    if encoding != "utf-8":
        blocks = map(decoding.to_bytes, codecs.iterdecode(blocks, encoding, decoding.MARK_BAD))
    if by_lines and not section.span and b"\n" not in head and b"\r" in head[:-1]:
        return (block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") for block in blocks)
    return blocks
