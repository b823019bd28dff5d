"""What all readers share: the file or range to read, and its contents as UTF-8."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from lmprep.errors import LmprepError
from lmprep.prep.corpus import Format, Settings
from lmprep.prep.formats import PROSE, Name
from lmprep.prep.readers import decoding
from lmprep.prep.readers.fields import Value
from lmprep.storage.streams import Location, read_blocks, read_span

if TYPE_CHECKING:
    import pyarrow as pa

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
class Piece:
    """A whole file, or the lines or row groups that start within a range of its bytes."""

    file: InputFile
    span: tuple[int, int] | None = None
    first_row: int = 0
    first_line: int = 1

    @property
    def shown(self) -> str:
        return self.file.location.shown


class Records(NamedTuple):
    """Consecutive records. An array is of large_binary."""

    first_row: int
    values: "list[Value] | pa.Array"
    size: int  # in bytes, roughly


def utf8_blocks(piece: Piece, settings: Settings, *, by_lines: bool = False) -> Iterator[bytes]:
    """The piece's text without a BOM. With `by_lines`, a file that has only CRs gets LFs."""
    location = piece.file.location
    blocks: Iterator[bytes] = read_blocks(location)
    head = next(blocks, b"")
    encoding, bom_bytes = decoding.choose_encoding(head, settings.encoding)
    if not encoding.startswith(("utf-16", "utf-32")):
        as_text = piece.file.format != "text" or Name.of(location.shown).extension in PROSE
        if decoding.looks_binary(head, named_as_text=as_text):
            raise BinaryFileError(
                f"{piece.shown} holds binary data, not text; if its name misleads, pass --format "
                "or --encoding"
            )
    if encoding == "utf-8" and not bom_bytes and settings.encoding is None:
        spreadsheet = piece.file.format in ("csv", "tsv")
        if line := decoding.code_page_line(head, spreadsheet=spreadsheet):
            raise CodePageError(f"{piece.shown}, line {line}: {NOT_UTF8}")
    if piece.span:
        blocks = read_span(location, piece.span, whole_lines=True)
        head, bom_bytes = next(blocks, b""), 0 if piece.span[0] else bom_bytes
    blocks = chain([head[bom_bytes:]], blocks)
    if encoding != "utf-8":
        blocks = decoding.transcode(blocks, encoding)
    if by_lines and not piece.span and b"\n" not in head and b"\r" in head[:-1]:
        return (block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") for block in blocks)
    return blocks
