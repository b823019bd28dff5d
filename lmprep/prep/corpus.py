"""The stored form of a corpus: its manifest, and how to read its Parquet parts."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, Literal, NotRequired, Self, TypedDict, cast

import pyarrow as pa
import pyarrow.parquet as pq

from lmprep.errors import LmprepError
from lmprep.progress import warn
from lmprep.storage.files import StrPath
from lmprep.storage.manifests import FileRecord, Manifest
from lmprep.storage.records import Record, added

Split = Literal["train", "val"]
Dedup = Literal["none", "exact", "near"]
OnError = Literal["fail", "skip"]
TextMode = Literal["file", "line", "separator"]
Format = Literal["parquet", "arrow", "jsonl", "json", "csv", "tsv", "text", "wet", "tar", "zip"]

SPLITS: tuple[Split, ...] = ("train", "val")
# The columns of every part. Kept fields and scores follow them.
SCHEMA = pa.schema([("text", pa.large_string()), ("file", pa.string()), ("row", pa.int64())])
OWN_COLUMNS = (*SCHEMA.names, "source", "split")  # every document has these
# Fatal, unless --on-error skip.
FAULTS = ("missing", "wrong_type", "malformed", "unknown_role", "no_assistant_turn")
# A record may be dropped for any reason. These are stored first, and others by name.
_FIRST_REASONS = ("null", "empty", *FAULTS, "too_short", "duplicate", "near_duplicate", "excluded")
WORK_FOLDER = ".lmprep-ingest"  # exists only while an ingest or a curate is unfinished


class UnreadInputs(TypedDict):
    max_bytes: int
    files: int  # that were not read to their end
    first_file: str


class EditCounts(TypedDict):
    documents: int  # that were changed
    bytes: int  # by which those grew or shrank


class SourceCounts(TypedDict):
    """`Counts`, as results give them."""

    read: int
    kept: int
    repaired: int
    dropped: dict[str, int]
    unread: NotRequired[UnreadInputs]  # only if --max-bytes ran out
    nulls: NotRequired[dict[str, int]]  # how often each condition was null, and so false
    edited: NotRequired[dict[str, EditCounts]]
    moved: NotRequired[dict[str, int]]  # to each of its buckets
    received: NotRequired[dict[str, int]]  # from the source whose bucket it is


def add_counts(first: Any, second: Any) -> Any:
    """The sum of two numbers, or of two nested dicts of them."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return first + second
    return first | {k: add_counts(first[k], v) if k in first else v for k, v in second.items()}


