"""What lies behind a URL, through fsspec: temporary errors are retried, and secrets never shown."""

import functools
import glob
import os
import re
import socket
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import tenacity

from lmprep.errors import LmprepError, require
from lmprep.storage.retry import Result, causes, http_status, is_temporary_status, retry

HTTP = ("http", "https")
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
_S3_FIXES = {
    "ExpiredToken": "the session token has expired; log in again, or renew AWS_SESSION_TOKEN",
    "RequestTimeTooSkewed": "this machine's clock is wrong; set it",
    "InvalidObjectState": "the object is archived in Glacier; restore it first",
}
_VERSION_KEYS = ("etag", "blob_id", "md5hash", "digest", "last-modified", "mtime")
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
    return re.sub(r"(https?://[^\s?#]*)[?#]\S*|(\w+://[^\s?]*)\?\w[\w-]*=\S*", r"\1\2", text)


def protocol_of(url: str) -> str:
    return url.partition("://")[0].lower()


def filesystem_of(url: str) -> Any:
    settings = [item for item in os.environ.items() if item[0].startswith(("AWS_", "HF_"))]
    return _connect(protocol_of(url), tuple(sorted(settings)))


@functools.cache
def _connect(protocol: str, environment: tuple[tuple[str, str], ...]) -> Any:
    """One client for as long as the `environment` that configures it stays the same."""
    options: dict[str, Any] = {"skip_instance_cache": True}
    library = require(*_EXTRAS[protocol]) if protocol in _EXTRAS else None
    if library and protocol in HTTP:
        timeout = library.ClientTimeout(total=None, sock_connect=30, sock_read=60)
        # Sizes and ranges must be those of the stored bytes.
        plain = {"headers": {"Accept-Encoding": "identity"}, "auto_decompress": False}
        # Quoting a redirect again would break its signature.
        client = {"timeout": timeout, "trust_env": True, "requote_redirect_url": False, **plain}
        options |= {"client_kwargs": client, "simple_links": False, "encoded": True}
    elif protocol == "hf":
        options["endpoint"] = dict(environment).get("HF_ENDPOINT")
    import fsspec  # slow to load, and local files need none of it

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


def describe_failure(url: str, error: Exception, verb: str = "read") -> str:
    if status := http_status(error):
        return f"cannot {verb} {redact(url)} (HTTP {status})"
    *_, root = causes(error)
    text = redact(f"{type(root).__name__}: {root}".splitlines()[0])
    parts = urlsplit(url)
    for secret in (parts.query, parts.password, *map(os.environ.get, _SECRET_VARIABLES)):
        text = text.replace(secret, "...") if secret and len(secret) > 3 else text
    return f"cannot {verb} {redact(url)} ({text})"


def _fix(url: str, error: Exception, usual: str | None) -> str:
    for cause in causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict) and response.get("Error", {}).get("Code") in _S3_FIXES:
            return _S3_FIXES[response["Error"]["Code"]]
    if usual:
        return usual
    status = http_status(error)
    if status == 416:
        return "it changed while it was read, so run this again"
    missing = status == 404 or (status is None and isinstance(error, FileNotFoundError))
    if missing and protocol_of(url) != "hf":
        return "check the URL"
    return _CREDENTIAL_HINTS.get(protocol_of(url), "check the URL and your access to it")


def request(
    url: str,
    action: Callable[[], Result],
    *,
    at_most: float = float("inf"),
    verb: str = "read",
    fix: str | None = None,
) -> Result:
    """The result of `action`, which asks the server of `url`; or an error that is fit to show.

    `verb` and `fix` word that error, for an action other than reading an input.
    """
    try:
        seconds = min(float(os.environ.get("LMPREP_RETRY_SECONDS", 300)), at_most)
    except ValueError:
        raise LmprepError("LMPREP_RETRY_SECONDS must be a number, such as 300") from None
    describe = functools.partial(describe_failure, url, verb=verb)
    try:
        return retry(
            action, is_temporary=_is_temporary, describe=describe, pause=_PAUSE, seconds=seconds
        )
    except LmprepError:
        raise
    except Exception as error:
        if not _is_temporary(error):
            raise LmprepError(f"{describe(error)}; {_fix(url, error, fix)}") from None
        raise LmprepError(
            f"{describe(error)}, after retrying for {seconds:g} s; once the server answers, "
            "run the same command again: finished work is kept"
        ) from None


