"""The files that one PATH names: a file, a folder, a glob or a URL."""

import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from lmprep.errors import LmprepError, suggest
from lmprep.prep.file_names import is_leftover
from lmprep.storage import remote
from lmprep.storage.files import LOCK_NAME
from lmprep.storage.streams import Location

_URL_WITHIN_ARCHIVE = re.compile(r"(\w+://[^/]+/[^?*]*?\.(?:zip|tgz|tar(?:\.\w+)?))/(.+)", re.I)


@dataclass
class Listing:
    root: str  # the folder that the keys of `files` are below, fit to be shown
    is_file: bool  # the PATH named just this file
    files: dict[str, Location] = field(default_factory=dict)
    passed_over: set[str] = field(default_factory=set)  # paths below `root`
    targets: dict[str, str] = field(default_factory=dict)  # by address: where links lead

    def shown(self, path: str) -> str:
        return path if self.root == "." else f"{self.root.rstrip('/')}/{path}"

    def identity(self, location: Location) -> str:
        """The same for a file and every link to it."""
        return self.targets.get(location.address, location.address) + location.inside

    def pass_over(self, paths: Iterable[str]) -> None:
        for path in list(paths):
            del self.files[path]
            self.passed_over.add(path)

    def ignores(self, path: str, globs: Sequence[str]) -> bool:
        """Whether a glob matches a file or folder by its name, its path's end or its shown path."""
        return any(
            fnmatchcase(f"/{path}/", f"*/{each.strip('/')}/*")
            or ("/" in each.rstrip("/") and self._is_shown_as(path, each))
            for each in globs
        )

    def _is_shown_as(self, path: str, pattern: str) -> bool:
        shown, pattern = f"{os.path.normpath(self.shown(path))}/", os.path.normpath(pattern)
        return shown.startswith(f"{pattern}/") or fnmatchcase(shown, f"{pattern}/*")

    def leaves_out(self, path: str, ignore: Sequence[str]) -> bool:
        """Whether `path` is litter or ignored."""
        if self.ignores(path, ignore):
            return True
        if "_delta_log" in path.split("/"):
            raise LmprepError(
                f"{self.shown(path)} is the log of a Delta table, whose folder may hold rows that "
                "were since changed or deleted. Export the table, or pass --ignore _delta_log to "
                "read every file"
            )
        return any(map(is_leftover, path.split("/")))

    @property
    def name(self) -> str:
        if remote.is_url(self.root):
            return self.root.rstrip("/").rpartition("/")[2]
        return encodable(Path(os.path.abspath(self.root)).name)  # noqa: PTH100 (keeps links)


def encodable(name: str) -> str:
    """A file name whose bytes need not be UTF-8, in a form that JSON and Parquet can hold."""
    return os.fsencode(name).decode(errors="backslashreplace")


def split_argument(argument: str) -> tuple[str | None, str]:
    """The NAME, if any, and the PATH of "[NAME=]PATH"."""
    name, equals, path = argument.partition("=")
    if not equals or "/" in name or os.path.lexists(argument):
        return None, argument
    if glob.has_magic(argument) and next(glob.iglob(argument), None):  # noqa: PTH207
        return None, argument
    if not name or not path:
        raise LmprepError(f"cannot read {remote.redact(argument)!r}; write NAME=PATH, or a PATH")
    return encodable(name), path


