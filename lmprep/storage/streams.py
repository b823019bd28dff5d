"""The bytes of an input, local or remote, decompressed in bounded blocks."""

import bz2
import gzip
import lzma
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePath
from typing import Any, BinaryIO

from lmprep.errors import LmprepError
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
MAX_EXPANSION, FREE_EXPANSION_BYTES = 200, 256 << 20  # of an archive: the larger of the two holds

_DAMAGE = (
    OSError,
    lzma.LZMAError,
    zlib.error,
    zstd.ZstdError,
    tarfile.TarError,
    zipfile.BadZipFile,
)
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
    # An absolute path, or a URL that may hold credentials. A member of an archive has none.
    address: str = field(repr=False)
    shown: str
    size: int | None
    version: str | None = None  # what a server says of the contents, such as an ETag
    inside: str = ""  # of an archive, only these members: a name, a folder or a glob
    max_unpacked: int | None = None  # bytes; for a member of an archive

    @property
    def is_local(self) -> bool:
        return self.address.startswith("/")

    def open(self, *, read_ahead: bool = True) -> BinaryIO:
        if self.is_local:
            return open(self.address, "rb")  # noqa: PTH123 (pathlib is slow for many small files)
        from lmprep.storage.downloads import open_url  # loads fsspec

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


def refuse_lfs_pointer(start: bytes, shown: str) -> None:
    if start.startswith(b"version https://git-lfs.github.com/spec/"):
        raise LmprepError(f"{shown} is a Git LFS pointer; run `git lfs pull` to fetch it")


def expands_too_far(shown: str) -> LmprepError:
    return LmprepError(
        f"{shown} expands past the limit for an archive, {MAX_EXPANSION} times its size or "
        f"{FREE_EXPANSION_BYTES >> 20} MiB; if you trust it, unpack it first"
    )


@contextmanager
def naming_damage(shown: str) -> Iterator[None]:
    """The errors of the libraries that unpack name no file."""
    try:
        yield
    except EOFError:
        raise LmprepError(f"{shown} is truncated: it stops short; fetch it again") from None
    except _DAMAGE as error:
        if reason := getattr(error, "strerror", None):
            raise LmprepError(f"cannot read {shown} ({reason})") from None
        raise LmprepError(f"{shown} is truncated or damaged ({error}); fetch it again") from None


@contextmanager
def open_decompressed(location: Location) -> Iterator[BinaryIO]:
    """It can seek; but if it is compressed, a seek backwards reads again from the start."""
    with naming_damage(location.shown), location.open() as file:
        start = file.read(64)
        file.seek(0)
        refuse_lfs_pointer(start, location.shown)
        if compression := compression_of(start):
            with _OPENERS[compression](file) as stream:
                yield stream
        elif promised := COMPRESSIONS.get(PurePath(location.shown).suffix[1:].lower()):
            if not start:
                raise EOFError
            raise LmprepError(
                f"{location.shown} is damaged, or is not the {promised} data that its name says; "
                "fetch it again, or rename it"
            )
        else:
            yield file


def read_blocks(location: Location) -> Generator[bytes]:
    """The decompressed contents, in blocks that are never empty."""
    with open_decompressed(location) as stream:
        while block := stream.read(BLOCK_BYTES):
            if location.max_unpacked is not None and stream.tell() > location.max_unpacked:
                raise expands_too_far(location.shown)
            yield block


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
