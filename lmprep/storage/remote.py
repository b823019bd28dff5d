"""Inputs behind URLs, through fsspec: passing errors are retried, and secrets never shown."""

import functools
import glob
import io
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple, TypeVar, cast
from urllib.parse import unquote, urlsplit

from lmprep.errors import LmprepError, require
from lmprep.progress import warn

Result = TypeVar("Result")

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
    import fsspec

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


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error of aiohttp, botocore or huggingface_hub."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(cause, "status", None) or getattr(response, "status_code", None)
        if isinstance(status, int):
            return status
    return None


def _is_passing(error: BaseException) -> bool:
    status = _status(error)
    if status is not None and status >= 400:
        return status in (408, 429) or status >= 500
    # Each library has its own classes for a broken connection, and may not be installed.
    kinds = " ".join(kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__)
    if re.search("Certificate|DNS|gaierror", kinds):
        return "Temporary failure" in " ".join(map(str, _causes(error)))
    return bool(re.search("Connect|Timeout|Payload|Transport|Incomplete|HTTPClientError", kinds))


def _describe(error: BaseException, url: str) -> str:
    if (status := _status(error)) is not None and status >= 400:
        return f"HTTP {status}"
    *_, root = _causes(error)
    text = redact(f"{type(root).__name__}: {root}".splitlines()[0])
    parts = urlsplit(url)
    for secret in (parts.query, parts.password, *map(os.environ.get, _SECRET_VARIABLES)):
        text = text.replace(secret, "...") if secret and len(secret) > 3 else text
    return text


def _retrying(url: str, action: Callable[[], Result], *, at_most: float = float("inf")) -> Result:
    try:
        patience = min(float(os.environ.get("LMPREP_RETRY_SECONDS", 300)), at_most)
    except ValueError:
        raise LmprepError("LMPREP_RETRY_SECONDS must be a number, such as 300") from None
    deadline, pause = None, 0.25
    while True:
        try:
            return action()
        except LmprepError:
            raise
        except Exception as error:
            problem = f"cannot read {redact(url)} ({_describe(error, url)})"
            if not _is_passing(error):
                missing = _status(error) == 404 or (
                    isinstance(error, FileNotFoundError) and _status(error) is None
                )
                hint = _CREDENTIAL_HINTS.get(_protocol(url), "check the URL and your access to it")
                fix = "check the URL" if missing and _protocol(url) != "hf" else hint
                raise LmprepError(f"{problem}; {fix}") from None
        deadline = deadline or time.monotonic() + patience
        if time.monotonic() + pause > deadline:
            raise LmprepError(
                f"{problem}, after retrying for {patience:g} s; once the server answers, "
                "run the same command again: finished work is kept"
            )
        warn(f"{problem}; trying again in {pause:g} s")
        time.sleep(pause)
        pause = min(2 * pause, 15)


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
    root, is_file, objects = _retrying(url, lambda: lister(url), at_most=30)
    if not objects:
        raise LmprepError(f"there is no file at {redact(url)}; check the URL")
    return root, is_file, objects


def _split_glob(url: str) -> tuple[str, re.Pattern[str] | None]:
    """The folder before the first wildcard, and what paths below it must match."""
    from fsspec.utils import glob_translate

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


class _RemoteFile(io.RawIOBase):
    """A seekable file that fetches ranges, in larger steps for as long as it is read in order."""

    def __init__(self, url: str, size: int | None, max_step: int = _MIN_FETCH) -> None:
        self._url, self._size, self._position, self._max_step = url, size, 0, max_step
        self._held, self._held_from, self._step = b"", 0, _MIN_FETCH

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (self._end() if whence == 2 else self._position * whence)
        return self._position

    def _end(self) -> int:
        return self._size or 0

    def read(self, size: int = -1) -> bytes:
        size = self._end() - self._position if size < 0 else size
        start = self._position - self._held_from
        data = self._held[start : start + size] if start >= 0 else b""
        if len(data) < size:
            in_order = self._position + len(data) == self._held_from + len(self._held)
            self._step = min(2 * self._step, self._max_step) if in_order else _MIN_FETCH
            fetched = self._fetch(self._position + len(data), max(size - len(data), self._step))
            if fetched:
                self._held, self._held_from = data + fetched, self._position
                data = self._held[:size]
        self._position += len(data)
        return data

    def _fetch(self, start: int, length: int) -> bytes:
        stop = min(start + length, self._end())
        if start >= stop:
            return b""
        data: bytes = _retrying(self._url, lambda: self._get_range(start, stop))
        if len(data) != stop - start:
            raise LmprepError(f"{redact(self._url)} changed while it was read; run this again")
        return data

    def _get_range(self, start: int, stop: int) -> bytes:
        filesystem = _filesystem(self._url)
        if _protocol(self._url) != "hf":
            return bytes(filesystem.cat_file(self._url, start=start, end=stop))
        with filesystem.open(self._url, cache_type="none") as file:  # or it reads 5 MB ahead
            file.seek(start)
            return bytes(file.read(stop - start))


class _DownloadedFile(_RemoteFile):
    """For a server that ignores ranges: downloads into a temporary file, as far as is needed."""

    def __init__(self, url: str, size: int | None) -> None:
        super().__init__(url, size)
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self._stream: Any = None
        self._received, self._ended = 0, False

    def _receive(self, stop: float) -> None:
        if self._stream is None:
            self._stream, self._received = _filesystem(self._url).open(self._url, block_size=0), 0
        try:
            while self._received < stop and not self._ended:
                block = self._stream.read(_MIN_FETCH)
                if not block and self._received < (self._size or 0):
                    raise ConnectionError("the download stopped short")
                self._copy.seek(self._received)
                self._received += self._copy.write(block)
                self._ended = not block
        except Exception:
            self._stream = None
            raise

    def _end(self) -> int:
        if self._size is None:
            _retrying(self._url, lambda: self._receive(float("inf")))
        return self._size or self._received

    def _fetch(self, start: int, length: int) -> bytes:
        _retrying(self._url, lambda: self._receive(start + length))
        self._copy.seek(start)
        return self._copy.read(length)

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
        size is not None and size > _MIN_FETCH and _retrying(url, lambda: _serves_ranges(url))
    )
    step = _MAX_FETCH if read_ahead else _MIN_FETCH
    return cast(BinaryIO, _RemoteFile(url, size, step) if by_range else _DownloadedFile(url, size))
