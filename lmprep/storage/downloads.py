"""A URL as a file that can seek. Every answer must be of the file that was listed."""

import functools
import os
import re
import sys
import tempfile
from collections.abc import Mapping
from typing import Any, BinaryIO, cast
from urllib.parse import urlsplit

from fsspec.asyn import sync
from fsspec.spec import AbstractBufferedFile

from lmprep.errors import LmprepError, require
from lmprep.storage.remote import (
    HTTP,
    RemoteObject,
    filesystem_of,
    protocol_of,
    redact,
    request,
    version_of,
)

_MIN_FETCH, _MAX_FETCH = 64 << 10, 16 << 20


def _changed(file: RemoteObject) -> LmprepError:
    return LmprepError(f"{redact(file.url)} changed while it was read; run this again")


def _confirm(file: RemoteObject, headers: Mapping[str, str], start: int) -> None:
    """Refuse an answer that is of another version or size, or that starts elsewhere."""
    headers = {name.lower(): value for name, value in headers.items()}
    part = re.fullmatch(r"bytes (\d+)-\d+/(.*)", headers.get("content-range", ""))
    first, size = part.groups() if part else ("0", headers.get("content-length", ""))
    versions = {each.strip('W/"') for each in (file.version, version_of(headers)) if each}
    if len(versions) > 1 or (size.isdecimal() and file.size not in (None, int(size))):
        raise _changed(file)
    if int(first) != start:
        raise LmprepError(f"the server of {redact(file.url)} sent the wrong range; download it")


def _refuse_web_page(url: str, headers: Mapping[str, str], start: bytes) -> None:
    is_page = "html" in headers.get("Content-Type", "").lower() and re.match(rb"\W*<", start)
    if is_page and not re.search(r"\.x?html?$", urlsplit(url).path.lower()):
        raise LmprepError(
            f"{redact(url)} answers with a web page, such as one to sign in, in place of the "
            "file; use a direct or signed link, or download the file first"
        )


def _http_stream(url: str, **headers: str) -> Any:
    # With a size, whichever, fsspec does not first ask the server for it.
    return filesystem_of(url).open(url, block_size=0, size=1, headers=headers)


def _http_range(file: RemoteObject, start: int, stop: int) -> bytes:
    with _http_stream(file.url, Range=f"bytes={start}-{stop - 1}") as stream:
        _confirm(file, stream.r.headers, start)
        data = bytes(stream.read())
        if not start:
            _refuse_web_page(file.url, stream.r.headers, data)
        return data


def _s3_range(file: RemoteObject, start: int, stop: int) -> bytes:
    s3 = filesystem_of(file.url)
    bucket, key, _ = s3.split_path(file.url)
    wanted = f"bytes={start}-{stop - 1}"
    answer = s3.call_s3("get_object", Bucket=bucket, Key=key, Range=wanted, **s3.req_kw)
    data = bytes(sync(s3.loop, answer["Body"].read))
    _confirm(file, answer["ResponseMetadata"]["HTTPHeaders"], start)
    return data


@functools.lru_cache(maxsize=64)
def _hub_link(hub: Any, url: str) -> tuple[str, dict[str, str]]:
    """Where the Hub redirects to, and the headers to send there. It rations such requests."""
    utils = require("huggingface_hub.utils", "hf")
    address, headers = hub.url(url), utils.build_hf_headers()
    link = str(utils.get_session().request("HEAD", address, headers=headers, timeout=60).url)
    return link, headers if urlsplit(link)[:2] == urlsplit(address)[:2] else {}


def _hub_range(file: RemoteObject, start: int, stop: int) -> bytes:
    session = require("huggingface_hub.utils", "hf").get_session()
    wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}

    def ask() -> Any:
        link, headers = _hub_link(filesystem_of(file.url), file.url)
        return session.get(link, headers=headers | wanted, timeout=60)

    if (answer := ask()).status_code in (400, 401, 403):  # a signed link expires
        _hub_link.cache_clear()
        answer = ask()
    answer.raise_for_status()
    _confirm(file._replace(version=None), answer.headers, start)  # the URL names a commit
    return bytes(answer.content)


def _other_range(file: RemoteObject, start: int, stop: int) -> bytes:
    filesystem = filesystem_of(file.url)
    data = bytes(filesystem.cat_file(file.url, start=start, end=stop))
    filesystem.invalidate_cache()
    if version_of(filesystem.info(file.url)) != file.version:
        raise _changed(file)
    return data