class Counts(Record):
    """Records read = kept + dropped. `repaired` counts kept documents with a lone surrogate."""

    read: int = 0
    kept: int = 0
    repaired: int = 0
    dropped: dict[str, int] = {}
    nulls: dict[str, int] = added({})
    edited: dict[str, dict[str, int]] = added({})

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
        total = cls.of(
            [part for group in groups for part in group.parts],
            read=sum(group.counts.read for group in groups),
            repaired=sum(group.counts.repaired for group in groups),
            dropped=sum((Counter(group.counts.dropped) for group in groups), Counter[str]()),
        )
        return total.changed(
            nulls=reduce(add_counts, (group.counts.nulls for group in groups), {}),
            edited=reduce(add_counts, (group.counts.edited for group in groups), {}),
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
    dropped: FileRecord | None = added(None)  # each dropped record's origin and reason
    measures: FileRecord | None = added(None)  # a sample of the values that `curate` tested
    moved_from: str | None = added(None)  # for a bucket, the source that it was taken from

    @property
    def files(self) -> list[FileRecord]:
        return [*(part.file for part in self.parts), *filter(None, [self.dropped, self.measures])]


class KeptField(Record):
    """A field of the input that is stored as a further column. Where absent, it is null."""

    path: str  # as in --text-field
    type: str  # Arrow's name for it, such as "string" or "double"; "null" if it has no value


class ReadSettings(Record):
    """All that decides which documents a source's inputs give."""

    text_fields: list[str] = []
    text_mode: TextMode = "file"
    separator: str | None = None
    encoding: str | None = None
    strip: bool = added(False)
    min_chars: int = 0
    val_fraction: float = 0.0
    dedup: Dedup = "none"
    exclude: str | None = None  # a hash of the excluded n-grams
    records: str | None = added(None)  # the path to them inside a JSON object
    chat: str | None = added(None)  # the text field, if it holds conversations
    kept_fields: dict[str, KeptField] = added({})  # by the name of the column
    where: str | None = added(None)
    where_fields: dict[str, KeptField] = added({})  # that `where` reads, and that are not kept

    @property
    def read_fields(self) -> dict[str, KeptField]:
        """What a reader gives beside the text."""
        return self.kept_fields | self.where_fields


class CorpusSource(Record):
    settings: ReadSettings
    asked_fields: list[str] = []  # --text-field
    on_error: OnError
    max_bytes: int | None
    found_in: str | None  # the name of the bare folder that made this source
    pinned: int | None = None  # the hash of a text that stays in training for good
    unread: list[str] = added([])  # the inputs that --max-bytes left unread, or partly read
    scores: list[str] = added([])  # the columns that `curate` added

    @property
    def columns(self) -> list[str]:
        """Its kept fields and scores."""
        return [*self.settings.kept_fields, *self.scores]


class StoredRule(Record):
    """A document stays if it meets `keep`."""

    name: str
    keep: str
    sources: list[str] | None = None  # that it applies to; None for all


class CurateSettings(Record):
    """All that decides what `curate` makes of a corpus."""

    edits: dict[str, list[str] | None] = {}  # in order, each with the sources that it applies to
    scores: dict[str, str] = {}  # each scorer's fingerprint
    rules: list[StoredRule] = []
    exclude: str | None = None  # a hash of the excluded n-grams
    dedup: Dedup = "none"
    buckets: list[tuple[str, str]] = []  # a name and a condition


class Curation(Record):
    settings: CurateSettings
    earlier: dict[str, dict[str, Any]]  # `counts()` of the corpus that it was made from


class CorpusManifest(Manifest):
    KIND = "corpus"
    MADE_BY = "lmprep ingest (or curate)"

    sources: dict[str, CorpusSource]
    groups: list[Group]  # in arrival order
    passed_over: list[str] = added([])  # files beside the inputs that were not read
    exclusions: FileRecord | None = added(None)  # the phrases of every --exclude so far
    curation: Curation | None = added(None)  # if `curate` made it

    @classmethod
    def read(cls, folder: Path) -> Self:
        manifest = super().read(folder)
        if (folder / WORK_FOLDER).exists():
            warn(
                f"the latest `lmprep ingest` or `curate` into {folder} is unfinished; "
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

    def own_counts(self) -> dict[str, SourceCounts]:
        """What the command that made the corpus did, by the source that it read."""
        buckets = {group.source for group in self.groups if group.moved_from}
        groups: dict[str, list[Group]] = {n: [] for n in self.sources if n not in buckets}
        for group in self.groups:
            groups[group.moved_from or group.source].append(group)
        counts = {name: cast(SourceCounts, Counts.total(g).plain()) for name, g in groups.items()}
        for group in self.groups:
            if group.moved_from:
                moved = counts[group.moved_from].setdefault("moved", {})
                moved[group.source] = moved.get(group.source, 0) + group.counts.kept
        for name, source in self.sources.items():
            if source.unread and source.max_bytes:
                counts[name]["unread"] = UnreadInputs(
                    max_bytes=source.max_bytes,
                    files=len(source.unread),
                    first_file=source.unread[0],
                )
        return counts

    def counts(self) -> dict[str, SourceCounts]:
        """From the rows that `ingest` read, through every `curate`, to what each source holds.

        For each, read + received = dropped + moved + kept.
        """
        if self.curation is None:
            return self.own_counts()
        chained: dict[str, Any] = {}
        for name, own in self.own_counts().items():
            moved, earlier = own.get("moved", {}), self.curation.earlier[name]
            kept = own["kept"] - sum(moved.values())
            chained[name] = add_counts(earlier, {**own, "read": 0}) | {"kept": kept}
            for bucket, count in moved.items():
                chained[bucket] = Counts(kept=count).plain() | {"received": {name: count}}
        return {name: chained[name] for name in self.sources}

    def stored_files(self) -> list[FileRecord]:
        files = [file for group in self.groups for file in group.files]
        return files + ([self.exclusions] if self.exclusions else [])


def read_part(
    folder: StrPath, part: Part, columns: Sequence[str] | None = None
) -> Iterator[pa.RecordBatch]:
    """A batch per row group, of all columns unless some are named."""
    path = Path(folder) / part.file.path
    fix = "run the same `lmprep ingest` again (or `curate`) to remake it"
    part.file.check(Path(folder), fix, contents=False)
    try:
        with pq.ParquetFile(path, pre_buffer=False, page_checksum_verification=True) as file:
            for number in range(file.num_row_groups):
                table = file.read_row_group(number, columns, use_threads=False)
                yield from table.to_batches()
    except (pa.ArrowException, OSError) as error:
        raise LmprepError(f"{path} is damaged ({error}); {fix}") from None
