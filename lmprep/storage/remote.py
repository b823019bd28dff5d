"""Inputs behind URLs, through fsspec: temporary errors are retried, and secrets never shown."""

import functools
import glob
import os
import re
import socket
import sys
import tempfile
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple, cast
from urllib.parse import unquote, urlsplit

import fsspec
import tenacity
from fsspec.spec import AbstractBufferedFile
from fsspec.utils import glob_translate

from lmprep.errors import LmprepError, require
from lmprep.storage.retry import Result, causes, http_status, is_temporary_status, retry

_HTTP = ("http", "https")
_EXTRAS = {
    "s3": ("s3fs", "s3"),
    "hf": ("huggingface_hub", "hf"),
    "http": ("aiohttp", "http"),
    "https": ("aiohttp", "http"),
}
_CREDENTIAL_HINTS = {
    "s3": "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, or for a public bucket "
    "FSSPEC_S3_ANON=true",
    "hf": "check the name, and for a private or gated data set run `hf auth login` or set HF_TOKEN",
}
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")
_MIN_FETCH, _MAX_FETCH = 64 << 10, 16 << 20
_PAUSE = tenacity.wait_exponential(multiplier=0.25, max=15)


class RemoteObject(NamedTuple):
    url: str
    size: int | None
    version: str | None


def is_url(path: str) -> bool:
    return bool(re.match(r"(?!file:)[a-zA-Z][a-zA-Z0-9+.-]+://", path))


def redact(text: str) -> str:
    """`text` without the passwords and signed queries of its URLs."""
    text = re.sub(r"(?<=://)[^/\s]*@|(?<=s3://)[^/:\s]+:\S*@", "", text)
    return re.sub(r"(https?://[^\s?#]*)[?#]\S*", r"\1", text)


def _protocol(url: str) -> str:
    return url.partition("://")[0].lower()


def _filesystem(url: str) -> Any:
    settings = [item for item in os.environ.items() if item[0].startswith(("AWS_", "HF_"))]
    return _connect(_protocol(url), tuple(sorted(settings)))


@functools.cache
def _connect(protocol: str, environment: tuple[tuple[str, str], ...]) -> Any:
    """One client for as long as the `environment` that configures it stays the same."""
    options: dict[str, Any] = {"skip_instance_cache": True}
    library = require(*_EXTRAS[protocol]) if protocol in _EXTRAS else None
    if library and protocol in _HTTP:
        timeout = library.ClientTimeout(total=None, sock_connect=30, sock_read=60)
        # Sizes and ranges must be those of the stored bytes.
        plain = {"headers": {"Accept-Encoding": "identity"}, "auto_decompress": False}
        client = {"timeout": timeout, "trust_env": True, **plain}
        options |= {"client_kwargs": client, "simple_links": False, "encoded": True}
    elif protocol == "hf":
        options["endpoint"] = dict(environment).get("HF_ENDPOINT")
    try:
        return fsspec.filesystem(protocol, **options)
    except (ImportError, ValueError) as error:
        raise LmprepError(
            f"cannot read {protocol}:// URLs ({error}); use s3://, https:// or hf://"
        ) from None


def _is_temporary(error: Exception) -> bool:
    if status := http_status(error):
        return is_temporary_status(status)
    # Each library has its own classes for a broken connection, and may not be installed.
    kinds = " ".join(kind.__name__ for cause in causes(error) for kind in type(cause).__mro__)
    if re.search("Certificate|DNS|gaierror", kinds):
        return any(getattr(cause, "errno", None) == socket.EAI_AGAIN for cause in causes(error))
    return bool(re.search("Connect|Timeout|Payload|Transport|Incomplete|HTTPClientError", kinds))


def _describe(url: str, error: Exception) -> str:
    if status := http_status(error):
        return f"cannot read {redact(url)} (HTTP {status})"
    *_, root = causes(error)
    text = redact(f"{type(root).__name__}: {root}".splitlines()[0])
    parts = urlsplit(url)
    for secret in (parts.query, parts.password, *map(os.environ.get, _SECRET_VARIABLES)):
        text = text.replace(secret, "...") if secret and len(secret) > 3 else text
    return f"cannot read {redact(url)} ({text})"


