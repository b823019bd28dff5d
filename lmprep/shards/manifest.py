"""The manifest of a shards folder, whether `shard` or `import` made it.

Where a source's tokens lie (`spans` of `files`) is kept apart from what they are (`segments`),
so one reader serves `bin` shards, `pt` shards and other tools' files.
"""

from typing import Any, ClassVar, Literal, NamedTuple

from lmprep.manifests import FileRecord, Manifest, Record
from lmprep.tokenize.info import TokenizerInfo

SPLITS = ("train", "val")
TOKENIZER_FOLDER = "tokenizer"


def id_dtype(vocab_size: int) -> str:
    """The type in which ids are written, read and hashed."""
    return "uint16" if vocab_size <= 1 << 16 else "int32"


class TokenFile(FileRecord):
    """A file that holds `tokens` little-endian ids, from byte `offset` on."""

    dtype: str
    tokens: int
    offset: int = 0
    # Set for `pt`: rows of stride + 1 ids, the last of which repeats what follows the row.
    stride: int | None = None


class Span(NamedTuple):
    """Tokens `start` up to `stop` of the token file with the path `file`."""

    file: str
    start: int
    stop: int


class Segment(Record):
    """A stretch of a source, in whole documents. For `bin` it is one shard."""

    tokens: int
    digest: str  # see identity.py
    documents: int | None = None  # None, with `index`, if an import has no document boundaries
    index: FileRecord | None = None
    origins: FileRecord | None = None
    made_from: str | None = None  # hash of the corpus parts and settings, for reruns


class SourceSplit(Record):
    """One flat sequence of tokens. `spans` and `segments` each cover it, in order."""

    source: str
    split: Literal["train", "val"]
    spans: list[Span]
    segments: list[Segment]

    @property
    def tokens(self) -> int:
        return sum(segment.tokens for segment in self.segments)

    @property
    def documents(self) -> int | None:
        counts = [segment.documents for segment in self.segments]
        return None if None in counts else sum(filter(None, counts))

    def sidecars(self) -> list[FileRecord]:
        return [file for part in self.segments for file in (part.index, part.origins) if file]


class ShardsManifest(Manifest):
    KIND: ClassVar[str] = "shards"
    MADE_BY: ClassVar[str] = "lmprep shard"

    format: Literal["bin", "pt", "imported"]
    vocab_size: int
    tokenizer: TokenizerInfo | None = None  # its files are in TOKENIZER_FOLDER
    settings: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    counts: dict[str, Any] = {}  # noqa: RUF012; per source: records read, kept and dropped
    sequences: list[SourceSplit]
    files: list[TokenFile]
    other_files: list[FileRecord] = []  # noqa: RUF012

    def stored_files(self) -> list[FileRecord]:
        tokenizer = [
            file.model_copy(update={"path": f"{TOKENIZER_FOLDER}/{file.path}"})
            for file in (self.tokenizer.files if self.tokenizer else [])
        ]
        sidecars = [file for sequence in self.sequences for file in sequence.sidecars()]
        return [*self.files, *sidecars, *self.other_files, *tokenizer]

    def summary(self) -> dict[str, Any]:
        """What `shard --json` and `import --json` print."""
        sources: dict[str, dict[str, Any]] = {}
        for sequence in self.sequences:
            sources.setdefault(sequence.source, {})[sequence.split] = {
                "tokens": sequence.tokens,
                "documents": sequence.documents,
                "files": len({span.file for span in sequence.spans}),
            }
        return {
            "format": self.format,
            "vocab_size": self.vocab_size,
            "tokenizer": self.tokenizer.hash if self.tokenizer else None,
            "tokens": sum(sequence.tokens for sequence in self.sequences),
            "sources": sources,
        }