def list_path(path: str, out: Path, ignore: Sequence[str] = ()) -> Listing:
    """All below `path` but litter, what is ignored and what lmprep wrote, such as `out`."""
    if remote.is_url(path):
        if within := _URL_WITHIN_ARCHIVE.fullmatch(path):
            return _inside(_list_url(within[1], ignore), within[2])
        return _list_url(path, ignore)
    path = os.path.expanduser(path.removeprefix("file://"))  # noqa: PTH111 (keeps "" as it is)
    if path and Path(path).exists():
        if Path(path).resolve().is_relative_to(out.resolve()) and (
            Path(path).is_dir() or (out / LOCK_NAME).exists()
        ):
            _refuse_output(path, out)
        is_folder = Path(path).is_dir()
        return _list_folder(path, [Path(path)], out, ignore) if is_folder else _list_file(path)
    # The name of a folder that exists is never a pattern.
    if archive := next((each for each in Path(path).parents if each.is_file()), None):
        return _inside(_list_file(str(archive)), str(Path(path).relative_to(archive)))
    root = next((each for each in Path(path).parents if each.is_dir()), Path())
    pattern = str(Path(path).relative_to(root)) + ("/" if path.endswith("/") else "")
    matches = sorted(glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
    if not path or not matches:
        raise _not_found(path)
    return _list_folder(str(root), [root / match for match in matches], out, ignore)


def _inside(archive: Listing, members: str) -> Listing:
    """For a PATH that goes on into an archive, such as data.zip/train*."""
    if not archive.is_file:
        raise LmprepError(f"{archive.root} is named like an archive, but is not one file")
    [(name, location)] = archive.files.items()
    members = encodable(members)
    archive.files = {f"{name}/{members}": replace(location, inside=members)}
    return archive


def _refuse_output(path: str, out: Path) -> None:
    below = Path(path).resolve().relative_to(out.resolve()).parts
    if not below or below[0] in ("train", "val"):
        raise LmprepError(f"the input {path} is in the output folder {out}; choose another -o")


def _not_found(path: str) -> LmprepError:
    if glob.has_magic(path):
        return LmprepError(f"no file matches {path}; check the pattern")
    parent = Path(path).parent
    if path and parent.is_dir() and (names := [each.name for each in parent.iterdir()]):
        return LmprepError(f"{path} does not exist; {suggest(Path(path).name, names)}")
    return LmprepError(f"{path or repr(path)} does not exist; check the path")


def _list_file(path: str) -> Listing:
    file = Path(path)
    if not file.is_file():
        raise LmprepError(f"{path} is a pipe or a device, which a rerun cannot read; save it first")
    location = Location(str(file.absolute()), path, file.stat().st_size)
    targets = {location.address: str(file.resolve())}
    return Listing(str(file.parent), True, {encodable(file.name): location}, targets=targets)


def _is_ours(folder: Path) -> bool:
    made_by_run = (folder / "corpus" / LOCK_NAME).exists() and (folder / "recipe.toml").exists()
    return made_by_run or (folder / LOCK_NAME).exists()


def _list_folder(root: str, starts: list[Path], out: Path, ignore: Sequence[str]) -> Listing:
    listing = Listing(root, False)
    top, output = Path(root).absolute(), out.resolve()
    prefix = str(top).rstrip("/") + "/"

    def below(path: str) -> str:
        return encodable(path.removeprefix(prefix))

    def walk(path: str, target: str, above: frozenset[str]) -> Iterator[tuple[str, int | None]]:
        """Each file with its size, and with None each thing that is passed over."""
        if path != str(top) and listing.leaves_out(below(path), ignore):
            yield path, None
            return
        try:
            status = os.stat(path)  # noqa: PTH116 (pathlib would double the cost of a listing)
        except FileNotFoundError:
            raise LmprepError(f"{path} is a link to nothing; fix it, or pass --ignore") from None
        if stat.S_ISREG(status.st_mode):
            listing.targets[path] = target
            yield path, status.st_size
        elif not stat.S_ISDIR(status.st_mode) or target in above:
            yield path, None
        elif target == str(output):
            return
        elif Path(path) != top and _is_ours(Path(path)):
            yield path, None
        else:
            for entry in os.scandir(path):
                inner = os.path.realpath(entry) if entry.is_symlink() else f"{target}/{entry.name}"
                yield from walk(entry.path, inner, above | {target})

    for start in (each.absolute() for each in starts):
        between = [top / each for each in start.relative_to(top).parents[:-1]]
        if start != top and start.resolve().is_relative_to(output):
            continue
        found = walk(str(start), str(start.resolve()), frozenset())
        for path, size in [(str(start), None)] if any(map(_is_ours, between)) else found:
            if size is None:
                listing.passed_over.add(below(path))
            else:
                listing.files[below(path)] = Location(path, listing.shown(below(path)), size)
    return listing


def _list_url(url: str, ignore: Sequence[str]) -> Listing:
    root, is_file, objects = remote.list_objects(url)
    listing = Listing(remote.redact(root), is_file)
    for below, found in objects.items():
        if not is_file and listing.leaves_out(below, ignore):
            listing.passed_over.add(below)
        else:
            shown = remote.redact(found.url)
            listing.files[below] = Location(found.url, shown, found.size, found.version)
    return listing