def _fix(url: str, error: Exception) -> str:
    status = http_status(error)
    missing = status == 404 or (status is None and isinstance(error, FileNotFoundError))
    if missing and _protocol(url) != "hf":
        return "check the URL"
    return _CREDENTIAL_HINTS.get(_protocol(url), "check the URL and your access to it")


def _request(url: str, action: Callable[[], Result], *, at_most: float = float("inf")) -> Result:
    """The result of `action`, which asks the server of `url`; or an error that is fit to show."""
    try:
        seconds = min(float(os.environ.get("LMPREP_RETRY_SECONDS", 300)), at_most)
    except ValueError:
        raise LmprepError("LMPREP_RETRY_SECONDS must be a number, such as 300") from None
    describe = functools.partial(_describe, url)
    try:
        return retry(
            action, is_temporary=_is_temporary, describe=describe, pause=_PAUSE, seconds=seconds
        )
    except LmprepError:
        raise
    except Exception as error:
        if not _is_temporary(error):
            raise LmprepError(f"{describe(error)}; {_fix(url, error)}") from None
        raise LmprepError(
            f"{describe(error)}, after retrying for {seconds:g} s; once the server answers, "
            "run the same command again: finished work is kept"
        ) from None


def _object(url: str, info: dict[str, Any]) -> RemoteObject:
    keys = ("ETag", "etag", "blob_id", "md5Hash", "Digest", "Last-Modified", "mtime")
    version = next((str(info[key]) for key in keys if info.get(key)), None)
    return RemoteObject(url, info.get("size"), version)


def list_objects(url: str) -> tuple[str, bool, dict[str, RemoteObject]]:
    """The folder that `url` is or lies in; whether it is one file; and the files, by path."""
    if _protocol(url) == "s3" and re.match(r"s3://[^/:]+:.*@", url):
        raise LmprepError(f"take the credentials out of {redact(url)}; {_CREDENTIAL_HINTS['s3']}")
    lister = _list_http if _protocol(url) in _HTTP else _list_store
    # A mistyped host should not take minutes to be reported.
    root, is_file, objects = _request(url, lambda: lister(url), at_most=30)
    if not objects:
        raise LmprepError(f"there is no file at {redact(url)}; check the URL")
    return root, is_file, objects


def _split_glob(url: str) -> tuple[str, re.Pattern[str] | None]:
    """The folder before the first wildcard, and what paths below it must match."""
    parts = url.rstrip("/").split("/")
    fixed = next((n for n, part in enumerate(parts) if n > 2 and glob.has_magic(part)), None)
    if fixed is None:
        return url.rstrip("/"), None
    pattern = "/".join(parts[fixed:])
    either = f"(?:{glob_translate(pattern)})|(?:{glob_translate(pattern + '/**')})"
    return "/".join(parts[:fixed]), re.compile(either)


def _list_store(url: str) -> tuple[str, bool, dict[str, RemoteObject]]:
    filesystem = _filesystem(url)
    filesystem.invalidate_cache()
    root, pattern = _split_glob(url)
    info = filesystem.info(root)
    if info["type"] == "file" and not url.endswith("/"):
        folder, _, name = root.rpartition("/")
        return folder, True, {name: _object(root, info)}
    prefix = info["name"].rstrip("/") + "/"
    found = {
        path.removeprefix(prefix): info
        for path, info in filesystem.find(root, detail=True).items()
        if info["type"] == "file" and not path.endswith("/")
    }
    wanted = [path for path in found if pattern is None or pattern.match(path)]
    return root, False, {path: _object(f"{root}/{path}", found[path]) for path in wanted}


