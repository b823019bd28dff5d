"""The stored form of a corpus: its manifest, and how to read its Parquet parts."""

import functools
import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NotRequired, Self, TypedDict, cast

import pyarrow as pa
import pyarrow.parquet as pq

from lmprep.errors import LmprepError, suggest
from lmprep.progress import warn
from lmprep.storage.files import StrPath
from lmprep.storage.manifests import FileRecord, Manifest
from lmprep.storage.records import Record, added

Split = Literal["train", "val"]
Dedup = Literal["none", "exact", "near"]
OnError = Literal["fail", "skip"]
TextMode = Literal["file", "line", "separator"]
Format = Literal["parquet", "arrow", "jsonl", "json", "csv", "tsv", "text", "wet", "tar", "zip"]

# The columns of every part. Kept fields follow them.
SCHEMA = pa.schema([("text", pa.large_string()), ("file", pa.string()), ("row", pa.int64())])
# Fatal, unless --on-error skip.
FAULTS = ("missing", "wrong_type", "malformed", "unknown_role", "no_assistant_turn")
# A record may be dropped for any reason. These are stored first, and others by name.
_FIRST_REASONS = ("null", "empty", *FAULTS, "too_short", "duplicate", "near_duplicate", "excluded")
WORK_FOLDER = ".lmprep-ingest"  # exists only while an ingest is unfinished


class CorpusDocument(TypedDict):
    source: str
    split: Split
    file: str
    row: int
    text: str


class UnreadInputs(TypedDict):
    max_bytes: int
    files: int  # that were not read to their end
    first_file: str


class SourceCounts(TypedDict):
    """`Counts`, as results give them."""

    read: int
    kept: int
    repaired: int
    dropped: dict[str, int]
    unread: NotRequired[UnreadInputs]  # only if --max-bytes ran out


class Counts(Record):
    """Records read = kept + dropped. `repaired` counts kept documents with a lone surrogate."""

    read: int = 0
    kept: int = 0
    repaired: int = 0
    dropped: dict[str, int] = {}

    @classmethod
    def of(
        cls, parts: Iterable["Part"], *, read: int, repaired: int, dropped: Mapping[str, int]
    ) -> Self:
        """What `parts` hold is what was kept, and it must balance with the rest."""
        kept = sum(part.documents for part in parts)
        if read != kept + sum(dropped.values()):
            raise RuntimeError(f"read {read} records, but stored {kept} and dropped {dropped}")
        reasons = [*_FIRST_REASONS, *sorted(dropped)]
        in_order = {reason: dropped[reason] for reason in reasons if dropped.get(reason)}
        return cls(read=read, kept=kept, repaired=repaired, dropped=in_order)

    @classmethod
    def total(cls, groups: Sequence["Group"]) -> Self:
        return cls.of(
            [part for group in groups for part in group.parts],
            read=sum(group.counts.read for group in groups),
            repaired=sum(group.counts.repaired for group in groups),
            dropped=sum((Counter(group.counts.dropped) for group in groups), Counter[str]()),
        )


class Part(Record):
    """One Parquet file, of one source and split. It is never empty."""

    source: str
    split: Split
    file: FileRecord
    documents: int
    text_bytes: int


class StoredInput(Record):
    """An input file. `hash` is of its bytes, or for a URL of the version that the server gives."""

    file: str
    format: Format
    size: int | None
    hash: str


class Group(Record):
    """The unit of work and of reuse: some small inputs, or a byte range of a large one."""

    source: str
    held_out: bool  # the inputs came from --val
    inputs: list[StoredInput]
    span: tuple[int, int] | None
    key: str  # hashes the inputs and the settings
    cut_at: int | None  # what was left of --max-bytes, if it ran out in this group
    cut_in: str | None = added(None)  # the input in which it did
    text_bytes: int  # before duplicates were dropped
    counts: Counts
    notes: list[str]  # the first few skipped records and repairs
    binaries: list[str]  # inputs and members of archives that were passed over once opened
    parts: list[Part]


class KeptField(Record):
    """A field of the input that is stored as a further column. Where absent, it is null."""

    path: str  # as in --text-field
    type: str  # Arrow's name for it, such as "string", "int64" or "double"


class ReadSettings(Record):
    """All that decides which documents a source's inputs give."""

    text_fields: list[str] = []
    text_mode: TextMode = "file"
    separator: str | None = None
    encoding: str | None = None
    min_chars: int = 0
    val_fraction: float = 0.0
    dedup: Dedup = "none"
    exclude: str | None = None  # a hash of the excluded n-grams
    records: str | None = added(None)  # the path to them inside a JSON object
    chat: str | None = added(None)  # the text field, if it holds conversations
    kept_fields: dict[str, KeptField] = added({})  # by the name of the column


