"""An archive is one input. Where it is read, its members are chosen as a folder's files are."""

import posixpath
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice, permutations

from lmprep.errors import LmprepError, suggest
from lmprep.prep.corpus import Format
from lmprep.prep.file_names import ARCHIVES, FileName
from lmprep.prep.inputs.choosing import select, sidecars
from lmprep.prep.inputs.descriptions import follow_descriptions
from lmprep.prep.inputs.listing import Listing
from lmprep.prep.inputs.splits import refuse_splits
from lmprep.prep.readers.base import InputFile
from lmprep.storage.archives import Member, entries, open_members
from lmprep.storage.remote import at_or_below
from lmprep.storage.streams import open_decompressed

MAX_DEPTH = 2  # OpenWebText is a tar of tars
_LISTED_OF_A_KIND = 10
_COMPARED_MEMBERS = 50


def unpacked(file: InputFile, passed_over: list[str], depth: int = 1) -> Iterator[InputFile]:
    """`file`, or an archive's members that hold documents, each readable until the next comes."""
    if file.format not in ARCHIVES:
        yield file
        return
    if depth > MAX_DEPTH:
        raise LmprepError(
            f"{file.location.shown} is past the limit of {MAX_DEPTH} archives inside each other; "
            "unpack the outer ones"
        )
    label = file.label.removesuffix(f"/{file.location.inside}")
    with open_members(file.location, file.format) as members:
        listing = _list_members(file, members)
        chosen = _choose(file, listing)
        passed_over += [f"{label}/{name}" for name in _in_short(listing.passed_over)]
        for name, location in listing.files.items():
            if name in chosen:
                member = InputFile(
                    f"{label}/{name}",
                    location,
                    chosen[name],
                    file.held_out,
                    listing.is_file,
                    file.asked,
                )
                yield from unpacked(member, passed_over, depth + 1)


def samples(files: Iterable[InputFile]) -> Iterator[InputFile]:
    """`files`, with the members in place of the first archive. To list all could take hours."""
    is_first = True
    for file in files:
        if is_first and file.format in ARCHIVES:
            is_first = False
            yield from unpacked(file, [])
        else:
            yield file


def _list_members(file: InputFile, members: dict[str, Member | None]) -> Listing:
    wanted = file.location.inside
    listing = Listing(file.location.shown, is_file=wanted in members)
    names = [wanted] if listing.is_file else _matching(members, wanted)
    if wanted and not names:
        raise LmprepError(
            f"{listing.root} holds no {wanted}; {suggest(wanted, islice(members, 1000))}"
        )
    for name in names:
        member = members[name]
        if member and (listing.is_file or not listing.leaves_out(name, file.asked.ignore)):
            listing.files[name] = member
        else:
            listing.passed_over.add(name)
    return listing


def _matching(names: Iterable[str], wanted: str) -> list[str]:
    """As on a disk, a folder that exists is no pattern."""
    if below := [name for name in names if not wanted or name.startswith(f"{wanted}/")]:
        return below
    return list(filter(at_or_below(wanted).match, names))


def _choose(file: InputFile, listing: Listing) -> dict[str, Format]:
    if not listing.files:
        return {}
    follow_descriptions(listing)
    # In a WebDataset, KEY.json describes KEY.txt.
    twins = (name.removesuffix(".txt") + ".json" for name in listing.files if name.endswith(".txt"))
    listing.pass_over(name for name in twins if name in listing.files)
    forced = None if file.asked.format in ARCHIVES else file.asked.format
    chosen = select(listing, list(listing.files), forced)
    if file.asked.for_training:
        refuse_splits(file.label.partition("/")[0], listing, chosen)
    return chosen


def _in_short(names: Iterable[str]) -> Iterator[str]:
    """Many names of one extension as one pattern, since the manifest lists them."""
    kinds: dict[str, list[str]] = defaultdict(list)
    for name in sorted(names):
        kinds[posixpath.splitext(name)[1]].append(name)
    for extension, kind in kinds.items():
        yield from kind if len(kind) <= _LISTED_OF_A_KIND else [f"*{extension}"]


def refuse_unpacked_copies(listing: Listing) -> None:
    """An archive that lies beside what was unpacked from it would give every document twice."""
    formats = {path: FileName.of(path).format for path in listing.files}
    archives = {path: format for path, format in formats.items() if format and format in ARCHIVES}
    if listing.is_file or not archives:
        return
    loose = formats.keys() - archives.keys() - sidecars(formats)
    known = {(posixpath.basename(path), listing.files[path].size): path for path in sorted(loose)}
    for path, format in archives.items() if known else ():
        location = listing.files[path]
        with open_decompressed(location) as stream:
            first = list(islice(entries(stream, location, format), _COMPARED_MEMBERS))
        for entry in first:
            copy = known.get((posixpath.basename(entry.name), entry.size))
            if copy and entry.size:
                raise LmprepError(
                    f"{listing.shown(copy)} seems to be unpacked from {location.shown}, and both "
                    f"would be read. Pass --ignore {shlex.quote(posixpath.basename(path))}; or, if "
                    "they differ, name the archive as a PATH of its own"
                )


def refuse_overlaps(files: Iterable[InputFile]) -> None:
    """Two PATHs of one source and split that name the same members would read them twice."""
    by_archive: dict[tuple[str, bool], list[InputFile]] = defaultdict(list)
    for file in (file for file in files if file.format in ARCHIVES):
        by_archive[file.location.address, file.held_out].append(file)
    for first, second in (pair for each in by_archive.values() for pair in permutations(each, 2)):
        if _matching([second.location.inside], first.location.inside):
            raise LmprepError(f"{second.label} is a part of {first.label}; name only one of them")
