"""The members of a tar or zip file, read where they are. A member's name is never a path."""

import io
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, BinaryIO, NamedTuple

from lmprep.errors import LmprepError
from lmprep.storage.streams import (
    BLOCK_BYTES,
    FREE_EXPANSION_BYTES,
    MAX_EXPANSION,
    Location,
    expands_too_far,
    open_decompressed,
)

MAX_MEMBERS = 500_000
_ENTRY_BYTES = 2048  # what a member counts for besides its contents, as listing it takes time
_SMALL_BYTES = 4 << 20
_MAX_READ_BYTES = 16 << 20


class Entry(NamedTuple):
    name: str
    size: int
    open: Callable[[], Any] | None  # None for a link or a device


@dataclass(frozen=True, slots=True, kw_only=True)
class Member(Location):
    opener: Callable[[], BinaryIO]

    def open(self, *, read_ahead: bool = True) -> BinaryIO:
        return self.opener()


class _TarStream:
    """What `tarfile` reads. It would hold a header of any size, and take damage for the end."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.seek, self.tell = stream, stream.seek, stream.tell
        self.seekable, self.is_at_end_mark = stream.seekable, False

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_READ_BYTES:
            raise tarfile.ReadError(f"a header of {size:,} bytes")
        data = self._stream.read(size)
        self.is_at_end_mark = data == bytes(tarfile.BLOCKSIZE)
        return data


def _tar_entries(stream: BinaryIO, shown: str, limit: int) -> Iterator[Entry]:
    watched: Any = _TarStream(stream)
    archive = tarfile.TarFile(fileobj=watched, encoding="utf-8")
    for count, info in enumerate(archive):
        if max(archive.offset, count * _ENTRY_BYTES) > limit:
            raise expands_too_far(shown)
        if not info.isdir():
            opener = partial(archive.extractfile, info) if info.isfile() else None
            yield Entry(info.name, info.size, opener)
    if not watched.is_at_end_mark:
        raise tarfile.ReadError("it has no end mark")
    while block := stream.read(BLOCK_BYTES):  # which also checks the compression's checksum
        if block.strip(b"\0"):
            raise tarfile.ReadError("data follows its end mark")
        if stream.tell() > limit:
            raise expands_too_far(shown)


def _zip_entries(stream: BinaryIO, shown: str, limit: int) -> Iterator[Entry]:
    archive = zipfile.ZipFile(stream)
    for info in sorted(archive.infolist(), key=lambda info: info.filename):
        # `zipfile` puts no bound on what a piece of bzip2 or LZMA expands to.
        is_plain = info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if info.flag_bits & 1 or not is_plain:
            raise LmprepError(
                f"{shown} is encrypted, or not compressed by Deflate; unpack it first"
            )
        if not (name := info.filename.replace("\\", "/")).endswith("/"):
            is_link = stat.S_ISLNK(info.external_attr >> 16)
            yield Entry(name, info.file_size, None if is_link else partial(archive.open, info))


def _limit(location: Location) -> int:
    return location.max_unpacked or max(FREE_EXPANSION_BYTES, MAX_EXPANSION * (location.size or 0))


def entries(stream: BinaryIO, location: Location, format: str) -> Iterator[Entry]:
    """The files, by plain relative names: a tar's in stored order, and a zip's sorted."""
    lister, limit, total = _zip_entries if format == "zip" else _tar_entries, _limit(location), 0
    for count, entry in enumerate(lister(stream, location.shown, limit), 1):
        total += entry.size + _ENTRY_BYTES
        if total > limit:
            raise expands_too_far(location.shown)
        if count > MAX_MEMBERS:
            raise LmprepError(
                f"{location.shown} is over the limit of {MAX_MEMBERS:,} members; make several of it"
            )
        name = entry.name.encode(errors="surrogateescape").decode(errors="backslashreplace")
        steps = [step for step in name.split("/") if step not in ("", ".", "..")]
        yield entry._replace(name="/".join(steps) or "_")


@contextmanager
def open_members(location: Location, format: str) -> Iterator[dict[str, Member | None]]:
    """The members by name, to be read in this order. None stands for a link or a device."""

    @lru_cache(maxsize=1)  # to open a member of a compressed tar again would start the tar again
    def contents(opener: Callable[[], BinaryIO]) -> bytes:
        with opener() as file:
            return file.read()

    def open_small(opener: Callable[[], BinaryIO]) -> BinaryIO:
        return io.BytesIO(contents(opener))

    with open_decompressed(location) as stream:
        found = list(entries(stream, location, format))
        # A member may itself be compressed, so each gets its share of the limit.
        share = _limit(location) / (sum(entry.size for entry in found) or 1)
        members: dict[str, Member | None] = {}
        for entry in found:
            shown = f"{location.shown}/{entry.name}"
            if entry.name in members:
                raise LmprepError(f"{shown} is in its archive twice; unpack that, and keep one")
            members[entry.name] = None
            if entry.open:
                opener = (
                    partial(open_small, entry.open) if entry.size <= _SMALL_BYTES else entry.open
                )
                most = int(share * entry.size) + 1
                members[entry.name] = Member(
                    "", shown, entry.size, max_unpacked=most, opener=opener
                )
        yield members
