"""The manifest of a shards folder, whether `shard` or `import` made it.

Where a source's tokens lie (`spans` of `files`) is kept apart from what they are (`segments`),
so one reader serves `bin` shards, `pt` shards and other tools' files.
"""

import gc
import re
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, NotRequired, Self, TypedDict

from pydantic import Field

from lmprep.errors import LmprepError
from lmprep.storage.manifests import FileRecord, Manifest
from lmprep.storage.records import Record, added
from lmprep.tokenize.info import TokenizerInfo

SPLITS = ("train", "val")
DEFAULT_SHARD_TOKENS = 2_000_000_000
TOKENIZER_FOLDER = "tokenizer"
RESTORE_SHARDS = "restore it, or make the shards again"

SplitName = tuple[str, str]  # a source and a split


def tokenizer_files(tokenizer: TokenizerInfo | None) -> list[FileRecord]:
    """The files of the tokenizer that a folder carries, relative to that folder."""
    return [
        file.changed(path=f"{TOKENIZER_FOLDER}/{file.path}")
        for file in (tokenizer.files if tokenizer else [])
    ]


def file_name(source: str) -> str:
    """A source's name as a safe file name. `urllib.parse.unquote` gives the name back."""
    unsafe = r"[\x00-\x1f/\\%]|^\.|\.(?=json$)"  # the last, so that none is called manifest.json
    return re.sub(unsafe, lambda match: f"%{ord(match[0]):02X}", source)


class TokenFile(FileRecord):
    """A file that holds `tokens` little-endian ids, from byte `offset` on."""

    dtype: str
    tokens: int
    offset: int = 0
    # Set for `pt`: rows of stride + 1 ids, the last of which repeats what follows the row.
    stride: int | None = None
    in_place: bool = False  # another tool's file: lmprep never changes or deletes it


class FileSpan(NamedTuple):
    """Tokens `start` up to `stop` of the token file with the path `file`."""

    file: str
    start: int
    stop: int


class SourceSegment(Record):
    """A stretch of a source, in whole documents. For `bin` it is one shard."""

    tokens: int
    digest: str  # see identity.py
    documents: int | None = None  # None, with `index`, if an import has no document boundaries
    index: FileRecord | None = None
    origins: FileRecord | None = None
    made_from: str | None = None  # a hash of the inputs that lmprep wrote it from
    arrival: int | None = None  # the place of its inputs in the corpus, for the order of `cat`
    masks: FileRecord | None = added(None)  # of conversations; see masks.py

    def sidecars(self) -> list[FileRecord]:
        return [file for file in (self.index, self.origins, self.masks) if file]


class SourceSplit(Record):
    """One flat sequence of tokens. `spans` and `segments` each cover it, in order."""

    source: str
    split: Literal["train", "val"]
    spans: list[FileSpan]
    segments: list[SourceSegment]

    @classmethod
    def of(
        cls, source: str, split: str, spans: list[FileSpan], segments: list[SourceSegment]
    ) -> "SourceSplit":
        fields = {"source": source, "split": split, "spans": spans, "segments": segments}
        return cls.model_validate(fields)

    @property
    def tokens(self) -> int:
        return sum(segment.tokens for segment in self.segments)

    @property
    def documents(self) -> int | None:
        counts = [segment.documents for segment in self.segments]
        return None if None in counts else sum(filter(None, counts))

    def sidecars(self) -> list[FileRecord]:
        return [file for part in self.segments for file in part.sidecars()]


class SplitSummary(TypedDict):
    tokens: int
    documents: int | None  # None if an import has no document boundaries
    files: int


class ShardsSummary(TypedDict):
    """What `shard` and `import_tokens` return."""

    format: Literal["bin", "pt", "imported"]
    vocab_size: int
    tokenizer: str | None  # its hash
    tokens: int
    sources: dict[str, dict[str, SplitSummary]]  # by source, then by split
    lost_text: NotRequired[dict[str, float]]  # by source, if the tokenizer loses characters


class ShardsManifest(Manifest):
    KIND: ClassVar[str] = "shards"
    MADE_BY: ClassVar[str] = "lmprep shard"

    format: Literal["bin", "pt", "imported"]
    vocab_size: int
    tokenizer: TokenizerInfo | None = None  # its files are in TOKENIZER_FOLDER
    settings: dict[str, Any] = Field(default_factory=dict)
    counts: dict[str, Any] = Field(default_factory=dict)  # the corpus's, per source
    lost_text: dict[str, float] = added({})  # the share of each source's characters, if any
    sequences: list[SourceSplit]
    files: list[TokenFile]
    other_files: list[FileRecord] = Field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> Self:
        # Trillions of tokens mean 100,000s of objects here and no cycles. Searching them for
        # garbage again and again, as they are made, would more than double the time.
        collecting = gc.isenabled()
        gc.disable()
        try:
            return super().read(folder)
        finally:
            if collecting:
                gc.enable()

    @classmethod
    def read_to_update(cls, folder: Path, command: str) -> Self:
        manifest = cls.read(folder)
        maker = "import" if manifest.format == "imported" else "shard"
        if maker != command:
            raise LmprepError(
                f"{folder} was made by `lmprep {maker}`; choose another output folder. "
                "A recipe's data.shards can list both"
            )
        return manifest

    def stored_files(self) -> list[FileRecord]:
        sidecars = [file for sequence in self.sequences for file in sequence.sidecars()]
        return [*self.files, *sidecars, *self.other_files, *tokenizer_files(self.tokenizer)]

    def own_files(self) -> list[FileRecord]:
        in_place = {file.path for file in self.files if file.in_place}
        return [file for file in self.stored_files() if file.path not in in_place]

    @property
    def chat_sources(self) -> list[str]:
        """Those that hold conversations. Each of their segments has masks."""
        return sorted({s.source for s in self.sequences if s.segments and s.segments[0].masks})

    @property
    def chat_template(self) -> str | None:
        """That of its conversations, if it has any."""
        return self.tokenizer.chat_template if self.tokenizer and self.chat_sources else None

    def find(self, source: str, split: str) -> SourceSplit | None:
        return next((s for s in self.sequences if (s.source, s.split) == (source, split)), None)

    def summary(self) -> ShardsSummary:
        sources: dict[str, dict[str, SplitSummary]] = {}
        for sequence in self.sequences:
            sources.setdefault(sequence.source, {})[sequence.split] = {
                "tokens": sequence.tokens,
                "documents": sequence.documents,
                "files": len({span.file for span in sequence.spans}),
            }
        summary: ShardsSummary = {
            "format": self.format,
            "vocab_size": self.vocab_size,
            "tokenizer": self.tokenizer.hash if self.tokenizer else None,
            "tokens": sum(sequence.tokens for sequence in self.sequences),
            "sources": sources,
        }
        if self.lost_text:
            summary["lost_text"] = self.lost_text
        return summary