_RANGE_READERS = {"http": _http_range, "https": _http_range, "s3": _s3_range, "hf": _hub_range}


class _RangedFile(AbstractBufferedFile):
    """Fetches ranges, and reads further ahead for as long as it is read in order."""

    def __init__(self, file: RemoteObject, max_ahead: int) -> None:
        filesystem = filesystem_of(file.url)
        super().__init__(filesystem, redact(file.url), block_size=_MIN_FETCH, size=file.size or 0)
        self._file, self._max_ahead = file, max_ahead

    def _fetch_range(self, start: int, end: int) -> bytes:
        ahead = 2 * self.cache.blocksize if start == self.cache.end else _MIN_FETCH
        self.cache.blocksize = min(ahead, self._max_ahead)
        read_range = _RANGE_READERS.get(protocol_of(self._file.url), _other_range)
        pieces = []
        while start < end:  # a server may send less than it was asked for
            piece = request(self._file.url, functools.partial(read_range, self._file, start, end))
            if not piece:
                raise _changed(self._file)
            pieces.append(piece[: end - start])
            start += len(piece)
        return b"".join(pieces)


class _DownloadedFile(AbstractBufferedFile):
    """Downloads into a temporary file, as far as is needed."""

    def __init__(self, file: RemoteObject, shows_cuts: bool) -> None:
        filesystem = filesystem_of(file.url)
        super().__init__(filesystem, redact(file.url), cache_type="none", size=sys.maxsize)
        self._file, self._shows_cuts = file, shows_cuts
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self._stream: Any = None
        self._received, self._ended = 0, False

    def _check_answer(self, start: bytes) -> None:
        headers = self._stream.r.headers
        _refuse_web_page(self._file.url, headers, start)
        _confirm(self._file, headers, 0)
        marks_end = "Content-Length" in headers or "chunked" in headers.get("Transfer-Encoding", "")
        if not marks_end and self._file.size is None and not self._shows_cuts:
            raise LmprepError(
                f"the server of {self.path} gives no length, so a download that stops early "
                "would look whole; download the file, check it, and name the copy"
            )

    def _store(self, block: bytes) -> None:
        """A download that starts again must bring what the broken one brought."""
        self._copy.seek(self._received)
        earlier = self._copy.read(len(block) or 1)
        self._copy.seek(self._received)
        self._received += len(block)
        too_long = self._file.size is not None and self._received > self._file.size
        if too_long or not block.startswith(earlier):
            raise _changed(self._file)
        self._copy.write(block)

    def _receive(self, stop: int) -> None:
        if self._stream is None:
            self._stream, self._received = _http_stream(self._file.url), 0
        try:
            while self._received < stop and not self._ended:
                block = self._stream.read(_MIN_FETCH)
                if not self._received:
                    self._check_answer(block)
                if not block and self._received < (self._file.size or 0):
                    raise ConnectionError("the download stopped short")
                self._store(block)
                self._ended = not block
        except Exception:
            self._stream.close()
            self._stream = None
            raise

    def seek(self, loc: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            if not self._file.size:
                request(self._file.url, lambda: self._receive(sys.maxsize))
            self.size = self._file.size or self._received
        return int(super().seek(loc, whence))

    def _fetch_range(self, start: int, end: int) -> bytes:
        request(self._file.url, lambda: self._receive(end))
        self._copy.seek(start)
        return self._copy.read(min(end - start, self._received))

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._copy.close()
        super().close()


def _serves_ranges(file: RemoteObject) -> bool:
    """Without a version, nothing would show that two ranges are of the same contents."""
    if file.version is None or (file.size or 0) <= _MIN_FETCH:
        return False
    with _http_stream(file.url, Range="bytes=0-0") as stream:
        stream.read(1)
        return bool(stream.r.status == 206)


def open_url(file: RemoteObject, *, read_ahead: bool, shows_cuts: bool) -> BinaryIO:
    """`shows_cuts` is for a format whose reader notices that the end is missing."""
    if protocol_of(file.url) in HTTP and not request(file.url, lambda: _serves_ranges(file)):
        return cast(BinaryIO, _DownloadedFile(file, shows_cuts))
    return cast(BinaryIO, _RangedFile(file, _MAX_FETCH if read_ahead else _MIN_FETCH))
