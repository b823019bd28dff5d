"""WET, the text of a web crawl as Common Crawl publishes it: a document per page."""

from collections.abc import Iterator
from typing import Any

from lmprep.errors import LmprepError
from lmprep.prep.corpus import ReadSettings
from lmprep.prep.readers import decoding
from lmprep.prep.readers.base import FileSection, RawBatch, kept_columns
from lmprep.prep.readers.fields import Fault, Value
from lmprep.storage.streams import read_blocks

_MAX_HEADER_BYTES = 1 << 20
_FIELDS = {
    "url": "WARC-Target-URI",
    "date": "WARC-Date",
    "id": "WARC-Record-ID",
    "language": "WARC-Identified-Content-Language",
}


class _Feed:
    """The bytes that warcio reads. It would hold a header of any length."""

    def __init__(self, section: FileSection) -> None:
        self._blocks, self._shown = read_blocks(section.file.location), section.shown
        self.allowed = _MAX_HEADER_BYTES

    def read(self, size: int) -> bytes:
        if self.allowed < 0:
            raise LmprepError(f"{self._shown} is damaged: a record's header is over 1 MiB")
        block = next(self._blocks, b"")
        self.allowed -= len(block)
        return block


def _damaged(section: FileSection, row: int) -> LmprepError:
    return LmprepError(
        f"{section.shown} is truncated, damaged or not WET, near row {row}; fetch it again"
    )


def _pages(section: FileSection) -> Iterator[tuple[Any, bytes]]:
    """Each page's headers and text. warcio itself only warns of a record of the wrong length."""
    from warcio.archiveiterator import WARCIterator  # slow to load, as it loads fsspec
    from warcio.exceptions import ArchiveLoadFailed

    feed, row = _Feed(section), 0
    records = WARCIterator(feed, no_record_parse=True)
    try:
        for record in records:
            if record.rec_type in ("response", "request"):
                raise LmprepError(
                    f"{section.shown} holds web pages as they were sent, not their text; use the "
                    "crawl's WET files, or extract the text first"
                )
            if not record.rec_headers.get("Content-Length", "").isdecimal():
                raise _damaged(section, row)
            if record.length > decoding.MAX_DOCUMENT_BYTES:
                raise decoding.too_large(f"{section.shown}, row {row},", "remove that record")
            feed.allowed = record.length + _MAX_HEADER_BYTES
            text = record.raw_stream.read()
            records.read_to_end()
            if len(text) != record.length or records.err_count:
                raise _damaged(section, row)
            if record.rec_type not in ("warcinfo", "metadata"):
                yield record.rec_headers, text
                row += 1
    except ArchiveLoadFailed:
        raise _damaged(section, row) from None


def field_names(section: FileSection, settings: ReadSettings) -> list[str]:
    return list(_FIELDS)


def read(section: FileSection, settings: ReadSettings) -> Iterator[RawBatch]:
    for row, (headers, text) in enumerate(_pages(section)):
        value: Value = text
        if isinstance(decoding.checked(text, 1), Fault):
            value = Fault("malformed", "the text is not valid UTF-8", f"row {row}")
        fields = {name: headers.get(header) for name, header in _FIELDS.items()}
        yield RawBatch(row, [value], len(text), kept_columns(section, settings, [fields]))
