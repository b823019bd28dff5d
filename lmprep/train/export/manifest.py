"""The manifest of an exported model. Reading it needs no torch."""

from typing import ClassVar

from lmprep.storage.manifests import FileRecord, Manifest


class ExportManifest(Manifest):
    KIND: ClassVar[str] = "model"
    MADE_BY: ClassVar[str] = "lmprep export"

    format: str
    step: int
    data_digest: str
    files: list[FileRecord]

    def stored_files(self) -> list[FileRecord]:
        return self.files
