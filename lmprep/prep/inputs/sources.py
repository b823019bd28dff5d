"""From the arguments of `ingest` to named sources, each with its files in order."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lmprep.errors import LmprepError, suggest
from lmprep.prep.corpus import Format
from lmprep.prep.file_names import FileName, choose_files, describes_data, find_splits
from lmprep.prep.inputs.listing import Listing, list_path, split_argument
from lmprep.prep.readers.base import InputFile
from lmprep.prep.readers.registry import sniff_format
from lmprep.progress import warn
from lmprep.storage.streams import Location


@dataclass
class FoundInputs:
    files: dict[str, dict[str, InputFile]] = field(default_factory=dict)  # by source, then label
    found_in: dict[str, str] = field(default_factory=dict)  # source -> name of its bare folder
    bare_folders: set[str] = field(default_factory=set)
    excluded: list[InputFile] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)


def find_inputs(
    arguments: Sequence[str],
    val: Sequence[str],
    exclude: Sequence[str],
    out: Path,
    format: Format | None,
) -> FoundInputs:
    """Every file goes to the argument that names it most closely, and --val and --exclude first."""
    inputs = FoundInputs()
    training = [(name, list_path(path, out)) for name, path in map(split_argument, arguments)]
    held_out = [(name, list_path(path, out)) for name, path in map(split_argument, val)]
    excluded = [list_path(path, out) for path in exclude]
    listings = [listing for _, listing in training + held_out]
    _yield_claimed([listing for _, listing in training], [x for _, x in held_out] + excluded)
    for name, listing in training:
        _add_training(inputs, name, listing, format)
    _warn_of_bare_files([listing for name, listing in training if not name and listing.is_file])
    for name, listing in held_out:
        source = _val_source(name, inputs)
        _add(inputs, source, listing, _select(listing, list(listing.files), format), held_out=True)
    for listing in excluded:
        chosen = _require_some(listing, _select(listing, list(listing.files), None))
        inputs.excluded += [InputFile(p, listing.files[p], f) for p, f in sorted(chosen.items())]
    inputs.passed_over = sorted({path for listing in listings for path in listing.passed_over})
    inputs.files = {s: dict(sorted(inputs.files[s].items())) for s in sorted(inputs.files)}
    return inputs


def _warn_of_bare_files(listings: list[Listing]) -> None:
    """A shell expands `data/*` into bare files, which is seldom what was meant in these cases."""
    shown = [location.shown for listing in listings for location in listing.files.values()]
    if len(shown) > 100:
        warn(f"each of {len(shown):,} files is a source of its own; NAME='FOLDER/*' makes them one")
    if held_out := find_splits({path: FileName.of(path).format or "text" for path in shown})[1]:
        warn(
            f"{held_out[0]} is named like a validation or test split, but was given as a source, "
            "so it can be trained on; to hold it out, pass it as --val NAME=PATH"
        )


def _addresses(listing: Listing) -> dict[str, str]:
    return {path: os.path.normpath(found.address) for path, found in listing.files.items()}


def _yield_claimed(training: list[Listing], reserved: list[Listing]) -> None:
    """Take out of folders and globs the files that a narrower argument names too."""
    owned = [set(_addresses(listing).values()) for listing in training]
    taken = {address for listing in reserved for address in _addresses(listing).values()}
    for listing, own in zip(training, owned, strict=True):
        if not listing.is_file:
            claimed = taken.union(*(other for other in owned if other < own))
            for path, address in _addresses(listing).items():
                if address in claimed:
                    del listing.files[path]


def _format_of(path: str, location: Location, *, named: bool) -> Format | None:
    name = FileName.of(path)
    unknown = name.extension in ("", "jl") or name.extension.isdigit()  # .jl is Julia's too
    if unknown and (named or location.is_local):
        return sniff_format(location)
    return name.format


def _select(
    listing: Listing, paths: list[str], forced: Format | None, *, beside_data: bool = False
) -> dict[str, Format]:
    """Those of `paths` that hold documents, with their formats. The rest are passed over."""
    if listing.is_file:
        [(path, location)] = listing.files.items()
        if format := forced or _format_of(path, location, named=True):
            return {path: format}
        raise LmprepError(
            f"{location.shown} is of a kind that lmprep cannot read; unpack it, or convert it to "
            "Parquet, Arrow, JSON Lines, JSON, CSV or text. If it is one of those, pass --format"
        )
    found = {path: _format_of(path, listing.files[path], named=False) for path in paths}
    formats = {path: format for path, format in found.items() if format}
    chosen: dict[str, Format]
    if forced:
        chosen = {p: forced for p in formats if forced == "text" or not describes_data(p)}
    else:
        sizes = {path: listing.files[path].size or 0 for path in formats}
        chosen = choose_files(formats, sizes, beside_data=beside_data)
    listing.passed_over += [listing.files[path].shown for path in paths if path not in chosen]
    return chosen


def _require_some(listing: Listing, chosen: dict[str, Format]) -> dict[str, Format]:
    if chosen:
        return chosen
    strays = ", ".join(sorted(listing.passed_over)[:5])
    raise LmprepError(
        f"{listing.root} holds no file to read{f' (passed over: {strays})' if strays else ''}; "
        "lmprep reads Parquet, Arrow, JSON Lines, JSON, CSV, TSV and text"
    )


def _add_training(
    inputs: FoundInputs, name: str | None, listing: Listing, forced: Format | None
) -> None:
    if name is not None or listing.is_file:
        chosen = _select(listing, list(listing.files), forced)
        name = name or FileName.of(next(iter(chosen))).stem or next(iter(chosen))
        _refuse_splits(name, listing, chosen)
        _add(inputs, name, listing, chosen)
        return
    folders = _select_by_folder(listing, forced)
    everything = {path: format for chosen in folders.values() for path, format in chosen.items()}
    _refuse_splits(listing.name, listing, _require_some(listing, everything))
    inputs.bare_folders.add(listing.name)
    for folder, chosen in folders.items():
        source = folder or listing.name or "text"
        _add(inputs, source, listing, chosen, below=f"{folder}/" if folder else "")
        inputs.found_in[source] = listing.name


def _select_by_folder(listing: Listing, forced: Format | None) -> dict[str, dict[str, Format]]:
    """The chosen files of each sub-folder, and under "" those directly in the folder."""
    paths: dict[str, list[str]] = defaultdict(list)
    for path in sorted(listing.files):
        paths[path.partition("/")[0] if "/" in path else ""].append(path)
    direct = paths.pop("", [])
    folders = {folder: _select(listing, below, forced) for folder, below in paths.items()}
    if any(folders.values()) and all(map(describes_data, direct)):
        listing.passed_over += [listing.files[path].shown for path in direct]
    else:
        has_data = any(f != "text" for chosen in folders.values() for f in chosen.values())
        folders[""] = _select(listing, direct, forced, beside_data=has_data)
    return {folder: chosen for folder, chosen in folders.items() if chosen}


def _add(
    inputs: FoundInputs,
    source: str,
    listing: Listing,
    chosen: dict[str, Format],
    *,
    below: str = "",
    held_out: bool = False,
) -> None:
    files = inputs.files.setdefault(source, {})
    for path, format in _require_some(listing, chosen).items():
        location, rest = listing.files[path], path.removeprefix(below)
        # Two PATHs of one source may hold the same names, and origins must tell them apart.
        for label in (f"{source}/{rest}", f"{source}/{listing.name}/{path}"):
            file = InputFile(label, location, format, held_out, named=listing.is_file)
            known = files.setdefault(label, file)
            if known.location.address == location.address:
                break
        else:
            raise LmprepError(
                f"{location.shown} and {known.location.shown} would both be {label}; "
                f"name a folder above both as {source}=PATH, or make them two sources"
            )
        if known.held_out != held_out:
            raise LmprepError(f"{location.shown} is both an input and --val; name it only once")


def _val_source(name: str | None, inputs: FoundInputs) -> str:
    if name is None and len(inputs.files) == 1:
        return next(iter(inputs.files))
    if name is None:
        raise LmprepError(f"--val needs NAME=PATH; {suggest('', inputs.files)}")
    if name not in inputs.files:
        raise LmprepError(
            f"--val names {name!r}, which is no source; {suggest(name, inputs.files)}"
        )
    return name


def _patterns(listing: Listing, paths: list[str], others: list[str]) -> list[str]:
    """PATHs that name `paths` and none of `others`: one glob if it can be done, else the files."""
    start = re.sub(r"\d+$", "", os.path.commonprefix(paths))  # noqa: RUF071 (by characters)
    by_glob = len(paths) > 1 and not any(other.startswith(start) for other in others)
    return [f"{listing.root.rstrip('/')}/{path}" for path in ([f"{start}*"] if by_glob else paths)]


def _refuse_splits(source: str, listing: Listing, chosen: dict[str, Format]) -> None:
    train, held_out = find_splits(chosen)
    if not held_out:
        return
    val = [path for path in held_out if re.search("val|dev", path.lower())] or held_out

    def arguments(name: str, paths: list[str], flag: str = "") -> str:
        patterns = _patterns(listing, paths, sorted(chosen.keys() - set(paths)))
        words = [flag + shlex.quote(f"{name}={pattern}") for pattern in patterns[:4]]
        return " ".join(words + ["..."] * (len(patterns) > 4))

    command = f"lmprep ingest {arguments(source, train)}"
    shown = ", ".join(listing.files[path].shown for path in held_out[:3])
    raise LmprepError(
        f"{shown}{' and more' if len(held_out) > 3 else ''}: named like a validation or test "
        "split, beside a train split, so lmprep does not know what to train on. Name each split:\n"
        f"  to hold it out:  {command} {arguments(source, val, '--val ')}\n"
        f"  to train on it:  {command} {arguments(f'{source}-extra', val)}\n"
        f"  to leave it out: {command}"
    )