def _list_http(url: str) -> tuple[str, bool, dict[str, RemoteObject]]:
    """One file; or, for a URL that ends in "/" or holds a "*", what its index pages link to."""
    from yarl import URL

    filesystem, address = _filesystem(url), url.partition("?")[0]
    if "*" not in address and not address.endswith("/"):
        url = url if "%" in url else str(URL(url))
        info = filesystem.info(url)
        folder, _, name = address.rpartition("/")
        if not str(info.get("url", "")).endswith("/"):
            return folder, True, {unquote(name): _object(url, info)}
    filesystem.invalidate_cache()
    root, pattern = _split_glob(address)
    objects, pages = {}, [root + "/"]
    for page in pages:
        for link in sorted(set(filesystem.ls(page, detail=False))):
            below = unquote(link.removeprefix(root + "/"))
            if not link.startswith(page) or link in pages or re.search(r"[?#]|\.\./|://", below):
                continue
            if link.endswith("/"):
                pages.append(link)
            elif pattern is None or pattern.match(below):
                objects[below] = _object(link, filesystem.info(link))
    return root, False, objects


class _RangedFile(AbstractBufferedFile):
    """Fetches ranges, and reads further ahead for as long as it is read in order."""

    def __init__(self, url: str, size: int | None, max_ahead: int) -> None:
        super().__init__(_filesystem(url), redact(url), block_size=_MIN_FETCH, size=size or 0)
        self._url, self._max_ahead = url, max_ahead

    def _fetch_range(self, start: int, end: int) -> bytes:
        ahead = 2 * self.cache.blocksize if start == self.cache.end else _MIN_FETCH
        self.cache.blocksize = min(ahead, self._max_ahead)
        data = _request(self._url, lambda: self._get_range(start, end))
        if len(data) != end - start:
            raise LmprepError(f"{self.path} changed while it was read; run this again")
        return data

    def _get_range(self, start: int, stop: int) -> bytes:
        if _protocol(self._url) != "hf":
            return bytes(self.fs.cat_file(self._url, start=start, end=stop))
        with self.fs.open(self._url, cache_type="none") as file:  # or it reads 5 MB ahead
            file.seek(start)
            return bytes(file.read(stop - start))


class _DownloadedFile(AbstractBufferedFile):
    """For a server that ignores ranges: downloads into a temporary file, as far as is needed."""

    def __init__(self, url: str, size: int | None) -> None:
        super().__init__(_filesystem(url), redact(url), cache_type="none", size=sys.maxsize)
        self._url, self._stated_size = url, size or 0
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self._stream: Any = None
        self._received, self._ended = 0, False

    def _receive(self, stop: int) -> None:
        if self._stream is None:
            self._stream, self._received = self.fs.open(self._url, block_size=0), 0
        try:
            while self._received < stop and not self._ended:
                block = self._stream.read(_MIN_FETCH)
                if not block and self._received < self._stated_size:
                    raise ConnectionError("the download stopped short")
                self._copy.seek(self._received)
                self._received += self._copy.write(block)
                self._ended = not block
        except Exception:
            self._stream = None
            raise

    def seek(self, loc: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            if not self._stated_size:
                _request(self._url, lambda: self._receive(sys.maxsize))
            self.size = self._stated_size or self._received
        return int(super().seek(loc, whence))

    def _fetch_range(self, start: int, end: int) -> bytes:
        _request(self._url, lambda: self._receive(end))
        self._copy.seek(start)
        return self._copy.read(min(end - start, self._received))

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._copy.close()
        super().close()


def _serves_ranges(url: str) -> bool:
    with _filesystem(url).open(url, block_size=0, headers={"Range": "bytes=0-0"}) as stream:
        stream.read(1)
        return bool(stream.r.status == 206)


def open_url(url: str, size: int | None, *, read_ahead: bool) -> BinaryIO:
    by_range = _protocol(url) not in _HTTP or (
        size is not None and size > _MIN_FETCH and _request(url, lambda: _serves_ranges(url))
    )
    ahead = _MAX_FETCH if read_ahead else _MIN_FETCH
    return cast(BinaryIO, _RangedFile(url, size, ahead) if by_range else _DownloadedFile(url, size))
