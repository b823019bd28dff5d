"""What every kind of tokenizer offers, and the simplest kind: bytes."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lmprep.errors import LmprepError, suggest
from lmprep.prep.texts import text_buffers
from lmprep.progress import note
from lmprep.storage.files import hash_json, new_hash, write_atomic
from lmprep.storage.manifests import FileRecord
from lmprep.tokenize.compiled.encoder import ChunkEncoder
from lmprep.tokenize.compiled.pieces import Obstacle, Pieces
from lmprep.tokenize.info import TokenizerInfo, TokenizerKind, id_dtype
from lmprep.tokenize.spelling import END_OF_TEXT

Ids = Sequence[int] | np.ndarray
Encoded = tuple[np.ndarray, np.ndarray]  # flat ids, and each document's length


class SpecialToken(NamedTuple):
    id: int
    lstrip: bool = False  # whether it swallows the white space before it
    rstrip: bool = False


class NoSeparatorError(LmprepError):
    """A tokenizer does not say which of its tokens ends a document."""


def separator_id(token: str | None, ids: dict[str, int], special: list[str], name: str) -> int:
    """The id of `token`, or else of the only special token, in the tokenizer called `name`."""
    if token is None and len(special) != 1:
        raise NoSeparatorError(
            f"cannot tell which token of {name} ends a document; name it with --eod. "
            f"Its special tokens: {', '.join(special[:40]) or 'none'}"
        )
    token = special[0] if token is None else token
    if token not in ids:
        raise LmprepError(
            f"the end-of-document token {token!r} is not in {name}; "
            f"name one with --eod: {suggest(token, special)}"
        )
    return ids[token]


class Tokenizer(ABC):
    """Text that spells a special token is always encoded as ordinary text."""

    def __init__(
        self,
        kind: TokenizerKind,
        files: dict[str, bytes],
        *,
        vocab_size: int,
        eod_id: int,
        bos_id: int | None,
    ) -> None:
        records = []
        for name, content in files.items():
            digest = new_hash()
            digest.update(content)
            records.append(FileRecord(path=name, size=len(content), hash=digest.hexdigest()))
        self.files = files
        self.dtype = np.dtype(id_dtype(vocab_size))
        self.info = TokenizerInfo(
            kind=kind,
            hash=hash_json([kind, [record.hash for record in records], eod_id]),
            vocab_size=vocab_size,
            eod_id=eod_id,
            bos_id=bos_id,
            files=records,
        )

    def save(self, folder: Path) -> TokenizerInfo:
        """Write the files from which `open_saved(folder, info)` makes this tokenizer again."""
        for name, content in self.files.items():
            write_atomic(folder / name, content)
        return self.info

    def check_bos(self, bos: bool) -> None:
        if bos and self.info.bos_id is None:
            raise LmprepError("the tokenizer has no beginning-of-text token; leave out --bos")

    def encode_documents(self, texts: pa.Array, *, bos: bool) -> Encoded:
        """All ids, flat, in `self.dtype`, and each document's length, separators included.

        `texts` holds valid UTF-8 and no nulls. Several threads may call this at once.
        """
        self.check_bos(bos)
        if not len(texts):
            return np.empty(0, self.dtype), np.empty(0, np.int64)
        return self._encode_documents(texts, bos)

    @abstractmethod
    def _encode_documents(self, texts: pa.Array, bos: bool) -> Encoded: ...

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids of one text, without separators."""

    @abstractmethod
    def decode(self, ids: Ids) -> str:
        """Special tokens give no text, and broken UTF-8 gives U+FFFD."""

    @abstractmethod
    def separator(self) -> str:
        """The name of the token that ends a document."""

    @abstractmethod
    def spellings(self) -> list[bytes]:
        """The UTF-8 that each id stands for inside a text; none for special tokens."""

    def token_bytes(self) -> np.ndarray:
        return np.array([len(spelling) for spelling in self.spellings()], np.int64)

    @abstractmethod
    def special_tokens(self) -> dict[str, SpecialToken]:
        """The tokens that no text is encoded to, by name."""

    @abstractmethod
    def keeps_every_byte(self) -> bool:
        """Whether its settings alone show that it loses no text."""

    def without_first_space(self) -> "Tokenizer | None":
        """If a space is put before a text, but not after a special token: one that puts none."""
        return None


class LibraryTokenizer(Tokenizer):
    """Documents go through the compiled encoder where it is known to equal the library."""

    _starting = threading.Lock()

    @abstractmethod
    def _compilable(self) -> Pieces | Obstacle:
        """The vocabulary for the compiled encoder, or why there is none."""

    @abstractmethod
    def _library_name(self) -> str: ...

    @abstractmethod
    def _encode_with_library(self, texts: list[str]) -> Sequence[Ids]: ...

    @cached_property
    def _compiled(self) -> ChunkEncoder | None:
        if isinstance(pieces := self._compilable(), Obstacle):
            note(f"Encoding with {self._library_name()}, as this tokenizer {pieces.value}")
            return None
        return ChunkEncoder(pieces, self.dtype)

    def _encode_documents(self, texts: pa.Array, bos: bool) -> Encoded:
        with self._starting:
            compiled = self._compiled
        bos_id, eod_id = self.info.bos_id if bos else None, self.info.eod_id
        if compiled:
            return compiled.encode(texts, bos_id, eod_id)
        documents = self._encode_with_library(texts.to_pylist())
        start, end = np.array([bos_id] * bos, self.dtype), np.array([eod_id], self.dtype)
        parts = [part for ids in documents for part in (start, ids, end)]
        lengths = np.fromiter(map(len, documents), np.int64, len(documents)) + 1 + bos
        return np.concatenate(parts, dtype=self.dtype, casting="unsafe"), lengths


class ByteTokenizer(Tokenizer):
    """The 256 byte values, and 256 for the end of a document."""

    def __init__(self) -> None:
        super().__init__("bytes", {}, vocab_size=257, eod_id=256, bos_id=None)

    def _encode_documents(self, texts: pa.Array, bos: bool) -> Encoded:
        data, bounds = text_buffers(texts)
        return np.insert(data.astype(self.dtype), bounds[1:], 256), np.diff(bounds) + 1

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Ids) -> str:
        values = np.asarray(ids, np.int64)
        return values[values < 256].astype(np.uint8).tobytes().decode(errors="replace")

    def separator(self) -> str:
        return END_OF_TEXT

    def spellings(self) -> list[bytes]:
        return [*(bytes([value]) for value in range(256)), b""]

    def special_tokens(self) -> dict[str, SpecialToken]:
        return {self.separator(): SpecialToken(256)}

    def keeps_every_byte(self) -> bool:
        return True
