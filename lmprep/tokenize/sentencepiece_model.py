"""A SentencePiece `.model`."""

import threading
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from google.protobuf.message import DecodeError
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from lmprep.errors import LmprepError, suggest
from lmprep.progress import note
from lmprep.tokenize.base import Ids, Tokenizer, text_buffers

if TYPE_CHECKING:
    import pyarrow as pa

    from lmprep.tokenize.compiled.encoder import ChunkEncoder

MODEL_NAME = "tokenizer.model"
SPACE_MARK = "\u2581"  # how SentencePiece writes a space


def is_lossless(model: Any) -> bool:
    """Whether the model's settings keep every byte of a text."""
    normalizer = model.normalizer_spec
    return bool(
        model.trainer_spec.byte_fallback
        and not normalizer.precompiled_charsmap
        and not normalizer.remove_extra_whitespaces
    )


def why_not_compiled(model: Any) -> str | None:
    """The setting that keeps a model from the compiled encoder, if there is one."""
    trainer, normalizer, piece = model.trainer_spec, model.normalizer_spec, model.SentencePiece
    normal = [each.piece for each in model.pieces if each.type == piece.NORMAL]
    others = {each.type for each in model.pieces} - {piece.NORMAL}
    obstacles = {
        "is neither BPE nor unigram": trainer.model_type not in (trainer.BPE, trainer.UNIGRAM),
        "normalises text": normalizer.precompiled_charsmap,
        "removes extra whitespace": normalizer.remove_extra_whitespaces,
        "has no byte fallback": not trainer.byte_fallback,
        "has user-defined or unused pieces": others & {piece.USER_DEFINED, piece.UNUSED},
        "writes spaces in an unusual way": (
            SPACE_MARK not in normal
            or " " in "".join(normal)
            or not normalizer.escape_whitespaces
            or (normalizer.add_dummy_prefix and trainer.treat_whitespace_as_suffix)
        ),
        "has scores above 0": trainer.model_type == trainer.UNIGRAM
        and any(each.score > 0 for each in model.pieces),
        "is too large": sum(map(len, normal)) > 900_000,  # for the trie's 32-bit keys
    }
    return next((reason for reason, present in obstacles.items() if present), None)


class SentencePieceTokenizer(Tokenizer):
    """Stock ids, but for one case: stock SentencePiece turns a literal U+2581 into a space.

    With a model that is otherwise lossless, the text is cut there and the character is written
    as its three byte pieces, which stock SentencePiece decodes back to it.
    """

    def __init__(self, content: bytes, name: str, eod: str | int | None = None) -> None:
        self._starting = threading.Lock()
        try:
            self.model = ModelProto.FromString(content)
            self._stock = SentencePieceProcessor(num_threads=1)
            self._stock.LoadFromSerializedProto(content)
        except (DecodeError, RuntimeError, ValueError, OSError) as error:
            raise LmprepError(
                f"{name} is not a SentencePiece model ({error}); name a .model file, "
                "a tokenizer.json or a folder made by `lmprep tokenize`"
            ) from None
        super().__init__(
            "sentencepiece",
            {MODEL_NAME: content},
            vocab_size=len(self.model.pieces),
            eod_id=eod if isinstance(eod, int) else self._eod_id(eod, name),
            bos_id=self._stock.bos_id() if self._stock.bos_id() >= 0 else None,
        )

    def _eod_id(self, token: str | None, name: str) -> int:
        if token is None and self._stock.eos_id() >= 0:
            return int(self._stock.eos_id())
        ids = {piece.piece: number for number, piece in enumerate(self.model.pieces)}
        special = [piece for piece, number in ids.items() if self._stock.is_control(number)]
        if token is None and len(special) == 1:
            return ids[special[0]]
        if token is None:
            raise LmprepError(
                f"{name} has no EOS; name the end-of-document token with --eod. "
                f"Its special tokens: {', '.join(special) or 'none'}"
            )
        if token not in ids:
            raise LmprepError(f"--eod {token!r} is not in {name}; {suggest(token, special)}")
        return ids[token]

    @cached_property
    def _unprefixed(self) -> SentencePieceProcessor:
        """The same model without the dummy space, for the inner stretches of a text."""
        model = ModelProto()
        model.CopyFrom(self.model)
        model.normalizer_spec.add_dummy_prefix = False
        return SentencePieceProcessor(model_proto=model.SerializeToString(), num_threads=1)

    def encode(self, text: str) -> list[int]:
        if SPACE_MARK not in text or not is_lossless(self.model):
            return list(self._stock.encode(text))
        if self.model.normalizer_spec.add_dummy_prefix:
            text = text + " " if self.model.trainer_spec.treat_whitespace_as_suffix else " " + text
        mark = [self._stock.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]
        ids = []
        for stretch in text.split(SPACE_MARK):
            ids += self._unprefixed.encode(stretch) + mark
        return ids[: -len(mark)]

    @cached_property
    def _compiled(self) -> "ChunkEncoder | None":
        if reason := why_not_compiled(self.model):
            note(f"Encoding with the sentencepiece library, which is slower: this model {reason}")
            return None
        from lmprep.tokenize.compiled.encoder import ChunkEncoder

        return ChunkEncoder(self.model, self.dtype)

    def _encode_documents(self, texts: "pa.Array", bos: bool) -> tuple[np.ndarray, np.ndarray]:
        with self._starting:
            compiled = self._compiled
        if compiled:
            info = self.info
            return compiled.encode(*text_buffers(texts), info.bos_id if bos else None, info.eod_id)
        strings = texts.to_pylist()
        documents = self._stock.encode(strings, out_type="numpy")
        for number, text in enumerate(strings):
            if SPACE_MARK in text:
                documents[number] = self.encode(text)
        return self._join(documents, bos)

    def decode(self, ids: Ids) -> str:
        return str(self._stock.decode(np.asarray(ids, np.int64).tolist()))

    def token_bytes(self) -> np.ndarray:
        def size(piece: Any) -> int:
            if piece.type in (piece.NORMAL, piece.USER_DEFINED):
                return len(piece.piece.replace(SPACE_MARK, " ").encode())
            return int(piece.type == piece.BYTE)

        return np.array([size(piece) for piece in self.model.pieces], np.int64)
