"""What all readers share: the file or range to read, and its contents as UTF-8."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from lmprep.errors import LmprepError
from lmprep.prep.corpus import Format, KeptField, ReadSettings
from lmprep.prep.field_types import common_type, type_name, type_named
from lmprep.prep.file_names import PROSE, FileName
from lmprep.prep.readers import decoding
from lmprep.prep.readers.fields import Value, value_at
from lmprep.storage.streams import Location, read_blocks, read_span

SAMPLE_RECORDS = 1000  # how many records are searched for the text field
_CONTROLS = bytes(set(range(32)) - set(b"\b\t\n\v\f\r\x1a\x1b"))


class BinaryFileError(LmprepError):
    """Fatal for a file that the user named; one found in a folder is passed over."""


class WiderTypeError(LmprepError):
    """A source must be read again, with `field` in the type that one of its values needs."""

    def __init__(self, message: str, source: str, field: KeptField) -> None:
        super().__init__(message)
        self.source, self.field = source, field

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.source, self.field)


class Asked(NamedTuple):
    """What the command says of a file that matters only once it is opened."""

    format: Format | None = None  # --format and --ignore, for the members of an archive
    ignore: tuple[str, ...] = ()
    for_training: bool = False  # so that no member may be named like a held-out split
    assumed_text: bool = False  # neither --format nor --text-mode file was written


@dataclass(frozen=True, slots=True)
class InputFile:
    label: str  # SOURCE/path, as origins give it
    location: Location
    format: Format
    held_out: bool = False
    named: bool = False  # by the user, as against found in a folder
    asked: Asked = Asked()  # noqa: RUF009 (immutable)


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
    columns: Mapping[str, pa.Array] = {}  # one for each of the settings' `read_fields`


def kept_column(section: FileSection, field: KeptField, values: list[Any] | pa.Array) -> pa.Array:
    """`values` in the field's type. Numbers are never turned into text, nor text into numbers."""

    def message(cause: object) -> str:
        kept_as = "" if field.type == "null" else f" as {field.type}, its type in other records"
        return (
            f"the field {field.path!r} of {section.shown} cannot be kept{kept_as} ({cause}); "
            "a field needs one plain type in all the records of a source"
        )

    try:
        found = values if isinstance(values, pa.Array) else pa.array(values)
        if found.null_count == len(found):
            return pa.nulls(len(found), type_named(field.type))
        if (type := common_type(field.type, type_name(found.type))) != field.type:
            source = section.file.label.partition("/")[0]
            raise WiderTypeError(message(f"it holds {type}"), source, field.changed(type=type))
        found = found.dictionary_decode() if pa.types.is_dictionary(found.type) else found
        found.validate(full=True)
        return found.cast(type_named(type))
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError) as error:
        raise LmprepError(message(error)) from None


def kept_columns(
    section: FileSection, settings: ReadSettings, records: list[Any]
) -> dict[str, pa.Array]:
    return {
        name: kept_column(section, field, [value_at(record, field.path) for record in records])
        for name, field in settings.read_fields.items()
    }


def _refuse_binary(section: FileSection, head: bytes) -> None:
    """As in Git, a NUL near the start means binary; but a name like a.txt allows a few."""
    head = head[:8192]
    named_as_text = section.file.format != "text" or FileName.of(section.shown).extension in PROSE
    mostly_controls = len(head.translate(None, _CONTROLS)) < 0.6 * len(head)
    if mostly_controls or (b"\0" in head and not named_as_text):
        raise (LmprepError if named_as_text else BinaryFileError)(
            f"{section.shown} holds binary data, or UTF-16 without a BOM; pass --format, or "
            "--encoding utf-16-le or utf-16-be"
        )


def utf8_blocks(
    section: FileSection, settings: ReadSettings, *, by_lines: bool = False
) -> Iterator[bytes]:
    """The section's text without a BOM. With `by_lines`, a file that has only CRs gets LFs."""
    location = section.file.location
    blocks: Iterator[bytes] = read_blocks(location)
    head = next(blocks, b"")
    encoding, bom_bytes = decoding.choose_encoding(head, settings.encoding)
    blocks = decoding.to_utf8(chain([head[bom_bytes:]], blocks), encoding, section.shown)
    head = next(blocks, b"")
    _refuse_binary(section, head)
    if section.span:
        blocks = read_span(location, section.span, whole_lines=True)
        head = next(blocks, b"")[0 if section.span[0] else bom_bytes :]
    blocks = decoding.limit_blank_lines(chain([head], blocks), section.shown)
    if by_lines and not section.span and b"\n" not in head and b"\r" in head[:-1]:
        return (block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") for block in blocks)
    return blocks
