"""Places to copy files to and from: a folder, a prefix on S3, a repository on the Hub."""

import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lmprep.errors import LmprepError, require
from lmprep.storage.files import staged
from lmprep.storage.remote import filesystem_of, is_url, protocol_of


class FileChange(NamedTuple):
    path: str
    source: Path | None  # None deletes the file


class Store(ABC):
    """Paths are relative to `location`. Failures are the library's own; see `remote.request`."""

    fix: str  # what to do about a failure that does not pass

    def __init__(self, location: str) -> None:
        self.location = location

    @abstractmethod
    def sizes(self, folder: str) -> dict[str, int]:
        """Of each entry at the top, and of every file below `folder`. Empty if nothing is there."""

    @abstractmethod
    def get(self, path: str, target: Path) -> None:
        """The target's folder must exist."""

    @abstractmethod
    def apply(self, changes: Iterable[FileChange]) -> None:
        """In order, and each wholly or not at all."""

    def create(self) -> None:  # noqa: B027
        """Make the place, if writing a file would not."""


class FolderStore(Store):
    fix = "check the path, your access to it, and the disk's space"

    def sizes(self, folder: str) -> dict[str, int]:
        root = Path(self.location)
        if not root.exists():
            return {}
        files = (path for path in (root / folder).rglob("*") if path.is_file())
        return {str(p.relative_to(root)): p.lstat().st_size for p in (*root.iterdir(), *files)}

    def get(self, path: str, target: Path) -> None:
        shutil.copyfile(Path(self.location, path), target)

    def apply(self, changes: Iterable[FileChange]) -> None:
        for path, source in changes:
            if source:
                with staged(Path(self.location, path)) as aside:
                    shutil.copyfile(source, aside)
                continue
            Path(self.location, path).unlink(missing_ok=True)
            with suppress(OSError):  # stops at the first folder that still holds something
                for parent in Path(path).parents[:-1]:
                    Path(self.location, parent).rmdir()


class S3Store(Store):
    fix = (
        "check the bucket's name, and set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
        "AWS_PROFILE, to a key that may list, read, write and delete there"
    )

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._s3, self._root = filesystem_of(location), location.removeprefix("s3://")

    def sizes(self, folder: str) -> dict[str, int]:
        self._s3.invalidate_cache()
        try:
            top = self._s3.ls(self._root, detail=True)
        except FileNotFoundError as error:
            if error.__cause__:  # S3 itself said so, which it does only of a bucket
                raise
            return {}
        below = self._s3.find(f"{self._root}/{folder}", detail=True).values()
        sizes = {
            info["name"].removeprefix(f"{self._root}/"): info["size"] for info in (*top, *below)
        }
        return {path: size for path, size in sizes.items() if path}  # "" marks the folder itself

    def get(self, path: str, target: Path) -> None:
        self._s3.get_file(f"{self._root}/{path}", str(target))

    def apply(self, changes: Iterable[FileChange]) -> None:
        for path, source in changes:
            if source:
                self._s3.put_file(str(source), f"{self._root}/{path}")
            else:
                self._s3.rm_file(f"{self._root}/{path}")


class HubStore(Store):
    fix = "check the name, and log in with write access (`hf auth login`, or HF_TOKEN)"

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._hub = require("huggingface_hub", "hf")
        self._api, self._repo = self._hub.HfApi(), location.removeprefix("hf://")
        # Its bars would cut through the trainer's display.
        require("huggingface_hub.utils", "hf").disable_progress_bars()

    def sizes(self, folder: str) -> dict[str, int]:
        try:
            entries = list(self._api.list_repo_tree(self._repo, recursive=True))
        except self._hub.errors.RepositoryNotFoundError:
            return {}
        return {entry.path: entry.size for entry in entries if hasattr(entry, "size")}

    def get(self, path: str, target: Path) -> None:
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:  # it adds files of its own
            Path(self._api.hf_hub_download(self._repo, path, local_dir=folder)).replace(target)

    def apply(self, changes: Iterable[FileChange]) -> None:
        """As one commit, since the Hub limits their rate."""
        add, delete = self._hub.CommitOperationAdd, self._hub.CommitOperationDelete
        operations = [
            add(p, source) if source else delete(p) for p, source in dict(changes).items()
        ]
        self._api.create_commit(self._repo, operations, commit_message="Copy from lmprep")

    def create(self) -> None:
        self._api.create_repo(self._repo, private=True, exist_ok=True)
        if self._api.repo_info(self._repo).private is False:
            raise LmprepError(
                f"{self.location} is public; make it private on the Hub, or name a new repository"
            )


_URL_STORES: dict[str, type[S3Store | HubStore]] = {"s3": S3Store, "hf": HubStore}


def open_store(location: str) -> Store:
    return (
        _URL_STORES[protocol_of(location)](location) if is_url(location) else FolderStore(location)
    )
