"""The manifest of a folder made by `lmprep tokenize`."""

from typing import Literal

from lmprep.storage.manifests import FileRecord, Manifest
from lmprep.storage.records import Record
from lmprep.tokenize.info import TokenizerInfo

ModelType = Literal["bpe", "unigram", "byte-bpe"]


class TokenizerSettings(Record):
    """The flags as given; None stands for a default that depends on the corpus."""

    model_type: ModelType
    vocab_size: int | None
    sample_bytes: int | None
    special: list[str]


class SourceReport(Record):
    sample_bytes: int
    bytes_per_token: float


class TokenizerManifest(Manifest):
    KIND = "tokenizer"
    MADE_BY = "lmprep tokenize"

    settings: TokenizerSettings
    corpus: str  # a hash of the corpus's files
    tokenizer: TokenizerInfo
    sources: dict[str, SourceReport]

    def stored_files(self) -> list[FileRecord]:
        return self.tokenizer.files
