"""Check or read any folder that lmprep made, whatever its kind."""

import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from lmprep.errors import LmprepError, listed
from lmprep.shards.verify import file_faults, verify_shards
from lmprep.storage.files import StrPath
from lmprep.storage.manifests import MANIFEST_NAME, folder_kind, no_manifest

# The kinds that are checked by their files' hashes alone. Only the one needed is imported.
_MANIFESTS = {
    "corpus": ("lmprep.prep.corpus", "CorpusManifest"),
    "tokenizer": ("lmprep.tokenize.manifest", "TokenizerManifest"),
    "tokens": ("lmprep.shards.interchange.exporting", "TokensManifest"),
    "checkpoint": ("lmprep.curriculum.accounting.run_folder", "CheckpointManifest"),
    "model": ("lmprep.train.export.exporting", "ExportManifest"),
}


def kind_of(folder: Path) -> str:
    if (kind := folder_kind(folder)) is None:
        raise no_manifest(folder)
    return kind


def _faults(folder: Path, kind: str) -> list[str]:
    if kind == "shards":
        return verify_shards(folder)
    if kind == "run":
        from lmprep.curriculum.accounting.run_folder import StoredRun

        return StoredRun(folder).faults()
    if kind not in _MANIFESTS:
        return [f"{folder / MANIFEST_NAME} is of the unknown kind {kind!r}: damaged, or too new"]
    module, name = _MANIFESTS[kind]
    return file_faults(folder, getattr(importlib.import_module(module), name).read(folder))


def verify(folder: StrPath) -> dict[str, Any]:
    """Check every hash, size, index and id range of a folder that lmprep made.

    Returns `{"kind", "ok": True}`, or raises `LmprepError` naming each damaged file.
    """
    kind = kind_of(Path(folder))
    if faults := _faults(Path(folder), kind):
        raise LmprepError(
            f"{folder} is damaged; restore these from a copy, or make them again:{listed(faults)}"
        )
    return {"kind": kind, "ok": True}


def documents(
    folder: StrPath, *, source: str | None = None, split: Literal["train", "val"] | None = None
) -> Iterator[dict[str, Any]]:
    """The documents of a corpus or of shards, in stored order, as `lmprep cat` prints them."""
    kind = kind_of(Path(folder))
    if kind == "corpus":
        from lmprep.prep.corpus import iter_documents
    elif kind == "shards":
        from lmprep.shards.documents import iter_documents
    else:
        raise LmprepError(f"{folder} is a {kind} folder; name a corpus or shards")
    return iter_documents(folder, source, split)
