"""The bytes of an input, local or remote, decompressed in bounded blocks."""

import bz2
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePath
from typing import Any, BinaryIO

from lmprep.errors import LmprepError
from lmprep.storage.downloads import open_url
from lmprep.storage.remote import RemoteObject

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_BYTES = 256 << 10
COMPRESSIONS = {
    "zst": "zstd",
    "zstd": "zstd",
    "gz": "gzip",
    "gzip": "gzip",
    "bz2": "bzip2",
    "xz": "xz",
}

_MAGIC = re.compile(
    rb"(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<gzip>\x1f\x8b)|"
    rb"(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\x00)"
)
_OPENERS: dict[str, Any] = {
    # `zstd --long=31` needs a larger window than is allowed by default.
    "zstd": partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}),
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
}


@dataclass(frozen=True, slots=True)
class Location:
    address: str = field(repr=False)  # an absolute path, or a URL that may hold credentials
    shown: str
    size: int | None
    version: str | None = None  # what a server says of the contents, such as an ETag

    @property
    def is_local(self) -> bool:
        return self.address.startswith("/")

    def open(self, *, read_ahead: bool = True) -> BinaryIO:
        if self.is_local:
            return open(self.address, "rb")  # noqa: PTH123 (pathlib is slow for many small files)
        extension = PurePath(self.shown).suffix[1:].lower()
        return open_url(
            RemoteObject(self.address, self.size, self.version),
            read_ahead=read_ahead,
            shows_cuts=extension in (*COMPRESSIONS, "parquet", "tar", "tgz", "zip"),
        )


def compression_of(start: bytes) -> str | None:
    """The compression that a file's first 10 bytes announce."""
    match = _MAGIC.match(start)
    return match.lastgroup if match else None


def read_blocks(location: Location) -> Generator[bytes]:
    """The decompressed contents, in blocks that are never empty."""
    with location.open() as file:
        compression = compression_of(file.read(10))
        empty = not file.tell()
        file.seek(0)
        promised = COMPRESSIONS.get(PurePath(location.shown).suffix[1:].lower())
        if compression is None and promised:
            if empty:
                raise LmprepError(f"{location.shown} is truncated to 0 bytes; fetch it again")
            raise LmprepError(
                f"{location.shown} is damaged, or is not the {promised} data that its name says; "
                "fetch it again, or rename it"
            )
        if compression is None:
            yield from iter(lambda: file.read(BLOCK_BYTES), b"")
        else:
            yield from _decompress(file, compression, location.shown)


def _decompress(file: BinaryIO, compression: str, shown: str) -> Iterator[bytes]:
    try:
        with _OPENERS[compression](file) as stream:
            yield from iter(lambda: stream.read(BLOCK_BYTES), b"")
    except EOFError:
        raise LmprepError(
            f"{shown} is truncated: its {compression} stream stops short; fetch it again"
        ) from None
    except (OSError, lzma.LZMAError, zlib.error, zstd.ZstdError) as error:
        raise LmprepError(f"{shown} is damaged ({compression}: {error}); fetch it again") from None


def line_start(file: BinaryIO, offset: int) -> int:
    """Where the first line that starts at or after `offset` starts; else the file's size."""
    if offset == 0:
        return 0
    file.seek(offset - 1)
    while block := file.read(1 << 16):
        if (found := block.find(b"\n")) >= 0:
            return file.tell() - len(block) + found + 1
    return file.seek(0, 2)


def read_span(location: Location, span: tuple[int, int], *, whole_lines: bool) -> Iterator[bytes]:
    """A byte range of an uncompressed file, or the lines that start in that range."""
    with location.open() as file:
        start, stop = (line_start(file, offset) for offset in span) if whole_lines else span
        file.seek(start)
        while block := file.read(min(BLOCK_BYTES, stop - file.tell())):
            yield block
