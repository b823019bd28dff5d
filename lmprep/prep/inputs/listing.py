"""The files that one PATH names: a file, a folder, a glob or a URL."""

import glob
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from lmprep.errors import LmprepError, suggest
from lmprep.prep.file_names import is_leftover
from lmprep.storage import remote
from lmprep.storage.files import LOCK_NAME
from lmprep.storage.streams import Location


@dataclass
class Listing:
    root: str  # the folder that the keys of `files` are below, fit to be shown
    is_file: bool  # the PATH named just this file
    files: dict[str, Location] = field(default_factory=dict)
    passed_over: list[str] = field(default_factory=list)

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


def list_path(path: str, out: Path) -> Listing:
    """Everything below `path` but leftovers and what lmprep wrote, `out` above all."""
    if remote.is_url(path):
        return _list_url(path)
    path = os.path.expanduser(path.removeprefix("file://"))  # noqa: PTH111 (keeps "" as it is)
    if path and Path(path).exists():
        if Path(path).resolve().is_relative_to(out.resolve()) and (
            Path(path).is_dir() or (out / LOCK_NAME).exists()
        ):
            _refuse_output(path, out)
        return _list_folder(path, [Path(path)], out) if Path(path).is_dir() else _list_file(path)
    matches = sorted(glob.glob(path, recursive=True))  # noqa: PTH207 (takes absolute patterns)
    if not matches:
        raise _not_found(path)
    parts = Path(path).parts
    fixed = next(number for number, part in enumerate(parts) if glob.has_magic(part))
    return _list_folder(str(Path(*parts[:fixed])), [Path(match) for match in matches], out)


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
    return Listing(str(file.parent), True, {encodable(file.name): location})


def _is_ours(folder: Path) -> bool:
    made_by_run = (folder / "corpus" / LOCK_NAME).exists() and (folder / "recipe.toml").exists()
    return made_by_run or (folder / LOCK_NAME).exists()


def _list_folder(root: str, starts: list[Path], out: Path) -> Listing:
    listing = Listing(root, False)
    top, output = Path(root).absolute(), out.resolve()
    prefix = str(top).rstrip("/") + "/"

    def walk(path: str, above: frozenset[tuple[int, int]]) -> Iterator[tuple[str, int | None]]:
        """Each file with its size, and with None each thing that is passed over."""
        try:
            status = os.stat(path)  # noqa: PTH116 (pathlib would double the cost of a listing)
        except FileNotFoundError:
            raise LmprepError(f"{path} is a link to nothing; fix or remove it") from None
        identity = (status.st_dev, status.st_ino)
        if stat.S_ISREG(status.st_mode):
            yield path, status.st_size
        elif not stat.S_ISDIR(status.st_mode) or identity in above:
            yield path, None
        elif Path(path).resolve() == output:
            return
        elif Path(path) != top and _is_ours(Path(path)):
            yield path, None
        else:
            for entry in os.scandir(path):
                if is_leftover(entry.name):
                    yield entry.path, None
                else:
                    yield from walk(entry.path, above | {identity})

    for start in (each.absolute() for each in starts):
        between = [top / each for each in start.relative_to(top).parents[:-1]]
        if start != top and start.resolve().is_relative_to(output):
            continue
        strays = any(is_leftover(part) for part in start.relative_to(top).parts)
        hidden = strays or any(map(_is_ours, between))
        for path, size in [(str(start), None)] if hidden else walk(str(start), frozenset()):
            below = encodable(path.removeprefix(prefix))
            shown = below if root == "." else f"{root.rstrip('/')}/{below}"
            if size is None:
                listing.passed_over.append(shown)
            else:
                listing.files[below] = Location(path, shown, size)
    return listing


def _list_url(url: str) -> Listing:
    root, is_file, objects = remote.list_objects(url)
    listing = Listing(remote.redact(root), is_file)
    for below, found in objects.items():
        shown = remote.redact(found.url)
        if not is_file and any(map(is_leftover, below.split("/"))):
            listing.passed_over.append(shown)
        else:
            listing.files[below] = Location(found.url, shown, found.size, found.version)
    return listing
