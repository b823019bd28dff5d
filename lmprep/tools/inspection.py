"""Check or read any folder that lmprep made, whatever its kind."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal, TypedDict, cast

from lmprep.curriculum.accounting.record import StoredRecord
from lmprep.curriculum.accounting.run_folder import CheckpointManifest, StoredRun
from lmprep.curriculum.accounting.search_folder import SearchManifest
from lmprep.errors import LmprepError, listed
from lmprep.prep.corpus import CorpusManifest
from lmprep.prep.documents import iter_documents as corpus_documents
from lmprep.prep.documents import iter_dropped
from lmprep.shards.documents import Document
from lmprep.shards.documents import iter_documents as shards_documents
from lmprep.shards.interchange.exporting import TokensManifest
from lmprep.shards.verify import file_faults, verify_shards
from lmprep.storage.files import StrPath
from lmprep.storage.manifests import MANIFEST_NAME, Manifest, folder_kind, no_manifest
from lmprep.tokenize.manifest import TokenizerManifest
from lmprep.train.export.manifest import ExportManifest

# The kinds that are checked by their files' hashes alone.
_MANIFESTS: dict[str, type[Manifest]] = {
    "corpus": CorpusManifest,
    "tokenizer": TokenizerManifest,
    "tokens": TokensManifest,
    "checkpoint": CheckpointManifest,
    "model": ExportManifest,
}


class Verified(TypedDict):
    kind: str
    ok: Literal[True]


def kind_of(folder: Path) -> str:
    if (kind := folder_kind(folder)) is None:
        raise no_manifest(folder)
    return kind


def _faults(folder: Path, kind: str) -> list[str]:
    if kind == "shards":
        return verify_shards(folder)
    if kind == "run":
        return StoredRun(folder).faults()
    if kind == "record":
        return StoredRecord(folder).faults()
    if kind == "search":
        search = SearchManifest.read(folder)
        runs = [*search.result["proxies"], *search.result["confirmations"].values()]
        faults = (fault for each in runs for fault in StoredRun(folder / each["run"]).faults())
        return [*file_faults(folder, search), *faults]
    if kind not in _MANIFESTS:
        return [f"{folder / MANIFEST_NAME} is of the unknown kind {kind!r}: damaged, or too new"]
    return file_faults(folder, _MANIFESTS[kind].read(folder))


def verify(folder: StrPath) -> Verified:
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
    folder: StrPath,
    *,
    source: str | None = None,
    split: Literal["train", "val"] | None = None,
    where: str | None = None,
    dropped: bool = False,
) -> Iterator[Document]:
    """The documents of a corpus or of shards, in stored order, as `lmprep cat` prints them.

    `where` is a condition in SQL. With `dropped`, each has only `source`, `file`, `row`, `reason`.
    """
    kind = kind_of(Path(folder))
    if dropped and split:
        raise LmprepError("a dropped document is in no split; leave out --split or --dropped")
    if kind == "corpus" and dropped:
        return cast(Iterator[Document], iter_dropped(folder, source, where))
    if kind == "corpus":
        return cast(Iterator[Document], corpus_documents(folder, source, split, where))
    if kind != "shards":
        raise LmprepError(f"{folder} is a {kind} folder; name a corpus or shards")
    if dropped or where is not None:
        raise LmprepError(f"{folder} holds shards; for --where and --dropped, name their corpus")
    return shards_documents(folder, source, split)
