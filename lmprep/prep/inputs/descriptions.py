"""Folders that say themselves which of their files are data."""

import json
import posixpath
from typing import Any

from lmprep.errors import LmprepError
from lmprep.prep.inputs.listing import Listing


def follow_descriptions(listing: Listing) -> Listing:
    for root in _hub_caches(listing):
        _take_snapshot(listing, root)
    for path in [path for path in listing.files if posixpath.basename(path) == "state.json"]:
        _take_listed_files(listing, path.removesuffix("state.json"))
    for path in [path for path in listing.files if posixpath.basename(path) == "dataset_dict.json"]:
        _take_listed_splits(listing, path.removesuffix("dataset_dict.json"))
    return listing


def _below(listing: Listing, folder: str) -> list[str]:
    """The files in `folder`, which is "" or ends with a slash, as paths from there."""
    return [path.removeprefix(folder) for path in listing.files if path.startswith(folder)]


def _start_of(listing: Listing, path: str) -> bytes:
    with listing.files[path].open() as file:
        return file.read(16 << 20)


def _list_in(listing: Listing, path: str, key: str) -> list[Any]:
    """The list under `key` of a description. Any other file of that name gives none."""
    try:
        found = json.loads(_start_of(listing, path))[key]
    except (ValueError, TypeError, KeyError):
        return []
    return found if isinstance(found, list) else []


def _take_listed_files(listing: Listing, folder: str) -> None:
    """`datasets` leaves the results of `map`, and earlier saves, beside the data."""
    entries = _list_in(listing, f"{folder}state.json", "_data_files")
    names = {str(entry.get("filename")) for entry in entries if isinstance(entry, dict)}
    present = _below(listing, folder)
    if lacking := sorted(n for n in names - set(present) if folder + n not in listing.passed_over):
        raise LmprepError(
            f"{listing.shown(folder + lacking[0])} is missing, and the state.json beside it lists "
            "it; copy the data set again, or pass --ignore state.json to read the rest"
        )
    if names:
        listing.pass_over(
            folder + path for path in present if "/" not in path and path not in names
        )


def _take_listed_splits(listing: Listing, folder: str) -> None:
    """A second `save_to_disk` leaves the splits that only the first had."""
    if splits := _list_in(listing, f"{folder}dataset_dict.json", "splits"):
        present = _below(listing, folder)
        stale = {path.partition("/")[0] for path in present if path.endswith(".arrow")}
        stale -= set(map(str, splits))
        listing.pass_over(folder + path for path in present if path.partition("/")[0] in stale)


def _hub_caches(listing: Listing) -> list[str]:
    """The folders that hold `snapshots/` beside `blobs/` or `refs/`."""

    def holding(name: str) -> set[str]:
        parted = (f"/{path}".partition(f"/{name}/") for path in listing.files)
        return {f"{before}/"[1:] for before, found, _ in parted if found}

    return sorted(holding("snapshots") & (holding("blobs") | holding("refs")))


def _take_snapshot(listing: Listing, root: str) -> None:
    """The files of the commit that `refs/main` names take the place of the whole folder."""
    commits = {path.partition("/")[0] for path in _below(listing, f"{root}snapshots/")}
    if not all(len(commit) == 40 for commit in commits):
        return
    if f"{root}refs/main" in listing.files:
        commits &= {_start_of(listing, f"{root}refs/main").decode(errors="replace").strip()}
    if len(commits) != 1:
        raise LmprepError(
            f"{listing.shown(root)} is a Hub cache whose refs/main names none of its snapshots; "
            f"name the one to read, as {listing.shown(root)}snapshots/COMMIT"
        )
    snapshot = f"{root}snapshots/{commits.pop()}/"
    files = {root + path: listing.files.pop(snapshot + path) for path in _below(listing, snapshot)}
    others = [root + path for path in _below(listing, root)]
    listing.pass_over(path for path in others if not path.startswith(f"{root}blobs/"))
    listing.files = {p: each for p, each in listing.files.items() if not p.startswith(root)} | files
