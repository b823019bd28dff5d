"""A SentencePiece `.model`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from lmprep.errors import LmprepError
from lmprep.tokenize.base import Ids, LibraryTokenizer, SpecialToken, separator_id
from lmprep.tokenize.compiled.pieces import Obstacle, Pieces
from lmprep.tokenize.info import MODEL_NAME
from lmprep.tokenize.rewriting import SPACE_MARK
from lmprep.tokenize.sentencepiece_pieces import is_lossless, model_pieces
from lmprep.tokenize.special_tokens import document_end
from lmprep.tokenize.spelling import BYTE_PIECES


class SentencePieceTokenizer(LibraryTokenizer):
    """The library's ids, but for one case: it turns a literal U+2581 into a space.

    With a model that is otherwise lossless, the text is cut there and the character is written
    as its three byte pieces, which the library decodes back to it.
    """

    def __init__(
        self, content: bytes, name: str, eod: str | int | None = None, *, eos: str | None = None
    ) -> None:
        try:
            self.model = ModelProto.FromString(content)
            self._library: Any = SentencePieceProcessor(num_threads=1)
            self._library.LoadFromSerializedProto(content)
        except (DecodeError, RuntimeError, ValueError, OSError) as error:
            raise LmprepError(
                f"{name} is not a SentencePiece model ({error}); name a .model file, "
                "a tokenizer.json or a folder made by `lmprep tokenize`"
            ) from None
        super().__init__(
            "sentencepiece",
            {MODEL_NAME: content},
            vocab_size=len(self.model.pieces),
            eod_id=eod if isinstance(eod, int) else self._eod_id(eod, eos, name),
            bos_id=self._library.bos_id() if self._library.bos_id() >= 0 else None,
        )

    def _eod_id(self, token: str | None, eos: str | None, name: str) -> int:
        """`token`, else the configured `eos` if the model has it, else the model's own EOS."""
        ids = {piece.piece: number for number, piece in enumerate(self.model.pieces)}
        if token is None and eos in ids:
            token = document_end(eos, ids)
        if token is None and self._library.eos_id() >= 0:
            return int(self._library.eos_id())
        special = [piece for piece, number in ids.items() if self._library.is_control(number)]
        return separator_id(token, ids, special, name)

    @cached_property
    def _unprefixed(self) -> SentencePieceProcessor:
        """The same model without the dummy space, for the inner stretches of a text."""
        model = ModelProto()
        model.CopyFrom(self.model)
        model.normalizer_spec.add_dummy_prefix = False
        return SentencePieceProcessor(model_proto=model.SerializeToString(), num_threads=1)

    def encode(self, text: str) -> list[int]:
        if SPACE_MARK not in text or not self.keeps_every_byte():
            return list(self._library.encode(text))
        if self.model.normalizer_spec.add_dummy_prefix:
            text = text + " " if self.model.trainer_spec.treat_whitespace_as_suffix else " " + text
        mark = [self._library.piece_to_id(BYTE_PIECES[byte]) for byte in SPACE_MARK.encode()]
        ids = []
        for stretch in text.split(SPACE_MARK):
            ids += self._unprefixed.encode(stretch) + mark
        return ids[: -len(mark)]

    def keeps_every_byte(self) -> bool:
        return is_lossless(self.model)

    def _compilable(self) -> Pieces | Obstacle:
        return model_pieces(self.model, self._library)

    def _library_name(self) -> str:
        return "the slower sentencepiece library"

    def _encode_with_library(self, texts: list[str]) -> Sequence[Ids]:
        documents: list[Ids] = self._library.encode(texts, out_type="numpy")
        for number, text in enumerate(texts):
            if SPACE_MARK in text:
                documents[number] = self.encode(text)
        return documents

    def decode(self, ids: Ids) -> str:
        return str(self._library.decode(np.asarray(ids, np.int64).tolist()))

    def separator(self) -> str:
        return str(self.model.pieces[self.info.eod_id].piece)

    def special_tokens(self) -> dict[str, SpecialToken]:
        return {
            piece.piece: SpecialToken(number)
            for number, piece in enumerate(self.model.pieces)
            if piece.type in (piece.CONTROL, piece.UNKNOWN)
        }

    def spellings(self) -> list[bytes]:
        def spelling(piece: Any) -> bytes:
            if piece.type in (piece.NORMAL, piece.USER_DEFINED):
                return str(piece.piece).replace(SPACE_MARK, " ").encode()
            return bytes.fromhex(piece.piece[3:5]) if piece.type == piece.BYTE else b""

        return [spelling(piece) for piece in self.model.pieces]
