"""Which files of a folder hold documents. What may be data is either read or refused."""

import glob
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping

from lmprep.errors import LmprepError, listed
from lmprep.prep.corpus import Format
from lmprep.prep.file_names import ARCHIVES, MARKUP, NO_TEXT, PROSE, FileName
from lmprep.prep.inputs.listing import Listing
from lmprep.prep.readers.registry import sniff_format
from lmprep.storage.remote import is_url
from lmprep.storage.streams import Location

_NO_TEXT = re.compile(rf"{NO_TEXT}|md5|sha\d+")  # with checksums, which are no documents
_READ_ME = re.compile(r"(?i:read_?me|licen[sc]e|copying)|(README|LICEN[SC]E|COPYING)[-_.].*")
_TOOL_FILE = re.compile(
    r"dataset_?(card|dict|infos?)|checksums?|(md5|sha\d+)sums?|package(-lock)?|[tj]sconfig"
)
_COMMON_WORD = re.compile(  # which a file of documents may be named too
    "notice|changelog|citation|authors|requirements|urls|state|_?metadata|manifest|schema|stats|config"
)
_SCRIPTS, _MOST_SCRIPTS = ("py", "sh", "ipynb", "yaml", "yml", "toml"), 2
_ALSO_TEXT = ("text", "json", "csv", "tsv")  # what a source tree or a sidecar may be


def _format_of(path: str, location: Location, *, named: bool) -> Format | None:
    name = FileName.of(location.shown if location.inside else path)
    unknown = name.extension in ("", "jl") or name.extension.isdigit()  # .jl is Julia's too
    if unknown and (named or not is_url(location.address)):
        return sniff_format(location)
    return name.format


def _as_forced(location: Location, forced: Format | None) -> Format | None:
    """For an archive, --format is that of the members."""
    by_name = FileName.of(location.shown).format
    return by_name if forced and by_name in ARCHIVES else forced


def _is_read_me(path: str) -> bool:
    return bool(_READ_ME.fullmatch(FileName.of(path).stem))


def sidecars(formats: Mapping[str, Format | None]) -> set[str]:
    """The files that describe data. A common word counts only on an extension of its own."""
    names = {path: FileName.of(path) for path, format in formats.items() if format in _ALSO_TEXT}
    sure = {
        path
        for path, name in names.items()
        if _TOOL_FILE.fullmatch(name.stem.lower())
        or (formats[path] == "text" and _is_read_me(path))
    }
    likely = {path for path, name in names.items() if _COMMON_WORD.fullmatch(name.stem.lower())}
    of_data = {names[path].extension for path in names.keys() - sure - likely}
    return sure | {path for path in likely if names[path].extension not in of_data}


def _ignoring(paths: Iterable[str]) -> str:
    """The flags that leave out the kinds of file among `paths`."""
    names = (path.rpartition("/")[2] for path in paths)
    globs = Counter("*." + n.rpartition(".")[2] if "." in n else glob.escape(n) for n in names)
    flags = [f"--ignore {shlex.quote(each)}" for each, _ in globs.most_common(6)]
    return " ".join(flags + ["..."] * (len(globs) > 6))


def _shown(listing: Listing, paths: list[str]) -> str:
    return listed([listing.files[path].shown for path in sorted(paths)], 5)


def _choose(listing: Listing, formats: dict[str, Format], beside_data: bool) -> dict[str, Format]:
    about = sidecars(formats)
    content = {path: format for path, format in formats.items() if path not in about}
    records = [path for path, format in content.items() if format != "text"]
    other = [p for p, f in content.items() if f == "text" and FileName.of(p).extension not in PROSE]
    are_scripts = all(FileName.of(path).extension in _SCRIPTS for path in other)

    def size(paths: list[str]) -> int:
        return sum(listing.files[path].size or 0 for path in paths)

    outnumbered = len(other) > (len(records) or len(content) - len(other))
    is_tree = outnumbered and size(other) > size(records)
    is_tree &= all(content[path] in _ALSO_TEXT for path in records)
    if are_scripts and len(other) <= _MOST_SCRIPTS and (not is_tree if records else beside_data):
        return {path: format for path, format in content.items() if path not in other}
    if is_tree:
        return dict.fromkeys(formats, "text")
    if records:
        raise LmprepError(
            f"{listing.root} holds both files of records and other text, and either may be the "
            f"documents. For the records, pass {_ignoring(other)}; for the text, pass "
            f"{_ignoring(records)}; or give each its own NAME=PATH:{_shown(listing, other)}"
        )
    if not content:
        return formats
    markup = any(FileName.of(path).extension in MARKUP for path in content)
    return {p: f for p, f in formats.items() if f == "text" and (markup or not _is_read_me(p))}


def select(
    listing: Listing, paths: list[str], forced: Format | None, *, beside_data: bool = False
) -> dict[str, Format]:
    """Those of `paths` that hold one source's documents, with their formats."""
    if listing.is_file:
        [(path, location)] = listing.files.items()
        format = _as_forced(location, forced) or _format_of(path, location, named=True)
        if location.inside and format not in ARCHIVES:
            raise LmprepError(
                f"{location.shown} is no folder or archive, so holds no {location.inside}"
            )
        if format:
            return {path: format}
        raise LmprepError(
            f"{location.shown} is of a kind that lmprep cannot read; unpack it, or convert it to "
            "Parquet, Arrow, JSON Lines, JSON, CSV or text. If it is one of those, pass --format"
        )
    possible = [path for path in paths if not _NO_TEXT.fullmatch(FileName.of(path).extension)]
    found = {path: _format_of(path, listing.files[path], named=False) for path in possible}
    formats = {path: format for path, format in found.items() if format}
    if unreadable := [path for path in found if path not in formats]:
        raise LmprepError(
            "these files may hold documents, but are of a kind that lmprep cannot read. Unpack or "
            f"convert them, or pass {_ignoring(unreadable)}:{_shown(listing, unreadable)}"
        )
    chosen: dict[str, Format]
    if forced:
        about = set() if forced == "text" else sidecars(formats)
        chosen = {
            path: format if format in ARCHIVES else forced
            for path, format in formats.items()
            if path not in about
        }
    else:
        chosen = _choose(listing, formats, beside_data)
    listing.pass_over(path for path in paths if path not in chosen)
    return chosen
