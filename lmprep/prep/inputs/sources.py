"""From the arguments of `ingest` to named sources, each with its files in order."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lmprep.errors import LmprepError, suggest
from lmprep.prep.corpus import Format, Group
from lmprep.prep.file_names import FileName, is_leftover
from lmprep.prep.inputs.archives import refuse_overlaps, refuse_unpacked_copies
from lmprep.prep.inputs.choosing import select, sidecars
from lmprep.prep.inputs.descriptions import follow_descriptions
from lmprep.prep.inputs.listing import Listing, list_path, split_argument
from lmprep.prep.inputs.splits import refuse_bare_splits, refuse_splits
from lmprep.prep.readers.base import InputFile
from lmprep.progress import warn

_Argument = tuple[str | None, Listing]  # NAME and PATH


@dataclass
class FoundInputs:
    files: dict[str, dict[str, InputFile]] = field(default_factory=dict)  # by source, then label
    found_in: dict[str, str] = field(default_factory=dict)  # source -> name of its bare folder
    bare_folders: set[str] = field(default_factory=set)
    excluded: list[InputFile] = field(default_factory=list)
    excluded_encoding: str | None = None
    passed_over: dict[str, str] = field(default_factory=dict)  # as shown -> with no local folder


def find_inputs(
    arguments: Sequence[str],
    val: Sequence[str],
    exclude: Sequence[str],
    out: Path,
    format: Format | None,
    *,
    ignore: Sequence[str] = (),
    stored: Sequence[Group] = (),
) -> FoundInputs:
    """Every file goes to the argument that names it most closely, and --val and --exclude first."""

    def listed(path: str) -> Listing:
        listing = list_path(path, out, ignore)
        return listing if listing.is_file else follow_descriptions(listing)

    inputs = FoundInputs()
    training = [(name, listed(path)) for name, path in map(split_argument, arguments)]
    held_out = [(name, listed(path)) for name, path in map(split_argument, val)]
    excluded = list(map(listed, exclude))
    _yield_claimed([listing for _, listing in training], [x for _, x in held_out] + excluded)
    for _, listing in training + held_out:
        refuse_unpacked_copies(listing)
    if training:  # `curate` has only files to exclude
        _add_all_training(inputs, training, format, ignore, stored)
    for name, listing in held_out:
        source = _val_source(name, inputs)
        _add(inputs, source, listing, select(listing, list(listing.files), format), held_out=True)
    for listing in excluded:
        chosen = _require_some(listing, select(listing, list(listing.files), None))
        inputs.excluded += [InputFile(p, listing.files[p], f) for p, f in sorted(chosen.items())]
    _drop_links(inputs, [listing for _, listing in training + held_out], stored)
    for files in inputs.files.values():
        refuse_overlaps(files.values())
    for name, listing in [*training, *held_out, *((None, each) for each in excluded)]:
        for path in listing.passed_over:
            inputs.passed_over[listing.shown(path)] = f"{name}/{path}" if name else path
    inputs.files = {s: dict(sorted(f.items())) for s, f in sorted(inputs.files.items()) if f}
    return inputs


def _add_all_training(
    inputs: FoundInputs,
    training: list[_Argument],
    forced: Format | None,
    ignore: Sequence[str],
    stored: Sequence[Group],
) -> None:
    """A shell expands `data/*` into PATHs without a NAME, which get the checks of one folder."""
    bare: dict[str, InputFile] = {}
    count = sum(not name and listing.is_file for name, listing in training)
    others = {each.file: each.format for g in stored if not g.held_out for each in g.inputs}
    for name, listing in training:
        if not name and listing.is_file:
            listing.pass_over(
                path
                for path in listing.files
                if listing.ignores(path, ignore) or (count > 1 and is_leftover(path))
            )
            if not listing.files:
                continue
        chosen = _add_training(inputs, name, listing, forced)
        for path, format in chosen.items():
            place = f"{FileName.of(path).stem if listing.is_file else listing.name}/{path}"
            others[place] = format
            if not name:
                bare[place] = InputFile(place, listing.files[path], format)
    if not inputs.files:
        raise LmprepError("every input is litter or matches --ignore; to read one, write NAME=PATH")
    refuse_bare_splits(bare, others)
    if count > 100:
        warn(f"each of {count:,} files is a source of its own; NAME='FOLDER/*' makes them one")


def _yield_claimed(training: list[Listing], reserved: list[Listing]) -> None:
    """Take out of folders and globs the files that a narrower argument names too."""
    owned = [set(map(listing.identity, listing.files.values())) for listing in training]
    taken = {listing.identity(each) for listing in reserved for each in listing.files.values()}
    for listing, own in zip(training, owned, strict=True):
        if not listing.is_file:
            claimed = taken.union(*(other for other in owned if other < own))
            listing.files = {
                path: each
                for path, each in listing.files.items()
                if listing.identity(each) not in claimed
            }


def _drop_links(inputs: FoundInputs, listings: list[Listing], stored: Sequence[Group]) -> None:
    """Of the ways to one file, keep the held-out one, else the stored one, else the plainest.

    Two sources that name a file by the same path both get it, as they may read other fields.
    """
    targets = {address: target for each in listings for address, target in each.targets.items()}
    labels = {each.file for group in stored for each in group.inputs}
    ways: dict[str, list[tuple[str, InputFile]]] = defaultdict(list)
    for source, files in inputs.files.items():
        for file in files.values():
            address, inside = file.location.address, file.location.inside
            ways[targets.get(address, address) + inside].append((source, file))

    def rank(file: InputFile) -> tuple[bool, bool, bool, str]:
        is_link = file.location.is_local and Path(file.location.address).is_symlink()
        return not file.held_out, file.label not in labels, is_link, file.label

    for several in (each for each in ways.values() if len(each) > 1):
        (owner, first), *others = sorted(several, key=lambda way: rank(way[1]))
        for source, file in others:
            if source == owner or file.location.address != first.location.address:
                del inputs.files[source][file.label]
                inputs.passed_over[file.location.shown] = file.label


def _require_some(listing: Listing, chosen: dict[str, Format]) -> dict[str, Format]:
    if chosen:
        return chosen
    strays = ", ".join(map(listing.shown, sorted(listing.passed_over)[:5]))
    raise LmprepError(
        f"{listing.root} holds no file to read{f' (passed over: {strays})' if strays else ''}; "
        "lmprep reads Parquet, Arrow, JSON Lines, JSON, CSV, TSV and text"
    )


def _add_training(
    inputs: FoundInputs, name: str | None, listing: Listing, forced: Format | None
) -> dict[str, Format]:
    """Returns the files that were chosen."""
    if name is not None or listing.is_file:
        chosen = select(listing, list(listing.files), forced)
        name = name or FileName.of(next(iter(chosen))).stem or next(iter(chosen))
        refuse_splits(name, listing, chosen)
        _add(inputs, name, listing, chosen)
        return chosen
    folders = _select_by_folder(listing, forced)
    everything = {path: format for chosen in folders.values() for path, format in chosen.items()}
    refuse_splits(listing.name, listing, _require_some(listing, everything))
    inputs.bare_folders.add(listing.name)
    for folder, chosen in folders.items():
        source = folder or listing.name or "text"
        _add(inputs, source, listing, chosen, below=f"{folder}/" if folder else "")
        inputs.found_in[source] = listing.name
    return everything


def _select_by_folder(listing: Listing, forced: Format | None) -> dict[str, dict[str, Format]]:
    """The chosen files of each sub-folder, and under "" those directly in the folder."""
    paths: dict[str, list[str]] = defaultdict(list)
    for path in sorted(listing.files):
        paths[path.partition("/")[0] if "/" in path else ""].append(path)
    direct = paths.pop("", [])
    folders = {folder: select(listing, below, forced) for folder, below in paths.items()}
    if any(folders.values()) and sidecars({p: FileName.of(p).format for p in direct}) == {*direct}:
        listing.pass_over(direct)
    else:
        has_data = any(f != "text" for chosen in folders.values() for f in chosen.values())
        folders[""] = select(listing, direct, forced, beside_data=has_data)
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
