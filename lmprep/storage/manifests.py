"""What all output folders share: a versioned, self-checking `manifest.json`, written last."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, Self

from lmprep.errors import LmprepError
from lmprep.storage.files import (
    LOCK_NAME,
    flush,
    hash_file,
    hash_json,
    new_hash,
    read_json,
    staged,
    write_atomic,
)
from lmprep.storage.records import Record

MANIFEST_NAME = "manifest.json"


class FileRecord(Record):
    """A stored file. `path` is relative to the folder of the manifest that lists it."""

    path: str
    size: int
    hash: str

    @classmethod
    def of(cls, folder: Path, path: str) -> "FileRecord":
        return FileRecord(
            path=path, size=(folder / path).stat().st_size, hash=hash_file(folder / path)
        )

    def fault(self, folder: Path, *, contents: bool = True) -> str | None:
        """What is wrong with the file, if anything. Without `contents`, its bytes go unread."""
        path = folder / self.path
        if not path.is_file():
            return f"{path} is missing"
        if (size := path.stat().st_size) != self.size:
            return f"{path} has {size:,} bytes, but its manifest says {self.size:,}"
        if contents and hash_file(path) != self.hash:
            return f"{path} has changed: its hash differs from the one in its manifest"
        return None

    def check(self, folder: Path, fix: str, *, contents: bool = True) -> None:
        """Raise the file's fault, if it has one, with the advice `fix`."""
        if fault := self.fault(folder, contents=contents):
            raise LmprepError(f"{fault}; {fix}")


def write_blocks(folder: Path, path: str, blocks: Iterable[bytes | memoryview]) -> FileRecord:
    """Write a file atomically, hashing it on the way."""
    digest, size = new_hash(), 0
    with staged(folder / path) as aside, aside.open("wb") as file:
        for block in blocks:
            digest.update(block)
            size += file.write(block)
    return FileRecord(path=path, size=size, hash=digest.hexdigest())


def name_by_contents(
    aside: Path, folder: Path, stem: str, suffix: str, *, temporary: bool = False
) -> FileRecord:
    """Move a finished file into `folder`, unless it is there. The caller flushes its new name.

    A `temporary` one need not outlast a power cut: a rerun checks its hash, and makes it again.
    """
    digest = hash_file(aside)
    file = FileRecord(path=f"{stem}-{digest[:16]}{suffix}", size=aside.stat().st_size, hash=digest)
    if file.fault(folder):
        if not temporary:
            flush(aside)
        aside.replace(folder / file.path)
    return file


def _read_json(path: Path) -> dict[str, Any]:
    stored = read_json(path, "restore it from a copy")
    if not isinstance(stored.get("kind"), str):
        raise LmprepError(f"{path} is damaged, or lmprep did not write it; check the path")
    return stored


def folder_kind(folder: Path) -> str | None:
    """What a finished folder holds ("corpus", "shards", ...); None if it has no manifest."""
    path = folder / MANIFEST_NAME
    return str(_read_json(path)["kind"]) if path.is_file() else None


def kind_if_ours(folder: Path) -> str | None:
    """`folder_kind`, for a folder that may hold another tool's manifest.json."""
    try:
        return folder_kind(folder)
    except LmprepError:
        return None


def no_manifest(folder: Path, command: str = "lmprep") -> LmprepError:
    """The error for a folder that should have been finished by `command`."""
    if not folder.exists():
        return LmprepError(f"{folder} does not exist; check the path, or make it with {command}")
    if (folder / LOCK_NAME).exists():
        return LmprepError(
            f"{folder} is unfinished: {folder / MANIFEST_NAME} is missing. "
            f"Run the same {command} command again; finished work is kept"
        )
    return LmprepError(f"{folder / MANIFEST_NAME} is missing; name a folder made by {command}")


class Manifest(Record):
    """The stored form adds `kind`, `format_version` and a `checksum` of all the rest."""

    KIND: ClassVar[str]
    MADE_BY: ClassVar[str]  # the command, for messages
    VERSION: ClassVar[int] = 1

    def stored_files(self) -> list[FileRecord]:
        """Every file that this manifest lists."""
        raise NotImplementedError

    def own_files(self) -> list[FileRecord]:
        """Those that lmprep wrote, and so may replace or delete."""
        return self.stored_files()

    @classmethod
    def read_to_update(cls, folder: Path, command: str) -> Self:
        """`read`, for a command that is about to write to the folder. A kind may refuse here."""
        return cls.read(folder)

    def write(self, folder: Path) -> None:
        stored = {"kind": self.KIND, "format_version": self.VERSION}
        stored |= self.plain()
        stored["checksum"] = hash_json(stored)
        write_atomic(folder / MANIFEST_NAME, json.dumps(stored, indent=1) + "\n")

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / MANIFEST_NAME
        if not path.is_file():
            raise no_manifest(folder, f"`{cls.MADE_BY}`")
        stored = _read_json(path)
        checksum, version = stored.pop("checksum", None), stored.get("format_version")
        if stored["kind"] == cls.KIND and isinstance(version, int) and version > cls.VERSION:
            raise LmprepError(
                f"{path} has format version {version}, and this lmprep reads up to "
                f"{cls.VERSION}; upgrade lmprep"
            )
        if checksum != hash_json(stored):
            raise LmprepError(
                f"{path} is damaged or was edited (its checksum differs); restore it from a copy"
            )
        if (kind := stored.pop("kind")) != cls.KIND:
            raise LmprepError(
                f"{folder} is a {kind} folder, not a {cls.KIND} folder; "
                f"name one made by `{cls.MADE_BY}`"
            )
        del stored["format_version"]
        try:
            return cls.model_validate(stored)
        except ValueError as error:
            raise LmprepError(f"cannot read {path}; upgrade lmprep. {error}") from None