def version_of(info: Mapping[str, Any]) -> str | None:
    """What tells a file's contents from its earlier ones, in a listing or an answer's headers."""
    given = {key.lower(): value for key, value in info.items()}
    return next((str(given[key]) for key in _VERSION_KEYS if given.get(key)), None)


def _object(url: str, info: dict[str, Any]) -> RemoteObject:
    return RemoteObject(url, info.get("size"), version_of(info))


def list_objects(url: str) -> tuple[str, bool, dict[str, RemoteObject]]:
    """The folder that `url` is or lies in; whether it is one file; and the files, by path."""
    if protocol_of(url) == "s3" and re.match(r"s3://[^/:]+:.*@", url):
        raise LmprepError(f"take the credentials out of {redact(url)}; {_CREDENTIAL_HINTS['s3']}")
    lister = _list_http if protocol_of(url) in HTTP else _list_store
    # A mistyped host should not take minutes to be reported.
    root, is_file, objects = request(url, lambda: lister(url), at_most=30)
    if not objects:
        raise LmprepError(f"there is no file at {redact(url)}; check the URL")
    return root, is_file, objects


def at_or_below(wildcards: str) -> re.Pattern[str]:
    """Matches the paths that fit `wildcards`, and those inside a folder that does."""
    from fsspec.utils import glob_translate

    return re.compile(f"(?:{glob_translate(wildcards)})|(?:{glob_translate(wildcards + '/**')})")


def _split_glob(url: str) -> tuple[str, re.Pattern[str] | None]:
    """The folder before the first wildcard, and what paths below it must match."""
    parts = url.rstrip("/").split("/")
    fixed = next((n for n, part in enumerate(parts) if n > 2 and glob.has_magic(part)), None)
    if fixed is None:
        return url.rstrip("/"), None
    return "/".join(parts[:fixed]), at_or_below("/".join(parts[fixed:]))


def _pinned(url: str) -> str:
    """An hf:// URL at the commit that it means now, so that a push cannot change what is read."""
    filesystem = filesystem_of(url)
    if protocol_of(url) != "hf" or not hasattr(path := filesystem.resolve_path(url), "revision"):
        return url
    api = require(*_EXTRAS["hf"]).HfApi(filesystem.endpoint)
    commit = api.repo_info(path.repo_id, revision=path.revision, repo_type=path.repo_type).sha
    kind = "" if path.repo_type == "model" else f"{path.repo_type}s/"
    return f"hf://{kind}{path.repo_id}@{commit}/{path.path_in_repo}".rstrip("/")


def _files_below(folder: str) -> dict[str, RemoteObject]:
    filesystem = filesystem_of(folder)
    prefix = filesystem._strip_protocol(folder).rstrip("/") + "/"
    return {
        path.removeprefix(prefix): _object(f"{folder}/{path.removeprefix(prefix)}", info)
        for path, info in filesystem.find(folder, detail=True).items()
        if info["type"] == "file" and path.startswith(prefix) and not path.endswith("/")
    }


def _list_exactly(url: str) -> tuple[str, bool, dict[str, RemoteObject]]:
    """The file or folder of just this name. A key may be allowed to see only one of the two."""
    root, address = url.rstrip("/"), _pinned(url.rstrip("/"))
    folder, _, name = root.rpartition("/")
    try:
        info = {} if url.endswith("/") else filesystem_of(url).info(address)
    except OSError as error:
        if _is_temporary(error):
            raise
        info = {}  # S3 gives no reason here; the listing will
    # Some programs mark a folder with an empty object of its name.
    below = {} if info.get("type") == "file" and info["size"] else _files_below(address)
    if info.get("type") == "file" and not below:
        return folder, True, {name: _object(address, info)}
    return root, False, below


def _list_store(url: str) -> tuple[str, bool, dict[str, RemoteObject]]:
    """As on a disk, a name that exists is no pattern, whatever brackets it holds."""
    filesystem_of(url).invalidate_cache()
    root, pattern = _split_glob(url)
    if pattern is None:
        return _list_exactly(url)
    if "*" not in url and (exact := _list_exactly(url))[2]:
        return exact
    below = _files_below(_pinned(root))
    return root, False, {path: found for path, found in below.items() if pattern.match(path)}


def _list_http(url: str) -> tuple[str, bool, dict[str, RemoteObject]]:
    """One file; or, for a URL that ends in "/" or holds a "*", what its index pages link to."""
    from yarl import URL

    filesystem, address = filesystem_of(url), url.partition("?")[0]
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
