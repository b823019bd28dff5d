"""What other stages record about a tokenizer. Reading it loads no tokenizer library."""

from typing import Any, Literal

from lmprep.storage.manifests import FileRecord
from lmprep.storage.records import Record, added

MODEL_NAME = "tokenizer.model"
JSON_NAME = "tokenizer.json"
CONFIG_NAME = "tokenizer_config.json"

TokenizerKind = Literal["sentencepiece", "huggingface", "bytes"]


def id_dtype(vocab_size: int) -> str:
    """The type in which ids are encoded, written, read and hashed."""
    return "uint16" if vocab_size <= 1 << 16 else "int32"


class TokenizerInfo(Record):
    kind: TokenizerKind
    hash: str  # of the kind, the file's content and `eod_id`
    vocab_size: int  # the largest id + 1
    eod_id: int
    bos_id: int | None
    files: list[FileRecord]  # relative to the folder that the tokenizer is saved in
    # False for imported tokens that have no separator. `eod_id` then only opens a text.
    ends_documents: bool = added(True)
    config: dict[str, Any] = added({})  # `FolderSettings.for_exports`; only conversations use it

    def encodes_as(self, other: "TokenizerInfo | None") -> bool:
        """Whether the two differ at most in their `config`."""
        return other is not None and self.changed(config=other.config) == other

    @property
    def chat_template(self) -> str | None:
        """Of several named ones, the default."""
        found = self.config.get("chat_template")
        if isinstance(found, list):
            named = (each for each in found if isinstance(each, dict))
            found = next((e.get("template") for e in named if e.get("name") == "default"), None)
        return found if isinstance(found, str) else None