class CorpusSource(Record):
    settings: ReadSettings
    asked_fields: list[str] = []  # --text-field
    on_error: OnError
    max_bytes: int | None
    found_in: str | None  # the name of the bare folder that made this source
    pinned: int | None = None  # the hash of a text that stays in training for good
    unread: list[str] = added([])  # the inputs that --max-bytes left unread, or partly read


class CorpusManifest(Manifest):
    KIND = "corpus"
    MADE_BY = "lmprep ingest"

    sources: dict[str, CorpusSource]
    groups: list[Group]  # in arrival order
    passed_over: list[str] = added([])  # files beside the inputs that were not read
    exclusions: FileRecord | None = added(None)  # the phrases of every --exclude so far

    @classmethod
    def read(cls, folder: Path) -> Self:
        manifest = super().read(folder)
        if (folder / WORK_FOLDER).exists():
            warn(
                f"the latest `lmprep ingest` into {folder} is unfinished; "
                "this is the corpus as it was before that"
            )
        return manifest

    @classmethod
    def read_to_update(cls, folder: Path, command: str) -> Self:
        return super().read(folder)  # with no warning, as the unfinished work is about to be done

    @property
    def parts(self) -> list[Part]:
        """In stored order."""
        return [part for group in self.groups for part in group.parts]

    def counts(self) -> dict[str, SourceCounts]:
        """The "sources" mapping of `ingest --json`."""
        groups: dict[str, list[Group]] = {name: [] for name in self.sources}
        for group in self.groups:
            groups[group.source].append(group)
        counts = {name: cast(SourceCounts, Counts.total(g).plain()) for name, g in groups.items()}
        for name, source in self.sources.items():
            if source.unread and source.max_bytes:
                counts[name]["unread"] = UnreadInputs(
                    max_bytes=source.max_bytes,
                    files=len(source.unread),
                    first_file=source.unread[0],
                )
        return counts

    def stored_files(self) -> list[FileRecord]:
        return [part.file for part in self.parts] + ([self.exclusions] if self.exclusions else [])


def read_part(
    folder: StrPath, part: Part, columns: Sequence[str] | None = None
) -> Iterator[pa.RecordBatch]:
    """A batch per row group, of all columns unless some are named."""
    path = Path(folder) / part.file.path
    fix = "run the same `lmprep ingest` again to remake it"
    if fault := part.file.fault(Path(folder), contents=False):
        raise LmprepError(f"{fault}; {fix}")
    try:
        with pq.ParquetFile(path, pre_buffer=False, page_checksum_verification=True) as file:
            for number in range(file.num_row_groups):
                table = file.read_row_group(number, columns, use_threads=False)
                yield from table.to_batches()
    except (pa.ArrowException, OSError) as error:
        raise LmprepError(f"{path} is damaged ({error}); {fix}") from None


def _documents(folder: Path, parts: Iterable[Part]) -> Iterator[CorpusDocument]:
    for part in parts:
        for batch in read_part(folder, part, ["file", "row", "text"]):
            for document in batch.to_pylist():
                yield cast(CorpusDocument, {"source": part.source, "split": part.split} | document)


def _group_documents(folder: Path, group: Group, splits: Iterable[str]) -> Iterator[CorpusDocument]:
    places = {each.file: number for number, each in enumerate(group.inputs)}

    @functools.lru_cache(maxsize=2)
    def place(file: str) -> tuple[int, str]:
        """A member comes where its archive does, and there by name."""
        holders = (name for name in places if file.startswith(f"{name}/"))
        return places.get(file if file in places else next(holders, ""), len(places)), file

    by_split = [_documents(folder, [p for p in group.parts if p.split == s]) for s in splits]
    yield from heapq.merge(*by_split, key=lambda found: (place(found["file"]), found["row"]))


def iter_documents(
    folder: StrPath, source: str | None = None, split: str | None = None
) -> Iterator[CorpusDocument]:
    """Each document's source, split, file, row and text, in arrival order."""
    if split not in (None, "train", "val"):
        raise LmprepError(f"unknown split {split!r}; {suggest(str(split), ['train', 'val'])}")
    manifest = CorpusManifest.read(Path(folder))
    if source is not None and source not in manifest.sources:
        raise LmprepError(f"{folder} has no source {source!r}; {suggest(source, manifest.sources)}")
    for group in manifest.groups:
        if source in (None, group.source):
            yield from _group_documents(Path(folder), group, [split] if split else ["train", "val"])
